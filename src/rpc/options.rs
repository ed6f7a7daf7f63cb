//! The settings that channels and servers have in common.

use crate::Error;
use crate::connect::LocalEndpoint;
use crate::settings::{Config, starting_config};

/// Which endpoint to use: the one that was given, or else the runtime's for these settings.
#[derive(Clone, Debug, Default)]
pub(super) struct EndpointChoice {
    pub(super) given: Option<LocalEndpoint>,
    pub(super) config: Option<Config>,
}

impl EndpointChoice {
    pub(super) fn config(&mut self) -> &mut Config {
        self.config.get_or_insert_with(starting_config)
    }

    pub(super) fn resolve(&self) -> Result<LocalEndpoint, Error> {
        let endpoint = match (&self.given, &self.config) {
            (Some(_), Some(_)) => Err(Error::config(
                "multiplexer, congestion, wait and keepalive belong to the endpoint: set them on \
                 LocalEndpoint::builder()",
            )),
            (Some(endpoint), None) => Ok(endpoint.clone()),
            (None, config) => {
                LocalEndpoint::shared(&config.clone().unwrap_or_else(starting_config))
            }
        }?;
        #[cfg(feature = "grpc")]
        endpoint.inner().translate_with(super::grpc::gateway::new_translator);
        Ok(endpoint)
    }
}

/// The setters of a builder that has an [`EndpointChoice`] in the field that is named.
macro_rules! endpoint_setters {
    ($($field:tt).+) => {
        /// Picks the congestion controller from the [registry](crate::congestion). The default is
        /// `shaped-quota`.
        pub fn congestion(mut self, name: impl Into<String>) -> Self {
            self.$($field).+.config().congestion = name.into();
            self
        }

        /// Sets how to wait for traffic. The default is [`Wait::Adaptive`](crate::Wait::Adaptive).
        pub fn wait(mut self, wait: crate::Wait) -> Self {
            self.$($field).+.config().wait = wait;
            self
        }

        /// Goes through the host's [multiplexer](crate::Multiplexer), whose socket is at `path`.
        /// The default is what `WEIR_MUX` names, and an empty path means none.
        pub fn multiplexer(mut self, path: impl Into<std::path::PathBuf>) -> Self {
            self.$($field).+.config().set_multiplexer(path.into());
            self
        }

        /// Sets how long a peer may be silent, while calls depend on it, before it is pinged. The
        /// default is 5 s. `None` turns keepalive off.
        pub fn keep_alive_interval(
            mut self,
            interval: impl Into<Option<std::time::Duration>>,
        ) -> Self {
            let config = self.$($field).+.config();
            config.limits.keepalive.interval = interval.into();
            self
        }

        /// Sets how long a peer has to answer a ping. The default is 10 s.
        pub fn keep_alive_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.$($field).+.config().limits.keepalive.timeout = timeout;
            self
        }

        /// Uses this endpoint in place of the runtime's default. It has its own `congestion`,
        /// `wait`, `multiplexer` and keepalive, so setting those here too is an error.
        pub fn endpoint(mut self, endpoint: crate::LocalEndpoint) -> Self {
            self.$($field).+.given = Some(endpoint);
            self
        }
    };
}
pub(super) use endpoint_setters;
