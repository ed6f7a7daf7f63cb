//! Two switches on one thread, joined by sockets, with bare segments for processes and a clock that
//! moves only when it is told to.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use super::{Doorbells, NewTrunk, Shared, Switch, Tenant, Ticket, TrunkInfo};
use crate::link::Token;
use crate::link::shm::segment::{Area, Descriptor, Kind, MultiplexerSegment, ProcessSegment};
use crate::mux::poller::Poller;
use crate::units::{Lane, Time};

pub(super) const CLIENTS: usize = 0;
pub(super) const SERVERS: usize = 1;

/// A process's host, and its number there.
type ProcessId = (usize, u32);

pub(super) struct Process {
    pub(super) segment: ProcessSegment,
    tenant: Tenant,
    id: ProcessId,
    exits: mpsc::Sender<ProcessId>,
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.exits.send(self.id);
    }
}

impl Process {
    pub(super) fn request(&mut self, descriptor: Descriptor) {
        if self.segment.has_room() {
            self.segment.send(descriptor);
        }
    }

    /// Returns whether there was a slot for it.
    pub(super) fn send(&mut self, lane: Lane, handle: u32, payload: &[u8]) -> bool {
        let (area, kind) = (Area::outbox(lane), [Kind::Packet, Kind::Chunk][lane.index()]);
        self.segment.collect_slots(area);
        let Some(slot) = self.segment.take_slot(area) else { return false };
        self.segment.fill(lane, slot, payload, &[]);
        let len = payload.len() as u32;
        self.request(Descriptor { slot: slot.into(), len, ..Descriptor::new(kind, handle) });
        true
    }

    /// Reads the next descriptor, and copies its payload into `payload`.
    pub(super) fn receive(&mut self, payload: &mut Vec<u8>) -> Option<Descriptor> {
        let descriptor = self.segment.receive().expect("the switch writes only what is valid")?;
        let (mut offset, slot) = (descriptor.offset as usize, descriptor.slot as u8);
        if descriptor.kind == Kind::Chunk {
            offset = Area::ChunksIn.offset(slot);
            self.segment.give_back(Area::ChunksIn, slot);
        }
        payload.resize(descriptor.len as usize, 0);
        self.segment.memory().read(offset, payload);
        self.segment.flush();
        Some(descriptor)
    }
}

pub(super) struct Rig {
    pub(super) switches: [Switch; 2],
    pub(super) trunk: TrunkInfo,
    /// By lane, another way to write what the clients' switch reads.
    #[cfg_attr(not(any(test, fuzzing)), allow(dead_code))]
    pub(super) taps: [UnixStream; 2],
    pub(super) now: Time,
    shared: Shared,
    claims: u64,
    /// The processes that have been dropped, and whose switches have yet to be told.
    exits: (mpsc::Sender<ProcessId>, mpsc::Receiver<ProcessId>),
    _runtime: Runtime,
}

fn socket_pair() -> (UnixStream, UnixStream) {
    let pair = UnixStream::pair().expect("there are descriptors");
    [&pair.0, &pair.1].into_iter().for_each(|it| it.set_nonblocking(true).expect("it is a socket"));
    pair
}

impl Rig {
    pub(super) fn new() -> Self {
        let runtime = Builder::new_current_thread().build().expect("it has no drivers");
        let (tickets, window) = Default::default();
        let (shared, context) =
            (Shared { tickets, window, idle_timeout: Duration::MAX }, runtime.enter());
        let switch =
            |()| Switch::new(0, Poller::new().expect("there are descriptors"), shared.clone());
        let (mut switches, [short, bulk]) = ([(); 2].map(switch), [socket_pair(), socket_pair()]);
        let taps = [&short.1, &bulk.1].map(|it| it.try_clone().expect("there are descriptors"));
        let mut add = |host: usize, sockets: [UnixStream; 2]| {
            let sockets = sockets.map(OwnedFd::from).into();
            let new = NewTrunk { sockets, pairs: None, seal: None, is_dialed: host == CLIENTS };
            switches[host].add_trunk(new, Time::ZERO).expect("the sockets are new")
        };
        let (trunk, _) = (add(CLIENTS, [short.0, bulk.0]), add(SERVERS, [short.1, bulk.1]));
        drop(context);
        Self {
            switches,
            trunk,
            taps,
            now: Time::ZERO,
            shared,
            claims: 0,
            exits: mpsc::channel(),
            _runtime: runtime,
        }
    }

    pub(super) fn attach(&mut self, host: usize, tenant: u64) -> Process {
        let (segment, file) = MultiplexerSegment::create().expect("there is memory");
        let doorbells = Doorbells::new(Arc::new(socket_pair().0)).expect("there are descriptors");
        let id = self.switches[host].attach((Tenant(tenant), 0), segment, doorbells);
        Process {
            segment: ProcessSegment::map(file).expect("it is a segment"),
            tenant: Tenant(tenant),
            id: (host, id.expect("the eventfd is new")),
            exits: self.exits.0.clone(),
        }
    }

    /// Opens a session that both processes know as `handle`.
    pub(super) fn connect(&mut self, client: &mut Process, server: &mut Process, handle: u32) {
        self.claims += 1;
        let (claim, ticket) = (self.claims, Token::random().expect("the kernel has randomness"));
        self.shared.tickets.lock().insert(ticket, Ticket { claim, arrival: oneshot::channel().0 });
        assert!(self.switches[CLIENTS].open(&self.trunk, client.tenant, ticket, claim));
        for process in [&mut *client, server] {
            process.request(Descriptor { key: claim, ..Descriptor::new(Kind::Begin, handle) });
            self.settle();
        }
        for process in [client, server] {
            assert_eq!(
                process.receive(&mut Vec::new()),
                Some(Descriptor::new(Kind::Connected, handle))
            );
        }
    }

    /// Lets both switches work until neither has anything to do.
    pub(super) fn settle(&mut self) {
        self.exits.1.try_iter().for_each(|(host, id)| self.switches[host].hang_up(id));
        while self.turn(CLIENTS) | self.turn(SERVERS) {}
    }

    /// Every segment is polled, since these processes ring no doorbell.
    pub(super) fn turn(&mut self, host: usize) -> bool {
        let switch = &mut self.switches[host];
        if switch.tables.now != self.now {
            switch.turn(self.now);
            switch.next_poll = Default::default();
            let endpoints = &mut switch.tables.endpoints;
            let attached = endpoints.all.iter().filter(|(_, it)| it.is_attached());
            let attached: Vec<_> = attached.map(|(id, _)| id as u32).collect();
            attached.into_iter().for_each(|id| _ = endpoints.touch(id));
            return true;
        }
        switch.turn(self.now)
    }

    /// Checks that nothing is left of any process or session, once they have had time to go.
    #[cfg(any(test, fuzzing))]
    pub(super) fn assert_empties(&mut self) {
        for _ in 0..4 {
            self.now += Duration::from_secs(1);
            self.settle();
        }
        for Switch { tables, .. } in &self.switches {
            let counts = [tables.sessions.len(), tables.endpoints.all.len(), tables.unplaced.len()];
            assert_eq!(counts, [0; 3], "sessions, endpoints and offers");
        }
    }
}
