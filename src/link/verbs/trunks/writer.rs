//! Turns a batch of packets for one queue pair into work requests.
//!
//! Consecutive packets for one ring make a *run*. Only the last carries immediate data, which counts
//! them. So the peer's multiplexer takes one completion, and posts one receive, for the whole run.

use std::{iter, ptr};

use super::buffers::Slots;
use super::factory::{CONTROL_ENTRIES, SEND_DEPTH};
use super::queues::{Hold, Queues, WorkQueue};
use crate::link::trunk::{LocalKey, Packet, Payload, Sent, TAG_LIMIT, Writer};
use crate::link::verbs::sys::{Chain, QueuePair, Segment, SendRequest};
use crate::link::verbs::tracker::Work;
use crate::units::Lane;

/// Sends that hold nothing ask for one completion in this many.
const SIGNAL_EVERY: usize = SEND_DEPTH[0] / 2;
const _: () = assert!(SEND_DEPTH[0] <= (u32::MAX / TAG_LIMIT) as usize + 1, "a run can be counted");
const NOTHING: Segment = Segment { start: ptr::null_mut(), length: 0, key: 0 };

/// What all the trunks of a port send with, on one lane.
pub(super) struct Outlet {
    /// For sends that are copied.
    pub(super) staging: Slots,
    /// How many payloads the device is reading in place.
    pub(super) in_place: usize,
    /// The batch's inline payloads. It never grows meanwhile, so pointers into it stay valid.
    inline: Vec<u8>,
}

impl Outlet {
    pub(super) fn new(staging: Slots) -> Self {
        Self { staging, in_place: 0, inline: Vec::new() }
    }
}

pub(crate) struct LaneWriter<'a> {
    pair: &'a QueuePair,
    sends: &'a mut WorkQueue,
    outlet: &'a mut Outlet,
    chain: &'a mut Chain,
    depth: usize,
    inline_bytes: usize,
    wants_completion: bool,
    /// The immediate data of the newest packet, if that is for a ring.
    run: Option<u32>,
}

impl<'a> LaneWriter<'a> {
    #[inline(always)]
    pub(super) fn new(
        queues: &'a mut Queues,
        lane: Lane,
        outlet: &'a mut Outlet,
        chain: &'a mut Chain,
    ) -> Self {
        let (depth, inline_bytes) = match lane {
            Lane::Short if queues.is_draining => (0, 0),
            Lane::Short => (SEND_DEPTH[0] - CONTROL_ENTRIES, queues.inline_bytes),
            Lane::Bulk => (SEND_DEPTH[1], 0),
        };
        outlet.inline.clear();
        outlet.inline.reserve(depth * inline_bytes);
        let (pair, sends) = (&queues.pairs.pairs[lane.index()], &mut queues.sends[lane.index()]);
        Self {
            pair,
            sends,
            outlet,
            chain,
            depth,
            inline_bytes,
            wants_completion: lane == Lane::Bulk,
            run: None,
        }
    }

    /// Sends an empty packet that wakes nobody, and that asks for a completion.
    pub(super) fn nudge(self) -> Result<(), String> {
        self.chain.push_send(SendRequest {
            work: Work::Send { sequence: self.sends.push(Hold::Nothing) },
            segment: NOTHING,
            immediate: None,
            target: None,
            solicited: false,
            inline: false,
            signalled: false,
        });
        Self { wants_completion: true, ..self }.finish()
    }
}

#[inline(never)]
fn stage(staging: &mut Slots, payload: Payload<'_>) -> (Segment, u32) {
    let (slot, len) = (staging.take(), payload.len());
    let segment = staging.segment(slot, len);
    let source = match payload {
        Payload::Bytes(bytes) => bytes.as_ptr(),
        Payload::Shared(span, _) => span.start(),
    };
    // SAFETY: a payload has `len` bytes, as the segment does, and the slot was free.
    unsafe { ptr::copy_nonoverlapping(source, segment.start, len) };
    (segment, slot)
}

impl Writer for LaneWriter<'_> {
    #[inline(always)]
    fn has_room(&self, len: usize, is_pinned: bool) -> bool {
        self.sends.len() < self.depth
            && (is_pinned
                || len <= self.inline_bytes
                || self.outlet.staging.has_one_for(self.sends.slots()))
    }

    #[inline(always)]
    fn send(&mut self, Packet { tag, payload, target, receipt }: Packet<'_>) -> Sent {
        let (Outlet { staging, in_place, inline }, len) = (&mut *self.outlet, payload.len());
        let length = len as u32;
        let (segment, hold, sent) = match payload {
            _ if len <= self.inline_bytes => {
                let offset = inline.len();
                assert!(len <= inline.capacity() - offset);
                payload.append_to(inline);
                let start = inline.as_mut_ptr().wrapping_add(offset);
                (Segment { start, length, key: 0 }, Hold::Nothing, Sent::Inline)
            }
            Payload::Shared(span, Some(LocalKey(key))) => {
                *in_place += 1;
                (
                    Segment { start: span.start(), length, key },
                    Hold::Payload(receipt),
                    Sent::InPlace,
                )
            }
            _ => {
                let (segment, slot) = stage(staging, payload);
                (segment, Hold::Slot(slot), Sent::Copied)
            }
        };
        self.wants_completion |= sent != Sent::Inline;
        let run = self.run.filter(|run| target.is_some() && run % TAG_LIMIT == tag);
        run.inspect(|_| self.chain.silence_last_write());
        let immediate = run.map_or(tag, |run| run + TAG_LIMIT);
        self.run = target.map(|_| immediate);
        self.chain.push_send(SendRequest {
            work: Work::Send { sequence: self.sends.push(hold) },
            segment,
            immediate: Some(immediate),
            target: target.map(|slot| (slot.address, slot.key)),
            solicited: true,
            inline: sent == Sent::Inline && len > 0,
            signalled: false,
        });
        sent
    }

    #[inline(always)]
    fn finish(self) -> Result<(), String> {
        let count = self.chain.send_count();
        self.sends.unsignalled += count;
        if count > 0 && (self.wants_completion || self.sends.unsignalled >= SIGNAL_EVERY) {
            self.chain.signal_last();
            self.sends.unsignalled = 0;
        }
        // SAFETY: inline payloads are in the outlet, and a slot is held until its send completes. The
        // rest is shared memory, which no reference covers, and which its key guards if it has gone.
        unsafe { self.pair.post(self.chain, iter::empty()) }.map_err(|error| error.to_string())
    }
}
