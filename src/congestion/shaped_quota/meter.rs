//! Measures the conditions that N and R follow from, at the cost of a few additions a packet.

use std::time::Duration;

use super::Conditions;
use crate::congestion::{Path, Time};

/// Measurements are taken over this many base round trips.
const ROUND_TRIPS_PER_PERIOD: u32 = 16;
/// An estimated round trip may be far too short to see a sender's whole pattern in.
const MIN_LIVE_PERIOD: Duration = Duration::from_millis(1);
/// The periods that an average remembers.
const MEMORY: f64 = 8.0;

#[derive(Default)]
struct Tally {
    bytes: u64,
    largest: u64,
}

pub(super) struct Meter {
    conditions: Conditions,
    period: Duration,
    started: Time,
    ends: Time,
    tally: Tally,
}

impl Meter {
    pub(super) fn new(path: &Path, buffer_bytes: u64) -> Self {
        let least = if path.exact { Duration::from_micros(1) } else { MIN_LIVE_PERIOD };
        Self {
            conditions: Conditions::new(path.line_rate, path.base_rtt, buffer_bytes),
            period: path.base_rtt.saturating_mul(ROUND_TRIPS_PER_PERIOD).max(least),
            started: Time::ZERO,
            ends: Time::ZERO,
            tally: Tally::default(),
        }
    }

    pub(super) fn conditions(&self) -> &Conditions {
        &self.conditions
    }

    pub(super) fn on_short(&mut self, bytes: u64) {
        self.tally.bytes += bytes;
        // On a byte stream a fragment makes its packet longer, but standing credit bounds those.
        self.tally.largest = self.tally.largest.max(bytes.min(Conditions::MAX_PACKET_BYTES));
    }

    pub(super) fn on_round_trip(&mut self, base_rtt: Duration) {
        let average = &mut self.conditions.round_trip;
        *average = *average - *average / MEMORY as u32 + base_rtt / MEMORY as u32;
    }

    /// Returns whether the conditions have changed.
    pub(super) fn update(&mut self, now: Time, fan_in: u32) -> bool {
        let period_is_over = now >= self.ends;
        if period_is_over {
            self.close_period(now);
        }
        std::mem::replace(&mut self.conditions.fan_in, fan_in) != fan_in || period_is_over
    }

    #[cold]
    fn close_period(&mut self, now: Time) {
        let Tally { bytes, largest } = std::mem::take(&mut self.tally);
        let elapsed = now.since(self.started).max(self.period);
        (self.started, self.ends) = (now, now + self.period);

        let Conditions { line_rate, packet_bytes, short_load, .. } = &mut self.conditions;
        let weight = (elapsed.div_duration_f64(self.period) / MEMORY).min(1.0);
        let load = line_rate.time_for(bytes).div_duration_f64(elapsed).min(1.0);
        *short_load += weight * (load - *short_load);
        // Silence says nothing of the size of the next burst's packets.
        if largest > 0 {
            *packet_bytes = largest.max(*packet_bytes - *packet_bytes / MEMORY as u64);
        }
    }
}
