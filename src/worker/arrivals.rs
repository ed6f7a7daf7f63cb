//! Works out when a link's packets reached this host, which may be long before it read them.
//!
//! A packet cannot have come before the last poll that found its lane empty. One poll takes a
//! bounded batch, so only those count that have left nothing behind. A NIC that stamps its
//! completions tells the time itself, once its clock has been related to the host's.

use std::cell::Cell;

use crate::congestion::Path;
use crate::protocol::{Arrived, LeastOffset};
use crate::settings::Host;
use crate::units::{Lane, Time};

/// Arrays are by [`Lane::index`].
#[derive(Debug)]
pub(super) struct Arrivals {
    clock: Host,
    /// Every poll looks at the device. Other links may wait for the runtime to tell of a packet, so
    /// for them only a poll that has found one on a lane shows that it has looked there.
    looks_every_time: bool,
    emptied: [Time; 2],
    /// What the poll that is under way has done.
    has_found: [bool; 2],
    has_left_behind: [bool; 2],
    /// Of the packet that is being delivered, by the NIC's clock.
    timestamp: Option<u32>,
    nic_offset: Cell<Option<LeastOffset>>,
}

impl Arrivals {
    pub(super) fn new(clock: Host, path: &Path) -> Self {
        let (emptied, has_found, has_left_behind, timestamp, nic_offset) = Default::default();
        let looks_every_time = path.is_fabric;
        Self { clock, looks_every_time, emptied, has_found, has_left_behind, timestamp, nic_offset }
    }

    #[inline]
    pub(super) fn clock(&self) -> &Host {
        &self.clock
    }

    #[inline]
    pub(super) fn on_packet(&mut self, lane: Lane) {
        self.has_found[lane.index()] = true;
    }

    pub(super) fn on_timestamp(&mut self, nanos: u32) {
        self.timestamp = Some(nanos);
    }

    pub(super) fn on_left_behind(&mut self, lane: Lane) {
        self.has_left_behind[lane.index()] = true;
    }

    /// When the packet that is being delivered arrived.
    pub(super) fn arrived(&self, lane: Lane) -> Arrived {
        self.arrived_by(self.clock.now(), lane)
    }

    fn arrived_by(&self, now: Time, lane: Lane) -> Arrived {
        let by_polling = Arrived { earliest: self.emptied[lane.index()], latest: now };
        let Some(timestamp) = self.timestamp else { return by_polling };
        let sample = (now.as_nanos() as u32).wrapping_sub(timestamp);
        let mut offset = self.nic_offset.get().unwrap_or(LeastOffset::new(now, sample));
        let time = now.earlier_by(offset.update(now, sample).into());
        // The quickest packet yet says nothing of its own wait. One from before the last poll says
        // that the NIC's clock has jumped.
        let is_known = (by_polling.earliest..now).contains(&time);
        self.nic_offset.set(Some(if is_known { offset } else { LeastOffset::new(now, sample) }));
        if is_known { Arrived::at(time) } else { by_polling }
    }

    /// Ends a poll that began no earlier than `began`.
    #[inline]
    pub(super) fn end_poll(&mut self, began: Time) {
        let found = std::mem::take(&mut self.has_found);
        let left_behind = std::mem::take(&mut self.has_left_behind);
        for lane in 0..2 {
            if (self.looks_every_time || found[lane]) && !left_behind[lane] {
                self.emptied[lane] = began;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Rate;

    #[test]
    fn a_packet_may_have_waited_since_the_last_poll_that_emptied_its_lane() {
        let port = Path::of_port(Rate::from_gbps(100.0), 4096);
        for (is_fabric, expected) in [(true, [3, 2]), (false, [0, 1])] {
            let mut arrivals = Arrivals::new(Host::Real, &Path { is_fabric, ..port });
            arrivals.on_packet(Lane::Bulk);
            arrivals.end_poll(Time::from_nanos(1));
            arrivals.end_poll(Time::from_nanos(2));
            arrivals.on_packet(Lane::Bulk);
            arrivals.on_left_behind(Lane::Bulk);
            arrivals.end_poll(Time::from_nanos(3));
            assert_eq!(Lane::BOTH.map(|lane| arrivals.arrived(lane).earliest.as_nanos()), expected);
        }
    }

    #[test]
    fn a_timestamp_tells_how_long_a_packet_waited_unless_its_clock_has_jumped() {
        let mut arrivals = Arrivals::new(Host::Real, &Path::of_port(Rate::from_gbps(100.0), 4096));
        let mut arrived = |polled: u64, completed: u32, read: u64| {
            arrivals.end_poll(Time::from_nanos(polled));
            arrivals.on_timestamp(completed.wrapping_sub(150));
            let Arrived { earliest, latest } =
                arrivals.arrived_by(Time::from_nanos(read), Lane::Bulk);
            (earliest.as_nanos(), latest.as_nanos())
        };
        assert_eq!(arrived(50, 100, 100), (50, 100));
        assert_eq!(arrived(200, 300, 900), (300, 300));
        assert_eq!(arrived(1000, 400, 1100), (1000, 1100));
        assert_eq!(arrived(1200, 600, 1800), (1300, 1300));
    }
}
