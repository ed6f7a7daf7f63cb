//! Which link a connection takes, and why.

use std::fmt;

use crate::link::LinkKind;

/// The link of a channel's latest connection, and the reason for it. It displays as both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkChoice {
    pub(super) kind: Option<LinkKind>,
    pub(super) reason: String,
    pub(super) is_encrypted: bool,
    pub(super) is_multiplexed: bool,
    /// It is gRPC only because the server hung up on Weir, as a proxy also does while a server is down.
    pub(super) is_tentative: bool,
}

impl LinkChoice {
    pub(crate) fn unconnected() -> Self {
        Self {
            kind: None,
            reason: "not connected yet".into(),
            is_encrypted: false,
            is_multiplexed: false,
            is_tentative: false,
        }
    }

    /// The link, which is never `Auto`. `None` until the channel has connected.
    pub fn kind(&self) -> Option<LinkKind> {
        self.kind
    }

    /// Why it was taken, with the cause for each better link that was passed over.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Whether the connection's packets are encrypted and authenticated.
    pub fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    /// Whether the connection passes through the hosts' multiplexers. The link is then theirs.
    pub fn is_multiplexed(&self) -> bool {
        self.is_multiplexed
    }
}

impl fmt::Display for LinkChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let link = self.kind.map_or("no link", LinkKind::name);
        let encrypted = if self.is_encrypted { ", encrypted" } else { "" };
        write!(f, "{link}{encrypted} ({})", self.reason)
    }
}
