//! Gives a trunk's wire as much of what is waiting as it has room for.

use prost::Message;

use super::arrivals::SEALED_HEAD_BYTES;
use super::endpoint::{Endpoint, Slot};
use super::frame::{Body, CONTROL_TAG, Frame};
use super::session::{Phase, Ring};
use super::tables::Tables;
use super::trunk::{Answer, Outgoing};
use crate::link::sealing::Seal;
use crate::link::shm::segment::{Area, LENGTH_BYTES};
use crate::link::trunk::{Packet, Payload, Sent, TrunkId, Writer};
use crate::units::{Lane, SHORT_SLOT_BYTES, TAG_BYTES, Time};

/// Buffers that are kept from one packet to the next.
#[derive(Default)]
pub(super) struct Scratch {
    frames: Vec<u8>,
    plain: Vec<u8>,
    sealed: Vec<u8>,
}

/// Encrypts what passes through it.
struct Sealing<'a, W> {
    writer: W,
    lane: Lane,
    seal: &'a mut Seal,
    plain: &'a mut Vec<u8>,
    sealed: &'a mut Vec<u8>,
}

impl<W: Writer> Writer for Sealing<'_, W> {
    fn has_room(&self, len: usize, _: bool) -> bool {
        self.writer.has_room(SEALED_HEAD_BYTES + len + TAG_BYTES, false)
    }

    fn send(&mut self, packet: Packet<'_>) -> Sent {
        self.plain.clear();
        self.plain.extend_from_slice(&[0, 0]);
        self.plain.extend_from_slice(&packet.tag.to_le_bytes());
        packet.payload.append_to(self.plain);
        self.seal.seal_whole(self.lane, self.plain, &[], self.sealed);
        self.writer.send(Packet {
            tag: 0,
            payload: Payload::Bytes(self.sealed),
            target: None,
            receipt: 0,
        });
        Sent::Copied
    }

    fn finish(self) -> Result<(), String> {
        self.writer.finish()
    }
}

/// Sends a batch on one lane of a trunk. Returns whether that was anything.
#[inline(always)]
pub(super) fn transmit(
    tables: &mut Tables,
    (id, lane): (TrunkId, Lane),
    writer: impl Writer,
    Scratch { frames, plain, sealed }: &mut Scratch,
) -> bool {
    let trunk = &mut tables.trunks.all[id.index()];
    let Some(mut seal) = trunk.seal.take() else {
        let may_pin = trunk.is_rdma();
        return Departures { tables, writer, frames, id, may_pin }.run(lane);
    };
    let writer = Sealing { writer, lane, seal: &mut seal, plain, sealed };
    let has_sent = Departures { tables, writer, frames, id, may_pin: false }.run(lane);
    tables.trunks.all[id.index()].seal = Some(seal);
    has_sent
}

struct Departures<'a, W> {
    tables: &'a mut Tables,
    writer: W,
    frames: &'a mut Vec<u8>,
    id: TrunkId,
    /// What has to be copied could be sent in place, if it were pinned.
    may_pin: bool,
}

/// Sends what a process has written, unless there is no room for it.
#[inline(always)]
fn send_slot(
    writer: &mut impl Writer,
    (endpoint, now): (&mut Endpoint, Time),
    (area, slot): (Area, Slot),
    (tag, ring): (u32, Option<&mut Ring>),
) -> Option<Sent> {
    let (key, front) = (endpoint.pins.key(area, now), ring.as_ref().map_or(0, |_| LENGTH_BYTES));
    let start = area.packet_offset(slot.index, slot.len as usize) - front;
    let len = front + slot.len as usize;
    if !writer.has_room(len, key.is_some()) {
        return None;
    }
    let payload = Payload::Shared(endpoint.memory().span(start..start + len), key);
    Some(writer.send(Packet {
        tag,
        payload,
        target: ring.map(Ring::next_slot),
        receipt: slot.receipt(),
    }))
}

impl<W: Writer> Departures<'_, W> {
    #[inline(always)]
    fn run(mut self, lane: Lane) -> bool {
        let has_sent = if lane == Lane::Short { self.send_short() } else { self.send_answers() };
        if let Err(cause) = self.writer.finish() {
            self.tables.trunks.fail(self.id, cause);
        }
        has_sent
    }

    /// This turn's packets go straight out unless others are waiting. Those that cannot wait their turn.
    #[inline(always)]
    fn send_short(&mut self) -> bool {
        let (index, mut has_sent) = (self.id.index(), false);
        while !self.tables.trunks.all[index].frames.is_empty() && self.send_frames() {
            has_sent = true;
        }
        let trunk = &mut self.tables.trunks.all[index];
        // A frame about a session must not follow that session's end.
        let (may_send, has_backlog) = (trunk.frames.is_empty(), trunk.packets.front().is_some());
        let (mut fresh, mut sent) = (std::mem::take(&mut trunk.fresh), 0);
        while may_send && !has_backlog && sent < fresh.len() && self.send_outgoing(fresh[sent]) {
            sent += 1;
        }
        let trunk = &mut self.tables.trunks.all[index];
        for &outgoing in &fresh[sent..] {
            trunk.packets.push(self.tables.sessions[outgoing.session as usize].tenant, outgoing);
        }
        fresh.clear();
        trunk.fresh = fresh;
        has_sent | (sent > 0) | (may_send && has_backlog && self.send_backlog())
    }

    fn send_backlog(&mut self) -> bool {
        let (index, mut has_sent) = (self.id.index(), false);
        while let Some(&outgoing) = self.tables.trunks.all[index].packets.front()
            && self.send_outgoing(outgoing)
        {
            self.tables.trunks.all[index]
                .packets
                .pop(outgoing.packet.map_or(0, |it| it.len as usize));
            has_sent = true;
        }
        has_sent
    }

    #[inline(always)]
    fn send_outgoing(&mut self, outgoing: Outgoing) -> bool {
        let Some(slot) = outgoing.packet else { return self.send_end(outgoing.session) };
        let Tables { now, sessions, endpoints, packets, .. } = self.tables;
        let (session, endpoint) =
            (&mut sessions[outgoing.session as usize], &mut endpoints.all[slot.endpoint as usize]);
        let to = (
            session.peer.expect("its end is sent after its packets") + 1,
            session.outbound.as_mut(),
        );
        let Some(sent) =
            send_slot(&mut self.writer, (endpoint, *now), (Area::PacketsOut, slot), to)
        else {
            return false;
        };
        *packets += 1;
        if sent != Sent::InPlace {
            self.tables.endpoints.give_back(Lane::Short, slot);
        }
        if sent == Sent::Copied {
            self.on_copied(Area::PacketsOut, slot);
        }
        true
    }

    #[inline(always)]
    fn on_copied(&mut self, area: Area, slot: Slot) {
        self.tables.copied_bytes += u64::from(slot.len);
        // A connection's probe is no reason to pin memory for chunks.
        if self.may_pin && (area == Area::PacketsOut || slot.len as usize > SHORT_SLOT_BYTES) {
            let pins = &mut self.tables.endpoints.all[slot.endpoint as usize].pins;
            self.tables.wants_review |= pins.want(area, self.tables.now);
        }
    }

    fn send_control(&mut self) -> bool {
        let packet = Packet {
            tag: CONTROL_TAG,
            payload: Payload::Bytes(self.frames),
            target: None,
            receipt: 0,
        };
        self.writer.has_room(self.frames.len(), false).then(|| self.writer.send(packet)).is_some()
    }

    /// Sends as many frames as fill a packet.
    #[inline(never)]
    fn send_frames(&mut self) -> bool {
        let (index, mut count) = (self.id.index(), 0);
        self.frames.clear();
        for frame in &self.tables.trunks.all[index].frames {
            if self.frames.len() + frame.encoded_len() + 2 > SHORT_SLOT_BYTES {
                break;
            }
            frame.encode_length_delimited(self.frames).expect("a vector grows");
            count += 1;
        }
        self.send_control().then(|| self.tables.trunks.all[index].frames.drain(..count)).is_some()
    }

    #[cold]
    fn send_end(&mut self, id: u32) -> bool {
        let session = &self.tables.sessions[id as usize];
        let (Some(peer), Phase::Over(reason)) = (session.peer, session.phase) else {
            unreachable!("an end is queued once, when a session that has a peer is over");
        };
        let frame = Frame { session: peer, body: Some(Body::End(reason.into())) };
        *self.frames = frame.encode_length_delimited_to_vec();
        if !self.send_control() {
            return false;
        }
        self.tables.sessions[id as usize].peer = None;
        self.tables.settle(id);
        true
    }

    /// Stops after one that has to be copied or encrypted, since short packets wait for that.
    #[inline(never)]
    fn send_answers(&mut self) -> bool {
        let (index, mut has_sent) = (self.id.index(), false);
        while let Some(answer) = self.tables.trunks.all[index].answers.pop_front() {
            let (sent, trunk) = (self.send_answer(&answer), &mut self.tables.trunks.all[index]);
            has_sent |= sent.is_some();
            match sent {
                None => trunk.answers.push_front(answer),
                Some(Sent::InPlace) => trunk.answering.push_back(answer),
                Some(_) => self.tables.finish_answer(answer),
            }
            if sent.is_none_or(|sent| sent == Sent::Copied) {
                break;
            }
        }
        has_sent
    }

    fn send_answer(&mut self, answer: &Answer) -> Option<Sent> {
        let mut send = |payload: Payload<'_>, is_pinned| {
            let packet = Packet { tag: 0, payload, target: None, receipt: 0 };
            self.writer.has_room(payload.len(), is_pinned).then(|| self.writer.send(packet))
        };
        let sent = match answer {
            Answer::Empty => return send(Payload::Bytes(&[]), false),
            Answer::Loan { pinned, range, .. } => send(
                Payload::Shared(pinned.memory().span(range.clone()), Some(pinned.key())),
                true,
            )?,
            &Answer::Chunk(slot) => {
                let from =
                    (&mut self.tables.endpoints.all[slot.endpoint as usize], self.tables.now);
                let sent = send_slot(&mut self.writer, from, (Area::ChunksOut, slot), (0, None))?;
                (sent == Sent::Copied).then(|| self.on_copied(Area::ChunksOut, slot));
                sent
            }
        };
        self.tables.packets += 1;
        Some(sent)
    }
}
