//! Incoming messages as a gRPC body.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use tonic::Status;

use super::inbound::{Inbound, Part};
use super::prefix::prefix;
use crate::buffer::with_arena;
use crate::protocol::{ItemKind, Label};

enum Next {
    Any,
    /// A large message's prefix goes ahead of it. tonic checks its size limit on that, so a
    /// message which it refuses is never fetched.
    Payload(Option<Bytes>),
    Nothing,
}

pub(super) struct InboundBody {
    inbound: Inbound,
    /// The trailers of a reply that ends without a tail. A request has none.
    success: Option<HeaderMap>,
    next: Next,
}

impl InboundBody {
    #[inline]
    pub(super) fn request(inbound: Inbound) -> Self {
        Self { inbound, success: None, next: Next::Any }
    }

    #[inline]
    pub(super) fn reply(inbound: Inbound, success: HeaderMap) -> Self {
        Self { inbound, success: Some(success), next: Next::Any }
    }
}

fn prefix_of(label: Label, size: usize) -> Bytes {
    with_arena(|arena| arena.copy(&prefix(label.compressed, size)))
}

impl http_body::Body for InboundBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let wants_payload = match &mut self.next {
            Next::Nothing => return Poll::Ready(None),
            Next::Any => false,
            Next::Payload(payload) => match payload.take() {
                None => true,
                Some(payload) => {
                    self.next = Next::Any;
                    return Poll::Ready(Some(Ok(Frame::data(payload))));
                }
            },
        };
        let part = ready!(self.inbound.poll_part(cx, if wants_payload { usize::MAX } else { 0 }));
        let (next, data) = match part {
            Ok(Part::Messages(item)) if wants_payload || item.label.kind == ItemKind::Batch => {
                (Next::Any, Ok(item.bytes))
            }
            Ok(Part::Messages(item)) => {
                let prefix = prefix_of(item.label, item.bytes.len());
                (Next::Payload(Some(item.bytes)), Ok(prefix))
            }
            Ok(Part::Announced { label, size }) => {
                (Next::Payload(None), Ok(prefix_of(label, size)))
            }
            Ok(Part::End(tail)) => {
                self.next = Next::Nothing;
                let trailers =
                    self.success.take().map(|success| tail.map_or(success, |tail| tail.1));
                return Poll::Ready(trailers.map(Frame::trailers).map(Ok));
            }
            Err(status) => (Next::Nothing, Err(status)),
        };
        self.next = next;
        Poll::Ready(Some(data.map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.next, Next::Nothing)
    }
}
