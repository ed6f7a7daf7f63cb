//! One large item on its way in.

use bytes::Bytes;

use super::event::{CallKey, Role};
use super::item::ItemKind;
use super::wire::{CallId, LoanSlot};
use crate::buffer;
use crate::units::{BULK_TAG_BYTES, ConnectionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TransferKey {
    pub(super) index: usize,
    /// Counts announcements, so it also orders transfers by age.
    pub(super) serial: u64,
}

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

#[derive(Debug)]
pub(super) struct Transfer {
    pub(super) origin: Origin,
    pub(super) kind: ItemKind,
    pub(super) size: usize,
    pub(super) received: usize,
    /// While it is arriving, the bytes that have neither come nor been granted.
    pub(super) ungranted: usize,
    /// It is longer than `received` while a link is reading a chunk into it.
    pub(super) buffer: Vec<u8>,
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
            self.buffer = buffer::try_take(self.size + BULK_TAG_BYTES).ok()?;
        }
        Some(&mut self.buffer)
    }

    pub(super) fn into_bytes(self) -> Bytes {
        self.landed.unwrap_or_else(|| buffer::share(self.buffer))
    }
}
