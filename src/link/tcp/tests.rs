use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::envelope::WORD_BYTES;
use super::*;
use crate::link::{BULK_HEAD_BYTES, STREAM_PACKET_BYTES, Unread};

const ID: ConnectionId = ConnectionId::new(0);

/// A link with one connection, and the far ends of its sockets. It has `moved` its chunks, or not yet.
async fn connected(moved: bool) -> (TcpLink, [TcpStream; 2]) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pair = async || {
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let far = listener.accept().await.unwrap().0;
        far.set_nodelay(true).unwrap();
        (near, far)
    };
    let (mut link, (short, far_short), (bulk, far_bulk)) =
        (TcpLink::new(), pair().await, pair().await);
    link.attach(ID, short);
    link.attach_bulk(ID, bulk, moved);
    (link, [far_short, far_bulk])
}

#[derive(Default)]
struct Received {
    /// By lane.
    packets: [Vec<Vec<u8>>; 2],
    destination: Vec<u8>,
    failure: Option<String>,
}

impl Sink for Received {
    fn chunk_destination(&mut self, _: ConnectionId, _: usize) -> Option<&mut Vec<u8>> {
        Some(&mut self.destination)
    }

    fn bulk_packet(&mut self, _: ConnectionId, head: &[u8], rest: &dyn Unread) {
        assert_eq!(rest.len(), self.destination.len());
        self.packets[Lane::Bulk.index()]
            .push([head, &std::mem::take(&mut self.destination)].concat());
    }

    fn packet(&mut self, _: ConnectionId, lane: Lane, packet: &[u8]) {
        self.packets[lane.index()].push(packet.into());
    }

    fn failed(&mut self, _: ConnectionId, cause: String) {
        self.failure.get_or_insert(cause);
    }

    fn writable(&mut self, _: ConnectionId) {}
    fn released(&mut self, _: ConnectionId) {}
}

/// Sends each socket's bytes in pieces of any size and in any order, and then closes the `last`.
/// Returns what the link made of that.
async fn receive(mut bytes: [&[u8]; 2], last: Lane, random: &mut fastrand::Rng) -> Received {
    let ((mut link, mut far), mut received) = (connected(false).await, Received::default());
    let writing = async {
        while bytes.iter().any(|it| !it.is_empty()) {
            let (socket, most) = (random.usize(..2), [3, 40, 100_000][random.usize(..3)]);
            let length = random.usize(1..=most).min(bytes[socket].len());
            // The bulk socket fills up for as long as the link must not read it.
            let written = far[socket].try_write(&bytes[socket][..length]).unwrap_or(0);
            bytes[socket] = &bytes[socket][written..];
            tokio::task::yield_now().await;
        }
        far[last.index()].shutdown().await.unwrap();
        std::future::pending().await
    };
    let reading = async {
        while received.failure.is_none() {
            std::future::poll_fn(|cx| link.poll_sleep(cx)).await;
            link.receive(&mut received);
            tokio::task::yield_now().await;
        }
    };
    tokio::select!(() = writing => {} () = reading => {});
    received
}

#[tokio::test]
async fn the_envelope_is_a_length_with_a_mark_for_a_chunk_on_the_main_socket() {
    for (moved, expected) in [
        (false, [&b"\x05\0\0\0head!\x05\0\0\x80head!"[..], b""]),
        (true, [b"\0\0\0\x80\x05\0\0\0head!", b"\x05\0\0\0head!"]),
    ] {
        let (mut link, far) = connected(moved).await;
        Lane::BOTH.into_iter().for_each(|lane| link.send(ID, lane, b"head", b"!"));
        link.flush(ID);
        drop(link);
        for (mut socket, expected) in far.into_iter().zip(expected) {
            let mut bytes = Vec::new();
            socket.read_to_end(&mut bytes).await.unwrap();
            assert_eq!(bytes, expected);
        }
    }
}

#[tokio::test]
async fn a_server_moves_its_chunks_once_its_client_has() {
    let (mut link, [mut main, _bulk]) = connected(false).await;
    main.write_u32_le(MOVED).await.unwrap();
    let following = async {
        loop {
            link.receive(&mut Received::default());
            tokio::task::yield_now().await;
        }
    };
    let word = tokio::select!(word = main.read_u32_le() => word, () = following => return);
    assert_eq!(word.unwrap(), MOVED);
}

#[tokio::test]
async fn one_chunk_may_join_short_packets_that_have_filled_the_main_socket() {
    let (mut link, _far) = connected(false).await;
    for lane in Lane::BOTH {
        let mut sent = 0;
        while link.can_send(ID, lane) {
            link.send(ID, lane, &[0; 32 << 10], &[]);
            sent += 1;
        }
        assert_eq!(sent == 1, lane == Lane::Bulk);
    }
}

fn packet_for(lane: Lane, random: &mut fastrand::Rng) -> Vec<u8> {
    let (least, most) =
        [(0, STREAM_PACKET_BYTES), (BULK_HEAD_BYTES, BULK_PACKET_BYTES)][lane.index()];
    let sizes = [least, least + 1, most, random.usize(least..=most), random.usize(least..99)];
    let mut packet = vec![0; sizes[random.usize(..sizes.len())]];
    random.fill(&mut packet);
    packet
}

#[tokio::test]
async fn packets_are_the_same_wherever_the_reads_end_and_whatever_follows() {
    const PACKETS: usize = 12;
    for seed in 0..60 {
        let (mut random, last) = (fastrand::Rng::with_seed(seed), Lane::BOTH[seed as usize % 2]);
        // What ends one socket could overtake what is on the other, so all packets come before it.
        let moves_at = if last == Lane::Bulk { random.usize(..PACKETS) } else { PACKETS };
        let (mut packets, mut bytes) = <([Vec<_>; 2], [Vec<u8>; 2])>::default();
        for index in 0..PACKETS {
            let has_moved = index >= moves_at;
            let lane = if has_moved { Lane::Bulk } else { Lane::BOTH[random.usize(..2)] };
            let mark = if lane == Lane::Bulk && !has_moved { CHUNK } else { 0 };
            if index == moves_at {
                bytes[0].extend(MOVED.to_le_bytes());
            }
            let (packet, bytes) =
                (packet_for(lane, &mut random), &mut bytes[usize::from(has_moved)]);
            let fillers = if has_moved { [0, 1, 9][random.usize(..3)] } else { 0 };
            bytes.extend(FILLER.to_le_bytes().iter().cycle().take(fillers * WORD_BYTES));
            bytes.extend((mark | packet.len() as u32).to_le_bytes());
            bytes.extend(&packet);
            packets[lane.index()].push(packet);
        }
        let mark = if last == Lane::Short { CHUNK } else { 0 };
        let (ending, cause) = match seed / 2 % 4 {
            0 => (mark | (BULK_PACKET_BYTES as u32 + 1), "bulk lane, which takes"),
            1 => (mark | (BULK_HEAD_BYTES as u32 - 1), "no whole header"),
            2 if last == Lane::Short => (STREAM_PACKET_BYTES as u32 + 1, "short lane, which takes"),
            _ => (100, "closed the socket"),
        };
        bytes[last.index()].extend(ending.to_le_bytes());
        let received = receive([&bytes[0], &bytes[1]], last, &mut random).await;
        assert!(received.packets == packets, "seed {seed}");
        assert!(received.failure.as_ref().unwrap().contains(cause), "{:?}", received.failure);
    }
}
