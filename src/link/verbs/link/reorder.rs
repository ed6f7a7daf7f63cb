//! Puts the packets of one lane, which have come by several paths, back in their order.

use std::collections::HashMap;

/// A sender repeats at most a send queue for each path that fails, and none has over 512 entries.
const MAX_REPEATS: u32 = 4096;

#[derive(Default)]
pub(super) struct Reorder {
    next: u32,
    /// Copies of the packets that have come early, by number.
    early: HashMap<u32, Vec<u8>>,
    repeats: u32,
}

impl Reorder {
    /// How many packets it holds.
    pub(super) fn len(&self) -> usize {
        self.early.len()
    }

    /// Repeats take receive slots, and no quota counts them.
    pub(super) fn has_too_many_repeats(&self) -> bool {
        self.repeats > MAX_REPEATS
    }

    /// Delivers whatever a packet brings into order. One that has come before is dropped, since a
    /// sender repeats all that it is unsure of when a path fails.
    pub(super) fn accept(&mut self, number: u32, packet: &[u8], mut deliver: impl FnMut(&[u8])) {
        match number.wrapping_sub(self.next).cast_signed() {
            ..0 => self.repeats += 1,
            1.. => self.repeats += u32::from(self.early.insert(number, packet.into()).is_some()),
            0 => {
                deliver(packet);
                self.next = self.next.wrapping_add(1);
                while let Some(packet) = self.early.remove(&self.next) {
                    deliver(&packet);
                    self.next = self.next.wrapping_add(1);
                }
            }
        }
    }
}

#[test]
fn each_packet_is_delivered_once_and_in_order_whatever_is_repeated_or_overtaken() {
    for seed in 0..50 {
        let first = u32::MAX - 20;
        let numbers: Vec<u32> = (0..60).map(|it| first.wrapping_add(it)).collect();
        let mut arrivals = [&numbers[..], &numbers[10..40]].concat();
        fastrand::Rng::with_seed(seed).shuffle(&mut arrivals);
        let (mut order, mut delivered) =
            (Reorder { next: first, ..Reorder::default() }, Vec::new());
        for number in arrivals {
            order.accept(number, &number.to_le_bytes(), |packet| delivered.push(packet.to_vec()));
        }
        assert!(delivered.into_iter().eq(numbers.iter().map(|it| it.to_le_bytes())), "seed {seed}");
        assert_eq!((order.len(), order.repeats), (0, 30));
    }
}
