//! The tail of a balanced channel's latency with one slow server of three, with and without hedging.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use futures::future::try_join_all;
use weir_rpc::{Channel, native};

use crate::server::{self, READ};

const HEDGE_AFTER: Duration = Duration::from_millis(5);
const CALLERS: usize = 8;
const RUN: Duration = Duration::from_secs(4);

pub(crate) async fn measure() -> Result<bool> {
    println!(
        "{CALLERS} callers and 3 servers, whose handlers sleep for 1 ms, or for 50 ms if slow"
    );
    println!("slow calls of one server  hedge_after  calls  p50 ms  p99 ms  extra calls");
    let mut is_met = true;
    for slow_percent in [10, 100] {
        let mut servers =
            [server::start_slow(slow_percent)?, server::start_slow(0)?, server::start_slow(0)?];
        let mut builders = Vec::new();
        for server in &mut servers {
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, server::report(server)?.port));
            builders.push(Channel::builder(address).idempotent([READ.path()]));
        }
        let mut plain_p99 = Duration::MAX;
        for delay in [None, Some(HEDGE_AFTER)] {
            let channel = Channel::balance_list(builders.iter().cloned().map(|it| match delay {
                Some(delay) => it.hedge_after(delay),
                None => it,
            }));
            let client = native::Client::new(channel.clone());
            client.raw(&READ, Bytes::new()).await?;
            let retries_before = channel.stats().retries;
            let latencies = sorted_latencies(&client).await?;
            let extra = (channel.stats().retries - retries_before) as f64 / latencies.len() as f64;
            let [p50, p99] = [50, 99].map(|percent| latencies[latencies.len() * percent / 100]);
            let holds = p99 < std::mem::replace(&mut plain_p99, p99) / 2;
            is_met &= holds;
            println!(
                "{slow_percent:23}%  {:>11}  {:5}  {:6.1}  {:6.1}  {:10.1}%{}",
                delay.map_or("off".into(), |delay| format!("{delay:?}")),
                latencies.len(),
                p50.as_secs_f64() * 1e3,
                p99.as_secs_f64() * 1e3,
                100.0 * extra,
                crate::verdict(holds)
            );
        }
    }
    Ok(is_met)
}

async fn sorted_latencies(client: &native::Client) -> Result<Vec<Duration>> {
    let started = Instant::now();
    let caller = async |_| {
        let mut latencies = Vec::new();
        while started.elapsed() < RUN {
            let sent = Instant::now();
            client.raw(&READ, Bytes::new()).await?;
            latencies.push(sent.elapsed());
        }
        anyhow::Ok(latencies)
    };
    let mut latencies = try_join_all((0..CALLERS).map(caller)).await?.concat();
    latencies.sort();
    Ok(latencies)
}
