//! Large items on their way in, and the memory that they may take.
//!
//! An item is fetched when its reader asks for it, or earlier while a part of the budget lasts.
//! So streams that nobody reads can fill that part, and no more. The items of a peer that stalls
//! give their reservations up, and keep only what has come.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use slab::Slab;

use super::event::{CallKey, Role, TransferKey};
use super::grant_order::{GrantOrder, Order, Rank};
use super::item::ItemKind;
use super::limits::SharedBudgets;
use super::reassembly_budget::{Budget, Contention};
use super::standing::MAX_UNASKED_BYTES;
use super::transfer::{Origin, Passage, State, Suspension, Transfer};
use super::unopened::Unopened;
use crate::congestion::{PeerGroup, Sending};
use crate::link::Unread;
use crate::units::{ConnectionId, Time};

/// What is arriving from one connection.
#[derive(Debug, Default)]
struct Peer {
    bytes: usize,
    items: u32,
    /// None if the connection is in no group.
    sending: Option<Sending>,
}

#[derive(Debug)]
pub(super) struct Reassembly {
    transfers: Slab<Transfer>,
    announcements: u64,
    budget_bytes: usize,
    budgets: [Budget; 2],
    /// Connections that have items arriving.
    peers: BTreeMap<ConnectionId, Peer>,
    order: GrantOrder,
    /// The peers that have stalled, each with the items that its readers have asked for.
    stalled: BTreeMap<ConnectionId, Vec<TransferKey>>,
    /// The chunks that links are reading and that no item wants.
    unwanted: BTreeMap<ConnectionId, Vec<u8>>,
    /// Items that could be lent, and whose memory has just been reserved.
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
            order: GrantOrder::default(),
            stalled: BTreeMap::new(),
            unwanted: BTreeMap::new(),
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
        !self.order.is_empty() || !self.to_borrow.is_empty()
    }

    /// Whether a peer that has not stalled is waiting for a grant.
    pub(super) fn keeps_live_peer_waiting(&self) -> bool {
        self.order.peers().any(|id| !self.stalled.contains_key(&id))
    }

    pub(super) fn has_used_chunks(&self) -> bool {
        self.has_used_chunks
    }

    /// The call of each item.
    pub(super) fn calls(&self) -> impl Iterator<Item = CallKey> {
        self.transfers.iter().map(|(_, transfer)| transfer.origin.key)
    }

    /// Memory that is held for granted items that are arriving or unread.
    pub(super) fn reserved_bytes(&self) -> usize {
        let granted = self.transfers.iter().filter(|(_, it)| it.passage != Passage::Fragments);
        let held = granted.map(|(_, it)| match it.state {
            State::Arriving | State::Whole => it.size,
            _ => it.suspension.map_or(0, |suspension| suspension.held_bytes),
        });
        held.sum()
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn is_empty(&self) -> bool {
        let is_unused = |b: &Budget| {
            b.arriving.own()
                + b.prefetched.own()
                + b.suspended.own()
                + b.oversized.own()
                + b.wanted.len()
                == 0
        };
        self.transfers.is_empty()
            && self.peers.is_empty()
            && !self.needs_grants()
            && self.budgets.iter().all(is_unused)
    }

    pub(super) fn get(&self, key: TransferKey) -> Option<&Transfer> {
        self.transfers.get(key.index).filter(|transfer| transfer.serial == key.serial)
    }

    pub(super) fn get_mut(&mut self, key: TransferKey) -> Option<&mut Transfer> {
        self.transfers.get_mut(key.index).filter(|transfer| transfer.serial == key.serial)
    }

    /// Where a connection's next chunk goes: to the item that it was granted for, if that is still
    /// wanted and there is memory, and otherwise to a buffer that is then thrown away.
    pub(super) fn destination(
        &mut self,
        id: ConnectionId,
        key: Option<TransferKey>,
    ) -> &mut Vec<u8> {
        let transfer = key
            .and_then(|key| self.transfers.get_mut(key.index).filter(|it| it.serial == key.serial));
        transfer
            .and_then(Transfer::destination)
            .unwrap_or_else(|| self.unwanted.entry(id).or_default())
    }

    /// All of a connection's chunk has come, or none will.
    pub(super) fn end_chunk(&mut self, id: ConnectionId) {
        self.unwanted.remove(&id);
    }

    pub(super) fn announce(
        &mut self,
        origin: Origin,
        kind: ItemKind,
        size: usize,
        passage: Passage,
    ) -> TransferKey {
        self.announcements += 1;
        let serial = self.announcements;
        let index = self.transfers.insert(Transfer::new(origin, kind, size, passage, serial));
        TransferKey { index, serial }
    }

    /// Starts to fetch items that nobody has asked for, up to the first that there is no room for.
    pub(super) fn prefetch_all(&mut self, keys: impl IntoIterator<Item = TransferKey>) {
        for key in keys {
            let Transfer { origin, size, state, .. } = self.transfers[key.index];
            if state != State::Announced {
                continue;
            }
            let role = origin.role as usize;
            let has_room = size <= MAX_UNASKED_BYTES
                && self.budgets[role].wanted.is_empty()
                && !self.stalled.contains_key(&origin.connection)
                && self.peer_has_room(origin, size)
                && self.budgets[role].prefetched.try_add(size, self.budget_bytes / 4);
            if !has_room {
                return;
            }
            if !self.try_reserve(key) {
                return self.budgets[role].prefetched.sub(size);
            }
            self.transfers[key.index].is_prefetched = true;
        }
    }

    /// The first transfer after `rank` that needs a grant and is the first of its connection to.
    pub(super) fn next_needing_grant(
        &self,
        order: Order,
        rank: Option<Rank>,
    ) -> Option<(Rank, TransferKey)> {
        self.order.next(order, rank)
    }

    /// Counts a grant or a read, and returns whom it is for.
    pub(super) fn grant(&mut self, key: TransferKey, bytes: usize) -> (Origin, Passage) {
        let Transfer { origin, passage, ungranted, .. } = self.transfers[key.index];
        self.set_ungranted(key, ungranted - bytes);
        (origin, passage)
    }

    /// Adds a fragment, or the chunk that answers a grant of `granted` bytes and does not exceed it.
    /// Returns whether the item is whole, or `None` if there is no memory for it.
    pub(super) fn append(
        &mut self,
        key: TransferKey,
        granted: usize,
        chunk: &dyn Unread,
    ) -> Option<bool> {
        let transfer = &mut self.transfers[key.index];
        transfer.append(chunk)?;
        let (is_whole, unused) = (transfer.is_whole(), granted - chunk.len());
        match (&mut transfer.suspension, transfer.state) {
            (Some(suspension), _) => suspension.ungranted += unused,
            (None, State::Unasked) if is_whole => transfer.state = State::Whole,
            (None, State::Arriving) if is_whole => self.unreserve(key, State::Whole),
            (None, _) => {
                let ungranted = transfer.ungranted + unused;
                self.set_ungranted(key, ungranted);
            }
        }
        Some(is_whole)
    }

    /// Takes back chunks that have been opened. Returns whether their item is whole, if it is still wanted.
    pub(super) fn take_back(&mut self, opened: Unopened) -> Option<bool> {
        let key = opened.key;
        let transfer = self.get_mut(key)?;
        transfer.take_back(opened);
        let is_whole = transfer.is_whole();
        if is_whole {
            self.unreserve(key, State::Whole);
        }
        Some(is_whole)
    }

    /// Frees what a stalled peer's items have reserved, and gives it nothing more until it `resumes`.
    /// `unborrowed` are those that were in line for a loan. Returns the calls that have to ask again.
    pub(super) fn suspend(
        &mut self,
        id: ConnectionId,
        unborrowed: impl Iterator<Item = TransferKey>,
    ) -> Vec<CallKey> {
        let set_aside = self.stalled.entry(id).or_default();
        for Budget { wanted, .. } in &mut self.budgets {
            let is_own = |key: &TransferKey| self.transfers[key.index].origin.connection == id;
            set_aside.extend(wanted.iter().copied().filter(is_own));
            wanted.retain(|key| !is_own(key));
        }
        let keys: Vec<_> = self.order.of_peer(id).chain(unborrowed).collect();
        let readers = keys.into_iter().filter_map(|key| self.suspend_one(key)).collect();
        self.retry_waiters();
        readers
    }

    fn suspend_one(&mut self, key: TransferKey) -> Option<CallKey> {
        let &Transfer { origin, size, ungranted, passage, is_prefetched, .. } = self.get(key)?;
        let budget = &mut self.budgets[origin.role as usize];
        let held_bytes = size - ungranted;
        let suspension = match passage {
            Passage::Undecided => None,
            Passage::Chunks if budget.suspended.try_add(held_bytes, self.budget_bytes / 2) => {
                Some(Suspension { held_bytes, ungranted })
            }
            _ => return None,
        };
        budget.prefetched.sub(if is_prefetched { size } else { 0 });
        self.set_ungranted(key, 0);
        let transfer = &mut self.transfers[key.index];
        (transfer.suspension, transfer.is_prefetched) = (suspension, false);
        self.unreserve(key, State::Announced);
        Some(origin.key)
    }

    /// A stalled peer has answered, or has gone.
    pub(super) fn resume(&mut self, id: ConnectionId) {
        for key in self.stalled.remove(&id).unwrap_or_default() {
            self.budgets[self.transfers[key.index].origin.role as usize].wanted.push_back(key);
        }
        self.has_news = true;
        self.retry_waiters();
    }

    /// Frees what a burst has left, while there are no calls.
    pub(super) fn shrink(&mut self) {
        self.transfers.shrink_to_fit();
        self.budgets.iter_mut().for_each(|budget| budget.wanted.shrink_to_fit());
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

    /// Takes all of an item that has come by reads.
    pub(super) fn land(&mut self, key: TransferKey, bytes: Bytes) {
        self.transfers[key.index].landed = Some(bytes);
        self.unreserve(key, State::Whole);
    }

    /// Takes an item that is whole and has no piece left, with its size. Otherwise it returns only
    /// the size, and has the item fetched if that is at most `fetch_limit`.
    pub(super) fn take_or_want(
        &mut self,
        key: TransferKey,
        fetch_limit: usize,
    ) -> Result<(Bytes, usize), usize> {
        let Transfer { origin: Origin { role, connection, .. }, size, state, .. } =
            self.transfers[key.index];
        if state == State::Whole && !self.transfers[key.index].has_piece() {
            return Ok((self.remove(key).into_bytes(), size));
        }
        if size <= fetch_limit && state == State::Announced {
            (self.transfers[key.index].state, self.has_news) = (State::Wanted, true);
            match self.stalled.get_mut(&connection) {
                Some(set_aside) => set_aside.push(key),
                None => self.budgets[role as usize].wanted.push_back(key),
            }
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
                if let Some(set_aside) = self.stalled.get_mut(&origin.connection) {
                    set_aside.retain(|&wanted| wanted != key);
                }
                self.budgets[origin.role as usize].wanted.retain(|&wanted| wanted != key);
                self.admit_wanted(origin.role);
            }
            State::Announced | State::Unasked | State::Whole => {}
        }
        let transfer = self.transfers.remove(key.index);
        // The rest of a chunk that is being read still has to be authenticated with this.
        if let begun @ [_, ..] = transfer.begun_chunk() {
            self.unwanted.insert(origin.connection, begun.into());
        }
        let budget = &mut self.budgets[origin.role as usize];
        budget.prefetched.sub(if transfer.is_prefetched { transfer.size } else { 0 });
        budget.suspended.sub(transfer.suspension.map_or(0, |it| it.held_bytes));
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
        transfer.state = State::Arriving;
        match (transfer.suspension.take(), transfer.passage) {
            (None, passage) => self.fetch_by(key, passage),
            (Some(Suspension { held_bytes, ungranted }), _) => {
                budget.suspended.sub(held_bytes);
                self.has_news = true;
                self.set_ungranted(key, ungranted);
            }
        }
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
        if before != ungranted {
            self.order.update(self.transfers[key.index].origin.connection, key, before, ungranted);
        }
    }

    /// A call whose item holds memory that another peer waits for, and whose own peer `has_stopped`.
    pub(super) fn stopped_holder(
        &self,
        now: Time,
        has_stopped: impl Fn(ConnectionId) -> bool,
    ) -> Option<CallKey> {
        let contentions = [Role::Client, Role::Server].map(|role| self.find_contention(role, now));
        let holders = contentions.into_iter().flatten().flat_map(|contention| contention.holders);
        let mut origins = holders.map(|(key, _)| self.transfers[key.index].origin);
        origins.find(|origin| has_stopped(origin.connection)).map(|origin| origin.key)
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
