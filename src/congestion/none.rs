//! `none`: quota alone limits the traffic.

use super::{Controller, Pace, Receiver, Sender, Time};

#[derive(Debug)]
pub(super) struct Unrestrained;

impl Controller for Unrestrained {
    fn summary(&self) -> &str {
        "Quota alone limits the traffic"
    }
}

impl Sender for Unrestrained {
    fn pace(&mut self, _: Time) -> Pace {
        Pace::UNLIMITED
    }
}

impl Receiver for Unrestrained {}
