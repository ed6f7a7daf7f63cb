//! Lets tonic's generated clients and servers run on Weir, by giving them the HTTP requests,
//! responses and bodies that they expect. None of that is on the wire.

mod client;
#[cfg(feature = "grpc")]
pub(super) mod gateway;
mod server;

pub(super) use self::server::{GrpcMethod, GrpcService, erase};
