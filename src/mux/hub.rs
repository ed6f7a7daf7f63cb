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
use crate::connect::{LocalEndpoint, Peer};
use crate::link::Token;
use crate::protocol::Item;
use crate::units::Lane;
use crate::worker::{Call, CallHandle, Steering, Transports, Worker};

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
    pub(super) endpoint: LocalEndpoint,
    /// The endpoint's only one.
    worker: Arc<Worker>,
    /// Taken before the worker's lock.
    tables: Mutex<Tables>,
    forwarder: AtomicWaker,
}

impl Hub {
    pub(super) fn new(endpoint: LocalEndpoint) -> Self {
        let (secrets, tickets, ports) = Default::default();
        let tables = Mutex::new(Tables { relay: Relay::new(), secrets, tickets, ports });
        let worker = endpoint.inner().workers().get(0).clone();
        Self { endpoint, worker, tables, forwarder: AtomicWaker::new() }
    }

    /// Works on the tables, and has the relay look at the result.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Tables) -> T) -> T {
        let result = work(&mut self.tables.lock());
        self.forwarder.wake();
        result
    }

    /// Makes `call`, from which `early` has been read, a lane of a session. Returns whether the
    /// session now has both.
    pub(super) fn join(
        &self,
        session: SessionKey,
        lane: Lane,
        tenant: Tenant,
        (call, early): (Call, Option<Item>),
    ) -> Result<bool, Refusal> {
        let CallHandle { transport, key } = call.detach();
        self.with(|tables| {
            Transports::of(&self.worker, |transports| {
                let protocol = transports.protocol(transport);
                let joined =
                    protocol.call(key).open_connection().ok_or(Refusal::TrunkLost).and_then(
                        |connection| {
                            tables.relay.switch.join(
                                session,
                                lane,
                                tenant,
                                TrunkId { transport, connection },
                                key,
                            )
                        },
                    );
                match joined {
                    Ok(_) => tables.relay.switch.put_back(session, lane, early),
                    Err(_) => _ = protocol.release(key),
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
            let pending = steering.poll(&self.worker, relay, cx);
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
        Transports::of(&self.worker, |all| self.tables.get_mut().relay.switch.clear(all));
    }
}
