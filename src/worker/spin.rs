//! Decides whether to poll for traffic or to sleep, and when to let other tasks run.

use std::pin::pin;
use std::task::Context;
use std::time::Duration;

use crate::settings::Wait;
use crate::units::Time;

/// Longer than a sleeping peer takes to wake and answer, so two sleepers can get back to polling.
const SPIN_LIMIT: Duration = Duration::from_micros(100);
/// A wait that has lasted this long was not spent polling, so others want this core.
const LOST_CORE_AFTER: Duration = Duration::from_micros(500);
/// A wait offers its core to other threads once it has outlasted a usual round trip.
const OFFER_AFTER: Duration = Duration::from_micros(15);
/// A thread that keeps an offered core for this long is computing, and not answering a call.
const HOGGED_AFTER: Duration = Duration::from_millis(1);
/// The least and the most time for which the core is then not offered.
const OFFER_PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(10));
/// After this many offers in a row that were not hogged, the next pause is the least again.
const FORGIVEN_AFTER: u32 = 100;
/// While polling never pays, one wait in 2⁶ tries it.
const MAX_MISSES: u32 = 7;
/// How long a task that polls links keeps its thread while it has work.
const BUSY_SLICE: Duration = Duration::from_micros(50);
/// A yield costs about as much as a small call, so on a slow processor it stays on for a least number
/// of steps, within a longer limit.
const BUSY_SLICE_STEPS: u32 = 8;
const LONGEST_SLICE: Duration = Duration::from_micros(250);
/// How long it polls in vain between yields. Each yield costs a system call, so where polls are
/// slow too it makes a least number of them.
const IDLE_SLICE: Duration = Duration::from_micros(5);
const IDLE_SLICE_POLLS: u32 = 16;

/// Lets the runtime run everything else, its I/O and timers included, before it polls `cx` again.
pub(super) fn yield_to_runtime(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

/// What the driver knows of tasks that are waiting for its thread. It cannot see the run queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReadyTasks {
    None,
    /// Some have been woken, and have not written since.
    Woken,
    /// A stream has yielded with more to do.
    Yielded,
}

impl ReadyTasks {
    /// Whether the driver should yield to them. tokio resumes tasks that have yielded in no fixed
    /// order, so a stream is sure to have run only after two yields.
    #[inline]
    pub(super) fn take_turn(&mut self, has_traffic: bool) -> bool {
        *self = match self {
            Self::Yielded => Self::Woken,
            Self::Woken if !has_traffic => Self::None,
            _ => return false,
        };
        true
    }
}

/// Says when a task that polls links has had its thread for long enough.
pub(super) struct Slice {
    started: Time,
    busy_at: Time,
    busy_steps: u32,
    idle_polls: u32,
}

impl Slice {
    #[inline]
    pub(super) fn new(now: Time) -> Self {
        Self { started: now, busy_at: now, busy_steps: 0, idle_polls: 0 }
    }

    #[inline]
    pub(super) fn on_poll(&mut self, now: Time, was_busy: bool) {
        if was_busy {
            (self.busy_at, self.busy_steps, self.idle_polls) = (now, self.busy_steps + 1, 0);
        } else {
            self.idle_polls += 1;
        }
    }

    #[inline]
    pub(super) fn is_over(&self, now: Time) -> bool {
        let is_idle = self.idle_polls >= IDLE_SLICE_POLLS && now >= self.busy_at + IDLE_SLICE;
        is_idle || self.is_used_up()
    }

    /// Whether it is over because of work.
    #[inline]
    pub(super) fn is_used_up(&self) -> bool {
        let limit = if self.busy_steps < BUSY_SLICE_STEPS { LONGEST_SLICE } else { BUSY_SLICE };
        self.busy_at >= self.started + limit
    }
}

/// Polling is wasted when answers are slow or traffic is sparse, and harmful when the peer needs
/// this very core. So each wait that polls in vain doubles the number that do not try.
#[derive(Debug, Default)]
pub(crate) struct Spinner {
    since: Option<Time>,
    misses: u32,
    waits_to_skip: u32,
    offers: Offers,
}

/// Says when a polling thread may offer its core to others.
///
/// Where threads outnumber cores, the one that is to answer may be waiting for this core. But a thread
/// that computes would keep the core for its whole time slice. So each such loss pauses the offers, and
/// for twice as long as the last if that was recent.
#[derive(Debug, Default)]
struct Offers {
    resume_at: Time,
    pause: Duration,
    since_loss: u32,
}

impl Offers {
    fn on_return(&mut self, offered_at: Time, now: Time) {
        if now < offered_at + HOGGED_AFTER {
            self.since_loss = self.since_loss.saturating_add(1);
            return;
        }
        let is_recent = std::mem::take(&mut self.since_loss) < FORGIVEN_AFTER;
        let doubled = if is_recent { 2 * self.pause } else { Duration::ZERO };
        self.pause = doubled.clamp(OFFER_PAUSES.0, OFFER_PAUSES.1);
        self.resume_at = now + self.pause;
    }
}

impl Spinner {
    /// Nothing has arrived. Once this says no, the wait is over and the next call starts another.
    #[inline]
    pub(crate) fn keeps_polling(&mut self, wait: Wait, now: Time) -> bool {
        match (wait, self.since) {
            (Wait::Spin, _) => true,
            (Wait::Event, _) => false,
            (Wait::Adaptive, Some(since)) if now < since + SPIN_LIMIT => true,
            (Wait::Adaptive, Some(_)) => {
                self.since = None;
                self.on_miss();
                false
            }
            (Wait::Adaptive, None) if self.waits_to_skip > 0 => {
                self.waits_to_skip -= 1;
                false
            }
            (Wait::Adaptive, None) => {
                self.since = Some(now);
                true
            }
        }
    }

    /// During an adaptive wait, lets any thread run that is waiting for this core. Hold no lock.
    pub(super) fn offer_core(&mut self, clock: impl Fn() -> Time) {
        let Some(since) = self.since else { return };
        let offered_at = clock();
        if offered_at >= self.offers.resume_at.max(since + OFFER_AFTER) {
            std::thread::yield_now();
            self.offers.on_return(offered_at, clock());
        }
    }

    /// Something has arrived.
    #[inline]
    pub(crate) fn on_arrival(&mut self, now: Time) {
        match self.since.take() {
            Some(since) if now < since + LOST_CORE_AFTER => self.misses = 0,
            Some(_) => self.on_miss(),
            None => {}
        }
    }

    fn on_miss(&mut self) {
        self.misses = (self.misses + 1).min(MAX_MISSES);
        self.waits_to_skip = (1 << (self.misses - 1)) - 1;
    }

    /// The wait has ended for some other reason, which proves nothing.
    #[inline]
    pub(super) fn interrupt(&mut self) {
        self.since = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits in vain, and returns whether it polled.
    fn wait_in_vain(spinner: &mut Spinner) -> bool {
        let polled = spinner.keeps_polling(Wait::Adaptive, Time::ZERO);
        assert!(!polled || !spinner.keeps_polling(Wait::Adaptive, Time::ZERO + SPIN_LIMIT));
        polled
    }

    #[test]
    fn polling_becomes_rare_while_it_does_not_pay_and_returns_when_it_does() {
        let mut spinner = Spinner::default();
        assert!((0..1000).filter(|_| wait_in_vain(&mut spinner)).count() < 25);

        while !spinner.keeps_polling(Wait::Adaptive, Time::ZERO) {}
        spinner.on_arrival(Time::ZERO);
        assert!(wait_in_vain(&mut spinner));
        assert!(wait_in_vain(&mut spinner));
    }

    /// The share of a minute's offers that are made, one a millisecond, if every `nth` loses the core.
    fn share_offered(nth: u32) -> f64 {
        let (mut offers, mut made) = (Offers::default(), 0_u32);
        for now in (0..60_000).map(|it| Time::ZERO + Duration::from_millis(it)) {
            if now >= offers.resume_at {
                made += 1;
                offers.on_return(now, now + HOGGED_AFTER * u32::from(made.is_multiple_of(nth)));
            }
        }
        f64::from(made) / 60_000.0
    }

    #[test]
    fn the_core_is_rarely_offered_beside_a_thread_that_keeps_it() {
        assert!(share_offered(1) < 0.0005 && share_offered(10) < 0.005);
        assert!(share_offered(1000) > 0.98);
    }
}
