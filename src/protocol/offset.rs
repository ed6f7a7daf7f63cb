//! Relates two clocks by the quickest message between them.
//!
//! A message's arrival by one clock, less its departure by the other, is its delay plus the clocks'
//! offset. The least such figure has the least delay in it. Clocks drift, so it is let rise slowly.

use crate::units::Time;

/// Two clocks drift apart by less than one part in this many.
pub(super) const DRIFT_DIVISOR: u32 = 2048;

/// Figures are nanoseconds, and wrap.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LeastOffset {
    nanos: u32,
    updated: Time,
}

impl LeastOffset {
    pub(crate) fn new(now: Time, sample: u32) -> Self {
        Self { nanos: sample, updated: now }
    }

    pub(crate) fn nanos(self) -> u32 {
        self.nanos
    }

    /// The most by which it has drifted since it was updated.
    pub(crate) fn drift_nanos(self, now: Time) -> u64 {
        now.nanos_since(self.updated) / u64::from(DRIFT_DIVISOR)
    }

    /// Takes a sample, and returns how much longer than the quickest its message is known to have taken.
    pub(crate) fn update(&mut self, now: Time, sample: u32) -> u32 {
        let excess = sample.wrapping_sub(self.nanos).cast_signed().max(0).cast_unsigned();
        let excess = u64::from(excess).saturating_sub(self.drift_nanos(now)) as u32;
        *self = Self::new(now, sample.wrapping_sub(excess));
        excess
    }
}
