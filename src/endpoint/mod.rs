//! Runs the protocol over links on a tokio runtime.
//!
//! An endpoint's state is behind one lock. A task that makes a call writes it into a packet
//! itself, and the *driver*, an ordinary task, does the rest. No user code but a congestion
//! controller runs under the lock, and no task is woken under it.
//!
//! | To follow | Start at |
//! |---|---|
//! | A setting | `builder`, `settings`, `config` |
//! | A connection | `remote` and `dial` at the client, `accept` at the server, and then `connection` |
//! | A client's call | `unary`, or `call` for the general way, and then `waiting` |
//! | A server's call | `port`, `dispatch`, `route` |
//! | The lock and the links | `lock`, `state`, `driver` |

mod accept;
mod address;
mod agreement;
mod alarm;
mod attendance;
mod backlog;
mod backoff;
mod builder;
mod call;
mod cancellation;
mod choice;
mod config;
#[cfg(test)]
mod congestion_tests;
mod connection;
pub(crate) mod custom;
mod defaults;
mod dial;
mod dispatch;
mod driver;
mod failover;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
#[cfg(feature = "grpc")]
mod gateway;
#[cfg(test)]
mod golden_tests;
mod handshake;
mod host;
mod idle;
mod limits;
mod liveness;
mod lock;
mod mailbox;
mod peer;
mod place;
mod port;
mod remote;
mod route;
mod seats;
pub mod settings;
mod shards;
mod spares;
mod spin;
mod stages;
mod state;
mod steering;
mod stopwatch;
#[cfg(all(test, feature = "tls"))]
mod tls_tests;
#[cfg(feature = "grpc")]
pub(crate) mod translator;
pub(crate) mod tunnel;
mod unary;
mod waiting;

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};

pub(crate) use self::accept::Acceptor;
pub(crate) use self::address::Address;
pub(crate) use self::backoff::Patience;
pub use self::builder::EndpointBuilder;
pub(crate) use self::call::Call;
pub use self::cancellation::Cancellation;
pub use self::choice::LinkChoice;
pub(crate) use self::config::Config;
#[cfg(feature = "grpc")]
pub(crate) use self::gateway::Entrance;
pub(crate) use self::host::Host;
use self::lock::Lobby;
pub use self::peer::Peer;
pub(crate) use self::place::{Place, PortId};
pub(crate) use self::remote::{Load, Remote};
pub(crate) use self::route::{
    Answer, Handler, Placement, Request, Resume, Routes, Shortcut, WholeRequest,
};
pub(crate) use self::seats::Seat;
use self::seats::Seats;
use self::shards::ShardRoll;
pub(crate) use self::shards::Shards;
pub(crate) use self::spares::Pinned;
pub use self::spin::Wait;
use self::state::State;
pub(crate) use self::steering::{Passenger, Ports, Steering};
pub(crate) use self::unary::UnaryCall;
use crate::congestion::{self, Controller, Faults, Guarded, Signals};
use crate::link::LinkKind;
use crate::units::Time;
use crate::{Error, Stats};

/// One owner of connections and buffers, with one congestion controller. It can call and serve.
///
/// Most programs never name one: channels and servers share their runtime's default. Build one to
/// change a limit, to pick an RDMA device, or to keep some traffic apart from the rest.
///
/// ```
/// # async fn example() -> Result<(), weir_rpc::Error> {
/// let endpoint = weir_rpc::LocalEndpoint::builder().rdma_device("mlx5_1").build()?;
/// let channel = weir_rpc::Channel::builder("storage-7:50051").endpoint(endpoint).connect().await?;
/// # Ok(()) }
/// ```
///
/// It works for as long as the runtime that it was built on runs.
#[derive(Clone)]
pub struct LocalEndpoint(pub(crate) Arc<Endpoint>);

impl LocalEndpoint {
    /// Starts from the default settings.
    pub fn builder() -> EndpointBuilder {
        EndpointBuilder::default()
    }

    /// What the endpoint has measured since it started, with the
    /// [shards](crate::ServerBuilder::shards) of its servers.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    fn start(config: Config) -> Result<Self, Error> {
        Self::start_in(config, None)
    }

    /// Starts an endpoint, as a shard if there is a `whole`.
    fn start_in(config: Config, whole: Option<&Endpoint>) -> Result<Self, Error> {
        settings::check(&config)?;
        let runtime = current_runtime()?;
        config.limits.keepalive.check().map_err(Error::config)?;
        let mut controller = congestion::lookup(&config.congestion)?;
        Signals::LIVE
            .check("a live link", &config.congestion, &*controller)
            .map_err(Error::config)?;
        let controller_faults = Faults::default();
        if !congestion::is_built_in(&config.congestion) {
            controller = Arc::new(Guarded { controller, faults: controller_faults.clone() });
        }
        let endpoint = Arc::new(Endpoint {
            controller,
            controller_faults,
            seats: whole.map_or_else(|| Seats::new(config.max_connections), |it| it.seats.part()),
            shards: Mutex::default(),
            #[cfg(feature = "grpc")]
            gateway: std::sync::OnceLock::new(),
            #[cfg(feature = "grpc")]
            new_translator: whole.map(|it| it.new_translator.clone()).unwrap_or_default(),
            state: Mutex::new(State::default()),
            lobby: Lobby::default(),
            is_single_threaded: runtime.runtime_flavor() == RuntimeFlavor::CurrentThread,
            runtime,
            config,
        });
        endpoint.with(|state| state.driver.tick_at(endpoint.now()));
        liveness::enlist(&endpoint);
        endpoint.runtime.spawn(driver::Driver::new(endpoint.clone()));
        Ok(Self(endpoint))
    }
}

impl fmt::Debug for LocalEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalEndpoint").field(&self.0.config).finish()
    }
}

/// Whether any subscriber wants calls' spans, which the shortcuts for unary calls do not make.
#[inline]
pub(crate) fn traces_calls() -> bool {
    tracing::span_enabled!(target: "weir_rpc::rpc", tracing::Level::DEBUG)
}

fn current_runtime() -> Result<Handle, Error> {
    Handle::try_current().map_err(|_| Error::config("Weir must be used inside a tokio runtime"))
}

pub(crate) struct Endpoint {
    config: Config,
    controller: Arc<dyn Controller>,
    controller_faults: Faults,
    runtime: Handle,
    is_single_threaded: bool,
    /// Its connections, with those of its shards.
    seats: Arc<Seats>,
    shards: Mutex<ShardRoll>,
    #[cfg(feature = "grpc")]
    gateway: std::sync::OnceLock<Result<gateway::Gateway, String>>,
    #[cfg(feature = "grpc")]
    new_translator: std::sync::OnceLock<translator::NewTranslator>,
    state: Mutex<State>,
    lobby: Lobby,
}

impl Endpoint {
    #[inline]
    pub(crate) fn now(&self) -> Time {
        self.config.host.now()
    }

    pub(crate) fn host(&self) -> &Host {
        &self.config.host
    }

    pub(crate) fn stats(&self) -> Stats {
        let controller_faults = self.controller_faults.count();
        let now = self.now();
        let mut stats = Stats { controller_faults, ..self.with(|state| state.stats(now)) };
        self.add_shard_stats(&mut stats);
        stats
    }
}
