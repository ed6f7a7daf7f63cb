//! Takes in what other multiplexers send. Nothing in it is trusted.

use prost::Message;

use super::endpoint::Slot;
use super::fair::Tenant;
use super::fetching::{self, OVER_QUOTA, Window};
use super::frame::{Body, CONTROL_TAG, Frame, Open};
use super::session::{Phase, Ring, Session};
use super::tables::{Tables, Ticket, Unplaced};
use super::trunk::{Answer, Outgoing, Target};
use crate::link::Token;
use crate::link::mux::READ_BYTES;
use crate::link::shm::segment::{Area, CHUNK_BYTES, Descriptor, Kind};
use crate::link::trunk::{Arrived, Events, MAX_FETCHES, TAG_LIMIT, TrunkId};
use crate::units::{Lane, SHORT_SLOT_BYTES};

/// What stands before a sealed packet's payload: two bytes for the cipher, and the tag.
pub(super) const SEALED_HEAD_BYTES: usize = 6;
/// A session is given a ring once this many bytes have been copied for it within this many ticks.
const ACTIVE: (u32, u16) = (64 << 10, 8);
/// What a packet counts for beyond its size.
const PACKET_OVERHEAD: u32 = 256;

type Outcome = Result<(), &'static str>;

pub(super) struct Arrivals<'a> {
    pub(super) tables: &'a mut Tables,
    pub(super) window: &'a mut Window,
    /// Room for a packet that has been decrypted.
    pub(super) opened: &'a mut Vec<u8>,
}

impl Arrivals<'_> {
    /// Gives `take` a packet's tag and payload, decrypted if the trunk is sealed.
    #[inline]
    fn open(
        &mut self,
        (id, lane): (TrunkId, Lane),
        (tag, packet): (u32, Arrived<'_>),
        take: impl FnOnce(&mut Tables, &mut Window, u32, Arrived<'_>) -> Outcome,
    ) {
        let trunk = &mut self.tables.trunks.all[id.index()];
        let opened = match (&mut trunk.seal, packet) {
            _ if trunk.life.is_none() => return,
            (None, _) => Some((tag, packet)),
            (Some(seal), Arrived::Bytes(sealed)) => (seal.open_whole(lane, sealed, self.opened))
                .and_then(|opened| opened.split_first_chunk::<SEALED_HEAD_BYTES>())
                .map(|(&[_, _, tag @ ..], payload)| {
                    (u32::from_le_bytes(tag), Arrived::Bytes(payload))
                }),
            (Some(_), Arrived::InPlace(_)) => None,
        };
        let opened = opened.ok_or("a packet that fails authentication");
        if let Err(what) =
            opened.and_then(|(tag, packet)| take(self.tables, self.window, tag, packet))
        {
            refuse(self.tables, id, what);
        }
    }

    /// Takes a short packet that holds frames, or that has to be decrypted.
    #[inline(never)]
    fn other_packet(&mut self, trunk: TrunkId, tag: u32, packet: &[u8]) {
        self.open((trunk, Lane::Short), (tag, Arrived::Bytes(packet)), |tables, _, tag, packet| {
            let Arrived::Bytes(packet) = packet else { unreachable!("it came as bytes") };
            match tag {
                CONTROL_TAG => on_frames(tables, trunk, packet),
                _ => on_packet(tables, trunk, tag - 1, packet),
            }
        });
    }
}

#[cold]
fn refuse(tables: &mut Tables, trunk: TrunkId, what: &str) {
    tables.trunks.fail(trunk, format!("the peer has sent {what}"));
}

impl Events for Arrivals<'_> {
    #[inline(always)]
    fn packet(&mut self, id: TrunkId, tag: u32, packet: &[u8]) {
        let trunk = &self.tables.trunks.all[id.index()];
        if tag == CONTROL_TAG || trunk.seal.is_some() || !trunk.is_alive() {
            self.other_packet(id, tag, packet);
        } else if let Err(what) = on_packet(self.tables, id, tag - 1, packet) {
            refuse(self.tables, id, what);
        }
    }

    #[inline(always)]
    fn written(&mut self, id: TrunkId, tag: u32, count: u32) {
        if self.tables.trunks.all[id.index()].is_alive()
            && let Err(what) = on_written(self.tables, id, tag.wrapping_sub(1), count)
        {
            refuse(self.tables, id, what);
        }
    }

    fn fetched(&mut self, id: TrunkId, packet: Arrived<'_>) {
        self.open((id, Lane::Bulk), (0, packet), |tables, window, _, packet| {
            let trunk = &mut tables.trunks.all[id.index()];
            let fetch = trunk.fetching.pop_front().ok_or("a bulk packet that was not asked for")?;
            window.release(trunk, fetch.len as usize);
            trunk.fetched_at = tables.now;
            let owner = tables.sessions[fetch.session as usize].owner.expect("it has a transfer");
            let is_whole = match (packet, &fetch.target) {
                (Arrived::InPlace(len), _) => len == fetch.len as usize,
                (Arrived::Bytes(bytes), &Target::Chunk(slot))
                    if bytes.len() == fetch.len as usize =>
                {
                    let memory = tables.endpoints.all[owner.endpoint as usize].memory();
                    memory.write(Area::ChunksIn.offset(slot), bytes, &[]);
                    tables.copied_bytes += bytes.len() as u64;
                    true
                }
                (Arrived::Bytes(_), _) => false,
            };
            if !is_whole {
                tables.end(fetch.session, "the peer has left, or has not sent what it offered");
            }
            tables.packets += 1;
            tables.finish_fetch(fetch, is_whole);
            Ok(())
        });
    }

    #[inline(always)]
    fn sent(&mut self, trunk: TrunkId, lane: Lane, receipt: u32) {
        if lane == Lane::Short {
            self.tables.endpoints.give_back(lane, Slot::of_receipt(receipt));
        } else if let Some(answer) = self.tables.trunks.all[trunk.index()].answering.pop_front() {
            self.tables.finish_answer(answer);
        }
    }

    fn drained(&mut self) {
        self.tables.wants_review = true;
    }

    fn failed(&mut self, trunk: TrunkId, cause: String) {
        self.tables.trunks.fail(trunk, cause);
    }

    fn closed(&mut self, trunk: TrunkId) {
        self.window.release(&mut self.tables.trunks.all[trunk.index()], usize::MAX);
        self.tables.on_trunk_closed(trunk);
    }
}

/// A peer can name only the sessions of its own trunk, and only until it has ended them.
#[inline(always)]
fn session_on(
    sessions: &mut slab::Slab<Session>,
    trunk: TrunkId,
    id: u32,
) -> Result<&mut Session, &'static str> {
    let session = sessions.get_mut(id as usize).filter(|it| it.trunk == trunk && it.awaits_end);
    session.ok_or("something for a session that it does not have")
}

/// Copies a packet to its process, and asks for a ring if its session has become active.
#[inline(always)]
fn on_packet(tables: &mut Tables, trunk: TrunkId, id: u32, packet: &[u8]) -> Outcome {
    let session = session_on(&mut tables.sessions, trunk, id)?;
    let Some(owner) = session.open_owner() else { return Ok(()) };
    if packet.len() > SHORT_SLOT_BYTES {
        return Err("a packet that is too long");
    }
    let period = tables.ticks / ACTIVE.1;
    let earlier = if session.copied.0 == period { session.copied.1 } else { 0 };
    let copied = earlier + packet.len() as u32 + PACKET_OVERHEAD;
    session.copied = (period, copied % ACTIVE.0);
    if copied >= ACTIVE.0 && !session.has_ring && tables.trunks.all[trunk.index()].is_zero_copy() {
        (session.has_ring, tables.wants_review) = (true, true);
        tables.ring_requests.push(id);
    }
    tables.packets += 1;
    tables.copied_bytes += packet.len() as u64;
    let descriptor = Descriptor::new(Kind::Packet, owner.handle);
    if !tables.endpoints.touch(owner.endpoint).deliver(descriptor, Some(packet)) {
        tables.end(id, OVER_QUOTA);
    }
    Ok(())
}

/// Tells a process of the packets that its peer has written into their session's ring.
#[inline(always)]
fn on_written(tables: &mut Tables, trunk: TrunkId, id: u32, count: u32) -> Outcome {
    let session = session_on(&mut tables.sessions, trunk, id)?;
    let Some(owner) = session.open_owner() else { return Ok(()) };
    let ring = session.inbound.as_mut().ok_or("a packet that it had no ring for")?;
    let (endpoint, descriptor) =
        (tables.endpoints.touch(owner.endpoint), Descriptor::new(Kind::RingPacket, owner.handle));
    tables.packets += u64::from(count);
    let mut offsets = (0..count).map(|_| ring.next_slot().address as u32);
    if !offsets.all(|offset| endpoint.deliver(Descriptor { offset, ..descriptor }, None)) {
        tables.end(id, OVER_QUOTA);
    }
    Ok(())
}

fn on_frames(tables: &mut Tables, trunk: TrunkId, mut frames: &[u8]) -> Outcome {
    while !frames.is_empty() {
        let frame = Frame::decode_length_delimited(&mut frames).or(Err("a malformed frame"))?;
        match frame.body.ok_or("a frame of an unknown kind")? {
            Body::Probe(filler) => match &mut tables.trunks.all[trunk.index()] {
                it if it.is_dialed => it.prover.take().into_iter().for_each(|it| _ = it.send(())),
                it if it.frames.is_empty() && filler.len() < SHORT_SLOT_BYTES - 16 => {
                    tables.trunks.say(trunk, 0, Body::Probe(filler));
                }
                _ => {}
            },
            Body::Open(open) => on_open(tables, trunk, open)?,
            body => on_session_frame(tables, trunk, frame.session, body)?,
        }
    }
    Ok(())
}

fn on_open(tables: &mut Tables, trunk: TrunkId, open: Open) -> Outcome {
    if open.session >= TAG_LIMIT - 1 {
        return Err("an invalid number for a session");
    }
    match Token::from_slice(&open.ticket).and_then(|it| tables.tickets.lock().remove(&it)) {
        None => {
            tables.trunks.say(trunk, open.session, Body::End("the server's ticket is void".into()))
        }
        Some(Ticket { claim, arrival }) => {
            let session = Session::new(trunk, Tenant(open.tenant), Some(open.session));
            tables.add_session(session, claim, Body::Accept);
            // Whoever made the ticket withdraws the claim in the end, whether or not it hears this.
            let _ = arrival.send(tables.trunks.all[trunk.index()].info.clone());
        }
    }
    Ok(())
}

fn on_session_frame(tables: &mut Tables, trunk: TrunkId, id: u32, body: Body) -> Outcome {
    let session = session_on(&mut tables.sessions, trunk, id)?;
    let is_open = session.open_owner().is_some();
    match body {
        Body::Accept(peer) if peer < TAG_LIMIT - 1 && session.awaits_accept => {
            (session.peer, session.awaits_accept) = (Some(peer), false);
            match session.owner.filter(|_| !session.is_over()) {
                Some(owner) => {
                    session.phase = Phase::Open;
                    tables.endpoints.report(owner, Kind::Connected, 0);
                }
                None => {
                    tables.trunks.activate(trunk).fresh.push(Outgoing { session: id, packet: None })
                }
            }
        }
        Body::End(cause) => {
            tables.trunks.all[trunk.index()].lingering -= usize::from(session.is_over());
            (session.awaits_end, session.inbound, session.outbound) = (false, None, None);
            // The end has overtaken the chunks that were offered before it, and they can still be had.
            session.peer_cause = (!session.is_over()).then(|| cause.into());
            tables.settle(id);
        }
        Body::Offer(len) if len as usize <= CHUNK_BYTES => {
            if is_open && fetching::admit(tables, id) {
                tables.unplaced.push(Unplaced { session: id, len, since: tables.now });
            }
        }
        Body::Pull(()) => {
            let answer = session.offered.pop_front().map_or(Answer::Empty, Answer::Chunk);
            return answer_with(tables, trunk, answer);
        }
        Body::Read(read) => {
            let range = read.offset as usize..read.offset as usize + read.len as usize;
            let is_possible = is_open
                && read.len <= READ_BYTES
                && tables.trunks.all[trunk.index()].is_zero_copy();
            let loan = session.loans.iter_mut().find(|it| it.key == read.key && !it.is_reclaimed);
            let answer = loan.filter(|loan| is_possible && range.end <= loan.len).map(|loan| {
                (loan.sends, session.transfers) = (loan.sends + 1, session.transfers + 1);
                Answer::Loan { session: id, key: loan.key, pinned: loan.pinned.clone(), range }
            });
            return answer_with(tables, trunk, answer.unwrap_or(Answer::Empty));
        }
        Body::Ring(ring) => {
            session.outbound = Some(Ring { start: ring.address, key: ring.key, packets: 0 })
        }
        Body::Revoke(()) => {
            session.outbound = None;
            session.peer.inspect(|&peer| tables.trunks.say(trunk, peer, Body::Revoked(())));
        }
        Body::Revoked(()) => session.inbound = None,
        _ => return Err("a frame that is out of turn"),
    }
    Ok(())
}

fn answer_with(tables: &mut Tables, trunk: TrunkId, answer: Answer) -> Outcome {
    let answers = &mut tables.trunks.activate(trunk).answers;
    answers.push_back(answer);
    if answers.len() > MAX_FETCHES { Err("more requests than it may have open") } else { Ok(()) }
}
