//! A *segment* is the memory that one process shares with its multiplexer. All the sessions of that
//! process pass through it.
//!
//! Each side has a ring of descriptors for the other. A descriptor says where a payload lies:
//!
//! | Where | What | Written by |
//! |---|---|---|
//! | A slot of an [`Area`] | The process's packets and chunks, and the chunks that come for it | The process, or the NIC |
//! | A session's own ring | The packets of an active peer | The NIC |
//! | Beside the descriptor | Any other packet that comes, or the reason for a session's end | The multiplexer |
//!
//! An area's slots come back in any order, so that a host which stalls holds up no other's packets.
//! Whoever has finished with one flips its bit in a shared word.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use super::memory::SharedMemory;
use super::region::SPACING;
use super::ring::{self, Corrupt, Cursor, Slots};
use crate::units::{Lane, SHORT_SLOT_BYTES};

pub(crate) const CHUNK_BYTES: usize = 64 << 10;
/// The short packets that one end of a session can have quota for, and so the slots of its ring.
pub(crate) const SESSION_SLOTS: u32 = 32;
/// How many of a segment's sessions can have a ring at one time.
pub(crate) const RINGS: usize = 64;
/// How many attachment buffers a process can have shown to its multiplexer at one time.
pub(crate) const BUFFER_TABLE_LEN: usize = 32;
/// A process's handles for its sessions are below this.
pub(crate) const MAX_HANDLES: u32 = 1 << 17;

/// The distance between the segment's parts: the descriptors, and then each [`Area`]. Pages that
/// are never touched cost nothing.
const PART_BYTES: usize = 1 << 20;
const RING_STRIDE: usize = 256 << 10;
const SEGMENT_BYTES: usize = 4 * PART_BYTES + RINGS * RING_STRIDE;
const HEADER_BYTES: usize = 8;
const DESCRIPTOR_BYTES: usize = size_of::<Descriptor>();
/// The spacing of small packets. With a page for each, a multiplexer would miss in its TLB for
/// every one.
const SMALL_BYTES: usize = 256;
/// The offset of the payloads that are too large to lie beside the multiplexer's descriptors.
const LARGE_PAYLOADS: usize = 128 << 10;

/// Each packet in an outbox or a session's ring has its length in front, so that it can be written
/// into a ring with no word to the multiplexer there.
pub(crate) const LENGTH_BYTES: usize = size_of::<u32>();
/// The spacing of full-sized short packets, which is a whole number of cache lines.
pub(crate) const PACKET_STRIDE: usize = (LENGTH_BYTES + SHORT_SLOT_BYTES).next_multiple_of(64);

/// Where a session's ring lies.
pub(crate) const fn ring_range(index: usize) -> Range<usize> {
    let start = 4 * PART_BYTES + index * RING_STRIDE;
    start..start + (SESSION_SLOTS as usize * PACKET_STRIDE).next_multiple_of(64 << 10)
}

/// Slots that one side fills, and the other gives back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    PacketsOut,
    ChunksOut,
    ChunksIn,
}

impl Area {
    pub(crate) const ALL: [Self; 3] = [Self::PacketsOut, Self::ChunksOut, Self::ChunksIn];

    /// Where the process writes what it sends on a lane.
    pub(crate) const fn outbox(lane: Lane) -> Self {
        Self::ALL[lane.index()]
    }

    pub(crate) const fn slots(self) -> u8 {
        if matches!(self, Self::PacketsOut) { 64 } else { 16 }
    }

    pub(crate) const fn slot_bytes(self) -> usize {
        if matches!(self, Self::PacketsOut) { SHORT_SLOT_BYTES } else { CHUNK_BYTES }
    }

    /// Where a slot starts.
    pub(crate) const fn offset(self, slot: u8) -> usize {
        let stride = if matches!(self, Self::PacketsOut) { PACKET_STRIDE } else { CHUNK_BYTES };
        (1 + self as usize) * PART_BYTES + slot as usize * stride
    }

    /// Where a packet of `len` bytes lies in a slot. Each slot for short packets has a second
    /// place, for small ones.
    #[inline(always)]
    pub(crate) const fn packet_offset(self, slot: u8, len: usize) -> usize {
        match self {
            Self::PacketsOut if LENGTH_BYTES + len <= SMALL_BYTES => {
                self.offset(self.slots()) + slot as usize * SMALL_BYTES + LENGTH_BYTES
            }
            Self::PacketsOut => self.offset(slot) + LENGTH_BYTES,
            _ => self.offset(slot),
        }
    }

    pub(crate) const fn range(self) -> Range<usize> {
        let small = if matches!(self, Self::PacketsOut) { SMALL_BYTES } else { 0 };
        self.offset(0)..self.offset(self.slots()) + self.slots() as usize * small
    }
}

/// What a descriptor asks for or reports. Each names the fields that it uses, beside the handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u16)]
pub(crate) enum Kind {
    /// A short packet of `len` bytes: the process's in `slot`, or its peer's at `offset`.
    Packet,
    /// The peer's short packet, in the slot of a ring at `offset`.
    RingPacket,
    /// A bulk packet of `len` bytes, in `slot`.
    Chunk,
    /// The session is over. The multiplexer gives the reason, in `len` bytes at `offset`.
    End,
    /// The process takes the session whose claim is `key`.
    Begin,
    /// The peer's process has taken it too.
    Connected,
    /// Answers the process's `End`. Nothing of the session is under way, and its handle is free.
    Released,
    /// The peer may read `len` bytes of the buffer in table entry `slot`, as loan `key`.
    Lend,
    /// The process ends loan `key`.
    Reclaim,
    /// Nothing more will be sent from loan `key`.
    Reclaimed,
    /// Fetches `len` bytes at `offset` of the peer's loan `key`, into the buffer in table entry
    /// `slot`.
    Read,
    /// The session's oldest read has finished.
    Fetched,
    /// The buffer in table entry `slot` is registered. This has no handle.
    Pinned,
    /// The buffer in table entry `slot` could not be registered, and the entry is empty.
    NotPinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Descriptor {
    pub(crate) kind: Kind,
    pub(crate) slot: u16,
    /// The process's own number for the session.
    pub(crate) handle: u32,
    pub(crate) offset: u32,
    pub(crate) len: u32,
    pub(crate) key: u64,
}

impl Descriptor {
    #[inline(always)]
    pub(crate) const fn new(kind: Kind, handle: u32) -> Self {
        Self { kind, slot: 0, handle, offset: 0, len: 0, key: 0 }
    }

    #[inline(always)]
    pub(crate) fn range(&self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.len as usize
    }
}

/// Tells the multiplexer of a change to the process's table of buffers, as a byte on the socket. It
/// empties the entry at `index`. If `is_shown`, the file that comes with it goes there.
#[derive(Clone, Copy)]
pub(crate) struct BufferNotice {
    pub(crate) index: u8,
    pub(crate) is_shown: bool,
}

impl BufferNotice {
    pub(crate) fn to_byte(self) -> u8 {
        self.index << 1 | u8::from(self.is_shown)
    }

    pub(crate) fn from_byte(byte: u8) -> Self {
        Self { index: byte >> 1, is_shown: byte & 1 == 1 }
    }
}

/// Why a segment can no longer be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Broken {
    #[error(transparent)]
    Ring(#[from] Corrupt),
    #[error("the peer wrote an invalid descriptor in shared memory")]
    Descriptor,
    #[error("the peer has gone")]
    Closed,
}

/// One side's ring of descriptors.
struct Descriptors<'a, const OF_PROCESS: bool>(&'a SharedMemory);

impl<const OF_PROCESS: bool> Descriptors<'_, OF_PROCESS> {
    const COUNT: u32 = if OF_PROCESS { 256 } else { 128 };
    const START: usize = if OF_PROCESS { 4 << 10 } else { 64 << 10 };
    const STRIDE: usize = if OF_PROCESS { 64 } else { SMALL_BYTES };

    #[inline(always)]
    fn offset(slot: u32) -> usize {
        Self::START + (slot % Self::COUNT) as usize * Self::STRIDE
    }
}

impl<const OF_PROCESS: bool> Slots for Descriptors<'_, OF_PROCESS> {
    type Word = AtomicU64;

    #[inline(always)]
    fn count(&self) -> u32 {
        Self::COUNT
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        Self::STRIDE - HEADER_BYTES
    }

    #[inline(always)]
    fn header(&self, slot: u32) -> &AtomicU64 {
        self.0.word(Self::offset(slot))
    }

    #[inline(always)]
    fn write(&self, slot: u32, head: &[u8], body: &[u8]) {
        assert!(head.len() + body.len() <= self.capacity());
        self.0.write(Self::offset(slot) + HEADER_BYTES, head, body);
    }

    #[inline(always)]
    fn read(&self, slot: u32, into: &mut [u8]) {
        self.0.read(Self::offset(slot) + HEADER_BYTES, into);
    }
}

/// The shared words that each side writes, by position. The flags share no cache line with the
/// counts.
#[derive(Clone, Copy)]
enum Word {
    /// Asks for the doorbell at the next descriptor.
    WantsDescriptors = 0,
    /// Asks for the doorbell when descriptors have been read or slots given back.
    WantsRoom = 1,
    /// How many descriptors this side has read.
    Progress = SPACING as isize / 8,
    /// The first of one word for each area, in which this side flips a slot's bit to give it back.
    Returned = SPACING as isize / 8 + 1,
}

/// One side of a segment. `PEER` is the opposite of `IS_PROCESS`.
pub(crate) struct SharedSegment<const IS_PROCESS: bool, const PEER: bool> {
    memory: Arc<SharedMemory>,
    written: Cursor,
    /// How many of the written descriptors the peer was last seen to have read.
    taken: u32,
    read: Cursor,
    /// For each area, a bit for each slot that this side has filled, and the peer's
    /// [`Word::Returned`] as it was last seen.
    busy: [u64; 3],
    seen: [u64; 3],
    /// For each area, this side's [`Word::Returned`].
    returned: [u64; 3],
    has_sent: bool,
    has_freed: bool,
    is_armed: bool,
}

pub(crate) type ProcessSegment = SharedSegment<true, false>;
pub(crate) type MultiplexerSegment = SharedSegment<false, true>;

impl ProcessSegment {
    pub(crate) fn map(file: OwnedFd) -> io::Result<Self> {
        SharedMemory::map(file, SEGMENT_BYTES..=SEGMENT_BYTES, true).map(Self::new)
    }

    /// Writes a packet into a slot of a lane's outbox.
    #[inline]
    pub(crate) fn fill(&self, lane: Lane, slot: u8, head: &[u8], body: &[u8]) {
        let len = head.len() + body.len();
        let offset = Area::outbox(lane).packet_offset(slot, len);
        if lane == Lane::Short {
            self.memory.write(offset - LENGTH_BYTES, &(len as u32).to_le_bytes(), &[]);
        }
        self.memory.write(offset, head, body);
    }

    /// Copies the short payload that a descriptor names into `buffer`, which is as large as a slot.
    #[inline]
    pub(crate) fn payload<'a>(
        &self,
        descriptor: &Descriptor,
        buffer: &'a mut [u8],
    ) -> Result<&'a [u8], Broken> {
        let read = |offset: usize, into: &mut [u8]| {
            let is_inside = offset + into.len() <= self.memory.bytes();
            is_inside.then(|| self.memory.read(offset, into)).ok_or(Broken::Descriptor)
        };
        let (mut offset, mut len) = (descriptor.offset as usize, descriptor.len as usize);
        if descriptor.kind == Kind::RingPacket {
            let mut length = [0; LENGTH_BYTES];
            read(offset, &mut length)?;
            // The peer's process wrote this. A lie spoils only that peer's own packet.
            len = SHORT_SLOT_BYTES.min(u32::from_le_bytes(length) as usize);
            offset += LENGTH_BYTES;
        }
        let payload = buffer.get_mut(..len).ok_or(Broken::Descriptor)?;
        read(offset, payload).map(|()| &*payload)
    }
}

impl MultiplexerSegment {
    /// Makes a segment, and returns it with the file that the process is to map.
    pub(crate) fn create() -> io::Result<(Self, OwnedFd)> {
        SharedMemory::create(SEGMENT_BYTES).map(|(memory, file)| (Self::new(memory), file))
    }

    /// Sends a descriptor with a copy of its payload, which has at most a short packet's size. The
    /// caller must have checked [`Self::has_room`].
    #[inline(always)]
    pub(crate) fn send_with(&mut self, descriptor: Descriptor, payload: &[u8]) {
        const FRONT_BYTES: usize = HEADER_BYTES + DESCRIPTOR_BYTES;
        let slot = self.written.passed() % Descriptors::<false>::COUNT;
        let offset = match FRONT_BYTES + payload.len() <= SMALL_BYTES {
            true => Descriptors::<false>::offset(slot) + FRONT_BYTES,
            false => LARGE_PAYLOADS + slot as usize * SHORT_SLOT_BYTES,
        };
        self.memory.write(offset, payload, &[]);
        self.send(Descriptor { offset: offset as u32, len: payload.len() as u32, ..descriptor });
    }
}

impl<const IS_PROCESS: bool, const PEER: bool> SharedSegment<IS_PROCESS, PEER> {
    fn new(memory: SharedMemory) -> Self {
        let (written, taken, read, busy, seen, returned, has_sent, has_freed, is_armed) =
            Default::default();
        let memory = Arc::new(memory);
        Self { memory, written, taken, read, busy, seen, returned, has_sent, has_freed, is_armed }
    }

    #[inline(always)]
    pub(crate) fn memory(&self) -> &Arc<SharedMemory> {
        &self.memory
    }

    #[inline(always)]
    fn word(&self, of_process: bool, word: Word, index: usize) -> &AtomicU64 {
        self.memory.word(usize::from(of_process) * 2 * SPACING + 8 * (word as usize + index))
    }

    /// Whether a descriptor can be sent. A peer that lies about its progress only has its own
    /// unread descriptors overwritten.
    #[inline(always)]
    pub(crate) fn has_room(&mut self) -> bool {
        let written = self.written.passed();
        let fits = |taken| written.wrapping_sub(taken) < Descriptors::<IS_PROCESS>::COUNT;
        if !fits(self.taken) {
            self.taken = self.peer_progress();
        }
        fits(self.taken)
    }

    /// How many descriptors have been sent, wrapping.
    pub(crate) fn sent(&self) -> u32 {
        self.written.passed()
    }

    /// How many descriptors the peer has finished with, wrapping.
    pub(crate) fn peer_progress(&self) -> u32 {
        self.word(PEER, Word::Progress, 0).load(Ordering::Acquire) as u32
    }

    /// Sends a descriptor. The caller must have checked [`Self::has_room`].
    #[inline(always)]
    pub(crate) fn send(&mut self, descriptor: Descriptor) {
        self.written.push(&Descriptors::<IS_PROCESS>(&self.memory), descriptor.as_bytes(), &[]);
        self.has_sent = true;
    }

    #[inline(always)]
    pub(crate) fn has_descriptor(&self) -> bool {
        self.read.peek(&Descriptors::<PEER>(&self.memory)) != Ok(None)
    }

    /// Takes the next descriptor. A payload beside it stays in place until the next `flush`.
    #[inline(always)]
    pub(crate) fn receive(&mut self) -> Result<Option<Descriptor>, Broken> {
        let ring = Descriptors::<PEER>(&self.memory);
        let Some((slot, _)) = self.read.advance(&ring)? else { return Ok(None) };
        let mut bytes = [0; DESCRIPTOR_BYTES];
        ring.read(slot, &mut bytes);
        self.has_freed = true;
        Descriptor::try_read_from_bytes(&bytes).map(Some).map_err(|_| Broken::Descriptor)
    }

    /// Takes a slot that is known to be free.
    #[inline(always)]
    pub(crate) fn take_slot(&mut self, area: Area) -> Option<u8> {
        let busy = &mut self.busy[area as usize];
        let slot = Some(busy.trailing_ones() as u8).filter(|&slot| slot < area.slots())?;
        *busy |= 1 << slot;
        Some(slot)
    }

    /// Frees a slot that the peer has never been told of.
    pub(crate) fn cancel_slot(&mut self, area: Area, slot: u8) {
        self.busy[area as usize] &= !(1 << slot);
    }

    /// Whether `collect_slots` has anything to do.
    #[inline(always)]
    pub(crate) fn has_returns(&self, area: Area) -> bool {
        self.word(PEER, Word::Returned, area as usize).load(Ordering::Acquire)
            != self.seen[area as usize]
    }

    /// Frees the slots that the peer has given back, and returns a bit for each.
    pub(crate) fn collect_slots(&mut self, area: Area) -> u64 {
        let index = area as usize;
        let word = self.word(PEER, Word::Returned, index).load(Ordering::Acquire);
        let returned = (word ^ std::mem::replace(&mut self.seen[index], word)) & self.busy[index];
        self.busy[index] &= !returned;
        returned
    }

    /// Gives one of the peer's slots back.
    #[inline(always)]
    pub(crate) fn give_back(&mut self, area: Area, slot: u8) {
        self.returned[area as usize] ^= 1 << slot;
        self.has_freed = true;
    }

    /// Publishes what has been read and given back, and must follow every run of sending or
    /// receiving. Returns whether the peer's doorbell must be rung.
    #[inline(always)]
    pub(crate) fn flush(&mut self) -> bool {
        (self.has_sent || self.has_freed) && self.publish()
    }

    fn publish(&mut self) -> bool {
        let (has_sent, has_freed) = (self.has_sent, self.has_freed);
        (self.has_sent, self.has_freed) = (false, false);
        if has_freed {
            let progress = self.word(IS_PROCESS, Word::Progress, 0);
            progress.store(self.read.passed().into(), Ordering::Release);
            for (index, &word) in self.returned.iter().enumerate() {
                self.word(IS_PROCESS, Word::Returned, index).store(word, Ordering::Release);
            }
        }
        let asks = |flag| ring::take_doorbell_request(self.word(PEER, flag, 0));
        (has_sent && asks(Word::WantsDescriptors)) | (has_freed && asks(Word::WantsRoom))
    }

    /// Asks for the doorbell. The caller must look for descriptors and room once more before it
    /// sleeps.
    pub(crate) fn arm(&mut self, wants_room: bool) {
        self.is_armed = true;
        ring::request_doorbell(self.word(IS_PROCESS, Word::WantsDescriptors, 0));
        if wants_room {
            ring::request_doorbell(self.word(IS_PROCESS, Word::WantsRoom, 0));
        }
    }

    /// Extends a standing request for the doorbell to cover room too. Returns whether there was a
    /// request.
    pub(crate) fn arm_for_room(&mut self) -> bool {
        if self.is_armed {
            ring::request_doorbell(self.word(IS_PROCESS, Word::WantsRoom, 0));
        }
        self.is_armed
    }

    #[inline(always)]
    pub(crate) fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            ring::cancel_doorbell(self.word(IS_PROCESS, Word::WantsDescriptors, 0));
            ring::cancel_doorbell(self.word(IS_PROCESS, Word::WantsRoom, 0));
        }
    }
}

#[test]
fn a_ring_packet_is_read_within_its_slot_whatever_length_its_sender_claims() {
    let segment = ProcessSegment::map(MultiplexerSegment::create().unwrap().1).unwrap();
    let at = |offset: usize| Descriptor {
        offset: offset as u32,
        ..Descriptor::new(Kind::RingPacket, 0)
    };
    let mut buffer = [0; SHORT_SLOT_BYTES];
    for len in [0, 252, 253, SHORT_SLOT_BYTES] {
        let packet = vec![len as u8; len];
        segment.fill(Lane::Short, 63, &packet, &[]);
        let start = Area::PacketsOut.packet_offset(63, len) - LENGTH_BYTES;
        assert!(start + LENGTH_BYTES + len <= Area::PacketsOut.range().end);
        assert_eq!(segment.payload(&at(start), &mut buffer).unwrap(), packet);
    }
    let start = ring_range(0).start;
    segment.memory.write(start, &[0xff; LENGTH_BYTES], &[]);
    assert_eq!(segment.payload(&at(start), &mut buffer).unwrap(), [0; SHORT_SLOT_BYTES]);
    assert!(segment.payload(&at(SEGMENT_BYTES - 1), &mut buffer).is_err());
}
