//! The link of a process that uses a host multiplexer.
//!
//! Each connection is a *tunnel* to another process, with the whole protocol running from end to
//! end. All of them share one [`Duct`] to the multiplexer, which carries their packets on.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use super::readiness::ReadyList;
use super::shm::{Broken, Duct, Label};
use super::{ByConnection, Geometry, Link, Sink, Token};
use crate::congestion::{Path, Rate, Signals};
use crate::text::printable;
use crate::units::{ConnectionId, Lane, SHORT_SLOT_BYTES};

/// The largest packet on each lane. A bulk one crosses an `rdma` trunk as one chunk.
/// Larger ones would keep the multiplexer, which copies them, from small calls for longer.
pub(crate) const PACKET_BYTES: [usize; 2] = [SHORT_SLOT_BYTES, (32 << 10) - 64];
/// The most packets that one end of a tunnel has the quota to have on their way, by lane.
pub(crate) const TUNNEL_SLOTS: [u32; 2] = [32, 16];
/// The same over all tunnels to one endpoint. The multiplexer keeps that many while it is stalled.
pub(crate) const SHARED_SLOTS: [u32; 2] = [32_768, 1024];
/// The most packets that are delivered in a turn, by lane.
const BATCH: [u32; 2] = [32, 4];

struct Tunnel {
    connection: ConnectionId,
    /// What the multiplexer calls it, once it leads somewhere.
    session: Option<u64>,
    is_blocked: bool,
}

struct Attached {
    duct: Duct,
    /// Proves to the multiplexer that a request is about this duct.
    secret: Token,
    /// Sessions whose end the multiplexer has yet to be told of.
    ended: VecDeque<u64>,
    /// Tunnels that have been refused a packet.
    blocked: Vec<DefaultKey>,
}

impl Attached {
    fn send_ends(&mut self) {
        while let Some(&handle) = self.ended.front().filter(|_| self.duct.has_room(Lane::Short)) {
            self.duct.send(Lane::Short, Label { handle, is_end: true }, &[], &[]);
            self.ended.pop_front();
        }
    }
}

pub(crate) struct MuxLink {
    attached: Option<Attached>,
    tunnels: SlotMap<DefaultKey, Tunnel>,
    keys: ByConnection<DefaultKey>,
    rung: ReadyList<()>,
    waker: Waker,
    rings: Vec<()>,
    released: Vec<ConnectionId>,
}

impl MuxLink {
    pub(crate) fn new() -> Self {
        let rung = ReadyList::new();
        let (attached, tunnels, keys, rings, released) = Default::default();
        Self { attached, tunnels, keys, waker: rung.waker(()), rung, rings, released }
    }

    /// The secret of the duct, while there is one.
    pub(crate) fn secret(&self) -> Option<Token> {
        self.attached.as_ref().map(|attached| attached.secret)
    }

    /// Of two tasks that have attached at once, the first wins. Returns the secret that stands.
    pub(crate) fn attach(&mut self, duct: Duct, secret: Token) -> Token {
        self.rung.push(());
        let (ended, blocked) = Default::default();
        self.attached.get_or_insert(Attached { duct, secret, ended, blocked }).secret
    }

    /// Returns the handle that the multiplexer is to put on the connection's packets.
    pub(crate) fn begin(&mut self, connection: ConnectionId) -> u64 {
        let key = self.tunnels.insert(Tunnel { connection, session: None, is_blocked: false });
        self.keys.insert(connection, key);
        key.data().as_ffi()
    }

    /// Lets the connection send. One that has closed meanwhile ends the session.
    pub(crate) fn connect(&mut self, connection: ConnectionId, secret: Token, session: u64) {
        match (self.tunnel(connection), &mut self.attached) {
            (Some(key), _) => self.tunnels[key].session = Some(session),
            (None, Some(attached)) if attached.secret == secret => {
                attached.ended.push_back(session)
            }
            (None, _) => {}
        }
    }

    fn tunnel(&mut self, connection: ConnectionId) -> Option<DefaultKey> {
        self.keys.get_mut(connection).copied().filter(|&key| self.tunnels.contains_key(key))
    }

    fn exchange(&mut self, sink: &mut dyn Sink) -> Result<bool, Broken> {
        self.rung.take(&mut self.rings);
        let mut progress = self.rings.pop().is_some();
        let Some(attached) = &mut self.attached else { return Ok(progress) };
        if progress && attached.duct.answer_doorbell(&self.waker)? {
            self.rung.push(());
        }
        for lane in Lane::BOTH {
            let mut deliver = |label: Label, head: &[u8], rest: &dyn super::Unread| {
                let key = KeyData::from_ffi(label.handle).into();
                let Some(&Tunnel { connection, .. }) = self.tunnels.get(key) else { return };
                match lane {
                    // The text can come from another host's multiplexer.
                    _ if label.is_end => {
                        sink.failed(connection, printable(&String::from_utf8_lossy(head)))
                    }
                    Lane::Short => sink.packet(connection, lane, head),
                    Lane::Bulk => sink.bulk_packet(connection, head, rest),
                }
            };
            let mut count = 0;
            while count < BATCH[lane.index()] && attached.duct.receive(lane, &mut deliver)? {
                count += 1;
            }
            progress |= count > 0;
            if count == BATCH[lane.index()] && attached.duct.has_packet(lane) {
                sink.left_behind(lane);
            }
        }
        let has_room = attached.duct.take_regained_room();
        attached.send_ends();
        if has_room {
            for key in attached.blocked.drain(..) {
                let Some(tunnel) = self.tunnels.get_mut(key) else { continue };
                tunnel.is_blocked = false;
                sink.writable(tunnel.connection);
            }
        }
        attached.duct.flush();
        Ok(progress || has_room)
    }
}

impl Link for MuxLink {
    fn geometry(&self) -> Geometry {
        Geometry {
            path: Path::new(Rate::from_gbps(400.0), Duration::from_micros(50), 8192),
            signals: Signals::LIVE,
            bulk_slot_bytes: PACKET_BYTES[Lane::Bulk.index()] as u32,
            connection_slots: TUNNEL_SLOTS,
            batch_frames: 16,
            is_byte_stream: false,
            posts_by_connection: false,
            // Its packets share lanes with other processes', whose load this end cannot see.
            max_standing_bytes: 0,
        }
    }

    fn provision(&mut self, lane: Lane, _: u32) -> u32 {
        SHARED_SLOTS[lane.index()]
    }

    fn can_send(&mut self, connection: ConnectionId, lane: Lane) -> bool {
        let (Some(key), Some(attached)) = (self.tunnel(connection), &mut self.attached) else {
            return false;
        };
        let tunnel = &mut self.tunnels[key];
        let has_room = attached.duct.has_room(lane);
        if !has_room && !std::mem::replace(&mut tunnel.is_blocked, true) {
            attached.blocked.push(key);
        }
        has_room && tunnel.session.is_some()
    }

    fn send(&mut self, connection: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        let session = self.tunnel(connection).and_then(|key| self.tunnels[key].session);
        if let (Some(handle), Some(attached)) = (session, &mut self.attached) {
            attached.duct.send(lane, Label { handle, is_end: false }, head, body);
        }
    }

    fn flush(&mut self, _: ConnectionId) {
        if let Some(attached) = &mut self.attached {
            attached.duct.flush();
        }
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> bool {
        let has_released = !self.released.is_empty();
        self.released.drain(..).for_each(|connection| sink.released(connection));
        has_released
            | self.exchange(sink).unwrap_or_else(|broken| {
                self.attached = None;
                let cause = broken.to_string().replace("the peer", "this host's multiplexer");
                for (_, tunnel) in self.tunnels.drain() {
                    sink.failed(tunnel.connection, cause.clone());
                }
                true
            })
    }

    fn poll_sleep(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(attached) = &mut self.attached {
            attached.duct.arm();
        }
        if self.may_have_news() { Poll::Ready(()) } else { self.rung.poll_any(cx) }
    }

    fn stay_awake(&mut self) {
        if let Some(attached) = &mut self.attached {
            attached.duct.disarm();
        }
    }

    fn may_have_news(&mut self) -> bool {
        !self.released.is_empty()
            || self.attached.as_mut().is_some_and(|Attached { duct, ended, .. }| {
                Lane::BOTH
                    .into_iter()
                    .any(|lane| duct.has_packet(lane) || duct.has_regained_room(lane))
                    || !ended.is_empty() && duct.has_room(Lane::Short)
            })
    }

    fn close(&mut self, connection: ConnectionId) {
        let tunnel = self.keys.remove(connection).and_then(|key| self.tunnels.remove(key));
        if let Some(attached) = &mut self.attached {
            attached.ended.extend(tunnel.and_then(|tunnel| tunnel.session));
            attached.send_ends();
            attached.duct.flush();
        }
        self.released.push(connection);
    }
}
