//! Statistics, spans, and what a handler can learn of its caller.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Request};
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level, Span};
use weir_rpc::{Channel, LinkKind, MethodStats, Peer, Server};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    both_ends_count_calls_and_errors_by_method,
    latency_covers_the_handlers_time,
    gauges_show_what_is_held,
    a_handler_runs_in_a_span_that_names_its_method_and_client,
    a_call_runs_in_a_span,
    handlers_learn_their_peer,
];

once![
    both_ends_count_errors_by_status_code,
    clients_that_come_and_go_add_no_series,
    connections_are_counted_by_link,
];

async fn both_ends_count_calls_and_errors_by_method(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        client.assert_echoes(8).await;
        client.assert_echoes(50 * KIB).await;
        failure(client.unary(fail(Code::NotFound, "")).await, Code::NotFound);
        client.upload(stream::iter([echo(1), echo(2)])).await.unwrap();
        client.download(fetch(&[1, 2])).await.unwrap().into_inner().assert_rest(&[1, 2]).await;
        drop(client.download(wait("")).await.unwrap());
        failure(client.call_by_path("/suite.Missing/Unary").await, Code::Unimplemented);
    }
    server.until_no_calls_are_left().await;

    let expected = |unknown: &str| {
        let known = [("Unary", 27, 9), ("Upload", 9, 0), ("Download", 18, 9)];
        let known =
            known.map(|(name, calls, errors)| (format!("/suite.Puppet/{name}"), calls, errors));
        known.into_iter().chain([(unknown.into(), 9, 9)]).collect::<BTreeSet<_>>()
    };
    let stats = server.channel(Path::Tonic).await.stats();
    let called = stats.client.iter().map(|it| (it.path().to_owned(), it.calls(), it.errors()));
    assert_eq!(called.collect::<BTreeSet<_>>(), expected("/suite.Missing/Unary"));
    assert_eq!(BTreeSet::from_iter(server.report().await.methods), expected("(other)"));
    assert!(stats.server.is_empty());
    assert_mentions(stats, &["connections 3", "p99", "/suite.Puppet/Unary"]);
}

async fn latency_covers_the_handlers_time(link: LinkKind) {
    const HELD: Duration = Duration::from_millis(50);
    let puppet = Puppet::default();
    let server = Server::builder().add_service(puppet.tonic()).bind(ANY_PORT).await;
    let channel = serve_here(link, server).await;
    let started = Instant::now();
    let call = tokio::spawn(Client::new(Path::Tonic, channel.clone()).unary(wait("held")));
    until(async || puppet.journal.progress("held"), |progress| progress.started == 1).await;
    tokio::time::sleep(HELD).await;
    puppet.journal.release("held");
    call.await.unwrap().unwrap();

    let stats = until(async || channel.stats(), |stats| stats.live_calls == 0).await;
    // Histograms keep two significant figures.
    let possible = HELD.mul_f64(0.99)..started.elapsed().mul_f64(1.01);
    for method in [&stats.client[0], &stats.server[0]] {
        assert!(possible.contains(&method.latency(0.5)), "{stats}");
    }
}

async fn gauges_show_what_is_held(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let channel = server.channel(Path::Native).await;
    let client = Client::new(Path::Native, channel.clone());
    let unread = client.download(fetch(&[1000, 100 * KIB])).await.unwrap();
    let stats = until(async || channel.stats(), |it| it.buffered_bytes >= 100 << 10).await;
    assert_eq!((stats.connections, stats.live_calls), (1, 1));
    assert!(stats.packets_sent > 0 && stats.lent_slots > 0, "{stats:?}");

    let report = server.report().await;
    for (pairs, pinned) in
        [(stats.queue_pairs, stats.pinned_bytes), (report.queue_pairs, report.pinned_bytes)]
    {
        assert_eq!(
            (pairs, pinned > 0),
            if link == LinkKind::Rdma { (2, true) } else { (0, false) }
        );
    }
    drop(unread);
    server.until_no_calls_are_left().await;
}

async fn a_handler_runs_in_a_span_that_names_its_method_and_client(link: LinkKind) {
    let server = ServerProcess::with(link, Settings { verbose: true, ..Settings::default() }).await;
    for client in server.clients().await {
        client.unary(tagged(&client.name, echo(8))).await.unwrap();
        server.until_logged(&["serve{", "/suite.Puppet/Unary", "client=", &client.name]).await;
    }
}

async fn a_call_runs_in_a_span(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    // With only one subscriber in the process, tracing would let whichever thread first reaches a
    // span decide for all whether it is wanted.
    let _second = Dispatch::new(NoSubscriber::new());
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::DEBUG).with_test_writer();
    let _default = tracing::subscriber::set_default(subscriber.finish());
    for client in Client::all(&server.channel(Path::Tonic).await) {
        let (sender, span) = std::sync::mpsc::channel();
        let orders =
            stream::iter([echo(8)]).inspect(move |_| sender.send(Span::current()).unwrap());
        client.upload(orders).await.unwrap();
        let span = span.recv().unwrap();
        assert_eq!(span.metadata().map(|span| span.name()), Some("call"));
        assert!(span.has_field("method"));
    }
}

async fn handlers_learn_their_peer(link: LinkKind) {
    let seen = Arc::new(Mutex::new(None));
    let slot = seen.clone();
    let note = move |request: Request<()>| {
        *slot.lock().unwrap() = request.extensions().get::<Peer>().cloned();
        Ok(request)
    };
    let puppet = Puppet::default();
    for server in [
        Server::builder().add_service(InterceptedService::new(puppet.tonic(), note.clone())),
        Server::builder().add_native_service(puppet.native().with_interceptor(note)),
    ] {
        let server = server.bind(ANY_PORT).await;
        let address = server.as_ref().unwrap().local_addr();
        Client::new(Path::Native, serve_here(link, server).await).assert_echoes(8).await;
        let peer = seen.lock().unwrap().take().unwrap();
        assert_eq!((peer.link, peer.local_addr), (link, address));
        assert!(peer.remote_addr.ip().is_loopback() && peer.remote_addr != address);
    }
}

async fn start(server: weir_rpc::ServerBuilder) -> SocketAddr {
    let server = server.bind(ANY_PORT).await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());
    address
}

async fn both_ends_count_errors_by_status_code() {
    let puppet = Puppet::default();
    let server = Server::builder().add_service(puppet.tonic()).bind(ANY_PORT).await;
    let channel = serve_here(LinkKind::Tcp, server).await;
    for client in Client::all(&channel) {
        client.assert_echoes(8).await;
        for code in [Code::NotFound, Code::NotFound, Code::Internal, Code::Aborted] {
            failure(client.unary(fail(code, "")).await, code);
        }
        let dropped = tokio::spawn(client.unary(wait(&client.name)));
        until(async || puppet.journal.progress(&client.name), |it| it.started == 1).await;
        dropped.abort();
        let mut late = Request::new(wait("late"));
        late.set_timeout(Duration::from_millis(100));
        failure(client.unary(late).await, Code::DeadlineExceeded);
    }
    let stats = until(async || channel.stats(), |stats| stats.live_calls == 0).await;
    let errors = |method: &MethodStats| -> Vec<_> {
        method.errors_by_code().filter(|&(_, errors)| errors > 0).collect()
    };
    let expected = [
        (Code::Cancelled, 3),
        (Code::DeadlineExceeded, 3),
        (Code::NotFound, 6),
        (Code::Aborted, 3),
        (Code::Internal, 3),
    ];
    assert_eq!([errors(&stats.client[0]), errors(&stats.server[0])], [expected; 2]);
    let line = r#"weir_server_errors_total{method="/suite.Puppet/Unary",code="NotFound"} 6"#;
    assert_mentions(stats.to_prometheus(), &[line]);
}

async fn clients_that_come_and_go_add_no_series() {
    let server = Server::builder().add_service(Puppet::default().tonic());
    let address = start(server).await;
    let observer = connect(LinkKind::Tcp, Channel::builder(address)).await;
    let series_after = async |clients| {
        for _ in 0..clients {
            let builder = Channel::builder(address).endpoint(small_endpoint());
            let client = Client::new(Path::Native, connect(LinkKind::Tcp, builder).await);
            // A call that fails is always counted for its peer.
            failure(client.unary(fail(Code::NotFound, "")).await, Code::NotFound);
        }
        let page = observer.stats().to_prometheus();
        let names = page.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned()));
        names.collect::<BTreeSet<_>>()
    };
    let (first, later) = (series_after(1).await, series_after(70).await);
    assert_eq!(later.difference(&first).next(), None);
    let line = r#"weir_server_peer_errors_total{peer="127.0.0.1"} 71"#;
    assert_mentions(observer.stats().to_prometheus(), &[line]);
}

async fn connections_are_counted_by_link() {
    let serving = small_endpoint();
    let server = |link| Server::builder().link(link).endpoint(serving.clone());
    let serve = |link| start(server(link).add_service(Puppet::default().tonic()));
    let (weir, only_grpc) = (serve(LinkKind::Auto).await, serve(LinkKind::Grpc).await);
    let endpoint = small_endpoint();
    let mut channels = Vec::new();
    for (address, link) in
        [(weir, LinkKind::Tcp), (weir, LinkKind::Shm), (only_grpc, LinkKind::Auto)]
    {
        let builder = Channel::builder(address).link(link).endpoint(endpoint.clone());
        channels.push(builder.connect().await.unwrap());
        Client::new(Path::Native, channels.last().unwrap().clone()).assert_echoes(8).await;
    }
    let expected = ["grpc", "shm", "tcp"].map(|link| (link.to_owned(), 1)).into();
    let calling = channels[0].stats();
    assert_eq!(calling.client_connections_by_link, expected);
    assert!(calling.server_connections_by_link.is_empty());
    assert_mentions(calling.to_prometheus(), &[r#"weir_client_connections{link="grpc"} 1"#]);
    assert_eq!(serving.stats().server_connections_by_link, expected);
}
