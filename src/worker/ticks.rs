//! When a worker next does its housekeeping.

use std::time::Duration;

use crate::units::Time;

const TICK: Duration = Duration::from_millis(100);
/// Waking up is all that idle connections cost, so it is done less often once they have been idle
/// for long enough to have given everything back.
const QUIET_TICK: Duration = Duration::from_millis(400);
const QUIET_AFTER: Duration = Duration::from_secs(3);
/// With no connections, the only thing to check is whether anyone still has the worker.
const UNUSED_TICK: Duration = Duration::from_secs(2);
/// A tick this late means that the runtime was not running, so what the links know is stale.
const STALLED_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Ticks {
    next: Time,
    /// When a packet last crossed, or a call or an opening connection was last seen.
    active_at: Time,
    /// A tick has come after a stall, and the runtime has yet to look at its sockets.
    is_catching_up: bool,
}

impl Ticks {
    pub(super) fn new(now: Time) -> Self {
        Self { next: now, active_at: now, is_catching_up: false }
    }

    #[inline]
    pub(super) fn next(&self) -> Time {
        self.next
    }

    #[inline]
    pub(super) fn is_late_by(&self, now: Time, delay: Duration) -> bool {
        now > self.next + delay
    }

    #[inline]
    pub(super) fn has_stalled(&self, now: Time) -> bool {
        self.is_catching_up || self.is_late_by(now, STALLED_AFTER)
    }

    pub(super) fn is_catching_up(&self) -> bool {
        self.is_catching_up
    }

    pub(super) fn on_caught_up(&mut self) {
        self.is_catching_up = false;
    }

    /// New work should not wait out the long tick of a quiet or unused worker.
    #[inline]
    pub(super) fn on_activity(&mut self, now: Time) {
        self.active_at = now;
        self.next = self.next.min(now + TICK);
    }

    /// Schedules the tick that follows the one at `now`.
    pub(super) fn on_tick(&mut self, now: Time, has_connections: bool, is_busy: bool) {
        self.is_catching_up = self.has_stalled(now);
        if is_busy {
            self.active_at = now;
        }
        let is_quiet = now.since(self.active_at) >= QUIET_AFTER;
        self.next = now
            + match has_connections {
                false => UNUSED_TICK,
                true if is_quiet => QUIET_TICK,
                true => TICK,
            };
    }
}

#[test]
fn a_stall_outlasts_the_tick_that_follows_it() {
    let (mut ticks, resumed) = (Ticks::new(Time::ZERO), Time::ZERO + 2 * STALLED_AFTER);
    ticks.on_tick(resumed, true, false);
    assert!(ticks.has_stalled(resumed));
    ticks.on_caught_up();
    assert!(!ticks.has_stalled(resumed));
}
