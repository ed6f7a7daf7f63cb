//! The settings of an RDMA link.

use std::time::Duration;

use super::dimensions::{Share, USUAL_CAP_BYTES};
use super::{address, memlock};
use crate::link::MAX_PATHS;

/// Seven retries this far apart outlast an outage of 5 s. A loss is found sooner, by a probe.
const DEFAULT_ACK_TIMEOUT: Duration = Duration::from_millis(1073);
/// Each port that a connection is striped over needs this much of the `memlock` limit.
const MEMLOCK_PER_PORT: u64 = 4 << 20;
const DEFAULT_ATTACHMENT_CAP_BYTES: u64 = 64 << 20;

/// Overrides of what the link would choose by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct VerbsOptions {
    /// A device's name, such as `mlx5_0`, or several with commas between them.
    pub(crate) device: Option<String>,
    /// The port's number, counted from one.
    pub(crate) port: Option<u8>,
    /// An index into the port's GID table.
    pub(crate) gid_index: Option<u8>,
    /// The partition's key, whose bit of membership is ignored.
    pub(crate) partition_key: Option<u16>,
    /// Each port's rate in bits per second, where the device reports a wrong one.
    pub(crate) rate: Option<u64>,
    /// In bytes: a power of two from 256 to the port's active MTU, which is the default.
    pub(crate) mtu: Option<u32>,
    /// How long the device waits before it sends a packet again, rounded up to 4.096 µs times a
    /// power of two. The eighth timeout in a row fails the connection.
    pub(crate) ack_timeout: Option<Duration>,
    /// The cap on each port's registered buffers. By default it follows `memlock`.
    pub(crate) pinned_bytes: Option<u64>,
    /// Its cap on registered attachments, beside that. The default is 64 MiB.
    pub(crate) attachment_pinned_bytes: Option<u64>,
    /// Registers all of that when the link opens, and not in steps as it is needed.
    pub(crate) pins_at_start: bool,
    /// The shards that share the process's `memlock` limit, or zero if the endpoint is not one.
    pub(crate) shards: u64,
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

    pub(super) fn allows_device(&self, name: &str) -> bool {
        self.device.as_ref().is_none_or(|names| names.split(',').any(|it| it.trim() == name))
    }

    /// The memory that a link may count on under a `memlock` limit.
    pub(super) fn share(&self, memlock: u64) -> Share {
        Share { memlock: memlock / self.shards.max(1), cap: self.pinned_bytes }
    }

    /// How many ports a connection may be striped over.
    pub(super) fn max_ports(&self) -> usize {
        let room = self.share(memlock::limit()).memlock / MEMLOCK_PER_PORT;
        room.clamp(1, MAX_PATHS as u64) as usize
    }

    pub(super) fn attachment_cap(&self) -> u64 {
        self.attachment_pinned_bytes.unwrap_or(DEFAULT_ATTACHMENT_CAP_BYTES)
    }

    /// How many workers may each open a link. Caps that a user has set are for one, and otherwise
    /// it is as many as `memlock` has room for at the usual size.
    pub(crate) fn max_workers(&self) -> usize {
        let is_capped = self.pinned_bytes.or(self.attachment_pinned_bytes).is_some();
        let room = usize::try_from(memlock::limit() / 4 * 3 / USUAL_CAP_BYTES);
        if is_capped || self.pins_at_start { 1 } else { room.unwrap_or(usize::MAX).max(1) }
    }

    /// Leaves one of `parts` equal shares of `memlock`, and of each cap.
    pub(crate) fn divide(&mut self, parts: u64) {
        self.shards = parts;
        self.attachment_pinned_bytes = Some(self.attachment_cap() / parts);
        self.pinned_bytes = self.pinned_bytes.map(|bytes| bytes / parts);
    }

    /// Finds what no device would take, which under `auto` would only lead to another link.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if self.port == Some(0) {
            Err("rdma_port counts from 1")
        } else if !self.mtu.is_none_or(address::is_valid_mtu) {
            Err("rdma_mtu must be a power of two from 256 to 4096")
        } else if self.pinned_bytes.is_some_and(|bytes| bytes < 256 << 10) {
            Err("pinned_bytes must be at least 256 KiB")
        } else if self.partition_key.is_some_and(|key| address::partition(key) == 0) {
            Err("rdma_partition_key must not be 0 or 0x8000")
        } else if self.rate.is_some_and(|bits| bits < 1_000_000) {
            Err("rdma_rate must be at least 1Mbps")
        } else if self.priorities.iter().any(|it| it.service_level > MAX_SERVICE_LEVEL) {
            Err("rdma_service_level must be from 0 to 15")
        } else {
            Ok(())
        }
    }
}
