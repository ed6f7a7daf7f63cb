//! The client's handle on its servers.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::attachments::AttachmentBuffer;
use super::attempt::Picked;
use super::balance::Balancer;
use super::destination::Destination;
use super::method_set::MethodSet;
use super::options::{EndpointChoice, endpoint_setters};
use crate::endpoint::{Address, Patience};
use crate::{Error, LinkChoice, LinkKind, Stats};

/// A cheap handle for calling a server, or [several](Self::balance_list). Give it to a tonic
/// client, or to a native one.
///
/// A runtime's channels to one address share one connection, so there is no need to pool them.
/// When the connection is lost, calls that were never sent are retried, the others fail unless they
/// are [idempotent](ChannelBuilder::idempotent), and the next call connects again.
///
/// ```
/// use std::time::Duration;
/// use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let builder = weir_rpc::Channel::builder("storage-7:50051").timeout(Duration::from_secs(1));
/// HealthClient::new(builder.connect().await?).check(HealthCheckRequest::default()).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Channel(Target);

#[derive(Clone)]
enum Target {
    One(Arc<Destination>),
    Several(Arc<Balancer>),
}

/// Configures a [`Channel`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ChannelBuilder {
    pub(super) address: Result<Address, Error>,
    pub(super) link: LinkKind,
    pub(super) timeout: Option<Duration>,
    pub(super) connect_timeout: Option<Duration>,
    pub(super) waits_for_ready: bool,
    pub(super) idempotent: MethodSet,
    pub(super) max_retries: u32,
    pub(super) endpoint: EndpointChoice,
}

impl ChannelBuilder {
    /// Requires a link. The default, [`LinkKind::Auto`], takes the best that works. With the
    /// `grpc` feature that is ordinary gRPC if the server does not speak Weir.
    ///
    /// `Auto` gives way to the endpoint's link, which an [operator](crate::settings) can set.
    pub fn link(mut self, link: LinkKind) -> Self {
        self.link = link;
        self
    }

    /// Gives every call a deadline, which covers connecting and the whole of any stream.
    /// A request's own timeout applies if it is shorter.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Limits the wait for a connection. Without it, each step of connecting has 20 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout);
        self
    }

    /// Has calls, and [`connect`](Self::connect), wait while the server cannot be reached, up to
    /// their deadline and the `connect_timeout`. By default they fail fast, with `Unavailable`.
    pub fn wait_for_ready(mut self, waits: bool) -> Self {
        self.waits_for_ready = waits;
        self
    }

    /// Marks methods as safe to run more than once, so that a call is retried even if it may have
    /// run. Each is `/package.Service/Method`, or `/package.Service/*` for all of a service's.
    pub fn idempotent(mut self, methods: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.idempotent.add(methods);
        self
    }

    /// Limits how often one call is sent again after its connection has failed. The default is 3.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.max_retries = retries;
        self
    }

    /// Requires TLS, whatever the address's scheme, and so encrypts every packet on every link.
    /// Fails if a certificate or a key cannot be used.
    ///
    /// Channels share a connection only if these settings are the same.
    #[cfg(feature = "tls")]
    pub fn tls_config(mut self, tls_config: crate::ClientTlsConfig) -> Result<Self, Error> {
        let security = crate::tls::ClientSecurity::new(&tls_config)?;
        self.address = self.address.map(|address| Address { security, ..address });
        Ok(self)
    }

    endpoint_setters!();

    /// Connects, unless the endpoint already has a connection to this server.
    pub async fn connect(&self) -> Result<Channel, Error> {
        let channel = self.connect_lazy();
        channel.connect(Patience::Insist, &Mutex::default()).await?;
        Ok(channel)
    }

    /// Leaves connecting to the first call, which also reports any mistake in the settings.
    pub fn connect_lazy(&self) -> Channel {
        Channel(Target::One(Arc::new(Destination::new(self.clone()))))
    }

    /// The address, if there is no mistake in the settings.
    pub(super) fn check(&self) -> Result<&Address, Error> {
        self.idempotent.check("idempotent")?;
        self.address.as_ref().map_err(Error::clone)
    }

    pub(super) fn address_text(&self) -> String {
        self.address.as_ref().map_or_else(Error::to_string, Address::to_string)
    }
}

impl Channel {
    /// Starts a channel to `host:port`, `[::1]:port` or `http(s)://host:port`, given as a string,
    /// a `Uri` or a `SocketAddr`. A bad address is reported on connecting.
    pub fn builder(address: impl fmt::Display) -> ChannelBuilder {
        ChannelBuilder {
            address: Address::parse(&address.to_string()),
            link: LinkKind::Auto,
            timeout: None,
            connect_timeout: None,
            waits_for_ready: false,
            idempotent: MethodSet::default(),
            max_retries: 3,
            endpoint: EndpointChoice::default(),
        }
    }

    /// [`builder`](Self::builder), by the name that tonic has for it.
    pub fn from_static(address: &'static str) -> ChannelBuilder {
        Self::builder(address)
    }

    /// Like [`builder`](Self::builder), but reports a bad address at once.
    pub fn from_shared(address: impl fmt::Display) -> Result<ChannelBuilder, Error> {
        let builder = Self::builder(address);
        builder.address.clone().map(|_| builder)
    }

    pub(super) fn balanced(balancer: Balancer) -> Self {
        Self(Target::Several(Arc::new(balancer)))
    }

    /// Which link the connection took, and why. Of several servers, this tells of one that is
    /// reached by gRPC or else over TCP if any is, so that no fallback is hidden.
    pub fn link(&self) -> LinkChoice {
        let links = self.servers().into_iter().map(|server| server.link());
        let rank = |link: &LinkChoice| {
            link.kind().map(|kind| (kind == LinkKind::Grpc, kind == LinkKind::Tcp))
        };
        links.max_by_key(rank).unwrap_or_else(LinkChoice::unconnected)
    }

    /// Each server's address, with the link of its latest connection.
    pub fn links(&self) -> Vec<(String, LinkChoice)> {
        self.servers()
            .iter()
            .map(|server| (server.settings.address_text(), server.link()))
            .collect()
    }

    /// The statistics of the channel's endpoint. They are empty until the channel is first used.
    pub fn stats(&self) -> Stats {
        self.servers().iter().find_map(|server| server.stats()).unwrap_or_default()
    }

    /// `len` zeros for an attachment to this channel's server.
    ///
    /// Over `shm` the server may be able to read it from the start, so put nothing else in it.
    pub fn attachment_buffer(&self, len: usize) -> AttachmentBuffer {
        let audience = match &self.0 {
            Target::One(server) => server.remote().map(|remote| remote.audience()),
            Target::Several(_) => None,
        };
        AttachmentBuffer::for_audience(len, audience.unwrap_or_default())
    }

    pub(super) fn servers(&self) -> Vec<Arc<Destination>> {
        match &self.0 {
            Target::One(server) => vec![server.clone()],
            Target::Several(balancer) => balancer.servers(),
        }
    }

    /// The server for a new call. A channel's only one may have no connection.
    #[inline]
    pub(super) fn pick(&self) -> Option<Picked<'_>> {
        match &self.0 {
            Target::One(server) => Some(Cow::Borrowed(server)),
            Target::Several(balancer) => balancer.pick().map(Cow::Owned),
        }
    }

    /// The timeout of a call that has no server yet.
    pub(super) fn timeout(&self) -> Option<Duration> {
        match &self.0 {
            Target::One(server) => server.settings.timeout,
            Target::Several(balancer) => balancer.timeout(),
        }
    }

    /// Waits until a server has a connection. Errors that do not end the wait go to `setback`.
    pub(super) async fn connect(
        &self,
        patience: Patience,
        setback: &Mutex<Option<Error>>,
    ) -> Result<(), Error> {
        match &self.0 {
            Target::One(server) => server.connect(patience, setback).await,
            Target::Several(balancer) => balancer.connect(patience, setback).await,
        }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").field("servers", &self.links()).finish_non_exhaustive()
    }
}
