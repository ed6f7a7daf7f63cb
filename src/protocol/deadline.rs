//! The two limits on a call's time, and their form on the wire.

use std::time::Duration;

use crate::units::Time;

/// A time on the wire is a count of 30 bits, above two bits that pick one of these units.
const UNIT_NANOS: [u64; 4] = [1, 1_000, 1_000_000, 1_000_000_000];
const MAX_COUNT: u64 = (1 << 30) - 1;

/// When a call fails for lack of time. [`Time::NEVER`] stands for no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Deadlines {
    /// The whole call must have ended by then. This is the request's own deadline.
    pub(crate) call: Time,
    /// The reply must have begun by then. This is the `timeout` of a channel or a server.
    pub(crate) reply: Time,
}

impl Deadlines {
    pub(crate) const NONE: Self = Self { call: Time::NEVER, reply: Time::NEVER };

    /// The deadlines that lie these times after `now`.
    #[inline]
    pub(crate) fn after(now: Time, call: Option<Duration>, reply: Option<Duration>) -> Self {
        let after = |timeout: Option<Duration>| timeout.map_or(Time::NEVER, |it| now + it);
        Self { call: after(call), reply: after(reply) }
    }

    /// The earlier of the two, if there is either.
    #[inline]
    pub(crate) fn first(self) -> Option<Time> {
        Some(self.call.min(self.reply)).filter(|&time| time != Time::NEVER)
    }

    /// The deadline of the whole call, if it has one.
    #[inline]
    pub(crate) fn of_call(self) -> Option<Time> {
        Some(self.call).filter(|&time| time != Time::NEVER)
    }

    /// The time that is left of each, for the frame that opens the call.
    #[inline]
    pub(super) fn encode(self, now: Time) -> Option<u64> {
        self.first().map(|_| encode_time(now, self.call) | encode_time(now, self.reply) << 32)
    }

    #[inline]
    pub(super) fn decode(now: Time, timeouts: u64) -> Self {
        Self {
            call: decode_time(now, timeouts as u32),
            reply: decode_time(now, (timeouts >> 32) as u32),
        }
    }
}

impl From<Option<Time>> for Deadlines {
    /// Takes the time as the deadline of the whole call.
    #[inline]
    fn from(call: Option<Time>) -> Self {
        Self { call: call.unwrap_or(Time::NEVER), ..Self::NONE }
    }
}

/// Rounds up, so that the server never gives up before the client. Zero stands for no limit.
#[inline]
fn encode_time(now: Time, deadline: Time) -> u64 {
    if deadline != Time::NEVER {
        let nanos = deadline.nanos_since(now).max(1);
        for (unit_nanos, unit) in UNIT_NANOS.into_iter().zip(0..) {
            if nanos <= MAX_COUNT * unit_nanos {
                return nanos.div_ceil(unit_nanos) << 2 | unit;
            }
        }
    }
    0
}

#[inline]
fn decode_time(now: Time, field: u32) -> Time {
    if field == 0 {
        return Time::NEVER;
    }
    let nanos = u64::from(field >> 2) * UNIT_NANOS[field as usize & 3];
    Time::from_nanos(now.as_nanos().saturating_add(nanos))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time::from_nanos(5);

    #[test]
    fn timeouts_have_the_bits_of_the_wire_format() {
        let (call, reply) = (Some(Duration::from_secs(2)), Some(Duration::from_nanos(3)));
        assert_eq!(Deadlines::after(NOW, call, reply).encode(NOW), Some(0x0000_000c_007a_1201));
        assert_eq!(Deadlines::after(NOW, None, reply).encode(NOW), Some(0x0000_000c_0000_0000));
        assert_eq!(Deadlines::NONE.encode(NOW), None);
    }

    #[test]
    fn a_deadline_crosses_late_by_a_millionth_at_most_and_never_early() {
        for nanos in (0..60).flat_map(|bits| [(1 << bits) + 1, 1 << bits, MAX_COUNT * 1_000 + 1]) {
            let sent = Deadlines::after(NOW, Some(Duration::from_nanos(nanos)), None);
            let received = Deadlines::decode(NOW, sent.encode(NOW).unwrap());
            assert!((nanos..=nanos + nanos / 1_000_000).contains(&received.call.nanos_since(NOW)));
            assert_eq!(received.reply, Time::NEVER);
        }
    }
}
