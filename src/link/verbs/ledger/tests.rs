use std::collections::HashSet;

use super::*;
use crate::link::verbs::bindings::{IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR};

const DEPTH: u32 = 8;
const SLOTS: u32 = 8;
const MTU: u32 = 1024;
const FLUSHED: Fault = Fault::Status(IBV_WC_WR_FLUSH_ERR);
const A: ConnectionId = ConnectionId::new(0);
const B: ConnectionId = ConnectionId::new(1);
const C: ConnectionId = ConnectionId::new(2);

/// A ledger with three connections, which is all that it allows, and every slot posted in order.
fn ledger() -> Ledger {
    let mut ledger = Ledger::new([DEPTH; 2], 3);
    ledger.grow_send_pool(Lane::Bulk, SLOTS);
    ledger.grow_receive_pool(Lane::Bulk, SLOTS);
    assert_eq!(reposted(&mut ledger).len(), SLOTS as usize);
    for id in [A, B, C] {
        ledger.open(id, [bulk_pair(id) + 1, bulk_pair(id)]).unwrap();
        ledger.connect(id, MTU, [0, 0]);
    }
    ledger
}

fn bulk_pair(id: ConnectionId) -> u32 {
    100 + 2 * id.index() as u32
}

fn reposted(ledger: &mut Ledger) -> Vec<u32> {
    ledger.post_receives(Lane::Bulk).collect()
}

fn sent(id: ConnectionId, sequence: u64, outcome: Result<u32, Fault>) -> Completion {
    Completion { work: Work::Send { sequence }, queue_pair: bulk_pair(id), outcome }
}

fn received(id: ConnectionId, slot: u32, outcome: Result<u32, Fault>) -> Completion {
    let work = Work::Receive { lane: Lane::Bulk, slot };
    Completion { work, queue_pair: bulk_pair(id), outcome }
}

/// Sends buffered packets until it is refused, and returns their buffers.
fn flood(ledger: &mut Ledger, id: ConnectionId) -> Vec<u32> {
    let mut buffers = Vec::new();
    while ledger.room(id, Lane::Bulk).is_ok() {
        buffers.extend(ledger.begin_send(id, Lane::Bulk, false).unwrap().1);
    }
    ledger.refuse(id, Lane::Bulk);
    buffers
}

fn called(ledger: &mut Ledger) -> Vec<ConnectionId> {
    let mut called = Vec::new();
    ledger.call_waiters(|id| called.push(id));
    called
}

#[test]
fn the_send_queue_never_overflows_however_late_its_completions() {
    let mut ledger = ledger();
    let (mut posted, mut finished, mut signals) = (0, 0, 0);
    let mut coming = std::collections::VecDeque::new();
    while posted < 1000 {
        while ledger.room(A, Lane::Bulk).is_ok() {
            let (sequence, _) = ledger.begin_send(A, Lane::Bulk, true).unwrap();
            if ledger.signal(A, Lane::Bulk, sequence, false) {
                coming.push_back(sequence);
                signals += 1;
            }
            posted += 1;
        }
        assert_eq!(posted - finished, u64::from(DEPTH));
        assert_eq!(ledger.begin_send(A, Lane::Bulk, true), None);
        ledger.refuse(A, Lane::Bulk);

        let sequence = coming.pop_front().expect("a full queue has a completion coming");
        assert_eq!(ledger.settle(sent(A, sequence, Ok(0))), Some(Report::Writable(A)));
        finished = sequence + 1;
    }
    assert_eq!(signals, posted / u64::from(DEPTH / 2));
}

#[test]
fn a_connection_keeps_its_share_of_the_completion_queue_until_it_is_forgotten() {
    let mut ledger = ledger();
    let extra = ConnectionId::new(3);
    ledger.close(A);
    let refusal = ledger.open(extra, [7, 8]);
    assert!(matches!(refusal, Err(VerbsError::TooManyConnections { limit: 3 })));
    assert_eq!(ledger.owner(7), None);

    ledger.forget(A, [Some(0); 2]);
    ledger.open(extra, [7, 8]).unwrap();
}

#[test]
fn a_failed_completion_does_not_strand_the_rest_of_its_batch() {
    let mut ledger = ledger();
    let held = flood(&mut ledger, A).len() as u64;
    let fault = Fault::Status(IBV_WC_RETRY_EXC_ERR);
    let batch = [
        received(B, 0, Ok(10)),
        sent(A, 0, Err(fault)),
        received(A, 1, Err(FLUSHED)),
        sent(A, held - 1, Err(FLUSHED)),
        received(C, 2, Ok(0)),
        received(B, 3, Ok(20)),
    ];
    let reports: Vec<_> = batch.into_iter().filter_map(|it| ledger.settle(it)).collect();

    let packet = |slot, length| Report::Packet { connection: B, lane: Lane::Bulk, slot, length };
    let failed = |id, fault| Report::Failed(id, Lane::Bulk, fault);
    let empty = failed(C, Fault::InvalidLength);
    assert_eq!(reports, [packet(0, 10), failed(A, fault), empty, packet(3, 20)]);
    assert_eq!(reposted(&mut ledger), [0, 1, 2, 3]);
    assert_eq!(flood(&mut ledger, B).len() as u64, held);
}

#[test]
fn a_closed_connections_buffers_are_not_reused_until_its_queue_pairs_are_gone() {
    let mut ledger = ledger();
    let lent: HashSet<_> = flood(&mut ledger, A).into_iter().collect();
    ledger.close(A);
    let others = [flood(&mut ledger, B), flood(&mut ledger, C)].concat();
    assert!(others.iter().all(|buffer| !lent.contains(buffer)));

    ledger.forget(A, [Some(0); 2]);
    assert!(flood(&mut ledger, C).iter().any(|buffer| lent.contains(buffer)));
}

#[test]
fn nothing_is_reported_of_a_closing_connection() {
    let mut ledger = ledger();
    flood(&mut ledger, A);
    ledger.close(A);
    for completion in [sent(A, 0, Ok(0)), received(A, 0, Ok(1)), sent(A, 1, Err(FLUSHED))] {
        assert_eq!(ledger.settle(completion), None);
    }
    assert_eq!(reposted(&mut ledger), [0]);
}

#[test]
fn stalled_peers_leave_send_buffers_for_the_others() {
    let mut ledger = ledger();
    assert_eq!([A, B, C].map(|id| flood(&mut ledger, id).len()), [4, 2, 1]);
}

#[test]
fn a_connection_without_buffers_is_called_when_another_frees_one() {
    let mut ledger = ledger();
    let (last, _) =
        (0..SLOTS).filter_map(|_| ledger.begin_send(A, Lane::Bulk, false)).max().unwrap();
    assert_eq!([flood(&mut ledger, C), flood(&mut ledger, B)], [[], []]);
    assert!(!ledger.has_turns());

    ledger.settle(sent(A, 0, Ok(0)));
    assert_eq!(called(&mut ledger), [C]);
    // C leaves its turn unused, which must not strand B.
    assert_eq!(called(&mut ledger), [B]);
    ledger.settle(sent(A, last, Ok(0)));
    assert_eq!(called(&mut ledger), []);
}

#[test]
fn a_swallowed_slot_is_reclaimed_but_never_one_that_is_being_filled() {
    let mut ledger = ledger();
    // B is part of the way through slot 0, A dies part of the way through slot 1, and C fills 2.
    ledger.close(A);
    ledger.forget(A, [Some(0), Some(1)]);
    ledger.settle(received(C, 2, Ok(3 * MTU)));
    assert_eq!(reposted(&mut ledger), [2]);
    for _ in 0..3 {
        ledger.audit(Lane::Bulk, |id| Some(if id == B { 1 } else { 3 }));
        assert_eq!(reposted(&mut ledger), []);
    }

    ledger.settle(received(B, 0, Ok(MTU + 1)));
    ledger.audit(Lane::Bulk, |id| Some(if id == B { 2 } else { 3 }));
    assert_eq!(reposted(&mut ledger), [0, 1]);
    assert_eq!(ledger.swallowed(Lane::Bulk), 0);
}

#[test]
fn a_slot_that_nothing_has_overtaken_stays_with_the_device() {
    let mut ledger = ledger();
    ledger.close(A);
    ledger.forget(A, [None; 2]);
    for _ in 0..3 {
        ledger.audit(Lane::Bulk, |_| Some(0));
        assert_eq!(reposted(&mut ledger), []);
    }
}
