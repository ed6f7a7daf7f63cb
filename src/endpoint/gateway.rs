//! Gives each gRPC connection an ordinary one, to a second endpoint in this process.
//!
//! That endpoint, the *gateway*, stands in for the gRPC peer. A [`Translator`] turns its
//! calls into HTTP/2, and back.

use std::io::{self, Cursor};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use parking_lot::Mutex;
use rustix::net::sockopt::set_tcp_user_timeout;
use slotmap::Key;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf, ReadHalf};
use tokio::task::JoinSet;

use super::connection::{Connection, Medium, Purpose};
use super::handshake::{self, HTTP2_START, hang_up};
use super::place::{Place, RemoteId};
use super::route::Serving;
use super::translator::{GrpcClient, NewTranslator, Translator};
use super::{Address, Call, Config, Endpoint, LinkKind, LocalEndpoint, Peer, Wait};
use crate::congestion::{Path, Rate, Signals};
use crate::link::Geometry;
use crate::link::pipe::{Pipe, Pipes};
use crate::link::piped::Shape;
use crate::protocol::{Item, MethodName};
use crate::stats::OTHER_METHODS;
use crate::tls::Socket;

static SHAPE: Shape = Shape {
    geometry: || Geometry {
        path: Path::new(Rate::from_gbps(400.0), Duration::from_micros(50), 8192),
        signals: Signals::LIVE,
        bulk_slot_bytes: 64 << 10,
        connection_slots: [128, 16],
        batch_frames: 32,
    },
    pool_slots: [u32::MAX; 2],
};

pub(super) struct Gateway {
    endpoint: Arc<Endpoint>,
    translator: Box<dyn Translator>,
}

impl Endpoint {
    /// Lets it, and the shards that it gets from now on, have gRPC peers.
    pub(crate) fn translate_with(&self, new_translator: NewTranslator) {
        self.new_translator.get_or_init(|| new_translator);
    }

    /// It starts with the first gRPC connection, and ends with this endpoint.
    fn gateway(&self) -> Result<&Gateway, String> {
        let new_translator = self.new_translator.get().ok_or("this endpoint has no gRPC peers")?;
        let gateway = self.gateway.get_or_init(|| {
            let _runtime = self.runtime.enter();
            // This endpoint enforces the limits on connections, and does the pacing.
            let mut limits = self.config.limits;
            limits.keepalive.interval = None;
            let config = Config {
                congestion: "none".into(),
                wait: Wait::Event,
                max_connections: usize::MAX,
                limits,
                host: self.config.host.clone(),
                ..Config::built_in()
            };
            let endpoint = LocalEndpoint::start(config).map_err(|error| error.to_string())?.0;
            Ok(Gateway { endpoint, translator: new_translator(&limits) })
        });
        gateway.as_ref().map_err(String::clone)
    }

    /// Leaves keepalive to the kernel, since gRPC servers disconnect clients that ping often.
    fn watch_over(&self, socket: &Socket) {
        let keepalive = self.config.limits.keepalive;
        let (Some(socket), Some(interval)) = (socket.stream().as_tcp(), keepalive.interval) else {
            return;
        };
        self.keep_alive(socket);
        // The kernel's probes stop while data waits to be acknowledged, and this covers that time.
        let limit = interval.saturating_add(keepalive.timeout).saturating_mul(2).as_millis();
        let _ = set_tcp_user_timeout(socket, limit.min(i32::MAX as u128) as u32);
    }
}

struct Direct(UnboundedSender<Vec<u8>>, UnboundedReceiver<Vec<u8>>);

impl Pipe for Direct {
    /// Both ends are this process's own, so quota bounds what it holds.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn send(&mut self, packet: Vec<u8>) {
        let _ = self.0.unbounded_send(packet);
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
        let ended =
            || io::Error::new(io::ErrorKind::UnexpectedEof, "the gRPC connection has ended");
        self.1.poll_next_unpin(cx).map(|packet| packet.ok_or_else(ended))
    }
}

fn pipe() -> Pipes {
    let ((to_server, from_client), (to_client, from_server)) =
        (mpsc::unbounded(), mpsc::unbounded());
    [Box::new(Direct(to_server, from_server)), Box::new(Direct(to_client, from_client))]
}

fn admit(endpoint: &Arc<Endpoint>, purpose: Purpose) -> Result<Connection, String> {
    Connection::admit(endpoint, Medium::Piped(&SHAPE), purpose)
}

/// Does what a handshake would.
async fn join(client: &mut Connection, server: &mut Connection) -> Result<(), String> {
    for (own, peer) in [(&*client, &server.endpoint), (&*server, &client.endpoint)] {
        own.agree(&peer.config.congestion, peer.controller.needs().bits())?;
    }
    let ([client_short, server_short], [client_bulk, server_bulk]) = (pipe(), pipe());
    client.attach_pipes([client_short, client_bulk]);
    server.attach_pipes([server_short, server_bulk]);
    client.start_probing(server.endpoint.config.limits.max_calls);
    client.ready().await.and(server.ready().await).map_err(|reason| reason.to_string())
}

/// Both ends of the connection on which a gRPC client's calls reach a server.
pub(crate) struct Entrance {
    calling: Connection,
    _serving: Connection,
}

impl Entrance {
    /// Starts a call with its first items, unless the connection is closing.
    pub(crate) fn start(
        &self,
        method: &MethodName,
        timeout: Option<Duration>,
        items: [Option<Item>; 2],
    ) -> Option<Call> {
        let Connection { endpoint, port, id, .. } = &self.calling;
        let now = endpoint.now();
        let (place, row) = endpoint.with(|state| {
            let (now, protocol) = (state.advance(now), &mut state.ports[*port].protocol);
            if !protocol.accepts_calls(*id) {
                return None;
            }
            let key = protocol.start_call(*id, method.clone(), timeout.map(|left| now + left));
            items.into_iter().flatten().for_each(|item| protocol.write(now, key, item));
            let place = Place { port: *port, key };
            state.settle_call(place);
            Some((place, state.client_stats.row(OTHER_METHODS)))
        })?;
        Some(Call::outgoing(endpoint.clone(), place, row, now))
    }
}

/// A gRPC client that has been let in.
pub(super) struct Visitor {
    client: Box<dyn GrpcClient>,
    reader: SharedReader,
    entrance: Entrance,
}

/// Outlives the HTTP/2 connection, which does not give its socket back.
#[derive(Clone)]
struct SharedReader(Arc<Mutex<ReadHalf<Socket>>>);

impl AsyncRead for SharedReader {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(cx, into)
    }
}

impl Visitor {
    /// [`HTTP2_START`] has been read from the socket.
    pub(super) async fn admit(
        endpoint: &Arc<Endpoint>,
        mut socket: Socket,
        serving: Serving,
    ) -> Result<Box<Self>, String> {
        let mut serving = match admit(endpoint, Purpose::Serving(serving)) {
            Ok(serving) => serving,
            Err(cause) => {
                let _ = socket.write_all(&handshake::notice(HTTP2_START, &cause)).await;
                hang_up(socket).await;
                return Err(cause);
            }
        };
        endpoint.watch_over(&socket);
        let gateway = endpoint.gateway()?;
        // No channel has this connection.
        let mut calling = admit(&gateway.endpoint, Purpose::Calling { remote: RemoteId::null() })?;
        join(&mut calling, &mut serving).await?;
        let (reader, writer) = tokio::io::split(socket);
        let reader = SharedReader(Arc::new(Mutex::new(reader)));
        let socket = tokio::io::join(Cursor::new(HTTP2_START).chain(reader.clone()), writer);
        Ok(Box::new(Self {
            client: gateway.translator.accept(Box::new(socket)).await?,
            reader,
            entrance: Entrance { calling, _serving: serving },
        }))
    }

    /// Serves until the client leaves, or until `draining` and the end of its calls.
    pub(super) async fn serve(
        self: Box<Self>,
        draining: impl Future<Output = ()> + Send + 'static,
    ) {
        // A task of its own puts the work on the connection's shard.
        let (mut task, runtime) = (JoinSet::new(), self.entrance.calling.endpoint.runtime.clone());
        let serving = async move {
            self.client.serve(&self.entrance, Box::pin(draining)).await;
            drop(self.entrance);
            // The client sends window updates while it reads the last reply.
            hang_up(tokio::io::join(self.reader, tokio::io::sink())).await;
        };
        task.spawn_on(serving, &runtime);
        task.join_next().await;
    }
}

/// Makes a connection whose calls go to the gRPC server at the other end of `socket`.
pub(super) async fn fall_back(
    endpoint: &Arc<Endpoint>,
    purpose: Purpose,
    address: &Address,
    socket: Socket,
) -> Result<Connection, String> {
    let mut calling = admit(endpoint, purpose)?;
    let gateway = endpoint.gateway()?;
    let origin = format!("{}://{address}", if socket.is_encrypted() { "https" } else { "http" });
    let peer = peer_of(&socket)?;
    endpoint.watch_over(&socket);
    let mut upstream = gateway.translator.connect(Box::new(socket), origin).await?;
    let routes = upstream.routes();
    let mut serving = admit(&gateway.endpoint, Purpose::Serving(Serving::new(routes, peer, None)))?;
    join(&mut calling, &mut serving).await?;
    endpoint.runtime.spawn(async move {
        tokio::select! {
            biased;
            _ = serving.closed() => return,
            () = upstream.run_while_open() => serving.go_away(),
        }
        tokio::select! {
            biased;
            _ = serving.closed() => {}
            () = upstream.run_out() => {}
        }
    });
    Ok(calling)
}

pub(super) fn peer_of(socket: &Socket) -> Result<Peer, String> {
    Ok(Peer {
        remote_addr: socket.stream().peer_addr().map_err(|error| error.to_string())?,
        local_addr: socket.stream().local_addr().map_err(|error| error.to_string())?,
        link: LinkKind::Grpc,
        is_encrypted: socket.is_encrypted(),
        identity: socket.identity(),
        audience: Default::default(),
    })
}
