//! An episode on real links: a multi-thread runtime, the default wait mode, and loopback.
//!
//! The seed fixes the settings and each caller's choices, but not how the threads interleave.

use std::fmt::Debug;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use tokio::net::TcpSocket;
use tokio::runtime::{Builder, Handle};
use tokio::time::{Instant, sleep, timeout};
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Server, Stats};

use crate::LOOPBACK_THREAD;
use crate::calls::{Line, PATIENCE, call, keep_calling, millis};
use crate::cluster::{Running, holds_nothing_for_calls, lines};
use crate::ledger::{Ledger, Tally, World};

const CLIENTS: usize = 2;
/// Callers that poll their calls in `block_on`, each on a thread outside the runtime's pool.
const BLOCKING_CALLERS: usize = 2;

struct Loopback {
    link: LinkKind,
    ledger: Ledger,
    /// Bound but not listening, so that no other process gets a server's port while it is down.
    ports: [TcpSocket; 3],
    /// Every one that was started. Servers and clients often share the first.
    endpoints: Mutex<Vec<LocalEndpoint>>,
    /// The current channels of each client.
    lines: Mutex<[Vec<Line>; CLIENTS]>,
}

fn reserve_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    socket
}

impl Loopback {
    fn address(&self, server: usize) -> SocketAddr {
        self.ports[server].local_addr().unwrap()
    }

    fn endpoint(&self, random: &mut Rng) -> LocalEndpoint {
        let mut endpoints = self.endpoints.lock().unwrap();
        if let Some(shared) = endpoints.first().filter(|_| random.bool()) {
            return shared.clone();
        }
        // With the default backoff, channels would spend most of a short episode waiting.
        let mut settings = LocalEndpoint::builder()
            .reconnect_backoff(Duration::from_millis(1), Duration::from_millis(20));
        if random.u32(..3) == 0 {
            settings = settings
                .max_concurrent_calls(random.choice([4, 32]).unwrap())
                .reassembly_bytes(2 << 20)
                .idle_timeout(Duration::from_millis(1));
        }
        let endpoint = settings.build().unwrap();
        endpoints.push(endpoint.clone());
        endpoint
    }

    async fn start_server(&self, index: usize, random: &mut Rng) -> Running {
        let server = Server::builder().endpoint(self.endpoint(random));
        let server = server.shutdown_timeout(millis(random, 50));
        Running::start(server, self.address(index), &self.ledger, random).await
    }

    /// Drops the client's channels. Calls that are under way keep theirs until they end.
    fn start_client(&self, index: usize, random: &mut Rng) {
        let endpoint = self.endpoint(random);
        let builders = std::array::from_fn(|server| {
            Channel::builder(self.address(server)).link(self.link).endpoint(endpoint.clone())
        });
        self.lines.lock().unwrap()[index] = lines(&builders, self.link);
    }

    fn any_line(&self, random: &mut Rng) -> Line {
        let client = random.usize(..CLIENTS);
        random.choice(&self.lines.lock().unwrap()[client]).unwrap().clone()
    }

    /// Waits for the next fault, and returns false if the calls have all been made by then. Faults
    /// are paced by calls, so that an episode has as many on a fast machine as on a slow one.
    async fn until_next_fault(&self, calls: u64, random: &mut Rng) -> bool {
        let due = calls.min(self.ledger.calls() + random.u64(..1000));
        while self.ledger.calls() < due {
            sleep(Duration::from_millis(1)).await;
        }
        due < calls
    }

    async fn until_every_endpoint(&self, complaint: &str, holds: impl Fn(&Stats) -> bool) {
        let endpoints = self.endpoints.lock().unwrap().clone();
        for endpoint in endpoints {
            until(complaint, async || endpoint.stats(), &holds).await;
        }
    }
}

async fn until<T: Debug>(
    complaint: &str,
    mut read: impl AsyncFnMut() -> T,
    holds: impl Fn(&T) -> bool,
) {
    let started = Instant::now();
    while let value = read().await
        && !holds(&value)
    {
        assert!(started.elapsed() < PATIENCE, "{complaint}: {value:#?}");
        sleep(Duration::from_millis(2) + started.elapsed() / 8).await;
    }
}

async fn shut_down(server: Running) {
    assert!(timeout(PATIENCE, server.stop()).await.expect("a shutdown has hung"));
}

/// Returns the server, running, once the calls have all been made.
async fn torment_server(
    cluster: Arc<Loopback>,
    index: usize,
    calls: u64,
    mut random: Rng,
) -> Running {
    let mut server = cluster.start_server(index, &mut random).await;
    while cluster.until_next_fault(calls, &mut random).await {
        if random.bool() {
            cluster.ledger.note("faults: server shut down", index as u64);
            shut_down(server).await;
        } else {
            cluster.ledger.note("faults: server dropped", index as u64);
            server.abort().await;
        }
        sleep(millis(&mut random, 10)).await;
        server = cluster.start_server(index, &mut random).await;
    }
    server
}

async fn torment_clients(cluster: Arc<Loopback>, calls: u64, mut random: Rng) {
    while cluster.until_next_fault(calls, &mut random).await {
        let index = random.usize(..CLIENTS);
        cluster.ledger.note("faults: channels dropped", index as u64);
        cluster.start_client(index, &mut random);
    }
}

async fn episode(link: LinkKind, calls: u64, mut random: Rng) -> Tally {
    let (ledger, ports) = (Ledger::new(World::Real), [(); 3].map(|()| reserve_port()));
    let (endpoints, lines) = Default::default();
    let cluster = Arc::new(Loopback { link, ledger: ledger.clone(), ports, endpoints, lines });
    (0..CLIENTS).for_each(|index| cluster.start_client(index, &mut random));
    let torment =
        |index| tokio::spawn(torment_server(cluster.clone(), index, calls, random.fork()));
    let servers: Vec<_> = (0..cluster.ports.len()).map(torment).collect();
    let mut tasks = vec![tokio::spawn(torment_clients(cluster.clone(), calls, random.fork()))];
    for caller in 0..BLOCKING_CALLERS + random.choice([6, 32, 100]).unwrap() {
        let cluster = cluster.clone();
        let any_line = move |random: &mut Rng| cluster.any_line(random);
        let calling = keep_calling(ledger.clone(), any_line, calls, random.fork());
        tasks.push(match caller < BLOCKING_CALLERS {
            true => tokio::task::spawn_blocking(|| Handle::current().block_on(calling)),
            false => tokio::spawn(calling),
        });
    }
    try_join_all(tasks).await.unwrap();
    let servers = join_all(servers).await;
    let tally = ledger.tally();

    let no_handlers = |&handlers: &usize| handlers == 0;
    until("handlers have outlived their calls", async || ledger.live_handlers(), no_handlers).await;
    let complaint = "calls, buffers or quota have not come back";
    cluster.until_every_endpoint(complaint, holds_nothing_for_calls).await;

    let lines = std::mem::take(&mut *cluster.lines.lock().unwrap());
    for line in lines.into_iter().flatten() {
        // The channel may still be backing off from the last fault.
        let calling = async || call(&ledger, line.clone(), &mut random, true).await;
        until(&format!("{:?} has not recovered", line.channel), calling, |&answered| answered)
            .await;
    }

    join_all(servers.into_iter().map(|server| shut_down(server.unwrap()))).await;
    let is_empty = |stats: &Stats| (stats.connections, stats.lent_slots) == (0, 0);
    cluster.until_every_endpoint("connections are left", is_empty).await;
    drop(cluster);
    let tasks = async || Handle::current().metrics().num_alive_tasks();
    until("tasks are left", tasks, |&tasks| tasks == 0).await;
    tally
}

pub(crate) fn run(link: LinkKind, seed: u64, calls: u64) -> Tally {
    let (mut random, mut runtime) = (Rng::with_seed(seed), Builder::new_multi_thread());
    runtime.worker_threads(random.usize(2..=4)).thread_name(LOOPBACK_THREAD).enable_all();
    runtime.build().unwrap().block_on(episode(link, calls, random))
}
