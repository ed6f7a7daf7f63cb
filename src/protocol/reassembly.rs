//! Large items on their way in: the memory that they may take, and the order of their grants.
//!
//! An item is fetched when its reader asks for it, or earlier while a part of the budget lasts.
//! So streams that nobody reads can fill that part, and no more.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::time::Duration;

use bytes::Bytes;
use slab::Slab;

use super::event::{CallKey, Role};
use super::limits::{ReassemblyTotals, SharedBudgets};
use super::wire::{CallId, LoanSlot};
use crate::buffer;
use crate::congestion::{PeerGroup, Sending};
use crate::counter::Counter;
use crate::link::Unread;
use crate::units::{ConnectionId, Time};

/// Larger items wait for their reader, who may refuse them. This is gRPC's default limit.
const MAX_PREFETCH_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TransferKey {
    index: usize,
    /// Counts announcements, so it also orders transfers by age.
    serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Announced,
    /// Its reader is waiting, and so is it, for memory.
    Wanted,
    /// Its memory is reserved.
    Arriving,
    Whole,
}

/// How a large item crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Passage {
    Chunks,
    /// It is an attachment, and needs no grants until it has a loan or is known to get none.
    Undecided,
    Reads(LoanSlot),
}

/// Where a large item comes from and where it goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    pub(super) connection: ConnectionId,
    pub(super) role: Role,
    pub(super) key: CallKey,
    pub(super) call: CallId,
    pub(super) sequence: u16,
}

#[derive(Debug)]
pub(super) struct Transfer {
    pub(super) origin: Origin,
    pub(super) size: usize,
    /// Bytes that have neither arrived nor been granted.
    pub(super) ungranted: usize,
    pub(super) buffer: Vec<u8>,
    pub(super) passage: Passage,
    /// All of it, if it has come by reads.
    landed: Option<Bytes>,
    serial: u64,
    state: State,
    prefetched: bool,
}

/// The memory of one kind of item. Requests and replies have one each, so that a server which
/// calls others cannot have its replies shut out by the requests that wait for them.
#[derive(Debug)]
struct Budget {
    arriving: Counter,
    /// Bytes that were fetched unasked and have not been read.
    prefetched: Counter,
    /// One item that is too large for a peer's share may arrive at a time, outside the budget.
    oversized: Counter,
    /// Counts the protocols that have a waiter for [`Contention`]: an ordinary or an oversized one.
    starved: [Counter; 2],
    wanted: VecDeque<TransferKey>,
    contention: Option<Contention>,
}

impl Budget {
    fn new(totals: &ReassemblyTotals) -> Self {
        Self {
            arriving: totals.arriving.counter(),
            prefetched: totals.prefetched.counter(),
            oversized: totals.oversized.counter(),
            starved: totals.starved.each_ref().map(|total| total.counter()),
            wanted: VecDeque::new(),
            contention: None,
        }
    }
}

/// An item waits for memory while its peer has none.
#[derive(Debug)]
struct Contention {
    /// None if the item belongs to another protocol.
    waiter: Option<TransferKey>,
    is_oversized: bool,
    since: Time,
    /// The items that had the memory then, and how much of each was still to be asked for.
    holders: Vec<(TransferKey, usize)>,
}

/// The order in which to go through the transfers that need grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    ShortestFirst,
    OldestFirst,
}

/// A transfer's place in an [`Order`].
pub(super) type Rank = (usize, u64);

/// What is arriving from one connection.
#[derive(Debug, Default)]
struct Peer {
    bytes: usize,
    items: u32,
    /// None if the connection is in no group.
    sending: Option<Sending>,
    needing_grants: [BTreeMap<Rank, TransferKey>; 2],
}

#[derive(Debug)]
pub(super) struct Reassembly {
    transfers: Slab<Transfer>,
    announcements: u64,
    budget_bytes: usize,
    budgets: [Budget; 2],
    /// Connections that have items arriving.
    peers: BTreeMap<ConnectionId, Peer>,
    /// Each peer's first transfer in each order, so that passing a peer over is one step.
    needing_grants: [BTreeMap<Rank, TransferKey>; 2],
    /// Attachments whose memory has just been reserved.
    to_borrow: VecDeque<TransferKey>,
    has_used_chunks: bool,
    groups: BTreeMap<ConnectionId, PeerGroup>,
    /// Something has changed that could allow another grant.
    pub(super) has_news: bool,
}

impl Reassembly {
    pub(super) fn new(budget_bytes: usize, shared: &SharedBudgets) -> Self {
        Self {
            transfers: Slab::new(),
            announcements: 0,
            budget_bytes,
            budgets: shared.reassembly.each_ref().map(Budget::new),
            peers: BTreeMap::new(),
            needing_grants: Default::default(),
            to_borrow: VecDeque::new(),
            has_used_chunks: false,
            groups: BTreeMap::new(),
            has_news: false,
        }
    }

    /// Connections that have items arriving.
    pub(super) fn senders(&self) -> u32 {
        self.peers.len() as u32
    }

    /// The peers that have items arriving, where the connections of a group count as one together.
    pub(super) fn sending_peers(&self) -> f64 {
        self.peers.values().map(|peer| peer.sending.as_ref().map_or(1.0, Sending::share)).sum()
    }

    pub(super) fn set_group(&mut self, id: ConnectionId, group: Option<PeerGroup>) {
        match group {
            Some(group) => self.groups.insert(id, group),
            None => self.groups.remove(&id),
        };
    }

    /// Whether a reader is waiting for memory.
    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        self.budgets.iter().any(|budget| !budget.wanted.is_empty())
    }

    /// Admits the items for which other protocols have made room. Returns whether any still waits
    /// for memory that those hold.
    pub(super) fn retry_waiters(&mut self) -> bool {
        [Role::Client, Role::Server].into_iter().fold(false, |waits, role| {
            self.admit_wanted(role);
            let Budget { wanted, arriving, oversized, .. } = &self.budgets[role as usize];
            waits || !wanted.is_empty() && arriving.others() + oversized.others() > 0
        })
    }

    #[inline]
    pub(super) fn needs_grants(&self) -> bool {
        !self.needing_grants[0].is_empty() || !self.to_borrow.is_empty()
    }

    pub(super) fn has_used_chunks(&self) -> bool {
        self.has_used_chunks
    }

    /// Memory that is held for items that are arriving or unread.
    pub(super) fn reserved_bytes(&self) -> usize {
        let reserved =
            |transfer: &Transfer| matches!(transfer.state, State::Arriving | State::Whole);
        self.transfers.iter().filter(|(_, t)| reserved(t)).map(|(_, t)| t.size).sum()
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn is_empty(&self) -> bool {
        let is_unused = |b: &Budget| {
            b.arriving.own() + b.prefetched.own() + b.oversized.own() + b.wanted.len() == 0
        };
        self.transfers.is_empty()
            && self.peers.is_empty()
            && !self.needs_grants()
            && self.budgets.iter().all(is_unused)
    }

    pub(super) fn get(&self, key: TransferKey) -> Option<&Transfer> {
        self.transfers.get(key.index).filter(|transfer| transfer.serial == key.serial)
    }

    pub(super) fn announce(
        &mut self,
        origin: Origin,
        size: usize,
        passage: Passage,
    ) -> TransferKey {
        (self.announcements, self.has_news) = (self.announcements + 1, true);
        let serial = self.announcements;
        let index = self.transfers.insert(Transfer {
            origin,
            size,
            ungranted: size,
            buffer: Vec::new(),
            passage,
            landed: None,
            serial,
            state: State::Announced,
            prefetched: false,
        });
        let key = TransferKey { index, serial };
        let role = origin.role as usize;
        if size <= MAX_PREFETCH_BYTES
            && self.budgets[role].wanted.is_empty()
            && self.peer_has_room(origin, size)
            && self.budgets[role].prefetched.try_add(size, self.budget_bytes / 4)
        {
            match self.try_reserve(key) {
                true => self.transfers[index].prefetched = true,
                false => self.budgets[role].prefetched.sub(size),
            }
        }
        key
    }

    /// The first transfer after `rank` that needs a grant and is the first of its connection to.
    pub(super) fn next_needing_grant(
        &self,
        order: Order,
        rank: Option<Rank>,
    ) -> Option<(Rank, TransferKey)> {
        let after = rank.map_or(Bound::Unbounded, Bound::Excluded);
        let mut rest = self.needing_grants[order as usize].range((after, Bound::Unbounded));
        rest.next().map(|(&rank, &key)| (rank, key))
    }

    /// Counts a grant or a read, and returns whom it is for.
    pub(super) fn grant(&mut self, key: TransferKey, bytes: usize) -> (Origin, Passage) {
        let Transfer { origin, passage, ungranted, .. } = self.transfers[key.index];
        self.set_ungranted(key, ungranted - bytes);
        (origin, passage)
    }

    /// Adds the chunk that answers a grant of `granted` bytes, which it does not exceed. Returns
    /// whether the item is whole, or an error if there is no memory for it.
    pub(super) fn append(
        &mut self,
        key: TransferKey,
        granted: usize,
        chunk: &dyn Unread,
    ) -> Result<bool, std::collections::TryReserveError> {
        let transfer = &mut self.transfers[key.index];
        if transfer.buffer.capacity() == 0 {
            transfer.buffer = buffer::try_take(transfer.size)?;
        }
        chunk.append_to(&mut transfer.buffer);
        let whole = transfer.buffer.len() == transfer.size;
        let ungranted = transfer.ungranted + granted - chunk.len();
        self.set_ungranted(key, ungranted);
        if whole {
            self.unreserve(key, State::Whole);
        }
        Ok(whole)
    }

    pub(super) fn next_to_borrow(&mut self) -> Option<(ConnectionId, TransferKey)> {
        loop {
            let key = self.to_borrow.pop_front()?;
            if let Some(transfer) = self.get(key) {
                return Some((transfer.origin.connection, key));
            }
        }
    }

    /// Has all of an arriving item granted, from its start.
    pub(super) fn fetch_by(&mut self, key: TransferKey, passage: Passage) {
        self.has_news = true;
        self.has_used_chunks |= passage == Passage::Chunks;
        self.transfers[key.index].passage = passage;
        match passage {
            Passage::Undecided => self.to_borrow.push_back(key),
            _ => self.set_ungranted(key, self.transfers[key.index].size),
        }
    }

    pub(super) fn stop_granting(&mut self, key: TransferKey) {
        if self.get(key).is_some() {
            self.set_ungranted(key, 0);
        }
    }

    /// Takes all of an item that has come by reads, and returns its call.
    pub(super) fn land(&mut self, key: TransferKey, bytes: Bytes) -> CallKey {
        self.transfers[key.index].landed = Some(bytes);
        self.unreserve(key, State::Whole);
        self.transfers[key.index].origin.key
    }

    /// Takes an item that is whole. Otherwise it returns the size, and has the item fetched if that
    /// is at most `fetch_limit`.
    pub(super) fn take_or_want(
        &mut self,
        key: TransferKey,
        fetch_limit: usize,
    ) -> Result<Bytes, usize> {
        let Transfer { origin: Origin { role, .. }, size, state, .. } = self.transfers[key.index];
        if state == State::Whole {
            let Transfer { landed, buffer, .. } = self.remove(key);
            return Ok(landed.unwrap_or_else(|| buffer::share(buffer)));
        }
        self.has_news |= size <= fetch_limit;
        if size <= fetch_limit && state == State::Announced {
            self.transfers[key.index].state = State::Wanted;
            self.budgets[role as usize].wanted.push_back(key);
            self.admit_wanted(role);
        }
        Err(size)
    }

    /// Drops an item that nobody will read. Returns whether it may have a loan to release.
    pub(super) fn cancel(&mut self, key: TransferKey) -> bool {
        let Transfer { state, passage, .. } = self.transfers[key.index];
        self.has_news = true;
        self.remove(key);
        state == State::Arriving && passage != Passage::Chunks
    }

    fn remove(&mut self, key: TransferKey) -> Transfer {
        let Transfer { origin, state, .. } = self.transfers[key.index];
        match state {
            State::Arriving => {
                self.set_ungranted(key, 0);
                self.unreserve(key, State::Announced);
            }
            State::Wanted => {
                self.budgets[origin.role as usize].wanted.retain(|&wanted| wanted != key);
                self.admit_wanted(origin.role);
            }
            State::Announced | State::Whole => {}
        }
        let transfer = self.transfers.remove(key.index);
        if transfer.prefetched {
            self.budgets[origin.role as usize].prefetched.sub(transfer.size);
        }
        transfer
    }

    fn is_oversized(&self, size: usize) -> bool {
        size > self.budget_bytes / 4
    }

    /// What an item takes of the budget.
    fn charge(&self, size: usize) -> usize {
        if self.is_oversized(size) { 0 } else { size }
    }

    /// A peer may have one item, or half of what the others leave. So any two leave room for a third.
    fn peer_has_room(&self, origin: Origin, size: usize) -> bool {
        let own = self.peers.get(&origin.connection).map_or(0, |peer| peer.bytes);
        let others = self.budgets[origin.role as usize].arriving.total() - own;
        own == 0
            || self.is_oversized(size)
            || own + size <= self.budget_bytes.saturating_sub(others) / 2
    }

    /// Goes in order of asking, but passes over items whose wait is no concern of the rest.
    fn admit_wanted(&mut self, role: Role) {
        let mut position = 0;
        while let Some(&key) = self.budgets[role as usize].wanted.get(position) {
            let Transfer { origin, size, .. } = self.transfers[key.index];
            let peer_has_room = self.peer_has_room(origin, size);
            if peer_has_room && self.try_reserve(key) {
                self.budgets[role as usize].wanted.remove(position);
            } else if !peer_has_room || self.is_oversized(size) {
                position += 1;
            } else {
                break;
            }
        }
    }

    /// Starts to fetch an item, if the budget has room for it.
    fn try_reserve(&mut self, key: TransferKey) -> bool {
        let Transfer { origin, size, .. } = self.transfers[key.index];
        let (charge, budget) = (self.charge(size), &mut self.budgets[origin.role as usize]);
        let has_room = match charge {
            0 => budget.oversized.try_add(1, 1),
            _ => budget.arriving.try_add(charge, self.budget_bytes),
        };
        if !has_room {
            return false;
        }
        let peer = self.peers.entry(origin.connection).or_insert_with(|| Peer {
            sending: self.groups.get(&origin.connection).map(PeerGroup::start_sending),
            ..Peer::default()
        });
        (peer.bytes, peer.items) = (peer.bytes + charge, peer.items + 1);
        let transfer = &mut self.transfers[key.index];
        (transfer.state, transfer.ungranted) = (State::Arriving, 0);
        let passage = transfer.passage;
        self.fetch_by(key, passage);
        true
    }

    fn unreserve(&mut self, key: TransferKey, state: State) {
        self.transfers[key.index].state = state;
        let Transfer { origin, size, .. } = self.transfers[key.index];
        let (charge, oversized) = (self.charge(size), self.is_oversized(size));
        let budget = &mut self.budgets[origin.role as usize];
        budget.arriving.sub(charge);
        budget.oversized.sub(oversized.into());
        match self.peers.get_mut(&origin.connection) {
            Some(Peer { bytes, items: items @ 2.., .. }) => {
                (*bytes, *items) = (*bytes - charge, *items - 1)
            }
            _ => drop(self.peers.remove(&origin.connection)),
        }
        self.admit_wanted(origin.role);
    }

    fn set_ungranted(&mut self, key: TransferKey, ungranted: usize) {
        let before = std::mem::replace(&mut self.transfers[key.index].ungranted, ungranted);
        if before == ungranted {
            return;
        }
        let connection = self.transfers[key.index].origin.connection;
        let peer = self.peers.get_mut(&connection).expect("only an arriving item needs grants");
        let ranks = [(before, ungranted), (0, 0)];
        for ((own, firsts), (old, new)) in
            peer.needing_grants.iter_mut().zip(&mut self.needing_grants).zip(ranks)
        {
            if let Some((first, _)) = own.first_key_value() {
                firsts.remove(first);
            }
            own.remove(&(old, key.serial));
            if ungranted > 0 {
                own.insert((new, key.serial), key);
            }
            firsts.extend(own.first_key_value());
        }
    }

    /// The calls to reset, once an item has waited for `timeout`: of the items in its way that have
    /// not gained a quarter of their size in that time, those of the peer that has most.
    pub(super) fn slow_holders(&mut self, now: Time, timeout: Duration) -> Vec<CallKey> {
        let mut calls = Vec::new();
        for role in [Role::Client, Role::Server] {
            let budget = &self.budgets[role as usize];
            let still_waits = |contention: &&Contention| match contention.waiter {
                Some(key) => self.get(key).is_some_and(|waiter| waiter.state == State::Wanted),
                None => budget.starved[usize::from(contention.is_oversized)].others() > 0,
            };
            match budget.contention.as_ref().filter(still_waits) {
                Some(contention) if now.since(contention.since) <= timeout => continue,
                Some(contention) => calls.extend(self.slowest_peer(contention)),
                None => {}
            }
            let contention = self.find_contention(role, now);
            let own = contention.as_ref().and_then(|it| it.waiter.map(|_| it.is_oversized));
            let budget = &mut self.budgets[role as usize];
            for (starved, is_oversized) in budget.starved.iter_mut().zip([false, true]) {
                starved.set(usize::from(own == Some(is_oversized)));
            }
            budget.contention = contention;
        }
        calls
    }

    fn find_contention(&self, role: Role, now: Time) -> Option<Contention> {
        let connection_of = |key: &TransferKey| self.transfers[key.index].origin.connection;
        let Budget { wanted, starved, .. } = &self.budgets[role as usize];
        let waiter =
            wanted.iter().copied().find(|key| !self.peers.contains_key(&connection_of(key)));
        let is_oversized = match waiter {
            Some(key) => self.is_oversized(self.transfers[key.index].size),
            None => starved.iter().position(|starved| starved.others() > 0)? == 1,
        };
        let holders = self.transfers.iter().filter(|(_, transfer)| {
            transfer.state == State::Arriving
                && transfer.origin.role == role
                && self.is_oversized(transfer.size) == is_oversized
        });
        let holders = holders
            .map(|(index, it)| (TransferKey { index, serial: it.serial }, it.ungranted))
            .collect();
        Some(Contention { waiter, is_oversized, since: now, holders })
    }

    fn slowest_peer(&self, contention: &Contention) -> Vec<CallKey> {
        let mut peers = BTreeMap::<_, (usize, Vec<CallKey>)>::new();
        for &(key, ungranted) in &contention.holders {
            if let Some(transfer) = self.get(key).filter(|it| it.state == State::Arriving)
                && ungranted.saturating_sub(transfer.ungranted) < transfer.size / 4
            {
                let (bytes, calls) = peers.entry(transfer.origin.connection).or_default();
                *bytes += transfer.size;
                calls.push(transfer.origin.key);
            }
        }
        peers.into_values().max().map(|(_, calls)| calls).unwrap_or_default()
    }
}
