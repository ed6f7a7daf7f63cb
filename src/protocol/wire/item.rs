//! The frame that carries one of a call's items, or announces a large one.

use super::fields::{CallId, FRAME_HEADER_BYTES, Fields, flag, kind, take};
use crate::protocol::error::Violation;
use crate::protocol::item::{ItemKind, Label};
use crate::protocol::method::MethodId;

/// What a frame adds to an item that has no timeout.
pub(in crate::protocol) const ITEM_HEADER_BYTES: usize = FRAME_HEADER_BYTES + 6;

/// The flags that any ordinary item may have.
pub(super) const PLAIN_FLAGS: u8 = item_flag::END | item_flag::OPEN | item_flag::TIMEOUT;

mod item_flag {
    pub(super) const KIND: u8 = 0b11;
    pub(super) const END: u8 = 1 << 2;
    pub(super) const COMPRESSED: u8 = 1 << 3;
    pub(super) const OPEN: u8 = 1 << 4;
    pub(super) const TIMEOUT: u8 = 1 << 5;
    pub(super) const LARGE: u8 = 1 << 6;
    pub(super) const ATTACHMENT_FOLLOWS: u8 = 1 << 7;
    /// An attachment is never compressed, and has this in that flag's place.
    pub(super) const LENDABLE: u8 = COMPRESSED;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) struct ItemFrame<'a> {
    pub(in crate::protocol) call: CallId,
    pub(in crate::protocol) position: Position,
    pub(in crate::protocol) label: Label,
    pub(in crate::protocol) content: Content<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) enum Position {
    /// The first item of a request, which opens the call. Its sequence number is zero.
    Open {
        method: MethodId,
        timeout_nanos: Option<u64>,
    },
    Sequence(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) enum Content<'a> {
    Inline(&'a [u8]),
    /// Only the size: the bytes follow on the bulk lane, as they are granted.
    Large(u32),
}

impl<'a> ItemFrame<'a> {
    /// Appends the frame to a packet that has room for it.
    #[inline(always)]
    pub(in crate::protocol) fn append_to(self, packet: &mut Vec<u8>) {
        let bytes = self.append_header_to(packet);
        packet.extend_from_slice(bytes);
    }

    /// Appends all of the frame but the item's bytes, and returns those.
    #[inline(always)]
    pub(in crate::protocol) fn append_header_to(self, packet: &mut Vec<u8>) -> &'a [u8] {
        let mut fields = Fields::new();
        let (kind, flags, bytes) = self.put_fields(&mut fields);
        fields.append_header_to(packet, kind, flags, bytes.len());
        bytes
    }

    #[inline(always)]
    pub(super) fn put_fields(self, out: &mut Fields) -> (u8, u8, &'a [u8]) {
        let Label { kind, compressed, end, attachment_follows, lendable } = self.label;
        let (frame_kind, kind_flags) = match kind {
            ItemKind::Attachment => (kind::ATTACHMENT, 0),
            ItemKind::Batch => (kind::BATCH, 0),
            _ => (kind::ITEM, kind as u8),
        };
        let mut flags = kind_flags
            | flag(end, item_flag::END)
            | flag(compressed, item_flag::COMPRESSED)
            | flag(attachment_follows, item_flag::ATTACHMENT_FOLLOWS)
            | flag(lendable, item_flag::LENDABLE);
        out.put(self.call.encode());
        match self.position {
            Position::Sequence(sequence) => out.put(sequence.to_le_bytes()),
            Position::Open { method, timeout_nanos } => {
                flags |= item_flag::OPEN | flag(timeout_nanos.is_some(), item_flag::TIMEOUT);
                out.put(method.0.to_le_bytes());
                if let Some(nanos) = timeout_nanos {
                    out.put(nanos.to_le_bytes());
                }
            }
        }
        match self.content {
            Content::Inline(bytes) => (frame_kind, flags, bytes),
            Content::Large(size) => {
                out.put(size.to_le_bytes());
                (frame_kind, flags | item_flag::LARGE, &[])
            }
        }
    }

    #[inline(always)]
    pub(super) fn decode(frame_kind: u8, flags: u8, body: &'a [u8]) -> Result<Self, Violation> {
        let has = |bit| flags & bit != 0;
        let Some((&[a, b, c, d, e, f], mut body)) = body.split_first_chunk() else {
            return Err(Violation::Truncated);
        };
        let (call, number) = (CallId::decode([a, b, c, d]), u16::from_le_bytes([e, f]));
        let position = if has(item_flag::OPEN) {
            let timeout = has(item_flag::TIMEOUT).then(|| take(&mut body)).transpose()?;
            let timeout_nanos = timeout.map(u64::from_le_bytes);
            Position::Open { method: MethodId::checked(number)?, timeout_nanos }
        } else {
            Position::Sequence(number)
        };
        let content = if has(item_flag::LARGE) {
            Content::Large(u32::from_le_bytes(take(&mut body)?))
        } else {
            Content::Inline(body)
        };
        let kind = match (frame_kind, flags & item_flag::KIND) {
            (kind::BATCH, _) => ItemKind::Batch,
            (kind::ATTACHMENT, _) => ItemKind::Attachment,
            (_, 0) => ItemKind::Nothing,
            (_, 1) => ItemKind::Head,
            (_, 2) => ItemKind::Message,
            _ => ItemKind::Tail,
        };
        let label = Label {
            kind,
            compressed: kind == ItemKind::Message && has(item_flag::COMPRESSED),
            end: has(item_flag::END),
            attachment_follows: has(item_flag::ATTACHMENT_FOLLOWS),
            lendable: kind == ItemKind::Attachment && has(item_flag::LENDABLE),
        };
        Ok(Self { call, position, label, content })
    }
}
