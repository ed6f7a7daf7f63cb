//! A server's goodput and heap while calls come at a fixed rate, whatever it answers.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytes::Bytes;
use futures::future::try_join_all;
use tokio::task::JoinSet;
use tonic::Code;
use weir_rpc::{Channel, LinkKind, Method, native};

use crate::process::Process;
use crate::server::{self, COMPUTE, WAIT};

const DEADLINE: Duration = Duration::from_millis(100);
/// A run has a warm-up and two halves, each of this length.
const PHASE: Duration = Duration::from_millis(1500);
static REQUEST: [u8; 256] = [7; 256];

#[derive(Default)]
struct Phase {
    good: u64,
    refused: u64,
    late: u64,
    most_heap_bytes: u64,
}

pub(crate) async fn measure() -> Result<bool> {
    println!("Calls of 256 bytes with a deadline of {DEADLINE:?}; rates are a second");
    println!(
        "link  handler  peak  load  goodput  of peak  refused  late  \
         heap KiB, first half  second"
    );
    let mut is_met = true;
    for link in [LinkKind::Shm, LinkKind::Tcp] {
        for method in [&COMPUTE, &WAIT] {
            let mut server = server::start()?;
            let address =
                SocketAddr::from((Ipv4Addr::LOCALHOST, server::report(&mut server)?.port));
            let channel = Channel::builder(address).link(link).timeout(DEADLINE).connect().await?;
            let client = native::Client::new(channel);
            let peak = peak_rate(&client, method).await?;
            for load in [2.0, 10.0] {
                let [_, first, second] = offer(&client, method, load * peak, &mut server).await?;
                let rate = |count: fn(&Phase) -> u64| {
                    (count(&first) + count(&second)) as f64 / (2 * PHASE).as_secs_f64()
                };
                let (good, refused, late) =
                    (rate(|it| it.good), rate(|it| it.refused), rate(|it| it.late));
                let heap = [first.most_heap_bytes >> 10, second.most_heap_bytes >> 10];
                let holds = good >= 0.8 * peak && heap[1] <= heap[0] * 3 / 2;
                is_met &= holds;
                println!(
                    "{link:4}  {:7}  {peak:4.0}  {load:3}x  {good:7.0}  {:6.0}%  {refused:7.0}  \
                     {late:4.0}  {:20}  {:6}{}",
                    method.path().rsplit('/').next().unwrap_or_default(),
                    100.0 * good / peak,
                    heap[0],
                    heap[1],
                    crate::verdict(holds)
                );
            }
        }
    }
    Ok(is_met)
}

/// With enough callers to keep the server busy, each of which waits for its reply.
async fn peak_rate(client: &native::Client, method: &Method) -> Result<f64> {
    let started = Instant::now();
    let caller = async |_| {
        let mut calls = 0;
        while started.elapsed() < PHASE {
            calls += u64::from(client.raw(method, Bytes::from_static(&REQUEST)).await.is_ok());
        }
        anyhow::Ok(calls)
    };
    let calls: u64 = try_join_all((0..48).map(caller)).await?.into_iter().sum();
    Ok(calls as f64 / started.elapsed().as_secs_f64())
}

async fn offer(
    client: &native::Client,
    method: &'static Method,
    rate: f64,
    server: &mut Process,
) -> Result<[Phase; 3]> {
    let (mut phases, mut calls) = (<[Phase; 3]>::default(), JoinSet::new());
    let (started, mut offered) = (Instant::now(), 0);
    let mut sampled = started;
    while let Some(phase) = phases.get_mut(started.elapsed().div_duration_f64(PHASE) as usize) {
        while f64::from(offered) < rate * started.elapsed().as_secs_f64() {
            let client = client.clone();
            calls.spawn(async move { client.raw(method, Bytes::from_static(&REQUEST)).await });
            offered += 1;
        }
        while let Some(outcome) = calls.try_join_next() {
            match outcome? {
                Ok(_) => phase.good += 1,
                Err(status) if status.code() == Code::ResourceExhausted => phase.refused += 1,
                Err(status) if status.code() == Code::DeadlineExceeded => phase.late += 1,
                Err(status) => bail!("a call has failed: {status}"),
            }
        }
        if sampled.elapsed() > PHASE / 16 {
            sampled = Instant::now();
            phase.most_heap_bytes = phase.most_heap_bytes.max(server::report(server)?.heap_bytes);
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(phases)
}
