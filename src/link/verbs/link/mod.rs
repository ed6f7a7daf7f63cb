//! The link itself: its state, and how it delivers what the device reports.

mod connection;
mod inbox;
mod loans;
#[cfg(test)]
mod on_device;
mod pool;
mod registry;
mod resources;
mod sending;
mod wakeups;

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use connection::{Closing, Connection, Joined, Joining, Operation};
use inbox::{Delivery, Inbox};
use loans::{MAX_READS, READ_BYTES, VerbsLanding, Windows};
use resources::Resources;
use sending::Burst;
use wakeups::Wakeups;

use super::dimensions::{SLOT_BYTES, SPARE_SLOTS};
use super::sys::{AsyncEvent, Chain, CompletionQueue, Device};
use super::tracker::{Shortage, WorkTracker};
use super::{Priority, QueuePairAddress, Route, VerbsError, VerbsOptions};
use crate::congestion::{Path, Signals};
use crate::link::{Geometry, Landing, Lending, Lent, Link, Loan, Sink, Usage};
use crate::units::{ConnectionId, Lane};

/// A send costs a doorbell and a completion, which this many small frames make negligible.
const BATCH_FRAMES: u32 = 16;

/// About 20 s of maintenance. A peer that posts no buffers is retried without end, and would
/// otherwise keep its part of the shared send pool for ever.
const STUCK_SENDER_CHECKS: u32 = 200;

/// All of a worker's connections on one RDMA device.
pub(crate) struct VerbsLink {
    // Fields drop in order: queue pairs before their buffers.
    connections: Vec<Option<Connection>>,
    windows: Windows,
    wakeups: Wakeups,
    resources: Resources,
    device: Arc<Device>,

    device_name: String,
    path: Path,
    ack_timeout: Duration,
    priorities: [Priority; 2],
    /// What it offers as [`QueuePairAddress::reads`].
    reads: u8,

    tracker: WorkTracker,
    burst: Burst,
    chain: Chain,
    closing: Vec<Closing>,
    /// Connections whose operations wait for room in their send queue.
    blocked: Vec<ConnectionId>,
    /// What has been taken from the device, or has happened in a call, and is yet to be delivered.
    inbox: Inbox,
    events: Vec<AsyncEvent>,
    notices: Vec<Notice>,
    /// Why the link can serve no connection any more.
    broken: Option<String>,
}

enum Notice {
    Writable(ConnectionId),
    Failed(ConnectionId, String),
    Released(ConnectionId),
}

impl VerbsLink {
    /// Opens the route's device. Must be called within a tokio runtime.
    pub(crate) fn open(route: &Route, options: &VerbsOptions) -> Result<Self, VerbsError> {
        Self::on_device(Arc::new(Device::open(&route.device)?), route, options)
    }

    fn on_device(
        device: Arc<Device>,
        route: &Route,
        options: &VerbsOptions,
    ) -> Result<Self, VerbsError> {
        let (resources, tracker) = Resources::open(&device, route.port, options)?;
        let (windows, reads) = device.lending_limits(resources.dimensions.max_connections())?;
        let can_lend = windows > 0 && options.attachment_cap() > 0;
        let mut link = Self {
            connections: Vec::new(),
            windows: Windows::new(windows),
            wakeups: Wakeups::new(&device, &resources.completions)?,
            resources,
            device,
            device_name: route.device.clone(),
            path: Path::of_port(route.rate, route.address.mtu),
            ack_timeout: options.ack_timeout(),
            priorities: options.priorities,
            reads: if can_lend { reads.min(MAX_READS) } else { 0 },
            tracker,
            burst: Burst::default(),
            chain: Chain::default(),
            closing: Vec::new(),
            blocked: Vec::new(),
            inbox: Inbox::default(),
            events: Vec::new(),
            notices: Vec::new(),
            broken: None,
        };
        link.post_receives();
        link.check_working()?;
        Ok(link)
    }

    /// Whether connections on `route` belong on this link. A link that has failed serves none,
    /// so that a new one is opened in its place.
    pub(crate) fn serves(&self, route: &Route) -> bool {
        self.broken.is_none() && self.device_name == route.device
    }

    /// Makes a connection's queue pairs, and returns what the peer must know of them.
    pub(crate) fn create(
        &mut self,
        id: ConnectionId,
        route: &Route,
    ) -> Result<QueuePairAddress, VerbsError> {
        self.check_working()?;
        if self.connection(id).is_some() {
            return Err(VerbsError::OutOfOrder);
        }
        let queue_bytes = self.resources.next_connection_bytes(&self.tracker);
        if queue_bytes > 0 {
            self.resources.allowance.reserve(queue_bytes)?;
        }
        self.add_connection(id, route)
            .inspect_err(|_| self.resources.allowance.reservation.shrink(queue_bytes))
    }

    fn add_connection(
        &mut self,
        id: ConnectionId,
        route: &Route,
    ) -> Result<QueuePairAddress, VerbsError> {
        let pairs = self.resources.new_queue_pairs(route.port)?;
        let (connection, address) = Connection::new(pairs, route, self.reads);
        self.tracker.open(id, address.numbers)?;
        if self.connections.len() <= id.index() {
            self.connections.resize_with(id.index() + 1, || None);
        }
        self.connections[id.index()] = Some(connection);
        Ok(address)
    }

    pub(crate) fn begin_joining(
        &mut self,
        id: ConnectionId,
        peer: &QueuePairAddress,
    ) -> Result<Joining, VerbsError> {
        let connection = self.awaiting_peer(id)?;
        Ok(connection.begin_joining(peer, self.ack_timeout, self.priorities, self.reads))
    }

    pub(crate) fn end_joining(
        &mut self,
        id: ConnectionId,
        joined: Joined,
    ) -> Result<(), VerbsError> {
        self.awaiting_peer(id)?;
        self.connections[id.index()].iter_mut().for_each(|it| it.end_joining(&joined));
        if self.tracker.connect(id, joined.mtu, joined.peer_psns) {
            self.notify(Notice::Writable(id));
        }
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn connect(
        &mut self,
        id: ConnectionId,
        peer: &QueuePairAddress,
    ) -> Result<(), VerbsError> {
        let joined = self.begin_joining(id, peer)?.run()?;
        self.end_joining(id, joined)
    }

    fn awaiting_peer(&self, id: ConnectionId) -> Result<&Connection, VerbsError> {
        self.check_working()?;
        self.connection(id).filter(|_| self.tracker.awaits_peer(id)).ok_or(VerbsError::OutOfOrder)
    }

    fn check_working(&self) -> Result<(), VerbsError> {
        self.broken.clone().map_or(Ok(()), |cause| Err(VerbsError::Broken(cause)))
    }
}

impl Link for VerbsLink {
    fn geometry(&self) -> Geometry {
        Geometry {
            path: self.path,
            signals: Signals::LIVE,
            bulk_slot_bytes: SLOT_BYTES[Lane::Bulk.index()] as u32,
            connection_slots: self.resources.dimensions.connection_slots(),
            batch_frames: BATCH_FRAMES,
            is_byte_stream: false,
            is_relayed: false,
        }
    }

    fn provision(&mut self, lane: Lane, slots: u32) -> u32 {
        loop {
            let pool = self.resources.receive_pool(lane);
            let provided = pool.slots().saturating_sub(SPARE_SLOTS[lane.index()]);
            if provided >= slots || !self.resources.grow_receive_pool(lane) {
                return provided;
            }
            self.tracker.grow_receive_pool(lane, self.resources.receive_pool(lane).slots());
            self.post_receives();
        }
    }

    fn can_send(&mut self, id: ConnectionId, lane: Lane) -> bool {
        loop {
            match self.tracker.room(id, lane) {
                Ok(()) => return true,
                Err(Shortage::Buffer) if self.resources.grow_send_pool(lane) => {
                    self.tracker.grow_send_pool(lane, self.resources.send_pool(lane).slots());
                    if self.tracker.has_turns() {
                        self.wakeups.wake();
                    }
                }
                Err(_) => {
                    self.tracker.refuse(id, lane);
                    return false;
                }
            }
        }
    }

    fn send(&mut self, id: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        if !self.burst.is_for(id) {
            self.post_burst();
        }
        let Some(Some(connection)) = self.connections.get(id.index()) else { return };
        let (pair, pool) = (connection.pair(lane), self.resources.send_pool(lane));
        if !self.burst.stage(id, lane, [head, body], pair, pool, &mut self.tracker) {
            self.fail(id, format!("a packet was sent on the {lane} lane without room"));
        }
    }

    fn flush(&mut self, _: ConnectionId) {
        self.post_burst();
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        let mut busy = self.deliver_batch(sink);
        if busy {
            self.resume_operations();
        }
        if !self.events.is_empty() {
            self.handle_events();
        }
        if !self.closing.is_empty() {
            self.advance_closing(Instant::now(), sink);
        }
        busy |= self.tracker.has_turns() || !self.notices.is_empty();
        if busy {
            self.tracker.call_waiters(|connection| sink.writable(connection));
            self.deliver_notices(sink);
        }
        busy
    }

    fn poll_sleep(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.has_news() && self.broken.is_none() {
            let looked = (self.wakeups.arm(cx, &mut self.events))
                .and_then(|()| self.inbox.poll(&self.resources.completions));
            self.break_on_error(looked);
        }
        if self.has_news() {
            return Poll::Ready(());
        }
        self.wakeups.remember(cx.waker());
        Poll::Pending
    }

    fn maintain(&mut self, sink: &mut dyn Sink) {
        let read = self.device.take_events(&mut self.events);
        self.break_on_error(read);
        for id in self.tracker.stuck_senders(STUCK_SENDER_CHECKS) {
            self.fail(id, "the peer has taken none of the packets that it gave quota for".into());
        }
        self.receive(sink);
        self.recover_swallowed_slots();
        self.resume_operations();
        self.resources.maintain();
    }

    /// Starts a close that loses no shared slot, and reuses no buffer too soon.
    fn close(&mut self, id: ConnectionId) {
        if self.closing.iter().any(|closing| closing.id == id) {
            return;
        }
        self.post_burst();
        self.notices.retain(|notice| {
            let (Notice::Writable(it) | Notice::Failed(it, _) | Notice::Released(it)) = notice;
            *it != id
        });
        let Some(Some(connection)) = self.connections.get(id.index()) else {
            return self.notify(Notice::Released(id));
        };
        let (now, working) = (Instant::now(), self.tracker.close(id));
        let mut closing = Closing::new(id, now);
        closing.advance(connection, !working || self.tracker.has_sent_all(id), now);
        self.closing.push(closing);
    }

    fn may_have_news(&mut self) -> bool {
        self.poll_device();
        self.has_news()
    }

    fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    fn lending(&mut self) -> Option<&mut dyn Lending> {
        Some(self)
    }

    fn usage(&self) -> Usage {
        Usage {
            queue_pairs: 2 * u64::from(self.tracker.connections()),
            pinned_bytes: self.resources.allowance.reservation.bytes(),
        }
    }
}

impl Lending for VerbsLink {
    fn read_bytes(&mut self, id: ConnectionId) -> u32 {
        if self.connection(id).is_some_and(Connection::can_read) { READ_BYTES } else { 0 }
    }

    fn lend(&mut self, id: ConnectionId, bytes: &[u8]) -> Lent {
        let Some(Some(connection)) = self.connections.get_mut(id.index()) else {
            return Lent::Refused;
        };
        connection.lend(bytes, &mut self.windows, &mut self.resources)
    }

    fn reclaim(&mut self, id: ConnectionId, loan: Loan) {
        self.enqueue(id, Operation::Invalidate(loan));
    }

    fn prepare(
        &mut self,
        _: ConnectionId,
        size: usize,
        can_wait: bool,
    ) -> Option<Box<dyn Landing>> {
        Some(Box::new(VerbsLanding::new(&mut self.resources, size, can_wait)?))
    }

    fn lends_messages(&self) -> bool {
        self.resources.allowance.registry.takes_messages()
    }

    fn prepare_for_message(&mut self, size: usize) -> Option<Box<dyn Landing>> {
        Some(Box::new(VerbsLanding::for_message(&mut self.resources, size)?))
    }

    fn read(&mut self, id: ConnectionId, loan: Loan, range: Range<usize>, landing: &dyn Landing) {
        let into = VerbsLanding::hold(landing, &range);
        self.enqueue(id, Operation::Read { loan, range, into });
    }

    fn start(&mut self, id: ConnectionId) {
        // Sends that are staged have their places in the queue already.
        self.post_burst();
        let Some(Some(connection)) = self.connections.get_mut(id.index()) else { return };
        let on_full = || self.blocked.extend((!self.blocked.contains(&id)).then_some(id));
        if let Err(error) = connection.start(id, &mut self.tracker, on_full) {
            self.fail(id, error.to_string());
        }
    }
}

impl VerbsLink {
    fn has_news(&self) -> bool {
        !(self.inbox.is_empty() && self.events.is_empty() && self.notices.is_empty())
            || self.tracker.has_turns()
    }

    /// Delivers a batch of completions, posts their slots again, and returns whether there were any.
    /// It ends with the first chunk that follows a short packet, so that a call is answered soon.
    fn deliver_batch(&mut self, sink: &mut dyn Sink) -> bool {
        let mut delivered = 0;
        // More may have come since a batch that is already here was taken.
        if self.inbox.has_batch() {
            Lane::BOTH.into_iter().for_each(|lane| sink.left_behind(lane));
        }
        loop {
            let (count, has_short_packets) = self.deliver_all_but_chunks(sink);
            delivered += count + usize::from(self.inbox.has_chunks() && self.deliver_chunk(sink));
            if has_short_packets
                || !self.inbox.has_chunks()
                || delivered >= 2 * CompletionQueue::BATCH
            {
                break;
            }
        }
        if self.inbox.has_chunks() {
            sink.left_behind(Lane::Bulk);
        }
        if delivered > 0 {
            self.post_receives();
        }
        delivered > 0
    }

    /// Polls the device once, and delivers all but the chunks. Returns how many completions it had,
    /// and whether any was a short packet.
    fn deliver_all_but_chunks(&mut self, sink: &mut dyn Sink) -> (usize, bool) {
        self.poll_device();
        let (inbox, mut delivery) = self.delivery(sink);
        inbox.deliver_all_but_chunks(&mut delivery)
    }

    fn deliver_chunk(&mut self, sink: &mut dyn Sink) -> bool {
        let (inbox, mut delivery) = self.delivery(sink);
        inbox.deliver_chunk(&mut delivery)
    }

    #[inline]
    fn delivery<'a>(&'a mut self, sink: &'a mut dyn Sink) -> (&'a mut Inbox, Delivery<'a>) {
        let Self { inbox, tracker, resources, connections, windows, .. } = self;
        (inbox, Delivery { tracker, resources, connections, windows, sink })
    }

    #[inline]
    fn poll_device(&mut self) {
        let polled = self.inbox.poll(&self.resources.completions);
        self.break_on_error(polled);
    }

    fn post_receives(&mut self) {
        for lane in Lane::BOTH {
            let posted = self.resources.post_receives(lane, &mut self.tracker, &mut self.chain);
            self.break_on_error(posted);
        }
    }

    fn post_burst(&mut self) {
        let Some(id) = self.burst.end() else { return };
        for lane in Lane::BOTH {
            let Some(connection) = &self.connections[id.index()] else { return };
            let (pair, pool) = (connection.pair(lane), self.resources.send_pool(lane));
            let posted = self.burst.post(id, lane, pair, pool, &mut self.tracker, &mut self.chain);
            posted.unwrap_or_else(|error| self.fail(id, error.to_string()));
        }
    }

    /// Posts what has been waiting for completions to make room.
    #[inline]
    fn resume_operations(&mut self) {
        if !self.blocked.is_empty() {
            mem::take(&mut self.blocked).into_iter().for_each(|id| self.start(id));
        }
    }

    fn enqueue(&mut self, id: ConnectionId, operation: Operation) {
        if let Some(Some(connection)) = self.connections.get_mut(id.index()) {
            connection.enqueue(operation);
        }
    }

    fn advance_closing(&mut self, now: Instant, sink: &mut dyn Sink) {
        let over = self.closing.extract_if(.., |closing| {
            let connection = self.connections[closing.id.index()].as_ref();
            let is_idle = self.tracker.has_sent_all(closing.id);
            connection.is_none_or(|connection| closing.advance(connection, is_idle, now))
        });
        let finished: Vec<_> = over.map(|closing| closing.id).collect();
        if !finished.is_empty() {
            self.destroy(&finished, sink);
        }
    }

    fn destroy(&mut self, finished: &[ConnectionId], sink: &mut dyn Sink) {
        // mlx5 discards a queue pair's unpolled completions as it is destroyed.
        self.deliver_backlog(sink);
        let mut destroyed = Vec::with_capacity(finished.len());
        for &id in finished {
            if let Some(connection) = self.connections[id.index()].take() {
                destroyed.push((id, Lane::BOTH.map(|lane| connection.pair(lane).expected_psn())));
            }
        }
        // Other drivers keep them. None may be left when the number or identifier is used again.
        self.deliver_backlog(sink);

        for (id, expected_psns) in destroyed {
            self.tracker.forget(id, expected_psns);
            let queue_bytes = self.resources.next_connection_bytes(&self.tracker);
            self.resources.allowance.reservation.shrink(queue_bytes);
            self.notices.push(Notice::Released(id));
        }
        if self.tracker.connections() == 0 {
            self.resources.replace_depleted_queues(&mut self.tracker);
            self.post_receives();
        }
    }

    /// Delivers every completion that was queued before the call, however fast others follow.
    fn deliver_backlog(&mut self, sink: &mut dyn Sink) {
        // The extra round is for a batch that `poll_sleep` has already taken.
        let rounds =
            (self.resources.dimensions.completions as usize).div_ceil(CompletionQueue::BATCH) + 1;
        for _ in 0..rounds {
            let fresh = !self.inbox.has_batch();
            if self.deliver_all_but_chunks(sink).0 < CompletionQueue::BATCH && fresh {
                break;
            }
        }
        while self.deliver_chunk(sink) {}
        self.post_receives();
    }

    /// Posts again the slots that destroyed queue pairs took and never completed.
    fn recover_swallowed_slots(&mut self) {
        for lane in Lane::BOTH {
            self.tracker
                .audit(lane, |id| self.connections[id.index()].as_ref()?.pair(lane).expected_psn());
        }
        self.post_receives();
    }

    fn deliver_notices(&mut self, sink: &mut dyn Sink) {
        for notice in self.notices.drain(..) {
            match notice {
                Notice::Writable(connection) => sink.writable(connection),
                Notice::Failed(connection, cause) => sink.failed(connection, cause),
                Notice::Released(connection) => sink.released(connection),
            }
        }
    }

    fn handle_events(&mut self) {
        for event in mem::take(&mut self.events) {
            match event {
                AsyncEvent::QueuePairFailed { number, cause } => {
                    if let Some((id, lane)) = self.tracker.owner(number) {
                        self.fail(id, format!("on the {lane} lane, {cause}"));
                    }
                }
                AsyncEvent::LastReceive { number } => {
                    if let Some((id, lane)) = self.tracker.owner(number)
                        && let Some(connection) = &mut self.connections[id.index()]
                    {
                        connection.on_drained(lane);
                        // On an idle connection, this can be the only sign of the error state.
                        self.fail(id, format!("on the {lane} lane, the queue pair failed"));
                    }
                }
                AsyncEvent::PortDown { port } => {
                    let cause = format!("port {port} of {} went down", self.device_name);
                    self.fail_where(&cause, |connection| connection.port() == port);
                }
                AsyncEvent::Fatal { cause } => self.break_down(cause),
            }
        }
    }

    fn connection(&self, id: ConnectionId) -> Option<&Connection> {
        self.connections.get(id.index())?.as_ref()
    }

    fn notify(&mut self, notice: Notice) {
        self.notices.push(notice);
        self.wakeups.wake();
    }

    fn fail(&mut self, id: ConnectionId, cause: String) {
        if self.tracker.fail(id) {
            self.notify(Notice::Failed(id, cause));
        }
    }

    fn fail_where(&mut self, cause: &str, affected: impl Fn(&Connection) -> bool) {
        for id in (0..self.connections.len()).map(ConnectionId::new) {
            if self.connection(id).is_some_and(&affected) {
                self.fail(id, cause.to_owned());
            }
        }
    }

    /// Takes the result of a call on something that all connections share.
    fn break_on_error(&mut self, result: Result<(), VerbsError>) {
        if let Err(error) = result {
            self.break_down(&error.to_string());
        }
    }

    #[cold]
    fn break_down(&mut self, cause: &str) {
        if self.broken.is_none() {
            let cause = format!("{}: {cause}", self.device_name);
            tracing::error!(cause, "the RDMA link has failed");
            self.fail_where(&cause, |_| true);
            self.broken = Some(cause);
        }
    }
}
