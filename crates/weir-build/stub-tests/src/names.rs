//! Methods whose names mean something to Rust or to the stubs, in a file with no package.

use tonic::{Request, Response, Status};
use weir_rpc::Server;

use self::proto::{Streaming, awkward_client, awkward_native, awkward_server};
use crate::{serve, serve_native};

#[allow(clippy::new_ret_no_self, clippy::wrong_self_convention)]
mod proto {
    tonic::include_proto!("_");
}

/// Answers each call with the name of its handler.
struct Named;

macro_rules! implement {
    ($($handler:ident),*) => {
        #[tonic::async_trait]
        impl awkward_server::Awkward for Named {
            $(async fn $handler(&self, _: Request<Streaming>) -> Result<Response<Streaming>, Status> {
                Ok(Response::new(Streaming { text: stringify!($handler).into() }))
            })*
        }
    };
}
implement!(new, clone, max_decoding_message_size, r#type, self_, lower_case, old);

macro_rules! call_each {
    ($client:ty, $receiver:expr) => {
        call_each!($client, $receiver; new_, clone, max_decoding_message_size_, r#type, self_, lower_case, old)
    };
    ($client:ty, $receiver:expr; $($method:ident),*) => {
        [$(<$client>::$method($receiver, Streaming::default()).await.unwrap().into_inner().text),*]
    };
}

#[tokio::test]
#[expect(deprecated)]
async fn every_name_reaches_its_own_handler() {
    let handlers =
        ["new", "clone", "max_decoding_message_size", "r#type", "self_", "lower_case", "old"];
    let tonic = Server::builder().add_service(awkward_server::AwkwardServer::new(Named));
    for channel in [serve(tonic).await, serve_native(awkward_native::service(Named)).await] {
        let native = awkward_native::AwkwardClient::new(channel.clone());
        assert_eq!(call_each!(awkward_native::AwkwardClient, &native), handlers);
        let mut tonic = awkward_client::AwkwardClient::new(channel);
        assert_eq!(call_each!(awkward_client::AwkwardClient<_>, &mut tonic), handlers);
    }
}
