//! Lets a task that has rings of its own to poll take the driver's place while it is busy.
//!
//! Two tasks that both poll would have to take turns through the runtime for every packet.

use std::convert::Infallible;
use std::task::{Context, Poll, Waker};

use super::Endpoint;
use super::driver::{Slice, yield_to_runtime};
use super::place::PortId;
use super::spin::Spinner;
use super::state::State;
use crate::protocol::{CallKey, Protocol};
use crate::units::Time;

/// Work that is done in step with an endpoint's links.
pub(crate) trait Passenger {
    /// Runs under the endpoint's lock. Returns whether there was anything to do.
    fn turn(&mut self, now: Time, ports: &mut Ports<'_>) -> bool;
    /// As a link's.
    fn poll_sleep(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

/// An endpoint's protocols, under its lock.
pub(crate) struct Ports<'a>(&'a mut State);

impl Ports<'_> {
    pub(crate) fn protocol(&mut self, port: PortId) -> &mut Protocol {
        &mut self.0.ports[port].protocol
    }

    pub(crate) fn transmit(&mut self, port: PortId) {
        self.0.ports[port].transmit(self.0.now);
    }

    /// Has `waker` woken when the call is next readable or writable, or fails.
    pub(crate) fn watch(&mut self, port: PortId, call: CallKey, waker: &Waker) {
        let waiters = self.0.ports[port].waiters(call);
        for slot in [&mut waiters.reader, &mut waiters.writer] {
            if !slot.as_ref().is_some_and(|current| current.will_wake(waker)) {
                *slot = Some(waker.clone());
            }
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Steering(Spinner);

impl Endpoint {
    /// Works on calls that were [detached](super::Call::detach), and sends what that has written.
    pub(crate) fn with_ports<T>(&self, work: impl FnOnce(&mut Ports<'_>) -> T) -> T {
        self.with(|state| {
            let result = work(&mut Ports(state));
            PortId::all(&state.ports).for_each(|port| state.settle(port, true));
            result
        })
    }
}

impl Steering {
    pub(crate) fn poll(
        &mut self,
        endpoint: &Endpoint,
        passenger: &mut impl Passenger,
        cx: &mut Context<'_>,
    ) -> Poll<Infallible> {
        let mut now = endpoint.now();
        let mut slice = Slice::new(now);
        // Only the driver starts handlers, so the loop ends when a call has come.
        while let Some(arrived) = endpoint.with(|state| state.turn_for_driver(now)) {
            // The lock has been released in between, so the passenger's wakers have been woken.
            if endpoint.with_ports(|ports| passenger.turn(now, ports)) || arrived {
                slice.on_turn(now, true);
                self.0.on_arrival();
            } else if self.0.keeps_polling(endpoint.config.wait, now) {
                slice.on_turn(now, false);
            } else if passenger.poll_sleep(cx).is_pending() {
                endpoint.with(State::wake_driver);
                return Poll::Pending;
            }
            now = endpoint.now();
            if slice.is_over(now) {
                break;
            }
        }
        yield_to_runtime(cx);
        Poll::Pending
    }
}

impl State {
    fn turn_for_driver(&mut self, now: Time) -> Option<bool> {
        if !self.incoming.is_empty() {
            self.wake_driver();
            return None;
        }
        self.driver.relieve();
        self.ports.iter_mut().for_each(|port| port.link.stay_awake());
        Some(self.turn(now))
    }
}
