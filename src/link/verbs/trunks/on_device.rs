//! Tests of trunks on a real device, which they need. `scripts/softroce` provides one.

use std::time::Instant;

use super::*;
use crate::link::shm::segment::{MultiplexerSegment, ring_range};
use crate::link::trunk::{Packet, Payload, Writer};
use crate::link::verbs::link::on_device::{PATIENCE, route};

const TRUNKS: [TrunkId; 2] = [TrunkId(0), TrunkId(1)];

#[derive(Default)]
struct Log {
    /// The tag of each arrival, and how many packets it has put into a ring.
    packets: Vec<(u32, u32)>,
    is_drained: bool,
}

impl Events for Log {
    fn packet(&mut self, _: TrunkId, tag: u32, _: &[u8]) {
        self.packets.push((tag, 0));
    }

    fn written(&mut self, _: TrunkId, tag: u32, count: u32) {
        self.packets.push((tag, count));
    }

    fn fetched(&mut self, _: TrunkId, _: Arrived<'_>) {}

    fn sent(&mut self, _: TrunkId, _: Lane, _: u32) {}

    fn drained(&mut self) {
        self.is_drained = true;
    }

    fn failed(&mut self, _: TrunkId, cause: String) {
        panic!("{cause}");
    }

    fn closed(&mut self, _: TrunkId) {}
}

/// Sends a batch of packets, each with a tag and perhaps a slot.
fn send(port: &mut Port, trunk: TrunkId, packets: &[(u32, Option<RemoteSlot>)]) {
    let mut writer = port.writer(trunk, Lane::Short);
    for &(tag, target) in packets {
        assert!(writer.has_room(4, false));
        writer.send(Packet { tag, payload: Payload::Bytes(b"ping"), target, receipt: 0 });
    }
    writer.finish().unwrap();
}

fn poll_until(port: &mut Port, log: &mut Log, is_done: impl Fn(&Log) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_done(log) {
        assert!(Instant::now() < deadline, "the trunk has hung after {:?}", log.packets);
        port.poll(log);
    }
}

#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn a_ring_behind_a_lost_packet_opens_and_takes_runs() {
    let (options, mut log) = (VerbsOptions::default(), Log::default());
    let route = route(&options).unwrap();
    let mut port = Port::open(&route, &options, (&Budget::new(&options), 1)).unwrap();
    let [near, far] = TRUNKS.map(|_| port.factory().create(route.clone()).unwrap());
    let near_address = near.address().clone();
    near.join(far.address()).unwrap();
    port.insert(TRUNKS[0], near, Time::ZERO);
    let (segment, _file) = MultiplexerSegment::create().unwrap();
    let ring = port.pinner().pin(segment.memory().clone(), ring_range(0), Purpose::Ring).unwrap();

    // A queue pair that is not joined drops what comes.
    send(&mut port, TRUNKS[0], &[(1, None)]);
    let early = port.bind(TRUNKS[0], &ring).unwrap();
    std::thread::sleep(Duration::from_millis(50));
    far.join(&near_address).unwrap();
    port.insert(TRUNKS[1], far, Time::ZERO);
    let slot = early.or_else(|| {
        assert!(!port.writer(TRUNKS[0], Lane::Short).has_room(4, false));
        poll_until(&mut port, &mut log, |log| log.is_drained);
        port.bind(TRUNKS[0], &ring).unwrap()
    });
    send(&mut port, TRUNKS[0], &[(2, None)]);
    poll_until(&mut port, &mut log, |log| log.packets.len() == 2);
    send(&mut port, TRUNKS[1], &[(3, slot), (3, slot), (3, slot), (4, slot), (4, None), (4, slot)]);
    poll_until(&mut port, &mut log, |log| log.packets.len() == 6);
    assert_eq!(log.packets, [(1, 0), (2, 0), (3, 3), (4, 1), (4, 0), (4, 1)]);
}
