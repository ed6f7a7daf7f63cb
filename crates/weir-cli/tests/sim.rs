//! `weir sim`, as a user runs it.

use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const PAIR: &str = "3 1 2\n2\n0 2 40Gbps 2us 0\n1 2 40Gbps 0.002ms 0\n";
const ONE_FLOW: &str = "1\n0 1 3 100 50000 2.0\n";
const STAR: &str = "version = 1\ntopology.star = { hosts = 5 }\n";
const BURST: &str = "[[burst]]\nfrom = '1-4'\nto = 0\nsize = '200KB'\njitter = '2us'\n";

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn sim(folder: &TempDir, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
    command.current_dir(folder).arg("sim").args(arguments.split(' ')).output().unwrap()
}

fn from_files(topology: &str, flows: &str, cc: &str) -> Output {
    let folder = folder(&[("t.txt", topology), ("f.txt", flows)]);
    sim(&folder, &format!("--topology t.txt --flows f.txt --json --cc {cc}"))
}

fn from_toml(text: &str, arguments: &str) -> Output {
    sim(&folder(&[("s.toml", text)]), &format!("s.toml --json {arguments}"))
}

#[track_caller]
fn runs(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[track_caller]
fn assert_fails(output: Output, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(cause), "{cause}: {message}");
}

/// Runs a built-in scenario, and returns the mean over seeds of a case's figure.
fn compare(arguments: &str, seeds: usize) -> impl Fn(usize, &str) -> f64 {
    means(runs(sim(&folder(&[]), &format!("{arguments} --json --seeds {seeds}"))), seeds)
}

/// The same for a scenario's text, in RPC mode.
fn compare_text(text: &str, cc: &str, seeds: usize) -> impl Fn(usize, &str) -> f64 + use<> {
    means(runs(from_toml(text, &format!("--mode rpc --cc {cc} --seeds {seeds}"))), seeds)
}

fn means(runs: Vec<Value>, seeds: usize) -> impl Fn(usize, &str) -> f64 {
    move |case, figure| {
        let values = runs[case * seeds..][..seeds].iter();
        values.map(|run| run.pointer(figure).unwrap().as_f64().unwrap()).sum::<f64>() / seeds as f64
    }
}

#[test]
fn a_lone_flow_takes_its_serialisation_and_propagation_times() {
    // 50 frames of 209 ns, the last of them stored once more, then a 12 ns ACK on two links.
    let nanos = 51 * 209 + 2 * 12 + 4 * 2000;
    assert_eq!(runs(from_files(PAIR, ONE_FLOW, "dcqcn"))[0]["mean_fct_us"], f64::from(nanos) / 1e3);
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let saved = |text: &str| {
        format!(
            "\u{feff}{}First line: counts",
            text.replace(' ', "\t ").replace('\n', " a note\r\n\r\n")
        )
    };
    let plain = runs(from_files(PAIR, ONE_FLOW, "hpcc"));
    assert_eq!(runs(from_files(&saved(PAIR), &saved(ONE_FLOW), "hpcc")), plain);
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    for (flows, cause) in [
        ("1\n\n0 2 3 100 5 0", "f.txt: line 3: node 2 is a switch"),
        ("1\n0 1 3 100 1,000 0", "line 2: size: expected"),
        ("1\n0 1 3 100 5 -1", "line 2: a flow must start"),
        ("2\n0 1 3 100 5 0", "ends before flow 2 of 2"),
        ("1\n0 1 3 100 5 0\n1 0 3 100 5 0", "line 3: this is beyond"),
        ("4000000000", "past the limit"),
    ] {
        assert_fails(from_files(PAIR, flows, "none"), cause);
    }
    assert_fails(from_files(&PAIR.replace("2us", "2"), ONE_FLOW, "none"), "t.txt: line 3: delay");
    assert_fails(from_files(PAIR, ONE_FLOW, "shaped-quota"), "needs receiver grants");
}

#[test]
fn a_bad_scenario_is_refused_at_once() {
    let good = format!("{STAR}{BURST}");
    for (from, to, cause) in [
        ("version = 1", "version = 2", "version = 1"),
        ("hosts = 5", "hosts = 60000", "past the limit"),
        ("200KB", "900GB", "past the limit"),
        ("1-4", "0-4", "sends to itself"),
        ("jitter", "jiter", "line 7"),
    ] {
        assert_fails(from_toml(&good.replace(from, to), "--cc none"), cause);
    }
}

#[test]
fn the_seed_alone_decides_the_result() {
    let run = |seed| runs(from_toml(&format!("{STAR}{BURST}"), &format!("--seed {seed}")));
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn toml_and_the_command_line_set_the_same_parameters() {
    let text = format!("cc = [{{ name = 'hpcc', eta = 0.5, step = '1Gbps' }}]\n{STAR}{BURST}");
    let flags = runs(from_toml(&text, "--seed 1 --cc hpcc:eta=0.5,step=1Gbps,hpcc"));
    assert_eq!(runs(from_toml(&text, "--seed 1"))[0], flags[0]);
    assert!(flags[0]["mean_fct_us"].as_f64() > flags[1]["mean_fct_us"].as_f64());
}

#[test]
fn a_full_buffer_pauses_with_pfc_and_drops_without() {
    let text = format!("{STAR}fabric.buffer = '500KB'\n{BURST}");
    let runs = runs(from_toml(&text, "--cc none --pfc on,off"));
    assert!(runs[0]["pfc_pauses"] != 0 && runs[0]["drops"] == 0);
    assert!(runs[1]["pfc_pauses"] == 0 && runs[1]["drops"] != 0);
}

#[test]
fn a_dead_link_is_reported() {
    assert_fails(from_files(&PAIR.replace("2us 0", "2us 1"), ONE_FLOW, "none"), "out of retries");
}

#[test]
fn a_pfc_deadlock_on_a_ring_is_reported() {
    let (mut topology, mut flows) = (String::from("10 5 10\n5 6 7 8 9\n"), String::from("5\n"));
    for host in 0..5 {
        let (switch, next) = (5 + host, 5 + (host + 1) % 5);
        topology += &format!("{host} {switch} 10Gbps 1us 0\n{switch} {next} 10Gbps 1us 0\n");
        flows += &format!("{host} {} 3 100 20000000 0\n", (host + 2) % 5);
    }
    assert_fails(from_files(&topology, &flows, "none"), "PFC deadlock on links 5 -> 6");
}

#[test]
fn random_flows_cross_a_fat_tree() {
    let text = "version = 1
        [topology.fat-tree]
        pods = 2
        racks-per-pod = 2
        spines-per-pod = 2
        cores-per-spine = 2
        hosts-per-rack = 2
        [[poisson]]
        sizes-file = 'sizes.txt'
        load = 0.001
        count = 200";
    let folder = folder(&[("s.toml", text), ("sizes.txt", "1000 0\n1000 100\n")]);
    let run = &runs(sim(&folder, "s.toml --cc none --json"))[0];
    // Most pairs are six links apart: 1 µs each way, 83 ns of data and 4 ns of ACK on each.
    assert_eq!(run["p50_fct_us"], 12.522);
}

#[test]
fn the_report_keeps_a_users_text_as_text() {
    let text = format!("description = '<script>'\n{STAR}{BURST}{BURST}name = '<script>'");
    let folder = folder(&[("s.toml", &text)]);
    assert!(sim(&folder, "s.toml --cc swift --report r.html").status.success());
    let page = std::fs::read_to_string(folder.path().join("r.html")).unwrap();
    assert!(page.contains("&lt;script&gt;, mean") && !page.contains("<script"));
    assert_eq!(page.matches("<svg").count(), 8);
}

#[test]
fn the_report_never_takes_the_place_of_an_input() {
    let text = format!("{STAR}{BURST}");
    let folder = folder(&[("s.toml", &text)]);
    assert_fails(sim(&folder, "s.toml --cc none --report ./s.toml"), "would be overwritten");
    assert_eq!(std::fs::read_to_string(folder.path().join("s.toml")).unwrap(), text);
}

#[test]
fn rtt_dcqcn_is_steadier_and_fairer_than_dcqcn_at_no_less_throughput() {
    let figure = compare("fairness --cc dcqcn,rtt-dcqcn", 2);
    assert!(figure(1, "/queue_deviation_kb") < figure(0, "/queue_deviation_kb"));
    assert!(figure(1, "/fairness") > figure(0, "/fairness"));
    assert!(figure(1, "/goodput_gbps") >= figure(0, "/goodput_gbps"));
}

#[test]
fn pacc_stops_a_burst_sooner_and_lowers_the_mean_completion_time() {
    let figure = compare("burst --cc pacc,dcqcn,timely", 3);
    for baseline in [1, 2] {
        assert!(figure(0, "/queue_peak_kb") < figure(baseline, "/queue_peak_kb"));
        assert!(figure(0, "/mean_fct_us") < figure(baseline, "/mean_fct_us"));
    }
}

#[test]
fn selective_pfc_spares_the_victim_and_the_short_flows() {
    let figure = compare("victim --pfc selective,on,off", 3);
    assert!(figure(0, "/groups/victim/mean_fct_us") < figure(1, "/groups/victim/mean_fct_us"));
    assert!(figure(0, "/groups/short/p99_fct_us") < figure(2, "/groups/short/p99_fct_us"));
}

#[test]
fn a_large_call_waits_one_round_trip_for_its_grant() {
    let time = |size: &str| {
        let text = format!("{STAR}[[burst]]\nfrom = 1\nto = 0\nsize = {size}");
        runs(from_toml(&text, "--mode rpc --cc shaped-quota"))[0]["mean_fct_us"].as_f64().unwrap()
    };
    let (short, large) = (time("4500"), time("4700"));
    assert!(
        (4.4..4.7).contains(&short) && (4.0..4.3).contains(&(large - short)),
        "{short} {large}"
    );
}

#[test]
fn every_controller_runs_in_rpc_mode_and_the_seed_decides_the_result() {
    let text = format!("mode = ['rpc']\n{STAR}rpc.host-jitter = '1us'\n{BURST}");
    let run = |seed| runs(from_toml(&text, &format!("--seed {seed} --pfc on,selective")));
    assert_eq!(run(1).len(), 16);
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn rpc_mode_reports_what_it_cannot_do() {
    for (settings, size, cc, cause) in [
        ("", "1GB", "none", "past the limit of 64MiB"),
        ("fabric.error-rate = 1", "1KB", "none", "could not connect"),
        (
            "fabric = { queue = 1, timeout = '6us', error-rate = 0.02 }",
            "9MB",
            "none",
            "never finished",
        ),
        ("rpc.workers = 0", "1KB", "none", "workers must be from 1"),
        ("rpc.host-cost.packet = '2s'", "1KB", "none", "host-cost needs"),
        ("rpc.estimate = { rate = '1Gbps', rtt = '1ms' }", "1KB", "hpcc", "per-hop telemetry"),
    ] {
        let text = format!("{STAR}{settings}\n{}", BURST.replace("200KB", size));
        assert_fails(from_toml(&text, &format!("--mode rpc --pfc off --cc {cc}")), cause);
    }
}

#[test]
fn shaped_quota_keeps_short_calls_fast_in_an_incast() {
    let ours = compare("rpc-incast --mode rpc --cc shaped-quota,swift", 2);
    let published = compare("rpc-incast --mode flow --cc dcqcn,hpcc", 2);
    assert_eq!((ours(0, "/pfc_pauses"), ours(0, "/drops")), (0.0, 0.0));
    assert!(ours(0, "/goodput_gbps") >= 90.0);
    let tail = "/small_p99_fct_us";
    assert!(ours(0, tail) <= published(0, tail) / 5.0);
    assert!(ours(0, tail) <= published(1, tail).min(ours(1, tail)));
}

#[test]
fn shaped_quota_does_not_collapse_on_an_oversubscribed_core() {
    // Goodput moves by 5% from seed to seed, with where ECMP puts the last flows.
    let figure = compare("rpc-core --mode rpc --cc shaped-quota,none", 8);
    assert_eq!((figure(0, "/pfc_pauses"), figure(0, "/drops")), (0.0, 0.0));
    assert!(figure(0, "/goodput_gbps") > 0.9 * figure(1, "/goodput_gbps"));
    assert!(figure(0, "/queue_peak_kb") < figure(1, "/queue_peak_kb") / 4.0);
}

#[test]
fn shaped_quota_finds_a_slow_bottleneck_that_the_link_does_not_know_of() {
    let figure = compare("rpc-slow --cc shaped-quota,none", 2);
    assert_eq!(figure(0, "/drops"), 0.0);
    assert!(figure(0, "/goodput_gbps") > 0.8 * 0.01);
    assert!(figure(0, "/small_p99_fct_us") < figure(1, "/small_p99_fct_us") / 5.0);
}

const TAIL: &str = "/groups/short/p99_fct_us";
const GOODPUT: &str = "/goodput_gbps";
/// The default, and then every other controller that runs live.
const LIVE: &str = "shaped-quota,swift,timely,dcqcn,rtt-dcqcn,pacc,none";

/// Senders of `bulk_kb` in all, and short calls, on hosts that have an RDMA endpoint's defaults.
fn incast(senders: u32, gbps: u32, bulk_kb: u32, more: &str) -> String {
    let (ends, calls) = (format!("from = '1-{senders}'\nto = 0"), bulk_kb / 500 / senders);
    format!(
        "version = 1
        topology.star.hosts = {}
        fabric.host-rate = '{gbps}Gbps'
        rpc = {{ one-class = true, estimate = {{ rate = '{gbps}Gbps', rtt = '10us' }}{more} }}
        [[burst]]\n{ends}\nsize = '500KB'\njitter = '5us'\ncount = {calls}
        [[poisson]]\n{ends}\nname = 'short'\nsizes = [[64, 0], ['4KB', 100]]\nload = 0.05\ncount = 1500",
        senders + 1
    )
}

#[test]
fn the_default_has_the_best_tail_in_an_incast_and_every_other_controller_shortens_it() {
    let figure = compare_text(&incast(128, 100, 64_000, ""), LIVE, 1);
    assert!(figure(0, TAIL) <= 9.0 && figure(0, GOODPUT) >= 92.0);
    for other in 1..6 {
        assert!((figure(0, TAIL)..figure(6, TAIL) / 3.0).contains(&figure(other, TAIL)), "{other}");
    }
}

#[test]
fn the_default_keeps_the_tail_near_that_with_no_bulk_at_any_fan_in_and_rate() {
    for (senders, gbps, bulk_kb) in
        [(8, 25, 64_000), (8, 400, 64_000), (512, 25, 256_000), (512, 400, 256_000)]
    {
        let [idle, busy] =
            [0, bulk_kb].map(|kb| compare_text(&incast(senders, gbps, kb, ""), "shaped-quota", 1));
        assert!(busy(0, TAIL) <= 3.0 * idle(0, TAIL), "{senders} senders at {gbps}");
        assert!(busy(0, GOODPUT) >= 0.92 * f64::from(gbps), "{senders} senders at {gbps}");
    }
}

#[test]
fn hosts_that_wake_late_are_not_taken_for_a_queue() {
    let figure =
        compare_text(&incast(128, 100, 64_000, ", host-jitter = '100us'"), "shaped-quota", 8);
    assert!(figure(0, GOODPUT) >= 90.0, "{}", figure(0, GOODPUT));
}

#[test]
fn the_default_holds_the_tail_on_an_oversubscribed_core_and_marks_follow_its_queue() {
    let ends = "from = '0-15'\nto = '16-31'";
    let text = format!(
        "version = 1
        topology.leaf-spine = {{ leaves = 4, spines = 2, hosts-per-leaf = 8 }}
        rpc = {{ one-class = true, estimate = {{ rate = '100Gbps', rtt = '10us' }} }}
        [[poisson]]\n{ends}\nsizes = [['200KB', 0], ['600KB', 100]]\nload = 0.5\ncount = 600
        [[poisson]]\n{ends}\nname = 'short'\nsizes = [[64, 0], ['4KB', 100]]\nload = 0.01\ncount = 4000"
    );
    let ours = compare_text(&text, "shaped-quota", 4);
    assert!(ours(0, TAIL) <= 45.0 && ours(0, GOODPUT) >= 315.0);
    // TIMELY's thresholds are far above this queue, so it shows what happens without marks.
    let others = compare_text(&text, "swift,dcqcn,timely", 1);
    assert!(ours(0, TAIL) < others(0, TAIL).min(others(1, TAIL)));
    assert!(others(1, TAIL) < 0.7 * others(2, TAIL));
}

#[test]
fn every_live_controller_uses_a_slow_bottleneck_without_loss() {
    let arguments = format!("rpc-slow --cc {}", LIVE.trim_end_matches(",none"));
    let figure = compare(&arguments, 1);
    for case in 0..6 {
        assert!(figure(case, "/drops") == 0.0 && figure(case, GOODPUT) > 0.8 * 0.01, "{case}");
    }
}

#[test]
fn short_calls_alone_do_not_flood_a_bottleneck() {
    let text = "version = 1\npfc = ['off']\ntopology.dumbbell.hosts-per-side = 4
        fabric = { switch-rate = '1Gbps', queue = '128KiB', mtu = 4096 }
        rpc = { one-class = true, estimate = { rate = '100Gbps', rtt = '10us' } }
        [[poisson]]\nfrom = '0-3'\nto = 4\nsizes = [['4KB', 100]]\nload = 0.03\ncount = 1000";
    let figure = compare_text(text, "shaped-quota,none", 1);
    assert!(figure(0, "/drops") == 0.0 && figure(0, GOODPUT) > 0.9);
    assert!(figure(1, "/drops") > 1000.0);
}

#[test]
fn a_lossless_short_lane_beside_a_lossy_bulk_lane_loses_nothing_and_has_the_shorter_tail() {
    let (apart, together) = (compare("rpc-lanes", 1), compare("rpc-core --cc shaped-quota", 1));
    assert_eq!((apart(0, "/drops"), apart(0, "/pfc_pauses")), (0.0, 0.0));
    assert!(apart(0, TAIL) < together(0, TAIL) / 2.0);
    assert!(apart(0, GOODPUT) > 0.95 * together(0, GOODPUT));
}

#[test]
fn a_host_spends_its_cost_on_each_packet_that_it_sends_or_receives() {
    // The second call finds the hosts idle.
    let call = "[[burst]]\nfrom = 1\nto = 0\nsize = 4000";
    let time = |cost: &str| {
        let text = format!(
            "{STAR}rpc.host-cost = {{ {cost} }}\n{call}\n{call}\nname = 'b'\nstart = '1ms'"
        );
        compare_text(&text, "none", 1)(0, "/groups/b/mean_fct_us")
    };
    assert!((time("packet = '1us'") - time("") - 4.0).abs() < 0.1);
    assert!((time("copy = '32Gbps'") - time("") - 2.0).abs() < 0.1);
}

/// A star of 400 Gbit/s whose hosts have the settings of live links.
fn at_four_hundred_gigabits(hosts: u32, delay: &str, more: &str) -> Value {
    let text = format!(
        "version = 1
         topology.star.hosts = {hosts}
         fabric = {{ host-rate = '400Gbps', delay = '{delay}', mtu = 4096 }}
         rpc.one-class = true
         rpc.estimate = {{ rate = '400Gbps', rtt = '10us' }}
         {more}"
    );
    runs(from_toml(&text, "--mode rpc --cc shaped-quota")).remove(0)
}

#[test]
fn with_enough_memlock_one_connection_fills_four_hundred_gigabits_at_fifty_microseconds() {
    let goodput = |memlock: &str, count: u32| {
        let calls = format!("[[burst]]\nfrom = 1\nto = 0\nsize = '8MB'\ncount = {count}");
        let run =
            at_four_hundred_gigabits(2, "12.5us", &format!("rpc.memlock = '{memlock}'\n{calls}"));
        run.pointer(GOODPUT).unwrap().as_f64().unwrap()
    };
    assert!(goodput("64MiB", 400) > 375.0);
    assert!((35.0..45.0).contains(&goodput("8MiB", 10)), "256 KiB in each round trip");
}

#[test]
fn one_endpoint_takes_ten_thousand_peers() {
    let calls = "[[burst]]\nfrom = '1-10000'\nto = 0\nsize = '20KB'\njitter = '1ms'";
    let run = at_four_hundred_gigabits(10_001, "1us", calls);
    assert!(run["flows"] == 10_000 && run["failure"].is_null() && run["drops"] == 0, "{run}");
    assert!(run.pointer(GOODPUT).unwrap().as_f64().unwrap() > 350.0, "{run}");
}

const NIC_CACHE: &str = "version = 1\nmodel = 'nic-cache'\nhosts = [3, 5000]\nprocesses = 2\n";

#[test]
fn the_nic_cache_model_marks_what_it_has_only_by_formula() {
    let text = format!("{NIC_CACHE}sensitivity = [{{ miss = '2us' }}]");
    let found = runs(from_toml(&text, "--seed 2"));
    assert_eq!(found.len(), 4 * 5);
    for run in &found {
        let is_simulated = run["hosts"] == 3 && run["variant"].is_null();
        assert_eq!(run["method"], if is_simulated { "simulated" } else { "formula" });
        assert_eq!(run["p99_us"].is_number(), is_simulated);
    }
    let table = String::from_utf8(sim(&folder(&[("s.toml", &text)]), "s.toml").stdout).unwrap();
    for part in ["a model, not a measurement", "3, simulated", "5000, formula", "miss=2us"] {
        assert!(table.contains(part), "{table}");
    }
}

#[test]
fn mistakes_in_a_nic_cache_scenario_are_named() {
    for (keys, cause) in [
        ("parameters.mis = '1us'", "unknown parameter \"mis\""),
        ("parameters.miss = 5", "miss: expected a time"),
        ("parameters.cache = 10", "cache must hold"),
        ("sensitivity = [{ fetches = 0 }]", "sensitivity 1: fetches"),
        ("pauses = []", "pauses must list"),
        ("topology.star = { hosts = 5 }", "unknown field `topology`"),
    ] {
        assert_fails(from_toml(&format!("{NIC_CACHE}{keys}"), "--seed 1"), cause);
    }
    assert_fails(from_toml(&NIC_CACHE.replace("[3,", "[1,"), "--seed 1"), "hosts must list");
    assert_fails(sim(&folder(&[]), "nic-cache --cc hpcc"), "only --seed and --json");
}
