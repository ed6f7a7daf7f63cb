//! Tracks work requests: who owns each buffer and queue entry.
//!
//! The tracker never touches a device, so it can be tested with orders of events that a device
//! produces too seldom. The link's `unsafe` blocks rest on it: a buffer that it hands out is one
//! that the device has finished with.

#![forbid(unsafe_code)]

mod completion;
mod receive_slots;
mod send_pool;
mod send_queue;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::mem;

pub(super) use completion::{Completion, Fault, Work};
use receive_slots::{Arrivals, ReceiveSlots};
use send_pool::SendPool;
use send_queue::SendQueue;

use super::VerbsError;
use super::dimensions::SLOT_BYTES;
use crate::units::{ConnectionId, Lane};

/// What a completion means to the layer above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Report {
    /// The slot stays ours until the next [`WorkTracker::post_receives`].
    Packet {
        connection: ConnectionId,
        lane: Lane,
        slot: u32,
        length: u32,
    },
    Writable(ConnectionId),
    /// The connection's oldest one-sided operation has succeeded, which also makes it writable.
    OneSided(ConnectionId),
    Failed(ConnectionId, Lane, Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Created,
    Connected,
    /// Packets that had already arrived are still delivered, since the last may say what happened.
    Failed,
    Closing,
}

#[derive(Debug)]
struct Account {
    state: State,
    lanes: [LaneAccount; 2],
}

#[derive(Debug)]
struct LaneAccount {
    queue_pair: u32,
    sends: SendQueue,
    /// `None` until the queue pair can receive.
    arrivals: Option<Arrivals>,
    /// A send was refused, and the lane's next completion is to be reported.
    refused: bool,
    /// The lane is in its pool's waiting line.
    waiting: bool,
}

#[derive(Debug)]
pub(super) struct WorkTracker {
    accounts: Vec<Option<Account>>,
    owners: HashMap<u32, (ConnectionId, Lane), BuildHasherDefault<NumberHasher>>,
    receive: [ReceiveSlots; 2],
    send: [SendPool; 2],
    send_depth: [u32; 2],
    max_connections: u32,
}

impl WorkTracker {
    pub(super) fn new(send_depth: [u32; 2], max_connections: u32) -> Self {
        Self {
            accounts: Vec::new(),
            owners: HashMap::default(),
            receive: Default::default(),
            send: Default::default(),
            send_depth,
            max_connections,
        }
    }

    /// How many connections have queue pairs, closing ones included.
    pub(super) fn connections(&self) -> u32 {
        self.owners.len() as u32 / 2
    }

    pub(super) fn owner(&self, queue_pair: u32) -> Option<(ConnectionId, Lane)> {
        self.owners.get(&queue_pair).copied()
    }

    /// Admits a connection, unless its sends could overrun the completion queue.
    pub(super) fn open(&mut self, id: ConnectionId, numbers: [u32; 2]) -> Result<(), VerbsError> {
        if self.connections() >= self.max_connections {
            return Err(VerbsError::TooManyConnections { limit: self.max_connections });
        }
        let lanes = Lane::BOTH.map(|lane| {
            self.owners.insert(numbers[lane.index()], (id, lane));
            LaneAccount {
                queue_pair: numbers[lane.index()],
                sends: SendQueue::new(self.send_depth[lane.index()]),
                arrivals: None,
                refused: false,
                waiting: false,
            }
        });
        if self.accounts.len() <= id.index() {
            self.accounts.resize_with(id.index() + 1, || None);
        }
        self.accounts[id.index()] = Some(Account { state: State::Created, lanes });
        Ok(())
    }

    pub(super) fn awaits_peer(&self, id: ConnectionId) -> bool {
        matches!(self.accounts.get(id.index()), Some(Some(it)) if it.state == State::Created)
    }

    /// Lets a connection send and receive. Returns whether it has been refused a send.
    pub(super) fn connect(&mut self, id: ConnectionId, mtu: u32, peer_psns: [u32; 2]) -> bool {
        let Some(account) = find(&mut self.accounts, id) else { return false };
        account.state = State::Connected;
        let mut refused = false;
        for ((lane, slots), psn) in account.lanes.iter_mut().zip(&self.receive).zip(peer_psns) {
            lane.arrivals = Some(Arrivals::new(mtu, psn, slots.newest_completed()));
            refused |= mem::take(&mut lane.refused);
        }
        refused
    }

    /// Stops a connection's sends. Returns whether that is news to the layer above.
    pub(super) fn fail(&mut self, id: ConnectionId) -> bool {
        self.stop(id, State::Failed)
    }

    /// Stops a connection's sends and reports. Returns whether it was in working order.
    pub(super) fn close(&mut self, id: ConnectionId) -> bool {
        self.stop(id, State::Closing)
    }

    fn stop(&mut self, id: ConnectionId, state: State) -> bool {
        let Some(account) = find(&mut self.accounts, id) else { return false };
        for (lane, pool) in account.lanes.iter_mut().zip(&mut self.send) {
            lane.refused = false;
            if mem::take(&mut lane.waiting) {
                pool.stop_waiting(id);
            }
        }
        account.state != State::Closing && mem::replace(&mut account.state, state) != State::Failed
    }

    /// Ends a connection whose queue pairs are destroyed and whose completions have all been handled.
    /// `expected_psns` are the packets that the queue pairs were last waiting for.
    pub(super) fn forget(&mut self, id: ConnectionId, expected_psns: [Option<u32>; 2]) {
        let Some(account) = self.accounts.get_mut(id.index()).and_then(Option::take) else {
            return;
        };
        for (index, mut lane) in account.lanes.into_iter().enumerate() {
            self.owners.remove(&lane.queue_pair);
            lane.sends.finish_through(u64::MAX, |buffer| self.send[index].release(buffer));
            if lane.arrivals.is_some_and(|it| it.may_hold_slot(expected_psns[index])) {
                self.receive[index].note_swallowed();
            }
        }
    }

    /// Accounts for one completion. Whatever its outcome, its buffers are ours again.
    pub(super) fn handle_completion(&mut self, completion: Completion) -> Option<Report> {
        let ticket = match completion.work {
            Work::Receive { lane, slot } => self.receive[lane.index()].complete(slot)?,
            Work::Send { .. } | Work::OneSided { .. } => 0,
        };
        let (connection, lane) = self.owner(completion.queue_pair)?;
        let account = find(&mut self.accounts, connection)?;
        let entry = &mut account.lanes[lane.index()];

        let report = match completion.work {
            Work::Send { sequence } => {
                let pool = &mut self.send[lane.index()];
                entry.sends.finish_through(sequence, |buffer| pool.release(buffer));
                let refused = mem::take(&mut entry.refused);
                completion.outcome.map(|_| refused.then_some(Report::Writable(connection)))
            }
            Work::OneSided { sequence } => {
                let pool = &mut self.send[lane.index()];
                entry.sends.finish_through(sequence, |buffer| pool.release(buffer));
                entry.refused = false;
                completion.outcome.map(|_| Some(Report::OneSided(connection)))
            }
            Work::Receive { lane, slot } => {
                if let Some(arrivals) = &mut entry.arrivals {
                    arrivals.record(ticket, completion.outcome.ok());
                }
                completion.outcome.and_then(|length| {
                    if !(1..=SLOT_BYTES[lane.index()]).contains(&(length as usize)) {
                        return Err(Fault::InvalidLength);
                    }
                    Ok(Some(Report::Packet { connection, lane, slot, length }))
                })
            }
        };
        match report {
            Ok(report) => report.filter(|_| account.state != State::Closing),
            Err(fault) => self.fail(connection).then_some(Report::Failed(connection, lane, fault)),
        }
    }
}

/// Sending.
impl WorkTracker {
    pub(super) fn grow_send_pool(&mut self, lane: Lane, total: u32) {
        self.send[lane.index()].grow_to(total);
    }

    /// Whether a packet of any size can be sent, and if not, why not.
    pub(super) fn room(&self, id: ConnectionId, lane: Lane) -> Result<(), Shortage> {
        let account = self.accounts.get(id.index()).and_then(Option::as_ref);
        let account = account.filter(|it| it.state == State::Connected).ok_or(Shortage::Peer)?;
        let sends = &account.lanes[lane.index()].sends;
        if sends.is_full() {
            Err(Shortage::QueueEntry)
        } else if !self.send[lane.index()].allows(sends.buffers()) {
            Err(Shortage::Buffer)
        } else {
            Ok(())
        }
    }

    /// Remembers that a connection was refused, so that it is told when to try again.
    pub(super) fn refuse(&mut self, id: ConnectionId, lane: Lane) {
        let Some(account) = find(&mut self.accounts, id) else { return };
        let entry = &mut account.lanes[lane.index()];
        let completion_is_coming = entry.sends.is_full() || entry.sends.buffers() > 0;
        match account.state {
            State::Connected if !completion_is_coming => {
                if !mem::replace(&mut entry.waiting, true) {
                    self.send[lane.index()].wait(id);
                }
            }
            State::Connected | State::Created => entry.refused = true,
            State::Failed | State::Closing => {}
        }
    }

    pub(super) fn has_turns(&self) -> bool {
        self.send.iter().any(|pool| pool.turns() > 0)
    }

    /// Calls as many waiting connections as there are free buffers, longest waiting first.
    pub(super) fn call_waiters(&mut self, mut call: impl FnMut(ConnectionId)) {
        for (index, pool) in self.send.iter_mut().enumerate() {
            for _ in 0..pool.turns() {
                let Some(id) = pool.next_waiter() else { break };
                if let Some(account) = find(&mut self.accounts, id) {
                    account.lanes[index].waiting = false;
                    call(id);
                }
            }
        }
    }

    /// Takes a queue entry, and a buffer unless the send is inline. Returns the sequence number
    /// and the buffer, which is the caller's to fill until it posts the send.
    pub(super) fn begin_send(
        &mut self,
        id: ConnectionId,
        lane: Lane,
        inline: bool,
    ) -> Option<(u64, Option<u32>)> {
        let account = find(&mut self.accounts, id).filter(|it| it.state == State::Connected)?;
        let sends = &mut account.lanes[lane.index()].sends;
        if sends.is_full() {
            return None;
        }
        let buffer = if inline { None } else { Some(self.send[lane.index()].take()?) };
        Some((sends.push(buffer), buffer))
    }

    /// Decides whether a send that is about to be posted asks for a completion.
    pub(super) fn signal(
        &mut self,
        id: ConnectionId,
        lane: Lane,
        sequence: u64,
        required: bool,
    ) -> bool {
        find(&mut self.accounts, id)
            .is_some_and(|account| account.lanes[lane.index()].sends.signal(sequence, required))
    }

    /// Whether the peer is known to have everything that was sent to it.
    pub(super) fn has_sent_all(&self, id: ConnectionId) -> bool {
        let account = self.accounts.get(id.index()).and_then(Option::as_ref);
        account.is_none_or(|account| account.lanes.iter().all(|lane| lane.sends.is_empty()))
    }

    /// Counts a periodic check, and returns the connections that have held send buffers for `checks`
    /// in a row with no send finishing.
    pub(super) fn stuck_senders(&mut self, checks: u32) -> Vec<ConnectionId> {
        let is_stuck = |account: &mut Account| {
            account.lanes.iter_mut().any(|lane| lane.sends.check_progress() >= checks)
        };
        let accounts = self.accounts.iter_mut().enumerate();
        accounts
            .filter_map(|(index, account)| {
                account.as_mut().is_some_and(is_stuck).then_some(ConnectionId::new(index))
            })
            .collect()
    }
}

/// Receiving.
impl WorkTracker {
    pub(super) fn grow_receive_pool(&mut self, lane: Lane, total: u32) {
        self.receive[lane.index()].grow_to(total);
    }

    /// The slots to post, in order. From now on they are the device's.
    pub(super) fn post_receives(&mut self, lane: Lane) -> impl ExactSizeIterator<Item = u32> {
        self.receive[lane.index()].post()
    }

    /// How many slots destroyed queue pairs may have taken with them.
    pub(super) fn swallowed(&self, lane: Lane) -> u32 {
        self.receive[lane.index()].swallowed()
    }

    /// Takes back the swallowed slots that can be told from those of live queue pairs.
    /// `expected_psn` asks the device, and is called only while a slot is overdue.
    pub(super) fn audit(&mut self, lane: Lane, expected_psn: impl Fn(ConnectionId) -> Option<u32>) {
        let slots = &mut self.receive[lane.index()];
        let Some(mut mark) = slots.overdue_before() else { return };
        for (index, account) in self.accounts.iter().enumerate() {
            if let Some(arrivals) = account.as_ref().and_then(|it| it.lanes[lane.index()].arrivals)
                && arrivals.clear_before < mark
                && arrivals.may_hold_slot(expected_psn(ConnectionId::new(index)))
            {
                mark = arrivals.clear_before;
            }
        }
        slots.reclaim_before(mark);
    }

    /// Takes back all of a lane's slots, after its shared queue has been destroyed.
    pub(super) fn reclaim_all(&mut self, lane: Lane) {
        self.receive[lane.index()].reclaim_all();
    }
}

/// What a send lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shortage {
    Peer,
    QueueEntry,
    Buffer,
}

fn find(accounts: &mut [Option<Account>], id: ConnectionId) -> Option<&mut Account> {
    accounts.get_mut(id.index())?.as_mut()
}

/// Hashes queue pair numbers with one multiplication. Our own device picks them, so no peer can
/// make them collide.
#[derive(Debug, Default)]
struct NumberHasher(u64);

impl Hasher for NumberHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}
