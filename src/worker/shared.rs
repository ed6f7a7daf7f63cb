//! The part of a worker that threads share: its lock, its runtime and its clock.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::{Handle, RuntimeFlavor};

use super::cipher_jobs::Job;
use super::ids::TransportId;
use super::state::State;
use super::transport::Deferred;
use crate::settings::Config;
use crate::stats::Stats;
use crate::units::Time;

/// Room for this many wakers is kept when a burst is over.
const KEPT_DEFERRED: usize = 1024;
/// A watch of the links lasts for this many readings of the clock, about a microsecond in all.
const WATCH_ROUNDS: u32 = 12;
const LOOKS_PER_ROUND: u32 = 4;

/// Processors fetch cache lines in pairs, so workers are kept that far apart.
#[repr(align(128))]
pub(crate) struct Worker {
    state: Mutex<State>,
    /// Threads that are waiting for the lock. Whoever polls in a loop makes way for them.
    contenders: AtomicUsize,
    index: usize,
    is_single_threaded: bool,
    config: Arc<Config>,
    runtime: Handle,
}

impl Worker {
    pub(super) fn new(index: usize, config: Arc<Config>, runtime: Handle) -> Self {
        Self {
            state: Mutex::new(State::new(config.wait, config.host.now())),
            contenders: AtomicUsize::new(0),
            index,
            is_single_threaded: runtime.runtime_flavor() == RuntimeFlavor::CurrentThread,
            config,
            runtime,
        }
    }

    #[inline]
    pub(super) fn index(&self) -> usize {
        self.index
    }

    #[inline]
    pub(super) fn is_single_threaded(&self) -> bool {
        self.is_single_threaded
    }

    #[inline]
    pub(super) fn config(&self) -> &Config {
        &self.config
    }

    #[inline]
    pub(super) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    #[inline]
    pub(super) fn now(&self) -> Time {
        self.config.host.now()
    }

    pub(super) fn stats(&self) -> Stats {
        let now = self.now();
        self.with(|state| state.stats(now))
    }

    /// Whether the worker's runtime has shut down.
    pub(crate) fn has_stopped(&self) -> bool {
        self.with(|state| state.duty().has_stopped())
    }

    /// Whether the runtime has not run for a while, and has yet to catch up with its links.
    pub(crate) fn has_stalled(&self) -> bool {
        let now = self.now();
        self.with(|state| state.ticks().has_stalled(now) && !state.duty().has_stopped())
    }

    /// Works on the state, and then wakes the tasks that this has made ready.
    #[inline]
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        self.holding(self.state.try_lock().unwrap_or_else(|| self.wait_for_lock()), work)
    }

    /// The same if the lock is free.
    pub(super) fn try_with<T>(&self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.state.try_lock().map(|state| self.holding(state, work))
    }

    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, State> {
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let state = self.state.lock();
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        state
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.contenders.load(Ordering::Relaxed) > 0
    }

    /// Watches the links until they may have news, for a microsecond at most, and returns the time.
    /// A look costs far less than a poll, so a packet is seen sooner.
    #[inline]
    pub(super) fn watch_links(&self, state: &mut State) -> Time {
        let mut rounds = 0;
        loop {
            let now = self.now();
            rounds += 1;
            let has_news = (0..LOOKS_PER_ROUND).any(|_| state.may_have_news());
            if has_news || rounds == WATCH_ROUNDS || self.is_contended() {
                return now;
            }
        }
    }

    #[inline]
    fn holding<T>(
        &self,
        mut state: MutexGuard<'_, State>,
        work: impl FnOnce(&mut State) -> T,
    ) -> T {
        let result = work(&mut state);
        if state.deferred().len() > 0 {
            self.release_and_wake(state);
        }
        result
    }

    fn release_and_wake<'a>(&'a self, mut state: MutexGuard<'a, State>) {
        thread_local!(static SPARE: Cell<Deferred> = const { Cell::new(Deferred::EMPTY) });
        if state.deferred().len() == 1
            && let Some(only) = state.deferred().wakers.pop()
        {
            drop(state);
            return only.wake();
        }
        // The lists change places with this thread's empty ones, so that neither has to grow again.
        let mut deferred = SPARE.try_with(Cell::take).unwrap_or_default();
        loop {
            std::mem::swap(state.deferred(), &mut deferred);
            drop(state);
            deferred.wakers.drain(..).for_each(Waker::wake);
            deferred.spent.clear();
            deferred.routes = Vec::new();
            if deferred.jobs.is_empty() {
                break;
            }
            state = self.run_jobs(&mut deferred.jobs);
        }
        if deferred.wakers.capacity().max(deferred.spent.capacity()) <= KEPT_DEFERRED {
            let _ = SPARE.try_with(|spare| spare.set(deferred));
        }
    }

    /// Does the cipher's work, and then takes the lock to pass the results on.
    #[inline(never)]
    fn run_jobs(&self, jobs: &mut Vec<(TransportId, Job)>) -> MutexGuard<'_, State> {
        let done: Vec<_> = jobs.drain(..).map(|(transport, job)| (transport, job.run())).collect();
        let mut state = self.state.try_lock().unwrap_or_else(|| self.wait_for_lock());
        let now = state.advance(self.now());
        for (transport, done) in done {
            state.transport(transport).finish_job(now, done);
            state.flush_later(transport);
        }
        state
    }
}
