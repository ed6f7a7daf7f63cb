//! Finds out when a peer that calls depend on has gone silent.
//!
//! Any packet is a sign of life, so a busy connection is never pinged. A connection is watched from
//! the start of a call until it has none and has been heard from, so an idle one costs nothing.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KeepaliveLimits {
    /// The silence after which a peer is pinged. None turns keepalive off.
    pub(crate) interval: Option<Duration>,
    /// How much longer it may then stay silent.
    pub(crate) timeout: Duration,
}

impl Default for KeepaliveLimits {
    fn default() -> Self {
        Self { interval: Some(Duration::from_secs(5)), timeout: Duration::from_secs(10) }
    }
}

impl KeepaliveLimits {
    pub(crate) fn check(self) -> Result<(), &'static str> {
        if self.interval == Some(Duration::ZERO) {
            return Err("keep_alive_interval must not be zero; None turns keepalive off");
        }
        if self.timeout.is_zero() { Err("keep_alive_timeout must not be zero") } else { Ok(()) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Watch {
    #[default]
    Off,
    /// It has begun since the last tick.
    New,
    /// For how long the peer has been silent.
    Listening(Duration),
    /// The same, since the ping.
    Pinged(Duration),
}

/// What a tick asks of a watched connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Wait,
    Ping,
    StopWatching,
    Close,
}

/// What one connection knows of its peer's health.
#[derive(Debug, Default)]
pub(super) struct Keepalive {
    /// A packet has arrived since the last tick.
    heard: bool,
    watch: Watch,
    /// It stays watched while it is idle.
    is_always_watched: bool,
}

impl Keepalive {
    pub(super) fn on_packet(&mut self) {
        self.heard = true;
    }

    /// Starts to watch the peer. Returns false if it was watched already.
    #[inline]
    pub(super) fn watch(&mut self) -> bool {
        let is_new = self.watch == Watch::Off;
        if is_new {
            (self.watch, self.heard) = (Watch::New, false);
        }
        is_new
    }

    pub(super) fn keep_watching(&mut self) {
        self.is_always_watched = true;
    }

    pub(super) fn is_suspect(&self) -> bool {
        !self.heard && matches!(self.watch, Watch::Pinged(silence) if !silence.is_zero())
    }

    /// Adds `step` to the peer's silence, unless it has been heard from.
    pub(super) fn on_tick(
        &mut self,
        step: Duration,
        limits: KeepaliveLimits,
        is_idle: bool,
    ) -> Verdict {
        let heard = std::mem::take(&mut self.heard);
        let verdict;
        (self.watch, verdict) = match (self.watch, limits.interval) {
            (_, None) => (Watch::Off, Verdict::StopWatching),
            // Calls that time out one after another must not keep a dead connection in use, so only
            // a sign of life ends the watch.
            _ if heard && is_idle && !self.is_always_watched => (Watch::Off, Verdict::StopWatching),
            (watch, _) if heard || matches!(watch, Watch::Off | Watch::New) => {
                (Watch::Listening(Duration::ZERO), Verdict::Wait)
            }
            (Watch::Listening(silence), Some(interval)) if silence + step < interval => {
                (Watch::Listening(silence + step), Verdict::Wait)
            }
            (Watch::Listening(_), _) => (Watch::Pinged(Duration::ZERO), Verdict::Ping),
            (Watch::Pinged(silence), _) if silence + step < limits.timeout => {
                (Watch::Pinged(silence + step), Verdict::Wait)
            }
            _ => (Watch::Off, Verdict::Close),
        };
        verdict
    }
}
