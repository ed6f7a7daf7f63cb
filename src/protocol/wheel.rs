//! A timing wheel with exact expiry, in which adding or removing a timer takes constant time.
//!
//! A timer's bucket is the highest bit in which its time differs from the wheel's base, so each
//! bucket's timers are all earlier than those of the next. When the first bucket may hold one that
//! is due, the base moves into it, and its timers spread over the buckets below.

use crate::units::Time;

const BUCKETS: usize = 64;

/// Each bucket is a ring of nodes. Its own node has a time that none of the others precedes.
#[derive(Clone, Copy, Debug, Default)]
struct Node {
    time: Time,
    previous: u32,
    next: u32,
}

#[derive(Debug)]
pub(super) struct TimingWheel {
    /// The node of each bucket, and then that of each timer.
    nodes: Vec<Node>,
    /// Has a bit for each bucket that holds a timer.
    occupied: u64,
    base: Time,
    /// No timer is earlier than this.
    earliest: Time,
}

impl TimingWheel {
    pub(super) fn new() -> Self {
        let empty = |index| Node { time: Time::NEVER, previous: index, next: index };
        let nodes = (0..BUCKETS as u32).map(empty).collect();
        Self { nodes, occupied: 0, base: Time::ZERO, earliest: Time::NEVER }
    }

    /// When to call `first_due`. It may be early, but is never late.
    #[inline]
    pub(super) fn next_timeout(&self) -> Option<Time> {
        (self.occupied != 0).then_some(self.earliest)
    }

    /// Sets a timer that is not set. Identifiers should be small, since they index a table.
    #[inline(always)]
    pub(super) fn insert(&mut self, id: usize, time: Time) {
        let index = BUCKETS + id;
        if index >= self.nodes.len() {
            self.grow(index);
        }
        let differing = time.max(self.base).as_nanos() ^ self.base.as_nanos();
        let bucket = (u64::BITS - differing.leading_zeros()).min(BUCKETS as u32 - 1);
        let nodes = &mut self.nodes[..];
        let head = &mut nodes[bucket as usize];
        let previous = std::mem::replace(&mut head.previous, index as u32);
        head.time = head.time.min(time);
        nodes[previous as usize].next = index as u32;
        nodes[index] = Node { time, previous, next: bucket };
        self.occupied |= 1 << bucket;
        self.earliest = self.earliest.min(time);
    }

    #[cold]
    fn grow(&mut self, index: usize) {
        self.nodes.resize(index + 1, Node::default());
    }

    /// Removes a timer that is set.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: usize) {
        let nodes = &mut self.nodes[..];
        let Node { previous, next, .. } = nodes[BUCKETS + id];
        nodes[previous as usize].next = next;
        nodes[next as usize].previous = previous;
        if previous == next {
            nodes[next as usize].time = Time::NEVER;
            self.occupied &= !(1 << next);
            if self.occupied == 0 {
                self.earliest = Time::NEVER;
            }
        }
    }

    /// A timer that is due. It stays set until it is removed.
    #[inline]
    pub(super) fn first_due(&mut self, now: Time) -> Option<usize> {
        if now < self.earliest { None } else { self.advance(now) }
    }

    #[cold]
    fn advance(&mut self, now: Time) -> Option<usize> {
        while self.occupied != 0 {
            let bucket = self.occupied.trailing_zeros();
            let Node { time, mut next, .. } = self.nodes[bucket as usize];
            self.earliest = time;
            if time > now {
                break;
            } else if bucket == 0 {
                return Some(next as usize - BUCKETS);
            }
            self.nodes[bucket as usize] =
                Node { time: Time::NEVER, previous: bucket, next: bucket };
            (self.base, self.occupied) = (time, self.occupied & !(1 << bucket));
            while next != bucket {
                let node = self.nodes[next as usize];
                self.insert(next as usize - BUCKETS, node.time);
                next = node.next;
            }
        }
        None
    }

    /// Frees the memory of all but the first identifiers, while no timer is set.
    pub(super) fn shrink_to(&mut self, ids: usize) {
        self.nodes.truncate(BUCKETS + ids);
        self.nodes.shrink_to(BUCKETS + ids);
    }
}
