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
use super::{ByConnection, Unread};
use crate::units::{ConnectionId, Lane};

#[derive(Default)]
pub(crate) struct Seals {
    by_connection: ByConnection<Box<Seal>>,
    /// The packet at hand. It is copied here first, out of the peer's and the NIC's reach.
    packet: Vec<u8>,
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
        let seal = self.by_connection.get_mut(id)?;
        gather(&mut self.packet, head, &body);
        seal.seal(lane, &mut self.packet);
        Some(&self.packet)
    }

    /// The packet as the peer's protocol made it, unless the connection is not encrypted.
    #[inline]
    pub(crate) fn open(
        &mut self,
        id: ConnectionId,
        lane: Lane,
        head: &[u8],
        rest: &dyn Unread,
    ) -> Option<Result<&[u8], Forged>> {
        let seal = self.by_connection.get_mut(id)?;
        gather(&mut self.packet, head, rest);
        Some(seal.open(lane, &mut self.packet).map(|()| &self.packet[..]))
    }
}

fn gather(packet: &mut Vec<u8>, head: &[u8], rest: &dyn Unread) {
    packet.clear();
    packet.extend_from_slice(head);
    rest.append_to(packet);
}
