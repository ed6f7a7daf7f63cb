//! How an endpoint waits for traffic.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// How an endpoint waits for traffic. It never blocks a thread, and lets other tasks run in
/// between in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Polls for up to 100 µs after traffic and then sleeps. It polls less often while that does
    /// not pay. On a current-thread runtime, it lets other threads have its core after 15 µs, unless
    /// one of those has lately kept the core for a millisecond.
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
