//! Keeps a channel's list of servers, and picks one for each call.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use crate::connect::Patience;
use crate::rpc::destination::{ChannelSettings, Destination};
use crate::worker::Load;
use crate::{Error, ErrorKind};

/// How many servers a call draws at random, to find two that are fit, before it looks at all.
const MAX_DRAWS: usize = 8;
/// How long a call that is to fail fast waits for discovery to name a server.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(20);

/// A channel's servers, and the task that keeps them up to date.
pub(in crate::rpc) struct Balancer {
    members: Arc<Members>,
    /// Waits here until there is a runtime to run it.
    discovery: Mutex<Option<BoxFuture<'static, ()>>>,
    task: OnceLock<AbortHandle>,
}

#[derive(Default)]
pub(super) struct Members {
    roster: RwLock<Roster>,
    changed: Notify,
    /// A call has found no server to connect to.
    pub(super) wanting: Notify,
}

#[derive(Clone, Default)]
pub(super) struct Roster {
    servers: Vec<Arc<Destination>>,
    /// Those of the newest server. They apply to a call while it has no server.
    pub(super) settings: Option<ChannelSettings>,
    /// Why there is no point in waiting for a server, if there is none.
    pub(super) error: Option<Error>,
    /// Nothing will change any more.
    is_final: bool,
}

impl Members {
    pub(super) fn update(&self, change: impl FnOnce(&mut Roster)) {
        change(&mut self.roster.write());
        self.changed.notify_waiters();
    }
}

impl Roster {
    pub(super) fn insert(&mut self, settings: ChannelSettings) -> Arc<Destination> {
        if let Err(error) = settings.check() {
            tracing::warn!(%error, "one of a channel's servers will get no calls");
        }
        let server = Arc::new(Destination::new(settings.clone()));
        self.servers.push(server.clone());
        (self.settings, self.error) = (Some(settings), None);
        server
    }

    /// The calls that it has go on.
    pub(super) fn remove(&mut self, server: &Arc<Destination>) {
        self.servers.retain(|other| !Arc::ptr_eq(other, server));
    }

    pub(super) fn close(&mut self, error: Error) {
        self.is_final = true;
        self.error.get_or_insert(error);
    }
}

impl Balancer {
    /// A balancer whose servers never change.
    pub(in crate::rpc) fn of_list(servers: impl Iterator<Item = ChannelSettings>) -> Self {
        let members = Arc::<Members>::default();
        members.update(|roster| {
            servers.for_each(|server| drop(roster.insert(server)));
            roster.close(Error::config("the channel's list of servers is empty"));
        });
        Self::new(members, None)
    }

    pub(super) fn new(members: Arc<Members>, discovery: Option<BoxFuture<'static, ()>>) -> Self {
        let balancer = Self { members, discovery: Mutex::new(discovery), task: OnceLock::new() };
        balancer.start_discovery();
        balancer
    }

    fn start_discovery(&self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Some(discovery) = self.discovery.lock().take()
        {
            let _ = self.task.set(runtime.spawn(discovery).abort_handle());
        }
    }

    pub(in crate::rpc) fn servers(&self) -> Vec<Arc<Destination>> {
        self.members.roster.read().servers.clone()
    }

    pub(in crate::rpc) fn timeout(&self) -> Option<Duration> {
        self.members.roster.read().settings.as_ref()?.timeout
    }

    /// The less loaded of two servers that have connections.
    pub(in crate::rpc) fn pick(&self) -> Option<Arc<Destination>> {
        let servers = &self.members.roster.read().servers;
        choose(servers.len(), |index| servers[index].load()).map(|index| servers[index].clone())
    }

    /// Waits until any server has a connection.
    pub(in crate::rpc) async fn connect(
        &self,
        patience: Patience,
        recent_error: &Mutex<Option<Error>>,
    ) -> Result<(), Error> {
        self.start_discovery();
        let started = tokio::time::Instant::now();
        loop {
            let changed = pin!(self.members.changed.notified());
            let roster = self.members.roster.read().clone();
            let settings = roster.settings.as_ref();
            let waits = settings.is_some_and(|settings| settings.waits_for_ready);
            let limit = settings.and_then(|settings| settings.connect_timeout);
            let limit = limit.or((!waits).then_some(DISCOVERY_TIMEOUT)).unwrap_or(Duration::MAX);
            let connecting = async {
                if !roster.servers.is_empty() {
                    return self.connect_any(&roster.servers, patience, recent_error).await;
                }
                match roster.error.clone() {
                    Some(error) if roster.is_final || !waits => return Err(error),
                    error => *recent_error.lock() = error,
                }
                tokio::time::sleep(limit.saturating_sub(started.elapsed())).await;
                let message = format!("the channel has been given no server in {limit:?}");
                Err(Error::new(ErrorKind::Unreachable, message))
            };
            tokio::select! {
                biased;
                () = changed => {}
                outcome = connecting => return outcome,
            }
        }
    }

    async fn connect_any(
        &self,
        servers: &[Arc<Destination>],
        patience: Patience,
        recent_error: &Mutex<Option<Error>>,
    ) -> Result<(), Error> {
        self.members.wanting.notify_one();
        let mut attempts: FuturesUnordered<_> =
            servers.iter().map(|server| server.connect(patience, recent_error)).collect();
        let mut last_error = None;
        while let Some(outcome) = attempts.next().await {
            let Err(error) = outcome else { return Ok(()) };
            *recent_error.lock() = Some(error.clone());
            // A mistake in the settings is permanent only if every server has one.
            if last_error.is_none() || error.kind() != ErrorKind::InvalidConfig {
                last_error = Some(error);
            }
        }
        let (error, count) = (last_error.expect("there is a server"), servers.len());
        Err(Error::new(error.kind(), format!("no server of {count} can be reached; {error}")))
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}

/// The power of two choices, among `count` servers of which those without a `load` are down.
fn choose(count: usize, load: impl Fn(usize) -> Option<Load>) -> Option<usize> {
    let mut drawn = SmallVec::<[usize; MAX_DRAWS]>::new();
    let (mut best, mut fit) = (None::<(Load, usize)>, 0);
    let mut consider = |index| {
        if let Some(load) = load(index) {
            fit += usize::from(!load.is_suspect);
            best = best.filter(|&(least, _)| least <= load).or(Some((load, index)));
        }
        fit
    };
    let mut found = 0;
    while found < 2 && drawn.len() < count.min(MAX_DRAWS) {
        let index = fastrand::usize(..count);
        if !drawn.contains(&index) {
            drawn.push(index);
            found = consider(index);
        }
    }
    if found == 0 && count > MAX_DRAWS {
        let start = fastrand::usize(..count);
        (start..count).chain(0..start).any(|index| consider(index) > 0);
    }
    best.map(|(_, index)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(calls: u32) -> Option<Load> {
        Some(Load { is_suspect: false, calls })
    }

    fn shares(loads: &[Option<Load>]) -> Vec<usize> {
        fastrand::seed(1);
        let mut picks = vec![0; loads.len()];
        (0..3000).for_each(|_| picks[choose(loads.len(), |index| loads[index]).unwrap()] += 1);
        picks
    }

    #[test]
    fn equal_servers_get_equal_shares_whatever_lies_between_them() {
        let picks = shares(&[with(0), None, None, with(0), with(0)]);
        assert!([0, 3, 4].iter().all(|&index| (900..1100).contains(&picks[index])), "{picks:?}");
    }

    #[test]
    fn the_busiest_server_gets_nothing_and_a_suspect_is_the_last_resort() {
        let suspect = Some(Load { is_suspect: true, calls: 0 });
        assert_eq!(shares(&[with(9), suspect, with(3)]), [0, 0, 3000]);
        assert_eq!(shares(&[None, suspect]), [0, 3000]);
    }

    #[test]
    fn the_only_live_server_of_many_is_always_found() {
        let mut loads = vec![None; 100];
        assert_eq!(choose(loads.len(), |index| loads[index]), None);
        assert_eq!(choose(0, |_| with(0)), None);
        loads[37] = with(5);
        assert_eq!(shares(&loads)[37], 3000);
    }
}
