//! The state of one call at one end, and the table that holds them all.

use std::ops::{Index, IndexMut};

use super::error::CallError;
use super::event::{CallKey, Role};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::slots::CallSlots;
use super::timing::Timing;
use super::wire::CallId;
use crate::units::{ConnectionId, Time};

#[derive(Clone, Copy, Debug)]
pub(super) enum Stage {
    /// A request that the server has not been told of.
    Unopened,
    /// It holds a slot of the connection. `ordinal` counts the calls that were opened before it.
    Open { id: CallId, ordinal: u32 },
    /// The connection has forgotten it. What it received can still be read, unless it has failed.
    Over,
}

#[derive(Debug)]
pub(super) struct Call {
    serial: u32,
    /// Means nothing once the call is over.
    pub(super) connection: ConnectionId,
    pub(super) role: Role,
    pub(super) stage: Stage,
    pub(super) failure: Option<Box<CallError>>,
    pub(super) deadline: Option<Time>,
    /// The application's handles. The call is removed when it is over and there are none.
    pub(super) holders: u8,
    pub(super) outbox: Outbox,
    pub(super) inbox: Inbox,
    pub(super) timing: Timing,
}

impl Call {
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }

    #[inline]
    pub(super) fn id(&self) -> Option<CallId> {
        match self.stage {
            Stage::Open { id, .. } => Some(id),
            _ => None,
        }
    }

    /// Whether this is an open call, and among the latest since its connection had opened `count`.
    pub(super) fn was_opened_since(&self, count: u32, slots: &CallSlots) -> bool {
        let since = slots.opened().wrapping_sub(count);
        matches!(self.stage, Stage::Open { ordinal, .. } if ordinal.wrapping_sub(count) < since)
    }

    /// Stops the clock on its wait for quota, if nothing of it waits any more.
    pub(super) fn note_headway(&mut self, now: Time) {
        if !self.outbox.is_held() {
            self.timing.set_held(now, false);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct CallTable {
    entries: Vec<Call>,
    vacant: Vec<u32>,
    /// Beyond that of any key whose entry has been freed.
    first_serial: u32,
}

impl CallTable {
    /// Adds a call that has one holder and is not open yet.
    #[inline(always)]
    pub(super) fn insert(&mut self, connection: ConnectionId, role: Role) -> (CallKey, &mut Call) {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let call = &mut self.entries[index as usize];
        (call.connection, call.role, call.stage, call.holders) =
            (connection, role, Stage::Unopened, 1);
        (CallKey { index, serial: call.serial }, call)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.entries.push(Call {
            serial: self.first_serial,
            connection: ConnectionId::new(0),
            role: Role::Client,
            stage: Stage::Over,
            failure: None,
            deadline: None,
            holders: 0,
            outbox: Outbox::default(),
            inbox: Inbox::default(),
            timing: Timing::default(),
        });
        self.entries.len() as u32 - 1
    }

    /// Removes a call that is over, and whose inbox and outbox are empty.
    #[inline(always)]
    pub(super) fn remove(&mut self, key: CallKey) {
        let call = &mut self[key];
        call.serial = call.serial.wrapping_add(1);
        call.failure = None;
        call.timing.clear();
        call.inbox.clear();
        call.outbox.clear();
        self.vacant.push(key.index);
    }

    /// Finds nothing for a key that has outlived its call.
    #[inline]
    pub(super) fn get(&self, key: CallKey) -> Option<&Call> {
        self.entries.get(key.index()).filter(|call| call.serial == key.serial)
    }

    pub(super) fn key_at(&self, index: usize) -> CallKey {
        CallKey { index: index as u32, serial: self.entries[index].serial }
    }

    /// Finds nothing for a call that has ended here, whose frames may still be arriving.
    #[inline(always)]
    pub(super) fn find(&mut self, slots: &CallSlots, id: CallId) -> Option<(CallKey, &mut Call)> {
        let index = slots.occupant(id)?;
        let call = self.entries.get_mut(index).filter(|call| call.id() == Some(id))?;
        Some((CallKey { index: index as u32, serial: call.serial }, call))
    }

    /// A server's calls that are not over.
    pub(super) fn serving(&self) -> impl Iterator<Item = (CallKey, &Call)> {
        let calls = self.entries.iter().zip(0..);
        let serving = calls.filter(|(call, _)| call.role == Role::Server && !call.is_over());
        serving.map(|(call, index)| (CallKey { index, serial: call.serial }, call))
    }

    /// Frees what a burst has left, while there are no calls.
    pub(super) fn shrink_to(&mut self, entries: usize) {
        if self.entries.len() > entries {
            let first = self.first_serial;
            let reached = self.entries.drain(entries..).map(|call| call.serial.wrapping_sub(first));
            self.first_serial = first.wrapping_add(reached.max().unwrap_or(0));
            self.entries.shrink_to_fit();
            self.vacant = (0..entries as u32).rev().collect();
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }
}

impl Index<CallKey> for CallTable {
    type Output = Call;

    #[inline(always)]
    fn index(&self, key: CallKey) -> &Call {
        self.get(key).expect("a key has outlived its call")
    }
}

impl IndexMut<CallKey> for CallTable {
    #[inline(always)]
    fn index_mut(&mut self, key: CallKey) -> &mut Call {
        let call = self.entries.get_mut(key.index()).filter(|call| call.serial == key.serial);
        call.expect("a key has outlived its call")
    }
}
