//! A congestion controller of your own, run on a live link and then in the simulator.

use std::error::Error;
use std::time::{Duration, Instant};

use bytes::Bytes;
use weir_rpc::congestion::{self, Controller, Feedback, Pace, Path, Sender, Signals, Time};
use weir_rpc::sim::{Pfc, Scenario};
use weir_rpc::{Channel, Method, Server, native};

/// A window that grows by a packet each round trip, and halves when the round trip has tripled.
#[derive(Debug)]
struct Sawtooth;

impl Controller for Sawtooth {
    fn sender(&self, path: &Path) -> Box<dyn Sender> {
        let (packet, target) = (path.mtu.into(), 3 * path.base_rtt);
        Box::new(Window { bytes: 8 * packet, packet, target, next_change: Time::ZERO })
    }

    /// A link that cannot supply these refuses the controller.
    fn needs(&self) -> Signals {
        Signals::DELAY
    }
}

/// The state of one connection. It is handed the time, so it runs on a simulated clock too.
struct Window {
    bytes: u64,
    packet: u64,
    target: Duration,
    next_change: Time,
}

impl Sender for Window {
    fn on_feedback(&mut self, now: Time, feedback: &Feedback) {
        let Some(rtt) = feedback.rtt.filter(|_| now >= self.next_change) else { return };
        self.next_change = now + rtt;
        let bytes = if rtt > self.target { self.bytes / 2 } else { self.bytes + self.packet };
        self.bytes = bytes.clamp(self.packet, 1000 * self.packet);
    }

    fn pace(&mut self, _: Time) -> Pace {
        Pace::UNLIMITED.with_window(self.bytes)
    }
}

async fn run_live(controller: &str) -> Result<(), Box<dyn Error>> {
    let echo = native::Service::new("example.Echo").raw("Echo", |bytes| async { Ok(bytes) });
    let server = Server::builder().congestion(controller).add_native_service(echo);
    let server = server.bind("127.0.0.1:0").await?;
    let channel = Channel::builder(server.local_addr()).congestion(controller);
    tokio::spawn(server.serve());

    let channel = channel.connect().await?;
    let (method, request) = (Method::new("/example.Echo/Echo"), Bytes::from(vec![7; 1 << 20]));
    let started = Instant::now();
    let reply = native::Client::new(channel.clone()).raw(&method, request).await?;
    let (bytes, packets) = (reply.len(), channel.stats().packets_sent);
    println!(
        "live {controller}: {packets} packets echoed {bytes} bytes in {:?}",
        started.elapsed()
    );
    Ok(())
}

fn simulate(controller: &str) -> Result<(), Box<dyn Error>> {
    let outcome = Scenario::built_in("incast")?.prepare(controller, Pfc::On, 1)?.run(|_| {});
    if let Some(failure) = outcome.failure {
        return Err(failure.into());
    }
    println!("simulated {controller}: {} bytes in the longest queue", outcome.peak_queue_bytes);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    congestion::register("sawtooth", Sawtooth)?;
    for controller in ["none", "sawtooth"] {
        run_live(controller).await?;
        simulate(controller)?;
    }
    Ok(())
}
