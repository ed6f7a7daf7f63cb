//! The bytes of wire version 2's handshake, and of what a process says to its multiplexer.
//! They may never change.

use std::fmt::Debug;

use prost::Message;

use super::custom::Parcel;
use super::handshake::{self, Answer, Hello};
use super::tunnel::control::{Ask, Request, Response, Tunnel};

async fn assert_pinned<M: Message + Default + PartialEq + Debug>(message: M, body: &[u8]) {
    let expected = [b"WEIR\x02\x02", &[body.len() as u8, 0][..], body].concat();
    let mut written = Vec::new();
    handshake::write(&mut written, &message).await.unwrap();
    assert_eq!(written, expected, "{message:?}");
    assert_eq!(handshake::read::<M>(&mut &expected[..]).await.unwrap(), message);
}

#[tokio::test]
async fn hello() {
    let hello = Hello {
        link: "tcp".into(),
        address: b"A".into(),
        features: 4,
        congestion: "none".into(),
        reason: "why".into(),
        join: b"J".into(),
        needs: 9,
        group: 7,
        is_extra: true,
        path: "P".into(),
        namespace: 5,
        prefers_shm: true,
        ports: b"R".into(),
    };
    assert_pinned(hello, b"\x0a\x03tcp\x12\x01A\x18\x04\x22\x04none\x2a\x03why\x32\x01J\x38\x09\x41\x07\0\0\0\0\0\0\0\x48\x01\x52\x01P\x59\x05\0\0\0\0\0\0\0\x60\x01\x6a\x01R")
        .await;
}

#[tokio::test]
async fn answer() {
    let answer = Answer {
        refusal: "no".into(),
        address: b"A".into(),
        features: 4,
        congestion: "none".into(),
        max_calls: 4096,
        needs: 9,
        is_direct: true,
        awaits_hello: true,
        suggests_shm: true,
        requires_tls: true,
        has_multiplexer: true,
        serves_other_link: true,
        paths: vec![0, 1],
    };
    let body = b"\x0a\x02no\x12\x01A\x18\x04\x22\x04none\x28\x80\x20\x30\x09\x38\x01\x40\x01\x48\x01\x50\x01\x5a\x02\x00\x01\x60\x01\x90\x01\x01";
    assert_pinned(answer, body).await;
}

#[tokio::test]
async fn parcel() {
    let parcel = Parcel { bytes: b"A".into(), failure: "no".into(), is_last: true };
    assert_pinned(parcel, b"\x0a\x01A\x12\x02no\x18\x01").await;
}

#[tokio::test]
async fn requests_to_a_multiplexer() {
    let tunnel =
        Tunnel { secret: b"S".into(), handle: 2, ticket: b"T".into(), address: "a".into() };
    for (ask, body) in [
        (Ask::Attach(()), &b"\x0a\x00"[..]),
        (Ask::Register(80), b"\x10\x50"),
        (Ask::Expect(tunnel.clone()), b"\x1a\x0b\x0a\x01S\x10\x02\x1a\x01T\x22\x01a"),
        (Ask::Open(tunnel), b"\x22\x0b\x0a\x01S\x10\x02\x1a\x01T\x22\x01a"),
        (Ask::Report(()), b"\x2a\x00"),
    ] {
        assert_pinned(Request { ask: Some(ask) }, body).await;
    }
}

#[tokio::test]
async fn response_of_a_multiplexer() {
    let response = Response {
        refusal: "no".into(),
        token: b"T".into(),
        port: 80,
        session: 4,
        link: "tcp".into(),
        reason: "why".into(),
        is_encrypted: true,
        report: b"R".into(),
    };
    let body = b"\x0a\x02no\x12\x01T\x18\x50\x20\x04\x2a\x03tcp\x32\x03why\x38\x01\x42\x01R";
    assert_pinned(response, body).await;
}
