//! tarpc, with bincode over loopback TCP.

use bytes::Bytes;
use futures::StreamExt;
use tarpc::serde_transport::Transport;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::{client, context};
use tokio::net::TcpStream;
use tonic::Status;

use crate::bench::load::Caller;

/// Far more than any row has in flight, so that no queue of tarpc's holds a call back.
const QUEUE_LENGTH: usize = 1024;

/// `Bytes` is serialised in one copy, where `Vec<u8>` would go byte by byte.
#[tarpc::service]
trait Mirror {
    async fn reflect(payload: Bytes) -> Bytes;
}

#[derive(Clone)]
struct Service;

impl Mirror for Service {
    async fn reflect(self, _: context::Context, payload: Bytes) -> Bytes {
        payload
    }
}

pub(super) async fn serve(socket: TcpStream, spawns: bool) {
    let config = tarpc::server::Config { pending_response_buffer: QUEUE_LENGTH };
    let channel = BaseChannel::new(config, Transport::from((socket, Bincode::default())));
    let responses = channel.execute(Service.serve());
    if spawns {
        responses.for_each(|response| async { drop(tokio::spawn(response)) }).await;
    } else {
        responses.for_each_concurrent(None, |response| response).await;
    }
}

pub(super) fn client(socket: TcpStream) -> impl Caller {
    let mut config = client::Config::default();
    (config.max_in_flight_requests, config.pending_request_buffer) = (QUEUE_LENGTH, QUEUE_LENGTH);
    MirrorClient::new(config, Transport::from((socket, Bincode::default()))).spawn()
}

impl Caller for MirrorClient {
    async fn echo(&mut self, payload: Bytes) -> Result<Bytes, Status> {
        let reply = self.reflect(context::current(), payload).await;
        reply.map_err(|error| Status::unknown(error.to_string()))
    }
}
