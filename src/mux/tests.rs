//! A running multiplexer, and processes that do not keep to the rules.

use std::path::Path;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::codec::Raw;
use crate::connect::tunnel::ask;
use crate::connect::tunnel::control::{Ask, Tunnel};
use crate::link::shm::Duct;
use crate::units::Lane;
use crate::{Channel, LinkKind, Method, Multiplexer, Server, native};

static ECHO: Method = Method::from_static("/test.Bytes/Echo");

/// Starts a multiplexer, and a server and a client that use it.
async fn start(path: &Path) -> native::Client {
    let multiplexer = Multiplexer::builder(path).link(LinkKind::Tcp).bind("127.0.0.1:0").await;
    tokio::spawn(multiplexer.unwrap().serve());
    let echo = native::Service::new("test.Bytes").raw("Echo", |bytes| async { Ok(bytes) });
    let server = Server::builder().multiplexer(path).add_native_service(echo);
    let server = server.bind("127.0.0.1:0").await.unwrap();
    let channel = Channel::builder(server.local_addr()).multiplexer(path).connect_lazy();
    tokio::spawn(server.serve());
    let client = native::Client::new(channel);
    assert_echoes(&client).await;
    client
}

async fn assert_echoes(client: &native::Client) {
    let request = Bytes::from(vec![7; 50_000]);
    let reply = client.unary::<Raw, _, Bytes>(&ECHO, tonic::Request::new(request.clone())).await;
    assert!(*reply.unwrap().get_ref() == request);
}

#[tokio::test]
async fn a_process_that_writes_nonsense_into_its_rings_is_detached_and_harms_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mux");
    let client = start(&path).await;
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut duct = Duct::accept(ask(&path, Ask::Attach(())).await.unwrap().0).await.unwrap();
        while duct.answer_doorbell(std::task::Waker::noop()).is_ok() {
            duct.scribble(Lane::BOTH[random.usize(..2)], &mut random);
            assert_echoes(&client).await;
        }
    }
    while Multiplexer::stats_of(&path).await.unwrap().endpoints > 1 {}
    assert_eq!(Multiplexer::stats_of(&path).await.unwrap().sessions, 2);
}

#[tokio::test]
async fn requests_need_the_secret_of_a_duct_and_a_session_needs_a_ticket() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mux");
    let client = start(&path).await;
    let guess = Tunnel { secret: vec![0; 16], ticket: vec![0; 16], ..Tunnel::default() };
    assert!(ask(&path, Ask::Expect(guess.clone())).await.unwrap_err().contains("has detached"));

    let (socket, attached) = ask(&path, Ask::Attach(())).await.unwrap();
    let mut duct = Duct::accept(socket).await.unwrap();
    let own = Tunnel { secret: attached.token, handle: 9, ..guess };
    let (_expecting, invitation) = ask(&path, Ask::Expect(own.clone())).await.unwrap();
    let address = format!("127.0.0.1:{}", invitation.port);
    ask(&path, Ask::Open(Tunnel { address, ..own })).await.unwrap();
    let mut ending = None;
    while !duct.receive(Lane::Short, |label, _, _| ending = Some(label)).unwrap() {
        tokio::task::yield_now().await;
    }
    assert!(ending.is_some_and(|label| label.is_end && label.handle == 9));
    assert_echoes(&client).await;
}

#[tokio::test]
async fn a_request_in_another_protocol_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mux");
    let client = start(&path).await;
    let mut socket = UnixStream::connect(&path).await.unwrap();
    socket.write_all(b"GET ").await.unwrap();
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).await.unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("it speaks HTTP/1"));
    assert_echoes(&client).await;
}
