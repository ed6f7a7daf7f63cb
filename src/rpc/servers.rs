//! The servers that a channel calls: one, or several behind a balancer.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::balance::Balancer;
use super::destination::Destination;
use crate::Error;
use crate::connect::Patience;

/// A balanced channel's servers come and go, so a call holds its own.
pub(super) type Picked<'a> = Cow<'a, Arc<Destination>>;

#[derive(Clone)]
pub(super) enum Servers {
    One(Arc<Destination>),
    Several(Arc<Balancer>),
}

impl Servers {
    pub(super) fn all(&self) -> Vec<Arc<Destination>> {
        match self {
            Self::One(server) => vec![server.clone()],
            Self::Several(balancer) => balancer.servers(),
        }
    }

    /// The server for a new call. A channel's only one may have no connection.
    #[inline]
    pub(super) fn pick(&self) -> Option<Picked<'_>> {
        match self {
            Self::One(server) => Some(Cow::Borrowed(server)),
            Self::Several(balancer) => balancer.pick().map(Cow::Owned),
        }
    }

    /// Whether a large message that was sent now would be worth encoding into a block. Of several
    /// servers, the first stands for all.
    pub(super) fn lends_messages(&self) -> bool {
        let lends =
            |server: &Arc<Destination>| server.subchannel().is_some_and(|it| it.lends_messages());
        match self {
            Self::One(server) => lends(server),
            Self::Several(balancer) => balancer.servers().first().is_some_and(lends),
        }
    }

    /// The timeout of a call that has no server yet.
    pub(super) fn timeout(&self) -> Option<Duration> {
        match self {
            Self::One(server) => server.settings.timeout,
            Self::Several(balancer) => balancer.timeout(),
        }
    }

    /// Waits until a server has a connection. Errors that do not end the wait go to `last_error`.
    pub(super) async fn connect(
        &self,
        patience: Patience,
        last_error: &Mutex<Option<Error>>,
    ) -> Result<(), Error> {
        match self {
            Self::One(server) => server.connect(patience, last_error).await,
            Self::Several(balancer) => balancer.connect(patience, last_error).await,
        }
    }
}
