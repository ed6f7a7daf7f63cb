//! The memory that large items of one kind may take, and who is waiting for it.

use std::collections::VecDeque;

use super::event::TransferKey;
use super::limits::ReassemblyTotals;
use crate::counter::Counter;
use crate::units::Time;

/// The memory of one kind of item. Requests and replies have one each, so that a server which
/// calls others cannot have its replies shut out by the requests that wait for them.
#[derive(Debug)]
pub(super) struct Budget {
    pub(super) arriving: Counter,
    /// Bytes that were fetched unasked and have not been read.
    pub(super) prefetched: Counter,
    /// What the items of stalled peers have kept.
    pub(super) suspended: Counter,
    /// One item that is too large for a peer's share may arrive at a time, outside the budget.
    pub(super) oversized: Counter,
    /// Counts the protocols that have a waiter for [`Contention`]: an ordinary or an oversized one.
    pub(super) starved: [Counter; 2],
    pub(super) wanted: VecDeque<TransferKey>,
    pub(super) contention: Option<Contention>,
}

impl Budget {
    pub(super) fn new(totals: &ReassemblyTotals) -> Self {
        Self {
            arriving: totals.arriving.counter(),
            prefetched: totals.prefetched.counter(),
            suspended: totals.suspended.counter(),
            oversized: totals.oversized.counter(),
            starved: totals.starved.each_ref().map(|total| total.counter()),
            wanted: VecDeque::new(),
            contention: None,
        }
    }
}

/// An item waits for memory while its peer has none.
#[derive(Debug)]
pub(super) struct Contention {
    /// None if the item belongs to another protocol.
    pub(super) waiter: Option<TransferKey>,
    pub(super) is_oversized: bool,
    pub(super) since: Time,
    /// The items that had the memory then, and how much of each was still to be asked for.
    pub(super) holders: Vec<(TransferKey, usize)>,
}
