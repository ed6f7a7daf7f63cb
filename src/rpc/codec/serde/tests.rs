//! What the serde codec takes, and what it refuses.

use std::collections::{BTreeMap, HashSet};
use std::ffi::CString;
use std::fmt::Debug;
use std::net::IpAddr;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Bincode;
use crate::codec::Codec;

/// The bytes that bincode itself writes, with no limit.
fn unchecked(value: &impl Serialize) -> Bytes {
    let format = bincode::config::standard().with_fixed_int_encoding();
    bincode::serde::encode_to_vec(value, format).unwrap().into()
}

fn refusal<T: Serialize + DeserializeOwned>(bytes: impl Into<Bytes>) -> String {
    let outcome: Result<T, _> = Bincode::decode(bytes.into());
    outcome.err().expect("it was decoded").message().into()
}

fn assert_crosses<T: Serialize + DeserializeOwned + Clone + Debug + PartialEq>(value: T) {
    let bytes = Bincode::encode(value.clone()).unwrap();
    assert!(bytes == unchecked(&value));
    assert!(<Bincode as Codec<T>>::decode(bytes).unwrap() == value);
}

/// Recurses in each way that serde has.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Newtype(Box<Tree>),
    Tuple(u8, Box<Tree>),
    Struct { inner: Box<Tree> },
    Optional(Option<Box<Tree>>),
    Sequence(Vec<Tree>),
    Keys(BTreeMap<Tree, u8>),
    Values(BTreeMap<u8, Tree>),
    InTuple(Box<(Tree,)>),
    InNewtype(Box<Newtype>),
    InPair(Box<Pair>),
    InStruct(Box<Struct>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Newtype(Tree);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Pair(u8, Tree);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Struct {
    inner: Tree,
}

/// How many levels a way of wrapping a tree adds, and that way.
type Wrapping = (usize, fn(Tree) -> Tree);

const WRAPPINGS: [Wrapping; 11] = [
    (1, |tree| Tree::Newtype(tree.into())),
    (1, |tree| Tree::Tuple(7, tree.into())),
    (1, |tree| Tree::Struct { inner: tree.into() }),
    (2, |tree| Tree::Optional(Some(tree.into()))),
    (2, |tree| Tree::Sequence(vec![tree])),
    (2, |tree| Tree::Keys([(tree, 7)].into())),
    (2, |tree| Tree::Values([(7, tree)].into())),
    (2, |tree| Tree::InTuple((tree,).into())),
    (2, |tree| Tree::InNewtype(Newtype(tree).into())),
    (2, |tree| Tree::InPair(Pair(7, tree).into())),
    (2, |tree| Tree::InStruct(Struct { inner: tree }.into())),
];

#[test]
fn every_kind_of_nesting_ends_at_the_same_depth_in_both_directions() {
    for (levels, wrap) in WRAPPINGS {
        let deepest = (0..256 / levels).fold(Tree::Leaf, |tree, _| wrap(tree));
        assert_crosses(deepest.clone());
        let too_deep = Tree::Newtype(deepest.into());
        let decoding = refusal::<Tree>(unchecked(&too_deep));
        assert!(!Bincode::encode_small(&too_deep, usize::MAX, &mut Vec::new()));
        let encoding = Bincode::encode(too_deep).unwrap_err();
        for cause in [&decoding, encoding.message()] {
            assert!(cause.ends_with("it is nested more than 256 levels deep"), "{cause}");
        }
    }
}

#[test]
fn a_type_with_large_levels_stops_before_the_stack_does() {
    #[derive(Serialize, Deserialize)]
    struct Heavy {
        pages: Option<[[[u64; 32]; 32]; 2]>,
        next: Option<Box<Heavy>>,
    }

    let bytes = [[0, 1].repeat(120), vec![0, 0]].concat();
    let thread = std::thread::Builder::new().stack_size(2 << 20);
    let cause = thread.spawn(|| refusal::<Heavy>(bytes)).unwrap().join().unwrap();
    assert!(cause.contains("more than 1 MiB of stack"), "{cause}");
}

#[test]
fn a_length_that_the_bytes_cannot_hold_is_refused_before_it_is_allocated() {
    let claim = || (1_u64 << 60).to_le_bytes().to_vec();
    for cause in [refusal::<String>(claim()), refusal::<CString>(claim())] {
        assert!(cause.ends_with("it ends too soon"), "{cause}");
    }
    for cause in [
        refusal::<Vec<u8>>(claim()),
        refusal::<Vec<()>>(claim()),
        refusal::<HashSet<()>>(claim()),
        refusal::<BTreeMap<(), ()>>(claim()),
    ] {
        assert!(cause.contains("claims 1152921504606846976 items"), "{cause}");
    }
}

#[test]
fn items_that_take_no_bytes_are_counted_over_the_whole_message() {
    assert_crosses(vec![(); 65_536]);
    let cause = refusal::<Vec<Vec<()>>>(unchecked(&vec![vec![(); 40_000]; 2]));
    assert!(cause.contains("claims 40000 items"), "{cause}");
}

#[test]
fn ordinary_values_have_the_bytes_that_bincode_gives_them() {
    assert_crosses((true, 'é', -1.5_f32, 2.5_f64, (), None::<u8>, Ok::<_, ()>(3_u8)));
    assert_crosses((-1_i8, -2_i16, -3_i32, -4_i64, i128::MIN, 2_u16, 3_u32, 4_u64, u128::MAX));
    assert_crosses((CString::from(c"bytes"), IpAddr::from([10, 0, 0, 1])));
    assert_crosses(vec![vec![7_u8; 50_000]; 3]);
}

#[test]
fn long_texts_are_read() {
    for size in [0xffff, 0x1_0000, 0x3f_ffff, 0x40_0000] {
        assert_crosses("x".repeat(size - 8));
    }
}

#[test]
fn bytes_of_another_type_are_not_half_read() {
    let cause = refusal::<u32>(unchecked(&7_u64));
    assert!(cause.contains("not a u32"), "{cause}");
}

#[test]
fn a_field_that_is_left_out_fails_the_encoding() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
        count: u16,
    }

    assert_crosses(Sparse { note: Some(1), count: 1 });
    let refusal = Bincode::encode(Sparse { note: None, count: 1 }).unwrap_err();
    assert!(refusal.message().contains("cannot leave out \"note\""), "{refusal:?}");
}
