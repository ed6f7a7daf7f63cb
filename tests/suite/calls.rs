//! Streams, panics, serde services, and handlers that make calls.

use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::body::Body;
use tonic::{Code, Request, Response};
use weir_rpc::codec::{Prost, Raw};
use weir_rpc::{LinkKind, Server, native, was_never_sent};
use weir_tests::pb::{Order, Then, puppet_server, shapes_client, shapes_native};
use weir_tests::{Path, Puppet, Shape};

use crate::support::*;

on_every_link![
    small_and_large_messages_keep_their_order,
    concurrent_calls_each_get_their_own_reply,
    a_stream_delivers_its_messages_before_its_failure,
    a_server_can_answer_before_the_upload_ends,
    a_panicking_handler_fails_only_its_call,
    a_panicking_reply_stream_fails_only_its_call,
    a_panicking_request_stream_fails_only_its_call,
    a_serde_service_works_with_both_kinds_of_stub,
    a_message_of_the_wrong_type_fails_only_its_call,
    a_handler_can_make_calls,
    a_handlers_unsent_call_does_not_make_its_own_look_unsent,
];

once![
    the_messages_before_a_native_stream_panics_are_delivered,
    a_layer_whose_clone_panics_fails_only_calls
];

fn panic_order() -> Order {
    Order { then: Then::Panic.into(), ..echo(8) }
}

async fn small_and_large_messages_keep_their_order(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let mut rng = fastrand::Rng::with_seed(1);
    for client in server.clients().await {
        let size =
            |_| if rng.u8(..6) == 0 { rng.usize(5 * KIB..150 * KIB) } else { rng.usize(..300) };
        let sizes: Vec<_> = (0..60).map(size).collect();
        let orders = stream::iter(sizes.clone()).map(echo);
        client.exchange(orders).await.unwrap().into_inner().assert_rest(&sizes).await;
    }
}

async fn concurrent_calls_each_get_their_own_reply(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let clients: Vec<_> = server.clients().await.collect();
    join_all((0..900).map(|call| clients[call % clients.len()].assert_echoes(call * 7))).await;
}

async fn a_stream_delivers_its_messages_before_its_failure(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let order = Order { reply_sizes: vec![3, 200_000, 5], ..fail(Code::DataLoss, "torn") };
        let mut replies = client.download(order).await.unwrap().into_inner();
        for size in [3, 200_000, 5] {
            replies.assert_next(size).await;
        }
        assert_eq!(failure(replies.next().await, Code::DataLoss).message(), "torn");
    }
}

async fn a_server_can_answer_before_the_upload_ends(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let orders = stream::iter([fail(Code::OutOfRange, "enough")]);
        let outcome = client.upload(orders.chain(stream::repeat(echo(20 * KIB)))).await;
        assert_eq!(failure(outcome, Code::OutOfRange).message(), "enough");
    }
    server.until_no_calls_are_left().await;
}

async fn a_panicking_handler_fails_only_its_call(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let mut bystander = client.download(wait(&client.name)).await.unwrap().into_inner();
        let unary = client.unary(panic_order()).await;
        let upload = client.upload(stream::iter([echo(MIB / 8), panic_order()])).await;
        for outcome in [unary, upload] {
            assert_eq!(failure(outcome, Code::Internal).message(), "the handler panicked");
        }
        server.release(&client.name).await;
        bystander.assert_rest(&[8]).await;
    }
    server.until_no_calls_are_left().await;
}

async fn a_panicking_reply_stream_fails_only_its_call(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let (sender, orders) = open_stream([echo(5)]);
        let mut replies = client.exchange(orders).await.unwrap().into_inner();
        replies.assert_next(5).await;
        sender.unbounded_send(panic_order()).unwrap();
        failure(replies.trailers().await, Code::Internal);
        client.assert_echoes(8).await;
    }
    server.until_no_calls_are_left().await;
}

async fn a_panicking_request_stream_fails_only_its_call(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let (sender, orders) = open_stream([echo(5)]);
        let orders = orders.inspect(|order| assert_ne!(order.then(), Then::Panic, "as intended"));
        let mut replies = client.exchange(orders).await.unwrap().into_inner();
        replies.assert_next(5).await;
        sender.unbounded_send(panic_order()).unwrap();
        assert_mentions(failure(replies.next().await, Code::Internal).message(), &["panicked"]);
        client.assert_echoes(8).await;
    }
    server.until_no_calls_are_left().await;
}

async fn a_serde_service_works_with_both_kinds_of_stub(link: LinkKind) {
    let corners = (0..2000).map(|corner| (f64::from(corner), -0.5)).collect();
    let polygon = Shape::Polygon { name: Some("ragged".into()), corners };
    let shapes = [Shape::Point, polygon, Shape::Circle(7)];
    // The two clients have the same methods, but no trait in common.
    macro_rules! check {
        ($client:expr) => {
            for shape in &shapes {
                assert_eq!($client.mirror(shape.clone()).await.unwrap().get_ref(), shape);
            }
            let circles = $client.circles(3).await.unwrap().into_inner();
            let circles: Vec<_> = circles.try_collect().await.unwrap();
            assert_eq!(circles, [0, 1, 2].map(Shape::Circle));
            assert_eq!($client.count(stream::iter(shapes.clone())).await.unwrap().into_inner(), 3);
            let mirrored = $client.mirror_each(stream::iter(shapes.clone())).await.unwrap();
            assert_eq!(mirrored.into_inner().try_collect::<Vec<_>>().await.unwrap(), shapes);
        };
    }
    let server = ServerProcess::start(link).await;
    for path in [Path::Tonic, Path::Native] {
        let channel = server.channel(path).await;
        check!(shapes_client::ShapesClient::new(channel.clone()));
        check!(shapes_native::ShapesClient::new(channel.clone()));
    }
}

async fn a_message_of_the_wrong_type_fails_only_its_call(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let status = failure(client.call_by_path("/suite.Shapes/Mirror").await, Code::Internal);
        assert_mentions(status.message(), &["Shape", "bincode"]);
        client.assert_echoes(8).await;
    }
}

/// A server that passes each unary call on to `next`.
async fn proxy(link: LinkKind, next: Client) -> Client {
    let service = native::Service::new(puppet_server::SERVICE_NAME)
        .unary::<Prost, _, _, _>("Unary", move |request: Request<Order>| next.unary(request));
    let server = Server::builder().add_native_service(service).bind(ANY_PORT).await;
    Client::new(Path::Native, serve_here(link, server).await)
}

async fn a_handler_can_make_calls(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    // Both proxies and all three clients share one endpoint.
    let client = proxy(link, proxy(link, server.client().await).await).await;
    join_all([0, 100, 300 * KIB, 7, MIB].map(|size| client.assert_echoes(size))).await;
    failure(client.unary(fail(Code::NotFound, "")).await, Code::NotFound);

    let call = tokio::spawn(client.unary(wait("far")));
    server.until_tag("far", |progress| progress.started == 1).await;
    call.abort();
    server.until_tag("far", |progress| progress.dropped == 1).await;
}

async fn a_handlers_unsent_call_does_not_make_its_own_look_unsent(link: LinkKind) {
    let port = ReservedPort::new();
    let nowhere = weir_rpc::Channel::builder(port.address()).link(link).connect_lazy();
    let client = proxy(link, Client::new(Path::Native, nowhere)).await;
    assert!(!was_never_sent(&failure(client.unary(echo(8)).await, Code::Unavailable)));
}

async fn the_messages_before_a_native_stream_panics_are_delivered() {
    let service = native::Service::new("suite.Bytes").server_streaming::<Raw, _, _, _, _>(
        "Echo",
        async |_: Request<Bytes>| {
            let messages = stream::iter(0..9).inspect(|&index| assert!(index < 3, "as intended"));
            Ok(Response::new(messages.map(|index| Ok(Bytes::from(vec![index])))))
        },
    );
    let server = Server::builder().add_native_service(service).bind(ANY_PORT).await;
    let client = native::Client::new(serve_here(LinkKind::Shm, server).await);
    let call = client.server_streaming::<Raw, _, Bytes>(&ECHO, Request::new(Bytes::new()));
    let mut replies = is_send_and_sync(call).await.unwrap().into_inner();
    for index in 0..3 {
        assert_eq!(replies.message().await.unwrap().unwrap(), [index][..]);
    }
    assert_eq!(failure(replies.message().await, Code::Internal).message(), "the handler panicked");
    is_send_and_sync(client.raw(&ECHO, Bytes::new())).await.unwrap_err();
}

fn is_send_and_sync<T: Send + Sync>(future: T) -> T {
    future
}

async fn a_layer_whose_clone_panics_fails_only_calls() {
    static PANICS: AtomicBool = AtomicBool::new(false);
    struct Fragile;
    impl Clone for Fragile {
        fn clone(&self) -> Self {
            assert!(!PANICS.load(Ordering::Relaxed), "as intended");
            Self
        }
    }
    let fragile = Fragile;
    let layer = tower::util::MapRequestLayer::new(move |request: http::Request<Body>| {
        let _captured = &fragile;
        request
    });
    let server = Server::builder().layer(layer).add_service(Puppet::default().tonic());
    let client =
        Client::new(Path::Tonic, serve_here(LinkKind::Shm, server.bind(ANY_PORT).await).await);
    PANICS.store(true, Ordering::Relaxed);
    failure(client.unary(echo(8)).await, Code::Internal);
    PANICS.store(false, Ordering::Relaxed);
    client.assert_echoes(8).await;
}
