//! Fuzzes settings, from a file's text and from variables.

use super::{Config, Setting, apply, environment, file};
use crate::Error;

pub(crate) fn file(text: &str) {
    check(file::parse("fuzzed", text));
}

/// A `NAME=value` on each line.
pub(crate) fn variables(text: &str) {
    let variables = text.lines().filter_map(|line| line.split_once('='));
    let read = environment::read(variables.map(|(name, value)| (name.into(), value.into())));
    check(read.map(|(_, settings)| settings));
}

/// Settings that have been accepted must be ones that an endpoint can start with.
fn check(settings: Result<Vec<Setting>, Error>) {
    if let Ok(config) = settings.and_then(|it| apply(Config::built_in(), &it)) {
        config.check().unwrap();
    }
}
