//! Applies a controller's sending half to a connection.

use std::time::Duration;

use super::flight::FlightBound;
use super::wire::{CHUNK_HEADER_BYTES, Frame, Report, Stamp};
use crate::congestion::{Controller, Feedback, Pace, Path, Sender};
use crate::units::{Lane, Time};

/// An unrestrained sender samples the round trip this often, so that it notices congestion.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(200);
/// A paced chunk takes no longer than this at the pacing rate, unless the least one does.
const MAX_CHUNK_TIME: Duration = Duration::from_micros(100);
/// Each chunk costs a grant and a report, so on a fabric the least one fills this many packets.
const LEAST_CHUNK_PACKETS: u64 = 2;
/// The most lateness that a live sender makes up for: that of a timer which ticks in milliseconds.
const MAX_CATCH_UP: Duration = Duration::from_millis(2);

/// Why data may not leave yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Held {
    Until(Time),
    ForReport,
}

pub(super) struct Pacer {
    controller: Box<dyn Sender>,
    pace: Pace,
    /// What the controller was told.
    path: Path,
    /// The link's own figure for the base round trip, below which no measurement is believed.
    least_rtt: Duration,
    has_measured_rtt: bool,
    flight: Option<FlightBound>,
    /// The burst that may follow a pause.
    slack: Duration,
    /// The lanes that have been told to wait for their clock.
    is_waiting: [bool; 2],
    /// Time that was lost by waking late, and has not been made up. Unlike a larger slack, this
    /// keeps the rate without allowing a larger burst after a pause.
    lateness: Duration,
    /// Short packets are charged to both lanes' clocks and chunks to their own, so that the two
    /// share one rate and yet small never waits for large.
    next_send: [Time; 2],
    sent: [u32; 2],
    acknowledged: [u32; 2],
    next_sample: Time,
    report_expected: bool,
}

impl Pacer {
    pub(super) fn new(maker: &dyn Controller, path: &Path, slack: Duration) -> Self {
        Self {
            controller: maker.sender(path),
            pace: Pace::UNLIMITED,
            path: *path,
            least_rtt: path.base_rtt,
            has_measured_rtt: false,
            flight: FlightBound::new(maker, path),
            slack,
            is_waiting: [false; 2],
            lateness: Duration::ZERO,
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

    /// The most that may be unacknowledged when a packet leaves on this lane.
    fn window_bytes(&self, lane: Lane) -> u64 {
        let bound = self
            .flight
            .as_ref()
            .filter(|_| lane == Lane::Bulk)
            .map_or(u64::MAX, FlightBound::bytes);
        self.pace.window_bytes.unwrap_or(u64::MAX).min(bound)
    }

    pub(super) fn is_restrained(&self) -> bool {
        self.pace.rate.is_some() || self.pace.window_bytes.is_some()
    }

    #[inline]
    fn needs_reports(&self, lane: Lane) -> bool {
        self.is_restrained() || lane == Lane::Bulk && self.flight.is_some()
    }

    /// Whether a packet of data may leave on this lane now.
    #[inline]
    pub(super) fn check(&mut self, now: Time, lane: Lane) -> Result<(), Held> {
        self.pace = self.controller.pace(now);
        // The link keeps to its own line rate, without the cost of a report on every packet.
        self.pace.rate.take_if(|rate| !self.path.exact && *rate >= self.path.line_rate);
        if self.needs_reports(lane) { self.check_pace(now, lane) } else { Ok(()) }
    }

    fn check_pace(&mut self, now: Time, lane: Lane) -> Result<(), Held> {
        let own = self.in_flight(lane);
        // Short packets are reported on only now and then, unless the controller restrains them.
        let yields = lane == Lane::Bulk && self.is_restrained();
        let ahead = if yields { self.in_flight(Lane::Short) } else { 0 };
        if own > 0 && own + ahead >= self.window_bytes(lane) {
            return Err(Held::ForReport);
        }
        let due = self.next_send[lane.index()];
        let is_early = self.pace.rate.is_some() && due > now;
        let has_waited = std::mem::replace(&mut self.is_waiting[lane.index()], is_early);
        if is_early {
            return Err(Held::Until(due));
        }
        if has_waited && !self.path.exact {
            self.lateness = now.since(due).min(MAX_CATCH_UP).max(self.lateness);
        }
        Ok(())
    }

    /// The largest chunk that keeps to the pace which `check` last saw.
    pub(super) fn chunk_limit(&self) -> usize {
        let by_rate = self.pace.rate.map_or(u64::MAX, |rate| rate.bytes_in(MAX_CHUNK_TIME));
        let in_flight = self.in_flight(Lane::Bulk);
        let by_window = self.window_bytes(Lane::Bulk).saturating_sub(in_flight);
        let least = match u64::from(self.path.mtu) {
            mtu if self.path.is_fabric => LEAST_CHUNK_PACKETS * mtu - CHUNK_HEADER_BYTES as u64,
            mtu => mtu,
        };
        usize::try_from(by_rate.min(by_window).max(least)).unwrap_or(usize::MAX)
    }

    #[inline]
    pub(super) fn on_sent(&mut self, now: Time, lane: Lane, bytes: usize) {
        self.sent[lane.index()] = self.sent[lane.index()].wrapping_add(bytes as u32);
        self.controller.on_sent(now, bytes as u64);
        if let Some(rate) = self.pace.rate {
            let earliest = Time::ZERO + now.since(Time::ZERO + self.slack + self.lateness);
            let time = rate.time_for(bytes as u64);
            for clock in &mut self.next_send[lane.index()..] {
                *clock = earliest.max(*clock) + time;
            }
            self.lateness = self.lateness.saturating_sub(time);
        }
    }

    /// Whether the packet that is about to leave should ask for a report at once.
    pub(super) fn ask_for_report(&mut self, lane: Lane) -> bool {
        self.report_expected |= self.needs_reports(lane);
        self.needs_reports(lane)
    }

    pub(super) fn expects_report(&self) -> bool {
        self.report_expected
    }

    /// Whether a short packet should be stamped. Without data it only helps the peer to time its own.
    #[inline]
    pub(super) fn stamp_is_due(&self, now: Time, has_data: bool) -> bool {
        has_data && self.is_restrained() || now >= self.next_sample
    }

    /// Appends a stamp to a short packet that leaves `now`, if it fits.
    pub(super) fn append_stamp(&mut self, now: Time, urgent: bool, packet: &mut Vec<u8>) {
        if (Frame::Stamp { stamp: Stamp::at(now), urgent }).append_to(packet) {
            self.report_expected |= urgent;
            self.next_sample = now + SAMPLE_INTERVAL;
        }
    }

    /// Takes a report, and the round trip that its echo has shown.
    pub(super) fn handle_report(
        &mut self,
        now: Time,
        report: Report,
        rtt: Option<Duration>,
        maker: &dyn Controller,
    ) {
        let (mut acked_bytes, in_flight) = (0, self.in_flight(Lane::Bulk));
        for lane in Lane::BOTH {
            let acknowledged = self.acknowledged[lane.index()];
            let fresh = report.received[lane.index()].wrapping_sub(acknowledged);
            // A peer cannot open the window further than by acknowledging all that was sent.
            let fresh = u64::from(fresh).min(self.in_flight(lane));
            self.acknowledged[lane.index()] = acknowledged.wrapping_add(fresh as u32);
            acked_bytes += fresh;
        }
        self.report_expected = false;
        if let Some(rtt) = rtt.filter(|_| !self.path.exact) {
            self.measure_path(rtt, maker);
        }
        let arrived = in_flight - self.in_flight(Lane::Bulk);
        let Report { queueing, congested, .. } = report;
        if let Some((flight, queueing)) = self.flight.as_mut().zip(queueing) {
            flight.on_report(in_flight, arrived, queueing, &self.path);
        }
        // An echo of a packet without data says nothing of what data meets.
        let rtt = queueing.and(rtt);
        let feedback = Feedback { acked_bytes, rtt, queueing, congested, ..Feedback::default() };
        self.controller.on_feedback(now, &feedback);
    }

    /// A link can only guess at a peer's distance, and controllers scale their thresholds by it.
    /// So the first round trip, the probe's, replaces the guess, and one of less than half replaces
    /// that. The figure only halves, so a connection starts afresh a few times at most.
    fn measure_path(&mut self, rtt: Duration, maker: &dyn Controller) {
        let (rtt, base_rtt) = (rtt.max(self.least_rtt), self.path.base_rtt);
        let is_first = !std::mem::replace(&mut self.has_measured_rtt, true);
        if is_first && rtt > base_rtt || 2 * rtt < base_rtt {
            self.path.base_rtt = rtt;
            self.controller = maker.sender(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::{self, Rate};

    const RATE: Rate = Rate::from_gbps(1.0);
    const PACKET_BYTES: usize = 1000;

    fn pacer(controller: &dyn Controller) -> Pacer {
        let path = Path::new(Rate::from_gbps(100.0), Duration::from_micros(10), 1000);
        Pacer::new(controller, &path, Duration::from_micros(50))
    }

    fn millis(millis: u64) -> Time {
        Time::ZERO + Duration::from_millis(millis)
    }

    /// Sends all that may leave at once, and returns its size.
    fn burst(pacer: &mut Pacer, now: Time) -> u64 {
        let mut bytes = 0;
        while pacer.check(now, Lane::Bulk).is_ok() {
            pacer.on_sent(now, Lane::Bulk, PACKET_BYTES);
            bytes += PACKET_BYTES as u64;
        }
        bytes
    }

    #[test]
    fn a_sender_that_is_woken_once_a_millisecond_keeps_its_rate() {
        let mut pacer = pacer(&*congestion::lookup("dcqcn:max-rate=1Gbps").unwrap());
        let sent: u64 = (0..=100).map(|tick| burst(&mut pacer, millis(tick))).sum();
        assert!(sent.abs_diff(RATE.bytes_in(Duration::from_millis(100))) <= 1000, "{sent}");
    }

    #[test]
    fn a_pause_earns_no_more_than_the_slack() {
        let mut pacer = pacer(&*congestion::lookup("dcqcn:max-rate=1Gbps").unwrap());
        assert!(burst(&mut pacer, millis(100)) <= RATE.bytes_in(pacer.slack) + 1000);
    }

    #[test]
    fn the_base_round_trip_is_the_first_measured_until_one_is_less_than_half() {
        let controller = congestion::lookup("timely").unwrap();
        let mut pacer = pacer(&*controller);
        for (sample, base) in [(900, 900), (5000, 900), (500, 900), (400, 400), (1, 10), (1, 10)] {
            pacer.measure_path(Duration::from_micros(sample), &*controller);
            assert_eq!(pacer.path.base_rtt, Duration::from_micros(base));
        }
    }
}
