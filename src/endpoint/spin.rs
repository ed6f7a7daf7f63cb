//! Decides whether to poll for traffic or to sleep.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::Error;
use crate::units::Time;

/// Longer than a sleeping peer takes to wake and answer, so two sleepers can get back to polling.
const SPIN_LIMIT: Duration = Duration::from_micros(100);
/// While polling never pays, one wait in 2⁶ tries it.
const MAX_MISSES: u32 = 7;

/// How an endpoint waits for traffic. It never blocks a thread, and lets other tasks run in
/// between in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Polls for up to 100 µs after traffic and then sleeps. It polls less often while that does
    /// not pay.
    #[default]
    Adaptive,
    /// Polls for as long as it has connections, which takes a whole core.
    Spin,
    /// Sleeps whenever there is nothing to do, and pays for a wake-up on each lone call.
    Event,
}

impl Wait {
    /// The name that `parse` reads: `adaptive`, `spin` or `event`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Adaptive => "adaptive",
            Self::Spin => "spin",
            Self::Event => "event",
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Wait {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let all = [Self::Adaptive, Self::Spin, Self::Event];
        all.into_iter().find(|wait| wait.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::config(format!("unknown wait mode {name:?}; choose adaptive, spin or event"))
        })
    }
}

/// Polling is wasted when answers are slow or traffic is sparse, and harmful when the peer needs
/// this very core. So each wait that polls in vain doubles the number that do not try.
#[derive(Debug, Default)]
pub(super) struct Spinner {
    since: Option<Time>,
    misses: u32,
    waits_to_skip: u32,
}

impl Spinner {
    /// Nothing has arrived. Once this says no, the wait is over and the next call starts another.
    pub(super) fn keeps_polling(&mut self, wait: Wait, now: Time) -> bool {
        match (wait, self.since) {
            (Wait::Spin, _) => true,
            (Wait::Event, _) => false,
            (Wait::Adaptive, Some(since)) if now.since(since) < SPIN_LIMIT => true,
            (Wait::Adaptive, Some(_)) => {
                self.since = None;
                self.misses = (self.misses + 1).min(MAX_MISSES);
                self.waits_to_skip = (1 << (self.misses - 1)) - 1;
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

    /// Something has arrived.
    pub(super) fn on_arrival(&mut self) {
        if self.since.take().is_some() {
            self.misses = 0;
        }
    }

    /// The wait has ended for some other reason, which proves nothing.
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
        spinner.on_arrival();
        assert!(wait_in_vain(&mut spinner));
        assert!(wait_in_vain(&mut spinner));
    }
}
