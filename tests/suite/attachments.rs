//! Attachments: on every path, by every passage, and in calls that end early.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use futures::stream;
use tonic::{Code, Request, Response};
use weir_rpc::codec::Raw;
use weir_rpc::{
    AttachmentBuffer, Attachments, Channel, LinkKind, LocalEndpoint, Method, Peer, Server, native,
    was_never_sent,
};
use weir_tests::control::Settings;
use weir_tests::pb::Order;
use weir_tests::pki::Authority;
use weir_tests::{Path, payload};

use crate::security::{secure, serve};
use crate::support::*;

on_every_link![
    attachments_go_there_and_back_on_every_path,
    statistics_tell_how_each_attachment_crossed,
    keeping_attachments_stalls_nothing,
    everything_comes_back_after_attachments_are_cancelled,
    attachments_beyond_the_limits_fail_only_their_call,
    encrypted_attachments_travel_as_chunks,
    a_lost_connection_ends_its_loans,
];

once![a_buffer_that_a_peer_has_seen_is_reused_only_for_that_peer];

/// The least that is lent.
const LENT: usize = 32 * KIB;

pub(crate) fn buffer(size: usize) -> Bytes {
    let mut buffer = AttachmentBuffer::new(size);
    buffer.copy_from_slice(&payload(size));
    buffer.freeze()
}

fn with<T>(message: T, attachments: impl IntoIterator<Item = Bytes>) -> Request<T> {
    let mut request = Request::new(message);
    request.extensions_mut().insert(Attachments::from_iter(attachments));
    request
}

#[track_caller]
fn assert_attached<T>(response: &Response<T>, sizes: &[usize]) {
    let attachments = response.extensions().get::<Attachments>().expect("there are none");
    assert_eq!(attachments.len(), sizes.len());
    attachments.iter().zip(sizes).for_each(|(bytes, &size)| assert_payload(bytes, size));
}

/// The puppet sends a request's attachments back.
pub(crate) async fn assert_reflects(client: &Client, attachment: Bytes) {
    let size = attachment.len();
    assert_attached(&client.unary(with(echo(8), [attachment])).await.unwrap(), &[size]);
}

fn lends(link: LinkKind) -> bool {
    matches!(link, LinkKind::Shm | LinkKind::Rdma)
}

/// Waits until the channel's endpoint has counted so many, and has no loans left.
async fn assert_crossed(channel: &Channel, link: LinkKind, lendable: u64, others: u64) {
    let expected = if lends(link) { (lendable, others) } else { (0, lendable + others) };
    let stats = until(async || channel.stats(), |stats| stats.open_loans == 0).await;
    assert_eq!((stats.direct_attachments, stats.copied_attachments), expected);
}

async fn attachments_go_there_and_back_on_every_path(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let sizes = [LENT, 0, 5000, LENT + 1];
    let all = || sizes.map(buffer);
    for client in server.clients().await {
        let mut request = with(echo(8), all());
        request.metadata_mut().insert("echo", "kept".parse().unwrap());
        let response = client.unary(request).await.unwrap();
        assert_attached(&response, &sizes);
        assert_eq!(response.metadata().get("echo").unwrap(), "kept");
        assert_payload(&response.get_ref().payload, 8);

        let response = client.download(with(fetch(&[1, 6000]), all())).await.unwrap();
        assert_attached(&response, &sizes);
        response.into_inner().assert_rest(&[1, 6000]).await;

        let response = client.upload(with(stream::empty(), all())).await.unwrap();
        assert_attached(&response, &sizes);

        // They do not wait for a first message.
        let (sender, orders) = open_stream([]);
        let response = client.exchange(with(orders, all())).await.unwrap();
        assert_attached(&response, &sizes);
        sender.unbounded_send(echo(9)).unwrap();
        drop(sender);
        response.into_inner().assert_rest(&[9]).await;

        failure(client.unary(with(fail(Code::NotFound, ""), all())).await, Code::NotFound);
        let plain = client.unary(with(echo(8), [])).await.unwrap();
        assert!(plain.extensions().get::<Attachments>().is_none());
    }
    server.until_no_calls_are_left().await;
}

async fn statistics_tell_how_each_attachment_crossed(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let (channel, client) = (server.channel(Path::Tonic).await, server.client().await);
    // Each counts twice, and comes back as it went: the server sends on what it has received.
    let reply = client.unary(with(echo(8), [buffer(MIB + 1)])).await.unwrap();
    assert_crossed(&channel, link, 2, 0).await;
    assert_reflects(&client, reply.extensions().get::<Attachments>().unwrap()[0].clone()).await;
    assert_crossed(&channel, link, 4, 0).await;
    assert_reflects(&client, payload(100 * KIB)).await;
    assert_reflects(&client, buffer(LENT - 1)).await;
    let mut longer = channel.attachment_buffer(LENT + 1);
    longer[..LENT].copy_from_slice(&payload(LENT));
    assert_reflects(&client, longer.freeze().slice(..LENT)).await;
    assert_crossed(&channel, link, 4, 6).await;
    assert_mentions(channel.stats(), &["attachments", "direct", "copied"]);

    if link == LinkKind::Rdma {
        // Too little for a second, and no windows at all.
        for (budget, direct) in [(3 * LENT as u64, 2), (0, 0)] {
            let endpoint =
                LocalEndpoint::builder().attachment_pinned_bytes(budget).build().unwrap();
            let builder = Channel::builder(server.address()).endpoint(endpoint);
            let channel = connect(link, builder).await;
            let client = Client::new(Path::Native, channel.clone());
            assert_reflects(&client, buffer(LENT)).await;
            assert_reflects(&client, buffer(4 * LENT)).await;
            assert_crossed(&channel, link, direct, 4 - direct).await;
        }
    }
}

async fn keeping_attachments_stalls_nothing(link: LinkKind) {
    const COUNT: usize = 12;
    let server = ServerProcess::start(link).await;
    let (channel, client) = (server.channel(Path::Tonic).await, server.client().await);
    // Both ends keep more than they could pin.
    let calls = (0..COUNT).map(|index| {
        client.unary(with(Order { hoard: true, ..echo(8) }, [buffer(400 * KIB + index)]))
    });
    for (index, reply) in join_all(calls).await.iter().enumerate() {
        assert_attached(reply.as_ref().unwrap(), &[400 * KIB + index]);
    }
    assert!(server.report().await.pinned_bytes <= 8 << 20);
    let before = until(async || channel.stats(), |stats| stats.open_loans == 0).await;
    assert_reflects(&client, buffer(400 * KIB)).await;
    let direct = channel.stats().direct_attachments - before.direct_attachments;
    assert_eq!(direct, if lends(link) { 2 } else { 0 });
}

async fn everything_comes_back_after_attachments_are_cancelled(link: LinkKind) {
    let server = ServerProcess::with(link, Settings { servers: 1, ..Settings::default() }).await;
    let (channel, client) = (server.channel(Path::Tonic).await, server.client().await);
    let rounds = if is_rdma(link) { 12 } else { 60 };
    let cancelling = (0..4).map(async |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..rounds {
            // Each has contents of its own, so a buffer that was reused too soon would show.
            let sizes = [(); 2].map(|()| rng.usize(LENT..LENT * 5 / 4));
            let mut request = with(echo(8), sizes.map(buffer));
            request.set_timeout(if rng.bool() {
                AN_HOUR
            } else {
                Duration::from_micros(rng.u64(..3000))
            });
            let turns = 1 << rng.u8(..9);
            let patience = async {
                for _ in 0..turns {
                    tokio::task::yield_now().await;
                }
            };
            tokio::select! {
                reply = client.unary(request) => match reply {
                    Ok(reply) => assert_attached(&reply, &sizes),
                    failed => drop(failure(failed, Code::DeadlineExceeded)),
                },
                () = patience => assert_reflects(&client, buffer(sizes[0] + 1)).await,
            }
        }
    });
    join_all(cancelling).await;
    server.until_no_calls_are_left().await;
    until(async || channel.stats(), |stats| stats.open_loans == 0).await;
    server.until(|report| report.open_loans == 0 && report.connections == 1).await;
    assert!(!server.log().await.contains("WARN"));
}

async fn attachments_beyond_the_limits_fail_only_their_call(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let (small, huge) = (payload(1), AttachmentBuffer::new(16 * MIB).freeze());
    for client in server.clients().await {
        let many = |count| with(echo(8), std::iter::repeat_n(small.clone(), count));
        assert_attached(&client.unary(many(Attachments::MAX_COUNT)).await.unwrap(), &[1; 32]);
        let status = failure(client.unary(many(33)).await, Code::OutOfRange);
        assert!(was_never_sent(&status));
        assert_mentions(status.message(), &["33 attachments", "32"]);

        let too_much = client.unary(with(echo(8), [small.clone(), huge.clone()])).await;
        assert_mentions(failure(too_much, Code::OutOfRange).message(), &["16777217", "16777216"]);
    }
    let endpoint = LocalEndpoint::builder().max_attachment_bytes(LENT).build().unwrap();
    let channel = connect(link, Channel::builder(server.address()).endpoint(endpoint)).await;
    for client in Client::all(&channel) {
        failure(client.unary(with(echo(8), [buffer(LENT + 1)])).await, Code::OutOfRange);
        assert_reflects(&client, buffer(LENT)).await;
    }
    server.until_no_calls_are_left().await;
}

async fn encrypted_attachments_travel_as_chunks(link: LinkKind) {
    let authority = Authority::new("ours");
    let server = serve(link, authority.server()).await;
    let channel = connect(link, secure(server.address(), authority.client("alice.test"))).await;
    assert_reflects(&Client::new(Path::Native, channel.clone()), buffer(100 * KIB)).await;
    assert_crossed(&channel, link, 0, 2).await;
}

async fn a_lost_connection_ends_its_loans(link: LinkKind) {
    let server = ServerProcess::with(link, Settings { servers: 1, ..Settings::default() }).await;
    let (channel, client) = (server.channel(Path::Tonic).await, server.client().await);
    let attachment = buffer(200 * KIB);
    let calling = (0..6).map(async |_| {
        let call = || client.unary(with(tagged("busy", echo(8)), [attachment.clone()]));
        loop {
            match call().await {
                Ok(reply) => assert_attached(&reply, &[200 * KIB]),
                failed => break drop(failure(failed, Code::Unavailable)),
            }
        }
    });
    tokio::join!(join_all(calling), async {
        server.until_tag("busy", |progress| progress.started > 6).await;
        server.kill().await;
    });
    until(async || channel.stats(), |it| it.open_loans + it.live_calls + it.queue_pairs == 0).await;
}

/// The inode of the memfd behind a buffer. Its address could be that of other pages later.
fn file_of(buffer: &[u8]) -> Bytes {
    let start = format!("{:x}-", buffer.as_ptr().addr());
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.starts_with(&start)).unwrap();
    assert_mentions(line, &["memfd:weir-attachment"]);
    line.split_whitespace().nth(4).unwrap().to_owned().into()
}

async fn a_buffer_that_a_peer_has_seen_is_reused_only_for_that_peer() {
    static MAKE: Method = Method::from_static("/suite.Maker/Make");
    const SIZE: usize = 150 * KIB;
    let maker = native::Service::new("suite.Maker").with_peer().unary::<Raw, _, _, _>(
        "Make",
        async |request: Request<Bytes>| {
            let buffer = request.extensions().get::<Peer>().unwrap().attachment_buffer(SIZE);
            let mut response = Response::new(file_of(&buffer));
            assert!(buffer.iter().all(|&byte| byte == 0));
            response.extensions_mut().insert(Attachments::from(buffer.freeze()));
            Ok(response)
        },
    );
    let server = Server::builder().add_native_service(maker).bind(ANY_PORT).await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());
    let mut shown = Vec::new();
    for _ in 0..2 {
        let builder = Channel::builder(address).endpoint(LocalEndpoint::builder().build().unwrap());
        let client = native::Client::new(connect(LinkKind::Shm, builder).await);
        let mut own = Vec::new();
        loop {
            let file = client.raw(&MAKE, Bytes::new()).await.unwrap();
            assert!(!shown.contains(&file));
            if own.contains(&file) {
                break;
            }
            own.push(file);
            assert!(own.len() < 100, "no buffer was used again");
        }
        shown.extend(own);
    }
    assert!(!shown.contains(&file_of(&AttachmentBuffer::new(SIZE))));
}
