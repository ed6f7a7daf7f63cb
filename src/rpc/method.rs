//! Gives each path that this process calls a small number, which stands for it on the wire.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{LazyLock, OnceLock};

use parking_lot::RwLock;
use tonic::Status;

use crate::protocol::{MAX_PATH_BYTES, MethodId, MethodName};

const CACHED_PATHS: usize = 128;

static KNOWN: LazyLock<RwLock<HashMap<&'static str, MethodId>>> = LazyLock::new(RwLock::default);

/// A method to call, such as `/helloworld.Greeter/SayHello`.
///
/// Keep it, in a `static` or otherwise: it remembers its number, so calls need not look that up.
#[derive(Clone, Debug)]
pub struct Method {
    path: Cow<'static, str>,
    name: OnceLock<Result<MethodName, Status>>,
}

impl Method {
    /// The method at `path`, which has the form `/package.Service/Method`.
    pub const fn from_static(path: &'static str) -> Self {
        Self { path: Cow::Borrowed(path), name: OnceLock::new() }
    }

    /// The same, for a path that is known only at run time.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: Cow::Owned(path.into()), name: OnceLock::new() }
    }

    /// The method's path.
    pub fn path(&self) -> &str {
        &self.path
    }

    #[inline]
    pub(super) fn name(&self) -> Result<&MethodName, Status> {
        self.name.get_or_init(|| name_of(&self.path)).as_ref().map_err(Status::clone)
    }
}

/// tonic's stubs bring only a path. Each thread remembers those that it has seen, so that calls
/// neither hash all of one nor share a lock.
#[inline]
pub(super) fn name_of(path: &str) -> Result<MethodName, Status> {
    type Entry = Cell<Option<(&'static str, MethodId)>>;
    thread_local!(static SEEN: [Entry; CACHED_PATHS] = const { [const { Cell::new(None) }; CACHED_PATHS] });
    let ending = path.as_bytes().last_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes));
    let hash = (ending ^ path.len() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
    SEEN.with(|seen| {
        let entry = &seen[hash as usize % CACHED_PATHS];
        if let Some((path, id)) = entry.get().filter(|&(known, _)| known == path) {
            return Ok(MethodName { id, path: path.into() });
        }
        let name = look_up(path)?;
        if let Cow::Borrowed(path) = name.path {
            entry.set(Some((path, name.id)));
        }
        Ok(name)
    })
}

#[cold]
fn look_up(path: &str) -> Result<MethodName, Status> {
    let borrowed = |(&path, &id): (&&'static str, &MethodId)| MethodName { id, path: path.into() };
    if let Some(entry) = KNOWN.read().get_key_value(path) {
        return Ok(borrowed(entry));
    }
    if path.len() > MAX_PATH_BYTES {
        return Err(super::status::never_sent(Status::invalid_argument(format!(
            "the method's path is {} bytes long, and the limit is {MAX_PATH_BYTES}",
            path.len()
        ))));
    }
    let mut known = KNOWN.write();
    if let Some(entry) = known.get_key_value(path) {
        return Ok(borrowed(entry));
    }
    let id = MethodId::nth(known.len());
    if id == MethodId::SPARE {
        return Ok(MethodName { id, path: path.to_owned().into() });
    }
    // The identifiers run out, so this leak is bounded.
    let path: &'static str = String::leak(path.into());
    known.insert(path, id);
    Ok(MethodName { id, path: path.into() })
}
