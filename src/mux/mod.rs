//! The host multiplexer, which carries the connections of all a host's processes on one *trunk*
//! to each other host.
//!
//! | To follow | Start at |
//! |---|---|
//! | A process that attaches, or opens a session | `control`, and then `process` |
//! | How a trunk is made | `peering` |
//! | A packet | `switch`, and then `tcp` or the verbs link's `trunks` |
//! | Threads | `groups` |
//!
//! # Design
//!
//! The two processes shake hands as always. The server answers with a one-time ticket from its
//! multiplexer, which the client's multiplexer shows on the trunk. That opens a *session*, which
//! runs the whole protocol from end to end. Windows, grants, limits and cancellation therefore need
//! no code here, and a multiplexer never holds a whole message. Each pair of processes still costs
//! a few kilobytes of ordinary memory.
//!
//! - The NIC sends a short packet straight from the memory that its process shares with the
//!   multiplexer.
//! - An active session, which has received about 64 KiB within a second, gets a ring into which the
//!   NIC writes. Other packets are copied once. Devices without memory windows get no rings.
//! - The receiving multiplexer announces every packet with a descriptor. A process would otherwise
//!   poll a ring for each peer, and rely on the order in which a NIC's writes land.
//! - Packets that follow each other into one ring form a *run*. Only its last write causes a
//!   completion at the receiver, so each packet in a ring has its length in front.
//! - The receiving multiplexer asks for each chunk and attachment, and the other answers with a
//!   send. That needs no memory window, and gives no peer a key to read memory. What is on its way
//!   to a host is kept to 20 µs of the port, or 512 KiB if that is more.
//! - Over TCP, and with TLS, everything is copied, and attachments travel as chunks.
//!
//! # On the wire
//!
//! The server's address for `auto` is its multiplexer's port (2), a ticket (16), and the IP address
//! of its own end of the socket (16, in IPv6's form). That is all zeros in place of a loopback
//! address, unless the client is behind a proxy in the same namespace. The connection's packets are
//! then those of `protocol::wire`, with chunks of at most 64 KiB and no encryption. The handshake's
//! socket is closed once it is ready.
//!
//! - A process and its multiplexer, for requests: a Unix socket for each, with the handshake's
//!   preamble before each message (`src/connect/sessions/control.rs`).
//! - A process and its multiplexer, for packets and loans: descriptors of 24 bytes, in the rings of
//!   a shared segment (`src/link/shm/segment.rs`).
//! - Two multiplexers, for making a trunk: one `Greeting` each way, behind the same preamble
//!   (`src/mux/peering.rs`).
//! - Two multiplexers, for a short packet: a tag (4) and a payload. Tag 0 holds frames
//!   (`src/mux/switch/frame.rs`), and any other is the receiver's number for a session, plus one.
//! - Two multiplexers, for a bulk packet: the answer to the oldest `Pull` or `Read` frame that has
//!   none yet. It is empty if there is nothing to send.
//!
//! On `rdma` the tag is the immediate data of a send. A send without any is a heartbeat. A write
//! into a session's ring holds a length (4) and a payload. The last write of a run has immediate
//! data: the tag in the low 27 bits, and above them the number of writes before it in the run.
//!
//! On `tcp` each packet follows its length (4) and its tag. On an encrypted trunk that tag is 0, and
//! the payload is two zeros, the real tag and the real payload, sealed as a short packet is, under
//! the lane's own key.

mod control;
mod groups;
mod peering;
mod poller;
mod process;
mod socket;
mod stats;
pub(crate) mod switch;
mod tcp;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::control::Control;
use self::groups::{Groups, MAX_THREADS};
use self::peering::Peering;
use self::socket::Socket;
pub use self::stats::MultiplexerStats;
use self::switch::Shared;
use crate::connect::Address;
use crate::connect::sessions::{self, control::Ask};
use crate::connect::tls::{ClientSecurity, ServerSecurity};
use crate::error::explain;
use crate::link::Listener;
use crate::link::verbs::trunks::threads_within_memlock;
use crate::{EndpointBuilder, Error, ErrorKind, LinkKind, settings};

/// By default it may take one core in this many.
const CORES_PER_THREAD: usize = 8;

/// Lets all the processes of a host share one connection to each other host, so that a NIC's
/// queue pairs follow the number of hosts. `weir mux` runs one.
///
/// A process uses it by [`EndpointBuilder::multiplexer`], or by naming its socket in `WEIR_MUX`.
///
/// ```no_run
/// # async fn example() -> Result<(), weir_rpc::Error> {
/// weir_rpc::Multiplexer::builder("/run/weir/mux.sock").bind("0.0.0.0:7471").await?.serve().await
/// # }
/// ```
///
/// # Pinned memory
///
/// - Each possible thread pins 14 MiB, for up to 2,000 trunks. With less than 32 MiB of `memlock`
///   it pins 2 MiB, for 120.
/// - A trunk pins 24 KiB on `mlx5`, until it has had no connection for 60 s.
/// - An active process pins, for each possible thread, 304 KiB for packets and 1 MiB each way for
///   chunks. An active connection pins a ring of 192 KiB, up to 64 for each process and thread.
///   `pinned-bytes` caps both, at 256 MiB by default.
/// - Attachments are pinned up to `attachment-pinned-bytes`.
///
/// The memory of processes, connections and attachments is unpinned after 2 s without use.
///
/// # Limits
///
/// For a stalled process, the multiplexer keeps 32 packets of each connection and 176 MiB in all.
/// Beyond that it ends the connection. It refuses more than 131,072 connections of one endpoint, or
/// that endpoint's `max_connections`, and more than 2,048 shared memory segments or open requests
/// of one process.
///
/// Behind a proxy, a trunk goes to the server's own address, or else to the one that was called. If
/// neither answers in 1 s, the connection does without the multiplexers.
pub struct Multiplexer {
    socket: Socket,
    listener: Listener,
    local_addr: SocketAddr,
    peering: Arc<Peering>,
    control: Control,
}

impl Multiplexer {
    /// Starts a multiplexer that processes will find at the Unix socket `path`.
    pub fn builder(path: impl Into<PathBuf>) -> MultiplexerBuilder {
        let (link, endpoint, threads, guests, calling, serving) = Default::default();
        MultiplexerBuilder { path: path.into(), link, endpoint, threads, guests, calling, serving }
    }

    /// Asks the multiplexer at `path` what it holds. Only its own user and root may.
    pub async fn stats_of(path: impl AsRef<Path>) -> Result<MultiplexerStats, Error> {
        let answer = sessions::ask(path.as_ref(), Ask::Report(())).await;
        let (_, response) = answer.map_err(|cause| Error::new(ErrorKind::Unreachable, cause))?;
        MultiplexerStats::decode(&response.report)
            .map_err(|error| Error::new(ErrorKind::Refused, error))
    }

    /// The address that other hosts' multiplexers connect to. They learn its port from servers.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Serves for ever. Dropping the future ends every connection that passes through it.
    pub async fn serve(self) -> Result<(), Error> {
        let Self { socket, listener, peering, control, .. } = self;
        let groups = scopeguard::guard(peering.groups.clone(), |groups| groups.stop());
        tokio::select! {
            never = control.run(&socket.listener) => match never {},
            never = peering.listen(listener) => match never {},
            () = groups.panicked() => panic!("one of the multiplexer's threads has panicked"),
        }
    }
}

impl fmt::Debug for Multiplexer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Multiplexer").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}

/// Configures a [`Multiplexer`].
#[derive(Clone)]
#[must_use]
pub struct MultiplexerBuilder {
    path: PathBuf,
    link: LinkKind,
    endpoint: EndpointBuilder,
    threads: Option<usize>,
    guests: HashSet<u32>,
    calling: ClientSecurity,
    serving: ServerSecurity,
}

impl fmt::Debug for MultiplexerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MultiplexerBuilder").field("path", &self.path).finish_non_exhaustive()
    }
}

impl MultiplexerBuilder {
    /// Requires `rdma` or `tcp` between multiplexers. The default takes the first that works, and has
    /// two processes of one host use `shm`.
    pub fn link(mut self, link: LinkKind) -> Self {
        self.link = link;
        self
    }

    /// Sets the device, the wait mode, the caps on pinned memory and the limits on connections.
    /// Congestion control and the limits on calls are each process's own.
    pub fn endpoint(mut self, settings: EndpointBuilder) -> Self {
        self.endpoint = settings;
        self
    }

    /// Limits its threads, from 1 to 8. They start as the load needs them. The default is one for every
    /// 8 cores, and no more than one for every 32 MiB of `memlock`.
    pub fn threads(mut self, most: usize) -> Self {
        self.threads = Some(most);
        self
    }

    /// Lets this user's processes attach. Those of the multiplexer's own user and root always may.
    pub fn allow_user(mut self, user_id: u32) -> Self {
        self.guests.insert(user_id);
        self
    }

    /// Runs TLS with other multiplexers, and encrypts every trunk: as `client` on those that it
    /// opens, and as `server` on the rest. Processes that use TLS refuse a trunk without it.
    ///
    /// Multiplexers are called by IP address, so their certificates must name that, or else
    /// `client` must have a [`domain_name`](crate::ClientTlsConfig::domain_name).
    #[cfg(feature = "tls")]
    pub fn tls_config(
        mut self,
        client: crate::ClientTlsConfig,
        server: crate::ServerTlsConfig,
    ) -> Result<Self, Error> {
        (self.calling, self.serving) =
            (ClientSecurity::new(&client, None)?, ServerSecurity::new(&server)?);
        Ok(self)
    }

    /// Binds the Unix socket, and the TCP port for other hosts' multiplexers. That must be
    /// reachable at every IP address by which clients, or their proxies, reach this host's servers.
    pub async fn bind(self, address: impl fmt::Display) -> Result<Multiplexer, Error> {
        let Self {
            path,
            link,
            endpoint: EndpointBuilder(config),
            threads,
            guests,
            calling,
            serving,
        } = self;
        let address = Address::parse_own(&address.to_string(), &serving)?;
        address.require_tcp("a multiplexer")?;
        settings::check(&config)?;
        config.check().map_err(Error::config)?;
        let link = config.link_for(link);
        if !matches!(link, LinkKind::Auto | LinkKind::Rdma | LinkKind::Tcp) {
            return Err(Error::config(format!(
                "multiplexers connect over rdma or tcp, not {link}"
            )));
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let usual = (cores / CORES_PER_THREAD).min(threads_within_memlock()).clamp(1, MAX_THREADS);
        let threads =
            Some(threads.unwrap_or(usual)).filter(|most| (1..=MAX_THREADS).contains(most));
        let threads = threads
            .ok_or_else(|| Error::config(format!("threads must be from 1 to {MAX_THREADS}")))?;
        let socket = Socket::bind(&path).map_err(|error| {
            Error::new(ErrorKind::Bind, format!("cannot listen on {path:?}: {}", explain(&error)))
        })?;
        let listener = address.listen(&config.host).await?;
        let local_addr =
            listener.local_addr().map_err(|error| Error::new(ErrorKind::Bind, error))?;
        let (tickets, window) = Default::default();
        let shared = Shared { tickets, window, idle_timeout: config.idle_timeout };
        let (tickets, groups) = (shared.tickets.clone(), Groups::new(shared, config.wait, threads));
        let peering = Peering::new(groups, (link, config), (calling, serving));
        if link == LinkKind::Rdma {
            peering.route(local_addr.ip(), None).map_err(|cause| {
                Error::new(ErrorKind::LinkUnavailable, format!("cannot serve over rdma: {cause}"))
            })?;
        }
        let control = Control::new(peering.clone(), tickets, local_addr.port(), guests);
        Ok(Multiplexer { socket, listener, local_addr, peering, control })
    }
}
