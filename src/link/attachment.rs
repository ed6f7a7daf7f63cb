//! The buffers from which attachments need no copy.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;

use super::shm::blocks::{Audience, Block, MIN_BLOCK_BYTES};

/// Memory that a link can lend to a peer. Fill it, [`freeze`](Self::freeze) it, and attach it.
///
/// Making one never waits and never fails. One below 32 KiB, or beyond the process's 16,384th, is
/// ordinary memory and travels as a message does.
pub struct AttachmentBuffer(Memory);

enum Memory {
    Lendable(Block),
    Heap(Vec<u8>),
}

impl AttachmentBuffer {
    /// `len` zeros, which no peer can see before they are sent to it.
    ///
    /// Pages that have been shown over `shm` cannot be used again for that. So where the receiver is
    /// known, [`Channel::attachment_buffer`](crate::Channel::attachment_buffer) and
    /// [`Peer::attachment_buffer`](crate::Peer::attachment_buffer) are faster.
    pub fn new(len: usize) -> Self {
        Self::for_audience(len, Audience::NOBODY)
    }

    pub(crate) fn for_audience(len: usize, audience: Audience) -> Self {
        let block = (len >= MIN_BLOCK_BYTES).then(|| Block::zeroed(len, audience)).flatten();
        Self(block.map_or_else(|| Memory::Heap(vec![0; len]), Memory::Lendable))
    }

    /// Shortens it. Over `shm`, a buffer that is cut by more than a fifth may travel as chunks.
    pub fn truncate(&mut self, len: usize) {
        match &mut self.0 {
            Memory::Lendable(block) => block.truncate(len),
            Memory::Heap(bytes) => bytes.truncate(len),
        }
    }

    /// Ends the writing. The bytes can be attached any number of times, on any connection.
    pub fn freeze(self) -> Bytes {
        match self.0 {
            Memory::Lendable(block) => block.freeze(),
            Memory::Heap(bytes) => bytes.into(),
        }
    }
}

impl Deref for AttachmentBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Memory::Lendable(block) => block.as_slice(),
            Memory::Heap(bytes) => bytes,
        }
    }
}

impl DerefMut for AttachmentBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Memory::Lendable(block) => block.as_mut_slice(),
            Memory::Heap(bytes) => bytes,
        }
    }
}

impl fmt::Debug for AttachmentBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AttachmentBuffer").field("len", &self.len()).finish_non_exhaustive()
    }
}
