use std::collections::VecDeque;

use super::*;
use crate::congestion::{Rate, lookup};

const CHUNK: u64 = 64 << 10;

fn fabric() -> Path {
    Path { base_rtt: Duration::from_micros(4), ..Path::of_port(Rate::from_gbps(100.0), 1000) }
}

fn live() -> Path {
    Path::new(Rate::from_gbps(100.0), Duration::from_micros(50), 8192)
}

fn arrival(connection: usize, lane: Lane, bytes: u64, rtt: Option<Duration>) -> Arrival {
    Arrival { rtt, ..Arrival::new(ConnectionId::new(connection), lane, bytes) }
}

fn demand(connection: usize, own: u64, all: u64) -> Demand {
    Demand {
        connection: ConnectionId::new(connection),
        bytes: CHUNK,
        granted_bytes: all,
        connection_granted_bytes: own,
        senders: 2,
        own_senders: 2,
        lead: Duration::ZERO,
    }
}

/// The share of the link that is granted while short packets take `short_load` of it.
fn granted_share(spec: &str, short_load: f64) -> f64 {
    let mut receiver = lookup(spec).unwrap().receiver(&fabric());
    let (step, mut now, mut granted) = (Duration::from_nanos(10), Time::ZERO, 0);
    for tick in 0..100_000 {
        now += step;
        if short_load > 0.0 && tick % 10 == 0 {
            let bytes = (short_load * 1250.0) as u64 - 62;
            receiver.on_arrival(now, &arrival(1, Lane::Short, bytes, None));
        }
        if let Grant::Now(bytes) = receiver.poll_grant(now, &demand(0, 0, 0)) {
            granted += bytes;
        }
    }
    1.062 * granted as f64 / fabric().line_rate.bytes_in(now.since(Time::ZERO)) as f64
}

#[test]
fn bulk_borrows_the_unused_reserve_and_never_yields_more_than_it() {
    for (short_load, expected) in [(0.0, 1.0), (0.1, 0.9), (0.3, 0.7), (0.8, 0.7)] {
        let share = granted_share("shaped-quota:reserve=0.3", short_load);
        assert!((share - expected).abs() < 0.01, "{share} at a short load of {short_load}");
    }
}

#[test]
fn the_allowance_follows_fan_in_and_packet_size_unless_it_is_fixed() {
    let mut receiver = ShapedQuota::default().receiver(&fabric());
    let (few, many) = (receiver.allowance(Time::ZERO, 8), receiver.allowance(Time::ZERO, 128));
    assert_eq!((few, many), (60, 3));
    let mut now = Time::ZERO;
    for _ in 0..100 {
        now += Duration::from_micros(100);
        receiver.on_arrival(now, &arrival(0, Lane::Short, 100, None));
        receiver.allowance(now, 128);
    }
    assert_eq!(receiver.allowance(now, 128), 174);
    let mut fixed = ShapedQuota::default().allowance(Some(5)).receiver(&fabric());
    assert_eq!([1, 1000].map(|fan_in| fixed.allowance(now, fan_in)), [5, 5]);
}

#[test]
fn a_lone_client_can_pipeline_on_the_slowest_live_link() {
    let path = Path::new(Rate::from_gbps(0.01), Duration::from_secs(1), 1024);
    assert!(ShapedQuota::default().receiver(&path).allowance(Time::ZERO, 1) >= 16);
}

#[test]
fn parameters_out_of_range_are_refused() {
    for bad in ["allowance=0", "reserve=1", "reserve=-0.1", "buffer=0", "target-delay=0"] {
        assert!(lookup(&format!("shaped-quota:{bad}")).is_err(), "{bad}");
    }
    assert!(lookup("shaped-quota:allowance=auto,reserve=0").is_ok());
}

/// A host that takes in 4 GB/s, with slots for 16 chunks from a peer.
struct FastHost {
    receiver: Box<dyn Receiver>,
    now: Time,
    random: fastrand::Rng,
    /// Granted to a peer that will never answer.
    stuck_bytes: u64,
}

impl FastHost {
    fn new(receiver: Box<dyn Receiver>) -> Self {
        Self { receiver, now: Time::ZERO, random: fastrand::Rng::with_seed(1), stuck_bytes: 0 }
    }

    /// How long a peer takes to send `total` bytes.
    fn fetch(&mut self, peer: usize, total: u64) -> Duration {
        let start = self.now;
        let (mut flight, mut held, mut received) = (VecDeque::new(), 0, 0);
        while received < total {
            let next = demand(peer, held, held + self.stuck_bytes);
            let grant = (flight.len() < 16).then(|| self.receiver.poll_grant(self.now, &next));
            if let Some(Grant::Now(bytes)) = grant {
                flight.push_back((self.now, bytes));
                held += bytes;
            } else if let Some((granted, bytes)) = flight.pop_front() {
                // Each chunk costs 2 µs besides its bytes, and now and then the CPU is elsewhere.
                let stall =
                    if self.random.u8(..50) == 0 { self.random.u64(..1_000_000) } else { 0 };
                self.now = self.now.max(granted + Duration::from_micros(20));
                self.now += Duration::from_nanos(2000 + bytes / 4 + stall * bytes / CHUNK);
                let rtt = Some(self.now.since(granted));
                self.receiver.on_arrival(self.now, &arrival(peer, Lane::Bulk, bytes, rtt));
                (held, received) = (held - bytes, received + bytes);
            } else {
                let Some(Grant::At(time)) = grant else { panic!("nothing would ever be granted") };
                self.now = time;
            }
        }
        self.now.since(start)
    }
}

#[test]
fn a_fast_host_with_noisy_delay_is_not_held_back() {
    let time = |spec| FastHost::new(lookup(spec).unwrap().receiver(&live())).fetch(0, 1 << 30);
    let ratio = time("shaped-quota").div_duration_f64(time("none"));
    assert!(ratio < 1.02, "{ratio}");
}

#[test]
fn a_dead_peer_that_holds_the_whole_window_delays_the_others_only_briefly() {
    let mut host = FastHost::new(ShapedQuota::default().receiver(&live()));
    let healthy = host.fetch(0, 256 << 20);
    host.stuck_bytes = 16 << 20;
    assert_eq!(host.receiver.poll_grant(host.now, &demand(0, 16 << 20, 16 << 20)), Grant::Later);
    let beside_the_dead = host.fetch(1, 256 << 20);
    assert!(beside_the_dead < healthy + Duration::from_millis(30), "{beside_the_dead:?}");
}

/// The grant that is usual, and the longest round trip, once a path of this rate has settled.
fn settle_on(gbps: f64, is_read: bool) -> (u64, Duration) {
    let path = Path::of_port(Rate::from_gbps(100.0), 4096);
    let mut receiver = ShapedQuota::default().receiver(&path);
    let (mut now, mut flight, mut held, mut seen) = (Time::ZERO, VecDeque::new(), 0, Vec::new());
    let mut free_at = Time::ZERO;
    while seen.len() < 2000 {
        let next = Demand { bytes: 256 << 10, ..demand(0, held, held) };
        match receiver.poll_grant(now, &next) {
            Grant::Now(bytes) => {
                free_at = free_at.max(now + path.base_rtt) + Rate::from_gbps(gbps).time_for(bytes);
                flight.push_back((free_at, now, bytes));
                held += bytes;
            }
            Grant::At(time) if flight.front().is_none_or(|&(due, ..)| time < due) => now = time,
            _ => {
                let (due, granted, bytes) = flight.pop_front().unwrap();
                let (rtt, unloaded) =
                    (due.since(granted), path.base_rtt + path.line_rate.time_for(bytes));
                let queueing = Some(rtt.saturating_sub(unloaded));
                let arrival =
                    Arrival { is_read, queueing, ..arrival(0, Lane::Bulk, bytes, Some(rtt)) };
                (now, held) = (due, held - bytes);
                receiver.on_arrival(now, &arrival);
                seen.push((bytes, rtt));
            }
        }
    }
    let settled = &seen[1000..];
    let usual = settled.iter().map(|&(bytes, _)| bytes).sum::<u64>() / 1000;
    (usual, settled.iter().map(|&(_, rtt)| rtt).max().unwrap())
}

#[test]
fn reads_are_no_smaller_than_chunks_and_queue_little_more_on_any_path() {
    for gbps in [0.01, 0.1, 0.4, 8.0, 40.0] {
        let ((chunk, chunks), (read, reads)) = (settle_on(gbps, false), settle_on(gbps, true));
        assert!(read >= chunk, "{read} and {chunk} at {gbps} Gbit/s");
        assert!(reads <= chunks.mul_f64(1.5), "{reads:?} and {chunks:?} at {gbps} Gbit/s");
        // Within three base round trips, and the least window with one read more.
        let most = Rate::from_gbps(gbps).time_for(48 << 10) + Duration::from_micros(30);
        assert!(reads <= most, "{reads:?} at {gbps} Gbit/s");
    }
}

#[test]
fn a_long_queue_cuts_the_allowance_of_the_connection_that_meets_it_until_it_is_gone() {
    let (mut receiver, mut now) = (ShapedQuota::default().receiver(&fabric()), Time::ZERO);
    let mut allowances_after = |queueing_micros| {
        for _ in 0..20 {
            now += Duration::from_millis(10);
            let queueing = Some(Duration::from_micros(queueing_micros));
            let (base_rtt, packet) = (Some(fabric().base_rtt), arrival(0, Lane::Short, 4608, None));
            receiver.on_arrival(now, &Arrival { queueing, base_rtt, ..packet });
        }
        [0, 1].map(|it| receiver.allowance_of(now, ConnectionId::new(it), 8))
    };
    assert_eq!([150, 5000, 0].map(&mut allowances_after), [[60, 60], [1, 60], [60, 60]]);
}
