//! How packets enter and leave the protocol.

use crate::link::Lending;
use crate::units::{ConnectionId, Lane};

/// A packet, and what the link knows about its journey.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inbound<'a> {
    pub(crate) connection: ConnectionId,
    pub(crate) lane: Lane,
    pub(crate) bytes: &'a [u8],
    /// It met a queue that was long enough to mark it.
    pub(crate) marked: bool,
    /// What was waiting with it in this end's inbound queue.
    pub(crate) backlog_bytes: u64,
}

/// Where packets go. Its methods mean what those of a link do.
pub(crate) trait Wire {
    fn can_send(&mut self, connection: ConnectionId, lane: Lane) -> bool;
    fn send(&mut self, connection: ConnectionId, lane: Lane, head: &[u8], body: &[u8]);
    fn flush(&mut self, connection: ConnectionId);

    fn lending(&mut self) -> Option<&mut dyn Lending> {
        None
    }
}

/// A wire that takes nothing, so that whatever is written waits for `transmit`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NoWire;

impl Wire for NoWire {
    fn can_send(&mut self, _: ConnectionId, _: Lane) -> bool {
        false
    }

    fn send(&mut self, _: ConnectionId, _: Lane, _: &[u8], _: &[u8]) {
        unreachable!("nothing is sent before `can_send` has agreed");
    }

    fn flush(&mut self, _: ConnectionId) {}
}
