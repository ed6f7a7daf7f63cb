//! Connections through layer 4 proxies. `scripts/check-proxies` has haproxy, on other hosts too.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use weir_rpc::{Channel, ChannelBuilder, LinkKind};
use weir_tests::Path;
use weir_tests::control::Settings;
use weir_tests::pki::Authority;

use super::proxy::{Excess, Habits, Proxy};
use crate::support::*;

on_host_links![
    each_client_takes_one_turn_of_a_round_robin,
    a_cap_of_one_socket_is_enough,
    a_busy_connection_outlives_an_idle_timeout,
    a_server_that_dies_behind_a_proxy_fails_its_calls,
    a_channel_that_many_threads_keep_busy_stays_with_one_server,
];

once![
    a_transparent_balancer_may_withhold_the_bulk_socket,
    a_direct_connection_has_a_bulk_socket_and_keeps_it_from_going_quiet,
    small_and_large_calls_share_one_socket_under_a_flood_of_both,
];

/// It has one server, which allows only `link`. So `auto` is refused whichever links come before that.
async fn serve_only(link: LinkKind, settings: Settings) -> ServerProcess {
    ServerProcess::with(link, Settings { link: Some(link.to_string()), servers: 1, ..settings })
        .await
}

/// From an endpoint of its own, as another process would be.
fn channel_to(address: SocketAddr) -> ChannelBuilder {
    Channel::builder(address).endpoint(small_endpoint())
}

async fn client_on(link: LinkKind, builder: ChannelBuilder) -> Client {
    let channel = builder.max_retries(0).connect().await.unwrap();
    assert_eq!(channel.link().kind(), Some(link));
    Client::new(Path::Native, channel)
}

async fn each_client_takes_one_turn_of_a_round_robin(link: LinkKind) {
    let authority = Authority::new("ours");
    for tls in [None, Some(authority.server())] {
        let start = || serve_only(link, Settings { tls: tls.clone(), ..Settings::default() });
        let servers = join_all([start(), start()]).await;
        let proxy = Proxy::to(&[servers[0].address(), servers[1].address()]).await;
        let mut clients = Vec::new();
        for _ in 0..4 {
            let builder = match tls {
                None => channel_to(proxy.address),
                Some(_) => {
                    channel_to(proxy.address).tls_config(authority.client("alice.test")).unwrap()
                }
            };
            clients.push(client_on(link, builder).await);
        }
        join_all(clients.iter().map(|client| client.assert_echoes(MIB))).await;
        assert_eq!(proxy.bytes().len(), 4);
        for server in servers {
            assert_eq!(server.report().await.connections, 2);
        }
    }
}

async fn a_cap_of_one_socket_is_enough(link: LinkKind) {
    let server = serve_only(link, Settings::default()).await;
    for excess in [Excess::Queued, Excess::Closed] {
        let proxy = Proxy::with(Habits { excess, ..Habits::default() }, &[server.address()]).await;
        client_on(link, channel_to(proxy.address)).await.assert_echoes(MIB).await;
        assert_eq!(proxy.bytes().len(), 1);
    }
}

pub(crate) async fn a_busy_connection_outlives_an_idle_timeout(link: LinkKind) {
    let server = serve_only(link, Settings::default()).await;
    let proxy = Proxy::to(&[server.address()]).await;
    let client = client_on(link, channel_to(proxy.address)).await;
    let mut replies = client.download(wait("open")).await.unwrap().into_inner();
    let before = proxy.bytes();
    client.assert_echoes(8).await;
    proxy.cut_quiet_since(&before).await;

    // This is longer than either end would take to close a connection whose peer has gone.
    tokio::time::sleep(Duration::from_millis(100)).await;
    client.assert_echoes(200 * KIB).await;
    server.release("open").await;
    replies.assert_rest(&[8]).await;
    assert_eq!(proxy.bytes().len(), 1);
}

pub(crate) async fn a_server_that_dies_behind_a_proxy_fails_its_calls(link: LinkKind) {
    let server = serve_only(link, Settings::default()).await;
    let proxy = Proxy::to(&[server.address()]).await;
    // Keepalive would find it in the end, but is not what this waits for.
    let endpoint = weir_rpc::LocalEndpoint::builder().keep_alive_interval(AN_HOUR).build();
    let client = client_on(link, Channel::builder(proxy.address).endpoint(endpoint.unwrap())).await;
    let mut replies = client.download(wait("")).await.unwrap().into_inner();
    server.kill().await;
    failure(
        or_fail("the death went unnoticed", replies.trailers()).await,
        tonic::Code::Unavailable,
    );
}

async fn a_channel_that_many_threads_keep_busy_stays_with_one_server(link: LinkKind) {
    let server = serve_only(link, Settings::default()).await;
    let proxy = Proxy::to(&[server.address()]).await;
    let address = proxy.address;
    on_runtime(multi_thread(), async move || {
        let client = client_on(link, Channel::builder(address)).await;
        let call = |client: Client| async move {
            for _ in 0..200 {
                client.assert_echoes(8).await;
            }
        };
        let tasks = vec![client; 16].into_iter().map(|client| tokio::spawn(call(client)));
        join_all(tasks).await.into_iter().for_each(Result::unwrap);
    })
    .await;
    assert_eq!(proxy.bytes().len(), 1);
}

async fn a_transparent_balancer_may_withhold_the_bulk_socket() {
    let start = || serve_only(LinkKind::Tcp, Settings::default());
    let servers = join_all([start(), start()]).await;
    for excess in [Excess::Passed, Excess::Queued, Excess::Closed] {
        let habits = Habits { excess, is_transparent: true, ..Habits::default() };
        let proxy = Proxy::with(habits, &[servers[0].address(), servers[1].address()]).await;
        let client = client_on(LinkKind::Tcp, channel_to(proxy.address).link(LinkKind::Tcp)).await;
        until(async || proxy.bytes().len(), |&sockets| sockets == 2).await;
        client.assert_echoes(MIB).await;
        assert!(matches!(proxy.bytes()[..], [main, bulk] if main > 2 * MIB && bulk < KIB));
    }
    // The server that has been shown another's token has nothing to complain of.
    assert!(!servers[1].log().await.contains("WARN"));
}

async fn a_direct_connection_has_a_bulk_socket_and_keeps_it_from_going_quiet() {
    let server = serve_only(LinkKind::Tcp, Settings::default()).await;
    let habits = Habits { is_transparent: true, ..Habits::default() };
    let proxy = Proxy::with(habits, &[server.address()]).await;
    let client = client_on(LinkKind::Tcp, channel_to(proxy.address).link(LinkKind::Tcp)).await;
    let bulk_bytes_after = async |size| {
        client.assert_echoes(size).await;
        proxy.bytes().get(1).copied().unwrap_or(0)
    };
    let mut replies = client.download(wait("open")).await.unwrap().into_inner();
    let after_large = until(async || bulk_bytes_after(MIB).await, |&bytes| bytes > MIB).await;

    let before = proxy.bytes();
    until(async || bulk_bytes_after(8).await, |&bytes| bytes > after_large).await;
    proxy.cut_quiet_since(&before).await;
    client.assert_echoes(MIB).await;
    server.release("open").await;
    replies.assert_rest(&[8]).await;
}

async fn small_and_large_calls_share_one_socket_under_a_flood_of_both() {
    let server = serve_only(LinkKind::Tcp, Settings::default()).await;
    let proxy = Proxy::to(&[server.address()]).await;
    let channel = channel_to(proxy.address).connect().await.unwrap();
    assert_mentions(channel.link(), &["on one socket", "proxy"]);
    let client = Client::new(Path::Native, channel);
    let sizes = [8, 4 * KIB, 20 * KIB].repeat(200).into_iter().chain([3 * MIB; 4]);
    join_all(sizes.map(|size| client.assert_echoes(size))).await;
}
