//! Each controller's work for a packet, on a path whose queue fills and drains.

use std::hint::black_box;
use std::time::Duration;

use super::{Arrival, ConnectionId, Demand, Feedback, Hop, Lane, Path, Rate, Time, lookup, names};
use crate::benchmarks::Case;

const PACKETS: u64 = 256;
const PACKET_BYTES: u64 = 4096;
const SENDERS: u32 = 16;
const LINE_RATE: Rate = Rate::from_gbps(100.0);
const BASE_RTT: Duration = Duration::from_micros(10);

/// The sending and the receiving half of every controller.
pub fn controllers() -> Vec<Case> {
    names().iter().flat_map(|name| [sending(name), receiving(name)]).collect()
}

fn path() -> Path {
    Path { hops: 1, exact: true, ..Path::new(LINE_RATE, BASE_RTT, PACKET_BYTES as u32) }
}

/// The bytes that a packet finds queued, and its round trip. The middle half of a step is marked.
fn meet_queue(packet: u64) -> (u64, Option<Duration>, bool) {
    let ahead = packet.min(PACKETS - packet);
    let queued = ahead * PACKET_BYTES;
    (queued, Some(BASE_RTT + LINE_RATE.time_for(queued)), ahead > PACKETS / 4)
}

fn sending(name: &str) -> Case {
    let mut sender = lookup(name).expect("it is listed").sender(&path());
    let (mut now, gap) = (Time::ZERO, LINE_RATE.time_for(PACKET_BYTES));
    let queue: Vec<_> = (0..PACKETS).map(meet_queue).collect();
    let telemetry = vec![Hop { time: now, sent_bytes: 0, queued_bytes: 0, rate: LINE_RATE }];
    let mut feedback = Feedback { acked_bytes: PACKET_BYTES, telemetry, ..Feedback::default() };
    Case::new(format!("{name}/send"), queue.len(), move || {
        for &(queued_bytes, rtt, marked) in &queue {
            now += gap;
            let hop = &mut feedback.telemetry[0];
            let sent_bytes = hop.sent_bytes + PACKET_BYTES;
            *hop = Hop { time: now, sent_bytes, queued_bytes, ..*hop };
            (feedback.rtt, feedback.congested) = (rtt, marked);
            black_box(sender.pace(now));
            sender.on_sent(now, PACKET_BYTES);
            sender.on_feedback(now, &feedback);
        }
    })
}

fn receiving(name: &str) -> Case {
    let mut receiver = lookup(name).expect("it is listed").receiver(&path());
    let (mut now, gap) = (Time::ZERO, LINE_RATE.time_for(PACKET_BYTES));
    let queue: Vec<_> = (0..PACKETS).map(meet_queue).collect();
    Case::new(format!("{name}/receive"), queue.len(), move || {
        for (packet, &(backlog_bytes, rtt, marked)) in queue.iter().enumerate() {
            now += gap;
            let (connection, bytes) = (ConnectionId::new(packet % SENDERS as usize), PACKET_BYTES);
            let demand = Demand {
                connection,
                bytes,
                granted_bytes: backlog_bytes,
                connection_granted_bytes: backlog_bytes / u64::from(SENDERS),
                senders: SENDERS,
                own_senders: SENDERS,
                lead: Duration::ZERO,
            };
            black_box(receiver.poll_grant(now, &demand));
            let arrival = Arrival::new(connection, Lane::Bulk, bytes);
            let arrival = Arrival { rtt, queueing: rtt, marked, backlog_bytes, ..arrival };
            black_box(receiver.on_arrival(now, &arrival));
            black_box(receiver.allowance(now, SENDERS));
        }
    })
}
