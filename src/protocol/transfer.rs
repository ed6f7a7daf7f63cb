//! One large item on its way in.

use std::collections::VecDeque;

use bytes::Bytes;

use super::event::{CallKey, Role, TransferKey};
use super::item::ItemKind;
use super::unopened::Unopened;
use super::wire::{CallId, LoanSlot};
use crate::buffer;
use crate::link::Unread;
use crate::link::sealing::SealedBody;
use crate::units::{BULK_TAG_BYTES, ConnectionId};

/// A piece is small enough to be still in the processor's cache when its reader copies it.
const PIECE_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Announced,
    /// Its reader is waiting, and so is it, for memory.
    Wanted,
    /// Its memory is reserved.
    Arriving,
    /// It is coming in fragments, and counts as unread from the first.
    Unasked,
    Whole,
}

/// How a large item crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Passage {
    Fragments,
    Chunks,
    /// It could be lent, and needs no grants until it has a loan or is known to get none.
    Undecided,
    Reads(LoanSlot),
}

/// Where a large item comes from and where it goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    pub(super) connection: ConnectionId,
    pub(super) role: Role,
    pub(super) key: CallKey,
    pub(super) call: CallId,
    pub(super) sequence: u16,
}

/// What an item keeps when its sender stalls and it gives its reservation up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Suspension {
    /// What had arrived or been granted.
    pub(super) held_bytes: usize,
    pub(super) ungranted: usize,
}

/// What an item has while any chunk of it has yet to be opened.
#[derive(Debug, Default)]
struct Sealed {
    pieces: Vec<Vec<u8>>,
    bodies: Vec<SealedBody>,
    /// Earlier chunks are being opened. One that comes meanwhile starts a new buffer.
    is_lent: bool,
}

#[derive(Debug)]
pub(super) struct Transfer {
    pub(super) origin: Origin,
    pub(super) kind: ItemKind,
    pub(super) size: usize,
    pub(super) received: usize,
    /// While it is arriving, the bytes that have neither come nor been granted.
    pub(super) ungranted: usize,
    /// What has come and is in no piece, and behind that perhaps the start of a chunk that a link is reading.
    buffer: Vec<u8>,
    /// The offset in the item at which `buffer` begins.
    buffer_start: usize,
    /// What is ready for a reader that takes a message as it comes. None for any other reader.
    pieces: Option<VecDeque<Bytes>>,
    sealed: Option<Box<Sealed>>,
    /// All of it, if it has come by reads.
    pub(super) landed: Option<Bytes>,
    pub(super) passage: Passage,
    pub(super) serial: u64,
    pub(super) state: State,
    pub(super) is_prefetched: bool,
    pub(super) suspension: Option<Suspension>,
}

impl Transfer {
    pub(super) fn new(
        origin: Origin,
        kind: ItemKind,
        size: usize,
        passage: Passage,
        serial: u64,
    ) -> Self {
        Self {
            origin,
            kind,
            size,
            received: 0,
            ungranted: 0,
            buffer: Vec::new(),
            buffer_start: 0,
            pieces: None,
            sealed: None,
            landed: None,
            passage,
            serial,
            state: if passage == Passage::Fragments { State::Unasked } else { State::Announced },
            is_prefetched: false,
            suspension: None,
        }
    }

    /// Where its next bytes go, unless there is no memory. A chunk can be opened there, tags and all.
    pub(super) fn destination(&mut self) -> Option<&mut Vec<u8>> {
        if self.buffer.capacity() == 0 {
            let missing = self.size - self.buffer_start;
            let room = if self.pieces.is_some() { missing.min(PIECE_BYTES) } else { missing };
            self.buffer = buffer::try_take(room + BULK_TAG_BYTES).ok()?;
        }
        Some(&mut self.buffer)
    }

    /// Adds a chunk or a fragment, unless there is no memory for it.
    pub(super) fn append(&mut self, chunk: &dyn Unread) -> Option<()> {
        chunk.append_to(self.destination()?);
        self.received += chunk.len();
        (self.buffer_start + self.buffer.len() == self.received).then_some(())?;
        if let Some(pieces) = &mut self.pieces
            && self.buffer.len() + chunk.len().min(self.size - self.received) > PIECE_BYTES
            && self.received < self.size
        {
            match &mut self.sealed {
                None => pieces.push_back(buffer::share(std::mem::take(&mut self.buffer))),
                Some(sealed) if sealed.is_lent => return Some(()),
                Some(sealed) => sealed.pieces.push(std::mem::take(&mut self.buffer)),
            }
            self.buffer_start = self.received;
        }
        Some(())
    }

    /// Whether all of it has come, and can be read.
    pub(super) fn is_whole(&self) -> bool {
        self.received == self.size && !self.has_sealed_chunks()
    }

    pub(super) fn has_sealed_chunks(&self) -> bool {
        self.sealed.is_some()
    }

    /// Notes that the chunk that is about to be appended has yet to be opened.
    pub(super) fn keep_sealed(&mut self, body: SealedBody) {
        self.sealed.get_or_insert_default().bodies.push(body);
    }

    /// Lends what has yet to be opened, unless an earlier part of it is still out.
    pub(super) fn lend_unopened(&mut self, key: TransferKey) -> Option<Unopened> {
        let sealed = self.sealed.as_deref_mut().filter(|sealed| !sealed.is_lent)?;
        let Sealed { pieces, bodies, .. } = std::mem::take(sealed);
        (sealed.is_lent, self.buffer_start) = (true, self.received);
        Some(Unopened { key, pieces, buffer: std::mem::take(&mut self.buffer), bodies })
    }

    pub(super) fn take_back(&mut self, Unopened { pieces, mut buffer, bodies, .. }: Unopened) {
        assert!(bodies.is_empty(), "only what has been opened comes back");
        for piece in pieces {
            self.pieces.get_or_insert_default().push_back(buffer::share(piece));
        }
        if !buffer.is_empty() {
            self.buffer_start -= buffer.len();
            buffer.extend_from_slice(&self.buffer);
            self.buffer = buffer;
        }
        self.sealed = self.sealed.take().filter(|sealed| !sealed.bodies.is_empty());
        self.sealed.iter_mut().for_each(|sealed| sealed.is_lent = false);
    }

    /// Has the rest of a message kept in pieces, for a reader that copies it anyway.
    pub(super) fn keep_in_pieces(&mut self) {
        if self.kind == ItemKind::Message {
            self.pieces.get_or_insert_default();
        }
    }

    pub(super) fn has_piece(&self) -> bool {
        self.pieces.as_ref().is_some_and(|pieces| !pieces.is_empty())
    }

    pub(super) fn take_piece(&mut self) -> Option<Bytes> {
        self.keep_in_pieces();
        self.pieces.as_mut()?.pop_front()
    }

    /// What has come and is in no piece.
    pub(super) fn bytes(&self) -> &[u8] {
        &self.buffer[..(self.received - self.buffer_start).min(self.buffer.len())]
    }

    /// The start of a chunk that a link is reading.
    pub(super) fn begun_chunk(&self) -> &[u8] {
        &self.buffer[self.bytes().len()..]
    }

    pub(super) fn into_bytes(self) -> Bytes {
        self.landed.unwrap_or_else(|| buffer::share(self.buffer))
    }
}

/// Another thread can poll the link while chunks are being opened, so more may land meanwhile.
#[cfg(feature = "tls")]
#[test]
fn sealed_chunks_are_read_whole_and_in_order_however_their_opening_overlaps_their_coming() {
    use crate::link::sealing::{Seal, Seals};
    use crate::link::{BULK_HEAD_BYTES, Placed};
    use crate::units::Lane;

    let (id, key) = (ConnectionId::new(0), TransferKey { index: 0, serial: 0 });
    let new_seal = || Seal::new(&aws_lc_rs::aead::AES_128_GCM, [[1; 32]; 2], [[1; 32]; 2]);
    for seed in 0..40 {
        let (mut random, mut sender, mut seals) =
            (fastrand::Rng::with_seed(seed), new_seal(), Seals::default());
        seals.insert(id, Box::new(new_seal()));
        let mut message = vec![0; random.usize(1..5 * PIECE_BYTES)];
        random.fill(&mut message);
        let call = CallKey { index: 0, serial: 0 };
        let origin = Origin {
            connection: id,
            role: Role::Server,
            key: call,
            call: CallId::PROBE,
            sequence: 0,
        };
        let mut transfer =
            Transfer::new(origin, ItemKind::Message, message.len(), Passage::Chunks, 0);
        let (mut unsent, mut lent, mut read) = (&message[..], None::<Unopened>, Vec::new());
        while !transfer.is_whole() {
            match random.u8(..5) {
                0 | 1 if !unsent.is_empty() => {
                    let body =
                        unsent.split_off(..random.usize(1..70_000).min(unsent.len())).unwrap();
                    let packet = sender.seal(Lane::Bulk, &[&[0; BULK_HEAD_BYTES], body].concat());
                    let ((head, rest), buffer) =
                        (packet.split_at(BULK_HEAD_BYTES), transfer.destination().unwrap());
                    buffer.extend_from_slice(rest);
                    let (_, sealed) = seals.open_head(id, head, buffer, rest.len()).unwrap();
                    transfer.keep_sealed(sealed);
                    transfer.append(&Placed(body.len())).unwrap();
                }
                2 => lent = transfer.lend_unopened(key).xor(lent),
                3 => {
                    if let Some(mut chunks) = lent.take() {
                        chunks.open().unwrap();
                        transfer.take_back(chunks);
                    }
                }
                _ if seed % 2 == 0 => read.extend(transfer.take_piece()),
                _ => {}
            }
        }
        read.extend(std::iter::from_fn(|| transfer.take_piece()));
        read.push(transfer.into_bytes());
        assert!(read.concat() == message, "seed {seed}");
    }
}
