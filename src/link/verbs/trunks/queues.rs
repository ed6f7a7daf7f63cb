//! What one trunk has given to the device, and how long it has been waiting for it.

use std::time::Duration;

use super::factory::{Pairs, SEND_DEPTH};
use crate::link::blocking::BlockingTask;
use crate::units::Time;

/// What a work request keeps from being used again.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Hold {
    #[default]
    Nothing,
    /// A process's memory, with the sender's receipt for it.
    Payload(u32),
    /// One of the multiplexer's own slots.
    Slot(u32),
}

/// Work that completes in the order in which it was posted.
#[derive(Default)]
pub(super) struct WorkQueue {
    /// By number, wrapping. No queue is deeper.
    holds: [Hold; SEND_DEPTH[0]],
    posted: u64,
    finished: u64,
    /// How many of the multiplexer's slots it holds.
    slots: u32,
    /// The newest requests that have not asked for a completion.
    pub(super) unsignalled: usize,
    /// What `finished` was when it was last checked, and since when that has been so.
    checked: (u64, Option<Time>),
}

impl WorkQueue {
    #[inline]
    pub(super) fn len(&self) -> usize {
        (self.posted - self.finished) as usize
    }

    #[inline]
    pub(super) fn slots(&self) -> u32 {
        self.slots
    }

    /// Returns the request's number.
    #[inline]
    pub(super) fn push(&mut self, hold: Hold) -> u64 {
        self.slots += u32::from(matches!(hold, Hold::Slot(_)));
        self.holds[self.posted as usize % SEND_DEPTH[0]] = hold;
        self.posted += 1;
        self.posted - 1
    }

    #[inline]
    pub(super) fn has_finished(&self, number: u64) -> bool {
        self.finished > number
    }

    /// Ends the oldest request, unless that came after the one numbered `last`.
    #[inline]
    pub(super) fn pop_through(&mut self, last: u64) -> Option<Hold> {
        if self.has_finished(last) || self.len() == 0 {
            return None;
        }
        let hold = self.holds[self.finished as usize % SEND_DEPTH[0]];
        self.finished += 1;
        self.slots -= u32::from(matches!(hold, Hold::Slot(_)));
        Some(hold)
    }

    /// How long it has been seen to have work, of which none has finished.
    pub(super) fn stalled_for(&mut self, now: Time) -> Duration {
        if self.len() == 0 || self.checked.0 != self.finished {
            self.checked = (self.finished, None);
        }
        match self.len() == 0 {
            true => Duration::ZERO,
            false => now.since(*self.checked.1.get_or_insert(now)),
        }
    }
}

pub(super) enum Phase {
    Open,
    /// Its queue pairs are entering the error state.
    Halting(BlockingTask<()>),
    /// They have until this time to report their last slots.
    Draining(Time),
}

pub(super) struct Queues {
    pub(super) pairs: Pairs,
    pub(super) inline_bytes: usize,
    pub(super) sends: [WorkQueue; 2],
    pub(super) bulk_receives: WorkQueue,
    /// The turn, in the port's inbox, of the newest slot that it has filled.
    pub(super) turn: u64,
    /// The number of the newest request that binds a window.
    pub(super) last_bind: Option<u64>,
    /// A bind is waiting for the short lane's send queue to empty.
    pub(super) is_draining: bool,
    pub(super) nudged_at: Time,
    pub(super) phase: Phase,
}

impl Queues {
    pub(super) fn new(pairs: Pairs, now: Time) -> Self {
        let (inline_bytes, (sends, bulk_receives)) =
            (pairs.pairs[0].inline_bytes(), Default::default());
        Self {
            pairs,
            inline_bytes,
            sends,
            bulk_receives,
            turn: 0,
            last_bind: None,
            is_draining: false,
            nudged_at: now,
            phase: Phase::Open,
        }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }
}
