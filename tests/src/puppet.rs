//! The service that does what each request says, in all three ways of serving it.
//!
//! Request metadata whose key starts with `echo` comes back in the reply's headers. That with
//! `trail` comes back with a failure, or in the trailers of a stream. So do attachments, with
//! a reply that succeeds.

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryFutureExt, TryStreamExt};
use prost::Message;
use tonic::metadata::MetadataMap;
use tonic::{Code, Extensions, Request, Response, Status, Streaming};
use weir_rpc::codec::Raw;
use weir_rpc::{Attachments, Cancellation, ServerBuilder, native};

use crate::pb::puppet_server::{self, PuppetServer};
use crate::pb::{Order, Reply, Then, puppet_native};
use crate::{Journal, payload};

/// An upload with this metadata is read by a task that outlives its handler, and records under
/// the value how the stream ended.
pub const UPLOAD_TAG: &str = "upload-tag";

type Replies<T = Reply> = BoxStream<'static, Result<T, Status>>;

/// A way to call or to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// tonic's generated stubs.
    Tonic,
    /// The stubs of `weir-build`.
    Native,
    /// Bytes, which are encoded by hand.
    Raw,
}

impl Path {
    /// In the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Tonic, Self::Native, Self::Raw];
}

/// Implements `suite.Puppet`.
#[derive(Clone, Debug, Default)]
pub struct Puppet {
    /// What its handlers have done.
    pub journal: Journal,
}

impl Puppet {
    /// Adds the service to a server, with a limit on the size of request messages.
    pub fn mount(&self, server: ServerBuilder, path: Path, limit: usize) -> ServerBuilder {
        let service = match path {
            Path::Tonic => {
                return server.add_service(self.tonic().max_decoding_message_size(limit));
            }
            Path::Native => self.native(),
            Path::Raw => self.raw(),
        };
        server.add_native_service(service.max_decoding_message_size(limit))
    }

    /// The service behind tonic's stubs.
    pub fn tonic(&self) -> PuppetServer<Self> {
        let gzip = tonic::codec::CompressionEncoding::Gzip;
        PuppetServer::new(self.clone()).accept_compressed(gzip).send_compressed(gzip)
    }

    /// The service behind the native stubs.
    pub fn native(&self) -> native::Service {
        puppet_native::service(self.clone())
    }

    fn raw(&self) -> native::Service {
        fn decode(bytes: Bytes) -> Order {
            Order::decode(bytes).expect("only the suite calls this")
        }
        fn encode(reply: Reply) -> Bytes {
            reply.encode_to_vec().into()
        }
        fn encode_all(response: Response<Replies>) -> Response<Replies<Bytes>> {
            response.map(|replies| replies.map_ok(encode).boxed())
        }
        let decode_all = |orders: Streaming<Bytes>| orders.map_ok(decode);
        let [a, b, c, d] = std::array::from_fn(|_| self.clone());
        native::Service::new(puppet_server::SERVICE_NAME)
            .unary::<Raw, _, _, _>("Unary", move |request| {
                a.clone().answer(request.map(decode)).map_ok(|response| response.map(encode))
            })
            .server_streaming::<Raw, _, _, _, _>("Download", move |request| {
                let orders = request.map(|bytes| stream::iter([Ok(decode(bytes))]));
                std::future::ready(Ok(encode_all(b.answer_each(orders))))
            })
            .client_streaming::<Raw, _, _, _>("Upload", move |request| {
                c.clone().total(request.map(decode_all)).map_ok(|response| response.map(encode))
            })
            .streaming::<Raw, _, _, _, _>("Exchange", move |request| {
                std::future::ready(Ok(encode_all(d.answer_each(request.map(decode_all)))))
            })
    }

    async fn answer(self, request: Request<Order>) -> Result<Response<Reply>, Status> {
        let (metadata, extensions, order) = request.into_parts();
        let attachments = extensions.get::<Attachments>().filter(|_| order.hoard);
        attachments.into_iter().flatten().for_each(|it| self.journal.hoard(&order.tag, it.clone()));
        let mut run = Run::start(&self.journal, order);
        if let Some(cancellation) = extensions.get::<Cancellation>()
            && run.order.then() == Then::Wait
        {
            tokio::select! {
                biased;
                () = self.journal.released(&run.order.tag) => {}
                () = cancellation.cancelled() => self.journal.record(&run.order.tag, |progress| {
                    progress.saw_cancellation += usize::from(cancellation.is_cancelled());
                }),
            }
        }
        run.conclude().await.map_err(|status| with_trailers(status, &metadata))?;
        Ok(respond(&metadata, extensions, run.reply(0)))
    }

    fn answer_each(&self, request: Request<impl Orders>) -> Response<Replies> {
        let ((metadata, extensions, orders), journal) =
            (request.into_parts(), self.journal.clone());
        let replies = orders.map_ok(move |order| Run::start(&journal, order).replies());
        // A stream gives trailers by ending in a status, which may be `Ok`.
        let trailers = select(&metadata, "trail");
        let success = (!trailers.is_empty()).then(|| Err(Status::ok("")));
        let replies = replies.try_flatten().chain(stream::iter(success));
        respond(
            &metadata,
            extensions,
            replies.map_err(move |status| with_trailers(status, &trailers)).boxed(),
        )
    }

    async fn total(self, request: Request<impl Orders>) -> Result<Response<Reply>, Status> {
        let (metadata, extensions, orders) = request.into_parts();
        let journal = self.journal.clone();
        let reading = orders.try_fold(0, move |total, order| {
            let mut run = Run::start(&journal, order);
            async move { run.conclude().await.map(|()| total + run.order.payload.len() as u64) }
        });
        let total = match metadata.get(UPLOAD_TAG) {
            None => reading.await,
            Some(tag) => {
                let tag = tag.to_str().unwrap().to_owned();
                self.journal.record(&tag, |progress| progress.uploads += 1);
                let task = tokio::spawn(async move {
                    let total = reading.await;
                    self.journal.record(&tag, |progress| match total {
                        Ok(_) => progress.whole_uploads += 1,
                        Err(_) => progress.broken_uploads += 1,
                    });
                    total
                });
                task.await.unwrap()
            }
        };
        let uploaded_bytes = total.map_err(|status| with_trailers(status, &metadata))?;
        Ok(respond(&metadata, extensions, Reply { uploaded_bytes, ..Reply::default() }))
    }
}

trait Orders: Stream<Item = Result<Order, Status>> + Send + 'static {}
impl<S: Stream<Item = Result<Order, Status>> + Send + 'static> Orders for S {}

#[tonic::async_trait]
impl puppet_server::Puppet for Puppet {
    type DownloadStream = Replies;
    type ExchangeStream = Replies;

    async fn unary(&self, request: Request<Order>) -> Result<Response<Reply>, Status> {
        self.clone().answer(request).await
    }

    async fn download(&self, request: Request<Order>) -> Result<Response<Replies>, Status> {
        Ok(self.answer_each(request.map(|order| stream::iter([Ok(order)]))))
    }

    async fn upload(&self, request: Request<Streaming<Order>>) -> Result<Response<Reply>, Status> {
        self.clone().total(request).await
    }

    async fn exchange(
        &self,
        request: Request<Streaming<Order>>,
    ) -> Result<Response<Replies>, Status> {
        Ok(self.answer_each(request))
    }
}

fn select(metadata: &MetadataMap, prefix: &str) -> MetadataMap {
    let entries = metadata.as_ref().iter().filter(|(key, _)| key.as_str().starts_with(prefix));
    MetadataMap::from_headers(entries.map(|(key, value)| (key.clone(), value.clone())).collect())
}

fn respond<T>(request: &MetadataMap, mut extensions: Extensions, reply: T) -> Response<T> {
    let mut response = Response::from_parts(select(request, "echo"), reply, Extensions::new());
    if let Some(attachments) = extensions.remove::<Attachments>() {
        response.extensions_mut().insert(attachments);
    }
    response
}

fn with_trailers(mut status: Status, request: &MetadataMap) -> Status {
    *status.metadata_mut() = select(request, "trail");
    status
}

/// One order, while it is being obeyed.
struct Run {
    journal: Journal,
    order: Order,
    has_concluded: bool,
}

impl Run {
    fn start(journal: &Journal, order: Order) -> Self {
        tracing::debug!(tag = order.tag, "obeying");
        journal.record(&order.tag, |progress| progress.started += 1);
        if order.hoard {
            journal.hoard(&order.tag, order.payload.clone());
        }
        Self { journal: journal.clone(), order, has_concluded: false }
    }

    fn reply(&self, index: usize) -> Reply {
        let payload = match &self.order.reply_sizes[..] {
            [] => self.order.payload.clone(),
            sizes => payload(sizes[index % sizes.len()] as usize),
        };
        Reply { payload, ..Reply::default() }
    }

    fn replies(self) -> impl Stream<Item = Result<Reply, Status>> {
        stream::try_unfold((self, 0), |(mut run, index)| async move {
            if index >= run.order.reply_sizes.len().max(1) && run.order.then() != Then::Repeat {
                return run.conclude().await.map(|()| None);
            }
            run.journal.record(&run.order.tag, |progress| progress.replies += 1);
            Ok(Some((run.reply(index), (run, index + 1))))
        })
    }

    async fn conclude(&mut self) -> Result<(), Status> {
        match self.order.then() {
            Then::Finish | Then::Repeat => {}
            Then::Wait => self.journal.released(&self.order.tag).await,
            Then::Block => self.journal.block_until_released(&self.order.tag),
            // Unlike `panic!`, this prints nothing, so any panic in the output is a real one.
            Then::Panic => std::panic::resume_unwind(Box::new("a secret")),
        }
        self.has_concluded = true;
        self.order.failure.take().map_or(Ok(()), |failure| {
            Err(Status::with_details(Code::from(failure.code), failure.message, failure.details))
        })
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if !self.has_concluded {
            self.journal.record(&self.order.tag, |progress| progress.dropped += 1);
        }
    }
}
