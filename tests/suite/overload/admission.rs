//! A server with default settings whose handlers wait for a pool, on the simulated network.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::{Code, Request, Response};
use weir_rpc::codec::Raw;
use weir_rpc::fault::Network;
use weir_rpc::{Channel, ChannelBuilder, LinkKind, Method, Server, native};

use crate::support::*;

paused![
    an_overloaded_pool_still_finishes_most_of_its_capacity_in_time,
    the_timeout_of_a_channel_or_of_a_grpc_client_serves_as_well,
    nothing_is_refused_while_calls_meet_their_deadlines,
    one_stall_gets_no_call_refused,
    an_overload_that_begins_during_a_stall_is_found,
    an_overloaded_method_gets_no_other_refused,
    a_client_with_hopeless_deadlines_gets_no_other_refused,
    streams_and_long_polls_that_run_to_their_deadlines_get_nothing_refused,
];

/// Holds one of the pool's permits while it works.
static POOLED: Method = Method::from_static("/suite.Work/Pooled");
/// Takes most of a deadline, however many calls there are.
static STEADY: Method = Method::from_static("/suite.Work/Steady");
/// Never answers a request that has bytes.
static POLL: Method = Method::from_static("/suite.Work/Poll");
static STREAM: Method = Method::from_static("/suite.Work/Stream");

const MS: Duration = Duration::from_millis(1);
const DEADLINE: Option<Duration> = Some(Duration::from_millis(100));
const PERMITS: u32 = 2;
const WORK: Duration = Duration::from_millis(10);
/// In calls a second.
const CAPACITY: u32 = 200;

struct Bench {
    network: Network,
    pool: Arc<Semaphore>,
}

impl Bench {
    async fn start() -> Self {
        let (network, pool) = (Network::new(1), Arc::new(Semaphore::new(PERMITS as usize)));
        let permits = pool.clone();
        let service = native::Service::new("suite.Work")
            .raw("Pooled", move |bytes| {
                let permits = permits.clone();
                async move {
                    let _permit = permits.acquire().await;
                    sleep(WORK).await;
                    Ok(bytes)
                }
            })
            .raw("Steady", async |bytes| {
                sleep(80 * MS).await;
                Ok(bytes)
            })
            .raw("Poll", async |bytes: Bytes| match bytes.is_empty() {
                true => Ok(bytes),
                false => std::future::pending().await,
            })
            .server_streaming::<Raw, _, _, _, _>("Stream", async |_: Request<Bytes>| {
                Ok(Response::new(stream::pending::<Result<Bytes, _>>()))
            });
        let server = Server::builder().endpoint(network.host("server").endpoint());
        tokio::spawn(server.add_native_service(service).bind("server:1").await.unwrap().serve());
        Self { network, pool }
    }

    /// A client on an endpoint of its own.
    async fn client(
        &self,
        configure: impl FnOnce(ChannelBuilder) -> ChannelBuilder,
    ) -> native::Client {
        let builder = Channel::builder("server:1").endpoint(self.network.host("app").endpoint());
        native::Client::new(configure(builder).connect().await.unwrap())
    }

    async fn stall(&self, after: Duration, length: Duration) {
        sleep(after).await;
        let _all = self.pool.acquire_many(PERMITS).await;
        sleep(length).await;
    }
}

#[derive(Debug, Default)]
struct Tally {
    in_time: u32,
    late: u32,
    refused: u32,
}

fn request(timeout: Option<Duration>) -> Request<Bytes> {
    let mut request = Request::new(Bytes::from_static(b"x"));
    timeout.inspect(|&timeout| request.set_timeout(timeout));
    request
}

/// Starts `rate` calls a second for `millis`, whatever the server answers.
async fn offer(
    client: &native::Client,
    (method, timeout): (&'static Method, Option<Duration>),
    rate: u32,
    millis: u32,
) -> Tally {
    let (mut calls, mut tally) = (JoinSet::new(), Tally::default());
    for elapsed in 0..millis {
        for _ in elapsed * rate / 1000..(elapsed + 1) * rate / 1000 {
            let client = client.clone();
            calls.spawn(
                async move { client.unary::<Raw, _, Bytes>(method, request(timeout)).await },
            );
        }
        sleep(MS).await;
    }
    for outcome in calls.join_all().await {
        match outcome {
            Ok(_) => tally.in_time += 1,
            Err(status) if status.code() == Code::ResourceExhausted => {
                assert_mentions(status.message(), &["overloaded"]);
                tally.refused += 1;
            }
            late => {
                failure(late, Code::DeadlineExceeded);
                tally.late += 1;
            }
        }
    }
    tally
}

async fn an_overloaded_pool_still_finishes_most_of_its_capacity_in_time() {
    for load in [2, 10] {
        let client = Bench::start().await.client(|it| it).await;
        let tally = offer(&client, (&POOLED, DEADLINE), load * CAPACITY, 4000).await;
        assert!(tally.in_time >= 4 * CAPACITY * 9 / 10, "at {load} times: {tally:?}");
        let tally = offer(&client, (&POOLED, DEADLINE), CAPACITY * 9 / 10, 1000).await;
        assert_eq!((tally.refused, tally.late), (0, 0));
    }
}

async fn the_timeout_of_a_channel_or_of_a_grpc_client_serves_as_well() {
    let bench = Bench::start().await;
    let mut clients = vec![(bench.client(|it| it.timeout(100 * MS)).await, None)];
    if cfg!(feature = "stock-tonic") {
        clients.push((bench.client(|it| it.link(LinkKind::Grpc)).await, DEADLINE));
    }
    for (client, timeout) in clients {
        let tally = offer(&client, (&POOLED, timeout), 2 * CAPACITY, 2000).await;
        assert!(tally.in_time >= 2 * CAPACITY * 8 / 10, "{tally:?}");
        sleep(1000 * MS).await;
    }
}

async fn nothing_is_refused_while_calls_meet_their_deadlines() {
    let client = Bench::start().await.client(|it| it).await;
    let bursts = [(&POOLED, 16_000, 1); 3].into_iter();
    let steady = [(&POOLED, CAPACITY, 1000), (&STEADY, 50, 500), (&STEADY, 2000, 500)];
    for (method, rate, millis) in bursts.chain(steady) {
        let tally = offer(&client, (method, DEADLINE), rate, millis).await;
        assert_eq!((tally.refused, tally.late), (0, 0), "{} at {rate} a second", method.path());
    }
}

async fn one_stall_gets_no_call_refused() {
    let bench = Bench::start().await;
    let client = bench.client(|it| it).await;
    for length in [150, 500] {
        let calling = offer(&client, (&POOLED, DEADLINE), CAPACITY * 3 / 4, 1500);
        let (tally, ()) = tokio::join!(calling, bench.stall(300 * MS, length * MS));
        assert!(tally.late > 0 && tally.refused == 0, "a stall of {length} ms: {tally:?}");
    }
}

async fn an_overload_that_begins_during_a_stall_is_found() {
    let bench = Bench::start().await;
    let client = bench.client(|it| it).await;
    let calling = offer(&client, (&POOLED, DEADLINE), 2 * CAPACITY, 2300);
    let (tally, ()) = tokio::join!(calling, bench.stall(Duration::ZERO, 300 * MS));
    assert!(tally.in_time >= 2 * CAPACITY * 8 / 10, "{tally:?}");
}

async fn an_overloaded_method_gets_no_other_refused() {
    let client = Bench::start().await.client(|it| it).await;
    let (overloaded, healthy) = tokio::join!(
        offer(&client, (&POOLED, DEADLINE), 4 * CAPACITY, 1000),
        offer(&client, (&STEADY, DEADLINE), 500, 1000),
    );
    assert!(overloaded.refused > 0 && healthy.in_time == 500, "{overloaded:?} {healthy:?}");
}

async fn a_client_with_hopeless_deadlines_gets_no_other_refused() {
    let bench = Bench::start().await;
    let (hasty, patient) = (bench.client(|it| it).await, bench.client(|it| it).await);
    for (method, timeout, rate) in [(&POOLED, 2 * MS, CAPACITY / 2), (&STEADY, 60 * MS, 500)] {
        let (hopeless, others) = tokio::join!(
            offer(&hasty, (method, Some(timeout)), 1000, 1000),
            offer(&patient, (method, DEADLINE), rate, 1000),
        );
        assert_eq!((hopeless.in_time, others.in_time), (0, rate), "{others:?}");
    }
}

async fn streams_and_long_polls_that_run_to_their_deadlines_get_nothing_refused() {
    let client = Bench::start().await.client(|it| it).await;
    let mut streams = Vec::new();
    for _ in 0..200 {
        let opening = client.server_streaming::<Raw, _, Bytes>(&STREAM, request(DEADLINE));
        streams.push(opening.await.unwrap());
    }
    let mut first_poll = request(DEADLINE);
    first_poll.get_mut().clear();
    client.unary::<Raw, _, Bytes>(&POLL, first_poll).await.unwrap();
    assert_eq!(offer(&client, (&POLL, DEADLINE), 500, 1500).await.late, 750);
}
