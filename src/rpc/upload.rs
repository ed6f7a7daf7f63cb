//! Sends the rest of a request from a task of its own, since that goes on after the reply has begun.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use tokio::sync::oneshot;
use tonic::Status;

use super::inbound::Inbound;
use super::outbound::Outbound;
use crate::buffer::Rope;
use crate::protocol::{Item, PREFIX_BYTES, ResetCause};
use crate::worker::Call;

/// An upload that has sent more than this cannot be made again, once its server is reading it. Until
/// then the server may yet refuse it, and the stream's window bounds what is kept.
const MAX_KEPT_ITEMS: usize = 256;
const MAX_KEPT_BYTES: usize = (1 << 20) + MAX_KEPT_ITEMS * PREFIX_BYTES;

pub(super) const STREAM_PANICKED: &str = "the request's stream panicked";

/// Gives the upload back once its call is over, if it can start again from the beginning.
/// Dropping it says that this will not be needed.
pub(super) type Recall = oneshot::Receiver<Box<Upload>>;

pub(super) struct Upload {
    outbound: Outbound,
    /// All that has been taken from `outbound`, for as long as that is worth keeping.
    kept: Vec<Item<Rope>>,
    kept_bytes: usize,
}

impl Upload {
    pub(super) fn new(outbound: Outbound) -> Box<Self> {
        Box::new(Self { outbound, kept: Vec::new(), kept_bytes: 0 })
    }

    /// Starts to send on the call that `reply` belongs to.
    pub(super) fn start(self: Box<Self>, reply: &mut Inbound) -> Recall {
        let (give_back, recall) = oneshot::channel();
        if let Some((sending, call)) = self.run(reply, Some(give_back)).zip(reply.call()) {
            call.spawn(sending);
        }
        recall
    }

    /// The same as a future. Without `give_back`, that lasts for as long as the call.
    pub(super) fn run(
        mut self: Box<Self>,
        reply: &mut Inbound,
        mut give_back: Option<oneshot::Sender<Box<Self>>>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let (error_slot, upload) = (reply.upload_error(), reply.call()?.split());
        let outlasts_sending = give_back.is_none();
        Some(async move {
            let sending = AssertUnwindSafe(self.send(&upload, &mut give_back)).catch_unwind();
            let panicked = |_| Err(Status::internal(STREAM_PANICKED));
            match (sending.await.unwrap_or_else(panicked), give_back) {
                (Ok(()), Some(give_back)) => drop(give_back.send(self)),
                (Ok(()), None) if outlasts_sending => poll_fn(|cx| upload.poll_over(cx)).await,
                (Ok(()), None) => {}
                (Err(status), _) => {
                    let _ = error_slot.set(status);
                    upload.reset(ResetCause::Cancelled);
                }
            }
        })
    }

    async fn send(
        &mut self,
        call: &Call,
        give_back: &mut Option<oneshot::Sender<Box<Self>>>,
    ) -> Result<(), Status> {
        for item in &self.kept {
            if !poll_fn(|cx| call.poll_writable(cx)).await {
                return Ok(());
            }
            call.write(&[item.as_ref()]);
        }
        while let Some(item) = self.outbound.next_for(call).await.transpose()? {
            if let Some(wanted) = give_back {
                self.kept_bytes += item.bytes.len();
                let is_full = self.kept.len() >= MAX_KEPT_ITEMS || self.kept_bytes > MAX_KEPT_BYTES;
                if is_full && call.is_being_read() || wanted.is_closed() {
                    (*give_back, self.kept) = (None, Vec::new());
                } else {
                    self.kept.push(item.clone());
                }
            }
            call.write(&[item.as_ref()]);
        }
        Ok(())
    }
}
