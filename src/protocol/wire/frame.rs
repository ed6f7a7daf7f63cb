//! The frames of the short lane.

use std::time::Duration;

use bytes::Buf;

use super::control::Control;
use super::fields::{
    CallId, FRAME_HEADER_BYTES, Fields, MAX_REASON_BYTES, Stamp, encode_hold, expect_own_session,
    flag, get_hold, kind, take,
};
use super::item::{ItemFrame, PLAIN_FLAGS};
use crate::protocol::error::Violation;
use crate::protocol::item::ItemKind;
use crate::protocol::method::{MAX_PATH_BYTES, MethodId};

/// What a frame adds to a fragment, and the most that its length has room for.
pub(in crate::protocol) const FRAGMENT_HEADER_BYTES: usize = FRAME_HEADER_BYTES + 4;
pub(in crate::protocol) const MAX_FRAGMENT_BYTES: usize = u16::MAX as usize - 4;

/// One unit of a packet on the short lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) enum Frame<'a> {
    Item(ItemFrame<'a>),
    /// The next bytes of a call's latest item.
    Fragment {
        call: CallId,
        bytes: &'a [u8],
    },
    /// The bytes of items in fragments that are accepted since the connection began, wrapping.
    Standing {
        limit: u32,
        is_paused: bool,
    },
    Method {
        id: MethodId,
        path: &'a str,
    },
    Control(Control),
    Stamp {
        stamp: Stamp,
        urgent: bool,
    },
    Report(Report),
    Close {
        reason: &'a str,
    },
    /// It precedes the last item of a reply.
    Times {
        call: CallId,
        times: ServerTimes,
    },
    /// A frame that asks nothing of this receiver.
    Skipped,
}

/// What a receiver tells a sender's congestion controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) struct Report {
    /// Data bytes received on each lane since the connection began, wrapping.
    pub(in crate::protocol) received: [u32; 2],
    /// How long the newest data had queued on its way, if any has been timed since the last report.
    pub(in crate::protocol) queueing: Option<Duration>,
    pub(in crate::protocol) echo: Option<Echo>,
    pub(in crate::protocol) congested: bool,
}

/// The answer to a packet of the peer's, from which it can time both ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) struct Echo {
    /// When that packet left, by the peer's clock.
    pub(in crate::protocol) asked: Stamp,
    /// The time from its arrival to the answer.
    pub(in crate::protocol) hold: Duration,
    /// When the answer left, by the clock of the end that gave it.
    pub(in crate::protocol) answered: Stamp,
}

/// Where a call's time went at its server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::protocol) struct ServerTimes {
    /// How many calls this one stands for, or zero if it is not a sample.
    pub(in crate::protocol) weight: u16,
    pub(in crate::protocol) queue_nanos: u64,
    pub(in crate::protocol) handler_nanos: u64,
    /// How long its reply waited for quota.
    pub(in crate::protocol) held_nanos: u64,
}

impl ServerTimes {
    /// Returns the scale: the times are in units of that power of two nanoseconds.
    #[cold]
    fn put_fields(self, out: &mut Fields) -> u8 {
        let times = [self.queue_nanos, self.handler_nanos, self.held_nanos];
        let scale = u32::BITS.saturating_sub((times[0] | times[1] | times[2]).leading_zeros());
        out.put(self.weight.to_le_bytes());
        times.iter().for_each(|nanos| out.put(((nanos >> scale) as u32).to_le_bytes()));
        scale as u8
    }

    #[cold]
    fn get(scale: u8, body: &mut &[u8]) -> Result<Self, Violation> {
        let weight = body.try_get_u16_le()?;
        let mut nanos = || body.try_get_u32_le().map(|units| u64::from(units) << scale.min(32));
        Ok(Self { weight, queue_nanos: nanos()?, handler_nanos: nanos()?, held_nanos: nanos()? })
    }
}

impl<'a> Frame<'a> {
    /// Appends the frame to a packet, unless that would overflow a slot.
    pub(in crate::protocol) fn append_to(&self, packet: &mut Vec<u8>) -> bool {
        let mut fields = Fields::new();
        let (kind, flags, tail) = self.put_fields(&mut fields);
        fields.append_to(packet, kind, flags, tail)
    }

    /// Appends all of the frame but the bytes that end it, and returns those.
    pub(in crate::protocol) fn append_header_to(&self, packet: &mut Vec<u8>) -> &'a [u8] {
        let mut fields = Fields::new();
        let (kind, flags, tail) = self.put_fields(&mut fields);
        fields.append_header_to(packet, kind, flags, tail.len());
        tail
    }

    /// Writes the fixed fields, and returns the kind, the flags and the bytes that follow.
    fn put_fields(&self, out: &mut Fields) -> (u8, u8, &'a [u8]) {
        match *self {
            Self::Item(item) => item.put_fields(out),
            Self::Fragment { call, bytes } => {
                out.put(call.encode());
                (kind::FRAGMENT, 0, bytes)
            }
            Self::Standing { limit, is_paused } => {
                out.put(limit.to_le_bytes());
                (kind::STANDING, flag(is_paused, 1), &[])
            }
            Self::Method { id, path } => {
                out.put(id.0.to_le_bytes());
                (kind::METHOD, 0, path.as_bytes())
            }
            Self::Control(control) => control.put_fields(out),
            Self::Stamp { stamp, urgent } => {
                out.put(stamp.0.to_le_bytes());
                (kind::STAMP, flag(urgent, 1), &[])
            }
            Self::Report(Report { received, queueing, echo, congested }) => {
                received.iter().for_each(|bytes| out.put(bytes.to_le_bytes()));
                out.put(encode_hold(queueing.unwrap_or_default()));
                if let Some(Echo { asked, hold, answered }) = echo {
                    out.put(asked.0.to_le_bytes());
                    out.put(encode_hold(hold));
                    out.put(answered.0.to_le_bytes());
                }
                let flags =
                    flag(congested, 1) | flag(echo.is_some(), 2) | flag(queueing.is_some(), 4);
                (kind::REPORT, flags, &[])
            }
            Self::Close { reason } => (kind::CLOSE, 0, reason.as_bytes()),
            Self::Times { call, times } => {
                out.put(call.encode());
                (kind::TIMES, times.put_fields(out), &[])
            }
            Self::Skipped => (kind::FIRST_OPTIONAL, 0, &[]),
        }
    }

    #[cfg(any(test, feature = "_benchmarks"))]
    pub(in crate::protocol) fn decode(packet: &mut &'a [u8]) -> Result<Self, Violation> {
        RawFrame::take(packet)?.decode()
    }
}

/// A frame whose body has not been parsed.
#[derive(Clone, Copy, Debug)]
pub(in crate::protocol) struct RawFrame<'a> {
    kind: u8,
    flags: u8,
    body: &'a [u8],
}

impl<'a> RawFrame<'a> {
    /// Takes the next frame off a packet.
    #[inline]
    pub(in crate::protocol) fn take(packet: &mut &'a [u8]) -> Result<Self, Violation> {
        let [kind, flags, low, high] = take(packet)?;
        let length = usize::from(u16::from_le_bytes([low, high]));
        Ok(Self { kind, flags, body: packet.split_off(..length).ok_or(Violation::Truncated)? })
    }

    /// Whether it holds a head or a batch with no unusual flags, and which.
    #[inline(always)]
    pub(in crate::protocol) fn plain_kind(self) -> Option<ItemKind> {
        match (self.kind, self.flags & !PLAIN_FLAGS) {
            (kind::ITEM, flags) if flags == ItemKind::Head as u8 => Some(ItemKind::Head),
            (kind::BATCH, 0) => Some(ItemKind::Batch),
            _ => None,
        }
    }

    /// Parses a frame whose `plain_kind` is `kind`. Where that is a constant, so is most of the
    /// result, and the checks that do not apply to it are compiled away.
    #[inline(always)]
    pub(in crate::protocol) fn decode_plain(
        self,
        kind: ItemKind,
    ) -> Result<ItemFrame<'a>, Violation> {
        match kind {
            ItemKind::Batch => ItemFrame::decode(kind::BATCH, self.flags & PLAIN_FLAGS, self.body),
            _ => ItemFrame::decode(kind::ITEM, self.flags & PLAIN_FLAGS | kind as u8, self.body),
        }
    }

    /// Parses a frame of any kind. Bytes after its known fields are ignored.
    pub(in crate::protocol) fn decode(self) -> Result<Frame<'a>, Violation> {
        let Self { kind, flags, mut body } = self;
        let body = &mut body;
        Ok(match kind {
            kind::ITEM | kind::BATCH | kind::ATTACHMENT => {
                Frame::Item(ItemFrame::decode(kind, flags, body)?)
            }
            kind::FRAGMENT => Frame::Fragment { call: CallId::get(body)?, bytes: body },
            kind::STANDING => {
                Frame::Standing { limit: body.try_get_u32_le()?, is_paused: flags & 1 != 0 }
            }
            kind::METHOD => {
                let id = MethodId::checked(body.try_get_u16_le()?)?;
                Frame::Method { id, path: text(body, MAX_PATH_BYTES)? }
            }
            kind::STAMP => {
                Frame::Stamp { stamp: Stamp(body.try_get_u32_le()?), urgent: flags & 1 != 0 }
            }
            kind::REPORT => Frame::Report(Report {
                received: [body.try_get_u32_le()?, body.try_get_u32_le()?],
                queueing: Some(get_hold(body)?).filter(|_| flags & 4 != 0),
                echo: match flags & 2 {
                    0 => None,
                    _ => Some(Echo {
                        asked: Stamp(body.try_get_u32_le()?),
                        hold: get_hold(body)?,
                        answered: Stamp(body.try_get_u32_le()?),
                    }),
                },
                congested: flags & 1 != 0,
            }),
            kind::CLOSE => Frame::Close { reason: text(body, MAX_REASON_BYTES)? },
            kind::SESSION => expect_own_session(body.try_get_u32_le()?).map(|()| Frame::Skipped)?,
            kind::TIMES => {
                Frame::Times { call: CallId::get(body)?, times: ServerTimes::get(flags, body)? }
            }
            kind::FIRST_OPTIONAL.. => Frame::Skipped,
            _ => Frame::Control(Control::decode(kind, flags, body)?),
        })
    }
}

fn text(bytes: &[u8], limit: usize) -> Result<&str, Violation> {
    str::from_utf8(bytes).ok().filter(|text| text.len() <= limit).ok_or(Violation::BadText)
}
