//! Moves the packets between this host's processes and one group of other hosts.
//!
//! It runs no protocol of its own: quota, windows and deadlines are the processes', from end to end.
//!
//! | To follow | Start at |
//! |---|---|
//! | A short packet that leaves | `requests`, `fair`, `departures` |
//! | One that comes | `arrivals`, `endpoint`, `rings` |
//! | A chunk, or part of an attachment | `fetching` |
//! | A session's life | `session`, `frame`, `tables` |

mod arrivals;
#[cfg(any(test, feature = "_benchmarks"))]
pub(crate) mod benchmarks;
mod departures;
mod endpoint;
mod fair;
mod fetching;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod pins;
mod requests;
#[cfg(any(test, fuzzing, feature = "_benchmarks"))]
mod rig;
mod rings;
mod session;
mod tables;
#[cfg(test)]
mod tests;
mod trunk;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::Waker;
use std::time::Duration;

use tokio::sync::oneshot;

use self::arrivals::Arrivals;
use self::departures::{Scratch, transmit};
use self::endpoint::Endpoint;
pub(super) use self::endpoint::{Doorbells, EndpointName};
pub(super) use self::fair::Tenant;
use self::fetching::Window;
use self::frame::{Body, Open};
use self::rings::Rings;
use self::session::Session;
use self::tables::Tables;
pub(super) use self::tables::{Ticket, Tickets};
use self::trunk::Trunk;
pub(super) use self::trunk::TrunkInfo;
use super::MultiplexerStats;
use super::poller::{Poller, Source};
use super::tcp::Sockets;
use crate::link::sealing::Seal;
use crate::link::shm::segment::{Broken, BufferNotice, Descriptor, Kind, MultiplexerSegment};
use crate::link::trunk::{Events, TrunkId};
use crate::link::verbs::trunks::{Factory, Pairs, Port};
use crate::link::{LinkKind, Token};
use crate::units::{Lane, SHORT_SLOT_BYTES, Time};

/// The time between two rounds of maintenance, while there is traffic and once there has been none.
const TICK: Duration = Duration::from_millis(100);
const QUIET_TICK: Duration = Duration::from_secs(1);
const QUIET_AFTER: Duration = Duration::from_secs(3);
/// While it is awake on RDMA, it looks for doorbells after this time and this many turns.
const POLL_INTERVAL: (Duration, u32) = (Duration::from_micros(20), 8);
/// A segment that has been unused for this long is no longer polled, and asks for its doorbell.
const COOL_AFTER: Duration = Duration::from_millis(10);

/// What all of a multiplexer's switches have in common.
#[derive(Clone)]
pub(super) struct Shared {
    pub(super) tickets: Tickets,
    /// The bulk bytes that are on their way to the host.
    pub(super) window: Arc<AtomicUsize>,
    /// How long a trunk stays open with no sessions.
    pub(super) idle_timeout: Duration,
}

/// A connection to another multiplexer whose handshake is done.
pub(super) struct NewTrunk {
    /// One for each lane, or just the handshake's if it has `pairs`.
    pub(super) sockets: Vec<OwnedFd>,
    pub(super) pairs: Option<Pairs>,
    pub(super) seal: Option<Box<Seal>>,
    pub(super) is_dialed: bool,
}

pub(super) struct Switch {
    // Fields drop in order: the NIC stops before the memory that it uses is let go.
    port: Option<Port>,
    sockets: Sockets,
    rings: Rings,
    tables: Tables,
    window: Window,
    group: usize,
    idle_timeout: Duration,
    poller: Arc<Poller>,
    waker: Waker,
    scratch: Scratch,
    opened: Vec<u8>,
    /// When, and after how many more turns, it next looks at the poller.
    next_poll: (Time, u32),
    next_cooling: Time,
    ticked_at: Time,
    busy_at: Time,
    /// The last turn has left work that nothing else will announce.
    has_more: bool,
}

/// Lends the switch's tables to a wire, for what that has to report.
macro_rules! arrivals {
    ($switch:ident) => {
        &mut Arrivals {
            tables: &mut $switch.tables,
            window: &mut $switch.window,
            opened: &mut $switch.opened,
        }
    };
}

impl Switch {
    /// Must be called within a tokio runtime.
    pub(super) fn new(group: usize, poller: Arc<Poller>, shared: Shared) -> Self {
        let (rings, scratch, opened, next_poll, next_cooling, ticked_at, busy_at, has_more) =
            Default::default();
        Self {
            port: None,
            sockets: Sockets::new(poller.clone()),
            rings,
            tables: Tables::new(shared.tickets),
            window: Window::new(shared.window),
            group,
            idle_timeout: shared.idle_timeout,
            waker: poller.clone().into(),
            poller,
            scratch,
            opened,
            next_poll,
            next_cooling,
            ticked_at,
            busy_at,
            has_more,
        }
    }

    /// What its `rdma` trunks are made from, once it has a port.
    pub(super) fn factory(&self) -> Result<Option<Arc<Factory>>, &'static str> {
        match &self.port {
            Some(port) if port.is_broken() => Err("its device has failed, and is being closed"),
            port => Ok(port.as_ref().map(|port| port.factory().clone())),
        }
    }

    pub(super) fn set_port(&mut self, port: Port) -> io::Result<()> {
        self.poller.add(port.notifications(), Source::Port).map(|()| self.port = Some(port))
    }

    pub(super) fn add_trunk(&mut self, new: NewTrunk, now: Time) -> io::Result<TrunkInfo> {
        let NewTrunk { sockets, pairs, seal, is_dialed } = new;
        let id = TrunkId(self.tables.trunks.all.vacant_key() as u32);
        let link = if pairs.is_some() { LinkKind::Rdma } else { LinkKind::Tcp };
        let port = self.port.as_mut().filter(|port| pairs.iter().all(|it| port.can_take(it)));
        if pairs.is_some() && port.is_none() {
            return Err(io::Error::other("the RDMA device has failed"));
        }
        self.sockets.insert(id, sockets)?;
        port.zip(pairs).into_iter().for_each(|(port, pairs)| port.insert(id, pairs, now));
        let trunk = Trunk::new((self.group, id, link), seal, is_dialed, now);
        Ok(self.tables.trunks.all.vacant_entry().insert(trunk).info.clone())
    }

    /// Sends a full packet. The receiver is told when one has come back.
    pub(super) fn probe(&mut self, trunk: &TrunkInfo) -> oneshot::Receiver<()> {
        let (prover, proof) = oneshot::channel();
        if trunk.is_alive() {
            self.tables.trunks.all[trunk.id.index()].prover = Some(prover);
            self.tables.trunks.say(trunk.id, 0, Body::Probe(vec![0; SHORT_SLOT_BYTES - 32]));
        }
        proof
    }

    pub(super) fn close_trunk(&mut self, trunk: &TrunkInfo, cause: &str) {
        if trunk.is_alive() {
            self.has_more = true;
            self.tables.trunks.fail(trunk.id, cause.into());
        }
    }

    /// Keeps a session for the process that knows `claim`. Returns false if the trunk has gone.
    pub(super) fn open(
        &mut self,
        trunk: &TrunkInfo,
        tenant: Tenant,
        ticket: Token,
        claim: u64,
    ) -> bool {
        let open = |session| {
            Body::Open(Open { session, ticket: ticket.to_bytes().into(), tenant: tenant.0 })
        };
        trunk
            .is_alive()
            .then(|| self.tables.add_session(Session::new(trunk.id, tenant, None), claim, open))
            .is_some()
    }

    pub(super) fn has_claim(&self, claim: u64) -> bool {
        self.tables.claims.contains_key(&claim)
    }

    /// Ends the session that was kept for `claim`, unless it has been taken.
    pub(super) fn withdraw(&mut self, claim: u64) {
        requests::withdraw(&mut self.tables, claim);
    }

    /// Starts to serve a segment. Returns a number that names it until [`Self::hang_up`].
    pub(super) fn attach(
        &mut self,
        name: EndpointName,
        segment: MultiplexerSegment,
        doorbells: Doorbells,
    ) -> io::Result<u32> {
        let endpoints = &mut self.tables.endpoints;
        self.poller.add_doorbell(doorbells.eventfd(), endpoints.all.vacant_key())?;
        let id = endpoints.all.insert(Endpoint::new(name, segment, doorbells)) as u32;
        endpoints.touch(id);
        Ok(id)
    }

    /// Takes the buffers that a process shows or withdraws. The `file` is for the last notice.
    pub(super) fn handle_notices(&mut self, id: u32, bytes: &[u8], mut file: Option<OwnedFd>) {
        let pins = &mut self.tables.endpoints.touch(id).pins;
        let pinning = (self.port.as_ref().map(Port::pinner), &self.tables.blocking_tasks);
        let outcome = bytes.iter().zip(1..).try_for_each(|(&byte, count)| {
            let file = file.take_if(|_| count == bytes.len());
            pins.replace(BufferNotice::from_byte(byte), file, pinning)
        });
        file.into_iter().for_each(|file| self.tables.blocking_tasks.discard(file));
        self.tables.wants_review = true;
        if let Err(cause) = outcome {
            self.detach(id, &cause);
        }
    }

    /// The process's socket has ended.
    pub(super) fn hang_up(&mut self, id: u32) {
        self.tables.endpoints.touch(id);
        // Its last replies, and its reasons for leaving, are still in the ring.
        let taken = (0..8).try_for_each(|_| requests::take(&mut self.tables, id).map(drop));
        self.detach(id, &taken.err().unwrap_or(Broken::Closed));
        self.has_more = true;
        self.tables.endpoints.all[id as usize].doorbells = None;
    }

    /// Adds what it holds to `stats`, and returns the endpoint of each segment.
    pub(super) fn count(
        &self,
        stats: &mut MultiplexerStats,
    ) -> impl Iterator<Item = EndpointName> + use<'_> {
        let Tables { endpoints, trunks, sessions, packets, copied_bytes, .. } = &self.tables;
        stats.sessions += sessions.len() as u64;
        stats.trunks += trunks.all.iter().filter(|(_, trunk)| trunk.is_alive()).count() as u64;
        stats.queue_pairs += self.port.as_ref().map_or(0, Port::queue_pairs) as u64;
        stats.buffered_bytes +=
            endpoints.all.iter().map(|(_, it)| it.buffered_bytes() as u64).sum::<u64>();
        stats.rings += self.rings.count() as u64;
        stats.packets += packets;
        stats.copied_bytes += copied_bytes;
        endpoints.all.iter().filter(|(_, it)| it.is_attached()).map(|(_, it)| it.name)
    }

    pub(super) fn trunks(&self) -> usize {
        self.tables.trunks.all.len()
    }

    pub(super) fn has_sessions(&self) -> bool {
        !self.tables.sessions.is_empty()
    }

    pub(super) fn segments_of(&self, tenant: Tenant) -> usize {
        self.tables.endpoints.all.iter().filter(|(_, it)| it.name.0 == tenant).count()
    }

    /// Does a bounded amount of everything. Returns whether there was anything to do.
    pub(super) fn turn(&mut self, now: Time) -> bool {
        self.tables.now = now;
        let mut is_busy = std::mem::take(&mut self.has_more);
        self.next_poll.1 = self.next_poll.1.saturating_sub(1);
        if self.sockets.are_in_use() || self.next_poll.1 == 0 && now >= self.next_poll.0 {
            is_busy |= self.poll_sources();
        }
        if let Some(port) = &mut self.port {
            is_busy |= port.poll(arrivals!(self));
        }
        for index in 0..self.tables.endpoints.hot.len() {
            let id = self.tables.endpoints.hot[index];
            is_busy |=
                requests::take(&mut self.tables, id).unwrap_or_else(|it| self.detach(id, &it));
        }
        if !self.tables.unplaced.is_empty() {
            is_busy |= fetching::place_offers(&mut self.tables);
        }
        if is_busy {
            self.busy_at = now;
        }
        if now >= self.ticked_at + TICK {
            self.tick();
            is_busy = true;
        }
        if is_busy {
            self.finish_turn();
        }
        if now >= self.next_cooling {
            self.next_cooling = now + COOL_AFTER;
            self.cool(|endpoint| !std::mem::take(&mut endpoint.was_used));
        }
        is_busy
    }

    /// Sends what the turn has queued, and tells the processes.
    fn finish_turn(&mut self) {
        if self.tables.wants_review | self.tables.blocking_tasks.take_news() {
            self.review();
        }
        if !self.tables.trunks.line.is_empty() {
            self.window.schedule(&mut self.tables, self.port.as_mut());
        }
        let mut index = 0;
        while let Some(&id) = self.tables.trunks.active.get(index) {
            let has_answers = !self.tables.trunks.all[id.index()].answers.is_empty();
            let has_sent =
                self.transmit(id, Lane::Short) | (has_answers && self.transmit(id, Lane::Bulk));
            let trunk = &mut self.tables.trunks.all[id.index()];
            trunk.is_active = trunk.is_alive() && trunk.has_backlog();
            self.has_more |= has_sent && trunk.is_active;
            match trunk.is_active {
                true => index += 1,
                false => _ = self.tables.trunks.active.swap_remove(index),
            }
        }
        while let Some((id, cause)) = self.tables.trunks.failures.pop() {
            self.close_wire(id, &cause);
        }
        self.has_more |= self.tables.wants_review;
        let endpoints = &mut self.tables.endpoints;
        endpoints.hot.iter().for_each(|&id| endpoints.all[id as usize].flush());
    }

    #[inline(always)]
    fn transmit(&mut self, id: TrunkId, lane: Lane) -> bool {
        let (tables, scratch) = (&mut self.tables, &mut self.scratch);
        let trunk = &tables.trunks.all[id.index()];
        match &mut self.port {
            _ if !trunk.is_alive() => false,
            Some(port) if trunk.is_rdma() => {
                transmit(tables, (id, lane), port.writer(id, lane), scratch)
            }
            _ => transmit(tables, (id, lane), self.sockets.writer(id, lane), scratch),
        }
    }

    #[cold]
    fn close_wire(&mut self, id: TrunkId, cause: &str) {
        let trunk = &self.tables.trunks.all[id.index()];
        let (is_rdma, sessions) = (trunk.is_rdma(), trunk.sessions);
        match sessions {
            0 => tracing::debug!(cause, "trunk closed"),
            _ => tracing::warn!(cause, sessions, "trunk failed"),
        }
        self.tables.on_trunk_failed(id, cause);
        self.sockets.remove(id);
        match &mut self.port {
            Some(port) if is_rdma => port.close(id, &self.tables.blocking_tasks),
            _ => arrivals!(self).closed(id),
        }
        (self.has_more, self.busy_at) = (true, self.tables.now);
    }

    fn poll_sources(&mut self) -> bool {
        self.next_poll = (self.tables.now + POLL_INTERVAL.0, POLL_INTERVAL.1);
        let sources = self.poller.ready();
        for &source in &sources {
            match source {
                Source::Waker => self.poller.take_wakeups(),
                Source::Port => {
                    self.port.iter_mut().for_each(|it| it.take_notifications(arrivals!(self)))
                }
                Source::Socket(trunk, lane) => self.sockets.attend(trunk, lane, arrivals!(self)),
                Source::Doorbell(id) => _ = self.tables.endpoints.touch(id as u32),
            }
        }
        self.tables.blocking_tasks.remember(&self.waker);
        !sources.is_empty() || self.tables.blocking_tasks.has_news()
    }

    /// Returns true, since that is progress.
    #[cold]
    fn detach(&mut self, id: u32, cause: &Broken) -> bool {
        let endpoint = &mut self.tables.endpoints.all[id as usize];
        if !endpoint.is_attached() {
            return false;
        }
        endpoint.doorbells.iter().for_each(|it| self.poller.remove(it.eventfd()));
        let (user, pid) = (endpoint.name.0.0 >> 32, endpoint.name.0.0 as u32);
        match cause {
            Broken::Closed => tracing::info!(pid, user, "detached"),
            _ => tracing::warn!(pid, user, %cause, "detached"),
        }
        for session in endpoint.detach() {
            self.tables.leave(session, "the peer's process has left its multiplexer");
        }
        true
    }

    /// Starts and ends the pinning of memory.
    fn review(&mut self) {
        self.tables.wants_review = false;
        self.port.iter_mut().for_each(|port| self.rings.review(&mut self.tables, port));
        let (Tables { now, endpoints, blocking_tasks, .. }, mut ended) =
            (&mut self.tables, Vec::new());
        for (id, endpoint) in &mut endpoints.all {
            if let Some(port) = &self.port {
                let (memory, in_use) = (endpoint.memory().clone(), endpoint.areas_in_use());
                endpoint.pins.review_areas((*now, port.pinner(), blocking_tasks), &memory, in_use);
            }
            if endpoint.is_heard() {
                ended.extend(
                    std::iter::from_fn(|| endpoint.pins.poll_pinning()).map(|it| (id as u32, it)),
                );
            }
        }
        for (id, (slot, is_pinned)) in ended {
            let kind = if is_pinned { Kind::Pinned } else { Kind::NotPinned };
            endpoints.touch(id).report(Descriptor { slot, ..Descriptor::new(kind, 0) }, None);
        }
    }

    fn tick(&mut self) {
        let now = self.tables.now;
        (self.ticked_at, self.tables.ticks) = (now, self.tables.ticks.wrapping_add(1));
        self.tables.wants_review = true;
        self.window.release_stalled(&mut self.tables);
        if self.tables.ticks.is_multiple_of(16) {
            self.sockets.rest();
        }
        if let Some(port) = &mut self.port {
            let blocking_tasks = self.tables.blocking_tasks.clone();
            port.maintain(now, &blocking_tasks, arrivals!(self));
        }
        let Tables { endpoints, trunks, blocking_tasks, .. } = &mut self.tables;
        // The end that has called closes first, so that it never opens a session on a closing trunk.
        let limit =
            |trunk: &Trunk| self.idle_timeout.saturating_mul(if trunk.is_dialed { 1 } else { 2 });
        let idle = trunks
            .all
            .iter()
            .filter(|(_, it)| it.sessions == 0 && now >= it.idle_since + limit(it));
        let idle: Vec<_> = idle.map(|(_, trunk)| trunk.info.id).collect();
        idle.into_iter().for_each(|id| trunks.fail(id, "it was idle".into()));
        trunks
            .all
            .retain(|_, it| !it.is_closed || it.sessions > 0 || it.is_active || it.is_in_line);
        let gone = endpoints.all.iter().filter(|(_, it)| it.can_be_forgotten() && !it.is_hot);
        let gone: Vec<_> = gone.map(|(id, _)| id).collect();
        gone.into_iter().for_each(|id| blocking_tasks.discard(endpoints.all.remove(id)));
        self.retire_broken_port();
    }

    /// What the processes have pinned is of no use with the next port, so they attach afresh.
    fn retire_broken_port(&mut self) {
        if self.port.as_ref().is_some_and(|port| port.is_broken() && port.queue_pairs() == 0) {
            let ids: Vec<_> = self.tables.endpoints.all.iter().map(|(id, _)| id as u32).collect();
            ids.into_iter().for_each(|id| _ = self.detach(id, &Broken::Closed));
            if let Some(port) = self
                .port
                .take_if(|_| self.rings.count() == 0 && self.tables.ring_requests.is_empty())
            {
                self.poller.remove(port.notifications());
                self.tables.blocking_tasks.discard(port);
            }
        }
    }

    /// Arms the segments that `is_idle` picks. Returns whether any of those has news after all.
    fn cool(&mut self, mut is_idle: impl FnMut(&mut Endpoint) -> bool) -> bool {
        let (Tables { endpoints, unplaced, sessions, .. }, mut any_news) =
            (&mut self.tables, false);
        endpoints.hot.retain(|&id| {
            let endpoint = &mut endpoints.all[id as usize];
            if is_idle(endpoint) {
                let mut owners =
                    unplaced.iter().filter_map(|it| sessions[it.session as usize].owner);
                endpoint.flush();
                endpoint.is_hot = endpoint.arm(owners.any(|owner| owner.endpoint == id));
                any_news |= endpoint.is_hot;
                endpoint.is_hot.then(|| endpoint.disarm());
            }
            endpoint.is_hot
        });
        any_news
    }

    /// Has anything new make the poller readable. Returns how long it may then sleep, unless there is
    /// something to do after all.
    pub(super) fn prepare_to_sleep(&mut self, now: Time) -> Option<Duration> {
        let mut has_work = self.cool(|_| true);
        if let Some(port) = self.port.as_mut().filter(|_| !has_work) {
            let trunks = &self.tables.trunks;
            port.arm(!trunks.active.is_empty(), arrivals!(self));
            has_work = port.poll(arrivals!(self));
        }
        self.has_more |= has_work || !self.tables.trunks.failures.is_empty();
        let tick = if now < self.busy_at + QUIET_AFTER { TICK } else { QUIET_TICK };
        if !self.has_more {
            self.next_poll = Default::default();
        }
        (!self.has_more).then(|| (self.ticked_at + tick).since(now))
    }
}
