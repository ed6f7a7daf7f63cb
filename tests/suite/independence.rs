//! With default settings, one call never waits for another.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{join_all, maybe_done, try_join_all};
use futures::{FutureExt, stream};
use tokio::time::Instant;
use tonic::Request;
use weir_rpc::{Channel, LinkKind, Server, native};
use weir_tests::control::{Settings, THREADS};
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    joined_calls_all_start_before_any_is_waited_for,
    joined_calls_all_reach_their_servers_before_any_is_answered,
    a_small_call_costs_no_more_beside_an_idle_stream,
    a_small_call_costs_no_more_beside_other_channels,
    a_small_call_costs_no_more_beside_a_server,
    an_idle_stream_gets_its_message_after_small_calls_have_stopped,
    a_blocked_native_handler_holds_up_no_other_call,
    a_blocked_spawn_always_handler_holds_up_no_other_call,
    a_blocked_tonic_handler_holds_up_no_other_call,
    calls_that_arrive_with_one_that_blocks_are_answered,
    one_stall_beside_idle_streams_has_no_call_refused,
    thousands_of_idle_streams_keep_no_call_out,
];

once![a_blocked_handler_strands_none_that_has_just_had_to_wait, a_call_that_is_polled_once_is_sent];

/// Makes a small call, and returns how often its future was polled.
async fn polls_of_a_call(client: &Client) -> usize {
    let (mut call, mut polls) = (pin!(client.assert_echoes(8)), 0);
    poll_fn(|cx| {
        polls += 1;
        call.as_mut().poll(cx)
    })
    .await;
    polls
}

/// A client of each of the three servers, all with the same kind of stub.
async fn client_of_each(server: &ServerProcess, stub: Path) -> [Client; 3] {
    let channels = join_all(Path::ALL.map(|path| server.channel(path))).await;
    std::array::from_fn(|index| Client::new(stub, channels[index].clone()))
}

/// `join!` polls its futures in turn, so one that ends in its first poll has kept the later ones
/// from starting until its reply came.
async fn joined_calls_all_start_before_any_is_waited_for(link: LinkKind) {
    let rounds = if is_rdma(link) { 10 } else { 200 };
    let server = Arc::new(ServerProcess::start(link).await);
    for caller in Caller::all() {
        let server = server.clone();
        let work = async move {
            for stub in Path::ALL {
                let [a, b, c] = client_of_each(&server, stub).await;
                for _ in 0..rounds {
                    let (a, b, c) =
                        tokio::join!(polls_of_a_call(&a), polls_of_a_call(&b), polls_of_a_call(&c));
                    let polls = [a, b, c];
                    assert!(!polls.contains(&1), "a {stub:?} call waited at once: {polls:?} polls");
                }
            }
        };
        caller.run(work).await;
    }
}

async fn joined_calls_all_reach_their_servers_before_any_is_answered(link: LinkKind) {
    let server = Arc::new(ServerProcess::start(link).await);
    for caller in Caller::all().chain(Caller::without_timers()) {
        let tags = Path::ALL.map(|stub| format!("{caller:?} {stub:?}"));
        let (shared, their_tags) = (server.clone(), tags.clone());
        let calling = caller.run(async move {
            for (stub, tag) in Path::ALL.into_iter().zip(their_tags) {
                let [a, b, c] = client_of_each(&shared, stub).await.map(|it| it.unary(wait(&tag)));
                tokio::try_join!(a, b, c).unwrap();
            }
        });
        tokio::join!(calling, async {
            for tag in &tags {
                server.until_tag(tag, |progress| progress.started == 3).await;
                server.release(tag).await;
            }
        });
    }
}

/// What a series of small calls has cost, in things that do not depend on the machine's speed.
#[derive(Clone, Copy, Debug)]
struct Cost {
    /// The polls of the call that took fewest. A late reply can only add to them.
    polls: usize,
    /// Packets for each ten calls, rounded down, so that an odd ping or grant does not count.
    packets: u64,
}

impl Cost {
    async fn measure(link: LinkKind, stub: Path, channel: &Channel) -> Self {
        let client = Client::new(stub, channel.clone());
        let (before, mut polls) = (channel.stats().packets_sent, usize::MAX);
        let calls = if is_rdma(link) { 30 } else { 300 };
        for _ in 0..calls {
            polls = polls.min(polls_of_a_call(&client).await);
        }
        Self { polls, packets: (channel.stats().packets_sent - before) * 10 / calls }
    }
}

/// Measures small calls alone, and again while the value that `open` returns is alive.
async fn assert_same_cost_beside<Opening>(link: LinkKind, open: fn(Arc<ServerProcess>) -> Opening)
where
    Opening: Future<Output: Send> + Send + 'static,
{
    let server = Arc::new(ServerProcess::start(link).await);
    for caller in Caller::all() {
        let server = server.clone();
        let work = async move {
            let (channel, mut alone) = (server.channel(Path::Native).await, Vec::new());
            for stub in Path::ALL {
                alone.push(Cost::measure(link, stub, &channel).await);
            }
            let _neighbour = open(server.clone()).await;
            for (stub, alone) in Path::ALL.into_iter().zip(alone) {
                // A busy machine adds to some series, and a slower path adds to every one.
                let started = Instant::now();
                while let cost = Cost::measure(link, stub, &channel).await
                    && (cost.polls > alone.polls || cost.packets > alone.packets)
                {
                    assert!(
                        started.elapsed() < PATIENCE,
                        "{stub:?}: {cost:?}, but {alone:?} alone"
                    );
                }
            }
        };
        caller.run(work).await;
    }
}

/// Opens a stream in both directions, which stays open and silent while the result is alive.
async fn idle_stream(client: &Client) -> impl Send + use<> {
    let (sender, orders) = open_stream([echo(1)]);
    let mut replies = client.exchange(orders).await.unwrap().into_inner();
    replies.assert_next(1).await;
    (sender, replies)
}

async fn a_small_call_costs_no_more_beside_an_idle_stream(link: LinkKind) {
    assert_same_cost_beside(link, |server| async move {
        let [a, b, c] = Client::all(&server.channel(Path::Native).await);
        tokio::join!(idle_stream(&a), idle_stream(&b), idle_stream(&c))
    })
    .await;
}

async fn a_small_call_costs_no_more_beside_other_channels(link: LinkKind) {
    assert_same_cost_beside(link, |server| async move {
        let clients = client_of_each(&server, Path::Native).await;
        for client in &clients {
            client.assert_echoes(8).await;
        }
        clients
    })
    .await;
}

async fn a_small_call_costs_no_more_beside_a_server(link: LinkKind) {
    assert_same_cost_beside(link, |_| async {
        let server = Server::builder().add_native_service(Puppet::default().native());
        tokio::spawn(server.bind(ANY_PORT).await.unwrap().serve());
    })
    .await;
}

/// A caller that has been polling the link itself must hand that back when it stops.
async fn an_idle_stream_gets_its_message_after_small_calls_have_stopped(link: LinkKind) {
    // A ping from either end would make up for a lost wake-up.
    let settings = Settings { keep_alive: Some((AN_HOUR, AN_HOUR)), ..Settings::default() };
    let server = Arc::new(ServerProcess::with(link, settings).await);
    for caller in Caller::all().chain(Caller::without_timers()) {
        let server = server.clone();
        let work = async move {
            let builder = Channel::builder(server.address()).keep_alive_interval(None);
            for client in Client::all(&connect(link, builder).await) {
                let tag = format!("{caller:?} {}", client.name);
                let (_sender, orders) = open_stream([wait(&tag), echo(5)]);
                let mut replies = client.exchange(orders).await.unwrap().into_inner();
                replies.assert_next(8).await;
                let reader = tokio::spawn(async move { replies.assert_next(5).await });
                for _ in 0..20 {
                    client.assert_echoes(8).await;
                }
                server.release(&tag).await;
                reader.await.unwrap();
            }
        };
        or_fail("the stream's message never came", caller.run(work)).await;
    }
}

/// Blocks a handler of each shape in turn. The second unary call finds its method known to be slow.
async fn assert_a_blocked_handler_holds_up_no_other_call(link: LinkKind, service: Service) {
    let (server, path) = ServerProcess::multi_thread(link, service).await;
    let mut clients = Client::all(&server.channel(path).await).to_vec();
    // With more connections than threads, another client shares the blocked handler's worker.
    for _ in 0..if is_rdma(link) { 1 } else { THREADS } {
        clients.push(server.separate_client(path).await);
    }
    for (round, shape) in ["unary", "unary", "upload", "download", "exchange"].iter().enumerate() {
        let (client, tag) = (&clients[round % Path::ALL.len()], format!("{shape} {round}"));
        let to_the_end = async |call: Result<tonic::Response<Replies>, _>| {
            call?.into_inner().trailers().await.map(drop)
        };
        let (order, orders) = (block(&tag), stream::iter([block(&tag)]));
        let blocked = tokio::spawn(match *shape {
            "unary" => client.unary(order).map(|reply| reply.map(drop)).boxed(),
            "upload" => client.upload(orders).map(|reply| reply.map(drop)).boxed(),
            "download" => client.download(order).then(to_the_end).boxed(),
            _ => client.exchange(orders).then(to_the_end).boxed(),
        });
        server.until_tag(&tag, |progress| progress.blocked == 1).await;
        for other in clients.iter().rev() {
            let complaint = format!("a call waited for the blocked handler of {tag}");
            or_fail(&complaint, other.assert_echoes(8)).await;
            or_fail(&complaint, other.assert_echoes(20 * KIB)).await;
        }
        server.release(&tag).await;
        blocked.await.unwrap().unwrap();
    }
}

async fn a_blocked_native_handler_holds_up_no_other_call(link: LinkKind) {
    assert_a_blocked_handler_holds_up_no_other_call(link, Service::Native).await;
}

async fn a_blocked_spawn_always_handler_holds_up_no_other_call(link: LinkKind) {
    assert_a_blocked_handler_holds_up_no_other_call(link, Service::SpawnAlways).await;
}

async fn a_blocked_tonic_handler_holds_up_no_other_call(link: LinkKind) {
    assert_a_blocked_handler_holds_up_no_other_call(link, Service::Tonic).await;
}

/// When the handler blocks, the calls before it have replies that are written but not sent, and
/// those after it are queued.
async fn calls_that_arrive_with_one_that_blocks_are_answered(link: LinkKind) {
    for service in Service::ALL {
        let (server, path) = ServerProcess::multi_thread(link, service).await;
        for client in Client::all(&server.channel(path).await) {
            let echoes = || join_all((0..8).map(|size| client.assert_echoes(size)));
            echoes().await;
            let (mut before, mut blocked) =
                (pin!(maybe_done(echoes())), client.unary(block(&client.name)));
            // Nothing yields between the first polls, so the requests leave together in this order.
            (&mut before).now_or_never();
            assert!((&mut blocked).now_or_never().is_none());
            or_fail("a call was queued behind the blocked handler", echoes()).await;
            or_fail("a reply was held back by the blocked handler", before).await;
            server.until_tag(&client.name, |progress| progress.blocked == 1).await;
            server.release(&client.name).await;
            blocked.await.unwrap();
        }
    }
}

/// The server has one thread, so the calls wait out the stall, and use over half of their timeout.
async fn one_stall_beside_idle_streams_has_no_call_refused(link: LinkKind) {
    const TIMEOUT: Duration = Duration::from_secs(8);
    const STALL: Duration = Duration::from_millis(4200);
    let stall_one_server = async |path| {
        let server = ServerProcess::start(link).await;
        let clients = Client::all(&server.channel(path).await);
        let clients = || clients.iter().cycle().take(20);
        let _streams = join_all(clients().map(idle_stream)).await;
        // The first request may leave alone, so the one that stalls comes a little later.
        let orders = [echo(8), echo(8), block("stall")].map(Request::new).into_iter();
        let mut calls: Vec<_> = clients().zip(orders).map(|(it, order)| it.unary(order)).collect();
        calls.extend(clients().map(|client| {
            let mut request = Request::new(tagged("queued", echo(8)));
            request.set_timeout(TIMEOUT);
            client.unary(request)
        }));
        let (outcomes, ()) = tokio::join!(try_join_all(calls), async {
            server.until_tag("stall", |progress| progress.blocked == 1).await;
            tokio::time::sleep(STALL).await;
            server.release("stall").await;
        });
        outcomes.unwrap();
        assert_eq!(server.progress("queued").await.started, 20);
    };
    join_all(Path::ALL.map(stall_one_server)).await;
}

/// Channels to one server share a connection, so its limit on open calls is for all of them.
async fn thousands_of_idle_streams_keep_no_call_out(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let mut streams = Vec::new();
    for stub in Path::ALL.into_iter().cycle().take(32) {
        let client = Client::new(stub, server.channel(Path::Tonic).await);
        streams.extend(join_all((0..128).map(|_| idle_stream(&client))).await);
    }
    for client in Client::all(&server.channel(Path::Tonic).await) {
        or_fail("the idle streams kept a call waiting", client.assert_echoes(8)).await;
    }
    server.until(|report| report.live_calls == streams.len() as u64).await;
    drop(streams);
    server.until_no_calls_are_left().await;
}

/// The first handler becomes a task in a slot of tokio's from which no other thread can steal it.
async fn a_blocked_handler_strands_none_that_has_just_had_to_wait() {
    on_runtime(multi_thread(), async || {
        let barrier = Arc::new(Barrier::new(2));
        let service = native::Service::new("suite.Bytes").raw("Echo", move |order: Bytes| {
            let barrier = barrier.clone();
            async move {
                if order == "wait first" {
                    tokio::task::yield_now().await;
                }
                if !order.is_empty() {
                    barrier.wait();
                }
                Ok(order)
            }
        });
        let server = Server::builder().add_native_service(service).bind(ANY_PORT).await;
        let client = native::Client::new(serve_here(LinkKind::Shm, server).await);
        for _ in 0..5 {
            let call = |order| client.raw(&ECHO, Bytes::from_static(order));
            // After these, the next two leave in one packet, and the method does not count as slow.
            try_join_all((0..25).map(|_| call(b""))).await.unwrap();
            let calls = try_join_all([call(b"wait first"), call(b"block")]);
            or_fail("the handlers never met", calls).await.unwrap();
        }
    })
    .await;
}

async fn a_call_that_is_polled_once_is_sent() {
    for caller in Caller::without_timers() {
        let work = async {
            let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
            let service = native::Service::new("suite.Bytes").raw("Echo", move |bytes: Bytes| {
                arrived.send(()).unwrap();
                async { Ok(bytes) }
            });
            let server = Server::builder().add_native_service(service).bind(ANY_PORT).await;
            let client = native::Client::new(serve_here(LinkKind::Shm, server).await);
            for _ in 0..3 {
                let mut calls = [(); 3].map(|()| Box::pin(client.raw(&ECHO, Bytes::new())));
                for call in &mut calls {
                    assert!(futures::future::poll_immediate(call).await.is_none());
                }
                for _ in &calls {
                    arrivals.recv().await;
                }
                try_join_all(calls).await.unwrap();
            }
        };
        or_fail("a request was never sent", caller.run(work)).await;
    }
}
