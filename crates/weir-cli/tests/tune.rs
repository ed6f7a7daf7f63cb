//! `weir tune`, as a user runs it.

use std::process::{Command, Output};

use serde_json::Value;

fn tune(arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.arg("tune").args(arguments.split(' ')).output().unwrap()
}

#[track_caller]
fn advice(arguments: &str) -> Value {
    let output = tune(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn quantities_read_as_people_type_them() {
    let plain = advice("--seeds 0 --rate 25Gbps --rtt 20us --buffer 2097152 --short-load 0.3");
    assert_eq!(
        advice("--seeds 0 --rate 25gbit/s --rtt 0.02ms --buffer 2M --short-load 30%"),
        plain
    );
    assert_eq!(plain["fixed_spec"], "shaped-quota:buffer=2MiB,allowance=54,reserve=0.65");
}

#[test]
fn a_value_that_makes_no_sense_is_refused_with_its_cause() {
    for (arguments, cause) in [
        ("--rate 100", "a rate such as"),
        ("--rtt 10", "from 1us to 10ms"),
        ("--short-load 30", "from 1% to 80%"),
        ("--short-size 1MiB", "larger calls are bulk"),
        ("--fan-in 1000 --burst 200", "too large to sweep"),
    ] {
        let output = tune(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{arguments}: {message}");
    }
}

#[test]
fn the_reasoning_warns_when_no_allowance_is_safe() {
    let text = String::from_utf8(tune("--seeds 0 --fan-in 512 --buffer 64k").stdout).unwrap();
    assert!(text.starts_with("N = 1 ") && text.contains("may overflow"), "{text}");
}

/// `scripts/check-tuning` tries many more, with the values that the receiver finds by itself.
#[test]
fn derived_values_are_within_a_tenth_of_the_best_on_three_unlike_fabrics() {
    for fabric in [
        "--rate 100Gbps --rtt 10us --fan-in 32 --buffer 1MiB --short-load 10%",
        "--rate 25Gbps --rtt 20us --fan-in 64 --buffer 1MiB --short-load 60% --burst 24",
        "--rate 400Gbps --rtt 40us --fan-in 8 --buffer 8MiB --short-size 256 --burst 64",
    ] {
        let sweep = &advice(&format!("{fabric} --bulk-size 256KiB --seeds 1"))["simulated"];
        let tail = |point: &Value| point["p99_us"].as_f64().unwrap();
        let worst = sweep["points"].as_array().unwrap().iter().map(tail).fold(0.0, f64::max);
        let good_enough = 1.1 * tail(&sweep["best"]);
        assert!(tail(&sweep["derived"]) <= good_enough && worst > good_enough, "{fabric}: {sweep}");
    }
}
