//! Peers that complete the handshake and then break the protocol.
//!
//! They speak over TCP. It is the bystander that uses each link.

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use weir_rpc::{Channel, LinkKind};

use crate::support::wire::*;
use crate::support::*;

on_every_link![
    a_bad_packet_closes_its_connection_with_the_reason,
    a_bad_chunk_closes_its_connection_with_the_reason,
    random_frames_harm_no_other_connection,
    a_client_that_leaves_in_the_middle_of_a_message_leaves_nothing_behind,
];

once![
    a_call_written_by_hand_is_answered_and_optional_frames_are_skipped,
    a_newer_client_is_served_without_its_features_fields_and_frames,
    malformed_metadata_fails_only_its_call,
    a_client_names_what_its_server_got_wrong
];

const HEAD: u8 = 1;
const MESSAGE: u8 = 2;
const END: u8 = 1 << 2;
const OPEN: u8 = 1 << 4;
const LARGE: u8 = 1 << 6;
const ATTACHMENTS: u8 = 1 << 7;
const WAITS_FOR_GRANTS: u8 = 0;

/// Makes `suite.Bytes/Echo` method 0.
fn define_echo() -> Vec<u8> {
    frame(METHOD, 0, &[&[0, 0], ECHO.path().as_bytes()].concat())
}

/// `number` is the method if the item opens its call, and otherwise its sequence number.
fn item(call: u32, number: u16, flags: u8, content: &[u8]) -> Vec<u8> {
    frame(ITEM, flags, &[&call.to_le_bytes()[..], &number.to_le_bytes(), content].concat())
}

fn announce(size: u32) -> Vec<u8> {
    let announcement = [&size.to_le_bytes()[..], &[WAITS_FOR_GRANTS]].concat();
    packet(&[define_echo(), item(0, 0, OPEN | MESSAGE | END | LARGE, &announcement)])
}

async fn assert_closed(mut peer: Connection, reason: &str) {
    assert_mentions(String::from_utf8(peer.next_frame(CLOSE).await).unwrap(), &[reason]);
    assert!(!matches!(peer.short.read(&mut [0]).await, Ok(1..)), "the socket is still in use");
}

/// This shows that the tests below are wrong only where they mean to be.
async fn a_call_written_by_hand_is_answered_and_optional_frames_are_skipped() {
    let server = ServerProcess::start(LinkKind::Tcp).await;
    let mut peer = Connection::open(server.address()).await;
    let frames = [frame(0x80, 0, b"new"), define_echo(), item(0, 0, OPEN | MESSAGE | END, b"hi")];
    for byte in packet(&frames) {
        peer.short.write_u8(byte).await.unwrap();
    }
    assert_eq!(peer.next_frame(BATCH).await, b"\0\0\0\0\0\0\0\0\0\0\x02hi");
}

async fn a_newer_client_is_served_without_its_features_fields_and_frames() {
    let server = ServerProcess::start(LinkKind::Tcp).await;
    // The link, feature 2^21 and a field with tag 100, from a client of versions 1 to 9.
    let mut hello = handshake(1, b"\x0a\x03tcp\x18\x80\x80\x80\x01\xa2\x06\x03new");
    hello[5] = 9;
    let mut peer = Connection::open_with(server.address(), &hello).await;
    let frames = [define_echo(), frame(0xfe, 7, b"new"), item(0, 0, OPEN | MESSAGE | END, b"hi")];
    peer.short.write_all(&packet(&frames)).await.unwrap();
    assert_eq!(peer.next_frame(BATCH).await, b"\0\0\0\0\0\0\0\0\0\0\x02hi");
}

async fn malformed_metadata_fails_only_its_call() {
    let server = ServerProcess::start(LinkKind::Tcp).await;
    let mut peer = Connection::open(server.address()).await;
    let frames = [define_echo(), item(0, 0, OPEN | HEAD | END, b"\xff\xffkey")];
    peer.short.write_all(&packet(&frames)).await.unwrap();
    assert_mentions(peer.next_frame(ITEM).await.escape_ascii(), &["malformed%20metadata"]);
    peer.short.write_all(&packet(&[item(1, 0, OPEN | MESSAGE | END, b"hi")])).await.unwrap();
    assert!(peer.next_frame(BATCH).await.ends_with(b"hi"));
}

async fn a_bad_packet_closes_its_connection_with_the_reason(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let bystander = Bystander::join(&server).await;
    let open = || item(0, 0, OPEN, &[]);
    for (bytes, reason) in [
        (with_length(&[]), "ends in the middle"),
        (packet(&[vec![ITEM, 0, 200, 0, 1]]), "ends in the middle"),
        (packet(&[frame(ITEM, OPEN, &[0])]), "ends in the middle"),
        (packet(&[frame(0x7f, 0, &[])]), "frame kind 127 is unknown"),
        (packet(&[item(0, 9, OPEN | END, &[])]), "method 9 was never defined"),
        (packet(&[frame(METHOD, 0, b"\0\0\xff")]), "not UTF-8"),
        (packet(&[define_echo(), open(), open()]), "slot that is taken"),
        (packet(&[define_echo(), item(65_535, 0, OPEN, &[])]), "out of range"),
        (packet(&[define_echo(), open(), item(0, 7, MESSAGE, &[])]), "out of place"),
        (packet(&[define_echo(), item(0, 0, OPEN | ATTACHMENTS, &[])]), "attachments"),
        (packet(&[define_echo(), frame(BATCH, OPEN, b"\0\0\0\0\0\0\0\0\0\0\x03hi")]), "batch"),
        (announce(0), "out of place"),
        (packet(&[frame(READY, 0, &[])]), "out of turn"),
        (with_length(&[0, 1, 0, 0, 64, 0, 0, 0]), "encryption"),
        (with_length(&[0, 0, 0, 0, 0, 0, 0, 0x80]), "credit counts are impossible"),
        (packet(&[]).repeat(50), "more than its quota"),
        (i32::MAX.to_le_bytes().into(), "a packet of 2147483647 bytes on the short lane"),
        (u32::MAX.to_le_bytes().into(), "a packet of 2147483647 bytes on the bulk lane"),
    ] {
        println!("{reason}");
        let mut peer = Connection::open(server.address()).await;
        peer.short.write_all(&bytes).await.unwrap();
        assert_closed(peer, reason).await;
        server.until_logged(&["WARN", "connection closed", reason]).await;
    }
    bystander.assert_unharmed(&server).await;
}

async fn a_bad_chunk_closes_its_connection_with_the_reason(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let bystander = Bystander::join(&server).await;
    for has_bulk_socket in [false, true] {
        let open = async || match has_bulk_socket {
            true => Connection::open_with_bulk_socket(server.address()).await,
            false => Connection::open(server.address()).await,
        };
        let mut peer = open().await;
        peer.send_chunk(&chunk(0, b"unasked")).await;
        assert_closed(peer, "more than its quota").await;

        for bytes in [chunk(0, &[0; 5001]), chunk(1, &[0; 5000])] {
            let mut peer = open().await;
            peer.short.write_all(&announce(5000)).await.unwrap();
            peer.next_frame(GRANT).await;
            peer.send_chunk(&bytes).await;
            assert_closed(peer, "does not match its grant").await;
        }
    }
    bystander.assert_unharmed(&server).await;
}

async fn random_frames_harm_no_other_connection(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let bystander = Bystander::join(&server).await;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let mut frames = vec![define_echo(), item(0, 0, OPEN, &[])];
        for _ in 0..rng.usize(1..6) {
            // Mostly zeros, so that many of them name the call and the method above.
            let length = rng.usize(4..20);
            let body: Vec<_> =
                (0..length).map(|_| rng.u8(..) * u8::from(rng.u8(..5) == 0)).collect();
            let kind = if rng.bool() { ITEM } else { rng.u8(2..CLOSE) };
            frames.push(frame(kind, rng.u8(..ATTACHMENTS), &body));
        }
        // If all of those happen to be valid, this is not.
        frames.push(frame(0, 0, &[]));
        let mut peer = Connection::open(server.address()).await;
        peer.short.write_all(&packet(&frames)).await.unwrap();
        assert_closed(peer, "broke the protocol").await;
    }
    bystander.assert_unharmed(&server).await;
}

async fn a_client_that_leaves_in_the_middle_of_a_message_leaves_nothing_behind(link: LinkKind) {
    let server = ServerProcess::start(link).await;
    let bystander = Bystander::join(&server).await;
    let mut peer = Connection::open_with_bulk_socket(server.address()).await;
    peer.short.write_all(&announce(MIB as u32)).await.unwrap();
    peer.next_frame(GRANT).await;
    peer.send_chunk(&chunk(0, &[0; 5000])[..2500]).await;
    server.until(|report| report.buffered_bytes == MIB as u64).await;
    drop(peer);
    bystander.assert_unharmed(&server).await;
}

async fn a_client_names_what_its_server_got_wrong() {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let builder = Channel::builder(listener.local_addr().unwrap()).link(LinkKind::Tcp);
    let server = async {
        let (mut short, _) = listener.accept().await.unwrap();
        assert_eq!(read_handshake::<Hello>(&mut short).await.link, "tcp");
        let answer = Answer { address: vec![7; 16], max_calls: 1, ..Answer::default() };
        let bytes = [handshake(2, &answer.encode_to_vec()), packet(&[frame(0x7f, 0, &[])])];
        short.write_all(&bytes.concat()).await.unwrap();
        short
    };
    let (outcome, _socket) = tokio::join!(builder.connect(), server);
    assert_mentions(outcome.unwrap_err(), &["broke the protocol", "frame kind 127"]);
}
