//! The sends that a queue pair has been given and is not known to have finished.

use std::collections::VecDeque;

/// Mirrors a device's send queue. An entry stays taken until a completion for it or for a later
/// one has been polled, however long ago the peer answered it.
#[derive(Debug)]
pub(super) struct SendQueue {
    /// The buffer of each unfinished send, oldest first. An inline send has none.
    entries: VecDeque<Option<u32>>,
    /// The sequence number of the first entry.
    oldest: u64,
    /// The sequence number after that of the last signalled send.
    signalled_until: u64,
    buffers: u32,
    depth: u32,
    /// Checks in a row that found it holding buffers, with nothing finished in between.
    stuck_checks: u32,
}

impl SendQueue {
    pub(super) fn new(depth: u32) -> Self {
        Self {
            entries: VecDeque::new(),
            oldest: 0,
            signalled_until: 0,
            buffers: 0,
            depth,
            stuck_checks: 0,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.entries.len() >= self.depth as usize
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn buffers(&self) -> u32 {
        self.buffers
    }

    /// Records a send, and returns its sequence number.
    pub(super) fn push(&mut self, buffer: Option<u32>) -> u64 {
        debug_assert!(!self.is_full());
        self.buffers += u32::from(buffer.is_some());
        self.entries.push_back(buffer);
        self.oldest + self.entries.len() as u64 - 1
    }

    /// Decides whether a send asks for a completion. One in every half queue does, so that a full
    /// queue always has a completion coming, and the other half can be busy meanwhile.
    pub(super) fn signal(&mut self, sequence: u64, required: bool) -> bool {
        let signalled = required || sequence + 1 - self.signalled_until >= (self.depth / 2).into();
        if signalled {
            self.signalled_until = sequence + 1;
        }
        signalled
    }

    /// Counts a periodic check, and returns how many in a row have found the queue stuck.
    pub(super) fn check_progress(&mut self) -> u32 {
        self.stuck_checks += u32::from(self.buffers > 0);
        self.stuck_checks
    }

    /// Finishes every send up to `sequence`, and hands back their buffers.
    pub(super) fn finish_through(&mut self, sequence: u64, mut release: impl FnMut(u32)) {
        while self.oldest <= sequence {
            let Some(entry) = self.entries.pop_front() else { break };
            self.oldest += 1;
            self.stuck_checks = 0;
            if let Some(buffer) = entry {
                self.buffers -= 1;
                release(buffer);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_queue_is_stuck_only_while_it_holds_buffers_and_nothing_finishes() {
        let mut queue = super::SendQueue::new(8);
        queue.push(None);
        assert_eq!(queue.check_progress(), 0);
        queue.push(Some(1));
        assert_eq!([queue.check_progress(), queue.check_progress()], [1, 2]);
        queue.finish_through(0, drop);
        assert_eq!(queue.check_progress(), 1);
    }
}
