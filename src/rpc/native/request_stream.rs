//! A native handler's stream of requests.
//!
//! The service trait names tonic's own stream type, which copies its body into a buffer that never
//! shrinks. So a large message goes round that buffer, and an empty one takes its place there.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::Frame;
use parking_lot::Mutex;
use tonic::body::Body;
use tonic::codec::{DecodeBuf, Decoder};
use tonic::{Status, Streaming};

use crate::protocol::{Item, ItemKind, PREFIX_BYTES};
use crate::rpc::body::prefix_of;
use crate::rpc::codec::Codec;
use crate::rpc::inbound::{Inbound, Part};

/// tonic decodes all that it holds before it asks for more, so there is at most one message here.
type Bypass = Arc<Mutex<Option<Bytes>>>;

pub(super) fn request_stream<C: Codec<T>, T: 'static>(
    inbound: Inbound,
    limit: usize,
) -> Streaming<T> {
    let bypass = Bypass::default();
    let decoder = Decoding::<C, T> { bypass: bypass.clone(), codec: PhantomData };
    Streaming::new_request(decoder, Requests { inbound, limit, bypass }, None, Some(limit))
}

/// The same for a request that has come through layers.
pub(super) fn body_stream<C: Codec<T>, T: 'static>(body: Body, limit: usize) -> Streaming<T> {
    let decoder = Decoding::<C, T> { bypass: Bypass::default(), codec: PhantomData };
    Streaming::new_request(decoder, body, None, Some(limit))
}

struct Requests {
    inbound: Inbound,
    limit: usize,
    bypass: Bypass,
}

impl http_body::Body for Requests {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { inbound, limit, bypass } = &mut *self;
        let (label, size) = match ready!(inbound.poll_part(cx, *limit))? {
            Part::Messages(Item { label, bytes }) if label.kind == ItemKind::Batch => {
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
            Part::Messages(Item { label, bytes }) if !label.compressed && bytes.len() <= *limit => {
                *bypass.lock() = Some(bytes);
                return Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(&[0; PREFIX_BYTES])))));
            }
            Part::Messages(Item { label, bytes }) => (label, bytes.len()),
            Part::Announced { label, size } => (label, size),
            Part::End(_) => return Poll::Ready(None),
        };
        // tonic refuses the message when it sees this, in its own words.
        Poll::Ready(Some(Ok(Frame::data(prefix_of(label, size)))))
    }
}

struct Decoding<C, T> {
    bypass: Bypass,
    codec: PhantomData<fn(Bytes) -> (C, T)>,
}

impl<C: Codec<T>, T> Decoder for Decoding<C, T> {
    type Item = T;
    type Error = Status;

    #[inline]
    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<T>, Status> {
        if let Some(large) = (!bytes.has_remaining()).then(|| self.bypass.lock().take()).flatten() {
            return C::decode(large).map(Some);
        }
        let message = C::decode_buf(&mut *bytes)?;
        bytes.advance(bytes.remaining());
        Ok(Some(message))
    }
}
