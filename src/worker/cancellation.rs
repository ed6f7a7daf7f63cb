//! How a handler that outlives its caller learns that the caller has gone.

use tokio_util::sync::CancellationToken;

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
pub struct Cancellation(CancellationToken);

impl Cancellation {
    pub(crate) fn new() -> Self {
        Self(CancellationToken::new())
    }

    pub(crate) fn cancel(&self) {
        self.0.cancel();
    }

    /// Whether the caller has gone. This changes only while the handler is waiting for something.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    /// Waits until the caller has gone, which never happens to a call that ends with its reply.
    pub async fn cancelled(&self) {
        self.0.cancelled().await;
    }
}
