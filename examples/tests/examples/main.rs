//! Runs the examples as a user does, each in a process of its own.
//!
//! `cargo test` builds them first. `cargo test --test examples` does not, so leave that option out.

mod kv;
mod process;
mod tours;
