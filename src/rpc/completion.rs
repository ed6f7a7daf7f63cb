//! Handlers that run to their end even if their caller leaves.

use std::sync::{Arc, Weak};

use tokio::sync::watch;
use tonic::Status;

use super::metadata::tail_of_status;
use super::method_set::MethodSet;
use super::outgoing::end_reply;
use crate::worker::{Cancellation, Handler, HandlerFuture, Request, new_handler_future};

/// A call that is cancelled gives its slot back, so nothing else bounds these.
const MAX_ORPHANS: usize = 4096;

/// One server's handlers of that kind. Dropping it drops them.
pub(super) struct Completions {
    methods: MethodSet,
    /// Each running handler has a receiver.
    running: Arc<watch::Sender<()>>,
    /// Each one whose caller has left has a weak reference.
    orphans: Arc<()>,
}

impl Completions {
    pub(super) fn new(methods: MethodSet) -> Self {
        Self { methods, running: Arc::default(), orphans: Arc::default() }
    }

    pub(super) fn apply(&self, path: &str, handler: Arc<dyn Handler>) -> Arc<dyn Handler> {
        if !self.methods.contains(path) {
            return handler;
        }
        let (running, orphans) = (Arc::downgrade(&self.running), self.orphans.clone());
        Arc::new(Completing { handler, running, orphans })
    }

    pub(super) async fn all_ended(&self) {
        self.running.closed().await;
    }
}

struct Completing {
    handler: Arc<dyn Handler>,
    running: Weak<watch::Sender<()>>,
    orphans: Arc<()>,
}

impl Handler for Completing {
    fn respond(self: Arc<Self>, mut request: Request, future: &mut HandlerFuture) {
        let Some(mut server) = self.running.upgrade().map(|running| running.subscribe()) else {
            return future.set(async {});
        };
        if Arc::weak_count(&self.orphans) >= MAX_ORPHANS {
            let cause =
                format!("{MAX_ORPHANS} handlers are still running for callers that have left");
            end_reply(&request.call, &tail_of_status(&Status::resource_exhausted(cause)));
            return future.set(async {});
        }
        let cancellation = request.cancellation.insert(Cancellation::new()).clone();
        let mut work = new_handler_future();
        self.handler.clone().respond(request, &mut work);
        future.set(async move {
            let completing = async {
                tokio::select! {
                    biased;
                    () = &mut work => {}
                    () = cancellation.cancelled() => {
                        let _counted = Arc::downgrade(&self.orphans);
                        work.await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = completing => {}
                _ = server.changed() => cancellation.cancel(),
            }
        });
    }

    fn spawns_always(&self) -> bool {
        self.handler.spawns_always()
    }
}
