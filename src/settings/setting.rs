//! One value that an operator has set.

use std::fmt;

use super::keys::Key;
use crate::Error;

/// One value that an operator has set. It displays with its source.
#[derive(Clone, Debug)]
pub struct Setting {
    pub(super) key: &'static Key,
    pub(super) value: String,
    pub(super) source: String,
}

impl Setting {
    /// Its name in a file, such as `rdma.gid-index`.
    pub fn key(&self) -> &'static str {
        self.key.name
    }

    /// The value, as it would be written in a variable.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// The variable, or the file and the line.
    pub fn source(&self) -> &str {
        &self.source
    }

    pub(super) fn refuse(&self, cause: impl fmt::Display) -> Error {
        Error::config(format!("{}: bad value for {}: {cause}", self.source, self.key()))
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {:?} ({})", self.key(), self.value, self.source)
    }
}
