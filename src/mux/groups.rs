//! Divides other hosts into groups, and the groups among as many threads as the load needs.
//!
//! A group has its own queues and segments, and shares nothing with the others on a packet's way.
//! So a thread can take one over whole. With `n` threads, thread `t` serves every `n`th group from
//! the `t`th.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::poller::Poller;
use super::switch::{Shared, Switch};
use crate::link::mux::MAX_GROUPS;
use crate::link::verbs::expect_release_by;
use crate::settings::{Host, Wait};
use crate::worker::Spinner;

pub(super) const MAX_THREADS: usize = 8;
/// A thread's load is the percentage of this time in which it had work.
const LOAD_INTERVAL: Duration = Duration::from_millis(100);
/// Beyond this load, packets begin to wait for their thread, and another is started.
const HIGH_LOAD: u32 = 50;
/// The last thread ends when the others would have had less than this, for this many intervals.
const LOW_LOAD: (u32, u32) = (25, 10);

pub(super) struct Group {
    switch: Mutex<Switch>,
    poller: Arc<Poller>,
}

impl Group {
    pub(super) fn inspect<T>(&self, look: impl FnOnce(&Switch) -> T) -> T {
        look(&self.switch.lock())
    }

    /// Works on the switch, and has its thread look at the result.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Switch) -> T) -> T {
        let result = work(&mut self.switch.lock());
        self.poller.wake_by_ref();
        result
    }
}

/// The groups for one RDMA port, of which there are as many as there may be threads.
#[derive(Default)]
struct Bank {
    port: Option<String>,
    trunks: usize,
}

pub(super) struct Groups {
    groups: [OnceLock<Group>; MAX_GROUPS],
    banks: Mutex<Vec<Bank>>,
    shared: Shared,
    wait: Wait,
    max_threads: usize,
    threads: AtomicUsize,
    handles: Mutex<Vec<JoinHandle<()>>>,
    loads: [AtomicU32; MAX_THREADS],
    is_stopped: AtomicBool,
    panicked: Notify,
}

impl Groups {
    pub(super) fn new(shared: Shared, wait: Wait, max_threads: usize) -> Arc<Self> {
        let (groups, banks, threads, handles, loads, is_stopped, panicked) = Default::default();
        Arc::new(Self {
            groups,
            banks,
            shared,
            wait,
            max_threads,
            threads,
            handles,
            loads,
            is_stopped,
            panicked,
        })
    }

    pub(super) fn get(&self, index: usize) -> Option<&Group> {
        self.groups.get(index)?.get()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().map_while(OnceLock::get)
    }

    pub(super) fn threads(&self) -> usize {
        self.threads.load(SeqCst)
    }

    pub(super) fn max_threads(&self) -> usize {
        self.max_threads
    }

    /// The group for a new trunk, through an RDMA `port` or over TCP. They take turns. Must be called
    /// within a tokio runtime.
    pub(super) fn choose(self: &Arc<Self>, port: Option<String>) -> io::Result<usize> {
        let mut banks = self.banks.lock();
        let suits = |bank: &Bank| port.is_none() || bank.port.is_none() || bank.port == port;
        let bank = banks.iter().position(suits).unwrap_or(banks.len());
        let first = bank * self.max_threads;
        let cells = self.groups.get(first..first + self.max_threads);
        let cells =
            cells.ok_or_else(|| io::Error::other("it is using as many RDMA ports as it can"))?;
        for (index, cell) in (first..).zip(cells).filter(|(_, cell)| cell.get().is_none()) {
            let poller = Poller::new()?;
            let switch = Mutex::new(Switch::new(index, poller.clone(), self.shared.clone()));
            cell.get_or_init(|| Group { switch, poller });
        }
        if bank == banks.len() {
            if self.threads() == 0 {
                self.add_thread(0)?;
            }
            banks.push(Bank::default());
            self.wake_all();
        }
        let bank = &mut banks[bank];
        (bank.port, bank.trunks) = (port.or(bank.port.take()), bank.trunks + 1);
        Ok(first + (bank.trunks - 1) % self.max_threads)
    }

    /// Ends the threads, and with them every session.
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.wake_all();
        // The last of them destroys the groups.
        expect_release_by(self.handles.lock().drain(..));
    }

    /// Waits until a thread has panicked.
    pub(super) async fn panicked(&self) {
        self.panicked.notified().await;
    }

    fn wake_all(&self) {
        self.iter().for_each(|group| group.poller.wake_by_ref());
    }

    /// Starts thread `index`, if that is the next.
    pub(super) fn add_thread(self: &Arc<Self>, index: usize) -> io::Result<()> {
        let mut handles = self.handles.lock();
        if index < self.max_threads
            && !self.is_stopped.load(SeqCst)
            && self.threads.compare_exchange(index, index + 1, SeqCst, SeqCst).is_ok()
        {
            let groups = self.clone();
            let thread = std::thread::Builder::new().name(format!("weir-mux-{index}"));
            let started = thread.spawn(move || groups.serve(index));
            handles.retain(|handle| !handle.is_finished());
            handles.push(started.inspect_err(|_| self.threads.store(index, SeqCst))?);
            self.wake_all();
        }
        Ok(())
    }

    fn serve(self: Arc<Self>, thread: usize) {
        scopeguard::defer! {
            if std::thread::panicking() {
                self.panicked.notify_one();
            }
        }
        let (mut spinner, mut now) = (Spinner::default(), Host::Real.now());
        let (mut since, mut busy_time, mut quiet_intervals) = (now, Duration::ZERO, 0);
        while !self.is_stopped.load(SeqCst) && thread < self.threads() {
            let own = || self.iter().skip(thread).step_by(self.threads().max(1));
            let (started, is_busy) =
                (now, own().fold(false, |any, it| any | it.switch.lock().turn(now)));
            if is_busy {
                spinner.on_arrival(now);
            } else if !spinner.keeps_polling(self.wait, now) {
                sleep(own());
            }
            now = Host::Real.now();
            busy_time += if is_busy { now.since(started) } else { Duration::ZERO };
            if now >= since + LOAD_INTERVAL {
                let load = (100.0 * busy_time.div_duration_f64(now.since(since))) as u32;
                let is_quiet = self.on_load(
                    thread,
                    load,
                    own().filter(|it| it.inspect(Switch::has_sessions)).count(),
                );
                quiet_intervals = if is_quiet { quiet_intervals + 1 } else { 0 };
                (since, busy_time) = (now, Duration::ZERO);
                if quiet_intervals >= LOW_LOAD.1
                    && self.threads.compare_exchange(thread + 1, thread, SeqCst, SeqCst).is_ok()
                {
                    return self.wake_all();
                }
            }
        }
    }

    /// Starts a thread if this one has more work than it should, in several groups. Returns whether
    /// the others could do this one's.
    pub(super) fn on_load(
        self: &Arc<Self>,
        thread: usize,
        load: u32,
        groups_in_use: usize,
    ) -> bool {
        self.loads[thread].store(load, SeqCst);
        let threads = self.threads();
        if load > HIGH_LOAD
            && groups_in_use > 1
            && let Err(error) = self.add_thread(threads)
        {
            tracing::warn!(%error, "cannot start another thread");
        }
        let total: u32 = self.loads[..threads].iter().map(|load| load.load(SeqCst)).sum();
        thread + 1 == threads && total < LOW_LOAD.0 * thread as u32
    }
}

/// Waits until one of the groups has something to do.
fn sleep<'a>(groups: impl Iterator<Item = &'a Group>) {
    let (mut limit, mut descriptors) = (Duration::MAX, SmallVec::<[_; MAX_THREADS]>::new());
    for group in groups {
        let Some(time) = group.switch.lock().prepare_to_sleep(Host::Real.now()) else { return };
        limit = limit.min(time);
        descriptors.push(PollFd::new(&*group.poller, PollFlags::IN));
    }
    // An interrupted wait only costs a turn.
    let _ = poll(&mut descriptors, Timespec::try_from(limit).ok().as_ref());
}
