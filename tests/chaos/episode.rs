//! Callers call while faults strike. Then the faults end, and everything must recover.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use tokio::time::sleep;
use weir_rpc::Stats;
use weir_rpc::fault::Host;

use crate::calls::{call, keep_calling, millis};
use crate::cluster::{Cluster, Running, holds_nothing_for_calls};
use crate::ledger::Tally;

/// Longer than any handshake, keepalive or progress timeout.
const SETTLE: Duration = Duration::from_secs(45);

/// Mostly brief, but at times beyond the tight timeouts, or the default ones.
fn outage(random: &mut Rng) -> Duration {
    let most = match random.u32(..40) {
        0 => 25_000,
        1..8 => 1000,
        _ => 50,
    };
    millis(random, most)
}

async fn stall(
    cluster: &Cluster,
    routes: &[(&Host, &Host)],
    meanwhile: impl FnOnce(),
    time: Duration,
) {
    routes.iter().for_each(|(from, to)| cluster.network.stall(from, to));
    meanwhile();
    sleep(time).await;
    routes.iter().for_each(|(from, to)| cluster.network.resume(from, to));
}

/// Returns the server, running, once the calls have all been made.
async fn torment_server(
    cluster: Arc<Cluster>,
    index: usize,
    calls: u64,
    mut random: Rng,
) -> Running {
    let Cluster { network, ledger, clients, .. } = &*cluster;
    let (host, random) = (&cluster.servers[index], &mut random);
    let mut server = cluster.start_server(host, random).await;
    while ledger.calls() < calls {
        sleep(millis(random, 400)).await;
        let client = random.choice(clients).unwrap();
        let note = |fault| ledger.note(fault, index as u64);
        match random.u32(..12) {
            0..3 => {
                note("faults: cut");
                network.cut(client, host);
            }
            3..6 => {
                note("faults: stall");
                let routes = [(client, host), (host, client)];
                let routes = random.choice([&routes[..], &routes[..1], &routes[1..]]).unwrap();
                stall(&cluster, routes, || (), outage(random)).await;
            }
            6..8 => {
                note("faults: delay");
                for (from, to) in [(client, host), (host, client)] {
                    let most = random.choice([0, 1, 3, 3, 20]).unwrap();
                    network.delay(from, to, Duration::ZERO..=Duration::from_millis(most));
                }
            }
            8..10 => {
                note("faults: server killed");
                // Half the time its clients do not hear of it, as when the power fails.
                let unheard = clients.each_ref().map(|client| (host, client));
                let unheard = &unheard[..if random.bool() { 2 } else { 0 }];
                stall(&cluster, unheard, || host.kill(), outage(random)).await;
                assert!(!server.stop().await, "a killed server went on serving");
                server = cluster.start_server(host, random).await;
            }
            _ => {
                note("faults: server shut down");
                assert!(server.stop().await);
                sleep(millis(random, 30)).await;
                server = cluster.start_server(host, random).await;
            }
        }
    }
    server
}

async fn torment_clients(cluster: Arc<Cluster>, calls: u64, mut random: Rng) {
    while cluster.ledger.calls() < calls {
        sleep(millis(&mut random, 1500)).await;
        let index = random.usize(..cluster.clients.len());
        cluster.ledger.note("faults: client killed", index as u64);
        cluster.clients[index].kill();
        cluster.start_client(index, &mut random);
    }
}

fn assert_every_endpoint(cluster: &Cluster, what: &str, holds: impl Fn(&Stats) -> bool) {
    for endpoint in cluster.endpoints.lock().unwrap().iter() {
        let stats = endpoint.stats();
        assert!(holds(&stats), "{what}: {stats:#?} of {endpoint:?}");
    }
}

pub(crate) async fn run(seed: u64, calls: u64) -> Tally {
    let mut random = Rng::with_seed(seed);
    let cluster = Cluster::new(seed, &mut random);
    (0..cluster.clients.len()).for_each(|index| cluster.start_client(index, &mut random));
    let torment =
        |index| tokio::spawn(torment_server(cluster.clone(), index, calls, random.fork()));
    let servers: Vec<_> = (0..cluster.servers.len()).map(torment).collect();
    let mut tasks = vec![tokio::spawn(torment_clients(cluster.clone(), calls, random.fork()))];
    let callers = random.choice([4, 32, 100, 100, 200, 200]).unwrap();
    // Few callers mean many restarts for each call, and TLS handshakes would take all the time.
    for _ in 0..if cluster.tls.is_some() { 200 } else { callers } {
        let (ledger, cluster) = (cluster.ledger.clone(), cluster.clone());
        let any_line = move |random: &mut Rng| cluster.any_line(random);
        tasks.push(tokio::spawn(keep_calling(ledger, any_line, calls, random.fork())));
    }
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    let servers = join_all(servers).await;
    let (ledger, tally) = (cluster.ledger.clone(), cluster.ledger.tally());

    sleep(SETTLE).await;
    assert_eq!(ledger.live_handlers(), 0, "handlers have outlived their calls");
    assert_every_endpoint(
        &cluster,
        "calls, buffers or quota have not come back",
        holds_nothing_for_calls,
    );

    let lines = std::mem::take(&mut *cluster.lines.lock().unwrap());
    for line in lines.into_iter().flatten() {
        let channel = line.channel.clone();
        assert!(call(&ledger, line, &mut random, true).await, "{channel:?} has not recovered");
    }

    for server in servers {
        assert!(server.unwrap().stop().await);
    }
    sleep(SETTLE).await;
    assert_every_endpoint(&cluster, "connections are left", |stats| {
        (stats.connections, stats.lent_slots) == (0, 0)
    });
    drop(cluster);
    sleep(SETTLE).await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0, "tasks are left");
    tally
}
