//! Lets a call wait for tokio's timers under any executor.

use std::panic::resume_unwind;

use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::{Error, ErrorKind};

/// Runs `work` in place if the caller is on `runtime`, and otherwise as a task there, since the
/// caller's executor may have no timers. Dropping the future drops the work.
pub(super) async fn run_on<T: Send + 'static>(
    runtime: Option<Handle>,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Error> {
    let runtime =
        runtime.ok_or_else(|| Error::config("Weir must be used inside a tokio runtime"))?;
    if Handle::try_current().is_ok_and(|current| current.id() == runtime.id()) {
        return Ok(work.await);
    }
    let mut task = JoinSet::new();
    task.spawn_on(work, &runtime);
    task.join_next().await.expect("it has one task").map_err(|error| match error.try_into_panic() {
        Ok(panic) => resume_unwind(panic),
        Err(_) => Error::new(
            ErrorKind::Unreachable,
            "the runtime of the channel's endpoint has shut down",
        ),
    })
}
