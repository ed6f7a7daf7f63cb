//! The comparison's arithmetic, and its reading of other programs' output.
#![allow(dead_code)]

mod cases;
mod grid;
mod resp;
mod row;
mod sample;
mod table;

use bytes::BytesMut;

use self::resp::Reply;
use self::row::{Contender, Figure, Group, Row, Side, Target};
use self::sample::{Results, Sample};
use self::table::Tables;

const ROW: Row = Row {
    group: Group::Ucx,
    title: "case",
    figure: Figure::P50,
    weir: Side(Contender::Weir, &[""]),
    peer: Side(Contender::Ucx, &["slow", "quick"]),
    target: Some(Target::Within(1.3)),
};

/// Each round has the p50 of the peer's two runs and of Weir's, and the cache line's time.
/// A p50 of zero stands for a failure.
fn table(rounds: &[([f64; 3], f64)]) -> String {
    let mut results = Results::default();
    for &(figures, probe) in rounds {
        for (run, p50) in ROW.runs().zip(figures) {
            let sample =
                Sample { p50_us: Some(p50), cache_line_ns: Some(probe), ..Sample::default() };
            results.push(ROW.group, run, if p50 > 0.0 { Ok(sample) } else { Err("no".into()) });
        }
    }
    Tables { rows: &[ROW], results: &results, one_core_below_ns: 100.0 }.to_string()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in\n{text}");
}

#[test]
fn a_ratio_is_to_the_peers_best_tuning_round_by_round() {
    let text =
        table(&[([9.0, 1.0, 1.2], 300.0), ([9.0, 2.0, 2.5], 300.0), ([9.0, 4.0, 2.0], 300.0)]);
    assert_has(&text, "| 2.00 (1.20 to 2.50) | UCX | 2.00 (1.00 to 4.00) |");
    assert_has(&text, "| 1.20× behind | within 1.3× | yes |");
    assert_has(&table(&[([9.0, 1.0, 1.31], 300.0)]), "| 1.31× behind | within 1.3× | **no** |");
}

#[test]
fn beside_ucx_the_worse_placement_of_the_cpus_decides() {
    let on_one_core = ([9.0, 1.0, 0.5], 60.0);
    let text = table(&[on_one_core, on_one_core, ([9.0, 1.0, 3.0], 300.0)]);
    assert_has(&text, "| 3.00× behind | within 1.3× | **no** |");
    assert_has(&text, "separate cores in 3 of 9 runs");
    assert_has(&table(&[on_one_core]), "| 2.00× ahead, on one core | within 1.3× | yes |");
    let text = table(&[([9.0, 1.0, 4.0], 60.0), ([9.0, 1.0, 1.1], 300.0)]);
    assert_has(&text, "| 4.00× behind, on one core | within 1.3× | **no** |");
}

#[test]
fn a_failed_run_leaves_no_verdict() {
    let text = table(&[([9.0, 0.0, 1.0], 300.0)]);
    assert_has(&text, "| a run failed | within 1.3× | unknown |");
}

#[test]
fn a_lead_is_a_higher_rate_or_a_lower_time() {
    assert_eq!([Figure::Rate, Figure::P99].map(|figure| figure.lead(6.0, 3.0)), [2.0, 0.5]);
    assert_eq!([9.9, 10.0].map(|lead| Target::Ahead(10.0).is_met_by(lead)), [false, true]);
    assert!(!Target::Ahead(1.0).is_met_by(1.0));
}

#[test]
fn rows_are_chosen_by_whole_words() {
    let count = |text| cases::rows().iter().filter(|row| row.matches(text)).count();
    assert_eq!((count("UCX raw"), count("ucx"), count("uc")), (1, 3, 0));
    assert_eq!((count("streams target"), count("streams client 4 KiB")), (32, 4));
}

#[test]
fn the_grid_has_every_power_of_two_for_every_shape_and_keeps_its_own_options_from_the_programs() {
    let count = |text| cases::rows().iter().filter(|row| row.matches(text)).count();
    assert_eq!((count("grid 16 MiB"), count("grid stream tcp native")), (5 * 4, 3 * 21));
    let run = grid::rows().last().unwrap().weir.runs().next().unwrap();
    assert_eq!((run.option("+stretch"), run.arguments().last()), (Some("8"), Some("tonic")));
}

#[test]
fn other_programs_figures_become_round_trips_and_rates() {
    let ucx = "Final:               1000448      0.350     0.410     0.400       74.43      76.29";
    let ucx = Sample::of_ucx(ucx).unwrap();
    assert_eq!((ucx.p50_us, ucx.calls_per_s), (Some(0.7), 1.25e6));
    let pingpong = "131072 bytes in 0.13 seconds = 8.19 Mbit/sec\n\
                    1024 iters in 0.13 seconds = 125.00 usec/iter\n";
    assert_eq!(Sample::of_pingpong(pingpong).unwrap().get(Figure::Mean), Some(125.0));
    let send_bw = " #bytes  #iterations  BW peak[MB/sec]  BW average[MB/sec]  MsgRate[Mpps]\n\
                    64      25600        0.00             1.53    \t\t   0.025000\n";
    assert_eq!(Sample::of_send_bw(send_bw).unwrap().get(Figure::Rate), Some(25.0));

    assert!(Sample::of_send_bw(&send_bw.replace("0.025", "0.000")).is_err());
    assert!(Sample::of_ucx("").is_err() && Sample::of_pingpong("").is_err());
    assert!(Sample::of_echoes(r#"{"errors": 1, "calls_per_s": 5.0}"#).is_err());
}

#[test]
fn a_workloads_cpu_time_is_that_of_both_ends() {
    let report = r#"{"operations": 90, "warm_up_operations": 10, "operations_per_s": 9.0,
                     "client_cpu_us_per_operation": 2.0}"#;
    assert_eq!(Sample::of_ycsb(report, 300.0).unwrap().cpu_us_per_call, Some(5.0));
}

#[test]
fn redis_replies_may_arrive_a_byte_at_a_time() {
    assert_eq!(resp::command(&[b"GET", b"k"]), b"*2\r\n$3\r\nGET\r\n$1\r\nk\r\n");
    let (mut buffer, mut replies) = (BytesMut::new(), Vec::new());
    for &byte in b"$3\r\na\r\n\r\n+OK\r\n$-1\r\n" {
        buffer.extend([byte]);
        replies.extend(resp::take_reply(&mut buffer).unwrap());
    }
    assert_eq!(replies, [Reply::Value(Some("a\r\n".into())), Reply::Done, Reply::Value(None)]);
    let error = resp::take_reply(&mut "-OOM no room\r\n".into()).unwrap_err();
    assert_eq!(error.to_string(), "the server answered -OOM no room");
}
