//! Calls without header maps or boxed bodies. `weir-build` generates stubs over this module, and
//! it can be used directly, with raw bytes for example:
//!
//! ```
//! use bytes::Bytes;
//! use weir_rpc::{Channel, Method, Server, native};
//!
//! static REVERSE: Method = Method::from_static("/demo.Text/Reverse");
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let text = native::Service::new("demo.Text")
//!     .raw("Reverse", |bytes| async move { Ok(bytes.iter().rev().copied().collect()) });
//! let server = Server::builder().add_native_service(text).bind("127.0.0.1:0").await?;
//! let address = server.local_addr();
//! tokio::spawn(server.serve());
//!
//! let client = native::Client::new(Channel::builder(address).connect().await?);
//! assert_eq!(client.raw(&REVERSE, Bytes::from("weir")).await?, "riew");
//! # Ok(()) }
//! ```
//!
//! The wire format is the same on every path, so any client can call any server.

mod client;
mod handler;
mod reply;
mod service;
mod shortcut;

use bytes::Bytes;
use tonic::Status;

pub use self::client::Client;
pub use self::reply::ReplyStream;
pub use self::service::Service;
use super::codec::Codec;
use super::inbound::Part;
use super::{outbound, status};
use crate::protocol::{Item, MAX_INLINE_BYTES};

/// The sizes of message that a client or a service takes. The defaults are tonic's.
#[derive(Clone, Copy, Debug)]
struct MessageLimits {
    decoding: usize,
    encoding: usize,
}

impl Default for MessageLimits {
    fn default() -> Self {
        Self { decoding: 4 << 20, encoding: usize::MAX }
    }
}

impl MessageLimits {
    fn encode<C: Codec<T>, T>(self, message: T) -> Result<Item, Status> {
        outbound::message(C::encode(message)?, self.encoding)
    }

    #[inline]
    fn encode_small<C: Codec<T>, T>(self, message: &T, out: &mut Vec<u8>) -> bool {
        let (start, limit) = (out.len(), self.encoding.min(MAX_INLINE_BYTES));
        let fits =
            C::encode_small(message, limit, out) && (start..=start + limit).contains(&out.len());
        if !fits {
            out.truncate(start);
        }
        fits
    }

    #[inline]
    fn decode_bytes<C: Codec<T>, T>(self, bytes: Bytes) -> Result<T, Status> {
        if bytes.len() > self.decoding {
            return Err(status::message_too_large(bytes.len(), self.decoding));
        }
        C::decode(bytes)
    }

    /// The message in a part that is not the end.
    fn decode<C: Codec<T>, T>(self, part: Part) -> Result<T, Status> {
        match part {
            Part::Message(item) if item.label.compressed => Err(no_compression()),
            Part::Message(item) => self.decode_bytes::<C, T>(item.bytes),
            Part::Announced { size, .. } => Err(status::message_too_large(size, self.decoding)),
            Part::End(_) => Err(Status::internal("the call ended without its message")),
        }
    }
}

fn no_compression() -> Status {
    Status::unimplemented(
        "native stubs do not take compressed messages; use tonic's, or do not compress",
    )
}
