//! What the multiplexer's tasks share, and the task that moves its packets.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;

use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::MultiplexerStats;
use super::relay::Relay;
use super::switch::{ProcessKey, Refusal, SessionKey, Tenant, TrunkId};
use crate::Peer;
use crate::endpoint::{Call, Endpoint, Place, Steering};
use crate::link::Token;
use crate::units::Lane;

/// A server's session that waits for its client.
pub(super) struct Ticket {
    pub(super) session: SessionKey,
    /// Is told of the trunk that the client has come on.
    pub(super) arrival: oneshot::Sender<Peer>,
}

pub(super) struct Tables {
    pub(super) relay: Relay,
    pub(super) secrets: HashMap<Token, ProcessKey>,
    pub(super) tickets: HashMap<Token, Ticket>,
    /// How many servers have registered each port.
    pub(super) ports: BTreeMap<u16, usize>,
}

pub(super) struct Hub {
    pub(super) endpoint: Arc<Endpoint>,
    /// Taken before the endpoint's lock.
    tables: Mutex<Tables>,
    forwarder: AtomicWaker,
}

impl Hub {
    pub(super) fn new(endpoint: Arc<Endpoint>) -> Self {
        let (secrets, tickets, ports) = Default::default();
        let tables = Mutex::new(Tables { relay: Relay::new(), secrets, tickets, ports });
        Self { endpoint, tables, forwarder: AtomicWaker::new() }
    }

    /// Works on the tables, and has the relay look at the result.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Tables) -> T) -> T {
        let result = work(&mut self.tables.lock());
        self.forwarder.wake();
        result
    }

    /// Makes `call` a lane of a session. Returns whether the session now has both.
    pub(super) fn join(
        &self,
        session: SessionKey,
        lane: Lane,
        tenant: Tenant,
        call: Call,
    ) -> Result<bool, Refusal> {
        let Place { port, key } = call.detach();
        self.with(|tables| {
            self.endpoint.with_ports(|ports| {
                let protocol = ports.protocol(port);
                let joined =
                    protocol.connection_of(key).ok_or(Refusal::TrunkLost).and_then(|connection| {
                        tables.relay.switch.join(
                            session,
                            lane,
                            tenant,
                            TrunkId { port, connection },
                            key,
                        )
                    });
                if joined.is_err() {
                    protocol.release(key);
                }
                joined
            })
        })
    }

    pub(super) async fn forward(&self) -> Infallible {
        let mut steering = Steering::default();
        poll_fn(|cx| {
            self.forwarder.register(cx.waker());
            let relay = &mut self.tables.lock().relay;
            let pending = steering.poll(&self.endpoint, relay, cx);
            for (departure, cause) in relay.departed.drain(..) {
                let _ = departure.send(cause);
            }
            pending
        })
        .await
    }

    pub(super) fn stats(&self) -> MultiplexerStats {
        let trunks = self.endpoint.stats();
        self.with(|Tables { relay, secrets, ports, .. }| MultiplexerStats {
            endpoints: secrets.len() as u64,
            ports: ports.keys().copied().collect(),
            sessions: relay.switch.session_count() as u64,
            trunks: trunks.connections,
            queue_pairs: trunks.queue_pairs,
            buffered_bytes: trunks.buffered_bytes + relay.switch.queued_bytes() as u64,
        })
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.endpoint.with_ports(|ports| self.tables.get_mut().relay.switch.clear(ports));
    }
}
