//! The timing wheel against a sorted set.

use std::collections::BTreeSet;

use proptest::prelude::*;

use crate::protocol::wheel::TimingWheel;
use crate::units::Time;

proptest! {
    #![proptest_config(super::seeded(200))]

    #[test]
    fn timers_expire_exactly_when_they_are_due(seed in any::<u64>(), start in any::<u64>()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut wheel, mut model) = (TimingWheel::new(), BTreeSet::new());
        let (mut times, mut now) = ([None; 50], start >> random.u32(..64));
        let scale = random.u32(1..60);
        for _ in 0..1000 {
            let (id, span) = (random.usize(..times.len()), random.u64(..) >> random.u32(scale..64));
            if let Some(time) = times[id].take() {
                wheel.remove(id);
                model.remove(&(time, id));
            } else if random.bool() {
                let choices = [now.saturating_add(span), now.saturating_sub(span), u64::MAX];
                let time = Time::from_nanos(choices[random.usize(..10).saturating_sub(7)]);
                wheel.insert(id, time);
                model.insert((time, id));
                times[id] = Some(time);
            } else {
                let next = wheel.next_timeout().filter(|&it| it < Time::NEVER && random.bool());
                now = next.map_or(now.saturating_add(span / 16), |next| next.as_nanos().max(now));
                let now = Time::from_nanos(now);
                while let Some(id) = wheel.first_due(now) {
                    wheel.remove(id);
                    let time = times[id].take().unwrap();
                    prop_assert!(time <= now && model.remove(&(time, id)));
                }
                prop_assert!(wheel.next_timeout().is_none_or(|next| next > now));
            }
            let first = model.first().map(|&(time, _)| time);
            prop_assert!(wheel.next_timeout() <= first);
            prop_assert_eq!(wheel.next_timeout().is_some(), first.is_some());
        }
    }
}
