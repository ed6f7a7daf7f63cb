//! Gathers what the peer's controller should hear of the data that it has sent.

use std::time::Duration;

use super::wire::{Echo, Frame, Report, Stamp};
use crate::congestion::Arrival;
use crate::units::Time;

/// When a peer is given notice of congestion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Notices {
    /// Never: its controller has no use for them.
    Unwanted,
    /// When this end's receiving half says so.
    #[default]
    ByController,
    /// Also for every marked packet, since that half was not made for the peer's sender.
    AlsoForMarks,
}

#[derive(Debug, Default)]
pub(super) struct Reporter {
    notices: Notices,
    received: [u32; 2],
    queueing: Option<Duration>,
    newest_stamp: Option<(Stamp, Time)>,
    congested: bool,
    /// There is news that can wait for a packet to ride on.
    has_news: bool,
    urgent: bool,
}

impl Reporter {
    pub(super) fn set_notices(&mut self, notices: Notices) {
        self.notices = notices;
    }

    /// Takes data, and the `queueing` that its sender should hear of if it was timed.
    #[inline]
    pub(super) fn on_data(
        &mut self,
        arrival: &Arrival,
        queueing: Option<Duration>,
        controller_notifies: bool,
    ) {
        let Arrival { lane, bytes, marked, is_read, .. } = *arrival;
        let congested = match self.notices {
            Notices::Unwanted => false,
            Notices::ByController => controller_notifies,
            Notices::AlsoForMarks => controller_notifies || marked,
        };
        // The peer has not counted what its device has answered by itself.
        if is_read {
            self.has_news |= marked;
        } else {
            self.received[lane.index()] = self.received[lane.index()].wrapping_add(bytes as u32);
        }
        self.queueing = queueing.or(self.queueing);
        self.congested |= congested;
        self.urgent |= congested;
    }

    pub(super) fn on_stamp(&mut self, arrived: Time, stamp: Stamp, urgent: bool) {
        (self.newest_stamp, self.has_news) = (Some((stamp, arrived)), true);
        self.urgent |= urgent;
    }

    /// Whether a report is worth a packet of its own.
    pub(super) fn is_urgent(&self) -> bool {
        self.urgent
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.has_news || self.urgent
    }

    /// Appends a report to a short packet that leaves `now`, if it fits.
    pub(super) fn append_report(&mut self, now: Time, packet: &mut Vec<u8>) {
        let Self { notices, received, queueing, congested, .. } = *self;
        let echo = self.newest_stamp.map(|(asked, arrived)| Echo {
            asked,
            hold: now.since(arrived),
            answered: Stamp::at(now),
        });
        if Frame::Report(Report { received, queueing, echo, congested }).append_to(packet) {
            *self = Self { notices, received, ..Self::default() };
        }
    }
}
