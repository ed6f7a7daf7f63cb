//! What an operator can set without changing a program.
//!
//! Every endpoint, default or built, starts from the settings of its process. The later of these
//! wins:
//!
//! 1. the built-in default;
//! 2. the TOML file that `WEIR_CONFIG` names, or else `/etc/weir.toml` if there is one;
//! 3. a variable such as `WEIR_RDMA_GID_INDEX`, for the key `rdma.gid-index`;
//! 4. what the program sets on a builder.
//!
//! ```toml
//! version = 1
//! link = "rdma"
//! pinned-bytes = "64MiB"
//!
//! [rdma]
//! device = "mlx5_1"
//! short = { traffic-class = 106, service-level = 3 }
//! ```
//!
//! They are read once. If a key is unknown or a value is bad, no endpoint starts, and the error
//! names it.

mod environment;
mod file;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod keys;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fmt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use self::keys::Key;
use crate::endpoint::Config;
use crate::quantity::Quantity;
use crate::{EndpointBuilder, Error, congestion};

const DEFAULT_FILE: &str = "/etc/weir.toml";

static OF_PROCESS: LazyLock<Result<(Vec<Setting>, Config), Error>> = LazyLock::new(|| {
    let settings = gather(std::env::vars_os(), Path::new(DEFAULT_FILE))?;
    let config = apply(EndpointBuilder(Config::built_in()), &settings)?.0;
    Ok((settings, config))
});

/// One value that an operator has set. It displays with its source.
#[derive(Clone, Debug)]
pub struct Setting {
    key: &'static Key,
    value: String,
    source: String,
}

impl Setting {
    /// Its name in a file, such as `rdma.gid-index`.
    pub fn key(&self) -> &'static str {
        self.key.name
    }

    /// The value, as it would be written in a variable.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// The variable, or the file and the line.
    pub fn source(&self) -> &str {
        &self.source
    }

    fn refuse(&self, cause: impl fmt::Display) -> Error {
        Error::config(format!("{}: bad value for {}: {cause}", self.source, self.key()))
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {:?} ({})", self.key(), self.value, self.source)
    }
}

/// What the file and the environment have set for this process, with each key at most once.
pub fn in_force() -> Result<&'static [Setting], Error> {
    OF_PROCESS.as_ref().map(|(settings, _)| &settings[..]).map_err(Error::clone)
}

/// Reads a size in bytes as all of Weir does: `kB`, `MB` and `GB` are powers of 1000, and `KiB`,
/// `MiB`, `GiB` and a bare `k`, `M` or `G` are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    Quantity::parse(text).map_err(Error::config)
}

/// Reads a time as all of Weir does. It needs a unit: `ns`, `us`, `ms`, `s`, `min` or `h`.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    Quantity::parse(text).map_err(Error::config)
}

/// If the settings have a mistake, it is [`check`] that reports it.
pub(crate) fn starting_config() -> Config {
    OF_PROCESS.as_ref().map_or_else(|_| Config::built_in(), |(_, config)| config.clone())
}

/// Fails if the operator has made a mistake, for an endpoint that is about to start.
pub(crate) fn check(config: &Config) -> Result<(), Error> {
    // Not when it is read, since the program may have yet to register the controller.
    let is_controller = |it: &&Setting| it.key() == "congestion" && it.value == config.congestion;
    match in_force()?.iter().find(is_controller) {
        Some(it) => congestion::lookup(&it.value).map(drop).map_err(|cause| it.refuse(cause)),
        None => Ok(()),
    }
}

impl EndpointBuilder {
    /// Applies a file of [settings](crate::settings), as if each of its keys were set by a call
    /// made here.
    pub fn settings_file(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        apply(self, &file::read(path.as_ref())?)
    }
}

fn gather(
    variables: impl Iterator<Item = (OsString, OsString)>,
    default_file: &Path,
) -> Result<Vec<Setting>, Error> {
    let (named_file, from_variables) = environment::read(variables)?;
    let mut settings = match named_file {
        Some(path) if !path.is_empty() => file::read(path.as_ref())?,
        None if default_file.exists() => file::read(default_file)?,
        _ => Vec::new(),
    };
    // A mistake in the file is one even where a variable hides it.
    let _ = apply(EndpointBuilder(Config::built_in()), &settings)?;
    for setting in from_variables {
        settings.retain(|earlier| earlier.key() != setting.key());
        // An empty variable restores the default.
        settings.extend((!setting.value.is_empty()).then_some(setting));
    }
    Ok(settings)
}

fn apply(builder: EndpointBuilder, settings: &[Setting]) -> Result<EndpointBuilder, Error> {
    settings.iter().try_fold(builder, |builder, setting| {
        let was_valid = builder.0.check().is_ok();
        let builder =
            (setting.key.set)(builder, &setting.value).map_err(|it| setting.refuse(it))?;
        match builder.0.check() {
            Err(rule) if was_valid => Err(setting.refuse(rule)),
            _ => Ok(builder),
        }
    })
}
