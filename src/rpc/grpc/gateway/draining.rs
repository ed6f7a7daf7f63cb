//! Reads a gRPC server's reply on for nobody, so that its handler gets to the end of its request.
//!
//! Dropping a reply resets its stream, and the server then drops a handler that may have a window's
//! worth of messages left. Nothing shows how far that has read, so its replies stand for its progress.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;

use super::uploading::LINGER;

/// A handler that has replied nothing for this long is taken to have done with the request.
const SILENCE: Duration = Duration::from_secs(1);
/// So is one that has replied this much, since its reply may be endless.
const MAX_DRAINED_BYTES: usize = 64 << 20;

/// Returns the same reply, and a future that drains what is left of it once it has been dropped.
pub(super) fn drainable(reply: Body) -> (Body, impl Future<Output = ()>) {
    let (sender, dropped) = oneshot::channel();
    let draining = async {
        let Ok(reply) = dropped.await else { return };
        _ = timeout(LINGER, drain(reply)).await;
    };
    (Body::new(Drainable { reply, sender: Some(sender) }), draining)
}

async fn drain(mut reply: Body) {
    let mut drained = 0;
    while drained < MAX_DRAINED_BYTES
        && let Ok(Some(Ok(frame))) =
            timeout(SILENCE, poll_fn(|cx| Pin::new(&mut reply).poll_frame(cx))).await
    {
        drained += frame.data_ref().map_or(0, Bytes::len);
    }
}

struct Drainable {
    reply: Body,
    sender: Option<oneshot::Sender<Body>>,
}

impl http_body::Body for Drainable {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Pin::new(&mut self.reply).poll_frame(cx)
    }
}

impl Drop for Drainable {
    fn drop(&mut self) {
        _ = self.sender.take().map(|sender| sender.send(std::mem::take(&mut self.reply)));
    }
}
