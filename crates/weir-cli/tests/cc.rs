//! `weir cc`, as a user runs it.

use std::process::{Command, Output};

fn cc(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_weir")).arg("cc").args(arguments).output().unwrap()
}

#[test]
fn every_controller_is_listed() {
    let listing = String::from_utf8(cc(&[]).stdout).unwrap();
    let names: Vec<_> =
        listing.lines().skip(1).filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(
        names,
        ["shaped-quota", "dcqcn", "rtt-dcqcn", "pacc", "timely", "swift", "hpcc", "none"]
    );
}

#[test]
fn parameters_are_described_and_checked() {
    assert!(String::from_utf8(cc(&["pacc"]).stdout).unwrap().contains("decrease-interval"));
    let refused = cc(&["timely:beta=3"]);
    assert!(!refused.status.success());
    assert!(String::from_utf8(refused.stderr).unwrap().contains("\"beta\" must be above 0"));
}
