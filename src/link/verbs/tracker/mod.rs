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

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};
use std::mem;

pub(super) use completion::{Completion, Fault, Work};
use receive_slots::ReceiveSlots;
use send_pool::SendPool;
pub(super) use send_queue::Kept;
use send_queue::SendQueue;

use super::dimensions::SLOT_BYTES;
use crate::units::{ConnectionId, Lane};

/// The most empty packets that a peer may send between two checks. An honest one sends a few.
const MAX_EMPTY_PACKETS: u32 = 1024;

/// What a completion means to the layer above.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Report {
    /// The slot stays ours until receives are next posted. The link's own packets are empty.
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
    /// Since the last check.
    empty_packets: u32,
}

#[derive(Debug)]
struct LaneAccount {
    queue_pair: u32,
    sends: SendQueue,
    /// The queue pair has no slot of a shared queue with a ticket below this.
    clear_before: u64,
    /// The device has said that it holds no such slot, and will take none.
    is_drained: bool,
    /// The slots in its own receive queue, if it has one, and how many its peer may fill.
    posted: VecDeque<u32>,
    expected: u32,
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
    /// The entries of the completion queue that sends may yet take, and all that they may.
    shared_completions: (u32, u32),
    has_shared_queues: bool,
}

impl WorkTracker {
    pub(super) fn new(send_depth: [u32; 2], completions: u32, has_shared_queues: bool) -> Self {
        Self {
            accounts: Vec::new(),
            owners: HashMap::default(),
            receive: Default::default(),
            send: Default::default(),
            send_depth,
            shared_completions: (completions, completions),
            has_shared_queues,
        }
    }

    /// How many connections have queue pairs, closing ones included.
    pub(super) fn connections(&self) -> u32 {
        self.owners.len() as u32 / 2
    }

    pub(super) fn owner(&self, queue_pair: u32) -> Option<(ConnectionId, Lane)> {
        self.owners.get(&queue_pair).copied()
    }

    /// Admits a connection whose queue pairs have numbers that no other has.
    pub(super) fn open(&mut self, id: ConnectionId, numbers: [u32; 2]) {
        let lanes = Lane::BOTH.map(|lane| {
            self.owners.insert(numbers[lane.index()], (id, lane));
            LaneAccount {
                queue_pair: numbers[lane.index()],
                sends: SendQueue::new(self.send_depth[lane.index()]),
                clear_before: self.receive[lane.index()].newest_completed(),
                is_drained: false,
                posted: VecDeque::new(),
                expected: 0,
                refused: false,
                waiting: false,
            }
        });
        if self.accounts.len() <= id.index() {
            self.accounts.resize_with(id.index() + 1, || None);
        }
        self.accounts[id.index()] =
            Some(Account { state: State::Created, lanes, empty_packets: 0 });
    }

    fn account(&self, id: ConnectionId) -> Option<&Account> {
        self.accounts.get(id.index())?.as_ref()
    }

    pub(super) fn awaits_peer(&self, id: ConnectionId) -> bool {
        self.account(id).is_some_and(|it| it.state == State::Created)
    }

    /// Lets a connection send, unless it has failed. Returns whether it has been refused a send.
    pub(super) fn connect(&mut self, id: ConnectionId) -> bool {
        let created = find(&mut self.accounts, id).filter(|it| it.state == State::Created);
        let Some(account) = created else { return false };
        account.state = State::Connected;
        account.lanes.iter_mut().fold(false, |any, lane| any | mem::take(&mut lane.refused))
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

    /// The device has said that a failed queue pair will take no more slots.
    pub(super) fn on_drained(&mut self, id: ConnectionId, lane: Lane) {
        find(&mut self.accounts, id)
            .into_iter()
            .for_each(|it| it.lanes[lane.index()].is_drained = true);
    }

    /// Whether the device is known to have finished with a halted connection's receive slots.
    pub(super) fn is_drained(&self, id: ConnectionId) -> bool {
        let is_drained = |lane: &LaneAccount| {
            if self.has_shared_queues { lane.is_drained } else { lane.posted.is_empty() }
        };
        self.account(id).is_none_or(|account| account.lanes.iter().all(is_drained))
    }

    /// Ends a connection whose queue pairs are destroyed and whose completions have all been handled.
    pub(super) fn forget(&mut self, id: ConnectionId) {
        let Some(account) = self.accounts.get_mut(id.index()).and_then(Option::take) else {
            return;
        };
        for (index, mut lane) in account.lanes.into_iter().enumerate() {
            self.owners.remove(&lane.queue_pair);
            let release = |buffer| self.send[index].release(buffer);
            lane.sends.finish_through(u64::MAX, &mut self.shared_completions.0, release);
            lane.posted.into_iter().for_each(|slot| _ = self.receive[index].complete(slot));
            if self.has_shared_queues && !lane.is_drained {
                self.receive[index].note_doubt();
            }
        }
    }

    /// Accounts for one completion. Whatever its outcome its buffers are ours again, but for those of
    /// kept packets that have failed.
    #[inline]
    pub(super) fn handle_completion(&mut self, completion: Completion) -> Option<Report> {
        let ticket = match completion.work {
            Work::Receive { lane, slot } => self.receive[lane.index()].complete(slot)?,
            Work::Send { .. } | Work::OneSided { .. } => 0,
        };
        let (connection, lane) = self.owner(completion.queue_pair)?;
        let account = find(&mut self.accounts, connection)?;
        let entry = &mut account.lanes[lane.index()];

        let report = match completion.work {
            Work::Send { sequence } | Work::OneSided { sequence } => {
                if completion.outcome.is_ok() || entry.sends.kept().next().is_none() {
                    let release = |buffer| self.send[lane.index()].release(buffer);
                    entry.sends.finish_through(sequence, &mut self.shared_completions.0, release);
                }
                let refused = mem::take(&mut entry.refused);
                completion.outcome.map(|_| match completion.work {
                    Work::OneSided { .. } => Some(Report::OneSided(connection)),
                    _ => refused.then_some(Report::Writable(connection)),
                })
            }
            Work::Receive { lane, slot } => {
                entry.clear_before = ticket;
                // A queue pair completes its own slots in order, so this finds the first.
                let position = entry.posted.iter().position(|&posted| posted == slot);
                position.map(|position| entry.posted.remove(position));
                completion.outcome.and_then(|length| {
                    entry.expected = entry.expected.saturating_sub(length.min(1));
                    account.empty_packets += u32::from(length == 0);
                    if length as usize > SLOT_BYTES[lane.index()] {
                        Err(Fault::InvalidLength)
                    } else if account.empty_packets > MAX_EMPTY_PACKETS {
                        Err(Fault::Flood)
                    } else {
                        Ok(Some(Report::Packet { connection, lane, slot, length }))
                    }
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
        let account = self.account(id).filter(|it| it.state == State::Connected);
        let sends = &account.ok_or(Shortage::Peer)?.lanes[lane.index()].sends;
        if sends.is_full(false, self.shared_completions.0) {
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
        let completion_is_coming =
            entry.sends.is_full(false, self.shared_completions.0) || entry.sends.buffers() > 0;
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

    /// Takes a queue entry, and a buffer if the send needs one. Returns the sequence number and the
    /// buffer, which is the caller's to fill until it posts the send.
    #[inline]
    pub(super) fn begin_send(
        &mut self,
        id: ConnectionId,
        lane: Lane,
        kind: SendKind,
    ) -> Option<(u64, Option<u32>)> {
        let account = find(&mut self.accounts, id).filter(|it| it.state == State::Connected)?;
        let sends = &mut account.lanes[lane.index()].sends;
        if sends.is_full(kind == SendKind::Empty, self.shared_completions.0) {
            return None;
        }
        let (buffer, kept) = match kind {
            SendKind::Empty | SendKind::Unbuffered => (None, None),
            SendKind::Buffered(kept) => (Some(self.send[lane.index()].take()?), kept),
        };
        Some((sends.push(buffer, kept, &mut self.shared_completions.0), buffer))
    }

    /// Decides whether a send that is about to be posted asks for a completion.
    pub(super) fn signal(
        &mut self,
        id: ConnectionId,
        lane: Lane,
        sequence: u64,
        required: bool,
    ) -> bool {
        // Unsignalled sends keep their entries of the completion queue, so they stop when few are left.
        let required = required || self.shared_completions.0 < self.shared_completions.1 / 2;
        find(&mut self.accounts, id)
            .is_some_and(|account| account.lanes[lane.index()].sends.signal(sequence, required))
    }

    /// Whether the peer is known to have everything that was sent to it.
    pub(super) fn has_sent_all(&self, id: ConnectionId) -> bool {
        Lane::BOTH.into_iter().all(|lane| self.unfinished(id, lane) == 0)
    }

    pub(super) fn unfinished(&self, id: ConnectionId, lane: Lane) -> u32 {
        self.account(id).map_or(0, |account| account.lanes[lane.index()].sends.len())
    }

    /// The kept packets that the peer may lack, with their buffers.
    pub(super) fn kept(&self, id: ConnectionId, lane: Lane) -> impl Iterator<Item = (u32, Kept)> {
        self.account(id).into_iter().flat_map(move |it| it.lanes[lane.index()].sends.kept())
    }

    /// Counts a periodic check, and returns the lanes of working connections on which no send has
    /// finished since the last.
    pub(super) fn check_progress(&mut self) -> Vec<Stall> {
        let mut stalls = Vec::new();
        for (index, account) in self.accounts.iter_mut().enumerate() {
            let Some(account) = account.as_mut().filter(|it| it.state == State::Connected) else {
                continue;
            };
            account.empty_packets = 0;
            for (lane, LaneAccount { sends, .. }) in Lane::BOTH.into_iter().zip(&mut account.lanes)
            {
                sends.check_progress();
                let (id, checks) = (ConnectionId::new(index), sends.stalled_checks());
                stalls.extend((checks > 1).then_some(Stall { id, lane, checks }));
            }
        }
        stalls
    }

    /// Whether the last check found either of a connection's lanes stalled, and it still is.
    pub(super) fn is_stalled(&self, id: ConnectionId) -> bool {
        let lanes = self.account(id).into_iter().flat_map(|account| &account.lanes);
        lanes.map(|lane| lane.sends.stalled_checks()).any(|checks| checks > 1)
    }
}

/// Receiving.
impl WorkTracker {
    pub(super) fn grow_receive_pool(&mut self, lane: Lane, total: u32) {
        self.receive[lane.index()].grow_to(total);
    }

    /// The slots to post to a lane's shared queue, in order. From now on they are the device's.
    #[inline]
    pub(super) fn post_receives(&mut self, lane: Lane) -> impl ExactSizeIterator<Item = u32> {
        self.receive[lane.index()].post(usize::MAX)
    }

    /// Notes how many packets the peer of a connection with queues of its own may send.
    pub(super) fn expect(&mut self, id: ConnectionId, packets: [u32; 2]) {
        let lanes = find(&mut self.accounts, id).into_iter().flat_map(|it| &mut it.lanes);
        lanes.zip(packets).for_each(|(lane, packets)| lane.expected = packets);
    }

    /// The slots that a connection's own queue lacks for those. From now on they are the device's.
    pub(super) fn post_expected(
        &mut self,
        id: ConnectionId,
        lane: Lane,
    ) -> impl Iterator<Item = u32> {
        let is_working = |it: &&mut Account| matches!(it.state, State::Created | State::Connected);
        let entry = find(&mut self.accounts, id).filter(is_working).map(|account| {
            let LaneAccount { posted, expected, .. } = &mut account.lanes[lane.index()];
            let before = posted.len();
            posted.extend(
                self.receive[lane.index()].post((*expected as usize).saturating_sub(before)),
            );
            posted.range(before..).copied()
        });
        entry.into_iter().flatten()
    }

    /// Whether slots of a shared queue may be missing once these connections are destroyed too.
    pub(super) fn may_lose_slots(&self, doomed: &[ConnectionId]) -> bool {
        self.receive.iter().any(ReceiveSlots::may_have_lost)
            || self.has_shared_queues && !doomed.iter().all(|&id| self.is_drained(id))
    }

    /// How many slots the device has taken and not completed, though it has completed later ones.
    #[cfg(test)]
    pub(super) fn overtaken(&self, lane: Lane) -> usize {
        let slots = &self.receive[lane.index()];
        slots.posted_before(slots.newest_completed()).count()
    }

    /// Takes back the swallowed slots that can be told from those of live queue pairs. Returns the
    /// connections that must receive a packet before the next can be.
    pub(super) fn audit(&mut self, lane: Lane) -> Vec<ConnectionId> {
        let slots = &mut self.receive[lane.index()];
        let Some(mark) = slots.overdue_before() else { return Vec::new() };
        let accounts = self.accounts.iter().enumerate();
        let marks = accounts.filter_map(|(index, account)| {
            Some((ConnectionId::new(index), account.as_ref()?.lanes[lane.index()].clear_before))
        });
        slots.reclaim_before(marks.clone().map(|(_, clear)| clear).fold(mark, u64::min));
        let oldest = slots.posted_before(mark).min().unwrap_or(0);
        marks.filter(|&(_, clear)| clear < oldest).map(|(id, _)| id).collect()
    }

    /// Takes back all slots, after the shared queues have been replaced.
    pub(super) fn reclaim_all(&mut self) {
        self.receive.iter_mut().for_each(ReceiveSlots::reclaim_all);
    }
}

/// What a send needs beside its entry in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SendKind {
    /// One of the link's own packets, which may take the last entries.
    Empty,
    /// An inline packet, or a one-sided operation.
    Unbuffered,
    Buffered(Option<Kept>),
}

/// A lane on which no send has finished for some checks in a row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stall {
    pub(super) id: ConnectionId,
    pub(super) lane: Lane,
    pub(super) checks: u32,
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
