//! What a listener does when `accept` fails, as it does while descriptors are short.

use std::io;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::error::explain;

const BACKOFF: Duration = Duration::from_millis(50);
/// An error that has not come for this long is over, and is logged again if it returns.
const OVER_AFTER: Duration = Duration::from_secs(60);

/// Logs each of a listener's errors once, however long it lasts.
#[derive(Default)]
pub(crate) struct AcceptErrors {
    /// The latest error's number, and when it last came.
    latest: Option<(Option<i32>, Instant)>,
}

impl AcceptErrors {
    /// Waits until it is worth accepting again.
    pub(crate) async fn back_off(&mut self, error: &io::Error) {
        // Only one client is affected, and that has left.
        if error.kind() == io::ErrorKind::ConnectionAborted {
            return;
        }
        let (number, now) = (error.raw_os_error(), Instant::now());
        let before = self.latest.replace((number, now));
        if before.is_none_or(|(known, at)| known != number || now - at >= OVER_AFTER) {
            tracing::warn!(
                cause = explain(error),
                "cannot accept connections; trying until it works"
            );
        }
        sleep(BACKOFF).await;
    }
}
