//! The sends that a queue pair has been given and is not known to have finished.

use std::collections::VecDeque;

use crate::link::verbs::dimensions::CONTROL_ENTRIES;

/// A numbered packet that stays in its buffer, so that it can be sent again on another path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kept {
    pub(crate) number: u32,
    pub(crate) length: u32,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// An inline send needs none.
    buffer: Option<u32>,
    kept: Option<Kept>,
}

/// Mirrors a device's send queue. An entry stays taken until a completion for it or for a later
/// one has been polled, however long ago the peer answered it.
#[derive(Debug)]
pub(super) struct SendQueue {
    /// Oldest first.
    entries: VecDeque<Entry>,
    /// The sequence number of the first entry.
    oldest: u64,
    /// The sequence number after that of the last signalled send.
    signalled_until: u64,
    /// The send that has this queue's own entry of the completion queue, and not a shared one.
    on_reserve: Option<u64>,
    buffers: u32,
    depth: u32,
    /// Checks in a row that found it with unfinished sends, and none finished in between.
    stalled_checks: u32,
}

impl SendQueue {
    pub(super) fn new(depth: u32) -> Self {
        let (entries, oldest, signalled_until, on_reserve, buffers, stalled_checks) =
            Default::default();
        Self { entries, oldest, signalled_until, on_reserve, buffers, depth, stalled_checks }
    }

    /// Whether it takes no more until a completion, which is then sure to come. An empty packet
    /// `is_control`.
    #[inline]
    pub(super) fn is_full(&self, is_control: bool, shared_completions: u32) -> bool {
        let depth = self.depth + if is_control { CONTROL_ENTRIES } else { 0 };
        self.len() >= depth || shared_completions == 0 && self.on_reserve.is_some()
    }

    pub(super) fn len(&self) -> u32 {
        self.entries.len() as u32
    }

    pub(super) fn buffers(&self) -> u32 {
        self.buffers
    }

    /// Records a send, which takes an entry of the completion queue. Returns its sequence number.
    #[inline]
    pub(super) fn push(
        &mut self,
        buffer: Option<u32>,
        kept: Option<Kept>,
        shared_completions: &mut u32,
    ) -> u64 {
        let sequence = self.oldest + u64::from(self.len());
        match shared_completions.checked_sub(1) {
            Some(left) => *shared_completions = left,
            None => self.on_reserve = Some(sequence),
        }
        self.buffers += u32::from(buffer.is_some());
        self.entries.push_back(Entry { buffer, kept });
        sequence
    }

    /// Decides whether a send asks for a completion. One in every half queue does, so that a full
    /// queue always has a completion coming, and the other half can be busy meanwhile.
    pub(super) fn signal(&mut self, sequence: u64, required: bool) -> bool {
        let signalled = required
            || self.on_reserve == Some(sequence)
            || sequence + 1 - self.signalled_until >= (self.depth / 2).into();
        if signalled {
            self.signalled_until = sequence + 1;
        }
        signalled
    }

    /// Counts a periodic check.
    pub(super) fn check_progress(&mut self) {
        self.stalled_checks += u32::from(!self.entries.is_empty());
    }

    pub(super) fn stalled_checks(&self) -> u32 {
        self.stalled_checks
    }

    /// The unfinished packets that are kept, with their buffers.
    pub(super) fn kept(&self) -> impl Iterator<Item = (u32, Kept)> {
        self.entries.iter().filter_map(|entry| entry.buffer.zip(entry.kept))
    }

    /// Finishes every send up to `sequence`, and hands back what they had taken.
    #[inline]
    pub(super) fn finish_through(
        &mut self,
        sequence: u64,
        shared_completions: &mut u32,
        mut release: impl FnMut(u32),
    ) {
        while self.oldest <= sequence {
            let Some(entry) = self.entries.pop_front() else { break };
            if self.on_reserve.take_if(|it| *it == self.oldest).is_none() {
                *shared_completions += 1;
            }
            self.oldest += 1;
            self.stalled_checks = 0;
            if let Some(buffer) = entry.buffer {
                self.buffers -= 1;
                release(buffer);
            }
        }
    }
}

#[test]
fn a_queue_is_stalled_only_while_it_has_sends_and_none_finishes() {
    let (mut queue, mut shared) = (SendQueue::new(8), 8);
    let check = |queue: &mut SendQueue| {
        queue.check_progress();
        queue.stalled_checks()
    };
    assert_eq!(check(&mut queue), 0);
    queue.push(None, None, &mut shared);
    queue.push(Some(1), None, &mut shared);
    assert_eq!([check(&mut queue), check(&mut queue)], [1, 2]);
    queue.finish_through(0, &mut shared, drop);
    assert_eq!(check(&mut queue), 1);
}
