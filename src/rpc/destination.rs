//! One server that a channel calls.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

use super::budget::Budget;
use super::method_set::MethodSet;
use super::options::EndpointChoice;
use crate::connect::{Address, LinkChoice, Patience, Subchannel};
use crate::link::LinkKind;
use crate::worker::Load;
use crate::{Error, ErrorKind, Obstacle, Stats};

/// What a [`ChannelBuilder`](crate::ChannelBuilder) has set.
#[derive(Clone, Debug)]
pub(super) struct ChannelSettings {
    pub(super) address: Result<Address, Error>,
    pub(super) link: LinkKind,
    pub(super) timeout: Option<Duration>,
    pub(super) connect_timeout: Option<Duration>,
    pub(super) waits_for_ready: bool,
    pub(super) idempotent: MethodSet,
    pub(super) max_retries: u32,
    pub(super) hedge_after: Option<Duration>,
    pub(super) endpoint: EndpointChoice,
}

impl ChannelSettings {
    /// The address, if there is no mistake in the settings.
    pub(super) fn check(&self) -> Result<&Address, Error> {
        self.idempotent.check("idempotent")?;
        self.address.as_ref().map_err(Error::clone)
    }

    pub(super) fn address_text(&self) -> String {
        self.address.as_ref().map_or_else(Error::to_string, Address::to_string)
    }
}

pub(super) struct Destination {
    pub(super) settings: ChannelSettings,
    /// That of a channel which has no other server.
    pub(super) budget: Budget,
    /// The runtime that it was made on, if any. That stands in if the first call is made on none.
    origin: Option<Handle>,
    /// Made on first use, with the runtime of its endpoint.
    subchannel: OnceLock<(Arc<Subchannel>, Handle)>,
}

impl Destination {
    pub(super) fn new(settings: ChannelSettings) -> Self {
        let (budget, origin) = (Budget::default(), Handle::try_current().ok());
        Self { settings, budget, origin, subchannel: OnceLock::new() }
    }

    #[inline]
    pub(super) fn subchannel(&self) -> Option<&Arc<Subchannel>> {
        self.subchannel.get().map(|(subchannel, _)| subchannel)
    }

    /// The runtime of its endpoint, or where a mistake in the settings leaves it with none, any.
    pub(super) fn runtime(&self) -> Option<Handle> {
        let own = self.make_subchannel().ok().and(self.subchannel.get());
        own.map(|(_, runtime)| runtime.clone()).or_else(|| self.current_runtime())
    }

    fn current_runtime(&self) -> Option<Handle> {
        Handle::try_current().ok().or_else(|| self.origin.clone())
    }

    fn make_subchannel(&self) -> Result<&Arc<Subchannel>, Error> {
        if let Some(subchannel) = self.subchannel() {
            return Ok(subchannel);
        }
        let settings = &self.settings;
        let address = settings.check()?;
        let runtime = self.current_runtime();
        let _entered = runtime.as_ref().map(Handle::enter);
        let endpoint = settings.endpoint.resolve()?;
        let runtime = endpoint.inner().workers().runtime().clone();
        Ok(&self
            .subchannel
            .get_or_init(|| (endpoint.subchannel(address, settings.link), runtime))
            .0)
    }

    pub(super) fn link(&self) -> LinkChoice {
        self.subchannel().map_or_else(LinkChoice::unconnected, |it| it.choice())
    }

    pub(super) fn stats(&self) -> Option<Stats> {
        self.subchannel().map(|it| it.stats())
    }

    /// How busy the server is. If it has no connection, one is sought in the background.
    pub(super) fn load(&self) -> Option<Load> {
        self.make_subchannel().ok()?.load()
    }

    /// A place among the calls that wait for a connection. A mistake in the settings is left for
    /// connecting to report.
    pub(super) fn queue_call(&self) -> Result<Option<OwnedSemaphorePermit>, u32> {
        self.make_subchannel().ok().map(|it| it.queue_call()).transpose()
    }

    /// Waits for a connection, for as long as the settings allow. Each attempt that fails and is
    /// not the last leaves its error in `last_error`.
    pub(super) async fn connect(
        &self,
        patience: Patience,
        last_error: &Mutex<Option<Error>>,
    ) -> Result<(), Error> {
        let (subchannel, waits) = (self.make_subchannel()?, self.settings.waits_for_ready);
        let connecting = async {
            let is_call = patience == Patience::FailFast;
            let mut patience = if waits && is_call { Patience::Wait } else { patience };
            loop {
                match subchannel.connect(patience).await {
                    Err(error) if waits && subchannel.may_recover(&error) => {
                        *last_error.lock() = Some(error);
                    }
                    outcome => return outcome,
                }
                patience = Patience::Wait;
            }
        };
        match self.settings.connect_timeout {
            None => connecting.await,
            Some(limit) => (tokio::time::timeout(limit, connecting).await)
                .unwrap_or_else(|_| Err(self.timed_out(limit, last_error))),
        }
    }

    fn timed_out(&self, limit: Duration, last_error: &Mutex<Option<Error>>) -> Error {
        let (address, cause) = (self.settings.address_text(), as_cause(last_error));
        let message = format!("cannot connect to {address}: timed out after {limit:?}{cause}");
        Error::new(ErrorKind::Unreachable, message).with_obstacle(Some(Obstacle::Timeout))
    }
}

/// The end of a message about a wait that has run out.
pub(super) fn as_cause(last_error: &Mutex<Option<Error>>) -> String {
    last_error
        .lock()
        .as_ref()
        .map(|error| format!("; the last error was: {error}"))
        .unwrap_or_default()
}
