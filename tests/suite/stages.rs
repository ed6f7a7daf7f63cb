//! Each cause of delay shows in its own stage, and a client can read a server's statistics.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;
use tonic::service::InterceptorLayer;
use tonic::{Code, Request, Status};
use weir_rpc::fault::Network;
use weir_rpc::{Channel, EndpointBuilder, LinkKind, LocalEndpoint, Method, MethodStats};
use weir_rpc::{Server, SlowCall, Stage, Stats, native};
use weir_tests::{Path, Puppet};

use crate::support::*;

paused![
    a_slow_handler_and_a_long_wire_are_told_apart,
    a_sender_that_is_held_back_waits_for_quota,
    a_reader_that_is_slow_is_not_the_handlers_fault,
];
on_every_link![
    a_handler_that_blocks_is_the_queue_of_the_call_behind_it,
    statistics_are_exposed_by_choice_and_behind_the_layers,
];

const SECOND: Duration = Duration::from_secs(1);

/// A client and a server on a simulated network with this delay each way, and the server's endpoint.
async fn pair(
    puppet: &Puppet,
    path: Path,
    delay: Duration,
    client: EndpointBuilder,
) -> (Channel, LocalEndpoint) {
    let network = Network::new(1);
    let (store, app) = (network.host("store"), network.host("app"));
    network.delay(&app, &store, delay..=delay);
    network.delay(&store, &app, delay..=delay);
    let server = puppet.mount(Server::builder().endpoint(store.endpoint()), path, 4 * MIB);
    let server = server.bind("0.0.0.0:1").await.unwrap();
    let endpoint = server.endpoint();
    tokio::spawn(server.serve());
    let channel = Channel::builder("store:1").endpoint(app.endpoint_with(client).unwrap());
    (channel.connect().await.unwrap(), endpoint)
}

/// Quota, wire, server queue and handler.
fn millis(call: &SlowCall) -> [u128; 4] {
    std::array::from_fn(|at| call.stage(Stage::ALL[at]).unwrap().as_millis())
}

async fn a_slow_handler_and_a_long_wire_are_told_apart() {
    for (served, called) in Path::ALL.into_iter().flat_map(|it| Path::ALL.map(|other| (it, other)))
    {
        let (puppet, delay) = (Puppet::default(), Duration::from_millis(100));
        let (channel, server) = pair(&puppet, served, delay, LocalEndpoint::builder()).await;
        let call = tokio::spawn(Client::new(called, channel.clone()).unary(wait("held")));
        sleep(delay + SECOND).await;
        puppet.journal.release("held");
        call.await.unwrap().unwrap();

        let (client, server) = (channel.stats(), server.stats());
        let slowest = &client.client[0].slowest()[0];
        assert_eq!((millis(slowest), slowest.peer()), ([0, 200, 0, 1000], Some("store:1")));
        assert_eq!(millis(&server.server[0].slowest()[0]), [0, 0, 0, 1000]);
        for (stage, nanos) in [(Stage::Wire, 200_000_000), (Stage::Handler, 1_000_000_000)] {
            for histogram in [client.client[0].stage(stage), client.client_by_peer[0].stage(stage)]
            {
                assert_eq!((histogram.len(), histogram.count_at(nanos)), (1, 1), "{stage}");
            }
        }
    }
}

async fn a_sender_that_is_held_back_waits_for_quota() {
    let slow = LocalEndpoint::builder().congestion("dcqcn:max-rate=8Mbps,min-rate=7Mbps");
    let (channel, _) = pair(&Puppet::default(), Path::Native, Duration::ZERO, slow).await;
    let order = weir_tests::pb::Order { reply_sizes: vec![1], ..echo(1_000_000) };
    Client::new(Path::Native, channel.clone()).unary(order).await.unwrap();
    let [quota, others @ ..] = millis(&channel.stats().client[0].slowest()[0]);
    assert!(quota >= 900 && others.iter().sum::<u128>() < 100, "{quota} and {others:?}");
}

async fn a_reader_that_is_slow_is_not_the_handlers_fault() {
    let (puppet, settings) = (Puppet::default(), LocalEndpoint::builder());
    let (channel, server) = pair(&puppet, Path::Tonic, Duration::ZERO, settings).await;
    let sizes = [100 * KIB; 100];
    let replies = Client::new(Path::Tonic, channel).download(fetch(&sizes)).await;
    sleep(SECOND).await;
    replies.unwrap().into_inner().assert_rest(&sizes).await;
    let stats = until(async || server.stats(), |stats| stats.live_calls == 0).await;
    let [quota, .., handler] = millis(&stats.server[0].slowest()[0]);
    assert!(quota >= 900 && handler < 100, "{quota} and {handler}");
}

fn method<'a>(rows: &'a [MethodStats], method: &Method) -> &'a MethodStats {
    rows.iter().find(|row| row.path() == method.path()).unwrap()
}

async fn a_handler_that_blocks_is_the_queue_of_the_call_behind_it(link: LinkKind) {
    const BLOCKED: Duration = Duration::from_millis(100);
    static BLOCK: Method = Method::from_static("/suite.Bytes/Block");
    let block = async |bytes| {
        std::thread::sleep(BLOCKED);
        Ok(bytes)
    };
    let service = native::Service::new("suite.Bytes")
        .raw("Block", block)
        .raw("Echo", async |bytes| Ok(bytes));
    let server = Server::builder().add_native_service(service).bind(ANY_PORT).await;
    let channel = serve_here(link, server).await;
    let client = native::Client::new(channel.clone());
    // A new connection has quota for one packet only.
    client.raw(&ECHO, Bytes::new()).await.unwrap();
    let (first, second) =
        tokio::join!(client.raw(&BLOCK, Bytes::new()), client.raw(&ECHO, Bytes::new()));
    first.and(second).unwrap();

    // A busy machine can only add to these.
    let stats = channel.stats();
    for (path, stage) in [(&BLOCK, Stage::Handler), (&ECHO, Stage::ServerQueue)] {
        let call = &method(&stats.client, path).slowest()[0];
        assert!(call.stage(stage) >= Some(BLOCKED.mul_f64(0.99)), "{stage}: {call:?}");
    }
}

async fn statistics_are_exposed_by_choice_and_behind_the_layers(link: LinkKind) {
    let guard = |request: Request<()>| match request.metadata().contains_key("operator") {
        true => Ok(request),
        false => Err(Status::unauthenticated("not an operator")),
    };
    let as_operator = || with_metadata((), &[("operator", "yes")]);
    let serve = async |exposes| {
        let server = Server::builder().endpoint(LocalEndpoint::builder().build().unwrap());
        let server = server.layer(InterceptorLayer::new(guard)).expose_stats(exposes);
        serve_here(
            link,
            server
                .add_native_service(Puppet::default().native().bypass_layers())
                .bind(ANY_PORT)
                .await,
        )
        .await
    };
    let refusal =
        failure(serve(false).await.server_stats(as_operator()).await, Code::Unimplemented);
    assert_mentions(refusal, &["does not expose"]);

    let channel = serve(true).await;
    failure(channel.server_stats(Request::new(())).await, Code::Unauthenticated);
    let client = Client::new(Path::Native, channel.clone());
    client.assert_echoes(8).await;
    failure(client.unary(fail(Code::NotFound, "")).await, Code::NotFound);
    let read = async || channel.server_stats(as_operator()).await.unwrap();
    let stats: Stats = until(read, |stats| stats.live_calls == 1).await;
    let unary = method(&stats.server, &Method::new("/suite.Puppet/Unary"));
    assert_eq!((unary.calls(), unary.errors(), unary.slowest().len()), (2, 1, 2));
    let [connection] = &stats.busiest_connections[..] else { panic!("{stats:?}") };
    let host = connection.peer.parse::<std::net::SocketAddr>().unwrap().ip().to_string();
    assert_eq!((connection.link, &*host), (link, stats.server_by_peer[0].address()));
    assert_eq!(stats.server_connections_by_link, [(link.to_string(), 1)].into());
    assert!(unary.errors_by_code().any(|count| count == (Code::NotFound, 1)));
}
