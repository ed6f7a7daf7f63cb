//! A client's call whose request is one small message, and whose reply most likely is.
//!
//! It does less than a [`Call`], which it becomes if the reply turns out otherwise.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::mailbox::Mailbox;
use super::place::Place;
use super::state::State;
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
    mailbox: Option<Arc<Mailbox>>,
}

impl State {
    /// Lets go of a call whose reply has been taken.
    #[inline]
    fn end_unary(&mut self, call @ Place { port, key }: Place, stats_row: usize, started: Time) {
        self.count_call(call, stats_row, started, true);
        let port = &mut self.ports[port];
        port.protocol.release(key);
        port.waiters(key).reader = None;
        self.driver.call_operations += 1;
    }
}

impl<'a> UnaryCall<'a> {
    /// Sends the request, if there is a connection and the lock is free. `Pending` means that `cx`
    /// will be woken, so there is no need to poll before that.
    #[inline]
    pub(crate) fn start(
        remote: &'a Remote,
        method: &MethodName,
        timeout: Option<Duration>,
        message: &[u8],
        cx: &Context<'_>,
    ) -> Option<(Self, Poll<()>)> {
        let (endpoint, started) = (&remote.endpoint, remote.endpoint.now());
        endpoint.try_with(|state| {
            let place = state.start_call(remote.id, method, started, timeout)?;
            state.ports[place.port].protocol.write_whole(state.now, place.key, message);
            state.settle_call(place);
            let stats_row = state.client_row(method);
            let mailbox = state.mailbox_for(endpoint, place);
            let call = Self { endpoint, place: Some(place), stats_row, started, mailbox };
            let protocol = &state.ports[place.port].protocol;
            if protocol.call_count() == 1
                || call.mailbox.is_some()
                || !protocol.is_unanswered(place.key)
            {
                return Some((call, Poll::Ready(())));
            }
            state.wait_for(place, cx, |waiters| &mut waiters.reader);
            Some((call, Poll::Pending))
        })?
    }

    /// The reply if it is one small message, or else the call to read it from.
    #[inline]
    pub(crate) fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Call>> {
        let place @ Place { port, key } = self.place.expect("polled after its end");
        let (row, started) = (self.stats_row, self.started);
        if let Some(message) = ready!(Mailbox::poll_reply(self.mailbox.as_deref(), cx)) {
            self.place = None;
            self.endpoint.hand_in(move |state| state.end_unary(place, row, started));
            return Poll::Ready(Ok(message));
        }
        let message = ready!(self.endpoint.poll_call(place, cx, |state| {
            let port = &mut state.ports[port];
            if port.protocol.is_unanswered(key) {
                return None;
            }
            let Some(message) = port.protocol.read_whole(key) else { return Some(None) };
            state.end_unary(place, row, started);
            Some(Some(message))
        }));
        self.place = None;
        Poll::Ready(message.ok_or_else(|| self.widen(place)))
    }

    #[cold]
    fn widen(&self, place: Place) -> Call {
        Call::outgoing(self.endpoint.clone(), place, self.stats_row, self.started)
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
