//! The client's side of the handshake. Each link is tried on a socket of its own.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::address::Address;
use super::choice::LinkChoice;
use super::connection::Connection;
use super::custom;
use super::endpoint::Endpoint;
use super::handshake::{self, Answer, HandshakeError, Hello, STEP_TIMEOUT, step};
use super::medium::Medium;
use super::tunnel::{self, Session};
use crate::congestion::PeerGroup;
use crate::connect::tls::{Alpn, Socket};
#[cfg(feature = "fault-injection")]
use crate::link::network;
use crate::link::shm::blocks::Audience;
use crate::link::{LinkKind, Stream, shm, verbs};
use crate::protocol::Role;
use crate::text::printable;
use crate::{Error, ErrorKind};

/// How long the probes have to cross before the data path is taken for dead.
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);

/// Why one link did not work out.
enum DialError {
    /// Another link may.
    Link(String),
    /// None will.
    Fatal(ErrorKind, String),
    /// None of Weir's own will, because the server speaks HTTP.
    Http(String),
}

impl From<String> for DialError {
    fn from(cause: String) -> Self {
        Self::Link(cause)
    }
}

fn unavailable(cause: String) -> DialError {
    DialError::Fatal(ErrorKind::LinkUnavailable, cause)
}

fn unreachable(cause: impl Display) -> DialError {
    DialError::Fatal(ErrorKind::Unreachable, cause.to_string())
}

/// An error of the handshake's socket, on which TLS reports its refusals as invalid data.
fn broken(error: io::Error) -> DialError {
    match error.kind() {
        io::ErrorKind::InvalidData => DialError::Fatal(ErrorKind::Refused, error.to_string()),
        _ => unreachable(error),
    }
}

/// A server as one endpoint calls it.
pub(super) struct Target {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) address: Address,
    /// Has each end count all the connections between the two as one peer.
    pub(super) group: (u64, PeerGroup),
}

/// Connects one of the endpoint's workers to the server. `passed_over` says why no other link is
/// wanted, if the user has not named this one.
pub(super) async fn dial(
    target: &Target,
    worker: usize,
    wanted: LinkKind,
    passed_over: Vec<String>,
) -> Result<(Connection, LinkChoice), Error> {
    let Target { endpoint, address, .. } = target;
    let fail = |kind, cause| Error::new(kind, format!("cannot connect to {address}: {cause}"));
    address.security.check().map_err(|error| fail(error.kind(), error.to_string()))?;
    let is_simulated = endpoint.config().host.is_simulated();
    if is_simulated && !matches!(wanted, LinkKind::Auto | LinkKind::Memory | LinkKind::Grpc) {
        let cause = format!("a simulated host has no {wanted} link");
        return Err(fail(ErrorKind::InvalidConfig, cause));
    }
    // Among these, `Auto` leaves the link to the multiplexers.
    let is_multiplexed = endpoint.config().multiplexer.is_some();
    let mut candidates: &[_] = match wanted {
        LinkKind::Auto if is_simulated => &[LinkKind::Memory],
        LinkKind::Auto if is_multiplexed => {
            &[LinkKind::Auto, LinkKind::Shm, LinkKind::Rdma, LinkKind::Tcp]
        }
        LinkKind::Auto => &[LinkKind::Shm, LinkKind::Rdma, LinkKind::Tcp],
        LinkKind::Rdma | LinkKind::Tcp if is_multiplexed => &[LinkKind::Auto, wanted],
        _ => &[wanted],
    };
    let mut dialer = Dialer {
        target,
        worker,
        wanted,
        trunk: None,
        socket: None,
        passed_over,
        is_encrypted: false,
    };
    while let Some(&link) = candidates.split_off_first() {
        match dialer.try_link(link).await {
            Ok(connection) => {
                let choice = dialer.trunk.take().unwrap_or_else(|| dialer.direct_choice(link));
                let LinkChoice { kind, reason, is_encrypted: encrypted, .. } = &choice;
                let link = kind.unwrap_or_default();
                tracing::info!(%address, %link, reason, encrypted, "connected");
                return Ok((connection, choice));
            }
            Err(DialError::Link(cause)) => {
                let name = if link == LinkKind::Auto { "multiplexer" } else { link.name() };
                dialer.passed_over.push(format!("no {name}: {cause}"));
            }
            Err(DialError::Http(cause)) if dialer.may_fall_back() => {
                (candidates, dialer.passed_over) = (&[LinkKind::Grpc], vec![cause]);
            }
            Err(DialError::Http(cause)) => return Err(fail(ErrorKind::Refused, cause)),
            Err(DialError::Fatal(kind, cause)) => return Err(fail(kind, cause)),
        }
    }
    Err(fail(ErrorKind::LinkUnavailable, dialer.reason()))
}

struct Dialer<'a> {
    target: &'a Target,
    worker: usize,
    wanted: LinkKind,
    /// What the multiplexers have chosen, once the connection passes through them.
    trunk: Option<LinkChoice>,
    /// A socket on which nothing has been said yet.
    socket: Option<Stream>,
    passed_over: Vec<String>,
    /// What the latest answer has settled.
    is_encrypted: bool,
}

impl Dialer<'_> {
    fn reason(&self) -> String {
        match &self.passed_over[..] {
            [] if self.target.endpoint.config().host.is_simulated() => {
                "the network is simulated".into()
            }
            [] if self.wanted == LinkKind::Auto => "both ends are on this host".into(),
            [] => "asked for by name".into(),
            causes => causes.join("; "),
        }
    }

    fn direct_choice(&self, link: LinkKind) -> LinkChoice {
        let (reason, is_encrypted) = (self.reason(), self.is_encrypted);
        LinkChoice { kind: Some(link), reason, is_encrypted, is_multiplexed: false }
    }

    fn may_fall_back(&self) -> bool {
        cfg!(feature = "grpc") && self.wanted == LinkKind::Auto
    }

    async fn open_socket(&self, resolved: Option<SocketAddr>) -> Result<Stream, DialError> {
        let Address { host, port, .. } = &self.target.address;
        let opening = self.target.endpoint.config().host.connect(host, *port, resolved);
        step("the TCP connection", opening).await.map_err(unreachable)
    }

    async fn try_link(&mut self, link: LinkKind) -> Result<Connection, DialError> {
        let socket = match self.socket.take() {
            Some(socket) => socket,
            None => self.open_socket(self.target.address.resolved).await?,
        };
        let local = socket.local_addr().map_err(unreachable)?;
        let server = socket.peer_addr().map_err(unreachable)?;
        self.socket = Some(socket);
        let mut connection = match link {
            LinkKind::Shm => self.try_shm(local, server).await,
            LinkKind::Rdma => self.try_rdma(local).await,
            LinkKind::Auto => self.try_multiplexer(server).await,
            LinkKind::Tcp => self.try_tcp(server).await,
            LinkKind::Grpc => self.try_grpc().await,
            LinkKind::Memory => self.try_memory(server).await,
            LinkKind::Custom(name) => self.try_custom(name).await,
        }?;
        connection.set_on_this_host(server.ip() == local.ip() || server.ip().is_loopback());
        Ok(connection)
    }

    fn admit(&self, medium: Medium<'_>) -> Result<Connection, String> {
        let Target { endpoint, address, .. } = self.target;
        Connection::admit((endpoint, self.worker), medium, Role::Client, address.to_string())
    }

    /// Runs TLS on a new socket, if the channel has it.
    async fn secure(&self, socket: Stream, offers: &[Alpn]) -> Result<Socket, DialError> {
        let Address { host, security, .. } = &self.target.address;
        match timeout(STEP_TIMEOUT, security.connect(socket, host, offers)).await {
            Ok(secured) => secured.map_err(broken),
            Err(_) => Err(unreachable(format!("no answer to TLS in {STEP_TIMEOUT:?}"))),
        }
    }

    async fn propose(
        &mut self,
        connection: &Connection,
        link: LinkKind,
        address: Vec<u8>,
    ) -> Result<(Socket, Answer), DialError> {
        let socket = self.socket.take().expect("`try_link` has opened one");
        let offers = &[Alpn::WEIR, Alpn::HTTP2][..if self.may_fall_back() { 2 } else { 1 }];
        let mut socket = self.secure(socket, offers).await?;
        if socket.has_agreed_on(Alpn::HTTP2) {
            return Err(DialError::Http(
                "the server speaks HTTP/2 inside TLS, and not Weir".into(),
            ));
        }
        let hello = Hello {
            link: link.name().into(),
            address,
            features: self.target.address.security.features(link),
            congestion: handshake::shorten(&self.target.endpoint.config().congestion),
            needs: self.target.endpoint.controller().needs().bits(),
            reason: handshake::shorten(&self.reason()),
            group: if link == LinkKind::Rdma { self.target.group.0 } else { 0 },
            is_extra: self.worker > 0,
            ..Hello::default()
        };
        let exchange = async {
            handshake::write(&mut socket, &hello).await?;
            handshake::read::<Answer>(&mut socket).await
        };
        let answer = match timeout(STEP_TIMEOUT, exchange).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(HandshakeError::Io(error))) => return Err(broken(error)),
            Ok(Err(error @ HandshakeError::Closed)) => return Err(unreachable(error)),
            Ok(Err(error)) if error.is_http() => return Err(DialError::Http(error.to_string())),
            Ok(Err(error)) => return Err(DialError::Fatal(ErrorKind::Refused, error.to_string())),
            Err(_) => {
                return Err(unreachable(format!("no answer to the handshake in {STEP_TIMEOUT:?}")));
            }
        };
        if !answer.refusal.is_empty() {
            let cause = format!("the server refused: {}", printable(&answer.refusal));
            return Err(match answer.requires_tls {
                true => DialError::Fatal(ErrorKind::Refused, cause),
                false if link == LinkKind::Auto && answer.has_multiplexer => unavailable(cause),
                false => DialError::Link(cause),
            });
        }
        if answer.features & !hello.features != 0 || answer.max_calls == 0 {
            let cause = "the server's answer takes no calls, or has features that were not offered";
            return Err(DialError::Fatal(ErrorKind::Refused, cause.into()));
        }
        if link == LinkKind::Auto {
            // Congestion control and encryption are the multiplexers' business.
            return Ok((socket, answer));
        }
        connection.agree(&answer.congestion, answer.needs)?;
        let seal = socket.seal(answer.features)?;
        self.is_encrypted = seal.is_some();
        if let Some(seal) = seal {
            connection.encrypt(seal);
        }
        Ok((socket, answer))
    }

    /// Only a server that has no multiplexer is passed on to the links. Going round one that is
    /// down would leave a queue pair for every pair of processes.
    async fn try_multiplexer(&mut self, server: SocketAddr) -> Result<Connection, DialError> {
        let mut connection = self.admit(Medium::Multiplexer).map_err(unavailable)?;
        // The server takes the end of this socket for the end of the attempt.
        let (_socket, answer) = self.propose(&connection, LinkKind::Auto, Vec::new()).await?;
        let opening = tunnel::open(&connection, server.ip(), &answer.address);
        let session = opening.await.map_err(unavailable)?;
        let Session { link, is_encrypted, .. } = session;
        let needs_encryption = self.target.address.security.needs_encryption(link);
        session.carry(&connection, self.wanted, needs_encryption).map_err(unavailable)?;
        probe(&mut connection, &answer, STEP_TIMEOUT).await.map_err(unavailable)?;
        let reason = format!("through the multiplexer; {}", session.reason);
        self.trunk =
            Some(LinkChoice { kind: Some(link), reason, is_encrypted, is_multiplexed: true });
        Ok(connection)
    }

    async fn try_shm(
        &mut self,
        local: SocketAddr,
        server: SocketAddr,
    ) -> Result<Connection, DialError> {
        // The kernel gives a socket to one of this host's addresses that same address.
        let is_local = server.ip().to_canonical().is_loopback() || server.ip() == local.ip();
        if self.wanted == LinkKind::Auto && !is_local {
            return Err("the server is on another host".to_owned().into());
        }
        let mut connection = self.admit(Medium::Shm)?;
        let (socket, answer) = self.propose(&connection, LinkKind::Shm, Vec::new()).await?;
        let meeting = step("sharing memory", shm::accept(&answer.address)).await?;
        connection.attach_shm(meeting, Audience::new());
        connection.watch(socket.into_stream());
        probe(&mut connection, &answer, STEP_TIMEOUT).await?;
        Ok(connection)
    }

    async fn try_rdma(&mut self, local: SocketAddr) -> Result<Connection, DialError> {
        let options = &self.target.endpoint.config().verbs;
        let route = verbs::Route::select(options, local.ip()).map_err(|error| error.to_string())?;
        let mut connection = self.admit(Medium::Rdma(&route))?;
        connection.join_group(self.target.group.1.clone());
        let own = connection.create_queue_pairs(&route)?;
        let (socket, answer) = self.propose(&connection, LinkKind::Rdma, own.encode()).await?;
        let peer = connection.connect_queue_pairs(&answer.address).await?;
        connection.watch(socket.into_stream());
        probe(&mut connection, &answer, PROBE_TIMEOUT).await.map_err(|cause| {
            format!(
                "the handshake worked but the data path from {own} to {peer} does not ({cause}); \
                 check routes, MTUs and, on RoCE, that UDP port 4791 is open"
            )
        })?;
        Ok(connection)
    }

    async fn try_tcp(&mut self, server: SocketAddr) -> Result<Connection, DialError> {
        let mut connection = self.admit(Medium::Tcp)?;
        let (short, answer) = self.propose(&connection, LinkKind::Tcp, Vec::new()).await?;
        // The token is a secret, so this socket too starts with TLS.
        let bulk = self.open_socket(Some(server)).await?;
        let mut bulk = self.secure(bulk, &[Alpn::WEIR]).await?;
        let join = Hello { join: answer.address.clone(), ..Hello::default() };
        step("joining the bulk lane", handshake::write(&mut bulk, &join)).await?;
        connection.attach_tcp(short.into_stream().into_tcp()?, bulk.into_stream().into_tcp()?);
        probe(&mut connection, &answer, STEP_TIMEOUT).await?;
        Ok(connection)
    }

    async fn try_custom(&mut self, name: &'static str) -> Result<Connection, DialError> {
        let link = custom::find(name)
            .map_err(|cause| DialError::Fatal(ErrorKind::InvalidConfig, cause))?;
        let mut connection = self.admit(Medium::Piped(LinkKind::Custom(name), &link.shape))?;
        let (socket, answer) =
            self.propose(&connection, LinkKind::Custom(name), Vec::new()).await?;
        let (pipes, socket) = step("opening the lanes", link.open(socket, true)).await?;
        connection.attach_pipes(pipes);
        connection.watch(socket);
        probe(&mut connection, &answer, STEP_TIMEOUT).await?;
        Ok(connection)
    }

    #[cfg(feature = "grpc")]
    async fn try_grpc(&mut self) -> Result<Connection, DialError> {
        let socket = self.socket.take().expect("`try_link` has opened one");
        let socket = self.secure(socket, &[Alpn::HTTP2]).await?;
        self.is_encrypted = socket.is_encrypted();
        let Target { endpoint, address, .. } = self.target;
        let opening = super::gateway::fall_back(endpoint, address, socket);
        step("HTTP/2", opening).await.map_err(|cause| {
            self.passed_over.push(format!("no grpc: {}", printable(&cause)));
            DialError::Fatal(ErrorKind::Refused, self.reason())
        })
    }

    #[cfg(not(feature = "grpc"))]
    async fn try_grpc(&mut self) -> Result<Connection, DialError> {
        Err(needs_feature("grpc"))
    }

    #[cfg(feature = "fault-injection")]
    async fn try_memory(&mut self, server: SocketAddr) -> Result<Connection, DialError> {
        let process = self.target.endpoint.config().host.process()?;
        let mut connection = self.admit(Medium::Piped(LinkKind::Memory, &network::SHAPE))?;
        let (socket, answer) = self.propose(&connection, LinkKind::Memory, Vec::new()).await?;
        let lanes = step("opening the lanes", process.connect_lanes(server.ip(), &answer.address));
        connection.attach_pipes(lanes.await?);
        connection.watch(socket.into_stream());
        probe(&mut connection, &answer, STEP_TIMEOUT).await?;
        Ok(connection)
    }

    #[cfg(not(feature = "fault-injection"))]
    async fn try_memory(&mut self, _: SocketAddr) -> Result<Connection, DialError> {
        Err(needs_feature("fault-injection"))
    }
}

#[cfg(not(all(feature = "fault-injection", feature = "grpc")))]
fn needs_feature(name: &str) -> DialError {
    DialError::Fatal(ErrorKind::InvalidConfig, format!("that link needs weir-rpc's {name} feature"))
}

async fn probe(
    connection: &mut Connection,
    answer: &Answer,
    limit: Duration,
) -> Result<(), String> {
    connection.start_probing(u16::try_from(answer.max_calls).unwrap_or(u16::MAX));
    match timeout(limit, connection.ready()).await {
        Ok(outcome) => outcome.map_err(|reason| reason.to_string()),
        Err(_) => Err(format!("a full-sized packet did not cross both ways in {limit:?}")),
    }
}
