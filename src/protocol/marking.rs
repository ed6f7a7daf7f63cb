//! Makes congestion marks of measured queueing, since RC verbs hide the ECN bits of packets.
//!
//! A switch marks by the bytes in its queue, and a host can only measure time. The rate at which data
//! has been arriving relates the two. That matters behind a slow bottleneck, where the few packets
//! that keep it busy already take many round trips to cross.

use std::time::Duration;

use crate::congestion::{Arrival, Path};
use crate::units::Time;

/// A queue of up to this many bytes is what keeps a link busy, however long it takes.
const WORKING_QUEUE_BYTES: f64 = (12 << 10) as f64;
/// A sender that marks have slowed takes long to recover, so they start well above a harmless queue.
const MARKING_TOLERANCES: u32 = 4;
/// The rate is taken over about this much data.
const MEMORY_BYTES: u64 = 128 << 10;

/// One for all the connections of a protocol.
#[derive(Debug, Default)]
pub(super) struct Marker {
    bytes: u64,
    /// The time in which those arrived, without the pauses in which nothing was queued.
    busy: Duration,
    last_sample: Time,
}

impl Marker {
    /// Sets the mark and the backlog of a packet. If that was timed, returns how long it waited
    /// behind more than a working queue.
    #[inline]
    pub(super) fn judge(
        &mut self,
        now: Time,
        arrival: &mut Arrival,
        path: &Path,
    ) -> Option<Duration> {
        self.bytes += arrival.bytes;
        let (queueing, base_rtt) = arrival.queueing.zip(arrival.base_rtt)?;
        let tolerance = path.tolerance(base_rtt);
        let gap = now.since(std::mem::replace(&mut self.last_sample, now));
        self.busy += gap.min(queueing + tolerance);
        let rate = self.bytes as f64 / self.busy.as_secs_f64();
        let rate = rate.min(path.line_rate.bits_per_second() / 8.0);
        if self.bytes > MEMORY_BYTES {
            (self.bytes, self.busy) = (self.bytes / 2, self.busy / 2);
        }
        arrival.backlog_bytes = (rate * queueing.as_secs_f64()) as u64;
        let share =
            1.0 - WORKING_QUEUE_BYTES / (arrival.backlog_bytes as f64).max(WORKING_QUEUE_BYTES);
        let excess = queueing.mul_f64(share);
        arrival.marked = excess > MARKING_TOLERANCES * tolerance;
        Some(excess)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::{ConnectionId, Lane, Rate};

    /// Whether packets are marked that cross a bottleneck of this rate behind a queue of this size.
    fn marks(gbps: f64, queue_bytes: u64) -> bool {
        let (path, rate) = (Path::of_port(Rate::from_gbps(100.0), 4096), Rate::from_gbps(gbps));
        let (mut marker, mut now) = (Marker::default(), Time::ZERO);
        let mut arrival = Arrival::new(ConnectionId::new(0), Lane::Bulk, 4096);
        (arrival.queueing, arrival.base_rtt) =
            (Some(rate.time_for(queue_bytes)), Some(path.base_rtt));
        for _ in 0..200 {
            now += rate.time_for(arrival.bytes);
            marker.judge(now, &mut arrival, &path);
        }
        assert!(arrival.backlog_bytes.abs_diff(queue_bytes) < queue_bytes / 20, "{arrival:?}");
        arrival.marked
    }

    #[test]
    fn a_mark_takes_a_queue_that_is_long_both_in_bytes_and_in_time() {
        assert_eq!([marks(0.01, 8 << 10), marks(0.01, 16 << 10)], [false, true]);
        assert_eq!([marks(100.0, 200 << 10), marks(100.0, 300 << 10)], [false, true]);
    }
}
