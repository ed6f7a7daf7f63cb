//! Limits, and what idle connections cost.

use std::collections::VecDeque;
use std::time::Duration;

use super::fabric::*;
use crate::protocol::*;
use crate::units::Lane;

const KIB: usize = 1 << 10;
const A_SECOND: Duration = Duration::from_secs(1);

fn limited(clients: usize, change: impl FnOnce(&mut Limits)) -> Fabric {
    let mut setup = Setup { clients, slots: [64 + 3 * clients as u32, 8], ..Setup::default() };
    change(&mut setup.limits);
    Fabric::new(&setup)
}

fn request(size: usize) -> Item {
    message(pattern(size, size), true)
}

fn cause(fabric: &mut Fabric, node: usize, key: CallKey) -> Option<(Cause, bool)> {
    fabric.at(node).call(key).failure().map(|error| (error.cause.clone(), error.may_have_run))
}

/// Offers `load` calls a millisecond, with 20 ms to finish, to a server that does 4 in that time and
/// in order. Returns the replies that came in time, and the server's most calls and bytes.
fn offer(load: usize, calls_in_progress: usize) -> (usize, usize, usize) {
    const CLIENTS: usize = 4;
    let mut fabric = limited(CLIENTS, |it| it.overload.calls_in_progress = calls_in_progress);
    let (mut waiting, mut working) = (VecDeque::new(), Vec::new());
    let (mut good, mut most_calls, mut most_bytes) = (0, 0, 0);
    for _ in 0..300 {
        for client in (1..=CLIENTS).cycle().take(load) {
            let key = fabric.call(client, request(100), Some(Duration::from_millis(20)));
            waiting.push_back((client, key));
        }
        fabric.settle();
        most_calls = most_calls.max(fabric.at(SERVER).call_count());
        most_bytes = most_bytes.max(fabric.at(SERVER).counters().buffered_bytes);
        while working.len() < 4
            && let Some(key) = fabric.accept()
        {
            match fabric.at(SERVER).read(key, 0) {
                Ok(Read::Item(_)) => working.push(key),
                _ => drop(fabric.at(SERVER).release(key)),
            }
        }
        fabric.advance(Duration::from_millis(1));
        for key in working.drain(..) {
            fabric.write(SERVER, key, request(8));
            fabric.at(SERVER).release(key);
        }
        fabric.settle();
        waiting.retain(|&(client, key)| {
            let has_ended = !fabric.at(client).call(key).is_unanswered();
            if has_ended {
                good += usize::from(matches!(fabric.at(client).read(key, 0), Ok(Read::Item(_))));
                fabric.at(client).release(key);
            }
            !has_ended
        });
    }
    (good, most_calls, most_bytes)
}

#[test]
fn ten_times_its_capacity_leaves_a_server_its_goodput_and_flat_memory() {
    let (peak, ..) = offer(4, 40);
    let (twice, ten_times) = (offer(8, 40), offer(40, 40));
    assert_eq!(peak, 1200);
    assert_eq!(ten_times, (peak, 40, 40 * 164));
    assert_eq!(twice, ten_times);

    // The same server with no limit works on calls that are about to expire.
    let (good, calls, _) = offer(40, usize::MAX);
    assert!(good < peak / 5 && calls > 700, "{good} replies, {calls} calls");
}

#[test]
fn a_refused_call_never_ran_and_still_counts_towards_a_go_away() {
    let mut fabric = limited(1, |it| it.overload.calls_in_progress = 1);
    let [first, refused] = [8, 50 * KIB].map(|size| fabric.call(1, request(size), None));
    fabric.settle();
    assert_eq!(cause(&mut fabric, 1, refused), Some((Cause::Reset(ResetCause::Busy), false)));
    assert_eq!(fabric.at(SERVER).counters().shed_calls, 1);

    let served = fabric.accept().unwrap();
    fabric.write(SERVER, served, request(8));
    fabric.at(SERVER).release(served);
    let last = fabric.call(1, request(8), None);
    fabric.settle();
    fabric.at(SERVER).go_away(ONLY);
    fabric.settle();
    assert_eq!((cause(&mut fabric, 1, first), cause(&mut fabric, 1, last)), (None, None));
}

#[test]
fn unfetched_replies_are_bounded_and_cost_the_client_that_holds_most() {
    const BUDGET: usize = 1024 * KIB;
    let mut fabric = limited(3, |it| it.overload.unsent_reply_bytes = BUDGET);
    let mut calls = Vec::new();
    for client in [3].into_iter().chain([1, 2].repeat(100)).chain([3]) {
        calls.push((client, fabric.call(client, request(8), None)));
        fabric.settle();
    }
    (0..3).for_each(|connection| fabric.set_full(SERVER, connection, true));
    while let Some(served) = fabric.accept() {
        fabric.write(SERVER, served, request(50 * KIB));
        fabric.at(SERVER).release(served);
        fabric.settle();
        assert!(fabric.at(SERVER).unsent_reply_bytes() <= BUDGET);
    }
    (0..3).for_each(|connection| fabric.set_full(SERVER, connection, false));
    fabric.settle();
    let mut shed = 0;
    for (client, key) in calls {
        if let Err(error) = fabric.fetch(client, key) {
            assert_eq!((error.cause, client < 3), (Cause::Reset(ResetCause::Unfetched), true));
            shed += 1;
        }
        fabric.at(client).release(key);
    }
    assert!(shed >= 200 - BUDGET / (50 * KIB));
    fabric.assert_all_is_back();
}

/// Has a client announce large requests that the server asks for, and then send no chunk.
fn stall(fabric: &mut Fabric, client: usize, calls: usize, size: usize) -> Vec<CallKey> {
    let keys = (0..calls).map(|_| fabric.call(client, request(size), None)).collect();
    fabric.transmit(client);
    while fabric.deliver(client, 0, Lane::Short) {}
    fabric.nodes[client].pipes[0].is_stuck = true;
    while let Some(key) = fabric.accept() {
        fabric.at(SERVER).read(key, usize::MAX).unwrap();
    }
    keys
}

#[test]
fn two_slow_peers_leave_room_for_the_largest_request_of_a_third() {
    let mut fabric = limited(3, |it| it.reassembly_bytes = 1024 * KIB);
    for client in [1, 2] {
        stall(&mut fabric, client, 20, 64 * KIB);
    }
    assert_eq!(fabric.at(SERVER).counters().buffered_bytes, 768 * KIB);
    fabric.call(3, request(256 * KIB), None);
    // Without a turn in which the others could be given all the grants.
    fabric.transmit(3);
    fabric.deliver(3, 0, Lane::Short);
    let key = fabric.accept().unwrap();
    fabric.at(SERVER).read(key, usize::MAX).unwrap();
    assert_eq!(fabric.at(SERVER).counters().buffered_bytes, 1024 * KIB);
}

#[test]
fn a_peer_that_trickles_loses_its_memory_to_one_that_has_waited() {
    for size in [256 * KIB, 1500 * KIB] {
        let holders = if size > 256 * KIB { 1 } else { 4 };
        let mut setup = Setup { clients: holders + 1, slots: [80, 16], ..Setup::default() };
        (setup.limits.reassembly_bytes, setup.limits.progress_timeout) = (1024 * KIB, 3 * A_SECOND);
        // On a shorter path they would count as stalled, and make way without losing anything.
        let mut fabric = Fabric::far(&setup, A_SECOND / 2);
        let slow: Vec<_> =
            (1..=holders).map(|it| (it, stall(&mut fabric, it, 1, size)[0])).collect();
        fabric.call(holders + 1, request(size), None);
        fabric.settle();
        let waiter = fabric.accept().unwrap();
        fabric.at(SERVER).read(waiter, usize::MAX).unwrap();
        // A chunk every other second is enough to keep a connection open.
        for _ in 0..4 {
            fabric.tick(2 * A_SECOND);
            for &(client, _) in &slow {
                fabric.nodes[client].pipes[0].is_stuck = false;
                while fabric.deliver(client, 0, Lane::Short) {}
                fabric.deliver(client, 0, Lane::Bulk);
                fabric.nodes[client].pipes[0].is_stuck = true;
            }
            fabric.settle();
        }
        slow.iter().for_each(|&(client, _)| fabric.nodes[client].pipes[0].is_stuck = false);
        let shed = slow.iter().filter_map(|&(client, key)| cause(&mut fabric, client, key));
        assert_eq!(shed.collect::<Vec<_>>(), [(Cause::Reset(ResetCause::TooSlow), true)]);
        assert_eq!(fabric.fetch(SERVER, waiter).unwrap().bytes.len(), size);
    }
}

fn answer_all(fabric: &mut Fabric, client: usize, calls: usize) {
    let keys: Vec<_> = (0..calls).map(|_| fabric.call(client, request(100), None)).collect();
    fabric.settle();
    while let Some(key) = fabric.accept() {
        fabric.write(SERVER, key, request(100));
        fabric.at(SERVER).release(key);
    }
    for key in keys {
        fabric.fetch(client, key).unwrap();
        fabric.at(client).release(key);
    }
}

fn let_rest(fabric: &mut Fabric) {
    for _ in 0..5 {
        fabric.tick(A_SECOND);
        fabric.settle();
    }
}

#[test]
fn ticks_visit_only_the_connections_that_are_in_use() {
    let mut fabric = limited(30, |_| ());
    (1..=30).for_each(|client| answer_all(&mut fabric, client, 3));
    assert_eq!(fabric.at(SERVER).parts().0.active_count(), 30);
    let_rest(&mut fabric);
    assert_eq!(fabric.at(SERVER).parts().0.active_count(), 0);
    answer_all(&mut fabric, 7, 3);
    assert_eq!(fabric.at(SERVER).parts().0.active_count(), 1);
    fabric.assert_all_is_back();
}

#[test]
fn a_connection_at_rest_keeps_no_buffers_and_no_late_frame_finds_its_next_call() {
    let mut fabric = limited(1, |_| ());
    let first_id = fabric.connection(1).slots.next_id().unwrap();
    answer_all(&mut fabric, 1, 1000);
    let_rest(&mut fabric);
    for node in [SERVER, 1] {
        let connection = fabric.connection(node);
        assert_eq!(connection.packet.capacity() + connection.queue.capacity(), 0);
        assert_eq!(connection.slots.capacity(), 0);
    }
    fabric.call(1, request(8), None);
    let (connections, calls, _) = fabric.at(1).parts();
    let slots = &connections[ONLY].slots;
    let found = calls.table.find(slots, first_id).map(|(key, _)| key);
    assert_eq!((slots.occupants().count(), found), (1, None));
    answer_all(&mut fabric, 1, 1000);
}
