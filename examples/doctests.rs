//! Has `cargo test` compile the snippets in the user guide.

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;
