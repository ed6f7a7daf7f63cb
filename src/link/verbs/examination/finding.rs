//! What an examination of this host has found.

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// All is well.
    Fine,
    /// RDMA works, but not everywhere or not at its best.
    Warning,
    /// RDMA does not work.
    Problem,
}

/// The outcome of one of the checks that [`examine`](crate::EndpointBuilder::examine) makes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// `library`, `device`, `port`, `gid`, `mtu`, `memlock`, `route`, `queues`, `peers`, `window` or
    /// `loans`.
    pub check: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What was seen.
    pub detail: String,
    /// What to do about it. Only what is fine has none.
    pub remedy: Option<String>,
    /// The port that a connection would take. Only a `route` that is fine has one.
    pub port: Option<RdmaPort>,
}

/// One end of a path, as other RDMA tools are told it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaPort {
    /// Such as `mlx5_0`.
    pub device: String,
    /// Counted from one.
    pub number: u8,
    /// None where packets are routed by LID.
    pub gid_index: Option<u8>,
}

impl Finding {
    pub(super) fn new(check: &'static str, detail: impl ToString) -> Self {
        Self {
            check,
            severity: Severity::Fine,
            detail: detail.to_string(),
            remedy: None,
            port: None,
        }
    }

    pub(super) fn warning(self, remedy: impl ToString) -> Self {
        Self { severity: Severity::Warning, remedy: Some(remedy.to_string()), ..self }
    }

    pub(super) fn problem(self, remedy: impl ToString) -> Self {
        Self { severity: Severity::Problem, ..self.warning(remedy) }
    }
}
