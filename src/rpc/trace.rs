//! Carries W3C trace context from a call to its handler, and on to the calls that the handler makes.

use std::fmt;
use std::num::{NonZeroU64, NonZeroU128};
use std::str::FromStr;

use http::{HeaderMap, HeaderValue};
use tonic::Status;

use super::metadata;
use crate::Error;

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";
const SAMPLED: u8 = 1;

tokio::task_local! {
    static CURRENT: TraceContext;
}

/// A place in a distributed trace, which parses from and displays as a
/// [`traceparent`](https://www.w3.org/TR/trace-context/) header.
///
/// A handler runs in the context of its request. A call that is made in a context, and has no
/// `traceparent` of its own, is sent with that one and its `tracestate`.
///
/// ```
/// use weir_rpc::TraceContext;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), weir_rpc::Error> {
/// let trace: TraceContext = "00-0000000000000000000000000000002a-00000000000000b7-01".parse()?;
/// let seen = trace.scope(async { TraceContext::current() }).await;
/// assert_eq!(seen.unwrap().trace_id(), 42);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceContext {
    trace_id: NonZeroU128,
    parent_id: NonZeroU64,
    flags: u8,
    state: Vec<HeaderValue>,
}

impl TraceContext {
    /// Starts a new trace, which is marked as sampled.
    pub fn random() -> Self {
        Self {
            trace_id: NonZeroU128::MIN.saturating_add(fastrand::u128(..)),
            parent_id: NonZeroU64::MIN.saturating_add(fastrand::u64(..)),
            flags: SAMPLED,
            state: Vec::new(),
        }
    }

    /// The context that this task is in. A task that it spawns starts in none.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    /// What all the calls of one trace have in common. It is usually written as 32 hex digits.
    pub fn trace_id(&self) -> u128 {
        self.trace_id.get()
    }

    /// Runs `work` in this context.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// Runs `work` in a context, if there is one.
    #[inline]
    pub(super) fn within<T>(context: Option<&Self>, work: impl FnOnce() -> T) -> T {
        match context {
            None => work(),
            Some(context) => CURRENT.sync_scope(context.clone(), work),
        }
    }

    pub(super) fn id(&self) -> NonZeroU128 {
        self.trace_id
    }

    pub(super) fn parent(&self) -> NonZeroU64 {
        self.parent_id
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split('-');
        let mut hex = |digits: usize| {
            let field = fields.next().filter(|field| field.len() == digits)?;
            let is_lowercase = field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(field, 16).ok().filter(|_| is_lowercase)
        };
        let (version, trace_id, parent_id, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)? as u8);
        // A later version may have more fields, and flags whose meaning this one cannot vouch for.
        let flags = match version {
            0 if fields.next().is_none() => flags,
            0 | 0xff => return None,
            _ => flags & SAMPLED,
        };
        let (trace_id, parent_id) =
            (NonZeroU128::new(trace_id)?, NonZeroU64::new(parent_id as u64)?);
        Some(Self { trace_id, parent_id, flags, state: Vec::new() })
    }

    fn from_parent(value: &HeaderValue) -> Option<Self> {
        Self::parse(value.to_str().ok()?.trim())
    }

    /// It is boxed, so that the calls which have none do not carry its size around.
    #[inline]
    pub(super) fn from_headers(headers: &HeaderMap) -> Option<Box<Self>> {
        let parent = Self::from_parent(metadata::find(headers, PARENT)?)?;
        Some(Box::new(Self { state: headers.get_all(STATE).iter().cloned().collect(), ..parent }))
    }

    fn add_to(&self, headers: &mut HeaderMap) -> Option<()> {
        headers.try_insert(PARENT, self.to_string().try_into().ok()?).ok()?;
        headers.remove(STATE);
        self.state
            .iter()
            .try_for_each(|value| headers.try_append(STATE, value.clone()).ok().map(drop))
    }
}

impl FromStr for TraceContext {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text.trim()).ok_or_else(|| {
            Error::config(format!(
                "{text:?} is not a traceparent: 00, a trace, a parent and flags, in 2, 32, 16 and 2 \
                 lowercase hex digits with hyphens between, and neither identifier zero"
            ))
        })
    }
}

impl fmt::Display for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id, self.parent_id, self.flags)
    }
}

/// Whether a call that is made now has a context to carry.
#[inline]
pub(super) fn is_active() -> bool {
    CURRENT.try_with(|_| ()).is_ok()
}

/// A request's headers with the current context, unless they have a `traceparent` of their own.
#[cold]
pub(super) fn with_current(headers: &HeaderMap) -> Result<Option<Box<HeaderMap>>, Status> {
    let inherited = TraceContext::current().filter(|_| !headers.contains_key(PARENT));
    let Some(context) = inherited else { return Ok(None) };
    let mut headers = Box::new(headers.clone());
    match context.add_to(&mut headers) {
        Some(()) => Ok(Some(headers)),
        None => Err(Status::resource_exhausted("the metadata has no room for trace context")),
    }
}

/// The trace that a `traceparent` names.
pub(super) fn id_in(parent: &HeaderValue) -> Option<NonZeroU128> {
    TraceContext::from_parent(parent).map(|context| context.trace_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: &str = "1f2e3d4c5b6a79880102030405060708-a1b2c3d4e5f60718";

    #[test]
    fn a_traceparent_is_read_by_the_standards_rules() {
        let read = |text: String| text.parse::<TraceContext>().ok().map(|it| it.to_string());
        assert_eq!(read(format!("00-{IDS}-03")), Some(format!("00-{IDS}-03")));
        assert_eq!(read(format!("7a-{IDS}-ff-more")), Some(format!("00-{IDS}-01")));
        for malformed in [
            String::new(),
            format!("00-{IDS}"),
            format!("00-{IDS}-01-more"),
            format!("00-{IDS}-+1"),
            format!("ff-{IDS}-01"),
            format!("00-{}-01", IDS.to_uppercase()),
            format!("00-{:032x}-{:016x}-01", 0, 1),
            format!("00-{:032x}-{:016x}-01", 1, 0),
        ] {
            assert_eq!(read(malformed.clone()), None, "{malformed}");
        }
    }
}
