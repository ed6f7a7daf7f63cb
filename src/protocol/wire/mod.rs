//! Wire version 2: the bytes of packets, frames and chunks. `docs/wire-format.md` specifies them.

mod control;
mod fields;
mod frame;
mod header;
mod item;

pub(super) use self::control::{Control, LoanSlot, Terms};
pub(super) use self::fields::{
    CHUNK_HEADER_BYTES, CallId, LOAN_SLOTS, MAX_REASON_BYTES, PACKET_HEADER_BYTES, PROBE_BYTES,
    PROBE_PADDING, Stamp,
};
pub(super) use self::frame::{
    Echo, FRAGMENT_HEADER_BYTES, Frame, MAX_FRAGMENT_BYTES, RawFrame, Report, ServerTimes,
};
pub(super) use self::header::{ChunkHeader, PacketHeader};
pub(super) use self::item::{ANNOUNCEMENT_BYTES, Content, ITEM_HEADER_BYTES, ItemFrame, Position};
