//! How late this host's timers are.
//!
//! Grants that are spaced exactly would idle the link whenever their host is elsewhere. Grants that
//! may run ahead by a fixed time would make a queue of that length, however punctual the host. So
//! they may run ahead in proportion to how late the host has lately been.

use std::time::Duration;

use crate::units::Time;

/// A tick of a coarse timer. A longer stall is not made up for.
const MAX_LEAD: Duration = Duration::from_micros(1100);
/// The senders are likely to be as late, and one late waking can follow another.
const MARGIN: u32 = 3;
/// A lead fades away over this many times its length.
const MEMORY: u32 = 16;

#[derive(Debug, Default)]
pub(super) struct Lateness {
    lead: Duration,
    since: Time,
}

impl Lateness {
    /// How far ahead of their time grants may be made.
    pub(super) fn lead(&self, now: Time) -> Duration {
        self.lead.saturating_sub(now.since(self.since) / MEMORY)
    }

    /// A timer that was `due` has been noticed.
    pub(super) fn on_timer(&mut self, now: Time, due: Time) {
        let lead = now.since(due).saturating_mul(MARGIN).min(MAX_LEAD);
        (self.lead, self.since) = (lead.max(self.lead(now)), now);
    }
}
