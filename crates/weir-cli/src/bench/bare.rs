//! The bare call: one field of bytes, with no deadline and no metadata.

use bytes::Bytes;
use tonic::Status;

use super::load::Caller;
use super::stub::Stub;
use crate::echo::proto::Payload;

/// The method to call.
#[derive(Clone, Copy)]
pub(crate) enum Handler {
    Echo,
    EchoLater,
    EchoBulk,
}

#[derive(Clone)]
pub(crate) struct Bare<S>(pub(crate) S, pub(crate) Handler);

impl<S: Stub> Caller for Bare<S> {
    async fn echo(&mut self, data: Bytes) -> Result<Bytes, Status> {
        let reply = match self {
            Self(stub, Handler::Echo) => stub.echo(Payload { data }).await,
            Self(stub, Handler::EchoLater) => stub.echo_later(Payload { data }).await,
            Self(stub, Handler::EchoBulk) => stub.echo_bulk(Payload { data }).await,
        };
        Ok(reply?.into_inner().data)
    }

    fn for_bulk(self) -> Self {
        Self(self.0, Handler::EchoBulk)
    }
}
