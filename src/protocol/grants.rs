//! The grants of one connection. A grant lends one posted buffer for one chunk, and exactly one
//! chunk answers it: a shorter one if the sender is being paced, an empty one if the call has ended.

use std::collections::VecDeque;
use std::time::Duration;

use super::event::TransferKey;
use super::wire::CallId;
use crate::units::{BULK_TAG_BYTES, Time};

pub(super) const MAX_HELD_GRANTS: usize = 1024;
/// Short chunks, which a paced sender makes, count as progress once they add up to this.
const PROGRESS_BYTES: usize = 16 << 10;
const LEAST_USEFUL_BYTES: u32 = 4 << 10;

/// A grant that this end has yet to answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct HeldGrant {
    pub(super) call: CallId,
    pub(super) sequence: u16,
    pub(super) bytes: u32,
    pub(super) received: Time,
}

/// A grant that the peer has yet to answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct IssuedGrant {
    pub(super) call: CallId,
    /// None for the probe.
    pub(super) transfer: Option<TransferKey>,
    pub(super) bytes: u32,
    pub(super) issued: Time,
}

/// The grants that a peer holds, in the order in which its chunks come, and how long it has sat on
/// them. Chunks of next to nothing do not start that count again.
#[derive(Debug, Default)]
pub(super) struct IssuedGrants {
    queue: VecDeque<IssuedGrant>,
    /// While grants are outstanding, `waited` is up to date as of this time.
    since: Time,
    waited: Duration,
    progress_bytes: usize,
    latest_delay: Duration,
    /// The largest grant and the most grants that the peer has use for, once it has been seen to be paced.
    useful: Option<(u32, u32)>,
}

impl IssuedGrants {
    pub(super) fn len(&self) -> u32 {
        self.queue.len() as u32
    }

    pub(super) fn push(&mut self, grant: IssuedGrant) {
        if self.queue.is_empty() {
            self.since = grant.issued;
        }
        self.queue.push_back(grant);
    }

    /// The item that the next chunk belongs to, unless its `size` with any tags exceeds its grant.
    pub(super) fn next_transfer(&self, size: usize) -> Option<TransferKey> {
        self.queue.front().filter(|grant| size <= grant.bytes as usize + BULK_TAG_BYTES)?.transfer
    }

    /// When the peer last sent a chunk or began to owe one, if it owes any.
    pub(super) fn owed_since(&self) -> Option<Time> {
        (!self.queue.is_empty()).then_some(self.since)
    }

    /// How long the latest chunk took to follow its grant.
    pub(super) fn latest_delay(&self) -> Duration {
        self.latest_delay
    }

    pub(super) fn pop(&mut self, now: Time) -> Option<IssuedGrant> {
        self.queue.pop_front().inspect(|grant| self.latest_delay = now.since(grant.issued))
    }

    /// Takes the `size` of the chunk that has answered a grant, and whether that grant `has_waited` at
    /// the peer for over a round trip.
    ///
    /// A paced peer uses a part of each grant. With many large ones it would hold buffers that others
    /// could fill, and send a part of every item in turn, so that all would finish last.
    pub(super) fn on_answer(&mut self, grant: IssuedGrant, size: u32, has_waited: bool) {
        let (bytes, grants) = self.useful.unwrap_or((u32::MAX, u32::MAX));
        if (1..grant.bytes).contains(&size) {
            let grants = if has_waited { self.len().max(2) } else { grants.saturating_add(1) };
            self.useful = Some((size.saturating_mul(2).max(LEAST_USEFUL_BYTES), grants));
        } else if self.useful.is_some() {
            self.useful = Some((bytes.saturating_mul(2), grants.saturating_add(1)));
        }
    }

    /// The size of the largest grant that the peer has use for now.
    pub(super) fn useful_bytes(&self) -> usize {
        self.useful.map_or(
            usize::MAX,
            |(bytes, grants)| if self.len() < grants { bytes as usize } else { 0 },
        )
    }

    pub(super) fn on_chunk(&mut self, now: Time, bytes: usize, settles_grant: bool) {
        self.waited += now.since(std::mem::replace(&mut self.since, now));
        self.progress_bytes += bytes;
        if settles_grant || self.progress_bytes >= PROGRESS_BYTES {
            (self.waited, self.progress_bytes) = (Duration::ZERO, 0);
        }
    }

    pub(super) fn is_overdue(&self, now: Time, timeout: Duration) -> bool {
        !self.queue.is_empty() && self.waited + now.since(self.since) > timeout
    }

    pub(super) fn shrink(&mut self) {
        self.queue.shrink_to_fit();
    }
}
