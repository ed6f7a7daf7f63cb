//! How large a link's pools and queues are, given its memory cap and its device's limits.

use super::VerbsError;
use crate::units::{Lane, SHORT_SLOT_BYTES};

/// The size of a buffer, by [`Lane::index`] like every pair in this module.
pub(super) const SLOT_BYTES: [usize; 2] = [SHORT_SLOT_BYTES, 32 << 10];

/// Receive slots that are posted but never promised. They stand in for slots that a dying queue
/// pair has swallowed, until those are found.
pub(super) const SPARE_SLOTS: [u32; 2] = [2, 1];

/// Holds 200 peers' minimum of short slots beside the other pools at their largest. It is all that a
/// link can have of the usual 8 MiB of `memlock`.
const USUAL_CAP_BYTES: u64 = 4864 << 10;
/// The bulk receive slots under that cap. One peer may hold half.
const BULK_SLOTS: u32 = 32;
/// Holds twice as many, which fill 100 Gbit/s between hosts that wake as much as 100 µs late.
const ROOMY_CAP_BYTES: u64 = USUAL_CAP_BYTES + BULK_SLOTS as u64 * SLOT_BYTES[1] as u64;
/// What a link with that cap lends to all and to one, and their size.
#[cfg(feature = "sim")]
pub(crate) const DEFAULT_BULK_QUOTA: (u32, u32, u32) =
    (2 * BULK_SLOTS - SPARE_SLOTS[1], BULK_SLOTS / 2, SLOT_BYTES[1] as u32);

/// The slots in one registered region, which is also what a pool starts with.
const RECEIVE_STEP: [u32; 2] = [64, 8];
const SEND_STEP: [u32; 2] = [48, 8];

/// Under a small cap, the steps are divided by the first of these that makes them fit.
const DIVISORS: [u32; 3] = [1, 2, 4];

const SEND_DEPTH: [u32; 2] = [32, 16];

/// The sizes of mlx5's queue entries, which stand for those of every hardware device.
const SEND_ENTRY_BYTES: u64 = 256;
const RECEIVE_ENTRY_BYTES: u64 = 32;
const COMPLETION_ENTRY_BYTES: u64 = 64;

/// A link reserves the queues of this many connections when it opens, so that it is of use even
/// if it can never grow.
pub(super) const PREPAID_CONNECTIONS: u32 = 4;

/// The cap of a link for which none is set.
pub(super) fn default_cap_bytes(memlock: u64) -> u64 {
    if memlock >= 2 * ROOMY_CAP_BYTES { ROOMY_CAP_BYTES } else { USUAL_CAP_BYTES }
}

/// What a device allows.
#[derive(Clone, Copy, Debug)]
pub(super) struct DeviceLimits {
    pub(super) send_depth: u32,
    pub(super) shared_receive_depth: u32,
    pub(super) completions: u32,
    /// Whether its queues count against `memlock`. Those of Soft-RoCE are kernel memory.
    pub(super) pins_queues: bool,
}

/// The shape of one pool of buffers.
#[derive(Clone, Copy, Debug)]
pub(super) struct PoolShape {
    pub(super) slot_bytes: usize,
    pub(super) step_slots: u32,
    pub(super) max_slots: u32,
}

impl PoolShape {
    pub(super) fn step_bytes(&self) -> u64 {
        whole_pages(self.slot_bytes as u64 * u64::from(self.step_slots))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Dimensions {
    pub(super) cap_bytes: u64,
    pub(super) receive: [PoolShape; 2],
    pub(super) send: [PoolShape; 2],
    pub(super) send_depth: [u32; 2],
    pub(super) completions: u32,
    peers_bulk_slots: u32,
    pins_queues: bool,
}

impl Dimensions {
    pub(super) fn new(cap_bytes: u64, device: DeviceLimits) -> Result<Self, VerbsError> {
        let sizes = DIVISORS.map(|divisor| Self::divided(cap_bytes, device, divisor));
        let [.., smallest] = &sizes;
        let need = smallest.first_steps_bytes();
        let fitting = sizes.into_iter().find(|it| it.first_steps_bytes() <= cap_bytes);
        fitting.ok_or(VerbsError::CapTooSmall { cap: cap_bytes, need })
    }

    /// The dimensions for a cap, or for less if `memlock` would not allow that much.
    pub(super) fn within(
        cap_bytes: u64,
        memlock: u64,
        device: DeviceLimits,
    ) -> Result<Self, VerbsError> {
        let least = Self::divided(0, device, DIVISORS[2]).first_steps_bytes();
        // The remaining quarter is for the queues.
        Self::new(cap_bytes.min((memlock / 4 * 3).max(least)), device)
    }

    fn divided(cap_bytes: u64, device: DeviceLimits, divisor: u32) -> Self {
        // A pinned completion queue takes at most an eighth as much memory as the buffers.
        let bytes_per_entry = if device.pins_queues { 512 } else { 256 };
        let entries = (cap_bytes / bytes_per_entry).clamp(512, 1 << 22);
        // Drivers add one entry and round up to a power of two.
        let completions = device.completions.min((1 << entries.ilog2()) - 1);

        let scale = (cap_bytes / USUAL_CAP_BYTES).clamp(1, 1 << 10) as u32;
        let shape = |lane: Lane, steps: [u32; 2], max_slots: u32| PoolShape {
            slot_bytes: SLOT_BYTES[lane.index()],
            step_slots: (steps[lane.index()] / divisor).min(max_slots),
            max_slots,
        };
        let receive = Lane::BOTH.map(|lane| {
            let wanted = match lane {
                Lane::Short => (cap_bytes / SHORT_SLOT_BYTES as u64).clamp(64, 1 << 20) as u32,
                Lane::Bulk if cap_bytes >= ROOMY_CAP_BYTES => BULK_SLOTS * scale.max(2),
                Lane::Bulk => BULK_SLOTS,
            };
            shape(lane, RECEIVE_STEP, wanted.min(device.shared_receive_depth).min(completions / 4))
        });
        Self {
            cap_bytes,
            receive,
            send: Lane::BOTH
                .map(|lane| shape(lane, SEND_STEP, 2 * SEND_STEP[lane.index()] * scale)),
            send_depth: SEND_DEPTH.map(|depth| depth.min(device.send_depth)),
            completions,
            peers_bulk_slots: BULK_SLOTS / 2 * scale,
            pins_queues: device.pins_queues,
        }
    }

    /// The most receive slots that one connection can use.
    pub(super) fn connection_slots(&self) -> [u32; 2] {
        [self.receive[0].max_slots.saturating_sub(SPARE_SLOTS[0]), self.peers_bulk_slots]
    }

    /// How many connections the completion queue can serve if all of them fail at once. Every
    /// receive slot then completes, and so does every send, signalled or not.
    pub(super) fn max_connections(&self) -> u32 {
        let receives: u32 = self.receive.iter().map(|pool| pool.max_slots).sum();
        (self.completions - receives) / self.send_depth.iter().sum::<u32>().max(1)
    }

    /// What a link pins before it has grown.
    pub(super) fn opening_bytes(&self) -> u64 {
        let shared_queues = self.queue_bytes(self.completions, COMPLETION_ENTRY_BYTES)
            + self.queue_bytes(self.receive[0].max_slots, RECEIVE_ENTRY_BYTES)
            + self.queue_bytes(self.receive[1].max_slots, RECEIVE_ENTRY_BYTES);
        let prepaid = u64::from(PREPAID_CONNECTIONS) * self.connection_bytes();
        self.first_steps_bytes() + shared_queues + prepaid
    }

    /// What the device pins for one connection's queue pairs.
    pub(super) fn connection_bytes(&self) -> u64 {
        self.send_depth.iter().map(|&depth| self.queue_bytes(depth, SEND_ENTRY_BYTES)).sum()
    }

    pub(super) fn first_steps_bytes(&self) -> u64 {
        self.receive.iter().chain(&self.send).map(PoolShape::step_bytes).sum()
    }

    fn queue_bytes(&self, entries: u32, entry_bytes: u64) -> u64 {
        let bytes = whole_pages(u64::from(entries).next_power_of_two() * entry_bytes);
        if self.pins_queues { bytes } else { 0 }
    }
}

fn whole_pages(bytes: u64) -> u64 {
    bytes.next_multiple_of(rustix::param::page_size() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOFT_ROCE: DeviceLimits = DeviceLimits {
        send_depth: 1 << 20,
        shared_receive_depth: 1 << 20,
        completions: 32767,
        pins_queues: false,
    };
    const MLX5: DeviceLimits = DeviceLimits {
        send_depth: 1 << 15,
        shared_receive_depth: 32767,
        completions: (1 << 22) - 1,
        pins_queues: true,
    };

    #[test]
    fn the_defaults_suit_eight_mebibytes_of_memlock() {
        let soft = Dimensions::new(USUAL_CAP_BYTES, SOFT_ROCE).unwrap();
        assert!(soft.max_connections() >= 250);
        assert_eq!(soft.connection_bytes(), 0);

        let hard = Dimensions::new(USUAL_CAP_BYTES, MLX5).unwrap();
        assert!(hard.max_connections() >= 128);
        assert!(hard.connection_bytes() >= 48 * 256);
        assert!(4 * hard.opening_bytes() < 8 << 20);
    }

    #[test]
    fn more_memlock_doubles_the_bulk_slots_and_takes_no_room_from_peers() {
        let [usual, roomy] = [8 << 20, 12 << 20].map(|memlock| {
            let it = Dimensions::within(default_cap_bytes(memlock), memlock, SOFT_ROCE).unwrap();
            let bulk_slots = it.receive[1].max_slots;
            (bulk_slots, it.cap_bytes - u64::from(bulk_slots) * SLOT_BYTES[1] as u64)
        });
        assert_eq!((usual.0, roomy.0, usual.1), (32, 64, roomy.1));
    }

    #[test]
    fn the_completion_queue_holds_the_failure_of_every_connection() {
        for completions in [63, 255, 4096, 32767] {
            for cap in [1 << 20, USUAL_CAP_BYTES, 1 << 30, u64::MAX] {
                let it = Dimensions::new(cap, DeviceLimits { completions, ..MLX5 }).unwrap();
                let sends = it.max_connections() * (it.send_depth[0] + it.send_depth[1]);
                let receives = it.receive[0].max_slots + it.receive[1].max_slots;
                assert!(sends + receives <= it.completions && it.completions <= completions);
            }
        }
    }

    #[test]
    fn a_small_cap_shrinks_the_pools_down_to_a_stated_minimum() {
        let Err(VerbsError::CapTooSmall { need, .. }) = Dimensions::new(1000, SOFT_ROCE) else {
            panic!("a link cannot fit in 1000 bytes");
        };
        let smallest = Dimensions::new(need, SOFT_ROCE).unwrap();
        assert_eq!(smallest.opening_bytes(), need);
        assert!(smallest.receive[1].step_slots > SPARE_SLOTS[1]);

        let squeezed = Dimensions::within(USUAL_CAP_BYTES, 64 << 10, SOFT_ROCE).unwrap();
        assert_eq!(squeezed.opening_bytes(), need);
    }
}
