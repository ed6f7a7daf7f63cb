//! The two ways to run a scenario's traffic.

use std::fmt;
use std::str::FromStr;

use crate::sim::Error;

/// What a scenario's flows are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Each is one message on a queue pair of its own, with no quota.
    Flow,
    /// Each is a call's request, and every host runs Weir's protocol.
    Rpc,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Flow => "flow",
            Self::Rpc => "rpc",
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = [Self::Flow, Self::Rpc].into_iter().find(|mode| mode.to_string() == text);
        found.ok_or_else(|| Error::new(format!("mode must be flow or rpc, not {text:?}")))
    }
}
