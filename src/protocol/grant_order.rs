//! The order in which large items are granted.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::event::TransferKey;
use crate::units::ConnectionId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    ShortestFirst,
    OldestFirst,
}

/// A transfer's place in an [`Order`].
pub(super) type Rank = (usize, u64);

/// Transfers in each [`Order`].
type Ranking = [BTreeMap<Rank, TransferKey>; 2];

/// The transfers that need grants.
#[derive(Debug, Default)]
pub(super) struct GrantOrder {
    peers: BTreeMap<ConnectionId, Ranking>,
    /// Each peer's first transfer, so that passing a peer over is one step.
    firsts: Ranking,
}

impl GrantOrder {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.firsts[0].is_empty()
    }

    /// The first transfer after `rank` that is the first of its connection.
    pub(super) fn next(&self, order: Order, rank: Option<Rank>) -> Option<(Rank, TransferKey)> {
        let after = rank.map_or(Bound::Unbounded, Bound::Excluded);
        let mut rest = self.firsts[order as usize].range((after, Bound::Unbounded));
        rest.next().map(|(&rank, &key)| (rank, key))
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = ConnectionId> {
        self.peers.keys().copied()
    }

    pub(super) fn of_peer(&self, id: ConnectionId) -> impl Iterator<Item = TransferKey> {
        self.peers.get(&id).into_iter().flat_map(|ranking| ranking[0].values().copied())
    }

    /// Moves a transfer whose ungranted bytes have changed. With none, it has no place.
    pub(super) fn update(
        &mut self,
        id: ConnectionId,
        key: TransferKey,
        before: usize,
        after: usize,
    ) {
        let ranking = self.peers.entry(id).or_default();
        // Its age has changed no more than that it has a place or has none.
        let orders = if before == 0 || after == 0 { 2 } else { 1 };
        let ranks = [(before, after), (0, 0)];
        for ((own, firsts), (old, new)) in
            ranking.iter_mut().zip(&mut self.firsts).zip(ranks).take(orders)
        {
            if let Some((first, _)) = own.first_key_value() {
                firsts.remove(first);
            }
            own.remove(&(old, key.serial));
            if after > 0 {
                own.insert((new, key.serial), key);
            }
            firsts.extend(own.first_key_value());
        }
        if ranking[0].is_empty() {
            self.peers.remove(&id);
        }
    }
}
