//! The RDMA link: reliable connected queue pairs over libibverbs.
//!
//! | Module | Job |
//! |---|---|
//! | `bindings`, `sys` | The library, loaded at run time, and owners of its objects |
//! | `route`, `address` | Which port to use, and what the peer must know of it |
//! | `dimensions`, `memlock` | How large everything is, and the process's budget for it |
//! | `tracker` | Who owns each buffer and queue entry. It never touches the device |
//! | `link` | Does to the device what the tracker allows |
//! | `examination` | Says what keeps a link from opening, and the remedy |

#![allow(unsafe_code)]

mod address;
mod bindings;
mod dimensions;
mod error;
mod examination;
mod link;
mod memlock;
mod options;
mod route;
mod sys;
mod tracker;

pub(crate) use address::QueuePairAddress;
#[cfg(feature = "sim")]
pub(crate) use dimensions::DEFAULT_BULK_QUOTA;
pub(crate) use error::VerbsError;
pub(crate) use examination::examine;
pub use examination::{Finding, Severity};
pub(crate) use link::VerbsLink;
pub(crate) use options::{MAX_SERVICE_LEVEL, Priority, VerbsOptions};
pub(crate) use route::Route;
