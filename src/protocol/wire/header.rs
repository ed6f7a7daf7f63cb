//! The headers that start the packets of each lane.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::fields::{
    CHUNK_HEADER_BYTES, CallId, PACKET_HEADER_BYTES, Stamp, encode_hold, expect_own_session, flag,
    get_hold, take,
};
use crate::protocol::error::Violation;

fn expect_plaintext(key_epoch: u8) -> Result<(), Violation> {
    if key_epoch == 0 { Ok(()) } else { Err(Violation::NotAgreed("encryption")) }
}

/// Starts every packet on the short lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::protocol) struct PacketHeader {
    /// The packet is this header alone, and fills the slot that is set aside for that.
    pub(in crate::protocol) credit_only: bool,
    /// The packet holds items, and so counts towards the sender's congestion window.
    pub(in crate::protocol) has_data: bool,
    /// The sender has no credit left for data.
    pub(in crate::protocol) exhausted: bool,
    /// How many credit-only packets the sender has received, wrapping.
    pub(in crate::protocol) credits_seen: u16,
    /// How many other packets the sender will accept since the connection began, wrapping.
    pub(in crate::protocol) limit: u32,
}

impl PacketHeader {
    #[inline]
    pub(in crate::protocol) fn encode(self) -> [u8; PACKET_HEADER_BYTES] {
        let flags = flag(self.credit_only, 1) | flag(self.has_data, 2) | flag(self.exhausted, 4);
        let word =
            u64::from(flags) | u64::from(self.credits_seen) << 16 | u64::from(self.limit) << 32;
        word.to_le_bytes()
    }

    #[inline]
    pub(in crate::protocol) fn decode(bytes: &mut &[u8]) -> Result<Self, Violation> {
        let [flags, key_epoch, seen @ .., a, b, c, d] = take::<PACKET_HEADER_BYTES>(bytes)?;
        expect_plaintext(key_epoch)?;
        Ok(Self {
            credit_only: flags & 1 != 0,
            has_data: flags & 2 != 0,
            exhausted: flags & 4 != 0,
            credits_seen: u16::from_le_bytes(seen),
            limit: u32::from_le_bytes([a, b, c, d]),
        })
    }
}

/// Starts every packet on the bulk lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) struct ChunkHeader {
    pub(in crate::protocol) call: CallId,
    pub(in crate::protocol) sequence: u16,
    pub(in crate::protocol) offset: u32,
    pub(in crate::protocol) stamp: Stamp,
    /// The sender wants a report at once.
    pub(in crate::protocol) urgent: bool,
    /// How long the sender kept the grant before it used it.
    pub(in crate::protocol) hold: Duration,
}

impl ChunkHeader {
    pub(in crate::protocol) fn encode(self) -> [u8; CHUNK_HEADER_BYTES] {
        let mut bytes = [0; CHUNK_HEADER_BYTES];
        let mut out = &mut bytes[..];
        out.put_slice(&[flag(self.urgent, 1), 0]);
        out.put_u16_le(self.sequence);
        out.put_u32_le(0);
        out.put_slice(&self.call.encode());
        out.put_u32_le(self.offset);
        out.put_u32_le(self.stamp.0);
        out.put_slice(&encode_hold(self.hold));
        bytes
    }

    pub(in crate::protocol) fn decode(bytes: &mut &[u8]) -> Result<Self, Violation> {
        let urgent = bytes.try_get_u8()? & 1 != 0;
        expect_plaintext(bytes.try_get_u8()?)?;
        let sequence = bytes.try_get_u16_le()?;
        expect_own_session(bytes.try_get_u32_le()?)?;
        Ok(Self {
            urgent,
            sequence,
            call: CallId::get(bytes)?,
            offset: bytes.try_get_u32_le()?,
            stamp: Stamp(bytes.try_get_u32_le()?),
            hold: get_hold(bytes)?,
        })
    }
}
