//! How a task waits for its call.
//!
//! An endpoint's only call polls the links itself, which saves two task switches and, from
//! `block_on` or another thread, two system calls. Any other leaves a waker for the driver.

use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::driver::yield_to_runtime;
use super::place::Place;
use super::port::CallWaiters;
use super::state::State;
use super::{Endpoint, Wait};
use crate::units::Time;

/// How long lone callers poll the links, in all, before one lets the runtime's other tasks run.
const POLLING_SLICE: Duration = Duration::from_micros(200);

enum Attempt<T> {
    Done(Poll<T>),
    PollLinks,
    Yield,
}

impl State {
    #[inline]
    pub(super) fn wait_for(
        &mut self,
        call: Place,
        cx: &Context<'_>,
        slot: impl FnOnce(&mut CallWaiters) -> &mut Option<Waker>,
    ) {
        let slot = slot(self.ports[call.port].waiters(call.key));
        if !slot.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            *slot = Some(cx.waker().clone());
        }
        if self.driver.is_relieved() {
            self.wake_driver();
        }
    }

    #[inline]
    fn is_alone(&self, call: Place, wait: Wait) -> bool {
        let protocol = &self.ports[call.port].protocol;
        protocol.call_count() == 1
            && wait != Wait::Event
            && self.serving + self.opening == 0
            && self.call_count() == 1
            && protocol.awaits_small_reply(call.key)
    }

    #[inline]
    fn wait_to_read<T>(
        &mut self,
        call: Place,
        wait: Wait,
        has_just_begun: bool,
        cx: &Context<'_>,
    ) -> Attempt<T> {
        if !self.is_alone(call, wait) {
            self.driver.caller_spinner.interrupt();
        } else if self.driver.caller_spinner.keeps_polling(wait, self.now) {
            self.driver.relieve();
            self.ports[call.port].link.stay_awake();
            // A yield costs least just after the request has left, so that is when it comes first.
            let slice = if has_just_begun { POLLING_SLICE } else { 2 * POLLING_SLICE };
            if self.driver.caller_polled < slice {
                if !self.ports[call.port].protocol.wants_transmit() {
                    self.watch_links();
                }
                return Attempt::PollLinks;
            }
            self.driver.caller_polled = Duration::ZERO;
            return Attempt::Yield;
        }
        self.wait_for(call, cx, |waiters| &mut waiters.reader);
        Attempt::Done(Poll::Pending)
    }
}

impl Endpoint {
    /// Waits until `read`, which runs under the lock, finds something for the call's reader.
    #[inline]
    pub(super) fn poll_call<T>(
        &self,
        call: Place,
        cx: &mut Context<'_>,
        mut read: impl FnMut(&mut State) -> Option<T>,
    ) -> Poll<T> {
        let mut turn_at: Option<Time> = None;
        loop {
            let attempt = self.poll_with(cx, |state| {
                if let Some(now) = turn_at {
                    state.driver.caller_polled += now.since(state.now).min(POLLING_SLICE);
                    state.turn(now);
                }
                let Some(found) = read(state) else {
                    return state.wait_to_read(call, self.config.wait, turn_at.is_none(), cx);
                };
                state.driver.caller_spinner.on_arrival();
                Attempt::Done(Poll::Ready(found))
            });
            match ready!(attempt) {
                Attempt::Done(outcome) => return outcome,
                Attempt::PollLinks => turn_at = Some(self.now()),
                Attempt::Yield => {
                    yield_to_runtime(cx);
                    return Poll::Pending;
                }
            }
        }
    }
}
