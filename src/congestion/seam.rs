//! The traits that a controller implements, and what passes through them.

use std::fmt::Debug;
use std::time::Duration;

use super::none::Unrestrained;
use crate::units::{ConnectionId, Lane, Rate, Time};

/// A congestion control algorithm with its parameters. A half left out restrains nothing.
pub trait Controller: Debug + Send + Sync + 'static {
    /// Makes the sending half of one connection.
    fn sender(&self, path: &Path) -> Box<dyn Sender> {
        let _ = path;
        Box::new(Unrestrained)
    }

    /// Makes the receiving half, which all of an endpoint's connections on one link share.
    fn receiver(&self, path: &Path) -> Box<dyn Receiver> {
        let _ = path;
        Box::new(Unrestrained)
    }
}

/// Decides how fast one connection sends.
///
/// There are no timers: a sender that has periodic rules catches up with `now` when it is called.
pub trait Sender: Send {
    /// Data has been handed to the link.
    fn on_sent(&mut self, now: Time, bytes: u64) {
        let _ = (now, bytes);
    }

    /// The peer has reported on earlier data.
    fn on_feedback(&mut self, now: Time, feedback: &Feedback) {
        let _ = (now, feedback);
    }

    /// The limits that hold now.
    fn pace(&mut self, now: Time) -> Pace;
}

/// Decides how much quota an endpoint hands out, and when.
pub trait Receiver: Send {
    /// Data has arrived. Returns whether to notify its sender of congestion.
    fn on_arrival(&mut self, now: Time, arrival: &Arrival) -> bool {
        let _ = now;
        arrival.marked
    }

    /// A connection has closed, and its identifier may be used again.
    fn on_close(&mut self, connection: ConnectionId) {
        let _ = connection;
    }

    /// How many short packets each of `active_senders` may have outstanding unasked.
    ///
    /// A connection always keeps one, and never gets more than its share of the posted buffers.
    fn allowance(&mut self, now: Time, active_senders: u32) -> u32 {
        let _ = (now, active_senders);
        u32::MAX
    }

    /// A buffer is free for one chunk of a large message. [`Grant::Now`] is always acted on.
    fn poll_grant(&mut self, now: Time, demand: &Demand) -> Grant {
        let _ = now;
        Grant::Now(demand.bytes)
    }
}

/// What is known of a link before any traffic has crossed it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Path {
    /// The port's rate. On links that have none, a figure that they do not exceed.
    pub line_rate: Rate,
    /// The round trip when nothing is queued: an estimate on live links.
    pub base_rtt: Duration,
    /// The payload of a full packet on the wire, in bytes.
    pub mtu: u32,
}

impl Path {
    /// Describes a path.
    pub fn new(line_rate: Rate, base_rtt: Duration, mtu: u32) -> Self {
        Self { line_rate, base_rtt, mtu }
    }
}

/// A receiver's report to a sender.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Feedback {
    /// Bytes that arrived since the last report.
    pub acked_bytes: u64,
    /// The newest data's round trip, less the time for which the receiver held the report back.
    pub rtt: Option<Duration>,
    /// Whether the receiver gave notice of congestion.
    pub congested: bool,
}

/// A sender's limits. Control frames are exempt from both.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pace {
    /// The rate at which packets are spaced.
    pub rate: Option<Rate>,
    /// A packet may leave only while fewer bytes than this are unacknowledged, or none are.
    pub window_bytes: Option<u64>,
}

impl Pace {
    /// Send whatever quota allows.
    pub const UNLIMITED: Self = Self { rate: None, window_bytes: None };

    /// Limits the rate.
    pub const fn with_rate(self, rate: Rate) -> Self {
        Self { rate: Some(rate), ..self }
    }

    /// Limits the bytes in flight.
    pub const fn with_window(self, bytes: u64) -> Self {
        Self { window_bytes: Some(bytes), ..self }
    }
}

/// One packet of data, as its receiver sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Arrival {
    /// The connection that it came on.
    pub connection: ConnectionId,
    /// The lane that it came on.
    pub lane: Lane,
    /// Its size.
    pub bytes: u64,
    /// For a chunk, the time since its grant, less the time for which the sender held it back.
    pub rtt: Option<Duration>,
    /// Whether it met a queue that was long enough to mark it.
    pub marked: bool,
}

/// The chunk that is next in line for a grant.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Demand {
    /// The connection that would send it.
    pub connection: ConnectionId,
    /// The most that this grant can cover.
    pub bytes: u64,
    /// Bytes granted to all connections that have not arrived yet.
    pub granted_bytes: u64,
    /// The part of `granted_bytes` that this connection holds.
    pub connection_granted_bytes: u64,
    /// How many connections have large messages under way.
    pub senders: u32,
}

/// A receiver's answer to a [`Demand`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grant {
    /// Grant this many bytes: at least one, and at most what was asked.
    Now(u64),
    /// Grant nothing to anyone. Ask again at this time, or when data arrives.
    At(Time),
    /// Pass this connection over until data arrives. If none is on its way, that would be never,
    /// so the chunk is granted.
    Later,
}
