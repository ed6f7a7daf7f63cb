//! The process's latest survey of its devices, which connections share.
//!
//! A survey opens every device, and that takes firmware commands. So it is kept until an open link
//! hears of a change, a link closes and so stops listening, or what it says proves wrong.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::VerbsError;
use super::sys::{self, DeviceInfo};

/// A device on which no link is open reports to nobody, so a new connection looks again after this.
const MAX_AGE: Duration = Duration::from_secs(60);

struct Latest {
    survey: Option<(Instant, Devices)>,
    /// Counts the changes, since one can come during a survey.
    changes: u64,
}

static LATEST: Mutex<Latest> = Mutex::new(Latest { survey: None, changes: 0 });
static HAS_SEEN_ANY: AtomicBool = AtomicBool::new(false);

/// What one survey has found.
#[derive(Clone, Debug)]
pub(crate) struct Devices(Arc<[DeviceInfo]>);

impl Devices {
    /// The latest survey, if it still holds.
    pub(crate) fn known() -> Option<Self> {
        let survey = LATEST.lock().survey.clone();
        survey.filter(|(made, _)| made.elapsed() < MAX_AGE).map(|(_, devices)| devices)
    }

    /// The same, or else a new one. Blocks.
    pub(crate) fn survey() -> Result<Self, VerbsError> {
        static SURVEYING: Mutex<()> = Mutex::new(());
        let _only_surveyor = SURVEYING.lock();
        if let Some(devices) = Self::known() {
            return Ok(devices);
        }
        let changes = LATEST.lock().changes;
        let devices = sys::survey().map(Self::from);
        HAS_SEEN_ANY.store(devices.as_ref().is_ok_and(|it| !it.is_empty()), Ordering::Relaxed);
        let (devices, mut latest) = (devices?, LATEST.lock());
        if latest.changes == changes {
            latest.survey = Some((Instant::now(), devices.clone()));
        }
        Ok(devices)
    }

    /// Has the next connection survey the devices again.
    pub(crate) fn forget() {
        let mut latest = LATEST.lock();
        (latest.survey, latest.changes) = (None, latest.changes + 1);
    }

    /// Whether the last survey found a device, usable or not.
    pub(crate) fn exist() -> bool {
        HAS_SEEN_ANY.load(Ordering::Relaxed)
    }
}

impl From<Vec<DeviceInfo>> for Devices {
    fn from(devices: Vec<DeviceInfo>) -> Self {
        Self(devices.into())
    }
}

impl Deref for Devices {
    type Target = [DeviceInfo];

    fn deref(&self) -> &[DeviceInfo] {
        &self.0
    }
}
