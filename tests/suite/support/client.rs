//! One interface to the puppet, over each way of calling it.

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use prost::Message;
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::{IntoRequest, IntoStreamingRequest, Request, Response, Status, Streaming};
use tower::util::BoxCloneSyncService;
use weir_rpc::codec::{Prost, Raw};
use weir_rpc::native::{self, ReplyStream};
use weir_rpc::{Channel, Method};
use weir_tests::Path;
use weir_tests::pb::{Order, Reply, puppet_client, puppet_native};

use super::{MIB, assert_payload, echo};

/// Bytes in, the same bytes out. Every server process has it.
pub(crate) static ECHO: Method = Method::from_static("/suite.Bytes/Echo");
static UNARY: Method = Method::from_static("/suite.Puppet/Unary");
static DOWNLOAD: Method = Method::from_static("/suite.Puppet/Download");
static UPLOAD: Method = Method::from_static("/suite.Puppet/Upload");
static EXCHANGE: Method = Method::from_static("/suite.Puppet/Exchange");

/// Weir's channel, or tonic's own.
type Transport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;
type Call<T> = BoxFuture<'static, Result<Response<T>, Status>>;

#[derive(Clone)]
enum Route {
    Tonic(Transport),
    Native(Channel),
    Raw(Channel),
}

enum Stubs {
    Tonic(puppet_client::PuppetClient<Transport>),
    Native(puppet_native::PuppetClient),
    Raw(native::Client),
}

#[derive(Clone)]
pub(crate) struct Client {
    /// Differs among the clients of one server, so it serves as a tag.
    pub(crate) name: String,
    /// The largest reply that it takes.
    pub(crate) limit: usize,
    route: Route,
}

fn encode(order: Order) -> Bytes {
    order.encode_to_vec().into()
}

fn decode(bytes: Bytes) -> Reply {
    Reply::decode(bytes).unwrap()
}

impl Client {
    pub(crate) fn new(path: Path, channel: Channel) -> Self {
        let route = match path {
            Path::Tonic => Route::Tonic(Transport::new(channel)),
            Path::Native => Route::Native(channel),
            Path::Raw => Route::Raw(channel),
        };
        Self { name: format!("{path:?}"), limit: 4 * MIB, route }
    }

    /// A client of each path.
    pub(crate) fn all(channel: &Channel) -> [Self; 3] {
        Path::ALL.map(|path| Self::new(path, channel.clone()))
    }

    #[cfg(feature = "stock-tonic")]
    pub(crate) fn stock(channel: tonic::transport::Channel) -> Self {
        let channel = tower::ServiceExt::map_err(channel, |error| Status::from_error(error.into()));
        Self { name: "Stock".into(), limit: 4 * MIB, route: Route::Tonic(Transport::new(channel)) }
    }

    /// tonic's client as it is, if this is one.
    pub(crate) fn as_tonic(&self) -> Option<puppet_client::PuppetClient<Transport>> {
        if let Stubs::Tonic(stubs) = self.stubs() { Some(stubs) } else { None }
    }

    fn stubs(&self) -> Stubs {
        let limit = self.limit;
        match self.route.clone() {
            Route::Tonic(it) => {
                Stubs::Tonic(puppet_client::PuppetClient::new(it).max_decoding_message_size(limit))
            }
            Route::Native(it) => {
                Stubs::Native(puppet_native::PuppetClient::new(it).max_decoding_message_size(limit))
            }
            Route::Raw(it) => Stubs::Raw(native::Client::new(it).max_decoding_message_size(limit)),
        }
    }

    /// Checks that a payload of this size goes there and back.
    pub(crate) async fn assert_echoes(&self, size: usize) {
        assert_payload(&self.unary(echo(size)).await.unwrap().into_inner().payload, size);
    }

    pub(crate) fn unary(&self, request: impl IntoRequest<Order>) -> Call<Reply> {
        let request = request.into_request();
        match self.stubs() {
            Stubs::Tonic(mut stubs) => async move { stubs.unary(request).await }.boxed(),
            Stubs::Native(stubs) => async move { stubs.unary(request).await }.boxed(),
            Stubs::Raw(client) => Box::pin(async move {
                Ok(client.unary::<Raw, _, _>(&UNARY, request.map(encode)).await?.map(decode))
            }),
        }
    }

    pub(crate) fn download(&self, request: impl IntoRequest<Order>) -> Call<Replies> {
        let (stubs, request) = (self.stubs(), request.into_request());
        Box::pin(async move {
            Ok(match stubs {
                Stubs::Tonic(mut stubs) => stubs.download(request).await?.map(Replies::tonic),
                Stubs::Native(stubs) => stubs.download(request).await?.map(Replies::Native),
                Stubs::Raw(client) => {
                    let call = client.server_streaming::<Raw, _, _>(&DOWNLOAD, request.map(encode));
                    call.await?.map(Replies::Raw)
                }
            })
        })
    }

    pub(crate) fn upload(
        &self,
        request: impl IntoStreamingRequest<Message = Order>,
    ) -> Call<Reply> {
        self.upload_boxed(request.into_streaming_request().map(Orders::new))
    }

    fn upload_boxed(&self, request: Request<Orders>) -> Call<Reply> {
        match self.stubs() {
            Stubs::Tonic(mut stubs) => async move { stubs.upload(request).await }.boxed(),
            Stubs::Native(stubs) => async move { stubs.upload(request).await }.boxed(),
            Stubs::Raw(client) => {
                let request = request.map(|orders| orders.map(encode));
                Box::pin(async move {
                    Ok(client.client_streaming::<Raw, _, _>(&UPLOAD, request).await?.map(decode))
                })
            }
        }
    }

    pub(crate) fn exchange(
        &self,
        request: impl IntoStreamingRequest<Message = Order>,
    ) -> Call<Replies> {
        self.exchange_boxed(request.into_streaming_request().map(Orders::new))
    }

    fn exchange_boxed(&self, request: Request<Orders>) -> Call<Replies> {
        let stubs = self.stubs();
        Box::pin(async move {
            Ok(match stubs {
                Stubs::Tonic(mut stubs) => stubs.exchange(request).await?.map(Replies::tonic),
                Stubs::Native(stubs) => stubs.exchange(request).await?.map(Replies::Native),
                Stubs::Raw(client) => {
                    let request = request.map(|orders| orders.map(encode));
                    client.streaming::<Raw, _, _>(&EXCHANGE, request).await?.map(Replies::Raw)
                }
            })
        })
    }

    /// Calls a method that has no stub, with an empty message.
    pub(crate) async fn call_by_path(&self, path: &'static str) -> Result<(), Status> {
        let method = Method::new(path);
        match self.route.clone() {
            Route::Tonic(transport) => {
                let mut client = tonic::client::Grpc::new(transport);
                client.ready().await?;
                let codec = tonic_prost::ProstCodec::<(), ()>::default();
                client.unary(Request::new(()), path.parse().unwrap(), codec).await.map(drop)
            }
            Route::Native(channel) => {
                let client = native::Client::new(channel);
                client.unary::<Prost, (), ()>(&method, Request::new(())).await.map(drop)
            }
            Route::Raw(channel) => {
                native::Client::new(channel).raw(&method, Bytes::new()).await.map(drop)
            }
        }
    }
}

/// A boxed stream. As a bare trait object it would keep rustc from proving a call `Send`.
struct Orders(futures::stream::BoxStream<'static, Order>);

impl Orders {
    fn new(orders: impl futures::Stream<Item = Order> + Send + 'static) -> Self {
        Self(orders.boxed())
    }
}

impl futures::Stream for Orders {
    type Item = Order;

    fn poll_next(
        mut self: std::pin::Pin<&mut Self>,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Order>> {
        self.0.poll_next_unpin(cx)
    }
}

pub(crate) enum Replies {
    Tonic(Box<Streaming<Reply>>),
    Native(ReplyStream<Reply>),
    Raw(ReplyStream<Bytes>),
}

impl Replies {
    fn tonic(stream: Streaming<Reply>) -> Self {
        Self::Tonic(Box::new(stream))
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Reply>, Status> {
        match self {
            Self::Tonic(stream) => stream.message().await,
            Self::Native(stream) => stream.message().await,
            Self::Raw(stream) => Ok(stream.message().await?.map(decode)),
        }
    }

    /// Skips the remaining messages.
    pub(crate) async fn trailers(&mut self) -> Result<MetadataMap, Status> {
        let trailers = match self {
            Self::Tonic(stream) => stream.trailers().await,
            Self::Native(stream) => stream.trailers().await,
            Self::Raw(stream) => stream.trailers().await,
        };
        trailers.map(Option::unwrap_or_default)
    }

    pub(crate) async fn assert_next(&mut self, size: usize) {
        assert_payload(&self.next().await.unwrap().expect("the stream ended early").payload, size);
    }

    /// Checks that these payloads come, and then a clean end.
    pub(crate) async fn assert_rest(&mut self, sizes: &[usize]) {
        for &size in sizes {
            self.assert_next(size).await;
        }
        assert!(self.next().await.unwrap().is_none(), "the stream has too many messages");
    }
}
