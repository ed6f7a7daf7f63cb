//! The queues, buffers and memory budget that all of a link's connections share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pool::{Allowance, Pool};
use super::registry::Registry;
use crate::link::verbs::dimensions::{Dimensions, PREPAID_CONNECTIONS, SLOT_BYTES};
use crate::link::verbs::memlock::{self, Reservation};
use crate::link::verbs::sys::{
    Chain, CompletionQueue, Device, Domain, QueuePair, SharedReceiveQueue,
};
use crate::link::verbs::tracker::{Work, WorkTracker};
use crate::link::verbs::{VerbsError, VerbsOptions};
use crate::units::Lane;

/// The most that fits in a 256-byte send queue entry on mlx5.
const INLINE_BYTES: u32 = 220;

/// No query gives a device's limit on inline data, so these are tried when it refuses the above.
const SMALLER_INLINE_BYTES: [u32; 3] = [96, 48, 0];

/// How often a pool that could not grow may try again. Another link may have freed memory.
const GROWTH_RETRY: Duration = Duration::from_secs(1);

pub(super) struct Resources {
    // Fields drop in order: queues before their buffers, and buffers before their budget.
    receive_queues: [Arc<SharedReceiveQueue>; 2],
    receive_pools: [Pool; 2],
    send_pools: [Pool; 2],
    pub(super) completions: Arc<CompletionQueue>,
    pub(super) domain: Arc<Domain>,
    pub(super) allowance: Allowance,
    pub(super) dimensions: Dimensions,
    next_growth_retry: Instant,
}

impl Resources {
    /// Also returns a tracker that knows of the first buffers.
    pub(super) fn open(
        device: &Arc<Device>,
        port: u8,
        options: &VerbsOptions,
    ) -> Result<(Self, WorkTracker), VerbsError> {
        let limits = device.limits()?;
        let cap = options.pinned_cap();
        let dimensions = Dimensions::within(cap, memlock::limit(), limits)?;
        let usual =
            Dimensions::within(VerbsOptions::default().pinned_cap(), memlock::limit(), limits)?;
        let allowance = Allowance {
            registry: Registry::new(options.attachment_cap()),
            unregistered_bytes: dimensions.cap_bytes - dimensions.first_steps_bytes(),
            reservation: Reservation::open(dimensions.opening_bytes(), usual.opening_bytes())?,
        };

        let explain = |error| memlock::explain(error, dimensions.opening_bytes());
        let domain = Arc::new(Domain::new(device)?);
        let plain = || CompletionQueue::new(device, dimensions.completions).map_err(explain);
        let stamping = CompletionQueue::with_timestamps(device, dimensions.completions);
        let completions = Arc::new(stamping.map_or_else(plain, Ok)?);
        let mut this = Self {
            receive_queues: per_lane(|lane| {
                let depth = dimensions.receive[lane.index()].max_slots;
                SharedReceiveQueue::new(&domain, depth).map(Arc::new).map_err(explain)
            })?,
            receive_pools: per_lane(|it| Pool::new(&domain, dimensions.receive[it.index()], true))?,
            send_pools: per_lane(|it| Pool::new(&domain, dimensions.send[it.index()], false))?,
            completions,
            domain,
            allowance,
            dimensions,
            next_growth_retry: Instant::now(),
        };
        // An mlx5 whose clock keeps only the time of day makes such a queue, but no queue pair for it.
        if this.completions.has_timestamps() && this.new_queue_pairs(port).is_err() {
            this.completions = Arc::new(plain()?);
        }
        if options.pins_at_start {
            // Short receive slots, which set the number of peers, take whatever the rest leave.
            for pool in this.send_pools.iter_mut().chain(this.receive_pools.iter_mut().rev()) {
                while pool.grow(&mut this.allowance) {}
            }
        }
        let mut tracker = WorkTracker::new(dimensions.send_depth, dimensions.max_connections());
        for lane in Lane::BOTH {
            tracker.grow_receive_pool(lane, this.receive_pool(lane).slots());
            tracker.grow_send_pool(lane, this.send_pool(lane).slots());
        }
        Ok((this, tracker))
    }

    pub(super) fn receive_pool(&self, lane: Lane) -> &Pool {
        &self.receive_pools[lane.index()]
    }

    pub(super) fn send_pool(&self, lane: Lane) -> &Pool {
        &self.send_pools[lane.index()]
    }

    pub(super) fn grow_receive_pool(&mut self, lane: Lane) -> bool {
        self.receive_pools[lane.index()].grow(&mut self.allowance)
    }

    pub(super) fn grow_send_pool(&mut self, lane: Lane) -> bool {
        self.send_pools[lane.index()].grow(&mut self.allowance)
    }

    pub(super) fn post_receives(
        &self,
        lane: Lane,
        tracker: &mut WorkTracker,
        chain: &mut Chain,
    ) -> Result<(), VerbsError> {
        let pool = self.receive_pool(lane);
        let buffers = tracker.post_receives(lane).map(|slot| {
            (Work::Receive { lane, slot }, pool.segment(slot, SLOT_BYTES[lane.index()]))
        });
        // SAFETY: a slot is read only after the tracker has seen it complete.
        unsafe { self.receive_queues[lane.index()].post(chain, buffers) }
    }

    /// An audit needs traffic, and without connections there is none. But a queue that nothing
    /// uses can simply be replaced, which brings back every slot.
    pub(super) fn replace_depleted_queues(&mut self, tracker: &mut WorkTracker) {
        for lane in Lane::BOTH {
            let depth = self.dimensions.receive[lane.index()].max_slots;
            if tracker.swallowed(lane) > 0
                && let Ok(queue) = SharedReceiveQueue::new(&self.domain, depth)
            {
                self.receive_queues[lane.index()] = Arc::new(queue);
                tracker.reclaim_all(lane);
            }
        }
    }

    /// What one more connection's queues add to the link's reservation.
    pub(super) fn next_connection_bytes(&self, tracker: &WorkTracker) -> u64 {
        let prepaid = tracker.connections() < PREPAID_CONNECTIONS;
        if prepaid { 0 } else { self.dimensions.connection_bytes() }
    }

    pub(super) fn new_queue_pairs(&self, port: u8) -> Result<[QueuePair; 2], VerbsError> {
        per_lane(|lane| {
            let receives = &self.receive_queues[lane.index()];
            let depth = self.dimensions.send_depth[lane.index()];
            let create = |inline| QueuePair::new(&self.completions, receives, port, depth, inline);
            match lane {
                Lane::Short => (SMALLER_INLINE_BYTES.into_iter())
                    .fold(create(INLINE_BYTES), |pair, inline| pair.or_else(|_| create(inline))),
                Lane::Bulk => create(0),
            }
        })
    }

    pub(super) fn maintain(&mut self) {
        self.allowance.registry.maintain(&mut self.allowance.reservation);
        let now = Instant::now();
        if now >= self.next_growth_retry {
            self.next_growth_retry = now + GROWTH_RETRY;
            self.receive_pools.iter_mut().chain(&mut self.send_pools).for_each(Pool::allow_growth);
        }
    }
}

fn per_lane<T>(mut make: impl FnMut(Lane) -> Result<T, VerbsError>) -> Result<[T; 2], VerbsError> {
    Ok([make(Lane::Short)?, make(Lane::Bulk)?])
}
