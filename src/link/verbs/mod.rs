//! The RDMA link: reliable connected queue pairs over libibverbs.
//!
//! | Module | Job |
//! |---|---|
//! | `bindings`, `sys` | The library, loaded at run time, and owners of its objects |
//! | `devices`, `route`, `address`, `pairing` | Which ports there are, which to use, and what the peer must know of them |
//! | `dimensions`, `memlock` | How large everything is, and the process's budget for it |
//! | `tracker` | Who owns each buffer and queue entry. It never touches the device |
//! | `link` | Does to each device what the tracker allows, and stripes connections over ports |
//! | `trunks` | The same device as a host's multiplexer uses it, for packets that are not its own |
//! | `examination` | Says what keeps a link from opening, and the remedy |
//!
//! For each port, a worker has one completion queue and four pools of buffers. It has a shared
//! receive queue for each lane if the device supports that. Otherwise each peer's slots are posted
//! for it alone, and its connection keeps to one port. No peer can read or write a pool directly.
//!
//! - One connection may have 80 µs of its port in flight. It gets at most half of a pool, so a
//!   stalled peer leaves the rest.
//! - The completion queue can hold the failure of every queue pair at once. Its size is fixed, so a
//!   worker's first link takes 1,024 peers, the next 4,096, and further ones 16,384 each.
//! - The NIC's timeout is long, to outlast an outage. So a send that stalls for 0.2 s is followed
//!   by an empty packet, which makes the peer's NIC ask for what it lacks. A bulk queue that is not
//!   shared has no slot for that, and waits for the timeout.
//! - On closing, sends have 20 ms to leave. The queue pairs then enter the error state, have 20 ms
//!   to report their last slot, and are destroyed. Only then are their buffers and quota reused.
//! - With 54 MiB of `memlock` or more, large pools ask for transparent huge pages. Memory is
//!   registered with relaxed ordering where the device has that.

#![allow(unsafe_code)]

mod address;
mod bindings;
mod devices;
mod dimensions;
mod error;
mod examination;
mod link;
mod memlock;
mod options;
mod pairing;
mod route;
mod sys;
mod tracker;
pub(crate) mod trunks;

pub(crate) use address::{PortAddress, QueuePairAddress, decode_all, encode_all};
pub(crate) use devices::Devices;
#[cfg(feature = "sim")]
pub(crate) use dimensions::{DeviceLimits, Dimensions, Share};
pub(crate) use error::VerbsError;
pub(crate) use examination::examine;
pub use examination::{Finding, RdmaPort, Severity};
pub(crate) use link::VerbsLink;
pub(crate) use memlock::expect_release_by;
pub(crate) use options::{MAX_SERVICE_LEVEL, Priority, VerbsOptions};
pub(crate) use route::{Locality, Route, distinct_ports, plan_paths};
