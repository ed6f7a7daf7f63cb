//! The calls of one connection: the slots that name them on the wire, and the line to send in.

use std::collections::VecDeque;

use super::error::Violation;
use super::event::{CallKey, Role};
use super::wire::CallId;

const VACANT: u32 = u32::MAX;

/// Finds a call from its identifier on the wire. The client picks slots, and the server follows.
#[derive(Debug, Default)]
pub(super) struct CallSlots {
    /// The index of each slot's call in the call table, which knows its generation.
    calls: Vec<u32>,
    /// The next identifier of each of a client's free slots.
    vacant: Vec<CallId>,
    /// The generation that a slot starts with.
    first_generation: u16,
    limit: u16,
    /// How many calls have been opened, wrapping.
    opened: u32,
}

impl CallSlots {
    pub(super) fn with_limit(limit: u16) -> Self {
        Self { limit, ..Self::default() }
    }

    pub(super) fn limit(&self) -> u16 {
        self.limit
    }

    pub(super) fn opened(&self) -> u32 {
        self.opened
    }

    /// The identifier that the client's next call would get.
    #[inline]
    pub(super) fn next_id(&self) -> Option<CallId> {
        self.vacant.last().copied().or_else(|| {
            let slot = self.calls.len() as u16;
            (slot < self.limit).then_some(CallId { slot, generation: self.first_generation })
        })
    }

    #[inline]
    pub(super) fn check_vacant(&self, id: CallId) -> Result<(), Violation> {
        let is_taken = self.occupant(id).is_some();
        if is_taken || id.slot >= self.limit { Err(Violation::BadCallSlot) } else { Ok(()) }
    }

    /// Counts a call that has been opened, even if it is refused, and returns its ordinal.
    #[inline]
    pub(super) fn count_call(&mut self) -> u32 {
        let ordinal = self.opened;
        self.opened = ordinal.wrapping_add(1);
        ordinal
    }

    /// Fills a vacant slot, and returns the call's ordinal.
    #[inline(always)]
    pub(super) fn bind(&mut self, id: CallId, key: CallKey) -> u32 {
        match self.calls.get_mut(usize::from(id.slot)) {
            Some(call) => *call = key.index,
            None => self.extend(id, key),
        }
        self.vacant.pop();
        self.count_call()
    }

    #[cold]
    fn extend(&mut self, id: CallId, key: CallKey) {
        self.calls.resize(id.slot.into(), VACANT);
        self.calls.push(key.index);
    }

    #[inline(always)]
    pub(super) fn unbind(&mut self, id: CallId, role: Role) {
        self.calls[usize::from(id.slot)] = VACANT;
        if role == Role::Client {
            self.vacant.push(CallId { generation: id.generation.wrapping_add(1), ..id });
        }
    }

    /// The index of the call in this identifier's slot, whatever its generation.
    #[inline]
    pub(super) fn occupant(&self, id: CallId) -> Option<usize> {
        self.calls.get(usize::from(id.slot)).filter(|&&it| it != VACANT).map(|&it| it as usize)
    }

    pub(super) fn occupants(&self) -> impl Iterator<Item = usize> {
        self.calls.iter().filter(|&&call| call != VACANT).map(|&call| call as usize)
    }

    /// Frees the memory of unused slots. A client's go on from the furthest generation that any
    /// has reached, so that a late frame still finds no call.
    pub(super) fn shrink(&mut self, role: Role) {
        let taken = self.calls.iter().rposition(|&call| call != VACANT).map_or(0, |last| last + 1);
        if role == Role::Server || taken == 0 {
            let first = self.first_generation;
            let reached = std::mem::take(&mut self.vacant)
                .into_iter()
                .map(|id| id.generation.wrapping_sub(first));
            self.first_generation = first.wrapping_add(reached.max().unwrap_or(0));
            self.calls.truncate(taken);
            self.calls.shrink_to_fit();
        }
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.calls.capacity() + self.vacant.capacity()
    }
}

/// The calls that have queued items. One that ends here leaves its key behind for a while.
#[derive(Debug, Default)]
pub(super) struct SendQueue {
    /// These calls take turns.
    ready: VecDeque<CallKey>,
    /// These have found every slot taken.
    unslotted: VecDeque<CallKey>,
}

impl SendQueue {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.ready.len() + self.unslotted.len()
    }

    /// Whether a call can send without overtaking another.
    pub(super) fn is_clear_for(&self, needs_slot: bool) -> bool {
        self.ready.is_empty() && (!needs_slot || self.unslotted.is_empty())
    }

    pub(super) fn has_unslotted(&self) -> bool {
        !self.unslotted.is_empty()
    }

    pub(super) fn push_back(&mut self, key: CallKey, waits_for_slot: bool) {
        if waits_for_slot { &mut self.unslotted } else { &mut self.ready }.push_back(key);
    }

    /// Gives a call back the turn that it could not use.
    pub(super) fn push_front(&mut self, key: CallKey) {
        self.ready.push_front(key);
    }

    pub(super) fn pop(&mut self, slots: &CallSlots) -> Option<CallKey> {
        let opens_next = self.has_unslotted() && slots.next_id().is_some();
        if opens_next { &mut self.unslotted } else { &mut self.ready }.pop_front()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = CallKey> {
        self.ready.iter().chain(&self.unslotted).copied()
    }

    /// Forgets the calls that have ended, and frees their room.
    pub(super) fn retain(&mut self, is_live: impl Fn(CallKey) -> bool) {
        for queue in [&mut self.ready, &mut self.unslotted] {
            queue.retain(|&key| is_live(key));
            queue.shrink_to_fit();
        }
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.ready.capacity() + self.unslotted.capacity()
    }
}
