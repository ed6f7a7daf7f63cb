//! Batches: whole small messages, each behind gRPC's prefix of a flag and a big-endian length.

use super::error::Violation;

pub(crate) const PREFIX_BYTES: usize = 5;
/// The largest batch.
pub(crate) const MAX_BATCH_BYTES: usize = 64 << 10;
/// The largest message that this end puts in one.
pub(crate) const MAX_BATCHED_BYTES: usize = MAX_BATCH_BYTES / 2 - PREFIX_BYTES;

/// Checks a batch from a peer, and returns the size of its largest message.
#[inline]
pub(super) fn check(mut batch: &[u8]) -> Result<usize, Violation> {
    let mut largest = 0;
    while let Some((&[0 | 1, length @ ..], rest)) = batch.split_first_chunk::<PREFIX_BYTES>() {
        let size = u32::from_be_bytes(length) as usize;
        largest = largest.max(size);
        match rest.get(size..) {
            Some([]) => return Ok(largest),
            Some(rest) => batch = rest,
            None => break,
        }
    }
    Err(Violation::BadBatch)
}

/// How many messages a batch has, if they are all the size of its first.
#[inline]
pub(super) fn estimate_count(batch: &[u8]) -> u16 {
    let Some(&[_, length @ ..]) = batch.first_chunk::<PREFIX_BYTES>() else { return 0 };
    batch.len().div_ceil(PREFIX_BYTES + u32::from_be_bytes(length) as usize) as u16
}
