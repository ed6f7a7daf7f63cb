//! Peers that are silent, slow, or only idle.

use std::time::Duration;

use super::fabric::*;
use crate::protocol::*;

const CLIENT: usize = 1;
const TICK: Duration = Duration::from_millis(100);
/// The default interval and timeout.
const PATIENCE_TICKS: u32 = 150;

fn pass(fabric: &mut Fabric, ticks: u32) {
    for _ in 0..ticks {
        fabric.tick(TICK);
        fabric.settle();
    }
}

fn silence(fabric: &mut Fabric) {
    for node in [SERVER, CLIENT] {
        fabric.nodes[node].pipes[0].is_stuck = true;
    }
}

fn closed(fabric: &Fabric) -> [Option<CloseReason>; 2] {
    [SERVER, CLIENT].map(|node| fabric.nodes[node].closed[0].as_deref().cloned())
}

const SILENT: Option<CloseReason> = Some(CloseReason::Silent(Duration::from_secs(10)));

fn with_a_waiting_call(setup: &Setup) -> (Fabric, CallKey) {
    let mut fabric = Fabric::new(setup);
    let key = fabric.call(CLIENT, message(pattern(0, 8), true), None);
    fabric.settle();
    (fabric, key)
}

#[test]
fn both_ends_give_up_on_a_silent_peer_after_the_interval_and_the_timeout() {
    let (mut fabric, key) = with_a_waiting_call(&Setup::default());
    silence(&mut fabric);
    pass(&mut fabric, PATIENCE_TICKS);
    assert_eq!(closed(&fabric), [None, None]);
    assert!(fabric.at(CLIENT).is_suspect(ONLY));
    pass(&mut fabric, 1);
    assert_eq!(closed(&fabric), [SILENT, SILENT]);
    assert!(fabric.at(CLIENT).call(key).failure().unwrap().may_have_run);
}

#[test]
fn calls_that_each_time_out_still_add_up_to_a_silence() {
    let mut fabric = Fabric::new(&Setup::default());
    silence(&mut fabric);
    for _ in 0..PATIENCE_TICKS / 10 {
        fabric.call(CLIENT, message(pattern(0, 8), true), Some(TICK / 2));
        pass(&mut fabric, 10);
    }
    pass(&mut fabric, 1);
    assert_eq!(closed(&fabric), [None, SILENT]);
}

#[test]
fn a_call_may_wait_for_an_hour_on_the_least_quota() {
    let (mut fabric, _) = with_a_waiting_call(&Setup { slots: [3, 1], ..Setup::default() });
    let before = fabric.delivered;
    pass(&mut fabric, 36_000);
    assert_eq!(closed(&fabric), [None, None]);
    let packets = fabric.delivered - before;
    assert!((2 * 700..8 * 720).contains(&packets), "{packets}");
}

#[test]
fn an_idle_connection_is_not_pinged_unless_it_is_always_watched() {
    let (mut fabric, key) = with_a_waiting_call(&Setup::default());
    fabric.at(CLIENT).release(key);
    pass(&mut fabric, PATIENCE_TICKS);
    let before = fabric.delivered;
    pass(&mut fabric, 10 * PATIENCE_TICKS);
    assert_eq!(fabric.delivered, before);

    fabric.at(SERVER).watch_always(ONLY);
    pass(&mut fabric, 10 * PATIENCE_TICKS);
    assert_eq!(closed(&fabric), [None, None]);
    silence(&mut fabric);
    pass(&mut fabric, PATIENCE_TICKS + 1);
    assert_eq!(closed(&fabric), [SILENT, None]);
}

#[test]
fn a_pause_of_this_end_is_not_held_against_the_peer() {
    let (mut fabric, _) = with_a_waiting_call(&Setup::default());
    pass(&mut fabric, 20);
    silence(&mut fabric);
    pass(&mut fabric, PATIENCE_TICKS / 2);
    fabric.tick(Duration::from_secs(3600));
    fabric.settle();
    assert_eq!(closed(&fabric), [None, None]);
}

#[test]
fn a_ping_gets_through_a_link_that_is_saturated_one_way() {
    // A packet every 0.1 to 1.5 s, so the backlog would last for many times the timeout.
    for ticks_per_packet in [1, 4, 7, 15] {
        let (mut fabric, _) = with_a_waiting_call(&Setup::default());
        for seed in 0..2000 {
            fabric.call(CLIENT, message(pattern(seed, MAX_INLINE_BYTES), true), None);
        }
        for tick in 0..10 * PATIENCE_TICKS {
            fabric.tick(TICK);
            if tick % ticks_per_packet == 0 {
                fabric.step();
            }
        }
        assert!(fabric.nodes[SERVER].incoming.len() < 2000);
        assert_eq!(closed(&fabric), [None, None], "at {ticks_per_packet} ticks a packet");
    }
}

#[test]
fn with_keepalive_off_a_silent_peer_is_kept() {
    let keepalive = KeepaliveLimits { interval: None, ..KeepaliveLimits::default() };
    let limits = Limits { keepalive, ..Limits::default() };
    let (mut fabric, _) = with_a_waiting_call(&Setup { limits, ..Setup::default() });
    pass(&mut fabric, 20);
    silence(&mut fabric);
    pass(&mut fabric, 10 * PATIENCE_TICKS);
    assert_eq!(closed(&fabric), [None, None]);
}
