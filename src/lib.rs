//! Async RPC over RDMA, shared memory and TCP, for unchanged tonic services.

mod buffer;
pub mod congestion;
mod link;
mod protocol;
mod units;
