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

#[test]
fn a_live_endpoint_takes_parameters_from_the_command_line_or_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("cc.toml");
    std::fs::write(&file, "[cc]\nname = 'dcqcn'\nmax-rate = '8Mbps'\ng = 0.004\nclamp = true")
        .unwrap();
    for cc in ["dcqcn:clamp=true,g=0.004,max-rate=8Mbps", file.to_str().unwrap()] {
        let mut bench = Command::new(env!("CARGO_BIN_EXE_weir"));
        bench.args(["bench", "--size=4000", "--duration=200ms", "--json", "--cc", cc]);
        let report: serde_json::Value =
            serde_json::from_slice(&bench.output().unwrap().stdout).unwrap();
        assert_eq!(report["cc"], "dcqcn:clamp=true,g=0.004,max-rate=8Mbps");
        // At that rate 50 calls fit in the time, and one more may straddle each end of it.
        assert!((1..=53).contains(&report["calls"].as_u64().unwrap()), "{report}");
    }
}

#[test]
fn a_file_that_never_ends_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("cc.toml");
    std::os::unix::fs::symlink("/dev/zero", &file).unwrap();
    let refused =
        Command::new(env!("CARGO_BIN_EXE_weir")).args(["bench", "--cc"]).arg(file).output();
    assert!(String::from_utf8(refused.unwrap().stderr).unwrap().contains("more than 1 MiB"));
}
