//! One link of an endpoint, the protocol that runs on it, and the tasks that wait for them.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;

use super::backlog::Backlog;
use super::mailbox::Mailbox;
use super::place::{Place, PortId};
use super::route::{Route, Serving};
use super::seats::Seat;
use super::stages::Nameplate;
use super::state::Deferred;
use crate::link::sealing::Seals;
use crate::link::{ByConnection, Lending, Link, Loan, Retired, Sink, Unread};
use crate::protocol::{CallKey, CloseReason, Event, Inbound, Protocol, ResetCause, Visit, Wire};
use crate::units::{ConnectionId, Lane, Time};

/// With fewer calls than this, a late start is the fault of a pause, and not of a queue.
const CROWD: usize = 16;
/// Room for this many calls is kept when a burst is over.
pub(super) const KEPT_CALLS: usize = 256;

/// A call that waits for the driver to start its handler.
pub(super) struct Incoming {
    pub(super) place: Place,
    pub(super) route: Arc<Route>,
    pub(super) visit: Visit,
    pub(super) deadline: Option<Time>,
    /// When it is no longer worth starting.
    pub(super) start_by: Option<Time>,
    /// The whole request, if the route's shortcut is to have it.
    pub(super) message: Option<Bytes>,
}

#[derive(Default)]
pub(super) struct CallWaiters {
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
    /// Waits only for the call to fail.
    pub(super) watcher: Option<Waker>,
    /// Takes the first news in the reader's place.
    pub(super) mailbox: Option<Arc<Mailbox>>,
    /// The last one that was used here, for the next call to have.
    pub(super) spare_mailbox: Option<Arc<Mailbox>>,
}

/// The endpoint's side of a connection. The protocol forgets a connection only when the link and
/// the task that owns it both have, so that neither can mistake another for it.
#[derive(Default)]
pub(super) struct Berth {
    pub(super) serving: Option<Serving>,
    /// Its place under `max_connections`.
    pub(super) seat: Option<Seat>,
    pub(super) nameplate: Nameplate,
    pub(super) is_ready: bool,
    pub(super) closed: Option<Arc<CloseReason>>,
    pub(super) owner: Option<Waker>,
    pub(super) owner_has_left: bool,
    link_has_left: bool,
}

pub(super) struct Port {
    id: PortId,
    pub(super) link: Box<dyn Link>,
    pub(super) protocol: Protocol,
    pub(super) berths: ByConnection<Berth>,
    pub(super) seals: Seals,
    /// Set by the driver, since asking a subscriber is user code.
    pub(super) traces_calls: bool,
    waiters: Vec<CallWaiters>,
    backlog: Backlog,
    released: Vec<ConnectionId>,
}

/// The way from the protocol to the link.
struct Outlet<'a> {
    link: &'a mut dyn Link,
    seals: &'a mut Seals,
}

impl Wire for Outlet<'_> {
    fn can_send(&mut self, connection: ConnectionId, lane: Lane) -> bool {
        self.link.can_send(connection, lane)
    }

    fn send(&mut self, connection: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        match self.seals.seal(connection, lane, head, body) {
            Some(sealed) => self.link.send(connection, lane, sealed, &[]),
            None => self.link.send(connection, lane, head, body),
        }
    }

    fn flush(&mut self, connection: ConnectionId) {
        self.link.flush(connection);
    }

    fn lending(&mut self) -> Option<&mut dyn Lending> {
        self.link.lending()
    }
}

struct Delivery<'a> {
    now: Time,
    protocol: &'a mut Protocol,
    seals: &'a mut Seals,
    backlog: &'a mut Backlog,
    released: &'a mut Vec<ConnectionId>,
}

impl Sink for Delivery<'_> {
    fn packet(&mut self, connection: ConnectionId, lane: Lane, bytes: &[u8]) {
        let bytes = match self.seals.open(connection, lane, bytes, &&[][..]) {
            None => bytes,
            Some(Ok(opened)) => opened,
            Some(Err(forged)) => return self.malformed(connection, forged.to_string()),
        };
        let (marked, backlog_bytes) = self.backlog.on_packet(lane, bytes.len());
        let packet = Inbound { connection, lane, bytes, marked, backlog_bytes };
        self.protocol.handle_packet(self.now, packet);
    }

    fn bulk_packet(&mut self, connection: ConnectionId, head: &[u8], rest: &dyn Unread) {
        let (marked, backlog_bytes) = self.backlog.on_packet(Lane::Bulk, head.len() + rest.len());
        let packet = Inbound { connection, lane: Lane::Bulk, bytes: head, marked, backlog_bytes };
        match self.seals.open(connection, Lane::Bulk, head, rest) {
            None => self.protocol.handle_split_packet(self.now, packet, rest),
            Some(Ok(bytes)) => self.protocol.handle_packet(self.now, Inbound { bytes, ..packet }),
            Some(Err(forged)) => self.malformed(connection, forged.to_string()),
        }
    }

    fn left_behind(&mut self, lane: Lane) {
        self.backlog.on_left_behind(lane);
    }

    fn lent(&mut self, connection: ConnectionId, loan: Loan) {
        self.protocol.handle_lent(self.now, connection, loan);
    }

    fn fetched(&mut self, connection: ConnectionId) {
        self.protocol.handle_fetched(self.now, connection);
    }

    fn writable(&mut self, connection: ConnectionId) {
        self.protocol.handle_writable(connection);
    }

    fn failed(&mut self, connection: ConnectionId, cause: String) {
        self.protocol.close(connection, CloseReason::Link(cause));
    }

    fn malformed(&mut self, connection: ConnectionId, cause: String) {
        self.protocol.close(connection, CloseReason::Malformed(cause));
    }

    fn released(&mut self, connection: ConnectionId) {
        self.released.push(connection);
    }
}

impl Port {
    pub(super) fn new(id: PortId, link: Box<dyn Link>, protocol: Protocol) -> Self {
        let (berths, seals, waiters, released) = Default::default();
        let backlog = Backlog::new(&link.geometry());
        Self { id, link, protocol, berths, seals, traces_calls: false, waiters, backlog, released }
    }

    pub(super) fn link_as<L: Link>(&mut self) -> Option<&mut L> {
        (&mut *self.link as &mut dyn Any).downcast_mut()
    }

    pub(super) fn waiters(&mut self, key: CallKey) -> &mut CallWaiters {
        if self.waiters.len() <= key.index() {
            self.waiters.resize_with(key.index() + 1, CallWaiters::default);
        }
        &mut self.waiters[key.index()]
    }

    pub(super) fn provision(&mut self) {
        for lane in Lane::BOTH {
            if let Some(wanted) = self.protocol.wanted_slots(lane) {
                self.protocol.set_slots(lane, self.link.provision(lane, wanted));
            }
        }
    }

    pub(super) fn transmit(&mut self, now: Time) {
        self.provision();
        self.protocol.transmit(now, &mut Outlet { link: &mut *self.link, seals: &mut self.seals });
    }

    pub(super) fn receive(&mut self, now: Time) -> bool {
        let Self { link, protocol, seals, backlog, released, .. } = self;
        let progress = link.receive(&mut Delivery { now, protocol, seals, backlog, released });
        backlog.end_poll(|lane| protocol.lent_slots(lane));
        protocol.handle_timeout(now);
        self.note_released();
        progress
    }

    pub(super) fn receive_unprompted(&mut self, now: Time) {
        let Self { link, protocol, seals, backlog, released, .. } = self;
        link.receive_unprompted(&mut Delivery { now, protocol, seals, backlog, released });
        self.receive(now);
    }

    pub(super) fn maintain(&mut self, now: Time) {
        let Self { link, protocol, seals, backlog, released, .. } = self;
        link.maintain(&mut Delivery { now, protocol, seals, backlog, released });
        backlog.end_poll(|lane| protocol.lent_slots(lane));
        if protocol.call_count() == 0 {
            self.waiters.truncate(KEPT_CALLS);
            self.waiters.shrink_to(KEPT_CALLS);
        }
        self.note_released();
    }

    fn note_released(&mut self) {
        while let Some(id) = self.released.pop() {
            if let Some(berth) = self.berths.get_mut(id) {
                berth.link_has_left = true;
                self.forget_if_left(id);
            }
        }
    }

    /// Frees the link, and so its pinned memory, unless a task still owns a connection on it.
    /// Channels and calls can keep the port itself for much longer.
    pub(super) fn retire_if_unowned(&mut self) {
        if self.berths.values_mut().all(|berth| berth.owner_has_left) {
            self.link = Box::new(Retired(self.link.geometry()));
        }
    }

    pub(super) fn forget_if_left(&mut self, id: ConnectionId) {
        if self.berths.get_mut(id).is_some_and(|a| a.link_has_left && a.owner_has_left) {
            self.berths.remove(id);
            self.seals.remove(id);
            self.protocol.handle_released(id);
        }
    }

    /// Returns whether the link has been given something to do.
    #[inline]
    pub(super) fn handle_events(
        &mut self,
        now: Time,
        deferred: &mut Deferred,
        incoming: &mut VecDeque<Incoming>,
    ) -> bool {
        let mut link_has_work = false;
        while let Some(event) = self.protocol.poll_event() {
            match event {
                Event::Readable(key) => {
                    let waiters = self.waiters(key);
                    if let Some(reader) = waiters.reader.take() {
                        deferred.wakers.push(reader);
                    } else if let Some(mailbox) = waiters.mailbox.take() {
                        deferred.wakers.extend(mailbox.deliver(self.protocol.read_whole(key)));
                        self.waiters(key).spare_mailbox = Some(mailbox);
                    }
                }
                Event::Writable(key) => deferred.wakers.extend(self.waiters(key).writer.take()),
                Event::Spent(bytes) => deferred.spent.push(bytes),
                Event::Failed(key) => {
                    let CallWaiters { reader, writer, watcher, mailbox, .. } =
                        std::mem::take(self.waiters(key));
                    let reader = reader.or_else(|| mailbox?.deliver(None));
                    deferred.wakers.extend([reader, writer, watcher].into_iter().flatten());
                }
                Event::Incoming { connection, method, call } => {
                    if let Some(call) = self.route(now, connection, method, call) {
                        incoming.push_back(call);
                    }
                }
                Event::Method { connection, id, path } => {
                    if let Some(serving) = self.serving(connection) {
                        serving.define(id, path);
                    }
                }
                Event::Ready(id) => {
                    let read_bytes = self.link.lending().map_or(0, |link| link.read_bytes(id));
                    self.protocol.allow_loans(id, read_bytes);
                    self.tell_owner(id, deferred, |a| a.is_ready = true);
                }
                Event::Closed(id, reason) => {
                    self.link.close(id);
                    link_has_work = true;
                    self.tell_owner(id, deferred, |a| a.closed = Some(reason));
                }
            }
        }
        link_has_work
    }

    pub(super) fn serving(&mut self, id: ConnectionId) -> Option<&mut Serving> {
        self.berths.get_mut(id)?.serving.as_mut()
    }

    fn tell_owner(
        &mut self,
        id: ConnectionId,
        deferred: &mut Deferred,
        change: impl FnOnce(&mut Berth),
    ) {
        if let Some(berth) = self.berths.get_mut(id) {
            change(berth);
            deferred.wakers.extend(berth.owner.take());
        }
    }

    /// Finds a new call's handler, unless the call has ended in the same batch of packets.
    fn route(
        &mut self,
        now: Time,
        connection: ConnectionId,
        method: crate::protocol::MethodId,
        key: CallKey,
    ) -> Option<Incoming> {
        let connections = self.protocol.connection_count();
        let found = self.serving(connection);
        let found = found.and_then(|it| Some((it.route(method, now, connections)?, it.timeout)));
        let Some(((route, weight), timeout)) =
            found.filter(|_| self.protocol.failure(key).is_none())
        else {
            self.protocol.reset(key, ResetCause::Cancelled);
            self.protocol.release(key);
            return None;
        };
        if let Some(timeout) = timeout {
            self.protocol.limit_deadline(key, now + timeout);
        }
        let deadline = self.protocol.deadline(key);
        // A queue that is served in order to the last moment finishes every call too late.
        let is_crowded = |_: &Time| self.protocol.call_count() >= CROWD;
        let start_by = deadline.filter(is_crowded).map(|deadline| now + deadline.since(now) / 2);
        let takes_shortcut = route.shortcut.is_some() && !self.traces_calls;
        let message = takes_shortcut.then(|| self.protocol.read_whole(key)).flatten();
        let visit = Visit::new(self.protocol.arrival(now, key), weight);
        let place = Place { port: self.id, key };
        Some(Incoming { place, route, visit, deadline, start_by, message })
    }
}
