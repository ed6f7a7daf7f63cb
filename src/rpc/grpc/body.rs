//! Incoming messages as a gRPC body.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{BufMut, Bytes};
use http_body::Frame;
use tonic::Status;

use super::PREFIX_BYTES;
use crate::buffer::with_arena;
use crate::protocol::{Label, MAX_INLINE_BYTES, Role};
use crate::rpc::inbound::{Inbound, Part};
use crate::rpc::metadata;

enum Next {
    Prefix,
    /// A large message's prefix goes ahead of it. tonic checks its size limit on that, so a
    /// message which it refuses is never fetched.
    Payload(Option<Bytes>),
    Nothing,
}

pub(in crate::rpc) struct InboundBody {
    inbound: Inbound,
    role: Role,
    next: Next,
}

impl InboundBody {
    pub(in crate::rpc) fn new(inbound: Inbound, role: Role) -> Self {
        Self { inbound, role, next: Next::Prefix }
    }
}

fn prefixed(label: Label, size: usize, payload: &[u8]) -> Frame<Bytes> {
    let Ok(bytes) = with_arena(|arena| {
        arena.build(PREFIX_BYTES + payload.len(), |out| {
            out.put_u8(label.compressed.into());
            out.put_u32(size as u32);
            out.put_slice(payload);
            Ok::<_, Infallible>(())
        })
    });
    Frame::data(bytes)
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
        let (next, frame) = match part {
            Ok(Part::Message(item)) if wants_payload => (Next::Prefix, Ok(Frame::data(item.bytes))),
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
            Ok(Part::End(_)) if self.role == Role::Server => {
                self.next = Next::Nothing;
                return Poll::Ready(None);
            }
            Ok(Part::End(tail)) => {
                let trailers = tail.map_or_else(metadata::success_trailers, |tail| tail.1);
                (Next::Nothing, Ok(Frame::trailers(trailers)))
            }
            Err(status) => (Next::Nothing, Err(status)),
        };
        self.next = next;
        Poll::Ready(Some(frame))
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.next, Next::Nothing)
    }
}
