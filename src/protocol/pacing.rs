//! Applies a controller's sending half to a connection, and carries its feedback both ways.

use std::time::Duration;

use super::wire::{Frame, Report, Stamp};
use crate::congestion::{Feedback, Pace, Path, Sender};
use crate::units::{Lane, Time};

/// An unrestrained sender samples the round trip this often, so that it notices congestion.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(200);
/// A paced chunk takes no longer than this at the pacing rate, unless one MTU does.
const MAX_CHUNK_TIME: Duration = Duration::from_micros(100);

/// Why data may not leave yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Held {
    Until(Time),
    ForReport,
}

pub(super) struct Pacer {
    controller: Box<dyn Sender>,
    pace: Pace,
    mtu: u32,
    /// How far a sender that was woken late may catch up.
    slack: Duration,
    /// Short packets are charged to both lanes' clocks and chunks to their own, so that the two
    /// share one rate and yet small never waits for large.
    next_send: [Time; 2],
    sent: [u32; 2],
    acknowledged: [u32; 2],
    next_sample: Time,
    report_expected: bool,
}

impl Pacer {
    pub(super) fn new(controller: Box<dyn Sender>, path: &Path, slack: Duration) -> Self {
        Self {
            controller,
            pace: Pace::UNLIMITED,
            mtu: path.mtu,
            slack,
            next_send: [Time::ZERO; 2],
            sent: [0; 2],
            acknowledged: [0; 2],
            next_sample: Time::ZERO,
            report_expected: false,
        }
    }

    fn in_flight(&self, lane: Lane) -> u64 {
        self.sent[lane.index()].wrapping_sub(self.acknowledged[lane.index()]).into()
    }

    fn is_restrained(&self) -> bool {
        self.pace != Pace::UNLIMITED
    }

    /// Whether a packet of data may leave on this lane now.
    pub(super) fn check(&mut self, now: Time, lane: Lane) -> Result<(), Held> {
        self.pace = self.controller.pace(now);
        if let Some(window) = self.pace.window_bytes {
            let own = self.in_flight(lane);
            let ahead = if lane == Lane::Bulk { self.in_flight(Lane::Short) } else { 0 };
            if own > 0 && own + ahead >= window {
                return Err(Held::ForReport);
            }
        }
        match self.next_send[lane.index()] {
            due if self.pace.rate.is_some() && due > now => Err(Held::Until(due)),
            _ => Ok(()),
        }
    }

    /// The largest chunk that keeps to the pace which `check` last saw.
    pub(super) fn chunk_limit(&self) -> usize {
        let by_rate = self.pace.rate.map_or(u64::MAX, |rate| rate.bytes_in(MAX_CHUNK_TIME));
        let in_flight = self.in_flight(Lane::Bulk);
        let by_window = self.pace.window_bytes.unwrap_or(u64::MAX).saturating_sub(in_flight);
        usize::try_from(by_rate.min(by_window).max(self.mtu.into())).unwrap_or(usize::MAX)
    }

    pub(super) fn on_sent(&mut self, now: Time, lane: Lane, bytes: usize) {
        self.sent[lane.index()] = self.sent[lane.index()].wrapping_add(bytes as u32);
        self.controller.on_sent(now, bytes as u64);
        if let Some(rate) = self.pace.rate {
            let earliest = Time::ZERO + now.since(Time::ZERO + self.slack);
            for clock in &mut self.next_send[lane.index()..] {
                *clock = earliest.max(*clock) + rate.time_for(bytes as u64);
            }
        }
    }

    /// Whether the packet that is about to leave should ask for a report at once.
    pub(super) fn ask_for_report(&mut self) -> bool {
        self.report_expected |= self.is_restrained();
        self.is_restrained()
    }

    pub(super) fn expects_report(&self) -> bool {
        self.report_expected
    }

    pub(super) fn stamp_is_due(&self, now: Time) -> bool {
        self.is_restrained() || now >= self.next_sample
    }

    /// Appends a stamp to a short packet, if it fits.
    pub(super) fn append_stamp(&mut self, now: Time, packet: &mut Vec<u8>) {
        let frame = Frame::Stamp { stamp: Stamp::at(now), urgent: self.is_restrained() };
        if frame.append_to(packet) {
            self.ask_for_report();
            self.next_sample = now + SAMPLE_INTERVAL;
        }
    }

    pub(super) fn handle_report(&mut self, now: Time, report: Report) {
        let mut acked_bytes = 0;
        for lane in Lane::BOTH {
            let acknowledged = self.acknowledged[lane.index()];
            let fresh = report.received[lane.index()].wrapping_sub(acknowledged);
            // A peer cannot open the window further than by acknowledging all that was sent.
            let fresh = u64::from(fresh).min(self.in_flight(lane));
            self.acknowledged[lane.index()] = acknowledged.wrapping_add(fresh as u32);
            acked_bytes += fresh;
        }
        self.report_expected = false;
        let rtt = report.echo.and_then(|(stamp, hold)| stamp.age(now).checked_sub(hold));
        let feedback =
            Feedback { acked_bytes, rtt, congested: report.congested, ..Feedback::default() };
        self.controller.on_feedback(now, &feedback);
    }
}

/// Gathers what the peer's controller should hear.
#[derive(Debug, Default)]
pub(super) struct Reporter {
    received: [u32; 2],
    newest_stamp: Option<(Stamp, Time)>,
    congested: bool,
    urgent: bool,
}

impl Reporter {
    pub(super) fn on_data(&mut self, lane: Lane, bytes: usize, congested: bool) {
        self.received[lane.index()] = self.received[lane.index()].wrapping_add(bytes as u32);
        self.congested |= congested;
        self.urgent |= congested;
    }

    pub(super) fn on_stamp(&mut self, now: Time, stamp: Stamp, urgent: bool) {
        self.newest_stamp = Some((stamp, now));
        self.urgent |= urgent;
    }

    /// Whether a report is worth a packet of its own.
    pub(super) fn is_urgent(&self) -> bool {
        self.urgent
    }

    /// Appends a report to a short packet, if there is news and it fits.
    pub(super) fn append_report(&mut self, now: Time, packet: &mut Vec<u8>) {
        if self.newest_stamp.is_none() && !self.urgent {
            return;
        }
        let echo = self.newest_stamp.map(|(stamp, arrived)| (stamp, now.since(arrived)));
        let report = Report { received: self.received, echo, congested: self.congested };
        if Frame::Report(report).append_to(packet) {
            *self = Self { received: self.received, ..Self::default() };
        }
    }
}
