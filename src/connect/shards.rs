//! A server's shards: a thread, a runtime and an endpoint each.
//!
//! Handshakes stay with the endpoint that the shards were made from, which admits each connection
//! to one of them. So both sockets of a `tcp` connection meet wherever the kernel delivered them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use super::endpoint::Endpoint;
use super::medium::Medium;
use crate::{Error, ErrorKind};

const MAX_SHARDS: usize = 1024;
/// A handler that never yields must not keep a server from returning.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it stops the thread, and with it the tasks that handlers have spawned there.
struct Shard {
    endpoint: Arc<Endpoint>,
    _stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

/// The endpoints that one server's connections are spread over.
pub(crate) struct Shards {
    whole: Arc<Endpoint>,
    /// Empty if the server runs on `whole` itself.
    shards: Mutex<Vec<Shard>>,
}

impl Shards {
    pub(crate) fn start(whole: Arc<Endpoint>, count: Option<usize>) -> Result<Self, Error> {
        let shards = match count {
            None => Vec::new(),
            Some(_) if whole.config().host.is_simulated() => {
                return Err(Error::config(
                    "shards are threads, which a simulated host has none of",
                ));
            }
            Some(count @ 1..=MAX_SHARDS) => (0..count)
                .map(|index| Shard::start(&whole, index, count))
                .collect::<Result<_, _>>()?,
            Some(count) => {
                let rule = format!("shards must be from 1 to {MAX_SHARDS}, not {count}");
                return Err(Error::config(rule));
            }
        };
        Ok(Self { whole, shards: shards.into() })
    }

    pub(super) fn whole(&self) -> &Arc<Endpoint> {
        &self.whole
    }

    /// Opens a link on every endpoint that may be given a connection.
    pub(super) fn prepare(&self, medium: Medium<'_>) -> Result<(), String> {
        match &self.shards.lock()[..] {
            [] => medium.transport(&self.whole, 0).map(drop),
            shards => shards
                .iter()
                .try_for_each(|shard| medium.transport(&shard.endpoint, 0).map(drop))
                .map_err(|cause| {
                    format!("{cause} (pinned_bytes is divided among {} shards)", shards.len())
                }),
        }
    }

    /// The endpoint with the fewest connections.
    pub(super) fn emptiest(&self) -> Arc<Endpoint> {
        let shards = self.shards.lock();
        let endpoints = shards.iter().map(|shard| &shard.endpoint);
        endpoints
            .min_by_key(|endpoint| endpoint.workers().connection_count())
            .unwrap_or(&self.whole)
            .clone()
    }

    /// Stops the threads, and waits for them.
    pub(super) async fn stop(&self) {
        let shards = std::mem::take(&mut *self.shards.lock());
        let stopped = join_all(shards.into_iter().map(|shard| shard.stopped));
        if tokio::time::timeout(STOP_TIMEOUT, stopped).await.is_err() {
            tracing::warn!("a shard is left running, because a task on it does not yield");
        }
    }
}

impl Shard {
    fn start(whole: &Arc<Endpoint>, index: usize, count: usize) -> Result<Self, Error> {
        let failed = move |error: io::Error| {
            Error::new(ErrorKind::Bind, format!("cannot start shard {index}: {error}"))
        };
        let config = whole.config().divided(count);
        let (stop, stopping) = oneshot::channel();
        let (has_stopped, stopped) = oneshot::channel::<()>();
        let (tell, told) = std::sync::mpsc::channel();
        let whole = whole.clone();
        // A runtime cannot be dropped by a task, so it is made where it will end.
        let life = move || {
            let _has_stopped = has_stopped;
            let started = Builder::new_current_thread().enable_all().build().map_err(failed);
            let started = started.and_then(|runtime| {
                let _context = runtime.enter();
                Ok((Endpoint::start(config, Some(&whole))?, runtime))
            });
            let (endpoint, runtime) = match started {
                Ok(started) => started,
                Err(error) => return drop(tell.send(Err(error))),
            };
            whole.add_shard(endpoint.clone());
            let _ = tell.send(Ok(endpoint.clone()));
            let _ = runtime.block_on(stopping);
            runtime.shutdown_background();
            whole.remove_shard(&endpoint);
        };
        let thread = std::thread::Builder::new().name(format!("weir-shard-{index}"));
        thread.spawn(life).map_err(failed)?;
        let endpoint =
            told.recv().map_err(|_| failed(io::Error::other("its thread panicked")))??;
        Ok(Self { endpoint, _stop: stop, stopped })
    }
}
