//! The calls whose callers poll a worker's links themselves.

use std::task::Waker;

use super::spin::Spinner;

/// They share one waker, as the siblings in a `join!` do, and each has woken that. So none of them
/// needs a packet to be noticed for it.
#[derive(Debug, Default)]
pub(super) struct Leaders {
    /// It may be too low, which only costs a wake-up, but is never too high.
    count: usize,
    /// Tells their waker from others.
    waker: usize,
    spinner: Spinner,
}

impl Leaders {
    #[inline]
    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// Adds a new call, unless the leaders are another task's.
    #[inline]
    pub(super) fn try_join(&mut self, waker: Option<&Waker>) -> bool {
        let waker = waker.map_or(0, |waker| waker.data().addr());
        let joins = self.count == 0 || self.waker == waker;
        if joins {
            (self.count, self.waker) = (self.count + 1, waker);
        }
        joins
    }

    #[inline]
    pub(super) fn leave(&mut self) {
        self.count = self.count.saturating_sub(1);
    }

    /// Stops counting on them, since they may have been left unpolled.
    pub(super) fn forget(&mut self) {
        self.count = 0;
    }

    #[inline]
    pub(super) fn spinner(&mut self) -> &mut Spinner {
        &mut self.spinner
    }
}
