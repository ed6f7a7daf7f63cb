//! The keys. A new one needs a row here and a row in `docs/settings.md`, and its variable follows
//! from its name. Rules that a builder's call must obey too belong in `Config::check`.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::link::verbs::MAX_SERVICE_LEVEL;
use crate::quantity::Quantity;
use crate::units::Lane::{Bulk, Short};
use crate::{EndpointBuilder, Error};

#[derive(Debug)]
pub(super) struct Key {
    pub(super) name: &'static str,
    pub(super) set: Setter,
}

type Setter = fn(EndpointBuilder, &str) -> Result<EndpointBuilder, String>;

pub(super) const KEYS: &[Key] = &[
    key("link", |it, text| Ok(it.link(named(text)?))),
    key("mux", |it, text| Ok(it.multiplexer(text))),
    key("congestion", |it, text| Ok(it.congestion(word(text)?))),
    key("wait", |it, text| Ok(it.wait(named(text)?))),
    key("pinned-bytes", |it, text| Ok(it.pinned_bytes(size(text)?))),
    key("attachment-pinned-bytes", |it, text| Ok(it.attachment_pinned_bytes(size(text)?))),
    key("max-attachment-bytes", |it, text| Ok(it.max_attachment_bytes(size(text)?))),
    key("pin-at-start", |it, text| {
        Ok(it.pin_at_start(text.parse().map_err(|_| "it must be true or false")?))
    }),
    key("reassembly-bytes", |it, text| Ok(it.reassembly_bytes(size(text)?))),
    key("max-connections", |it, text| Ok(it.max_connections(number(text, u32::MAX as usize)?))),
    key("max-handshakes", |it, text| Ok(it.max_handshakes(number(text, u32::MAX as usize)?))),
    key("max-concurrent-calls", |it, text| Ok(it.max_concurrent_calls(number(text, u16::MAX)?))),
    key("max-calls-in-progress", |it, text| {
        Ok(it.max_calls_in_progress(number(text, u32::MAX as usize)?))
    }),
    key("max-queued-calls", |it, text| Ok(it.max_queued_calls(number(text, u32::MAX)?))),
    key("max-message-bytes", |it, text| Ok(it.max_message_bytes(size(text)?))),
    key("max-metadata-bytes", |it, text| Ok(it.max_metadata_bytes(size(text)?))),
    key("unsent-reply-bytes", |it, text| Ok(it.unsent_reply_bytes(size(text)?))),
    key("idle-timeout", |it, text| Ok(it.idle_timeout(time(text)?))),
    key("progress-timeout", |it, text| Ok(it.progress_timeout(time(text)?))),
    key("keep-alive-interval", |it, text| Ok(it.keep_alive_interval(time_or_off(text)?))),
    key("keep-alive-timeout", |it, text| Ok(it.keep_alive_timeout(time(text)?))),
    key("rdma.device", |it, text| Ok(it.rdma_device(word(text)?))),
    key("rdma.port", |it, text| Ok(it.rdma_port(byte(text)?))),
    key("rdma.gid-index", |it, text| Ok(it.rdma_gid_index(byte(text)?))),
    key("rdma.mtu", |it, text| Ok(it.rdma_mtu(size(text)?))),
    key("rdma.ack-timeout", |it, text| Ok(it.rdma_ack_timeout(time(text)?))),
    key("rdma.short.traffic-class", |it, text| Ok(it.rdma_traffic_class(Short, byte(text)?))),
    key("rdma.short.service-level", |it, text| Ok(it.rdma_service_level(Short, level(text)?))),
    key("rdma.bulk.traffic-class", |it, text| Ok(it.rdma_traffic_class(Bulk, byte(text)?))),
    key("rdma.bulk.service-level", |it, text| Ok(it.rdma_service_level(Bulk, level(text)?))),
];

const fn key(name: &'static str, set: Setter) -> Key {
    Key { name, set }
}

/// The end of a key's variable: `RDMA_GID_INDEX` for `rdma.gid-index`.
pub(super) fn spell(name: &str) -> String {
    name.replace(['.', '-'], "_").to_ascii_uppercase()
}

/// Dots, hyphens and underscores are all the same, and so are the two cases.
pub(super) fn find(name: &str) -> Option<&'static Key> {
    let wanted = spell(name);
    KEYS.iter().find(|key| spell(key.name) == wanted)
}

fn named<T: FromStr<Err = Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: Error| error.to_string())
}

fn word(text: &str) -> Result<&str, String> {
    if text.is_empty() { Err("it is empty".into()) } else { Ok(text) }
}

fn size<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    u64::parse(text)?.try_into().map_err(|_| format!("{text:?} is too large"))
}

fn time(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    Some(Duration::parse(text)?).filter(|&time| time <= YEAR).ok_or("the most is a year".into())
}

fn time_or_off(text: &str) -> Result<Option<Duration>, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    match time(text) {
        Ok(Duration::ZERO) => Err("it must not be zero; write \"off\" for none".into()),
        outcome => outcome.map(Some),
    }
}

/// Decimal, or hexadecimal as traffic classes often are.
fn number<T: TryFrom<u64> + PartialOrd + Display>(text: &str, most: T) -> Result<T, String> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
    let number = u64::from_str_radix(digits, radix).ok().and_then(|it| T::try_from(it).ok());
    number
        .filter(|number| *number <= most)
        .ok_or_else(|| format!("expected a whole number up to {most}, found {text:?}"))
}

fn byte(text: &str) -> Result<u8, String> {
    number(text, u8::MAX)
}

fn level(text: &str) -> Result<u8, String> {
    number(text, MAX_SERVICE_LEVEL)
}
