//! What this host's device and `memlock` limit allow.

use std::time::Duration;

use super::Finding;
use crate::link::verbs::VerbsOptions;
use crate::link::verbs::dimensions::{Dimensions, Share};
use crate::units::Rate;

/// The round trip at which a connection should still fill its port.
const ROUND_TRIP: Duration = Duration::from_micros(50);
/// More links than any worker opens.
const MAX_LINKS: u32 = 64;

/// Takes the sizes of a first link, and whether it lends. `room` is what the process has left of
/// `memlock` for it.
pub(super) fn describe(
    (sizes, lends): (Dimensions, bool),
    rate: Rate,
    options: &VerbsOptions,
    (memlock, room): (u64, u64),
) -> [Finding; 3] {
    let peers = format!(
        "{} fit in this process, on {}; each pins {} KiB",
        peers(sizes, rate, options.share(memlock), room),
        match sizes.device.shared_queue_depth {
            Some(_) => "shared receive queues",
            None => "receive queues of their own, since the device has no shared ones",
        },
        sizes.peer_bytes().div_ceil(1024)
    );
    [Finding::new("peers", peers), window(sizes, rate, options), loans(sizes, lends, options, room)]
}

/// Counts on one worker, which opens another link each time that one is full.
fn peers(first: Dimensions, rate: Rate, share: Share, mut room: u64) -> u64 {
    let mut peers = 0;
    for earlier in 0..MAX_LINKS {
        let link = if earlier == 0 {
            first
        } else {
            Dimensions::new(first.device, rate, share, 1, earlier)
        };
        let own = link.peers_within(room);
        peers += own;
        room = room.saturating_sub(link.opening_bytes() + own * link.peer_bytes());
        if own < link.max_paths.into() || share.cap.is_some() {
            break;
        }
    }
    peers.min(u64::from(first.device.queue_pairs / 2))
}

fn window(sizes: Dimensions, rate: Rate, options: &VerbsOptions) -> Finding {
    let fills = |sizes: &Dimensions| sizes.flight_bytes() >= rate.bytes_in(ROUND_TRIP);
    let gigabits = sizes.flight_bytes() as f64 * 8e-9 / ROUND_TRIP.as_secs_f64();
    let (own, port) = (sizes.flight_bytes() >> 10, (rate.bits_per_second() / 1e6).round() / 1e3);
    let finding = Finding::new(
        "window",
        format!(
            "one connection has up to {own} KiB in flight: {} of the port's {port} Gbit/s at a \
             round trip of {ROUND_TRIP:?}",
            gigabits.floor().min(port)
        ),
    );
    let by_default =
        |memlock| Dimensions::new(sizes.device, rate, Share { memlock, cap: None }, 1, 0);
    let enough = (3..12).map(|power| 1_u64 << power).find(|mib| fills(&by_default(mib << 20)));
    match enough {
        Some(mib) if !fills(&sizes) => finding.warning(match options.pinned_bytes {
            Some(_) => format!("leave pinned-bytes unset, and have a memlock limit of {mib} MiB"),
            None => format!("raise the memlock limit to {mib} MiB"),
        }),
        _ => finding,
    }
}

fn loans(sizes: Dimensions, lends: bool, options: &VerbsOptions, room: u64) -> Finding {
    let room = room.saturating_sub(sizes.opening_bytes());
    Finding::new(
        "loans",
        match room.min(options.attachment_cap()) >> 10 {
            0 => "attachments are copied, since no memory may be registered for them".into(),
            _ if !lends => "attachments are copied, since the device has no memory windows".into(),
            kib => {
                format!("attachments are read in place through memory windows, {kib} KiB at a time")
            }
        },
    )
}

#[test]
fn a_connectx_is_told_what_its_memlock_allows() {
    use crate::link::verbs::dimensions::DeviceLimits;
    use crate::link::verbs::memlock::room_for_one;
    let (rate, options) = (Rate::from_gbps(400.0), VerbsOptions::default());
    let [usual, unlimited] = [8 << 20, u64::MAX].map(|memlock| {
        let sizes = Dimensions::new(DeviceLimits::CONNECTX, rate, options.share(memlock), 1, 0);
        describe((sizes, true), rate, &options, (memlock, room_for_one(memlock)))
    });
    let peers = |it: &[Finding; 3]| it[0].detail.split(' ').next().unwrap().parse::<u64>().unwrap();
    assert!(peers(&usual) >= 100 && peers(&unlimited) >= 10_000, "{usual:?} {unlimited:?}");
    assert_eq!(usual[1].remedy.as_deref(), Some("raise the memlock limit to 32 MiB"));
    assert!(unlimited[1].detail.contains("400 of the port's 400") && unlimited[1].remedy.is_none());
}
