//! Lets tonic's generated clients and servers run on Weir, by giving them the HTTP requests,
//! responses and bodies that they expect. None of that is on the wire.

mod body;
mod client;
pub(super) mod deframe;
#[cfg(feature = "grpc")]
pub(super) mod gateway;
pub(super) mod prefix;
mod server;
mod shortcut;

pub(super) use self::body::InboundBody;
pub(super) use self::server::{GrpcHandler, GrpcService, erase};
