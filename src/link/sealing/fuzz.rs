//! Fuzzes the opening of packets: each lane yields what was sent, in order, until it is touched.

use std::collections::VecDeque;

use aws_lc_rs::aead::{AES_128_GCM, AES_256_GCM, CHACHA20_POLY1305};

use super::Seal;
use crate::fuzzing::Input;
use crate::link::BULK_HEAD_BYTES;
use crate::units::Lane;

pub(crate) fn sealed_packets(mut input: Input<'_>) {
    let algorithm = input.pick(&[&AES_128_GCM, &AES_256_GCM, &CHACHA20_POLY1305]);
    let (up, down) = ([[1; 32], [2; 32]], [[3; 32], [4; 32]]);
    let [mut sender, mut receiver] = [(up, down), (down, up)]
        .map(|(sending, receiving)| Seal::new(algorithm, sending, receiving));
    // By lane, each packet that has not arrived, before and after sealing.
    let mut in_flight: [VecDeque<[Vec<u8>; 2]>; 2] = Default::default();
    let mut seen: Vec<Vec<u8>> = Vec::new();
    // This brings the first change of key within reach.
    for _ in 0..input.pick(&[0, 0, 0, 254]) {
        receiver.open(Lane::Short, &sender.seal(Lane::Short, &[0; 8])).unwrap();
    }
    while !input.is_empty() {
        let lane = input.pick(&Lane::BOTH);
        let queue = &mut in_flight[lane.index()];
        let mut arriving = match input.below(4) {
            0 => {
                let (mut head, body) = ([0; BULK_HEAD_BYTES], input.piece());
                head[0] = input.byte();
                let plain = [&head[..], body].concat();
                let sealed = sender.seal(lane, &plain);
                seen.push(sealed.clone());
                queue.push_back([plain, sealed]);
                continue;
            }
            1 => queue.front().map(|[_, sealed]| sealed.clone()).unwrap_or_default(),
            2 => seen.get(input.below(16)).cloned().unwrap_or_default(),
            _ => input.piece().into(),
        };
        if input.flag() {
            arriving
                .iter_mut()
                .skip(input.below(256))
                .zip(input.piece())
                .for_each(|(a, b)| *a ^= b);
            arriving.truncate(input.below(256));
        }
        let expected = queue.pop_front().filter(|[_, sealed]| *sealed == arriving);
        let opened = receiver.open(lane, &arriving).ok();
        assert_eq!(opened, expected.map(|[plain, _]| plain));
        if opened.is_none() {
            return;
        }
    }
}
