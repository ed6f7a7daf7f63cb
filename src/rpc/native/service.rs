//! A set of native methods under one name.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryFutureExt};
use tonic::{Request, Response, Status, Streaming};

use super::handler::{Gives, Many, Native, One, Settings, Takes};
use crate::connect::Peer;
use crate::rpc::codec::{Codec, Raw};
use crate::rpc::respond;
use crate::worker::Handler;

type MakeHandler = dyn Fn(Settings, &str, &Peer) -> Arc<dyn Handler> + Send + Sync;

/// A service for [`add_native_service`](crate::ServerBuilder::add_native_service).
///
/// A handler is first polled in its worker's driver, and becomes a task only if it has to wait. On
/// a multi-thread runtime, a method that proves to be slow gets a task for each call.
/// Its future is dropped when the call is cancelled or its deadline passes.
///
/// A method that is added twice keeps its later handler.
#[derive(Clone)]
#[must_use]
pub struct Service {
    name: String,
    methods: HashMap<String, Arc<MakeHandler>>,
    settings: Settings,
}

impl Service {
    /// A service with no methods, under a full name such as `helloworld.Greeter`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), methods: HashMap::new(), settings: Settings::default() }
    }

    /// The service's full name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Checks or changes each request's metadata and extensions before its handler runs, as a
    /// tonic interceptor does. Several run in the order in which they were added. They and the
    /// handler find the [`Peer`](crate::Peer) in the extensions.
    pub fn with_interceptor(
        mut self,
        interceptor: impl Fn(Request<()>) -> Result<Request<()>, Status> + Send + Sync + 'static,
    ) -> Self {
        self.settings.interceptors.push(Arc::new(interceptor));
        self.with_peer()
    }

    /// Puts the [`Peer`](crate::Peer) in each request's extensions, which takes three allocations.
    pub fn with_peer(mut self) -> Self {
        self.settings.with_peer = true;
        self
    }

    /// Runs every call as a task of its own from the start, for handlers that block or compute.
    pub fn spawn_always(mut self) -> Self {
        self.settings.spawns_always = true;
        self
    }

    /// Limits the size of each request message. The default is 4 MiB.
    pub fn max_decoding_message_size(mut self, bytes: usize) -> Self {
        self.settings.limits.decoding = bytes;
        self
    }

    /// Limits the size of each reply message. The default is the wire's limit of 4 GiB.
    pub fn max_encoding_message_size(mut self, bytes: usize) -> Self {
        self.settings.limits.encoding = bytes;
        self
    }

    /// Adds a method from bytes to bytes.
    pub fn raw<Fut>(
        self,
        name: &str,
        handler: impl Fn(Bytes) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<Bytes, Status>> + Send + 'static,
    {
        self.unary::<Raw, _, _, _>(name, move |request| {
            handler(request.into_inner()).map_ok(Response::new)
        })
    }

    /// Adds a method that takes one message and gives one.
    pub fn unary<C, Req, Res, Fut>(
        self,
        name: &str,
        handler: impl Fn(Request<Req>) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        C: Codec<Req> + Codec<Res>,
        Req: Send + 'static,
        Res: Send + 'static,
        Fut: Future<Output = Result<Response<Res>, Status>> + Send + 'static,
    {
        self.add::<One<C>, One<C>, _, _, _, _>(name, handler)
    }

    /// Adds a method that takes one message and gives a stream.
    pub fn server_streaming<C, Req, Res, S, Fut>(
        self,
        name: &str,
        handler: impl Fn(Request<Req>) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        C: Codec<Req> + Codec<Res>,
        Req: Send + 'static,
        S: Stream<Item = Result<Res, Status>> + Send + 'static,
        Fut: Future<Output = Result<Response<S>, Status>> + Send + 'static,
    {
        self.add::<One<C>, Many<C>, _, _, _, _>(name, handler)
    }

    /// Adds a method that takes a stream and gives one message.
    pub fn client_streaming<C, Req, Res, Fut>(
        self,
        name: &str,
        handler: impl Fn(Request<Streaming<Req>>) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        C: Codec<Req> + Codec<Res>,
        Req: Send + 'static,
        Res: Send + 'static,
        Fut: Future<Output = Result<Response<Res>, Status>> + Send + 'static,
    {
        self.add::<Many<C>, One<C>, _, _, _, _>(name, handler)
    }

    /// Adds a method that takes a stream and gives one.
    pub fn streaming<C, Req, Res, S, Fut>(
        self,
        name: &str,
        handler: impl Fn(Request<Streaming<Req>>) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        C: Codec<Req> + Codec<Res>,
        Req: Send + 'static,
        S: Stream<Item = Result<Res, Status>> + Send + 'static,
        Fut: Future<Output = Result<Response<S>, Status>> + Send + 'static,
    {
        self.add::<Many<C>, Many<C>, _, _, _, _>(name, handler)
    }

    fn add<I: Takes<Req>, O: Gives<Res>, Req: Send + 'static, Res: Send + 'static, F, Fut>(
        mut self,
        name: &str,
        handler: F,
    ) -> Self
    where
        F: Fn(Request<Req>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Response<Res>, Status>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        let make = move |settings, path: &str, peer: &Peer| {
            respond::handler(Native::<I, O, Req, F>::new(handler.clone(), settings), path, peer)
        };
        self.methods.insert(name.into(), Arc::new(make));
        self
    }

    pub(in crate::rpc) fn handler(
        &self,
        method: &str,
        path: &str,
        peer: &Peer,
    ) -> Option<Arc<dyn Handler>> {
        Some(self.methods.get(method)?(self.settings.clone(), path, peer))
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service")
            .field("name", &self.name)
            .field("methods", &self.methods.keys())
            .finish_non_exhaustive()
    }
}
