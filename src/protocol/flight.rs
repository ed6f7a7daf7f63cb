//! Bounds the chunks that a sender has in flight, while its controller looks for a rate.
//!
//! A port's rate can be a thousand times a bottleneck's, which would overflow long before a rate had
//! been cut that far. So the bound starts small, and grows only while the queue is short of what a
//! switch can hold. Shorter queues are the controller's business.

use std::time::Duration;

use crate::congestion::{Controller, Path, Signals};

const LEAST_BYTES: u64 = 16 << 10;
/// Few switches can queue for much longer than this at the speed of their ports.
const LONGEST_QUEUE: Duration = Duration::from_micros(100);

#[derive(Debug)]
pub(super) struct FlightBound {
    bytes: u64,
}

impl FlightBound {
    /// None where nothing can overflow, or where the controller does not listen to the network.
    pub(super) fn new(controller: &dyn Controller, path: &Path) -> Option<Self> {
        let needs = controller.needs();
        let listens = needs.contains(Signals::DELAY) || needs.contains(Signals::MARKS);
        (listens && path.is_live_fabric()).then_some(Self { bytes: LEAST_BYTES })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Of the bytes `in_flight`, some have `arrived`. A round trip adds an eighth or takes half.
    pub(super) fn on_report(
        &mut self,
        in_flight: u64,
        arrived: u64,
        queueing: Duration,
        path: &Path,
    ) {
        if queueing > LONGEST_QUEUE.max(path.tolerance(path.base_rtt)) {
            self.bytes = self.bytes.saturating_sub(arrived / 2).max(LEAST_BYTES);
        } else if in_flight >= self.bytes {
            self.bytes += arrived / 8;
        }
    }
}
