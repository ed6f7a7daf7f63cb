//! Real calls, one-way streams, fan-out and idle streams, and the overview.

use super::{Server, assert_fails_with, bench, text, weir};

const PATHS: [&str; 4] = [
    "--link shm --api native",
    "--link shm --api tonic",
    "--link tcp --api native",
    "--link tcp --api tonic",
];

fn printed(options: &str) -> String {
    let output = weir(&format!("bench --duration 100ms {options}")).output().unwrap();
    assert!(output.status.success(), "{options}: {}", text(&output.stderr));
    text(&output.stdout).into()
}

/// How many calls to a method of the native service have ended at the server.
fn calls_served(metrics_url: &str, method: &str) -> u64 {
    let page = super::watching::get(metrics_url);
    let name = format!("weir_server_call_seconds_count{{method=\"/weir.echo.Native/{method}\"}} ");
    page.lines().find_map(|line| line.strip_prefix(&name)).map_or(0, |count| count.parse().unwrap())
}

#[test]
fn real_calls_pass_the_servers_checks_on_every_link_and_stub() {
    for path in PATHS {
        let report = bench(&format!("--real --in-flight 3 {path}"));
        assert_eq!((&report["real"], &report["size"]), (&true.into(), &256.into()));
        assert!(report["calls"].as_u64() > Some(0) && report["stages"]["wire"].is_object());
    }
    let report = bench("--real --size 8k --rate 1k --threads 2 --server-threads 1");
    let options = ["size", "threads", "server_threads"].map(|key| report[key].as_u64());
    assert_eq!(options, [8192, 2, 1].map(Some));
    assert!(report["pinned_cpus"].is_null());
}

#[test]
fn only_the_plain_command_shows_a_real_call_beside_a_bare_one() {
    let overview = printed("");
    let is_header = |line: &str| line.split_whitespace().eq(["real", "call", "bare", "call"]);
    assert!(overview.lines().any(is_header), "{overview}");
    for options in ["--size 32", "--in-flight 1", "--api raw", "--label mine"] {
        let summary = printed(options);
        assert!(summary.contains("32 B echoes") && !summary.contains("real"), "{summary}");
    }
    let report = bench("");
    assert_eq!((&report["size"], &report["in_flight"]), (&32.into(), &1.into()));
    for key in ["real", "stream_from", "fan_out", "idle_streams", "server_threads"] {
        assert_eq!(report.get(key), None);
    }
}

#[test]
fn a_one_way_stream_is_counted_in_messages_and_bytes() {
    for sender in ["server", "client"] {
        for (path, size) in PATHS.into_iter().zip([0, 16, 1500, 100_000]) {
            let report = bench(&format!("--stream {sender} --size {size} {path}"));
            let figure = |key: &str| report[key].as_f64().unwrap();
            assert_eq!((&report["stream_from"], report.get("stream")), (&sender.into(), None));
            assert!(figure("calls") > 0.0 && figure("max_us") == 0.0);
            assert!(
                (figure("gb_per_s") - f64::from(size) * figure("calls_per_s") / 1e9).abs() < 1e-9
            );
        }
    }
}

#[test]
fn one_way_streams_are_saved_and_shown_without_round_trips() {
    let folder = tempfile::tempdir().unwrap();
    let [saved, page] = ["runs.json", "page.html"].map(|name| folder.path().join(name));
    let files = format!("--save {} --report {}", saved.display(), page.display());
    let table = printed(&format!("--stream server --size 16,4k {files}"));
    assert!(table.contains("one server stream") && !table.contains("p50"), "{table}");
    assert_eq!(text(&weir("report").arg(saved).output().unwrap().stdout), table);
    let summary = printed("--stream client");
    assert!(summary.contains("messages/s") && !summary.contains("round trip"), "{summary}");
}

#[test]
fn a_stream_is_echoed_unless_a_sender_is_named() {
    let server = Server::start("");
    for options in ["--stream both", &format!("--stream {}", server.1)] {
        let report = bench(options);
        assert_eq!((&report["stream"], &report["in_flight"]), (&true.into(), &16.into()));
    }
}

#[test]
fn each_round_of_a_fan_out_makes_that_many_calls_beside_the_idle_streams() {
    let mut server = Server::start("--prometheus 127.0.0.1:0");
    let url = super::next_line(server.0.as_mut().unwrap(), "metrics at ");
    let report = bench(&format!("{} --real --fan-out 3 --idle-streams 2 --warm-up 0", server.1));
    assert_eq!((&report["fan_out"], &report["idle_streams"]), (&3.into(), &2.into()));
    assert_eq!(calls_served(&url, "EchoRecord"), 3 * report["calls"].as_u64().unwrap());

    for options in ["--api raw --fan-out 2", "--api tonic --stream server", "--fan-out 2 --rate 1k"]
    {
        assert_eq!(bench(&format!("{options} --idle-streams 1"))["errors"], 0);
    }
}

#[test]
fn loads_that_do_not_go_together_are_refused() {
    for (options, cause) in [
        ("--real --api raw", "native or tonic"),
        ("--real --stream", "cannot be used with"),
        ("--real --attach 1m", "cannot be used with"),
        ("--stream sideways", "server, client or both"),
        ("--stream server --api raw", "native or tonic"),
        ("--stream client --in-flight 4", "no --in-flight"),
        ("--stream client --hlog /no/such/folder/log", "no round trips"),
        ("--stream server --fan-out 3", "cannot be used with"),
        ("--fan-out 0", "1..=1000"),
        ("--idle-streams 1001", "1..=1000"),
        ("127.0.0.1:1 --server-threads 2", "cannot be used with"),
    ] {
        assert_fails_with(&weir(&format!("bench {options}")).output().unwrap(), cause);
    }
}
