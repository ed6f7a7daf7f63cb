//! Handlers whose client has left, and that still have some of its request to read.

use std::time::Duration;

use super::call::CallTable;
use super::event::CallKey;
use crate::units::Time;

/// Such a handler is cancelled once it has read nothing for this long for each message that it last took.
const GRACE: Duration = Duration::from_secs(1);

/// For each call, how many items it had left when that last changed, and when that was seen.
#[derive(Debug, Default)]
pub(super) struct Finishing(Vec<(CallKey, Option<(u32, Time)>)>);

impl Finishing {
    pub(super) fn add(&mut self, key: CallKey) {
        self.0.push((key, None));
    }

    /// Forgets the calls that have ended, and returns those that have stopped reading.
    pub(super) fn take_overdue(&mut self, now: Time, table: &CallTable) -> Vec<CallKey> {
        let mut overdue = Vec::new();
        self.0.retain_mut(|(key, seen)| {
            let Some(call) = table.get(*key).filter(|call| !call.is_over()) else { return false };
            let left = call.inbox.len();
            let (_, since) = *seen.insert(seen.filter(|it| it.0 == left).unwrap_or((left, now)));
            let is_overdue = now.since(since) >= GRACE * call.halves.taken_messages.max(1).into();
            overdue.extend(is_overdue.then_some(*key));
            !is_overdue
        });
        overdue
    }
}
