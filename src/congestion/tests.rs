use std::collections::VecDeque;
use std::time::Duration;

use super::*;

fn micros(micros: u64) -> Time {
    Time::from_nanos(1000 * micros)
}

fn datacentre() -> Path {
    Path { exact: true, ..Path::new(Rate::from_gbps(100.0), Duration::from_micros(4), 1000) }
}

fn sender(spec: &str) -> Box<dyn Sender> {
    lookup(spec).unwrap().sender(&datacentre())
}

fn report(rtt_micros: u64, congested: bool) -> Feedback {
    let rtt = Some(Duration::from_micros(rtt_micros));
    Feedback { acked_bytes: 1000, rtt, congested, ..Feedback::default() }
}

#[track_caller]
fn assert_gbps(sender: &mut dyn Sender, now: Time, expected: f64) {
    let gbps = sender.pace(now).rate.unwrap().bits_per_second() / 1e9;
    assert!((gbps / expected - 1.0).abs() < 0.01, "{gbps} Gbit/s, not {expected}");
}

#[test]
fn a_bad_spec_is_refused_with_its_cause() {
    for (spec, cause) in [
        ("dctcp", "choose one of: shaped-quota, dcqcn"),
        ("dcqcn:gain=1", "takes g, alpha-interval"),
        ("dcqcn:g=2", "at most 1"),
        ("dcqcn:g=NaN", "expected a number"),
        ("dcqcn:g", "has no value"),
        ("dcqcn:g=0.1,g=0.2", "set twice"),
        ("dcqcn:min-rate=1GBps", "expected a rate"),
        ("pacc:alpha-interval=0ns", "from 1ns"),
        ("timely:t-low=2ms,t-high=1ms", "below t-high"),
        ("none:x=1", "takes none"),
    ] {
        let error = lookup(spec).unwrap_err().to_string();
        assert!(error.contains(cause), "{spec}: {error}");
    }
}

#[test]
fn code_and_text_set_the_same_parameters() {
    let typed = Dcqcn::default().g(0.25).min_rate(Rate::from_gbps(0.1));
    let parsed = lookup("dcqcn: g=1/4, min-rate=100 Mbps").unwrap();
    assert_eq!(format!("{typed:?}"), format!("{parsed:?}"));
    assert!(matches!(register("bad", typed.g(-1.0)), Err(RegistryError::Parameter(..))));
}

#[test]
fn live_links_refuse_only_hpcc() {
    for name in names() {
        let result = Signals::LIVE.check("tcp", &name, &*lookup(&name).unwrap());
        let expected = (name == "hpcc").then_some(Signals::TELEMETRY);
        assert_eq!(result.err().map(|error| error.missing), expected);
    }
}

#[test]
fn dcqcn_cuts_after_an_interval_and_recovers_on_its_timer() {
    let mut sender = sender("dcqcn");
    sender.on_feedback(micros(10), &report(5, true));
    assert_gbps(&mut *sender, micros(13), 100.0);
    assert_gbps(&mut *sender, micros(14), 50.8);
    assert_gbps(&mut *sender, micros(314), 75.4);
    assert_gbps(&mut *sender, micros(3_600_000_000), 100.0);
}

#[test]
fn rtt_dcqcn_halves_a_cut_when_delay_is_low() {
    for (rtt, gbps) in [(5, 75.4), (16, 50.8)] {
        let mut sender = sender("rtt-dcqcn");
        sender.on_feedback(micros(20), &report(rtt, true));
        assert_gbps(&mut *sender, micros(24), gbps);
    }
}

#[test]
fn timely_cuts_once_a_round_trip_above_its_high_threshold() {
    let mut sender = sender("timely");
    for now in [1000, 2000, 2500] {
        sender.on_feedback(micros(now), &report(1000, false));
    }
    assert_gbps(&mut *sender, micros(2500), 60.0);
}

#[test]
fn swift_paces_after_repeated_timeouts() {
    let mut sender = sender("swift");
    assert_eq!(sender.pace(Time::ZERO), Pace::UNLIMITED.with_window(50_000));
    (1..=5).for_each(|n| sender.on_loss(micros(100 * n), Loss::Timeout));
    assert_gbps(&mut *sender, micros(500), 0.002);
}

#[test]
fn pacc_notifies_the_connection_that_fills_a_measured_queue() {
    let path = Path::new(Rate::from_gbps(100.0), Duration::from_micros(4), 1000);
    let mut receiver = lookup("pacc").unwrap().receiver(&path);
    let mut notices = [0, 0];
    for step in 0..200 {
        for (index, bytes) in [64_000, 100].into_iter().enumerate() {
            let arrival = Arrival {
                queueing: Some(path.line_rate.time_for(20_000 * step)),
                backlog_bytes: 20_000 * step,
                ..Arrival::new(ConnectionId::new(index), Lane::Bulk, bytes)
            };
            notices[index] += u32::from(receiver.on_arrival(micros(step), &arrival));
        }
    }
    assert!(notices[0] > 20 && notices[1] == 0, "{notices:?}");
}

/// Sends chunks through 10 Mbit/s on a line of 10 Gbit/s, with quota for 64 of them.
/// Returns the share of the bottleneck used and the mean chunks queued, once settled.
fn through_a_hidden_bottleneck(spec: &str) -> (f64, f64) {
    const CHUNK: u64 = 4096;
    const TICK_MICROS: u64 = 200;
    const TICKS: u64 = 100_000;
    let path = Path::new(Rate::from_gbps(10.0), Duration::from_millis(1), 1024);
    let service = Rate::from_gbps(0.01).time_for(CHUNK);
    let mut sender = lookup(spec).unwrap().sender(&path);
    let mut flight = VecDeque::<(Time, Time, bool)>::new();
    let (mut last_sent, mut free_at) = (Time::ZERO, Time::ZERO);
    let (mut busy, mut queued) = (Duration::ZERO, 0);
    for tick in 0..TICKS {
        let (now, settled) = (micros(tick * TICK_MICROS), tick >= TICKS / 2);
        if let Some(&(sent, _, congested)) = flight.front().filter(|chunk| chunk.1 <= now) {
            flight.pop_front();
            let rtt = Some(now.since(sent));
            sender.on_feedback(
                now,
                &Feedback { acked_bytes: CHUNK, rtt, congested, ..Feedback::default() },
            );
            busy += service * u32::from(settled);
        }
        let pace = sender.pace(now);
        let window = pace.window_bytes.unwrap_or(u64::MAX).clamp(1, 64 * CHUNK);
        let spaced = pace.rate.is_none_or(|rate| now.since(last_sent) >= rate.time_for(CHUNK));
        if spaced && flight.len() as u64 * CHUNK < window {
            (last_sent, free_at) = (now, free_at.max(now) + service);
            flight.push_back((now, free_at + path.base_rtt, flight.len() > 8));
        }
        queued += flight.len() * usize::from(settled);
    }
    let ticks = (TICKS / 2) as f64;
    (busy.as_micros() as f64 / (ticks * TICK_MICROS as f64), queued as f64 / ticks)
}

#[test]
fn senders_find_a_bottleneck_a_thousand_times_below_the_line_rate() {
    assert!(through_a_hidden_bottleneck("none").1 > 60.0);
    for spec in ["dcqcn", "rtt-dcqcn", "timely", "swift"] {
        let (used, queued) = through_a_hidden_bottleneck(spec);
        assert!(used > 0.6 && queued < 16.0, "{spec}: used {used:.2}, queued {queued:.1}");
    }
}
