//! What one call has received and not read.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use super::batch::{JOINED_BYTES, JoinBuffers, MAX_BATCH_BYTES};
use super::error::Violation;
use super::item::{ItemKind, Label, MAX_ATTACHMENTS};
use super::packet::PacketReader;
use super::reassembly::TransferKey;
use super::window::{STREAM_WINDOW, queued_cost, window_cost};
use crate::buffer::Arena;

/// The queue keeps this much room for the slot's next call.
const KEPT_ENTRIES: usize = 4;

#[derive(Debug)]
pub(super) enum Stored {
    Inline(Bytes),
    Large(TransferKey),
}

/// The items that do not lie in the call's own slot.
#[derive(Debug, Default)]
struct Overflow {
    queue: VecDeque<(Label, Stored)>,
    /// The batch that follows the queue, and that further frames join.
    batch: Option<BytesMut>,
}

impl Overflow {
    /// Moves the open batch to the queue. One that would leave its buffer mostly empty is copied.
    fn seal(&mut self, buffers: &mut JoinBuffers) {
        if let Some(buffer) = self.batch.take() {
            let is_sparse = buffer.len() < buffer.capacity() / 2;
            let batch = buffers.close(buffer);
            let batch = if is_sparse { Bytes::copy_from_slice(&batch) } else { batch };
            self.queue.push_back((Label::BATCH, Stored::Inline(batch)));
        }
    }
}

/// What the peer has sent so far, which decides what it may send next.
#[derive(Debug, Default)]
struct Stream {
    window_used: u32,
    /// What has been read since the peer was last told.
    window_freed: u32,
    /// Large items that are not all here.
    incomplete: u32,
    next_sequence: u16,
    attachments: u8,
    expects_attachment: bool,
    started: bool,
    ended: bool,
}

/// Items are read from `head`, then `first`, and then `overflow`.
#[derive(Debug, Default)]
pub(super) struct Inbox {
    /// An inline head that promises no attachments.
    head: Option<Bytes>,
    first: Option<Bytes>,
    /// It means nothing while there is no `first`.
    first_label: Label,
    overflow: Option<Box<Overflow>>,
    len: u32,
    /// The [`queued_cost`] of the inline items.
    inline_bytes: u32,
    stream: Stream,
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn inline_bytes(&self) -> usize {
        self.inline_bytes as usize
    }

    /// Whether the last item has come, or has been announced.
    pub(super) fn has_ended(&self) -> bool {
        self.stream.ended
    }

    pub(super) fn is_whole(&self) -> bool {
        self.stream.ended && self.stream.incomplete == 0
    }

    /// Checks that the peer was allowed to send this item, and accounts for it.
    #[inline(always)]
    pub(super) fn accept(
        &mut self,
        sequence: u16,
        label: Label,
        size: usize,
    ) -> Result<(), Violation> {
        let stream = &mut self.stream;
        let used = stream.window_used + window_cost(label.kind, size);
        let (in_place, in_window) = match label.kind {
            ItemKind::Nothing => (size == 0, true),
            ItemKind::Head => (!stream.started, true),
            ItemKind::Message => (true, stream.window_used < STREAM_WINDOW),
            // A write that begins within the window may end beyond it.
            ItemKind::Batch => (true, used <= STREAM_WINDOW + MAX_BATCH_BYTES as u32),
            ItemKind::Attachment => (true, true),
            ItemKind::Tail => (label.end, true),
        };
        if !in_place || stream.ended || sequence != stream.next_sequence {
            return Err(Violation::MisplacedItem);
        }
        if stream.expects_attachment
            || label.attachment_follows
            || label.kind == ItemKind::Attachment
        {
            let kind =
                if stream.expects_attachment { ItemKind::Attachment } else { ItemKind::Head };
            stream.attachments += u8::from(label.attachment_follows);
            stream.expects_attachment = label.attachment_follows;
            if label.kind != kind || label.end || usize::from(stream.attachments) > MAX_ATTACHMENTS
            {
                return Err(Violation::MisplacedAttachment);
            }
        }
        if !in_window {
            return Err(Violation::WindowExceeded);
        }
        (stream.window_used, stream.next_sequence) = (used, sequence.wrapping_add(1));
        (stream.started, stream.ended) = (true, label.end);
        Ok(())
    }

    /// Stores an inline item, and returns what that adds to [`inline_bytes`](Self::inline_bytes).
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        label: Label,
        bytes: &[u8],
        packet: &mut PacketReader<'_>,
        arena: &mut Arena,
        buffers: &mut JoinBuffers,
    ) -> usize {
        let mut is_joined = false;
        if label.kind == ItemKind::Head && !label.attachment_follows {
            self.head = Some(packet.copy(bytes, arena));
        } else if self.len == u32::from(self.head.is_some()) {
            (self.first, self.first_label) = (Some(packet.copy(bytes, arena)), label);
        } else if label.kind == ItemKind::Batch {
            is_joined = self.push_batch(bytes, buffers);
        } else {
            // Each message of a long queue could otherwise keep a whole page alive.
            let is_cut = self.len < 2 || label.kind == ItemKind::Tail;
            let bytes =
                if is_cut { packet.copy(bytes, arena) } else { Bytes::copy_from_slice(bytes) };
            self.push_behind(label, Stored::Inline(bytes), buffers);
        }
        let cost = if is_joined { bytes.len() } else { queued_cost(bytes.len()) };
        self.len += u32::from(!is_joined);
        self.inline_bytes += cost as u32;
        cost
    }

    /// Returns whether the frame has joined an unread batch.
    fn push_batch(&mut self, bytes: &[u8], buffers: &mut JoinBuffers) -> bool {
        let overflow = self.overflow.get_or_insert_default();
        if let Some(batch) = &mut overflow.batch
            && batch.len() + bytes.len() <= JOINED_BYTES
        {
            batch.extend_from_slice(bytes);
            return true;
        }
        overflow.seal(buffers);
        let is_last = overflow.queue.is_empty();
        let lone = self.first.take_if(|_| is_last && self.first_label.kind == ItemKind::Batch);
        let batch = overflow.batch.insert(buffers.open());
        batch.extend_from_slice(lone.as_deref().unwrap_or_default());
        batch.extend_from_slice(bytes);
        lone.is_some()
    }

    fn push_behind(&mut self, label: Label, stored: Stored, buffers: &mut JoinBuffers) {
        let overflow = self.overflow.get_or_insert_default();
        overflow.seal(buffers);
        overflow.queue.push_back((label, stored));
    }

    pub(super) fn push_large(&mut self, label: Label, key: TransferKey, buffers: &mut JoinBuffers) {
        self.push_behind(label, Stored::Large(key), buffers);
        self.len += 1;
        self.stream.incomplete += 1;
    }

    /// All of one of the large items has arrived.
    pub(super) fn on_whole(&mut self) {
        self.stream.incomplete -= 1;
    }

    #[inline]
    pub(super) fn take_head(&mut self) -> Option<Bytes> {
        let head = self.head.take()?;
        self.len -= 1;
        self.inline_bytes -= queued_cost(head.len()) as u32;
        Some(head)
    }

    /// Takes the front item. A large one that is not all here must come back through `put_back`.
    #[inline(always)]
    pub(super) fn pop(&mut self, buffers: &mut JoinBuffers) -> Option<(Label, Stored)> {
        self.len = self.len.checked_sub(1)?;
        let (label, bytes) = if let Some(head) = self.head.take() {
            (Label::HEAD, head)
        } else if let Some(first) = self.first.take() {
            (self.first_label, first)
        } else {
            match self.pop_overflow(buffers)? {
                (label, Stored::Inline(bytes)) => (label, bytes),
                large => return Some(large),
            }
        };
        self.inline_bytes -= queued_cost(bytes.len()) as u32;
        Some((label, Stored::Inline(bytes)))
    }

    fn pop_overflow(&mut self, buffers: &mut JoinBuffers) -> Option<(Label, Stored)> {
        let Overflow { queue, batch } = self.overflow.as_deref_mut()?;
        queue
            .pop_front()
            .or_else(|| Some((Label::BATCH, Stored::Inline(buffers.close(batch.take()?)))))
    }

    pub(super) fn put_back(&mut self, label: Label, key: TransferKey) {
        self.overflow.get_or_insert_default().queue.push_front((label, Stored::Large(key)));
        self.len += 1;
    }

    /// Accounts for an item that has been read. Returns window that is worth handing back.
    #[inline]
    pub(super) fn free(&mut self, kind: ItemKind, size: usize) -> Option<u32> {
        let stream = &mut self.stream;
        if stream.ended {
            return None;
        }
        stream.window_freed += window_cost(kind, size);
        (stream.window_freed >= STREAM_WINDOW / 4).then(|| {
            stream.window_used -= stream.window_freed;
            std::mem::take(&mut stream.window_freed)
        })
    }

    /// Drops every item, and gives the large ones to `cancel`.
    pub(super) fn discard(
        &mut self,
        buffers: &mut JoinBuffers,
        mut cancel: impl FnMut(TransferKey),
    ) {
        while let Some((_, stored)) = self.pop(buffers) {
            // What is left of the stream must not pass for all of it.
            (self.stream.incomplete, self.stream.ended) = (0, false);
            if let Stored::Large(key) = stored {
                cancel(key);
            }
        }
    }

    /// Makes an empty inbox ready for another call.
    #[inline(always)]
    pub(super) fn clear(&mut self) {
        self.stream = Stream::default();
        if self.overflow.as_ref().is_some_and(|it| it.queue.capacity() > KEPT_ENTRIES) {
            self.overflow = None;
        }
    }
}
