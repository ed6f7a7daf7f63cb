//! Stands in for the cipher in a build without the `tls` feature.

use super::error::Forged;
use crate::units::Lane;

/// No connection has one in this build.
pub(crate) enum Seal {}

impl Seal {
    pub(super) fn seal(&mut self, _: Lane, _: &mut Vec<u8>) {
        match *self {}
    }

    pub(super) fn open(&mut self, _: Lane, _: &mut Vec<u8>) -> Result<(), Forged> {
        match *self {}
    }
}
