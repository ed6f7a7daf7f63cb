//! Registered memory under the usual `memlock` limit.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::link::verbs::dimensions::USUAL_CAP_BYTES;
use crate::link::verbs::memlock;
use crate::link::verbs::sys::Region;

/// What the kernel says that this process has pinned.
fn pinned_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn four_greedy_links_fit_in_eight_mebibytes() {
    let mut ends = Vec::new();
    for _ in 0..4 {
        let mut end = End::new();
        assert!(
            Region::new(&end.rail().resources().factory.domain, 9 << 20, true, None).is_err(),
            "memlock must bind"
        );
        for lane in [Lane::Bulk, Lane::Short] {
            let slots = end.provision(lane, u32::MAX);
            assert_eq!(end.link.provision(lane, 0), slots);
        }
        assert!(end.link.usage().pinned_bytes <= USUAL_CAP_BYTES);
        ends.push(end);
    }
    assert_eq!(ends.iter().map(|end| end.link.usage().pinned_bytes).sum::<u64>(), pinned_bytes());

    let [grown, .., last] = &mut ends[..] else { unreachable!() };
    join(grown, last, FIRST);
    for lane in Lane::BOTH {
        assert_slots_are_posted(last, grown, FIRST, lane);
    }
    drop(ends);
    memlock::await_releases();
    assert_eq!(pinned_bytes(), 0);
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn a_low_limit_shrinks_a_link_and_a_lower_one_is_explained() {
    let options = VerbsOptions::default();
    let usual = getrlimit(Resource::Memlock);
    let [low, too_low] = [512 << 10, 64 << 10].map(|bytes| {
        setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..usual }).unwrap();
        let outcome =
            VerbsLink::open(&[route(&options).unwrap()], &options, 0).map(|link| link.usage());
        setrlimit(Resource::Memlock, usual).unwrap();
        outcome
    });
    assert_eq!(low.unwrap().pinned_bytes, 256 << 10);
    let error = too_low.unwrap_err().to_string();
    for part in ["limit is 64 KiB", "needs 256 KiB", "ulimit -l"] {
        assert!(error.contains(part), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: see scripts/softroce"]
async fn two_hundred_and_fifty_connections_work_with_the_defaults() {
    let (mut clients, mut server) = (End::new(), End::new());
    let ids = (0..250).map(ConnectionId::new);
    assert!(server.provision(Lane::Short, 750) >= 750);
    for id in ids.clone() {
        join(&mut clients, &mut server, id);
        clients.send(id, Lane::Short, &pattern(id.index(), 300));
    }
    assert_eq!(server.link.usage().queue_pairs, 500);
    server.drive_until(|end| end.log.packets.len() == ids.len());
    server.log.packets.sort_by_key(|(id, ..)| *id);
    let expected = ids.map(|id| (id, Lane::Short, pattern(id.index(), 300)));
    assert!(server.log.packets.into_iter().eq(expected));
}
