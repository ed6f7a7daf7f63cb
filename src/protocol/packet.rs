//! The short packet that a connection is filling, and the one that is being read.

use bytes::Bytes;

use super::item::MAX_PACKET_BYTES;
use super::wire::PACKET_HEADER_BYTES;
use crate::buffer::Arena;
use crate::units::{ConnectionId, Time};

/// Small items that lie within this many bytes of a packet are copied out of it together.
const STRETCH_BYTES: usize = 1 << 10;
/// The bytes that an empty packet has for frames.
pub(super) const PACKET_ROOM: usize = MAX_PACKET_BYTES - PACKET_HEADER_BYTES;
/// A frame that ends its packet leaves this much for a report, a stamp and standing credit.
pub(super) const FEEDBACK_BYTES: usize = 28 + 8 + 8;

/// A credit is available for the packet whenever it holds a frame.
#[derive(Debug, Default)]
pub(super) struct PacketBuilder {
    /// It is empty while the connection rests, and otherwise starts with room for the header.
    bytes: Vec<u8>,
    /// Credit and the pacer have admitted data, so more items need no check.
    has_items: bool,
}

impl PacketBuilder {
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.len() <= PACKET_HEADER_BYTES
    }

    pub(super) fn has_items(&self) -> bool {
        self.has_items
    }

    #[inline]
    pub(super) fn room(&self) -> usize {
        MAX_PACKET_BYTES - self.bytes.len().max(PACKET_HEADER_BYTES)
    }

    /// The packet so far, for a frame to be appended to.
    #[inline]
    pub(super) fn frames(&mut self) -> &mut Vec<u8> {
        if self.bytes.is_empty() {
            self.bytes.extend_from_slice(&[0; PACKET_HEADER_BYTES]);
        }
        &mut self.bytes
    }

    /// The same, for an item.
    #[inline]
    pub(super) fn items(&mut self) -> &mut Vec<u8> {
        self.has_items = true;
        self.frames()
    }

    pub(super) fn clear(&mut self) {
        self.bytes.truncate(PACKET_HEADER_BYTES);
        self.has_items = false;
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.bytes.capacity()
    }
}

/// A packet whose items are being taken in.
#[derive(Debug)]
pub(super) struct PacketReader<'a> {
    pub(super) now: Time,
    pub(super) connection: ConnectionId,
    /// How many calls the connection had opened before it.
    pub(super) opened_before: u32,
    bytes: &'a [u8],
    /// A copy of the bytes from `start` on. Slicing that costs less than copying each item.
    stretch: Bytes,
    start: usize,
}

impl<'a> PacketReader<'a> {
    #[inline]
    pub(super) fn new(
        now: Time,
        connection: ConnectionId,
        opened_before: u32,
        bytes: &'a [u8],
    ) -> Self {
        Self { now, connection, opened_before, bytes, stretch: Bytes::new(), start: 0 }
    }

    /// Copies an item, which lies in the packet after any that was copied before.
    #[inline(always)]
    pub(super) fn copy(&mut self, item: &[u8], arena: &mut Arena) -> Bytes {
        let offset = item.as_ptr().addr() - self.bytes.as_ptr().addr();
        if offset + item.len() > self.start + self.stretch.len() {
            let rest = &self.bytes[offset..];
            if item.len() == rest.len() || item.len() > STRETCH_BYTES / 2 {
                return arena.copy(item);
            }
            (self.stretch, self.start) =
                (arena.copy(&rest[..rest.len().min(STRETCH_BYTES)]), offset);
        }
        self.stretch.slice(offset - self.start..offset - self.start + item.len())
    }
}
