//! Clients and servers that do not speak Weir, or not this version.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use weir_rpc::{Channel, ErrorKind, LinkKind};
use weir_tests::control::Settings;

use crate::support::wire::{Answer, handshake, hello, read_handshake, send};
use crate::support::*;

on_every_link![
    clients_of_other_protocols_are_told_what_the_port_is,
    a_bad_hello_is_refused_with_the_reason,
    silent_sockets_hold_up_nobody,
    a_server_of_another_protocol_or_version_is_named,
];

once![a_silent_socket_is_closed_in_the_end, a_socket_may_be_refused_a_few_links_and_no_more];

async fn without_grpc(link: LinkKind) -> ServerProcess {
    ServerProcess::with(link, Settings { accept_grpc: false, ..Settings::default() }).await
}

async fn read_to_end(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).await.unwrap();
    String::from_utf8_lossy(&bytes).into()
}

async fn clients_of_other_protocols_are_told_what_the_port_is(link: LinkKind) {
    let server = without_grpc(link).await;
    let bystander = Bystander::join(&server).await;
    for (bytes, logged) in [
        (&b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"[..], "speaks HTTP/1"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "speaks HTTP/2"),
        (b"\x16\x03\x01\x02\x00\x01", "speaks TLS"),
        (&weir_tests::payload(10 * KIB), "it began with"),
    ] {
        let answer = read_to_end(send(server.address(), bytes).await).await;
        assert_mentions(answer, &["This port speaks Weir"]);
        server.until_logged(&["WARN", "not a Weir endpoint", logged]).await;
    }
    bystander.assert_unharmed(&server).await;
}

async fn a_bad_hello_is_refused_with_the_reason(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let bystander = Bystander::join(&server).await;
    for (bytes, reason) in [
        (handshake(1, &[]), "versions 1 to 1, and this end 2 to 2"),
        (handshake(2, &[0xff; 20]), "malformed"),
        (handshake(2, &[0; 5000]), "5000 bytes long"),
        (hello("pigeon", &[]), "unknown link"),
        (hello("auto", &[]), "uses no multiplexer"),
    ] {
        let answer: Answer = read_handshake(&mut send(server.address(), &bytes).await).await;
        assert_mentions(answer.refusal, &[reason]);
        server.until_logged(&["WARN", reason]).await;
    }
    let answer: Answer =
        read_handshake(&mut send(server.address(), &hello("", &[7; 16])).await).await;
    assert_mentions(answer.refusal, &["matches no connection"]);

    // It names no queue pairs on rdma, and on the others it leaves once it has been answered.
    let mut socket = send(server.address(), &hello(link.name(), &[])).await;
    let answer: Answer = read_handshake(&mut socket).await;
    assert_eq!(answer.refusal.contains("malformed"), link == LinkKind::Rdma, "{answer:?}");
    drop(socket);
    bystander.assert_unharmed(&server).await;
}

async fn silent_sockets_hold_up_nobody(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let mut silent = Vec::new();
    for said in [&b""[..], b"WE", b"WEIR\x02\x02\x09\0"].repeat(20) {
        silent.push(send(server.address(), said).await);
    }
    Bystander::join(&server).await.assert_unharmed(&server).await;
}

async fn a_socket_may_be_refused_a_few_links_and_no_more() {
    let server = ServerProcess::start(LinkKind::Tcp).await;
    let hellos = |refused| [hello("pigeon", &[]).repeat(refused), hello("tcp", &[])].concat();
    let mut socket = send(server.address(), &hellos(3)).await;
    for is_refused in [true, true, true, false] {
        assert_eq!(!read_handshake::<Answer>(&mut socket).await.refusal.is_empty(), is_refused);
    }
    let _socket = send(server.address(), &hellos(8)).await;
    server.until_logged(&["WARN", "refused 8 times on one socket"]).await;
}

async fn a_silent_socket_is_closed_in_the_end() {
    let server = ServerProcess::start(LinkKind::Tcp).await;
    assert_eq!(read_to_end(send(server.address(), b"").await).await, "");
    server.until_logged(&["WARN", "said nothing"]).await;
}

async fn a_server_of_another_protocol_or_version_is_named(link: LinkKind) {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = listener.local_addr().unwrap();
    let builder = Channel::builder(address).link(link);
    for (answer, kind, cause) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], ErrorKind::Refused, "speaks HTTP/1"),
        (b"SSH-2.0-OpenSSH\r\n", ErrorKind::Refused, "began with \"SSH-\""),
        (&handshake(1, &[]), ErrorKind::Refused, "versions 1 to 1, and this end 2 to 2"),
        (&handshake(2, &[0xff; 20]), ErrorKind::Refused, "malformed"),
        (b"", ErrorKind::Unreachable, "closed the socket during the handshake"),
    ] {
        let server = async {
            let (mut socket, _) = listener.accept().await.unwrap();
            socket.write_all(answer).await.unwrap();
            socket.shutdown().await.unwrap();
            socket
        };
        let (outcome, _socket) = tokio::join!(builder.connect(), server);
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert_mentions(error, &[&address.to_string(), cause]);
    }
}

#[cfg(feature = "stock-tonic")]
mod stock_tonic {
    use tonic::transport::server::TcpIncoming;
    use tonic::transport::{Endpoint, Server};
    use weir_tests::Puppet;

    use super::*;

    once![its_client_fails_and_harms_nobody, its_server_is_named, a_port_that_takes_grpc_says_so];

    async fn a_port_that_takes_grpc_says_so() {
        for (link, text) in
            [(None, "speaks Weir, and gRPC over HTTP/2"), (Some("grpc"), "speaks gRPC over HTTP/2")]
        {
            let settings = Settings { link: link.map(Into::into), ..Settings::default() };
            let server = ServerProcess::with(LinkKind::Tcp, settings).await;
            let socket = send(server.address(), b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n").await;
            assert_mentions(read_to_end(socket).await, &["400 Bad Request", text, "not HTTP/1"]);
        }
    }

    async fn its_client_fails_and_harms_nobody() {
        let server = without_grpc(LinkKind::Tcp).await;
        let bystander = Bystander::join(&server).await;
        let endpoint = Endpoint::from_shared(format!("http://{}", server.address())).unwrap();
        assert!(Client::stock(endpoint.connect_lazy()).unary(echo(8)).await.is_err());
        server.until_logged(&["WARN", "as stock gRPC does"]).await;
        bystander.assert_unharmed(&server).await;
    }

    async fn its_server_is_named() {
        let incoming = TcpIncoming::bind(ANY_PORT.parse().unwrap()).unwrap();
        let address = incoming.local_addr().unwrap();
        tokio::spawn(Server::builder().serve_with_incoming(Puppet::default().tonic(), incoming));
        let error = Channel::builder(address).link(LinkKind::Tcp).connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
        assert_mentions(error, &["not a Weir endpoint", "stock gRPC"]);
    }
}
