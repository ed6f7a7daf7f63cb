//! A server's memory at a usual load, at ten times that, and afterwards.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use futures::future::try_join_all;
use weir_rpc::{Channel, LinkKind, native};

use crate::process::Process;
use crate::server::{self, STORE};

const USUAL_CALLERS: usize = 32;
/// Each caller sends these in turn, and has them echoed.
const SIZES: [usize; 4] = [256, 16 << 10, 256 << 10, 2 << 20];
const LOAD: Duration = Duration::from_secs(3);
const REST: Duration = Duration::from_secs(8);

pub(crate) async fn measure() -> Result<bool> {
    println!("The most that the server has resident beyond what it had when idle, in MiB");
    println!("link  {USUAL_CALLERS} callers  ten times as many  ratio  {REST:?} later");
    let mut is_met = true;
    for link in [LinkKind::Shm, LinkKind::Tcp] {
        let mut server = server::start()?;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, server::report(&mut server)?.port));
        let client = native::Client::new(Channel::builder(address).link(link).connect().await?);
        client.raw(&STORE, Bytes::new()).await?;
        let idle = server.resident_bytes()?;
        let usual = most_resident(&client, USUAL_CALLERS, &server).await?;
        let high = most_resident(&client, 10 * USUAL_CALLERS, &server).await?;
        tokio::time::sleep(REST).await;
        let [usual, high, later] = [usual, high, server.resident_bytes()?]
            .map(|bytes| bytes.saturating_sub(idle) as f64 / f64::from(1 << 20));
        let holds = high <= 10.0 * usual && later <= high / 10.0;
        is_met &= holds;
        let (ratio, verdict) = (high / usual, crate::verdict(holds));
        println!("{link:4}  {usual:10.1}  {high:17.1}  {ratio:5.1}  {later:8.1}{verdict}");
    }
    Ok(is_met)
}

async fn most_resident(client: &native::Client, callers: usize, server: &Process) -> Result<u64> {
    let (started, requests) = (Instant::now(), SIZES.map(|size| Bytes::from(vec![7; size])));
    let caller = async |index| {
        let mut most = 0;
        for request in requests.iter().cycle().skip(index).take_while(|_| started.elapsed() < LOAD)
        {
            client.raw(&STORE, request.clone()).await?;
            most = most.max(server.resident_bytes()?);
        }
        anyhow::Ok(most)
    };
    Ok(try_join_all((0..callers).map(caller)).await?.into_iter().max().unwrap_or_default())
}
