//! `weir doctor`, where it finds no device to use. `scripts/check-tools` runs it on Soft-RoCE.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use serde_json::Value;

fn weir(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    // So that the outcome is the same on a machine that has a device.
    command.args(arguments.split_whitespace()).env("WEIR_RDMA_DEVICE", "absent");
    command
}

/// The checks, once what holds for every report has been asserted.
fn doctor(address: &str, variables: &[(&str, &str)]) -> (bool, Vec<Value>) {
    let mut command = weir(&format!("doctor --json {address}"));
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap().clone();
    assert!(checks.iter().all(|it| it["remedy"].is_string() == (it["status"] != "ok")), "{report}");
    assert_eq!(report["ok"], output.status.success());
    (output.status.success(), checks)
}

#[track_caller]
fn assert_has(checks: &[Value], name: &str, status: &str, text: &str) {
    let is_it = |it: &Value| it["check"] == name && it["status"] == status;
    assert!(checks.iter().any(|it| is_it(it) && it.to_string().contains(text)), "{checks:?}");
}

#[test]
fn the_lack_of_rdma_is_a_problem_unless_another_link_is_required() {
    let (ok, checks) = doctor("", &[]);
    assert!(!ok && checks.iter().any(|it| it["check"] == "memlock"));
    assert_has(&checks, "settings", "ok", "WEIR_RDMA_DEVICE");
    assert!(doctor("", &[("WEIR_LINK", "tcp")]).0);

    let table = String::from_utf8(weir("doctor").output().unwrap().stdout).unwrap();
    assert!(table.contains("PROBLEM") && table.contains("remedy: "), "{table}");
}

#[test]
fn a_mistake_in_the_settings_is_a_problem() {
    for (name, value) in [("WEIR_RDMA_MTU", "1500"), ("WEIR_CONGESTION", "bbr")] {
        assert_has(&doctor("", &[(name, value)]).1, "settings", "problem", name);
    }
}

#[test]
fn it_says_which_links_reach_a_server() {
    let mut command = weir("serve --listen 127.0.0.1:0 --attended");
    // A server that has no multiplexer would be called directly.
    command.env("WEIR_MUX", "/dev/null/mux.sock");
    let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let address = line.strip_prefix("listening on ").unwrap();
    let (_, checks) = doctor(address, &[]);
    let (_, without_mux) = doctor(address, &[("WEIR_MUX", "/dev/null/mux.sock")]);
    // Waiting closes its input, and so ends it.
    server.wait().unwrap();
    assert_has(&checks, "server", "ok", "over shm");
    assert_has(&checks, "tcp", "ok", "both ways");
    assert_has(&without_mux, "server", "problem", "run `weir mux`");
    assert_has(&without_mux, "tcp", "ok", "both ways");
}

#[test]
fn a_report_has_the_checks_of_both_hosts_or_says_what_to_start() {
    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("report.json");
    let report_on = |server: &str| {
        let mut server = weir(server).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let address = line.strip_prefix("listening on ").unwrap();
        let (_, checks) = doctor(&format!("{address} --report {}", file.display()), &[]);
        server.kill().and_then(|()| server.wait()).unwrap();
        let saved: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
        assert_eq!(saved["checks"].as_array(), Some(&checks));
        (checks, saved)
    };
    let (_, saved) = report_on("doctor --listen 127.0.0.1:0");
    assert_has(saved["server_checks"].as_array().unwrap(), "settings", "ok", "WEIR_RDMA_DEVICE");
    let (checks, _) = report_on("serve --listen 127.0.0.1:0");
    assert_has(&checks, "report", "problem", "weir doctor --listen");
}

#[test]
fn what_is_not_a_server_is_a_problem() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let silent = doctor(&format!("{address} --timeout 100ms"), &[("WEIR_LINK", "tcp")]);
    assert_has(&silent.1, "server", "problem", "firewalls");

    std::thread::spawn(move || {
        let mut sockets = Vec::new();
        for mut socket in listener.incoming().flatten() {
            let _ = socket.write_all(b"SSH-2.0-OpenSSH_9.2\r\n");
            sockets.push(socket);
        }
    });
    assert_has(&doctor(&address.to_string(), &[]).1, "server", "problem", "a Weir server's port");
    let mistyped = weir("doctor 127.0.0.1").output().unwrap();
    assert!(String::from_utf8(mistyped.stderr).unwrap().contains("the port is missing"));
}

#[test]
fn the_settings_for_pfc_keep_classes_that_are_apart_and_are_ones_that_weir_reads() {
    let recipe = |short: &str, bulk: &str| {
        let mut command = weir("doctor --pfc");
        command
            .env("WEIR_RDMA_SHORT_TRAFFIC_CLASS", short)
            .env("WEIR_RDMA_BULK_TRAFFIC_CLASS", bulk);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    let (own, suggested) = (recipe("0xa2", "106"), recipe("0", "0"));
    for part in ["dscp-prio 40:5 26:3", "prio-pfc all:off 5:on", "--pfc 0,0,0,0,0,1,0,0"] {
        assert!(own.contains(part), "{own}");
    }
    assert!(suggested.contains("dscp-prio 26:3 10:1"), "{suggested}");
    assert_eq!([recipe("106", "104"), recipe("2", "106")], [suggested.as_str(); 2]);
    assert_eq!(recipe("256", "0"), "");

    let file = tempfile::NamedTempFile::new().unwrap();
    let lines = suggested.lines().filter(|line| line.contains(" = "));
    std::fs::write(&file, lines.collect::<Vec<_>>().join("\n")).unwrap();
    let (_, checks) = doctor("", &[("WEIR_CONFIG", file.path().to_str().unwrap())]);
    assert_has(&checks, "lanes", "ok", "106 (priority 3) for short, 42 (priority 1) for bulk");
}
