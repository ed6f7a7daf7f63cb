//! A timer for pacing, which tokio's are too coarse for: they tick in milliseconds.

use std::io;
use std::task::{Context, Poll};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::net::unix::pipe;

use crate::units::Time;

/// A timerfd in the runtime's reactor.
pub(super) struct Alarm {
    /// Not a pipe, but this is the safe way to have tokio watch a descriptor.
    timer: pipe::Receiver,
    set_for: Option<Time>,
}

impl Alarm {
    pub(super) fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        Ok(Self { timer: pipe::Receiver::from_owned_fd_unchecked(timer)?, set_for: None })
    }

    /// Has `cx` woken at `time`, which is later than `now`.
    pub(super) fn set(&mut self, time: Time, now: Time, cx: &mut Context<'_>) -> io::Result<()> {
        // Setting a timerfd forgets its expiries, so only tokio's note of them needs clearing.
        while let Poll::Ready(()) = self.timer.poll_read_ready(cx)? {
            let _ = self.timer.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
            self.set_for = None;
        }
        if self.set_for != Some(time) {
            let it_value = Timespec::try_from(time.since(now)).map_err(io::Error::other)?;
            let once = Itimerspec { it_value, it_interval: Timespec::default() };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
            self.set_for = Some(time);
        }
        Ok(())
    }
}
