//! Who polls a worker's links. This is the wake-up protocol, and it runs under the worker's lock.
//!
//! While anything is waiting for a packet, one of these holds:
//!
//! 1. the driver is *running*, which means that it will be polled again without being woken;
//! 2. the links are *armed*, so that a packet wakes the driver;
//! 3. another task has *borrowed* the links, polls them now, and will give them back.

use std::task::{Context, Poll, Waker};

use crate::units::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Running,
    Armed,
    /// The links may be left like this while nothing waits for them. The next tick takes them back.
    Borrowed,
    Stopped,
}

/// Tells a worker's driver from those that it has replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Epoch(u64);

#[derive(Debug, Default)]
pub(super) struct Duty {
    mode: Mode,
    epoch: Epoch,
    /// The driver's waker and the time of its timer, from when it last parked.
    parked: Option<(Waker, Time)>,
    /// The driver has taken a step since the monitor last looked.
    has_stepped: bool,
    /// It has been replaced, and its replacement has yet to run.
    is_replaced: bool,
}

impl Duty {
    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.mode == Mode::Running
    }

    #[inline]
    pub(super) fn is_borrowed(&self) -> bool {
        self.mode == Mode::Borrowed
    }

    #[inline]
    pub(super) fn has_stopped(&self) -> bool {
        self.mode == Mode::Stopped
    }

    /// Whether the driver's timer would ring later than `time`.
    #[inline]
    pub(super) fn sleeps_past(&self, time: Time) -> bool {
        self.parked.as_ref().is_some_and(|&(_, alarm)| time < alarm)
    }

    /// Counts a step of the driver. False means that it has been replaced, and must end.
    #[inline]
    pub(super) fn step(&mut self, epoch: Epoch) -> bool {
        if epoch == self.epoch {
            (self.has_stepped, self.is_replaced) = (true, false);
        }
        epoch == self.epoch
    }

    /// The driver takes the links.
    #[inline]
    pub(super) fn run(&mut self) {
        self.mode = Mode::Running;
    }

    /// The driver goes to sleep until `alarm`. It must have armed the links, unless they are borrowed.
    pub(super) fn park(&mut self, waker: &Waker, alarm: Time) {
        if self.is_running() {
            self.mode = Mode::Armed;
        }
        match &mut self.parked {
            Some((parked, time)) if parked.will_wake(waker) => *time = alarm,
            parked => *parked = Some((waker.clone(), alarm)),
        }
    }

    /// Has the driver run, and returns its waker if that takes waking it.
    #[inline]
    #[must_use]
    pub(super) fn summon(&mut self) -> Option<Waker> {
        if matches!(self.mode, Mode::Running | Mode::Stopped) {
            return None;
        }
        self.mode = Mode::Running;
        self.parked.as_ref().map(|(waker, _)| waker.clone())
    }

    /// Borrows the links from a driver that has parked. Returns whether they may now be disarmed.
    #[inline]
    pub(super) fn borrow(&mut self) -> bool {
        if self.mode == Mode::Armed {
            self.mode = Mode::Borrowed;
        }
        self.is_borrowed()
    }

    /// Gives borrowed links back, by having `arm` arm them for the driver. If that finds news
    /// instead, the driver is summoned.
    #[must_use]
    pub(super) fn give_back(
        &mut self,
        arm: impl FnOnce(&mut Context<'_>) -> Poll<()>,
    ) -> Option<Waker> {
        let (waker, _) = self.parked.as_ref().filter(|_| self.is_borrowed())?;
        if arm(&mut Context::from_waker(waker)).is_ready() {
            return self.summon();
        }
        self.mode = Mode::Armed;
        None
    }

    /// Replaces a driver that should be running and has taken no step since the last call. The
    /// caller must spawn a driver with the epoch that is returned.
    pub(super) fn replace_if_stuck(&mut self) -> Option<Epoch> {
        let has_stepped = std::mem::take(&mut self.has_stepped);
        if has_stepped || self.is_replaced || !self.is_running() {
            return None;
        }
        (self.epoch, self.is_replaced) = (Epoch(self.epoch.0 + 1), true);
        Some(self.epoch)
    }

    /// A driver has been dropped. Returns whether that was the worker's own, which ends the worker.
    pub(super) fn stop(&mut self, epoch: Epoch) -> bool {
        if epoch == self.epoch {
            self.mode = Mode::Stopped;
        }
        epoch == self.epoch
    }
}
