//! Batches: whole small messages, each behind gRPC's prefix of a flag and a big-endian length.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use super::error::Violation;
use super::item::MAX_INLINE_BYTES;

pub(crate) const PREFIX_BYTES: usize = 5;
/// The largest message in a batch.
pub(crate) const MAX_BATCHED_BYTES: usize = MAX_INLINE_BYTES - PREFIX_BYTES;
/// The largest batch in one write.
pub(crate) const MAX_BATCH_BYTES: usize = 64 << 10;
/// Unread frames are joined into batches of up to this size.
pub(super) const JOINED_BYTES: usize = 32 << 10;
/// Streams beyond this many join in buffers that grow as they fill, which bounds the unused room.
const MAX_ROOMY_BUFFERS: usize = 256;
const MAX_SPARE_BUFFERS: usize = 32;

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

/// The length of the first message of one of this end's batches, and of all that follow it within
/// `room` bytes.
pub(super) fn cut(batch: &[u8], room: usize) -> usize {
    let mut length = 0;
    while let Some(&[_, a, b, c, d, ..]) = batch.get(length..) {
        let end = length + PREFIX_BYTES + u32::from_be_bytes([a, b, c, d]) as usize;
        if end > room && length > 0 {
            break;
        }
        length = end;
    }
    assert!(length <= room.max(PREFIX_BYTES + MAX_BATCHED_BYTES), "a batch holds a large message");
    length
}

/// The buffers in which frames are joined. A stream holds one only while it has unread frames.
#[derive(Debug, Default)]
pub(super) struct JoinBuffers {
    /// Each can be used again once the batch that was split from it has been dropped.
    spare: VecDeque<BytesMut>,
    open: usize,
    was_used: bool,
}

impl JoinBuffers {
    /// An empty buffer, which must come back through `close`.
    pub(super) fn open(&mut self) -> BytesMut {
        (self.open, self.was_used) = (self.open + 1, true);
        if self.open > MAX_ROOMY_BUFFERS {
            return BytesMut::new();
        }
        let free = self.spare.iter_mut().rposition(|spare| spare.try_reclaim(JOINED_BYTES));
        let reclaimed = free.and_then(|index| self.spare.remove(index));
        reclaimed.unwrap_or_else(|| BytesMut::with_capacity(JOINED_BYTES))
    }

    pub(super) fn close(&mut self, mut buffer: BytesMut) -> Bytes {
        self.open -= 1;
        if buffer.capacity() < JOINED_BYTES {
            return buffer.freeze();
        }
        let batch = buffer.split().freeze();
        if self.spare.len() == MAX_SPARE_BUFFERS {
            self.spare.pop_front();
        }
        self.spare.push_back(buffer);
        batch
    }

    /// Frees the spare buffers, if none has been needed since the last call.
    pub(super) fn trim(&mut self) {
        if !std::mem::take(&mut self.was_used) {
            self.spare.clear();
        }
    }
}
