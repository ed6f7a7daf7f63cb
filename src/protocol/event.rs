//! What the protocol tells its owner, and the names that it uses to do so.

use std::sync::Arc;

use super::error::CloseReason;
use super::method::MethodId;
use crate::buffer::Rope;
use crate::units::ConnectionId;

/// A connection carries calls one way, from the end that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// Names a call at this end. Using a key that has outlived its call panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CallKey {
    pub(super) index: u32,
    pub(super) serial: u32,
}

impl CallKey {
    /// Small, and unique among live calls.
    pub(crate) fn index(self) -> usize {
        self.index as usize
    }
}

/// Names a large item that is on its way in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TransferKey {
    pub(super) index: usize,
    /// Counts announcements, so it also orders transfers by age.
    pub(super) serial: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// The probes have crossed, and calls can be made.
    Ready(ConnectionId),
    /// The link should close the connection, and then call `handle_released`.
    Closed(ConnectionId, Arc<CloseReason>),
    /// Later calls on this connection that name `id` mean `path`.
    Method {
        connection: ConnectionId,
        id: MethodId,
        path: Box<str>,
    },
    /// A client has opened a call. The owner holds it, and must `release` it. No `Readable`
    /// follows for the items that came in the same packet.
    Incoming {
        connection: ConnectionId,
        method: MethodId,
        call: CallKey,
    },
    /// `read` may have more to give. Items that join unread ones are not announced.
    Readable(CallKey),
    /// `writable` may have a new answer.
    Writable(CallKey),
    Failed(CallKey),
    /// A call that `defer` has held back is due again. It may have ended meanwhile.
    Resumed(CallKey),
    /// Bytes that had to wait and are no longer needed. Dropping them can run the writer's code.
    Spent(Rope),
    /// The wire has been given chunks for an encrypted connection.
    ChunksToSeal(ConnectionId),
    /// `lend_unopened` may have chunks of this item, which cannot be read until they are opened.
    ChunksToOpen(TransferKey),
}

/// Counts of what has happened, and of what is held now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counters {
    /// Times that data had to wait for short-lane credit.
    pub(crate) quota_stalls: u64,
    pub(crate) packets_sent: u64,
    /// Calls that this end has refused or given up because of a limit.
    pub(crate) shed_calls: u64,
    /// Receive slots that peers have the right to fill, by lane.
    pub(crate) lent_slots: [u32; 2],
    /// Memory held for messages that are arriving or unread.
    pub(crate) buffered_bytes: usize,
    pub(crate) attachments: AttachmentCounts,
}

/// Attachments in both directions, by how they crossed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AttachmentCounts {
    pub(crate) direct: u64,
    pub(crate) copied: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writable {
    Yes,
    /// Wait for [`Event::Writable`].
    NotYet,
    /// Nobody would read what is written.
    Never,
}

/// One connection at one moment. The busier sorts later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionLoad {
    pub(crate) waiting_calls: u32,
    pub(crate) live_calls: u32,
    pub(crate) allowance: u32,
    pub(crate) granted_bytes: u64,
    pub(crate) credit: u32,
    pub(crate) is_serving: bool,
    pub(crate) id: ConnectionId,
}
