//! Fuzzes a switch with whatever a process can write in its segment, and a peer on its trunk.

use std::io::Write;
use std::time::Duration;

use prost::Message;

use super::arrivals::Arrivals;
use super::frame::{Body, Frame, Open, Read, Ring};
use super::rig::{CLIENTS, Process, Rig, SERVERS};
use super::{Switch, session};
use crate::fuzzing::Input;
use crate::link::shm::segment::{Area, Descriptor, Kind};
use crate::link::trunk::Events;
use crate::units::Lane;

const MAX_ACTIONS: usize = 300;
const KINDS: [Kind; 9] = [
    Kind::Packet,
    Kind::Chunk,
    Kind::End,
    Kind::Begin,
    Kind::Lend,
    Kind::Reclaim,
    Kind::Read,
    Kind::Pinned,
    Kind::RingPacket,
];

fn number(input: &mut Input<'_>) -> u32 {
    input.pick(&[0, 0, 1, 1, 2, 3, 15, 16, 63, 64, 4608, 4609, 65_536, 65_537, 1 << 17, u32::MAX])
}

fn frame(input: &mut Input<'_>) -> Frame {
    let [session, first, second] = [(); 3].map(|()| number(input));
    let body = match input.below(10) {
        0 => Body::Probe(vec![0; first.min(4600) as usize]),
        1 => {
            Body::Open(Open { session: first, ticket: input.piece().into(), tenant: second.into() })
        }
        2 => Body::Accept(first),
        3 => Body::End("é".repeat(first.min(2000) as usize)),
        4 => Body::Offer(first),
        5 => Body::Pull(()),
        6 => Body::Read(Read { key: 0, offset: first, len: second }),
        7 => Body::Ring(Ring { address: u64::MAX - u64::from(first), key: second }),
        8 => Body::Revoke(()),
        _ => Body::Revoked(()),
    };
    Frame { session, body: Some(body) }
}

/// Whatever happens, nothing panics or leaks. Unless the peer has broken a rule, a bystander's session
/// goes on.
pub(crate) fn switch(mut input: Input<'_>) {
    let mut rig = Rig::new();
    let [mut bystander, mut its_server] = [CLIENTS, SERVERS].map(|host| rig.attach(host, 1));
    let [mut client, mut server] = [CLIENTS, SERVERS].map(|host| rig.attach(host, 2));
    (0..2).for_each(|handle| rig.connect(&mut client, &mut server, handle));
    rig.connect(&mut bystander, &mut its_server, 0);
    let (mut processes, mut is_peer_honest) = ([Some(client), Some(server)], true);
    for _ in 0..MAX_ACTIONS {
        let (host, lane) = (input.below(2), input.pick(&Lane::BOTH));
        match (input.below(32), &mut processes[host]) {
            _ if input.is_empty() => break,
            (0..=19, Some(process)) => act(process, lane, &mut input),
            (20, process) => *process = None,
            (21, _) => rig.now += Duration::from_millis(input.pick(&[10, 100, 2000])),
            (22..=23, _) => {
                let (tag, payload) = match input.flag() {
                    true => (0, frame(&mut input).encode_length_delimited_to_vec()),
                    false => (number(&mut input), input.piece().into()),
                };
                let header = u64::from(tag) << 32 | payload.len() as u64;
                let _ =
                    rig.taps[lane.index()].write(&[&header.to_le_bytes()[..], &payload].concat());
                is_peer_honest = false;
            }
            (24, _) => {
                write_to_ring(&mut rig, &mut input);
                is_peer_honest = false;
            }
            _ => _ = rig.turn(host),
        }
    }
    if is_peer_honest {
        for lane in Lane::BOTH {
            let mut payload = Vec::new();
            assert!(bystander.send(lane, 0, b"unharmed"));
            rig.settle();
            assert!(its_server.receive(&mut payload).is_some() && payload == b"unharmed");
        }
    } else {
        rig.switches[CLIENTS].close_trunk(&rig.trunk, "cut");
        rig.settle();
    }
    drop((processes, bystander, its_server));
    rig.assert_empties();
}

/// Does what a peer on RDMA can: announces a run of packets, for a session that may have a ring.
fn write_to_ring(rig: &mut Rig, input: &mut Input<'_>) {
    let Switch { tables, window, opened, .. } = &mut rig.switches[CLIENTS];
    if let Some(session) = tables.sessions.get_mut(input.below(4)) {
        session.inbound.get_or_insert(session::Ring { start: 0, key: 0, packets: u32::MAX });
    }
    if rig.trunk.is_alive() {
        let (tag, count) = (number(input), input.below(32) as u32 + 1);
        Arrivals { tables, window, opened }.written(rig.trunk.id, tag, count);
    }
}

fn act(process: &mut Process, lane: Lane, input: &mut Input<'_>) {
    match input.below(16) {
        0..=7 => {
            let len = input.pick(&[0, 1, 100, Area::outbox(lane).slot_bytes()]);
            (0..input.pick(&[1, 1, 8, 70]))
                .for_each(|_| _ = process.send(lane, input.below(2) as u32, &vec![1; len]));
        }
        8..=11 => (0..input.byte()).for_each(|_| _ = process.receive(&mut Vec::new())),
        12 => {
            process.segment.give_back(Area::ChunksIn, input.below(64) as u8);
            process.segment.flush();
        }
        _ => {
            let (kind, [slot, handle, offset, len, key]) =
                (input.pick(&KINDS), [(); 5].map(|()| number(input)));
            process.request(Descriptor {
                kind,
                slot: slot as u16,
                handle,
                offset,
                len,
                key: key.into(),
            });
        }
    }
}

#[test]
fn random_actions_pass() {
    for seed in 0..300 {
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes: Vec<u8> = (0..random.usize(..600)).map(|_| random.u8(..)).collect();
        crate::fuzzing::multiplexer(&bytes);
    }
}
