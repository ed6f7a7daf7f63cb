//! More traffic than there is room for.

use std::cell::Cell;

use futures::future::join_all;
use futures::{StreamExt, stream};
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Server};
use weir_tests::control::Settings;
use weir_tests::pb::Order;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    calls_beyond_the_servers_limit_wait_their_turn,
    far_more_calls_than_receive_slots_all_succeed,
    streams_that_flood_both_ways_end_with_the_smallest_pools,
    endpoints_that_flood_each_other_finish_with_the_smallest_pools,
    a_handler_that_keeps_payloads_cannot_drain_the_pool,
    a_slow_client_stalls_only_its_own_stream,
    a_slow_handler_stalls_only_its_own_stream,
    streams_that_nobody_reads_take_bounded_memory,
    a_hundred_senders_share_one_budget_and_none_starves,
];

/// How much of a stream may be unread, until a quick reader has made its connection's window grow.
const WINDOW: usize = 256 * KIB;
const LEAST_PINNED_BYTES: u64 = 256 << 10;
const LEAST_REASSEMBLY_BYTES: usize = 64 * KIB;

fn smallest_endpoint() -> LocalEndpoint {
    let builder = LocalEndpoint::builder().pinned_bytes(LEAST_PINNED_BYTES);
    builder.reassembly_bytes(LEAST_REASSEMBLY_BYTES).build().unwrap()
}

fn smallest_settings() -> Settings {
    Settings {
        pinned_bytes: Some(LEAST_PINNED_BYTES),
        reassembly_bytes: Some(LEAST_REASSEMBLY_BYTES),
        ..Settings::default()
    }
}

/// Mostly small, with some that are chunked and some that exceed the smallest budget.
fn mixed_sizes(seed: u64, count: usize) -> Vec<usize> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let size = |_| match rng.u8(..20) {
        0 => rng.usize(64 * KIB..128 * KIB),
        1..4 => rng.usize(5 * KIB..16 * KIB),
        _ => rng.usize(..4 * KIB),
    };
    (0..count).map(size).collect()
}

async fn calls_beyond_the_servers_limit_wait_their_turn(link: LinkKind) {
    let settings = Settings { max_concurrent_calls: Some(3), ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    let client = server.client().await;
    let spawn = |tag, count| (0..count).map(|_| tokio::spawn(client.unary(wait(tag)))).collect();
    let first: Vec<_> = spawn("first", 3);
    server.until_tag("first", |progress| progress.started == 3).await;
    let second: Vec<_> = spawn("second", 20);

    // Another connection has a limit of its own.
    Client::new(Path::Native, server.channel(Path::Native).await).assert_echoes(8).await;
    assert_eq!(server.progress("second").await.started, 0);

    server.release("first").await;
    assert_eq!(server.until_tag("second", |progress| progress.started >= 3).await.started, 3);
    server.release("second").await;
    for call in first.into_iter().chain(second) {
        call.await.unwrap().unwrap();
    }
}

/// No link gives one connection more than 128 slots, and here rdma has 16 in all.
pub(crate) async fn far_more_calls_than_receive_slots_all_succeed(link: LinkKind) {
    let server = ServerProcess::with(link, Settings { servers: 1, ..smallest_settings() }).await;
    let endpoint = smallest_endpoint();
    let client = server.clients_from(&endpoint).await.remove(0);
    let calls = if is_rdma(link) { 100 * 16 } else { 100 * 128 };
    // Each fills more than half a packet.
    join_all((0..calls).map(|call| client.assert_echoes(2400 + call % 100))).await;
    assert!(endpoint.stats().quota_stalls > 0);
}

async fn streams_that_flood_both_ways_end_with_the_smallest_pools(link: LinkKind) {
    // The smallest pools have room for two connections: to a tonic server and to a native one.
    let server = ServerProcess::with(link, Settings { servers: 2, ..smallest_settings() }).await;
    let clients = server.clients_from(&smallest_endpoint()).await;
    let flood = async |seed| {
        let sizes = mixed_sizes(seed, 60);
        let call = clients[seed as usize % 2].exchange(stream::iter(sizes.clone()).map(echo));
        call.await.unwrap().into_inner().assert_rest(&sizes).await;
    };
    join_all((0..12).map(flood)).await;
}

async fn endpoints_that_flood_each_other_finish_with_the_smallest_pools(link: LinkKind) {
    let ends = [smallest_endpoint(), smallest_endpoint()];
    let mut clients = Vec::new();
    for (caller, callee) in [(0, 1), (1, 0)] {
        let server = Server::builder().endpoint(ends[callee].clone());
        let server = server.add_native_service(Puppet::default().native());
        let server = server.bind(ANY_PORT).await.unwrap();
        let channel = Channel::builder(server.local_addr()).endpoint(ends[caller].clone());
        tokio::spawn(server.serve());
        clients.push(Client::new(Path::Native, connect(link, channel).await));
    }
    let sizes = mixed_sizes(1, 600).into_iter().enumerate();
    join_all(sizes.map(|(call, size)| clients[call % 2].assert_echoes(size))).await;
}

async fn a_handler_that_keeps_payloads_cannot_drain_the_pool(link: LinkKind) {
    const POOL: usize = MIB;
    let (pinned_bytes, reassembly_bytes) = (Some(POOL as u64), Some(POOL));
    let settings = Settings { pinned_bytes, reassembly_bytes, ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    // The native server decodes without a copy.
    let client = Client::new(Path::Native, server.channel(Path::Native).await);
    for size in [4 * KIB, 64 * KIB] {
        let order = Order { hoard: true, ..tagged("kept", echo(size)) };
        client.upload(stream::repeat(order).take(10 * POOL / size)).await.unwrap();
    }
    assert_eq!(server.progress("kept").await.hoarded_bytes, 20 * POOL);
    client.assert_echoes(MIB).await;
    // A NIC's own queues come on top of the cap.
    assert!(server.report().await.pinned_bytes <= (POOL + POOL / 2) as u64);
}

async fn a_slow_client_stalls_only_its_own_stream(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let (window, mut stalled) = (WINDOW / (4 * KIB), Vec::new());
    for client in server.clients().await {
        let tag = &client.name;
        stalled.push(client.download(endless(tag, 4 * KIB)).await.unwrap().into_inner());
        server.until_tag(tag, |progress| progress.replies >= window - 1).await;

        let sizes = [4 * KIB; 40];
        client.download(fetch(&sizes)).await.unwrap().into_inner().assert_rest(&sizes).await;
        client.assert_echoes(100 * KIB).await;
        // tonic encodes 32 KiB at a time, and so runs ahead by up to twice that.
        assert!(server.progress(tag).await.replies <= 2 * window);
    }
    for mut replies in stalled {
        for _ in 0..3 * window {
            replies.assert_next(4 * KIB).await;
        }
    }
}

async fn a_slow_handler_stalls_only_its_own_stream(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let (window, mut stalled) = (WINDOW / (4 * KIB), Vec::new());
    for client in server.clients().await {
        let (taken, count) = tokio::sync::watch::channel(0);
        let rest = stream::repeat(echo(4 * KIB)).take(3 * window);
        let rest = rest.inspect(move |_| taken.send_modify(|taken| *taken += 1));
        let upload = tokio::spawn(client.upload(stream::iter([wait(&client.name)]).chain(rest)));
        until(async || *count.borrow(), |&taken| taken >= window - 1).await;

        client.assert_echoes(100 * KIB).await;
        assert!(*count.borrow() <= 2 * window);
        stalled.push((client, upload));
    }
    for (client, upload) in stalled {
        server.release(&client.name).await;
        let reply = upload.await.unwrap().unwrap().into_inner();
        assert_eq!(reply.uploaded_bytes as usize, 8 + 3 * WINDOW);
    }
}

async fn streams_that_nobody_reads_take_bounded_memory(link: LinkKind) {
    const BUDGET: usize = 2 * MIB;
    let server = ServerProcess::start(link).await;
    let endpoint = LocalEndpoint::builder().reassembly_bytes(BUDGET).build().unwrap();
    let clients = server.clients_from(&endpoint).await;
    let mut unread = Vec::new();
    for stream in 0..100 {
        let order =
            if stream % 2 == 0 { endless("small", 4 * KIB) } else { endless("large", 200 * KIB) };
        unread.push(clients[stream % 3].download(order).await.unwrap());
    }
    server.until_tag("small", |progress| progress.replies >= 50 * 31).await;
    for client in &clients {
        join_all([8, 200 * KIB, MIB].map(|size| client.assert_echoes(size))).await;
    }
    assert!(endpoint.stats().buffered_bytes as usize <= 50 * (WINDOW + 5 * KIB) + BUDGET);
    assert!(server.progress("small").await.replies <= 50 * 2 * WINDOW / (4 * KIB));
    assert!(server.progress("large").await.replies <= 50 * (WINDOW / (8 * KIB) + 4));

    drop(unread);
    server.until(|report| report.live_calls == 0).await;
    until(async || endpoint.stats().buffered_bytes, |&bytes| bytes == 0).await;
}

async fn a_hundred_senders_share_one_budget_and_none_starves(link: LinkKind) {
    const BUDGET: usize = 512 * KIB;
    let settings = Settings { servers: 100, reassembly_bytes: Some(BUDGET), ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    let senders = server.clients_from(&LocalEndpoint::builder().build().unwrap()).await;
    let (unserved, samples) = (Cell::new(senders.len()), Cell::new(0));
    let goes_on = || unserved.get() > 0 || samples.get() < 5;

    // Those with small messages, which are granted first, keep on until all have had a turn.
    let send = async |(index, sender): (usize, &Client)| {
        let order = Order { reply_sizes: vec![0], ..echo(8 * KIB + index * KIB) };
        sender.unary(order.clone()).await.unwrap();
        unserved.set(unserved.get() - 1);
        while goes_on() {
            sender.unary(order.clone()).await.unwrap();
        }
    };
    let watch = async {
        while goes_on() {
            let bytes = server.report().await.buffered_bytes as usize;
            // Messages that are whole no longer count against the budget.
            assert!(bytes <= 2 * BUDGET, "the server holds {bytes} bytes");
            samples.set(samples.get() + usize::from(bytes > 0));
        }
    };
    tokio::join!(join_all(senders.iter().enumerate().map(send)), watch);
}
