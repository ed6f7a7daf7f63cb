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
use crate::units::ConnectionId;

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
        worker.with(|state| {
            let &(transport, id) = state.open_connections().get(connection)?;
            let protocol = state.transport(transport).protocol();
            let load =
                Self { is_suspect: protocol.is_suspect(id), calls: protocol.live_call_count(id) };
            protocol.accepts_calls(id).then_some(load)
        })
    }
}

/// Why a client's connection has closed, if it has and its owner has yet to let go of it.
pub(crate) fn close_reason(worker: &Worker, connection: ConnectionKey) -> Option<CloseReason> {
    worker.with(|state| {
        let &(transport, id) = state.open_connections().get(connection)?;
        state.transport(transport).protocol().close_reason(id).cloned()
    })
}

/// Whether large messages on a client's connection are worth encoding into blocks.
pub(crate) fn lends_messages(worker: &Worker, connection: ConnectionKey) -> bool {
    worker.with(|state| {
        let found = state.open_connections().get(connection).copied();
        found.is_some_and(|(transport, id)| state.transport(transport).lends_messages(id))
    })
}

/// Finds the worker's transport that `matches`, or else adds the one that `open` makes. Opening a
/// device can take milliseconds, so that happens outside the lock.
pub(crate) fn find_transport(
    worker: &Worker,
    matches: impl Fn(&mut Transport) -> bool,
    open: impl FnOnce() -> Result<Transport, String>,
) -> Result<TransportId, String> {
    let find =
        || worker.with(|state| state.transport_ids().find(|&id| matches(state.transport(id))));
    if let Some(id) = find() {
        return Ok(id);
    }
    let _only_opener = worker.lock_opening();
    if let Some(id) = find() {
        return Ok(id);
    }
    let _runtime = worker.runtime().enter();
    let transport = open()?;
    Ok(worker.with(|state| state.add_transport(transport)))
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
    ) -> Result<Self, String> {
        let peer = PeerInfo { address: address.into(), link, admitted: worker.now() };
        let id = worker.with(|state| {
            if state.duty().has_stopped() {
                return Err("the endpoint's runtime has shut down".to_owned());
            }
            state.advance(peer.admitted);
            let transport = state.transport(transport);
            let id = transport.admit(role, peer, Box::new(permit)).ok_or_else(|| {
                format!(
                    "the registered memory has no room for a connection beyond its {}; \
                     raise pinned_bytes and the memlock limit",
                    transport.protocol().connection_count()
                )
            })?;
            state.set_listening(true);
            state.summon_driver();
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
