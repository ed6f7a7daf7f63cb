//! Gathers a connection's sends, and posts them as one chain for each lane.

use std::slice;

use super::VerbsLink;
use crate::link::verbs::ledger::{Shortage, Work};
use crate::link::verbs::sys::{Segment, SendRequest};
use crate::units::{ConnectionId, Lane};

/// A run of buffered sends asks for a completion this often, so that its first buffers come back
/// while the device is still busy with its last.
const BYTES_PER_SIGNAL: usize = 128 << 10;

/// Sends that the ledger has recorded and the device has not been given. All are one connection's.
#[derive(Default)]
pub(super) struct Burst {
    connection: Option<ConnectionId>,
    sends: [Vec<Staged>; 2],
    /// Inline packets, which the driver copies into the send queue as they are posted.
    inline_bytes: Vec<u8>,
}

struct Staged {
    sequence: u64,
    length: usize,
    source: Source,
}

#[derive(Clone, Copy)]
enum Source {
    Inline { offset: usize },
    Buffer { slot: u32 },
}

impl VerbsLink {
    pub(super) fn has_room(&mut self, id: ConnectionId, lane: Lane) -> bool {
        loop {
            let pool = &mut self.send_pools[lane.index()];
            match self.ledger.room(id, lane) {
                Ok(()) => return true,
                Err(Shortage::Buffer) if pool.grow(&mut self.allowance) => {
                    self.ledger.grow_send_pool(lane, pool.slots());
                    if self.ledger.has_turns() {
                        self.wakeups.wake();
                    }
                }
                Err(_) => {
                    self.ledger.refuse(id, lane);
                    return false;
                }
            }
        }
    }

    pub(super) fn stage(&mut self, id: ConnectionId, lane: Lane, head: &[u8], body: &[u8]) {
        if self.burst.connection != Some(id) {
            self.post_burst();
        }
        let Some(connection) = self.connection(id) else { return };
        let length = head.len() + body.len();
        let inline = length <= connection.pairs[lane.index()].inline_bytes();
        let Some((sequence, buffer)) = self.ledger.begin_send(id, lane, inline) else {
            return self.fail(id, format!("a packet was sent on the {lane} lane without room"));
        };

        let source = match buffer {
            None => {
                let offset = self.burst.inline_bytes.len();
                self.burst.inline_bytes.extend_from_slice(head);
                self.burst.inline_bytes.extend_from_slice(body);
                Source::Inline { offset }
            }
            Some(slot) => {
                let segment = self.send_pools[lane.index()].segment(slot, length);
                // SAFETY: the segment is initialised memory of a live region, and the ledger has
                // just handed out its slot, so neither the device nor anyone else is using it.
                let packet = unsafe { slice::from_raw_parts_mut(segment.start, length) };
                packet[..head.len()].copy_from_slice(head);
                packet[head.len()..].copy_from_slice(body);
                Source::Buffer { slot }
            }
        };
        self.burst.connection = Some(id);
        self.burst.sends[lane.index()].push(Staged { sequence, length, source });
    }

    pub(super) fn post_burst(&mut self) {
        let Some(id) = self.burst.connection.take() else { return };
        for lane in Lane::BOTH {
            if !self.burst.sends[lane.index()].is_empty() {
                self.post_lane(id, lane);
            }
        }
        self.burst.inline_bytes.clear();
    }

    fn post_lane(&mut self, id: ConnectionId, lane: Lane) {
        let Some(connection) = &self.connections[id.index()] else { return };
        let Burst { sends, inline_bytes, .. } = &mut self.burst;
        let sends = &mut sends[lane.index()];
        // Buffers come back only with a completion, and there may never be a later send.
        let last_buffered = sends.iter().rposition(|it| matches!(it.source, Source::Buffer { .. }));
        let mut unsignalled_bytes = 0;

        let requests = sends.drain(..).enumerate().map(|(index, staged)| {
            let Staged { sequence, length, source } = staged;
            unsignalled_bytes += length;
            let required = Some(index) == last_buffered || unsignalled_bytes >= BYTES_PER_SIGNAL;
            let signalled = self.ledger.signal(id, lane, sequence, required);
            if signalled {
                unsignalled_bytes = 0;
            }
            let segment = match source {
                Source::Buffer { slot } => self.send_pools[lane.index()].segment(slot, length),
                Source::Inline { offset } => {
                    let start = inline_bytes[offset..].as_ptr().cast_mut();
                    Segment { start, length: length as u32, key: 0 }
                }
            };
            let inline = matches!(source, Source::Inline { .. });
            SendRequest { work: Work::Send { sequence }, segment, inline, signalled }
        });
        // SAFETY: the inline bytes outlive the call. The ledger keeps each buffer until its send
        // or a later one has completed, or the queue pair has been destroyed.
        let posted = unsafe { connection.pairs[lane.index()].post(&mut self.chain, requests) };
        if let Err(error) = posted {
            self.fail(id, error.to_string());
        }
    }
}
