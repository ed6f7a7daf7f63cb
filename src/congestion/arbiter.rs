//! Shares one NIC port's quota among the protocols that receive through it.
//!
//! The port has one virtual clock, which tells when all that has been leased will have crossed the
//! line. A protocol books a batch of bytes on it, and spends those without touching shared memory.
//! Each has one booking at a time, so busy protocols take turns, in batches that are in proportion
//! to their peers. All of them must read the same clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use crate::counter::{Counter, Total};
use crate::units::{Rate, Time, saturating_nanos};

/// Every protocol gets a turn in about this long, unless that would make batches too small.
const ROUND: Duration = Duration::from_micros(100);
const MIN_BYTES_PER_PEER: u64 = 16 << 10;
/// A live receiver wakes late and works in batches, so it may spend a lease this far ahead.
const LIVE_LEAD_NANOS: u64 = 100_000;
/// With no grants outstanding only a timer would wake it, and that may be a whole tick late.
const IDLE_LEAD_NANOS: u64 = 1_000_000 + LIVE_LEAD_NANOS;

/// The quota of one NIC port.
#[derive(Debug)]
pub(crate) struct Arbiter {
    line_rate: Rate,
    /// The virtual clock, in nanoseconds.
    booked_until: AtomicU64,
    /// Connections that have large items arriving.
    bulk_senders: Total,
    /// Connections that hold more than the least allowance.
    active_senders: Total,
    /// Connections that share the standing credit.
    standing_senders: Total,
}

impl Arbiter {
    pub(crate) fn new(line_rate: Rate) -> Arc<Self> {
        let [bulk_senders, active_senders, standing_senders] = [(); 3].map(|()| Total::exact());
        let booked_until = AtomicU64::new(0);
        Arc::new(Self { line_rate, booked_until, bulk_senders, active_senders, standing_senders })
    }

    /// Books the line for `bytes`, and returns when their turn begins.
    fn book(&self, now: Time, bytes: u64) -> Time {
        let nanos = saturating_nanos(self.line_rate.time_for(bytes));
        let extend = |until: u64| Some(until.max(now.as_nanos()).saturating_add(nanos));
        let (Ok(until) | Err(until)) = self.booked_until.fetch_update(Relaxed, Relaxed, extend);
        Time::from_nanos(until).max(now)
    }
}

/// One protocol's part of a port.
#[derive(Debug)]
pub(crate) struct Lease {
    arbiter: Arc<Arbiter>,
    /// The controller shapes its grants. Under any other, only the fan-in is shared.
    limits_grants: bool,
    /// Timers are exact, so no lead is needed.
    is_exact: bool,
    bulk_senders: Counter,
    active_senders: Counter,
    standing_senders: Counter,
    /// Bytes that are booked and unspent. A grant may overdraw them, and later turns repay that.
    balance: i64,
    /// When the newest booking's turn begins.
    begins: Time,
}

impl Lease {
    pub(crate) fn new(arbiter: Arc<Arbiter>, limits_grants: bool, is_exact: bool) -> Self {
        let bulk_senders = arbiter.bulk_senders.counter();
        let active_senders = arbiter.active_senders.counter();
        let standing_senders = arbiter.standing_senders.counter();
        Self {
            arbiter,
            limits_grants,
            is_exact,
            bulk_senders,
            active_senders,
            standing_senders,
            balance: 0,
            begins: Time::ZERO,
        }
    }

    /// Publishes this protocol's active senders, and returns those of the whole port.
    #[inline]
    pub(crate) fn active_senders(&mut self, own: u32) -> u32 {
        self.active_senders.set(own as usize);
        self.active_senders.total() as u32
    }

    /// Publishes this protocol's senders of large items, and returns those of the whole port.
    pub(crate) fn bulk_senders(&mut self, own: u32) -> u32 {
        self.bulk_senders.set(own as usize);
        self.bulk_senders.total() as u32
    }

    /// Publishes this protocol's holders of standing credit, and returns those of the whole port.
    pub(crate) fn standing_senders(&mut self, own: u32) -> u32 {
        self.standing_senders.set(own as usize);
        self.standing_senders.total() as u32
    }

    /// Whether the port has yet to be told of this number of senders of large items.
    #[inline]
    pub(crate) fn is_stale(&self, bulk_senders: u32) -> bool {
        self.bulk_senders.own() != bulk_senders as usize
    }

    fn is_contended(&self) -> bool {
        self.limits_grants && self.bulk_senders.others() > 0
    }

    /// When the next grant may be made, if that is not yet. `peers` is this protocol's weight.
    pub(crate) fn busy_until(
        &mut self,
        now: Time,
        granted_bytes: u64,
        peers: impl Fn() -> f64,
    ) -> Option<Time> {
        let lead = match (self.is_exact, granted_bytes) {
            (true, _) => 0,
            (false, 0) => IDLE_LEAD_NANOS,
            (false, _) => LIVE_LEAD_NANOS,
        };
        while self.is_contended() {
            if self.begins.earlier_by(lead) > now {
                return Some(self.begins.earlier_by(lead));
            } else if self.balance > 0 {
                // A turn that has begun is used whole, so that shares do not depend on round trips.
                self.begins = Time::ZERO;
                break;
            }
            let senders = self.bulk_senders.total().max(1) as u64;
            let per_peer =
                (self.arbiter.line_rate.bytes_in(ROUND) / senders).max(MIN_BYTES_PER_PEER);
            let bytes = ((per_peer as f64 * peers()) as u64).max(1);
            self.begins = self.arbiter.book(now, bytes);
            self.balance += bytes as i64;
        }
        None
    }

    /// Counts a grant or a read that [`busy_until`](Self::busy_until) has allowed.
    pub(crate) fn spend(&mut self, bytes: usize) {
        if self.is_contended() {
            self.balance -= bytes as i64;
        }
    }
}

/// The connections of one peer to one port, which count as one sender together.
#[derive(Clone, Debug, Default)]
pub(crate) struct PeerGroup {
    /// How many of them have large items arriving.
    sending: Arc<AtomicU32>,
}

impl PeerGroup {
    /// Whether no other clone exists.
    pub(crate) fn is_unused(&self) -> bool {
        Arc::strong_count(&self.sending) == 1
    }

    pub(crate) fn start_sending(&self) -> Sending {
        self.sending.fetch_add(1, Relaxed);
        Sending(self.clone())
    }
}

/// Counts one connection among the senders of its group until it is dropped.
#[derive(Debug)]
pub(crate) struct Sending(PeerGroup);

impl Sending {
    /// The connection's part of its peer's weight.
    pub(crate) fn share(&self) -> f64 {
        1.0 / f64::from(self.0.sending.load(Relaxed))
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.sending.fetch_sub(1, Relaxed);
    }
}
