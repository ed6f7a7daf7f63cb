use super::*;

const MIB: u64 = 1 << 20;
const CONNECTX: DeviceLimits = DeviceLimits::CONNECTX;
const SOFT_ROCE: DeviceLimits = DeviceLimits {
    queue_pairs: 1 << 20,
    queue_depth: 1 << 20,
    shared_queue_depth: Some(1 << 20),
    completions: 32767,
    queues: QueueMemory::Unpinned,
};
const E810: DeviceLimits = DeviceLimits {
    queue_pairs: 4092,
    queue_depth: 4063,
    shared_queue_depth: None,
    completions: (1 << 20) - 2,
    queues: QueueMemory::Usual,
};

fn sized(device: DeviceLimits, gigabits: f64, share: Share, earlier_links: u32) -> Dimensions {
    let it = Dimensions::new(device, Rate::from_gbps(gigabits), share, 1, earlier_links);
    it.fitted(share, u64::MAX).unwrap()
}

fn by_default(device: DeviceLimits, gigabits: f64, memlock: u64) -> Dimensions {
    sized(device, gigabits, Share { memlock, cap: None }, 0)
}

#[test]
fn one_connection_fills_the_port_at_a_round_trip_of_fifty_microseconds() {
    for (gigabits, memlock) in
        [(100.0, 16 * MIB), (200.0, 32 * MIB), (400.0, 64 * MIB), (800.0, u64::MAX)]
    {
        for device in [CONNECTX, E810] {
            let it = by_default(device, gigabits, memlock);
            let path_bytes = Rate::from_gbps(gigabits).bytes_in(Duration::from_micros(50));
            assert!(it.flight_bytes() >= path_bytes * 5 / 4, "{gigabits} Gbit/s: {it:?}");
            assert!(u64::from(it.read_bytes()) * u64::from(MAX_READS) >= it.flight_bytes());
        }
    }
}

#[test]
fn sixteen_shards_each_have_the_whole_window_if_memlock_allows() {
    let [whole, shard] = [1, 16].map(|parts| by_default(CONNECTX, 400.0, (1 << 30) / parts));
    assert_eq!(shard.flight_bytes(), whole.flight_bytes());
}

#[test]
fn three_links_of_one_worker_take_ten_thousand_peers() {
    let share = Share { memlock: u64::MAX, cap: None };
    let links = [0, 1, 2].map(|earlier| sized(CONNECTX, 400.0, share, earlier));
    assert!(links.iter().map(|link| link.peers_within(u64::MAX)).sum::<u64>() >= 10_000);
    assert!(links[0].opening_bytes() < 4 * MIB, "a quiet endpoint does not pay for them");
}

#[test]
fn the_defaults_suit_eight_mebibytes_of_memlock() {
    let soft = by_default(SOFT_ROCE, 100.0, 8 * MIB);
    assert_eq!((soft.cap_bytes, soft.path_bytes()), (USUAL_CAP_BYTES, 0));
    assert!(soft.peers_within(u64::MAX) >= 250);
    assert!(4 * by_default(CONNECTX, 400.0, 8 * MIB).opening_bytes() < 8 * MIB);
}

/// The figures are those of `mlx5_calc_sq_size` and `mlx5_alloc_srq_buf` in rdma-core.
#[test]
fn the_queues_of_an_mlx5_are_counted_as_its_driver_sizes_them() {
    let usual = by_default(CONNECTX, 100.0, 8 * MIB);
    if rustix::param::page_size() == 4096 {
        assert_eq!(usual.path_bytes(), (16 + 4) << 10);
        assert_eq!(usual.shared_queue_bytes(), (256 + 128 + 4) << 10);
    }
    assert!(SEND_ENTRY_BYTES[0] >= 192 + 4 + u64::from(INLINE_BYTES));
}

#[test]
fn more_memlock_doubles_the_bulk_slots_and_takes_no_room_from_peers() {
    let [usual, roomy] = [8 * MIB, 12 * MIB].map(|memlock| {
        let it = by_default(SOFT_ROCE, 100.0, memlock);
        let slots = [it.receive[1].max_slots, it.send[1].max_slots];
        (slots[0], it.cap_bytes - u64::from(slots[0] + slots[1]) * SLOT_BYTES[1] as u64)
    });
    assert_eq!((usual.0, roomy.0), (32, 64));
    assert!(roomy.1 >= usual.1);
}

#[test]
fn the_completion_queue_holds_the_failure_of_every_connection() {
    for completions in [63, 255, 1024, 4096, 32767, CONNECTX.completions] {
        for cap in [Some(MIB), Some(USUAL_CAP_BYTES), Some(u64::MAX), None] {
            for (device, paths) in [(CONNECTX, 1), (CONNECTX, 4), (E810, 1)] {
                let (device, rate) =
                    (DeviceLimits { completions, ..device }, Rate::from_gbps(400.0));
                let it = Dimensions::new(device, rate, Share { memlock: u64::MAX, cap }, paths, 2);
                assert!(it.completions <= completions && it.max_paths > 0);
                assert!(it.shared_completions() >= (completions / 4).min(256), "{it:?}");
            }
        }
    }
}

#[test]
fn a_small_cap_shrinks_the_pools_down_to_a_stated_minimum() {
    let capped = |cap| {
        let share = Share { memlock: u64::MAX, cap: Some(cap) };
        Dimensions::new(SOFT_ROCE, Rate::from_gbps(100.0), share, 1, 0).fitted(share, u64::MAX)
    };
    let Err(VerbsError::CapTooSmall { need, .. }) = capped(1000) else {
        panic!("a link cannot fit in 1000 bytes");
    };
    let smallest = capped(need).unwrap();
    assert_eq!(smallest.opening_bytes(), need);
    assert!(smallest.receive[1].step_slots > SPARE_SLOTS[1]);
    assert_eq!(by_default(SOFT_ROCE, 100.0, 64 << 10).opening_bytes(), need);
}
