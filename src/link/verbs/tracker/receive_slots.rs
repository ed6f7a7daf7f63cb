//! Tracks a lane's receive slots, and finds those that a dying queue pair swallowed.
//!
//! A queue pair takes a slot of a shared queue at a message's first packet and completes it at the
//! last. Some drivers, if it is destroyed in between, never complete the slot. Nothing says which
//! slot that was, and posting one that a live queue pair is still filling would mix two peers'
//! messages. So a slot is taken back only on three pieces of evidence, none of which a peer can fake:
//!
//! 1. A queue pair was destroyed before its device had said that it held no slot.
//! 2. A slot that was posted later has completed. Slots are taken in order, so this one was taken.
//! 3. Every remaining queue pair has completed a later slot. A quiet one's peer is asked to fill one.

use std::mem;
use std::num::NonZeroU64;

#[derive(Debug, Default)]
pub(super) struct ReceiveSlots {
    /// For each slot that the device has, its place in the order of posting.
    tickets: Vec<Option<NonZeroU64>>,
    last_ticket: u64,
    /// Slots that are ours, and are to be posted.
    unposted: Vec<u32>,
    newest_completed: u64,
    newest_at_last_audit: u64,
    may_have_lost: bool,
}

impl ReceiveSlots {
    pub(super) fn grow_to(&mut self, total: u32) {
        self.unposted.extend(self.tickets.len() as u32..total);
        self.tickets.resize(total as usize, None);
    }

    /// Gives the device up to `most` of the slots that it does not have.
    #[inline]
    pub(super) fn post(&mut self, most: usize) -> std::vec::Drain<'_, u32> {
        let first = self.unposted.len().saturating_sub(most);
        for &slot in &self.unposted[first..] {
            self.last_ticket += 1;
            self.tickets[slot as usize] = NonZeroU64::new(self.last_ticket);
        }
        self.unposted.drain(first..)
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

    pub(super) fn may_have_lost(&self) -> bool {
        self.may_have_lost
    }

    pub(super) fn note_doubt(&mut self) {
        self.may_have_lost = true;
    }

    /// The tickets of the device's slots that were posted before `mark`.
    pub(super) fn posted_before(&self, mark: u64) -> impl Iterator<Item = u64> {
        self.tickets.iter().flatten().map(|ticket| ticket.get()).filter(move |&it| it < mark)
    }

    /// Returns a ticket below which some slot is overdue, if any is missing. Such a slot was
    /// already overtaken at the previous audit, so it is not one that is just being taken.
    pub(super) fn overdue_before(&mut self) -> Option<u64> {
        let mark = mem::replace(&mut self.newest_at_last_audit, self.newest_completed);
        (self.may_have_lost && self.posted_before(mark).next().is_some()).then_some(mark)
    }

    /// Takes back swallowed slots, given that no queue pair has any with a ticket below `mark`.
    pub(super) fn reclaim_before(&mut self, mark: u64) {
        for (slot, ticket) in (0..).zip(&mut self.tickets) {
            if ticket.take_if(|ticket| ticket.get() < mark).is_some() {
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
