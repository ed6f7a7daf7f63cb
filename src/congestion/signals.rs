//! What controllers need from a link, and what links supply.

use std::fmt;

use super::Controller;

/// A set of things that a link can tell a controller, or do for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signals(u8);

impl Signals {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// Round-trip times.
    pub const DELAY: Self = Self(1);
    /// Congestion marks: ECN in the simulator, and the receiver's own backlog on live links.
    pub const MARKS: Self = Self(2);
    /// The state of every switch port on the way.
    pub const TELEMETRY: Self = Self(4);
    /// Senders that wait for the receiver's allowance and grants.
    pub const GRANTS: Self = Self(8);
    /// What every live link supplies.
    pub const LIVE: Self = Self::DELAY.and(Self::MARKS).and(Self::GRANTS);

    const NAMES: [(Self, &str); 4] = [
        (Self::DELAY, "delay"),
        (Self::MARKS, "congestion marks"),
        (Self::TELEMETRY, "per-hop telemetry"),
        (Self::GRANTS, "receiver grants"),
    ];

    /// The union of two sets.
    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether all of `other` is in this set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The set as the handshake carries it.
    pub(crate) fn bits(self) -> u64 {
        self.0.into()
    }

    /// None if any bit is unknown to this build.
    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        let known = Self::NAMES.iter().fold(Self::NONE, |all, (signal, _)| all.and(*signal));
        u8::try_from(bits).ok().map(Self).filter(|&set| known.contains(set))
    }

    /// Checks that these signals, which `supplier` gives, are enough for the controller `name`.
    pub(crate) fn check(
        self,
        supplier: &str,
        name: &str,
        controller: &dyn Controller,
    ) -> Result<(), PairingError> {
        match Self(controller.needs().0 & !self.0) {
            Self::NONE => Ok(()),
            missing => {
                Err(PairingError { controller: name.into(), supplier: supplier.into(), missing })
            }
        }
    }
}

impl fmt::Display for Signals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let present = Self::NAMES.iter().filter(|(signal, _)| self.contains(*signal));
        let names: Vec<_> = present.map(|(_, name)| *name).collect();
        if names.is_empty() { f.pad("nothing") } else { f.pad(&names.join(" and ")) }
    }
}

/// A controller was paired with a link on which it would do nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[error("congestion controller {controller} needs {missing}, which {supplier} does not supply")]
pub(crate) struct PairingError {
    controller: String,
    supplier: String,
    pub(super) missing: Signals,
}
