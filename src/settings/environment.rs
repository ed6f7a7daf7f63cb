//! Settings in variables whose names start with `WEIR_`.

use std::ffi::OsString;

use super::keys::{self, KEYS};
use super::setting::Setting;
use crate::Error;

const PREFIX: &str = "WEIR_";

/// Returns `WEIR_CONFIG`, and the settings.
pub(super) fn read(
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Result<(Option<OsString>, Vec<Setting>), Error> {
    let (mut file, mut settings) = (None, Vec::new());
    for (variable, value) in variables {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(PREFIX) else { continue };
        if name == "CONFIG" {
            file = Some(value);
        } else if is_service_link(name, &value.to_string_lossy()) {
            continue;
        } else if let Some(key) = keys::find(name) {
            let not_text = || Error::config(format!("{variable} is not UTF-8"));
            let value = value.to_str().ok_or_else(not_text)?.trim().into();
            settings.push(Setting { key, value, source: variable.into() });
        } else if name != "LOG" && !name.starts_with("TEST_") {
            let known: Vec<_> = KEYS.iter().map(|key| keys::spell(key.name)).collect();
            return Err(Error::config(format!(
                "unknown setting {} in the environment; after {PREFIX} choose from CONFIG, LOG, {}",
                variable.escape_debug(),
                known.join(", ")
            )));
        }
    }
    Ok((file, settings))
}

/// Kubernetes gives every pod variables for each service, which may be named `weir-something`.
fn is_service_link(name: &str, value: &str) -> bool {
    let words: Vec<_> = name.split('_').collect();
    ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme))
        || words.windows(2).any(|pair| matches!(pair, ["SERVICE", "HOST" | "PORT"]))
        || words.windows(3).any(|three| matches!(three, ["PORT", _, "TCP" | "UDP" | "SCTP"]))
}
