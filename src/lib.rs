//! Async RPC over RDMA, shared memory and TCP, for unchanged tonic services.

pub mod congestion;
mod link;
#[cfg(feature = "sim")]
pub mod sim;
mod units;
