//! Counts what calls hold, and decides which are refused or shed. `docs/limits.md` has the rules.

use std::collections::{BinaryHeap, HashMap};

use super::call::CallTable;
use super::error::ResetCause;
use super::event::CallKey;
use super::item::ItemKind;
use super::limits::{Limits, OverloadLimits, SharedBudgets};
use super::window::queued_cost;
use crate::counter::Counter;

#[derive(Debug)]
pub(super) struct Overload {
    limits: OverloadLimits,
    unread_limit: usize,
    served: Counter,
    /// Inline bytes that live calls have not read.
    pub(super) unread: Counter,
    unsent_replies: Counter,
    /// The cost of the replies that have been queued since the last audit.
    unaudited: usize,
}

impl Overload {
    pub(super) fn new(limits: &Limits, shared: &SharedBudgets) -> Self {
        Self {
            limits: limits.overload,
            unread_limit: limits.reassembly_bytes.max(64 << 20),
            served: shared.calls_in_progress.counter(),
            unread: shared.unread_bytes.counter(),
            unsent_replies: shared.unsent_reply_bytes.counter(),
            unaudited: 0,
        }
    }

    /// Counts a call that a client opens, unless too many are in progress.
    #[inline]
    pub(super) fn start_serving(&mut self) -> bool {
        self.served.try_add(1, self.limits.calls_in_progress)
    }

    #[inline]
    pub(super) fn stop_serving(&mut self) {
        self.served.sub(1);
    }

    pub(super) fn max_queued_calls(&self) -> u32 {
        self.limits.queued_calls
    }

    /// Why an item or a batch's message of this size is refused, if it is.
    #[inline]
    pub(super) fn refusal(&self, kind: ItemKind, size: usize) -> Option<ResetCause> {
        let (limit, cause) = match kind {
            ItemKind::Head | ItemKind::Tail => {
                (self.limits.metadata_bytes, ResetCause::MetadataTooLarge)
            }
            _ => (self.limits.message_bytes, ResetCause::MessageTooLarge),
        };
        (size > limit).then_some(cause)
    }

    /// Slot credit never waits for the application, so when handlers leave too much unread, calls
    /// have to go. Only those of peers that hold much do.
    #[inline]
    pub(super) fn is_hoarding(&self, peer_bytes: usize) -> bool {
        let limit = self.unread_limit;
        peer_bytes > limit / 256 && (peer_bytes > limit / 2 || self.unread.total() > limit)
    }

    /// Counts an item of a reply that has to wait, and returns its cost. A large one counts as a
    /// quarter of the budget at most, so that the budget does not limit its size.
    pub(super) fn charge_reply(&mut self, size: usize) -> usize {
        let cost = queued_cost(size).min(self.limits.unsent_reply_bytes / 4);
        self.unsent_replies.add(cost);
        self.unaudited += cost;
        cost
    }

    pub(super) fn refund_reply(&mut self, cost: usize) {
        self.unsent_replies.sub(cost);
    }

    /// The calls to reset, because their clients leave too much unfetched.
    ///
    /// Replies are audited whenever an eighth of the budget has been queued, and are left that much
    /// room. Of the protocols that share the budget, those that hold much make the room, also at
    /// ticks. One that holds little gives up its own replies only to stay within the budget itself.
    pub(super) fn unfetched_replies(&mut self, table: &CallTable, is_tick: bool) -> Vec<CallKey> {
        let (limit, total) = (self.limits.unsent_reply_bytes, self.unsent_replies.total());
        let is_due = self.unaudited >= limit / 8
            || total > limit
            || is_tick && self.unsent_replies.others() > 0;
        if !is_due {
            return Vec::new();
        }
        self.unaudited = 0;
        let room = if self.unsent_replies.holds_its_share() { limit - limit / 8 } else { limit };
        if total > room { heaviest_replies(table, total - room) } else { Vec::new() }
    }
}

/// Calls whose replies cost `excess` together. It always takes from the client that holds most, so
/// one that fetches its replies is the last to suffer, and no client needs a cap of its own.
#[cold]
fn heaviest_replies(table: &CallTable, mut excess: usize) -> Vec<CallKey> {
    let mut clients = HashMap::<_, (usize, BinaryHeap<(usize, CallKey)>)>::new();
    for (key, call) in table.serving().filter(|(_, call)| call.outbox.len() > 0) {
        let cost = call.outbox.items().map(|item| item.cost).sum();
        let (sum, calls) = clients.entry(call.connection).or_default();
        *sum += cost;
        calls.push((cost, key));
    }
    let mut clients: BinaryHeap<_> =
        clients.into_values().map(|(sum, calls)| (sum, calls.into_sorted_vec())).collect();
    let mut heaviest = Vec::new();
    while excess > 0
        && let Some((sum, mut calls)) = clients.pop()
        && let Some((cost, key)) = calls.pop()
    {
        heaviest.push(key);
        excess = excess.saturating_sub(cost);
        clients.push((sum - cost, calls));
    }
    heaviest
}
