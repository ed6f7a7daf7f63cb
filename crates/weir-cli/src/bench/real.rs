//! The real call: a message of several fields, with a deadline, a token and a request id.

use std::time::Duration;

use bytes::Bytes;
use tonic::metadata::AsciiMetadataValue;
use tonic::{Request, Status};

use super::load::Caller;
use super::stub::Stub;
use crate::echo::proto::{Operation, Record};
use crate::echo::record::AUTHORIZATION;

/// The payload's size, unless another is asked for.
pub(crate) const DEFAULT_SIZE: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(10);
const KEY: &str = "accounts/4711/profile";
const VERSION: u32 = 1042;

pub(crate) struct Real<S> {
    stub: S,
    token: AsciiMetadataValue,
    last_id: u64,
}

impl<S> Real<S> {
    pub(crate) fn new(stub: S) -> Self {
        let token = AUTHORIZATION.parse().expect("the token is ASCII");
        Self { stub, token, last_id: fastrand::u64(..) }
    }
}

/// Each task gets ids of its own, and its own token, since cloning one writes its reference count.
impl<S: Clone> Clone for Real<S> {
    fn clone(&self) -> Self {
        Self::new(self.stub.clone())
    }
}

impl<S: Stub> Caller for Real<S> {
    async fn echo(&mut self, data: Bytes) -> Result<Bytes, Status> {
        self.last_id = self.last_id.wrapping_add(1);
        let (id, operation) = (self.last_id, Operation::Put.into());
        let record = Record { id, key: KEY.into(), operation, version: VERSION, data };
        let mut request = Request::new(record);
        request.set_timeout(TIMEOUT);
        request.metadata_mut().insert("authorization", self.token.clone());
        request.metadata_mut().insert("x-request-id", id.into());

        let reply = self.stub.echo_record(request).await?.into_inner();
        if (reply.id, &*reply.key, reply.operation, reply.version) != (id, KEY, operation, VERSION)
        {
            return Err(Status::data_loss("a reply's fields differ from its request's"));
        }
        Ok(reply.data)
    }
}
