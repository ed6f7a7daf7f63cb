//! Connecting again, and sending calls again.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::stream;
use tokio::time::sleep;
use tonic::Code;
use weir_rpc::fault::Network;
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Server, was_never_sent};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_host_links![
    calls_of_every_shape_that_were_never_sent_go_to_the_restarted_server,
    a_call_that_may_have_run_is_retried_only_if_it_is_idempotent,
];

once![
    a_retry_that_finds_no_server_still_says_that_the_call_may_have_run,
    retries_end_at_their_limit,
    retries_end_at_the_deadline,
    what_has_gone_too_far_is_not_retried,
    an_upload_that_is_answered_with_unavailable_is_sent_again_whole,
    a_large_reply_that_is_cut_short_is_fetched_again,
    idempotent_calls_ride_out_a_link_that_flaps,
    calls_fail_fast_and_attempts_back_off_while_the_server_is_down,
    waiting_for_ready_ends_with_the_server_or_names_the_last_error,
];

paused![a_large_upload_that_a_stopping_server_never_took_goes_to_the_next];

const EVERY_METHOD: [&str; 1] = ["/suite.Puppet/*"];

/// A server behind a relay, and a builder for channels through that.
async fn relayed() -> (ServerProcess, Relay, weir_rpc::ChannelBuilder) {
    let server = ServerProcess::start(LinkKind::Tcp).await;
    let relay = Relay::to(server.address()).await;
    let builder = Channel::builder(relay.address).link(LinkKind::Tcp);
    (server, relay, builder)
}

async fn flap(relay: &Relay, channel: &Channel) {
    let before = channel.stats().client.iter().map(|it| it.errors()).sum::<u64>();
    relay.set(Weather::Down);
    until(
        async || channel.stats().client,
        |all| all.iter().map(|it| it.errors()).sum::<u64>() > before,
    )
    .await;
    relay.set(Weather::Up);
}

async fn calls_of_every_shape_that_were_never_sent_go_to_the_restarted_server(link: LinkKind) {
    let port = ReservedPort::new();
    let settings = Settings { max_concurrent_calls: Some(1), ..port.settings() };
    let server = ServerProcess::with(link, settings).await;
    let channel = connect(link, Channel::builder(port.address()).wait_for_ready(true)).await;
    let hog = tokio::spawn(Client::new(Path::Native, channel.clone()).unary(wait("hog")));
    server.until_tag("hog", |progress| progress.started == 1).await;

    let order = |size| tagged("queued", echo(size));
    let calls = join_all(Client::all(&channel).map(async |client| {
        let orders = [3, 100 * KIB, 5].map(order);
        let (small, large, upload, download, exchange) = tokio::join!(
            client.unary(order(8)),
            client.unary(with_metadata(order(MIB), &[("echo", "kept")])),
            client.upload(stream::iter(orders.clone())),
            client.download(order(9)),
            client.exchange(stream::iter(orders)),
        );
        assert_payload(&small.unwrap().into_inner().payload, 8);
        assert_eq!(large.as_ref().unwrap().metadata().get("echo").unwrap(), "kept");
        assert_payload(&large.unwrap().into_inner().payload, MIB);
        assert_eq!(upload.unwrap().into_inner().uploaded_bytes, 100 * KIB as u64 + 8);
        download.unwrap().into_inner().assert_rest(&[9]).await;
        exchange.unwrap().into_inner().assert_rest(&[3, 100 * KIB, 5]).await;
    }));
    let (_, server) = tokio::join!(calls, async {
        until(async || channel.stats().live_calls, |&calls| calls == 16).await;
        server.kill().await;
        ServerProcess::with(link, port.settings()).await
    });
    failure(hog.await.unwrap(), Code::Unavailable);
    assert_eq!(server.progress("queued").await.started, 3 * 9);
    assert_eq!(server.progress("hog").await.started, 0);
    assert_eq!(channel.stats().retries, 15);
}

async fn a_call_that_may_have_run_is_retried_only_if_it_is_idempotent(link: LinkKind) {
    let port = ReservedPort::new();
    let server = ServerProcess::with(link, port.settings()).await;
    let builder = Channel::builder(port.address()).wait_for_ready(true);
    let start = async |method| {
        let channel = connect(link, builder.clone().idempotent([method])).await;
        Client::all(&channel).map(|client| tokio::spawn(client.unary(wait("twice"))))
    };
    let (marked, unmarked) =
        (start("/suite.Puppet/Unary").await, start("/suite.Puppet/Upload").await);
    server.until_tag("twice", |progress| progress.started == 6).await;
    server.kill().await;
    for call in unmarked {
        assert!(!was_never_sent(&failure(call.await.unwrap(), Code::Unavailable)));
    }
    let server = ServerProcess::with(link, port.settings()).await;
    server.release("twice").await;
    for call in marked {
        assert_payload(&call.await.unwrap().unwrap().into_inner().payload, 8);
    }
    assert_eq!(server.progress("twice").await.started, 3);
}

async fn a_retry_that_finds_no_server_still_says_that_the_call_may_have_run() {
    let (server, relay, builder) = relayed().await;
    let channel = builder.idempotent(EVERY_METHOD).connect_lazy();
    let calls = Client::all(&channel).map(|client| tokio::spawn(client.unary(wait("ran"))));
    server.until_tag("ran", |progress| progress.started == 3).await;
    relay.set(Weather::Down);
    for call in calls {
        let status = failure(call.await.unwrap(), Code::Unavailable);
        assert_mentions(status.message(), &["may have run", "on retrying, cannot connect"]);
        assert!(!was_never_sent(&status));
    }
}

async fn retries_end_at_their_limit() {
    let (server, relay, builder) = relayed().await;
    for limit in [0, 2] {
        let builder = builder.clone().idempotent(EVERY_METHOD).wait_for_ready(true);
        let (channel, tag) = (builder.max_retries(limit).connect_lazy(), limit.to_string());
        let call = tokio::spawn(Client::new(Path::Native, channel.clone()).unary(wait(&tag)));
        for runs in 1..=limit as usize + 1 {
            server.until_tag(&tag, |progress| progress.started == runs).await;
            flap(&relay, &channel).await;
        }
        failure(call.await.unwrap(), Code::Unavailable);
        assert_eq!(channel.stats().retries, u64::from(limit));
    }
}

async fn retries_end_at_the_deadline() {
    const DEADLINE: Duration = Duration::from_secs(2);
    let (server, relay, builder) = relayed().await;
    let builder = builder.idempotent(EVERY_METHOD).wait_for_ready(true).max_retries(u32::MAX);
    let channel = builder.connect().await.unwrap();
    let hasty = builder.timeout(DEADLINE).connect().await.unwrap();
    let calls = Client::all(&hasty).map(|client| tokio::spawn(client.unary(wait("late"))));
    server.until_tag("late", |progress| progress.started == 3).await;
    // If a retry had the whole timeout again, this would never end.
    while !calls.iter().all(|call| call.is_finished()) {
        relay.set(Weather::Down);
        until(async || channel.stats().connections, |&count| count == 0).await;
        relay.set(Weather::Up);
        sleep(DEADLINE / 8).await;
    }
    for call in calls {
        assert!(!was_never_sent(&failure(call.await.unwrap(), Code::DeadlineExceeded)));
    }
    assert!(channel.stats().retries >= 3);
}

/// A reply that has begun, and an upload that its server has read too much of to keep.
async fn what_has_gone_too_far_is_not_retried() {
    let (server, relay, builder) = relayed().await;
    let channel = builder.idempotent(EVERY_METHOD).wait_for_ready(true).connect_lazy();
    for client in Client::all(&channel) {
        let mut replies = client.download(wait("")).await.unwrap().into_inner();
        replies.assert_next(8).await;
        let (sender, orders) = open_stream([echo(MIB), echo(MIB), tagged(&client.name, echo(MIB))]);
        let upload = tokio::spawn(client.upload(orders));
        server.until_tag(&client.name, |progress| progress.started == 1).await;
        // By this reply, the client has heard how much the server has read.
        client.assert_echoes(8).await;
        sender.unbounded_send(wait(&client.name)).unwrap();
        server.until_tag(&client.name, |progress| progress.started == 2).await;
        flap(&relay, &channel).await;
        failure(replies.next().await, Code::Unavailable);
        failure(upload.await.unwrap(), Code::Unavailable);
    }
    assert_eq!(channel.stats().retries, 0);
}

async fn an_upload_that_is_answered_with_unavailable_is_sent_again_whole() {
    let server = ServerProcess::start(LinkKind::Auto).await;
    let channel = Channel::builder(server.address()).idempotent(EVERY_METHOD).max_retries(2);
    for client in Client::all(&channel.connect_lazy()) {
        let order = |size| tagged(&client.name, echo(size));
        let (_open, orders) =
            open_stream([order(3), order(100 * KIB), fail(Code::Unavailable, "busy")]);
        assert_eq!(failure(client.upload(orders).await, Code::Unavailable).message(), "busy");
        assert_eq!(server.progress(&client.name).await.started, 3 * 2);
    }
}

async fn a_large_upload_that_a_stopping_server_never_took_goes_to_the_next() {
    let links = [Some(LinkKind::Auto), cfg!(feature = "stock-tonic").then_some(LinkKind::Grpc)];
    for (link, path) in links.into_iter().flatten().flat_map(|link| Path::ALL.map(|it| (link, it)))
    {
        let (network, puppet) = (Network::new(1), Puppet::default());
        let (store, app) = (network.host("store"), network.host("app"));
        let bind = || {
            let server = Server::builder().endpoint(store.endpoint());
            server.add_native_service(puppet.native()).bind("store:1")
        };
        let (stop, stopping) = tokio::sync::oneshot::channel();
        tokio::spawn(bind().await.unwrap().serve_with_shutdown(async { stopping.await.unwrap() }));
        let channel = Channel::builder("store:1").endpoint(app.endpoint()).link(link);
        let client = Client::new(path, channel.connect().await.unwrap());

        // The client writes all that it may before it hears that the server is going away.
        network.stall(&store, &app);
        stop.send(()).unwrap();
        sleep(Duration::from_millis(10)).await;
        let upload = tokio::spawn(client.upload(stream::iter(vec![tagged("once", echo(MIB)); 5])));
        sleep(Duration::from_millis(10)).await;
        tokio::spawn(bind().await.unwrap().serve());
        network.resume(&store, &app);
        assert_eq!(upload.await.unwrap().unwrap().into_inner().uploaded_bytes, 5 * MIB as u64);
        assert_eq!(puppet.journal.progress("once").started, 5);
    }
}

async fn a_large_reply_that_is_cut_short_is_fetched_again() {
    let (_server, relay, builder) = relayed().await;
    for path in Path::ALL {
        let builder = builder.clone().endpoint(LocalEndpoint::builder().build().unwrap());
        relay.set(Weather::CutAfter(300 * KIB as u64));
        let channel = builder.idempotent(EVERY_METHOD).connect().await.unwrap();
        relay.set(Weather::Up);
        let reply = Client::new(path, channel.clone()).unary(fetch(&[MIB])).await.unwrap();
        assert_payload(&reply.into_inner().payload, MIB);
        assert_eq!(channel.stats().retries, 1);
    }
}

async fn idempotent_calls_ride_out_a_link_that_flaps() {
    let (server, relay, builder) = relayed().await;
    let builder = builder.idempotent(EVERY_METHOD).wait_for_ready(true).max_retries(100);
    let (channel, answered, is_over) = (builder.connect_lazy(), Cell::new(0), Cell::new(false));
    let calling = join_all(Client::all(&channel).map(async |client| {
        for size in [8, 20 * KIB].into_iter().cycle().take_while(|_| !is_over.get()) {
            client.assert_echoes(size).await;
            answered.set(answered.get() + 1);
        }
    }));
    // The others can all be between calls at a cut, and `flap` waits for one to be lost.
    let held = tokio::spawn(Client::new(Path::Native, channel.clone()).unary(wait("held")));
    tokio::join!(calling, async {
        for cuts in 0..20 {
            server.until_tag("held", |progress| progress.started > cuts).await;
            let before = answered.get();
            until(async || answered.get(), |&count| count > before + 3).await;
            flap(&relay, &channel).await;
        }
        is_over.set(true);
    });
    assert!(channel.stats().retries >= 20);
    server.release("held").await;
    held.await.unwrap().unwrap();
}

async fn calls_fail_fast_and_attempts_back_off_while_the_server_is_down() {
    let (_server, relay, builder) = relayed().await;
    relay.set(Weather::Down);
    let (client, started) = (Client::new(Path::Native, builder.connect_lazy()), Instant::now());
    let mut failures = 0;
    while relay.accepted() < 8 {
        assert!(was_never_sent(&failure(client.unary(echo(8)).await, Code::Unavailable)));
        failures += 1;
        sleep(Duration::from_millis(1)).await;
    }
    // Seven pauses from 10 ms, each 1.6 times the last and at least four fifths of that.
    assert!(started.elapsed() >= Duration::from_millis(340), "{:?}", started.elapsed());
    assert!(failures >= 8);

    let patient = LocalEndpoint::builder().reconnect_backoff(AN_HOUR, AN_HOUR).build().unwrap();
    let builder = builder.endpoint(patient);
    let client = Client::new(Path::Tonic, builder.connect_lazy());
    for _ in 0..100 {
        failure(client.unary(echo(8)).await, Code::Unavailable);
    }
    assert_eq!(relay.accepted(), 9);
    // `connect` does not wait for the pause to end.
    relay.set(Weather::Up);
    builder.connect().await.unwrap();
    client.assert_echoes(8).await;
}

async fn waiting_for_ready_ends_with_the_server_or_names_the_last_error() {
    const BRIEF: Duration = Duration::from_millis(500);
    let port = ReservedPort::new();
    let builder = Channel::builder(port.address()).wait_for_ready(true);
    let call = |builder: weir_rpc::ChannelBuilder| {
        tokio::spawn(Client::new(Path::Tonic, builder.connect_lazy()).unary(echo(8)))
    };
    let (patient, hasty) = (call(builder.clone()), call(builder.clone().timeout(BRIEF)));
    let error = builder.clone().connect_timeout(BRIEF).connect().await.unwrap_err();
    assert_mentions(error, &["timed out after 500ms", "refused"]);
    let status = failure(hasty.await.unwrap(), Code::DeadlineExceeded);
    assert_mentions(status.message(), &["while connecting", "refused"]);
    assert!(was_never_sent(&status));
    failure(call(builder.idempotent(["wrong"])).await.unwrap(), Code::FailedPrecondition);

    let _server = ServerProcess::with(LinkKind::Auto, port.settings()).await;
    assert_payload(&patient.await.unwrap().unwrap().into_inner().payload, 8);
}
