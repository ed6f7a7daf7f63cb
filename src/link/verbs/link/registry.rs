//! The blocks that are registered with the device.
//!
//! A block is registered only so that it can cross. Afterwards it stays so while there is room, in
//! case it crosses again. So an application that keeps attachments pins nothing by that.

use std::collections::HashMap;
use std::sync::Arc;

use crate::link::shm::blocks::Pages;
use crate::link::verbs::memlock::{self, Reservation};
use crate::link::verbs::sys::{Domain, Registration};

/// A block that has not crossed for this many rounds of maintenance is deregistered.
const IDLE_ROUNDS: u32 = 20;
/// With less room than this, messages would keep taking each other's registrations and the memory
/// that the pools need to grow. They then travel as chunks.
const MIN_BYTES_FOR_MESSAGES: u64 = 16 << 20;

struct Entry {
    registration: Arc<Registration>,
    /// Orders the entries by their latest use.
    use_number: u64,
    idle_rounds: u32,
}

impl Entry {
    /// Loans, landings and reads each hold their registration.
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.registration) == 1
    }
}

pub(super) struct Registry {
    /// By [`Pages::id`].
    entries: HashMap<u64, Entry>,
    uses: u64,
    unregistered_bytes: u64,
    cap_bytes: u64,
    /// The last block that wanted room found none, and none has been made since.
    pub(super) is_full: bool,
}

impl Registry {
    pub(super) fn new(cap_bytes: u64) -> Self {
        let cap_bytes = cap_bytes.min(memlock::limit());
        let entries = HashMap::new();
        Self { entries, uses: 0, unregistered_bytes: cap_bytes, cap_bytes, is_full: false }
    }

    pub(super) fn could_hold(&self, bytes: usize) -> bool {
        bytes as u64 <= self.cap_bytes
    }

    pub(super) fn takes_messages(&self) -> bool {
        self.cap_bytes >= MIN_BYTES_FOR_MESSAGES
    }

    pub(super) fn has(&self, pages: &Pages) -> bool {
        self.entries.contains_key(&pages.id())
    }

    /// Registers the pages unless they are, in the place of idle ones if it `may_evict`.
    pub(super) fn acquire(
        &mut self,
        domain: &Arc<Domain>,
        reservation: &mut Reservation,
        pages: &Arc<Pages>,
        may_evict: bool,
    ) -> Option<Arc<Registration>> {
        self.uses += 1;
        if let Some(entry) = self.entries.get_mut(&pages.id()) {
            (entry.use_number, entry.idle_rounds) = (self.uses, 0);
            return Some(entry.registration.clone());
        }
        let bytes = pages.bytes() as u64;
        while bytes > self.unregistered_bytes || reservation.grow(bytes).is_err() {
            if !(may_evict && self.could_hold(pages.bytes()) && self.evict_one(reservation)) {
                self.is_full = true;
                return None;
            }
        }
        let registration = Registration::new(domain, pages).inspect_err(|error| {
            tracing::debug!(%error, "an attachment cannot be registered");
            reservation.shrink(bytes);
            self.is_full = true;
        });
        let registration = Arc::new(registration.ok()?);
        self.unregistered_bytes -= bytes;
        let entry =
            Entry { registration: registration.clone(), use_number: self.uses, idle_rounds: 0 };
        self.entries.insert(pages.id(), entry);
        Some(registration)
    }

    /// Deregisters the block that has been idle for longest. Returns whether there was one.
    pub(super) fn evict_one(&mut self, reservation: &mut Reservation) -> bool {
        let idle = self.entries.iter().filter(|(_, entry)| entry.is_idle());
        let oldest = idle.min_by_key(|(_, entry)| entry.use_number).map(|(&id, _)| id);
        oldest.inspect(|&id| self.remove(id, reservation)).is_some()
    }

    pub(super) fn maintain(&mut self, reservation: &mut Reservation) {
        // Another link may have freed memory.
        self.is_full = false;
        let mut expired = Vec::new();
        for (&id, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.is_idle()) {
            entry.idle_rounds += 1;
            expired.extend((entry.idle_rounds > IDLE_ROUNDS).then_some(id));
        }
        expired.into_iter().for_each(|id| self.remove(id, reservation));
    }

    fn remove(&mut self, id: u64, reservation: &mut Reservation) {
        if let Some(bytes) = self.entries.remove(&id).map(|entry| entry.registration.bytes()) {
            reservation.shrink(bytes);
            self.unregistered_bytes += bytes;
            self.is_full = false;
        }
    }
}
