//! Fills packets for the short lane: control first, then items as they are written, or in turn if
//! they have had to wait.

use bytes::Buf;

use super::batch::{self, MAX_BATCH_BYTES};
use super::call::{Call, Stage};
use super::calls::Calls;
use super::connection::{Connection, Obstacle};
use super::connections::Connections;
use super::error::ResetCause;
use super::event::{CallKey, Event};
use super::io::Wire;
use super::item::{ItemKind, ItemRef, Label, MAX_ITEM_BYTES};
use super::method::MethodName;
use super::outbox::Pending;
use super::packet::PACKET_ROOM;
use super::timing::nanos_between;
use super::wire::{CallId, Content, Frame, ITEM_HEADER_BYTES, ItemFrame, Position};
use crate::units::{ConnectionId, Lane, Time};

const TIMEOUT_BYTES: usize = size_of::<u64>();
/// A cut batch leaves this much of its packet for a report and a stamp.
const FEEDBACK_BYTES: usize = 20 + 8;
/// A batch of this size leaves at once. That saves copying it, and little else would have fitted.
const FILLS_PACKET_BYTES: usize = PACKET_ROOM / 4 * 3;

/// What is left of one write, which goes in one packet if it fits in one.
#[derive(Clone, Copy, Default)]
struct Run {
    items: usize,
    frame_bytes: usize,
    ends: bool,
}

impl Run {
    fn with(self, label: Label, size: usize) -> Self {
        let content_bytes = if label.is_large(size) { size_of::<u32>() } else { size };
        let frame_bytes = self.frame_bytes + ITEM_HEADER_BYTES + content_bytes;
        Self { items: self.items + 1, frame_bytes, ends: label.end }
    }
}

pub(super) struct ShortSender<'a> {
    now: Time,
    calls: &'a mut Calls,
    connections: &'a mut Connections,
    wire: &'a mut dyn Wire,
}

impl<'a> ShortSender<'a> {
    #[inline]
    pub(super) fn new(
        now: Time,
        calls: &'a mut Calls,
        connections: &'a mut Connections,
        wire: &'a mut dyn Wire,
    ) -> Self {
        Self { now, calls, connections, wire }
    }

    /// Sends items, or drops them if nobody would read them. A call's first write has its `method`.
    #[inline(always)]
    pub(super) fn write(self, key: CallKey, method: Option<&MethodName>, items: &[ItemRef<'_>]) {
        let Self { now, calls, connections, wire } = self;
        let call = &mut calls.table[key];
        let Some(last) = items.last().filter(|_| !call.outbox.is_closed()) else { return };
        let connection = connections.touch(call.connection);
        connection.on_write();
        if pack_at_once(now, key, call, connection, method, items).is_some() {
            calls.on_packed(connections, key, last.label);
        } else {
            Self { now, calls, connections, wire }.write_in_steps(key, method, items);
        }
    }

    /// Puts what it can of a write into packets, and queues the rest.
    #[inline(never)]
    fn write_in_steps(
        &mut self,
        key: CallKey,
        method: Option<&MethodName>,
        mut items: &[ItemRef<'_>],
    ) {
        let call = &mut self.calls.table[key];
        for item in items {
            let is_batch = item.label.kind == ItemKind::Batch;
            debug_assert!(
                item.bytes().len() <= if is_batch { MAX_BATCH_BYTES } else { MAX_ITEM_BYTES }
            );
            call.outbox.on_write(item.label, item.bytes().len());
        }
        let (id, connection) = (call.connection, &mut self.connections[call.connection]);
        let is_next =
            !call.outbox.has_queued() && connection.queue.is_clear_for(call.id().is_none());
        if is_next && connection.has_control() && self.wire.can_send(id, Lane::Short) {
            connection.pack_control();
        }
        let (is_next, mut offset) = (is_next && !connection.has_control(), 0);
        while is_next && let [item, later @ ..] = items {
            let (label, bytes) = (item.label, &item.bytes()[offset..]);
            let run = Run::default().with(label, bytes.len());
            let run = later.iter().fold(run, |run, it| run.with(it.label, it.bytes().len()));
            match self.pack(key, method, label, bytes, run) {
                Ok(length) if length < bytes.len() => offset += length,
                Ok(_) => {
                    if label.is_large(bytes.len()) {
                        let item = self.calls.keep(self.now, key, item, 0);
                        self.await_grants(key, item);
                    }
                    self.calls.on_packed(self.connections, key, label);
                    (items, offset) = (later, 0);
                }
                Err(Obstacle::PacketFull) if self.wire.can_send(id, Lane::Short) => {
                    self.connections[id].send_packet(self.now, None, self.wire);
                }
                Err(Obstacle::Expired) => {
                    return self.calls.reset(self.connections, key, ResetCause::DeadlineExceeded);
                }
                Err(_) => break,
            }
        }
        if !items.is_empty() {
            self.enqueue(key, method, items, offset);
        }
        if self.calls.table[key].outbox.len() > 0 {
            self.calls.shed_replies(self.connections, false);
        }
    }

    /// Queues items, of which the first has been sent up to `offset`.
    fn enqueue(
        &mut self,
        key: CallKey,
        method: Option<&MethodName>,
        items: &[ItemRef<'_>],
        mut offset: usize,
    ) {
        let call = &mut self.calls.table[key];
        if !call.outbox.has_queued() {
            let (queue, needs_slot) =
                (&mut self.connections[call.connection].queue, call.id().is_none());
            queue.push_back(key, needs_slot && queue.has_unslotted());
            *call.outbox.method() = method.filter(|_| needs_slot).cloned();
        }
        for (item, count) in items.iter().zip(1..) {
            let item = self.calls.keep(self.now, key, item, std::mem::take(&mut offset));
            self.calls.table[key]
                .outbox
                .push_back(Pending { joins_next: count < items.len(), ..item });
        }
    }

    fn await_grants(&mut self, key: CallKey, item: Pending) {
        let call = &mut self.calls.table[key];
        let is_offered = self.connections[call.connection].may_lend(item.label, item.bytes.len());
        call.outbox.push_announced(item, is_offered);
    }

    /// Sends all that a connection has for the short lane, as far as it may.
    #[inline]
    pub(super) fn send_packets(&mut self, id: ConnectionId) {
        loop {
            let mut connection = &mut self.connections[id];
            if connection.has_control() || connection.queue.len() > 0 {
                self.pack_waiting(id);
                connection = &mut self.connections[id];
            }
            if !connection.send_if_due(self.now, self.wire) {
                return;
            }
        }
    }

    /// Fills the packet with control frames, and then with one write of each waiting call in turn.
    fn pack_waiting(&mut self, id: ConnectionId) {
        self.connections[id].pack_control();
        loop {
            let connection = &mut self.connections[id];
            let next = (!connection.has_control()).then(|| connection.queue.pop(&connection.slots));
            let Some(key) = next.flatten() else { return };
            if !self.calls.table.get(key).is_some_and(|call| call.outbox.has_queued()) {
                continue;
            }
            match self.pack_queued(id, key) {
                Ok(()) => {}
                Err(Obstacle::Expired) => {
                    self.calls.reset(self.connections, key, ResetCause::DeadlineExceeded)
                }
                Err(Obstacle::NoCallSlot) => self.connections[id].queue.push_back(key, true),
                Err(obstacle) => {
                    self.connections[id].queue.push_front(key);
                    return self.connections.wait_for(self.now, id, obstacle);
                }
            }
        }
    }

    /// Gives a call its turn: the items of its oldest write, or one piece of a long batch.
    fn pack_queued(&mut self, id: ConnectionId, key: CallKey) -> Result<(), Obstacle> {
        let (mut has_more, mut last) = (true, Label::NOTHING);
        while has_more && let Some(mut item) = self.calls.table[key].outbox.pop_front() {
            let outbox = &mut self.calls.table[key].outbox;
            let run = Run::default().with(item.label, item.bytes.len());
            let run =
                outbox.rest_of_write(&item).fold(run, |run, it| run.with(it.label, it.bytes.len()));
            let method = outbox.method().take();
            let outcome = self.pack(key, method.as_ref(), item.label, &item.bytes, run);
            if outcome != Ok(item.bytes.len()) {
                item.bytes.advance(outcome.unwrap_or(0));
                let outbox = &mut self.calls.table[key].outbox;
                outbox.push_front(item);
                *outbox.method() = method;
                return outcome.map(|_| self.connections[id].queue.push_back(key, false));
            }
            (has_more, last) = (item.joins_next, item.label);
            if item.label.is_large(item.bytes.len()) {
                self.await_grants(key, item);
            } else {
                self.calls.spend(item);
            }
        }
        let call = &mut self.calls.table[key];
        if call.outbox.has_queued() {
            self.connections[id].queue.push_back(key, false);
        } else if !call.outbox.is_closed() {
            self.calls.events.push_back(Event::Writable(key));
        }
        call.note_headway(self.now);
        self.calls.on_packed(self.connections, key, last);
        Ok(())
    }

    /// Puts an item into the packet: all of it, its announcement, or a piece of a batch. It is the
    /// first of `run`. Returns how many of its bytes that accounts for.
    fn pack(
        &mut self,
        key: CallKey,
        method: Option<&MethodName>,
        label: Label,
        bytes: &[u8],
        run: Run,
    ) -> Result<usize, Obstacle> {
        let (now, call) = (self.now, &mut self.calls.table[key]);
        let (id, connection) = (call.connection, &mut self.connections[call.connection]);
        connection.admit_items(now)?;
        let method = method.filter(|_| call.id().is_none());
        let call_id = match method {
            Some(method) => {
                if call.deadline.is_some_and(|deadline| deadline <= now) {
                    return Err(Obstacle::Expired);
                }
                let call_id = connection.slots.next_id().ok_or(Obstacle::NoCallSlot)?;
                define(connection, method)?;
                call_id
            }
            None => call.id().expect("a call with items is open or has its method"),
        };
        let timeout_bytes =
            if method.is_some() && call.deadline.is_some() { TIMEOUT_BYTES } else { 0 };
        let fits_one_packet = timeout_bytes + run.frame_bytes <= PACKET_ROOM;
        let tells = fits_one_packet && run.ends && call.timing.is_untold();
        if tells && !call.timing.tell(now, call_id, connection.packet.frames()) {
            return Err(Obstacle::PacketFull);
        }
        let room = connection.packet.room().saturating_sub(timeout_bytes);
        let is_batch = label.kind == ItemKind::Batch;
        let length = match is_batch && !fits_one_packet {
            true => batch::cut(bytes, room.saturating_sub(ITEM_HEADER_BYTES + FEEDBACK_BYTES)),
            false => bytes.len(),
        };
        let frame_bytes = Run::default().with(label, length).frame_bytes;
        if room < if fits_one_packet { run.frame_bytes } else { frame_bytes } {
            return Err(Obstacle::PacketFull);
        }

        let position = take_position(now, key, call, connection, method.map(|it| (it, call_id)));
        let content = match label.is_large(length) {
            true => Content::Large(length as u32),
            false => Content::Inline(&bytes[..length]),
        };
        let (end, lendable) =
            (label.end && length == bytes.len(), connection.may_lend(label, length));
        let frame =
            ItemFrame { call: call_id, position, label: Label { end, lendable, ..label }, content };
        self.calls.attachments.copied += u64::from(label.kind == ItemKind::Attachment && !lendable);
        let fills_packet = length < bytes.len() || run.items == 1 && length >= FILLS_PACKET_BYTES;
        if is_batch
            && fills_packet
            && frame_bytes + FEEDBACK_BYTES <= room
            && self.wire.can_send(id, Lane::Short)
        {
            connection.send_packet(now, Some(frame), self.wire);
        } else {
            frame.append_to(connection.packet.items());
        }
        Ok(length)
    }
}

/// Puts all of a write into the packet, if it is small and nothing stands in its way.
#[inline(always)]
fn pack_at_once(
    now: Time,
    key: CallKey,
    call: &mut Call,
    connection: &mut Connection,
    method: Option<&MethodName>,
    items: &[ItemRef<'_>],
) -> Option<()> {
    let mut bytes = TIMEOUT_BYTES;
    for item in items {
        (item.label.kind != ItemKind::Attachment).then_some(())?;
        bytes += ITEM_HEADER_BYTES + item.bytes().len();
    }
    // A call that has queued items is in the connection's queue.
    let is_next = connection.queue.len() == 0 && !connection.has_control();
    if !is_next
        || bytes > connection.packet.room().min(FILLS_PACKET_BYTES)
        || call.timing.is_untold()
    {
        return None;
    }
    let id = match method {
        Some(method) => {
            let is_in_time = call.deadline.is_none_or(|deadline| deadline > now);
            connection
                .slots
                .next_id()
                .filter(|_| is_in_time && connection.methods.is_current(method))?
        }
        None => call.id()?,
    };
    connection.admit_items(now).ok()?;
    let (first, later) = items.split_first()?;
    let position = take_position(now, key, call, connection, method.map(|method| (method, id)));
    let packet = connection.packet.items();
    append_small(id, position, call, first, packet);
    for item in later {
        append_small(id, Position::Sequence(call.outbox.take_sequence()), call, item, packet);
    }
    Some(())
}

#[inline(always)]
fn append_small(
    id: CallId,
    position: Position,
    call: &mut Call,
    item: &ItemRef<'_>,
    packet: &mut Vec<u8>,
) {
    let (label, bytes) = (Label { lendable: false, ..item.label }, item.bytes());
    call.outbox.on_write(label, bytes.len());
    ItemFrame { call: id, position, label, content: Content::Inline(bytes) }.append_to(packet);
}

/// Numbers the call's next frame. With an `opening`, that frame opens the call in a vacant slot.
#[inline(always)]
fn take_position(
    now: Time,
    key: CallKey,
    call: &mut Call,
    connection: &mut Connection,
    opening: Option<(&MethodName, CallId)>,
) -> Position {
    let sequence = call.outbox.take_sequence();
    let Some((method, id)) = opening else { return Position::Sequence(sequence) };
    call.stage = Stage::Open { id, ordinal: connection.slots.bind(id, key) };
    let timeout_nanos = call.deadline.map(|deadline| nanos_between(now, deadline));
    Position::Open { method: method.id, timeout_nanos }
}

/// Tells the server a method's path, unless it knows.
fn define(connection: &mut Connection, method: &MethodName) -> Result<(), Obstacle> {
    if !connection.methods.is_current(method) {
        if !(Frame::Method { id: method.id, path: &method.path })
            .append_to(connection.packet.frames())
        {
            return Err(Obstacle::PacketFull);
        }
        connection.methods.define(method.id, &method.path);
    }
    Ok(())
}
