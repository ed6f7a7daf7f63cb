//! The multiplexer's end of one process's segment. Nothing in that is trusted.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use rustix::net::Shutdown;

use super::fair::Tenant;
use super::pins::Pins;
use crate::link::shm::segment::{
    Area, Broken, Descriptor, Kind, MAX_HANDLES, MultiplexerSegment, SESSION_SLOTS,
};
use crate::link::shm::{SharedMemory, ring_doorbell};
use crate::units::Lane;

/// What may wait for a process that has stalled.
const MAX_BACKLOG_BYTES: usize = 176 << 20;
/// With this many answers waiting for it, a process can ask for nothing more.
const MAX_WAITING_REPORTS: u32 = 1024;
const BACKLOG_ENTRY_BYTES: usize = size_of::<(Descriptor, Box<[u8]>)>();

/// A packet in a process's outbox.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub(super) endpoint: u32,
    pub(super) index: u8,
    pub(super) len: u32,
}

impl Slot {
    /// Says where it is, in one number.
    #[inline(always)]
    pub(super) fn receipt(self) -> u32 {
        self.endpoint << 8 | u32::from(self.index)
    }

    #[inline(always)]
    pub(super) fn of_receipt(receipt: u32) -> Self {
        Self { endpoint: receipt >> 8, index: receipt as u8, len: 0 }
    }
}

#[derive(Clone, Copy, Default)]
struct Handle {
    session: Option<u32>,
    /// Its packets in the backlog.
    waiting: u8,
}

/// The process's link, and a number that tells that from its others.
pub(crate) type EndpointName = (Tenant, u64);

/// How a process and its switch wake each other. A read of anything that the process can write
/// could be made to block, so the switch reads neither.
pub(crate) struct Doorbells {
    /// The switch writes to this.
    socket: Arc<dyn AsFd + Send + Sync>,
    /// The process writes to this.
    eventfd: OwnedFd,
}

impl Doorbells {
    pub(crate) fn new(socket: Arc<dyn AsFd + Send + Sync>) -> io::Result<Self> {
        Ok(Self { socket, eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)? })
    }

    pub(crate) fn eventfd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

pub(super) struct Endpoint {
    pub(super) name: EndpointName,
    segment: MultiplexerSegment,
    /// None once the task that reads its socket has ended, and no longer knows it by its number.
    pub(super) doorbells: Option<Doorbells>,
    is_attached: bool,
    handles: Vec<Handle>,
    /// What the ring has had no room for.
    backlog: VecDeque<(Descriptor, Box<[u8]>)>,
    backlog_bytes: usize,
    /// The part of that which is not packets.
    waiting_reports: u32,
    /// By lane, a bit for each slot of the outbox that has not been given back.
    held: [u64; 2],
    /// The slots for arriving chunks that have been taken and not yet filled.
    reserved: u32,
    pub(super) pins: Pins,
    /// Its sessions and rings.
    pub(super) holds: u32,
    pub(super) is_hot: bool,
    pub(super) was_used: bool,
}

impl Endpoint {
    pub(super) fn new(
        name: EndpointName,
        segment: MultiplexerSegment,
        doorbells: Doorbells,
    ) -> Self {
        let (handles, backlog, backlog_bytes, held, reserved, pins, holds, is_hot, was_used) =
            Default::default();
        Self {
            name,
            segment,
            doorbells: Some(doorbells),
            is_attached: true,
            handles,
            backlog,
            backlog_bytes,
            waiting_reports: 0,
            held,
            reserved,
            pins,
            holds,
            is_hot,
            was_used,
        }
    }

    #[inline(always)]
    pub(super) fn memory(&self) -> &Arc<SharedMemory> {
        self.segment.memory()
    }

    pub(super) fn is_attached(&self) -> bool {
        self.is_attached
    }

    /// Stops listening to the process and writing to it. Returns its sessions.
    pub(super) fn detach(&mut self) -> Vec<u32> {
        self.is_attached = false;
        // This tells both the process and the task that reads its socket.
        self.doorbells.iter().for_each(|it| _ = rustix::net::shutdown(&*it.socket, Shutdown::Both));
        (self.backlog, self.backlog_bytes) = Default::default();
        std::mem::take(&mut self.handles).into_iter().filter_map(|it| it.session).collect()
    }

    /// By area, whether the NIC may be using it.
    pub(super) fn areas_in_use(&self) -> [bool; 3] {
        [self.held[0] != 0, self.held[1] != 0, self.reserved > 0]
    }

    pub(super) fn can_be_forgotten(&self) -> bool {
        self.doorbells.is_none() && self.holds == 0 && self.areas_in_use() == [false; 3]
    }

    /// What waits for the process, and the slots in which its own packets wait.
    pub(super) fn buffered_bytes(&self) -> usize {
        let held = |lane: Lane| {
            self.held[lane.index()].count_ones() as usize * Area::outbox(lane).slot_bytes()
        };
        self.backlog_bytes + held(Lane::Short) + held(Lane::Bulk)
    }

    #[inline(always)]
    pub(super) fn session(&self, handle: u32) -> Option<u32> {
        self.handles.get(handle as usize)?.session
    }

    pub(super) fn set_session(&mut self, handle: u32, session: Option<u32>) -> Result<(), Broken> {
        if handle >= MAX_HANDLES || session.and(self.session(handle)).is_some() {
            return Err(Broken::Descriptor);
        }
        self.handles.resize(self.handles.len().max(handle as usize + 1), Handle::default());
        self.handles[handle as usize].session = session;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn is_heard(&self) -> bool {
        self.is_attached && self.waiting_reports < MAX_WAITING_REPORTS
    }

    #[inline(always)]
    pub(super) fn next_request(&mut self) -> Result<Option<Descriptor>, Broken> {
        self.segment.receive()
    }

    /// Takes the slot that a request names.
    #[inline(always)]
    pub(super) fn hold(&mut self, lane: Lane, request: &Descriptor) -> Result<u8, Broken> {
        let (area, held) = (Area::outbox(lane), &mut self.held[lane.index()]);
        let is_valid =
            request.slot < area.slots().into() && request.len as usize <= area.slot_bytes();
        if !is_valid || *held & 1 << request.slot != 0 {
            return Err(Broken::Descriptor);
        }
        *held |= 1 << request.slot;
        Ok(request.slot as u8)
    }

    #[inline(always)]
    pub(super) fn give_back(&mut self, lane: Lane, slot: u8) {
        self.held[lane.index()] &= !(1 << slot);
        self.segment.give_back(Area::outbox(lane), slot);
    }

    /// Takes a slot for a chunk that is to arrive.
    pub(super) fn reserve(&mut self) -> Option<u8> {
        self.segment.collect_slots(Area::ChunksIn);
        self.segment.take_slot(Area::ChunksIn).inspect(|_| self.reserved += 1)
    }

    /// Hands such a slot to the process, with the handle and size of its `chunk`, or else frees it.
    pub(super) fn fill(&mut self, slot: u8, chunk: Option<(u32, u32)>) {
        self.reserved -= 1;
        match chunk {
            Some((handle, len)) => {
                self.report(
                    Descriptor { slot: slot.into(), len, ..Descriptor::new(Kind::Chunk, handle) },
                    None,
                );
            }
            None => self.segment.cancel_slot(Area::ChunksIn, slot),
        }
    }

    /// Passes on a short packet, which is where `descriptor` says unless it is `copied`. Returns false
    /// if the session has more waiting than its quota allows, or the process has more than is kept.
    #[inline(always)]
    pub(super) fn deliver(&mut self, descriptor: Descriptor, copied: Option<&[u8]>) -> bool {
        if !self.has_room() {
            return self.deliver_later(descriptor, copied);
        }
        self.write(descriptor, copied);
        true
    }

    #[cold]
    fn deliver_later(&mut self, descriptor: Descriptor, copied: Option<&[u8]>) -> bool {
        let waiting = &mut self.handles[descriptor.handle as usize].waiting;
        if u32::from(*waiting) >= SESSION_SLOTS || self.backlog_bytes > MAX_BACKLOG_BYTES {
            return false;
        }
        *waiting += 1;
        self.postpone(descriptor, copied);
        true
    }

    /// Tells the process anything else.
    pub(super) fn report(&mut self, descriptor: Descriptor, text: Option<&[u8]>) {
        match self.has_room() {
            _ if !self.is_attached => {}
            true => self.write(descriptor, text),
            false => self.postpone(descriptor, text),
        }
    }

    #[inline(always)]
    fn has_room(&mut self) -> bool {
        self.backlog.is_empty() && self.segment.has_room()
    }

    #[inline(always)]
    fn write(&mut self, descriptor: Descriptor, payload: Option<&[u8]>) {
        match payload {
            Some(payload) => self.segment.send_with(descriptor, payload),
            None => self.segment.send(descriptor),
        }
    }

    fn postpone(&mut self, descriptor: Descriptor, payload: Option<&[u8]>) {
        let payload: Box<[u8]> = payload.unwrap_or_default().into();
        self.backlog_bytes += BACKLOG_ENTRY_BYTES + payload.len();
        self.waiting_reports +=
            u32::from(!matches!(descriptor.kind, Kind::Packet | Kind::RingPacket));
        self.backlog.push_back((descriptor, payload));
    }

    /// Moves what it can of the backlog into the ring. Returns whether that was anything.
    #[inline(always)]
    pub(super) fn catch_up(&mut self) -> bool {
        !self.backlog.is_empty() && self.write_backlog()
    }

    fn write_backlog(&mut self) -> bool {
        let before = self.backlog.len();
        while !self.backlog.is_empty() && self.segment.has_room() {
            let (descriptor, payload) = self.backlog.pop_front().expect("it is not empty");
            self.backlog_bytes -= BACKLOG_ENTRY_BYTES + payload.len();
            match descriptor.kind {
                Kind::Packet | Kind::RingPacket => {
                    self.handles[descriptor.handle as usize].waiting -= 1
                }
                _ => self.waiting_reports -= 1,
            }
            self.write(descriptor, Some(&payload[..]).filter(|payload| !payload.is_empty()));
            if self.backlog.is_empty() {
                self.backlog.shrink_to(64);
            }
        }
        self.backlog.len() < before
    }

    /// Stands for all that the process has been told so far.
    pub(super) fn mark(&self) -> u32 {
        self.segment.sent().wrapping_add(self.backlog.len() as u32)
    }

    pub(super) fn has_read(&self, mark: u32) -> bool {
        !self.is_attached || self.segment.peer_progress().wrapping_sub(mark) as i32 >= 0
    }

    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if self.segment.flush() {
            self.doorbells.iter().for_each(|it| ring_doorbell(&*it.socket));
        }
    }

    /// Asks for the doorbell. Returns whether there is something to do after all.
    pub(super) fn arm(&mut self, wants_slot: bool) -> bool {
        self.segment.arm(wants_slot || !self.backlog.is_empty());
        self.is_heard() && self.segment.has_descriptor()
            || !self.backlog.is_empty() && self.segment.has_room()
            || wants_slot && self.segment.has_returns(Area::ChunksIn)
    }

    #[inline(always)]
    pub(super) fn disarm(&mut self) {
        self.segment.disarm();
    }
}
