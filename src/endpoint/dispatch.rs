//! Starts the handlers of new calls, outside the endpoint's lock.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::future::BoxFuture;
use tonic::Code;

use super::place::{Place, PortId};
use super::port::Incoming;
use super::spares::Spares;
use super::state::State;
use super::stopwatch::Stopwatch;
use super::{Answer, Call, Endpoint, Request, WholeRequest};
use crate::units::Time;

/// Replies that are written under one lock and one reading of the clock. The first waits for the
/// handlers of the rest.
const REPLY_BATCH: usize = 16;
/// A call's time counts from when it is read, so a queue inside a link would hide an overload. The
/// links are therefore polled between batches of handlers, which are sized to take this long.
const BATCH_TIME: Duration = Duration::from_micros(500);
const MAX_BATCH: usize = 128;

pub(super) struct Dispatcher {
    pub(super) incoming: VecDeque<Incoming>,
    batch_size: usize,
    /// The last batch left calls waiting.
    has_queue: bool,
    /// Calls that shortcuts have answered, and where their replies are in `replies`.
    answered: Vec<(Incoming, Range<usize>)>,
    replies: Vec<u8>,
    spares: Spares,
    stopwatch: Stopwatch,
}

impl Default for Dispatcher {
    fn default() -> Self {
        let (incoming, has_queue, answered, replies, spares, stopwatch) = Default::default();
        Self { incoming, batch_size: MAX_BATCH, has_queue, answered, replies, spares, stopwatch }
    }
}

impl Dispatcher {
    /// Takes the calls that `run` is to start.
    #[inline]
    pub(super) fn take_batch(&mut self, state: &mut State) {
        if !self.has_queue && state.incoming.len() <= self.batch_size {
            return std::mem::swap(&mut self.incoming, &mut state.incoming);
        }
        for mut call in state.incoming.drain(..self.batch_size.min(state.incoming.len())) {
            // The general way sees that a call has failed while it waited, and runs no handler.
            call.message.take_if(|_| {
                state.ports[call.place.port].protocol.failure(call.place.key).is_some()
            });
            self.incoming.push_back(call);
        }
        self.has_queue = !state.incoming.is_empty();
    }

    /// Returns whether any handler became a task.
    pub(super) fn run(&mut self, endpoint: &Arc<Endpoint>, began: Time) -> bool {
        let (calls, mut spawned) = (self.incoming.len(), false);
        self.stopwatch.begin_batch(began);
        while let Some(mut incoming) = self.incoming.pop_front() {
            let start = self.replies.len();
            self.stopwatch.before(endpoint, &mut incoming);
            match self.try_shortcut(endpoint, &mut incoming) {
                Some(Answer::Written) => {
                    self.stopwatch.after(endpoint, &mut incoming.visit);
                    self.answered.push((incoming, start..self.replies.len()));
                }
                unfinished => {
                    if unfinished.is_some() {
                        self.stopwatch.claim_batch(&mut incoming.visit);
                    }
                    spawned |= start_handler(endpoint, incoming, unfinished);
                }
            }
            if self.answered.len() == REPLY_BATCH {
                self.write_replies(endpoint, false);
            }
        }
        let took = self.write_replies(endpoint, true).since(began);
        if took > BATCH_TIME {
            self.batch_size = (calls as f64 * BATCH_TIME.div_duration_f64(took)).ceil() as usize;
        } else if calls == self.batch_size {
            self.batch_size = (2 * calls).min(MAX_BATCH);
        }
        spawned
    }

    #[inline]
    fn try_shortcut(&mut self, endpoint: &Endpoint, incoming: &mut Incoming) -> Option<Answer> {
        let (message, route) = (incoming.message.take()?, &incoming.route);
        let time_left = match incoming.deadline {
            Some(deadline) => {
                let now = endpoint.now();
                // The general way refuses such a call before it would look for the message.
                if now >= incoming.start_by.unwrap_or(deadline) {
                    return None;
                }
                Some(deadline.since(now))
            }
            None => None,
        };
        let request =
            WholeRequest { message, peer: &route.peer, time_left, spares: &mut self.spares };
        Some(route.shortcut.as_ref()?.answer(request, &mut self.replies))
    }

    /// Returns the time that it has read.
    fn write_replies(&mut self, endpoint: &Endpoint, is_last: bool) -> Time {
        let now = endpoint.now();
        if let [(only, _)] = &mut self.answered[..] {
            self.stopwatch.claim_batch(&mut only.visit);
        }
        self.stopwatch.end_batch(now);
        endpoint.with(|state| {
            let now = state.advance(now);
            let mut is_worth_sending = is_last;
            for (call, reply) in &self.answered {
                let protocol = &mut state.ports[call.place.port].protocol;
                if call.deadline.is_some() {
                    protocol.handle_timeout(now);
                }
                if call.visit.is_worth_noting(now) {
                    protocol.note_visit(now, call.place.key, call.visit);
                }
                protocol.write_whole(now, call.place.key, &self.replies[reply.clone()]);
                is_worth_sending =
                    is_worth_sending || protocol.is_worth_transmitting(call.place.key);
            }
            PortId::all(&state.ports).for_each(|port| state.settle(port, is_worth_sending));
            // The replies are on their way, so this delays nobody.
            for (call, _) in &self.answered {
                let Place { port, key } = call.place;
                let outcome = state.ports[port].protocol.failure(key).is_none().then_some(Code::Ok);
                state.count_visit(call.place, &call.route, &call.visit, outcome);
                state.ports[port].protocol.release(key);
            }
        });
        self.answered.clear();
        self.replies.clear();
        now
    }
}

/// Returns whether the handler became a task.
fn start_handler(endpoint: &Arc<Endpoint>, incoming: Incoming, begun: Option<Answer>) -> bool {
    let (handler, deadline) = (incoming.route.handler.clone(), incoming.deadline);
    let in_place = handler.placement().is_in_place(endpoint.is_single_threaded);
    let start_by = incoming.start_by.filter(|_| begun.is_none());
    let call = Call::incoming(endpoint.clone(), incoming);
    let request = Request { call, deadline, cancellation: None, start_by };
    let (mut work, polls_first) = match begun {
        Some(Answer::Waiting(resume)) => (resume(request), false),
        Some(Answer::Unfinished(resume)) => (resume(request), true),
        Some(Answer::Written) | None => (handler.respond(request), in_place),
    };
    let becomes_task = !polls_first || is_pending(&mut work);
    if becomes_task {
        endpoint.runtime.spawn(work);
    }
    becomes_task
}

/// A future that is pending here is polled again as a task, and then registers its real waker.
fn is_pending(work: &mut BoxFuture<'static, ()>) -> bool {
    let poll_once = || work.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    matches!(catch_unwind(AssertUnwindSafe(poll_once)), Ok(Poll::Pending))
}
