//! Forwards packets between processes and trunks, with no I/O and no clock.
//!
//! A *session* joins one process to one trunk, and carries one connection. The switch never looks
//! inside its packets. It takes them off rings and trunks as they come, so that a session which
//! cannot move holds up no other. What then waits here is bounded by the quota that the two ends
//! of the session gave each other, and a session that exceeds the most they could have is ended.

mod fair;
mod forward;
mod leg;
mod session;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::task::{Context, Poll, Waker};

use slotmap::{SlotMap, new_key_type};

use self::fair::FairQueue;
use self::leg::{Cargo, Leg};
use self::session::{Direction, Session};
use crate::endpoint::PortId;
use crate::link::mux::PACKET_BYTES;
use crate::link::readiness::ReadyList;
use crate::link::shm::Label;
use crate::protocol::{CallKey, Protocol};
use crate::units::{ConnectionId, Lane, Time};

/// Sessions on one trunk, which has two calls for each.
pub(super) const MAX_TRUNK_SESSIONS: usize = 32_000;
const MAX_PROCESS_SESSIONS: usize = 16_384;

new_key_type! {
    /// One endpoint of one process.
    pub(super) struct ProcessKey;
    pub(super) struct SessionKey;
    struct TrunkKey;
}

/// The process that has opened a session. Each gets an equal share of a trunk, for its requests
/// and for the replies to them, however many endpoints and servers it spreads them over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tenant(pub(super) u64);

/// Which connection a trunk is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TrunkId {
    pub(super) port: PortId,
    pub(super) connection: ConnectionId,
}

/// The protocols that the trunks are connections of.
pub(super) trait Trunks {
    fn protocol(&mut self, port: PortId) -> &mut Protocol;
    /// Sends what has been written, as far as quota allows.
    fn transmit(&mut self, port: PortId);
    /// Has `waker` woken by the call's next event.
    fn watch(&mut self, port: PortId, call: CallKey, waker: &Waker);
}

/// The rings to the processes.
pub(super) trait Rings {
    /// A refusal is followed by [`Switch::handle_room`].
    fn has_room(&mut self, process: ProcessKey, lane: Lane) -> bool;
    fn send(&mut self, process: ProcessKey, lane: Lane, label: Label, bytes: &[u8]);
}

struct Process {
    sessions: HashSet<SessionKey>,
    /// Sessions with packets for it, by lane.
    waiting: [FairQueue<Option<TrunkKey>, SessionKey>; 2],
    /// What its sessions have queued, by direction and lane.
    queued_bytes: [[usize; 2]; 2],
    is_due: bool,
}

struct Trunk {
    id: TrunkId,
    sessions: usize,
    tenants: HashMap<Tenant, usize>,
    /// Sessions with packets for it, by lane.
    waiting: [FairQueue<Tenant, SessionKey>; 2],
    /// The sum over its legs, by lane.
    unsent: [usize; 2],
    is_due: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("the process has detached")]
    Detached,
    #[error("the process has {MAX_PROCESS_SESSIONS} sessions, which is the limit")]
    ProcessFull,
    #[error("the process has its share of the {MAX_TRUNK_SESSIONS} sessions with that host")]
    TrunkFull,
    #[error("the session is over, or that lane of it is taken")]
    NotExpected,
    #[error("the trunk closed as soon as it had opened")]
    TrunkLost,
}

pub(super) struct Switch {
    processes: SlotMap<ProcessKey, Process>,
    sessions: SlotMap<SessionKey, Session>,
    trunks: SlotMap<TrunkKey, Trunk>,
    trunk_keys: HashMap<TrunkId, TrunkKey>,
    /// Legs that something has happened to, with their lanes' indices.
    stirred: ReadyList<(SessionKey, usize)>,
    visiting: Vec<(SessionKey, usize)>,
    due_processes: Vec<ProcessKey>,
    due_trunks: Vec<TrunkKey>,
}

impl Switch {
    pub(super) fn new() -> Self {
        let (processes, sessions, trunks, trunk_keys) = Default::default();
        let (visiting, due_processes, due_trunks) = Default::default();
        let stirred = ReadyList::new();
        Self {
            processes,
            sessions,
            trunks,
            trunk_keys,
            stirred,
            visiting,
            due_processes,
            due_trunks,
        }
    }

    pub(super) fn add_process(&mut self) -> ProcessKey {
        let (sessions, queued_bytes, is_due) = Default::default();
        let waiting = PACKET_BYTES.map(FairQueue::new);
        self.processes.insert(Process { sessions, waiting, queued_bytes, is_due })
    }

    /// Ends its sessions, behind the short packets that it has already sent.
    pub(super) fn remove_process(&mut self, process: ProcessKey, cause: &str) {
        let Some(Process { sessions, .. }) = self.processes.get(process) else { return };
        let mut sessions: Vec<_> = sessions.iter().copied().collect();
        // A set's order differs from run to run.
        sessions.sort_unstable();
        sessions.into_iter().for_each(|session| self.leave(session, cause));
        self.processes.remove(process);
    }

    /// Starts a session that has no trunk yet. `handle` is what the process calls it.
    pub(super) fn begin(
        &mut self,
        process: ProcessKey,
        handle: u64,
    ) -> Result<SessionKey, Refusal> {
        let Process { sessions, .. } = self.processes.get_mut(process).ok_or(Refusal::Detached)?;
        if sessions.len() >= MAX_PROCESS_SESSIONS {
            return Err(Refusal::ProcessFull);
        }
        let key = self.sessions.insert(Session::new(process, handle));
        sessions.insert(key);
        Ok(key)
    }

    /// Gives a session the call for one lane, and takes over holding that unless it refuses.
    /// Returns whether the session now has both.
    pub(super) fn join(
        &mut self,
        key: SessionKey,
        lane: Lane,
        tenant: Tenant,
        id: TrunkId,
        call: CallKey,
    ) -> Result<bool, Refusal> {
        let session = self.sessions.get_mut(key).ok_or(Refusal::NotExpected)?;
        let is_elsewhere = session.trunk.is_some_and(|trunk| self.trunks[trunk].id != id);
        if session.is_ending() || is_elsewhere || session.legs[lane.index()].is_some() {
            return Err(Refusal::NotExpected);
        }
        if session.trunk.is_none() {
            let trunk_key = *self.trunk_keys.entry(id).or_insert_with(|| {
                let (sessions, tenants, unsent, is_due) = Default::default();
                let waiting = PACKET_BYTES.map(FairQueue::new);
                self.trunks.insert(Trunk { id, sessions, tenants, waiting, unsent, is_due })
            });
            let trunk = &mut self.trunks[trunk_key];
            let held = trunk.tenants.get(&tenant).copied().unwrap_or(0);
            // No tenant takes more than it leaves, so there is always room for another.
            if held >= MAX_TRUNK_SESSIONS - trunk.sessions {
                return Err(Refusal::TrunkFull);
            }
            trunk.tenants.insert(tenant, held + 1);
            trunk.sessions += 1;
            (session.trunk, session.tenant) = (Some(trunk_key), tenant);
        }
        let token = (key, lane.index());
        session.legs[lane.index()] = Some(Leg::new(call, self.stirred.waker(token)));
        self.stirred.push(token);
        Ok(session.legs.iter().all(Option::is_some))
    }

    /// The session's process has done with it. The far end is told, if there is one.
    pub(super) fn leave(&mut self, key: SessionKey, cause: &str) {
        self.part_from_process(key);
        match self.sessions.get(key).map(|session| session.legs[Lane::Short.index()].is_some()) {
            Some(true) => self.enqueue(key, Direction::Outbound, Lane::Short, Cargo::end(cause)),
            // Its trunk, if it has one, can only be let go of in a turn.
            Some(false) => self.stirred.push((key, Lane::Short.index())),
            None => {}
        }
    }

    fn part_from_process(&mut self, key: SessionKey) {
        let Some(session) = self.sessions.get_mut(key) else { return };
        session.has_process = false;
        let has_trunk = session.trunk.is_some();
        if let Some(process) = self.processes.get_mut(session.process) {
            process.sessions.remove(&key);
        }
        self.discard(key, Direction::Inbound, Lane::Short);
        self.discard(key, Direction::Inbound, Lane::Bulk);
        self.discard(key, Direction::Outbound, Lane::Bulk);
        if !has_trunk {
            self.sessions.remove(key);
        }
    }

    fn discard(&mut self, key: SessionKey, direction: Direction, lane: Lane) {
        let session = &mut self.sessions[key];
        let (process, bytes) = (session.process, session.queue(direction, lane).clear());
        self.charge(process, direction, lane, -(bytes as isize));
    }

    fn charge(&mut self, process: ProcessKey, direction: Direction, lane: Lane, bytes: isize) {
        if let Some(process) = self.processes.get_mut(process) {
            let queued = &mut process.queued_bytes[direction as usize][lane.index()];
            *queued = queued.wrapping_add_signed(bytes);
        }
    }

    /// Lets go of the session's calls, which resets any that are not complete.
    fn part_from_trunk(&mut self, key: SessionKey, trunks: &mut impl Trunks) {
        Lane::BOTH.into_iter().for_each(|lane| self.discard(key, Direction::Outbound, lane));
        let session = &mut self.sessions[key];
        let Some(trunk_key) = session.trunk.take() else { return };
        let trunk = &mut self.trunks[trunk_key];
        for (leg, unsent) in session.legs.iter_mut().zip(&mut trunk.unsent) {
            if let Some(leg) = leg.take() {
                *unsent -= leg.unsent;
                trunks.protocol(trunk.id.port).release(leg.call);
            }
        }
        trunk.sessions -= 1;
        match trunk.tenants.get_mut(&session.tenant) {
            Some(held @ 2..) => *held -= 1,
            _ => drop(trunk.tenants.remove(&session.tenant)),
        }
        if !session.has_process {
            self.sessions.remove(key);
        }
        if trunk.sessions == 0 {
            self.trunk_keys.remove(&trunk.id);
            self.trunks.remove(trunk_key);
        } else {
            self.mark_trunk(trunk_key);
        }
    }

    /// Lets go of every call.
    pub(super) fn clear(&mut self, trunks: &mut impl Trunks) {
        for key in self.sessions.keys().collect::<Vec<_>>() {
            self.part_from_trunk(key, trunks);
        }
    }

    /// A ring that refused a packet has room again.
    pub(super) fn handle_room(&mut self, key: ProcessKey) {
        if !std::mem::replace(&mut self.processes[key].is_due, true) {
            self.due_processes.push(key);
        }
    }

    fn mark_trunk(&mut self, key: TrunkKey) {
        if !std::mem::replace(&mut self.trunks[key].is_due, true) {
            self.due_trunks.push(key);
        }
    }

    /// Does all that can be done now. Returns whether there was anything.
    pub(super) fn turn(
        &mut self,
        now: Time,
        trunks: &mut impl Trunks,
        rings: &mut impl Rings,
    ) -> bool {
        self.stirred.take(&mut self.visiting);
        let has_work = self.visiting.len() + self.due_trunks.len() + self.due_processes.len() > 0;
        while let Some((session, lane)) = self.visiting.pop() {
            self.visit(session, Lane::BOTH[lane], trunks);
        }
        // Those that fall due again meanwhile wait for the next turn.
        let due = self.due_processes.len();
        (0..due).for_each(|index| self.serve_process(self.due_processes[index], rings));
        self.due_processes.drain(..due);
        while let Some(trunk) = self.due_trunks.pop() {
            self.serve_trunk(now, trunk, trunks);
        }
        has_work
    }

    /// `Ready` means that there is work for a turn. Otherwise a trunk's next event wakes `cx`.
    pub(super) fn poll_work(&self, cx: &mut Context<'_>) -> Poll<()> {
        let is_due = !self.due_trunks.is_empty() || !self.due_processes.is_empty();
        if is_due { Poll::Ready(()) } else { self.stirred.poll_any(cx) }
    }

    pub(super) fn session_count(&self) -> usize {
        self.sessions.len()
    }

    pub(super) fn queued_bytes(&self) -> usize {
        self.processes.values().flat_map(|process| process.queued_bytes.as_flattened()).sum()
    }
}
