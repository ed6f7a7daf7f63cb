//! The user's options shape the native stubs as they do tonic's.

use std::sync::Arc;

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::{Code, Request, Response, Status, Streaming};
use weir_rpc::{Channel, Server};

use crate::shapes::Blob;
use crate::{serve, serve_native, shapes};

mod arc_self {
    tonic::include_proto!("arc_self/shapes");
}
mod defaults {
    tonic::include_proto!("defaults/shapes");
}
mod client_only {
    tonic::include_proto!("client_only/shapes");
}
mod server_only {
    tonic::include_proto!("server_only/shapes");
}

type Reply<T> = Result<Response<T>, Status>;

struct Mirror;

/// The traits differ only in how they take `self`.
macro_rules! implement_echo {
    ($stubs:ident, $receiver:ty) => {
        #[tonic::async_trait]
        impl $stubs::echo_server::Echo for Mirror {
            type DownStream = stream::Iter<std::array::IntoIter<Result<Blob, Status>, 1>>;
            type BothStream = Streaming<Blob>;

            async fn one(self: $receiver, request: Request<Blob>) -> Reply<Blob> {
                Ok(Response::new(request.into_inner()))
            }

            async fn down(self: $receiver, request: Request<Blob>) -> Reply<Self::DownStream> {
                Ok(Response::new(stream::iter([Ok(request.into_inner())])))
            }

            async fn up(self: $receiver, request: Request<Streaming<Blob>>) -> Reply<Blob> {
                Ok(Response::new(request.into_inner().message().await?.unwrap()))
            }

            async fn both(
                self: $receiver,
                request: Request<Streaming<Blob>>,
            ) -> Reply<Self::BothStream> {
                Ok(Response::new(request.into_inner()))
            }
        }
    };
}
implement_echo!(shapes, &Self);
implement_echo!(server_only, &Self);
implement_echo!(arc_self, Arc<Self>);

#[tonic::async_trait]
impl defaults::echo_server::Echo for Mirror {
    async fn one(&self, request: Request<Blob>) -> Reply<Blob> {
        Ok(Response::new(request.into_inner()))
    }
}

fn blob() -> Blob {
    Blob { data: Bytes::from_static(b"\0weir") }
}

async fn assert_every_shape_echoes(channel: Channel) {
    let client = client_only::echo_native::EchoClient::new(channel.clone());
    assert_eq!(client.one(blob()).await.unwrap().into_inner(), blob());
    assert_eq!(client.up(stream::iter([blob()])).await.unwrap().into_inner(), blob());
    for replies in [client.down(blob()).await, client.both(stream::iter([blob()])).await] {
        assert_eq!(replies.unwrap().into_inner().try_collect::<Vec<_>>().await.unwrap(), [blob()]);
    }
    let mut client = client_only::echo_client::EchoClient::new(channel);
    assert_eq!(client.one(blob()).await.unwrap().into_inner(), blob());
}

#[test]
fn messages_keep_bytes_fields_and_added_attributes() {
    assert!(Blob { data: Bytes::new() } < blob());
}

#[tokio::test]
async fn a_client_only_build_calls_both_kinds_of_server() {
    assert_every_shape_echoes(serve_native(shapes::echo_native::service(Mirror)).await).await;
    let tonic = Server::builder().add_service(shapes::echo_server::EchoServer::new(Mirror));
    assert_every_shape_echoes(serve(tonic).await).await;
}

#[tokio::test]
async fn a_server_only_build_serves() {
    assert_every_shape_echoes(serve_native(server_only::echo_native::service(Mirror)).await).await;
}

#[tokio::test]
async fn handlers_can_take_an_arc() {
    let service = arc_self::echo_native::service_from_arc(Arc::new(Mirror));
    assert_every_shape_echoes(serve_native(service).await).await;
}

#[tokio::test]
async fn default_stubs_answer_unimplemented() {
    let channel = serve_native(defaults::echo_native::service(Mirror)).await;
    let client = defaults::echo_native::EchoClient::new(channel);
    assert_eq!(client.one(blob()).await.unwrap().into_inner(), blob());
    assert_eq!(client.down(blob()).await.unwrap_err().code(), Code::Unimplemented);
    assert_eq!(client.up(stream::iter([blob()])).await.unwrap_err().code(), Code::Unimplemented);
}

#[test]
fn descriptors_are_written_with_their_imports() {
    let names = |bytes: &[u8]| -> Vec<_> {
        let files = FileDescriptorSet::decode(bytes).unwrap().file;
        files.into_iter().filter_map(|file| file.name).collect()
    };
    assert_eq!(names(tonic::include_file_descriptor_set!("shapes \"é\"")), ["shapes.proto"]);
    let bank = names(tonic::include_file_descriptor_set!("bank"));
    for name in ["acme/bank.proto", "acme/money.proto", "google/protobuf/empty.proto"] {
        assert!(bank.iter().any(|file| file == name), "{bank:?}");
    }
}
