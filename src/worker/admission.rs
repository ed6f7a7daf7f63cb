//! Refuses the calls that an overloaded server would answer too late.
//!
//! It follows each call that has a deadline from its arrival until its reply begins, and tells a
//! [`Limiter`] how that went. Each method has a limiter for each class of timeout, so that neither a
//! slow method nor a client with hopeless deadlines gets other calls refused.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use slab::Slab;
use tonic::Code;

use super::ids::CallHandle;
use super::limiter::{Limiter, Permit, Sample};
use super::route::Route;
use crate::protocol::{CallKey, ResetCause, ServerSpan};
use crate::units::Time;

/// Clients choose the paths and the timeouts. Calls that would need more limiters are let in.
const MAX_LIMITERS: usize = 4096;
/// A limiter that has had no call for this long is dropped.
const KEPT_FOR: Duration = Duration::from_secs(60);
/// Room for this many calls on each transport is kept when a burst is over.
const KEPT_CALLS: usize = 256;

/// The hash of a method's path, and a class of timeouts.
type LimiterKey = (u64, u32);

#[derive(Debug, Default)]
pub(super) struct Admission {
    limiters: Slab<Entry>,
    by_key: HashMap<LimiterKey, usize>,
    /// By the index of the transport, and then by that of the call.
    calls: Vec<Vec<Option<Tracked>>>,
    /// The calls among those whose handlers have not started.
    queued: u32,
}

#[derive(Debug)]
struct Entry {
    key: LimiterKey,
    limiter: Limiter,
    used_at: Time,
}

/// A call that holds a permit.
#[derive(Clone, Copy, Debug)]
struct Tracked {
    key: CallKey,
    permit: Permit,
    limiter: u32,
    /// The length of the queue before the handlers when it had joined that.
    queue_length: u32,
    is_queued: bool,
    /// When its handler got to the end of its first wait, if that has been seen.
    moved_at: Time,
}

impl Admission {
    /// Returns whether a call that has just arrived is let in.
    #[inline]
    pub(super) fn on_arrival(
        &mut self,
        now: Time,
        call: CallHandle,
        route: &Route,
        deadline: Time,
    ) -> bool {
        let timeout_nanos = deadline.nanos_since(now).max(1);
        let key = (route.path_hash, timeout_class(timeout_nanos));
        let hint = route.limiter_hint.load(Ordering::Relaxed) as usize;
        let is_hinted = self.limiters.get(hint).is_some_and(|entry| entry.key == key);
        let Some(index) = is_hinted.then_some(hint).or_else(|| self.look_up(key, route)) else {
            return true;
        };
        let entry = &mut self.limiters[index];
        entry.used_at = now;
        let Some(permit) = entry.limiter.acquire(now, timeout_nanos) else { return false };
        self.queued += 1;
        let tracked = Tracked {
            key: call.key,
            permit,
            limiter: index as u32,
            queue_length: self.queued,
            is_queued: true,
            moved_at: Time::ZERO,
        };
        match self.slot(call) {
            Some(slot @ None) => *slot = Some(tracked),
            _ => self.make_slot(call, tracked),
        }
        true
    }

    #[cold]
    fn look_up(&mut self, key: LimiterKey, route: &Route) -> Option<usize> {
        let index = match self.by_key.get(&key) {
            Some(&index) => index,
            None if self.limiters.len() >= MAX_LIMITERS => return None,
            None => {
                let entry = Entry { key, limiter: Limiter::default(), used_at: Time::ZERO };
                *self.by_key.entry(key).or_insert(self.limiters.insert(entry))
            }
        };
        route.limiter_hint.store(index as u32, Ordering::Relaxed);
        Some(index)
    }

    #[inline]
    fn slot(&mut self, call: CallHandle) -> Option<&mut Option<Tracked>> {
        self.calls.get_mut(call.transport.0)?.get_mut(call.key.index())
    }

    /// The slot may be missing, or be held by a call that was detached and so has ended unreported.
    #[cold]
    fn make_slot(&mut self, call: CallHandle, tracked: Tracked) {
        self.forget(call);
        self.calls.resize_with(self.calls.len().max(call.transport.0 + 1), Vec::new);
        let slots = &mut self.calls[call.transport.0];
        slots.resize(slots.len().max(call.key.index() + 1), None);
        slots[call.key.index()] = Some(tracked);
    }

    /// Says whether a call's handler may start, and if so whether [`on_progress`](Self::on_progress)
    /// should follow.
    #[inline]
    pub(super) fn on_start(
        &mut self,
        now: Time,
        call: CallHandle,
        arrived: Time,
    ) -> Result<bool, ResetCause> {
        let Some(Some(tracked)) = self.slot(call) else { return Ok(false) };
        let Tracked { permit, limiter, is_queued, .. } = *tracked;
        tracked.is_queued = false;
        self.queued -= u32::from(is_queued);
        let limiter = &self.limiters[limiter as usize].limiter;
        if limiter.is_stale(&permit, now.nanos_since(arrived)) {
            self.forget(call);
            return Err(ResetCause::Late);
        }
        Ok(limiter.is_missing())
    }

    /// A call's handler has got to the end of its first wait.
    pub(super) fn on_progress(&mut self, now: Time, call: CallHandle) {
        if let Some(Some(tracked)) = self.slot(call)
            && tracked.key == call.key
        {
            tracked.moved_at = now;
        }
    }

    /// A call's reply has begun, or the call has ended with `outcome`. Only the first report counts.
    #[inline]
    pub(super) fn on_outcome(
        &mut self,
        now: Time,
        call: CallHandle,
        span: &ServerSpan,
        outcome: Option<Code>,
    ) {
        if let Some(tracked) = self.take(call) {
            let limiter = &mut self.limiters[tracked.limiter as usize].limiter;
            limiter.release(now, &tracked.permit, sample(now, &tracked, span, outcome));
        }
    }

    /// Stops following a call, and learns nothing from it.
    pub(super) fn forget(&mut self, call: CallHandle) {
        if let Some(Tracked { permit, limiter, .. }) = self.take(call) {
            self.limiters[limiter as usize].limiter.release(Time::ZERO, &permit, None);
        }
    }

    #[inline]
    fn take(&mut self, call: CallHandle) -> Option<Tracked> {
        let tracked = self.slot(call)?.take()?;
        self.queued -= u32::from(tracked.is_queued);
        Some(tracked)
    }

    /// Frees what is no longer used.
    pub(super) fn on_tick(&mut self, now: Time) {
        let mut is_idle = true;
        self.limiters.retain(|_, entry| {
            is_idle &= entry.limiter.is_idle();
            let is_unused = entry.limiter.is_idle() && now >= entry.used_at + KEPT_FOR;
            if is_unused {
                self.by_key.remove(&entry.key);
            }
            !is_unused
        });
        if is_idle {
            for slots in &mut self.calls {
                slots.truncate(KEPT_CALLS);
                slots.shrink_to(KEPT_CALLS);
            }
        }
    }
}

/// There are four classes for each doubling of the timeout.
#[inline]
fn timeout_class(nanos: u64) -> u32 {
    let shift = nanos.ilog2().saturating_sub(2);
    4 * shift + (nanos >> shift) as u32
}

#[inline]
fn sample(
    now: Time,
    tracked: &Tracked,
    span: &ServerSpan,
    outcome: Option<Code>,
) -> Option<Sample> {
    let (latency_nanos, timeout) = (now.nanos_since(span.arrived), tracked.permit.timeout_nanos);
    let is_in_time = match outcome {
        Some(Code::Ok) => latency_nanos < timeout,
        // A deadline can show as a cancellation, or as the error of a call that the handler made.
        _ if latency_nanos >= timeout - timeout / 8 => false,
        None | Some(Code::Cancelled | Code::Aborted | Code::Unavailable) => return None,
        Some(_) => true,
    };
    let running = now.nanos_since(span.begun);
    let started = if span.begun == Time::NEVER { Time::ZERO } else { span.begun };
    Some(Sample {
        latency_nanos,
        is_in_time,
        delay_nanos: started.max(tracked.moved_at).nanos_since(span.arrived),
        // Its handler has taken at least half as long as the average call ahead of it in the queue.
        is_to_blame: running.saturating_mul(2 * u64::from(tracked.queue_length))
            >= latency_nanos.saturating_sub(running),
    })
}
