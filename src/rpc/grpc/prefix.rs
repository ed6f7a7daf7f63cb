//! What gRPC puts before each message: a compression flag and a big-endian length.

use bytes::BufMut;

use crate::protocol::Label;

pub(in crate::rpc) const PREFIX_BYTES: usize = 5;

/// Writes the prefix of a message of `size` bytes, and then `start`, which may be all of it.
#[inline]
pub(in crate::rpc) fn put_prefixed(out: &mut impl BufMut, label: Label, size: usize, start: &[u8]) {
    out.put_u8(label.compressed.into());
    out.put_u32(size as u32);
    out.put_slice(start);
}

/// The size of the first message with its prefix, if enough is here to tell.
#[inline]
pub(super) fn framed_size(bytes: &[u8]) -> Option<usize> {
    let &[_, length @ ..] = bytes.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES + u32::from_be_bytes(length) as usize)
}
