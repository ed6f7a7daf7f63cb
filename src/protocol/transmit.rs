//! Fills packets for the short lane: control first, then each waiting call in turn.

use super::call::{CallKey, Stage, Unsent};
use super::connection::{Connection, Draft, Phase};
use super::error::CloseReason;
use super::item::{ItemKind, Label};
use super::pacing::Held;
use super::wire::{
    Content, Control, Frame, ItemFrame, MAX_INLINE_BYTES, MAX_REASON_BYTES, PACKET_HEADER_BYTES,
    Position, ResetCause,
};
use super::{Event, Protocol, Role, Wire};
use crate::units::{ConnectionId, Lane, Time};

/// Why an item could not go into the draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    DraftFull,
    NoCredit,
    Paced(Held),
    NoCallSlot,
    Expired,
}

impl Draft {
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.len() <= PACKET_HEADER_BYTES
    }

    fn packet(&mut self) -> &mut Vec<u8> {
        if self.bytes.is_empty() {
            self.bytes.extend_from_slice(&[0; PACKET_HEADER_BYTES]);
        }
        &mut self.bytes
    }
}

impl Connection {
    /// Whether `transmit` could find anything to send.
    pub(super) fn may_have_output(&self) -> bool {
        let queued =
            self.control.len() + self.backlog.len() + self.unslotted.len() + self.held_grants.len();
        queued > 0
            || self.reporter.is_urgent()
            || self.credit.credit_only_is_due(self.share.allowance())
            || matches!(self.phase, Phase::Draining)
            || self.has_loan_work()
    }

    /// Whether an item could cross this connection as a loan.
    pub(super) fn may_lend(&self, label: Label, size: usize) -> bool {
        label.lendable && self.read_bytes > 0 && size > MAX_INLINE_BYTES
    }

    fn draft_control(&mut self) {
        while let Some(&(mut control)) = self.control.front() {
            if let Control::Return { credits } = &mut control {
                *credits = self.credit.surplus();
            }
            if !Frame::Control(control).append_to(self.draft.packet()) {
                return;
            }
            if let Control::Return { credits } = control {
                self.credit.give_up(credits);
            }
            self.control.pop_front();
        }
    }

    fn send_draft(&mut self, now: Time, id: ConnectionId, wire: &mut impl Wire) {
        let has_data = self.draft.items > 0;
        if has_data {
            self.draft.tell_delay(now);
        }
        let packet = self.draft.packet();
        self.reporter.append_report(now, packet);
        if has_data {
            if self.pacer.stamp_is_due(now) {
                self.pacer.append_stamp(now, packet);
            }
            self.pacer.on_sent(now, Lane::Short, packet.len());
        }
        let header = self.credit.send_frames(self.share.allowance(), has_data);
        packet[..PACKET_HEADER_BYTES].copy_from_slice(&header.encode());
        wire.send(id, Lane::Short, packet, &[]);
        packet.truncate(PACKET_HEADER_BYTES);
        self.draft.items = 0;
    }
}

impl Protocol {
    /// Whether `transmit` may have something to do.
    pub(crate) fn wants_transmit(&self) -> bool {
        !self.connections.dirty.is_empty() || self.grants_are_due()
    }

    /// Whether what has been written to this call's connection gains nothing by waiting for more:
    /// nothing else could add to the packet, or it holds enough already. A stream that has more to
    /// read, or is still sending, soon will.
    pub(crate) fn is_worth_transmitting(&self, key: CallKey) -> bool {
        let call = &self.calls[key];
        if self.calls.len() == 1 && call.inbox.queue.is_empty() && call.outbox.unsent.is_empty() {
            return true;
        }
        self.connections
            .all
            .get(call.connection.index())
            .is_some_and(|connection| connection.draft.items >= self.geometry.batch_frames)
    }

    /// A lane that refused a packet has room again.
    pub(crate) fn handle_writable(&mut self, id: ConnectionId) {
        self.connections.touch(id);
    }

    /// Gives each connection that has something to send one turn.
    pub(crate) fn transmit(&mut self, now: Time, wire: &mut impl Wire) {
        if self.grants_are_due() {
            self.issue_grants(now);
        }
        for _ in 0..self.connections.dirty.len() {
            let Some(id) = self.connections.dirty.pop_front() else { break };
            let packets_before = self.packets_sent;
            let more_chunks = self.transmit_on(now, id, wire);
            if self.packets_sent != packets_before {
                wire.flush(id);
            }
            self.connections[id].dirty = false;
            let borrower = self.connections[id].borrower.as_ref();
            if more_chunks || borrower.is_some_and(|borrower| borrower.has_cancelled) {
                self.connections.touch(id);
            }
        }
    }

    /// Returns whether the connection's turn ended with chunks still ready to go.
    fn transmit_on(&mut self, now: Time, id: ConnectionId, wire: &mut impl Wire) -> bool {
        let connection = &self.connections[id];
        if let (Role::Client, Phase::Draining, 0) =
            (connection.role, &connection.phase, connection.live_calls)
        {
            self.close(id, CloseReason::Done("the server is shutting down"));
        }
        if self.connections[id].close_reason().is_some() {
            self.send_farewell(now, id, wire);
            return false;
        }
        if self.connections[id].has_loan_work() {
            self.lend(now, id, wire);
            self.borrow(now, id, wire);
        }
        self.send_packets(now, id, wire);
        if self.connections[id].held_grants.is_empty() {
            return false;
        }
        let more_chunks = self.send_chunks(now, id, wire);
        // The pacer may have asked for a report, and a finished reply may have freed a call slot.
        self.send_packets(now, id, wire);
        more_chunks
    }

    fn send_packets(&mut self, now: Time, id: ConnectionId, wire: &mut impl Wire) {
        loop {
            let connection = &mut self.connections[id];
            if connection.credit.available() > 0 {
                connection.draft_control();
            }
            if connection.control.is_empty() {
                self.draft_backlog(now, id);
            }
            let connection = &mut self.connections[id];
            let has_frames = !connection.draft.is_empty() || connection.reporter.is_urgent();
            let allowance = connection.share.allowance();
            let sends_frames = has_frames && connection.credit.available() > 0;
            if !sends_frames && !connection.credit.credit_only_is_due(allowance) {
                return;
            }
            if !wire.can_send(id, Lane::Short) {
                // The rest of the draft's wait is the link's doing.
                connection.draft.late_at = Time::NEVER;
                return;
            }
            if sends_frames {
                connection.send_draft(now, id, wire);
            } else {
                wire.send(
                    id,
                    Lane::Short,
                    &connection.credit.send_credit_only(allowance).encode(),
                    &[],
                );
            }
            self.packets_sent += 1;
        }
    }

    fn draft_backlog(&mut self, now: Time, id: ConnectionId) {
        loop {
            let connection = &mut self.connections[id];
            let opens_next =
                !connection.unslotted.is_empty() && connection.slots.next_id().is_some();
            let queue =
                if opens_next { &mut connection.unslotted } else { &mut connection.backlog };
            let Some(key) = queue.pop_front() else { return };
            let Some(item) = self.calls.get_mut(key).and_then(|call| call.outbox.queue.pop_front())
            else {
                continue;
            };
            let obstacle = match self.draft_item(now, key, item.label, &item.bytes) {
                Ok(()) => {
                    let outbox = &mut self.calls[key].outbox;
                    if item.bytes.len() > MAX_INLINE_BYTES {
                        let sequence = outbox.next_sequence.wrapping_sub(1);
                        let is_offered =
                            self.connections[id].may_lend(item.label, item.bytes.len());
                        let bytes = item.bytes;
                        outbox.unsent.push(Unsent { sequence, bytes, offset: 0, is_offered });
                    } else {
                        self.events.push_back(Event::Spent(item.bytes));
                    }
                    if !outbox.queue.is_empty() {
                        self.connections[id].backlog.push_back(key);
                    } else if !outbox.closed {
                        self.events.push_back(Event::Writable(key));
                    }
                    self.note_headway(now, key);
                    self.after_drafting(key, item.label);
                    continue;
                }
                Err(Obstacle::Expired) => {
                    self.events.push_back(Event::Spent(item.bytes));
                    self.reset(key, ResetCause::DeadlineExceeded);
                    continue;
                }
                Err(obstacle) => obstacle,
            };
            self.calls[key].outbox.queue.push_front(item);
            let connection = &mut self.connections[id];
            if obstacle == Obstacle::NoCallSlot {
                connection.unslotted.push_back(key);
                continue;
            }
            connection.backlog.push_front(key);
            match obstacle {
                Obstacle::NoCredit if !std::mem::replace(&mut connection.stalled, true) => {
                    self.quota_stalls += 1;
                }
                Obstacle::Paced(held) => self.wait_for_pacer(now, id, held),
                _ => {}
            }
            return;
        }
    }

    /// Puts an item, or the announcement of a large one, into the draft. No control frame may be
    /// waiting, since a reset has to precede the next use of its slot.
    pub(super) fn draft_item(
        &mut self,
        now: Time,
        key: CallKey,
        label: Label,
        bytes: &[u8],
    ) -> Result<(), Obstacle> {
        let call = &mut self.calls[key];
        let connection = &mut self.connections[call.connection];
        if connection.draft.items == 0 {
            // Data rides along with control, or else steady control could starve it.
            if connection.draft.is_empty() && !connection.credit.admits_data() {
                return Err(Obstacle::NoCredit);
            }
            connection.pacer.check(now, Lane::Short).map_err(Obstacle::Paced)?;
            connection.draft.start_waiting(now, call.role);
        } else {
            connection.draft.tell_delay(now);
        }
        let (id, position) = match &call.stage {
            Stage::Unopened(method) => {
                if call.deadline.is_some_and(|deadline| deadline <= now) {
                    return Err(Obstacle::Expired);
                }
                let id = connection.slots.next_id().ok_or(Obstacle::NoCallSlot)?;
                if !connection.methods.is_current(method) {
                    let definition = Frame::Method { id: method.id, path: &method.path };
                    if !definition.append_to(connection.draft.packet()) {
                        return Err(Obstacle::DraftFull);
                    }
                    connection.methods.define(method.id, &method.path);
                }
                let timeout = call.deadline.map(|deadline| deadline.since(now));
                (id, Position::Open { method: method.id, timeout })
            }
            Stage::Open { id, .. } => {
                let tells = call.timing.is_untold && label.end;
                if tells && !call.timing.tell(now, *id, connection.draft.packet()) {
                    return Err(Obstacle::DraftFull);
                }
                (*id, Position::Sequence(call.outbox.next_sequence))
            }
            Stage::Complete | Stage::Failed(_) => unreachable!("a call that is over has no items"),
        };
        let content = match bytes.len() {
            ..=MAX_INLINE_BYTES => Content::Inline(bytes),
            size => Content::Large(size as u32),
        };
        let label = Label { lendable: connection.may_lend(label, bytes.len()), ..label };
        let frame = ItemFrame { call: id, position, label, content };
        if !frame.append_to(connection.draft.packet()) {
            return Err(Obstacle::DraftFull);
        }
        if let Position::Open { .. } = position {
            call.stage = Stage::Open { id, ordinal: connection.slots.bind(id, key) };
        }
        call.outbox.next_sequence = call.outbox.next_sequence.wrapping_add(1);
        self.attachments.copied += u64::from(label.kind == ItemKind::Attachment && !label.lendable);
        connection.draft.items += 1;
        connection.stalled = false;
        Ok(())
    }

    pub(super) fn after_drafting(&mut self, key: CallKey, label: Label) {
        let call = &self.calls[key];
        if !label.end || call.role == Role::Client {
            return;
        }
        // A client stops sending when it sees the reply end, so the rest would never come.
        if !call.inbox.is_whole() {
            self.discard_inbox(key);
            self.events.push_back(Event::Readable(key));
        }
        self.complete_if_done(key);
    }

    pub(super) fn wait_for_pacer(&mut self, now: Time, id: ConnectionId, held: Held) {
        let connection = &mut self.connections[id];
        match held {
            Held::Until(time) if connection.paced_until.is_some_and(|until| until <= time) => {}
            Held::Until(time) => {
                if let Some(later) = connection.paced_until.replace(time) {
                    self.paced.remove(&(later, id));
                }
                self.paced.insert((time, id));
            }
            // What fills the window left before there was one, so it asked for no report.
            Held::ForReport => {
                if !connection.pacer.expects_report() && connection.credit.available() > 0 {
                    connection.pacer.append_stamp(now, connection.draft.packet());
                }
            }
        }
    }

    /// Tells the peer why the connection ends, if that takes no waiting.
    fn send_farewell(&mut self, now: Time, id: ConnectionId, wire: &mut impl Wire) {
        let connection = &mut self.connections[id];
        let Phase::Closing(reason) = &connection.phase else { return };
        let reason = reason.clone();
        let peer_knows = matches!(*reason, CloseReason::Remote(_) | CloseReason::Link(_));
        if !peer_knows && connection.credit.available() > 0 && wire.can_send(id, Lane::Short) {
            let mut text = reason.to_string().replacen("the peer", "your end", 1);
            while text.len() > MAX_REASON_BYTES {
                text.pop();
            }
            connection.draft = Draft::default();
            Frame::Close { reason: &text }.append_to(connection.draft.packet());
            connection.send_draft(now, id, wire);
            self.packets_sent += 1;
        }
        connection.phase = Phase::Closed(reason.clone());
        self.events.push_back(Event::Closed(id, reason));
    }
}
