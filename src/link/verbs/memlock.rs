//! Shares the process's `RLIMIT_MEMLOCK` among its links.

use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::VerbsError;

/// Growth always leaves room for this many links to open.
const GUARANTEED_LINKS: u64 = 4;
/// What is left for each of them. On a device that pins its queues, one starts with smaller pools.
const OPENING_BYTES: u64 = 1016 << 10;

/// Growth leaves this much for what drivers pin unasked, such as doorbell records.
const HEADROOM_BYTES: u64 = 128 << 10;

static PROCESS: Mutex<Budget> = Mutex::new(Budget { pinned: 0, links: 0 });
/// The threads that are destroying dropped links and stopped multiplexers.
static RELEASING: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// Notes threads that are about to end, and give pinned memory back as they do.
pub(crate) fn expect_release_by(threads: impl IntoIterator<Item = JoinHandle<()>>) {
    let mut releasing = RELEASING.lock();
    releasing.retain(|thread| !thread.is_finished());
    releasing.extend(threads);
}

/// Waits for those threads. What opens before then would be sized for less room than there is.
pub(super) fn await_releases() {
    static WAITING: Mutex<()> = Mutex::new(());
    let _only_waiter = WAITING.lock();
    let threads = std::mem::take(&mut *RELEASING.lock());
    threads.into_iter().for_each(|thread| _ = thread.join());
}

/// The most that the kernel lets this process pin.
pub(super) fn limit() -> u64 {
    let exempt = capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    if exempt { u64::MAX } else { configured_limit() }
}

fn configured_limit() -> u64 {
    getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX)
}

/// The most that a process's only link can come to pin under `limit`.
#[cfg(test)]
pub(super) fn room_for_one(limit: u64) -> u64 {
    Budget::default().room_to_open(limit)
}

/// The most that a new link can pin, and still leave room for others.
pub(super) fn room_to_open() -> u64 {
    let limit = limit();
    PROCESS.lock().room_to_open(limit)
}

fn kept_for_others(links: u64, limit: u64) -> u64 {
    GUARANTEED_LINKS.saturating_sub(links) * OPENING_BYTES.min(limit / 8) + HEADROOM_BYTES
}

/// Explains the kernel's refusal to pin memory that the budget had allowed. Something else in the
/// process has pinned some, or its capability holds only within a user namespace.
pub(super) fn explain(error: VerbsError, bytes: u64) -> VerbsError {
    let limit = configured_limit();
    match &error {
        VerbsError::Call { cause, .. }
            if cause.kind() == std::io::ErrorKind::OutOfMemory && limit != u64::MAX =>
        {
            VerbsError::Memlock { limit, need: PROCESS.lock().pinned.max(limit + bytes) }
        }
        _ => error,
    }
}

#[derive(Debug, Default)]
struct Budget {
    pinned: u64,
    links: u64,
}

impl Budget {
    fn room_to_open(&self, limit: u64) -> u64 {
        limit.saturating_sub(self.pinned + kept_for_others(self.links + 1, limit))
    }

    fn open(&mut self, bytes: u64, limit: u64) -> Result<(), VerbsError> {
        self.take(bytes, 0, limit)?;
        self.links += 1;
        Ok(())
    }

    fn grow(&mut self, bytes: u64, limit: u64) -> Result<(), VerbsError> {
        self.take(bytes, kept_for_others(self.links, limit), limit)
    }

    fn take(&mut self, bytes: u64, leave: u64, limit: u64) -> Result<(), VerbsError> {
        let need = self.pinned + bytes + leave;
        if need > limit {
            return Err(VerbsError::Memlock { limit, need });
        }
        self.pinned += bytes;
        Ok(())
    }
}

/// One link's part of the budget, which goes back when it is dropped.
#[derive(Debug)]
pub(super) struct Reservation {
    bytes: u64,
}

impl Reservation {
    pub(super) fn open(bytes: u64) -> Result<Self, VerbsError> {
        PROCESS.lock().open(bytes, limit())?;
        Ok(Self { bytes })
    }

    pub(super) fn grow(&mut self, bytes: u64) -> Result<(), VerbsError> {
        PROCESS.lock().grow(bytes, limit())?;
        self.bytes += bytes;
        Ok(())
    }

    /// Grows at the cost of the links that have yet to open, of which it may leave room for one.
    pub(super) fn grow_first(&mut self, bytes: u64, spares_a_link: bool) -> Result<(), VerbsError> {
        let leave = HEADROOM_BYTES + if spares_a_link { OPENING_BYTES } else { 0 };
        PROCESS.lock().take(bytes, leave, limit())?;
        self.bytes += bytes;
        Ok(())
    }

    pub(super) fn shrink(&mut self, bytes: u64) {
        PROCESS.lock().pinned -= bytes;
        self.bytes -= bytes;
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut budget = PROCESS.lock();
        budget.pinned -= self.bytes;
        budget.links -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn four_links_open_however_greedily_the_earlier_ones_grow() {
        let mut budget = Budget::default();
        for _ in 0..GUARANTEED_LINKS {
            budget.open(OPENING_BYTES, 8 * MIB).unwrap();
            while budget.grow(4096, 8 * MIB).is_ok() {}
        }
        assert_eq!(budget.pinned, 8 * MIB - HEADROOM_BYTES);
    }

    #[test]
    fn a_refusal_gives_the_limit_the_need_and_the_remedy() {
        let error = Budget::default().open(MIB / 4, 64 << 10).unwrap_err().to_string();
        for part in ["limit is 64 KiB", "needs 256 KiB", "ulimit -l"] {
            assert!(error.contains(part), "{error}");
        }
    }
}
