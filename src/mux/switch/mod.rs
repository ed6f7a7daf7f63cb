//! Forwards packets between processes and trunks, with no I/O and no clock.
//!
//! A *session* joins one process to one trunk, and carries one connection. The switch never looks
//! inside its packets. It takes them off rings and trunks as they come, so that a session which
//! cannot move holds up no other. What then waits here is bounded by the quota that the two ends
//! of the session gave each other, and a session that exceeds the most they could have is ended.

mod fair;
mod leg;
mod session;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use slotmap::{KeyData, SlotMap};

use self::fair::FairQueue;
use self::leg::{Cargo, Leg};
use self::session::{Direction, Session, TrunkKey};
pub(super) use self::session::{ProcessKey, SessionKey, Tenant};
use crate::link::mux::{PACKET_BYTES, SHARED_SLOTS, TUNNEL_SLOTS};
use crate::link::readiness::ReadyList;
use crate::link::shm::Label;
use crate::protocol::{CallKey, Item, Protocol, Writable};
use crate::units::{ConnectionId, Lane, Time};
use crate::worker::TransportId;

/// Sessions on one trunk, which has two calls for each.
pub(super) const MAX_TRUNK_SESSIONS: usize = 32_000;
const MAX_PROCESS_SESSIONS: usize = 16_384;
/// How many items may wait in a trunk's protocol, by lane. The rest wait here, where the order is
/// fair. Bulk ones wait there for their grants, so there must be enough for a round trip.
const MAX_UNSENT: [usize; 2] = [1, 16];
/// The most packets that one process is given in a turn, by lane. Copies hold up everyone else.
const DELIVERY_BATCH: [u32; 2] = [32, 1];
/// A process's ring is left unread while this much of what it sent on that lane is waiting.
const MAX_OUTBOUND_BYTES: usize = 64 << 20;
/// How long the far multiplexer has to take the end of a session.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(20);
const OVER_QUOTA: &str = "a multiplexer was sent more than the connection's quota";

/// Which connection a trunk is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TrunkId {
    pub(super) transport: TransportId,
    pub(super) connection: ConnectionId,
}

/// The protocols that the trunks are connections of.
pub(super) trait Trunks {
    fn protocol(&mut self, transport: TransportId) -> &mut Protocol;
    /// Sends what has been written, as far as quota allows.
    fn transmit(&mut self, transport: TransportId);
    /// Has `waker` woken by the call's next event.
    fn watch(&mut self, transport: TransportId, call: CallKey, waker: &Waker);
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

    /// Gives a lane that has just been joined the item that was read from its call before that.
    pub(super) fn put_back(&mut self, key: SessionKey, lane: Lane, item: Option<Item>) {
        if let Some(leg) = &mut self.sessions[key].legs[lane.index()] {
            leg.early = item;
        }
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
                trunks.protocol(trunk.id.transport).release(leg.call);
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

    /// Whether to take more from this lane of the process's ring. Only a turn changes the answer
    /// to yes.
    pub(super) fn accepts_from(&self, process: ProcessKey, lane: Lane) -> bool {
        let queued = &self.processes[process].queued_bytes;
        queued[Direction::Outbound as usize][lane.index()] < MAX_OUTBOUND_BYTES
    }

    /// Takes a packet from a process, which can name no session but its own.
    pub(super) fn handle_packet(
        &mut self,
        process: ProcessKey,
        lane: Lane,
        label: Label,
        packet: Bytes,
    ) {
        let key = SessionKey::from(KeyData::from_ffi(label.handle));
        let Some(session) = self.sessions.get_mut(key) else { return };
        if session.process != process || !session.has_process {
            return;
        }
        let is_excess = packet.len() > PACKET_BYTES[lane.index()]
            // One may have been split, and be half gone.
            || session.queue(Direction::Outbound, lane).len() > TUNNEL_SLOTS[lane.index()] as usize;
        if label.is_end {
            self.leave(key, "the peer closed the connection");
        } else if is_excess {
            self.enqueue(key, Direction::Outbound, Lane::Short, Cargo::end(OVER_QUOTA));
            self.enqueue(key, Direction::Inbound, Lane::Short, Cargo::end(OVER_QUOTA));
        } else if session.legs[lane.index()].is_some() && !session.is_ending() {
            self.enqueue(key, Direction::Outbound, lane, Cargo::Packet(packet));
        }
    }

    fn enqueue(&mut self, key: SessionKey, direction: Direction, lane: Lane, cargo: Cargo) {
        let Some(session) = self.sessions.get_mut(key) else { return };
        let has_outlet = match direction {
            Direction::Outbound => session.legs[lane.index()].is_some(),
            Direction::Inbound => session.has_process,
        };
        if !has_outlet || session.queue(direction, Lane::Short).has_ended {
            return;
        }
        let (process, bytes) = (session.process, cargo.bytes().len());
        session.queue(direction, lane).push(cargo);
        self.charge(process, direction, lane, bytes as isize);
        self.line_up(key, direction, lane);
    }

    fn line_up(&mut self, key: SessionKey, direction: Direction, lane: Lane) {
        let session = &mut self.sessions[key];
        let queue = session.queue(direction, lane);
        if queue.is_empty() || std::mem::replace(&mut queue.is_in_line, true) {
            return;
        }
        let process = session.process;
        match (direction, session.trunk) {
            (Direction::Outbound, None) => {}
            (Direction::Outbound, Some(trunk)) => {
                self.trunks[trunk].waiting[lane.index()].push(session.tenant, key);
                self.mark_trunk(trunk);
            }
            (Direction::Inbound, trunk) => {
                self.processes[process].waiting[lane.index()].push(trunk, key);
                self.handle_room(process);
            }
        }
    }

    /// Takes all that a leg has received, and notes what it has sent.
    fn visit(&mut self, key: SessionKey, lane: Lane, trunks: &mut impl Trunks) {
        let Some(session) = self.sessions.get_mut(key) else { return };
        let Some(trunk_key) = session.trunk else { return };
        if !session.has_process && session.legs[Lane::Short.index()].is_none() {
            return self.part_from_trunk(key, trunks);
        }
        let transport = self.trunks[trunk_key].id.transport;
        loop {
            let session = &mut self.sessions[key];
            let Some(leg) = &mut session.legs[lane.index()] else { return };
            let Some(mut cargo) = leg.read(trunks.protocol(transport), lane) else { break };
            if self.is_over_quota(key, lane) {
                cargo = Cargo::end(OVER_QUOTA);
            }
            if let Cargo::End(_) = cargo {
                self.enqueue(key, Direction::Inbound, Lane::Short, cargo);
                return self.part_from_trunk(key, trunks);
            }
            self.enqueue(key, Direction::Inbound, lane, cargo);
        }
        if self.recount(key, lane, trunks) {
            self.mark_trunk(trunk_key);
        }
        self.line_up(key, Direction::Outbound, lane);
    }

    fn is_over_quota(&mut self, key: SessionKey, lane: Lane) -> bool {
        let (session, index) = (&mut self.sessions[key], lane.index());
        let most_bytes = SHARED_SLOTS[index] as usize * PACKET_BYTES[index];
        let process = self.processes.get(session.process);
        session.queue(Direction::Inbound, lane).len() > TUNNEL_SLOTS[index] as usize
            || process
                .is_some_and(|it| it.queued_bytes[Direction::Inbound as usize][index] > most_bytes)
    }

    /// Brings the count of a leg's unsent items up to date, and watches for its next change.
    /// Returns whether it has fallen.
    fn recount(&mut self, key: SessionKey, lane: Lane, trunks: &mut impl Trunks) -> bool {
        let session = &mut self.sessions[key];
        let (Some(trunk), Some(leg)) = (session.trunk, &mut session.legs[lane.index()]) else {
            return false;
        };
        let trunk = &mut self.trunks[trunk];
        let unsent = trunks.protocol(trunk.id.transport).call(leg.call).unsent_items();
        let before = std::mem::replace(&mut leg.unsent, unsent);
        trunk.unsent[lane.index()] = trunk.unsent[lane.index()] + unsent - before;
        trunks.watch(trunk.id.transport, leg.call, &leg.waker);
        unsent < before
    }

    fn serve_process(&mut self, process_key: ProcessKey, rings: &mut impl Rings) {
        let Some(process) = self.processes.get_mut(process_key) else { return };
        process.is_due = false;
        for lane in Lane::BOTH {
            let mut batch = DELIVERY_BATCH[lane.index()];
            while let Some(key) = self.processes[process_key].waiting[lane.index()].front()
                && rings.has_room(process_key, lane)
            {
                if batch == 0 {
                    self.handle_room(process_key);
                    break;
                }
                batch -= 1;
                let process = &mut self.processes[process_key];
                let session = self.sessions.get_mut(key);
                let Some(session) = session else {
                    process.waiting[lane.index()].advance(0, false);
                    continue;
                };
                let (handle, queue) = (session.handle, session.queue(Direction::Inbound, lane));
                let cargo = queue.pop();
                let bytes = cargo.as_ref().map_or(0, |cargo| cargo.bytes().len());
                queue.is_in_line = !queue.is_empty();
                process.waiting[lane.index()].advance(bytes, queue.is_in_line);
                process.queued_bytes[Direction::Inbound as usize][lane.index()] -= bytes;
                let Some(cargo) = cargo else { continue };
                let is_end = matches!(cargo, Cargo::End(_));
                rings.send(process_key, lane, Label { handle, is_end }, cargo.bytes());
                if is_end {
                    self.leave(key, OVER_QUOTA);
                }
            }
        }
    }

    fn serve_trunk(&mut self, now: Time, trunk_key: TrunkKey, trunks: &mut impl Trunks) {
        let Some(trunk) = self.trunks.get_mut(trunk_key) else { return };
        trunk.is_due = false;
        for lane in Lane::BOTH {
            while let Some(trunk) = self.trunks.get(trunk_key)
                && trunk.unsent[lane.index()] < MAX_UNSENT[lane.index()]
                && let Some(key) = trunk.waiting[lane.index()].front()
            {
                let (bytes, has_more) = self.send(now, key, lane, trunks).unwrap_or_default();
                if let Some(session) = self.sessions.get_mut(key) {
                    session.queue(Direction::Outbound, lane).is_in_line = has_more;
                }
                if let Some(trunk) = self.trunks.get_mut(trunk_key) {
                    trunk.waiting[lane.index()].advance(bytes, has_more);
                }
            }
        }
    }

    /// Writes a session's next item to its leg. Returns the size, and whether there is another.
    /// A leg that takes none leaves the line, and its next visit brings it back.
    fn send(
        &mut self,
        now: Time,
        key: SessionKey,
        lane: Lane,
        trunks: &mut impl Trunks,
    ) -> Option<(usize, bool)> {
        let session = self.sessions.get_mut(key)?;
        let transport = self.trunks[session.trunk?].id.transport;
        let (process, protocol) = (session.process, trunks.protocol(transport));
        let (leg, queue) = session.outlet(lane)?;
        if protocol.writable(leg.call) == Writable::NotYet {
            return None;
        }
        let (call, before) = (leg.call, queue.bytes());
        let cargo = queue.pop()?;
        let is_end = matches!(cargo, Cargo::End(_));
        if let Some(rest) = leg.write(now, protocol, lane, cargo) {
            queue.put_back(rest);
        }
        let (bytes, has_more) = (before - queue.bytes(), !queue.is_empty());
        self.charge(process, Direction::Outbound, lane, -(bytes as isize));
        if is_end {
            protocol.limit_deadlines(call, Some(now + FAREWELL_TIMEOUT).into());
        }
        if is_end && protocol.call(call).is_replying() {
            // A reply is still delivered once it has been let go of. A request would be reset, so
            // that is held until the far multiplexer lets go.
            self.part_from_trunk(key, trunks);
        } else {
            if lane == Lane::Short && protocol.call(call).unsent_items() > 0 {
                trunks.transmit(transport);
            }
            self.recount(key, lane, trunks);
        }
        Some((bytes, has_more))
    }
}
