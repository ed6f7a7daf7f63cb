//! The host multiplexer, which carries the connections of all a host's processes on one *trunk*
//! to each other host.

mod desk;
mod hub;
mod relay;
mod socket;
mod stats;
mod switch;
#[cfg(test)]
mod tests;
mod trunk;

use std::collections::HashSet;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use self::desk::Desk;
use self::hub::Hub;
use self::socket::Socket;
pub use self::stats::MultiplexerStats;
use self::trunk::{Dialer, Door};
use crate::connect::tls::{ClientSecurity, ServerSecurity};
use crate::connect::tunnel::{self, control::Ask};
use crate::connect::{Acceptor, Address, Service, Shards};
use crate::error::explain;
use crate::link::Listener;
use crate::{EndpointBuilder, Error, ErrorKind, LinkKind};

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
pub struct Multiplexer {
    socket: Socket,
    listener: Listener,
    local_addr: SocketAddr,
    acceptor: Acceptor,
    desk: Desk,
}

impl Multiplexer {
    /// Starts a multiplexer that processes will find at the Unix socket `path`.
    pub fn builder(path: impl Into<PathBuf>) -> MultiplexerBuilder {
        let (link, endpoint, guests, calling, serving) = Default::default();
        MultiplexerBuilder { path: path.into(), link, endpoint, guests, calling, serving }
    }

    /// Asks the multiplexer at `path` what it holds. Only its own user and root may.
    pub async fn stats_of(path: impl AsRef<Path>) -> Result<MultiplexerStats, Error> {
        let answer = tunnel::ask(path.as_ref(), Ask::Report(())).await;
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
        let Self { socket, listener, acceptor, desk, .. } = self;
        let hub = desk.hub.clone();
        tokio::select! {
            never = hub.forward() => match never {},
            never = desk.run(&socket.listener) => match never {},
            () = acceptor.run(listener, std::future::pending(), Duration::ZERO) => Ok(()),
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
    /// Requires a link between multiplexers. The default takes the best that works.
    pub fn link(mut self, link: LinkKind) -> Self {
        self.link = link;
        self
    }

    /// Sets the device, controller, memory budget and the like for the whole host's traffic.
    pub fn endpoint(mut self, settings: EndpointBuilder) -> Self {
        self.endpoint = settings;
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
            (ClientSecurity::new(&client)?, ServerSecurity::new(&server)?);
        Ok(self)
    }

    /// Binds the Unix socket, and the TCP port for other hosts' multiplexers. That must be
    /// reachable at every IP address by which clients, or their proxies, reach this host's servers.
    pub async fn bind(self, address: impl fmt::Display) -> Result<Multiplexer, Error> {
        let Self { path, link, endpoint, guests, calling, serving } = self;
        let address = Address::parse_own(&address.to_string(), &serving)?;
        let endpoint = endpoint.for_trunks().build()?;
        let socket = Socket::bind(&path).map_err(|error| {
            Error::new(ErrorKind::Bind, format!("cannot listen on {path:?}: {}", explain(&error)))
        })?;
        let listener = address.listen(&endpoint.inner().config().host).await?;
        let local_addr =
            listener.local_addr().map_err(|error| Error::new(ErrorKind::Bind, error))?;
        let hub = Arc::new(Hub::new(endpoint.clone()));
        let shards = Shards::start(endpoint.inner().clone(), None)?;
        let door = Service { routes: Arc::new(Door::new(&hub)), timeout: None };
        let acceptor = Acceptor::new(shards, door, link, serving, local_addr.ip())?;
        #[cfg(feature = "grpc")]
        let acceptor = acceptor.answering_grpc(false);
        let desk = Desk {
            hub,
            port: local_addr.port(),
            dialer: Dialer { link, security: calling },
            guests,
            open_sockets: Default::default(),
        };
        Ok(Multiplexer { socket, listener, local_addr, acceptor, desk })
    }
}
