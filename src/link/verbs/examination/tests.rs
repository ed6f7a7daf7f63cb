//! Judgements of what Soft-RoCE cannot show. `scripts/check-tools` has the rest, on a device.

use super::*;
use crate::link::verbs::address::Fabric::{self, InfiniBand, RoceV1, RoceV2};
use crate::link::verbs::sys::{GidEntry, PortInfo};
use crate::units::Rate;

fn device(name: &str, active: bool, fabric: Fabric, gid: &str) -> DeviceInfo {
    let gids = vec![GidEntry { index: 0, gid: gid.parse().unwrap(), fabric }];
    let rate = Rate::from_gbps(100.0);
    let port = PortInfo {
        number: 1,
        active,
        lid: 7,
        needs_global_route: false,
        mtu: 4096,
        rate,
        members: 1,
        partition_keys: vec![0xffff],
        gids,
    };
    DeviceInfo { name: name.into(), node: None, has_shared_queues: true, ports: Ok(vec![port]) }
}

/// Asserts that exactly one thing is not fine.
#[track_caller]
fn assert_finds(
    survey: Result<Vec<DeviceInfo>, VerbsError>,
    (file, text): (&str, &str),
    options: VerbsOptions,
    expected: (Severity, &str, &str),
) {
    let sysfs = |name: &str| name.ends_with(file).then(|| text.into());
    let (mut findings, _) = inspect(survey, &sysfs, &options, [192, 0, 2, 1].into());
    findings.retain(|finding| finding.severity != Severity::Fine);
    let [Finding { severity, check, remedy: Some(remedy), .. }] = &findings[..] else {
        panic!("{findings:?}");
    };
    assert!(
        (*severity, *check) == (expected.0, expected.1) && remedy.contains(expected.2),
        "{findings:?}"
    );
}

const NO_FILE: (&str, &str) = ("nothing", "");

#[test]
fn each_reason_for_having_no_device_has_its_own_remedy() {
    let none = VerbsOptions::default;
    let no_library = Err(VerbsError::NoLibrary("no such file".into()));
    assert_finds(no_library, NO_FILE, none(), (Severity::Problem, "library", "libibverbs1"));
    assert_finds(Ok(vec![]), NO_FILE, none(), (Severity::Problem, "device", "driver"));
    let in_kernel = ("infiniband", "mlx5_0");
    assert_finds(Ok(vec![]), in_kernel, none(), (Severity::Problem, "device", "ib_uverbs"));
}

#[test]
fn an_infiniband_port_that_waits_needs_a_subnet_manager() {
    let waiting = Ok(vec![device("mlx5_0", false, InfiniBand, "fe80::1")]);
    let expected = (Severity::Problem, "port", "subnet manager");
    assert_finds(waiting, ("state", "2: INIT"), VerbsOptions::default(), expected);
}

#[test]
fn a_port_that_is_down_is_a_problem_only_if_no_other_will_do() {
    let both = || Ok(["a", "b"].map(|it| device(it, it == "a", RoceV2, "::ffff:192.0.2.1")).into());
    let interface = ("ndevs/0", "eth7");
    assert_finds(
        both(),
        interface,
        VerbsOptions::default(),
        (Severity::Warning, "port", "eth7 up"),
    );
    let named = VerbsOptions { device: Some("b".into()), ..VerbsOptions::default() };
    assert_finds(both(), interface, named, (Severity::Problem, "port", "eth7 up"));
}

#[test]
fn poor_gids_and_wrong_settings_are_told_apart() {
    for (fabric, gid, gid_index, expected) in [
        (RoceV2, "::", None, (Severity::Problem, "gid", "ip address add")),
        (RoceV2, "fe80::1", None, (Severity::Warning, "gid", "ip address add")),
        (RoceV1, "::ffff:192.0.2.1", None, (Severity::Warning, "gid", "RoCEv2")),
        (RoceV2, "::ffff:192.0.2.1", Some(3), (Severity::Problem, "route", "rdma.gid-index")),
    ] {
        let options = VerbsOptions { gid_index, ..VerbsOptions::default() };
        assert_finds(Ok(vec![device("mlx5_0", true, fabric, gid)]), NO_FILE, options, expected);
    }
}

#[test]
fn memlock_is_measured_against_the_budget() {
    let judge = |pinned_bytes| {
        let options = VerbsOptions { pinned_bytes, ..VerbsOptions::default() };
        judge_memory(8 << 20, &options, Some(Ok(()))).remove(0)
    };
    assert_eq!(judge(None).severity, Severity::Fine);
    assert!(judge(Some(48 << 20)).remedy.unwrap().contains("65536 KiB"));
}
