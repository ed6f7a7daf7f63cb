//! Tracks the slots of a shared receive queue, and finds those that a dying queue pair swallowed.
//!
//! A queue pair takes a slot at a message's first packet and completes it at the last. Some
//! drivers, if it is destroyed in between, never complete the slot. Nothing says which slot that
//! was, and posting one that a live queue pair is still filling would mix two peers' messages.
//! So a slot is taken back only on three pieces of evidence:
//!
//! 1. A destroyed queue pair had accepted more packets than its completions account for.
//! 2. A slot that was posted later has completed. Slots are taken in order, so this one was taken.
//! 3. Every remaining queue pair has since completed a later slot, or is between messages.

use std::mem;
use std::num::NonZeroU64;

use crate::link::verbs::address::MASK_24_BITS;

#[derive(Debug, Default)]
pub(super) struct ReceiveSlots {
    /// For each slot that the device has, its place in the order of posting.
    tickets: Vec<Option<NonZeroU64>>,
    last_ticket: u64,
    /// Slots that are ours, and are to be posted.
    unposted: Vec<u32>,
    newest_completed: u64,
    newest_at_last_audit: u64,
    swallowed: u32,
}

impl ReceiveSlots {
    pub(super) fn grow_to(&mut self, total: u32) {
        self.unposted.extend(self.tickets.len() as u32..total);
        self.tickets.resize(total as usize, None);
    }

    /// Gives the device every slot that it does not have.
    pub(super) fn post(&mut self) -> std::vec::Drain<'_, u32> {
        for &slot in &self.unposted {
            self.last_ticket += 1;
            self.tickets[slot as usize] = NonZeroU64::new(self.last_ticket);
        }
        self.unposted.drain(..)
    }

    /// Takes a slot back from the device, and returns its ticket if the device had it.
    pub(super) fn complete(&mut self, slot: u32) -> Option<u64> {
        let ticket = self.tickets.get_mut(slot as usize)?.take()?.get();
        self.newest_completed = self.newest_completed.max(ticket);
        self.unposted.push(slot);
        Some(ticket)
    }

    pub(super) fn newest_completed(&self) -> u64 {
        self.newest_completed
    }

    pub(super) fn swallowed(&self) -> u32 {
        self.swallowed
    }

    pub(super) fn note_swallowed(&mut self) {
        self.swallowed = self.swallowed.saturating_add(1);
    }

    /// Returns a ticket below which some slot is overdue, if any is missing. Such a slot was
    /// already overtaken at the previous audit, so it is not one that is just being taken.
    pub(super) fn overdue_before(&mut self) -> Option<u64> {
        let mark = mem::replace(&mut self.newest_at_last_audit, self.newest_completed);
        let mut tickets = self.tickets.iter().flatten();
        (self.swallowed > 0 && tickets.any(|ticket| ticket.get() < mark)).then_some(mark)
    }

    /// Takes back swallowed slots, given that no queue pair has any with a ticket below `mark`.
    pub(super) fn reclaim_before(&mut self, mark: u64) {
        for (slot, ticket) in (0..).zip(&mut self.tickets) {
            if self.swallowed > 0 && ticket.take_if(|ticket| ticket.get() < mark).is_some() {
                self.swallowed -= 1;
                self.unposted.push(slot);
            }
        }
    }

    /// Takes back every slot, because the queue that had them has been destroyed.
    pub(super) fn reclaim_all(&mut self) {
        let total = self.tickets.len() as u32;
        *self = Self::default();
        self.grow_to(total);
    }
}

/// What one queue pair has received, as far as its completions show.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrivals {
    mtu: u32,
    /// The sequence number of the first packet that no completion accounts for.
    next_psn: u32,
    /// The queue pair has no slot with a ticket below this.
    pub(super) clear_before: u64,
    /// A receive has failed, and so the device has handed back the slot that was being filled.
    flushed: bool,
}

impl Arrivals {
    pub(super) fn new(mtu: u32, first_psn: u32, clear_before: u64) -> Self {
        Self { mtu, next_psn: first_psn, clear_before, flushed: false }
    }

    /// Records a completion, with its length if it succeeded.
    pub(super) fn record(&mut self, ticket: u64, length: Option<u32>) {
        self.clear_before = ticket;
        match length {
            Some(length) => {
                self.next_psn = (self.next_psn + length.div_ceil(self.mtu).max(1)) & MASK_24_BITS;
            }
            None => self.flushed = true,
        }
    }

    /// Whether a queue pair that expects the packet `expected_psn` may have a slot.
    pub(super) fn may_hold_slot(&self, expected_psn: Option<u32>) -> bool {
        !self.flushed && expected_psn != Some(self.next_psn)
    }
}
