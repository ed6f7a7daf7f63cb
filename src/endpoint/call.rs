//! A task's handle on one call.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tonic::Code;

use super::driver::yield_to_runtime;
use super::port::{CallWaiters, Incoming};
use super::route::Route;
use super::state::State;
use super::{Endpoint, Wait};
use crate::protocol::{CallError, CallKey, Item, MethodId, MethodName, Read, ResetCause, Writable};
use crate::stats::OTHER_METHODS;
use crate::units::Time;

/// How long lone callers poll the links, in all, before one lets the runtime's other tasks run.
const POLLING_SLICE: Duration = Duration::from_micros(200);

enum Subject {
    Client { stats_row: usize },
    Server(Arc<Route>),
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
    port: usize,
    key: CallKey,
    meter: Option<Meter>,
    /// This handle stands for the call: when it goes, the call is cancelled for the others too.
    is_primary: bool,
}

enum Attempt {
    Done(Poll<Result<Read, CallError>>),
    PollLinks,
    Yield,
}

fn register(slot: &mut Option<Waker>, cx: &Context<'_>) {
    if !slot.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
        *slot = Some(cx.waker().clone());
    }
}

impl State {
    pub(super) fn client_row(&mut self, method: &MethodName) -> usize {
        let index = method.id.index();
        if self.client_rows.len() <= index {
            self.client_rows.resize(index + 1, None);
        }
        let path = if method.id == MethodId::SPARE { OTHER_METHODS } else { &method.path };
        *self.client_rows[index].get_or_insert_with(|| self.client_stats.row(path))
    }

    pub(super) fn settle_call(&mut self, port: usize, key: CallKey) {
        self.driver.call_operations += 1;
        self.settle(port, self.ports[port].protocol.is_worth_transmitting(key));
    }

    fn wait_for(
        &mut self,
        call: &Call,
        cx: &Context<'_>,
        slot: fn(&mut CallWaiters) -> &mut Option<Waker>,
    ) {
        register(slot(self.ports[call.port].waiters(call.key)), cx);
        if self.driver.is_relieved() {
            self.wake_driver();
        }
    }
}

impl Call {
    pub(super) fn outgoing(
        endpoint: Arc<Endpoint>,
        port: usize,
        key: CallKey,
        stats_row: usize,
        started: Time,
    ) -> Self {
        let meter = Some(Meter { subject: Subject::Client { stats_row }, started, outcome: None });
        Self { endpoint, port, key, meter, is_primary: true }
    }

    pub(super) fn incoming(endpoint: Arc<Endpoint>, incoming: Incoming) -> Self {
        let Incoming { port, key, route, arrived: started, .. } = incoming;
        let meter = Some(Meter { subject: Subject::Server(route), started, outcome: None });
        Self { endpoint, port, key, meter, is_primary: true }
    }

    /// The method and the peer of a server's call, on its first handle.
    pub(crate) fn route(&self) -> Option<&Route> {
        match &self.meter.as_ref()?.subject {
            Subject::Server(route) => Some(route),
            Subject::Client { .. } => None,
        }
    }

    pub(crate) fn now(&self) -> Time {
        self.endpoint.now()
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.endpoint.runtime.spawn(task);
    }

    /// Another handle, for the direction that this one does not serve.
    pub(crate) fn split(&self) -> Self {
        self.endpoint.with(|state| state.ports[self.port].protocol.hold(self.key));
        Self { endpoint: self.endpoint.clone(), meter: None, is_primary: false, ..*self }
    }

    /// Sends items. A message after the first needs `poll_writable` to have agreed.
    pub(crate) fn write(&self, items: impl IntoIterator<Item = Item>) {
        let now = self.endpoint.now();
        self.endpoint.with(|state| {
            let now = state.advance(now);
            for item in items {
                state.ports[self.port].protocol.write(now, self.key, item);
            }
            state.settle_call(self.port, self.key);
        });
    }

    /// Waits for room for a message. False means that nobody would read it.
    pub(crate) fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<bool> {
        self.endpoint.with(|state| match state.ports[self.port].protocol.writable(self.key) {
            Writable::Yes => Poll::Ready(true),
            Writable::Never => Poll::Ready(false),
            Writable::NotYet => {
                state.wait_for(self, cx, |waiters| &mut waiters.writer);
                Poll::Pending
            }
        })
    }

    /// Waits until nobody would read what is written.
    pub(crate) fn poll_unwanted(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.endpoint.with(|state| {
            if state.ports[self.port].protocol.writable(self.key) == Writable::Never {
                return Poll::Ready(());
            }
            state.wait_for(self, cx, |waiters| &mut waiters.writer);
            Poll::Pending
        })
    }

    pub(crate) fn poll_failed(&self, cx: &mut Context<'_>) -> Poll<CallError> {
        self.endpoint.with(|state| match state.ports[self.port].protocol.failure(self.key) {
            Some(error) => Poll::Ready(error.clone()),
            None => {
                state.wait_for(self, cx, |waiters| &mut waiters.watcher);
                Poll::Pending
            }
        })
    }

    /// The next item if it is here, without fetching a large one.
    pub(crate) fn read_now(&self) -> Result<Read, CallError> {
        self.endpoint.with(|state| {
            let read = state.ports[self.port].protocol.read(self.key, 0);
            state.settle(self.port, false);
            read
        })
    }

    /// Waits for the next item. A large one above `fetch_limit` is only announced.
    ///
    /// An endpoint's only call polls the links itself, which saves two task switches and, from
    /// `block_on` or another thread, two system calls.
    pub(crate) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        fetch_limit: usize,
    ) -> Poll<Result<Read, CallError>> {
        let mut turn_at = None;
        loop {
            let attempt = self.endpoint.with(|state| {
                if let Some(now) = turn_at {
                    state.driver.caller_polled += Time::since(now, state.now).min(POLLING_SLICE);
                    state.turn(now);
                }
                self.try_read(state, cx, fetch_limit)
            });
            match attempt {
                Attempt::Done(outcome) => return outcome,
                Attempt::PollLinks => turn_at = Some(self.endpoint.now()),
                Attempt::Yield => {
                    yield_to_runtime(cx);
                    return Poll::Pending;
                }
            }
        }
    }

    fn try_read(&self, state: &mut State, cx: &Context<'_>, fetch_limit: usize) -> Attempt {
        match state.ports[self.port].protocol.read(self.key, fetch_limit) {
            Ok(Read::Pending) => {}
            Ok(Read::Announced { size, .. }) if size <= fetch_limit => {
                state.settle_call(self.port, self.key);
            }
            outcome => {
                state.driver.caller_spinner.on_arrival();
                state.settle_call(self.port, self.key);
                return Attempt::Done(Poll::Ready(outcome));
            }
        }
        let wait = self.endpoint.config.wait;
        let is_alone = wait != Wait::Event
            && state.serving == 0
            && state.call_count() == 1
            && state.ports[self.port].protocol.awaits_small_reply(self.key);
        if !is_alone {
            state.driver.caller_spinner.interrupt();
        } else if state.driver.caller_spinner.keeps_polling(wait, state.now) {
            state.driver.relieve();
            state.ports[self.port].link.stay_awake();
            if state.driver.caller_polled < POLLING_SLICE {
                return Attempt::PollLinks;
            }
            state.driver.caller_polled = Duration::ZERO;
            return Attempt::Yield;
        }
        state.wait_for(self, cx, |waiters| &mut waiters.reader);
        Attempt::Done(Poll::Pending)
    }

    /// Gives the call up, for every handle.
    pub(crate) fn reset(&self, cause: ResetCause) {
        self.endpoint.with(|state| {
            state.ports[self.port].protocol.reset(self.key, cause);
            state.settle_call(self.port, self.key);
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
    fn record(&self, state: &mut State) {
        let (latency, succeeded) = (state.now.since(self.started), self.outcome == Some(Code::Ok));
        match &self.subject {
            Subject::Client { stats_row } => {
                state.client_stats.record(*stats_row, latency, succeeded)
            }
            Subject::Server(route) => {
                let table = &mut state.server_stats;
                // Only a method that has proved to exist gets a histogram.
                let row = match (route.stats_row.get(), self.outcome) {
                    (Some(&row), _) => row,
                    (None, Some(Code::Unimplemented)) => table.row(OTHER_METHODS),
                    (None, _) => *route.stats_row.get_or_init(|| table.row(&route.path)),
                };
                table.record(row, latency, succeeded);
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        // A call that succeeded has just been written or read, so the last reading is its end.
        let succeeded = self.meter.as_ref().is_some_and(|meter| meter.outcome == Some(Code::Ok));
        let now = if succeeded { Time::ZERO } else { self.endpoint.now() };
        self.endpoint.with(|state| {
            state.advance(now);
            if let Some(meter) = &self.meter {
                meter.record(state);
            }
            let port = &mut state.ports[self.port];
            if self.is_primary {
                port.protocol.abandon(self.key);
            }
            if port.protocol.release(self.key) {
                *port.waiters(self.key) = CallWaiters::default();
            }
            let is_idle = port.protocol.call_count() == 0 && state.serving == 0;
            state.settle(self.port, is_idle);
        });
    }
}
