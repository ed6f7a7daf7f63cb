//! Incoming messages as a gRPC body.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use tonic::Status;

use super::prefix::{PREFIX_BYTES, put_prefixed};
use crate::buffer::with_arena;
use crate::protocol::{Label, MAX_INLINE_BYTES};
use crate::rpc::inbound::{Inbound, Part};

enum Next {
    Prefix,
    /// A large message's prefix goes ahead of it. tonic checks its size limit on that, so a
    /// message which it refuses is never fetched.
    Payload(Option<Bytes>),
    Nothing,
}

pub(in crate::rpc) struct InboundBody {
    inbound: Inbound,
    /// The trailers of a reply that ends without a tail. A request has none.
    success: Option<HeaderMap>,
    next: Next,
}

impl InboundBody {
    pub(in crate::rpc) fn request(inbound: Inbound) -> Self {
        Self { inbound, success: None, next: Next::Prefix }
    }

    pub(super) fn reply(inbound: Inbound, success: HeaderMap) -> Self {
        Self { inbound, success: Some(success), next: Next::Prefix }
    }
}

/// A body that is one small message, which is here already.
pub(super) struct WholeBody {
    message: Option<Bytes>,
    trailers: Option<HeaderMap>,
}

impl WholeBody {
    #[inline]
    pub(super) fn new(message: &[u8], trailers: Option<HeaderMap>) -> Self {
        Self { message: Some(prefixed(Label::MESSAGE, message.len(), message)), trailers }
    }
}

impl http_body::Body for WholeBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let message = self.message.take().map(Frame::data);
        Poll::Ready(message.or_else(|| self.trailers.take().map(Frame::trailers)).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.message.is_none() && self.trailers.is_none()
    }
}

fn prefixed(label: Label, size: usize, payload: &[u8]) -> Bytes {
    let Ok(bytes) = with_arena(|arena| {
        arena.build(PREFIX_BYTES + payload.len(), |out| {
            put_prefixed(out, label, size, payload);
            Ok::<_, Infallible>(())
        })
    });
    bytes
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
            Next::Prefix => false,
            Next::Payload(payload) => match payload.take() {
                None => true,
                Some(payload) => {
                    self.next = Next::Prefix;
                    return Poll::Ready(Some(Ok(Frame::data(payload))));
                }
            },
        };
        let part = ready!(self.inbound.poll_part(cx, if wants_payload { usize::MAX } else { 0 }));
        let (next, data) = match part {
            Ok(Part::Message(item)) if wants_payload => (Next::Prefix, Ok(item.bytes)),
            Ok(Part::Message(item)) if item.bytes.len() <= MAX_INLINE_BYTES => {
                (Next::Prefix, Ok(prefixed(item.label, item.bytes.len(), &item.bytes)))
            }
            Ok(Part::Message(item)) => {
                let prefix = prefixed(item.label, item.bytes.len(), &[]);
                (Next::Payload(Some(item.bytes)), Ok(prefix))
            }
            Ok(Part::Announced { label, size }) => {
                (Next::Payload(None), Ok(prefixed(label, size, &[])))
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
