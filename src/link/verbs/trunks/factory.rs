//! Opens a port for trunks, and makes their queue pairs. All of it blocks.

use std::sync::Arc;

use super::buffers::{Inbox, Slots};
use super::pinning::{Account, Budget, Charge, Pinner};
use crate::link::trunk::MAX_FETCHES;
use crate::link::verbs::dimensions::{INLINE_SIZES, QueueMemory};
use crate::link::verbs::pairing::{self, Terms};
use crate::link::verbs::sys::{
    Abilities, Chain, CompletionQueue, Device, Domain, QueuePair, Receives, SharedReceiveQueue,
    Window,
};
use crate::link::verbs::{QueuePairAddress, Route, VerbsError, VerbsOptions, memlock};
use crate::units::Lane;

/// The entries of each lane's send queue. A short queue keeps a backlog in the multiplexer, where it
/// is shared fairly, and not in the NIC.
pub(super) const SEND_DEPTH: [usize; 2] = [32, MAX_FETCHES];
/// The entries of a short lane's that are kept for nudges and for binding windows.
pub(super) const CONTROL_ENTRIES: usize = 4;
/// The receive slots of each trunk, on a device that has no shared queues.
const OWN_SLOTS: u32 = 16;
/// What one trunk adds to the completion queue if all its work fails at once.
const COMPLETIONS_PER_TRUNK: u32 = (SEND_DEPTH[0] + 2 * MAX_FETCHES) as u32 + OWN_SLOTS;
/// With this much `memlock` for each of a multiplexer's threads, its ports take the roomy sizes.
const ROOMY_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) receive_slots: u32,
    /// By lane, the slots for sends that are copied. Bulk packets that come have as many again.
    pub(super) staging_slots: [u32; 2],
    trunks: u32,
}

const ROOMY: Sizes = Sizes { receive_slots: 1024, staging_slots: [64, 8], trunks: 2000 };
const TIGHT: Sizes = Sizes { receive_slots: 128, staging_slots: [32, 4], trunks: 120 };

/// How many threads `memlock` has room for.
pub(crate) fn threads_within_memlock() -> usize {
    usize::try_from(memlock::limit() / ROOMY_BYTES).unwrap_or(usize::MAX).max(1)
}

/// What all the trunks of a port are made from.
pub(crate) struct Factory {
    pub(super) shared_queue: Option<Arc<SharedReceiveQueue>>,
    pub(super) completions: Arc<CompletionQueue>,
    pub(super) pinner: Pinner,
    pub(super) device: Arc<Device>,
    pub(super) sizes: Sizes,
    pub(super) terms: Terms,
    pub(super) abilities: Abilities,
    /// Has a holder for each trunk's queue pairs.
    count: Arc<()>,
    _charge: Charge,
}

impl Factory {
    /// Opens one of the ports that share the process's `memlock` among `threads`.
    pub(super) fn open(
        route: &Route,
        options: &VerbsOptions,
        (budget, threads): (&Arc<Budget>, usize),
    ) -> Result<Self, VerbsError> {
        memlock::await_releases();
        let device = Arc::new(Device::open(&route.device)?);
        let abilities = device.abilities()?;
        let (limits, is_roomy) =
            (abilities.limits, memlock::limit() / threads as u64 >= ROOMY_BYTES);
        let mut sizes = if is_roomy { ROOMY } else { TIGHT };
        sizes.receive_slots = sizes.receive_slots.min(limits.shared_queue_depth.unwrap_or(0));
        let room = limits.completions.saturating_sub(sizes.receive_slots) / COMPLETIONS_PER_TRUNK;
        sizes.trunks = sizes.trunks.min(room);
        let entries = sizes.receive_slots + sizes.trunks * COMPLETIONS_PER_TRUNK;

        let queue_bytes = match limits.queues {
            QueueMemory::Unpinned => 0,
            _ => 64 * u64::from(entries.next_power_of_two()) + 128 * u64::from(sizes.receive_slots),
        };
        let [short, bulk] = sizes.staging_slots;
        let bytes = queue_bytes
            + Slots::bytes(Lane::Short, sizes.receive_slots + short)
            + 2 * Slots::bytes(Lane::Bulk, bulk);
        let _charge = budget.charge(Account::Own, bytes)?;
        let explain = |error| memlock::explain(error, bytes);

        let domain = Arc::new(Domain::new(&device)?);
        let completions = Arc::new(CompletionQueue::new(&device, entries).map_err(explain)?);
        let shared_queue = (sizes.receive_slots > 0)
            .then(|| SharedReceiveQueue::new(&domain, sizes.receive_slots).map(Arc::new));
        let has_windows = abilities.windows > 0 && Window::new(&domain).is_ok();
        let (ack_timeout, priorities) = (options.ack_timeout(), options.priorities);
        Ok(Self {
            shared_queue: shared_queue.transpose().map_err(explain)?,
            completions,
            pinner: Pinner { domain, budget: budget.clone(), has_windows },
            device,
            sizes,
            terms: Terms { ack_timeout, priorities, takes_writes: has_windows },
            abilities,
            count: Arc::default(),
            _charge,
        })
    }

    /// How many trunks' queue pairs exist.
    pub(super) fn trunk_count(&self) -> usize {
        Arc::strong_count(&self.count) - 1
    }

    /// Makes a trunk's queue pairs.
    pub(crate) fn create(self: &Arc<Self>, route: Route) -> Result<Pairs, VerbsError> {
        let counted = self.count.clone();
        if self.trunk_count() > self.sizes.trunks as usize {
            return Err(VerbsError::TooManyTrunks { limit: self.sizes.trunks });
        }
        let own_slots = if self.shared_queue.is_some() { 0 } else { OWN_SLOTS };
        let bytes = Slots::bytes(Lane::Short, own_slots)
            + match self.abilities.limits.queues {
                QueueMemory::Unpinned => 0,
                QueueMemory::Usual if own_slots == 0 => 24 << 10,
                QueueMemory::Usual => 52 << 10,
                QueueMemory::Broadcom => 80 << 10,
            };
        let _charge = self.pinner.budget.charge(Account::Own, bytes)?;
        let make = || {
            let pairs = [self.queue_pair(Lane::Short)?, self.queue_pair(Lane::Bulk)?];
            pairs.iter().try_for_each(|pair| pair.initialise(&route))?;
            let memory = (&self.pinner.domain, route.node);
            let mut inbox = (own_slots > 0).then(|| Inbox::new(memory, own_slots)).transpose()?;
            if let Some(inbox) = &mut inbox {
                // SAFETY: a slot is read only once it has completed, and outlives its queue pair.
                unsafe { pairs[0].post_receives(&mut Chain::default(), inbox.post()) }?;
            }
            Ok((pairs, inbox))
        };
        let (pairs, inbox) = make().map_err(|error| memlock::explain(error, bytes))?;
        let (address, factory) = (pairing::address_of(&pairs, &route, 0), self.clone());
        Ok(Pairs { pairs: pairs.into(), inbox, address, route, factory, _held: (counted, _charge) })
    }

    fn queue_pair(&self, lane: Lane) -> Result<QueuePair, VerbsError> {
        let receives = match (lane, &self.shared_queue) {
            (Lane::Short, Some(queue)) => Receives::Shared(queue.clone()),
            (Lane::Short, None) => Receives::Own(OWN_SLOTS),
            (Lane::Bulk, _) => Receives::Own(MAX_FETCHES as u32),
        };
        let (domain, depth) = (&self.pinner.domain, SEND_DEPTH[lane.index()] as u32);
        let make = |inline| QueuePair::new(domain, &self.completions, &receives, depth, inline);
        let may_inline = lane == Lane::Short && self.abilities.has_inline_sends;
        let mut sizes = INLINE_SIZES.into_iter().filter(|&bytes| may_inline && bytes > 0);
        sizes.find_map(|bytes| make(bytes).ok()).map_or_else(|| make(0), Ok)
    }
}

/// One trunk's queue pairs. Dropping them blocks.
pub(crate) struct Pairs {
    // Fields drop in order: queues before their buffers, and buffers before their budget.
    pub(super) pairs: Arc<[QueuePair; 2]>,
    /// Its own receive slots, if the port has none to share.
    pub(super) inbox: Option<Inbox>,
    pub(super) address: QueuePairAddress,
    route: Route,
    pub(super) factory: Arc<Factory>,
    _held: (Arc<()>, Charge),
}

impl Pairs {
    /// What the peer must know of them.
    pub(crate) fn address(&self) -> &QueuePairAddress {
        &self.address
    }

    pub(crate) fn join(&self, peer: &QueuePairAddress) -> Result<(), VerbsError> {
        pairing::join(&self.pairs, &self.route, [&self.address, peer], self.factory.terms)
    }
}
