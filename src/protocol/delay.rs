//! Measures a connection's base round trip, and how long the peer's packets queue on their way here.
//!
//! A round trip includes the time that each host took to notice a packet, which can be far longer
//! than any switch's queue. So the two ways are timed apart. A stamp says when a packet left the
//! peer, by the peer's clock. The way out is taken at the least that it has lately shown, which
//! leaves out the peer's waking and the queues in that direction. The clocks' offset is in both
//! ways with opposite signs, so their sum is a round trip again. What that exceeds the base by, had
//! the packet arrived as early as it could have, it must have spent in queues.
//!
//! The base is the least round trip. A path that has become longer looks just like a queue that never
//! empties, so a higher base is only ever on trial. If it was a queue, those who share it now make it
//! longer still, and the base goes back.

use std::time::Duration;

use super::io::Arrived;
use super::offset::{DRIFT_DIVISOR, LeastOffset};
use super::wire::{Echo, Stamp};
use crate::congestion::Path;
use crate::units::Time;

/// The base is reviewed after this long and this many round trips. A review that has needlessly held
/// the peer back, or a trial that has failed, doubles the time up to a limit.
const FIRST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(16);
/// One that is on trial is reviewed this often, or in 32 round trips.
const TRIAL_PERIOD: Duration = Duration::from_millis(100);
const LEAST_SAMPLES: u32 = 16;

#[derive(Debug)]
pub(super) struct PathDelay {
    base_rtt: Option<Duration>,
    /// What the base goes back to. The two differ only during a trial.
    least_rtt: Duration,
    period: Duration,
    /// The least time that a packet has lately taken to the peer, with the offset of the peer's clock.
    way_out: Option<LeastOffset>,
    review: Review,
}

/// Looks for a path that has become longer.
#[derive(Debug)]
struct Review {
    due: Time,
    samples: u32,
    least_rtt: Duration,
    /// The peer is held back until the review is due, in case its own packets are the delay.
    is_draining: bool,
}

impl Review {
    fn new(now: Time, period: Duration) -> Self {
        Self { due: now + period, samples: 0, least_rtt: Duration::MAX, is_draining: false }
    }
}

impl PathDelay {
    pub(super) fn new() -> Self {
        let (least_rtt, period) = (Duration::MAX, FIRST_PERIOD);
        Self {
            base_rtt: None,
            least_rtt,
            period,
            way_out: None,
            review: Review::new(Time::ZERO, period),
        }
    }

    /// The round trip when nothing is queued.
    #[inline]
    pub(super) fn base_rtt(&self) -> Option<Duration> {
        self.base_rtt
    }

    /// Whether the peer should have only one packet on its way on each lane.
    #[inline]
    pub(super) fn is_draining(&self, now: Time) -> bool {
        self.review.is_draining && now < self.review.due
    }

    /// Takes an answer that was `on_line` for a time and had arrived by `now`, and returns its round trip.
    pub(super) fn on_echo(
        &mut self,
        now: Time,
        echo: Echo,
        on_line: Duration,
        path: &Path,
    ) -> Option<Duration> {
        let rtt = echo.asked.age(now).checked_sub(echo.hold)?;
        // The hold is by the peer's clock, and can be long. Its error must not shorten the base.
        self.on_round_trip(now, rtt.saturating_sub(on_line) + echo.hold / DRIFT_DIVISOR, path);
        let sample = echo.answered.earlier_by(echo.hold.as_nanos() as u32).nanos_after(echo.asked);
        let then = now.earlier_by(echo.hold.as_nanos() as u64);
        self.way_out.get_or_insert(LeastOffset::new(then, sample)).update(then, sample);
        Some(rtt)
    }

    /// Takes a round trip that has ended by `now`, less the time for which its data was on the line.
    pub(super) fn on_round_trip(&mut self, now: Time, rtt: Duration, path: &Path) {
        if self.base_rtt.is_none() {
            self.review = Review::new(now, self.period);
        }
        let base_rtt = *self.base_rtt.insert(self.base_rtt.unwrap_or(rtt).min(rtt));
        self.least_rtt = self.least_rtt.min(rtt);
        let review = &mut self.review;
        review.samples = review.samples.saturating_add(1);
        review.least_rtt = review.least_rtt.min(rtt);
        if now < review.due || review.samples < LEAST_SAMPLES {
            return;
        }
        let is_longer = review.least_rtt > base_rtt + path.tolerance(self.least_rtt);
        if is_longer && !review.is_draining {
            // One round trip empties the path, and the next is timed.
            (review.is_draining, review.due) = (true, now + 2 * rtt);
        } else {
            self.conclude_review(now, base_rtt, is_longer);
        }
    }

    #[cold]
    fn conclude_review(&mut self, now: Time, base_rtt: Duration, is_longer: bool) {
        let (was_on_trial, later) =
            (base_rtt > self.least_rtt, LONGEST_PERIOD.min(2 * self.period));
        let (base_rtt, period) = match (was_on_trial, is_longer) {
            (false, false) if self.review.is_draining => (base_rtt, later),
            (false, false) => (base_rtt, FIRST_PERIOD),
            (false, true) => (self.review.least_rtt, self.period),
            (true, false) => (base_rtt, self.period),
            (true, true) => (self.least_rtt, later),
        };
        (self.base_rtt, self.period) = (Some(base_rtt), period);
        self.way_out.take_if(|_| is_longer && !was_on_trial);
        let is_on_trial = base_rtt > self.least_rtt;
        self.review =
            Review::new(now, if is_on_trial { TRIAL_PERIOD.max(32 * base_rtt) } else { period });
    }

    /// How long a packet that left the peer at `stamp` is known to have queued.
    pub(super) fn queueing(
        &self,
        stamp: Stamp,
        arrived: Arrived,
        on_line: Duration,
    ) -> Option<Duration> {
        let way_out = self.way_out?;
        let rtt = Stamp::at(arrived.latest).nanos_after(stamp.earlier_by(way_out.nanos()));
        let rtt = Duration::from_nanos(rtt.cast_signed().max(0).cast_unsigned().into());
        let drift = Duration::from_nanos(way_out.drift_nanos(arrived.latest));
        self.queueing_within(rtt.saturating_sub(drift), arrived, on_line)
    }

    /// The same for a round trip that lasted until `arrived.latest`, and in which no peer had to wake.
    pub(super) fn queueing_within(
        &self,
        rtt: Duration,
        arrived: Arrived,
        on_line: Duration,
    ) -> Option<Duration> {
        let unread = arrived.latest.since(arrived.earliest);
        Some(rtt.saturating_sub(self.base_rtt? + on_line + unread))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Rate;

    const MICROSECOND: Duration = Duration::from_micros(1);

    /// A path of 2 µs each way, to a peer whose clock has another origin and another rate.
    struct Exchange {
        delay: PathDelay,
        now: Time,
        drift_ppm: i64,
        hold: Duration,
    }

    impl Exchange {
        fn new(drift_ppm: i64) -> Self {
            let mut exchange =
                Self { delay: PathDelay::new(), now: Time::ZERO, drift_ppm, hold: 7 * MICROSECOND };
            exchange.run(0, 0, 0);
            exchange
        }

        fn base_micros(&self) -> u128 {
            self.delay.base_rtt().unwrap().as_micros()
        }

        /// The queueing in microseconds that is measured with these extra delays, in microseconds too.
        fn run(&mut self, out: u32, back: u32, unread: u32) -> u128 {
            self.now += 100 * MICROSECOND;
            let (asked, hold) = (Stamp::at(self.now), self.hold);
            let left = self.now + (2 + out) * MICROSECOND + hold;
            let drift = left.as_nanos() as i64 * self.drift_ppm / 1_000_000;
            let peer_nanos = (left.as_nanos() + 3_000_000_000).saturating_add_signed(drift);
            let answered = Stamp::at(Time::from_nanos(peer_nanos));
            let hold = hold.mul_f64(1.0 + self.drift_ppm as f64 / 1e6);
            let earliest = left + (2 + back) * MICROSECOND;
            self.now = earliest + unread * MICROSECOND;
            let path = Path::of_port(Rate::from_gbps(100.0), 4096);
            self.delay.on_echo(self.now, Echo { asked, hold, answered }, Duration::ZERO, &path);
            let arrived = Arrived { earliest, latest: self.now };
            let queueing = self.delay.queueing(answered, arrived, Duration::ZERO).unwrap();
            (queueing + MICROSECOND / 2).as_micros()
        }
    }

    #[test]
    fn only_the_queue_on_the_way_here_counts() {
        let mut exchange = Exchange::new(0);
        assert_eq!(exchange.run(0, 30, 0), 30);
        assert_eq!(exchange.run(90, 0, 0), 0, "the peer woke late");
        assert_eq!(exchange.run(0, 0, 90), 0, "this host did");
        assert_eq!(exchange.run(90, 30, 90), 30);
    }

    #[test]
    fn clocks_that_drift_and_wrap_neither_hide_a_standing_queue_nor_make_one_up() {
        for drift_ppm in [-400, 0, 400] {
            let mut exchange = Exchange::new(drift_ppm);
            for round in 0..100_000 {
                let waking = if round % 5 == 0 { 0 } else { 40 };
                assert!((4..=5).contains(&exchange.run(waking, 4, 0)), "{drift_ppm} ppm, {round}");
            }
            assert_eq!(exchange.base_micros(), 4);
        }
    }

    #[test]
    fn an_answer_that_was_long_held_spoils_neither_figure() {
        for drift_ppm in [-400, 400] {
            let mut exchange = Exchange::new(drift_ppm);
            exchange.hold = Duration::from_millis(500);
            assert_eq!((exchange.run(0, 0, 0), exchange.base_micros()), (0, 4), "{drift_ppm} ppm");
        }
    }

    #[test]
    fn the_base_follows_a_path_that_grows_and_shrinks() {
        let mut exchange = Exchange::new(0);
        assert_eq!(exchange.run(50, 50, 0), 50);
        while exchange.now < Time::ZERO + 3 * FIRST_PERIOD {
            exchange.run(50, 50, 0);
        }
        assert_eq!(exchange.base_micros(), 104);
        assert_eq!((exchange.run(50, 50, 0), exchange.run(50, 70, 0)), (0, 20));
        exchange.run(0, 0, 0);
        assert_eq!(exchange.run(0, 20, 0), 20);
    }

    #[test]
    fn a_queue_that_grows_with_the_base_does_not_carry_it_away() {
        let (mut exchange, mut rounds, mut rounds_on_trial) = (Exchange::new(0), 0, 0);
        while exchange.now < Time::ZERO + 2 * LONGEST_PERIOD {
            // Others keep it 20 µs above their base, which they have found in the same way.
            let queue = exchange.base_micros() as u32 + 20 - 4;
            exchange.run(0, queue, 0);
            assert!(exchange.base_micros() <= 24);
            (rounds, rounds_on_trial) = (rounds + 1, rounds_on_trial + u32::from(queue > 20));
        }
        assert!(rounds_on_trial < rounds / 50, "{rounds_on_trial} of {rounds}");
    }

    #[test]
    fn a_queue_of_the_peers_own_making_never_becomes_the_base() {
        let (mut exchange, mut drains) = (Exchange::new(0), 0);
        while exchange.now < Time::ZERO + 2 * LONGEST_PERIOD {
            let is_draining = exchange.delay.is_draining(exchange.now);
            exchange.run(0, if is_draining { 0 } else { 20_000 }, 0);
            drains += u32::from(is_draining && !exchange.delay.is_draining(exchange.now));
        }
        assert_eq!(exchange.base_micros(), 4);
        assert!((1..=5).contains(&drains), "{drains}");
    }
}
