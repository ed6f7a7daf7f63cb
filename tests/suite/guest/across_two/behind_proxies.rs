//! RDMA connections whose handshake passes through a proxy.

use super::*;
use crate::connecting::proxies;
use crate::connecting::proxy::{Excess, Habits, Proxy};

#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn rdma_is_found_behind_a_proxy_and_outlives_its_idle_timeout() {
    in_guest(proxies::a_busy_connection_outlives_an_idle_timeout(LinkKind::Rdma));
}

#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn a_transparent_proxy_does_not_see_a_busy_connections_socket_go_quiet() {
    in_guest(async {
        let server = ServerProcess::start(LinkKind::Rdma).await;
        let habits = Habits { is_transparent: true, ..Habits::default() };
        let proxy = Proxy::with(habits, &[server.address()]).await;
        let endpoint = LocalEndpoint::builder().idle_timeout(std::time::Duration::from_secs(4));
        let builder = Channel::builder(proxy.address).endpoint(endpoint.build().unwrap());
        let client = Client::new(Path::Native, connect(LinkKind::Rdma, builder).await);
        let mut replies = client.download(wait("open")).await.unwrap().into_inner();
        let before = proxy.bytes()[0];
        until(async || proxy.bytes()[0], |&bytes| bytes >= before + 2).await;
        server.release("open").await;
        replies.assert_rest(&[8]).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn a_dead_data_path_is_left_through_a_cap_of_one_socket() {
    in_guest(async {
        let server = ServerProcess::start(LinkKind::Rdma).await;
        let habits = Habits { excess: Excess::Closed, ..Habits::default() };
        let proxy = Proxy::with(habits, &[server.address()]).await;
        let _blocked = block_roce();
        let why = ["UDP port 4791", "on one socket"];
        assert_auto_takes(LinkKind::Tcp, Channel::builder(proxy.address), &why).await;
        server.until(|report| report.queue_pairs == 0).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
fn a_server_that_dies_behind_a_proxy_fails_its_calls() {
    in_guest(proxies::a_server_that_dies_behind_a_proxy_fails_its_calls(LinkKind::Rdma));
}
