//! Hands a server's calls to the layer above.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio_util::sync::ReusableBoxFuture;
use tonic::Code;

use super::call::{Call, Opening, read_opening};
use super::cancellation::Cancellation;
use super::ids::CallHandle;
use super::route::{Opaque, Route};
use super::shared::Worker;
use super::state::{Queued, State};
use crate::protocol::ResetCause;
use crate::units::Time;

/// Finds the handlers of one connection's methods.
pub(crate) trait Resolver: Send + Sync {
    /// Is asked once for each method, when that is first called.
    fn resolve(&self, path: &str) -> Arc<dyn Handler>;
}

pub(crate) trait Handler: Send + Sync {
    /// Puts the whole of a call's work into `future`. That must catch the panics of user code.
    fn respond(self: Arc<Self>, request: Request, future: &mut HandlerFuture);

    /// Whether every call gets a task of its own. Otherwise it is first polled in the driver, and
    /// becomes a task only if it has to wait or its method has proved to be slow.
    fn spawns_always(&self) -> bool {
        false
    }
}

/// A call whose handler is about to start, with all of its request that has come.
pub(crate) struct Request {
    pub(crate) call: Call,
    pub(crate) opening: Opening,
    pub(crate) now: Time,
    /// The deadline of the whole call, which only a request sets.
    pub(crate) deadline: Option<Time>,
    /// With one, the handler is told when the call fails, and not dropped.
    pub(crate) cancellation: Option<Cancellation>,
}

/// A request that admission has let through.
pub(super) struct Admitted {
    pub(super) request: Request,
    /// The call, if admission wants to hear when its handler gets to the end of its first wait.
    pub(super) watch: Option<CallHandle>,
}

/// A box that serves one handler after another, so that a call which is answered at once allocates
/// nothing. It moves on to a task with a handler that has to wait.
pub(crate) type HandlerFuture = ReusableBoxFuture<'static, ()>;

pub(crate) fn new_handler_future() -> HandlerFuture {
    ReusableBoxFuture::new(std::future::ready(()))
}

struct Resolved {
    handler: Arc<dyn Handler>,
    spawns_always: bool,
}

pub(super) fn erase(resolver: Box<dyn Resolver>) -> Arc<Opaque> {
    Arc::new(resolver)
}

#[inline]
fn resolved(route: &Route) -> Option<&Resolved> {
    route.handler.get()?.downcast_ref()
}

/// This runs user code, so the worker's lock must not be held.
pub(super) fn resolve(route: &Route) {
    route.handler.get_or_init(|| {
        let resolver = route.resolver.lock().take().expect("this runs once");
        let resolver = resolver.downcast_ref::<Box<dyn Resolver>>().expect("`erase` made it");
        let handler = resolver.resolve(&route.path);
        Box::new(Resolved { spawns_always: handler.spawns_always(), handler })
    });
}

/// The route's handler, if it is known and is to be polled in the driver.
#[inline]
pub(super) fn in_place(worker: &Worker, route: &Route) -> Option<Arc<dyn Handler>> {
    let is_worth_a_task = !worker.is_single_threaded() && route.is_slow();
    let resolved = resolved(route).filter(|it| !it.spawns_always && !is_worth_a_task)?;
    Some(resolved.handler.clone())
}

/// Takes a call off the queue. If it has failed or is refused, returns what to count it as.
#[inline]
pub(super) fn admit(
    worker: &Arc<Worker>,
    state: &mut State,
    Queued { call: handle, route, mut span }: Queued,
) -> Result<Admitted, (Call, Code)> {
    let (now, deadlines) = (state.now(), state.protocol(handle).call(handle.key).deadlines());
    let opening = match (read_opening(state, handle), deadlines.first()) {
        (Err(_), _) => Err(ResetCause::Cancelled),
        (Ok(opening), None) => Ok((opening, false)),
        (Ok(_), Some(deadline)) if deadline <= now => Err(ResetCause::DeadlineExceeded),
        (Ok(opening), Some(_)) => {
            state.admission().on_start(now, handle, span.arrived).map(|watch| (opening, watch))
        }
    };
    match opening {
        Ok((opening, watch)) => {
            span.begun = now;
            let call = Call::incoming(worker.clone(), handle, route, span);
            let request =
                Request { call, opening, now, deadline: deadlines.of_call(), cancellation: None };
            Ok(Admitted { request, watch: watch.then_some(handle) })
        }
        Err(cause) => {
            state.protocol(handle).reset(handle.key, cause);
            Err((Call::incoming(worker.clone(), handle, route, span), Code::Aborted))
        }
    }
}

/// Polls a handler once, and returns whether it has to wait. It then registers its real waker when
/// its task first runs.
#[inline]
pub(super) fn poll_in_place(
    handler: Arc<dyn Handler>,
    request: Request,
    future: &mut HandlerFuture,
) -> bool {
    let first_poll = || {
        handler.respond(request, future);
        future.poll(&mut Context::from_waker(Waker::noop()))
    };
    matches!(catch_unwind(AssertUnwindSafe(first_poll)), Ok(Poll::Pending))
}

/// Runs a call whose route has been resolved, from its admission on, as a task of its own.
pub(super) async fn run_as_task(worker: Arc<Worker>, queued: Queued) {
    let (route, now) = (queued.route.clone(), worker.now());
    let admitted = worker.with(|state| {
        state.advance(now);
        let transport = queued.call.transport;
        let admitted = state.unless_held_back(queued).map(|queued| admit(&worker, state, queued));
        state.flush_later(transport);
        admitted
    });
    let Admitted { request, watch } = match admitted {
        Some(Ok(admitted)) => admitted,
        Some(Err((call, outcome))) => return call.finish(outcome),
        None => return,
    };
    let mut future = new_handler_future();
    resolved(&route).expect("it has been").handler.clone().respond(request, &mut future);
    let is_done = poll_fn(|cx| Poll::Ready(future.poll(cx).is_ready())).await;
    route.record_first_poll(worker.now().nanos_since(now));
    match watch {
        _ if is_done => {}
        Some(call) => run_watched(worker, call, future).await,
        None => future.await,
    }
}

/// Runs the rest of a handler that is waiting, and tells admission when it first moves on and waits
/// again. That is all that can be seen of a handler getting a pool's permit.
pub(super) async fn run_watched(worker: Arc<Worker>, call: CallHandle, mut future: HandlerFuture) {
    // The first of these polls only registers the task's waker.
    let mut polls = 0_u32;
    poll_fn(|cx| {
        let outcome = future.poll(cx);
        polls = polls.saturating_add(1);
        if polls == 2 && outcome.is_pending() {
            let now = worker.now();
            worker.with(|state| state.admission().on_progress(now, call));
        }
        outcome
    })
    .await;
}
