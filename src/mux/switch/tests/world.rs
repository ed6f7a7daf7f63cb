//! Two hosts in virtual time: the shipped protocol in every process and on the trunk, and the
//! shipped switch. Rings and the cable take time, and computing takes none.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use slotmap::Key;

use super::super::{ProcessKey, Rings, SessionKey, Switch, Tenant, TrunkId, Trunks};
use crate::congestion::{self, Controller, Path, Rate, Signals};
use crate::link::mux::{MuxLink, SHARED_SLOTS};
use crate::link::shm::Label as RingLabel;
use crate::link::{Geometry, Link};
use crate::protocol::{
    Arrived, CallKey, CloseReason, Event, Inbound, Item, Label, Limits, MethodId, MethodName,
    NoWire, Protocol, Read, Role, Wire,
};
use crate::units::{ConnectionId, Lane, Time};
use crate::worker::TransportId;

const STEP: Duration = Duration::from_nanos(200);
const RING_DELAY: Duration = Duration::from_nanos(400);
const RING_SLOTS: [usize; 2] = [32, 8];
const LINE_RATE: Rate = Rate::from_gbps(100.0);
const CABLE_DELAY: Duration = Duration::from_micros(3);
/// What the verbs link lets one connection have posted and unacknowledged, by default.
const SEND_SLOTS: [usize; 2] = [48, 8];
const MTU: usize = 4096;
const TRUNK: TrunkId = TrunkId { transport: TransportId(0), connection: ConnectionId::new(0) };

fn controller(name: &str) -> Arc<dyn Controller> {
    congestion::lookup(name).unwrap()
}

fn method() -> MethodName {
    MethodName { id: MethodId::nth(0), path: "/test/Call".into() }
}

fn deliver(protocol: &mut Protocol, now: Time, connection: ConnectionId, lane: Lane, bytes: &[u8]) {
    protocol.handle_packet(now, Inbound { connection, lane, bytes, arrived: &|| Arrived::at(now) });
}

/// One direction of the cable. The NIC takes a packet from each lane in turn, with no priority.
#[derive(Default)]
struct Cable {
    posted: [VecDeque<(usize, Vec<u8>)>; 2],
    next_lane: usize,
    free_at: Time,
    flying: VecDeque<(Time, Lane, Vec<u8>)>,
    /// When each packet that has left will be acknowledged.
    unacknowledged: [VecDeque<Time>; 2],
}

impl Cable {
    fn advance(&mut self, now: Time) {
        self.unacknowledged.iter_mut().for_each(|times| times.retain(|&time| time > now));
        while self.free_at < now + STEP && self.posted.iter().any(|lane| !lane.is_empty()) {
            self.next_lane ^= 1;
            let lane = &mut self.posted[self.next_lane];
            let Some((left, _)) = lane.front_mut() else { continue };
            let bytes = (*left).min(MTU);
            *left -= bytes;
            let is_sent = *left == 0;
            self.free_at = self.free_at.max(now) + LINE_RATE.time_for(bytes as u64 + 80);
            if is_sent && let Some((_, packet)) = lane.pop_front() {
                self.unacknowledged[self.next_lane].push_back(self.free_at + 2 * CABLE_DELAY);
                self.flying.push_back((
                    self.free_at + CABLE_DELAY,
                    Lane::BOTH[self.next_lane],
                    packet,
                ));
            }
        }
    }
}

impl Wire for Cable {
    fn can_send(&mut self, _: ConnectionId, lane: Lane) -> bool {
        let lane = lane.index();
        self.posted[lane].len() + self.unacknowledged[lane].len() < SEND_SLOTS[lane]
    }

    fn send(&mut self, _: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        self.posted[lane.index()].push_back((head.len() + body.len(), [head, body].concat()));
    }

    fn flush(&mut self, _: ConnectionId) {}
}

struct Trunk {
    now: Time,
    protocol: Protocol,
    cable: Cable,
    wakers: HashMap<CallKey, Waker>,
    opened: VecDeque<CallKey>,
}

impl Trunk {
    fn new(role: Role) -> Self {
        let geometry = Geometry {
            path: Path::new(LINE_RATE, 2 * CABLE_DELAY + Duration::from_micros(1), MTU as u32),
            signals: Signals::LIVE,
            bulk_slot_bytes: 32 << 10,
            connection_slots: [128, 31],
            batch_frames: 16,
            is_byte_stream: false,
            posts_by_connection: false,
            max_standing_bytes: u64::MAX,
        };
        let mut protocol =
            Protocol::new(geometry, Limits::default(), controller(congestion::DEFAULT));
        protocol.set_slots(Lane::Short, 640);
        protocol.set_slots(Lane::Bulk, 31);
        protocol.admit(role).unwrap();
        let (now, cable, wakers, opened) = Default::default();
        Self { now, protocol, cable, wakers, opened }
    }

    fn handle_events(&mut self) {
        while let Some(event) = self.protocol.poll_event() {
            match event {
                Event::Readable(call) | Event::Writable(call) | Event::Failed(call) => {
                    self.wakers.remove(&call).into_iter().for_each(Waker::wake);
                }
                Event::Incoming { call, .. } => self.opened.push_back(call),
                _ => {}
            }
        }
    }
}

impl Trunks for Trunk {
    fn protocol(&mut self, _: TransportId) -> &mut Protocol {
        &mut self.protocol
    }

    fn transmit(&mut self, _: TransportId) {
        self.protocol.transmit(self.now, &mut self.cable);
    }

    fn watch(&mut self, _: TransportId, call: CallKey, waker: &Waker) {
        self.wakers.insert(call, waker.clone());
    }
}

type Ring = VecDeque<(Time, RingLabel, Bytes)>;

fn arrived(ring: &mut Ring, now: Time) -> Option<(RingLabel, Bytes)> {
    ring.front().filter(|(time, ..)| *time <= now)?;
    ring.pop_front().map(|(_, label, bytes)| (label, bytes))
}

#[derive(Default)]
struct Uplink {
    now: Time,
    rings: [Ring; 2],
    /// By connection.
    sessions: Vec<SessionKey>,
}

impl Wire for Uplink {
    fn can_send(&mut self, _: ConnectionId, lane: Lane) -> bool {
        self.rings[lane.index()].len() < RING_SLOTS[lane.index()]
    }

    fn send(&mut self, connection: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        let handle = self.sessions[connection.index()].data().as_ffi();
        let label = RingLabel { handle, is_end: false };
        self.rings[lane.index()].push_back((
            self.now + RING_DELAY,
            label,
            [head, body].concat().into(),
        ));
    }

    fn flush(&mut self, _: ConnectionId) {}
}

/// It echoes what it is asked, and keeps its own calls going on each of its connections.
pub(super) struct Process {
    pub(super) key: ProcessKey,
    protocol: Protocol,
    uplink: Uplink,
    downlink: [Ring; 2],
    calls: HashMap<CallKey, Option<(ConnectionId, Time)>>,
    payload: Bytes,
    /// Calls that each connection is short of.
    owed: Vec<usize>,
    pub(super) is_stalled: bool,
    pub(super) latencies: Vec<Duration>,
    /// Why its connections have ended.
    pub(super) endings: Vec<String>,
}

impl Process {
    pub(super) fn keep_calling(&mut self, bytes: usize, calls_on_each_connection: usize) {
        self.payload = (0..bytes).map(|index| (index % 251) as u8).collect();
        self.owed.fill(calls_on_each_connection);
    }

    pub(super) fn session(&self, connection: usize) -> u64 {
        self.uplink.sessions[connection].data().as_ffi()
    }

    /// Puts a packet in its ring that its protocol knows nothing of.
    pub(super) fn forge(&mut self, lane: Lane, label: RingLabel, packet: Bytes) {
        self.uplink.rings[lane.index()].push_back((self.uplink.now, label, packet));
    }

    fn step(&mut self, now: Time) {
        self.uplink.now = now;
        for lane in Lane::BOTH {
            while let Some((label, bytes)) = arrived(&mut self.downlink[lane.index()], now) {
                let id = ConnectionId::new(label.handle as usize);
                if label.is_end {
                    let cause = String::from_utf8(bytes.into()).unwrap();
                    self.endings.push(cause.clone());
                    self.protocol.close(id, CloseReason::Link(cause));
                } else {
                    deliver(&mut self.protocol, now, id, lane, &bytes);
                }
            }
        }
        while let Some(event) = self.protocol.poll_event() {
            if let Event::Incoming { call, .. } = event {
                self.calls.insert(call, None);
            }
            if let Event::Incoming { call, .. } | Event::Readable(call) | Event::Failed(call) =
                event
            {
                self.advance(now, call);
            }
        }
        for (index, owed) in self.owed.iter_mut().enumerate() {
            let id = ConnectionId::new(index);
            while *owed > 0 && self.protocol.accepts_calls(id) {
                *owed -= 1;
                let bytes = self.payload.clone();
                let request = Item { label: Label::MESSAGE.ending(true), bytes };
                let key = self.protocol.start_call(
                    now,
                    id,
                    &method(),
                    None,
                    &[request.as_ref()],
                    &mut NoWire,
                );
                self.calls.insert(key, Some((id, now)));
            }
            self.protocol.handle_writable(id);
        }
        self.protocol.transmit(now, &mut self.uplink);
    }

    fn advance(&mut self, now: Time, key: CallKey) {
        let Some(&own) = self.calls.get(&key) else { return };
        match (self.protocol.read(key, usize::MAX), own) {
            (Ok(Read::Pending | Read::Announced { .. }), _) => return,
            (Ok(Read::Item(reply)), Some((id, started))) => {
                assert!(reply.bytes == self.payload, "a reply is corrupt");
                self.latencies.push(now.since(started));
                self.owed[id.index()] += 1;
            }
            (Ok(Read::Item(request)), None) => {
                self.protocol.write(now, key, &[request.as_ref()], &mut NoWire)
            }
            (Ok(Read::End) | Err(_), _) => {}
        }
        self.calls.remove(&key);
        self.protocol.release(key);
    }
}

#[derive(Default)]
pub(super) struct Processes {
    now: Time,
    pub(super) all: Vec<Process>,
    refused: Vec<ProcessKey>,
}

impl Processes {
    fn downlink(&mut self, key: ProcessKey, lane: Lane) -> &mut Ring {
        &mut self.all.iter_mut().find(|process| process.key == key).unwrap().downlink[lane.index()]
    }
}

impl Rings for Processes {
    fn has_room(&mut self, process: ProcessKey, lane: Lane) -> bool {
        let has_room = self.downlink(process, lane).len() < RING_SLOTS[lane.index()];
        self.refused.extend((!has_room).then_some(process));
        has_room
    }

    fn send(&mut self, process: ProcessKey, lane: Lane, label: RingLabel, bytes: &[u8]) {
        let arrival = self.now + RING_DELAY;
        self.downlink(process, lane).push_back((arrival, label, Bytes::copy_from_slice(bytes)));
    }
}

pub(super) struct Host {
    pub(super) switch: Switch,
    trunk: Trunk,
    pub(super) processes: Processes,
}

impl Host {
    fn new(role: Role, processes: u64) -> Self {
        let mut switch = Switch::new();
        let start = |_| {
            let geometry = MuxLink::new().geometry();
            let mut protocol = Protocol::new(geometry, Limits::default(), controller("none"));
            Lane::BOTH
                .into_iter()
                .for_each(|lane| protocol.set_slots(lane, SHARED_SLOTS[lane.index()]));
            let (uplink, downlink, calls, payload, owed) = Default::default();
            let (is_stalled, latencies, endings) = Default::default();
            let key = switch.add_process();
            Process {
                key,
                protocol,
                uplink,
                downlink,
                calls,
                payload,
                owed,
                is_stalled,
                latencies,
                endings,
            }
        };
        let processes =
            Processes { all: (0..processes).map(start).collect(), ..Processes::default() };
        Self { switch, trunk: Trunk::new(role), processes }
    }

    fn begin(&mut self, process: usize, role: Role) -> (ConnectionId, SessionKey) {
        let process = &mut self.processes.all[process];
        let id = process.protocol.admit(role).unwrap();
        let session = self.switch.begin(process.key, id.index() as u64).unwrap();
        process.uplink.sessions.push(session);
        process.owed.push(0);
        (id, session)
    }

    pub(super) fn kill(&mut self, process: usize) {
        let process = &mut self.processes.all[process];
        (process.is_stalled, process.uplink.rings) = (true, Default::default());
        self.processes.refused.retain(|&key| key != process.key);
        self.switch.remove_process(process.key, "killed");
    }

    pub(super) fn cut_trunk(&mut self) {
        self.trunk.protocol.close(TRUNK.connection, CloseReason::Link("cut".into()));
    }

    pub(super) fn trunk_calls(&self) -> usize {
        self.trunk.protocol.call_count()
    }

    fn step(&mut self, now: Time, inbound: &mut Cable) {
        (self.trunk.now, self.processes.now) = (now, now);
        while inbound.flying.front().is_some_and(|(time, ..)| *time <= now) {
            let (_, lane, packet) = inbound.flying.pop_front().unwrap();
            deliver(&mut self.trunk.protocol, now, TRUNK.connection, lane, &packet);
        }
        self.trunk.protocol.handle_timeout(now);
        self.trunk.handle_events();
        for process in &mut self.processes.all {
            if !process.is_stalled {
                process.step(now);
            }
            for lane in Lane::BOTH {
                while let Some((label, bytes)) =
                    arrived(&mut process.uplink.rings[lane.index()], now)
                {
                    self.switch.handle_packet(process.key, lane, label, bytes);
                }
            }
        }
        self.processes.refused.drain(..).for_each(|process| self.switch.handle_room(process));
        self.switch.turn(now, &mut self.trunk, &mut self.processes);
        self.trunk.protocol.handle_writable(TRUNK.connection);
        self.trunk.transmit(TRUNK.transport);
        self.trunk.cable.advance(now);
    }
}

pub(super) struct World {
    now: Time,
    pub(super) clients: Host,
    pub(super) servers: Host,
}

impl World {
    pub(super) fn new(clients: u64, servers: u64) -> Self {
        let (clients, servers) =
            (Host::new(Role::Client, clients), Host::new(Role::Server, servers));
        let mut world = Self { now: Time::ZERO, clients, servers };
        world.clients.trunk.protocol.start_probing(TRUNK.connection, u16::MAX);
        world.run(Duration::from_micros(50));
        world
    }

    pub(super) fn client(&mut self, index: usize) -> &mut Process {
        &mut self.clients.processes.all[index]
    }

    pub(super) fn server(&mut self, index: usize) -> &mut Process {
        &mut self.servers.processes.all[index]
    }

    pub(super) fn connect(&mut self, client: usize, server: usize) {
        let tenant = Tenant(client as u64);
        let (id, near) = self.clients.begin(client, Role::Client);
        let (_, far) = self.servers.begin(server, Role::Server);
        for lane in Lane::BOTH {
            let protocol = &mut self.clients.trunk.protocol;
            let (opening, id) = (Item::empty(Label::NOTHING), TRUNK.connection);
            let call = protocol.start_call(
                self.now,
                id,
                &method(),
                None,
                &[opening.as_ref()],
                &mut NoWire,
            );
            self.clients.switch.join(near, lane, tenant, TRUNK, call).unwrap();
        }
        self.run(Duration::from_micros(20));
        for lane in Lane::BOTH {
            let call = self.servers.trunk.opened.pop_front().unwrap();
            self.servers.switch.join(far, lane, tenant, TRUNK, call).unwrap();
        }
        self.client(client).protocol.start_probing(id, Limits::default().max_calls);
        self.run(Duration::from_micros(50));
        assert!(self.client(client).protocol.accepts_calls(id));
    }

    pub(super) fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.now += STEP;
            self.clients.step(self.now, &mut self.servers.trunk.cable);
            self.servers.step(self.now, &mut self.clients.trunk.cable);
        }
    }
}
