//! A process's end of one segment.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::task::{Poll, Waker};

use tokio::net::UnixStream;

use super::loans::Loans;
use super::outbox::Outbox;
use crate::link::shm::answer_doorbell;
use crate::link::shm::segment::{Area, Broken, CHUNK_BYTES, Descriptor, Kind, ProcessSegment};
use crate::link::{
    BULK_HEAD_BYTES, ByConnection, LendOutcome, Preparing, ReadBuffer, RemoteBuffer, Sink,
};
use crate::text::printable;
use crate::units::{ConnectionId, Lane};

/// A turn ends after this many descriptors, or this many chunks.
const BATCH: [u32; 2] = [64, 4];

/// A session that the multiplexer holds for a process.
pub(crate) struct Claim {
    pub(crate) group: usize,
    pub(crate) trunk: u16,
    pub(crate) key: u64,
    pub(crate) has_loans: bool,
    /// The peer has opened it, and so can be sent to at once.
    pub(crate) is_incoming: bool,
    /// The multiplexer keeps the session only while this is open, until it has been claimed.
    pub(crate) request: UnixStream,
}

pub(super) struct Session {
    group: u8,
    trunk: u16,
    has_loans: bool,
    is_connected: bool,
    is_closed: bool,
    is_blocked: bool,
    /// By lane, its slots of the outboxes.
    held: [u8; 2],
    request: Option<Box<UnixStream>>,
}

impl Session {
    #[inline]
    pub(super) fn group(&self) -> usize {
        self.group.into()
    }

    pub(super) fn has_loans(&self) -> bool {
        self.has_loans
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }
}

pub(super) struct Attachment {
    segment: ProcessSegment,
    /// The multiplexer wakes this process through the socket, and is woken through the eventfd.
    socket: UnixStream,
    eventfd: OwnedFd,
    waker: Waker,
    /// Descriptors that the ring has had no room for.
    pending: VecDeque<Descriptor>,
    outboxes: [Outbox; 2],
    /// Sessions that have been refused a packet.
    blocked: Vec<ConnectionId>,
    /// They are to be told as soon as the ring has room.
    is_due: bool,
    sessions: usize,
    loans: Loans,
}

fn about(id: ConnectionId, kind: Kind) -> Descriptor {
    Descriptor::new(kind, id.index() as u32)
}

impl Attachment {
    pub(super) fn new(
        segment: ProcessSegment,
        socket: UnixStream,
        eventfd: OwnedFd,
        waker: Waker,
    ) -> Self {
        let (pending, blocked, is_due, sessions, loans) = Default::default();
        let outboxes = Lane::BOTH.map(|lane| Outbox::new(Area::outbox(lane)));
        Self {
            segment,
            socket,
            eventfd,
            waker,
            pending,
            outboxes,
            blocked,
            is_due,
            sessions,
            loans,
        }
    }

    pub(super) fn begin(&mut self, id: ConnectionId, claim: Claim) -> Session {
        let Claim { group, trunk, key, has_loans, is_incoming: is_connected, request } = claim;
        self.sessions += 1;
        self.request(Descriptor { key, ..about(id, Kind::Begin) });
        self.flush();
        let (group, request) = (group as u8, Some(request.into()));
        let (is_closed, is_blocked, held) = Default::default();
        Session { group, trunk, has_loans, is_connected, is_closed, is_blocked, held, request }
    }

    pub(super) fn close(&mut self, id: ConnectionId, session: &mut Session) {
        session.is_closed = true;
        self.request(about(id, Kind::End));
        self.flush();
    }

    fn request(&mut self, descriptor: Descriptor) {
        self.pending.push_back(descriptor);
        if !self.send_pending() && self.segment.arm_for_room() {
            self.send_pending();
        }
    }

    /// Returns whether all have been sent.
    fn send_pending(&mut self) -> bool {
        while let Some(&descriptor) = self.pending.front().filter(|_| self.segment.has_room()) {
            self.segment.send(descriptor);
            self.pending.pop_front();
        }
        self.pending.is_empty()
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        self.pending.is_empty() && self.segment.has_room()
    }

    #[inline]
    pub(super) fn can_send(
        &mut self,
        sessions: &mut ByConnection<Session>,
        id: ConnectionId,
        lane: Lane,
    ) -> bool {
        let has_slot = |this: &Self, sessions: &ByConnection<Session>| {
            let outbox = &this.outboxes[lane.index()];
            sessions.get(id).is_some_and(|it| {
                it.is_connected && outbox.has_slot_for(it.trunk, it.held[lane.index()] == 0)
            })
        };
        let mut look = |this: &mut Self| {
            let has_room = this.has_room();
            this.is_due |= !has_room;
            has_room
                && (has_slot(this, sessions)
                    || this.collect_slots(sessions, lane) && has_slot(this, sessions))
        };
        // A link that is asleep has not asked to be woken for room, unless it was waiting then.
        if look(self) || self.segment.arm_for_room() && look(self) {
            return true;
        }
        if sessions.get_mut(id).is_some_and(|it| !std::mem::replace(&mut it.is_blocked, true)) {
            self.blocked.push(id);
        }
        false
    }

    /// Returns whether any had come back.
    fn collect_slots(&mut self, sessions: &mut ByConnection<Session>, lane: Lane) -> bool {
        let mut slots = self.segment.collect_slots(Area::outbox(lane));
        let any = slots != 0;
        self.is_due |= any && !self.blocked.is_empty();
        while slots != 0 {
            let owner = self.outboxes[lane.index()].on_returned(slots.trailing_zeros());
            if let Some(Session { held, .. }) = sessions.get_mut(owner) {
                held[lane.index()] = held[lane.index()].saturating_sub(1);
            }
            slots &= slots - 1;
        }
        any
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        (id, session): (ConnectionId, &mut Session),
        lane: Lane,
        head: &[u8],
        body: &[u8],
    ) {
        let (area, len) = (Area::outbox(lane), head.len() + body.len());
        let slot = self.segment.take_slot(area).filter(|_| len <= area.slot_bytes());
        let slot = slot.expect("`can_send` has agreed, and a packet fits its lane");
        self.outboxes[lane.index()].on_taken(slot, id, session.trunk);
        session.held[lane.index()] += 1;
        self.segment.fill(lane, slot, head, body);
        let kind = [Kind::Packet, Kind::Chunk][lane.index()];
        self.segment.send(Descriptor { slot: slot.into(), len: len as u32, ..about(id, kind) });
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if self.segment.flush() {
            let _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
        }
    }

    /// Delivers a bounded batch, and returns whether anything had happened.
    pub(super) fn receive(
        &mut self,
        sessions: &mut ByConnection<Session>,
        buffer: &mut [u8],
        sink: &mut dyn Sink,
    ) -> Result<bool, Broken> {
        let mut counts = [0; 2];
        while let Some(descriptor) = self.segment.receive()? {
            self.deliver(descriptor, sessions, buffer, sink)?;
            counts[usize::from(descriptor.kind == Kind::Chunk)] += 1;
            if counts[0] == BATCH[0] || counts[1] == BATCH[1] {
                let lanes = Lane::BOTH.into_iter().filter(|_| self.segment.has_descriptor());
                lanes.for_each(|lane| sink.left_behind(lane));
                break;
            }
        }
        let has_room = self.is_waiting() && self.use_room(sessions, sink);
        self.flush();
        Ok(counts != [0; 2] || has_room)
    }

    #[inline]
    fn deliver(
        &mut self,
        descriptor: Descriptor,
        sessions: &mut ByConnection<Session>,
        buffer: &mut [u8],
        sink: &mut dyn Sink,
    ) -> Result<(), Broken> {
        let Descriptor { kind, slot, handle, len, key, .. } = descriptor;
        let (id, len, memory) =
            (ConnectionId::new(handle as usize), len as usize, self.segment.memory());
        let is_open = sessions.get(id).is_some_and(|session| !session.is_closed);
        match kind {
            Kind::Packet | Kind::RingPacket | Kind::End => {
                let packet = self.segment.payload(&descriptor, buffer)?;
                match kind {
                    _ if !is_open => {}
                    // The text can come from another host's multiplexer.
                    Kind::End => sink.failed(id, printable(&String::from_utf8_lossy(packet))),
                    _ => sink.packet(id, Lane::Short, packet),
                }
            }
            Kind::Chunk if slot < Area::ChunksIn.slots().into() && len <= CHUNK_BYTES => {
                let (start, head) = (Area::ChunksIn.offset(slot as u8), len.min(BULK_HEAD_BYTES));
                memory.read(start, &mut buffer[..head]);
                if is_open {
                    sink.bulk_packet(id, &buffer[..head], &memory.span(start + head..start + len));
                }
                self.segment.give_back(Area::ChunksIn, slot as u8);
                // A grant that this has freed may leave before the turn ends.
                self.flush();
            }
            Kind::Connected => {
                if let Some(session) = sessions.get_mut(id) {
                    (session.is_connected, session.request) = (true, None);
                    self.is_due |= session.is_blocked;
                }
            }
            Kind::Released if sessions.get(id).is_some_and(Session::is_closed) => {
                sessions.remove(id);
                self.sessions -= 1;
                self.loans.on_released(id, (self.sessions == 0).then_some(&self.socket));
                sink.released(id);
            }
            Kind::Reclaimed => self.loans.on_reclaimed(key),
            Kind::Fetched if self.loans.on_fetched(id) => {
                if is_open {
                    sink.fetched(id);
                }
            }
            Kind::Pinned | Kind::NotPinned => {
                let waiters = self.loans.on_pinned(slot.into(), kind == Kind::Pinned, &self.socket);
                let is_open = |&id: &_| sessions.get(id).is_some_and(|it| !it.is_closed);
                waiters.filter(is_open).for_each(|id| sink.writable(id));
            }
            _ => return Err(Broken::Descriptor),
        }
        Ok(())
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        !self.blocked.is_empty() || !self.pending.is_empty()
    }

    /// Sends what has been waiting, and tells the sessions that were refused. Returns whether it could.
    fn use_room(&mut self, sessions: &mut ByConnection<Session>, sink: &mut dyn Sink) -> bool {
        self.send_pending();
        Lane::BOTH.into_iter().for_each(|lane| _ = self.collect_slots(sessions, lane));
        if !self.has_room() || !std::mem::take(&mut self.is_due) {
            return false;
        }
        for id in self.blocked.drain(..) {
            if let Some(session) = sessions.get_mut(id).filter(|session| !session.is_closed) {
                session.is_blocked = false;
                sink.writable(id);
            }
        }
        true
    }

    #[inline]
    pub(super) fn has_news(&mut self) -> bool {
        let has_returns =
            |this: &Self| Lane::BOTH.iter().any(|&it| this.segment.has_returns(Area::outbox(it)));
        self.segment.has_descriptor()
            || self.is_waiting()
                && self.segment.has_room()
                && (self.is_due || !self.pending.is_empty() || has_returns(self))
    }

    pub(super) fn arm(&mut self) {
        self.segment.arm(self.is_waiting());
    }

    pub(super) fn disarm(&mut self) {
        self.segment.disarm();
    }

    /// Takes what is on the doorbell. Returns whether there may be more.
    pub(super) fn answer_doorbell(&mut self) -> Result<bool, Broken> {
        // What the multiplexer wrote before it went is read first.
        let has_more = self.segment.has_descriptor();
        let answered = answer_doorbell(&self.socket, &self.waker, |_, _| Ok(()));
        answered.or_else(|_| has_more.then_some(true).ok_or(Broken::Closed))
    }

    pub(super) fn maintain(&mut self) {
        self.loans.maintain(&self.socket);
    }

    pub(super) fn lend(&mut self, id: ConnectionId, bytes: &[u8]) -> LendOutcome {
        match self.loans.lend(id, bytes, &self.socket) {
            Poll::Pending => LendOutcome::Busy,
            Poll::Ready(None) => LendOutcome::Refused,
            Poll::Ready(Some((slot, key))) => {
                let len = bytes.len() as u32;
                // This is ahead of the packet that tells the peer.
                self.request(Descriptor { slot, key: key.into(), len, ..about(id, Kind::Lend) });
                LendOutcome::Now(RemoteBuffer::new(key, 0))
            }
        }
    }

    pub(super) fn reclaim(&mut self, id: ConnectionId, loan: RemoteBuffer) {
        self.request(Descriptor { key: loan.key().into(), ..about(id, Kind::Reclaim) });
        self.flush();
    }

    pub(super) fn prepare(&mut self, id: ConnectionId, size: usize) -> Preparing {
        self.loans.prepare(id, size, &self.socket)
    }

    pub(super) fn read(
        &mut self,
        id: ConnectionId,
        loan: RemoteBuffer,
        range: Range<usize>,
        into: &dyn ReadBuffer,
    ) {
        let (slot, key) = (self.loans.read(id, &range, into), loan.key().into());
        let (offset, len) = (range.start as u32, range.len() as u32);
        self.request(Descriptor { slot, key, offset, len, ..about(id, Kind::Read) });
    }
}
