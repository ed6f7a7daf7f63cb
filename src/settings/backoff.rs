//! How long to pause between attempts.

use std::time::Duration;

const GROWTH: f64 = 1.6;
/// Clients that lost a server at the same moment must not all come back at the same moment.
const JITTER: f64 = 0.2;

/// Pauses that grow with each failure in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Backoff {
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
}

impl Backoff {
    pub(crate) const RECONNECT: Self =
        Self { first: Duration::from_millis(10), longest: Duration::from_secs(2) };

    pub(crate) fn is_valid(self) -> bool {
        !self.first.is_zero() && self.first <= self.longest
    }

    pub(crate) fn pause(self, earlier_failures: u32) -> Duration {
        let grown = self.first.as_secs_f64() * GROWTH.powf(earlier_failures.into());
        let jitter = 1.0 + JITTER * (2.0 * fastrand::f64() - 1.0);
        Duration::try_from_secs_f64(grown.min(self.longest.as_secs_f64()) * jitter)
            .unwrap_or(self.longest)
    }
}
