//! A native handler's stream of requests.
//!
//! The service trait names tonic's own stream type, which copies its body into a buffer that never
//! shrinks. So a large message goes round that buffer, and an empty one takes its place there.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http_body::Frame;
use parking_lot::Mutex;
use tonic::body::Body;
use tonic::codec::{DecodeBuf, Decoder};
use tonic::{Status, Streaming};

use crate::protocol::{Item, ItemKind, MAX_BATCHED_BYTES, PREFIX_BYTES};
use crate::rpc::body::prefix_of;
use crate::rpc::codec::Codec;
use crate::rpc::inbound::{Inbound, Part};
use crate::rpc::prefix::{batch_size, framed_size};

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
pub(in crate::rpc) fn body_stream<C: Codec<T>, T: 'static>(
    body: Body,
    limit: usize,
) -> Streaming<T> {
    let bypass = Bypass::default();
    let decoder = Decoding::<C, T> { bypass: bypass.clone(), codec: PhantomData };
    let (frame, large, passing) = Default::default();
    let body = Layered { body, limit, bypass, frame, large, passing };
    Streaming::new_request(decoder, body, None, Some(limit))
}

/// The empty message that stands for one which has gone round.
fn stand_in() -> Frame<Bytes> {
    Frame::data(Bytes::from_static(&[0; PREFIX_BYTES]))
}

/// Takes the large messages out of a body whose frames may be cut anywhere.
struct Layered {
    body: Body,
    limit: usize,
    bypass: Bypass,
    /// What has come and has not been looked at.
    frame: Bytes,
    /// The start of a large message, or of any message's prefix.
    large: BytesMut,
    /// The rest of a message that goes to tonic.
    passing: usize,
}

impl Layered {
    /// Takes from the frame until that is empty, or there is something for tonic.
    fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        while !self.frame.is_empty() {
            if self.large.is_empty() && self.passing == 0 {
                self.passing = batch_size(&self.frame);
            }
            if self.passing > 0 {
                let part = self.frame.split_to(self.passing.min(self.frame.len()));
                self.passing -= part.len();
                return Some(Frame::data(part));
            }
            let missing = framed_size(&self.large).unwrap_or(PREFIX_BYTES) - self.large.len();
            self.large.put((&mut self.frame).take(missing));
            let Some(size) = framed_size(&self.large) else { break };
            let is_large = (MAX_BATCHED_BYTES + 1..=self.limit).contains(&(size - PREFIX_BYTES));
            if !is_large || self.large[0] != 0 {
                self.passing = size - PREFIX_BYTES;
                return Some(Frame::data(std::mem::take(&mut self.large).freeze()));
            } else if self.large.len() == size {
                let message = std::mem::take(&mut self.large).freeze().slice(PREFIX_BYTES..);
                *self.bypass.lock() = Some(message);
                return Some(stand_in());
            }
        }
        None
    }
}

impl http_body::Body for Layered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        loop {
            if let Some(frame) = self.next_frame() {
                return Poll::Ready(Some(Ok(frame)));
            }
            match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?.map(Frame::into_data)
            {
                Some(Ok(data)) => self.frame = data,
                _ if !self.large.is_empty() => {
                    let cause = "the stream ended in the middle of a message";
                    return Poll::Ready(Some(Err(Status::internal(cause))));
                }
                end => return Poll::Ready(end.and_then(Result::err).map(Ok)),
            }
        }
    }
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
                return Poll::Ready(Some(Ok(stand_in())));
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

#[cfg(test)]
mod tests {
    use futures::{FutureExt, TryStreamExt};

    use super::*;
    use crate::rpc::codec::Raw;
    use crate::rpc::fuzz::body_of;
    use crate::rpc::prefix::prefix;

    fn read(frames: Vec<Bytes>) -> Result<Vec<Bytes>, Status> {
        let messages = body_stream::<Raw, Bytes>(body_of(frames), 1 << 20);
        messages.try_collect().now_or_never().expect("every frame is ready")
    }

    #[test]
    fn messages_are_the_same_wherever_a_layer_cuts_them_and_a_cut_one_is_an_error() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sizes = [0, 7, MAX_BATCHED_BYTES, MAX_BATCHED_BYTES + 1, 100_000];
            let messages: Vec<Bytes> =
                (0..6).map(|index| vec![index; sizes[random.usize(..5)]].into()).collect();
            let framed = |message: &Bytes| [&prefix(false, message.len())[..], message].concat();
            let mut rest: Bytes = messages.iter().map(framed).collect::<Vec<_>>().concat().into();
            let mut frames = Vec::new();
            while !rest.is_empty() {
                let most = [3, 40_000, 300_000][random.usize(..3)];
                frames.push(rest.split_to(random.usize(1..=most).min(rest.len())));
            }
            assert!(read(frames.clone()).unwrap() == messages, "seed {seed}");
            let last = frames.pop().unwrap();
            frames.push(last.slice(..last.len() - 1));
            assert!(read(frames).is_err(), "seed {seed}");
        }
    }

    #[test]
    fn a_large_message_does_not_enter_tonics_buffer() {
        let frame = [&prefix(false, 100_000)[..], &[7; 100_000]].concat().into();
        let (bypass, large, passing) = Default::default();
        let mut body =
            Layered { body: Body::empty(), limit: 1 << 20, bypass, frame, large, passing };
        assert_eq!(body.next_frame().unwrap().into_data().unwrap().len(), PREFIX_BYTES);
        assert_eq!(body.bypass.lock().as_deref(), Some(&[7; 100_000][..]));
    }
}
