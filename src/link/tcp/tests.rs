use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;
use crate::link::{BULK_HEAD_BYTES, STREAM_PACKET_BYTES, Unread};

const ID: ConnectionId = ConnectionId::new(0);

/// A link with one connection, and the far ends of its sockets.
async fn connected() -> (TcpLink, [TcpStream; 2]) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pair = async || {
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let far = listener.accept().await.unwrap().0;
        far.set_nodelay(true).unwrap();
        (near, far)
    };
    let (mut link, (short, far_short), (bulk, far_bulk)) =
        (TcpLink::new(), pair().await, pair().await);
    link.attach(ID, short, bulk);
    (link, [far_short, far_bulk])
}

#[derive(Default)]
struct Received {
    packets: Vec<Vec<u8>>,
    destination: Vec<u8>,
    failure: Option<String>,
}

impl Sink for Received {
    fn chunk_destination(&mut self, _: ConnectionId, _: usize) -> Option<&mut Vec<u8>> {
        Some(&mut self.destination)
    }

    fn bulk_packet(&mut self, _: ConnectionId, head: &[u8], rest: &dyn Unread) {
        assert_eq!(rest.len(), self.destination.len());
        self.packets.push([head, &std::mem::take(&mut self.destination)].concat());
    }

    fn packet(&mut self, _: ConnectionId, _: Lane, packet: &[u8]) {
        self.packets.push(packet.into());
    }

    fn failed(&mut self, _: ConnectionId, cause: String) {
        self.failure.get_or_insert(cause);
    }

    fn writable(&mut self, _: ConnectionId) {}
    fn released(&mut self, _: ConnectionId) {}
}

/// Sends `bytes` in pieces of any size and then closes, and returns what the link made of that.
async fn receive(lane: Lane, mut bytes: &[u8], random: &mut fastrand::Rng) -> Received {
    let ((mut link, mut far), mut received) = (connected().await, Received::default());
    let writing = async {
        while !bytes.is_empty() {
            let most = [3, 40, 100_000][random.usize(..3)];
            let piece = bytes.split_off(..random.usize(1..=most).min(bytes.len())).unwrap();
            far[lane.index()].write_all(piece).await.unwrap();
            tokio::task::yield_now().await;
        }
        far[lane.index()].shutdown().await.unwrap();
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
async fn the_envelope_is_a_length() {
    let (mut link, mut far) = connected().await;
    for lane in Lane::BOTH {
        link.send(ID, lane, b"head", b"!");
        link.flush(ID);
        let mut bytes = [0; 9];
        far[lane.index()].read_exact(&mut bytes).await.unwrap();
        assert_eq!(&bytes, b"\x05\0\0\0head!");
    }
}

#[tokio::test]
async fn packets_are_the_same_wherever_the_reads_end_and_whatever_follows() {
    for seed in 0..60 {
        let (mut random, lane) = (fastrand::Rng::with_seed(seed), Lane::BOTH[seed as usize % 2]);
        let (least, most) =
            [(0, STREAM_PACKET_BYTES), (BULK_HEAD_BYTES, BULK_PACKET_BYTES)][lane.index()];
        let mut packets = Vec::new();
        for _ in 0..12 {
            let sizes =
                [least, least + 1, most, random.usize(least..=most), random.usize(least..99)];
            let mut packet = vec![0; sizes[random.usize(..sizes.len())]];
            random.fill(&mut packet);
            packets.push(packet);
        }
        let framed = packets.iter().map(|it| [&(it.len() as u32).to_le_bytes()[..], it].concat());
        let (ending, cause) = match (seed / 2 % 3, lane) {
            (0, _) => (most as u32 + 1, "lane, which takes"),
            (1, Lane::Bulk) => (least as u32 - 1, "no whole header"),
            _ => (most as u32, "closed the socket"),
        };
        let bytes: Vec<_> = framed.flatten().chain(ending.to_le_bytes()).collect();
        let received = receive(lane, &bytes, &mut random).await;
        assert!(received.packets == packets, "seed {seed}");
        assert!(received.failure.as_ref().unwrap().contains(cause), "{:?}", received.failure);
    }
}
