//! The codec for plain serde types.

mod decoding;
mod depth;
mod encoding;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;

use bincode::config::{self, Configuration, Fixint, LittleEndian};
use bincode::error::{DecodeError, EncodeError};
use bytes::{Buf, BufMut, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};

use self::decoding::ItemBudget;
use super::Codec;
use crate::buffer::with_arena;

const FORMAT: Configuration<LittleEndian, Fixint> = config::standard().with_fixed_int_encoding();

/// Any serde type, by bincode 2 with little-endian integers of fixed width.
///
/// A message that breaks one of these limits fails its call with `Internal`:
///
/// - It may nest 256 levels deep. Each struct, tuple, sequence, map, `Some` and enum variant with
///   fields is a level. A type whose levels are so large that they take 1 MiB of stack stops there.
/// - Its sequences and maps may have, in all, 65,536 more items than it has bytes. Only items that
///   take no bytes, such as `()`, can get there.
#[derive(Clone, Copy, Debug)]
pub enum Bincode {}

impl<T: Serialize + DeserializeOwned> Codec<T> for Bincode {
    fn encode(message: T) -> Result<Bytes, Status> {
        with_arena(|arena| arena.build(0, |out| encode_into(&message, out)))
    }

    fn encode_small(message: &T, limit: usize, out: &mut Vec<u8>) -> bool {
        write(message, out.limit(limit)).is_ok()
    }

    fn decode(bytes: Bytes) -> Result<T, Status> {
        decode(&bytes)
    }
}

fn write(message: &impl Serialize, out: impl BufMut) -> Result<usize, EncodeError> {
    let message = encoding::Bounded::new(message);
    bincode::serde::encode_into_std_write(message, &mut out.writer(), FORMAT)
}

fn encode_into(message: &impl Serialize, out: impl BufMut) -> Result<(), Status> {
    let cause = match write(message, out) {
        Ok(_) => return Ok(()),
        Err(EncodeError::OtherString(cause)) => cause,
        Err(error) => error.to_string(),
    };
    Err(Status::internal(format!("cannot encode the message with bincode: {cause}")))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Status> {
    let items = ItemBudget::for_message(bytes.len());
    let seed = decoding::Bounded::new(PhantomData::<T>, &items);
    let cause = match bincode::serde::seed_decode_from_slice(seed, bytes, FORMAT) {
        Ok((message, read)) if read == bytes.len() => return Ok(message),
        Ok((_, read)) => format!("{} bytes are left over", bytes.len() - read),
        Err(DecodeError::UnexpectedEnd { .. }) => "it ends too soon".into(),
        Err(DecodeError::OtherString(cause)) => cause,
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
