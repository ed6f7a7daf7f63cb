//! `shaped-quota`: the receiver bounds the burst of short packets, and shapes its grants.
//!
//! After Gong et al., "How to Adapt RDMA Congestion Control Algorithm Based on Local Conditions"
//! (IPCCC 2023). The formulas here are Weir's own.

use super::{Controller, Demand, Grant, Path, Rate, Receiver, Signals, Time};
use crate::units::SHORT_SLOT_BYTES;

/// What the network is trusted to queue when every active sender bursts at once.
const BURST_BUFFER_BYTES: u64 = 1 << 20;
/// The share of the line that grants leave to short traffic.
const RESERVE: f64 = 0.05;
/// Round trips' worth of grants that may be outstanding, so a slow sender does not idle the line.
const OVERCOMMITMENT: u64 = 2;

#[derive(Debug)]
pub(super) struct ShapedQuota;

impl Controller for ShapedQuota {
    fn needs(&self) -> Signals {
        Signals::GRANTS
    }

    fn summary(&self) -> &str {
        "The receiver bounds bursts of short messages and shapes its grants"
    }

    fn receiver(&self, path: &Path) -> Box<dyn Receiver> {
        Box::new(Shaper {
            rate: Rate::from_bits_per_second(path.line_rate.bits_per_second() * (1.0 - RESERVE)),
            window_bytes: OVERCOMMITMENT * path.line_rate.bytes_in(path.base_rtt),
            booked_until: Time::ZERO,
        })
    }
}

struct Shaper {
    rate: Rate,
    window_bytes: u64,
    /// When the bytes granted so far will have passed at `rate`.
    booked_until: Time,
}

impl Receiver for Shaper {
    fn allowance(&mut self, _: Time, active_senders: u32) -> u32 {
        let burst_per_packet = u64::from(active_senders.max(1)) * SHORT_SLOT_BYTES as u64;
        (BURST_BUFFER_BYTES / burst_per_packet) as u32
    }

    fn poll_grant(&mut self, now: Time, demand: &Demand) -> Grant {
        if demand.granted_bytes >= self.window_bytes.max(OVERCOMMITMENT * demand.bytes) {
            return Grant::Later;
        }
        let lead = self.rate.time_for(self.window_bytes / OVERCOMMITMENT);
        let ahead = self.booked_until.since(now);
        if ahead > lead {
            return Grant::At(now + (ahead - lead));
        }
        self.booked_until = self.booked_until.max(now) + self.rate.time_for(demand.bytes);
        Grant::Now(demand.bytes)
    }
}
