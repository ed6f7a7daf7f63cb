//! An HTTP/2 stream as a body of whole messages, in bounded memory.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use http_body::Frame;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep};
use tonic::Status;
use tonic::body::Body;

use super::http2::status_of;
use crate::protocol::PREFIX_BYTES;
use crate::rpc::prefix::framed_size;

/// The budget counts whole blocks, so a message smaller than one never depends on it.
const BLOCK_BYTES: usize = 64 << 10;

/// The memory for large messages that are arriving over HTTP/2, or have yet to be passed on.
#[derive(Clone)]
pub(super) struct Budget {
    all_peers: Arc<Semaphore>,
    this_peer: Arc<Semaphore>,
    peer_bytes: usize,
    progress_timeout: Duration,
}

impl Budget {
    pub(super) fn new(bytes: usize, progress_timeout: Duration) -> Self {
        let all_peers = Arc::new(Semaphore::new(bytes / BLOCK_BYTES));
        Self { this_peer: all_peers.clone(), all_peers, peer_bytes: bytes / 2, progress_timeout }
    }

    /// One connection may have half.
    pub(super) fn for_connection(&self) -> Self {
        Self { this_peer: Arc::new(Semaphore::new(self.peer_bytes / BLOCK_BYTES)), ..self.clone() }
    }

    /// It never waits: streams that did would fill the connection's window, and stop those whose
    /// memory they were waiting for.
    fn take(&self, blocks: usize) -> Result<[OwnedSemaphorePermit; 2], Status> {
        let take = |pool: &Arc<Semaphore>| {
            pool.clone().try_acquire_many_owned(blocks as u32).map_err(|_| {
                Status::resource_exhausted(
                    "gRPC messages that are arriving have used up the receiver's reassembly_bytes",
                )
            })
        };
        Ok([take(&self.this_peer)?, take(&self.all_peers)?])
    }
}

/// A message that spans frames. Its memory is counted until the last user of its bytes has done.
#[derive(Default)]
struct Assembly {
    bytes: Vec<u8>,
    permits: Vec<[OwnedSemaphorePermit; 2]>,
}

impl AsRef<[u8]> for Assembly {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Assembly {
    /// Grows with what has come, and not with what the peer says will.
    fn append(&mut self, piece: &[u8], size: usize, budget: &Budget) -> Result<(), Status> {
        if size - PREFIX_BYTES > budget.peer_bytes {
            return Err(Status::resource_exhausted(format!(
                "the message is {} bytes long, and over gRPC the limit is {}, half of the \
                 receiver's reassembly_bytes",
                size - PREFIX_BYTES,
                budget.peer_bytes
            )));
        }
        let (length, capacity) = (self.bytes.len() + piece.len(), self.bytes.capacity());
        if length > capacity {
            let wanted = (2 * length).max(BLOCK_BYTES - 1).min(size);
            let blocks = |bytes: usize| bytes.saturating_sub(PREFIX_BYTES) / BLOCK_BYTES;
            if blocks(wanted) > blocks(capacity) {
                self.permits.push(budget.take(blocks(wanted) - blocks(capacity))?);
            }
            self.bytes.reserve_exact(wanted - self.bytes.len());
        }
        self.bytes.extend_from_slice(piece);
        Ok(())
    }
}

/// Each of its frames is one message, with its prefix.
pub(super) struct Messages {
    stream: RecvStream,
    budget: Budget,
    /// The rest of the latest frame.
    frame: Bytes,
    partial: Assembly,
    /// Runs while a peer that holds some of the budget sends nothing.
    patience: Option<Pin<Box<Sleep>>>,
}

impl Messages {
    pub(super) fn body(stream: RecvStream, budget: Budget) -> Body {
        let (frame, partial, patience) = Default::default();
        Body::new(Self { stream, budget, frame, partial, patience })
    }

    fn take_message(&mut self) -> Result<Option<Bytes>, Status> {
        let whole = framed_size(&self.frame).filter(|&size| size <= self.frame.len());
        if let Some(size) = whole.filter(|_| self.partial.bytes.is_empty()) {
            return Ok(Some(self.frame.split_to(size)));
        }
        while !self.frame.is_empty() {
            let size = framed_size(&self.partial.bytes).unwrap_or(PREFIX_BYTES);
            let piece = self.frame.split_to(self.frame.len().min(size - self.partial.bytes.len()));
            self.partial.append(&piece, size, &self.budget)?;
            if framed_size(&self.partial.bytes) == Some(self.partial.bytes.len()) {
                return Ok(Some(Bytes::from_owner(std::mem::take(&mut self.partial))));
            }
        }
        Ok(None)
    }

    fn poll_patience(&mut self, cx: &mut Context<'_>) -> Poll<Status> {
        if self.partial.permits.is_empty() {
            return Poll::Pending;
        }
        let limit = self.budget.progress_timeout;
        ready!(self.patience.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(cx));
        Poll::Ready(Status::unavailable(format!(
            "the sender stopped in the middle of a message for the progress_timeout of {limit:?}"
        )))
    }

    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Status>> {
        let trailers = ready!(self.stream.poll_trailers(cx)).map_err(|error| status_of(&error))?;
        let status = trailers.as_ref().and_then(|trailers| trailers.get(Status::GRPC_STATUS));
        if !self.partial.bytes.is_empty() && status.is_none_or(|status| status == "0") {
            return Poll::Ready(Err(Status::internal(
                "the stream ended in the middle of a message",
            )));
        }
        Poll::Ready(Ok(trailers.map(Frame::trailers)))
    }
}

impl http_body::Body for Messages {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        loop {
            if let Some(message) = self.take_message()? {
                return Poll::Ready(Some(Ok(Frame::data(message))));
            }
            let frame = match self.stream.poll_data(cx) {
                Poll::Pending => return self.poll_patience(cx).map(Err).map(Some),
                Poll::Ready(None) => return self.poll_end(cx).map(Result::transpose),
                Poll::Ready(Some(frame)) => frame.map_err(|error| status_of(&error))?,
            };
            // It fails only for more than has been received.
            let _ = self.stream.flow_control().release_capacity(frame.len());
            (self.frame, self.patience) = (frame, None);
        }
    }
}
