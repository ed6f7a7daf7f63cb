//! What a process says to its multiplexer. Each request has a Unix socket to itself.

use prost::{Message, Oneof};
use tokio::net::UnixStream;

use crate::LinkKind;
use crate::connect::handshake;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Request {
    #[prost(oneof = "Ask", tags = "1, 2, 3, 4, 5")]
    pub(crate) ask: Option<Ask>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum Ask {
    /// Answered with a secret. The duct's memory follows, and the socket becomes its doorbell.
    #[prost(message, tag = "1")]
    Attach(()),
    /// The process serves this port, for as long as it keeps the socket open.
    #[prost(uint32, tag = "2")]
    Register(u32),
    /// A client is coming. Answered with a ticket for it and the multiplexer's port, and again,
    /// with the session, when it has come. Closing the socket before that voids the ticket.
    #[prost(message, tag = "3")]
    Expect(Tunnel),
    /// Answered with a session that leads to whoever gave out the ticket.
    #[prost(message, tag = "4")]
    Open(Tunnel),
    /// Answered with statistics.
    #[prost(message, tag = "5")]
    Report(()),
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Tunnel {
    #[prost(bytes = "vec", tag = "1")]
    pub(crate) secret: Vec<u8>,
    /// What the process wants on the session's packets.
    #[prost(uint64, tag = "2")]
    pub(crate) handle: u64,
    #[prost(bytes = "vec", tag = "3")]
    pub(crate) ticket: Vec<u8>,
    /// The IP address and port of the server's multiplexer.
    #[prost(string, tag = "4")]
    pub(crate) address: String,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Response {
    /// Why the request is refused. Empty if it is granted.
    #[prost(string, tag = "1")]
    pub(crate) refusal: String,
    /// The secret, or the ticket.
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) token: Vec<u8>,
    #[prost(uint32, tag = "3")]
    pub(crate) port: u32,
    /// What the multiplexer wants on the session's packets.
    #[prost(uint64, tag = "4")]
    pub(crate) session: u64,
    /// The link of the session's trunk, and why it is that one.
    #[prost(string, tag = "5")]
    pub(crate) link: String,
    #[prost(string, tag = "6")]
    pub(crate) reason: String,
    #[prost(bool, tag = "7")]
    pub(crate) is_encrypted: bool,
    #[prost(bytes = "vec", tag = "8")]
    pub(crate) report: Vec<u8>,
}

impl Response {
    pub(crate) fn granting(session: u64, link: LinkKind, reason: &str, is_encrypted: bool) -> Self {
        let (link, reason) = (link.name().into(), handshake::shorten(reason));
        Self { session, link, reason, is_encrypted, ..Self::default() }
    }

    pub(crate) fn refusing(cause: &str) -> Self {
        Self { refusal: handshake::shorten(cause), ..Self::default() }
    }
}

pub(crate) async fn write(socket: &mut UnixStream, message: &impl Message) -> Result<(), String> {
    handshake::write(socket, message).await.map_err(|error| error.to_string())
}

pub(crate) async fn read<M: Message + Default>(socket: &mut UnixStream) -> Result<M, String> {
    handshake::read(socket).await.map_err(|error| error.to_string())
}
