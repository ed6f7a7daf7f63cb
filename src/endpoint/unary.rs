//! A client's call whose request is one small message, and whose reply most likely is.
//!
//! It does less than a [`Call`], which it becomes if the reply turns out otherwise.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::waiting::Place;
use super::{Call, Endpoint, Remote};
use crate::protocol::MethodName;
use crate::units::Time;

/// Dropping it cancels the call.
pub(crate) struct UnaryCall<'a> {
    endpoint: &'a Arc<Endpoint>,
    /// None once the call has ended or been handed on.
    place: Option<Place>,
    stats_row: usize,
    started: Time,
}

impl<'a> UnaryCall<'a> {
    /// Sends the request, if there is a connection.
    #[inline]
    pub(crate) fn start(
        remote: &'a Remote,
        method: &MethodName,
        timeout: Option<Duration>,
        message: &[u8],
    ) -> Option<Self> {
        let (endpoint, started) = (&remote.endpoint, remote.endpoint.now());
        endpoint.with(|state| {
            let place = state.start_call(remote.index, method, started, timeout)?;
            state.ports[place.port].protocol.write_whole(state.now, place.key, message);
            state.settle_call(place.port, place.key);
            Some(Self {
                endpoint,
                place: Some(place),
                stats_row: state.client_row(method),
                started,
            })
        })
    }

    /// The reply if it is one small message, or else the call to read it from.
    #[inline]
    pub(crate) fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Call>> {
        let place @ Place { port, key } = self.place.expect("polled after its end");
        let message = ready!(self.endpoint.poll_call(place, cx, |state| {
            let port = &mut state.ports[port];
            if port.protocol.is_unanswered(key) {
                return None;
            }
            let Some(message) = port.protocol.read_whole(key) else { return Some(None) };
            port.protocol.release(key);
            port.waiters(key).reader = None;
            state.driver.call_operations += 1;
            state.client_stats.record(self.stats_row, state.now.since(self.started), true);
            Some(Some(message))
        }));
        self.place = None;
        Poll::Ready(message.ok_or_else(|| self.widen(place)))
    }

    #[cold]
    fn widen(&self, Place { port, key }: Place) -> Call {
        Call::outgoing(self.endpoint.clone(), port, key, self.stats_row, self.started)
    }
}

impl Drop for UnaryCall<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(place) = self.place {
            drop(self.widen(place));
        }
    }
}
