//! Congestion control: the policy that decides when to grant quota and when to send.
//!
//! Quota is what keeps a receiver safe, and no controller can exceed it. A controller only holds
//! traffic back further. It is handed the time and does no I/O, so a simulator can drive it too.
//!
//! A [`Controller`] makes two halves. Traffic in each direction obeys both the [`Sender`] of the
//! endpoint that it leaves and the [`Receiver`] of the endpoint that it reaches, so two endpoints
//! need not choose alike.
//!
//! ```
//! use weir_rpc::congestion::{self, Controller, Pace, Path, Rate, Sender, Time};
//!
//! #[derive(Clone, Copy, Debug)]
//! struct FixedRate(Rate);
//!
//! impl Controller for FixedRate {
//!     fn sender(&self, _: &Path) -> Box<dyn Sender> {
//!         Box::new(*self)
//!     }
//! }
//!
//! impl Sender for FixedRate {
//!     fn pace(&mut self, _: Time) -> Pace {
//!         Pace::UNLIMITED.with_rate(self.0)
//!     }
//! }
//!
//! congestion::register("one-gigabit", FixedRate(Rate::from_gbps(1.0)))?;
//! # Ok::<(), congestion::RegistryError>(())
//! ```

mod none;
mod registry;
mod seam;
mod shaped_quota;

pub(crate) use registry::{DEFAULT, lookup};
pub use registry::{RegistryError, names, register};
pub use seam::{Arrival, Controller, Demand, Feedback, Grant, Pace, Path, Receiver, Sender};

pub use crate::units::{ConnectionId, Lane, Rate, Time};
