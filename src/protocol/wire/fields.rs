//! The sizes, identifiers and fields that frames and headers are made of.

use std::time::Duration;

use bytes::Buf;

use crate::protocol::error::Violation;
use crate::protocol::item::MAX_PACKET_BYTES;
use crate::units::Time;

pub(in crate::protocol) const PACKET_HEADER_BYTES: usize = 8;
pub(in crate::protocol) const CHUNK_HEADER_BYTES: usize = crate::link::BULK_HEAD_BYTES;
pub(super) const FRAME_HEADER_BYTES: usize = 4;
/// The largest MTU of any RDMA port.
pub(in crate::protocol) const PROBE_BYTES: usize = 4096;
pub(in crate::protocol) static PROBE_PADDING: [u8; PROBE_BYTES] = [0; PROBE_BYTES];
pub(in crate::protocol) const MAX_REASON_BYTES: usize = 512;
/// The loans that each end of a connection may have at once.
pub(in crate::protocol) const LOAN_SLOTS: usize = 4;

/// A call as both ends know it: a slot in the connection's table, and which use of that slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) struct CallId {
    pub(in crate::protocol) slot: u16,
    pub(in crate::protocol) generation: u16,
}

impl CallId {
    /// Stands for the bulk lane's probe in a grant or a chunk.
    pub(in crate::protocol) const PROBE: Self = Self { slot: u16::MAX, generation: u16::MAX };

    #[inline]
    pub(super) fn encode(self) -> [u8; 4] {
        (u32::from(self.generation) << 16 | u32::from(self.slot)).to_le_bytes()
    }

    #[inline]
    pub(super) fn decode([a, b, c, d]: [u8; 4]) -> Self {
        Self { slot: u16::from_le_bytes([a, b]), generation: u16::from_le_bytes([c, d]) }
    }

    pub(super) fn get(bytes: &mut &[u8]) -> Result<Self, Violation> {
        take(bytes).map(Self::decode)
    }
}

/// The low 32 bits of a sender's clock, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) struct Stamp(pub(super) u32);

impl Stamp {
    pub(in crate::protocol) fn at(now: Time) -> Self {
        Self(now.as_nanos() as u32)
    }

    pub(in crate::protocol) fn age(self, now: Time) -> Duration {
        Duration::from_nanos(Self::at(now).0.wrapping_sub(self.0).into())
    }

    /// How far it is ahead of `other`. Between two clocks, only changes in this have a meaning.
    pub(in crate::protocol) fn nanos_after(self, other: Self) -> u32 {
        self.0.wrapping_sub(other.0)
    }

    pub(in crate::protocol) fn earlier_by(self, nanos: u32) -> Self {
        Self(self.0.wrapping_sub(nanos))
    }
}

pub(super) fn encode_hold(hold: Duration) -> [u8; 4] {
    u32::try_from(hold.as_nanos()).unwrap_or(u32::MAX).to_le_bytes()
}

pub(super) fn get_hold(bytes: &mut &[u8]) -> Result<Duration, Violation> {
    Ok(Duration::from_nanos(bytes.try_get_u32_le()?.into()))
}

/// Takes a field of fixed size off the front of `bytes`.
#[inline]
pub(super) fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Violation> {
    let (field, rest) = bytes.split_first_chunk().ok_or(Violation::Truncated)?;
    *bytes = rest;
    Ok(*field)
}

#[inline]
pub(super) fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}

pub(super) fn expect_own_session(session: u32) -> Result<(), Violation> {
    if session == 0 { Ok(()) } else { Err(Violation::NotAgreed("sessions")) }
}

pub(super) mod kind {
    pub(in crate::protocol) const ITEM: u8 = 1;
    pub(in crate::protocol) const METHOD: u8 = 2;
    pub(in crate::protocol) const RESET: u8 = 3;
    pub(in crate::protocol) const WINDOW: u8 = 4;
    pub(in crate::protocol) const GRANT: u8 = 5;
    pub(in crate::protocol) const STAMP: u8 = 6;
    pub(in crate::protocol) const REPORT: u8 = 7;
    pub(in crate::protocol) const RECALL: u8 = 8;
    pub(in crate::protocol) const RETURN: u8 = 9;
    pub(in crate::protocol) const PROBE: u8 = 10;
    pub(in crate::protocol) const READY: u8 = 11;
    pub(in crate::protocol) const GO_AWAY: u8 = 12;
    pub(in crate::protocol) const CLOSE: u8 = 13;
    pub(in crate::protocol) const SESSION: u8 = 14;
    pub(in crate::protocol) const ATTACHMENT: u8 = 15;
    pub(in crate::protocol) const BORROW: u8 = 16;
    pub(in crate::protocol) const LOAN: u8 = 17;
    pub(in crate::protocol) const RELEASE: u8 = 18;
    pub(in crate::protocol) const PING: u8 = 19;
    pub(in crate::protocol) const PONG: u8 = 20;
    pub(in crate::protocol) const BATCH: u8 = 21;
    pub(in crate::protocol) const FRAGMENT: u8 = 22;
    pub(in crate::protocol) const STANDING: u8 = 23;
    pub(in crate::protocol) const READING: u8 = 24;
    pub(in crate::protocol) const UNWANTED: u8 = 25;
    /// A receiver skips unknown kinds from here up.
    pub(in crate::protocol) const FIRST_OPTIONAL: u8 = 0x80;
    pub(in crate::protocol) const TIMES: u8 = 0x81;
}

/// A frame's header and fixed fields, gathered so that they enter the packet in one move.
pub(super) struct Fields {
    bytes: [u8; 36],
    length: usize,
}

impl Fields {
    #[inline]
    pub(super) fn new() -> Self {
        Self { bytes: [0; 36], length: FRAME_HEADER_BYTES }
    }

    #[inline]
    pub(super) fn put<const N: usize>(&mut self, field: [u8; N]) {
        self.bytes[self.length..][..N].copy_from_slice(&field);
        self.length += N;
    }

    /// Appends the header and the fields of a frame that ends with `tail_bytes` more.
    #[inline(always)]
    pub(super) fn append_header_to(
        mut self,
        packet: &mut Vec<u8>,
        kind: u8,
        flags: u8,
        tail_bytes: usize,
    ) {
        let [low, high] = ((self.length - FRAME_HEADER_BYTES + tail_bytes) as u16).to_le_bytes();
        self.bytes[..FRAME_HEADER_BYTES].copy_from_slice(&[kind, flags, low, high]);
        let end = packet.len() + self.length;
        packet.extend_from_slice(&self.bytes);
        packet.truncate(end);
    }

    /// Appends a whole frame, unless that would overflow a slot.
    pub(super) fn append_to(self, packet: &mut Vec<u8>, kind: u8, flags: u8, tail: &[u8]) -> bool {
        let fits = packet.len() + self.length + tail.len() <= MAX_PACKET_BYTES;
        if fits {
            self.append_header_to(packet, kind, flags, tail.len());
            packet.extend_from_slice(tail);
        }
        fits
    }
}
