//! Where a call's time goes. Each end measures spans on its own clock, and the server tells the
//! client its own. A call that is quick, unsampled and never held up touches one flag of all this.

use std::num::NonZeroU128;
use std::time::Duration;

use super::wire::{CallId, Frame, ServerTimes};
use crate::units::{ConnectionId, Time, saturating_nanos};

/// A server tells of any call that has spent this long there. It is well below what the client
/// takes for slow, so that little of a slow call's time can be counted under the wrong stage.
pub(crate) const NOTICEABLE: Duration = Duration::from_nanos(NOTICEABLE_NANOS);
const NOTICEABLE_NANOS: u64 = 250_000;

/// A call's stay at its server, as whoever runs the handler has seen it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ServerSpan {
    pub(crate) arrived: Time,
    /// [`Time::NEVER`] if the handler never began.
    pub(crate) begun: Time,
    /// How long the request may have lain unread before it arrived. Only the client counts this.
    pub(crate) unread_nanos: u64,
    /// How many calls this one stands for, or zero if it is not a sample.
    pub(crate) weight: u16,
}

impl ServerSpan {
    #[inline]
    pub(crate) fn is_worth_noting(&self, now: Time) -> bool {
        self.weight > 0
            || nanos_between(self.arrived, now).saturating_add(self.unread_nanos)
                >= NOTICEABLE_NANOS
    }
}

/// A call's time, in parts that add up to no more than it. Those that are not known are `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Split {
    pub(crate) quota: Duration,
    pub(crate) wire: Option<Duration>,
    pub(crate) queue: Option<Duration>,
    pub(crate) handler: Option<Duration>,
    pub(crate) weight: u16,
    pub(crate) trace_id: Option<NonZeroU128>,
    /// It may have closed, and another may have its identifier.
    pub(crate) connection: ConnectionId,
}

#[inline]
pub(super) fn nanos_between(earlier: Time, later: Time) -> u64 {
    later.as_nanos().saturating_sub(earlier.as_nanos())
}

/// Adds up the time for which it has been running.
#[derive(Clone, Copy, Debug, Default)]
struct Stopwatch {
    since: Option<Time>,
    nanos: u64,
}

impl Stopwatch {
    fn set(&mut self, now: Time, is_running: bool) {
        *self = Self { nanos: self.nanos_at(now), since: is_running.then_some(now) };
    }

    fn nanos_at(&self, now: Time) -> u64 {
        self.nanos + self.since.map_or(0, |since| nanos_between(since, now))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Notes {
    /// Runs while what has been written cannot leave.
    held: Stopwatch,
    /// Runs while a handler waits for a large item.
    fetching: Stopwatch,
    server: Option<ServerTimes>,
    unread_nanos: u64,
    trace_id: Option<NonZeroU128>,
}

#[derive(Debug, Default)]
pub(crate) struct Timing {
    /// The allocation stays for the slot's later calls, so that samples do not allocate.
    notes: Option<Box<Notes>>,
    is_noted: bool,
    /// The client has yet to be sent the server's times.
    is_untold: bool,
}

impl Timing {
    pub(crate) fn is_noted(&self) -> bool {
        self.is_noted
    }

    pub(super) fn is_untold(&self) -> bool {
        self.is_untold
    }

    pub(super) fn clear(&mut self) {
        (self.is_noted, self.is_untold) = (false, false);
    }

    fn get(&self) -> Option<&Notes> {
        self.notes.as_deref().filter(|_| self.is_noted)
    }

    fn notes(&mut self) -> &mut Notes {
        let notes = self.notes.get_or_insert_default();
        if !std::mem::replace(&mut self.is_noted, true) {
            **notes = Notes::default();
        }
        notes
    }

    pub(crate) fn set_held(&mut self, now: Time, is_held: bool) {
        if is_held || self.is_noted {
            self.notes().held.set(now, is_held);
        }
    }

    #[inline]
    pub(super) fn set_fetching(&mut self, waits: bool, now: impl FnOnce() -> Time) {
        if self.get().is_some_and(|notes| notes.fetching.since.is_some()) != waits {
            self.notes().fetching.set(now(), waits);
        }
    }

    pub(crate) fn set_trace(&mut self, id: NonZeroU128) {
        self.notes().trace_id = Some(id);
    }

    /// Records what a client has been told.
    pub(super) fn set_server_times(&mut self, times: ServerTimes) {
        self.notes().server = Some(times);
    }

    /// Settles the server's times, unless that has been done. The handler ends at `now`.
    #[cold]
    pub(crate) fn set_span(&mut self, now: Time, span: ServerSpan) {
        let notes = self.notes();
        if notes.server.is_some() {
            return;
        }
        let running = nanos_between(span.begun, now);
        let held_nanos = notes.held.nanos_at(now).min(running);
        notes.unread_nanos = span.unread_nanos;
        notes.server = Some(ServerTimes {
            weight: span.weight,
            queue_nanos: nanos_between(span.arrived, now).saturating_sub(running),
            handler_nanos: (running - held_nanos).saturating_sub(notes.fetching.nanos_at(now)),
            held_nanos,
        });
        self.is_untold = true;
    }

    /// Puts the server's times ahead of the last item of its reply. False if they do not fit.
    #[cold]
    pub(super) fn tell(&mut self, now: Time, call: CallId, packet: &mut Vec<u8>) -> bool {
        let Notes { server, held, unread_nanos, .. } = *self.notes();
        let mut times = server.unwrap_or_default();
        times.queue_nanos = times.queue_nanos.saturating_add(unread_nanos);
        times.held_nanos = held.nanos_at(now);
        let nanos = times.queue_nanos.saturating_add(times.handler_nanos + times.held_nanos);
        let is_news = times.weight > 0 || nanos >= NOTICEABLE_NANOS;
        self.is_untold = is_news && !Frame::Times { call, times }.append_to(packet);
        !self.is_untold
    }

    /// Divides the time of a call that has taken `latency` until `now`.
    ///
    /// Spans can overlap, as when a client waits for a window because its handler is slow, and a
    /// server can claim anything. So each takes what is left, the likeliest cause first.
    pub(super) fn split(
        &self,
        now: Time,
        latency: Duration,
        is_client: bool,
        is_complete: bool,
        connection: ConnectionId,
    ) -> Split {
        let Notes { held, server, trace_id, .. } = self.get().copied().unwrap_or_default();
        let mut left = saturating_nanos(latency);
        let mut take = |nanos: u64| {
            let part = nanos.min(left);
            left -= part;
            Duration::from_nanos(part)
        };
        let handler = server.map(|server| take(server.handler_nanos));
        let queue = server.map(|server| take(server.queue_nanos));
        let ServerTimes { weight, held_nanos, .. } = server.unwrap_or_default();
        let quota = take(held_nanos.saturating_add(if is_client { held.nanos_at(now) } else { 0 }));
        // A whole reply that came without times shows that they were short.
        let wire = (server.is_some() || is_complete).then(|| take(u64::MAX));
        Split { quota, wire, queue, handler, weight, trace_id, connection }
    }
}
