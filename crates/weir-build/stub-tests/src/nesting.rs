//! A serde value that is nested too deeply fails its own call, whichever end it comes from.

use bytes::Bytes;
use futures::stream;
use serde::{Deserialize, Serialize};
use tonic::{Code, Request, Response, Status, Streaming};
use weir_rpc::{Channel, LinkKind, Method, Server, ServerBuilder, native};

use self::stubs::{chains_client, chains_native, chains_server};

mod stubs {
    use super::Chain;

    tonic::include_proto!("Chains");
}

/// Each link is two levels: the struct and the `Some`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Chain(Option<Box<Chain>>);

const LONGEST: u32 = 127;
const ENDLESS: u32 = 30_000;

impl Chain {
    fn new(links: u32) -> Self {
        (0..links).fold(Self(None), |rest, _| Self(Some(rest.into())))
    }

    /// What a peer with no limit would send for `Chain::new(ENDLESS)`.
    fn endless_bytes() -> Bytes {
        [vec![1; ENDLESS as usize], vec![0]].concat().into()
    }

    fn links(&self) -> u32 {
        std::iter::successors(self.0.as_ref(), |link| link.0.as_ref()).count() as u32
    }
}

/// As any program must that makes such values, this drops them without recursing.
impl Drop for Chain {
    fn drop(&mut self) {
        while let Some(mut next) = self.0.take() {
            self.0 = next.0.take();
        }
    }
}

type Reply<T> = Result<Response<T>, Status>;

struct Smith;

#[tonic::async_trait]
impl chains_server::Chains for Smith {
    type MirrorStream = Streaming<Chain>;

    async fn measure(&self, request: Request<Chain>) -> Reply<u32> {
        Ok(Response::new(request.get_ref().links()))
    }

    async fn make(&self, request: Request<u32>) -> Reply<Chain> {
        Ok(Response::new(Chain::new(request.into_inner())))
    }

    async fn mirror(&self, request: Request<Streaming<Chain>>) -> Reply<Streaming<Chain>> {
        Ok(Response::new(request.into_inner()))
    }
}

/// Channels to the server over Weir's own protocol and over gRPC.
async fn channels(server: ServerBuilder) -> Vec<Channel> {
    let server = server.bind("127.0.0.1:0").await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());
    let connect = async |link| Channel::builder(address).link(link).connect().await;
    futures::future::try_join_all([LinkKind::Auto, LinkKind::Grpc].map(connect)).await.unwrap()
}

async fn channels_to_both_stubs() -> Vec<Channel> {
    let tonic = Server::builder().add_service(chains_server::ChainsServer::new(Smith));
    let native = Server::builder().add_native_service(chains_native::service(Smith));
    [channels(tonic).await, channels(native).await].concat()
}

#[track_caller]
fn assert_too_deep<T>(outcome: Result<T, Status>) {
    let status = outcome.err().expect("the call succeeded");
    assert_eq!(status.code(), Code::Internal, "{status:?}");
    assert!(status.message().contains("more than 256 levels deep"), "{status:?}");
}

#[tokio::test]
async fn a_server_refuses_a_request_that_is_too_deep_and_serves_the_next() {
    for channel in channels_to_both_stubs().await {
        let raw = native::Client::new(channel.clone());
        for path in ["/Chains/Measure", "/Chains/Mirror"] {
            assert_too_deep(raw.raw(&Method::new(path), Chain::endless_bytes()).await);
        }
        let client = chains_native::ChainsClient::new(channel);
        assert_eq!(client.measure(Chain::new(LONGEST)).await.unwrap().into_inner(), LONGEST);
    }
}

#[tokio::test]
async fn a_client_refuses_a_reply_that_is_too_deep() {
    let endless = async |_| Ok(Chain::endless_bytes());
    let service = native::Service::new("Chains").raw("Make", endless);
    for channel in channels(Server::builder().add_native_service(service)).await {
        assert_too_deep(chains_native::ChainsClient::new(channel.clone()).make(0).await);
        assert_too_deep(chains_client::ChainsClient::new(channel).make(0).await);
    }
}

#[tokio::test]
async fn neither_end_encodes_a_value_that_is_too_deep() {
    macro_rules! check {
        ($client:expr) => {
            assert_too_deep($client.measure(Chain::new(ENDLESS)).await);
            assert_too_deep($client.make(ENDLESS).await);
            let chains = stream::iter([Chain::new(ENDLESS)]);
            assert_too_deep(
                async { $client.mirror(chains).await?.get_mut().message().await }.await,
            );
            assert_eq!($client.make(LONGEST).await.unwrap().get_ref().links(), LONGEST);
        };
    }
    for channel in channels_to_both_stubs().await {
        check!(chains_native::ChainsClient::new(channel.clone()));
        check!(chains_client::ChainsClient::new(channel.clone()));
    }
}
