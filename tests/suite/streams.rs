//! A stream's small messages travel in batches, which neither end can tell from single messages.

use fastrand::Rng;
use futures::stream;
use prost::Message;
use tonic::Code;
use tonic::codec::CompressionEncoding::Gzip;
use weir_rpc::LinkKind;
use weir_tests::Path;
use weir_tests::control::Settings;
use weir_tests::pb::{Order, Reply};

use crate::support::*;

on_every_link![
    messages_of_mixed_sizes_arrive_whole_and_in_order,
    compressed_messages_of_mixed_sizes_arrive_whole_and_in_order,
    a_failure_comes_after_exactly_the_messages_before_it,
    the_clients_size_limit_fails_at_the_first_message_over_it,
    the_servers_size_limit_fails_at_the_first_message_over_it,
];

const LIMIT: usize = 1000;

/// Runs of tiny or empty messages that may fill several packets, between messages that nearly fill
/// one, just overflow it, or need a grant.
fn mixed_sizes(link: LinkKind, seed: u64) -> Vec<usize> {
    println!("seed {seed}");
    let (mut rng, mut sizes) = (Rng::with_seed(seed), Vec::new());
    let (pieces, longest_run) = if is_rdma(link) { (12, 40) } else { (60, 200) };
    for _ in 0..pieces {
        let run = rng.usize(1..longest_run);
        match rng.u8(..8) {
            0 => sizes.extend(std::iter::repeat_n(0, run)),
            1 | 2 => sizes.extend((0..run).map(|_| rng.usize(..100))),
            3 => sizes.extend((0..5).map(|_| rng.usize(..3 * KIB))),
            4 => sizes.push(rng.usize(5 * KIB..150 * KIB)),
            // Encoding adds 3 bytes to these.
            _ => sizes.extend((0..=run % 3).map(|_| rng.usize(4540..4570))),
        }
    }
    sizes
}

fn echoes(sizes: &[usize]) -> Vec<Order> {
    sizes.iter().copied().map(echo).collect()
}

async fn messages_of_mixed_sizes_arrive_whole_and_in_order(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for (client, seed) in server.clients().await.zip(1..) {
        let sizes = mixed_sizes(link, seed);
        let orders = || stream::iter(echoes(&sizes));
        client.download(fetch(&sizes)).await.unwrap().into_inner().assert_rest(&sizes).await;
        client.exchange(orders()).await.unwrap().into_inner().assert_rest(&sizes).await;
        let uploaded = client.upload(orders()).await.unwrap().into_inner().uploaded_bytes;
        assert_eq!(uploaded, sizes.iter().sum::<usize>() as u64);
    }
    server.until_no_calls_are_left().await;
}

async fn compressed_messages_of_mixed_sizes_arrive_whole_and_in_order(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let plain = Client::new(Path::Tonic, server.channel(Path::Tonic).await).as_tonic().unwrap();
    // Noise grows by gzip's framing, to either side of a packet's size. Equal bytes shrink to a few.
    let around_a_packet = (4515..4550).step_by(if is_rdma(link) { 5 } else { 1 });
    let mut sizes = mixed_sizes(link, 0);
    sizes.truncate(300);
    let mut orders = echoes(&sizes);
    for size in around_a_packet.chain([100 * KIB]) {
        let shrinking = Order { payload: vec![size as u8; size].into(), ..Order::default() };
        orders.extend([echo(size), shrinking, echo(0)]);
    }
    for (mut client, are_replies_compressed) in [
        (plain.clone().send_compressed(Gzip), false),
        (plain.clone().accept_compressed(Gzip), true),
        (plain.send_compressed(Gzip).accept_compressed(Gzip), true),
    ] {
        let response = client.exchange(stream::iter(orders.clone())).await.unwrap();
        assert_eq!(response.metadata().contains_key("grpc-encoding"), are_replies_compressed);
        let mut replies = response.into_inner();
        for (index, order) in orders.iter().enumerate() {
            let reply = replies.message().await.unwrap().expect("the stream ended early");
            assert!(reply.payload == order.payload, "message {index} is corrupt");
        }
        assert!(replies.message().await.unwrap().is_none());
    }
}

/// The sizes of tiny messages that come before some event, which so falls early in the first batch,
/// or in a later one.
fn preludes(link: LinkKind) -> impl Iterator<Item = Vec<usize>> {
    let counts: &[usize] = if is_rdma(link) { &[1, 150] } else { &[1, 2, 33, 150, 1000] };
    counts.iter().map(|&count| (0..count).map(|index| index % 97).collect())
}

async fn assert_fails_after(replies: &mut Replies, sizes: &[usize], code: Code) -> tonic::Status {
    for &size in sizes {
        replies.assert_next(size).await;
    }
    failure(replies.next().await, code)
}

async fn a_failure_comes_after_exactly_the_messages_before_it(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        for sizes in preludes(link) {
            let torn = fail(Code::DataLoss, "torn");
            let order = Order { failure: torn.failure.clone(), ..fetch(&sizes) };
            let mut replies = client.download(order).await.unwrap().into_inner();
            let status = assert_fails_after(&mut replies, &sizes, Code::DataLoss).await;
            assert_eq!(status.message(), "torn");

            // The order that fails gives an empty reply first, and those behind it give none.
            let orders = [echoes(&sizes), vec![torn], echoes(&[7; 50])].concat();
            let mut replies = client.exchange(stream::iter(orders)).await.unwrap().into_inner();
            assert_fails_after(&mut replies, &[sizes, vec![0]].concat(), Code::DataLoss).await;
        }
    }
    server.until_no_calls_are_left().await;
}

/// The limit is for each message, so batches that are far over it pass, as does a message just at it.
async fn the_clients_size_limit_fails_at_the_first_message_over_it(link: LinkKind) {
    let largest = LIMIT - 3;
    assert_eq!(Reply { payload: echo(largest).payload, ..Reply::default() }.encoded_len(), LIMIT);
    let server = ServerProcess::start(link).await;
    for mut client in server.clients().await {
        client.limit = LIMIT;
        for mut sizes in preludes(link) {
            sizes.extend([largest, 5]);
            let order = fetch(&[&sizes[..], &[largest + 1], &[7; 50]].concat());
            let mut replies = client.download(order).await.unwrap().into_inner();
            let status = assert_fails_after(&mut replies, &sizes, Code::OutOfRange).await;
            assert_mentions(status.message(), &["1001 bytes", "1000 bytes"]);
        }
    }
    server.until_no_calls_are_left().await;
}

async fn the_servers_size_limit_fails_at_the_first_message_over_it(link: LinkKind) {
    let largest = LIMIT - 3;
    assert_eq!(echo(largest).encoded_len(), LIMIT);
    let settings = Settings { max_decoding_message_size: LIMIT, ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    for client in server.clients().await {
        for prelude in preludes(link) {
            let tag = format!("{} {}", client.name, prelude.len());
            let counted = |sizes| echoes(sizes).into_iter().map(|order| tagged(&tag, order));
            let mut orders: Vec<_> = counted(&prelude).collect();
            orders.extend(echoes(&[largest, largest + 1]).into_iter().chain(counted(&[7; 50])));

            let status =
                failure(client.upload(stream::iter(orders.clone())).await, Code::OutOfRange);
            assert_mentions(status.message(), &["1001 bytes", "1000 bytes"]);
            assert_eq!(server.progress(&tag).await.started, prelude.len());

            let mut replies = client.exchange(stream::iter(orders)).await.unwrap().into_inner();
            let sizes = [&prelude[..], &[largest]].concat();
            assert_fails_after(&mut replies, &sizes, Code::OutOfRange).await;
        }
    }
    server.until_no_calls_are_left().await;
}
