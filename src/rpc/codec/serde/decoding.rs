//! Stands between bincode and a type that is being decoded, and bounds what a peer's bytes can
//! make them do: how deep they recurse, how many items they make, and what they allocate.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::depth::Depth;

/// Items such as `()` take no bytes, so the size of a message does not bound their number.
const MAX_EMPTY_ITEMS: usize = 1 << 16;

/// How many more items the sequences and maps of one message may claim to have.
pub(super) struct ItemBudget(Cell<usize>);

impl ItemBudget {
    pub(super) fn for_message(bytes: usize) -> Self {
        Self(Cell::new(bytes.saturating_add(MAX_EMPTY_ITEMS)))
    }

    #[inline]
    fn spend<E: Error>(&self, items: Option<usize>) -> Result<(), E> {
        let items = items.unwrap_or(0);
        let left = self.0.get().checked_sub(items).ok_or_else(|| too_many(items))?;
        self.0.set(left);
        Ok(())
    }
}

#[cold]
fn too_many<E: Error>(items: usize) -> E {
    E::custom(format_args!("it claims {items} items, which is more than its bytes can hold"))
}

/// Wraps a seed, a deserializer, a visitor or an accessor, and wraps in turn whichever of those it
/// passes on.
pub(super) struct Bounded<'a, T> {
    inner: T,
    bounds: Bounds<'a>,
}

#[derive(Clone, Copy)]
struct Bounds<'a> {
    depth: Depth,
    items: &'a ItemBudget,
}

impl<'a, T> Bounded<'a, T> {
    pub(super) fn new(seed: T, items: &'a ItemBudget) -> Self {
        Bounds { depth: Depth::TOP, items }.on(seed)
    }
}

impl<'a> Bounds<'a> {
    #[inline]
    fn on<T>(self, inner: T) -> Bounded<'a, T> {
        Bounded { inner, bounds: self }
    }

    #[inline]
    fn descend<E: Error>(self) -> Result<Self, E> {
        Ok(Self { depth: self.depth.descend().map_err(E::custom)?, ..self })
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Bounded<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.bounds.on(from))
    }
}

/// Passes on the methods for values that contain no others.
macro_rules! leaves {
    ($($method:ident($($argument:ident: $type:ty),*))+) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method($($argument,)* visitor)
        }
    )+};
}

/// Passes on the methods for values whose type says how many others they contain.
macro_rules! branches {
    ($($method:ident($($argument:ident: $type:ty),*))+) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($argument,)* self.bounds.on(visitor))
        }
    )+};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Bounded<'_, D> {
    type Error = D::Error;

    leaves! {
        deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_bytes() deserialize_unit()
        deserialize_unit_struct(name: &'static str)
        // bincode refuses these three.
        deserialize_any() deserialize_identifier() deserialize_ignored_any()
    }

    branches! {
        deserialize_option()
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_seq(Collection(self.bounds.on(visitor)))
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_map(Collection(self.bounds.on(visitor)))
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_str(Owning(visitor))
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_bytes(Owning(visitor))
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Bounded<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    #[inline]
    fn visit_none<E: Error>(self) -> Result<V::Value, E> {
        self.inner.visit_none()
    }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, from: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.bounds.descend()?.on(from))
    }

    #[inline]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.bounds.descend()?.on(from))
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.bounds.descend()?.on(items))
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.bounds.descend()?.on(entries))
    }

    /// It is the variant's fields that are a level down.
    #[inline]
    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.bounds.on(variant))
    }
}

/// Visits a sequence or a map, whose length is the peer's claim.
struct Collection<'a, V>(Bounded<'a, V>);

impl<'de, V: Visitor<'de>> Visitor<'de> for Collection<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.0.bounds.items.spend(items.size_hint())?;
        self.0.visit_seq(items)
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.0.bounds.items.spend(entries.size_hint())?;
        self.0.visit_map(entries)
    }
}

/// Copies text or bytes that have been found in the message. Asked for an owned value, bincode
/// would allocate the claimed length before it looked.
struct Owning<V>(V);

impl<'de, V: Visitor<'de>> Visitor<'de> for Owning<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    #[inline]
    fn visit_str<E: Error>(self, text: &str) -> Result<V::Value, E> {
        self.0.visit_string(text.into())
    }

    #[inline]
    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<V::Value, E> {
        self.0.visit_byte_buf(bytes.into())
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.bounds.on(seed))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.bounds.on(seed))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.bounds.on(seed))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Bounded<'a, A> {
    type Error = A::Error;
    type Variant = Bounded<'a, A::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let (tag, fields) = self.inner.variant_seed(seed)?;
        Ok((tag, self.bounds.on(fields)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    branches! {
        tuple_variant(len: usize)
        struct_variant(fields: &'static [&'static str])
    }

    #[inline]
    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.bounds.descend()?.on(seed))
    }
}
