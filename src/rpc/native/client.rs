//! Makes native calls.

use std::future::poll_fn;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use tonic::{Request, Response, Status};
use tracing::{Instrument, Span};

use super::MessageLimits;
use super::reply::{self, ReplyStream};
use crate::buffer::with_scratch;
use crate::codec::{Codec, Raw};
use crate::endpoint::{UnaryCall, traces_calls};
use crate::rpc::inbound::Inbound;
use crate::rpc::status::never_sent;
use crate::{Channel, Method};

/// Calls methods of any shape with the [`Codec`] `C` that each call names.
///
/// A request's metadata and timeout are sent. Dropping a call's future cancels it.
#[derive(Clone, Debug)]
pub struct Client {
    channel: Channel,
    limits: MessageLimits,
}

fn span(method: &Method) -> Span {
    tracing::debug_span!("call", method = method.path())
}

impl Client {
    /// A client on this channel.
    pub fn new(channel: Channel) -> Self {
        Self { channel, limits: MessageLimits::default() }
    }

    /// Limits the size of each reply message. The default is 4 MiB.
    #[must_use]
    pub fn max_decoding_message_size(mut self, bytes: usize) -> Self {
        self.limits.decoding = bytes;
        self
    }

    /// Limits the size of each request message. The default is the wire's limit of 4 GiB.
    #[must_use]
    pub fn max_encoding_message_size(mut self, bytes: usize) -> Self {
        self.limits.encoding = bytes;
        self
    }

    /// Bytes in, bytes out.
    pub async fn raw(&self, method: &Method, request: Bytes) -> Result<Bytes, Status> {
        self.unary::<Raw, _, _>(method, Request::new(request)).await.map(Response::into_inner)
    }

    /// One message, and one in reply.
    pub async fn unary<C: Codec<Req> + Codec<Res>, Req, Res>(
        &self,
        method: &Method,
        request: Request<Req>,
    ) -> Result<Response<Res>, Status> {
        // The commonest call, a small message with no metadata, has a short way of its own. The
        // general one is boxed so that this future stays small.
        let Some(mut call) = self.start_small::<C, Req>(method, &request) else {
            let calling = async move {
                reply::single::<C, Res>(
                    self.send_one::<C, Req>(method, request).await?,
                    self.limits,
                )
                .await
            };
            return Box::pin(calling.instrument(span(method))).await;
        };
        drop(request);
        match poll_fn(|cx| call.poll_reply(cx)).await {
            Ok(bytes) => self.limits.decode_bytes::<C, Res>(bytes).map(Response::new),
            Err(call) => Box::pin(reply::single::<C, Res>(Inbound::reply(call), self.limits)).await,
        }
    }

    #[inline]
    fn start_small<C: Codec<T>, T>(
        &self,
        method: &Method,
        request: &Request<T>,
    ) -> Option<UnaryCall<'_>> {
        if !request.metadata().is_empty() || traces_calls() {
            return None;
        }
        let name = method.name().ok()?;
        with_scratch(|bytes| {
            let is_small = self.limits.encode_small::<C, T>(request.get_ref(), bytes);
            is_small.then(|| self.channel.start_unary(name, bytes))?
        })
    }

    /// One message, and a stream in reply.
    pub async fn server_streaming<C: Codec<Req> + Codec<Res>, Req, Res>(
        &self,
        method: &Method,
        request: Request<Req>,
    ) -> Result<Response<ReplyStream<Res>>, Status> {
        let calling = async {
            reply::streamed::<C, Res>(self.send_one::<C, Req>(method, request).await?, self.limits)
                .await
        };
        calling.instrument(span(method)).await
    }

    /// A stream, and one message in reply.
    pub async fn client_streaming<C: Codec<Req> + Codec<Res>, Req, Res>(
        &self,
        method: &Method,
        request: Request<impl Stream<Item = Req> + Send + 'static>,
    ) -> Result<Response<Res>, Status> {
        let calling = async {
            reply::single::<C, Res>(self.send_many::<C, Req>(method, request).await?, self.limits)
                .await
        };
        calling.instrument(span(method)).await
    }

    /// A stream each way.
    pub async fn streaming<C: Codec<Req> + Codec<Res>, Req, Res>(
        &self,
        method: &Method,
        request: Request<impl Stream<Item = Req> + Send + 'static>,
    ) -> Result<Response<ReplyStream<Res>>, Status> {
        let calling = async {
            reply::streamed::<C, Res>(self.send_many::<C, Req>(method, request).await?, self.limits)
                .await
        };
        calling.instrument(span(method)).await
    }

    #[inline]
    async fn send_one<C: Codec<T>, T>(
        &self,
        method: &Method,
        request: Request<T>,
    ) -> Result<Inbound, Status> {
        let (metadata, _, message) = request.into_parts();
        let mut item = self.limits.encode::<C, T>(message).map_err(never_sent)?;
        item.label.end = true;
        self.channel.start(method.name()?, metadata.as_ref(), Some(item)).await.map(Inbound::reply)
    }

    async fn send_many<C: Codec<T>, T>(
        &self,
        method: &Method,
        request: Request<impl Stream<Item = T> + Send + 'static>,
    ) -> Result<Inbound, Status> {
        let ((metadata, _, messages), limits) = (request.into_parts(), self.limits);
        let items = messages.map(move |message| limits.encode::<C, T>(message)).boxed();
        self.channel.start_streaming(method.name()?, metadata.as_ref(), items).await
    }
}
