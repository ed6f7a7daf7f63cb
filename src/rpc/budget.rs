//! Limits the load that a channel adds by hedging, and by retrying calls that a server has answered.

use std::sync::atomic::{AtomicU32, Ordering};

/// This many extra attempts may be made at once.
const BURST: u32 = 100;
/// Beyond those, each has to be earned by this many calls that have not failed. So servers that fail
/// every call soon get no more calls than they would without retries.
const ANSWERS_PER_ATTEMPT: u32 = 5;

#[derive(Debug, Default)]
pub(super) struct Budget {
    /// The answers that it would take to refill it.
    debt: AtomicU32,
}

impl Budget {
    pub(super) fn try_spend(&self) -> bool {
        let spend = |debt| {
            Some(debt + ANSWERS_PER_ATTEMPT).filter(|&debt| debt <= BURST * ANSWERS_PER_ATTEMPT)
        };
        self.debt.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok()
    }

    /// While the budget is full this only reads, so threads do not contend for it.
    #[inline]
    pub(super) fn on_answer(&self) {
        let repay = |debt: u32| debt.checked_sub(1);
        let _ = self.debt.fetch_update(Ordering::Relaxed, Ordering::Relaxed, repay);
    }
}
