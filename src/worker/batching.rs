//! Decides whether a write leaves at once, or waits for the other tasks that are ready.
//!
//! A writer cannot see whether its siblings in a `join!`, or other tasks, are about to write too.
//! The last round is a good guess, where a *round* is the time between two polls of the links. A
//! wrong guess costs one packet or one task switch, and is corrected by the next round. Nothing
//! ever waits for a timer.

#[derive(Debug, Default)]
pub(super) struct Batching {
    /// Writes in this round.
    writes: u32,
    last_round_had_several: bool,
}

impl Batching {
    /// Counts a write, and returns whether it is likely to be the only one of its round.
    #[inline]
    pub(super) fn on_write(&mut self) -> bool {
        self.writes = self.writes.saturating_add(1);
        self.writes == 1 && !self.last_round_had_several
    }

    /// Whether no write is waiting for others, so that sending now would split no batch.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.writes <= u32::from(!self.last_round_had_several)
    }

    /// Ends the round, and returns whether it had any writes.
    #[inline]
    pub(super) fn end_round(&mut self) -> bool {
        let writes = std::mem::take(&mut self.writes);
        if writes > 0 {
            self.last_round_had_several = writes > 1;
        }
        writes > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_waits_only_after_a_round_of_several() {
        let mut batching = Batching::default();
        let mut round = |writes: usize| {
            let leave_at_once = (0..writes).filter(|_| batching.on_write()).count();
            assert_eq!(batching.end_round(), writes > 0);
            leave_at_once
        };
        assert_eq!([1, 1, 3, 0, 3, 1, 1].map(&mut round), [1, 1, 1, 0, 0, 0, 1]);
    }
}
