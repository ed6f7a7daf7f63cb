//! Fuzzes the opening of packets: each lane yields what was sent, in order, until it is touched.

use std::collections::VecDeque;

use aws_lc_rs::aead::{AES_128_GCM, AES_256_GCM, CHACHA20_POLY1305};

use super::{Seal, Seals};
use crate::fuzzing::Input;
use crate::link::BULK_HEAD_BYTES;
use crate::units::{ConnectionId, Lane};

const ID: ConnectionId = ConnectionId::new(0);

pub(crate) fn sealed_packets(mut input: Input<'_>) {
    let algorithm = input.pick(&[&AES_128_GCM, &AES_256_GCM, &CHACHA20_POLY1305]);
    let (up, down) = ([[1; 32], [2; 32]], [[3; 32], [4; 32]]);
    let [mut sender, mut receiver] = [(up, down), (down, up)].map(|(sending, receiving)| {
        let mut seals = Seals::default();
        seals.insert(ID, Box::new(Seal::new(algorithm, sending, receiving)));
        seals
    });
    // By lane, each packet that has not arrived, before and after sealing.
    let mut in_flight: [VecDeque<[Vec<u8>; 2]>; 2] = Default::default();
    let mut seen: Vec<Vec<u8>> = Vec::new();
    // This brings the first change of key within reach.
    for _ in 0..input.pick(&[0, 0, 0, 254]) {
        let sealed = sender.seal(ID, Lane::Short, &[0; 8], &[]).unwrap();
        receiver.open_short(ID, sealed).unwrap();
    }
    while !input.is_empty() {
        let lane = input.pick(&Lane::BOTH);
        let queue = &mut in_flight[lane.index()];
        let mut arriving = match input.below(4) {
            0 => {
                let (mut head, body) = ([0; BULK_HEAD_BYTES], input.piece());
                head[0] = input.byte();
                let sealed = sender.seal(ID, lane, &head, body).unwrap().to_vec();
                seen.push(sealed.clone());
                queue.push_back([[&head[..], body].concat(), sealed]);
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
        let opened = match lane {
            Lane::Short => receiver.open_short(ID, &arriving).ok().map(Vec::from),
            Lane::Bulk => {
                let (head, rest) = arriving.split_at(arriving.len().min(BULK_HEAD_BYTES));
                let mut buffer = [b"earlier", rest].concat();
                let opened = receiver.open_chunk(ID, head, &mut buffer, rest.len()).ok();
                opened
                    .map(|(head, _)| [&head[..], buffer.strip_prefix(b"earlier").unwrap()].concat())
            }
        };
        assert_eq!(opened, expected.map(|[plain, _]| plain));
        if opened.is_none() {
            return;
        }
    }
}
