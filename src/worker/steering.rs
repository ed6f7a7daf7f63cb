//! Lets a task that has rings of its own to poll borrow a worker's links while it is busy.
//!
//! Two tasks that both poll would have to take turns through the runtime for every packet.

use std::convert::Infallible;
use std::task::{Context, Poll, Waker};

use super::ids::TransportId;
use super::shared::Worker;
use super::spin::{Slice, Spinner, yield_to_runtime};
use super::state::State;
use crate::protocol::{CallKey, Protocol};
use crate::units::Time;

/// Work that is done in step with a worker's links.
pub(crate) trait Passenger {
    /// Runs under the worker's lock. Returns whether there was anything to do.
    fn turn(&mut self, now: Time, transports: &mut Transports<'_>) -> bool;
    /// Has `cx` woken when there is something to do. `Ready` means that there already is.
    fn poll_sleep(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

/// A worker's protocols, under its lock.
pub(crate) struct Transports<'a>(&'a mut State);

impl Transports<'_> {
    /// Works on calls that were [detached](super::Call::detach), and sends what that has written.
    pub(crate) fn of<T>(worker: &Worker, work: impl FnOnce(&mut Transports<'_>) -> T) -> T {
        worker.with(|state| {
            let result = work(&mut Transports(state));
            for transport in state.transport_ids() {
                Transports(state).transmit(transport);
                state.flush_later(transport);
            }
            result
        })
    }

    pub(crate) fn protocol(&mut self, transport: TransportId) -> &mut Protocol {
        self.0.transport(transport).protocol()
    }

    pub(crate) fn transmit(&mut self, transport: TransportId) {
        let now = self.0.now();
        self.0.transport(transport).flush(now);
    }

    /// Has `waker` woken when the call is next readable or writable, or fails.
    pub(crate) fn watch(&mut self, transport: TransportId, call: CallKey, waker: &Waker) {
        let waiters = self.0.transport(transport).waiters(call);
        for slot in [&mut waiters.reader, &mut waiters.writer] {
            if !slot.as_ref().is_some_and(|current| current.will_wake(waker)) {
                *slot = Some(waker.clone());
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Steering(Spinner);

impl Steering {
    pub(crate) fn poll(
        &mut self,
        worker: &Worker,
        passenger: &mut impl Passenger,
        cx: &mut Context<'_>,
    ) -> Poll<Infallible> {
        let mut now = worker.now();
        let mut slice = Slice::new(now);
        // Only the driver starts handlers, so the loop ends when a call has come.
        while let Some(has_received) = worker.with(|state| poll_links(state, now)) {
            // The lock has been released in between, so the passenger's wakers have been woken.
            if Transports::of(worker, |transports| passenger.turn(now, transports)) || has_received
            {
                slice.on_poll(now, true);
                self.0.on_arrival(now);
            } else if self.0.keeps_polling(worker.config().wait, now) {
                slice.on_poll(now, false);
            } else if passenger.poll_sleep(cx).is_pending() {
                worker.with(|state| {
                    state.set_steered(false);
                    state.summon_driver();
                });
                return Poll::Pending;
            }
            now = worker.now();
            if slice.is_over(now) {
                break;
            }
        }
        yield_to_runtime(cx);
        Poll::Pending
    }
}

fn poll_links(state: &mut State, now: Time) -> Option<bool> {
    if state.has_requests() {
        state.summon_driver();
        return None;
    }
    state.set_steered(true);
    if state.duty().borrow() {
        state.stay_awake();
    }
    Some(state.progress(now).has_received)
}
