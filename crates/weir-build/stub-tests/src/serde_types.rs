//! A `SerdeService` of every shape, between tonic's stubs and the native ones.

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};
use weir_rpc::Server;

use self::stubs::{words_client, words_native, words_server};
use crate::{serve, serve_native};

#[allow(clippy::new_ret_no_self, clippy::wrong_self_convention)]
mod stubs {
    tonic::include_proto!("Words");
}

type Reply<T> = Result<Response<T>, Status>;

struct Speller;

#[tonic::async_trait]
impl words_server::Words for Speller {
    type InStream = BoxStream<'static, Result<char, Status>>;
    type MeasureStream = BoxStream<'static, Result<(String, usize), Status>>;

    async fn new(&self, _: Request<()>) -> Reply<Option<String>> {
        Ok(Response::new(Some("weir".into())))
    }

    async fn r#in(&self, request: Request<String>) -> Reply<Self::InStream> {
        let letters: Vec<_> = request.get_ref().chars().map(Ok).collect();
        Ok(Response::new(stream::iter(letters).boxed()))
    }

    async fn join_all(&self, request: Request<Streaming<char>>) -> Reply<String> {
        Ok(Response::new(request.into_inner().try_collect().await?))
    }

    async fn measure(&self, request: Request<Streaming<String>>) -> Reply<Self::MeasureStream> {
        Ok(Response::new(request.into_inner().map_ok(|word| (word.clone(), word.len())).boxed()))
    }
}

macro_rules! assert_every_shape_works {
    ($client:expr) => {
        assert_eq!($client.new_(()).await.unwrap().into_inner().unwrap(), "weir");
        let letters = $client.r#in("né".to_owned()).await.unwrap().into_inner();
        assert_eq!(letters.try_collect::<Vec<_>>().await.unwrap(), ['n', 'é']);
        assert_eq!($client.join_all(stream::iter(['n', 'é'])).await.unwrap().into_inner(), "né");
        let sizes = $client.measure(stream::iter(["né".to_owned()])).await.unwrap().into_inner();
        assert_eq!(sizes.try_collect::<Vec<_>>().await.unwrap(), [("né".to_owned(), 3)]);
    };
}

#[tokio::test]
async fn either_client_calls_either_server() {
    let tonic = Server::builder().add_service(words_server::WordsServer::new(Speller));
    for channel in [serve(tonic).await, serve_native(words_native::service(Speller)).await] {
        let native = words_native::WordsClient::new(channel.clone());
        assert_every_shape_works!(native);
        let mut tonic = words_client::WordsClient::new(channel);
        assert_every_shape_works!(tonic);
    }
}
