//! Deadlines, which cover the whole of a call.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Request};
use weir_rpc::congestion::{self, Controller, Demand, Grant, Receiver, Time};
use weir_rpc::{Channel, LinkKind, LocalEndpoint, Server, was_never_sent};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    a_requests_deadline_ends_its_stream_and_its_handler,
    a_channels_deadline_ends_its_stream_and_its_handler,
    a_servers_deadline_ends_its_stream_and_its_handler,
    a_deadline_ends_an_open_upload,
    the_soonest_of_the_three_deadlines_applies,
    a_handler_sees_the_time_that_is_left,
    a_request_that_has_expired_is_not_run,
    a_call_that_expires_waiting_for_a_slot_is_never_sent,
    a_call_that_expires_waiting_for_a_grant_is_not_run,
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

async fn a_channels_deadline_ends_its_stream_and_its_handler(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    for path in Path::ALL {
        let tag = format!("{path:?}");
        for timeout in timeouts() {
            let builder = Channel::builder(server.addresses[path as usize]).timeout(timeout);
            let client = Client::new(path, connect(link, builder).await);
            if expires_midway(timeout, client.download(wait(&tag))).await {
                break;
            }
        }
        until_handlers_are_dropped(&server, &tag).await;
    }
}

async fn a_servers_deadline_ends_its_stream_and_its_handler(link: LinkKind) {
    for timeout in timeouts() {
        let settings = Settings { timeout: Some(timeout), ..Settings::default() };
        let server = ServerProcess::with(link, settings).await;
        let calls = server.clients().await.map(|client| client.download(wait("slow")));
        let outcomes = futures::future::join_all(calls.map(|call| expires_midway(timeout, call)));
        if outcomes.await.into_iter().all(|has_begun| has_begun) {
            return until_handlers_are_dropped(&server, "slow").await;
        }
    }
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
        for client in Client::all(&serve_here(link, server.bind(ANY_PORT).await).await) {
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
