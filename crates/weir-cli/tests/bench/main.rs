//! `weir serve` and `weir bench`, as scripts use them.

mod loads;
mod saved;
mod watching;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn weir(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.args(arguments.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

fn bench(options: &str) -> Value {
    let output = weir(&format!("bench --json --duration 200ms {options}")).output().unwrap();
    assert!(output.status.success(), "{options}: {}", text(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_fails_with(output: &Output, cause: &str) {
    assert!(!output.status.success());
    assert!(text(&output.stderr).contains(cause), "{}", text(&output.stderr));
}

/// The rest of a line of its output. This reads no further, so the next can be read too.
fn next_line(child: &mut Child, prefix: &str) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line.trim().strip_prefix(prefix).unwrap_or_else(|| panic!("{line:?}")).into()
}

/// A process that is ended when this is dropped, and its address.
struct Server(Option<Child>, String);

impl Server {
    fn start(options: &str) -> Self {
        let mut child = weir(&format!("serve --listen 127.0.0.1:0 {options}")).spawn().unwrap();
        let address = next_line(&mut child, "listening on ");
        Self(Some(child), address)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}

#[test]
fn json_has_the_promised_keys_on_every_link_and_path() {
    for (link, api) in ["shm", "tcp"]
        .into_iter()
        .flat_map(|link| ["native", "tonic", "raw"].map(|api| (link, api)))
    {
        let report = bench(&format!("--link {link} --api {api} --in-flight 3 --channels 5"));
        assert_eq!(
            (&report["link"], &report["api"], &report["errors"]),
            (&link.into(), &api.into(), &0.into())
        );
        let number = |key: &str| report[key].as_f64().unwrap_or_else(|| panic!("{key}: {report}"));
        assert!(
            ["calls", "calls_per_s", "p50_us", "cpu_us_per_call"]
                .iter()
                .all(|key| number(key) > 0.0)
        );
        assert!(["p50_us", "p99_us", "p999_us", "max_us"].map(number).is_sorted());
        assert_eq!(report.get("bulk_gb_per_s"), None);
    }
}

#[test]
fn every_option_takes_effect() {
    let report =
        bench("--size 4k --bulk 64KiB --wait event --cc none --threads 2 --handler-awaits");
    assert_eq!((&report["size"], &report["bulk_size"]), (&4096.into(), &65536.into()));
    assert_eq!((&report["wait"], &report["cc"]), (&"event".into(), &"none".into()));
    assert!(report["bulk_gb_per_s"].is_number());
    assert_eq!(bench("--size 0 --wait spin")["errors"], 0);
}

#[test]
fn the_table_says_which_link_was_taken_and_why() {
    let server = Server::start("--link tcp");
    let output = weir(&format!("bench http://{} --duration 0.1", server.1)).output().unwrap();
    let table = text(&output.stdout);
    assert!(
        table.contains("tcp (no shm: the server refused: it serves only over tcp; no rdma: "),
        "{table}"
    );
    assert!(table.contains("0 failed") && table.contains("p99.9"), "{table}");

    assert_fails_with(
        &weir(&format!("bench {} --link shm", server.1)).output().unwrap(),
        "serves only over tcp",
    );
}

#[test]
fn a_server_that_stops_prints_its_statistics_and_fails_the_run() {
    let mut server = Server::start("");
    let mut child = server.0.take().unwrap();
    let client = weir(&format!("bench {} --duration 5s --json", server.1)).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("accepted")));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert!(log.any(|line| line.contains("quota stalls")));
    log.for_each(drop);
    assert!(child.wait().unwrap().success());

    // The first call to fail either crosses the server's notice or finds its port closed.
    let output = client.wait_with_output().unwrap();
    let crossed = text(&output.stderr).contains("the server is shutting down");
    assert_fails_with(&output, if crossed { "shutting down" } else { &server.1 });
}

#[test]
fn mistakes_are_named() {
    for (arguments, cause) in [
        ("bench --size 4x", "such as 4096"),
        ("bench --size 1GiB", "256 MiB"),
        ("bench --duration 0", "between"),
        ("bench --in-flight 0", "--in-flight"),
        ("bench --rate 0", "from 1 to 100M"),
        ("bench --rate 5k,nan", "from 1 to 100M"),
        ("bench --arrivals poisson", "--rate"),
        ("bench --save /no/such/folder/runs.json", "cannot write"),
        ("bench --link carrier-pigeon", "auto, rdma, shm or tcp"),
        ("bench --cc bbr", "shaped-quota"),
        ("bench https://127.0.0.1:1", "TLS"),
        ("serve --listen 127.0.0.1", "the port is missing"),
        ("serve --wait never", "adaptive, spin or event"),
    ] {
        assert_fails_with(&weir(arguments).output().unwrap(), cause);
    }
}

#[test]
fn attachments_are_measured_and_said_to_be_direct_or_copied() {
    for (options, counted, not) in [
        ("--link shm", "direct_attachments", "copied_attachments"),
        ("--link shm --api raw", "direct_attachments", "copied_attachments"),
        ("--link tcp --api tonic", "copied_attachments", "direct_attachments"),
    ] {
        let report = bench(&format!("--attach 100k {options}"));
        let figure = |key: &str| report[key].as_f64().unwrap();
        assert!((figure("gb_per_s") - 102_400e-9 * figure("calls_per_s")).abs() < 1e-9);
        assert!(figure("calls") > 0.0 && figure(counted) >= figure("calls") && figure(not) == 0.0);
    }
    assert_fails_with(
        &weir("bench --attach 1M --size 1k").output().unwrap(),
        "cannot be used with",
    );
}

#[test]
fn a_stream_is_measured_in_bytes_each_way() {
    for options in ["--link shm --api tonic", "--link tcp --api native"] {
        let report = bench(&format!("--stream --size 64k {options}"));
        let figure = |key: &str| report[key].as_f64().unwrap();
        assert_eq!((&report["stream"], &report["in_flight"]), (&true.into(), &16.into()));
        assert!(figure("calls") >= 16.0);
        assert!((figure("gb_per_s") - 65_536e-9 * figure("calls_per_s")).abs() < 1e-9);
    }
    assert_fails_with(&weir("bench --stream --api raw").output().unwrap(), "native or tonic");
}

#[test]
fn an_open_loop_makes_the_calls_that_are_due_and_no_more() {
    for (arrivals, slack) in [("uniform", 1), ("poisson", 100)] {
        let report = bench(&format!("--rate 2k --arrivals {arrivals} --warm-up 50ms"));
        let due = ["calls", "unsent"].map(|key| report[key].as_u64().unwrap()).iter().sum::<u64>();
        assert!(due.abs_diff(400) <= slack, "{report}");
        assert_eq!((&report["rate"], &report["warm_up_s"]), (&2000.0.into(), &0.05.into()));
        for stage in ["late", "quota", "wire", "server_queue", "handler"] {
            assert!(report["stages"][stage]["p99_us"].is_number(), "{stage}: {report}");
        }
    }
}
