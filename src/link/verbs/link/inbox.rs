//! The completions that have been taken from the device, and their way to the link's owner.
//!
//! Copying a queue of chunks takes far longer than a call. So chunks wait apart, and the rest pass them.

use std::collections::VecDeque;
use std::slice;

use super::connection::Connection;
use super::loans::Windows;
use super::resources::Resources;
use crate::link::Sink;
use crate::link::verbs::VerbsError;
use crate::link::verbs::sys::CompletionQueue;
use crate::link::verbs::tracker::{Completion, Report, Work, WorkTracker};
use crate::units::Lane;

#[derive(Default)]
pub(super) struct Inbox {
    polled: Vec<Completion>,
    chunks: VecDeque<Completion>,
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.polled.is_empty() && self.chunks.is_empty()
    }

    pub(super) fn has_chunks(&self) -> bool {
        !self.chunks.is_empty()
    }

    /// Whether it holds a batch that it has yet to look through.
    pub(super) fn has_batch(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Takes a batch from the device, unless it holds one.
    #[inline]
    pub(super) fn poll(&mut self, queue: &CompletionQueue) -> Result<(), VerbsError> {
        if self.has_batch() { Ok(()) } else { queue.poll(&mut self.polled) }
    }

    /// Returns the size of the batch, and whether it had a short packet.
    #[inline]
    pub(super) fn deliver_all_but_chunks(&mut self, delivery: &mut Delivery<'_>) -> (usize, bool) {
        let (count, mut has_short_packet) = (self.polled.len(), false);
        for completion in self.polled.drain(..) {
            if let Work::Receive { lane: Lane::Bulk, .. } = completion.work {
                self.chunks.push_back(completion);
            } else {
                has_short_packet |= matches!(completion.work, Work::Receive { .. });
                delivery.deliver(completion);
            }
        }
        if count >= CompletionQueue::BATCH {
            Lane::BOTH.into_iter().for_each(|lane| delivery.sink.left_behind(lane));
        }
        (count, has_short_packet)
    }

    /// Delivers the oldest chunk, and returns whether there was one.
    #[inline]
    pub(super) fn deliver_chunk(&mut self, delivery: &mut Delivery<'_>) -> bool {
        self.chunks.pop_front().map(|chunk| delivery.deliver(chunk)).is_some()
    }
}

/// The parts of a link that a completion concerns.
pub(super) struct Delivery<'a> {
    pub(super) tracker: &'a mut WorkTracker,
    pub(super) resources: &'a Resources,
    pub(super) connections: &'a mut [Option<Connection>],
    pub(super) windows: &'a mut Windows,
    pub(super) sink: &'a mut dyn Sink,
}

impl Delivery<'_> {
    #[inline]
    fn deliver(&mut self, completion: Completion) {
        let sink = &mut *self.sink;
        completion.timestamp.into_iter().for_each(|nanos| sink.timestamp(nanos));
        match self.tracker.handle_completion(completion) {
            Some(Report::Packet { connection, lane, slot, length }) => {
                let segment = self.resources.receive_pool(lane).segment(slot, length as usize);
                // SAFETY: the segment is initialised memory of a live region. Its slot has
                // completed, and is not posted again until this function has returned.
                let packet = unsafe { slice::from_raw_parts(segment.start, length as usize) };
                sink.packet(connection, lane, packet);
            }
            Some(Report::Writable(connection)) => sink.writable(connection),
            Some(Report::OneSided(id)) => {
                if let Some(connection) = &mut self.connections[id.index()] {
                    connection.finish_operation(id, self.windows, sink);
                }
            }
            Some(Report::Failed(connection, lane, fault)) => {
                sink.failed(connection, format!("on the {lane} lane, {fault}"));
            }
            None => {}
        }
    }
}
