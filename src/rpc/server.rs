//! Builds and runs a server.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::net::TcpListener;
use tonic::body::Body;
use tonic::codegen::StdError;
use tonic::server::NamedService;
use tower_layer::{Identity, Layer, Stack};
use tower_service::Service;

use super::completion::Completions;
use super::grpc::{self, GrpcService};
use super::method_set::MethodSet;
use super::native;
use super::options::{EndpointChoice, endpoint_setters};
use super::router::{Router, ServerRoutes};
use super::statistics::{self, Statistics};
use crate::connect::tls::ServerSecurity;
use crate::connect::{self, Acceptor, Address, Shards};
use crate::link::Listener;
use crate::{Error, ErrorKind, LinkKind, LocalEndpoint, Stats};

/// A server that has its address, and is ready to serve.
///
/// Clients that connect before [`serve`](Self::serve) is polled wait for it.
///
/// ```
/// # async fn example(stop: impl Future<Output = ()>) -> Result<(), weir_rpc::Error> {
/// let (_reporter, health) = tonic_health::server::health_reporter();
/// let server = weir_rpc::Server::builder().add_service(health).bind("0.0.0.0:50051").await?;
/// println!("listening on {}", server.local_addr());
/// server.serve_with_shutdown(stop).await
/// # }
/// ```
pub struct Server {
    listener: Listener,
    local_addr: SocketAddr,
    acceptor: Acceptor,
    endpoint: LocalEndpoint,
    shutdown_timeout: Duration,
}

impl Server {
    /// Starts a server with no services.
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            layer: Identity::new(),
            endpoint: EndpointChoice::default(),
            parts: Parts {
                services: HashMap::new(),
                native: HashMap::new(),
                duplicate: None,
                has_layers: false,
                answers_grpc: cfg!(feature = "grpc"),
                exposes_stats: false,
                shards: None,
                link: LinkKind::Auto,
                security: ServerSecurity::Plaintext,
                timeout: None,
                completing: MethodSet::default(),
                shutdown_timeout: Duration::from_secs(30),
            },
        }
    }

    /// The address that clients connect to, with the port that was picked for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The server's endpoint. Keep it to read [statistics](LocalEndpoint::stats) while serving.
    pub fn endpoint(&self) -> LocalEndpoint {
        self.endpoint.clone()
    }

    /// The statistics of the server's endpoint.
    pub fn stats(&self) -> Stats {
        self.endpoint.stats()
    }

    /// Serves for ever. Dropping the future closes every connection and cancels every handler.
    pub async fn serve(self) -> Result<(), Error> {
        self.serve_with_shutdown(std::future::pending()).await
    }

    /// Serves until `signal`. Then it accepts nothing new, and returns when the calls under way
    /// have ended, or at the [`shutdown_timeout`](ServerBuilder::shutdown_timeout).
    pub async fn serve_with_shutdown(self, signal: impl Future<Output = ()>) -> Result<(), Error> {
        tokio::select! {
            biased;
            () = self.endpoint.inner().config().host.killed() => {
                Err(Error::new(ErrorKind::Unreachable, "the server's simulated host was killed"))
            }
            () = self.acceptor.run(self.listener, signal, self.shutdown_timeout) => Ok(()),
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}

/// Configures a [`Server`].
#[must_use]
pub struct ServerBuilder<L = Identity> {
    layer: L,
    endpoint: EndpointChoice,
    parts: Parts,
}

struct Parts {
    services: HashMap<String, Arc<dyn GrpcService>>,
    native: HashMap<String, native::Service>,
    /// A name that two services have.
    duplicate: Option<String>,
    has_layers: bool,
    answers_grpc: bool,
    exposes_stats: bool,
    shards: Option<usize>,
    link: LinkKind,
    security: ServerSecurity,
    timeout: Option<Duration>,
    completing: MethodSet,
    shutdown_timeout: Duration,
}

impl Parts {
    /// A misspelt name would leave its handler to be dropped halfway. tonic's services do not list
    /// their methods.
    fn check_completing(&self) -> Result<(), Error> {
        self.completing.check("run_to_completion")?;
        let unknown =
            self.completing.find_unknown(|service, method| match self.native.get(service) {
                Some(native) => method == "*" || native.has_method(method),
                None => self.services.contains_key(service),
            });
        unknown.map_or(Ok(()), |path| {
            Err(Error::config(format!(
                "run_to_completion has {path:?}, which this server does not serve"
            )))
        })
    }

    fn claim(&mut self, name: &str) {
        if self.services.contains_key(name) {
            self.duplicate = Some(name.into());
        }
    }
}

impl<L> ServerBuilder<L> {
    /// Serves over this link only. The default, [`LinkKind::Auto`], lets each client choose.
    /// It binds Weir's channels, and not [gRPC clients](Self::accept_grpc).
    ///
    /// `Auto` gives way to the endpoint's link, which an [operator](crate::settings) can set.
    pub fn link(mut self, link: LinkKind) -> Self {
        self.parts.link = link;
        self
    }

    /// Sets whether the port also answers ordinary gRPC over HTTP/2. With the `grpc` feature it
    /// does by default, and without that feature it never does.
    pub fn accept_grpc(mut self, accepts: bool) -> Self {
        self.parts.answers_grpc = accepts && cfg!(feature = "grpc");
        self
    }

    /// Sets whether clients may [fetch](crate::Channel::server_stats) the statistics of the server's
    /// endpoint, as `weir top` does. By default they may not.
    ///
    /// Those name its methods, its peers' addresses and the traces of slow calls. The service,
    /// `weir.Statistics`, passes through the server's layers, so they can guard it.
    pub fn expose_stats(mut self, exposes: bool) -> Self {
        self.parts.exposes_stats = exposes;
        self
    }

    /// Limits the time that each call's reply may take to begin, as in tonic. A stream that has
    /// begun is never cut. A call that runs out of time fails with `DeadlineExceeded`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.parts.timeout = Some(timeout);
        self
    }

    /// Lets these methods' handlers finish when their call is cancelled, times out or loses its
    /// connection. By default a handler is then dropped. Each is `/package.Service/Method`, or
    /// `/package.Service/*` for all of a service's.
    ///
    /// Their requests have a [`Cancellation`](crate::Cancellation) in their extensions. A stream
    /// that such a handler has returned is still dropped.
    pub fn run_to_completion(
        mut self,
        methods: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.parts.completing.add(methods);
        self
    }

    /// Sets how long calls may go on after the signal to shut down. The default is 30 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.parts.shutdown_timeout = timeout;
        self
    }

    /// Serves on `count` threads of the server's own, each with a runtime and a worker. By default
    /// the server runs on the runtime of its endpoint, which with shards only accepts connections.
    ///
    /// A connection stays on one shard, so this pays with several clients. The shards divide the
    /// endpoint's pinned memory evenly, and share its other limits and its statistics. Handlers
    /// and the tasks that they spawn run on their shard, and end when the server does.
    pub fn shards(mut self, count: usize) -> Self {
        self.parts.shards = Some(count);
        self
    }

    /// Admits only clients that use TLS, and so encrypts every link that the settings do not exempt.
    /// Through a multiplexer, that one's own settings protect the packets. Fails if a
    /// certificate or a key cannot be used.
    #[cfg(feature = "tls")]
    pub fn tls_config(mut self, tls_config: crate::ServerTlsConfig) -> Result<Self, Error> {
        self.parts.security = ServerSecurity::new(&tls_config)?;
        Ok(self)
    }

    endpoint_setters!(endpoint);

    /// Wraps every service in a tower layer. The first layer added is the outermost.
    ///
    /// A native service can [ask to be left out](native::Service::bypass_layers).
    pub fn layer<Inner>(self, layer: Inner) -> ServerBuilder<Stack<Inner, L>> {
        let parts = Parts { has_layers: true, ..self.parts };
        ServerBuilder { layer: Stack::new(layer, self.layer), endpoint: self.endpoint, parts }
    }

    /// Adds a service that tonic generated, with any interceptors and layers of its own.
    pub fn add_service<S, B>(mut self, service: S) -> Self
    where
        S: Service<http::Request<Body>, Response = http::Response<B>, Error = Infallible>,
        S: NamedService + Clone + Send + 'static,
        S::Future: Send,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<StdError>,
    {
        self.parts.claim(S::NAME);
        self.parts.services.insert(S::NAME.into(), grpc::erase(service));
        self
    }

    /// Adds a tonic service if there is one.
    pub fn add_optional_service<S, B>(self, service: Option<S>) -> Self
    where
        S: Service<http::Request<Body>, Response = http::Response<B>, Error = Infallible>,
        S: NamedService + Clone + Send + 'static,
        S::Future: Send,
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<StdError>,
    {
        service.into_iter().fold(self, Self::add_service)
    }

    /// Adds a native service.
    pub fn add_native_service(mut self, service: native::Service) -> Self {
        self.parts.claim(service.name());
        self.parts.services.insert(service.name().into(), service.duplicate());
        self.parts.native.insert(service.name().into(), service);
        self
    }
}

impl<L, B> ServerBuilder<L>
where
    L: Layer<Router>,
    L::Service: Service<http::Request<Body>, Response = http::Response<B>> + Clone + Send + 'static,
    <L::Service as Service<http::Request<Body>>>::Future: Send,
    <L::Service as Service<http::Request<Body>>>::Error: Into<StdError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<StdError>,
{
    /// Binds the TCP port on which clients find the server, whatever link they then use. The address
    /// is written as for a [`Channel`](crate::Channel::builder), so it may be `http://host:port`.
    pub async fn bind(self, address: impl fmt::Display) -> Result<Server, Error> {
        let address = Address::parse_own(&address.to_string(), &self.parts.security)?;
        let endpoint = self.endpoint.resolve()?;
        let listener = address.listen(&endpoint.inner().config().host).await?;
        self.start(listener, endpoint)
    }

    /// Uses a listener that is already bound.
    pub fn listener(self, listener: TcpListener) -> Result<Server, Error> {
        let endpoint = self.endpoint.resolve()?;
        if endpoint.inner().config().host.is_simulated() {
            return Err(Error::config("a simulated host cannot use a real listener; use bind"));
        }
        self.start(Listener::Tcp(listener), endpoint)
    }

    fn start(mut self, listener: Listener, endpoint: LocalEndpoint) -> Result<Server, Error> {
        if self.parts.link == LinkKind::Grpc && !self.parts.answers_grpc {
            let rule = "the grpc link needs the grpc feature, and accept_grpc left on";
            return Err(Error::config(rule));
        }
        self.parts.check_completing()?;
        let completions = Completions::new(self.parts.completing.clone());
        let shards = self.parts.shards;
        if self.parts.exposes_stats {
            self.parts.claim(statistics::SERVICE_NAME);
            let service = Arc::new(Statistics::new(endpoint.clone()));
            self.parts.services.insert(statistics::SERVICE_NAME.into(), service);
        }
        let Parts {
            services,
            native,
            duplicate,
            has_layers,
            link,
            security,
            timeout,
            shutdown_timeout,
            ..
        } = self.parts;
        if let Some(name) = duplicate {
            return Err(Error::config(format!("the service {name:?} was added twice")));
        }
        let local_addr =
            listener.local_addr().map_err(|error| Error::new(ErrorKind::Bind, error))?;
        let router = Router(Arc::new(services));
        let layered = grpc::erase(self.layer.layer(router.clone()));
        let routes = Arc::new(ServerRoutes { native, router, layered, has_layers, completions });
        let shards = Shards::start(endpoint.inner().clone(), shards)?;
        let service = connect::Service { routes, timeout };
        let acceptor = Acceptor::new(shards, service, link, security, local_addr.ip())?;
        #[cfg(feature = "grpc")]
        let acceptor = acceptor.answering_grpc(self.parts.answers_grpc);
        Ok(Server { listener, local_addr, acceptor, endpoint, shutdown_timeout })
    }

    /// Binds, and then [serves](Server::serve).
    pub async fn serve(self, address: SocketAddr) -> Result<(), Error> {
        self.bind(address).await?.serve().await
    }

    /// Binds, and then [serves until `signal`](Server::serve_with_shutdown).
    pub async fn serve_with_shutdown(
        self,
        address: SocketAddr,
        signal: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        self.bind(address).await?.serve_with_shutdown(signal).await
    }
}

impl<L> fmt::Debug for ServerBuilder<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("services", &self.parts.services.keys())
            .finish_non_exhaustive()
    }
}
