//! The client's handle on its servers.

use std::convert::Infallible;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use futures::stream;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tonic::{Request, Status};
use tower::discover::{Change, Discover};

use super::balance::{Balancer, discover, dns};
use super::destination::{ChannelSettings, Destination};
use super::method_set::MethodSet;
use super::options::{EndpointChoice, endpoint_setters};
use super::runtime::run_on;
use super::servers::Servers;
use super::statistics;
use crate::connect::{Address, LinkChoice, Patience};
use crate::link::{AttachmentBuffer, LinkKind};
use crate::worker::PerWorker;
use crate::{Error, Stats};

/// A cheap handle for calling a server, or [several](Self::balance_list). Give it to a tonic
/// client, or to a native one.
///
/// A runtime's channels to one address share a connection, and threads that keep it busy get a
/// few more, so there is no need to pool them.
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
pub struct Channel(pub(super) Arc<PerWorker<Servers>>);

/// Configures a [`Channel`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ChannelBuilder(pub(super) ChannelSettings);

impl ChannelBuilder {
    /// Requires a link. The default, [`LinkKind::Auto`], takes the best that works. With the
    /// `grpc` feature that is ordinary gRPC if the server does not speak Weir.
    ///
    /// `Auto` gives way to the endpoint's link, which an [operator](crate::settings) can set.
    pub fn link(mut self, link: LinkKind) -> Self {
        self.0.link = link;
        self
    }

    /// Limits each call's wait for its reply to begin, with any connecting and retries. As in tonic, a
    /// stream that has begun is never cut. A call that runs out of time fails with `DeadlineExceeded`.
    ///
    /// To limit the whole of a call, give its request a [timeout](Request::set_timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(timeout);
        self
    }

    /// Limits the wait for a connection. Without it, each step of connecting has 20 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.0.connect_timeout = Some(timeout);
        self
    }

    /// Has calls, and [`connect`](Self::connect), wait while the server cannot be reached, up to
    /// their deadline and the `connect_timeout`. By default they fail fast, with `Unavailable`.
    pub fn wait_for_ready(mut self, waits: bool) -> Self {
        self.0.waits_for_ready = waits;
        self
    }

    /// Marks methods as safe to run more than once, so that a call is retried if its connection is
    /// lost after it may have run, or if it is answered with `Unavailable`. Each is
    /// `/package.Service/Method`, or `/package.Service/*` for all of a service's.
    pub fn idempotent(mut self, methods: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.idempotent.add(methods);
        self
    }

    /// Limits how often one call is sent again after it has failed. The default is 3.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.0.max_retries = retries;
        self
    }

    /// Sends a second copy of an [idempotent](Self::idempotent) call whose reply has not begun after
    /// `delay`, to another server if the channel has one. The first good reply is taken, and the
    /// other call is cancelled. By default no call is hedged.
    ///
    /// A good delay is about the 95th percentile of the calls' latency. tokio rounds it up to whole
    /// milliseconds. Requests that are streams are not hedged, and after a burst of 100, copies and
    /// retries of `Unavailable` together add at most one call in five.
    pub fn hedge_after(mut self, delay: Duration) -> Self {
        self.0.hedge_after = Some(delay);
        self
    }

    /// Requires TLS, whatever the address's scheme, and so encrypts every link that the settings do
    /// not exempt. Through a multiplexer, that one's own settings protect the packets.
    /// Fails if a certificate or a key cannot be used.
    ///
    /// Channels share a connection only if these settings are the same.
    #[cfg(feature = "tls")]
    pub fn tls_config(mut self, tls_config: crate::ClientTlsConfig) -> Result<Self, Error> {
        let security = crate::connect::tls::ClientSecurity::new(&tls_config)?;
        self.0.address = self.0.address.map(|address| Address { security, ..address });
        Ok(self)
    }

    endpoint_setters!(0.endpoint);

    /// Connects, unless the endpoint already has a connection to this server.
    pub async fn connect(&self) -> Result<Channel, Error> {
        let channel = self.connect_lazy();
        let servers = Servers::clone(&channel.0);
        let connecting = async move { servers.connect(Patience::Insist, &Mutex::default()).await };
        run_on(channel.0.runtime(), connecting).await??;
        Ok(channel)
    }

    /// Leaves connecting to the first call, which also reports any mistake in the settings.
    ///
    /// A channel that is made on a tokio runtime can be called under any executor.
    pub fn connect_lazy(&self) -> Channel {
        Channel::new(Servers::One(Arc::new(Destination::new(self.0.clone()))))
    }

    /// A channel that spreads its calls over every address of this builder's host name, as
    /// [`Channel::balance_list`] does.
    ///
    /// The name is looked up again after each `interval`, and sooner while no server can be reached,
    /// but at most once a second. A look-up that fails changes nothing.
    pub fn balance_dns(&self, interval: Duration) -> Channel {
        Channel::balanced(dns::balancer(&self.0, interval))
    }
}

impl Channel {
    /// Starts a channel to `host:port`, `[::1]:port` or `http(s)://host:port`, given as a string,
    /// a `Uri` or a `SocketAddr`. A bad address is reported on connecting.
    pub fn builder(address: impl fmt::Display) -> ChannelBuilder {
        ChannelBuilder(ChannelSettings {
            address: Address::parse(&address.to_string()),
            link: LinkKind::Auto,
            timeout: None,
            connect_timeout: None,
            waits_for_ready: false,
            idempotent: MethodSet::default(),
            max_retries: 3,
            hedge_after: None,
            endpoint: EndpointChoice::default(),
        })
    }

    /// [`builder`](Self::builder), by the name that tonic has for it.
    pub fn from_static(address: &'static str) -> ChannelBuilder {
        Self::builder(address)
    }

    /// Like [`builder`](Self::builder), but reports a bad address at once.
    pub fn from_shared(address: impl fmt::Display) -> Result<ChannelBuilder, Error> {
        let builder = Self::builder(address);
        builder.0.address.clone().map(|_| builder)
    }

    /// A channel that spreads its calls over these servers by load, and avoids those that are down,
    /// fail more calls than the others, or say that they are not serving. It connects on its first call.
    ///
    /// ```
    /// # use weir_rpc::Channel;
    /// let channel = Channel::balance_list(["10.0.0.1:50051", "10.0.0.2:50051"].map(Channel::builder));
    /// ```
    pub fn balance_list(servers: impl IntoIterator<Item = ChannelBuilder>) -> Self {
        Self::balanced(Balancer::of_list(servers.into_iter().map(|server| server.0)))
    }

    /// The same, over servers that are inserted and removed through the sender, which holds up to
    /// `capacity` changes. Inserting a key again replaces its server.
    pub fn balance_channel<K>(capacity: usize) -> (Self, mpsc::Sender<Change<K, ChannelBuilder>>)
    where
        K: Hash + Eq + Send + 'static,
    {
        let (sender, mut changes) = mpsc::channel(capacity.max(1));
        let next = move |cx: &mut Context<'_>| {
            changes.poll_recv(cx).map(|change| change.map(Ok::<_, Infallible>))
        };
        (Self::balance_discover(stream::poll_fn(next)), sender)
    }

    /// The same, over a tower `Discover`, which any stream of `Result<Change<K, ChannelBuilder>, E>`
    /// is. After an error in it, or its end, the channel keeps the servers that it has.
    pub fn balance_discover<D>(discover: D) -> Self
    where
        D: Discover<Service = ChannelBuilder> + Send + 'static,
        D::Key: Hash + Send,
        D::Error: fmt::Display,
    {
        Self::balanced(discover::balancer(discover, |server| server.0))
    }

    fn new(servers: Servers) -> Self {
        Self(Arc::new(PerWorker::new(servers)))
    }

    pub(super) fn balanced(balancer: Balancer) -> Self {
        Self::new(Servers::Several(Arc::new(balancer)))
    }

    /// Which link the connection took, and why. Of several servers, this tells of one that is
    /// reached by gRPC or else over TCP if any is, so that no fallback is hidden.
    pub fn link(&self) -> LinkChoice {
        let links = self.0.all().into_iter().map(|server| server.link());
        let rank = |link: &LinkChoice| {
            link.kind().map(|kind| (kind == LinkKind::Grpc, kind == LinkKind::Tcp))
        };
        links.max_by_key(rank).unwrap_or_else(LinkChoice::unconnected)
    }

    /// Each server's address, with the link of its latest connection.
    pub fn links(&self) -> Vec<(String, LinkChoice)> {
        self.0.all().iter().map(|server| (server.settings.address_text(), server.link())).collect()
    }

    /// The statistics of the channel's endpoint. They are empty until the channel is first used.
    pub fn stats(&self) -> Stats {
        self.0.all().iter().find_map(|server| server.stats()).unwrap_or_default()
    }

    /// `len` zeros for an attachment to this channel's server.
    ///
    /// Over `shm` the server may be able to read it from the start, so put nothing else in it.
    pub fn attachment_buffer(&self, len: usize) -> AttachmentBuffer {
        let audience = match &**self.0 {
            Servers::One(server) => server.subchannel().map(|it| it.audience()),
            Servers::Several(_) => None,
        };
        AttachmentBuffer::for_audience(len, audience.unwrap_or_default())
    }

    /// Fetches the statistics of the server's endpoint, which it must
    /// [expose](crate::ServerBuilder::expose_stats). The request gives the call its metadata and its
    /// timeout, which is otherwise the channel's. Of several servers, any one answers.
    ///
    /// Paths and addresses in the result are the server's own text.
    pub async fn server_stats(&self, mut request: Request<()>) -> Result<Stats, Status> {
        // The answer comes as a stream, which the channel's timeout would not cover by itself.
        if let Some(timeout) = self.0.timeout()
            && !request.metadata().contains_key("grpc-timeout")
        {
            // tonic panics on a time that its header cannot hold.
            request.set_timeout(timeout.min(Duration::from_secs(u32::MAX.into())));
        }
        statistics::fetch(&self.0, request).await
    }

    #[inline]
    pub(super) fn servers(&self) -> &PerWorker<Servers> {
        &self.0
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").field("servers", &self.links()).finish_non_exhaustive()
    }
}
