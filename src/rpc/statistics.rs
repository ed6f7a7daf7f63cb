//! The service that shows a server's statistics to its clients, and the call to it.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http_body::Frame;
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::body::Body;
use tonic::{Code, Request, Status};

use super::codec::Prost;
use super::grpc::GrpcService;
use super::grpc::prefix::put_prefixed;
use super::{metadata, native, router};
use crate::protocol::Label;
use crate::stats::{Assembly, Part};
use crate::{Channel, LocalEndpoint, Method, Stats};

pub(super) const SERVICE_NAME: &str = "weir.Statistics";
static GET: Method = Method::from_static("/weir.Statistics/Get");
/// Snapshots that slow readers may hold at once.
const MAX_READERS: usize = 16;
/// Several times a row in which every bucket has been hit.
const MAX_PART_BYTES: usize = 256 << 10;

/// Not a native service, because those bypass the layers that may guard a server.
pub(super) struct Statistics {
    endpoint: LocalEndpoint,
    readers: Arc<Semaphore>,
}

impl Statistics {
    pub(super) fn new(endpoint: LocalEndpoint) -> Self {
        Self { endpoint, readers: Arc::new(Semaphore::new(MAX_READERS)) }
    }

    fn answer(&self, path: &str) -> Result<http::Response<Body>, Status> {
        if path != GET.path() {
            return Err(router::unimplemented(path));
        }
        let _reader = self.readers.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!(
                "{MAX_READERS} callers are reading statistics already"
            ))
        })?;
        let parts = self.endpoint.stats().to_parts().into_iter();
        let trailers = Some(metadata::success_trailers());
        let mut response = http::Response::new(Body::new(Snapshot { parts, trailers, _reader }));
        response.headers_mut().insert(CONTENT_TYPE, metadata::GRPC_CONTENT_TYPE);
        Ok(response)
    }
}

impl GrpcService for Statistics {
    fn call(&self, request: http::Request<Body>) -> BoxFuture<'static, http::Response<Body>> {
        Box::pin(std::future::ready(
            self.answer(request.uri().path()).unwrap_or_else(Status::into_http),
        ))
    }
}

struct Snapshot {
    parts: std::vec::IntoIter<Part>,
    trailers: Option<http::HeaderMap>,
    _reader: OwnedSemaphorePermit,
}

impl http_body::Body for Snapshot {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let message = self.parts.next().map(|part| {
            let (message, mut bytes) = (part.encode_to_vec(), Vec::new());
            put_prefixed(&mut bytes, Label::MESSAGE, message.len(), &message);
            Frame::data(bytes.into())
        });
        Poll::Ready(message.or_else(|| self.trailers.take().map(Frame::trailers)).map(Ok))
    }
}

impl Channel {
    /// Fetches the statistics of the server's endpoint, which it must
    /// [expose](crate::ServerBuilder::expose_stats). The request gives the call its metadata and its
    /// timeout. Of several servers, any one answers.
    ///
    /// Paths and addresses in the result are the server's own text.
    pub async fn server_stats(&self, request: Request<()>) -> Result<Stats, Status> {
        let client = native::Client::new(self.clone()).max_decoding_message_size(MAX_PART_BYTES);
        let fetching = async {
            let mut parts =
                client.server_streaming::<Prost, (), Part>(&GET, request).await?.into_inner();
            let mut assembly = Assembly::default();
            while let Some(part) = parts.message().await? {
                let malformed =
                    |cause| Status::internal(format!("the snapshot is malformed: {cause}"));
                assembly.add(part).map_err(malformed)?;
            }
            Ok(assembly.stats)
        };
        fetching.await.map_err(|status: Status| match status.code() {
            Code::Unimplemented => {
                Status::unimplemented("the server does not expose its statistics")
            }
            _ => status,
        })
    }
}
