//! Standing credit: the bytes of large items that a peer may send without waiting for a grant.
//!
//! Such an item crosses the short lane in fragments, so it also needs that lane's credit, which is
//! what backs it with buffers. Standing credit bounds how much can be in front of a small call. It is
//! twice the most that has arrived in one round trip, so it grows only as fast as the path delivers.

use std::time::Duration;

use super::error::Violation;
use super::wire::Frame;
use crate::units::Time;

/// Larger items wait for their reader, who may refuse them. This is gRPC's default limit.
pub(super) const MAX_UNASKED_BYTES: usize = 4 << 20;
/// A peak is remembered for one or two such periods of traffic.
const PEAK_PERIOD: Duration = Duration::from_secs(1);

/// The most that a connection has lately delivered in one round trip.
#[derive(Debug, Default)]
pub(super) struct PeakDelivery {
    round_ends: Time,
    bytes: u64,
    period_ends: Time,
    /// Of this period, and of the last that had traffic.
    peaks: [u64; 2],
}

impl PeakDelivery {
    #[inline]
    pub(super) fn on_data(&mut self, now: Time, bytes: u64, round_trip: impl FnOnce() -> Duration) {
        if now >= self.round_ends {
            (self.round_ends, self.bytes) = (now + round_trip(), 0);
            if now >= self.period_ends {
                (self.period_ends, self.peaks) = (now + PEAK_PERIOD, [0, self.peaks[0]]);
            }
        }
        self.bytes += bytes;
        self.peaks[0] = self.peaks[0].max(self.bytes);
    }

    pub(super) fn bytes(&self) -> u64 {
        self.peaks[0].max(self.peaks[1])
    }
}

/// What this end may send unasked. The counts are bytes since the connection began, and wrap.
#[derive(Debug, Default)]
pub(super) struct HeldCredit {
    sent: u32,
    limit: u32,
    is_paused: bool,
}

impl HeldCredit {
    pub(super) fn on_frame(&mut self, limit: u32, is_paused: bool) {
        (self.limit, self.is_paused) = (limit, is_paused);
    }

    /// Whether the peer is short of memory, and wants even small messages announced.
    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub(super) fn covers(&self, size: usize) -> bool {
        size <= MAX_UNASKED_BYTES && size <= distance(self.sent, self.limit) as usize
    }

    pub(super) fn spend(&mut self, size: usize) {
        self.sent = self.sent.wrapping_add(size as u32);
    }
}

/// What the peer may send unasked. The counts are those of [`HeldCredit`].
#[derive(Debug, Default)]
pub(super) struct LentCredit {
    /// What the peer is topped up to.
    bytes: u32,
    received: u32,
    /// The limit that the peer was last told, and the furthest that it ever was.
    told: u32,
    furthest: u32,
    /// The news takes something away or ends a pause, so it is worth a packet of its own.
    is_urgent: bool,
    /// When the peer last began a large item, if it still counts as a sender of those.
    pub(super) last_large: Option<Time>,
    /// While the peer is paused, the most that it could honestly have unread.
    ceiling: Option<usize>,
}

impl LentCredit {
    pub(super) fn bytes(&self) -> u32 {
        self.bytes
    }

    pub(super) fn set_bytes(&mut self, bytes: u32) {
        self.is_urgent |= bytes < self.bytes - self.bytes / 4;
        self.bytes = bytes;
    }

    /// What the peer may have spent on items that have yet to begin here.
    pub(super) fn outstanding(&self) -> u32 {
        distance(self.received, self.furthest)
    }

    /// The peer has begun an item of `size` bytes in fragments.
    pub(super) fn take_back(&mut self, size: u32) -> Result<(), Violation> {
        if size > self.outstanding() || size as usize > MAX_UNASKED_BYTES {
            return Err(Violation::QuotaExceeded);
        }
        self.received = self.received.wrapping_add(size);
        Ok(())
    }

    #[inline]
    pub(super) fn ceiling(&self) -> Option<usize> {
        self.ceiling
    }

    /// Pauses the peer with a `ceiling`, or lets it go on.
    pub(super) fn set_ceiling(&mut self, ceiling: Option<usize>) {
        (self.ceiling, self.is_urgent) = (ceiling, true);
    }

    #[inline]
    pub(super) fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    #[inline]
    fn limit(&self) -> u32 {
        self.received.wrapping_add(if self.ceiling.is_some() { 0 } else { self.bytes })
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.limit() != self.told || self.is_urgent
    }

    /// Appends the limit to a short packet, if that is news and it fits.
    #[inline]
    pub(super) fn append_news(&mut self, packet: &mut Vec<u8>) {
        let (limit, is_paused) = (self.limit(), self.ceiling.is_some());
        if self.has_news() && (Frame::Standing { limit, is_paused }).append_to(packet) {
            self.furthest = self.furthest.wrapping_add(distance(self.furthest, limit));
            (self.told, self.is_urgent) = (limit, false);
        }
    }
}

/// How far one wrapping count is ahead of another, or zero if it is behind.
fn distance(from: u32, to: u32) -> u32 {
    to.wrapping_sub(from).cast_signed().max(0).cast_unsigned()
}
