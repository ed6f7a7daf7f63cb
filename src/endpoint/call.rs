//! A task's handle on one call.

use std::num::NonZeroU128;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tonic::Code;

use super::Endpoint;
use super::mailbox::Mailbox;
use super::place::Place;
use super::port::{CallWaiters, Incoming};
use super::route::Route;
use super::state::State;
use crate::protocol::{
    CallError, Item, Label, MethodId, MethodName, Read, ResetCause, Visit, Writable,
};
use crate::stats::OTHER_METHODS;
use crate::units::Time;

enum Subject {
    Client {
        stats_row: usize,
    },
    /// `begun` and `weight` are those of its [`Visit`].
    Server {
        route: Arc<Route>,
        begun: AtomicU64,
        weight: u16,
    },
}

/// Times a call, for the first of its handles.
struct Meter {
    subject: Subject,
    started: Time,
    outcome: Option<Code>,
}

/// Dropping a call's last handle cancels it, unless its reply is complete.
pub(crate) struct Call {
    endpoint: Arc<Endpoint>,
    place: Place,
    /// Only the first handle has one. That handle stands for the call: when it goes, the call is
    /// cancelled for the others too.
    meter: Option<Meter>,
    mailbox: Option<Arc<Mailbox>>,
}

impl State {
    #[inline]
    pub(super) fn client_row(&mut self, method: &MethodName) -> usize {
        let index = method.id.index();
        if self.client_rows.len() <= index {
            self.client_rows.resize(index + 1, None);
        }
        let path = if method.id == MethodId::SPARE { OTHER_METHODS } else { &method.path };
        *self.client_rows[index].get_or_insert_with(|| self.client_stats.row(path))
    }

    #[inline]
    pub(super) fn settle_call(&mut self, Place { port, key }: Place) {
        self.driver.call_operations += 1;
        self.settle(port, self.ports[port].protocol.is_worth_transmitting(key));
    }
}

impl Call {
    pub(super) fn outgoing(
        endpoint: Arc<Endpoint>,
        place: Place,
        stats_row: usize,
        started: Time,
    ) -> Self {
        let meter = Some(Meter { subject: Subject::Client { stats_row }, started, outcome: None });
        Self { endpoint, place, meter, mailbox: None }
    }

    pub(super) fn with_mailbox(mut self, mailbox: Option<Arc<Mailbox>>) -> Self {
        self.mailbox = mailbox;
        self
    }

    pub(super) fn incoming(endpoint: Arc<Endpoint>, incoming: Incoming) -> Self {
        let Incoming { place, route, visit, .. } = incoming;
        let (begun, weight) = (visit.begun.as_nanos().into(), visit.weight);
        let subject = Subject::Server { route, begun, weight };
        let meter = Some(Meter { subject, started: visit.arrived, outcome: None });
        Self { endpoint, place, meter, mailbox: None }
    }

    /// The method and the peer of a server's call, on its first handle.
    pub(crate) fn route(&self) -> Option<&Route> {
        match &self.meter.as_ref()?.subject {
            Subject::Server { route, .. } => Some(route),
            Subject::Client { .. } => None,
        }
    }

    /// A server's call leaves the queue, unless a shortcut has begun its handler.
    #[inline]
    pub(crate) fn begin_handler(&self) {
        if let Some(Meter { subject: Subject::Server { begun, .. }, .. }) = &self.meter
            && begun.load(Ordering::Relaxed) == Time::NEVER.as_nanos()
        {
            begun.store(self.now().as_nanos(), Ordering::Relaxed);
        }
    }

    /// Names the call's trace, for the list of slow calls.
    pub(crate) fn note_trace(&self, id: NonZeroU128) {
        let Place { port, key } = self.place;
        self.endpoint.hand_in(move |state| state.ports[port].protocol.note_trace(key, id));
    }

    pub(crate) fn now(&self) -> Time {
        self.endpoint.now()
    }

    /// How long ago the call started, on its first handle.
    pub(crate) fn age(&self) -> Option<Duration> {
        Some(self.now().since(self.meter.as_ref()?.started))
    }

    pub(crate) fn max_attachment_bytes(&self) -> usize {
        self.endpoint.config.max_attachment_bytes
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.endpoint.runtime.spawn(task);
    }

    /// Another handle, for the direction that this one does not serve.
    pub(crate) fn split(&self) -> Self {
        let Place { port, key } = self.place;
        self.endpoint.hand_in(move |state| state.ports[port].protocol.hold(key));
        Self { endpoint: self.endpoint.clone(), meter: None, mailbox: None, ..*self }
    }

    /// Hands the call to a holder who works on the protocol directly, and who must
    /// release it there.
    pub(crate) fn detach(mut self) -> Place {
        self.meter = None;
        self.endpoint.with(|state| state.ports[self.place.port].protocol.hold(self.place.key));
        self.place
    }

    /// Sends items. A message after the first needs `poll_writable` to have agreed.
    pub(crate) fn write(&self, items: impl IntoIterator<Item = Item, IntoIter: Send + 'static>) {
        let (now, place @ Place { port, key }) = (self.endpoint.now(), self.place);
        let mut items = items.into_iter();
        let visit = self.meter.as_ref().and_then(Meter::visit);
        self.endpoint.hand_in(move |state| {
            let now = state.advance(now);
            for item in &mut items {
                if let Some(visit) = visit.filter(|it| item.label.end && it.is_worth_noting(now)) {
                    state.ports[port].protocol.note_visit(now, key, visit);
                }
                state.ports[port].protocol.write(now, key, item);
            }
            state.settle_call(place);
        });
    }

    /// Waits for room for a message. False means that nobody would read it.
    pub(crate) fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<bool> {
        self.poll(cx, |state| {
            match state.ports[self.place.port].protocol.writable(self.place.key) {
                Writable::Yes => Poll::Ready(true),
                Writable::Never => Poll::Ready(false),
                Writable::NotYet => {
                    state.ports[self.place.port].protocol.note_held(state.now, self.place.key);
                    state.wait_for(self.place, cx, |waiters| &mut waiters.writer);
                    Poll::Pending
                }
            }
        })
    }

    /// Waits until nobody would read what is written.
    pub(crate) fn poll_unwanted(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, |state| {
            if state.ports[self.place.port].protocol.writable(self.place.key) == Writable::Never {
                return Poll::Ready(());
            }
            state.wait_for(self.place, cx, |waiters| &mut waiters.writer);
            Poll::Pending
        })
    }

    pub(crate) fn poll_failed(&self, cx: &mut Context<'_>) -> Poll<CallError> {
        self.poll(cx, |state| match state.ports[self.place.port].protocol.failure(self.place.key) {
            Some(error) => Poll::Ready(error.clone()),
            None => {
                state.wait_for(self.place, cx, |waiters| &mut waiters.watcher);
                Poll::Pending
            }
        })
    }

    /// The next item if it is here, without fetching a large one. It waits only for the lock.
    pub(crate) fn read_now(&self, cx: &Context<'_>) -> Poll<Result<Read, CallError>> {
        self.endpoint.poll_with(cx, |state| {
            let read = state.ports[self.place.port].protocol.read(self.place.key, 0);
            state.settle(self.place.port, false);
            read
        })
    }

    /// Waits for the next item. A large one above `fetch_limit` is only announced.
    pub(crate) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        fetch_limit: usize,
    ) -> Poll<Result<Read, CallError>> {
        if let Some(bytes) = ready!(Mailbox::poll_reply(self.mailbox.as_deref(), cx)) {
            return Poll::Ready(Ok(Read::Item(Item { label: Label::MESSAGE.ending(true), bytes })));
        }
        self.endpoint.poll_call(self.place, cx, |state| {
            let read = state.ports[self.place.port].protocol.read(self.place.key, fetch_limit);
            if read == Ok(Read::Pending) {
                return None;
            }
            state.settle_call(self.place);
            let is_coming = matches!(read, Ok(Read::Announced { size, .. }) if size <= fetch_limit);
            state.ports[self.place.port]
                .protocol
                .note_fetching(self.place.key, is_coming, || self.now());
            (!is_coming).then_some(read)
        })
    }

    #[inline]
    fn poll<T>(&self, cx: &Context<'_>, look: impl FnOnce(&mut State) -> Poll<T>) -> Poll<T> {
        ready!(self.endpoint.poll_with(cx, look))
    }

    /// Gives the call up, for every handle.
    pub(crate) fn reset(&self, cause: ResetCause) {
        let place @ Place { port, key } = self.place;
        self.endpoint.hand_in(move |state| {
            state.ports[port].protocol.reset(key, cause);
            state.settle_call(place);
        });
    }

    /// Lets go of the call, and counts it under `outcome`.
    pub(crate) fn finish(mut self, outcome: Code) {
        if let Some(meter) = &mut self.meter {
            meter.outcome = Some(outcome);
        }
    }
}

impl Meter {
    #[inline]
    fn visit(&self) -> Option<Visit> {
        let Subject::Server { begun, weight, .. } = &self.subject else { return None };
        let begun = Time::from_nanos(begun.load(Ordering::Relaxed));
        Some(Visit { begun, ..Visit::new(self.started, *weight) })
    }

    fn record(&self, state: &mut State, call: Place) {
        match &self.subject {
            Subject::Client { stats_row } => {
                state.count_call(call, *stats_row, self.started, self.outcome == Some(Code::Ok));
            }
            Subject::Server { route, .. } => {
                self.visit().inspect(|visit| state.count_visit(call, route, visit, self.outcome));
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        // A call that succeeded has just been written or read, so the last reading is its end.
        let succeeded = self.meter.as_ref().is_some_and(|meter| meter.outcome == Some(Code::Ok));
        let now = if succeeded { Time::ZERO } else { self.endpoint.now() };
        let (meter, place @ Place { port: index, key }) = (self.meter.take(), self.place);
        self.endpoint.hand_in(move |state| {
            state.advance(now);
            if let Some(meter) = &meter {
                meter.record(state, place);
            }
            let port = &mut state.ports[index];
            if meter.is_some() {
                port.protocol.abandon(key);
            }
            if port.protocol.release(key) {
                *port.waiters(key) = CallWaiters::default();
            }
            let is_idle = port.protocol.call_count() == 0 && state.serving == 0;
            state.settle(index, is_idle);
        });
    }
}
