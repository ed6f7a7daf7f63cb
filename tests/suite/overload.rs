//! Limits: past each, the answer is quick and names it.

mod admission;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{join, join_all, select_all};
use tonic::{Code, Status};
use weir_rpc::{
    Channel, EndpointBuilder, ErrorKind, LinkKind, LocalEndpoint, Method, Server, native,
    was_never_sent,
};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    ten_times_too_many_calls_are_refused_while_the_rest_still_run,
    calls_beyond_the_clients_queue_are_never_sent,
    messages_and_metadata_beyond_their_limits_fail_only_their_call,
    a_client_that_fetches_no_replies_loses_its_calls_and_no_other_does,
];

once![
    calls_that_wait_for_a_connection_are_limited,
    computing_handlers_that_miss_deadlines_get_calls_refused_and_cheap_ones_do_not,
    the_link_is_read_between_computing_handlers,
    silent_sockets_displace_each_other_and_keep_no_client_out,
    handshakes_that_have_begun_are_limited,
    impossible_limits_are_named,
];

/// A server on this runtime, with its endpoint and its puppet.
async fn serve(link: LinkKind, limits: EndpointBuilder) -> (Channel, LocalEndpoint, Puppet, u16) {
    let (endpoint, puppet) = (limits.build().unwrap(), Puppet::default());
    let server = Server::builder().endpoint(endpoint.clone()).add_native_service(puppet.native());
    let server = server.bind(ANY_PORT).await.unwrap();
    let port = server.local_addr().port();
    (serve_here(link, Ok(server)).await, endpoint, puppet, port)
}

#[track_caller]
fn assert_exhausted<T>(outcome: Result<T, tonic::Status>, limit: &str, is_unsent: bool) {
    let status = failure(outcome, Code::ResourceExhausted);
    assert_mentions(status.message(), &[limit]);
    assert_eq!(was_never_sent(&status), is_unsent, "{status:?}");
}

async fn ten_times_too_many_calls_are_refused_while_the_rest_still_run(link: LinkKind) {
    let limits = LocalEndpoint::builder().max_calls_in_progress(6);
    let (channel, server, puppet, _) = serve(link, limits).await;
    for client in Client::all(&channel) {
        let tag = &client.name;
        let taken: Vec<_> = (0..6).map(|_| tokio::spawn(client.unary(wait(tag)))).collect();
        until(async || puppet.journal.progress(tag).started, |&started| started == 6).await;
        let excess = (0..54).map(|call| client.unary(tagged(tag, echo(call * 200))));
        for outcome in join_all(excess).await {
            assert_exhausted(outcome, "max_calls_in_progress", true);
        }
        assert_eq!((server.stats().live_calls, server.stats().buffered_bytes), (6, 0));

        puppet.journal.release(tag);
        join_all(taken).await.into_iter().for_each(|call| drop(call.unwrap().unwrap()));
        assert_eq!(puppet.journal.progress(tag).started, 6);
    }
    assert_eq!(server.stats().shed_calls, 3 * 54);
}

async fn calls_beyond_the_clients_queue_are_never_sent(link: LinkKind) {
    let settings = Settings { max_concurrent_calls: Some(2), ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    let endpoint = LocalEndpoint::builder().max_queued_calls(3).build().unwrap();
    let channel = connect(link, Channel::builder(server.address()).endpoint(endpoint)).await;
    let clients = Client::all(&channel);
    let taken: Vec<_> = (0..5).map(|_| tokio::spawn(clients[0].unary(wait("all")))).collect();
    until(async || channel.stats().live_calls, |&calls| calls == 5).await;
    for client in &clients {
        assert_exhausted(client.unary(echo(8)).await, "max_queued_calls (3)", true);
    }
    server.release("all").await;
    join_all(taken).await.into_iter().for_each(|call| drop(call.unwrap().unwrap()));
}

async fn messages_and_metadata_beyond_their_limits_fail_only_their_call(link: LinkKind) {
    let limits = LocalEndpoint::builder().max_message_bytes(1000).max_metadata_bytes(100);
    let (channel, server, ..) = serve(link, limits).await;
    for client in Client::all(&channel) {
        for size in [1001, 100 * KIB] {
            assert_exhausted(client.unary(echo(size)).await, "max_message_bytes", false);
        }
        for size in [100, 10 * KIB] {
            let request = with_metadata(echo(8), &[("padding", &"x".repeat(size))]);
            assert_exhausted(client.unary(request).await, "max_metadata_bytes", false);
        }
        client.unary(with_metadata(echo(990), &[("padding", "x")])).await.unwrap();
    }
    assert_eq!(server.stats().buffered_bytes, 0);
}

async fn a_client_that_fetches_no_replies_loses_its_calls_and_no_other_does(link: LinkKind) {
    const BUDGET: usize = 4 * MIB;
    let patience = std::time::Duration::from_secs(3);
    let limits = LocalEndpoint::builder().unsent_reply_bytes(BUDGET).progress_timeout(patience);
    let (channel, server, _, port) = serve(link, limits).await;
    let bystander = Client::new(Path::Native, channel);
    let small = LocalEndpoint::builder().reassembly_bytes(64 * KIB).build().unwrap();
    let hoarder = Channel::builder(format!("127.0.0.1:{port}")).endpoint(small);
    let hoarder = Client::new(Path::Native, connect(link, hoarder).await);

    // One after another, each would wait twice as long as the last for its handler to start.
    let hoard = async |_| {
        let replies = hoarder.download(fetch(&[8, 300 * KIB])).await;
        assert!(server.stats().unsent_reply_bytes <= BUDGET as u64);
        replies
    };
    let unread = join_all((0..30).map(hoard)).await.into_iter().flatten();
    bystander.unary(fetch(&[500 * KIB])).await.unwrap();
    assert!(server.stats().shed_calls >= 16, "{}", server.stats());
    let mut causes = Vec::new();
    for replies in unread {
        causes.extend(replies.into_inner().trailers().await.err());
    }
    assert_exhausted(Err::<(), _>(causes.pop().unwrap()), "unsent_reply_bytes", false);
}

async fn calls_that_wait_for_a_connection_are_limited() {
    // Until it is polled, a server leaves its clients waiting.
    let server = Server::builder().add_service(Puppet::default().tonic());
    let server = server.bind(ANY_PORT).await.unwrap();
    let endpoint = LocalEndpoint::builder().max_queued_calls(2).build().unwrap();
    let channel = Channel::builder(server.local_addr()).endpoint(endpoint).connect_lazy();
    let [mut first, mut second, third] = Client::all(&channel).map(|it| it.unary(echo(8)));
    for call in [&mut first, &mut second] {
        assert!(futures::FutureExt::now_or_never(call).is_none());
    }
    assert_exhausted(third.await, "max_queued_calls (2)", true);
    tokio::spawn(server.serve());
    tokio::try_join!(first, second).unwrap();
}

async fn computing_handlers_that_miss_deadlines_get_calls_refused_and_cheap_ones_do_not() {
    const TIMEOUT: Duration = Duration::from_millis(400);
    static CHEAP: Method = Method::from_static("/suite.Bytes/Cheap");
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let costly = move |bytes| {
        counted.fetch_add(1, Ordering::Relaxed);
        std::thread::sleep(TIMEOUT / 20);
        async { Ok(bytes) }
    };
    let service = native::Service::new("suite.Bytes").raw("Echo", costly);
    let service = service.raw("Cheap", |bytes| async { Ok(bytes) });
    let server = Server::builder().timeout(TIMEOUT).add_native_service(service);
    let client = native::Client::new(serve_here(LinkKind::Shm, server.bind(ANY_PORT).await).await);

    // A burst is sent whole before the server, on this same thread, takes its next turn.
    let is_refused = |outcome: &Result<_, Status>| {
        outcome.as_ref().is_err_and(|status| status.code() == Code::ResourceExhausted)
    };
    let burst = async || {
        runs.store(0, Ordering::Relaxed);
        let pair = |_| join(client.raw(&ECHO, Bytes::new()), client.raw(&CHEAP, Bytes::new()));
        let (costly, cheap): (Vec<_>, Vec<_>) =
            join_all((0..50).map(pair)).await.into_iter().unzip();
        assert!(!cheap.iter().any(is_refused), "{cheap:?}");
        costly
    };
    let outcomes = until(burst, |outcomes| outcomes.iter().any(is_refused)).await;
    let (refused, taken): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(is_refused);
    assert!(taken[0].is_ok() && taken.len() < 20, "{taken:?}");
    assert!(runs.load(Ordering::Relaxed) <= taken.len());
    for outcome in refused {
        assert_exhausted(outcome, "overloaded", true);
    }
}

async fn the_link_is_read_between_computing_handlers() {
    const CALLS: usize = 100;
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let slow = native::Service::new("suite.Bytes").raw("Echo", move |bytes: Bytes| {
        counted.fetch_add(1, Ordering::Relaxed);
        std::thread::sleep(Duration::from_millis(2));
        async { Ok(bytes) }
    });
    let server = Server::builder().add_native_service(slow).bind(ANY_PORT).await;
    let client = native::Client::new(serve_here(LinkKind::Shm, server).await);
    client.raw(&ECHO, Bytes::new()).await.unwrap();

    // The first reply cancels the other calls, which are all in the server's queue by then.
    let calls = (0..CALLS).map(|_| Box::pin(client.raw(&ECHO, Bytes::new())));
    select_all(calls).await.0.unwrap();
    client.raw(&ECHO, Bytes::new()).await.unwrap();
    assert!(runs.load(Ordering::Relaxed) < CALLS / 10, "{runs:?} handlers have run");
}

async fn with_two_handshakes() -> ServerProcess {
    let settings = Settings { max_handshakes: Some(2), ..Settings::default() };
    ServerProcess::with(LinkKind::Tcp, settings).await
}

async fn silent_sockets_displace_each_other_and_keep_no_client_out() {
    let server = with_two_handshakes().await;
    let mut silent = Vec::new();
    for _ in 0..5 {
        silent.push(wire::send(server.address(), b"").await);
    }
    server.client().await.assert_echoes(8).await;
    for socket in &mut silent[..4] {
        let answer: wire::Answer = wire::read_handshake(socket).await;
        assert_mentions(answer.refusal, &["max_handshakes (2)"]);
    }
}

async fn handshakes_that_have_begun_are_limited() {
    let server = with_two_handshakes().await;
    let mut begun = Vec::new();
    for _ in 0..2 {
        let mut socket = wire::send(server.address(), &wire::hello("tcp", b"")).await;
        assert_eq!(wire::read_handshake::<wire::Answer>(&mut socket).await.refusal, "");
        begun.push(socket);
    }
    let builder = Channel::builder(server.address()).link(LinkKind::Tcp);
    assert_mentions(builder.connect().await.unwrap_err(), &["max_handshakes (2)"]);
    begun.pop();
    until(async || builder.connect().await, Result::is_ok).await.unwrap();
}

async fn impossible_limits_are_named() {
    let builder = LocalEndpoint::builder;
    for (limits, rule) in [
        (builder().max_calls_in_progress(0), "max_calls_in_progress must be at least 1"),
        (builder().max_queued_calls(0), "max_queued_calls must be at least 1"),
        (builder().max_handshakes(0), "max_handshakes must be at least 1"),
        (builder().unsent_reply_bytes(1000), "unsent_reply_bytes must be at least 65536"),
    ] {
        let error = limits.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert_mentions(error, &[rule]);
    }
}
