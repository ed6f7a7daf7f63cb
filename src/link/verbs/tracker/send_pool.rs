//! Shares one lane's send buffers among its connections.

use std::collections::VecDeque;

use crate::units::ConnectionId;

#[derive(Debug, Default)]
pub(super) struct SendPool {
    /// A stack, so that the next buffer is the one most likely to be in cache.
    free: Vec<u32>,
    total: u32,
    /// Connections that found the pool empty, and have no completion of their own to wait for.
    waiting: VecDeque<ConnectionId>,
}

impl SendPool {
    pub(super) fn grow_to(&mut self, total: u32) {
        self.free.extend(self.total..total);
        self.total = total;
    }

    /// Whether a connection that has `held` buffers may take another.
    ///
    /// It must hold fewer than remain. A stalled peer thus stops at half the pool, and the next at
    /// half of the rest. While others wait for their first buffer, nobody gets a second.
    pub(super) fn allows(&self, held: u32) -> bool {
        (held as usize) < self.free.len() && (held == 0 || self.waiting.is_empty())
    }

    pub(super) fn take(&mut self) -> Option<u32> {
        self.free.pop()
    }

    pub(super) fn release(&mut self, buffer: u32) {
        self.free.push(buffer);
    }

    pub(super) fn wait(&mut self, connection: ConnectionId) {
        self.waiting.push_back(connection);
    }

    pub(super) fn stop_waiting(&mut self, connection: ConnectionId) {
        self.waiting.retain(|&waiter| waiter != connection);
    }

    /// How many waiting connections there is a buffer for.
    pub(super) fn turns(&self) -> usize {
        self.waiting.len().min(self.free.len())
    }

    pub(super) fn next_waiter(&mut self) -> Option<ConnectionId> {
        self.waiting.pop_front()
    }
}
