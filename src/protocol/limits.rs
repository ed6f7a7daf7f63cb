//! The limits that a protocol keeps to, and the totals through which several keep to them together.

use std::time::Duration;

use super::keepalive::KeepaliveLimits;
use crate::counter::Total;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Limits {
    /// Calls that one client may have open. Further ones wait at the client.
    pub(crate) max_calls: u16,
    /// Memory for large requests that are arriving, and as much again for replies.
    pub(crate) reassembly_bytes: usize,
    /// How long a peer may sit on a grant or a recall.
    pub(crate) progress_timeout: Duration,
    pub(crate) keepalive: KeepaliveLimits,
    /// A peer that has sent no data for this long goes back to the least allowance.
    pub(crate) idle_after: Duration,
    /// The burst that a paced sender may make after a pause, as time at its rate.
    pub(crate) timer_slack: Duration,
    pub(crate) overload: OverloadLimits,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_calls: u16::MAX,
            reassembly_bytes: 256 << 20,
            progress_timeout: Duration::from_secs(20),
            keepalive: KeepaliveLimits::default(),
            idle_after: Duration::from_millis(500),
            timer_slack: Duration::from_micros(50),
            overload: OverloadLimits::default(),
        }
    }
}

/// The limits past which calls are refused or shed. `docs/limits.md` states them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OverloadLimits {
    /// Calls that are being served, over all connections.
    pub(crate) calls_in_progress: usize,
    /// Calls that wait on one connection, beyond those that its server lets it have open.
    pub(crate) queued_calls: u32,
    /// What this end takes. Services have limits of their own, and so has the wire for metadata.
    pub(crate) message_bytes: usize,
    pub(crate) metadata_bytes: usize,
    /// Replies that have been written and that their clients have yet to fetch.
    pub(crate) unsent_reply_bytes: usize,
}

impl Default for OverloadLimits {
    fn default() -> Self {
        Self {
            calls_in_progress: 262_144,
            queued_calls: 65_536,
            message_bytes: usize::MAX,
            metadata_bytes: usize::MAX,
            unsent_reply_bytes: (1usize << 30).saturating_mul(4),
        }
    }
}

/// Makes the limits on calls and memory hold for the sum over the protocols that share it.
#[derive(Clone, Debug)]
pub(crate) struct SharedBudgets {
    pub(super) calls_in_progress: Total,
    pub(super) unread_bytes: Total,
    pub(super) unsent_reply_bytes: Total,
    /// The totals of the large items that clients receive, and of those that servers do.
    pub(super) reassembly: [ReassemblyTotals; 2],
}

#[derive(Clone, Debug)]
pub(super) struct ReassemblyTotals {
    pub(super) arriving: Total,
    pub(super) prefetched: Total,
    pub(super) suspended: Total,
    pub(super) oversized: Total,
    pub(super) starved: [Total; 2],
}

impl SharedBudgets {
    pub(crate) fn new(limits: &Limits) -> Self {
        let reassembly = [(); 2].map(|()| ReassemblyTotals {
            arriving: Total::up_to(limits.reassembly_bytes),
            prefetched: Total::up_to(limits.reassembly_bytes / 4),
            suspended: Total::up_to(limits.reassembly_bytes / 2),
            oversized: Total::exact(),
            starved: [Total::exact(), Total::exact()],
        });
        Self {
            calls_in_progress: Total::up_to(limits.overload.calls_in_progress),
            unread_bytes: Total::up_to(limits.reassembly_bytes),
            unsent_reply_bytes: Total::up_to(limits.overload.unsent_reply_bytes),
            reassembly,
        }
    }
}
