//! The codec for plain serde types.

use std::marker::PhantomData;

use bincode::config::{self, Config, Configuration, Fixint, LittleEndian};
use bytes::{Buf, BufMut, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};

use super::Codec;
use crate::buffer::with_arena;

/// With integers of fixed width, bincode's limit counts the very bytes that it reads.
const FORMAT: Configuration<LittleEndian, Fixint> = config::standard().with_fixed_int_encoding();

/// Any serde type, by bincode 2 with little-endian integers of fixed width.
///
/// A length in the bytes cannot make it allocate more than 64 times their size, or 64 KiB.
/// It does not limit depth, so do not use it for recursive types with peers you do not trust.
#[derive(Clone, Copy, Debug)]
pub enum Bincode {}

impl<T: Serialize + DeserializeOwned> Codec<T> for Bincode {
    fn encode(message: T) -> Result<Bytes, Status> {
        with_arena(|arena| arena.build(0, |out| encode_into(&message, out)))
    }

    fn encode_small(message: &T, limit: usize, out: &mut Vec<u8>) -> bool {
        bincode::serde::encode_into_std_write(message, &mut out.limit(limit).writer(), FORMAT)
            .is_ok()
    }

    fn decode(bytes: Bytes) -> Result<T, Status> {
        decode(&bytes)
    }
}

fn encode_into(message: &impl Serialize, out: impl BufMut) -> Result<(), Status> {
    let written = bincode::serde::encode_into_std_write(message, &mut out.writer(), FORMAT);
    written
        .map(drop)
        .map_err(|error| Status::internal(format!("cannot encode with bincode: {error}")))
}

/// The limit is a type parameter, so it goes in steps.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Status> {
    match bytes.len() {
        ..0x1_0000 => decode_with(bytes, FORMAT.with_limit::<0x1_0000>()),
        0x1_0000..0x40_0000 => decode_with(bytes, FORMAT.with_limit::<0x40_0000>()),
        0x40_0000..0x1000_0000 => decode_with(bytes, FORMAT.with_limit::<0x1000_0000>()),
        _ => decode_with(bytes, FORMAT.with_limit::<0xffff_ffff>()),
    }
}

fn decode_with<T: DeserializeOwned>(bytes: &[u8], format: impl Config) -> Result<T, Status> {
    let cause = match bincode::serde::decode_from_slice(bytes, format) {
        Ok((message, read)) if read == bytes.len() => return Ok(message),
        Ok((_, read)) => format!("{} bytes are left over", bytes.len() - read),
        Err(error) => error.to_string(),
    };
    let expected = std::any::type_name::<T>();
    Err(Status::internal(format!("the message is not a {expected} in bincode: {cause}")))
}

/// [`Bincode`] for tonic's stubs. It encodes `E` and decodes `D`.
#[derive(Debug)]
pub struct TonicBincode<E, D>(PhantomData<fn(E) -> D>);

impl<E, D> Default for TonicBincode<E, D> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<E, D> tonic::codec::Codec for TonicBincode<E, D>
where
    E: Serialize + Send + 'static,
    D: DeserializeOwned + Send + 'static,
{
    type Encode = E;
    type Decode = D;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self::default()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<E: Serialize, D> Encoder for TonicBincode<E, D> {
    type Item = E;
    type Error = Status;

    fn encode(&mut self, message: E, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        encode_into(&message, out)
    }
}

impl<E, D: DeserializeOwned> Decoder for TonicBincode<E, D> {
    type Item = D;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<D>, Status> {
        decode(&bytes.copy_to_bytes(bytes.remaining())).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_that_the_bytes_cannot_hold_is_refused_before_it_is_allocated() {
        let error = decode::<String>(&(1u64 << 60).to_le_bytes()).unwrap_err();
        assert!(error.message().contains("LimitExceeded"), "{error}");
    }

    #[test]
    fn messages_at_the_edge_of_each_limit_are_read() {
        for size in [0xffff, 0x1_0000, 0x3f_ffff, 0x40_0000] {
            let text = "x".repeat(size - 8);
            assert_eq!(decode::<String>(&Bincode::encode(text.clone()).unwrap()).unwrap(), text);
        }
    }

    #[test]
    fn bytes_of_another_type_are_not_half_read() {
        let error = decode::<u32>(&Bincode::encode(7u64).unwrap()).unwrap_err();
        assert!(error.message().contains("not a u32"), "{error}");
    }
}
