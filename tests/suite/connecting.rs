//! Choosing a link, and making, sharing, losing and closing connections.

pub(crate) mod descriptors;
pub(crate) mod proxies;
pub(crate) mod proxy;

use std::time::Duration;

use futures::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tonic::Code;
use weir_rpc::{
    Channel, ErrorKind, LinkKind, LocalEndpoint, Server, ServerBuilder, was_never_sent,
};
use weir_tests::control::Settings;
use weir_tests::{Path, Puppet};

use crate::support::*;

on_every_link![
    a_server_takes_a_listener_that_is_already_bound,
    addresses_can_be_names_uris_or_ipv6,
    auto_takes_the_only_link_that_the_server_allows,
    a_named_link_is_a_requirement,
    a_lazy_channel_connects_on_its_first_call_that_can,
    connecting_gives_up_at_the_timeout_or_the_deadline,
    a_killed_server_makes_calls_unavailable,
    a_channel_recovers_when_its_server_restarts,
    a_thousand_channels_share_one_connection,
    a_channel_for_each_call_reuses_one_connection,
    a_connection_closes_once_it_has_no_call,
    connections_beyond_the_limit_are_refused_until_one_closes,
    an_endpoint_that_is_dropped_frees_its_connections_once_their_calls_end,
];

once![
    the_defaults_take_shared_memory_on_one_host_and_say_why,
    mistakes_in_settings_are_named,
    a_port_that_is_taken_is_named,
    a_long_backoff_holds_up_no_call_after_a_new_connection_is_lost,
    an_attempt_to_connect_ends_with_its_endpoint,
];

fn puppet_server() -> ServerBuilder {
    Server::builder().add_service(Puppet::default().tonic())
}

async fn a_server_takes_a_listener_that_is_already_bound(link: LinkKind) {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = listener.local_addr().unwrap();
    let server = puppet_server().link(link).listener(listener);
    assert_eq!(server.as_ref().unwrap().local_addr(), address);
    Client::new(Path::Tonic, serve_here(link, server).await).assert_echoes(8).await;
}

async fn addresses_can_be_names_uris_or_ipv6(link: LinkKind) {
    for (bound, hosts) in [
        ("localhost:0", ["localhost", "http://LocalHost"]),
        ("127.0.0.1:0", ["127.0.0.1", "http://127.0.0.1"]),
        ("[::1]:0", ["[::1]", "http://[::1]"]),
    ] {
        let server = puppet_server().bind(bound).await.unwrap();
        let port = server.local_addr().port();
        tokio::spawn(server.serve());
        for host in hosts {
            let uri: http::Uri = format!("{host}:{port}").parse().unwrap();
            let channel = connect(link, Channel::builder(uri)).await;
            Client::new(Path::Tonic, channel).assert_echoes(8).await;
        }
    }
}

async fn serving_only(link: LinkKind) -> ServerProcess {
    ServerProcess::with(link, Settings { link: Some(link.to_string()), ..Settings::default() })
        .await
}

async fn auto_takes_the_only_link_that_the_server_allows(link: LinkKind) {
    let server = serving_only(link).await;
    let connected = Channel::builder(server.address()).connect().await;
    if let LinkKind::Custom(name) = link {
        // Such a link is taken only by name.
        return assert_mentions(connected.unwrap_err(), &[&format!("only over {name}")]);
    }
    let channel = connected.unwrap();
    assert_eq!(channel.link().kind(), Some(link));
    let reasons: &[_] = match link {
        LinkKind::Shm => &["shm", "on this host"],
        LinkKind::Rdma => &["rdma", "no shm: "],
        _ => &["tcp", "no shm: ", "no rdma: "],
    };
    assert_mentions(channel.link(), reasons);
    server.until_logged(&[&["accepted"], reasons].concat()).await;
    Client::new(Path::Tonic, channel).assert_echoes(8).await;
}

async fn a_named_link_is_a_requirement(link: LinkKind) {
    let other = if link == LinkKind::Tcp { LinkKind::Shm } else { LinkKind::Tcp };
    let server = serving_only(other).await;
    let error = Channel::builder(server.address()).link(link).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LinkUnavailable);
    assert_mentions(error, &[&format!("no {link}"), &format!("only over {other}")]);
}

async fn a_lazy_channel_connects_on_its_first_call_that_can(link: LinkKind) {
    let port = ReservedPort::new();
    let builder = Channel::builder(port.address()).link(link);
    assert_eq!(builder.connect().await.unwrap_err().kind(), ErrorKind::Unreachable);
    let channel = builder.connect_lazy();
    for client in Client::all(&channel) {
        let status = failure(client.unary(echo(8)).await, Code::Unavailable);
        assert_mentions(status.message(), &[&port.address().to_string(), "refused"]);
        assert!(was_never_sent(&status));
    }
    assert_eq!(channel.link().kind(), None);

    tokio::spawn(puppet_server().bind(port.address()).await.unwrap().serve());
    let clients = Client::all(&channel);
    join_all(clients.iter().map(|client| client.assert_echoes(8))).await;
    assert_eq!(channel.link().kind(), Some(link));
}

async fn connecting_gives_up_at_the_timeout_or_the_deadline(link: LinkKind) {
    const BRIEF: Duration = Duration::from_millis(50);
    // Until it is polled, a server leaves its clients waiting.
    let server = puppet_server().bind(ANY_PORT).await.unwrap();
    let builder = Channel::builder(server.local_addr()).link(link);

    let error = builder.clone().connect_timeout(BRIEF).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert_mentions(error, &["timed out after 50ms"]);
    for (builder, code) in [
        (builder.clone().connect_timeout(BRIEF), Code::Unavailable),
        (builder.timeout(BRIEF), Code::DeadlineExceeded),
    ] {
        for client in Client::all(&builder.connect_lazy()) {
            assert!(was_never_sent(&failure(client.unary(echo(8)).await, code)));
        }
    }
    Client::new(Path::Tonic, serve_here(link, Ok(server)).await).assert_echoes(8).await;
}

async fn a_killed_server_makes_calls_unavailable(link: LinkKind) {
    let port = ReservedPort::new();
    let settings = Settings { max_concurrent_calls: Some(6), ..port.settings() };
    let server = ServerProcess::with(link, settings).await;
    let channel = server.channel(Path::Tonic).await;
    let (mut running, mut queued) = (Vec::new(), Vec::new());
    for client in Client::all(&channel) {
        let mut replies = client.download(endless("", 100 * KIB)).await.unwrap().into_inner();
        running.push(tokio::spawn(async move { replies.trailers().await.map(drop) }));
        let call = client.unary(wait("doomed"));
        running.push(tokio::spawn(async { call.await.map(drop) }));
    }
    server.until_tag("doomed", |progress| progress.started == 3).await;
    queued.extend(Client::all(&channel).map(|client| tokio::spawn(client.unary(echo(8)))));
    until(async || channel.stats().live_calls, |&calls| calls == 9).await;

    server.kill().await;
    for call in running {
        assert!(!was_never_sent(&failure(call.await.unwrap(), Code::Unavailable)));
    }
    for call in queued {
        assert!(was_never_sent(&failure(call.await.unwrap(), Code::Unavailable)));
    }
    let stats = until(async || channel.stats(), |stats| stats.connections == 0).await;
    let held = [stats.live_calls, stats.buffered_bytes, stats.lent_slots, stats.queue_pairs];
    assert_eq!(held, [0; 4]);
}

async fn a_channel_recovers_when_its_server_restarts(link: LinkKind) {
    let port = ReservedPort::new();
    let mut server = ServerProcess::with(link, port.settings()).await;
    let channel = server.channel(Path::Tonic).await;
    for client in Client::all(&channel) {
        client.assert_echoes(100 * KIB).await;
        server.kill().await;
        failure(client.unary(echo(8)).await, Code::Unavailable);
        server = ServerProcess::with(link, port.settings()).await;
        client.assert_echoes(8).await;
        assert_eq!(channel.link().kind(), Some(link));
    }
}

async fn assert_one_connection(link: LinkKind, server: &ServerProcess) {
    let (ours, theirs) = (server.channel(Path::Tonic).await.stats(), server.report().await);
    let expected = (1, if link == LinkKind::Rdma { 2 } else { 0 });
    assert_eq!((ours.connections, ours.queue_pairs), expected);
    assert_eq!((theirs.connections, theirs.queue_pairs), expected);
}

async fn a_thousand_channels_share_one_connection(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let channels = join_all((0..1000).map(|_| server.channel(Path::Tonic))).await;
    let clients: Vec<_> = channels.into_iter().map(|it| Client::new(Path::Native, it)).collect();
    join_all(clients.iter().map(|client| client.assert_echoes(8))).await;
    assert_one_connection(link, &server).await;
}

async fn a_channel_for_each_call_reuses_one_connection(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let connect_call_and_drop = async |_| {
        let client = weir_rpc::native::Client::new(server.channel(Path::Tonic).await);
        assert_eq!(client.raw(&ECHO, "again".into()).await.unwrap(), "again");
    };
    // No channel is left between one round and the next.
    for _ in 0..200 {
        join_all((0..50).map(connect_call_and_drop)).await;
    }
    assert_one_connection(link, &server).await;
    assert_eq!(server.log().await.matches("accepted").count(), 1);
}

fn impatient_endpoint() -> LocalEndpoint {
    LocalEndpoint::builder().idle_timeout(Duration::from_millis(1)).build().unwrap()
}

async fn a_connection_closes_once_it_has_no_call(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let endpoint = impatient_endpoint();
    let [kept, busy, idle] = server.clients_from(&endpoint).await.try_into().ok().unwrap();
    let mut replies = busy.download(wait("busy")).await.unwrap().into_inner();
    drop((busy, idle));
    assert_eq!(server.until(|report| report.connections < 2).await.connections, 1);

    server.release("busy").await;
    replies.assert_rest(&[8]).await;
    server.until(|report| report.connections == 0 && report.queue_pairs == 0).await;
    until(async || endpoint.stats(), |stats| stats.connections == 0 && stats.lent_slots == 0).await;
    kept.assert_echoes(8).await;
}

async fn connections_beyond_the_limit_are_refused_until_one_closes(link: LinkKind) {
    let settings = Settings { max_connections: Some(2), ..Settings::default() };
    let server = ServerProcess::with(link, settings).await;
    let endpoint = impatient_endpoint();
    let to = |index: usize| Channel::builder(server.addresses[index]).endpoint(endpoint.clone());
    // Only a call keeps these connections open.
    let hold = async |index| {
        let client = Client::new(Path::Native, connect(link, to(index)).await);
        (client.download(wait("")).await.unwrap(), client)
    };
    let ((_first_call, first), second) = (hold(0).await, hold(1).await);

    assert_mentions(to(2).link(link).connect().await.unwrap_err(), &["max_connections (2)"]);
    first.assert_echoes(8).await;

    drop(second);
    server.until(|report| report.connections == 1).await;
    Client::new(Path::Native, connect(link, to(2)).await).assert_echoes(8).await;
}

async fn an_endpoint_that_is_dropped_frees_its_connections_once_their_calls_end(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let new_client = async || {
        let endpoint = LocalEndpoint::builder().idle_timeout(AN_HOUR).build().unwrap();
        let builder = Channel::builder(server.address()).endpoint(endpoint);
        Client::new(Path::Native, connect(link, builder).await)
    };
    let mut replies = new_client().await.download(wait("last")).await.unwrap().into_inner();
    // On RDMA, the usual `memlock` limit has no room for this many at once.
    for _ in 0..10 {
        new_client().await.assert_echoes(8).await;
    }
    server.until(|report| report.connections == 1).await;
    server.release("last").await;
    replies.assert_rest(&[8]).await;
    drop(replies);
    server.until(|report| report.connections == 0).await;
}

async fn an_attempt_to_connect_ends_with_its_endpoint() {
    let silent = TcpListener::bind(ANY_PORT).await.unwrap();
    let builder = Channel::builder(silent.local_addr().unwrap()).endpoint(small_endpoint());
    let connecting = tokio::spawn(async move { builder.connect().await });
    let (mut socket, _) = silent.accept().await.unwrap();
    wire::read_body(&mut socket).await;
    connecting.abort();
    // Left to itself, the attempt would give up after 20 s.
    let closing = tokio::time::timeout(Duration::from_secs(15), socket.read_u8()).await;
    assert!(matches!(closing, Ok(Err(_))), "{closing:?}");
}

async fn a_long_backoff_holds_up_no_call_after_a_new_connection_is_lost() {
    let port = ReservedPort::new();
    let endpoint = LocalEndpoint::builder().reconnect_backoff(AN_HOUR, AN_HOUR).build().unwrap();
    let server = ServerProcess::with(LinkKind::Tcp, port.settings()).await;
    let channel = connect(LinkKind::Tcp, Channel::builder(port.address()).endpoint(endpoint)).await;
    server.kill().await;
    until(async || channel.stats().connections, |&count| count == 0).await;
    let call = Client::new(Path::Native, channel).unary(echo(8));
    let status = failure(or_fail("the call waited for the pause", call).await, Code::Unavailable);
    assert_mentions(status.message(), &["refused"]);
}

async fn the_defaults_take_shared_memory_on_one_host_and_say_why() {
    let server = puppet_server().bind(ANY_PORT).await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());
    let channel = Channel::builder(address).connect().await.unwrap();
    assert_eq!(channel.link().to_string(), "shm (both ends are on this host)");
    Client::new(Path::Tonic, channel).assert_echoes(8).await;
}

async fn mistakes_in_settings_are_named() {
    let port = ReservedPort::new();
    let tls = Channel::builder(format!("https://{}", port.address()));
    let both = Channel::builder(port.address()).endpoint(impatient_endpoint()).congestion("none");
    let twice = puppet_server().add_native_service(Puppet::default().native());
    for (error, cause) in [
        (tls.connect().await.unwrap_err(), "TLS"),
        (both.connect().await.unwrap_err(), "belong to the endpoint"),
        (twice.bind(ANY_PORT).await.unwrap_err(), "\"suite.Puppet\" was added twice"),
        (LocalEndpoint::builder().max_concurrent_calls(0).build().unwrap_err(), "at least 1"),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert_mentions(error, &[cause]);
    }
    let lazy = Client::new(Path::Tonic, tls.connect_lazy());
    assert_mentions(failure(lazy.unary(echo(8)).await, Code::FailedPrecondition), &["TLS"]);
}

async fn a_port_that_is_taken_is_named() {
    let first = puppet_server().bind(ANY_PORT).await.unwrap();
    let error = puppet_server().bind(first.local_addr()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Bind);
    assert_mentions(error, &[&first.local_addr().to_string(), "in use"]);
}
