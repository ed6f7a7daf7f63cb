//! How native stubs turn messages into bytes. Nothing on the wire says which codec was used.

#[cfg(feature = "bincode")]
mod serde;

use bytes::{Buf, Bytes};
use tonic::Status;

#[cfg(feature = "bincode")]
pub use self::serde::{Bincode, TonicBincode};
use crate::buffer::{self, Rope, RopeBuilder, with_arena};
use crate::protocol::MAX_INLINE_BYTES;

/// Encodes and decodes messages of type `T`.
///
/// ```
/// use bytes::Bytes;
/// use tonic::{Request, Response, Status};
/// use weir_rpc::{codec::Codec, native};
///
/// enum Utf8 {}
///
/// impl Codec<String> for Utf8 {
///     fn encode(text: String) -> Result<Bytes, Status> {
///         Ok(text.into())
///     }
///
///     fn decode(bytes: Bytes) -> Result<String, Status> {
///         String::from_utf8(bytes.into()).map_err(|error| Status::internal(error.to_string()))
///     }
/// }
///
/// let shout = async |text: Request<String>| Ok(Response::new(text.get_ref().to_uppercase()));
/// let service = native::Service::new("demo.Text").unary::<Utf8, _, _, _>("Shout", shout);
/// ```
pub trait Codec<T>: 'static {
    /// Turns a message into bytes.
    fn encode(message: T) -> Result<Bytes, Status>;

    /// Appends the same bytes to `out` if there are at most `limit` of them, and returns whether
    /// it has. If not, what it appended is discarded. This saves small messages a copy,
    /// and the default declines.
    fn encode_small(message: &T, limit: usize, out: &mut Vec<u8>) -> bool {
        let _ = (message, limit, out);
        false
    }

    /// The number of those bytes, if it is cheap to find and [`fill`](Self::fill) can write them.
    #[doc(hidden)]
    fn encoded_len(message: &T) -> Option<usize> {
        let _ = message;
        None
    }

    /// Writes them to memory that a link can lend, and returns whether they have filled it exactly.
    #[doc(hidden)]
    fn fill(message: &T, out: &mut [u8]) -> bool {
        let _ = (message, out);
        false
    }

    /// The same bytes, of which there are `size`, without a copy of the message's large `Bytes`.
    #[doc(hidden)]
    fn gather(message: &T, size: usize) -> Option<Rope> {
        let _ = (message, size);
        None
    }

    /// Turns bytes from a peer, which can be anything, into a message.
    fn decode(bytes: Bytes) -> Result<T, Status>;

    /// Does the same with all that is in `buffer`. A codec that can read that in place saves each
    /// message of a stream a reference count.
    #[inline]
    fn decode_buf(mut buffer: impl Buf) -> Result<T, Status> {
        Self::decode(buffer.copy_to_bytes(buffer.remaining()))
    }
}

/// Bytes as they are.
#[derive(Clone, Copy, Debug)]
pub enum Raw {}

impl Codec<Bytes> for Raw {
    fn encode(message: Bytes) -> Result<Bytes, Status> {
        Ok(message)
    }

    #[inline]
    fn encode_small(message: &Bytes, limit: usize, out: &mut Vec<u8>) -> bool {
        (message.len() <= limit).then(|| out.extend_from_slice(message)).is_some()
    }

    #[inline]
    fn decode(bytes: Bytes) -> Result<Bytes, Status> {
        Ok(bytes)
    }
}

/// Protocol Buffers, by prost. Fields of type `Bytes` are decoded without a copy, and large ones are sent
/// from where they are.
#[derive(Clone, Copy, Debug)]
pub enum Prost {}

impl<T: prost::Message + Default> Codec<T> for Prost {
    fn encode(message: T) -> Result<Bytes, Status> {
        let size = message.encoded_len();
        if size <= MAX_INLINE_BYTES {
            let encoded = with_arena(|arena| arena.build(size, |out| message.encode(out)));
            return encoded.map_err(|error| Status::internal(error.to_string()));
        }
        let mut buffer = take_buffer(size)?;
        message.encode(&mut buffer).map_err(|error| Status::internal(error.to_string()))?;
        Ok(buffer::share(buffer))
    }

    #[inline]
    fn encode_small(message: &T, limit: usize, out: &mut Vec<u8>) -> bool {
        // `encode` would compute the length again.
        (message.encoded_len() <= limit).then(|| message.encode_raw(out)).is_some()
    }

    fn encoded_len(message: &T) -> Option<usize> {
        Some(message.encoded_len())
    }

    fn fill(message: &T, mut out: &mut [u8]) -> bool {
        message.encode_raw(&mut out);
        out.is_empty()
    }

    fn gather(message: &T, size: usize) -> Option<Rope> {
        let mut rope = RopeBuilder::new(size);
        message.encode_raw(&mut rope);
        Some(rope.finish())
    }

    #[inline]
    fn decode(bytes: Bytes) -> Result<T, Status> {
        Self::decode_buf(bytes)
    }

    #[inline]
    fn decode_buf(buffer: impl Buf) -> Result<T, Status> {
        T::decode(buffer).map_err(|error| Status::internal(error.to_string()))
    }
}

fn take_buffer(size: usize) -> Result<Vec<u8>, Status> {
    buffer::try_take(size)
        .map_err(|_| Status::resource_exhausted(format!("no memory for a message of {size} bytes")))
}
