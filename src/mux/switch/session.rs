//! One connection's passage through the switch.

use std::collections::VecDeque;

use slotmap::new_key_type;

use super::leg::{Cargo, Leg};
use crate::units::Lane;

new_key_type! {
    /// One endpoint of one process.
    pub(in crate::mux) struct ProcessKey;
    pub(in crate::mux) struct SessionKey;
    pub(super) struct TrunkKey;
}

/// The process that has opened a session. Each gets an equal share of a trunk, for its requests
/// and for the replies to them, however many endpoints and servers it spreads them over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::mux) struct Tenant(pub(in crate::mux) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    /// From the process to the trunk.
    Outbound,
    Inbound,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    cargo: VecDeque<Cargo>,
    bytes: usize,
    /// It has a place in the line for its trunk or its process.
    pub(super) is_in_line: bool,
    /// The end has been queued, and nothing may follow.
    pub(super) has_ended: bool,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.cargo.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.cargo.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn push(&mut self, cargo: Cargo) {
        self.has_ended = matches!(cargo, Cargo::End(_));
        self.bytes += cargo.bytes().len();
        self.cargo.push_back(cargo);
    }

    pub(super) fn pop(&mut self) -> Option<Cargo> {
        self.cargo.pop_front().inspect(|cargo| self.bytes -= cargo.bytes().len())
    }

    pub(super) fn put_back(&mut self, cargo: Cargo) {
        self.bytes += cargo.bytes().len();
        self.cargo.push_front(cargo);
    }

    /// Returns how many bytes it held.
    pub(super) fn clear(&mut self) -> usize {
        self.cargo.clear();
        std::mem::take(&mut self.bytes)
    }
}

/// It is removed when it has neither a process nor a trunk.
pub(super) struct Session {
    /// What is queued counts against this one, even after it has left the session.
    pub(super) process: ProcessKey,
    pub(super) has_process: bool,
    /// Comes with the trunk.
    pub(super) tenant: Tenant,
    /// What the process calls it.
    pub(super) handle: u64,
    pub(super) trunk: Option<TrunkKey>,
    /// By lane. There are none without a trunk.
    pub(super) legs: [Option<Leg>; 2],
    queues: [[Queue; 2]; 2],
}

impl Session {
    pub(super) fn new(process: ProcessKey, handle: u64) -> Self {
        let (tenant, trunk, legs, queues) = Default::default();
        Self { process, has_process: true, tenant, handle, trunk, legs, queues }
    }

    pub(super) fn queue(&mut self, direction: Direction, lane: Lane) -> &mut Queue {
        &mut self.queues[direction as usize][lane.index()]
    }

    /// A lane's leg, and what is waiting for it.
    pub(super) fn outlet(&mut self, lane: Lane) -> Option<(&Leg, &mut Queue)> {
        let queue = &mut self.queues[Direction::Outbound as usize][lane.index()];
        Some((self.legs[lane.index()].as_ref()?, queue))
    }

    pub(super) fn is_ending(&self) -> bool {
        !self.has_process || self.queues.iter().any(|lanes| lanes[0].has_ended)
    }
}
