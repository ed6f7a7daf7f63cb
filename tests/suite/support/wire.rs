//! Wire version 2 over TCP, written out by hand so that tests can get it wrong on purpose.

use std::net::SocketAddr;

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub(crate) const ITEM: u8 = 1;
pub(crate) const METHOD: u8 = 2;
pub(crate) const GRANT: u8 = 5;
pub(crate) const PROBE: u8 = 10;
pub(crate) const READY: u8 = 11;
pub(crate) const CLOSE: u8 = 13;
pub(crate) const BATCH: u8 = 21;
/// On the main socket, this bit of a length marks a chunk. Alone, it says that chunks have moved.
const CHUNK: u32 = 1 << 31;

#[derive(Message)]
pub(crate) struct Hello {
    #[prost(string, tag = "1")]
    pub(crate) link: String,
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) address: Vec<u8>,
    #[prost(bytes = "vec", tag = "6")]
    pub(crate) join: Vec<u8>,
    #[prost(string, tag = "10")]
    pub(crate) path: String,
}

#[derive(Message)]
pub(crate) struct Answer {
    #[prost(string, tag = "1")]
    pub(crate) refusal: String,
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) address: Vec<u8>,
    #[prost(uint64, tag = "3")]
    pub(crate) features: u64,
    #[prost(uint32, tag = "5")]
    pub(crate) max_calls: u32,
}

/// A handshake message from a peer that speaks only `version`.
pub(crate) fn handshake(version: u8, body: &[u8]) -> Vec<u8> {
    [b"WEIR", &[version, version][..], &(body.len() as u16).to_le_bytes(), body].concat()
}

pub(crate) fn hello(link: &str, join: &[u8]) -> Vec<u8> {
    handshake(
        2,
        &Hello { link: link.into(), join: join.into(), ..Hello::default() }.encode_to_vec(),
    )
}

/// What a client's `Hello` says of its socket.
pub(crate) fn path_of(socket: &TcpStream) -> String {
    format!("{} {}", socket.local_addr().unwrap(), socket.peer_addr().unwrap())
}

pub(crate) async fn read_handshake<M: Message + Default>(socket: &mut TcpStream) -> M {
    M::decode(&read_body(socket).await[..]).unwrap()
}

pub(crate) async fn read_body(socket: &mut TcpStream) -> Vec<u8> {
    let mut preamble = [0; 6];
    socket.read_exact(&mut preamble).await.unwrap();
    assert_eq!(&preamble, b"WEIR\x02\x02");
    let mut body = vec![0; socket.read_u16_le().await.unwrap().into()];
    socket.read_exact(&mut body).await.unwrap();
    body
}

pub(crate) fn frame(kind: u8, flags: u8, body: &[u8]) -> Vec<u8> {
    [&[kind, flags][..], &(body.len() as u16).to_le_bytes(), body].concat()
}

pub(crate) fn with_length(packet: &[u8]) -> Vec<u8> {
    [&(packet.len() as u32).to_le_bytes()[..], packet].concat()
}

/// A packet for the short lane, which lets the peer send 64 in all.
pub(crate) fn packet(frames: &[Vec<u8>]) -> Vec<u8> {
    with_length(&[vec![0, 0, 0, 0, 64, 0, 0, 0], frames.concat()].concat())
}

/// A packet for the bulk lane that begins a call's first item.
pub(crate) fn chunk(call: u32, bytes: &[u8]) -> Vec<u8> {
    with_length(&[&[0; 8][..], &call.to_le_bytes(), &[0; 12], bytes].concat())
}

pub(crate) async fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(bytes).await.unwrap();
    socket
}

/// The client's end of a connection that is ready for calls.
pub(crate) struct Connection {
    pub(crate) short: TcpStream,
    bulk: Option<TcpStream>,
}

impl Connection {
    /// It has both lanes on one socket.
    pub(crate) async fn open(address: SocketAddr) -> Self {
        Self::open_with(address, &hello("tcp", &[])).await
    }

    pub(crate) async fn open_with(address: SocketAddr, first_message: &[u8]) -> Self {
        let mut short = send(address, first_message).await;
        let answer: Answer = read_handshake(&mut short).await;
        assert_eq!((&*answer.refusal, answer.features, &*answer.address), ("", 0, &[][..]));
        Self { short, bulk: None }.probe().await
    }

    pub(crate) async fn open_with_bulk_socket(address: SocketAddr) -> Self {
        let mut short = TcpStream::connect(address).await.unwrap();
        let first = Hello { link: "tcp".into(), path: path_of(&short), ..Hello::default() };
        short.write_all(&handshake(2, &first.encode_to_vec())).await.unwrap();
        let token = read_handshake::<Answer>(&mut short).await.address;
        let mut bulk = send(address, &hello("", &token)).await;
        assert_eq!(read_handshake::<Answer>(&mut bulk).await.refusal, "");
        short.write_u32_le(CHUNK).await.unwrap();
        Self { short, bulk: Some(bulk) }.probe().await
    }

    async fn probe(mut self) -> Self {
        self.short.set_nodelay(true).unwrap();
        self.short.write_all(&packet(&[frame(PROBE, 0, &[0; 4096])])).await.unwrap();
        self.next_frame(GRANT).await;
        self.send_chunk(&chunk(u32::MAX, &[0; 4096])).await;
        self.next_frame(READY).await;
        self
    }

    /// Sends what [`chunk`] has made, or the start of it.
    pub(crate) async fn send_chunk(&mut self, bytes: &[u8]) {
        let mut bytes = bytes.to_vec();
        bytes[3] |= if self.bulk.is_none() { (CHUNK >> 24) as u8 } else { 0 };
        self.bulk.as_mut().unwrap_or(&mut self.short).write_all(&bytes).await.unwrap();
    }

    /// Skips to the next packet with a frame of this kind, and returns the frame's body.
    pub(crate) async fn next_frame(&mut self, wanted: u8) -> Vec<u8> {
        loop {
            let word = self.short.read_u32_le().await.unwrap();
            let mut packet = vec![0; (word & !CHUNK) as usize];
            self.short.read_exact(&mut packet).await.unwrap();
            let mut frames = if word & CHUNK == 0 { &packet[8..] } else { &[] };
            while let [kind, _, low, high, rest @ ..] = frames {
                let body;
                (body, frames) = rest.split_at(u16::from_le_bytes([*low, *high]).into());
                if *kind == wanted {
                    return body.into();
                }
                assert_ne!(*kind, CLOSE, "{}", body.escape_ascii());
            }
        }
    }
}
