//! Fuzzes the simulator's files. What they describe is also run, if it is small.

use std::path::Path;

use toml::Value;

use super::traffic::{Poisson, Traffic};
use super::{Config, Mode, Pfc, Scenario, text};

const MAX_NODES_TO_RUN: usize = 12;
const MAX_FLOWS_TO_RUN: u64 = 8;
const MAX_PACKETS_TO_RUN: u64 = 40;

pub(crate) fn document(source: &str) {
    // A scenario may name files, and none of this machine's is to be opened.
    if !toml::from_str(source).is_ok_and(|table| has_absolute_path(&Value::Table(table)))
        && let Ok(scenario) = Scenario::parse("fuzzed", source, Path::new("/dev/null"))
    {
        let controller = scenario.controllers.first().map_or("none", String::as_str);
        run(&scenario, scenario.modes[0], controller, scenario.pfc_modes[0]);
    }
}

fn has_absolute_path(value: &Value) -> bool {
    match value {
        Value::String(text) => text.starts_with('/'),
        Value::Array(values) => values.iter().any(has_absolute_path),
        Value::Table(table) => table.values().any(has_absolute_path),
        _ => false,
    }
}

/// A topology, flows and a distribution of sizes, with `|` between them.
pub(crate) fn ns3_files(source: &str) {
    let mut files = source.split('|');
    let [topology, flows, sizes] = [(); 3].map(|()| files.next().unwrap_or_default());
    let sizes = text::sizes(sizes);
    let Ok(topology) = text::topology(topology) else { return };
    let hosts: Vec<_> = topology.hosts().collect();
    let drawn = sizes.and_then(|sizes| Poisson::new("all", hosts.clone(), hosts, sizes, 0.5, 2));
    let traffic = [text::flows(flows, &topology).map(Traffic::Listed), drawn.map(Traffic::Poisson)];
    let traffic = traffic.into_iter().flatten().collect();
    run(
        &Scenario::new("fuzzed", topology, Config::default(), traffic),
        Mode::Flow,
        "hpcc",
        Pfc::On,
    );
}

fn run(scenario: &Scenario, mode: Mode, controller: &str, pfc: Pfc) {
    let flows: u64 = scenario.traffic.iter().map(Traffic::count).sum();
    if flows > MAX_FLOWS_TO_RUN || scenario.topology.hosts().count() > MAX_NODES_TO_RUN {
        return;
    }
    let Ok(simulation) = scenario.prepare_in(mode, controller, pfc, 1) else { return };
    let flows = scenario.generate(&mut fastrand::Rng::with_seed(1)).unwrap();
    let packets = flows.iter().map(|flow| flow.bytes.div_ceil(scenario.config.mtu.into()));
    if packets.sum::<u64>() <= MAX_PACKETS_TO_RUN {
        let outcome = simulation.run(|_| {});
        let have_ended = outcome.flows.iter().all(|flow| flow.completion.is_some());
        assert!(have_ended || outcome.failure.is_some());
    }
}
