//! What a multiplexer asks of its connections to other hosts, which are called *trunks*.
//!
//! A trunk has two ordered lanes. A short packet carries a tag, and needs no warning. A bulk packet is
//! sent only when its receiver has asked for it, so that it can land where it belongs.

use super::Unread;
use super::shm::Span;
use super::shm::segment::CHUNK_BYTES;
use crate::units::{Lane, SHORT_SLOT_BYTES};

/// Room for what encryption adds to a packet.
const SEAL_BYTES: usize = 64;
/// The largest packet on each lane that is not sent from, and into, pinned memory.
pub(crate) const PACKET_BYTES: [usize; 2] =
    [SHORT_SLOT_BYTES + SEAL_BYTES, CHUNK_BYTES + SEAL_BYTES];
/// The most bulk packets that one end of a trunk may have asked for and not received.
pub(crate) const MAX_FETCHES: usize = 8;

/// Tags are below this. In a write's immediate data, the higher bits say how many packets came
/// before it in its run.
pub(crate) const TAG_LIMIT: u32 = 1 << 27;

/// Identifies a trunk. The numbers are small and dense, and are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TrunkId(pub(crate) u32);

impl TrunkId {
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A device's key for memory that is registered with it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalKey(pub(super) u32);

/// A slot of a ring that the peer has opened to this trunk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemoteSlot {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    /// The multiplexer's own bytes.
    Bytes(&'a [u8]),
    /// A process's bytes, with their key if they are pinned.
    Shared(Span<'a>, Option<LocalKey>),
}

impl Payload<'_> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Shared(span, _) => span.len(),
        }
    }

    #[inline]
    pub(crate) fn append_to(&self, out: &mut Vec<u8>) {
        match self {
            Self::Bytes(bytes) => out.extend_from_slice(bytes),
            Self::Shared(span, _) => span.append_to(out),
        }
    }
}

/// How a payload has been sent, which tells when its memory is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    /// The NIC reads it where it lies. It must stay there until [`Events::sent`].
    InPlace,
    /// It was small enough to go in the work request itself.
    Inline,
    Copied,
}

/// Writes a batch of packets to one lane of a trunk, over RDMA or over TCP. No method blocks.
pub(crate) trait Writer {
    /// Whether a payload of `len` bytes can be sent.
    fn has_room(&self, len: usize, is_pinned: bool) -> bool;

    /// Adds a packet, after `has_room` has agreed.
    fn send(&mut self, packet: Packet<'_>) -> Sent;

    /// Starts the batch.
    fn finish(self) -> Result<(), String>;
}

#[derive(Clone, Copy)]
pub(crate) struct Packet<'a> {
    pub(crate) tag: u32,
    pub(crate) payload: Payload<'a>,
    /// The slot to write the packet to, or `None` to send it to the peer's inbox.
    pub(crate) target: Option<RemoteSlot>,
    /// A number of the caller's, which comes back in [`Events::sent`].
    pub(crate) receipt: u32,
}

/// A bulk packet that has come.
#[derive(Clone, Copy)]
pub(crate) enum Arrived<'a> {
    /// In the multiplexer's own memory.
    Bytes(&'a [u8]),
    /// This many bytes are in a process's memory already.
    InPlace(usize),
}

/// Receives the events of trunks: packets, completions and failures.
pub(crate) trait Events {
    /// A short packet has come into the multiplexer's own memory.
    fn packet(&mut self, trunk: TrunkId, tag: u32, packet: &[u8]);

    /// The next `count` slots of a ring have been filled.
    fn written(&mut self, trunk: TrunkId, tag: u32, count: u32);

    /// The oldest bulk packet that was expected has come.
    fn fetched(&mut self, trunk: TrunkId, packet: Arrived<'_>);

    /// The lane's oldest payload that was sent in place is free again.
    fn sent(&mut self, trunk: TrunkId, lane: Lane, receipt: u32);

    /// A send queue that had no room to open a ring has emptied.
    fn drained(&mut self);

    /// The trunk is unusable, and must be closed. May be reported more than once.
    fn failed(&mut self, trunk: TrunkId, cause: String);

    /// A closed trunk touches no memory any more.
    fn closed(&mut self, trunk: TrunkId);
}
