//! The handle by which one task owns a connection in a worker, from its admission to its end.

use std::sync::Arc;
use std::time::Duration;

use super::handler::{self, Resolver};
use super::ids::{ConnectionKey, TransportId};
use super::route::RouteTable;
use super::shared::Worker;
use super::transport::{PeerInfo, Transport};
use crate::link::LinkKind;
use crate::protocol::{CloseReason, Role};
use crate::units::{ConnectionId, Lane};

/// How busy a client's connection is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    /// It has left a ping unanswered.
    pub(crate) is_suspect: bool,
    /// The calls that are open on it, or wait to be.
    pub(crate) calls: u32,
}

impl Load {
    /// The load on a connection, if it takes calls.
    pub(crate) fn of(worker: &Worker, connection: ConnectionKey) -> Option<Self> {
        inspect(worker, connection, |transport, id| {
            let protocol = transport.protocol();
            let load =
                Self { is_suspect: protocol.is_suspect(id), calls: protocol.live_call_count(id) };
            protocol.accepts_calls(id).then_some(load)
        })?
    }
}

/// Why a client's connection has closed, if it has and its owner has yet to let go of it.
pub(crate) fn close_reason(worker: &Worker, connection: ConnectionKey) -> Option<CloseReason> {
    inspect(worker, connection, |transport, id| transport.protocol().close_reason(id).cloned())?
}

/// Looks at the transport of a client's connection, if that takes calls.
pub(crate) fn inspect<T>(
    worker: &Worker,
    connection: ConnectionKey,
    look: impl FnOnce(&mut Transport, ConnectionId) -> T,
) -> Option<T> {
    worker.with(|state| {
        let &(transport, id) = state.open_connections().get(connection)?;
        Some(look(state.transport(transport), id))
    })
}

/// Works on one of the worker's transports.
pub(crate) fn with_transport<T>(
    worker: &Worker,
    id: TransportId,
    work: impl FnOnce(&mut Transport) -> T,
) -> T {
    worker.with(|state| work(state.transport(id)))
}

/// The worker's transports that `match`, in the order in which they were opened.
pub(crate) fn find_transports(
    worker: &Worker,
    matches: impl Fn(&mut Transport) -> bool,
) -> Vec<TransportId> {
    worker.with(|state| state.transport_ids().filter(|&id| matches(state.transport(id))).collect())
}

/// Adds the transport that `open` makes. That happens outside the lock, since it can take long.
pub(crate) fn open_transport(
    worker: &Worker,
    open: impl FnOnce() -> Result<Transport, String>,
) -> Result<TransportId, String> {
    let _runtime = worker.runtime().enter();
    let transport = open()?;
    Ok(worker.with(|state| state.add_transport(transport)))
}

/// Why a worker has not admitted a connection.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the endpoint's runtime has shut down")]
    Stopped,
    #[error(
        "the registered memory has no room for a connection beyond its {0}; raise the memlock \
         limit, and pinned_bytes if that is set"
    )]
    Full(usize),
    #[error("memory for the connection is still being registered")]
    NotYet,
}

/// Dropping it closes the connection.
pub(crate) struct Connection {
    worker: Arc<Worker>,
    transport: TransportId,
    id: ConnectionId,
    role: Role,
    /// What a client's calls find it by, once it is ready.
    key: Option<ConnectionKey>,
    /// Packets may come on it while no call is open.
    is_listening: bool,
}

impl Connection {
    /// Reserves a connection's least quota, or says why there is no room for it. `permit` is held
    /// until the link has let go of the connection.
    pub(crate) fn admit(
        (worker, transport): (&Arc<Worker>, TransportId),
        role: Role,
        (address, link): (String, LinkKind),
        permit: impl Send + 'static,
    ) -> Result<Self, Refusal> {
        let peer = PeerInfo { address: address.into(), link, admitted: worker.now() };
        let id = worker.with(|state| {
            if state.duty().has_stopped() {
                return Err(Refusal::Stopped);
            }
            state.advance(peer.admitted);
            // The driver also takes in the memory that this may start to register.
            state.summon_driver();
            let transport = state.transport(transport);
            let id =
                transport.admit(role, peer, Box::new(permit)).ok_or_else(|| {
                    match transport.link().is_provisioning(Lane::Short) {
                        true => Refusal::NotYet,
                        false => Refusal::Full(transport.protocol().connection_count()),
                    }
                })?;
            state.set_listening(true);
            Ok(id)
        })?;
        Ok(Self { worker: worker.clone(), transport, id, role, key: None, is_listening: true })
    }

    pub(crate) fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    /// Looks at the connection's transport.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&mut Transport, ConnectionId) -> T) -> T {
        self.worker.with(|state| look(state.transport(self.transport), self.id))
    }

    /// Works on it, and has the driver look at the result.
    pub(crate) fn update<T>(&self, work: impl FnOnce(&mut Transport, ConnectionId) -> T) -> T {
        let now = self.worker.now();
        self.worker.with(|state| {
            let now = state.advance(now);
            let result = work(state.transport(self.transport), self.id);
            state.transport(self.transport).flush(now);
            state.handle_events(self.transport);
            state.summon_driver();
            result
        })
    }

    /// Has a server's calls go to these handlers, whose replies must begin within `timeout`.
    pub(crate) fn serve(&self, resolver: Box<dyn Resolver>, timeout: Option<Duration>) {
        let routes = RouteTable::new(handler::erase(resolver), timeout);
        self.inspect(|transport, id| transport.set_routes(id, routes));
    }

    /// Lets calls be started on a client's connection that is ready.
    pub(crate) fn open_for_calls(&mut self) -> ConnectionKey {
        *self.key.get_or_insert_with(|| {
            self.worker.with(|state| {
                self.is_listening = false;
                state.set_listening(false);
                state.open_connections().insert((self.transport, self.id))
            })
        })
    }

    /// Lets no more calls start. Those under way go on.
    pub(crate) fn close_for_calls(&self) {
        self.key.inspect(|&key| _ = self.worker.with(|state| state.open_connections().remove(key)));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let reason = match self.role {
            Role::Client => "the client has stopped",
            Role::Server => "the server has stopped",
        };
        self.close_for_calls();
        self.update(|transport, id| transport.protocol().close(id, CloseReason::Done(reason)));
        let _routes = self.worker.with(|state| {
            if self.is_listening {
                state.set_listening(false);
            }
            let has_stopped = state.duty().has_stopped();
            let transport = state.transport(self.transport);
            let routes = transport.disown(self.id);
            if has_stopped {
                transport.retire_if_unowned();
            }
            state.summon_driver();
            routes
        });
    }
}
