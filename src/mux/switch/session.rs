//! One connection between a process of this host and a process of another.

use std::collections::VecDeque;
use std::sync::Arc;

use super::endpoint::Slot;
use super::fair::Tenant;
use crate::link::shm::segment::{PACKET_STRIDE, SESSION_SLOTS};
use crate::link::trunk::{RemoteSlot, TrunkId};
use crate::link::verbs::trunks::Pinned;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// This host's process has yet to take it.
    Unclaimed,
    /// The other host's has.
    Opening,
    Open,
    /// With what the peer is told.
    Over(&'static str),
}

/// The process that has a session, and its handle for it.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub(super) endpoint: u32,
    pub(super) handle: u32,
}

/// Slots that the NIC fills in turn. The session's own quota keeps the writer from lapping the reader.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    /// Its address for the writer, or its offset in the segment for the reader.
    pub(super) start: u64,
    pub(super) key: u32,
    pub(super) packets: u32,
}

impl Ring {
    #[inline(always)]
    pub(super) fn next_slot(&mut self) -> RemoteSlot {
        let offset = (self.packets % SESSION_SLOTS) as usize * PACKET_STRIDE;
        self.packets = self.packets.wrapping_add(1);
        RemoteSlot { address: self.start.wrapping_add(offset as u64), key: self.key }
    }
}

/// What the peer may read of a process's buffer.
pub(super) struct Loan {
    pub(super) key: u64,
    pub(super) pinned: Arc<Pinned>,
    pub(super) len: usize,
    /// Parts of it that are being sent.
    pub(super) sends: u32,
    pub(super) is_reclaimed: bool,
}

/// It is forgotten only when neither its process nor the peer can name it any more.
pub(super) struct Session {
    pub(super) trunk: TrunkId,
    pub(super) tenant: Tenant,
    pub(super) phase: Phase,
    /// The peer's number for it, from when that is known until the peer has been told of the end.
    pub(super) peer: Option<u32>,
    pub(super) awaits_accept: bool,
    pub(super) awaits_end: bool,
    pub(super) has_claim: bool,
    /// Until its process has left it, and has been told that nothing is under way.
    pub(super) owner: Option<Owner>,
    pub(super) has_left: bool,
    /// The fetches into its process's memory, and the sends from its loans, that have not ended.
    pub(super) transfers: u32,
    /// Why the peer has ended it, while that waits for those transfers.
    pub(super) peer_cause: Option<Box<str>>,
    /// Chunks that the peer has yet to ask for. They outlast a process that leaves.
    pub(super) offered: VecDeque<Slot>,
    pub(super) loans: Vec<Loan>,
    /// Where its packets go, and where the peer may write those that come.
    pub(super) outbound: Option<Ring>,
    pub(super) inbound: Option<Ring>,
    /// A ring is being prepared, used or taken back for it.
    pub(super) has_ring: bool,
    /// A period of a few ticks, and how many bytes have been copied for it in that.
    pub(super) copied: (u16, u32),
}

impl Session {
    /// One that the `peer` has opened, or else that this host's process is to open.
    pub(super) fn new(trunk: TrunkId, tenant: Tenant, peer: Option<u32>) -> Self {
        Self {
            trunk,
            tenant,
            phase: Phase::Unclaimed,
            peer,
            awaits_accept: false,
            awaits_end: false,
            has_claim: true,
            owner: None,
            has_left: false,
            transfers: 0,
            peer_cause: None,
            offered: VecDeque::new(),
            loans: Vec::new(),
            outbound: None,
            inbound: None,
            has_ring: false,
            copied: (0, 0),
        }
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over(_))
    }

    /// Its process, while packets pass.
    #[inline(always)]
    pub(super) fn open_owner(&self) -> Option<Owner> {
        self.owner.filter(|_| matches!(self.phase, Phase::Open))
    }

    pub(super) fn can_be_forgotten(&self) -> bool {
        self.is_over()
            && self.peer.is_none()
            && self.owner.is_none()
            && !(self.awaits_end || self.has_claim || self.has_ring)
    }
}
