//! Servers that have gRPC's health service.

use std::time::Duration;

use futures::future::join_all;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};
use tonic::service::InterceptorLayer;
use tonic::{Request, Status};
use tonic_health::ServingStatus::{NotServing, Serving};
use tonic_health::server::{HealthReporter, health_reporter};
use weir_rpc::{LinkKind, LocalEndpoint, Server, ServerBuilder};

use super::fleet::*;
use crate::support::*;

paused![
    a_server_gets_no_calls_while_it_says_that_it_is_not_serving,
    a_watch_brings_a_change_at_once,
    servers_that_are_not_serving_are_still_the_last_resort,
    a_server_that_will_not_tell_counts_as_healthy_and_is_asked_once,
    a_restarted_server_is_asked_before_it_gets_calls,
    a_watch_does_not_hold_up_a_shutdown,
    a_watch_gives_its_place_to_calls,
    checks_end_with_the_use_of_the_channel,
];

async fn with_health(
    (server, address): (ServerBuilder, String),
    configure: impl FnOnce(ServerBuilder) -> ServerBuilder,
) -> (HealthReporter, Server) {
    let (reporter, health) = health_reporter();
    (reporter, configure(server).add_service(health).bind(address).await.unwrap())
}

async fn fleet_with_health(size: usize, protocol: LinkKind) -> (Fleet, Vec<HealthReporter>) {
    let (mut fleet, mut reporters) = (Fleet::new(), Vec::new());
    for _ in 0..size {
        let (reporter, server) = with_health(fleet.add(), |it| it.link(protocol)).await;
        tokio::spawn(server.serve());
        reporters.push(reporter);
    }
    (fleet, reporters)
}

async fn a_server_gets_no_calls_while_it_says_that_it_is_not_serving() {
    for &protocol in PROTOCOLS {
        let (fleet, reporters) = fleet_with_health(3, protocol).await;
        reporters[0].set_service_status("", NotServing).await;
        // It is the first to connect, and still gets none of the first calls.
        let (app, near) = (fleet.network.host("app"), fleet.network.host("server-0"));
        fleet.network.delay(&app, &near, Duration::ZERO..=Duration::ZERO);
        let channel = fleet.channel(|server| server);
        assert_eq!(keep_calling(&channel, SECOND).await.failures, 0);
        assert_eq!(fleet.take_calls()[0], 0);

        reporters[0].set_service_status("", Serving).await;
        reporters[2].set_service_status("", NotServing).await;
        sleep(SECOND + SECOND / 10).await;
        assert_eq!(keep_calling(&channel, SECOND).await.failures, 0);
        let shares = fleet.take_shares();
        assert!(shares[0] > 40 && shares[1] > 40 && shares[2] == 0, "{protocol}: {shares:?}");
    }
}

async fn a_watch_brings_a_change_at_once() {
    let (fleet, reporters) = fleet_with_health(2, LinkKind::Auto).await;
    let channel = fleet.channel(|server| server);
    keep_calling(&channel, SECOND / 10).await;
    for status in [NotServing, Serving, NotServing] {
        reporters[1].set_service_status("", status).await;
        sleep(Duration::from_millis(10)).await;
        fleet.take_calls();
        keep_calling(&channel, SECOND / 10).await;
        assert_eq!(fleet.take_calls()[1] == 0, status == NotServing);
    }
}

/// tonic's channel would call them, so this is no reason for an outage.
async fn servers_that_are_not_serving_are_still_the_last_resort() {
    let (fleet, reporters) = fleet_with_health(2, LinkKind::Auto).await;
    join_all(reporters.iter().map(|it| it.set_service_status("", NotServing))).await;
    assert_eq!(keep_calling(&fleet.channel(|server| server), SECOND).await.failures, 0);
    assert!(!fleet.take_calls().contains(&0));
}

async fn a_server_that_will_not_tell_counts_as_healthy_and_is_asked_once() {
    let mut fleet = Fleet::of(1, LinkKind::Auto).await;
    let ((guarded, address), (reporter, health)) = (fleet.add(), health_reporter());
    reporter.set_service_status("", NotServing).await;
    let needs_token = |request: Request<()>| match request.metadata().contains_key("token") {
        true => Ok(request),
        false => Err(Status::unauthenticated("no token")),
    };
    let guarded = guarded.layer(InterceptorLayer::new(needs_token)).add_service(health);
    tokio::spawn(guarded.bind(address).await.unwrap().serve());
    // The open `Watch` to this one must not make it look busier than the others.
    let (_reporter, telling) = with_health(fleet.add(), |server| server).await;
    tokio::spawn(telling.serve());

    let channel = fleet.channel(|server| server);
    for client in Client::all(&channel).iter().cycle().take(300) {
        client.unary(with_metadata(echo(8), &[("token", "yes")])).await.unwrap();
    }
    let (shares, stats) = (fleet.take_shares(), channel.stats());
    assert!(shares.iter().all(|&share| share > 25), "{shares:?}");
    assert_eq!(stats.client.iter().map(|method| method.errors()).sum::<u64>(), 2, "{stats}");
}

async fn a_restarted_server_is_asked_before_it_gets_calls() {
    let mut fleet = Fleet::of(2, LinkKind::Auto).await;
    let channel = fleet.channel(|server| server);
    keep_calling(&channel, SECOND / 10).await;
    fleet.network.host("server-1").kill();
    fleet.backends.pop();
    let (reporter, server) = with_health(fleet.add(), |server| server).await;
    reporter.set_service_status("", NotServing).await;
    tokio::spawn(server.serve());
    keep_calling(&channel, SECOND).await;
    assert_eq!((channel.stats().connections, fleet.take_calls()[1]), (2, 0));
}

async fn a_watch_does_not_hold_up_a_shutdown() {
    let (mut fleet, (stop, stopping)) = (Fleet::new(), oneshot::channel());
    let (_reporter, server) = with_health(fleet.add(), |server| server).await;
    let serving = tokio::spawn(server.serve_with_shutdown(async { stopping.await.unwrap() }));
    let channel = fleet.channel(|server| server);
    keep_calling(&channel, SECOND / 10).await;
    assert_eq!(channel.stats().live_calls, 1);
    let signalled = Instant::now();
    stop.send(()).unwrap();
    serving.await.unwrap().unwrap();
    assert!(signalled.elapsed() < SECOND / 2, "{:?}", signalled.elapsed());
}

async fn a_watch_gives_its_place_to_calls() {
    let limits = LocalEndpoint::builder;
    for (limits, refusals) in
        [(limits().max_concurrent_calls(1), 0), (limits().max_calls_in_progress(1), 1)]
    {
        let mut fleet = Fleet::new();
        let endpoint = fleet.network.host("server-0").endpoint_with(limits).unwrap();
        let (_reporter, server) = with_health(fleet.add(), |it| it.endpoint(endpoint)).await;
        tokio::spawn(server.serve());
        let mut failures = 0;
        for client in Client::all(&fleet.channel(|it| it.timeout(SECOND))).iter().cycle().take(20) {
            failures += usize::from(client.unary(echo(8)).await.is_err());
            sleep(Duration::from_millis(10)).await;
        }
        assert_eq!(failures, refusals);
    }
}

async fn checks_end_with_the_use_of_the_channel() {
    let (fleet, reporters) = fleet_with_health(2, LinkKind::Auto).await;
    let (channel, bystander) = (fleet.channel(|server| server), fleet.builder(0).connect_lazy());
    keep_calling(&bystander, SECOND / 10).await;
    assert_eq!(bystander.stats().live_calls, 0, "a channel to one server makes no checks");
    keep_calling(&channel, SECOND / 10).await;
    sleep(30 * SECOND).await;
    assert_eq!(channel.stats().live_calls, 0);

    reporters[0].set_service_status("", NotServing).await;
    keep_calling(&channel, SECOND / 10).await;
    fleet.take_calls();
    keep_calling(&channel, SECOND / 10).await;
    assert_eq!((fleet.take_calls()[0], channel.stats().live_calls), (0, 2));
    drop(channel);
    sleep(SECOND / 10).await;
    assert_eq!(bystander.stats().live_calls, 0);
}
