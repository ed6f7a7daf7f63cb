//! One lane of a session, as the streaming call that carries it on a trunk.
//!
//! A packet is a message. So the trunk gathers the short packets of many processes into one of its
//! own, and grants the bulk ones on its bulk lane, under its own quota and controller.

use std::task::Waker;

use bytes::Bytes;

use crate::link::mux::PACKET_BYTES;
use crate::protocol::{
    CallError, CallKey, Cause, Item, ItemKind, Label, MAX_INLINE_BYTES, NoWire, Protocol, Read,
    ResetCause,
};
use crate::units::{Lane, Time};

/// A short packet can be a few bytes too long to go without a grant. It then goes as two messages,
/// of which the first has this label.
const FIRST_PART: Label = Label { compressed: true, ..Label::MESSAGE };
const MAX_CAUSE_BYTES: usize = 512;

/// What a session carries.
#[derive(Debug)]
pub(super) enum Cargo {
    Packet(Bytes),
    /// Why it is over. Only on the short lane, behind the last packet.
    End(Bytes),
}

impl Cargo {
    pub(super) fn end(cause: impl ToString) -> Self {
        let mut cause = cause.to_string().into_bytes();
        cause.truncate(MAX_CAUSE_BYTES);
        Self::End(cause.into())
    }

    pub(super) fn bytes(&self) -> &Bytes {
        let (Self::Packet(bytes) | Self::End(bytes)) = self;
        bytes
    }
}

/// Whoever has it holds the call, and must release that.
pub(super) struct Leg {
    pub(super) call: CallKey,
    /// For whatever happens to the call.
    pub(super) waker: Waker,
    /// Its items that are waiting in the trunk's protocol, when they were last counted.
    pub(super) unsent: usize,
    first_part: Option<Bytes>,
    /// An item that came with the call's head, and was read with it.
    pub(super) early: Option<Item>,
}

impl Leg {
    pub(super) fn new(call: CallKey, waker: Waker) -> Self {
        Self { call, waker, unsent: 0, first_part: None, early: None }
    }

    /// Writes one item, when the call is writable. Returns what is left for the next.
    pub(super) fn write(
        &self,
        now: Time,
        protocol: &mut Protocol,
        lane: Lane,
        cargo: Cargo,
    ) -> Option<Cargo> {
        let (label, bytes, rest) = match cargo {
            Cargo::End(cause) => (Label::TAIL, cause, None),
            Cargo::Packet(mut packet) if lane == Lane::Short && packet.len() > MAX_INLINE_BYTES => {
                (FIRST_PART, packet.split_to(MAX_INLINE_BYTES), Some(Cargo::Packet(packet)))
            }
            Cargo::Packet(packet) => {
                (Label { is_background: true, ..Label::MESSAGE }, packet, None)
            }
        };
        protocol.write(now, self.call, &[Item { label, bytes }.as_ref()], &mut NoWire);
        rest
    }

    /// Must not be called again after the end.
    pub(super) fn read(&mut self, protocol: &mut Protocol, lane: Lane) -> Option<Cargo> {
        let most = PACKET_BYTES[lane.index()];
        let nonsense = || Some(Cargo::end("the other host's multiplexer sent a malformed packet"));
        loop {
            let early = self.early.take().map(|item| Ok(Read::Item(item)));
            let Item { label, bytes } =
                match early.unwrap_or_else(|| protocol.read(self.call, most)) {
                    Ok(Read::Item(item)) => item,
                    Ok(Read::Pending) => return None,
                    Ok(Read::Announced { size, .. }) if size <= most => return None,
                    Ok(Read::Announced { .. } | Read::End) => return nonsense(),
                    Err(error) => return cause_of(&error, lane).map(Cargo::end),
                };
            let packet = match (label.kind, self.first_part.take()) {
                (ItemKind::Tail, _) => return Some(Cargo::end(String::from_utf8_lossy(&bytes))),
                (ItemKind::Message, None) if label.compressed => {
                    self.first_part = Some(bytes);
                    continue;
                }
                (ItemKind::Message, None) => bytes,
                (ItemKind::Message, Some(first)) => [first, bytes].concat().into(),
                _ => return nonsense(),
            };
            return if packet.len() <= most { Some(Cargo::Packet(packet)) } else { nonsense() };
        }
    }
}

fn cause_of(error: &CallError, lane: Lane) -> Option<String> {
    Some(match &error.cause {
        // That is how the bulk leg ends. The reason follows on the other, behind the last packets.
        Cause::Reset(ResetCause::Cancelled) if lane == Lane::Bulk => return None,
        Cause::Closed(reason) => format!("the multiplexers' connection failed: {reason}"),
        Cause::GoingAway => "the other host's multiplexer is shutting down".into(),
        _ => "the other host's multiplexer dropped the session".into(),
    })
}
