//! Channels over several servers.

mod ejection;
mod fleet;
mod health;
mod resending;

use std::cell::Cell;
use std::time::Duration;

use futures::future::join_all;
use futures::stream;
use tonic::Code;
use weir_rpc::{Change, Channel, ChannelBuilder, LinkKind, was_never_sent};
use weir_tests::Path;

use crate::support::*;

on_host_links![
    calls_spread_over_the_servers_and_steer_round_one_that_is_dead,
    a_rolling_restart_fails_no_call_and_runs_none_twice,
];

once![
    a_server_with_many_open_calls_gets_no_more,
    a_silent_server_is_avoided_before_it_is_given_up,
    servers_come_and_go_through_a_sender,
    a_discovery_that_fails_or_ends_leaves_its_servers,
    a_name_gives_each_of_its_addresses,
    a_channel_with_no_server_to_reach_says_why,
];

async fn start<const N: usize>(link: LinkKind) -> ([ReservedPort; N], Vec<ServerProcess>) {
    let ports = std::array::from_fn(|_| ReservedPort::new());
    let servers = join_all(ports.iter().map(|it| ServerProcess::with(link, it.settings()))).await;
    (ports, servers)
}

fn over(ports: &[ReservedPort], configure: impl Fn(ChannelBuilder) -> ChannelBuilder) -> Channel {
    Channel::balance_list(ports.iter().map(|port| configure(Channel::builder(port.address()))))
}

async fn started(servers: &[ServerProcess], tag: &str) -> Vec<usize> {
    join_all(servers.iter().map(async |server| server.progress(tag).await.started)).await
}

/// Makes calls on every path until each of the servers has had some.
async fn until_all_are_used(channel: &Channel, servers: &[ServerProcess], tag: &str) {
    let round = async || {
        for client in Client::all(channel) {
            client.unary(tagged(tag, echo(8))).await.unwrap();
        }
        started(servers, tag).await
    };
    until(round, |counts| !counts.contains(&0)).await;
}

async fn calls_spread_over_the_servers_and_steer_round_one_that_is_dead(link: LinkKind) {
    let (ports, mut servers) = start::<3>(link).await;
    let channel = over(&ports, |server| server.link(link));
    assert_eq!(channel.link().kind(), None);
    until_all_are_used(&channel, &servers, "first").await;
    assert!(channel.links().iter().all(|(_, choice)| choice.kind() == Some(link)));
    let calls = async |tag| {
        for client in Client::all(&channel).iter().cycle().take(300) {
            client.unary(tagged(tag, echo(8))).await.unwrap();
        }
    };
    calls("even").await;
    let counts = started(&servers, "even").await;
    assert!(counts.iter().all(|&count| count > 50), "{counts:?}");

    servers.pop().unwrap().kill().await;
    until(async || channel.stats().connections, |&count| count == 2).await;
    calls("two").await;
    servers.push(ServerProcess::with(link, ports[2].settings()).await);
    until_all_are_used(&channel, &servers, "again").await;
}

async fn a_rolling_restart_fails_no_call_and_runs_none_twice(link: LinkKind) {
    let (ports, mut servers) = start::<2>(link).await;
    let (channel, answered) = (over(&ports, |server| server.link(link)), Cell::new(0));
    let (clients, is_over) = (Client::all(&channel), Cell::new(false));
    let calling =
        join_all(clients.iter().cycle().take(12).enumerate().map(async |(index, client)| {
            let order = tagged("rolling", echo(8));
            while !is_over.get() {
                match index % 2 {
                    0 => client.unary(order.clone()).await.unwrap(),
                    _ => {
                        let size = if index == 1 { MIB } else { 1 };
                        let orders = [order.clone(), echo(size), echo(size), echo(2)];
                        client.upload(stream::iter(orders)).await.unwrap()
                    }
                };
                answered.set(answered.get() + 1);
            }
        }));
    let restarting = async {
        let mut ran = 0;
        for index in [0, 1, 0, 1] {
            until(async || started(&servers, "rolling").await, |it| !it.contains(&0)).await;
            servers[index].shut_down().await;
            servers[index].until(|report| report.serving == 0).await;
            ran += servers[index].progress("rolling").await.started;
            servers[index] = ServerProcess::with(link, ports[index].settings()).await;
        }
        is_over.set(true);
        ran
    };
    let (_, ran) = tokio::join!(calling, restarting);
    assert_eq!(ran + started(&servers, "rolling").await.iter().sum::<usize>(), answered.get());
}

async fn a_server_with_many_open_calls_gets_no_more() {
    let (ports, servers) = start::<2>(LinkKind::Auto).await;
    let channel = over(&ports, |server| server);
    until_all_are_used(&channel, &servers, "first").await;
    servers[1].release("slow").await;
    let client = Client::new(Path::Native, channel);
    let mut streams = Vec::new();
    for _ in 0..50 {
        let mut replies = client.download(wait("slow")).await.unwrap().into_inner();
        // The quick server's calls end, and the slow one's stay open.
        if servers[0].progress("slow").await.started > streams.len() {
            streams.push(replies);
        } else {
            replies.assert_rest(&[8]).await;
        }
    }
    assert_eq!(started(&servers, "slow").await, [1, 49]);
}

async fn a_silent_server_is_avoided_before_it_is_given_up() {
    let (ports, servers) = start::<2>(LinkKind::Auto).await;
    let channel = over(&ports, |server| {
        server.keep_alive_interval(Duration::from_millis(100)).keep_alive_timeout(AN_HOUR)
    });
    until_all_are_used(&channel, &servers, "first").await;
    servers[0].freeze().await;
    // These calls are cancelled, which leaves no load behind and counts as no failure. So only the
    // unanswered ping tells the servers apart.
    let client = Client::new(Path::Native, channel.clone());
    let thirty_calls = async || {
        for _ in 0..30 {
            tokio::time::timeout(Duration::from_millis(200), client.unary(echo(8))).await?.unwrap();
        }
        Ok::<_, tokio::time::error::Elapsed>(())
    };
    until(thirty_calls, Result::is_ok).await.unwrap();
    assert_eq!(channel.stats().connections, 2);
    servers[0].thaw().await;
    until_all_are_used(&channel, &servers, "again").await;
}

async fn servers_come_and_go_through_a_sender() {
    let (ports, servers) = start::<2>(LinkKind::Auto).await;
    let insert = |key, index: usize| Change::Insert(key, Channel::builder(ports[index].address()));
    let (channel, changes) = Channel::balance_channel(1);
    let client = Client::new(Path::Tonic, channel.clone());
    let early = tokio::spawn(client.unary(wait("early")));
    tokio::task::yield_now().await;
    changes.send(insert("a", 0)).await.unwrap();
    servers[0].until_tag("early", |progress| progress.started == 1).await;
    changes.send(insert("b", 1)).await.unwrap();
    until_all_are_used(&channel, &servers, "both").await;

    // A server that is removed, or replaced, gets no more calls, but finishes those that it has.
    for change in [Change::Remove("unknown"), insert("a", 1), Change::Remove("b")] {
        changes.send(change).await.unwrap();
    }
    let only = [ports[1].address().to_string()];
    until(async || channel.links(), |links| links.iter().map(|it| &it.0).eq(&only)).await;
    join_all((0..20).map(|_| client.unary(tagged("one", echo(8))))).await;
    assert_eq!(started(&servers, "one").await, [0, 20]);
    servers[0].release("early").await;
    early.await.unwrap().unwrap();

    drop((client, channel));
    changes.closed().await;
}

async fn a_discovery_that_fails_or_ends_leaves_its_servers() {
    let server = ServerProcess::start(LinkKind::Auto).await;
    let found = Ok(Change::Insert(1, Channel::builder(server.address())));
    let channel = Channel::balance_discover(stream::iter([found, Err("the registry is down")]));
    Client::new(Path::Raw, channel).assert_echoes(8).await;

    let lost: Result<Change<u8, ChannelBuilder>, _> = Err("the registry is down");
    let client = Client::new(Path::Raw, Channel::balance_discover(stream::iter([lost])));
    assert_mentions(failure(client.unary(echo(8)).await, Code::Unavailable), &["registry is down"]);
}

async fn a_name_gives_each_of_its_addresses() {
    let server = ServerProcess::start(LinkKind::Auto).await;
    let name = format!("localhost:{}", server.address().port());
    let channel = Channel::builder(&name).balance_dns(AN_HOUR);
    for client in Client::all(&channel) {
        client.assert_echoes(8).await;
    }
    let connected = channel.links().into_iter().filter(|(_, link)| link.kind().is_some());
    let connected: Vec<_> = connected.map(|(server, _)| server).collect();
    assert_eq!(connected, [format!("{name} at 127.0.0.1")]);
}

async fn a_channel_with_no_server_to_reach_says_why() {
    let ports = [ReservedPort::new(), ReservedPort::new()];
    let (brief, nobody) = (Duration::from_millis(50), Channel::builder(ports[0].address()));
    let (emptied, changes) = Channel::balance_channel(2);
    for change in [Change::Insert(1, nobody.clone().connect_timeout(brief)), Change::Remove(1)] {
        changes.send(change).await.unwrap();
    }
    let patient = over(&ports, |server| server.wait_for_ready(true).timeout(brief));
    for (channel, code, cause) in [
        (over(&ports, |server| server), Code::Unavailable, "no server of 2 can be reached"),
        (Channel::balance_list([nobody, Channel::builder("?")]), Code::Unavailable, "refused"),
        (patient, Code::DeadlineExceeded, "while connecting"),
        (emptied, Code::Unavailable, "given no server in 50ms"),
        (Channel::balance_list([]), Code::FailedPrecondition, "list of servers is empty"),
        (Channel::builder("?").balance_dns(AN_HOUR), Code::FailedPrecondition, "invalid address"),
    ] {
        let status = failure(Client::new(Path::Tonic, channel).unary(echo(8)).await, code);
        assert_mentions(status.message(), &[cause]);
        assert!(was_never_sent(&status));
    }
}
