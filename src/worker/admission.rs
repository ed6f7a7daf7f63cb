//! Refuses the calls that an overloaded server would start too late.
//!
//! A queue that is served in order to the last moment finishes every call just after its deadline.
//! So a call that has spent half of its time waiting is refused, but only while the queue holds
//! more work than fits in the other half. After a single stall it does not, and every call runs.

use crate::protocol::ResetCause;
use crate::units::Time;

/// The pace of the queue is averaged over about this many starts.
const REMEMBERED_STARTS: u64 = 64;
/// Fewer than this show no pace: the first calls of a cold server are all slow.
const TELLING_STARTS: u64 = 8;

#[derive(Debug, Default)]
pub(super) struct Admission {
    /// Calls whose handlers have not been polled yet, here or in the runtime's queues.
    waiting: u64,
    /// When a handler last started with other calls waiting. `None` once the queue has emptied.
    last_start: Option<Time>,
    gaps: Gaps,
}

/// The times between starts, in nanoseconds, since the queue was last empty.
#[derive(Debug, Default)]
struct Gaps {
    count: u64,
    sum: u64,
    longest: u64,
}

impl Gaps {
    #[inline]
    fn add(&mut self, gap: u64) {
        if self.count > REMEMBERED_STARTS {
            *self = Self { count: self.count / 2, sum: (self.sum - self.longest) / 2, longest: 0 };
        }
        *self = Self { count: self.count + 1, sum: self.sum + gap, longest: self.longest.max(gap) };
    }

    /// The mean without the longest, which may have been a stall.
    fn typical(&self) -> u64 {
        if self.count < TELLING_STARTS { 0 } else { (self.sum - self.longest) / (self.count - 1) }
    }
}

impl Admission {
    #[inline]
    pub(super) fn on_arrival(&mut self) {
        self.waiting += 1;
    }

    /// Takes a call off the queue without running it.
    #[inline]
    pub(super) fn on_leave(&mut self) {
        self.waiting -= 1;
        if self.waiting == 0 {
            *self = Self::default();
        }
    }

    /// Takes a call off the queue, and says whether its handler may start.
    #[inline]
    pub(super) fn start(
        &mut self,
        now: Time,
        arrived: Time,
        deadline: Option<Time>,
    ) -> Result<(), ResetCause> {
        let verdict = deadline.map_or(Ok(()), |deadline| {
            let (waited, left) = (now.nanos_since(arrived), deadline.nanos_since(now));
            if waited < left { Ok(()) } else { self.judge_late_call(left) }
        });
        if verdict.is_ok()
            && let Some(last) = self.last_start.replace(now)
        {
            self.gaps.add(now.nanos_since(last));
        }
        self.on_leave();
        verdict
    }

    #[cold]
    fn judge_late_call(&self, nanos_left: u64) -> Result<(), ResetCause> {
        match nanos_left {
            0 => Err(ResetCause::DeadlineExceeded),
            _ if self.waiting.saturating_mul(self.gaps.typical()) > nanos_left => {
                Err(ResetCause::Late)
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const MS: u64 = 1_000_000;
    const TIMEOUT: u64 = 100 * MS;

    /// Serves calls that arrive at these times, and counts those that end in time and those refused.
    fn serve(arrivals: impl Iterator<Item = u64>, work: impl Fn(usize) -> u64) -> (usize, usize) {
        let (mut admission, mut arrivals) = (Admission::default(), arrivals.peekable());
        let (mut queue, mut now, mut started) = (VecDeque::new(), 0, 0);
        let (mut in_time, mut refused) = (0, 0);
        loop {
            while let Some(arrived) = arrivals.next_if(|&at| at <= now || queue.is_empty()) {
                admission.on_arrival();
                queue.push_back(arrived);
                now = now.max(arrived);
            }
            let Some(arrived) = queue.pop_front() else { return (in_time, refused) };
            let [at, deadline] = [arrived, arrived + TIMEOUT].map(Time::from_nanos);
            if admission.start(Time::from_nanos(now), at, Some(deadline)).is_ok() {
                (now, started) = (now + work(started), started + 1);
                in_time += usize::from(now <= arrived + TIMEOUT);
            } else {
                refused += 1;
            }
        }
    }

    #[test]
    fn one_stall_refuses_nothing() {
        let stalls_once = |call| if call == 3 { 80 * MS } else { MS / 100 };
        assert_eq!(serve(std::iter::repeat_n(0, 1000), stalls_once), (1000, 0));
    }

    #[test]
    fn a_few_slow_calls_refuse_nothing() {
        assert_eq!(serve(std::iter::repeat_n(0, 4), |_| 30 * MS), (3, 0));
    }

    #[test]
    fn an_overloaded_server_still_finishes_its_capacity_in_time() {
        // Each second has room for 200 calls of 5 ms.
        for offered in [240, 400, 2000] {
            let arrivals = (0..10 * offered).map(|call| call * 1000 * MS / offered);
            let (in_time, refused) = serve(arrivals, |_| 5 * MS);
            assert!(in_time >= 1980 && refused > 0, "{offered} a second: {in_time} in time");
        }
    }
}
