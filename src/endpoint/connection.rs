//! The handle by which one task owns a connection, from its handshake to its end.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::Endpoint;
use super::liveness::is_path_failure;
use super::place::{ConnectionPlace, PortId, RemoteId};
use super::port::{Berth, Port};
use super::route::Serving;
use super::stages::Nameplate;
use super::state::State;
use crate::congestion;
use crate::link::mux::MuxLink;
use crate::link::pipe::Pipes;
use crate::link::piped::{PipedLink, Shape};
use crate::link::sealing::Seal;
use crate::link::shm::{Meeting, ShmLink};
use crate::link::tcp::TcpLink;
use crate::link::verbs::{self, QueuePairAddress, VerbsLink};
use crate::link::{Link, Stream};
use crate::protocol::{CloseReason, Protocol, Role};
use crate::units::ConnectionId;

/// A peer's last packets, and its reason for leaving, can be behind the end of its socket.
const FAREWELL_GRACE: Duration = Duration::from_millis(20);

/// What a connection is for.
pub(super) enum Purpose {
    Calling { remote: RemoteId },
    Serving(Serving),
}

/// The link that a connection needs.
#[derive(Clone, Copy)]
pub(super) enum Medium<'a> {
    Shm,
    Tcp,
    Rdma(&'a verbs::Route),
    Piped(&'static Shape),
    Multiplexer,
}

/// Dropping it closes the connection.
pub(super) struct Connection {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) port: PortId,
    pub(super) id: ConnectionId,
    remote: Option<RemoteId>,
    /// The handshake's socket, whose end tells that the peer has gone.
    liveness: Option<Stream>,
    is_opening: bool,
}

impl State {
    fn port_for(&mut self, endpoint: &Endpoint, medium: Medium<'_>) -> Result<PortId, String> {
        let existing = self.ports.iter_mut().position(|port| match medium {
            Medium::Shm => port.link_as::<ShmLink>().is_some(),
            Medium::Multiplexer => port.link_as::<MuxLink>().is_some(),
            Medium::Tcp => port.link_as::<TcpLink>().is_some(),
            Medium::Rdma(route) => {
                port.link_as::<VerbsLink>().is_some_and(|link| link.serves(route))
            }
            Medium::Piped(shape) => {
                port.link_as::<PipedLink>().is_some_and(|link| link.has_shape(shape))
            }
        });
        if let Some(index) = existing {
            return Ok(PortId(index));
        }
        let link: Box<dyn Link> = match medium {
            Medium::Shm => Box::new(ShmLink::new()),
            Medium::Multiplexer => Box::new(MuxLink::new()),
            Medium::Tcp => Box::new(TcpLink::new()),
            Medium::Piped(shape) => Box::new(PipedLink::new(shape)),
            Medium::Rdma(route) => {
                let _runtime = endpoint.runtime.enter();
                Box::new(VerbsLink::open(route, &endpoint.config.verbs).map_err(|e| e.to_string())?)
            }
        };
        let geometry = link.geometry();
        (geometry.signals.check("the link", &endpoint.config.congestion, &*endpoint.controller))
            .map_err(|error| error.to_string())?;
        let controller = match medium {
            // The fabric is under the multiplexer's controller, and two would fight.
            Medium::Multiplexer => congestion::lookup("none").map_err(|error| error.to_string())?,
            _ => endpoint.controller.clone(),
        };
        let protocol = Protocol::new(geometry, endpoint.config.limits, controller);
        let id = PortId(self.ports.len());
        self.ports.push(Port::new(id, link, protocol));
        Ok(id)
    }
}

impl Endpoint {
    /// Opens a link ahead of its first connection, to learn now whether that can be done.
    pub(super) fn prepare(&self, medium: Medium<'_>) -> Result<(), String> {
        self.with(|state| state.port_for(self, medium).map(drop))
    }
}

impl Connection {
    /// Reserves a connection's least quota, or says why there is no room for it.
    pub(super) fn admit(
        endpoint: &Arc<Endpoint>,
        medium: Medium<'_>,
        purpose: Purpose,
    ) -> Result<Self, String> {
        let (role, remote, mut serving) = match purpose {
            Purpose::Calling { remote } => (Role::Client, Some(remote), None),
            Purpose::Serving(mut serving) => {
                serving.is_single_threaded = endpoint.is_single_threaded;
                (Role::Server, None, Some(serving))
            }
        };
        let now = endpoint.now();
        let (port, id) = endpoint.with(|state| {
            let limit = endpoint.config.max_connections;
            if state.driver.has_stopped() {
                return Err("the endpoint's runtime has shut down".into());
            }
            let Some(seat) = endpoint.seats.take() else {
                return Err(format!("the endpoint has reached max_connections ({limit})"));
            };
            let index = state.port_for(endpoint, medium)?;
            let address = match &serving {
                Some(serving) => serving.peer.remote_addr.to_string(),
                None => remote.map(|remote| state.remotes.address(remote)).unwrap_or_default(),
            };
            let port = &mut state.ports[index];
            port.provision();
            let id = port.protocol.admit(role).ok_or_else(|| {
                format!(
                    "the registered memory has no room for a connection beyond its {}; \
                     raise pinned_bytes and the memlock limit",
                    port.protocol.connection_count()
                )
            })?;
            let mut berth = Berth::default();
            berth.serving = serving.take();
            berth.seat = Some(seat);
            berth.nameplate = Nameplate { address: address.into(), admitted: now, remote };
            port.berths.insert(id, berth);
            state.serving += usize::from(role == Role::Server);
            state.opening += 1;
            state.driver.tick_soon(now);
            state.wake_driver();
            Ok((index, id))
        })?;
        Ok(Self { endpoint: endpoint.clone(), port, id, remote, liveness: None, is_opening: true })
    }

    pub(super) fn place(&self) -> ConnectionPlace {
        ConnectionPlace { port: self.port, id: self.id }
    }

    /// Works on the connection's port, and has the driver look at the result.
    pub(super) fn with_port<T>(&self, work: impl FnOnce(&mut Port) -> T) -> T {
        let now = self.endpoint.now();
        self.endpoint.with(|state| {
            state.advance(now);
            let result = work(&mut state.ports[self.port]);
            state.settle(self.port, true);
            state.wake_driver();
            result
        })
    }

    pub(super) fn with_link<L: Link, T>(&self, work: impl FnOnce(&mut L) -> T) -> T {
        self.with_port(|port| work(port.link_as().expect("the medium was chosen at admission")))
    }

    pub(super) fn attach_shm(&self, meeting: Meeting) {
        match meeting.map_doorbell(|doorbell| self.endpoint.adopt(doorbell)) {
            Ok(meeting) => self.with_port(|port| {
                let link: &mut ShmLink = port.link_as().expect("it was chosen at admission");
                link.attach(self.id, meeting);
                let audience = link.audience(self.id);
                port.serving(self.id).into_iter().for_each(|it| it.peer.audience = audience);
            }),
            Err(error) => self.fail_to_attach(&error),
        }
    }

    pub(super) fn attach_tcp(&self, short: TcpStream, bulk: TcpStream) {
        self.endpoint.keep_alive(&short);
        match (self.endpoint.adopt(short), self.endpoint.adopt(bulk)) {
            (Ok(short), Ok(bulk)) => {
                self.with_link(|link: &mut TcpLink| link.attach(self.id, short, bulk));
            }
            (Err(error), _) | (_, Err(error)) => self.fail_to_attach(&error),
        }
    }

    pub(super) fn attach_pipes(&self, pipes: Pipes) {
        self.with_link(|link: &mut PipedLink| link.attach(self.id, pipes));
    }

    fn fail_to_attach(&self, error: &std::io::Error) {
        let cause = format!("the endpoint's runtime cannot watch the socket: {error}");
        self.with_port(|port| port.protocol.close(self.id, CloseReason::Link(cause)));
    }

    pub(super) fn create_queue_pairs(
        &self,
        route: &verbs::Route,
    ) -> Result<QueuePairAddress, String> {
        self.with_link(|link: &mut VerbsLink| link.create(self.id, route))
            .map_err(|e| e.to_string())
    }

    pub(super) async fn connect_queue_pairs(
        &self,
        peer: &[u8],
    ) -> Result<QueuePairAddress, String> {
        let peer = QueuePairAddress::decode(peer).map_err(|error| error.to_string())?;
        let joining = self.with_link(|link: &mut VerbsLink| link.begin_joining(self.id, &peer));
        let joining = joining.map_err(|error| error.to_string())?;
        let joined = tokio::task::spawn_blocking(|| joining.run()).await;
        let connected = joined.map_err(|error| error.to_string())?.and_then(|joined| {
            self.with_link(|link: &mut VerbsLink| link.end_joining(self.id, joined))
        });
        connected.map(|()| peer).map_err(|error| error.to_string())
    }

    /// Undertakes to supply what the peer's controller needs, or says why that cannot be done.
    pub(super) fn agree(&self, spec: &str, needs: u64) -> Result<(), String> {
        self.with_port(|port| {
            let notices = self.endpoint.agree(spec, needs, port.link.geometry().signals)?;
            port.protocol.set_notices(self.id, notices);
            Ok(())
        })
    }

    /// Has every packet encrypted. This must come before the link can carry any.
    pub(super) fn encrypt(&self, seal: Box<Seal>) {
        self.with_port(|port| {
            port.seals.insert(self.id, seal);
            port.protocol.set_encrypted(self.id);
        });
    }

    pub(super) fn watch(&mut self, socket: Stream) {
        socket.as_tcp().inspect(|socket| self.endpoint.keep_alive(socket));
        self.liveness = Some(socket);
    }

    pub(super) fn start_probing(&self, server_max_calls: u16) {
        self.with_port(|port| port.protocol.start_probing(self.id, server_max_calls));
    }

    pub(super) fn go_away(&self) {
        self.with_port(|port| port.protocol.go_away(self.id));
    }

    pub(super) fn has_calls(&self) -> bool {
        self.endpoint.with(|state| state.ports[self.port].protocol.live_call_count(self.id) > 0)
    }

    pub(super) fn is_quiet(&self) -> bool {
        let now = self.endpoint.now();
        self.endpoint.with(|state| state.ports[self.port].protocol.is_quiet(now, self.id))
    }

    /// Waits until the probes have crossed.
    pub(super) async fn ready(&mut self) -> Result<(), Arc<CloseReason>> {
        self.wait_for(|berth| match &berth.closed {
            _ if berth.is_ready => Some(Ok(())),
            reason => reason.clone().map(Err),
        })
        .await?;
        self.endpoint
            .with(|state| state.opening -= usize::from(std::mem::take(&mut self.is_opening)));
        Ok(())
    }

    pub(super) async fn closed(&mut self) -> Arc<CloseReason> {
        self.wait_for(|berth| berth.closed.clone()).await
    }

    /// `outcome` must have an answer once the connection has closed.
    async fn wait_for<T>(&mut self, outcome: impl Fn(&Berth) -> Option<T>) -> T {
        let place = self.place();
        let Self { endpoint, port, id, remote, liveness, .. } = self;
        let mut changed = poll_fn(|cx| {
            endpoint.with(|state| {
                let berth = state.ports[*port].berths.get_mut(*id);
                let berth = berth.expect("its owner has not left");
                berth.owner = Some(cx.waker().clone());
                outcome(berth).map_or(Poll::Pending, Poll::Ready)
            })
        });
        let Some(socket) = liveness else { return changed.await };
        let mut byte = [0];
        let cause = tokio::select! {
            biased;
            outcome = &mut changed => return outcome,
            read = socket.read(&mut byte) => match read {
                Ok(0) => "the peer closed the handshake's socket".into(),
                Ok(_) => "the peer wrote to the handshake's socket after the handshake".into(),
                // The data may take another path, so it is for pings to tell whether the peer lives.
                Err(error) if is_path_failure(&error) => {
                    *liveness = None;
                    endpoint.with(|state| state.ports[*port].protocol.watch_always(*id));
                    return changed.await;
                }
                Err(error) => format!("the handshake's socket failed: {error}"),
            },
        };
        endpoint.with(|state| {
            // The grace is for the calls under way. New ones must connect again.
            if let Some(remote) = *remote {
                state.remotes.forget_connection(remote, place);
            }
            state.wake_driver();
        });
        if let Ok(outcome) = tokio::time::timeout(FAREWELL_GRACE, &mut changed).await {
            return outcome;
        }
        endpoint.with(|state| {
            state.ports[*port].protocol.close(*id, CloseReason::Link(cause));
            state.settle(*port, true);
        });
        changed.await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let reason = match self.remote {
            Some(_) => "the client has stopped",
            None => "the server has stopped",
        };
        // It holds the server's services, which must not be dropped under the lock.
        let _serving = self.endpoint.with(|state| {
            state.ports[self.port].protocol.close(self.id, CloseReason::Done(reason));
            state.settle(self.port, true);
            state.opening -= usize::from(self.is_opening);
            match self.remote {
                Some(remote) => state.remotes.forget_connection(remote, self.place()),
                None => state.serving -= 1,
            }
            let port = &mut state.ports[self.port];
            let berth = port.berths.get_mut(self.id)?;
            berth.owner_has_left = true;
            let serving = berth.serving.take();
            port.forget_if_left(self.id);
            if state.driver.has_stopped() {
                port.retire_if_unowned();
            }
            state.wake_driver();
            serving
        });
    }
}
