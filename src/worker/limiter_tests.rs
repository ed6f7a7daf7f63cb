//! The limiter in front of a model of a pool, which serves calls in order.

use std::collections::VecDeque;

use super::limiter::{Limiter, Permit, Sample};
use crate::units::Time;

/// The model's clock moves in steps of this many nanoseconds.
const STEP_NANOS: u64 = 100_000;
const MS: u64 = 10;
const SECOND: u64 = 1000 * MS;
const TIMEOUT: u64 = 100 * MS;
/// A reply must leave this long before its deadline to reach the client in time.
const ROUND_TRIP: u64 = 2 * MS;

struct Call {
    permit: Permit,
    arrived: u64,
    /// When it got its place in the pool, and when it will be done.
    work: (u64, u64),
}

#[derive(Debug, Default, PartialEq)]
struct Tally {
    in_time: u64,
    refused: u64,
}

#[derive(Default)]
struct Pool {
    places: usize,
    limiter: Limiter,
    waiting: VecDeque<Call>,
    working: Vec<Call>,
    now: u64,
    /// With one, calls arrive at random and not evenly.
    random: Option<fastrand::Rng>,
}

impl Pool {
    fn new(places: usize) -> Self {
        Self { places, ..Self::default() }
    }

    /// Offers `rate` calls a second for `length`. Each holds its place for as long as `work` says.
    fn run(&mut self, length: u64, rate: u64, mut work: impl FnMut() -> u64) -> Tally {
        let mut tally = Tally::default();
        for step in 0..length {
            tally.in_time += self.finish_calls();
            let arrivals = match &mut self.random {
                Some(random) => (0..4).filter(|_| random.u64(..4 * SECOND) < rate).count() as u64,
                None => (step + 1) * rate / SECOND - step * rate / SECOND,
            };
            for _ in 0..arrivals {
                let now = Time::from_nanos(self.now * STEP_NANOS);
                match self.limiter.acquire(now, TIMEOUT * STEP_NANOS) {
                    Some(permit) => {
                        self.waiting.push_back(Call { permit, arrived: self.now, work: (0, 0) });
                    }
                    None => tally.refused += 1,
                }
            }
            while self.working.len() < self.places
                && let Some(call) = self.waiting.pop_front()
            {
                self.working.push(Call { work: (self.now, self.now + work()), ..call });
            }
            self.now += 1;
        }
        tally
    }

    fn finish_calls(&mut self) -> u64 {
        let (now, mut in_time) = (self.now, 0);
        let has_expired = |call: &Call| now >= call.arrived + TIMEOUT;
        let mut ended: Vec<_> =
            self.working.extract_if(.., |call| has_expired(call) || now >= call.work.1).collect();
        ended.extend(self.waiting.drain(..self.waiting.partition_point(has_expired)));
        for call in ended {
            let sample = Sample {
                latency_nanos: (now - call.arrived) * STEP_NANOS,
                is_in_time: !has_expired(&call),
                delay_nanos: call.work.0.saturating_sub(call.arrived) * STEP_NANOS,
                is_to_blame: true,
            };
            self.limiter.release(Time::from_nanos(now * STEP_NANOS), &call.permit, Some(sample));
            in_time += u64::from(now + ROUND_TRIP <= call.arrived + TIMEOUT);
        }
        in_time
    }
}

#[test]
fn pools_of_any_shape_finish_most_of_their_capacity_in_time() {
    let mut random = fastrand::Rng::with_seed(1);
    for (places, work) in [(1, 5), (1, 30), (1, 60), (8, 4), (8, 20), (8, 60), (64, 10), (64, 80)] {
        let capacity = places * 1000 / work;
        for (percent, spread) in [120, 200, 1000].into_iter().flat_map(|it| [(it, 0), (it, 2)]) {
            let work_of_one = || random.u64(work * (MS - spread)..=work * (MS + spread));
            let tally =
                Pool::new(places as usize).run(8 * SECOND, capacity * percent / 100, work_of_one);
            let share = tally.in_time * 100 / (8 * capacity);
            // Work that takes most of the timeout leaves no room for a queue to keep the pool busy.
            let least = if 2 * work * MS < TIMEOUT { 80 } else { 50 };
            assert!(
                share >= least,
                "{places} of {work} ms at {percent}%, spread {spread}: {share}%"
            );
        }
    }
}

#[test]
fn nothing_is_refused_once_an_overload_has_passed() {
    let mut pool = Pool::new(8);
    assert!(pool.run(SECOND, 20_000, || 4 * MS).refused > 0);
    pool.run(TIMEOUT, 1800, || 4 * MS);
    assert_eq!(pool.run(SECOND, 1800, || 4 * MS).refused, 0);
    // With no limit left, a burst that takes nearly all of the timeout gets in.
    pool.run(TIMEOUT, 0, || 4 * MS);
    assert_eq!(pool.run(1, 190 * SECOND, || 4 * MS).refused, 0);
}

#[test]
fn a_pool_that_slows_down_or_speeds_up_is_followed() {
    let mut pool = Pool::new(8);
    for work in [4, 20, 2, 10] {
        let tally = pool.run(4 * SECOND, 5000, || work * MS);
        assert!(tally.in_time >= 4 * 8000 / work * 8 / 10, "{work} ms: {tally:?}");
    }
}

#[test]
fn calls_that_are_slow_or_hang_without_queueing_get_none_refused() {
    let mut random = fastrand::Rng::with_seed(1);
    // Just in time; some too late; a third hanging; and long polls, of which few are answered.
    for (range, hanging_percent) in [(95..96, 0), (60..130, 0), (1..5, 33), (1..100, 98)] {
        let mut pool = Pool::new(usize::MAX);
        for rate in [100, 3000, 30, 1000] {
            let work = || match random.u32(..100) < hanging_percent {
                true => SECOND,
                false => random.u64(range.clone()) * MS,
            };
            assert_eq!(pool.run(SECOND, rate, work).refused, 0, "{range:?} at {rate} a second");
        }
    }
}

#[test]
fn a_handler_that_is_often_a_little_too_slow_keeps_its_calls() {
    let mut random = fastrand::Rng::with_seed(1);
    for rate in [30, 100, 300, 2000] {
        // It has a limit to begin with, from an overload that has passed.
        let mut pool = Pool { random: Some(random.fork()), ..Pool::new(1) };
        assert!(pool.run(SECOND, 400, || 5 * MS).refused > 0);
        pool.places = usize::MAX;
        // About a quarter take more than the timeout.
        let mut work = || (0..3).map(|_| random.u64(23 * MS..40 * MS)).sum();
        pool.run(10 * SECOND, rate, &mut work);
        let tally = pool.run(10 * SECOND, rate, work);
        assert!(tally.refused <= tally.in_time / 100, "{rate} a second: {tally:?}");
    }
}

#[test]
fn a_pool_is_protected_from_calls_that_come_at_random() {
    let mut random = fastrand::Rng::with_seed(1);
    for rate in [2200, 4000, 20_000] {
        let mut pool = Pool { random: Some(random.fork()), ..Pool::new(8) };
        let tally = pool.run(4 * SECOND, rate, || random.u64(MS..=7 * MS));
        assert!(tally.in_time >= 4 * 1800, "{rate} a second: {tally:?}");
    }
}

/// A pool at `rate` calls a second that has just come out of a stall of this `length`.
fn stalled(rate: u64, length: u64) -> Pool {
    let mut pool = Pool::new(8);
    pool.run(SECOND, 1000, || 4 * MS);
    pool.places = 0;
    assert_eq!(pool.run(length, rate, || 4 * MS).refused, 0);
    pool.places = 8;
    pool
}

#[test]
fn one_stall_gets_no_call_refused() {
    for (rate, length) in [(1000, 80), (1000, 300), (1600, 150), (1600, 2000)] {
        assert_eq!(stalled(rate, length * MS).run(SECOND, rate, || 4 * MS).refused, 0);
    }
}

#[test]
fn an_overload_that_begins_during_a_stall_is_found() {
    for rate in [4000, 20_000] {
        let tally = stalled(rate, SECOND).run(3 * SECOND, rate, || 4 * MS);
        assert!(tally.in_time >= 3 * 1600, "{rate} a second: {tally:?}");
    }
}
