//! With default settings, peers that make progress are slowed and never failed, those that stop hold
//! up nobody, and memory comes back afterwards.

use std::cell::Cell;

use futures::future::join_all;
use futures::{StreamExt, stream};
use weir_rpc::LinkKind;
use weir_tests::Path;
use weir_tests::control::Settings;
use weir_tests::pb::Order;

use crate::support::*;

on_host_links![
    replies_of_twice_a_gibibyte_all_arrive_in_bounded_memory,
    uploads_whose_handlers_pause_are_held_back,
    stopped_clients_hold_up_no_other_and_lose_nothing,
    an_open_stream_keeps_no_memory_for_its_largest_message,
];

once![idle_rings_give_their_pages_back, the_heap_goes_back_to_the_system_after_a_burst];

/// The most that the server's heap is seen to hold while `work` runs.
async fn peak_heap(server: &ServerProcess, work: impl Future<Output = ()>) -> usize {
    let (peak, is_done) = (Cell::new(0), Cell::new(false));
    let watch = async {
        while !is_done.get() {
            peak.set(peak.get().max(server.report().await.heap_bytes));
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    tokio::join!(watch, async {
        work.await;
        is_done.set(true);
    });
    peak.get()
}

async fn replies_of_twice_a_gibibyte_all_arrive_in_bounded_memory(link: LinkKind) {
    const SIZE: usize = 4_000_000;
    let server = ServerProcess::start(link).await;
    let client = Client::new(Path::Native, server.channel(Path::Native).await);
    client.unary(fetch(&[SIZE])).await.unwrap();
    let before = server.report().await.heap_bytes;
    let call = async |_| {
        assert_eq!(client.unary(fetch(&[SIZE])).await.unwrap().into_inner().payload.len(), SIZE);
    };
    let peak = peak_heap(&server, async { drop(join_all((0..500).map(call)).await) }).await;
    assert!(peak < before + 700 * MIB, "{peak}");
    server.until(|report| report.heap_bytes < before + 4 * MIB).await;
}

async fn uploads_whose_handlers_pause_are_held_back(link: LinkKind) {
    const UPLOADS: usize = 1500;
    let server = ServerProcess::start(link).await;
    let client = Client::new(Path::Native, server.channel(Path::Native).await);
    let (sent, mut counted) = tokio::sync::watch::channel(0);
    let upload = |index: usize| {
        // Every other one has its messages ready one at a time, so that they make no batch.
        let rest = stream::repeat(echo(2000)).take(100).then(move |order| async move {
            if index % 2 == 1 {
                tokio::task::yield_now().await;
            }
            order
        });
        let sent = sent.clone();
        let rest = rest.inspect(move |_| sent.send_modify(|count| *count += 1));
        tokio::spawn(client.upload(stream::iter([wait("paused")]).chain(rest)))
    };
    let uploads: Vec<_> = (0..UPLOADS).map(upload).collect();
    server.until_tag("paused", |progress| progress.started == UPLOADS).await;
    or_fail("the uploads never began", counted.wait_for(|&count| count > UPLOADS * 50))
        .await
        .unwrap();
    client.assert_echoes(100 * KIB).await;
    let held = server.report().await.buffered_bytes as usize;
    assert!(held < 150 * MIB, "{held}");

    server.release("paused").await;
    for upload in uploads {
        assert_eq!(upload.await.unwrap().unwrap().into_inner().uploaded_bytes, 8 + 100 * 2000);
    }
}

async fn stopped_clients_hold_up_no_other_and_lose_nothing(link: LinkKind) {
    // Nothing but a timeout would otherwise take back what they hold.
    let settings = Settings { keep_alive: Some((AN_HOUR, AN_HOUR)), ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    let mut stopped = Vec::new();
    for index in 0..12 {
        let (client, tag) = (
            ServerProcess::here(link, Settings { servers: 0, ..Settings::default() }).await,
            index.to_string(),
        );
        client.call(server.address(), &tag, 4_000_000).await;
        server.until_tag(&tag, |progress| progress.replies >= 2).await;
        client.freeze().await;
        stopped.push(client);
    }
    let (healthy, connections) = (server.client().await, server.report().await.connections);
    for size in [20_000, 4_000_000, 20_000] {
        healthy.assert_echoes(size).await;
    }
    let report = server.report().await;
    assert_eq!((report.connections, report.shed_calls), (connections, 0));
    for (index, client) in stopped.into_iter().enumerate() {
        let before = server.progress(&index.to_string()).await.replies;
        client.thaw().await;
        server.until_tag(&index.to_string(), |progress| progress.replies > before).await;
    }
}

async fn an_open_stream_keeps_no_memory_for_its_largest_message(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let client = Client::new(Path::Native, server.channel(Path::Native).await);
    let before = server.report().await.heap_bytes;
    let mut streams = Vec::new();
    for _ in 0..60 {
        let (orders, stream) = open_stream([Order { reply_sizes: vec![8], ..echo(3 * MIB) }]);
        let mut replies = client.exchange(stream).await.unwrap().into_inner();
        replies.assert_next(8).await;
        streams.push((orders, replies));
    }
    server.until(|report| report.live_calls == 60 && report.heap_bytes < before + 6 * MIB).await;
}

async fn the_heap_goes_back_to_the_system_after_a_burst() {
    let burst = async |path| {
        let server = ServerProcess::here(LinkKind::Tcp, Settings::default()).await;
        let client = Client::new(path, server.channel(path).await);
        let before = server.resident_private_bytes();
        let calls = join_all(
            (0..40)
                .map(|_| client.unary(Order { payload: echo(2 * MIB).payload, ..wait("burst") })),
        );
        let release = async {
            server.until_tag("burst", |progress| progress.started == 40).await;
            assert!(server.resident_private_bytes() > before + 70 * MIB);
            server.release("burst").await;
        };
        assert!(tokio::join!(calls, release).0.iter().all(Result::is_ok));
        until(async || server.resident_private_bytes(), |&bytes| bytes < before + 12 * MIB).await;
    };
    tokio::join!(burst(Path::Native), burst(Path::Tonic));
}

async fn idle_rings_give_their_pages_back() {
    const CONNECTIONS: usize = 20;
    let server = ServerProcess::here(LinkKind::Shm, Settings::default()).await;
    let mut clients = Vec::new();
    for _ in 0..CONNECTIONS {
        clients.push(server.separate_client(Path::Tonic).await);
    }
    let work = async |client: &Client| {
        join_all(
            [4 * KIB; 40].into_iter().chain([100 * KIB; 12]).map(|it| client.assert_echoes(it)),
        )
        .await
    };
    for _ in 0..2 {
        join_all(clients.iter().map(work)).await;
        assert!(server.resident_shared_bytes() > CONNECTIONS * 200 * KIB);
        until(async || server.resident_shared_bytes(), |&bytes| bytes < CONNECTIONS * 80 * KIB)
            .await;
    }
}

/// More streams wait than one connection's window has room for.
#[cfg(feature = "stock-tonic")]
#[tokio::test]
async fn grpc_peers_that_exceed_the_budget_are_held_back() {
    let small = || weir_rpc::LocalEndpoint::builder().reassembly_bytes(8 * MIB).build().unwrap();
    let server = weir_rpc::Server::builder().endpoint(small());
    let server = server.add_native_service(weir_tests::Puppet::default().native());
    let server = server.bind(ANY_PORT).await.unwrap();
    let (address, stock_server) = (server.local_addr(), stock::Server::start());
    tokio::spawn(server.serve());
    let channel = weir_rpc::Channel::builder(stock_server.address).endpoint(small());
    let to_stock = Client::new(Path::Native, connect(LinkKind::Grpc, channel).await);
    for client in [stock::client(address).await, to_stock] {
        or_fail("they hang", join_all((0..48).map(|_| client.assert_echoes(MIB)))).await;
    }
}
