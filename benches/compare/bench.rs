//! The loads of `weir bench`, so that Weir and the peers in Rust are measured by the very same code.
#![allow(dead_code)]

#[path = "../../crates/weir-cli/src/bench/bare.rs"]
pub(crate) mod bare;
#[path = "../../crates/weir-cli/src/bench/fan_out.rs"]
pub(crate) mod fan_out;
#[path = "../../crates/weir-cli/src/bench/idle.rs"]
pub(crate) mod idle;
#[path = "../../crates/weir-cli/src/bench/load.rs"]
pub(crate) mod load;
#[path = "../../crates/weir-cli/src/bench/one_way.rs"]
pub(crate) mod one_way;
#[path = "../../crates/weir-cli/src/bench/process.rs"]
pub(crate) mod process;
#[path = "../../crates/weir-cli/src/bench/real.rs"]
pub(crate) mod real;
#[path = "../../crates/weir-cli/src/bench/stream.rs"]
pub(crate) mod stream;
#[path = "../../crates/weir-cli/src/bench/stub.rs"]
pub(crate) mod stub;
