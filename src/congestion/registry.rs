//! The process-wide table from which endpoints pick a controller by name.

use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;

use super::Controller;
use super::none::Unrestrained;
use super::shaped_quota::ShapedQuota;

pub(crate) const DEFAULT: &str = "shaped-quota";
const MAX_NAME_BYTES: usize = 64;

type Entry = (String, Arc<dyn Controller>);

static CONTROLLERS: LazyLock<RwLock<Vec<Entry>>> = LazyLock::new(|| {
    RwLock::new(vec![
        (DEFAULT.into(), Arc::new(ShapedQuota)),
        ("none".into(), Arc::new(Unrestrained)),
    ])
});

/// Why a controller could not be registered or found.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RegistryError {
    /// No controller has this name.
    #[error("unknown congestion controller {0:?}; choose one of: {known}", known = names().join(", "))]
    Unknown(String),
    /// Another controller has this name.
    #[error("a congestion controller named {0:?} is already registered")]
    Taken(String),
    /// The name would not be safe in a command line or a metric label.
    #[error("controller name {0:?} must be 1 to {MAX_NAME_BYTES} of a-z, 0-9, '-' and '_'")]
    BadName(String),
}

/// Makes a controller available to every endpoint of this process.
pub fn register(name: &str, controller: impl Controller) -> Result<(), RegistryError> {
    let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.bytes().all(allowed) {
        return Err(RegistryError::BadName(name.into()));
    }
    let mut controllers = CONTROLLERS.write();
    if controllers.iter().any(|(taken, _)| taken == name) {
        return Err(RegistryError::Taken(name.into()));
    }
    controllers.push((name.into(), Arc::new(controller)));
    Ok(())
}

/// The names of all controllers, the default first.
pub fn names() -> Vec<String> {
    CONTROLLERS.read().iter().map(|(name, _)| name.clone()).collect()
}

pub(crate) fn lookup(name: &str) -> Result<Arc<dyn Controller>, RegistryError> {
    let controllers = CONTROLLERS.read();
    let entry = controllers.iter().find(|(known, _)| known == name);
    entry
        .map(|(_, controller)| controller.clone())
        .ok_or_else(|| RegistryError::Unknown(name.into()))
}
