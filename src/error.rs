//! Errors from setting up a channel, a server or an endpoint. Calls fail with a `Status` instead.

use std::fmt;

/// Why a channel could not connect, or a server could not start.
#[derive(Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An address or a setting is wrong. Trying again will not help.
    InvalidConfig,
    /// The server's address could not be bound.
    Bind,
    /// Nothing answered at the address in time.
    Unreachable,
    /// What answered is not a Weir server of a compatible version, or it refused the connection.
    Refused,
    /// The link that was asked for cannot be used between these two ends.
    LinkUnavailable,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidConfig, message)
    }

    /// The kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// This is what `main` prints when it returns an error, so it reads as a sentence.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}
