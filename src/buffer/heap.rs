//! Keeps the allocator from giving a large message's memory back to the kernel between two calls, and
//! has it do so once a burst is over.
//!
//! tonic and prost allocate their own buffers for each message. glibc trims its heap whenever twice the
//! largest block that it has yet freed is unused, which one call's buffers exceed, and faulting them
//! in again doubles that call's time. Freeing one larger block raises the threshold, as `mallopt(3)`
//! describes. The block is never touched, and other allocators, or a glibc that has been tuned, ignore it.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::{Advice, madvise};

/// How many messages' worth the heap is to keep. It keeps twice the block.
const MESSAGES_IN_BLOCK: usize = 16;
/// glibc learns nothing from a block of 32 MiB, with its header, or more.
const MAX_BLOCK_BYTES: usize = 31 << 20;
/// Four blocks cover all that a top can keep. The others are for free stretches that are taken first.
const BLOCKS_OF_A_SIZE: usize = 12;
/// An arena is in parts of 64 MiB. glibc leaves the end of one unused for a block that does not fit
/// there, so smaller ones follow, each size half of the last.
const BLOCK_SIZES: usize = 6;

static BURSTS: AtomicUsize = AtomicUsize::new(0);
static FREED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Says that messages of `size` bytes are passing.
pub(crate) fn expect_messages_of(size: usize) {
    let bytes =
        (size.min(MAX_BLOCK_BYTES).next_power_of_two() * MESSAGES_IN_BLOCK).min(MAX_BLOCK_BYTES);
    if bytes > FREED_BYTES.load(Ordering::Relaxed) {
        FREED_BYTES.fetch_max(bytes, Ordering::Relaxed);
        drop(untouched_block(bytes));
    }
}

/// Has the heap's free pages given back to the kernel by the next call of [`trim_if_due`] on each thread.
pub(super) fn end_burst() {
    BURSTS.fetch_add(1, Ordering::Relaxed);
}

/// glibc keeps the free pages that lie below one in use, and `malloc_trim` frees only those. The pages
/// at the top of a thread's own arena are reached by allocating them on that thread.
///
/// Freeing takes about a millisecond for each 10 MiB, so another thread does it.
pub(super) fn trim_if_due() {
    thread_local!(static SEEN: Cell<usize> = const { Cell::new(0) });
    let bursts = BURSTS.load(Ordering::Relaxed);
    if SEEN.replace(bursts) == bursts || cfg!(not(target_env = "gnu")) {
        return;
    }
    let size = FREED_BYTES.load(Ordering::Relaxed) / 2;
    let blocks: [_; BLOCK_SIZES * BLOCKS_OF_A_SIZE] =
        std::array::from_fn(|index| untouched_block(size >> (index / BLOCKS_OF_A_SIZE)));
    let free = move || {
        blocks.into_iter().for_each(discard);
        #[cfg(target_env = "gnu")]
        malloc_trim(0);
    };
    // Without a thread the memory only stays until the next burst is over.
    _ = std::thread::Builder::new().name("weir-trim".into()).spawn(free);
}

/// It is empty if there is no such memory.
fn untouched_block(bytes: usize) -> Vec<u8> {
    let mut block = Vec::new();
    _ = block.try_reserve_exact(bytes);
    std::hint::black_box(block)
}

/// Frees a block, and gives the kernel the pages that lie wholly within it.
fn discard(mut block: Vec<u8>) {
    let (memory, page) = (block.spare_capacity_mut(), rustix::param::page_size());
    let lead = memory.as_ptr().align_offset(page);
    if let Some(pages) = memory.get_mut(lead..) {
        let (start, length) = (pages.as_mut_ptr().cast(), pages.len() / page * page);
        // SAFETY: these pages are the block's alone, and nothing depends on what they hold.
        _ = unsafe { madvise(start, length, Advice::LinuxDontNeed) };
    }
}

// SAFETY: this is its signature in `malloc.h`. It takes any value, on any thread.
#[cfg(target_env = "gnu")]
unsafe extern "C" {
    safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
}
