//! Gives each active session a ring in its process's memory, which the peer's NIC writes into.
//!
//! A ring for every session would pin gigabytes at a thousand hosts, and its key would compete for the
//! NIC's cache as queue pairs do. So a session has one only while its packets keep coming.

use super::frame::{self, Body};
use super::pins::{IDLE_TIME, RETRY_TIME};
use super::session::Ring;
use super::tables::Tables;
use crate::link::blocking::BlockingTask;
use crate::link::shm::segment::{RINGS, ring_range};
use crate::link::verbs::trunks::{Pinned, Port, Purpose};
use crate::units::Time;

/// A ring is taken back when it has had fewer than this in [`IDLE_TIME`].
const LEAST_PACKETS: u32 = 8;

enum Stage {
    Pinning(BlockingTask<Option<Pinned>>),
    /// Its window has yet to be bound.
    Pinned,
    /// With how many packets it has had, and since when.
    Open(u32, Time),
    Revoking,
    /// The process has yet to read up to this mark.
    Draining(u32),
}

struct Entry {
    session: u32,
    endpoint: u32,
    index: usize,
    pinned: Option<Pinned>,
    stage: Stage,
}

#[derive(Default)]
pub(super) struct Rings {
    entries: Vec<Entry>,
    /// None is asked for before this, since the budget has refused one.
    retry_at: Time,
}

impl Rings {
    pub(super) fn count(&self) -> usize {
        self.entries.len()
    }

    /// Starts the rings that have been asked for, and moves the others on.
    pub(super) fn review(&mut self, tables: &mut Tables, port: &mut Port) {
        while let Some(id) = tables.ring_requests.pop() {
            if self.start(tables, port, id).is_none() {
                tables.sessions[id as usize].has_ring = false;
                tables.settle(id);
            }
        }
        self.entries.retain_mut(|entry| {
            if entry.advance(tables, port) {
                return true;
            }
            if entry.pinned.is_none() {
                self.retry_at = tables.now + RETRY_TIME;
            }
            let endpoint = &mut tables.endpoints.all[entry.endpoint as usize];
            // The next session to have it finds nothing of this one's.
            endpoint.memory().discard(ring_range(entry.index));
            endpoint.holds -= 1;
            tables.blocking_tasks.discard(entry.pinned.take());
            tables.sessions[entry.session as usize].has_ring = false;
            tables.settle(entry.session);
            false
        });
    }

    fn start(&mut self, tables: &mut Tables, port: &Port, session: u32) -> Option<()> {
        let is_possible = port.pinner().can_make_rings() && tables.now >= self.retry_at;
        let id = tables.sessions[session as usize].open_owner().filter(|_| is_possible)?.endpoint;
        let taken = self
            .entries
            .iter()
            .filter(|it| it.endpoint == id)
            .fold(0_u64, |all, it| all | 1 << it.index);
        let index = Some(taken.trailing_ones() as usize).filter(|&index| index < RINGS)?;
        let endpoint = &mut tables.endpoints.all[id as usize];
        let (pinner, memory) = (port.pinner().clone(), endpoint.memory().clone());
        let task = tables
            .blocking_tasks
            .start_pinning(move || pinner.pin(memory, ring_range(index), Purpose::Ring));
        endpoint.holds += 1;
        self.entries.push(Entry {
            session,
            endpoint: id,
            index,
            pinned: None,
            stage: Stage::Pinning(task),
        });
        Some(())
    }
}

impl Entry {
    /// Returns whether it is still needed.
    fn advance(&mut self, tables: &mut Tables, port: &mut Port) -> bool {
        let session = &mut tables.sessions[self.session as usize];
        let endpoint = &tables.endpoints.all[self.endpoint as usize];
        let (trunk, now) = (session.trunk, tables.now);
        let peer = session.peer.filter(|_| {
            session.awaits_end && !session.is_over() && tables.trunks.all[trunk.index()].is_alive()
        });
        if let Stage::Pinning(task) = &self.stage {
            let Some(pinned) = task.take() else { return true };
            (self.pinned, self.stage) = (pinned, Stage::Pinned);
        }
        self.stage = match (&self.stage, session.inbound) {
            (Stage::Pinned, _) => {
                let Some((pinned, peer)) = self.pinned.as_ref().zip(peer) else { return false };
                let slot = port.bind(trunk, pinned).map_err(|it| tables.trunks.fail(trunk, it));
                let Ok(Some(slot)) = slot else { return true };
                tables.trunks.say(
                    trunk,
                    peer,
                    Body::Ring(frame::Ring { address: slot.address, key: slot.key }),
                );
                session.inbound =
                    Some(Ring { start: ring_range(self.index).start as u64, key: 0, packets: 0 });
                Stage::Open(0, now)
            }
            (&Stage::Open(seen, _), Some(ring))
                if ring.packets.wrapping_sub(seen) >= LEAST_PACKETS =>
            {
                Stage::Open(ring.packets, now)
            }
            (&Stage::Open(_, since), Some(_)) if now >= since + IDLE_TIME => {
                peer.inspect(|&peer| tables.trunks.say(trunk, peer, Body::Revoke(())));
                Stage::Revoking
            }
            (Stage::Open(..) | Stage::Revoking, None) => Stage::Draining(endpoint.mark()),
            (&Stage::Draining(mark), _) => {
                return !endpoint.has_read(mark) || port.is_binding(trunk);
            }
            _ => return true,
        };
        true
    }
}
