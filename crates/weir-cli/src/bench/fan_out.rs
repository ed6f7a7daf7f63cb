//! Several calls that one task joins. The load times and counts each round of them as one call.

use bytes::Bytes;
use futures::future::join_all;
use tonic::Status;

use super::load::{Caller, Padded};

#[derive(Clone)]
pub(crate) struct FanOut<C>(Vec<Padded<C>>);

impl<C: Caller> FanOut<C> {
    pub(crate) fn new(caller: C, calls: usize) -> Self {
        Self(vec![Padded(caller); calls])
    }
}

impl<C: Caller> Caller for FanOut<C> {
    async fn echo(&mut self, payload: Bytes) -> Result<Bytes, Status> {
        let calls = self.0.iter_mut().map(|Padded(caller)| caller.echo(payload.clone()));
        let mut replies = join_all(calls).await.into_iter();
        // The load compares the reply that it is given, so only the others are compared here.
        let first = replies.next().expect("a round has a call")?;
        for reply in replies {
            if reply? != payload {
                return Err(Status::data_loss("a reply differs from its request"));
            }
        }
        Ok(first)
    }
}
