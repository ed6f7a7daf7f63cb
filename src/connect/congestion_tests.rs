//! Controllers on live links. A slower machine makes none of these bounds harder to meet.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use crate::congestion::{
    self, Arrival, Controller, Demand, Feedback, Grant, Pace, Path, Rate, Receiver, Sender,
    Signals, Time,
};
use crate::{Channel, LinkKind, LocalEndpoint, Method, Server, Wait, native};

const LINKS: [LinkKind; 2] = [LinkKind::Shm, LinkKind::Tcp];
const PATIENCE: Duration = Duration::from_secs(60);
const MIB: usize = 1 << 20;

/// A server that swallows requests, on a thread of its own.
struct Drain {
    address: SocketAddr,
    endpoint: LocalEndpoint,
    _stop: oneshot::Sender<()>,
}

impl Drain {
    async fn start(spec: &str) -> Self {
        let service = native::Service::new("test.Drain").raw("Put", |_| async { Ok(Bytes::new()) });
        let builder = Server::builder().congestion(spec).add_native_service(service);
        let ((_stop, stopped), (started, start)) = (oneshot::channel(), oneshot::channel());
        let serve = async move {
            let server = builder.bind("127.0.0.1:0").await.unwrap();
            started.send((server.local_addr(), server.endpoint())).unwrap();
            tokio::spawn(server.serve());
            stopped.await
        };
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
        thread::spawn(move || runtime().unwrap().block_on(serve));
        let (address, endpoint) = start.await.unwrap();
        Self { address, endpoint, _stop }
    }

    /// Puts it behind a relay that passes on at most 16 KiB of a socket in a millisecond.
    async fn behind_a_bottleneck(self) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, server) = (listener.local_addr().unwrap(), self.address);
        let relay = move |client: TcpStream| async move {
            let (mut requests, mut to_client) = client.into_split();
            let (mut replies, mut to_server) = TcpStream::connect(server).await?.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut replies, &mut to_client).await });
            let mut buffer = vec![0; 16 << 10];
            while let length @ 1.. = requests.read(&mut buffer).await? {
                to_server.write_all(&buffer[..length]).await?;
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            std::io::Result::Ok(())
        };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client));
            }
        });
        Self { address, ..self }
    }

    async fn connect(&self, spec: &str, link: LinkKind, wait: Wait) -> Channel {
        let endpoint = LocalEndpoint::builder().congestion(spec).wait(wait).build().unwrap();
        let builder = Channel::builder(self.address).endpoint(endpoint).timeout(PATIENCE);
        builder.link(link).connect().await.unwrap()
    }
}

async fn put(channel: &Channel, bytes: usize) -> Duration {
    let (method, request) = (Method::new("/test.Drain/Put"), vec![7; bytes].into());
    let started = Instant::now();
    native::Client::new(channel.clone()).raw(&method, request).await.unwrap();
    started.elapsed()
}

#[tokio::test]
async fn a_rate_cap_binds_on_both_lanes() {
    let drain = Drain::start("none").await;
    // The first packet of each leaves at once.
    let least = Rate::from_gbps(0.02).time_for(240_000);
    for name in ["dcqcn", "rtt-dcqcn", "pacc", "timely"] {
        for (link, wait) in LINKS.into_iter().zip([Wait::Event, Wait::Adaptive]) {
            let channel = drain.connect(&format!("{name}:max-rate=20Mbps"), link, wait).await;
            let large = put(&channel, 256_000).await;
            let started = Instant::now();
            futures::future::join_all((0..64).map(|_| put(&channel, 4000))).await;
            let small = started.elapsed();
            assert!(large > least && small > least, "{name} on {link}: {large:?}, {small:?}");
        }
    }
}

#[tokio::test]
async fn swifts_window_binds() {
    let drain = Drain::start("none").await;
    for link in LINKS {
        for (spec, binds) in [("swift:max-window=1", true), ("none", false)] {
            let channel = drain.connect(spec, link, Wait::Adaptive).await;
            put(&channel, MIB).await;
            let packets = channel.stats().packets_sent;
            assert_eq!(packets >= MIB as u64 / 8192, binds, "{spec} on {link}: {packets} packets");
        }
    }
}

#[tokio::test]
async fn shaped_quotas_window_binds() {
    // What would be one chunk comes in several, while the window opens.
    for link in LINKS {
        let drain = Drain::start("shaped-quota:min-window=1KiB").await;
        let mut packets = Vec::new();
        for drain in [&drain, &Drain::start("none").await] {
            let channel = drain.connect("none", link, Wait::Adaptive).await;
            put(&channel, 64_000).await;
            packets.push(channel.stats().packets_sent);
        }
        assert!(packets[0] >= packets[1] + 3, "{packets:?} on {link}");
    }
}

#[tokio::test]
async fn a_paced_sender_sleeps_between_packets_when_it_waits_for_events() {
    let drain = Drain::start("none").await;
    // A packet every 0.65 ms, which tokio's timers could not keep to.
    let channel = drain.connect("dcqcn:max-rate=100Mbps", LinkKind::Tcp, Wait::Event).await;
    let metrics = tokio::runtime::Handle::current().metrics();
    let (parks, packets) = (metrics.worker_park_count(0), channel.stats().packets_sent);
    put(&channel, MIB).await;
    let parks = metrics.worker_park_count(0) - parks;
    let packets = channel.stats().packets_sent - packets;
    // A driver that polled would yield to the runtime every few microseconds.
    assert!(parks < 10 * packets, "{parks} turns of the runtime for {packets} packets");
}

/// Runs a shipped controller, and notes the deepest cut that its senders make.
#[derive(Clone, Debug)]
struct Watched {
    controller: Arc<dyn Controller>,
    /// The line rate over the lowest rate.
    slowdown: Arc<AtomicU64>,
}

impl Watched {
    fn register(name: &str, spec: &str) -> Arc<AtomicU64> {
        let slowdown = Arc::new(AtomicU64::new(1));
        let controller = congestion::lookup(spec).unwrap();
        congestion::register(name, Self { controller, slowdown: slowdown.clone() }).unwrap();
        slowdown
    }
}

impl Controller for Watched {
    fn sender(&self, path: &Path) -> Box<dyn Sender> {
        Box::new((self.controller.sender(path), path.line_rate, self.slowdown.clone()))
    }

    fn receiver(&self, path: &Path) -> Box<dyn Receiver> {
        self.controller.receiver(path)
    }

    fn needs(&self) -> Signals {
        self.controller.needs()
    }
}

impl Sender for (Box<dyn Sender>, Rate, Arc<AtomicU64>) {
    fn on_feedback(&mut self, now: Time, feedback: &Feedback) {
        self.0.on_feedback(now, feedback);
    }

    fn pace(&mut self, now: Time) -> Pace {
        let (sender, line_rate, slowdown) = self;
        let pace = sender.pace(now);
        let rate = pace.rate.unwrap().bits_per_second();
        slowdown.fetch_max((line_rate.bits_per_second() / rate) as u64, Relaxed);
        pace
    }
}

/// Gives no notices of its own.
#[derive(Debug)]
struct Mute;

impl Controller for Mute {
    fn receiver(&self, _: &Path) -> Box<dyn Receiver> {
        Box::new(Self)
    }
}

impl Receiver for Mute {
    fn on_arrival(&mut self, _: Time, _: &Arrival) -> bool {
        false
    }
}

/// The server has the client's controller, unless `server` names another.
async fn assert_a_queue_slows_senders(server: Option<&str>) {
    // Delay alone must not be what cuts, and the relay's queue must be well above pacc's target.
    let specs = ["dcqcn", "rtt-dcqcn:t-low=30s", "pacc:queue=32KiB"];
    for (index, spec) in specs.into_iter().enumerate() {
        let name = format!("watched-{index}-{}", server.unwrap_or("alike"));
        let slowdown = Watched::register(&name, spec);
        let drain = Drain::start(server.unwrap_or(&name)).await.behind_a_bottleneck().await;
        let channel = drain.connect(&name, LinkKind::Tcp, Wait::Event).await;
        let started = Instant::now();
        while slowdown.load(Relaxed) < 4 {
            assert!(started.elapsed() < PATIENCE, "{spec} never slowed down");
            put(&channel, 3 * MIB).await;
        }
    }
}

#[tokio::test]
async fn a_queue_on_the_way_slows_its_senders() {
    assert_a_queue_slows_senders(None).await;
}

#[tokio::test]
async fn a_receiver_supplies_marks_whatever_its_own_controller() {
    congestion::register("mute", Mute).unwrap();
    assert_a_queue_slows_senders(Some("mute")).await;
}

#[tokio::test]
async fn delay_slows_timely() {
    for link in LINKS {
        let name = format!("watched-timely-{link}");
        let slowdown = Watched::register(&name, "timely:t-low=1ns,t-high=2ns,min-rate=1Gbps");
        let drain = Drain::start("none").await;
        let channel = drain.connect(&name, link, Wait::Adaptive).await;
        let started = Instant::now();
        while slowdown.load(Relaxed) < 50 {
            assert!(started.elapsed() < PATIENCE, "timely on {link} never slowed down");
            put(&channel, MIB).await;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Broken {
    PanicsWhenMade,
    PanicsWhenAsked,
    StopsTheTraffic,
}

impl Controller for Broken {
    fn sender(&self, _: &Path) -> Box<dyn Sender> {
        assert_ne!(*self, Self::PanicsWhenMade);
        Box::new(*self)
    }

    fn receiver(&self, _: &Path) -> Box<dyn Receiver> {
        assert_ne!(*self, Self::PanicsWhenMade);
        Box::new(*self)
    }
}

impl Sender for Broken {
    fn pace(&mut self, _: Time) -> Pace {
        assert_ne!(*self, Self::PanicsWhenAsked);
        Pace::UNLIMITED.with_rate(Rate::from_gbps(f64::NAN))
    }
}

impl Receiver for Broken {
    fn poll_grant(&mut self, _: Time, _: &Demand) -> Grant {
        assert_ne!(*self, Self::PanicsWhenAsked);
        Grant::At(Time::from_nanos(u64::MAX))
    }
}

#[tokio::test]
async fn a_broken_controller_is_counted_and_calls_go_on() {
    for broken in [Broken::PanicsWhenMade, Broken::PanicsWhenAsked, Broken::StopsTheTraffic] {
        let name = format!("{broken:?}").to_lowercase();
        congestion::register(&name, broken).unwrap();
        let drain = Drain::start(&name).await;
        let channel = drain.connect(&name, LinkKind::Shm, Wait::Adaptive).await;
        put(&channel, MIB).await;
        // The client has used its sending half, and the server both.
        assert!(channel.stats().controller_faults >= 1, "{broken:?}");
        assert!(drain.endpoint.stats().controller_faults >= 2, "{broken:?}");
    }
}

#[tokio::test]
async fn hpcc_is_refused_with_the_reason() {
    let error = LocalEndpoint::builder().congestion("hpcc").build().unwrap_err();
    assert!(error.to_string().contains("needs per-hop telemetry"), "{error}");
}
