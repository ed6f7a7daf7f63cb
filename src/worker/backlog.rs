//! Measures a link's inbound queue, which is the only queue that a live endpoint can see.
//!
//! One poll of a link takes a bounded batch, so a long queue comes out over several. A *run* is
//! the polls up to the first that leaves nothing behind, and what a run has delivered before a
//! packet is what that packet waited behind.

use crate::link::Geometry;
use crate::units::{Lane, SHORT_SLOT_BYTES};

/// A longer queue than this is marked, however much quota a link allows.
const MAX_UNMARKED_BYTES: u64 = 256 << 10;

/// Arrays are by [`Lane::index`].
#[derive(Debug)]
pub(super) struct Backlog {
    slot_bytes: [u64; 2],
    /// Quota bounds the queue, so a fixed threshold could be out of a sender's reach. This is at
    /// most half of what one connection can have waiting.
    mark_bytes: [u64; 2],
    run_bytes: [u64; 2],
    /// This poll has left packets behind.
    run_continues: [bool; 2],
    /// What the newest packet waited behind, on both lanes.
    newest_bytes: u64,
    /// The same at the end of the last poll that delivered any. The first packets of a run have
    /// the rest behind them, as yet uncounted, so this stands in until the count passes it.
    previous_bytes: u64,
}

impl Backlog {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let slot_bytes = [SHORT_SLOT_BYTES as u64, geometry.bulk_slot_bytes.into()];
        let quota = |lane: usize| u64::from(geometry.connection_slots[lane]) * slot_bytes[lane];
        Self {
            slot_bytes,
            mark_bytes: Lane::BOTH.map(|lane| (quota(lane.index()) / 2).min(MAX_UNMARKED_BYTES)),
            run_bytes: [0; 2],
            run_continues: [false; 2],
            newest_bytes: 0,
            previous_bytes: 0,
        }
    }

    /// Counts a packet. Returns whether it is marked, and the length of the queue in bytes.
    #[inline]
    pub(super) fn on_packet(&mut self, lane: Lane, bytes: usize) -> (bool, u64) {
        let marked = self.run_bytes[lane.index()] >= self.mark_bytes[lane.index()];
        self.newest_bytes = self.run_bytes.iter().sum();
        self.run_bytes[lane.index()] += bytes as u64;
        (marked, self.newest_bytes.max(self.previous_bytes))
    }

    pub(super) fn on_left_behind(&mut self, lane: Lane) {
        self.run_continues[lane.index()] = true;
    }

    /// A run may never end, so the count is held to what peers have the quota to keep waiting.
    #[inline]
    pub(super) fn end_poll(&mut self, lent_slots: impl Fn(Lane) -> u32) {
        self.previous_bytes = self.newest_bytes;
        for lane in Lane::BOTH {
            let index = lane.index();
            let continues = std::mem::take(&mut self.run_continues[index]);
            let slots = if continues { lent_slots(lane).into() } else { 0 };
            self.run_bytes[index] = self.run_bytes[index].min(slots * self.slot_bytes[index]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::Link;
    use crate::link::shm::ShmLink;

    const CHUNK: usize = 64 << 10;

    /// Delivers two chunks, and returns what the second met.
    fn poll(backlog: &mut Backlog, leaves_more: bool, lent_slots: u32) -> (bool, u64) {
        backlog.on_packet(Lane::Bulk, CHUNK);
        let met = backlog.on_packet(Lane::Bulk, CHUNK);
        if leaves_more {
            backlog.on_left_behind(Lane::Bulk);
        }
        backlog.end_poll(|_| lent_slots);
        met
    }

    #[test]
    fn a_receiver_that_is_busy_but_keeps_up_marks_nothing() {
        let mut backlog = Backlog::new(&ShmLink::new().geometry());
        assert!((0..100).all(|_| poll(&mut backlog, false, 8) == (false, CHUNK as u64)));
    }

    #[test]
    fn a_queue_is_counted_across_polls_and_never_beyond_the_quota() {
        let mut backlog = Backlog::new(&ShmLink::new().geometry());
        let met: Vec<_> = (0..100).map(|_| poll(&mut backlog, true, 6)).collect();
        assert_eq!(met.iter().position(|&(marked, _)| marked), Some(2));
        assert_eq!(met[99], (true, 7 * CHUNK as u64));

        poll(&mut backlog, false, 6);
        assert!(!poll(&mut backlog, false, 6).0);
        assert_eq!(poll(&mut backlog, false, 6), (false, CHUNK as u64));
    }
}
