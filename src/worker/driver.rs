//! The task that polls a worker's links, starts its handlers, and keeps its timers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tonic::Code;

use super::affinity::prefer_worker;
use super::alarm::Alarm;
use super::call::Call;
use super::duty::Epoch;
use super::handler::{self, Admitted, Handler, HandlerFuture, new_handler_future};
use super::route::Route;
use super::shared::Worker;
use super::spin::{ReadyTasks, Slice, Spinner, yield_to_runtime};
use super::state::{Queued, State};
use crate::buffer;
use crate::link::shm::blocks;
use crate::settings::Wait;
use crate::units::Time;

/// A call's time counts from when it is read, so a queue inside a link would hide an overload. The
/// links are therefore polled this often while there are handlers to run, which also sends the
/// replies that have not filled a batch.
const POLL_INTERVAL: Duration = Duration::from_micros(500);
/// A pace that is finer than this is not worth sleeping for, except under [`Wait::Event`].
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);

/// What the driver does next, outside the lock.
enum Step {
    /// Poll a handler in place.
    Run(Arc<dyn Handler>, Admitted),
    /// Count a call that will not run.
    Refuse(Call, Code),
    /// Find a call's handler, or give it a task.
    Dispatch(Queued),
    Again,
    Leave(Leave),
}

/// How the driver gives up its thread.
enum Leave {
    /// Tasks have been woken or spawned, and should run now.
    HandOver,
    Yield,
    /// The same after polling in vain, so other threads may have the core too.
    Idle,
    Park(Time),
    /// The same, where being late would cost throughput.
    Pace(Time),
    Exit,
}

pub(super) struct Driver {
    worker: Arc<Worker>,
    core: Core,
}

/// What only the driver touches.
struct Core {
    epoch: Epoch,
    alarm: Alarm,
    future: HandlerFuture,
    spinner: Spinner,
    slice: Slice,
    /// There has been traffic since the driver last slept, so more may follow.
    expects_traffic: bool,
    /// The last poll found nothing, and the links are awake.
    may_watch: bool,
    /// Tasks that have been woken or spawned since the driver last gave up its thread. One that may
    /// take long counts twice, since another thread should then be roused.
    ready_tasks: usize,
    /// The handler that has just been polled in place, and when that began.
    timed: Option<(Arc<Route>, Time)>,
    /// The part of a tick that needs no lock is still to be done.
    has_ticked: bool,
}

impl Driver {
    pub(super) fn spawn(worker: &Arc<Worker>, epoch: Epoch) {
        let core = Core {
            epoch,
            alarm: Alarm::default(),
            future: new_handler_future(),
            spinner: Spinner::default(),
            slice: Slice::new(Time::ZERO),
            expects_traffic: false,
            may_watch: false,
            ready_tasks: 0,
            timed: None,
            has_ticked: false,
        };
        worker.runtime().spawn(Self { worker: worker.clone(), core });
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { worker, core } = &mut *self;
        if !worker.is_single_threaded() {
            prefer_worker(worker.index());
        }
        let mut now = Some(worker.now());
        core.slice = Slice::new(now.unwrap_or_default());
        let leave = loop {
            let (step, _timed) = worker.with(|state| {
                let timed = core.record_first_poll(state, now.take());
                (core.step(worker, state, cx), timed)
            });
            match step {
                Step::Run(handler, request) => now = core.run(worker, handler, request),
                Step::Refuse(call, outcome) => call.finish(outcome),
                Step::Dispatch(queued) => now = core.dispatch(worker, queued),
                Step::Again => {}
                Step::Leave(leave) => break leave,
            }
        };
        if std::mem::take(&mut core.has_ticked) {
            buffer::free_idle();
            blocks::free_idle();
            if worker.with(|state| state.ticks().is_catching_up()) {
                worker.runtime().spawn(catch_up(worker.clone()));
            }
        }
        core.leave(worker, leave, cx)
    }
}

/// Ends a stall once the owners of connections have seen which sockets closed during it. A task that
/// yields resumes after the runtime has polled its sockets, and behind the tasks that this has woken.
async fn catch_up(worker: Arc<Worker>) {
    tokio::task::yield_now().await;
    worker.with(|state| state.ticks().on_caught_up());
}

impl Core {
    /// A handler that has replied has read the clock. For any other, the driver has read `now`.
    #[inline]
    fn record_first_poll(&mut self, state: &mut State, now: Option<Time>) -> Option<Arc<Route>> {
        let now = state.advance(now.unwrap_or_default());
        let (route, began) = self.timed.take()?;
        route.record_first_poll(now.nanos_since(began));
        Some(route)
    }

    #[inline]
    fn step(&mut self, worker: &Arc<Worker>, state: &mut State, cx: &mut Context<'_>) -> Step {
        if !state.duty().step(self.epoch) {
            return Step::Leave(Leave::Exit);
        }
        let (mut now, mut has_traffic) = (state.now(), true);
        if !state.has_requests() || state.is_unpolled_for(POLL_INTERVAL) {
            let next_tick = state.ticks().next();
            if state.duty().is_borrowed() && now < next_tick {
                self.stand_down();
                state.duty().park(cx.waker(), next_tick);
                return Step::Leave(Leave::Park(next_tick));
            }
            state.duty().run();
            if std::mem::take(&mut self.may_watch) {
                now = if state.wants_transmit() { worker.now() } else { worker.watch_links(state) };
            }
            has_traffic = self.poll_links(state, now);
            if now >= next_tick {
                // Nothing else has the worker, so nothing can use it again.
                if Arc::strong_count(worker) == 1 {
                    return Step::Leave(Leave::Exit);
                }
                state.tick();
                self.has_ticked = true;
            }
            self.ready_tasks += state.deferred().wakers.len();
            if has_traffic {
                state.call_monitor();
            }
        }
        // The request that ends a slice is still answered, so that the yield delays no lone call.
        let was_over = self.slice.is_used_up();
        self.slice.on_poll(now, has_traffic);
        if was_over && state.has_requests() {
            return Step::Leave(Leave::Yield);
        }
        match state.next_request() {
            // A link wakes its own tasks, so the driver cannot tell whether one is ready.
            Some(queued) if state.has_link_tasks() && !worker.is_single_threaded() => {
                self.ready_tasks += 1;
                Step::Dispatch(queued)
            }
            Some(queued) if self.may_strand_a_task(worker) => Step::Dispatch(queued),
            Some(queued) => start(worker, state, queued),
            None => self.wait(worker, state, has_traffic, cx),
        }
    }

    /// tokio's other threads cannot steal the task that this one has made ready last. So no handler,
    /// which might block, is polled in place until that has run.
    #[inline]
    fn may_strand_a_task(&self, worker: &Worker) -> bool {
        self.ready_tasks > 0 && !worker.is_single_threaded()
    }

    /// Returns whether there was traffic.
    #[inline]
    fn poll_links(&mut self, state: &mut State, now: Time) -> bool {
        let traffic = state.progress(now);
        if traffic.has_received {
            self.spinner.on_arrival(now);
        } else if traffic.has_sent {
            self.spinner.interrupt();
        }
        self.expects_traffic |= traffic.has_received || traffic.has_sent;
        traffic.has_received || traffic.has_sent
    }

    fn stand_down(&mut self) {
        self.spinner.interrupt();
        (self.expects_traffic, self.may_watch) = (false, false);
    }

    /// Decides what to do when there is no handler to start.
    #[inline]
    fn wait(
        &mut self,
        worker: &Worker,
        state: &mut State,
        has_traffic: bool,
        cx: &mut Context<'_>,
    ) -> Step {
        let (wait, now) = (worker.config().wait, state.now());
        if state.has_other_poller() {
            self.stand_down();
        } else if wait == Wait::Spin && state.connection_count() > 0 {
            self.expects_traffic = true;
        }
        if self.expects_traffic && self.spinner.keeps_polling(wait, now) {
            state.stay_awake();
            self.may_watch = true;
        } else if let Some(leave) = self.try_to_sleep(wait, state, cx) {
            return Step::Leave(leave);
        }
        if self.ready_tasks > 0 {
            *state.ready_tasks() = ReadyTasks::Woken;
            return Step::Leave(Leave::HandOver);
        }
        // Tasks that have not written yet may be waiting behind the driver, and what `block_on` runs
        // is polled only when the run queue is empty.
        if state.ready_tasks().take_turn(has_traffic) || !has_traffic && worker.is_contended() {
            self.may_watch = false;
            return Step::Leave(Leave::Yield);
        }
        if self.slice.is_over(now) {
            return Step::Leave(if self.slice.is_used_up() { Leave::Yield } else { Leave::Idle });
        }
        if !self.may_watch {
            state.advance(worker.now());
        }
        Step::Again
    }

    /// Arms the links and parks, unless there is work to do first.
    fn try_to_sleep(
        &mut self,
        wait: Wait,
        state: &mut State,
        cx: &mut Context<'_>,
    ) -> Option<Leave> {
        self.expects_traffic = false;
        let (now, pacing) = (state.now(), state.next_pacing());
        let horizon = if wait == Wait::Event { now } else { now + SHORTEST_SLEEP };
        let has_work = pacing.is_some_and(|time| time <= horizon) || state.wants_transmit();
        if has_work || state.arm(cx).is_ready() {
            return None;
        }
        let alarm = state.next_timeout().into_iter().fold(state.ticks().next(), Time::min);
        state.duty().park(cx.waker(), alarm);
        Some(if pacing == Some(alarm) { Leave::Pace(alarm) } else { Leave::Park(alarm) })
    }

    /// Polls a handler in place. Returns the time if the handler has had no reason to read it.
    #[inline]
    fn run(
        &mut self,
        worker: &Arc<Worker>,
        handler: Arc<dyn Handler>,
        Admitted { request, watch }: Admitted,
    ) -> Option<Time> {
        if !worker.is_single_threaded() {
            self.timed = request.call.route().map(|route| (route.clone(), request.now));
        }
        if !handler::poll_in_place(handler, request, &mut self.future) {
            return None;
        }
        let future = std::mem::replace(&mut self.future, new_handler_future());
        match watch {
            Some(call) => {
                worker.runtime().spawn(handler::run_watched(worker.clone(), call, future))
            }
            None => worker.runtime().spawn(future),
        };
        self.ready_tasks += 1;
        Some(worker.now())
    }

    fn dispatch(&mut self, worker: &Arc<Worker>, queued: Queued) -> Option<Time> {
        handler::resolve(&queued.route);
        let now = worker.now();
        if self.may_strand_a_task(worker) || handler::in_place(worker, &queued.route).is_none() {
            worker.runtime().spawn(handler::run_as_task(worker.clone(), queued));
            self.ready_tasks += 2;
            return Some(now);
        }
        let starting = worker.with(|state| {
            state.advance(now);
            start(worker, state, queued)
        });
        match starting {
            Step::Run(handler, request) => return self.run(worker, handler, request),
            Step::Refuse(call, outcome) => call.finish(outcome),
            Step::Dispatch(queued) => return self.dispatch(worker, queued),
            Step::Again | Step::Leave(_) => {}
        }
        None
    }

    fn leave(&mut self, worker: &Worker, leave: Leave, cx: &mut Context<'_>) -> Poll<()> {
        let ready_tasks = std::mem::take(&mut self.ready_tasks);
        let has_rung = match leave {
            Leave::Exit => return Poll::Ready(()),
            Leave::Pace(time) if !worker.config().host.is_simulated() => {
                self.alarm.poll_fine(time, worker.now(), cx).is_ready()
            }
            Leave::Park(time) | Leave::Pace(time) => {
                self.alarm.poll(time, worker.now(), cx).is_ready()
            }
            // Waking oneself makes no system call, but on a multi-thread runtime it rouses another
            // thread. Several tasks do that anyway, and then a place in the queue behind them lets
            // whichever thread runs dry take the driver.
            Leave::HandOver if worker.is_single_threaded() || ready_tasks > 1 => {
                cx.waker().wake_by_ref();
                false
            }
            // A multi-thread runtime's other threads keep the other cores busy. Offers there let a
            // client and its server settle on one core, which doubles their round trip.
            Leave::Idle if worker.is_single_threaded() => {
                self.spinner.offer_core(|| worker.now());
                true
            }
            Leave::HandOver | Leave::Yield | Leave::Idle => true,
        };
        if has_rung {
            yield_to_runtime(cx);
        }
        Poll::Pending
    }
}

#[inline]
fn start(worker: &Arc<Worker>, state: &mut State, queued: Queued) -> Step {
    let Some(handler) = handler::in_place(worker, &queued.route) else {
        return Step::Dispatch(queued);
    };
    let Some(queued) = state.unless_held_back(queued) else { return Step::Again };
    match handler::admit(worker, state, queued) {
        Ok(request) => Step::Run(handler, request),
        Err((call, outcome)) => Step::Refuse(call, outcome),
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // They hold user code, which must not be dropped under the lock.
        let _undispatched =
            self.worker.with(|state| state.duty().stop(self.core.epoch).then(|| state.retire()));
    }
}
