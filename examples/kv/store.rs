//! The map itself.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;
use futures::stream::BoxStream;
use parking_lot::RwLock;
use tonic::Status;

use crate::limits::{self, BATCH_WEIGHT};
use crate::proto::{Change, Entry, ScanRequest, SwapReply, WatchRequest};
use crate::watchers::Watchers;

#[derive(Default)]
pub(crate) struct Store(RwLock<State>);

/// One lock covers both, so that watchers see changes in the order in which they were made.
#[derive(Default)]
struct State {
    entries: BTreeMap<Bytes, Bytes>,
    watchers: Watchers,
}

impl State {
    fn put(&mut self, Entry { key, value }: Entry) {
        self.watchers.tell(&key, Some(&value));
        self.entries.insert(key, value);
    }
}

impl Store {
    pub(crate) fn get(&self, key: &[u8]) -> Option<Bytes> {
        self.0.read().entries.get(key).cloned()
    }

    /// Stores all the entries in one step.
    pub(crate) fn put_all(&self, entries: impl IntoIterator<Item = Entry>) {
        let mut state = self.0.write();
        entries.into_iter().for_each(|entry| state.put(entry));
    }

    /// Returns whether the key existed.
    pub(crate) fn delete(&self, key: &[u8]) -> bool {
        let mut state = self.0.write();
        let Some((key, _)) = state.entries.remove_entry(key) else { return false };
        state.watchers.tell(&key, None);
        true
    }

    pub(crate) fn compare_and_swap(&self, expected: Option<&Bytes>, entry: Entry) -> SwapReply {
        let mut state = self.0.write();
        let current = state.entries.get(&entry.key);
        let reply = SwapReply { swapped: current == expected, existed: current.is_some() };
        if reply.swapped {
            state.put(entry);
        }
        reply
    }

    /// Reads a scan's next entries, and narrows `scan` to those after them. None means the end.
    pub(crate) fn scan_batch(&self, scan: &mut ScanRequest) -> Vec<Entry> {
        let (mut batch, mut weight) = (Vec::new(), 0);
        let start = Bound::Included((&scan.from).max(&scan.prefix));
        for (key, value) in self.0.read().entries.range::<Bytes, _>((start, Bound::Unbounded)) {
            let is_wanted = key.starts_with(&scan.prefix)
                && scan.to.as_ref().is_none_or(|to| key < to)
                && scan.limit != Some(0);
            if !is_wanted || weight >= BATCH_WEIGHT {
                break;
            }
            let value = if scan.keys_only { Bytes::new() } else { value.clone() };
            weight += limits::weight(key, &value);
            scan.limit = scan.limit.map(|limit| limit - 1);
            batch.push(Entry { key: key.clone(), value });
        }
        if let Some(last) = batch.last() {
            // The least key that sorts after the last.
            scan.from = [&last.key[..], &[0]].concat().into();
        }
        batch
    }

    pub(crate) fn watch(
        &self,
        request: WatchRequest,
    ) -> BoxStream<'static, Result<Change, Status>> {
        self.0.write().watchers.add(request)
    }

    pub(crate) fn end_watches(&self) {
        self.0.write().watchers.end_all();
    }
}
