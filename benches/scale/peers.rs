//! What 5,000 idle connections with 100,000 channels cost a server, and its one active client.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use hdrhistogram::Histogram;
use weir_rpc::{Channel, LinkKind, LocalEndpoint, native};

use crate::process::{self, Process};
use crate::server::{self, ECHO};

const CONNECTIONS: u64 = 5000;
const CHANNELS_PER_CONNECTION: usize = 20;
/// How long the connections have been idle when their memory is counted.
const IDLE: Duration = Duration::from_secs(8);
const ROUNDS: usize = 10;
/// Long enough for a few ticks to fall into each.
const ROUND: Duration = Duration::from_millis(300);

/// Opens the connections, makes a call on every channel at once and a large one, and then idles.
pub(crate) async fn crowd(link: LinkKind, port: u16) -> Result<()> {
    let endpoint = LocalEndpoint::builder().idle_timeout(Duration::from_secs(3600)).build()?;
    let [small, large] = [4 << 10, 100 << 10].map(|size| Bytes::from(vec![7; size]));
    let open = async |index: u32| {
        let address = SocketAddr::from((Ipv4Addr::from(0x7f01_0001 + index), port));
        let builder = Channel::builder(address).link(link).endpoint(endpoint.clone());
        let channels = (0..CHANNELS_PER_CONNECTION).map(|_| builder.connect_lazy());
        let clients: Vec<_> = channels.map(native::Client::new).collect();
        try_join_all(clients.iter().map(|client| client.raw(&ECHO, small.clone()))).await?;
        clients[0].raw(&ECHO, large.clone()).await?;
        anyhow::Ok(clients)
    };
    let opening = stream::iter(0..CONNECTIONS as u32).map(open).buffer_unordered(16);
    let clients: Vec<_> = opening.try_concat().await?;
    process::answer(move || clients.len().to_string()).await
}

pub(crate) async fn measure() -> Result<bool> {
    println!("For each idle connection, at the server; and one client's 32-byte calls, in µs");
    println!(
        "link  connections  channels  heap KiB  resident KiB  descriptors  \
         p50 alone  crowded  ratio  p99.9 alone  crowded"
    );
    Ok(measure_on(LinkKind::Shm).await? & measure_on(LinkKind::Tcp).await?)
}

async fn measure_on(link: LinkKind) -> Result<bool> {
    let (mut alone, mut crowded) = (server::start()?, server::start()?);
    let mut clients = Vec::new();
    for server in [&mut alone, &mut crowded] {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, server::report(server)?.port));
        let client = native::Client::new(Channel::builder(address).link(link).connect().await?);
        client.raw(&ECHO, Bytes::new()).await?;
        clients.push((client, Histogram::<u64>::new(3)?));
    }
    let holdings = |server: &mut Process| {
        let heap_bytes = server::report(server)?.heap_bytes;
        anyhow::Ok([heap_bytes, server.resident_bytes()?, server.descriptors()?])
    };
    let before = holdings(&mut crowded)?;
    let port = server::report(&mut crowded)?.port.to_string();
    let mut crowd = Process::start(&["crowd", link.name(), &port])?;
    let [channels] = crowd.ask()?;
    tokio::time::sleep(IDLE).await;
    let after = holdings(&mut crowded)?;

    for _ in 0..ROUNDS {
        for (client, latencies) in &mut clients {
            let round = Instant::now();
            while round.elapsed() < ROUND {
                let sent = Instant::now();
                client.raw(&ECHO, Bytes::from_static(&[7; 32])).await?;
                latencies.record(sent.elapsed().as_nanos() as u64)?;
            }
        }
    }
    let connections = server::report(&mut crowded)?.connections - 1;
    ensure!(connections == CONNECTIONS, "the server has {connections} idle connections");

    let [heap, resident, descriptors] =
        [0, 1, 2].map(|it| after[it].saturating_sub(before[it]) as f64 / CONNECTIONS as f64);
    let micros = |quantile| [0, 1].map(|it| clients[it].1.value_at_quantile(quantile) as f64 / 1e3);
    let ([median, crowded_median], [tail, crowded_tail]) = (micros(0.5), micros(0.999));
    let (heap, resident, ratio) = (heap / 1024.0, resident / 1024.0, crowded_median / median);
    let is_met = heap < 16.0 && ratio <= 1.2;
    println!(
        "{link:4}  {connections:11}  {channels:8}  {heap:8.1}  {resident:12.1}  {descriptors:11.1}  \
         {median:9.2}  {crowded_median:7.2}  {ratio:5.2}  {tail:11.1}  {crowded_tail:7.1}{}",
        crate::verdict(is_met)
    );
    Ok(is_met)
}
