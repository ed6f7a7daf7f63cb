//! Servers on the simulated network that a test can make sick, and well again.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};
use weir_rpc::fault::Network;
use weir_rpc::{Channel, ChannelBuilder, LinkKind, LocalEndpoint, Server, ServerBuilder, native};

use crate::support::*;

pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const UNARY: &str = "/suite.Puppet/Unary";
/// What a server may speak: Weir's protocol, and plain gRPC.
pub(super) const PROTOCOLS: &[LinkKind] = match cfg!(feature = "stock-tonic") {
    true => &[LinkKind::Auto, LinkKind::Grpc],
    false => &[LinkKind::Auto],
};

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Condition {
    #[default]
    Well,
    Failing(Code),
    /// One call in this many fails with `Internal`.
    Flaky(usize),
    Slow(Duration),
}

#[derive(Clone, Default)]
pub(super) struct Backend {
    condition: Arc<Mutex<Condition>>,
    calls: Arc<AtomicUsize>,
}

impl Backend {
    pub(super) fn set(&self, condition: Condition) {
        *self.condition.lock().unwrap() = condition;
    }

    async fn answer(self) -> Result<Bytes, Status> {
        let call = self.calls.fetch_add(1, Ordering::Relaxed);
        let condition = *self.condition.lock().unwrap();
        match condition {
            Condition::Failing(code) => return Err(Status::new(code, "sick")),
            Condition::Flaky(odds) if call.is_multiple_of(odds) => {
                return Err(Status::internal(""));
            }
            Condition::Slow(time) => sleep(time).await,
            // Failing is quicker than working, which is what draws calls to a sick server.
            Condition::Well | Condition::Flaky(_) => sleep(Duration::from_millis(5)).await,
        }
        Ok(Bytes::new())
    }
}

pub(super) struct Fleet {
    pub(super) network: Network,
    pub(super) backends: Vec<Backend>,
    client: LocalEndpoint,
}

impl Fleet {
    pub(super) fn new() -> Self {
        let network = Network::new(1);
        Self { client: network.host("app").endpoint(), network, backends: Vec::new() }
    }

    /// A fleet of plain servers that speak `protocol`.
    pub(super) async fn of(size: usize, protocol: LinkKind) -> Self {
        let mut fleet = Self::new();
        for _ in 0..size {
            let (server, address) = fleet.add();
            tokio::spawn(server.link(protocol).bind(address).await.unwrap().serve());
        }
        fleet
    }

    /// Adds a server, which the caller is to bind to the address.
    pub(super) fn add(&mut self) -> (ServerBuilder, String) {
        let (backend, name) = (Backend::default(), format!("server-{}", self.backends.len()));
        self.backends.push(backend.clone());
        let service =
            native::Service::new("suite.Puppet").raw("Unary", move |_| backend.clone().answer());
        let server = Server::builder().endpoint(self.network.host(&name).endpoint());
        (server.add_native_service(service), format!("{name}:50051"))
    }

    pub(super) fn builder(&self, index: usize) -> ChannelBuilder {
        Channel::builder(format!("server-{index}:50051")).endpoint(self.client.clone())
    }

    pub(super) fn channel(&self, configure: impl Fn(ChannelBuilder) -> ChannelBuilder) -> Channel {
        Channel::balance_list((0..self.backends.len()).map(|index| configure(self.builder(index))))
    }

    /// How many calls each server has had since this was last asked.
    pub(super) fn take_calls(&self) -> Vec<usize> {
        self.backends.iter().map(|it| it.calls.swap(0, Ordering::Relaxed)).collect()
    }

    /// The same in percent of all.
    pub(super) fn take_shares(&self) -> Vec<usize> {
        let calls = self.take_calls();
        calls.iter().map(|count| 100 * count / calls.iter().sum::<usize>()).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) calls: usize,
    pub(super) failures: usize,
    pub(super) longest: Duration,
}

/// Keeps a caller on each kind of stub calling for `time`.
pub(super) async fn keep_calling(channel: &Channel, time: Duration) -> Tally {
    let (tally, started) = (Mutex::new(Tally::default()), Instant::now());
    join_all(Client::all(channel).map(async |client| {
        while started.elapsed() < time {
            let (sent, outcome) = (Instant::now(), client.unary(echo(8)).await);
            let Tally { calls, failures, longest } = &mut *tally.lock().unwrap();
            (*calls, *failures) = (*calls + 1, *failures + usize::from(outcome.is_err()));
            *longest = sent.elapsed().max(*longest);
        }
    }))
    .await;
    tally.into_inner().unwrap()
}
