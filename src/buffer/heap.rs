//! Keeps the allocator from giving a large message's memory back to the kernel between two calls.
//!
//! tonic and prost allocate their own buffers for each message. glibc trims its heap whenever twice the
//! largest block that it has yet freed is unused, which one call's buffers exceed, and faulting them
//! in again doubles that call's time. Freeing one larger block raises the threshold, as `mallopt(3)`
//! describes. The block is never touched, and other allocators, or a glibc that has been tuned, ignore it.

use std::sync::atomic::{AtomicUsize, Ordering};

/// How many messages' worth the heap is to keep. It keeps twice the block.
const MESSAGES_IN_BLOCK: usize = 16;
/// glibc learns nothing from a block of 32 MiB, with its header, or more.
const MAX_BLOCK_BYTES: usize = 31 << 20;

static FREED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Says that messages of `size` bytes are passing.
pub(crate) fn expect_messages_of(size: usize) {
    let bytes =
        (size.min(MAX_BLOCK_BYTES).next_power_of_two() * MESSAGES_IN_BLOCK).min(MAX_BLOCK_BYTES);
    if bytes > FREED_BYTES.load(Ordering::Relaxed) {
        FREED_BYTES.fetch_max(bytes, Ordering::Relaxed);
        let mut block = Vec::<u8>::new();
        // If there is no such memory, there is none to keep either.
        _ = block.try_reserve_exact(bytes);
        drop(std::hint::black_box(block));
    }
}
