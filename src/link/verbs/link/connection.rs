//! One connection's queue pairs: how they join, do one-sided operations, and close.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::loans::{Binding, MAX_WINDOW_BYTES, VerbsLanding, WINDOWS_PER_CONNECTION, Windows};
use super::resources::Resources;
use crate::link::shm::blocks::Frozen;
use crate::link::verbs::address::MASK_24_BITS;
use crate::link::verbs::sys::{OneSided, Pairing, QueuePair};
use crate::link::verbs::tracker::{Work, WorkTracker};
use crate::link::verbs::{Priority, QueuePairAddress, Route, VerbsError};
use crate::link::{Lent, Loan, Sink};
use crate::units::{ConnectionId, Lane};

/// How long posted sends have to leave. The last of them tells the peer why we close.
const LINGER: Duration = Duration::from_millis(20);

/// How long to wait for the last-WQE events, which some drivers never send.
const DRAIN: Duration = Duration::from_millis(20);

pub(super) enum Operation {
    Bind(Loan),
    Invalidate(Loan),
    Read { loan: Loan, range: Range<usize>, into: VerbsLanding },
}

pub(super) struct Connection {
    // Fields drop in order: a bound window can keep its queue pair from being destroyed, and until
    // that is done a read can go on filling its landing.
    bindings: Vec<Binding>,
    pairs: Arc<[QueuePair; 2]>,
    /// They complete in this order, and the first `posted` are with the device.
    operations: VecDeque<Operation>,
    posted: usize,
    /// The lesser of the two ends' offers.
    reads: u8,
    route: Route,
    first_psns: [u32; 2],
    /// Which queue pairs the device has said will take no more receive slots.
    drained: [bool; 2],
}

impl Connection {
    /// Also returns what the peer must know of it, with this end's offer of `reads`.
    pub(super) fn new(pairs: [QueuePair; 2], route: &Route, reads: u8) -> (Self, QueuePairAddress) {
        let numbers = pairs.each_ref().map(QueuePair::number);
        // A stray packet for an earlier queue pair of the same number is then out of sequence.
        let first_psns = numbers.map(|it| RandomState::new().hash_one(it) as u32 & MASK_24_BITS);
        let address = QueuePairAddress { port: route.address, numbers, first_psns, reads };
        let (bindings, operations, posted, reads, drained) = Default::default();
        let (pairs, route) = (Arc::new(pairs), route.clone());
        (Self { bindings, pairs, operations, posted, reads, route, first_psns, drained }, address)
    }

    pub(super) fn pair(&self, lane: Lane) -> &QueuePair {
        &self.pairs[lane.index()]
    }

    pub(super) fn port(&self) -> u8 {
        self.route.port
    }

    pub(super) fn begin_joining(
        &self,
        peer: &QueuePairAddress,
        ack_timeout: Duration,
        priorities: [Priority; 2],
        reads: u8,
    ) -> Joining {
        let (pairs, route, first_psns) = (self.pairs.clone(), self.route.clone(), self.first_psns);
        let (reads, peer) = (reads.min(peer.reads), peer.clone());
        Joining { pairs, route, first_psns, peer, ack_timeout, priorities, reads }
    }

    pub(super) fn end_joining(&mut self, joined: &Joined) {
        self.reads = joined.reads;
    }

    pub(super) fn on_drained(&mut self, lane: Lane) {
        self.drained[lane.index()] = true;
    }

    pub(super) fn can_read(&self) -> bool {
        self.reads > 0
    }

    #[cfg(test)]
    pub(super) fn bindings(&self) -> &[Binding] {
        &self.bindings
    }

    /// Opens a memory window on `bytes` to the peer, if they lie in a block that can be registered.
    pub(super) fn lend(
        &mut self,
        bytes: &[u8],
        windows: &mut Windows,
        resources: &mut Resources,
    ) -> Lent {
        let fits =
            bytes.len() <= MAX_WINDOW_BYTES && resources.allowance.registry.could_hold(bytes.len());
        let Some(block) = Frozen::holding(bytes).filter(|_| fits && self.can_read()) else {
            return Lent::Refused;
        };
        let bound = self.bindings.len();
        let bind = || windows.bind(resources, block, bytes);
        let Some(binding) = (bound < WINDOWS_PER_CONNECTION).then(bind).flatten() else {
            return if bound > 0 { Lent::Busy } else { Lent::Refused };
        };
        let loan = binding.loan;
        self.enqueue(Operation::Bind(loan));
        self.bindings.push(binding);
        Lent::Soon(loan)
    }

    pub(super) fn enqueue(&mut self, operation: Operation) {
        self.operations.push_back(operation);
    }

    /// Posts the operations that the send queue has room for, and calls `on_full` if any are left.
    pub(super) fn start(
        &mut self,
        id: ConnectionId,
        tracker: &mut WorkTracker,
        on_full: impl FnOnce(),
    ) -> Result<(), VerbsError> {
        let mut batch = SmallVec::<[_; 8]>::new();
        for operation in self.operations.range(self.posted..) {
            let Some((sequence, _)) = tracker.begin_send(id, Lane::Bulk, true) else {
                on_full();
                break;
            };
            tracker.signal(id, Lane::Bulk, sequence, true);
            let operation = match operation {
                &Operation::Bind(loan) => {
                    let binding = self.bindings.iter().find(|binding| binding.loan == loan);
                    binding.expect("it stays until its invalidation, which comes later").request()
                }
                Operation::Invalidate(loan) => OneSided::Invalidate { key: loan.key },
                Operation::Read { loan, range, into } => {
                    OneSided::Read { loan: *loan, range: range.clone(), into: &into.registration }
                }
            };
            batch.push((Work::OneSided { sequence }, operation));
        }
        self.posted += batch.len();
        // SAFETY: each read holds its landing, which cannot be finished meanwhile, and each binding
        // holds a frozen block. Both are let go only as the description of `loans` says.
        unsafe { self.pair(Lane::Bulk).post_one_sided(&batch) }
    }

    /// The oldest operation has succeeded.
    pub(super) fn finish_operation(
        &mut self,
        id: ConnectionId,
        windows: &mut Windows,
        sink: &mut dyn Sink,
    ) {
        let Some(operation) = self.operations.pop_front() else { return };
        self.posted -= 1;
        match operation {
            Operation::Bind(loan) => sink.lent(id, loan),
            Operation::Invalidate(loan) => {
                if let Some(position) = self.bindings.iter().position(|it| it.loan == loan) {
                    windows.recycle(self.bindings.swap_remove(position));
                }
            }
            Operation::Read { into, .. } => {
                drop(into);
                sink.fetched(id);
            }
        }
        sink.writable(id);
    }
}

/// Joins a connection's queue pairs to the peer's. While it lives, its connection is not released.
///
/// On RoCE the kernel resolves the peer's address during this step, which takes up to a second if
/// nothing answers. So the step is handed out, to be done where it keeps nobody waiting.
pub(crate) struct Joining {
    pairs: Arc<[QueuePair; 2]>,
    route: Route,
    first_psns: [u32; 2],
    peer: QueuePairAddress,
    ack_timeout: Duration,
    priorities: [Priority; 2],
    reads: u8,
}

/// Proof that the queue pairs can send and receive.
pub(crate) struct Joined {
    pub(super) mtu: u32,
    pub(super) peer_psns: [u32; 2],
    reads: u8,
}

impl Joining {
    /// Blocks. Packets that the peer sends before it returns are lost, and come again only after
    /// its acknowledgement timeout.
    pub(crate) fn run(self) -> Result<Joined, VerbsError> {
        let Self { pairs, route, first_psns, peer, ack_timeout, priorities, reads } = &self;
        let unreachable = |reason: String| VerbsError::Unreachable {
            local: route.address.to_string(),
            peer: peer.to_string(),
            reason,
        };
        if let Some(reason) = route.address.mismatch(&peer.port) {
            return Err(unreachable(reason.into()));
        }

        let mtu = route.address.mtu.min(peer.port.mtu);
        for (index, pair) in pairs.iter().enumerate() {
            let pairing = Pairing {
                route,
                peer: &peer.port,
                peer_number: peer.numbers[index],
                peer_psn: peer.first_psns[index],
                first_psn: first_psns[index],
                mtu,
                ack_timeout: *ack_timeout,
                priority: priorities[index],
                reads: if index == Lane::Bulk.index() { *reads } else { 0 },
            };
            pair.connect(pairing).map_err(|error| unreachable(error.to_string()))?;
        }
        Ok(Joined { mtu, peer_psns: peer.first_psns, reads: *reads })
    }
}

/// A connection on its way out: it lingers, is halted, drains, and can then be destroyed.
pub(super) struct Closing {
    pub(super) id: ConnectionId,
    /// Whether the queue pairs are in the error state.
    halted: bool,
    deadline: Instant,
}

impl Closing {
    pub(super) fn new(id: ConnectionId, now: Instant) -> Self {
        Self { id, halted: false, deadline: now + LINGER }
    }

    /// Returns whether the connection can be destroyed.
    pub(super) fn advance(&mut self, connection: &Connection, is_idle: bool, now: Instant) -> bool {
        let due = now >= self.deadline;
        if self.halted {
            return due || connection.drained == [true; 2];
        }
        // While it is joining, another thread may be changing the state of its queue pairs.
        let is_joining = Arc::strong_count(&connection.pairs) > 1;
        if (due || is_idle) && !is_joining {
            // Destroying a queue pair, which comes next in any case, stops it too.
            for error in connection.pairs.iter().filter_map(|pair| pair.halt().err()) {
                tracing::debug!(%error, "a queue pair did not enter the error state");
            }
            (self.halted, self.deadline) = (true, now + DRAIN);
        }
        false
    }
}
