//! What a server's handlers have done, by the tag that their requests carried.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Condvar, Mutex};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// Counts for one tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Orders that a handler has begun to obey.
    pub started: usize,
    /// Those whose handler was dropped before it had done so.
    pub dropped: usize,
    /// Handlers that are blocking their threads now.
    pub blocked: usize,
    /// Unary handlers that have been told that their caller has left.
    pub saw_cancellation: usize,
    /// Messages that reply streams have yielded.
    pub replies: usize,
    /// Payload bytes that are being kept.
    pub hoarded_bytes: usize,
    /// Uploads that a handler has begun to read.
    pub uploads: usize,
    /// Those that ended cleanly.
    pub whole_uploads: usize,
    /// Those that ended in an error.
    pub broken_uploads: usize,
}

/// A shared handle on one server's records.
#[derive(Clone, Debug, Default)]
pub struct Journal {
    progress: Arc<Mutex<HashMap<String, Progress>>>,
    released: watch::Sender<HashSet<String>>,
    /// Wakes blocked handlers after a release. They wait under the lock of `progress`.
    unblock: Arc<Condvar>,
    hoard: Arc<Mutex<Vec<Bytes>>>,
}

impl Journal {
    /// The counts so far.
    pub fn progress(&self, tag: &str) -> Progress {
        self.progress.lock().unwrap().get(tag).copied().unwrap_or_default()
    }

    /// Lets the handlers that wait under this tag go on, now and later.
    pub fn release(&self, tag: &str) {
        self.released.send_if_modified(|released| released.insert(tag.into()));
        let _progress = self.progress.lock().unwrap();
        self.unblock.notify_all();
    }

    pub(crate) fn block_until_released(&self, tag: &str) {
        self.record(tag, |progress| progress.blocked += 1);
        let is_held = |_: &mut _| !self.released.borrow().contains(tag);
        drop(self.unblock.wait_while(self.progress.lock().unwrap(), is_held).unwrap());
        self.record(tag, |progress| progress.blocked -= 1);
    }

    pub(crate) async fn released(&self, tag: &str) {
        self.released.subscribe().wait_for(|released| released.contains(tag)).await.unwrap();
    }

    pub(crate) fn record(&self, tag: &str, change: impl FnOnce(&mut Progress)) {
        if !tag.is_empty() {
            change(self.progress.lock().unwrap().entry(tag.into()).or_default());
        }
    }

    pub(crate) fn hoard(&self, tag: &str, payload: Bytes) {
        self.record(tag, |progress| progress.hoarded_bytes += payload.len());
        self.hoard.lock().unwrap().push(payload);
    }
}
