//! Counts a small call's allocations, at both ends together. The count is the process's, so this
//! is a program with one test.

use std::alloc::System;
use std::net::SocketAddr;

use bytes::Bytes;
use futures::future::join_all;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tokio::sync::oneshot;
use weir_rpc::{Channel, LinkKind, Method, Server, native};
use weir_tests::pb::puppet_native::{self, PuppetClient};
use weir_tests::pb::{Order, Reply, puppet_server};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

static ECHO: Method = Method::from_static("/suite.Bytes/Echo");
const PAYLOAD: Bytes = Bytes::from_static(&[7; 32]);
const CALLS: usize = 4096;

type Outcome<T> = Result<tonic::Response<T>, tonic::Status>;
type Orders = tonic::Request<tonic::Streaming<Order>>;
type Replies = futures::stream::Empty<Result<Reply, tonic::Status>>;

/// Unlike the suite's puppet, it allocates nothing of its own.
struct Echo;

#[tonic::async_trait]
impl puppet_server::Puppet for Echo {
    type DownloadStream = Replies;
    type ExchangeStream = Replies;

    async fn unary(&self, request: tonic::Request<Order>) -> Outcome<Reply> {
        Ok(Reply { payload: request.into_inner().payload, uploaded_bytes: 0 }.into())
    }

    async fn download(&self, _: tonic::Request<Order>) -> Outcome<Replies> {
        Err(tonic::Status::unimplemented("only Unary"))
    }

    async fn upload(&self, _: Orders) -> Outcome<Reply> {
        Err(tonic::Status::unimplemented("only Unary"))
    }

    async fn exchange(&self, _: Orders) -> Outcome<Replies> {
        Err(tonic::Status::unimplemented("only Unary"))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(address: oneshot::Sender<SocketAddr>) {
    let raw = native::Service::new("suite.Bytes").raw("Echo", |bytes| async { Ok(bytes) });
    let server = Server::builder().add_native_service(raw);
    let server = server.add_native_service(puppet_native::service(Echo));
    let server = server.bind("127.0.0.1:0").await.unwrap();
    address.send(server.local_addr()).unwrap();
    server.serve().await.unwrap();
}

/// The least of a few rounds, since queues grow to their size once, whenever they first need to. So
/// does each call slot when it is first sampled, and it takes several rounds for that to reach them all.
async fn allocations_a_call(in_flight: usize, call: impl AsyncFn()) -> f64 {
    let mut least = usize::MAX;
    for _ in 0..6 {
        let caller = async |_| {
            call().await;
            let region = Region::new(ALLOCATOR);
            for _ in 0..CALLS / in_flight {
                call().await;
            }
            let change = region.change();
            change.allocations + change.reallocations
        };
        let counts = join_all((0..in_flight).map(caller)).await;
        least = least.min(counts.into_iter().max().unwrap());
    }
    least as f64 / CALLS as f64
}

#[tokio::test]
async fn a_raw_call_allocates_nothing_and_a_native_one_only_the_traits_future_and_its_peers_address()
 {
    let (sender, address) = oneshot::channel();
    std::thread::spawn(|| serve(sender));
    let address = address.await.unwrap();
    for link in [LinkKind::Shm, LinkKind::Tcp] {
        let channel = Channel::builder(address).link(link).connect().await.unwrap();
        let (raw, stubs) = (native::Client::new(channel.clone()), PuppetClient::new(channel));
        for in_flight in [1, 64] {
            let raw = allocations_a_call(in_flight, async || {
                assert_eq!(raw.raw(&ECHO, PAYLOAD).await.unwrap(), PAYLOAD);
            });
            let native = allocations_a_call(in_flight, async || {
                let reply =
                    stubs.clone().unary(Order { payload: PAYLOAD, ..Order::default() }).await;
                assert_eq!(reply.unwrap().get_ref().payload, PAYLOAD);
            });
            let (raw, native) = (raw.await, native.await);
            println!("{link}, {in_flight} in flight: raw {raw:.4}, native {native:.4}");
            // `Request::remote_addr` needs a map, its table and one entry.
            let expected = if cfg!(feature = "stock-tonic") { 4.0 } else { 1.0 };
            assert!(raw < 0.005 && native < expected + 0.02);
        }
    }
}
