//! The controllers that ship, and those that users register.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::future::join_all;
use weir_rpc::congestion::{
    self, Arrival, Controller, Demand, Feedback, Grant, Lane, Pace, Rate, Receiver, Sender, Time,
};
use weir_rpc::{Channel, ErrorKind, LinkKind, Server};
use weir_tests::control::Settings;
use weir_tests::pb::Order;
use weir_tests::{Path, payload};

use crate::support::*;

on_every_link![
    the_two_ends_can_choose_any_built_in_controllers,
    a_registered_sender_paces_both_lanes,
    a_registered_window_moves_on_feedback,
    a_registered_receiver_sizes_the_grants,
];

once![an_unknown_controller_is_refused_with_the_choices];

async fn the_two_ends_can_choose_any_built_in_controllers(link: LinkKind) {
    const NAMES: [&str; 2] = ["shaped-quota", "none"];
    for theirs in NAMES {
        let settings = Settings { congestion: Some(theirs.into()), ..Settings::default() };
        let server = ServerProcess::with(link, settings).await;
        for ours in NAMES {
            let channel = connect(link, Channel::builder(server.address()).congestion(ours)).await;
            let client = Client::new(Path::Native, channel);
            join_all([MIB, 0, 100, 300 * KIB, 4 * KIB].map(|size| client.assert_echoes(size)))
                .await;
            server.until_logged(&["accepted", ours]).await;
        }
    }
}

/// Keeps to a fixed pace, grants little at a time, and counts what it is told.
#[derive(Clone, Debug)]
struct Fixed {
    pace: Pace,
    counts: Arc<Counts>,
}

#[derive(Debug, Default)]
struct Counts {
    sent_bytes: AtomicU64,
    acked_bytes: AtomicU64,
    round_trips: AtomicU64,
    largest_chunk: AtomicU64,
}

const GRANT_BYTES: u64 = 3000;

impl Controller for Fixed {
    fn sender(&self, _: &congestion::Path) -> Box<dyn Sender> {
        Box::new(self.clone())
    }

    fn receiver(&self, _: &congestion::Path) -> Box<dyn Receiver> {
        Box::new(self.clone())
    }
}

impl Sender for Fixed {
    fn on_sent(&mut self, _: Time, bytes: u64) {
        self.counts.sent_bytes.fetch_add(bytes, Relaxed);
    }

    fn on_feedback(&mut self, _: Time, feedback: &Feedback) {
        self.counts.acked_bytes.fetch_add(feedback.acked_bytes, Relaxed);
        self.counts.round_trips.fetch_add(feedback.rtt.is_some().into(), Relaxed);
    }

    fn pace(&mut self, _: Time) -> Pace {
        self.pace
    }
}

impl Receiver for Fixed {
    fn on_arrival(&mut self, _: Time, arrival: &Arrival) -> bool {
        if arrival.lane == Lane::Bulk {
            self.counts.largest_chunk.fetch_max(arrival.bytes, Relaxed);
        }
        false
    }

    fn poll_grant(&mut self, _: Time, _: &Demand) -> Grant {
        Grant::Now(GRANT_BYTES)
    }
}

async fn client_with(
    name: &str,
    pace: Pace,
    link: LinkKind,
) -> (ServerProcess, Client, Arc<Counts>) {
    let (name, counts) = (format!("{name}-{link}"), Arc::<Counts>::default());
    congestion::register(&name, Fixed { pace, counts: counts.clone() }).unwrap();
    let server = ServerProcess::start(link).await;
    let channel = connect(link, Channel::builder(server.address()).congestion(name)).await;
    (server, Client::new(Path::Native, channel), counts)
}

/// Sends `calls` payloads at once, and asks for nothing back.
async fn send(client: &Client, calls: usize, size: usize) {
    let order = Order { payload: payload(size), ..fetch(&[0]) };
    for outcome in join_all((0..calls).map(|_| client.unary(order.clone()))).await {
        outcome.unwrap();
    }
}

async fn a_registered_sender_paces_both_lanes(link: LinkKind) {
    let rate = Rate::from_bits_per_second(4e6);
    let (_server, client, counts) =
        client_with("rate", Pace::UNLIMITED.with_rate(rate), link).await;
    for (calls, size) in [(1, 250_000), (125, 2000)] {
        let started = Instant::now();
        send(&client, calls, size).await;
        // At this rate they take 500 ms, less the last packet's share.
        assert!(started.elapsed() > Duration::from_millis(450), "{:?}", started.elapsed());
    }
    assert!(counts.sent_bytes.load(Relaxed) >= 500_000);
}

async fn a_registered_window_moves_on_feedback(link: LinkKind) {
    let (_server, client, counts) =
        client_with("window", Pace::UNLIMITED.with_window(1), link).await;
    tokio::join!(send(&client, 1, 250_000), send(&client, 125, 2000));
    until(async || counts.acked_bytes.load(Relaxed), |&bytes| bytes >= 500_000).await;
    assert!(counts.acked_bytes.load(Relaxed) <= counts.sent_bytes.load(Relaxed));
    assert!(counts.round_trips.load(Relaxed) > 0);
}

async fn a_registered_receiver_sizes_the_grants(link: LinkKind) {
    let (_server, client, counts) = client_with("grants", Pace::UNLIMITED, link).await;
    // Connecting has sent a larger one.
    counts.largest_chunk.store(0, Relaxed);
    client.assert_echoes(200 * KIB).await;
    assert_eq!(counts.largest_chunk.load(Relaxed), GRANT_BYTES);
}

async fn an_unknown_controller_is_refused_with_the_choices() {
    let port = ReservedPort::new();
    let client = Channel::builder(port.address()).congestion("reno").connect().await.unwrap_err();
    let server = Server::builder().congestion("reno").bind(ANY_PORT).await.unwrap_err();
    for error in [client, server] {
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert_mentions(error, &["reno", "shaped-quota", "none"]);
    }
}
