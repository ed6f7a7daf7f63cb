//! A server that runs on threads of its own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;

use bytes::Bytes;
use tonic::Code;
use weir_rpc::{Channel, ErrorKind, LinkKind, LocalEndpoint, Method, Server, native};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    connections_spread_evenly_and_each_stays_on_its_shard,
    shards_keep_one_cap_one_budget_and_one_set_of_statistics,
    shutdown_lets_the_calls_on_every_shard_end,
];

once![dropping_the_server_ends_its_threads, impossible_shards_are_named];

static THREAD: Method = Method::from_static("/suite.Shard/Thread");

/// Its one method answers with the name of the thread that ran it.
fn names_its_thread() -> native::Service {
    native::Service::new("suite.Shard")
        .raw("Thread", |_| async { Ok(thread::current().name().unwrap().to_owned().into()) })
}

/// Each spelling of one address gets a connection of its own.
async fn nth_connection(link: LinkKind, port: u16, index: usize) -> Channel {
    let host = ["127.0.0.1", "localhost", "127.1", "127.0.1"][index];
    connect(link, Channel::builder(format!("{host}:{port}"))).await
}

async fn connections_spread_evenly_and_each_stays_on_its_shard(link: LinkKind) {
    let builder = Server::builder().link(link).shards(2).add_native_service(names_its_thread());
    let server = builder.add_service(Puppet::default().tonic()).bind(ANY_PORT).await.unwrap();
    let port = server.local_addr().port();
    let (stop, stopping) = tokio::sync::oneshot::channel::<()>();
    let serving = tokio::spawn(server.serve_with_shutdown(async { drop(stopping.await) }));

    let mut connections = HashMap::<Bytes, usize>::new();
    for index in 0..4 {
        let channel = nth_connection(link, port, index).await;
        let client = native::Client::new(channel.clone());
        let thread = client.raw(&THREAD, Bytes::new()).await.unwrap();
        Client::new(Path::Tonic, channel).assert_echoes(100 * KIB).await;
        assert_eq!(client.raw(&THREAD, Bytes::new()).await.unwrap(), thread);
        *connections.entry(thread).or_default() += 1;
    }
    assert_eq!(connections, [("weir-shard-0".into(), 2), ("weir-shard-1".into(), 2)].into());
    drop(stop);
    serving.await.unwrap().unwrap();
}

fn sharded() -> Settings {
    Settings { servers: 1, shards: Some(2), ..Settings::default() }
}

async fn client_apart(link: LinkKind, server: &ServerProcess) -> Client {
    let endpoint = LocalEndpoint::builder().pinned_bytes(512 << 10).build().unwrap();
    let builder = Channel::builder(server.address()).endpoint(endpoint);
    Client::new(Path::Native, connect(link, builder).await)
}

async fn shards_keep_one_cap_one_budget_and_one_set_of_statistics(link: LinkKind) {
    const PINNED: u64 = 1200 << 10;
    let settings = Settings { max_connections: Some(3), pinned_bytes: Some(PINNED), ..sharded() };
    let server = ServerProcess::with(link, settings).await;
    let mut clients = Vec::new();
    for _ in 0..3 {
        let client = client_apart(link, &server).await;
        client.assert_echoes(300 * KIB).await;
        failure(client.unary(fail(Code::NotFound, "")).await, Code::NotFound);
        clients.push(client);
    }
    let refused = Channel::builder(server.address()).link(link).connect().await.unwrap_err();
    assert_mentions(refused, &["max_connections (3)"]);

    let report = server.until(|report| report.live_calls == 0).await;
    assert_eq!(report.methods, [("/suite.Puppet/Unary".into(), 6, 3)]);
    assert_eq!(report.connections, 3);
    assert_eq!(report.pinned_bytes > 0, link == LinkKind::Rdma);
    assert!(report.pinned_bytes <= PINNED, "{report:?}");
}

async fn shutdown_lets_the_calls_on_every_shard_end(link: LinkKind) {
    let server = ServerProcess::with(link, sharded()).await;
    let mut calls = Vec::new();
    for _ in 0..2 {
        calls.push(tokio::spawn(client_apart(link, &server).await.unary(wait("last"))));
    }
    server.until_tag("last", |progress| progress.started == 2).await;
    server.shut_down().await;
    let connecting = async || tokio::net::TcpStream::connect(server.address()).await;
    until(connecting, Result::is_err).await.unwrap_err();
    assert_eq!(server.report().await.serving, 1);

    server.release("last").await;
    for call in calls {
        assert_payload(&call.await.unwrap().unwrap().into_inner().payload, 8);
    }
    let report = server.until(|report| report.serving == 0 && report.connections == 0).await;
    assert_eq!(report.methods, [("/suite.Puppet/Unary".into(), 2, 0)]);
    assert_eq!(report.pinned_bytes, 0);
}

async fn dropping_the_server_ends_its_threads() {
    thread_local!(static KEPT: Mutex<Option<Arc<()>>> = const { Mutex::new(None) });
    let witness = Arc::new(());
    let weak = Arc::downgrade(&witness);
    let service = native::Service::new("suite.Shard").raw("Thread", move |bytes| {
        KEPT.with(|kept| *kept.lock().unwrap() = weak.upgrade());
        async { Ok(bytes) }
    });
    let server = Server::builder().shards(1).add_native_service(service);
    let server = server.bind(ANY_PORT).await.unwrap();
    let client = native::Client::new(Channel::builder(server.local_addr()).connect_lazy());
    let serving = tokio::spawn(server.serve());
    client.raw(&THREAD, Bytes::new()).await.unwrap();
    assert_eq!(Arc::strong_count(&witness), 2);

    serving.abort();
    until(async || Arc::strong_count(&witness), |&holders| holders == 1).await;
    failure(client.raw(&THREAD, Bytes::new()).await, Code::Unavailable);
}

async fn impossible_shards_are_named() {
    for (builder, cause) in [
        (Server::builder().shards(0), "from 1 to 1024"),
        (Server::builder().shards(1025), "from 1 to 1024, not 1025"),
    ] {
        let error = builder.bind(ANY_PORT).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert_mentions(error, &[cause]);
    }
}
