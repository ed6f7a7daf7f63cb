//! Finds the peers that have stopped answering grants, so that they hold up nobody else.
//!
//! Such a peer's grants stop counting against the controller's windows, and its items give up the
//! memory that they have reserved. It loses nothing by that, and goes on when it answers. Only what
//! cannot be taken back this way is taken by force, and only if another peer is waiting for it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::calls::Calls;
use super::connection::Connection;
use super::connections::Connections;
use super::error::{CloseReason, ResetCause};
use super::event::Event;
use crate::units::{ConnectionId, Time};

/// A peer has stalled when it has been silent for this long, and for several of its own round trips.
pub(super) const STALLED_AFTER: Duration = Duration::from_millis(10);
const STALLED_ROUND_TRIPS: u32 = 8;
/// It has stopped when it has stayed so for this long.
const STOPPED_AFTER: Duration = Duration::from_secs(1);
/// On a fabric it may be behind a link that flaps, which a NIC rides out for nearly this long.
const STOPPED_ON_A_FABRIC_AFTER: Duration = Duration::from_secs(9);

/// What a stalled peer holds.
#[derive(Clone, Copy, Debug)]
struct Stall {
    /// When it will have stopped.
    stops: Time,
    bytes: u64,
    slots: u32,
}

#[derive(Debug, Default)]
pub(super) struct Stalls {
    /// The peers that may owe a chunk or a loan, and have not stalled.
    watched: BTreeSet<ConnectionId>,
    stalled: BTreeMap<ConnectionId, Stall>,
    /// The sums of their grants.
    bytes: u64,
    slots: u32,
}

impl Stalls {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn slots(&self) -> u32 {
        self.slots
    }

    pub(super) fn contains(&self, id: ConnectionId) -> bool {
        self.stalled.contains_key(&id)
    }

    /// Whether a review could find anything.
    pub(super) fn is_watching(&self) -> bool {
        !self.watched.is_empty() || !self.stalled.is_empty()
    }

    /// The peer has been asked for something.
    pub(super) fn watch(&mut self, id: ConnectionId) {
        self.watched.insert(id);
    }

    /// The peer has answered. Returns whether it had stalled.
    #[inline]
    pub(super) fn on_answer(&mut self, id: ConnectionId) -> bool {
        let Some(stall) = self.stalled.remove(&id) else { return false };
        (self.bytes, self.slots) = (self.bytes - stall.bytes, self.slots - stall.slots);
        self.watch(id);
        true
    }

    /// The connection is gone.
    pub(super) fn forget(&mut self, id: ConnectionId) {
        self.on_answer(id);
        self.watched.remove(&id);
    }

    /// Sets aside the peers that have stalled, and resets the calls of stopped ones whose memory others
    /// need. A request for a loan is due `loan_timeout` after it is made.
    pub(super) fn review(
        &mut self,
        now: Time,
        loan_timeout: Duration,
        calls: &mut Calls,
        connections: &mut Connections,
    ) {
        for id in std::mem::take(&mut self.watched) {
            let connection = &mut connections[id];
            let Some(silence) = silence(now, connection, loan_timeout) else { continue };
            let round_trip = connection.issued_grants.latest_delay().max(connection.round_trip());
            if silence < STALLED_AFTER.max(round_trip.saturating_mul(STALLED_ROUND_TRIPS)) {
                self.watch(id);
            } else if !self.contains(id) {
                let (bytes, slots) = (connection.granted_bytes, connection.issued_grants.len());
                let is_fabric = connection.path().is_fabric;
                let stops = now + if is_fabric { STOPPED_ON_A_FABRIC_AFTER } else { STOPPED_AFTER };
                self.stalled.insert(id, Stall { stops, bytes, slots });
                (self.bytes, self.slots) = (self.bytes + bytes, self.slots + slots);
                let unborrowed = connection.borrower.iter_mut().flat_map(|it| it.take_waiting());
                let readers = calls.reassembly.suspend(id, unborrowed);
                calls.events.extend(readers.into_iter().map(Event::Readable));
            }
        }
        let has_stopped = |id| self.stalled.get(&id).is_some_and(|it| it.has_lasted(now));
        while !self.stalled.is_empty()
            && let Some(key) = calls.reassembly.stopped_holder(now, has_stopped)
        {
            calls.reset(connections, key, ResetCause::TooSlow);
        }
    }

    /// Closes the stopped peer that holds most receive buffers, since only that brings those back.
    pub(super) fn free_slots(&self, now: Time, calls: &mut Calls, connections: &mut Connections) {
        let holders =
            self.stalled.iter().filter(|(_, stall)| stall.slots > 0 && stall.has_lasted(now));
        if let Some((&id, _)) = holders.max_by_key(|(_, stall)| stall.slots) {
            calls.close(connections, id, CloseReason::Blocking);
        }
    }
}

impl Stall {
    fn has_lasted(&self, now: Time) -> bool {
        now >= self.stops
    }
}

/// How long the peer has owed an answer, if it owes one.
fn silence(now: Time, connection: &Connection, loan_timeout: Duration) -> Option<Duration> {
    let loan_due = connection.borrower.as_ref().and_then(|borrower| borrower.answer_due());
    let for_loan = loan_due.map(|due| (now + loan_timeout).since(due));
    connection.issued_grants.owed_since().map(|since| now.since(since)).max(for_loan)
}
