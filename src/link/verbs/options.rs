//! The settings of an RDMA link.

use std::time::Duration;

use super::dimensions::default_cap_bytes;
use super::{address, memlock};

const DEFAULT_ACK_TIMEOUT: Duration = Duration::from_millis(134);
const DEFAULT_ATTACHMENT_CAP_BYTES: u64 = 64 << 20;

/// Overrides of what the link would choose by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct VerbsOptions {
    /// The device's name, such as `mlx5_0`.
    pub(crate) device: Option<String>,
    /// The port's number, counted from one.
    pub(crate) port: Option<u8>,
    /// An index into the port's GID table.
    pub(crate) gid_index: Option<u8>,
    /// In bytes: a power of two from 256 to the port's active MTU, which is the default.
    pub(crate) mtu: Option<u32>,
    /// How long the device waits before it sends a packet again, rounded up to 4.096 µs times a
    /// power of two. The default is 134 ms. The seventh timeout in a row fails the connection.
    pub(crate) ack_timeout: Option<Duration>,
    /// This link's cap on registered memory. The default is 4.75 or 5.75 MiB, and the least 256 KiB.
    pub(crate) pinned_bytes: Option<u64>,
    /// Its cap on registered attachments, beside that. The default is 64 MiB.
    pub(crate) attachment_pinned_bytes: Option<u64>,
    /// Registers all of that when the link opens, and not in steps as it is needed.
    pub(crate) pins_at_start: bool,
    /// For each lane.
    pub(crate) priorities: [Priority; 2],
}

pub(crate) const MAX_SERVICE_LEVEL: u8 = 15;

/// How the fabric is to treat what a queue pair sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Priority {
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
}

impl VerbsOptions {
    pub(super) fn ack_timeout(&self) -> Duration {
        self.ack_timeout.unwrap_or(DEFAULT_ACK_TIMEOUT)
    }

    pub(crate) fn pinned_cap(&self) -> u64 {
        self.pinned_bytes.unwrap_or_else(|| default_cap_bytes(memlock::limit()))
    }

    pub(super) fn attachment_cap(&self) -> u64 {
        self.attachment_pinned_bytes.unwrap_or(DEFAULT_ATTACHMENT_CAP_BYTES)
    }

    /// How many workers may each open a link. Caps that a user has set are for one, and otherwise
    /// it is as many as `memlock` has room for at their full size.
    pub(crate) fn max_links(&self) -> usize {
        let is_capped = self.pinned_bytes.or(self.attachment_pinned_bytes).is_some();
        let room = usize::try_from(memlock::limit() / 4 * 3 / self.pinned_cap().max(1));
        if is_capped || self.pins_at_start { 1 } else { room.unwrap_or(usize::MAX).max(1) }
    }

    /// Leaves one of `parts` equal shares of each cap.
    pub(crate) fn divide(&mut self, parts: u64) {
        self.attachment_pinned_bytes = Some(self.attachment_cap() / parts);
        self.pinned_bytes = Some(self.pinned_cap() / parts);
    }

    /// Finds what no device would take, which under `auto` would only lead to another link.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if self.port == Some(0) {
            Err("rdma_port counts from 1")
        } else if !self.mtu.is_none_or(address::is_valid_mtu) {
            Err("rdma_mtu must be a power of two from 256 to 4096")
        } else if self.pinned_bytes.is_some_and(|bytes| bytes < 256 << 10) {
            Err("pinned_bytes must be at least 256 KiB")
        } else if self.priorities.iter().any(|it| it.service_level > MAX_SERVICE_LEVEL) {
            Err("rdma_service_level must be from 0 to 15")
        } else {
            Ok(())
        }
    }
}
