use std::collections::HashSet;

use super::*;
use crate::link::verbs::bindings::{IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR};

const DEPTH: u32 = 8;
const SLOTS: u32 = 8;
const BUFFERED: SendKind = SendKind::Buffered(None);
const FLUSHED: Fault = Fault::Status(IBV_WC_WR_FLUSH_ERR);
const A: ConnectionId = ConnectionId::new(0);
const B: ConnectionId = ConnectionId::new(1);
const C: ConnectionId = ConnectionId::new(2);

/// A tracker with three connections, and every slot posted in order.
fn tracker() -> WorkTracker {
    let mut tracker = unposted(1000, true);
    assert_eq!(reposted(&mut tracker).len(), SLOTS as usize);
    tracker
}

fn unposted(completions: u32, has_shared_queues: bool) -> WorkTracker {
    let mut tracker = WorkTracker::new([DEPTH; 2], completions, has_shared_queues);
    tracker.grow_send_pool(Lane::Bulk, SLOTS);
    tracker.grow_receive_pool(Lane::Bulk, SLOTS);
    for id in [A, B, C] {
        tracker.open(id, [bulk_pair(id) + 1, bulk_pair(id)]);
        tracker.connect(id);
    }
    tracker
}

fn bulk_pair(id: ConnectionId) -> u32 {
    100 + 2 * id.index() as u32
}

fn reposted(tracker: &mut WorkTracker) -> Vec<u32> {
    tracker.post_receives(Lane::Bulk).collect()
}

fn sent(id: ConnectionId, sequence: u64, outcome: Result<u32, Fault>) -> Completion {
    Completion {
        work: Work::Send { sequence },
        queue_pair: bulk_pair(id),
        outcome,
        immediate: None,
        timestamp: None,
    }
}

fn received(id: ConnectionId, slot: u32, outcome: Result<u32, Fault>) -> Completion {
    let work = Work::Receive { lane: Lane::Bulk, slot };
    Completion { work, queue_pair: bulk_pair(id), outcome, immediate: None, timestamp: None }
}

/// Sends buffered packets until it is refused, and returns their buffers.
fn flood(tracker: &mut WorkTracker, id: ConnectionId) -> Vec<u32> {
    let mut buffers = Vec::new();
    while tracker.room(id, Lane::Bulk).is_ok() {
        buffers.extend(tracker.begin_send(id, Lane::Bulk, BUFFERED).unwrap().1);
    }
    tracker.refuse(id, Lane::Bulk);
    buffers
}

fn called(tracker: &mut WorkTracker) -> Vec<ConnectionId> {
    let mut called = Vec::new();
    tracker.call_waiters(|id| called.push(id));
    called
}

#[test]
fn the_send_queue_never_overflows_however_late_its_completions() {
    let mut tracker = tracker();
    let (mut posted, mut finished, mut signals) = (0, 0, 0);
    let mut coming = std::collections::VecDeque::new();
    while posted < 1000 {
        while tracker.room(A, Lane::Bulk).is_ok() {
            let (sequence, _) = tracker.begin_send(A, Lane::Bulk, SendKind::Unbuffered).unwrap();
            if tracker.signal(A, Lane::Bulk, sequence, false) {
                coming.push_back(sequence);
                signals += 1;
            }
            posted += 1;
        }
        assert_eq!(posted - finished, u64::from(DEPTH));
        assert_eq!(tracker.begin_send(A, Lane::Bulk, SendKind::Unbuffered), None);
        tracker.refuse(A, Lane::Bulk);

        let sequence = coming.pop_front().expect("a full queue has a completion coming");
        assert_eq!(tracker.handle_completion(sent(A, sequence, Ok(0))), Some(Report::Writable(A)));
        finished = sequence + 1;
    }
    assert_eq!(signals, posted / u64::from(DEPTH / 2));
}

#[test]
fn sends_never_outnumber_the_completion_queue_and_every_refusal_ends() {
    const SHARED: u32 = 5;
    let (mut tracker, mut random) = (unposted(SHARED, true), fastrand::Rng::with_seed(1));
    let mut coming: [VecDeque<u64>; 3] = Default::default();
    for _ in 0..2000 {
        let id = [A, B, C][random.usize(..3)];
        if let Some((sequence, _)) = tracker.begin_send(id, Lane::Bulk, SendKind::Unbuffered) {
            coming[id.index()]
                .extend(tracker.signal(id, Lane::Bulk, sequence, false).then_some(sequence));
        } else {
            tracker.refuse(id, Lane::Bulk);
            let sequence = coming[id.index()].pop_front().expect("a completion is coming");
            let report = tracker.handle_completion(sent(id, sequence, Ok(0)));
            assert_eq!(report, Some(Report::Writable(id)));
        }
        assert!(
            [A, B, C].map(|id| tracker.unfinished(id, Lane::Bulk)).iter().sum::<u32>()
                <= SHARED + 3
        );
    }
}

#[test]
fn a_kept_packet_outlives_the_failure_of_its_send() {
    let mut tracker = tracker();
    let kept = |number| Kept { number, length: 9 };
    for number in 0..3 {
        tracker.begin_send(A, Lane::Bulk, SendKind::Buffered(Some(kept(number)))).unwrap();
    }
    tracker.handle_completion(sent(A, 0, Ok(0)));
    tracker.handle_completion(sent(A, 2, Err(FLUSHED)));
    assert!(tracker.kept(A, Lane::Bulk).map(|(_, kept)| kept).eq([1, 2].map(kept)));
}

#[test]
fn a_queue_of_its_own_has_a_slot_for_each_packet_that_is_expected() {
    let mut tracker = unposted(1000, false);
    let top_up =
        |tracker: &mut WorkTracker, id| tracker.post_expected(id, Lane::Bulk).collect::<Vec<_>>();
    tracker.expect(A, [0, 3]);
    let slots = top_up(&mut tracker, A);
    tracker.handle_completion(received(A, slots[0], Ok(10)));
    assert_eq!((slots.len(), top_up(&mut tracker, A).len()), (3, 0));
    // An empty packet is outside the quota, so its slot is replaced.
    tracker.handle_completion(received(A, slots[1], Ok(0)));
    assert_eq!(top_up(&mut tracker, A).len(), 1);

    tracker.close(A);
    tracker.forget(A);
    tracker.expect(B, [0, SLOTS]);
    assert_eq!(HashSet::<u32>::from_iter(top_up(&mut tracker, B)).len(), SLOTS as usize);
}

#[test]
fn a_flood_of_empty_packets_fails_its_connection() {
    let mut tracker = tracker();
    let mut reports = (0..=MAX_EMPTY_PACKETS).map(|_| {
        reposted(&mut tracker);
        tracker.handle_completion(received(A, 0, Ok(0)))
    });
    let failure = Some(Report::Failed(A, Lane::Bulk, Fault::Flood));
    assert_eq!(reports.position(|report| report == failure), Some(MAX_EMPTY_PACKETS as usize));
}

#[test]
fn a_failed_completion_does_not_strand_the_rest_of_its_batch() {
    let mut tracker = tracker();
    let held = flood(&mut tracker, A).len() as u64;
    let fault = Fault::Status(IBV_WC_RETRY_EXC_ERR);
    let batch = [
        received(B, 0, Ok(10)),
        sent(A, 0, Err(fault)),
        received(A, 1, Err(FLUSHED)),
        sent(A, held - 1, Err(FLUSHED)),
        received(C, 2, Ok(u32::MAX)),
        received(B, 3, Ok(20)),
    ];
    let reports: Vec<_> =
        batch.into_iter().filter_map(|it| tracker.handle_completion(it)).collect();

    let packet = |slot, length| Report::Packet { connection: B, lane: Lane::Bulk, slot, length };
    let failed = |id, fault| Report::Failed(id, Lane::Bulk, fault);
    let oversize = failed(C, Fault::InvalidLength);
    assert_eq!(reports, [packet(0, 10), failed(A, fault), oversize, packet(3, 20)]);
    assert_eq!(reposted(&mut tracker), [0, 1, 2, 3]);
    assert_eq!(flood(&mut tracker, B).len() as u64, held);
}

#[test]
fn a_closed_connections_buffers_are_not_reused_until_its_queue_pairs_are_gone() {
    let mut tracker = tracker();
    let lent: HashSet<_> = flood(&mut tracker, A).into_iter().collect();
    tracker.close(A);
    let others = [flood(&mut tracker, B), flood(&mut tracker, C)].concat();
    assert!(others.iter().all(|buffer| !lent.contains(buffer)));

    tracker.forget(A);
    assert!(flood(&mut tracker, C).iter().any(|buffer| lent.contains(buffer)));
}

#[test]
fn nothing_is_reported_of_a_closing_connection() {
    let mut tracker = tracker();
    flood(&mut tracker, A);
    tracker.close(A);
    for completion in [sent(A, 0, Ok(0)), received(A, 0, Ok(1)), sent(A, 1, Err(FLUSHED))] {
        assert_eq!(tracker.handle_completion(completion), None);
    }
    assert_eq!(reposted(&mut tracker), [0]);
}

#[test]
fn stalled_peers_leave_send_buffers_for_the_others() {
    let mut tracker = tracker();
    assert_eq!([A, B, C].map(|id| flood(&mut tracker, id).len()), [4, 2, 1]);
}

#[test]
fn a_connection_without_buffers_is_called_when_another_frees_one() {
    let mut tracker = tracker();
    let (last, _) =
        (0..SLOTS).filter_map(|_| tracker.begin_send(A, Lane::Bulk, BUFFERED)).max().unwrap();
    assert_eq!([flood(&mut tracker, C), flood(&mut tracker, B)], [[], []]);
    assert!(!tracker.has_turns());

    tracker.handle_completion(sent(A, 0, Ok(0)));
    assert_eq!(called(&mut tracker), [C]);
    // C leaves its turn unused, which must not strand B.
    assert_eq!(called(&mut tracker), [B]);
    tracker.handle_completion(sent(A, last, Ok(0)));
    assert_eq!(called(&mut tracker), []);
}

#[test]
fn a_swallowed_slot_is_reclaimed_but_never_one_that_is_being_filled() {
    let mut tracker = tracker();
    // B is part of the way through slot 0, A dies part of the way through slot 1, and C fills 2.
    tracker.close(A);
    tracker.forget(A);
    tracker.handle_completion(received(C, 2, Ok(3000)));
    assert_eq!(reposted(&mut tracker), [2]);
    assert_eq!(tracker.audit(Lane::Bulk), []);
    for _ in 0..3 {
        assert_eq!((tracker.audit(Lane::Bulk), reposted(&mut tracker)), (vec![B], vec![]));
    }

    // B might have gone on to slot 1, until it completes a later one.
    tracker.handle_completion(received(B, 0, Ok(2000)));
    assert_eq!((tracker.audit(Lane::Bulk), reposted(&mut tracker)), (vec![B], vec![0]));
    tracker.handle_completion(received(B, 3, Ok(0)));
    assert_eq!((tracker.audit(Lane::Bulk), reposted(&mut tracker)), (vec![], vec![3, 1]));
    assert_eq!(tracker.overtaken(Lane::Bulk), 0);
}

#[test]
fn a_slot_that_nothing_has_overtaken_stays_with_the_device() {
    let mut tracker = tracker();
    tracker.close(A);
    tracker.forget(A);
    for _ in 0..3 {
        assert_eq!((tracker.audit(Lane::Bulk), reposted(&mut tracker)), (vec![], vec![]));
    }
}

#[test]
fn no_slot_is_doubted_on_a_device_that_drains_its_queue_pairs() {
    let mut tracker = tracker();
    tracker.close(A);
    Lane::BOTH.into_iter().for_each(|lane| tracker.on_drained(A, lane));
    tracker.forget(A);
    assert!(!tracker.may_lose_slots(&[]));
}
