//! What items cost: of their stream's window, and of memory while they wait.

use super::item::ItemKind;

/// How much of one direction of a call may be unread, in [`window_cost`]s. Both ends must agree.
pub(super) const STREAM_WINDOW: u32 = 256 << 10;

/// What an item takes of its stream's window. Large items are bounded by the reassembly budget,
/// so they count for little. A batch counts as its bytes, however it is cut or joined.
#[inline]
pub(super) fn window_cost(kind: ItemKind, size: usize) -> u32 {
    match kind {
        ItemKind::Message => queued_cost(size.min(8 << 10)) as u32,
        ItemKind::Batch => size as u32,
        _ => 0,
    }
}

/// The memory that an item takes in a queue, with its entry there.
pub(super) const fn queued_cost(size: usize) -> usize {
    size + 64
}
