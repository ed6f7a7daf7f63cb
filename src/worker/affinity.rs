//! Keeps a thread with one worker, so that threads do not share cache lines.
//!
//! tokio cannot pin a task to a thread, so this is a preference and never a rule. A driver makes
//! the thread that it runs on prefer its worker, since the tasks that it wakes run there next. A
//! thread that keeps meeting other callers at a busy worker moves on to another worker.

use std::cell::Cell;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::units::Time;

/// Workers beyond this many share the counts of a [`PerWorker`].
const STRIPES: usize = 16;
/// A worker is contended if it takes this many calls, from threads that take turns this often, within
/// one [`CONTENTION_PERIOD`].
const BUSY_CALLS: u32 = 256;
const BUSY_TURNS: u32 = 16;
const CONTENTION_PERIOD: Duration = Duration::from_millis(100);

thread_local!(static PREFERRED: Cell<usize> = const { Cell::new(0) });

/// The index of the worker that this thread should use, where there are that many.
#[inline]
pub(crate) fn preferred_worker() -> usize {
    PREFERRED.get()
}

#[inline]
pub(crate) fn prefer_worker(index: usize) {
    PREFERRED.set(index);
}

/// A number that no other live thread has.
#[inline]
fn thread_id() -> usize {
    PREFERRED.with(|own| std::ptr::from_ref(own).addr())
}

/// Notices when several threads keep a worker busy. Each turn moves its state to another core.
#[derive(Debug, Default)]
pub(super) struct Contention {
    last_caller: usize,
    since: Time,
    calls: u32,
    turns: u32,
}

impl Contention {
    /// Counts a call from this thread. `has_company` says whether others are under way, since a lone
    /// task that moves between threads would gain nothing from more workers.
    #[inline]
    pub(super) fn on_call(&mut self, now: Time, has_company: impl FnOnce() -> bool) -> bool {
        self.calls = self.calls.saturating_add(1);
        if std::mem::replace(&mut self.last_caller, thread_id()) == thread_id() || !has_company() {
            return false;
        }
        self.turns += 1;
        let is_recent = now < self.since + CONTENTION_PERIOD;
        let is_contended = is_recent && self.calls >= BUSY_CALLS && self.turns >= BUSY_TURNS;
        if is_contended || !is_recent {
            (self.since, self.calls, self.turns) = (now, 0, 0);
        }
        is_contended
    }
}

/// A value that each call holds a reference to, with a reference count for each worker.
///
/// Cloning one `Arc` for every call would make all cores write to one cache line.
pub struct PerWorker<T> {
    value: T,
    copies: [OnceLock<Arc<Padded<T>>>; STRIPES],
}

/// Processors fetch cache lines in pairs, so this keeps two counts that far apart.
#[derive(Debug)]
#[repr(align(128))]
pub struct Padded<T>(T);

impl<T: Clone> PerWorker<T> {
    /// Wraps a value that is cheap to clone, such as an `Arc`.
    pub fn new(value: T) -> Self {
        Self { value, copies: Default::default() }
    }

    /// A reference that is counted on this thread's worker.
    #[inline]
    pub fn local(&self) -> Arc<Padded<T>> {
        let copy = &self.copies[preferred_worker() % STRIPES];
        copy.get_or_init(|| Arc::new(Padded(self.value.clone()))).clone()
    }
}

impl<T> Deref for PerWorker<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> fmt::Debug for PerWorker<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerWorker").finish_non_exhaustive()
    }
}
