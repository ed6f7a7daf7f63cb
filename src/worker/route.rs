//! What a server's worker knows of the methods that a connection calls.

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::protocol::MethodId;
use crate::stats::Sampler;
use crate::units::Time;

/// A handler whose first poll takes longer than this on average is worth a task of its own, which
/// costs a few microseconds if another thread has to be woken for it.
const SLOW_NANOS: u32 = 20_000;
/// One poll counts for no more than this, since the operating system may be to blame.
const MAX_SAMPLE_NANOS: u64 = 10 * SLOW_NANOS as u64;

/// Handlers take calls, and calls refer to the worker that holds their routes. So the worker's state
/// keeps what `handler` gives it without knowing its type.
pub(super) type Opaque = dyn Any + Send + Sync;

/// A method as one connection calls it.
pub(super) struct Route {
    pub(super) path: Box<str>,
    /// Stands for the path in admission, which judges a method over all of a worker's connections.
    pub(super) path_hash: u64,
    /// Where admission found the limiter of its last call. That spares most calls a look-up.
    pub(super) limiter_hint: AtomicU32,
    /// What finds its handler, until it has. A call that outlives its server must not keep that.
    pub(super) resolver: Mutex<Option<Arc<Opaque>>>,
    /// It is found on the first call, outside the worker's lock.
    pub(super) handler: OnceLock<Box<Opaque>>,
    pub(super) stats_row: OnceLock<usize>,
    /// A moving average of the time that its handler's first poll takes.
    first_poll_nanos: AtomicU32,
}

impl Route {
    #[inline]
    pub(super) fn is_slow(&self) -> bool {
        self.first_poll_nanos.load(Ordering::Relaxed) > SLOW_NANOS
    }

    /// Two threads that record at once lose a sample, which does no harm.
    #[inline]
    pub(super) fn record_first_poll(&self, nanos: u64) {
        let mean = self.first_poll_nanos.load(Ordering::Relaxed);
        let mean = mean - mean / 8 + nanos.min(MAX_SAMPLE_NANOS) as u32 / 8;
        self.first_poll_nanos.store(mean, Ordering::Relaxed);
    }
}

/// The methods that a client has defined on one connection.
pub(super) struct RouteTable {
    resolver: Arc<Opaque>,
    /// The server's own limit on the time that each reply may take to begin.
    timeout: Option<Duration>,
    by_id: Vec<Option<(Arc<Route>, Sampler)>>,
}

impl RouteTable {
    pub(super) fn new(resolver: Arc<Opaque>, timeout: Option<Duration>) -> Self {
        Self { resolver, timeout, by_id: Vec::new() }
    }

    #[inline]
    pub(super) fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// Returns the route that had the identifier before. Dropping that can run user code.
    pub(super) fn define(&mut self, id: MethodId, path: Box<str>) -> Option<Arc<Route>> {
        if self.by_id.len() <= id.index() {
            self.by_id.resize(id.index() + 1, None);
        }
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let (limiter_hint, handler, stats_row, first_poll_nanos) = Default::default();
        let resolver = Mutex::new(Some(self.resolver.clone()));
        let route = Arc::new(Route {
            path_hash: HASHER.hash_one(&path),
            path,
            limiter_hint,
            resolver,
            handler,
            stats_row,
            first_poll_nanos,
        });
        self.by_id[id.index()].replace((route, Sampler::default())).map(|(route, _)| route)
    }

    /// The route of a new call, and the call's weight as a sample.
    #[inline]
    pub(super) fn route(
        &mut self,
        id: MethodId,
        now: Time,
        connections: usize,
    ) -> Option<(Arc<Route>, u16)> {
        let (route, sampler) = self.by_id.get_mut(id.index())?.as_mut()?;
        Some((route.clone(), sampler.weigh(now, connections)))
    }
}
