//! The identifiers by which tasks find things again in a worker.

use crate::protocol::CallKey;

/// One of a worker's links, with the protocol that runs on it. A worker never removes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TransportId(pub(crate) usize);

/// Names a call in its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CallHandle {
    pub(crate) transport: TransportId,
    pub(crate) key: CallKey,
}

slotmap::new_key_type! {
    /// Names a client's connection for as long as new calls may use it, and nothing after that.
    pub(crate) struct ConnectionKey;
}
