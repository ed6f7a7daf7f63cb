//! Notices a server that fails far more calls than the others, and ejects it for a while.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The failure rate of a server that fails every call.
const ALWAYS: u32 = 1 << 10;
/// The latest call makes up one part in this many of a failure rate.
const REMEMBERED_CALLS: u32 = 8;
/// Five failures in a row reach this rate, and four do not.
const EJECTING_RATE: u32 = ALWAYS * 45 / 100;
/// Each ejection is twice as long as the one before, until the server has been well for a while.
const FIRST_EJECTION: Duration = Duration::from_secs(1);
const LONGEST_EJECTION: Duration = Duration::from_secs(30);
/// Comparing a server with the others visits them all, so it is not done for every failure.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// How one server's calls have gone lately.
#[derive(Debug, Default)]
pub(super) struct Outlier {
    /// A moving average, out of [`ALWAYS`].
    failure_rate: AtomicU32,
    /// Spares calls the lock and the clock while there is no ejection to end.
    is_ejected: AtomicBool,
    times: Mutex<Times>,
}

#[derive(Debug, Default)]
struct Times {
    /// When its ejection ends, or else when it may next be compared with the others.
    until: Option<Instant>,
    last_ejection: Duration,
}

impl Outlier {
    pub(super) fn is_ejected(&self) -> bool {
        if !self.is_ejected.load(Ordering::Relaxed) {
            return false;
        }
        let times = self.times.lock();
        let is_over = times.until.is_none_or(|until| Instant::now() >= until);
        if is_over {
            self.is_ejected.store(false, Ordering::Relaxed);
        }
        !is_over
    }

    /// Whether any of its last twenty calls or so has failed.
    pub(super) fn is_failing(&self) -> bool {
        self.failure_rate() > 0
    }

    fn failure_rate(&self) -> u32 {
        self.failure_rate.load(Ordering::Relaxed)
    }

    /// Returns the new rate, or `None` if the call has not changed it.
    fn average_in(&self, sample: u32) -> Option<u32> {
        let next = |rate| (rate * (REMEMBERED_CALLS - 1) + sample) / REMEMBERED_CALLS;
        let change = |rate| Some(next(rate)).filter(|&next| next != rate);
        self.failure_rate.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change).ok().map(next)
    }

    pub(super) fn on_answer(&self) {
        if self.average_in(0) == Some(0) {
            self.times.lock().last_ejection = Duration::ZERO;
        }
    }

    /// Returns whether it is time to [`review`](Self::review) the server.
    pub(super) fn on_failure(&self) -> bool {
        self.average_in(ALWAYS);
        if self.failure_rate() < EJECTING_RATE {
            return false;
        }
        let (now, mut times) = (Instant::now(), self.times.lock());
        let is_due = times.until.is_none_or(|until| now >= until);
        if is_due {
            times.until = Some(now + REVIEW_INTERVAL);
        }
        is_due
    }

    /// Ejects the server if it fails twice as often as the `others` that can take calls, and if that
    /// leaves at least half of them all in use. Returns for how long.
    ///
    /// It keeps its failure rate, so one more failure on its return ejects it again.
    pub(super) fn review<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Option<Duration> {
        let (mut ejected, mut in_use, mut sum_of_rates) = (1, 0, 0);
        for other in others {
            if other.is_ejected() {
                ejected += 1;
            } else {
                (in_use, sum_of_rates) =
                    (in_use + 1, sum_of_rates + u64::from(other.failure_rate()));
            }
        }
        if ejected > in_use || 2 * sum_of_rates > in_use * u64::from(self.failure_rate()) {
            return None;
        }
        let mut times = self.times.lock();
        let length = (2 * times.last_ejection).clamp(FIRST_EJECTION, LONGEST_EJECTION);
        *times = Times { until: Some(Instant::now() + length), last_ejection: length };
        self.is_ejected.store(true, Ordering::Relaxed);
        Some(length)
    }
}
