//! Stands between a value that is being encoded and bincode, and stops at the depth at which the
//! receiver would.

use serde::ser::{self, Error, Serialize, Serializer};

use super::depth::Depth;

/// Wraps a value, a serializer or a compound value under way, and wraps in turn whichever of those
/// it passes on.
pub(super) struct Bounded<T>(T, Depth);

impl<'a, T> Bounded<&'a T> {
    pub(super) fn new(message: &'a T) -> Self {
        Self(message, Depth::TOP)
    }
}

impl<T: Serialize + ?Sized> Serialize for Bounded<&T> {
    #[inline]
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Bounded(to, self.1))
    }
}

type Name = &'static str;

/// Passes on the methods for values that contain no others.
macro_rules! leaves {
    ($($method:ident($($argument:ident: $type:ty),*))+) => {$(
        #[inline]
        fn $method(self, $($argument: $type),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument),*)
        }
    )+};
}

/// Passes on the methods for values that contain one other.
macro_rules! wrappers {
    ($($method:ident($($argument:ident: $type:ty),*))+) => {$(
        #[inline]
        fn $method<T: Serialize + ?Sized>(self, $($argument: $type,)* value: &T) -> Result<S::Ok, S::Error> {
            let below = self.1.descend().map_err(S::Error::custom)?;
            self.0.$method($($argument,)* &Bounded(value, below))
        }
    )+};
}

/// Passes on the methods that begin a compound value.
macro_rules! compounds {
    ($($method:ident($($argument:ident: $type:ty),*) -> $compound:ident)+) => {$(
        type $compound = Bounded<S::$compound>;

        #[inline]
        fn $method(self, $($argument: $type),*) -> Result<Self::$compound, S::Error> {
            let below = self.1.descend().map_err(S::Error::custom)?;
            Ok(Bounded(self.0.$method($($argument),*)?, below))
        }
    )+};
}

impl<S: Serializer> Serializer for Bounded<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    leaves! {
        serialize_bool(value: bool) serialize_char(value: char)
        serialize_f32(value: f32) serialize_f64(value: f64)
        serialize_i8(value: i8) serialize_i16(value: i16) serialize_i32(value: i32)
        serialize_i64(value: i64) serialize_i128(value: i128)
        serialize_u8(value: u8) serialize_u16(value: u16) serialize_u32(value: u32)
        serialize_u64(value: u64) serialize_u128(value: u128)
        serialize_str(value: &str) serialize_bytes(value: &[u8])
        serialize_none() serialize_unit() serialize_unit_struct(name: Name)
        serialize_unit_variant(name: Name, index: u32, variant: Name)
    }

    wrappers! {
        serialize_some()
        serialize_newtype_struct(name: Name)
        serialize_newtype_variant(name: Name, index: u32, variant: Name)
    }

    compounds! {
        serialize_seq(len: Option<usize>) -> SerializeSeq
        serialize_map(len: Option<usize>) -> SerializeMap
        serialize_tuple(len: usize) -> SerializeTuple
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct
        serialize_struct(name: Name, len: usize) -> SerializeStruct
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeTupleVariant
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeStructVariant
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

/// Passes on the parts of each kind of compound value.
macro_rules! parts {
    ($($compound:ident: $($method:ident($($key:ident)?)),+ $(=> $skip:ident)?;)+) => {$(
        impl<C: ser::$compound> ser::$compound for Bounded<C> {
            type Ok = C::Ok;
            type Error = C::Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Result<(), C::Error> {
                self.0.$method($($key,)? &Bounded(value, self.1))
            })+

            // Its reader would take the next field's bytes for it.
            $(fn $skip(&mut self, field: Name) -> Result<(), C::Error> {
                let cause = format!("bincode cannot leave out {field:?}; remove skip_serializing_if");
                Err(ser::Error::custom(cause))
            })?

            #[inline]
            fn end(self) -> Result<C::Ok, C::Error> {
                self.0.end()
            }
        }
    )+};
}

parts! {
    SerializeSeq: serialize_element();
    SerializeMap: serialize_key(), serialize_value();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeStruct: serialize_field(key) => skip_field;
    SerializeTupleVariant: serialize_field();
    SerializeStructVariant: serialize_field(key) => skip_field;
}
