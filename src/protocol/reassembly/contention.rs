//! Finds the items that hold memory for too long while another peer has none.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Budget, Reassembly};
use crate::protocol::event::{CallKey, Role};
use crate::protocol::transfer::{State, TransferKey};
use crate::units::{ConnectionId, Time};

/// An item waits for memory while its peer has none.
#[derive(Debug)]
pub(super) struct Contention {
    /// None if the item belongs to another protocol.
    waiter: Option<TransferKey>,
    is_oversized: bool,
    since: Time,
    /// The items that had the memory then, and how much of each was still to be asked for.
    holders: Vec<(TransferKey, usize)>,
}

impl Reassembly {
    /// A call whose item holds memory that another peer waits for, and whose own peer `has_stopped`.
    pub(in crate::protocol) fn stopped_holder(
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
    pub(in crate::protocol) fn slow_holders(
        &mut self,
        now: Time,
        timeout: Duration,
    ) -> Vec<CallKey> {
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
