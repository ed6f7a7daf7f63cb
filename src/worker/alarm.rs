//! Wakes a sleeping driver at a given time.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::net::unix::pipe;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::units::Time;

/// tokio's timer, and for pacing a finer one, since tokio's ticks in milliseconds.
#[derive(Default)]
pub(super) struct Alarm {
    coarse: Option<(Time, Pin<Box<Sleep>>)>,
    /// It is made when traffic is first paced.
    fine: Option<TimerFd>,
}

impl Alarm {
    /// Has `cx` woken at `time`, or returns `Ready` if that has come.
    pub(super) fn poll(&mut self, time: Time, now: Time, cx: &mut Context<'_>) -> Poll<()> {
        let instant = Instant::now() + time.since(now);
        let (set_for, sleep) =
            self.coarse.get_or_insert_with(|| (time, Box::pin(sleep_until(instant))));
        // Moving a timer takes the runtime's lock, and one that rings early does no harm.
        if time < *set_for || *set_for <= now || sleep.is_elapsed() {
            *set_for = time;
            sleep.as_mut().reset(instant);
        }
        sleep.as_mut().poll(cx)
    }

    /// The same to the microsecond. Without a descriptor for that, tokio's timer has to do.
    pub(super) fn poll_fine(&mut self, time: Time, now: Time, cx: &mut Context<'_>) -> Poll<()> {
        // Setting a timerfd to zero would disarm it.
        if time <= now {
            return Poll::Ready(());
        }
        if self.fine.is_none() {
            self.fine = TimerFd::new().ok();
        }
        match self.fine.as_mut().map(|timer| timer.set(time, now, cx)) {
            Some(Ok(())) => Poll::Pending,
            _ => self.poll(time, now, cx),
        }
    }
}

/// A timerfd in the runtime's reactor.
struct TimerFd {
    /// Not a pipe, but this is the safe way to have tokio watch a descriptor.
    timer: pipe::Receiver,
    set_for: Option<Time>,
}

impl TimerFd {
    fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        Ok(Self { timer: pipe::Receiver::from_owned_fd_unchecked(timer)?, set_for: None })
    }

    /// Has `cx` woken at `time`, which is later than `now`.
    fn set(&mut self, time: Time, now: Time, cx: &mut Context<'_>) -> io::Result<()> {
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
