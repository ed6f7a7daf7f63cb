//! Stands in for the cipher in a build without the `tls` feature.

use crate::units::Lane;

/// No connection has one in this build.
pub(crate) enum Seal {}

impl Seal {
    pub(super) fn seal(&mut self, _: Lane, _: &[u8], _: &[u8], _: &mut Vec<u8>) {
        match *self {}
    }

    pub(super) fn open_short<'a>(&mut self, _: &[u8], _: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        match *self {}
    }

    pub(super) fn open_chunk(&mut self, _: &mut [u8], _: &mut [u8]) -> Option<()> {
        match *self {}
    }
}
