//! How the endpoint hands incoming calls to the layer above.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;

use super::{Call, Peer};
use crate::protocol::MethodId;
use crate::units::Time;

/// A server's methods.
pub(crate) trait Routes: Send + Sync {
    /// Runs under the endpoint's lock, once for each method of each connection.
    fn resolve(&self, path: &str) -> Arc<dyn Handler>;
}

pub(crate) trait Handler: Send + Sync {
    /// The whole of a call's work. It must catch the panics of user code.
    fn respond(self: Arc<Self>, request: Request) -> BoxFuture<'static, ()>;
    fn placement(&self) -> Placement;
}

/// Where a handler is first polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// In the driver. It becomes a task only if it has to wait.
    InPlace,
    /// In a task, where another thread could run it.
    Parallel,
    Spawned,
}

pub(crate) struct Request {
    pub(crate) call: Call,
    pub(crate) deadline: Option<Time>,
}

impl Request {
    /// Handlers ahead of it in the driver's batch may have used up its time.
    pub(crate) fn has_expired(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= self.call.now())
    }
}

/// A method as one connection calls it.
pub(crate) struct Route {
    pub(crate) path: Box<str>,
    pub(crate) peer: Peer,
    pub(super) handler: Arc<dyn Handler>,
    pub(super) stats_row: OnceLock<usize>,
}

/// What a server's connection needs to dispatch calls.
pub(super) struct Serving {
    routes: Arc<dyn Routes>,
    peer: Peer,
    pub(super) timeout: Option<Duration>,
    by_id: Vec<Option<Arc<Route>>>,
}

impl Serving {
    pub(super) fn new(routes: Arc<dyn Routes>, peer: Peer, timeout: Option<Duration>) -> Self {
        Self { routes, peer, timeout, by_id: Vec::new() }
    }

    pub(super) fn define(&mut self, id: MethodId, path: Box<str>) {
        if self.by_id.len() <= id.index() {
            self.by_id.resize(id.index() + 1, None);
        }
        let handler = self.routes.resolve(&path);
        let route = Route { path, peer: self.peer, handler, stats_row: OnceLock::new() };
        self.by_id[id.index()] = Some(Arc::new(route));
    }

    pub(super) fn route(&self, id: MethodId) -> Option<Arc<Route>> {
        self.by_id.get(id.index())?.clone()
    }
}
