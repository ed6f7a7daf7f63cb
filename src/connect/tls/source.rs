//! Where PEM text comes from: memory, a file or the program's callback.

use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Many times a system's whole bundle of authorities, and room for a very long revocation list.
const MAX_FILE_BYTES: u64 = 64 << 20;

pub(super) type CallbackError = Box<dyn std::error::Error + Send + Sync>;
/// An identity has two texts, its certificates and its key. Anything else has one.
pub(super) type Texts = Vec<Vec<u8>>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Fixed(Texts),
    Files(Vec<PathBuf>),
    Callback(Callback),
}

/// It is equal only to its own clones.
#[derive(Clone)]
pub(super) struct Callback(Arc<dyn Fn() -> Result<Texts, CallbackError> + Send + Sync>);

impl PartialEq for Callback {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Callback {}

impl Hash for Callback {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).addr().hash(state);
    }
}

impl Source {
    /// Symbolic links are followed at each read, since Kubernetes renews a secret by swapping one.
    pub(super) fn files(paths: &[&Path]) -> Self {
        // The program may change its directory later.
        let absolute = |&path: &&Path| std::path::absolute(path).unwrap_or_else(|_| path.into());
        Self::Files(paths.iter().map(absolute).collect())
    }

    pub(super) fn callback(
        read: impl Fn() -> Result<Texts, CallbackError> + Send + Sync + 'static,
    ) -> Self {
        Self::Callback(Callback(Arc::new(read)))
    }

    pub(super) fn can_change(&self) -> bool {
        !matches!(self, Self::Fixed(_))
    }

    /// A pipe, such as a shell's `<(...)`, gives its text only once. This may block.
    pub(super) fn is_pipe(&self) -> bool {
        let Self::Files(paths) = self else { return false };
        paths.iter().any(|path| fs::metadata(path).is_ok_and(|it| !it.is_file()))
    }

    /// This may block.
    pub(super) fn read(&self) -> Result<Texts, String> {
        match self {
            Self::Fixed(texts) => Ok(texts.clone()),
            Self::Files(paths) => {
                let read =
                    |path| read_file(path).map_err(|it| format!("cannot read {path:?}: {it}"));
                paths.iter().map(PathBuf::as_path).map(read).collect()
            }
            Self::Callback(read) => read.0().map_err(|it| format!("the callback failed: {it}")),
        }
    }

    /// Adds to a complaint about the texts where they came from.
    pub(super) fn blame(&self, cause: String) -> String {
        match self {
            Self::Fixed(_) => cause,
            Self::Files(paths) => {
                let paths: Vec<_> = paths.iter().map(|path| format!("{path:?}")).collect();
                format!("{cause} (in {})", paths.join(" and "))
            }
            Self::Callback(_) => format!("{cause} (from the callback)"),
        }
    }
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    match File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut text)? as u64 {
        ..=MAX_FILE_BYTES => Ok(text),
        _ => Err(io::Error::other("it is too large, past the limit of 64 MiB")),
    }
}
