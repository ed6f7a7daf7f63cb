//! The methods that a setting applies to.

use std::sync::Arc;

use crate::Error;

/// Paths such as `/package.Service/Method`, and `/package.Service/*` for all of a service's.
#[derive(Clone, Debug, Default)]
pub(super) struct MethodSet(Option<Arc<[String]>>);

impl MethodSet {
    pub(super) fn add(&mut self, paths: impl IntoIterator<Item = impl Into<String>>) {
        let all = self.patterns().iter().cloned().chain(paths.into_iter().map(Into::into));
        self.0 = Some(all.collect());
    }

    fn patterns(&self) -> &[String] {
        self.0.as_deref().unwrap_or_default()
    }

    /// `setting` names it in the error.
    pub(super) fn check(&self, setting: &str) -> Result<(), Error> {
        let is_name = |name: &str| !name.is_empty() && !name.contains(['/', '*']);
        let is_valid = |pattern: &str| {
            let names = pattern.strip_prefix('/').and_then(|rest| rest.split_once('/'));
            names.is_some_and(|(service, method)| {
                is_name(service) && (method == "*" || is_name(method))
            })
        };
        match self.patterns().iter().find(|pattern| !is_valid(pattern)) {
            None => Ok(()),
            Some(pattern) => Err(Error::config(format!(
                "{setting} has {pattern:?}; write /package.Service/Method or /package.Service/*"
            ))),
        }
    }

    /// The first pattern, all having passed `check`, whose service and method are not `known`.
    pub(super) fn find_unknown(&self, known: impl Fn(&str, &str) -> bool) -> Option<&str> {
        let is_unknown = |pattern: &&str| {
            pattern[1..].split_once('/').is_none_or(|(service, method)| !known(service, method))
        };
        self.patterns().iter().map(String::as_str).find(is_unknown)
    }

    pub(super) fn contains(&self, path: &str) -> bool {
        self.patterns().iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(service) => path.starts_with(service),
            None => path == pattern,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(paths: &[&str]) -> MethodSet {
        let mut set = MethodSet::default();
        paths.iter().for_each(|&path| set.add([path]));
        set
    }

    #[test]
    fn matches_whole_names_only() {
        let set = set(&["/kv.Kv/Get", "/a.B/*"]);
        assert!(set.check("it").is_ok() && set.contains("/kv.Kv/Get") && set.contains("/a.B/C"));
        assert!(!set.contains("/kv.Kv/GetAndSet") && !set.contains("/a.BC/D"));
    }

    #[test]
    fn names_a_pattern_that_is_malformed() {
        for pattern in ["", "*", "Get", "kv.Kv/Get", "/kv.Kv", "/kv.Kv/", "/*/Get", "/kv.Kv/G*"] {
            let error = set(&[pattern]).check("idempotent").unwrap_err().to_string();
            assert!(error.contains(&format!("idempotent has {pattern:?}")), "{error}");
        }
    }
}
