//! Hands a server's calls to the layer above.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio_util::sync::ReusableBoxFuture;
use tonic::Code;

use super::call::{Call, Opening, read_opening};
use super::cancellation::Cancellation;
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
    pub(crate) deadline: Option<Time>,
    /// With one, the handler is told when the call fails, and not dropped.
    pub(crate) cancellation: Option<Cancellation>,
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
) -> Result<Request, (Call, Code)> {
    let (now, deadline) = (state.now(), state.protocol(handle).deadline(handle.key));
    let opening = match read_opening(state, handle) {
        Ok(opening) => state.admission().start(now, span.arrived, deadline).map(|()| opening),
        Err(_) => {
            state.admission().on_leave();
            Err(ResetCause::Cancelled)
        }
    };
    match opening {
        Ok(opening) => {
            span.begun = now;
            let call = Call::incoming(worker.clone(), handle, route, span);
            Ok(Request { call, opening, now, deadline, cancellation: None })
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
    let request = match admitted {
        Some(Ok(request)) => request,
        Some(Err((call, outcome))) => return call.finish(outcome),
        None => return,
    };
    let mut future = new_handler_future();
    resolved(&route).expect("it has been").handler.clone().respond(request, &mut future);
    let is_done = poll_fn(|cx| Poll::Ready(future.poll(cx).is_ready())).await;
    route.record_first_poll(worker.now().nanos_since(now));
    if !is_done {
        future.await;
    }
}
