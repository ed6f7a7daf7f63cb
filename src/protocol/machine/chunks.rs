//! Lets the protocol's owner put chunks straight into their items, and open encrypted ones there.

use super::Protocol;
use crate::link::sealing::SealedBody;
use crate::protocol::event::Event;
use crate::protocol::transfer::{Transfer, TransferKey};
use crate::protocol::unopened::Unopened;
use crate::units::{BULK_TAG_BYTES, ConnectionId, Time};

impl Protocol {
    /// The buffer to which the connection's next chunk may be appended as it comes, if that has `size`
    /// bytes with its tags. What is then handed over is [`Placed`](crate::link::Placed).
    pub(crate) fn chunk_destination(&mut self, id: ConnectionId, size: usize) -> &mut Vec<u8> {
        self.calls
            .reassembly
            .destination(id, self.connections[id].issued_grants.next_transfer(size))
    }

    /// Whether that buffer has chunks that have yet to be opened. A chunk may then be appended only whole.
    pub(crate) fn is_destination_sealed(&self, id: ConnectionId, size: usize) -> bool {
        let key = self.connections[id].issued_grants.next_transfer(size);
        key.and_then(|key| self.calls.reassembly.get(key)).is_some_and(Transfer::has_sealed_chunks)
    }

    /// Takes the `body` that ends that buffer, to be opened later, ahead of the chunk's handing over.
    /// Gives it back if it adds to no item.
    pub(crate) fn keep_sealed(&mut self, id: ConnectionId, body: SealedBody) -> Option<SealedBody> {
        let key = self.connections[id].issued_grants.next_transfer(body.len() + BULK_TAG_BYTES);
        let transfer = key.and_then(|key| self.calls.reassembly.get_mut(key));
        let Some((key, transfer)) = key.zip(transfer).filter(|_| body.len() > 0) else {
            return Some(body);
        };
        transfer.keep_sealed(body);
        self.calls.events.push_back(Event::ChunksToOpen(key));
        None
    }

    /// An item's chunks that have yet to be opened, and the connection that they have come by.
    pub(crate) fn lend_unopened(&mut self, key: TransferKey) -> Option<(ConnectionId, Unopened)> {
        let transfer = self.calls.reassembly.get_mut(key)?;
        Some((transfer.origin.connection, transfer.lend_unopened(key)?))
    }

    /// Takes them back, once they have all been opened.
    pub(crate) fn handle_opened(&mut self, now: Time, id: ConnectionId, opened: Unopened) {
        let Self { connections, calls, grantor, .. } = self;
        let key = opened.key;
        let Some(is_whole) = calls.reassembly.take_back(opened) else { return };
        if !is_whole {
            calls.events.push_back(Event::ChunksToOpen(key));
        }
        if let Err(violation) = grantor.on_more(now, calls, connections, key, is_whole) {
            calls.close(connections, id, violation.into());
        } else if connections[id].may_have_output() {
            connections.touch(id);
        }
    }
}
