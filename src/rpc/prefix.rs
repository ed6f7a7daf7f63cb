//! What gRPC puts before each message: a compression flag and a big-endian length.
//!
//! Small messages keep it on Weir's wire, so that a run of them travels as one batch.

use bytes::{Buf, Bytes};

use crate::protocol::{MAX_BATCH_BYTES, MAX_BATCHED_BYTES, PREFIX_BYTES};

#[inline]
pub(super) fn prefix(is_compressed: bool, size: usize) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = (size as u32).to_be_bytes();
    [is_compressed.into(), a, b, c, d]
}

/// The size of the first message with its prefix, if enough is here to tell.
#[inline]
pub(super) fn framed_size(bytes: &[u8]) -> Option<usize> {
    let &[_, length @ ..] = bytes.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES + u32::from_be_bytes(length) as usize)
}

/// How many of the first bytes are whole messages that can go in one batch.
#[inline]
pub(super) fn batch_size(bytes: &[u8]) -> usize {
    let most = &bytes[..bytes.len().min(MAX_BATCH_BYTES)];
    let mut rest = most;
    while let Some(size) = framed_size(rest)
        && rest[0] <= 1
        && size <= rest.len().min(PREFIX_BYTES + MAX_BATCHED_BYTES)
    {
        rest = &rest[size..];
    }
    most.len() - rest.len()
}

/// Takes the first prefix off a batch, and returns whether its message is compressed, and its size.
/// The protocol has checked that a batch is whole messages.
#[inline]
pub(super) fn take_prefix(batch: &mut Bytes) -> Option<(bool, usize)> {
    let (size, is_compressed) = (framed_size(batch)? - PREFIX_BYTES, batch[0] != 0);
    batch.advance(PREFIX_BYTES);
    Some((is_compressed, size))
}
