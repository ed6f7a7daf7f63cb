//! Interceptors and tower layers.

use std::sync::{Arc, Mutex};

use futures::stream;
use tonic::body::Body;
use tonic::service::InterceptorLayer;
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Request, Status};
use tower::layer::layer_fn;
use tower::limit::ConcurrencyLimitLayer;
use tower::util::{MapRequestLayer, MapResultLayer};
use tower::{BoxError, Layer, service_fn};
use weir_rpc::{Channel, LinkKind, Router, Server, native};
use weir_tests::pb::puppet_client::PuppetClient;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    tonic_interceptors_run_on_both_sides,
    a_client_interceptor_can_stop_a_call,
    native_interceptors_run_in_order_and_can_refuse,
    the_first_layer_is_outermost_and_sees_a_grpc_request,
    a_layer_that_is_not_ready_holds_calls_back,
    an_error_from_poll_ready_or_a_layer_becomes_a_status,
    a_plain_http_answer_maps_to_a_grpc_code,
    a_channel_can_be_wrapped_in_layers,
];

once![layers_cover_native_services, a_native_service_can_ask_to_bypass_layers];

const TOKEN: [(&str, &str); 1] = [("authorization", "open sesame")];

fn check_token(request: Request<()>) -> Result<Request<()>, Status> {
    match request.metadata().get(TOKEN[0].0) {
        Some(token) if token == TOKEN[0].1 => Ok(request),
        _ => Err(Status::unauthenticated("no token")),
    }
}

fn adding(
    (key, value): (&'static str, &'static str),
) -> impl Fn(Request<()>) -> Result<Request<()>, Status> + Clone {
    move |mut request| {
        request.metadata_mut().append(key, value.parse().unwrap());
        Ok(request)
    }
}

async fn tonic_interceptors_run_on_both_sides(link: LinkKind) {
    let puppet = Puppet::default();
    let service = InterceptedService::new(puppet.tonic(), check_token);
    let channel =
        serve_here(link, Server::builder().add_service(service).bind(ANY_PORT).await).await;
    for client in Client::all(&channel) {
        failure(client.unary(tagged("refused", echo(MIB))).await, Code::Unauthenticated);
        failure(client.download(tagged("refused", echo(1))).await, Code::Unauthenticated);
    }
    let mut client = PuppetClient::with_interceptor(channel, adding(TOKEN[0]));
    assert_payload(&client.unary(echo(8)).await.unwrap().into_inner().payload, 8);
    assert_eq!(puppet.journal.progress("refused").started, 0);
}

async fn a_client_interceptor_can_stop_a_call(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let channel = server.channel(Path::Tonic).await;
    let mut client = PuppetClient::with_interceptor(channel.clone(), check_token);
    failure(client.unary(echo(8)).await, Code::Unauthenticated);
    assert!(channel.stats().client.is_empty());
}

async fn native_interceptors_run_in_order_and_can_refuse(link: LinkKind) {
    let puppet = Puppet::default();
    let service = puppet
        .native()
        .with_interceptor(adding(("echo", "first")))
        .with_interceptor(check_token)
        .with_interceptor(adding(("echo", "last")));
    let server = Server::builder().add_native_service(service).bind(ANY_PORT).await;
    for client in Client::all(&serve_here(link, server).await) {
        failure(client.unary(tagged("refused", echo(MIB))).await, Code::Unauthenticated);
        failure(client.exchange(futures::stream::pending()).await, Code::Unauthenticated);
        let response = client.unary(with_metadata(echo(8), &TOKEN)).await.unwrap();
        assert!(response.metadata().get_all("echo").iter().eq(["first", "last"].iter()));
    }
    assert_eq!(puppet.journal.progress("refused").started, 0);
}

async fn layers_cover_native_services() {
    let puppet = Puppet::default();
    let raw = native::Service::new("suite.Bytes").raw("Echo", |bytes| async { Ok(bytes) });
    let server = Server::builder().layer(InterceptorLayer::new(check_token));
    let service = puppet.native().with_interceptor(adding(("echo", "inner")));
    let server = server.add_native_service(service).add_native_service(raw);
    let server = server.bind(ANY_PORT).await.unwrap();
    let address = server.local_addr();
    let mut clients = Vec::from(Client::all(&serve_here(LinkKind::Shm, Ok(server)).await));
    #[cfg(feature = "stock-tonic")]
    clients.push(stock::client(address).await);
    clients
        .push(Client::new(Path::Native, connect(LinkKind::Tcp, Channel::builder(address)).await));
    for client in clients {
        let refused = || tagged("refused", echo(8));
        failure(client.unary(refused()).await, Code::Unauthenticated);
        failure(client.download(refused()).await, Code::Unauthenticated);
        failure(client.upload(stream::iter([refused()])).await, Code::Unauthenticated);
        failure(client.exchange(stream::iter([refused()])).await, Code::Unauthenticated);
        failure(client.call_by_path("/suite.Bytes/Echo").await, Code::Unauthenticated);

        for size in [0, 8, 10 * KIB, MIB] {
            let response = client.unary(with_metadata(echo(size), &TOKEN)).await.unwrap();
            assert_eq!(response.metadata().get("echo").unwrap(), "inner");
            assert_payload(&response.get_ref().payload, size);
        }
        failure(client.unary(with_metadata(echo(5 * MIB), &TOKEN)).await, Code::OutOfRange);
        let orders = stream::iter([echo(8), echo(MIB), fail(Code::NotFound, "gone")]);
        let mut replies =
            client.exchange(with_metadata(orders, &TOKEN)).await.unwrap().into_inner();
        for size in [8, MIB, 0] {
            replies.assert_next(size).await;
        }
        failure(replies.next().await, Code::NotFound);
    }
    assert_eq!(puppet.journal.progress("refused").started, 0);
}

async fn a_native_service_can_ask_to_bypass_layers() {
    let link = LinkKind::Shm;
    let server = Server::builder()
        .layer(InterceptorLayer::new(check_token))
        .add_native_service(Puppet::default().native().bypass_layers());
    for client in Client::all(&serve_here(link, server.bind(ANY_PORT).await).await) {
        client.assert_echoes(8).await;
        failure(client.call_by_path("/suite.Missing/Unary").await, Code::Unauthenticated);
    }
}

async fn the_first_layer_is_outermost_and_sees_a_grpc_request(link: LinkKind) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noting = |name: &'static str| {
        let seen = seen.clone();
        MapRequestLayer::new(move |request: http::Request<Body>| {
            let (method, path) = (request.method(), request.uri().path());
            let kind = request.headers()["content-type"].to_str().unwrap();
            seen.lock().unwrap().push(format!("{name} {method} {path} {kind}"));
            request
        })
    };
    // The order of `add_service` and `layer` makes no difference.
    let server = Server::builder().layer(noting("outer")).add_service(Puppet::default().tonic());
    let server = server.layer(noting("inner")).bind(ANY_PORT).await;
    for client in Client::all(&serve_here(link, server).await) {
        client.assert_echoes(8).await;
        let expected = ["outer", "inner"]
            .map(|name| format!("{name} POST /suite.Puppet/Unary application/grpc"));
        assert_eq!(std::mem::take(&mut *seen.lock().unwrap()), expected);
    }
}

async fn a_layer_that_is_not_ready_holds_calls_back(link: LinkKind) {
    let puppet = Puppet::default();
    let server = Server::builder().layer(ConcurrencyLimitLayer::new(2)).add_service(puppet.tonic());
    let channel = serve_here(link, server.bind(ANY_PORT).await).await;
    let client = Client::new(Path::Tonic, channel.clone());
    let calls: Vec<_> = (0..5).map(|_| tokio::spawn(client.unary(wait("held")))).collect();
    // The endpoint is at both ends of each call.
    until(async || channel.stats().live_calls, |&calls| calls == 10).await;
    let progress = until(async || puppet.journal.progress("held"), |it| it.started >= 2).await;
    assert_eq!(progress.started, 2);
    puppet.journal.release("held");
    for call in calls {
        call.await.unwrap().unwrap();
    }
}

async fn an_error_from_poll_ready_or_a_layer_becomes_a_status(link: LinkKind) {
    #[derive(Clone)]
    struct NeverReady;

    impl tower::Service<http::Request<Body>> for NeverReady {
        type Response = http::Response<Body>;
        type Error = Status;
        type Future = std::future::Pending<Result<Self::Response, Status>>;

        fn poll_ready(
            &mut self,
            _: &mut std::task::Context<'_>,
        ) -> std::task::Poll<Result<(), Status>> {
            Err(Status::failed_precondition("not ready")).into()
        }

        fn call(&mut self, _: http::Request<Body>) -> Self::Future {
            std::future::pending()
        }
    }

    let server = Server::builder().layer(layer_fn(|_: Router| NeverReady)).bind(ANY_PORT).await;
    for client in Client::all(&serve_here(link, server).await) {
        failure(client.unary(echo(8)).await, Code::FailedPrecondition);
    }

    let spoil = |_| Err::<http::Response<Body>, _>(BoxError::from("spoilt"));
    let server = Server::builder().layer(MapResultLayer::new(spoil));
    for client in Client::all(&serve_here(link, server.bind(ANY_PORT).await).await) {
        assert_mentions(failure(client.unary(echo(8)).await, Code::Unknown), &["spoilt"]);
    }
}

async fn a_plain_http_answer_maps_to_a_grpc_code(link: LinkKind) {
    let forbid = |_: Router| {
        service_fn(|_: http::Request<Body>| {
            std::future::ready(http::Response::builder().status(403).body(Body::empty()))
        })
    };
    let server = Server::builder().layer(layer_fn(forbid)).bind(ANY_PORT).await;
    for client in Client::all(&serve_here(link, server).await) {
        assert_mentions(failure(client.unary(echo(8)).await, Code::PermissionDenied), &["403"]);
    }
}

async fn a_channel_can_be_wrapped_in_layers(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let stamp = MapResultLayer::new(|outcome: Result<http::Response<Body>, Status>| {
        let mut response = outcome?;
        response.headers_mut().insert("stamped", "yes".parse()?);
        Ok::<_, BoxError>(response)
    });
    let channel = ConcurrencyLimitLayer::new(1).layer(server.channel(Path::Native).await);
    let mut client = PuppetClient::new(stamp.layer(channel));
    for _ in 0..2 {
        assert_eq!(client.unary(echo(8)).await.unwrap().metadata().get("stamped").unwrap(), "yes");
    }
}

#[cfg(feature = "stock-tonic")]
#[tokio::test]
async fn a_native_handler_knows_both_addresses_with_no_setting() {
    let tell = async |request: Request<bytes::Bytes>| {
        let [remote, local] = [request.remote_addr(), request.local_addr()].map(Option::unwrap);
        Ok(bytes::Bytes::from(format!("{} {local}", remote.ip())).into())
    };
    let service =
        native::Service::new("suite.Bytes").unary::<weir_rpc::codec::Raw, _, _, _>("Echo", tell);
    let server = Server::builder().add_native_service(service).bind(ANY_PORT).await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());
    for link in [LinkKind::Shm, LinkKind::Tcp, LinkKind::Grpc] {
        let client = native::Client::new(connect(link, Channel::builder(address)).await);
        assert_eq!(
            client.raw(&ECHO, bytes::Bytes::new()).await.unwrap(),
            format!("127.0.0.1 {address}")
        );
    }
}
