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
use super::method::Method;
use super::native::call::call_with_one;
use super::native::messages::MessageLimits;
use super::native::reply::{ReplyStream, Streamed};
use super::prefix::prefix;
use super::servers::Servers;
use super::{metadata, status};
use crate::connect::LocalEndpoint;
use crate::stats::{Assembly, Part, Stats};

pub(super) const SERVICE_NAME: &str = "weir.Statistics";
static GET: Method = Method::from_static("/weir.Statistics/Get");
/// Snapshots that slow readers may hold at once.
const MAX_READERS: usize = 16;
/// Several times a row in which every bucket has been hit.
const MAX_PART_BYTES: usize = 256 << 10;

/// Answers with a snapshot. Like any service, it is behind the layers that may guard a server.
#[derive(Clone)]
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
            return Err(status::unimplemented(path));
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

    fn duplicate(&self) -> Arc<dyn GrpcService> {
        Arc::new(self.clone())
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
            let message = part.encode_to_vec();
            Frame::data([&prefix(false, message.len()), &message[..]].concat().into())
        });
        Poll::Ready(message.or_else(|| self.trailers.take().map(Frame::trailers)).map(Ok))
    }
}

/// Fetches a server's statistics.
pub(super) async fn fetch(servers: &Servers, request: Request<()>) -> Result<Stats, Status> {
    let limits = MessageLimits { decoding: MAX_PART_BYTES, ..MessageLimits::default() };
    let fetching = async {
        let calling = call_with_one::<Prost, Streamed<Prost>, (), ReplyStream<Part>>(
            (servers, limits),
            &GET,
            request,
        );
        let (mut parts, mut assembly) = (calling.await?.into_inner(), Assembly::default());
        while let Some(part) = parts.message().await? {
            let malformed = |cause| Status::internal(format!("the snapshot is malformed: {cause}"));
            assembly.add(part).map_err(malformed)?;
        }
        Ok(assembly.stats)
    };
    fetching.await.map_err(|status: Status| match status.code() {
        Code::Unimplemented => Status::unimplemented("the server does not expose its statistics"),
        _ => status,
    })
}
