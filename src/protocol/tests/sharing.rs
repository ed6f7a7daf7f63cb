//! Several protocols that share budgets and a port, as the workers of one endpoint do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::fabric::*;
use crate::congestion::{
    self, Arbiter, Controller, Demand, Grant, Path, PeerGroup, Rate, Receiver,
};
use crate::protocol::*;
use crate::units::{ConnectionId, Lane, Time};

const KIB: usize = 1 << 10;

/// Two servers with one client each.
fn sharing_budgets(change: impl FnOnce(&mut Limits)) -> [Fabric; 2] {
    let mut setup = Setup::default();
    change(&mut setup.limits);
    setup.budgets = Some(SharedBudgets::new(&setup.limits));
    // On a shorter path a slow sender would count as stalled, and make way without losing anything.
    [(); 2].map(|()| Fabric::far(&setup, Duration::from_millis(500)))
}

fn request(fabric: &mut Fabric, client: usize, size: usize) -> CallKey {
    let key = fabric.call(client, message(pattern(0, size), true), None);
    fabric.settle();
    key
}

#[test]
fn the_calls_in_progress_are_limited_together_and_one_worker_may_have_them_all() {
    let [mut first, mut second] = sharing_budgets(|it| it.overload.calls_in_progress = 10);
    let accepted = |fabric: &mut Fabric| {
        (0..20).for_each(|_| _ = request(fabric, 1, 8));
        fabric.at(SERVER).call_count()
    };
    assert_eq!((accepted(&mut first), accepted(&mut second)), (10, 0));
    let served = first.accept().unwrap();
    first.at(SERVER).release(served);
    assert_eq!(accepted(&mut second), 1);
    drop(first);
    assert_eq!(accepted(&mut second), 10);
}

/// Has a server ask for a large request, whose chunks do not come.
fn stall(fabric: &mut Fabric, size: usize) -> CallKey {
    request(fabric, 1, size);
    let served = fabric.accept().unwrap();
    fabric.nodes[1].pipes[0].is_stuck = true;
    fabric.at(SERVER).read(served, usize::MAX).unwrap();
    fabric.settle();
    served
}

#[test]
fn a_transfer_waits_for_memory_that_another_worker_holds() {
    let [mut holder, mut waiter] = sharing_budgets(|it| it.reassembly_bytes = 1024 * KIB);
    let (held, waiting) = (stall(&mut holder, 500 * KIB), stall(&mut waiter, 500 * KIB));
    waiter.nodes[1].pipes[0].is_stuck = false;
    waiter.settle();
    assert_eq!(waiter.at(SERVER).counters().buffered_bytes, 0);
    holder.at(SERVER).release(held);
    let retry = waiter.at(SERVER).next_timeout().unwrap();
    waiter.advance(retry.since(waiter.now));
    assert_eq!(waiter.fetch(SERVER, waiting).unwrap().bytes.len(), 500 * KIB);
}

#[test]
fn a_slow_sender_loses_its_memory_to_a_waiter_on_another_worker() {
    let [mut holder, mut waiter] = sharing_budgets(|it| it.reassembly_bytes = 1024 * KIB);
    let (held, _) = (stall(&mut holder, 2000 * KIB), stall(&mut waiter, 500 * KIB));
    [&mut waiter, &mut holder].into_iter().for_each(|it| it.nodes[1].pipes[0].is_stuck = false);
    for _ in 0..24 {
        waiter.tick(Duration::from_secs(1));
        waiter.settle();
        holder.tick(Duration::from_secs(1));
        holder.step();
    }
    assert_eq!(
        holder.at(SERVER).call(held).failure().unwrap().cause,
        Cause::Reset(ResetCause::TooSlow)
    );
}

#[test]
fn unfetched_replies_are_bounded_together_and_cost_the_worker_that_holds_most() {
    const BUDGET: usize = 1024 * KIB;
    let mut workers = sharing_budgets(|it| it.overload.unsent_reply_bytes = BUDGET);
    for fabric in &mut workers {
        (0..100).for_each(|_| _ = request(fabric, 1, 8));
        fabric.set_full(SERVER, 0, true);
    }
    // Returns how many calls each worker has shed.
    let mut reply = |worker: usize, calls: usize| {
        for _ in 0..calls {
            let served = workers[worker].accept().unwrap();
            workers[worker].write(SERVER, served, message(pattern(0, 50 * KIB), true));
            let held = workers.iter_mut().map(|it| it.at(SERVER).unsent_reply_bytes());
            assert!(held.sum::<usize>() <= BUDGET);
        }
        workers.iter_mut().for_each(|fabric| fabric.tick(Duration::ZERO));
        workers.each_mut().map(|fabric| fabric.at(SERVER).counters().shed_calls)
    };
    assert_eq!(reply(0, 17), [0, 0]);
    assert_eq!(reply(1, 3), [3, 0]);
    reply(1, 90);
    reply(0, 80);
}

/// Runs workers whose clients always have large requests to send. Returns each one's share of a
/// line of 100 Gbit/s. Timers fire only on multiples of `timer_micros`.
fn shares_of_the_line(workers: &mut [Fabric], timer_micros: u64) -> Vec<f64> {
    const MICROS: u64 = 30_000;
    let (mut bytes, mut held) = (vec![0; workers.len()], vec![Vec::new(); workers.len()]);
    for fabric in workers.iter_mut() {
        for client in (1..fabric.nodes.len()).flat_map(|client| [client; 2]) {
            fabric.call(client, message(pattern(0, 256 * KIB), true), None);
        }
    }
    for micro in 0..MICROS {
        for ((fabric, bytes), held) in workers.iter_mut().zip(&mut bytes).zip(&mut held) {
            fabric.now += Duration::from_micros(1);
            if micro % timer_micros == 0 {
                fabric.advance(Duration::ZERO);
            }
            for client in 1..fabric.nodes.len() {
                fabric.transmit(client);
                while fabric.deliver(client, 0, Lane::Short) {}
            }
            // A worker takes two chunks in this time at most, which is a little more than the line.
            let clients = (1..fabric.nodes.len()).cycle().skip(micro as usize % 6).take(6);
            let next_size = |fabric: &Fabric, client: usize| {
                fabric.nodes[client].pipes[0].packets[1].front().map(Vec::len)
            };
            let sizes = clients.filter_map(|it| {
                next_size(fabric, it).filter(|_| fabric.deliver(it, 0, Lane::Bulk))
            });
            *bytes += sizes.take(2).map(|size| size - wire::CHUNK_HEADER_BYTES).sum::<usize>();
            held.extend(std::iter::from_fn(|| fabric.accept()));
            held.retain(|&key| {
                let Ok(Read::Item(_)) = fabric.at(SERVER).read(key, usize::MAX) else {
                    return true;
                };
                let client = fabric.at(SERVER).call(key).open_connection().unwrap().index() + 1;
                fabric.at(SERVER).release(key);
                fabric.call(client, message(pattern(0, 256 * KIB), true), None);
                false
            });
            fabric.transmit(SERVER);
            (0..fabric.nodes.len() - 1)
                .for_each(|it| while fabric.deliver(SERVER, it, Lane::Short) {});
        }
    }
    let line = Rate::from_gbps(100.0).bytes_in(Duration::from_micros(MICROS));
    bytes.into_iter().map(|bytes| bytes as f64 / line as f64).collect()
}

/// Notes the most active senders, and the most senders of large items, that it is told of.
#[derive(Debug, Default)]
struct Watcher(Arc<[AtomicU32; 2]>);

impl Controller for Watcher {
    fn needs(&self) -> congestion::Signals {
        congestion::Signals::GRANTS
    }

    fn receiver(&self, _: &Path) -> Box<dyn Receiver> {
        Box::new(Self(self.0.clone()))
    }
}

impl Receiver for Watcher {
    fn allowance(&mut self, _: Time, active_senders: u32) -> u32 {
        self.0[0].fetch_max(active_senders, Ordering::Relaxed);
        u32::MAX
    }

    fn poll_grant(&mut self, _: Time, demand: &Demand) -> Grant {
        self.0[1].fetch_max(demand.senders, Ordering::Relaxed);
        Grant::Now(demand.bytes)
    }
}

fn on_one_port(controller: Arc<dyn Controller>, clients: &[usize], is_shared: bool) -> Vec<Fabric> {
    let arbiter = is_shared.then(|| Arbiter::new(Rate::from_gbps(100.0)));
    let setup = Setup { controller, arbiter, slots: [64, 16], ..Setup::default() };
    clients.iter().map(|&clients| Fabric::new(&Setup { clients, ..setup.clone() })).collect()
}

fn shaped() -> Arc<dyn Controller> {
    congestion::lookup("shaped-quota").unwrap()
}

#[test]
fn four_workers_fill_one_line_between_them_however_coarse_their_timers() {
    let total = |controller, is_shared, timer_micros| -> f64 {
        shares_of_the_line(&mut on_one_port(controller, &[1; 4], is_shared), timer_micros)
            .iter()
            .sum()
    };
    let apart = total(shaped(), false, 1);
    assert!(apart > 3.5, "{apart}");
    for timer_micros in [1, 1000] {
        // They may be a timer's tick and one round ahead of the line, which is 4% of this run.
        let together = total(shaped(), true, timer_micros);
        assert!((0.9..1.045).contains(&together), "{together} with timers of {timer_micros} µs");
    }
    let unshaped = total(Setup::default().controller, true, 1);
    assert!(unshaped > 4.0, "{unshaped}");
}

#[test]
fn a_lone_worker_is_not_held_back_by_its_port() {
    let share = |is_shared| shares_of_the_line(&mut on_one_port(shaped(), &[2], is_shared), 1);
    assert_eq!(share(true), share(false));
}

#[test]
fn a_port_is_shared_by_peer_and_not_by_worker_or_connection() {
    let (mut workers, group) = (on_one_port(shaped(), &[3, 2], true), PeerGroup::default());
    for connection in (0..2).map(ConnectionId::new) {
        workers[1].at(SERVER).set_peer_group(connection, group.clone());
    }
    let shares = shares_of_the_line(&mut workers, 1);
    assert!((2.7..3.3).contains(&(shares[0] / shares[1])), "{shares:?}");
    workers[1].cut(1);
    assert!(!group.is_unused());
    workers[1].cut(2);
    assert!(group.is_unused());
}

#[test]
fn a_controller_is_told_the_fan_in_of_the_whole_port() {
    let watcher = Arc::new(Watcher::default());
    let fan_in = || watcher.0.each_ref().map(|it| it.swap(0, Ordering::Relaxed));
    let mut workers = on_one_port(watcher.clone(), &[3, 2], true);
    for fabric in &mut workers {
        for client in 1..fabric.nodes.len() {
            fabric.call(client, message(pattern(0, 1024 * KIB), true), None);
        }
        fabric.steps(2);
    }
    assert_eq!(fan_in(), [5, 5]);
    workers[0].settle();
    fan_in();
    workers[0].tick(Duration::from_secs(1));
    request(&mut workers[1], 1, 8);
    assert_eq!(fan_in(), [2, 2]);
}
