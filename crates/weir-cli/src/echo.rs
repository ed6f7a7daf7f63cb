//! The echo service.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tonic::{Request, Response, Status};

use self::proto::{Payload, Usage, UsageRequest};

#[allow(unreachable_pub)]
pub(crate) mod proto {
    tonic::include_proto!("weir.echo");
}

pub(crate) const MAX_PAYLOAD_BYTES: usize = 256 << 20;
/// With room for protobuf's tag and length.
pub(crate) const MAX_MESSAGE_BYTES: usize = MAX_PAYLOAD_BYTES + 16;

pub(crate) fn process_cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

pub(crate) async fn later<T>(reply: T) -> Result<T, Status> {
    tokio::task::yield_now().await;
    Ok(reply)
}

#[derive(Debug)]
pub(crate) struct Echo;

#[tonic::async_trait]
impl proto::native_server::Native for Echo {
    async fn echo(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        Ok(Response::new(request.into_inner()))
    }

    async fn echo_later(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        later(Response::new(request.into_inner())).await
    }
}

#[tonic::async_trait]
impl proto::tonic_server::Tonic for Echo {
    async fn echo(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        Ok(Response::new(request.into_inner()))
    }

    async fn echo_later(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        later(Response::new(request.into_inner())).await
    }

    async fn get_usage(&self, _: Request<UsageRequest>) -> Result<Response<Usage>, Status> {
        Ok(Response::new(Usage { cpu_nanos: process_cpu_time().as_nanos() as u64 }))
    }
}
