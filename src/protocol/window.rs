//! A stream's window: how much of it may be unread, what its items cost, and how it follows the path.

use std::time::Duration;

use super::event::CallKey;
use super::item::ItemKind;
use crate::units::Time;

/// How much of one direction of a call may be unread at first, in [`window_cost`]s.
pub(super) const FIRST_WINDOW: u32 = 256 << 10;
/// The most that it grows to. A receiver holds its peer to this.
pub(super) const MAX_WINDOW: u32 = 32 << 20;
/// A reader hands window back in steps of this size.
pub(super) const WINDOW_STEP: u32 = FIRST_WINDOW / 4;
/// A message counts as its size up to the first of these, and beyond that as a quarter of it, since it
/// needs more ahead of it to hide the wait for its grants. It counts as the second at most, so that
/// one can be written while a second crosses and a third is read.
const MESSAGE_COSTS: [usize; 2] = [8 << 10, 96 << 10];
/// A message that waits for a grant is read two round trips after it is written, at best.
const PROMPT_ROUND_TRIPS: u32 = 3;

/// What an item takes of its stream's window.
#[inline]
pub(super) fn window_cost(kind: ItemKind, size: usize) -> u32 {
    match kind {
        ItemKind::Batch => queued_cost(size) as u32,
        ItemKind::Message => {
            queued_cost(size.min((size / 4).clamp(MESSAGE_COSTS[0], MESSAGE_COSTS[1]))) as u32
        }
        _ => 0,
    }
}

/// The memory that an item takes in a queue, with its entry there.
pub(super) const fn queued_cost(size: usize) -> usize {
    size + 64
}

/// The window that a sender uses for each stream of one connection.
///
/// It doubles when a stream fills it and half comes back within a few round trips. Then neither the
/// reader nor the path's rate was holding the stream back, so the window was.
#[derive(Debug)]
pub(super) struct StreamWindow {
    bytes: u32,
    trial: Option<Trial>,
}

/// A stream that has filled its window, and how much it has had back since.
#[derive(Debug)]
struct Trial {
    call: CallKey,
    ends: Time,
    returned: u32,
}

impl StreamWindow {
    pub(super) fn new() -> Self {
        Self { bytes: FIRST_WINDOW, trial: None }
    }

    #[inline]
    pub(super) fn bytes(&self) -> u32 {
        self.bytes
    }

    /// A write has filled a stream's window.
    pub(super) fn on_full(&mut self, now: Time, call: CallKey, round_trip: Duration) {
        if self.trial.as_ref().is_none_or(|trial| now > trial.ends) {
            let ends = now + round_trip.saturating_mul(PROMPT_ROUND_TRIPS);
            self.trial = Some(Trial { call, ends, returned: 0 });
        }
    }

    /// A stream's reader has handed `bytes` back.
    pub(super) fn on_return(&mut self, now: Time, call: CallKey, bytes: u32) {
        let Some(trial) = self.trial.as_mut().filter(|it| it.call == call && now <= it.ends) else {
            return;
        };
        trial.returned = trial.returned.saturating_add(bytes);
        if trial.returned >= self.bytes / 2 {
            (self.bytes, self.trial) = ((2 * self.bytes).min(MAX_WINDOW), None);
        }
    }
}
