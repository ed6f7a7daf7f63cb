//! Closes a client's connections when they have had no calls for a while.
//!
//! Calls start under the same lock, so one either finds the connection open, and then keeps it
//! open, or finds it closed and connects again.

use std::time::Duration;

use super::place::{ConnectionPlace, RemoteId};
use super::state::State;
use crate::protocol::CloseReason;
use crate::units::Time;

/// How often each server's entry is looked at in one `idle_timeout`. Calls keep no record for this.
const LOOKS_PER_TIMEOUT: u32 = 8;
/// Entries that were made together fall due together, and must not hold up one tick.
const LOOKS_PER_TICK: usize = 256;

/// Since when a connection has been seen with no calls.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lull {
    connection: ConnectionPlace,
    calls_opened: u32,
    since: Time,
}

impl State {
    pub(super) fn close_idle_remotes(&mut self, now: Time, timeout: Duration) {
        for _ in 0..self.remotes.to_look_at.len().min(LOOKS_PER_TICK) {
            let (last_look, remote) = self.remotes.to_look_at[0];
            if now.since(last_look) < timeout / LOOKS_PER_TIMEOUT {
                return;
            }
            self.remotes.to_look_at.pop_front();
            self.close_if_idle(remote, now, timeout);
            if !self.remotes.remove_if_unused(remote) {
                self.remotes.to_look_at.push_back((now, remote));
            }
        }
    }

    fn close_if_idle(&mut self, remote: RemoteId, now: Time, timeout: Duration) {
        let entry = &mut self.remotes.entries[remote];
        let lull = entry.lull.take();
        let Some(connection @ ConnectionPlace { port, id }) = entry.connection else { return };
        let protocol = &mut self.ports[port].protocol;
        if protocol.live_call_count(id) > 0 {
            return;
        }
        let calls_opened = protocol.opened_call_count(id);
        let lull = lull.filter(|it| (it.connection, it.calls_opened) == (connection, calls_opened));
        match lull {
            Some(lull) if now.since(lull.since) >= timeout => {
                protocol.close(id, CloseReason::Done("the connection was idle"));
            }
            _ => entry.lull = lull.or(Some(Lull { connection, calls_opened, since: now })),
        }
    }
}
