//! How long a new call may take.

use std::time::Duration;

use crate::protocol::Deadlines;
use crate::units::Time;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timeouts {
    /// Covers the whole call. A request sets it.
    pub(crate) call: Option<Duration>,
    /// Covers the wait for the reply to begin. A channel sets it.
    pub(crate) reply: Option<Duration>,
}

impl Timeouts {
    /// Shortens the wait for the reply to `limit`, if that is shorter.
    #[inline]
    pub(crate) fn limit_reply(self, limit: Option<Duration>) -> Self {
        Self { reply: shorter(self.reply, limit), ..self }
    }

    /// The one that passes first.
    pub(crate) fn shortest(self) -> Option<Duration> {
        shorter(self.call, self.reply)
    }

    /// What is left of them once `elapsed` has passed.
    pub(crate) fn after(self, elapsed: Duration) -> Self {
        let left = |timeout: Duration| timeout.saturating_sub(elapsed);
        Self { call: self.call.map(left), reply: self.reply.map(left) }
    }

    #[inline]
    pub(super) fn starting_at(self, now: Time) -> Deadlines {
        Deadlines::after(now, self.call, self.reply)
    }
}

#[inline]
fn shorter(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
