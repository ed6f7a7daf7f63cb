//! Methods as the wire names them: a path on first use, then a small integer.

use super::error::Violation;

pub(crate) const MAX_PATH_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MethodId(pub(super) u16);

impl MethodId {
    const COUNT: u16 = 4096;
    /// Serves every path that found the other identifiers taken, and is defined anew for each.
    pub(crate) const SPARE: Self = Self(Self::COUNT - 1);

    /// The identifier of the `index`th path that a caller has seen.
    pub(crate) fn nth(index: usize) -> Self {
        Self(index.min(Self::SPARE.index()) as u16)
    }

    #[inline]
    pub(super) fn checked(id: u16) -> Result<Self, Violation> {
        if id < Self::COUNT { Ok(Self(id)) } else { Err(Violation::UnknownMethod(id)) }
    }

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// A path, with the identifier that this caller always uses for it.
#[derive(Clone, Debug)]
pub(crate) struct MethodName {
    pub(crate) id: MethodId,
    /// At most [`MAX_PATH_BYTES`] long.
    pub(crate) path: std::borrow::Cow<'static, str>,
}

/// The methods that have been defined on one connection.
#[derive(Debug, Default)]
pub(super) struct DefinedMethods {
    defined: Vec<bool>,
    spare_path: String,
}

impl DefinedMethods {
    #[inline]
    pub(super) fn has(&self, id: MethodId) -> bool {
        self.defined.get(id.index()) == Some(&true)
    }

    #[inline]
    pub(super) fn is_current(&self, method: &MethodName) -> bool {
        self.has(method.id) && (method.id != MethodId::SPARE || self.spare_path == method.path)
    }

    pub(super) fn define(&mut self, id: MethodId, path: &str) {
        if self.defined.len() <= id.index() {
            self.defined.resize(id.index() + 1, false);
        }
        self.defined[id.index()] = true;
        if id == MethodId::SPARE {
            path.clone_into(&mut self.spare_path);
        }
    }
}
