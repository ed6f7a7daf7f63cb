//! The echo service's generated clients behind one trait, so that each load is written once.

use futures::Stream;
use tonic::{Request, Response, Status};

use crate::echo::proto::{DownloadRequest, Payload, Received, Record};

/// The future of a call.
pub(crate) trait Call<T>: Future<Output = Result<Response<T>, Status>> + Send {}

impl<T, F: Future<Output = Result<Response<T>, Status>> + Send> Call<T> for F {}

/// The messages of a client's stream.
pub(crate) trait Requests: Stream<Item = Payload> + Send + 'static {}

impl<S: Stream<Item = Payload> + Send + 'static> Requests for S {}

/// Each method returns the generated client's own future.
pub(crate) trait Stub: Clone + Send + 'static {
    type Replies: Stream<Item = Result<Payload, Status>> + Send + Unpin;

    fn echo(&mut self, request: Payload) -> impl Call<Payload>;
    fn echo_later(&mut self, request: Payload) -> impl Call<Payload>;
    fn echo_bulk(&mut self, request: Payload) -> impl Call<Payload>;
    fn echo_record(&mut self, request: Request<Record>) -> impl Call<Record>;
    fn echo_each(&mut self, requests: impl Requests) -> impl Call<Self::Replies>;
    fn download(&mut self, request: DownloadRequest) -> impl Call<Self::Replies>;
    fn upload(&mut self, requests: impl Requests) -> impl Call<Received>;
}

/// Implements [`Stub`] for a generated client, given the type of its streams of replies.
macro_rules! impl_stub {
    ($client:ty, $replies:ident) => {
        const _: () = {
            use $crate::bench::stub::{Call, Requests, Stub};
            use $crate::echo::proto::{DownloadRequest, Payload, Received, Record};

            impl Stub for $client {
                type Replies = $replies<Payload>;

                fn echo(&mut self, request: Payload) -> impl Call<Payload> {
                    Self::echo(self, request)
                }

                fn echo_later(&mut self, request: Payload) -> impl Call<Payload> {
                    Self::echo_later(self, request)
                }

                fn echo_bulk(&mut self, request: Payload) -> impl Call<Payload> {
                    Self::echo_bulk(self, request)
                }

                fn echo_record(&mut self, request: tonic::Request<Record>) -> impl Call<Record> {
                    Self::echo_record(self, request)
                }

                fn echo_each(&mut self, requests: impl Requests) -> impl Call<Self::Replies> {
                    Self::echo_each(self, requests)
                }

                fn download(&mut self, request: DownloadRequest) -> impl Call<Self::Replies> {
                    Self::download(self, request)
                }

                fn upload(&mut self, requests: impl Requests) -> impl Call<Received> {
                    Self::upload(self, requests)
                }
            }
        };
    };
}
pub(crate) use impl_stub;
