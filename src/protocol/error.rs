//! Why connections close and calls fail.

use std::sync::Arc;
use std::time::Duration;

/// A peer has broken the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    #[error("a packet ends in the middle of a frame")]
    Truncated,
    #[error("frame kind {0} is unknown")]
    UnknownFrame(u8),
    #[error("method {0} was never defined")]
    UnknownMethod(u16),
    #[error("a text field is too long or not UTF-8")]
    BadText,
    #[error("it used {0}, which the handshake did not agree on")]
    NotAgreed(&'static str),
    #[error("it sent more than its quota")]
    QuotaExceeded,
    #[error("it sent more than a stream's window")]
    WindowExceeded,
    #[error("its credit counts are impossible")]
    BadCredit,
    #[error("it opened a call in a slot that is taken or out of range")]
    BadCallSlot,
    #[error("an item is out of place in its call")]
    MisplacedItem,
    #[error("its attachments are out of place, or too many")]
    MisplacedAttachment,
    #[error("a batch is not made of whole messages")]
    BadBatch,
    #[error("a chunk does not match its grant")]
    BadChunk,
    #[error("it sent {0} out of turn")]
    OutOfTurn(&'static str),
    #[error("it provokes control frames faster than it takes them")]
    ControlBacklog,
}

impl From<bytes::TryGetError> for Violation {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Truncated
    }
}

/// Why a connection has ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CloseReason {
    #[error("the peer broke the protocol: {0}")]
    Violation(#[from] Violation),
    /// The peer has broken the link's framing, beneath the protocol.
    #[error("{0}")]
    Malformed(String),
    /// What carries the connection is not what this end requires.
    #[error("{0}")]
    Refused(String),
    #[error("the peer kept {0} past the progress timeout")]
    Stalled(&'static str),
    #[error("the peer stopped sending while it held buffers that others were waiting for")]
    Blocking,
    #[error("the peer did not answer a keepalive within {0:?}")]
    Silent(Duration),
    #[error("the peer closed the connection: {0:?}")]
    Remote(String),
    #[error("{0}")]
    Link(String),
    /// This end has no more use for it.
    #[error("{0}")]
    Done(&'static str),
}

impl CloseReason {
    pub(crate) fn blames_peer(&self) -> bool {
        matches!(
            self,
            Self::Violation(_)
                | Self::Malformed(_)
                | Self::Stalled(_)
                | Self::Blocking
                | Self::Silent(_)
        )
    }
}

/// Why a call has ended without the other side's last item.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CallError {
    pub(crate) cause: Cause,
    /// False only if the server is certain not to have seen the call.
    pub(crate) may_have_run: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// Either end gave the call up.
    Reset(ResetCause),
    /// The reply was complete before the request was.
    Answered,
    /// The server is shutting down, and did not accept the call.
    GoingAway,
    /// This many calls were already waiting at the client.
    QueueFull(u32),
    Closed(Arc<CloseReason>),
}

/// Why one end has given a call up. The values are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ResetCause {
    Cancelled = 0,
    DeadlineExceeded = 1,
    Overloaded = 2,
    /// The server has too many calls in progress, and has not run this one.
    Busy = 3,
    /// The server is overloaded and would answer it too late, so it has not been run.
    Late = 4,
    MessageTooLarge = 5,
    MetadataTooLarge = 6,
    /// The server is short of memory for replies, and this client holds most.
    Unfetched = 7,
    /// Its message was arriving slowly into memory that another peer was waiting for.
    TooSlow = 8,
    /// The server passes calls on, and has lost its own connection.
    Lost = 14,
    /// The server promises that the call has not run.
    Refused = 15,
}

impl ResetCause {
    pub(super) fn precedes_handler(self) -> bool {
        matches!(self, Self::Busy | Self::Late | Self::Refused)
    }

    pub(super) fn is_for_a_limit(self) -> bool {
        !matches!(self, Self::Cancelled | Self::DeadlineExceeded | Self::Lost | Self::Refused)
    }
}
