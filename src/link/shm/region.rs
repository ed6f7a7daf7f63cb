//! One connection's shared memory: a sealed memfd that holds two doorbell flags and four rings.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::ring::Slots;
use crate::link::Unread;
use crate::units::{Lane, SHORT_SLOT_BYTES};

pub(super) const SLOT_COUNTS: [u32; 2] = [32, 8];
pub(super) const SLOT_BYTES: [usize; 2] = [SHORT_SLOT_BYTES, 64 << 10];
/// Processors fetch cache lines in pairs, so what two cores write is kept this far apart.
const SPACING: usize = 128;
/// Where a packet starts in its slot. A short one shares its header's line. A chunk's data, which
/// follows 24 bytes of its own header, starts on a line.
const PACKET_OFFSETS: [usize; 2] = [8, 40];
/// What a duct puts before each packet. The spacing between slots has room for it.
pub(super) const LABEL_BYTES: usize = 9;
const _: () = assert!(PACKET_OFFSETS[1] + LABEL_BYTES <= SPACING);
const FLAGS_BYTES: usize = 2 * SPACING;
const DIRECTION_BYTES: usize = ring_bytes(Lane::Short) + ring_bytes(Lane::Bulk);
const REGION_BYTES: usize = FLAGS_BYTES + 2 * DIRECTION_BYTES;

const fn stride(lane: Lane) -> usize {
    SLOT_BYTES[lane.index()] + SPACING
}

const fn ring_bytes(lane: Lane) -> usize {
    SLOT_COUNTS[lane.index()] as usize * stride(lane)
}

/// One of the two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Client,
    Server,
}

impl Side {
    pub(super) fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

/// The peer can write any of this memory at any time. So no reference to it is ever made except
/// to an atomic, and bytes are only copied in or out, where a race garbles the copy and no more.
#[derive(Debug)]
pub(super) struct Region(NonNull<u8>);

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Region {}

impl Region {
    pub(super) fn create() -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create("weir", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, REGION_BYTES as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file)?, file))
    }

    /// Refuses a file that its maker could shrink, since touching the lost pages would be fatal.
    pub(super) fn map(file: impl AsFd) -> io::Result<Self> {
        if sealed_size(&file) != Some(REGION_BYTES) {
            let cause = "the shared memory is not a sealed memfd of the agreed size";
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), REGION_BYTES, access, MapFlags::SHARED, file, 0) }?;
        NonNull::new(base.cast()).map(Self).ok_or_else(|| io::Error::other("mapped at address 0"))
    }

    /// The flag by which `sleeper` asks for the doorbell.
    pub(super) fn doorbell_flag(&self, sleeper: Side) -> &AtomicU64 {
        self.word(sleeper as usize * SPACING)
    }

    pub(super) fn ring(&self, writer: Side, lane: Lane) -> Ring<'_> {
        let lane_offset = if lane == Lane::Bulk { ring_bytes(Lane::Short) } else { 0 };
        let offset = FLAGS_BYTES + writer as usize * DIRECTION_BYTES + lane_offset;
        Ring { region: self, lane, offset, capacity: SLOT_BYTES[lane.index()] }
    }

    pub(super) fn labelled_ring(&self, writer: Side, lane: Lane) -> Ring<'_> {
        Ring { capacity: SLOT_BYTES[lane.index()] + LABEL_BYTES, ..self.ring(writer, lane) }
    }

    /// In a duct, how many packets `reader` has taken from a lane. It shares no line with a flag.
    pub(super) fn progress(&self, reader: Side, lane: Lane) -> &AtomicU64 {
        self.word(reader as usize * SPACING + SPACING / 2 + 8 * lane.index())
    }

    fn range(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= REGION_BYTES && length <= REGION_BYTES - offset);
        self.0.as_ptr().wrapping_add(offset)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is aligned, inside a mapping that outlives the borrow, and never part
        // of a packet's bytes, so this process only ever touches it atomically.
        unsafe { AtomicU64::from_ptr(self.range(offset, 8).cast()) }
    }
}

/// The size of a file, if none of its pages can be lost.
pub(super) fn sealed_size(file: impl AsFd) -> Option<usize> {
    const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;
    let is_sealed = fs::fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK);
    // Huge pages can be sealed too, but a fault on one can find none left.
    let is_plain_memory = fs::fstatfs(&file).ok()?.f_type == TMPFS_MAGIC;
    fs::fstat(&file).ok()?.st_size.try_into().ok().filter(|_| is_sealed && is_plain_memory)
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), REGION_BYTES) };
    }
}

pub(super) struct Ring<'a> {
    region: &'a Region,
    lane: Lane,
    offset: usize,
    capacity: usize,
}

/// Part of a packet that is still in its slot.
pub(super) struct SlotRange<'a> {
    ring: &'a Ring<'a>,
    slot: u32,
    range: Range<usize>,
}

impl Unread for SlotRange<'_> {
    fn len(&self) -> usize {
        self.range.len()
    }

    fn append_to(&self, out: &mut Vec<u8>) {
        let (packet, length) = (self.ring.packet(self.slot, self.range.end), self.len());
        out.reserve(length);
        // SAFETY: the range ends where `packet` has checked, and the vector has just made room for
        // it, which the copy initialises. Mapped memory cannot overlap the heap.
        unsafe {
            let start = packet.add(self.range.end - length);
            ptr::copy_nonoverlapping(start, out.as_mut_ptr().add(out.len()), length);
            out.set_len(out.len() + length);
        }
    }
}

impl Ring<'_> {
    pub(super) fn unread(&self, slot: u32, range: Range<usize>) -> SlotRange<'_> {
        SlotRange { ring: self, slot, range }
    }

    /// Frees the whole pages of `count` slots, from that of the packet which follows the first `passed`.
    /// They read as zeros afterwards, in both processes, and so as empty.
    pub(super) fn discard(&self, passed: u32, count: u32) {
        let (first, page) = (passed % self.count(), rustix::param::page_size());
        let wrapped = (first + count).saturating_sub(self.count());
        for slots in [first..first + count - wrapped, 0..wrapped] {
            let start = self.slot_offset(slots.start).next_multiple_of(page);
            let length = (self.slot_offset(slots.end) / page * page).saturating_sub(start);
            if length > 0 {
                // SAFETY: `range` checks that the pages lie in the mapping. They stay mapped, and
                // their bytes may change at any time anyway.
                let _ = unsafe {
                    mm::madvise(
                        self.region.range(start, length).cast(),
                        length,
                        Advice::LinuxRemove,
                    )
                };
            }
        }
    }

    fn slot_offset(&self, slot: u32) -> usize {
        self.offset + slot as usize * stride(self.lane)
    }

    fn packet(&self, slot: u32, length: usize) -> *mut u8 {
        assert!(slot < self.count() && length <= self.capacity());
        self.region.range(self.slot_offset(slot) + PACKET_OFFSETS[self.lane.index()], length)
    }
}

impl Slots for Ring<'_> {
    type Word = AtomicU64;

    fn count(&self) -> u32 {
        SLOT_COUNTS[self.lane.index()]
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn header(&self, slot: u32) -> &AtomicU64 {
        self.region.word(self.slot_offset(slot))
    }

    fn write(&self, slot: u32, head: &[u8], body: &[u8]) {
        let packet = self.packet(slot, head.len() + body.len());
        // SAFETY: `packet` has checked that both fit the slot. Neither can overlap it, because no
        // slice of the mapping exists.
        unsafe {
            ptr::copy_nonoverlapping(head.as_ptr(), packet, head.len());
            ptr::copy_nonoverlapping(body.as_ptr(), packet.add(head.len()), body.len());
        }
    }

    fn read(&self, slot: u32, into: &mut [u8]) {
        let packet = self.packet(slot, into.len());
        // SAFETY: as in `write`. Mapped memory is always initialised, and any bytes are valid.
        unsafe { ptr::copy_nonoverlapping(packet, into.as_mut_ptr(), into.len()) };
        // Keeps the compiler from serving later reads of the copy from the original.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    }
}
