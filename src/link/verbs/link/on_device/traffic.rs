//! Packets, back-pressure and sleep, while all is well.

use std::sync::mpsc;

use super::*;
use crate::link::verbs::dimensions::SLOT_BYTES;
use crate::link::verbs::sys::{Device, lent_clock};

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn packets_on_each_side_of_every_threshold_arrive_intact() {
    let (mut left, mut right) = joined();
    for lane in Lane::BOTH {
        let inline = left.rail().connection(FIRST).unwrap().pair(lane).inline_bytes();
        let slot = SLOT_BYTES[lane.index()];
        for length in [1, inline.max(1), inline + 1, 4095, 4096, 4097, slot - 1, slot] {
            left.send(FIRST, lane, &pattern(length, length));
            assert_eq!(right.next_packet(), (FIRST, lane, pattern(length, length)));
        }
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn ends_with_different_mtus_use_the_smaller() {
    let mut narrow = End::with(&VerbsOptions { mtu: Some(1024), ..Default::default() });
    let mut wide = End::new();
    join(&mut narrow, &mut wide, FIRST);
    for seed in 0..32 {
        let packet = pattern(seed, SLOT_BYTES[1]);
        wide.send(FIRST, Lane::Bulk, &packet);
        assert_eq!(narrow.next_packet().2, packet);
        narrow.send(FIRST, Lane::Bulk, &packet);
        assert_eq!(wide.next_packet().2, packet);
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn a_lone_small_send_raises_no_completion() {
    let (mut left, mut right) = joined();
    // Maintenance would ask after a send that seems to be stalled, so there is none.
    let pass = |from: &mut End, to: &mut End| {
        assert!(from.try_send(FIRST, Lane::Short, &[1; 64]));
        while to.log.packets.is_empty() {
            to.link.receive(&mut to.log);
        }
    };
    pass(&mut left, &mut right);
    pass(&mut right, &mut left);
    assert!(!left.link.receive(&mut left.log));
    assert!(!left.rail().tracker().has_sent_all(FIRST));
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn bursts_keep_their_order_and_every_refusal_is_followed_by_writable() {
    let (mut left, mut right) = joined();
    for (lane, lengths) in [(Lane::Short, [9, 40, 900]), (Lane::Bulk, [20_000, 9, 32_768])] {
        let packet = |index: usize| pattern(index, lengths[index % 3]);
        let mut sent = 0;
        while sent < 300 {
            while left.link.can_send(FIRST, lane) {
                let packet = packet(sent);
                left.link.send(FIRST, lane, &packet[..4], &packet[4..]);
                sent += 1;
            }
            left.link.flush(FIRST);
            right.drive_until(|end| end.log.packets.len() == sent);
            promptly(left.sleep_until(|log| !log.writable.is_empty())).await;
            left.log.writable.clear();
        }
        let arrived = right.log.packets.drain(..).map(|(.., packet)| packet);
        assert!(arrived.eq((0..sent).map(packet)));
    }
}

#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn no_wake_up_is_lost_between_polling_arming_and_sleeping() {
    const ROUNDS: usize = 2000;
    let (to_right, from_left) = mpsc::channel();
    let (to_left, from_right) = mpsc::channel();
    let play = |tell: mpsc::Sender<_>, hear: mpsc::Receiver<Vec<_>>, serves: bool| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let mut end = End::new();
            tell.send(end.create(FIRST)).unwrap();
            end.connect(FIRST, &hear.recv().unwrap(), false).unwrap();
            for round in 0..ROUNDS {
                let turn = round + usize::from(!serves);
                promptly(end.sleep_until(|log| log.packets.len() >= turn)).await;
                // Varying the delay and the size sweeps arrivals across the other's steps.
                (0..round % 97 * 100).for_each(|it| _ = std::hint::black_box(it));
                end.send(FIRST, Lane::Short, &pattern(round, 1 + round % 400));
            }
            promptly(end.sleep_until(|log| log.packets.len() == ROUNDS)).await;
            end
        })
    };
    // Each end is dropped after its runtime.
    let ends = std::thread::scope(|scope| {
        let right = scope.spawn(|| play(to_left, from_left, false));
        [play(to_right, from_right, true), right.join().unwrap()]
    });
    assert!(ends.iter().all(|end| end.log.failed.is_empty()));
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn completions_that_share_one_notification_are_all_delivered() {
    let (mut left, mut right) = joined();
    for round in 1..=3 {
        poll_fn(|cx| std::task::Poll::Ready(right.link.poll_sleep(cx).is_pending())).await;
        (0..60).for_each(|seed| left.send(FIRST, Lane::Short, &pattern(seed, 500)));
        promptly(right.sleep_until(|log| log.packets.len() == 60 * round)).await;
        let idle = poll_fn(|cx| std::task::Poll::Ready(right.link.poll_sleep(cx).is_pending()));
        assert!(idle.await);
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn a_short_packet_passes_the_chunks_that_wait_to_be_copied() {
    let (mut left, mut right) = joined();
    for lane in [Lane::Bulk, Lane::Bulk, Lane::Bulk, Lane::Short] {
        left.send(FIRST, lane, &pattern(0, 1000));
    }
    left.drive_until(|end| end.rail().tracker().has_sent_all(FIRST));
    right.link.receive(&mut right.log);
    assert_eq!(right.log.packets.iter().map(|it| it.1).collect::<Vec<_>>(), Lane::BOTH);
    promptly(right.sleep_until(|log| log.packets.len() == 4)).await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn a_device_with_a_clock_stamps_each_packet_and_still_reports_failures() {
    const PACKETS: usize = 50;
    let (options, mut left) = (impatient(), End::new());
    let routes = left.routes.clone();
    let with_clock = |route: &Route| Device::open(&route.device).inspect(lent_clock::install);
    let link = VerbsLink::open_with(&routes, &options, 0, with_clock).unwrap();
    let mut right = End { link, routes, log: Log::default() };
    join(&mut left, &mut right, FIRST);

    // They are more than one poll takes.
    (0..PACKETS).for_each(|seed| left.send(FIRST, Lane::Short, &pattern(seed, 300 + seed)));
    left.drive_until(|end| end.rail().tracker().has_sent_all(FIRST));
    promptly(right.sleep_until(|log| log.packets.len() == PACKETS)).await;
    for (seed, &nanos) in right.log.timestamps.clone().iter().enumerate() {
        assert_eq!(right.next_packet().2, pattern(seed, 300 + seed));
        assert_eq!(nanos, seed as u32 * lent_clock::STEP_NANOS);
    }
    assert!(right.log.packets.is_empty() && left.log.timestamps.is_empty());

    left.close(FIRST);
    right.send(FIRST, Lane::Short, b"to nobody");
    right.drive_until(|end| !end.log.failed.is_empty());
    right.close(FIRST);
}
