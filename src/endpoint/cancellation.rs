//! How a handler that outlives its caller learns that the caller has gone.

use tokio::sync::watch;

/// Tells a handler that nobody waits for its reply any longer: the call was cancelled, its deadline
/// has passed, or its connection is lost.
///
/// It is in the extensions of requests to methods that
/// [run to completion](crate::ServerBuilder::run_to_completion). Other handlers are dropped instead.
///
/// ```
/// fn has_caller_left<T>(request: &tonic::Request<T>) -> bool {
///     request.extensions().get().is_some_and(weir_rpc::Cancellation::is_cancelled)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Cancellation(watch::Sender<bool>);

impl Cancellation {
    pub(crate) fn new() -> Self {
        Self(watch::Sender::new(false))
    }

    pub(crate) fn cancel(&self) {
        self.0.send_if_modified(|is_cancelled| !std::mem::replace(is_cancelled, true));
    }

    /// Whether the caller has gone. This changes only while the handler is waiting for something.
    pub fn is_cancelled(&self) -> bool {
        *self.0.borrow()
    }

    /// Waits until the caller has gone, which never happens to a call that ends with its reply.
    pub async fn cancelled(&self) {
        let _ = self.0.subscribe().wait_for(|&is_cancelled| is_cancelled).await;
    }
}
