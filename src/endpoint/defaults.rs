//! The endpoints of channels and servers that are given none.

use std::collections::HashMap;
use std::sync::LazyLock;

use parking_lot::Mutex;
use tokio::runtime;

use super::{Config, Endpoint, LocalEndpoint, current_runtime};
use crate::Error;

/// Each runtime's endpoint for each configuration that its channels and servers have asked for.
static DEFAULTS: LazyLock<Mutex<HashMap<(runtime::Id, Config), LocalEndpoint>>> =
    LazyLock::new(Mutex::default);

impl LocalEndpoint {
    pub(crate) fn shared(config: &Config) -> Result<Self, Error> {
        let key = (current_runtime()?.id(), config.clone());
        if let Some(endpoint) = DEFAULTS.lock().get(&key) {
            return Ok(endpoint.clone());
        }
        // Not under the lock: a runtime that is shutting down drops the driver at once.
        let endpoint = Self::start(config.clone())?;
        let mut defaults = DEFAULTS.lock();
        if endpoint.0.with(|state| state.driver.has_stopped()) {
            return Ok(endpoint);
        }
        Ok(defaults.entry(key).or_insert(endpoint).clone())
    }
}

impl Endpoint {
    pub(super) fn leave_defaults(&self) {
        let is_this = |endpoint: &LocalEndpoint| std::ptr::eq(&*endpoint.0, self);
        DEFAULTS.lock().retain(|_, endpoint| !is_this(endpoint));
    }
}
