//! A request's deadline, which covers the whole call, and the timeout of a channel or a server, which
//! covers the wait for the reply to begin.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Request};
use weir_rpc::congestion::{self, Controller, Demand, Grant, Receiver, Time};
use weir_rpc::fault::Network;
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Server, was_never_sent};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    a_requests_deadline_ends_its_stream_and_its_handler,
    a_channels_timeout_ends_the_wait_for_a_reply_and_its_handler,
    a_servers_timeout_ends_the_wait_for_a_reply_and_its_handler,
    a_deadline_ends_an_open_upload,
    the_soonest_of_the_three_deadlines_applies,
    a_handler_sees_the_time_that_is_left,
    a_request_that_has_expired_is_not_run,
    a_call_that_expires_waiting_for_a_slot_is_never_sent,
    a_call_that_expires_waiting_for_a_grant_is_not_run,
];

paused![
    a_timeout_never_cuts_a_stream_that_has_begun,
    a_requests_deadline_still_ends_a_stream_that_has_outlived_a_timeout,
    a_server_keeps_its_clients_timeout_without_being_told_again,
];

const BRIEF: Duration = Duration::from_millis(30);

fn within<T>(timeout: Duration, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(timeout);
    request
}

/// Ever longer timeouts, for a test that needs a call to get somewhere before its deadline.
fn timeouts() -> impl Iterator<Item = Duration> {
    (0..).map(|doublings| BRIEF * (1 << doublings))
}

/// Reads a stream that is bound to expire. Returns whether its first message came in time.
async fn expires_midway(
    timeout: Duration,
    call: impl Future<Output = Result<tonic::Response<Replies>, tonic::Status>>,
) -> bool {
    let (started, mut has_begun) = (Instant::now(), false);
    let outcome = async {
        let mut replies = call.await?.into_inner();
        has_begun = replies.next().await?.is_some();
        replies.next().await
    };
    failure(outcome.await, Code::DeadlineExceeded);
    assert!(started.elapsed() >= timeout, "the call ended before its deadline");
    has_begun
}

async fn until_handlers_are_dropped(server: &ServerProcess, tag: &str) {
    server.until_tag(tag, |progress| progress.dropped == progress.started.max(1)).await;
}

async fn a_requests_deadline_ends_its_stream_and_its_handler(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        for timeout in timeouts() {
            if expires_midway(timeout, client.download(within(timeout, wait(&client.name)))).await {
                break;
            }
        }
        until_handlers_are_dropped(&server, &client.name).await;
    }
    server.until_no_calls_are_left().await;
}

async fn a_channels_timeout_ends_the_wait_for_a_reply_and_its_handler(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for path in Path::ALL {
        let tag = format!("{path:?}");
        for timeout in timeouts() {
            let builder = Channel::builder(server.addresses[path as usize]).timeout(timeout);
            let client = Client::new(path, connect(link, builder).await);
            failure(client.unary(wait(&tag)).await, Code::DeadlineExceeded);
            if server.progress(&tag).await.started > 0 {
                break;
            }
        }
        until_handlers_are_dropped(&server, &tag).await;
    }
}

async fn a_servers_timeout_ends_the_wait_for_a_reply_and_its_handler(link: LinkKind) {
    for timeout in timeouts() {
        let settings = Settings { timeout: Some(timeout), ..Settings::default() };
        let server = ServerProcess::with(link, settings).await;
        let calls = server.clients().await.map(|client| client.unary(wait("slow")));
        for outcome in futures::future::join_all(calls).await {
            failure(outcome, Code::DeadlineExceeded);
        }
        if server.progress("slow").await.started > 0 {
            return until_handlers_are_dropped(&server, "slow").await;
        }
    }
}

/// A server on the simulated network and a client of it, with a `timeout` on the server or else on
/// the channel, for each kind of stub and both protocols.
async fn with_timeouts(timeout: Duration, test: impl AsyncFn(&Puppet, Client)) {
    let links = [Some(LinkKind::Auto), cfg!(feature = "stock-tonic").then_some(LinkKind::Grpc)];
    for link in links.into_iter().flatten() {
        for (path, is_on_server) in Path::ALL.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            println!("{link}, {path:?}, on the server: {is_on_server}");
            let (network, puppet) = (Network::new(1), Puppet::default());
            let [on_server, on_channel] =
                if is_on_server { [timeout, AN_HOUR] } else { [AN_HOUR, timeout] };
            let server = Server::builder().endpoint(network.host("server").endpoint());
            let server = puppet.mount(server.timeout(on_server), path, MIB).bind("server:1").await;
            tokio::spawn(server.unwrap().serve());
            let channel = Channel::builder("server:1").endpoint(network.host("app").endpoint());
            let channel = channel.link(link).timeout(on_channel).connect().await.unwrap();
            test(&puppet, Client::new(path, channel)).await;
        }
    }
}

async fn a_timeout_never_cuts_a_stream_that_has_begun() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    with_timeouts(TIMEOUT, async |puppet, client| {
        let mut download = client.download(wait("open")).await.unwrap().into_inner();
        // Only its head has come when the time is up.
        let (quiet_sender, orders) = open_stream([]);
        let mut quiet = client.exchange(orders).await.unwrap().into_inner();
        let (sender, orders) = open_stream([]);
        let mut replies = client.exchange(orders).await.unwrap().into_inner();
        for size in 0..20 {
            sleep(TIMEOUT / 10).await;
            sender.unbounded_send(echo(size)).unwrap();
            replies.assert_next(size).await;
        }
        drop((sender, quiet_sender));
        puppet.journal.release("open");
        tokio::join!(replies.assert_rest(&[]), quiet.assert_rest(&[]), download.assert_rest(&[8]));
        failure(client.unary(wait("never")).await, Code::DeadlineExceeded);
    })
    .await;
}

async fn a_requests_deadline_still_ends_a_stream_that_has_outlived_a_timeout() {
    with_timeouts(BRIEF, async |puppet, client| {
        let (deadline, started) = (10 * BRIEF, tokio::time::Instant::now());
        let mut replies = client.download(within(deadline, wait("open"))).await.unwrap();
        failure(replies.get_mut().trailers().await, Code::DeadlineExceeded);
        assert!((deadline..deadline + BRIEF).contains(&started.elapsed()));
        until(async || puppet.journal.progress("open"), |it| it.dropped == 1).await;
    })
    .await;
}

async fn a_server_keeps_its_clients_timeout_without_being_told_again() {
    let (network, puppet) = (Network::new(1), Puppet::default());
    let (store, app) = (network.host("store"), network.host("app"));
    let server = Server::builder().endpoint(store.endpoint()).add_service(puppet.tonic());
    tokio::spawn(server.bind("store:1").await.unwrap().serve());
    let channel = Channel::builder("store:1").endpoint(app.endpoint()).timeout(BRIEF);
    let client = Client::new(Path::Tonic, channel.connect().await.unwrap());
    let call = tokio::spawn(client.unary(within(AN_HOUR, wait("cut off"))));
    sleep(BRIEF / 2).await;
    network.stall(&app, &store);
    failure(call.await.unwrap(), Code::DeadlineExceeded);
    sleep(BRIEF).await;
    assert_eq!(puppet.journal.progress("cut off").dropped, 1);
}

async fn a_deadline_ends_an_open_upload(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let (sender, orders) = open_stream([echo(8)]);
        failure(client.upload(within(BRIEF, orders)).await, Code::DeadlineExceeded);
        until(async || sender.is_closed(), |&is_closed| is_closed).await;
    }
    server.until_no_calls_are_left().await;
}

async fn the_soonest_of_the_three_deadlines_applies(link: LinkKind) {
    for soonest in 0..3 {
        let [request, channel, server] =
            std::array::from_fn(|index| if index == soonest { BRIEF } else { AN_HOUR });
        let settings = Settings { timeout: Some(server), ..Settings::default() };
        let server = ServerProcess::with(link, settings).await;
        let channel = connect(link, Channel::builder(server.address()).timeout(channel)).await;
        for client in Client::all(&channel) {
            failure(client.unary(within(request, wait("slow"))).await, Code::DeadlineExceeded);
        }
    }
}

async fn a_handler_sees_the_time_that_is_left(link: LinkKind) {
    let seen = Arc::new(Mutex::new(None));
    let slot = seen.clone();
    let note = move |request: Request<()>| {
        *slot.lock().unwrap() = request.metadata().get("grpc-timeout").cloned();
        Ok(request)
    };
    let puppet = Puppet::default();
    for server in [
        Server::builder().add_service(InterceptedService::new(puppet.tonic(), note.clone())),
        Server::builder().add_native_service(puppet.native().with_interceptor(note)),
    ] {
        // As in tonic, only a request's own deadline shows. A handler may pass that on to its streams.
        let server = server.timeout(AN_HOUR / 2).bind(ANY_PORT).await.unwrap();
        let channel = Channel::builder(server.local_addr()).timeout(AN_HOUR / 2);
        tokio::spawn(server.serve());
        for client in Client::all(&connect(link, channel).await) {
            client.unary(within(AN_HOUR, echo(8))).await.unwrap();
            let left = seen.lock().unwrap().take().unwrap();
            let millis = left.to_str().unwrap().strip_suffix('m').unwrap().parse().unwrap();
            assert!((AN_HOUR - PATIENCE..=AN_HOUR).contains(&Duration::from_millis(millis)));

            client.assert_echoes(8).await;
            assert_eq!(*seen.lock().unwrap(), None);
        }
    }
}

async fn a_request_that_has_expired_is_not_run(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for client in server.clients().await {
        let request = within(Duration::ZERO, tagged("late", echo(8)));
        failure(client.unary(request).await, Code::DeadlineExceeded);
        client.assert_echoes(8).await;
    }
    assert_eq!(server.progress("late").await.started, 0);
}

async fn a_call_that_expires_waiting_for_a_slot_is_never_sent(link: LinkKind) {
    let settings = Settings { max_concurrent_calls: Some(1), ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    for client in server.clients().await {
        let occupant = client.download(wait("occupant")).await.unwrap();
        let outcome = client.unary(within(BRIEF, tagged("late", echo(8)))).await;
        assert!(was_never_sent(&failure(outcome, Code::DeadlineExceeded)));
        drop(occupant);
        client.assert_echoes(8).await;
    }
    assert_eq!(server.progress("late").await.started, 0);
}

#[derive(Debug)]
struct Miser;

impl Controller for Miser {
    fn receiver(&self, _: &congestion::Path) -> Box<dyn Receiver> {
        Box::new(Self)
    }
}

impl Receiver for Miser {
    fn poll_grant(&mut self, now: Time, _: &Demand) -> Grant {
        // A controller that asked for much longer would be taken for broken, and retired.
        Grant::At(now + std::time::Duration::from_millis(50))
    }
}

async fn a_call_that_expires_waiting_for_a_grant_is_not_run(link: LinkKind) {
    let name = format!("miser-{link}");
    congestion::register(&name, Miser).unwrap();
    let endpoint = LocalEndpoint::builder().congestion(name).build().unwrap();
    let puppet = Puppet::default();
    for path in Path::ALL {
        let server = puppet.mount(Server::builder().endpoint(endpoint.clone()), path, MIB);
        let client = Client::new(path, serve_here(link, server.bind(ANY_PORT).await).await);
        let request = within(BRIEF, tagged("late", echo(100 * KIB)));
        failure(client.unary(request).await, Code::DeadlineExceeded);
        client.assert_echoes(8).await;
    }
    until(async || endpoint.stats(), |it| it.live_calls == 0 && it.buffered_bytes == 0).await;
    assert_eq!(puppet.journal.progress("late").started, 0);
}
