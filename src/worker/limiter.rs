//! An adaptive concurrency limit, for the calls of one method that have about the same timeout.
//!
//! A queue that is served in order and is too long finishes every call just after its deadline. It
//! may stand before the handlers or, unseen, inside them. Either way, a call's latency follows its
//! *position*: the number of calls that were waiting for a reply when it arrived, itself included.
//!
//! There is no limit until calls miss their deadlines because of such a queue. Misses alone do not
//! show that: a stall, a hung backend and a long poll all have them, and refusing calls would help
//! none of those. So a miss counts only if all of this is true:
//!
//! - No call that arrived later has been answered promptly.
//! - Its position was above that of the last call that was.
//! - While it waited, the queue was seen to move: calls were answered slowly and in order, or
//!   handlers kept getting to their work with too little time left.
//!
//! The limit then starts below the position that was last answered in time. It grows, slowly at first
//! and then faster, as a TCP window does under CUBIC (RFC 9438), and is cut when replies come close
//! to their deadlines again. It is lifted once it has stopped refusing calls.

use crate::units::Time;

/// Each miss adds this many strikes.
const STRIKES_PER_MISS: u32 = 4;
/// Under a queue that is too long nearly all calls miss, while a handler that is merely slow has only
/// some do so. So a cut needs two misses in three, until a cut has been seen to help.
const IN_DOUBT: Strikes = Strikes { per_cut: 8 * STRIKES_PER_MISS, off_per_reply: 8 };
/// From then on one in five is enough.
const ONCE_HELPED: Strikes = Strikes { per_cut: 4 * STRIKES_PER_MISS, off_per_reply: 1 };
/// A cut has helped once a limit's worth of calls in a row have been well in time, and at least this many.
const LEAST_CLEAN_RUN: u32 = 16;
/// A cut leaves this share of the limit.
const CUT: f64 = 0.75;
/// The limit grows by one with each reply for as long as latency would stay below this share of the
/// timeout.
const SAFE_LATENCY: f64 = 0.7;
/// Beyond that, a reply adds the square of the timeouts that have passed since the last cut, over
/// this. A cut is then made good after about 25 timeouts, and a thousandfold one after about 70.
const GROWTH_DIVISOR: f64 = 18_000.0;
/// The limit is lifted once it has refused nothing for this many timeouts.
const QUIET_TIMEOUTS: u64 = 8;

/// How many strikes bring a cut, and how many a slow reply that is in time takes off.
struct Strikes {
    per_cut: u32,
    off_per_reply: u32,
}

/// What a call carries from its arrival until its reply begins.
#[derive(Clone, Copy, Debug)]
pub(super) struct Permit {
    pub(super) timeout_nanos: u64,
    /// Counts the calls that have been let in, up to this one.
    ordinal: u64,
    position: u32,
    /// How many replies there had been when it arrived, wrapping.
    replies_before: u32,
}

/// How a call has ended, or has had its reply begin.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub(super) latency_nanos: u64,
    pub(super) is_in_time: bool,
    /// How long its handler took to get to its work, or zero if it was not seen to.
    pub(super) delay_nanos: u64,
    /// Its wait was for work like its own, and not for much costlier calls of other methods.
    pub(super) is_to_blame: bool,
}

#[derive(Debug)]
struct Limit {
    calls: f64,
    cut_at: Time,
    /// The ordinal of the last call before the latest cut.
    cut_after: u64,
    refused_at: Time,
    /// How many calls in a row have been well in time.
    clean_run: u32,
    has_helped: bool,
}

#[derive(Debug, Default)]
pub(super) struct Limiter {
    limit: Option<Limit>,
    /// Calls that hold a permit.
    open: u32,
    /// The ordinal of the latest call.
    arrivals: u64,
    replies: u32,
    /// The latency of a call that does not queue: that of the last to be alone, or any less since.
    base_nanos: u64,
    /// The ordinal and the position of the latest call that has been answered promptly.
    prompt: (u64, u32),
    last_answered_position: u32,
    /// Calls up to this ordinal have waited while the queue was seen to move.
    queued_through: u64,
    /// A call has missed its deadline, and none has been answered promptly since.
    is_missing: bool,
    /// When the first of those was missed by a handler that had started late.
    late_since: Option<Time>,
    strikes: u32,
}

impl Limiter {
    /// Lets a call in, unless the limit has been reached.
    #[inline]
    pub(super) fn acquire(&mut self, now: Time, timeout_nanos: u64) -> Option<Permit> {
        if let Some(limit) = &mut self.limit {
            if now.nanos_since(limit.refused_at) / QUIET_TIMEOUTS > timeout_nanos {
                self.limit = None;
            } else if self.open >= limit.calls as u32 {
                limit.refused_at = now;
                return None;
            }
        }
        (self.open, self.arrivals) = (self.open + 1, self.arrivals + 1);
        let (ordinal, position, replies_before) = (self.arrivals, self.open, self.replies);
        Some(Permit { timeout_nanos, ordinal, position, replies_before })
    }

    /// Whether a call is left from before a cut, and has waited too long to be worth starting.
    #[inline]
    pub(super) fn is_stale(&self, permit: &Permit, waited_nanos: u64) -> bool {
        self.limit.as_ref().is_some_and(|limit| {
            permit.ordinal <= limit.cut_after && waited_nanos > permit.timeout_nanos / 4 * 3
        })
    }

    /// Whether it is worth the cost to find out which handlers start late.
    #[inline]
    pub(super) fn is_missing(&self) -> bool {
        self.is_missing
    }

    pub(super) fn is_idle(&self) -> bool {
        self.open == 0
    }

    /// Takes a permit back. A call that was cancelled or refused has no sample.
    #[inline]
    pub(super) fn release(&mut self, now: Time, permit: &Permit, sample: Option<Sample>) {
        self.open -= 1;
        match sample {
            Some(sample) if sample.is_in_time => self.on_reply(now, permit, sample),
            Some(sample) => self.on_miss(now, permit, sample),
            None => {}
        }
    }

    /// How long a call can queue, and still be answered in time.
    #[inline]
    fn slack_nanos(&self, permit: &Permit) -> u64 {
        permit.timeout_nanos.saturating_sub(self.base_nanos)
    }

    #[inline]
    fn on_reply(&mut self, now: Time, permit: &Permit, sample: Sample) {
        let (&Permit { ordinal, position, .. }, latency) = (permit, sample.latency_nanos);
        if position == 1 || self.last_answered_position == 0 || latency < self.base_nanos {
            self.base_nanos = latency;
        }
        (self.replies, self.last_answered_position) = (self.replies.wrapping_add(1), position);
        let waited = latency - self.base_nanos;
        let slack = self.slack_nanos(permit);
        let is_close = self.limit.is_some() && waited > slack / 8 * 7;
        if waited > slack / 2 {
            let is_in_order = self.replies.wrapping_sub(permit.replies_before) >= position / 2;
            if sample.is_to_blame && is_in_order && position > self.prompt.1 {
                self.queued_through = self.arrivals;
            }
            if !is_close {
                self.strikes = self.strikes.saturating_sub(self.rule().off_per_reply);
            }
        } else if ordinal > self.prompt.0 {
            self.prompt = (ordinal, position);
            (self.is_missing, self.late_since, self.strikes) = (false, None, 0);
        }
        if self.limit.is_some() {
            self.adjust_limit(now, permit, latency, is_close);
        }
    }

    /// A reply that `is_close` to its deadline counts as a miss. That brings the next cut before calls
    /// are lost, and allows for the reply's way to its client.
    #[cold]
    fn adjust_limit(&mut self, now: Time, permit: &Permit, latency_nanos: u64, is_close: bool) {
        let Some(limit) = self.limit.as_mut().filter(|it| permit.ordinal > it.cut_after) else {
            return;
        };
        let timeout = permit.timeout_nanos as f64;
        if is_close {
            return self.strike(now, permit);
        }
        limit.clean_run = limit.clean_run.saturating_add(1);
        limit.has_helped |= limit.clean_run >= LEAST_CLEAN_RUN.max(limit.calls as u32);
        if f64::from(permit.position) * timeout * SAFE_LATENCY
            > (limit.calls + 1.0) * latency_nanos as f64
        {
            limit.calls += 1.0;
        } else {
            let timeouts = now.nanos_since(limit.cut_at) as f64 / timeout;
            limit.calls += (timeouts * timeouts / GROWTH_DIVISOR).min(1.0);
        }
    }

    #[cold]
    fn on_miss(&mut self, now: Time, permit: &Permit, sample: Sample) {
        self.is_missing |= permit.ordinal > self.prompt.0;
        // At the end of a stall a few handlers start late too, but not for as long as a timeout.
        if sample.delay_nanos > self.slack_nanos(permit) / 2
            && sample.is_to_blame
            && now.nanos_since(*self.late_since.get_or_insert(now)) >= permit.timeout_nanos
        {
            self.queued_through = self.arrivals;
        }
        let counts = match &self.limit {
            Some(limit) => permit.ordinal > limit.cut_after,
            None => {
                let has_piled_up = permit.position >= self.prompt.1 + self.prompt.1 / 8;
                has_piled_up && permit.ordinal <= self.queued_through
            }
        };
        if counts {
            self.strike(now, permit);
        }
    }

    fn rule(&self) -> Strikes {
        if self.limit.as_ref().is_some_and(|it| it.has_helped) { ONCE_HELPED } else { IN_DOUBT }
    }

    fn strike(&mut self, now: Time, permit: &Permit) {
        if let Some(limit) = &mut self.limit {
            limit.clean_run = 0;
        }
        if permit.ordinal < self.prompt.0 {
            return;
        }
        self.strikes += STRIKES_PER_MISS;
        if self.strikes >= self.rule().per_cut {
            let calls = match &self.limit {
                Some(limit) => CUT * limit.calls.min(permit.position.into()),
                None => (CUT * f64::from(self.last_answered_position)).max(self.prompt.1.into()),
            };
            // If the last cut has not helped, the handler itself may have become slower.
            if self.limit.as_ref().is_some_and(|limit| !limit.has_helped) {
                self.base_nanos = u64::MAX;
            }
            let (calls, cut_after) = (calls.max(1.0), self.arrivals);
            let (clean_run, has_helped) = (0, false);
            self.limit = Some(Limit {
                calls,
                cut_at: now,
                cut_after,
                refused_at: now,
                clean_run,
                has_helped,
            });
            self.strikes = 0;
        }
    }
}
