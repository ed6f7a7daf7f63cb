//! Peers that die, stall or misbehave, and closing.

use super::*;
use crate::link::verbs::VerbsError;
use crate::link::verbs::dimensions::SLOT_BYTES;
use crate::link::verbs::sys::{Region, Segment, SendRequest};
use crate::link::verbs::tracker::Work;

fn impatient() -> VerbsOptions {
    VerbsOptions { ack_timeout: Some(Duration::from_millis(8)), ..Default::default() }
}

/// Sends `length` bytes from a region of `registered`, as no honest link would.
fn send_raw(end: &mut End, id: ConnectionId, lane: Lane, registered: usize, length: u32) {
    let region = Region::new(&end.link.resources.domain, registered, false).unwrap();
    let segment = Segment { length, ..region.segment(0, 0) };
    let work = Work::Send { sequence: 0 };
    let request = SendRequest { work, segment, inline: false, signalled: true };
    let pair = end.link.connections[id.index()].as_ref().unwrap().pair(lane);
    // SAFETY: the region outlives the wait for the send's failure, and the device checks bounds.
    unsafe { pair.post(&mut end.link.chain, [request].into_iter()) }.unwrap();
    end.drive_until(|end| end.log.failed.iter().any(|(failed, _)| *failed == id));
    end.log.failed.clear();
}

/// Leaves the peer with half a packet: the sender's device fails at the end of the region.
fn die_in_the_middle_of_a_packet(end: &mut End, id: ConnectionId) {
    send_raw(end, id, Lane::Bulk, SLOT_BYTES[1] / 2, SLOT_BYTES[1] as u32);
    end.close(id);
}

/// Skips the error state, in which Soft-RoCE would usually hand back a half-filled slot.
fn destroy_abruptly(end: &mut End, id: ConnectionId) {
    end.link.tracker.close(id);
    end.link.destroy(&[id], &mut end.log);
    end.drive_until(|end| end.log.released.pop() == Some(id));
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn the_last_packet_leaves_before_the_connection_closes() {
    let (mut left, mut right) = joined();
    left.link.send(FIRST, Lane::Short, b"good", b"bye");
    left.close(FIRST);
    assert_eq!(right.next_packet().2, b"goodbye");
    assert_eq!(left.link.usage().queue_pairs, 0);
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn a_connection_is_released_once_however_far_it_got() {
    let mut end = End::new();
    end.link.close(SECOND);
    promptly(end.sleep_until(|log| log.released == [SECOND])).await;

    let mut address = end.create(FIRST);
    address.port.gid = "2001:db8::1".parse().unwrap();
    let refusal = end.link.connect(FIRST, &address).unwrap_err().to_string();
    assert!(refusal.contains("2001:db8::1") && refusal.contains(&end.route.address.to_string()));
    end.link.close(FIRST);
    end.link.close(FIRST);
    end.drive_until(|end| end.link.closing.is_empty());
    assert_eq!(end.log.released, [SECOND, FIRST]);
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn a_dead_peer_fails_its_own_connection_and_holds_up_no_other() {
    let (mut left, mut right) = (End::with(&impatient()), End::new());
    join(&mut left, &mut right, FIRST);
    join(&mut left, &mut right, SECOND);
    right.close(FIRST);
    while left.try_send(FIRST, Lane::Bulk, &[0; 5000]) {}
    assert!(left.try_send(SECOND, Lane::Bulk, &[1; 5000]));
    assert_eq!(right.next_packet(), (SECOND, Lane::Bulk, vec![1; 5000]));

    promptly(left.sleep_until(|log| !log.failed.is_empty())).await;
    assert_eq!(left.log.failed[0].0, FIRST);
    assert!(left.log.failed[0].1.contains("does not answer"), "{:?}", left.log.failed);
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn an_oversize_packet_fails_only_its_connection_and_costs_no_slot() {
    let (mut left, mut right) = joined();
    join(&mut left, &mut right, SECOND);
    send_raw(&mut left, FIRST, Lane::Short, 8192, 8192);
    promptly(right.sleep_until(|log| !log.failed.is_empty())).await;
    assert!(right.log.failed.iter().all(|(id, _)| *id == FIRST) && right.log.packets.is_empty());
    right.close(FIRST);
    assert_slots_are_posted(&mut left, &mut right, SECOND, Lane::Short);
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn slots_come_back_from_peers_that_die_in_the_middle_of_a_packet() {
    let (mut left, mut right) = joined();
    for round in 0..20 {
        join(&mut left, &mut right, SECOND);
        die_in_the_middle_of_a_packet(&mut left, SECOND);
        if round % 2 == 0 {
            right.close(SECOND);
        } else {
            destroy_abruptly(&mut right, SECOND);
            assert_eq!(right.link.tracker.swallowed(Lane::Bulk), 1);
        }
        left.send(FIRST, Lane::Bulk, b"overtakes");
        assert_eq!(right.next_packet(), (FIRST, Lane::Bulk, b"overtakes".to_vec()));
        right.drive_until(|end| end.link.tracker.swallowed(Lane::Bulk) == 0);
    }
    assert_slots_are_posted(&mut left, &mut right, FIRST, Lane::Bulk);
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn slots_come_back_when_the_last_peer_dies_in_the_middle_of_a_packet() {
    let (mut left, mut right) = joined();
    for _ in 0..10 {
        die_in_the_middle_of_a_packet(&mut left, FIRST);
        destroy_abruptly(&mut right, FIRST);
        join(&mut left, &mut right, FIRST);
    }
    assert_slots_are_posted(&mut left, &mut right, FIRST, Lane::Bulk);
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn a_reused_identifier_hears_nothing_of_its_predecessor() {
    let (mut left, mut right) = joined();
    for round in 0..10 {
        (0..20).for_each(|_| left.send(FIRST, Lane::Short, b"stale"));
        right.close(FIRST);
        while left.try_send(FIRST, Lane::Bulk, &[0; 1000]) {}
        left.close(FIRST);

        join(&mut left, &mut right, FIRST);
        left.send(FIRST, Lane::Short, &[round]);
        assert_eq!(right.next_packet().2, [round]);
    }
    assert!(left.log.failed.is_empty() && right.log.failed.is_empty());
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn every_queue_pair_can_fail_at_once_and_excess_connections_are_refused() {
    // A small cap brings a small completion queue.
    let options = VerbsOptions {
        pinned_bytes: Some(256 << 10),
        ack_timeout: Some(Duration::from_secs(60)),
        ..Default::default()
    };
    let (mut end, mut deaf) = (End::with(&options), End::new());
    let never_connected = deaf.create(FIRST);
    let ids = (0..end.link.resources.dimensions.max_connections() as usize).map(ConnectionId::new);
    for id in ids.clone() {
        end.create(id);
        end.link.connect(id, &never_connected).unwrap();
        for lane in Lane::BOTH {
            while end.try_send(id, lane, b"never answered") {}
        }
    }
    let usage = end.link.usage();
    let refusal = end.link.create(ConnectionId::new(ids.len()), &end.route);
    assert!(matches!(refusal, Err(VerbsError::TooManyConnections { .. })));
    assert_eq!(end.link.usage(), usage);

    end.link
        .connections
        .iter()
        .flatten()
        .flat_map(|it| Lane::BOTH.map(|lane| it.pair(lane)))
        .for_each(|it| it.halt().unwrap());
    end.drive_until(|end| ids.clone().all(|id| end.link.tracker.has_sent_all(id)));
    assert_eq!(end.log.failed.len(), ids.len());
    ids.clone().for_each(|id| end.link.close(id));
    end.drive_until(|end| end.log.released.len() == ids.len());

    join(&mut end, &mut deaf, SECOND);
    assert_slots_are_posted(&mut deaf, &mut end, SECOND, Lane::Short);
}

/// Runs a command of iproute2 in the guest.
fn run(command: &str) {
    let status = std::process::Command::new("sh").args(["-ec", command]).status().unwrap();
    assert!(status.success(), "{command}");
}

/// A Soft-RoCE device on an interface of its own, which a test can break without harm.
struct SpareDevice;

impl SpareDevice {
    fn add() -> Self {
        run("ip link add weir-spare type dummy");
        let device = Self;
        run("ip link set weir-spare up
             ip address add 198.51.100.1/32 dev weir-spare
             rdma link add weir_spare type rxe netdev weir-spare");
        device
    }

    fn options() -> VerbsOptions {
        VerbsOptions { device: Some("weir_spare".into()), ..Default::default() }
    }
}

impl Drop for SpareDevice {
    fn drop(&mut self) {
        run("ip link delete weir-spare");
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn a_port_going_down_is_noticed_both_asleep_and_spinning() {
    let usual_route = route(&VerbsOptions::default());
    let _device = SpareDevice::add();
    let [mut asleep, mut spinning] = [(); 2].map(|()| End::with(&SpareDevice::options()));
    assert!(!asleep.link.serves(&usual_route));
    join(&mut asleep, &mut spinning, FIRST);

    let cut = async { run("ip link set weir-spare down") };
    promptly(async { tokio::join!(asleep.sleep_until(|log| !log.failed.is_empty()), cut) }).await;
    spinning.drive_until(|end| !end.log.failed.is_empty());
    for end in [asleep, spinning] {
        assert_eq!(end.log.failed, [(FIRST, "port 1 of weir_spare went down".to_owned())]);
    }
    let refusal = Route::select(&SpareDevice::options(), Ipv4Addr::LOCALHOST.into());
    assert!(matches!(refusal, Err(VerbsError::PortDown { .. })));
}
