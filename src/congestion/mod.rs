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
//!
//! A controller is chosen by a *spec*: its name, then any parameters, as in
//! `dcqcn:g=0.004,min-rate=100Mbps`. Code can register typed settings under a name instead:
//!
//! ```
//! use weir_rpc::congestion::{self, Dcqcn, Rate};
//!
//! congestion::register("gentle", Dcqcn::default().g(0.004).min_rate(Rate::from_gbps(0.1)))?;
//! # Ok::<(), congestion::RegistryError>(())
//! ```

mod arbiter;
#[cfg(any(test, feature = "_benchmarks"))]
pub(crate) mod benchmarks;
mod dcqcn;
mod guard;
mod hpcc;
mod pacc;
mod parameters;
mod registry;
mod rtt_dcqcn;
mod seam;
mod shaped_quota;
#[cfg(feature = "serde")]
mod spec;
mod swift;
#[cfg(test)]
mod tests;
mod timely;
mod tuning;

pub(crate) use arbiter::{Arbiter, Lease, PeerGroup, Sending};
pub use dcqcn::Dcqcn;
pub(crate) use guard::{Faults, Guarded};
pub use hpcc::Hpcc;
pub use pacc::Pacc;
pub use parameters::{Parameter, ParameterError};
pub use registry::{DEFAULT, RegistryError, lookup, names, register};
pub(crate) use registry::{is_built_in, name_in};
pub use rtt_dcqcn::RttDcqcn;
pub use seam::{
    Arrival, Controller, Demand, Feedback, Grant, Hop, Loss, Pace, Path, Receiver, Sender, Signals,
};
pub use shaped_quota::{Conditions, ShapedQuota};
#[cfg(feature = "serde")]
pub use spec::Spec;
pub use swift::Swift;
pub use timely::Timely;

pub use crate::units::{ConnectionId, Lane, Rate, Time};
