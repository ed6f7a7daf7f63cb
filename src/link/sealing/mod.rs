//! The keys of a link's encrypted connections, which stand between it and the protocol.

#[cfg(feature = "tls")]
mod cipher;
mod error;
#[cfg(all(any(test, fuzzing), feature = "tls"))]
pub(crate) mod fuzz;
#[cfg(not(feature = "tls"))]
mod no_cipher;

#[cfg(feature = "tls")]
pub(crate) use self::cipher::{Seal, Secret};
use self::error::Forged;
#[cfg(not(feature = "tls"))]
pub(crate) use self::no_cipher::Seal;
use super::{BULK_HEAD_BYTES, ByConnection};
use crate::units::{BULK_TAG_BYTES, ConnectionId, Lane};

#[derive(Default)]
pub(crate) struct Seals {
    by_connection: ByConnection<Box<Seal>>,
    /// The latest packet that has been sealed, and room for the latest short one that has been opened.
    sealed: Vec<u8>,
    opened: Vec<u8>,
}

impl Seals {
    pub(crate) fn insert(&mut self, id: ConnectionId, seal: Box<Seal>) {
        self.by_connection.insert(id, seal);
    }

    pub(crate) fn remove(&mut self, id: ConnectionId) {
        self.by_connection.remove(id);
    }

    /// The packet as it has to be sent, unless the connection is not encrypted.
    #[inline]
    pub(crate) fn seal(
        &mut self,
        id: ConnectionId,
        lane: Lane,
        head: &[u8],
        body: &[u8],
    ) -> Option<&[u8]> {
        self.by_connection.get_mut(id)?.seal(lane, head, body, &mut self.sealed);
        Some(&self.sealed)
    }

    pub(crate) fn has(&mut self, id: ConnectionId) -> bool {
        self.by_connection.get_mut(id).is_some()
    }

    /// A short packet as the peer's protocol made it.
    #[inline]
    pub(crate) fn open_short<'a>(
        &'a mut self,
        id: ConnectionId,
        packet: &'a [u8],
    ) -> Result<&'a [u8], Forged> {
        match self.by_connection.get_mut(id) {
            Some(seal) => seal.open_short(packet, &mut self.opened).ok_or(Forged(Lane::Short)),
            None => Ok(packet),
        }
    }

    /// Opens the chunk that makes up the last `size` bytes of `buffer`, and takes its tags off. Returns
    /// its header, and its size without them.
    pub(crate) fn open_chunk(
        &mut self,
        id: ConnectionId,
        head: &[u8],
        buffer: &mut Vec<u8>,
        size: usize,
    ) -> Result<([u8; BULK_HEAD_BYTES], usize), Forged> {
        let mut open = || {
            let (mut head, start) =
                (<[_; BULK_HEAD_BYTES]>::try_from(head).ok()?, buffer.len().checked_sub(size)?);
            self.by_connection.get_mut(id)?.open_chunk(&mut head, &mut buffer[start..])?;
            buffer.truncate(buffer.len() - BULK_TAG_BYTES);
            Some((head, size - BULK_TAG_BYTES))
        };
        open().ok_or(Forged(Lane::Bulk))
    }
}
