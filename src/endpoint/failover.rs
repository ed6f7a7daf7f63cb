//! Under `auto`, takes a connection from a dead RDMA path to TCP, and back when the path heals.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::backoff::Backoff;
use super::connection::Connection;
use super::dial::{dial, dial_because};
use super::place::{ConnectionPlace, RemoteId};
use super::state::State;
use super::{Address, Endpoint, LinkChoice, LinkKind, Remote};
use crate::link::verbs::{Route, VerbsError};
use crate::protocol::CloseReason;
use crate::units::Time;
use crate::{Error, ErrorKind};

/// Between looks at a path that has worked before.
const AFTER_LOSS: Backoff =
    Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };
/// A server that has never been reached over RDMA may well have none.
const NEVER_WORKED: Backoff = Backoff { longest: Duration::from_secs(300), ..AFTER_LOSS };
/// A path that fails again sooner than this is flapping, and is left alone for longer each time.
const STEADY_AFTER: Duration = Duration::from_secs(30);
/// How often to see whether the connection that has been replaced still has calls.
const DRAIN_CHECK: Duration = Duration::from_millis(250);

/// What is known of the RDMA path to one server.
#[derive(Debug, Default)]
pub(super) struct RdmaPath {
    /// When its latest connection opened.
    opened: Option<Time>,
    /// Why it has just been lost. The next attempt does not wait to find that out again.
    loss: Option<String>,
    /// Looks at it since it was last steady.
    looks: u32,
    /// The latest connection is over TCP, though this host has RDMA.
    pub(super) is_bypassed: bool,
}

impl State {
    /// Remembers it if the remote's connection is over RDMA and has failed there. One whose peer
    /// has closed the handshake's socket has been forgotten by now.
    pub(super) fn note_rdma_loss(&mut self, remote: RemoteId) {
        let entry = &mut self.remotes.entries[remote];
        let Some(ConnectionPlace { port, id }) = entry.connection else { return };
        // A multiplexer does the same for its trunk.
        if entry.choice.kind == Some(LinkKind::Rdma)
            && !entry.choice.is_multiplexed
            && let Some(reason @ (CloseReason::Link(_) | CloseReason::Silent(_))) =
                self.ports[port].protocol.close_reason(id)
        {
            entry.rdma.loss = Some(reason.to_string());
        }
    }
}

impl Endpoint {
    fn has_rdma_device(&self) -> bool {
        let route = Route::select(&self.config.verbs, Ipv4Addr::UNSPECIFIED.into());
        !matches!(route, Err(VerbsError::NoLibrary(_) | VerbsError::NoDevice))
    }
}

impl Remote {
    /// Dials, and says so if that has meant doing without RDMA.
    pub(super) async fn dial_with_failover(
        &self,
        address: &Address,
        link: LinkKind,
    ) -> Result<(Connection, LinkChoice), Error> {
        let loss = self.endpoint.with(|state| state.remotes.entries[self.id].rdma.loss.take());
        if link != LinkKind::Auto {
            return dial(self, address, link).await;
        }
        let (connection, choice) = match loss {
            None => dial(self, address, link).await?,
            Some(loss) => {
                let why = vec![format!("no rdma: the path has failed: {loss}")];
                match dial_because(self, address, LinkKind::Tcp, why).await {
                    // The server may serve only over RDMA.
                    Err(error) if error.kind() == ErrorKind::LinkUnavailable => {
                        dial(self, address, link).await?
                    }
                    dialed => dialed?,
                }
            }
        };
        let is_bypassed = choice.kind == Some(LinkKind::Tcp)
            && !choice.is_multiplexed
            && self.endpoint.has_rdma_device();
        self.note_link(address, &choice, is_bypassed);
        Ok((connection, choice))
    }

    fn note_link(&self, address: &Address, choice: &LinkChoice, is_bypassed: bool) {
        let is_rdma = choice.kind == Some(LinkKind::Rdma);
        let now = self.endpoint.now();
        let (fails_over, returns) = self.endpoint.with(|state| {
            let path = &mut state.remotes.entries[self.id].rdma;
            let was_bypassed = std::mem::replace(&mut path.is_bypassed, is_bypassed);
            let (fails_over, returns) = (is_bypassed && !was_bypassed, is_rdma && was_bypassed);
            if is_rdma {
                path.opened = Some(now);
            } else if fails_over && path.opened.is_some_and(|at| now.since(at) >= STEADY_AFTER) {
                path.looks = 0;
            }
            state.remotes.failovers += u64::from(fails_over);
            state.remotes.failbacks += u64::from(returns);
            (fails_over, returns)
        });
        if fails_over {
            tracing::warn!(%address, reason = choice.reason, "fell back from rdma to tcp");
        } else if returns {
            tracing::info!(%address, "returned from tcp to rdma");
        }
    }
}

/// Owns a client's connection, and any that replaces it, until that closes.
pub(super) async fn keep(
    endpoint: Arc<Endpoint>,
    remote: RemoteId,
    address: Address,
    mut connection: Connection,
) {
    let bypass = connection.place();
    let is_bypass = endpoint.with(|state| {
        state.remotes.entry_using(remote, bypass).is_some_and(|entry| entry.rdma.is_bypassed)
    });
    if is_bypass {
        // Boxed, so that other connections' tasks do not have its size.
        let healing = Box::pin(wait_for_rdma(&endpoint, remote, bypass, &address));
        tokio::select! {
            biased;
            _ = connection.closed() => {}
            Some(healed) = healing => {
                endpoint.runtime.spawn(drain(std::mem::replace(&mut connection, healed)));
            }
        }
    }
    let reason = connection.closed().await;
    endpoint.with(|state| {
        if state.remotes.entry_using(remote, connection.place()).is_some() {
            state.note_rdma_loss(remote);
        }
    });
    if reason.blames_peer() {
        tracing::warn!(%address, %reason, "connection closed");
    } else {
        tracing::debug!(%address, %reason, "connection closed");
    }
}

/// Tries RDMA from time to time, for as long as new calls take `bypass`. Once a connection is
/// ready, they take that.
async fn wait_for_rdma(
    endpoint: &Arc<Endpoint>,
    remote: RemoteId,
    bypass: ConnectionPlace,
    address: &Address,
) -> Option<Connection> {
    loop {
        let pause = endpoint.with(|state| {
            let path = &mut state.remotes.entry_using(remote, bypass)?.rdma;
            let pause =
                if path.opened.is_some() { AFTER_LOSS } else { NEVER_WORKED }.pause(path.looks);
            path.looks = path.looks.saturating_add(1);
            Some(pause)
        })?;
        let paused_at = endpoint.now();
        sleep(pause).await;
        // A look counts as a use, so one that nobody wants would keep the connection for ever.
        let is_wanted = endpoint.with(|state| {
            Some(state.remotes.entry_using(remote, bypass)?.hold_if_used_since(paused_at))
        })?;
        if !is_wanted {
            continue;
        }
        let server = Remote { endpoint: endpoint.clone(), id: remote };
        let why = vec!["returning from tcp".to_owned()];
        match dial_because(&server, address, LinkKind::Rdma, why).await {
            Ok((connection, choice)) => {
                endpoint.with(|state| {
                    let entry = state.remotes.entry_using(remote, bypass)?;
                    entry.connection = Some(connection.place());
                    entry.choice = choice.clone();
                    Some(())
                })?;
                server.note_link(address, &choice, false);
                return Some(connection);
            }
            Err(error) => tracing::debug!(%error, "rdma is still out of reach"),
        }
    }
}

/// Closes a connection that gets no more calls, once those on it have ended.
async fn drain(mut connection: Connection) {
    while timeout(DRAIN_CHECK, connection.closed()).await.is_err() && connection.has_calls() {}
}
