//! The servers that an endpoint calls: one connection for each, however many channels use it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::Shared;
use slotmap::SlotMap;
use tokio::sync::oneshot;

use super::backoff::{Attempts, Patience, Pause, RetryBudget};
use super::failover::{self, RdmaPath};
use super::idle::Lull;
use super::place::{ConnectionPlace, Place, RemoteId};
use super::seats::{Seat, Seats};
use super::state::State;
use super::{Address, Endpoint, LinkChoice, LinkKind};
use crate::link::shm::ShmLink;
use crate::link::shm::blocks::Audience;
use crate::protocol::MethodName;

use crate::units::Time;
use crate::{Error, ErrorKind, Stats};

/// How busy a server's connection is. Less is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Load {
    /// It has left a ping unanswered.
    pub(crate) is_suspect: bool,
    /// The endpoint's calls that are open on it, or wait to be.
    pub(crate) calls: u32,
}

type Dialing = Shared<oneshot::Receiver<Result<(), Error>>>;

/// What a caller that wants a connection does next.
enum Step {
    Connected,
    Pause(Pause),
    Join(Dialing),
    Dial,
}

pub(super) struct Entry {
    target: (Address, LinkKind),
    /// How many [`Remote`]s there are.
    users: usize,
    unused_since: Time,
    pub(super) connection: Option<ConnectionPlace>,
    pub(super) lull: Option<Lull>,
    /// Calls that wait for a connection.
    waiting_calls: Arc<Seats>,
    dialing: Option<Dialing>,
    attempts: Attempts,
    pub(super) choice: LinkChoice,
    pub(super) rdma: RdmaPath,
}

impl Entry {
    /// Counts a new [`Remote`], unless there has been none since `time`.
    pub(super) fn hold_if_used_since(&mut self, time: Time) -> bool {
        let is_used = self.users > 0 || self.unused_since > time;
        self.users += usize::from(is_used);
        is_used
    }
}

#[derive(Default)]
pub(super) struct Remotes {
    pub(super) entries: SlotMap<RemoteId, Entry>,
    by_target: HashMap<(Address, LinkKind), RemoteId>,
    /// Each entry, in the order of when it was last checked for idleness.
    pub(super) to_look_at: VecDeque<(Time, RemoteId)>,
    retry_budget: RetryBudget,
    retries: u64,
    pub(super) failovers: u64,
    pub(super) failbacks: u64,
}

impl Remotes {
    /// The entry, if its new calls take this connection.
    pub(super) fn entry_using(
        &mut self,
        remote: RemoteId,
        connection: ConnectionPlace,
    ) -> Option<&mut Entry> {
        self.entries.get_mut(remote).filter(|entry| entry.connection == Some(connection))
    }

    /// Empty if there is no such entry.
    pub(super) fn address(&self, remote: RemoteId) -> String {
        self.entries.get(remote).map(|entry| entry.target.0.to_string()).unwrap_or_default()
    }

    pub(super) fn add_to(&self, stats: &mut Stats) {
        let connected = self.entries.iter().filter(|(_, entry)| entry.connection.is_some());
        stats.fallback_connections = connected.filter(|(_, it)| it.rdma.is_bypassed).count() as u64;
        (stats.failovers, stats.failbacks) = (self.failovers, self.failbacks);
        stats.retries = self.retries;
    }

    /// Forgets a server that has no channel and no connection. Returns whether it did.
    pub(super) fn remove_if_unused(&mut self, remote: RemoteId) -> bool {
        let is_unused =
            self.entries[remote].users == 0 && self.entries[remote].connection.is_none();
        if is_unused && let Some(entry) = self.entries.remove(remote) {
            self.by_target.remove(&entry.target);
        }
        is_unused
    }

    pub(super) fn forget_connection(&mut self, remote: RemoteId, connection: ConnectionPlace) {
        if let Some(entry) = self.entries.get_mut(remote) {
            entry.connection.take_if(|current| *current == connection);
        }
    }
}

impl State {
    fn usable_connection(&self, remote: RemoteId) -> Option<ConnectionPlace> {
        let connection = self.remotes.entries[remote].connection;
        connection
            .filter(|&ConnectionPlace { port, id }| self.ports[port].protocol.accepts_calls(id))
    }

    /// Starts a call if there is a connection. Its first item must be written under this lock.
    #[inline]
    pub(super) fn start_call(
        &mut self,
        remote: RemoteId,
        method: &MethodName,
        now: Time,
        timeout: Option<Duration>,
    ) -> Option<Place> {
        self.advance(now);
        let ConnectionPlace { port, id } =
            self.usable_connection(remote).filter(|_| !self.driver.has_stalled(now))?;
        let deadline = timeout.map(|timeout| now + timeout);
        Some(Place {
            port,
            key: self.ports[port].protocol.start_call(id, method.clone(), deadline),
        })
    }
}

/// Keeps a server's entry alive.
pub(crate) struct Remote {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) id: RemoteId,
}

impl Remote {
    pub(crate) fn new(endpoint: Arc<Endpoint>, address: Address, link: LinkKind) -> Self {
        let link = endpoint.config.link_for(link);
        let remote = endpoint.with(|state| {
            let Remotes { entries, by_target, to_look_at, .. } = &mut state.remotes;
            let remote = *by_target.entry((address, link)).or_insert_with_key(|target| {
                let queued_calls = endpoint.config.limits.overload.queued_calls;
                let remote = entries.insert(Entry {
                    target: target.clone(),
                    users: 0,
                    unused_since: Time::ZERO,
                    connection: None,
                    lull: None,
                    waiting_calls: Seats::new(queued_calls as usize),
                    dialing: None,
                    attempts: Attempts::default(),
                    choice: LinkChoice::unconnected(),
                    rdma: RdmaPath::default(),
                });
                to_look_at.push_back((state.now, remote));
                remote
            });
            entries[remote].users += 1;
            remote
        });
        Self { endpoint, id: remote }
    }

    pub(crate) fn choice(&self) -> LinkChoice {
        self.endpoint.with(|state| state.remotes.entries[self.id].choice.clone())
    }

    pub(crate) fn stats(&self) -> Stats {
        self.endpoint.stats()
    }

    /// Who would see an attachment that was sent now.
    pub(crate) fn audience(&self) -> Audience {
        let audience = self.endpoint.with(|state| {
            let ConnectionPlace { port, id } = state.usable_connection(self.id)?;
            Some(state.ports[port].link_as::<ShmLink>()?.audience(id))
        });
        audience.unwrap_or_default()
    }

    /// A place for a call that has to wait for a connection, or the limit that leaves none.
    pub(crate) fn queue_call(&self) -> Result<Seat, u32> {
        let seat = self.endpoint.with(|it| it.remotes.entries[self.id].waiting_calls.take());
        seat.ok_or(self.endpoint.config.limits.overload.queued_calls)
    }

    /// The load on the connection. If there is none, an attempt starts as soon as one is due.
    pub(crate) fn load(&self) -> Option<Load> {
        let (load, is_due) = self.endpoint.with(|state| {
            let Some(ConnectionPlace { port, id }) = state.usable_connection(self.id) else {
                // The last reading is at most a tick old, and a dead server should cost calls little.
                let entry = &state.remotes.entries[self.id];
                return (None, entry.dialing.is_none() && entry.attempts.is_due(state.now));
            };
            let protocol = &state.ports[port].protocol;
            let calls = protocol.live_call_count(id);
            (Some(Load { is_suspect: protocol.is_suspect(id), calls }), false)
        });
        if is_due {
            self.start_dialing();
        }
        load
    }

    /// Counts a retry, unless it is of a call that `may_have_run` and there have been too many.
    pub(crate) fn may_retry(&self, may_have_run: bool) -> bool {
        let now = self.endpoint.now();
        self.endpoint.with(|state| {
            let is_allowed = !may_have_run || state.remotes.retry_budget.try_spend(now);
            state.remotes.retries += u64::from(is_allowed);
            is_allowed
        })
    }

    /// Whether connecting could succeed some time after it has failed with `error`.
    pub(crate) fn may_recover(&self, error: &Error) -> bool {
        error.kind() != ErrorKind::InvalidConfig
            && !self.endpoint.with(|state| state.driver.has_stopped())
    }

    /// Waits for a connection, or for one attempt to fail. The attempt goes on, for other channels,
    /// if this is dropped.
    pub(crate) async fn connect(&self, patience: Patience) -> Result<(), Error> {
        // After a pause, the runtime first has to learn which connections have closed meanwhile.
        while self
            .endpoint
            .with(|s| s.driver.has_stalled(self.endpoint.now()) && !s.driver.has_stopped())
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        let mut has_paused = None;
        let dialing = loop {
            match self.next_step(patience, has_paused)? {
                Step::Connected => return Ok(()),
                Step::Pause(pause) => tokio::time::sleep(has_paused.insert(pause).length).await,
                Step::Join(dialing) => break Some(dialing),
                Step::Dial => break self.start_dialing(),
            }
        };
        match dialing {
            Some(dialing) => dialing.await.unwrap_or_else(|_| Err(stopped())),
            None => Ok(()),
        }
    }

    fn next_step(&self, patience: Patience, has_paused: Option<Pause>) -> Result<Step, Error> {
        let now = self.endpoint.now();
        self.endpoint.with(|state| {
            if state.driver.has_stopped() {
                return Err(stopped());
            }
            if state.usable_connection(self.id).is_some() {
                return Ok(Step::Connected);
            }
            let Entry { dialing, attempts, .. } = &state.remotes.entries[self.id];
            Ok(match dialing {
                Some(dialing) => {
                    attempts.may_join(patience).map(|()| Step::Join(dialing.clone()))?
                }
                None => {
                    attempts.may_start(now, patience, has_paused)?.map_or(Step::Dial, Step::Pause)
                }
            })
        })
    }

    /// Starts an attempt unless one is under way, and returns it. None if there is a connection.
    fn start_dialing(&self) -> Option<Dialing> {
        let mut task = None;
        let dialing = self.endpoint.with(|state| {
            if state.usable_connection(self.id).is_some() {
                return None;
            }
            if state.remotes.entries[self.id].dialing.is_none() {
                state.note_rdma_loss(self.id);
                let entry = &mut state.remotes.entries[self.id];
                let (outcome, dialing) = oneshot::channel();
                (entry.connection, entry.dialing) = (None, Some(dialing.shared()));
                entry.users += 1;
                task = Some((entry.target.clone(), outcome));
            }
            state.remotes.entries[self.id].dialing.clone()
        });
        if let Some((target, outcome)) = task {
            let remote = Self { endpoint: self.endpoint.clone(), id: self.id };
            self.endpoint.runtime.spawn(remote.dial_and_keep(target, outcome));
        }
        dialing
    }

    async fn dial_and_keep(
        self,
        (address, link): (Address, LinkKind),
        outcome: oneshot::Sender<Result<(), Error>>,
    ) {
        let (endpoint, remote, started) = (self.endpoint.clone(), self.id, self.endpoint.now());
        // Boxed, so that an open connection's task does not keep the handshake's memory.
        let dialed = Box::pin(self.dial_with_failover(&address, link)).await;
        let (error, now) = (dialed.as_ref().err().cloned(), endpoint.now());
        let _dialing = endpoint.with(|state| {
            let entry = &mut state.remotes.entries[remote];
            if let Ok((connection, choice)) = &dialed {
                entry.connection = Some(connection.place());
                entry.choice = choice.clone();
            }
            entry.attempts.record(endpoint.config.backoff, started, now, error.clone());
            entry.dialing.take()
        });
        drop(self);
        let _ = outcome.send(error.map_or(Ok(()), Err));
        match dialed {
            Ok((connection, _)) => failover::keep(endpoint, remote, address, connection).await,
            Err(error) => tracing::debug!(%error, "an attempt to connect has failed"),
        }
    }
}

fn stopped() -> Error {
    Error::new(ErrorKind::Unreachable, "the runtime of the channel's endpoint has shut down")
}

impl Drop for Remote {
    fn drop(&mut self) {
        let now = self.endpoint.now();
        self.endpoint.with(|state| {
            let entry = &mut state.remotes.entries[self.id];
            entry.users -= 1;
            entry.unused_since = now;
        });
    }
}
