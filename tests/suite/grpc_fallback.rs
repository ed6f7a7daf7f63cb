//! Weir's channels to servers of ordinary gRPC. `interop` has the cases that gRPC defines.

use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tonic::Code;
use tonic::transport;
use weir_rpc::{Channel, ErrorKind, LinkKind, was_never_sent};
use weir_tests::Path;
use weir_tests::control::Settings;
use weir_tests::pki::{Authority, SERVER_NAME};

use crate::connecting::proxy::{Excess, Habits, Proxy};
use crate::support::*;

once![
    the_channel_says_why_and_naming_a_link_forbids_it,
    a_channel_follows_its_server_through_an_upgrade_and_back,
    a_balanced_channel_mixes_both_kinds,
    calls_queue_behind_the_servers_limit_on_streams,
    a_server_that_takes_http_1_as_well_is_recognised,
    a_web_server_is_not_taken_for_one,
    a_server_that_hangs_up_on_other_protocols_is_recognised,
    a_server_that_hangs_up_on_everything_is_unreachable,
    a_weir_server_that_is_taken_for_one_behind_a_proxy_is_found_out,
    it_works_through_a_cap_of_one_socket,
    a_refused_stream_was_never_sent_and_a_lost_one_may_have_run,
    it_works_inside_tls_and_never_leaves_it,
    either_end_can_ask_for_grpc_by_name,
];

fn stock_with(settings: transport::Server) -> stock::Server {
    stock::Server::with(settings, ANY_PORT.parse().unwrap())
}

async fn the_channel_says_why_and_naming_a_link_forbids_it() {
    let server = stock::Server::start();
    let channel = Channel::builder(server.address).connect().await.unwrap();
    assert_mentions(channel.link(), &["grpc (", "not a Weir endpoint"]);
    for link in [LinkKind::Shm, LinkKind::Tcp] {
        let error = Channel::builder(server.address).link(link).connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    }
    Client::new(Path::Native, channel.clone()).assert_echoes(8).await;
    let stats = channel.stats();
    assert_eq!((stats.client[0].calls(), stats.server.len()), (1, 0));
}

async fn a_channel_follows_its_server_through_an_upgrade_and_back() {
    let port = ReservedPort::new();
    let channel = Channel::builder(port.address()).wait_for_ready(true).connect_lazy();
    let client = Client::new(Path::Native, channel.clone());
    for _ in 0..2 {
        let old = stock::Server::with(transport::Server::builder(), port.address());
        let mut open = client.download(wait("open")).await.unwrap().into_inner();
        assert_eq!(channel.link().kind(), Some(LinkKind::Grpc));
        let (journal, stopped) = (old.journal.clone(), old.shut_down());
        journal.release("open");
        open.assert_rest(&[8]).await;
        stopped.await;

        let new = ServerProcess::with(LinkKind::Auto, port.settings()).await;
        client.assert_echoes(100 * KIB).await;
        assert_eq!(channel.link().kind(), Some(LinkKind::Shm));
        new.shut_down().await;
        new.until(|report| report.serving == 0).await;
    }
}

async fn a_balanced_channel_mixes_both_kinds() {
    let (old, new) = (stock::Server::start(), ServerProcess::start(LinkKind::Auto).await);
    let channel = Channel::balance_list([old.address, new.address()].map(Channel::builder));
    let client = Client::new(Path::Tonic, channel.clone());
    let call = async || {
        client.unary(tagged("mixed", echo(8))).await.unwrap();
        old.journal.progress("mixed").started.min(new.progress("mixed").await.started)
    };
    until(call, |&least| least >= 3).await;
    let kinds: Vec<_> = channel.links().iter().map(|(_, link)| link.kind().unwrap()).collect();
    assert_eq!(
        (&kinds[..], channel.link().kind()),
        (&[LinkKind::Grpc, LinkKind::Shm][..], Some(LinkKind::Grpc))
    );

    // No call is lost to the old server's going away.
    let stopping = tokio::spawn(old.shut_down());
    while !stopping.is_finished() {
        join_all((0..8).map(|_| client.assert_echoes(8))).await;
    }
}

async fn calls_queue_behind_the_servers_limit_on_streams() {
    let server = stock_with(transport::Server::builder().max_concurrent_streams(2));
    let client = Client::new(Path::Native, Channel::builder(server.address).connect_lazy());
    join_all((0..100).map(|size| client.assert_echoes(size * KIB))).await;
}

async fn a_server_that_takes_http_1_as_well_is_recognised() {
    let server = stock_with(transport::Server::builder().accept_http1(true));
    Client::new(Path::Native, Channel::builder(server.address).connect_lazy())
        .assert_echoes(8)
        .await;
}

async fn a_web_server_is_not_taken_for_one() {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (mut socket, _) = listener.accept().await.unwrap();
            socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
            let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
        }
    });
    let error = Channel::builder(address).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert_mentions(error, &["speaks HTTP/1", "no grpc"]);
}

async fn a_server_that_hangs_up_on_other_protocols_is_recognised() {
    let (server, habits) =
        (stock::Server::start(), Habits { takes_only_http2: true, ..Habits::default() });
    let builder = Channel::builder(Proxy::with(habits, &[server.address]).await.address);
    let channel = builder.connect().await.unwrap();
    assert_mentions(channel.link(), &["grpc (", "hung up on Weir's handshake"]);
    Client::new(Path::Tonic, channel).assert_echoes(100 * KIB).await;
    assert!(builder.link(LinkKind::Tcp).connect().await.is_err());
}

async fn a_server_that_hangs_up_on_everything_is_unreachable() {
    let down = ReservedPort::new();
    let proxy = Proxy::to(&[down.address()]).await;
    let error = Channel::builder(proxy.address).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert_mentions(error, &["hung up", "no grpc"]);
}

async fn a_weir_server_that_is_taken_for_one_behind_a_proxy_is_found_out() {
    let (down, up) = (ReservedPort::new(), ServerProcess::start(LinkKind::Auto).await);
    let proxy = Proxy::to(&[down.address(), up.address(), up.address()]).await;
    let channel = Channel::builder(proxy.address).connect().await.unwrap();
    assert_eq!(channel.link().kind(), Some(LinkKind::Grpc));
    let client = Client::new(Path::Tonic, channel.clone());
    let mut straddling = client.download(wait("straddling")).await.unwrap().into_inner();
    let call_and_look = async || {
        client.assert_echoes(8).await;
        channel.link().kind()
    };
    until(call_and_look, |&link| link == Some(LinkKind::Shm)).await;
    up.release("straddling").await;
    straddling.assert_rest(&[8]).await;
}

async fn it_works_through_a_cap_of_one_socket() {
    let server = stock::Server::start();
    for excess in [Excess::Queued, Excess::Closed] {
        let proxy = Proxy::with(Habits { excess, ..Habits::default() }, &[server.address]).await;
        let channel = Channel::builder(proxy.address).connect().await.unwrap();
        Client::new(Path::Tonic, channel).assert_echoes(8).await;
    }
}

/// Refuses each of the first `calls` that it gets, or else drops the connection under it.
fn fail_calls(listener: TcpListener, calls: usize, refuses: bool) -> JoinHandle<TcpListener> {
    tokio::spawn(async move {
        let mut left = calls;
        while left > 0 {
            let mut connection =
                h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
            while let Some(Ok((_, mut respond))) = connection.accept().await {
                left -= 1;
                if !refuses {
                    break;
                }
                respond.send_reset(h2::Reason::REFUSED_STREAM);
                if left == 0 {
                    connection.graceful_shutdown();
                }
            }
        }
        listener
    })
}

async fn a_refused_stream_was_never_sent_and_a_lost_one_may_have_run() {
    for (refuses, idempotent, attempts) in
        [(true, None, 4), (false, None, 1), (false, Some("/suite.Puppet/*"), 4)]
    {
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
        let builder = Channel::builder(listener.local_addr().unwrap()).link(LinkKind::Grpc);
        let endpoint = weir_rpc::LocalEndpoint::builder().build().unwrap();
        let channel = builder.endpoint(endpoint).idempotent(idempotent).connect_lazy();
        let server = fail_calls(listener, attempts, refuses);
        let outcome = Client::new(Path::Native, channel.clone()).unary(echo(8)).await;
        assert_eq!(was_never_sent(&failure(outcome, Code::Unavailable)), refuses);
        assert_eq!(channel.stats().retries, attempts as u64 - 1);
        server.await.unwrap();
    }
}

async fn it_works_inside_tls_and_never_leaves_it() {
    let authority = Authority::new("ours");
    let own = authority.issue(SERVER_NAME);
    let tls = transport::ServerTlsConfig::new()
        .identity(transport::Identity::from_pem(own.cert, own.key))
        .client_ca_root(transport::Certificate::from_pem(authority.pem()));
    let server = stock_with(transport::Server::builder().tls_config(tls).unwrap());
    let secure =
        |address| Channel::builder(address).tls_config(authority.client("alice.test")).unwrap();
    let channel = secure(server.address).connect().await.unwrap();
    assert_mentions(channel.link(), &["grpc, encrypted (", "HTTP/2 inside TLS"]);
    Client::new(Path::Native, channel).assert_echoes(100 * KIB).await;

    assert!(secure(server.address).link(LinkKind::Tcp).connect().await.is_err());
    let plain = stock::Server::start();
    assert!(secure(plain.address).connect().await.is_err());
}

async fn either_end_can_ask_for_grpc_by_name() {
    for (served, asked) in [(None, LinkKind::Grpc), (Some("grpc".into()), LinkKind::Auto)] {
        let server =
            ServerProcess::with(asked, Settings { link: served, ..Settings::default() }).await;
        let channel = Channel::builder(server.address()).link(asked).connect().await.unwrap();
        assert_eq!(channel.link().kind(), Some(LinkKind::Grpc));
        Client::new(Path::Native, channel).assert_echoes(100 * KIB).await;
    }
}
