//! One bidirectional stream whose messages are echoed, with a bounded number of them outstanding.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::Status;

use super::load::{Figures, Meter, check, describe};
use super::stub::Stub;
use crate::echo::proto::Payload;

/// Keeps the load's `in_flight` messages outstanding. Each counts as a call in the figures.
pub(crate) async fn run(
    meter: &Arc<Meter>,
    stub: impl Stub,
    cpu_time: impl AsyncFnMut() -> Result<Duration, Status>,
) -> Figures {
    let (mut workers, own) = (JoinSet::new(), meter.clone());
    workers.spawn(async move { echo(&own, stub).await.unwrap_or_else(|it| own.fail(1, it)) });
    let figures = meter.watch(workers, cpu_time).await;
    Figures { gb_per_s: Some(meter.load.size as f64 * figures.calls_per_s / 1e9), ..figures }
}

async fn echo(meter: &Arc<Meter>, mut stub: impl Stub) -> Result<(), String> {
    let (mut payloads, mut recorder) = (meter.payloads(meter.load.size, 0), meter.recorder());
    let (sender, mut requests) = mpsc::unbounded_channel();
    let mut send = move || {
        let request = payloads.next();
        // If the stream has ended, its replies will say why.
        let _ = sender.send(Payload { data: Bytes::from_static(request) });
        (request, Instant::now())
    };
    let mut outstanding: VecDeque<_> = (0..meter.load.in_flight).map(|_| send()).collect();
    let replies = stub.echo_each(stream::poll_fn(move |cx| requests.poll_recv(cx))).await;
    let mut replies = replies.map_err(|status| describe(&status))?.into_inner();
    while let Some((request, sent)) = outstanding.pop_front() {
        let reply = replies.next().await.ok_or("the stream ended before its last echo")?;
        let returned = Instant::now();
        check(reply.map(|reply| reply.data), request)?;
        recorder.record(sent, returned);
        if returned < meter.end {
            outstanding.push_back(send());
        }
    }
    drop(send);
    match replies.next().await {
        None => Ok(()),
        Some(Ok(_)) => Err("the stream had more echoes than messages".into()),
        Some(Err(status)) => Err(describe(&status)),
    }
}
