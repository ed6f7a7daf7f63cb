//! `weir sim`: compares controllers on a simulated fabric.

mod report;
mod summary;
mod table;

use std::fs::File;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;
use weir_rpc::sim::{Pfc, Scenario};

use self::report::Curves;
use self::summary::Summary;

const MAX_RUNS: usize = 1000;
const PROGRESS_STEPS: u64 = 1000;

/// Compare congestion controllers on a simulated RoCE fabric.
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("traffic").requires("topology"))]
pub(crate) struct Arguments {
    /// A built-in scenario or a TOML file. With no input, the built-in ones are listed.
    #[arg(conflicts_with = "topology")]
    scenario: Option<String>,
    /// A topology file in the format of HPCC's ns-3 simulator.
    #[arg(long, value_name = "FILE", requires = "traffic")]
    topology: Option<PathBuf>,
    /// A flow file for that topology.
    #[arg(long, value_name = "FILE", group = "traffic")]
    flows: Option<PathBuf>,
    /// A size distribution from which to draw random flows instead.
    #[arg(long, value_name = "FILE", group = "traffic")]
    sizes: Option<PathBuf>,
    /// The share of the hosts' capacity that those flows offer.
    #[arg(long, default_value_t = 0.5, requires = "sizes")]
    load: f64,
    /// How many flows to draw.
    #[arg(long, default_value_t = 1000, requires = "sizes")]
    count: u32,
    /// Controllers to compare, such as hpcc,dcqcn:g=0.004 [default: the scenario's, or all]
    #[arg(long, value_name = "SPEC")]
    cc: Vec<String>,
    /// PFC modes to compare: on, off, selective [default: the scenario's, or on]
    #[arg(long, value_name = "MODE", value_delimiter = ',')]
    pfc: Vec<Pfc>,
    /// The first seed.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many seeds to run. The table shows their mean.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    seeds: u16,
    /// Print a JSON object for each run, one to a line.
    #[arg(long)]
    json: bool,
    /// Add queues, drops, fairness and groups of flows to the JSON.
    #[arg(long, requires = "json")]
    details: bool,
    /// Write a self-contained page with plots of the first seed.
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

/// One controller under one PFC mode, with its result for each seed.
struct Case {
    label: String,
    summaries: Vec<Summary>,
    curves: Curves,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let mut out = stdout().lock();
    let Some(scenario) = load(&arguments)? else {
        for name in Scenario::built_in_names() {
            writeln!(out, "{name:<12}{}", Scenario::built_in(name)?.description())?;
        }
        return Ok(ExitCode::SUCCESS);
    };
    let specs = if arguments.cc.is_empty() {
        scenario.controllers().to_vec()
    } else {
        split_specs(&arguments.cc)
    };
    let modes = if arguments.pfc.is_empty() { scenario.pfc_modes() } else { &arguments.pfc };
    let runs = specs.len() * modes.len() * usize::from(arguments.seeds);
    ensure!(runs <= MAX_RUNS, "{runs} runs are past the limit of {MAX_RUNS}");
    // A mistake in the last controller, or in the report's path, should not cost a long run.
    for spec in &specs {
        scenario.prepare(spec, modes[0], arguments.seed)?;
    }
    let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let report = arguments.report.as_ref().map(create).transpose()?;

    let cases = compare(&scenario, &specs, modes, &arguments)?;
    if arguments.json {
        let detailed = arguments.details || arguments.seeds > 1 || modes.len() > 1;
        for summary in cases.iter().flat_map(|case| &case.summaries) {
            writeln!(out, "{}", summary.to_json(detailed)?)?;
        }
    } else {
        writeln!(out, "{}\n\n{}", table::caption(&scenario, &cases), table::text(&cases))?;
    }
    if let Some(mut file) = report {
        file.write_all(report::page(&scenario, &cases)?.as_bytes())
            .context("cannot write the report")?;
    }
    let failures = table::failures(&cases);
    failures.iter().for_each(|failure| eprintln!("{failure}"));
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn load(arguments: &Arguments) -> anyhow::Result<Option<Scenario>> {
    let Arguments { scenario, topology, flows, sizes, load, count, .. } = arguments;
    let is_file = |name: &str| name.contains(['.', '/']);
    Ok(Some(match (scenario, topology, flows, sizes) {
        (Some(name), ..) if is_file(name) => Scenario::from_toml(Path::new(name))?,
        (Some(name), ..) => Scenario::built_in(name)?,
        (_, Some(topology), Some(flows), _) => Scenario::from_flows(topology, flows)?,
        (_, Some(topology), _, Some(sizes)) => {
            Scenario::from_sizes(topology, sizes, *load, *count)?
        }
        _ if arguments.json || arguments.report.is_some() || !arguments.cc.is_empty() => {
            bail!("name a scenario, or give --topology; `weir sim` alone lists the scenarios")
        }
        _ => return Ok(None),
    }))
}

/// Commas separate both controllers and parameters. A bare `key=value` is a parameter.
fn split_specs(lists: &[String]) -> Vec<String> {
    let mut specs: Vec<String> = Vec::new();
    for part in lists.iter().flat_map(|list| list.split(',')).map(str::trim) {
        match specs.last_mut() {
            Some(spec) if part.contains('=') && !part.contains(':') => {
                spec.extend([if spec.contains(':') { "," } else { ":" }, part]);
            }
            _ => specs.push(part.into()),
        }
    }
    specs
}

fn compare(
    scenario: &Scenario,
    specs: &[String],
    modes: &[Pfc],
    arguments: &Arguments,
) -> anyhow::Result<Vec<Case>> {
    let pairs: Vec<_> =
        specs.iter().flat_map(|spec| modes.iter().map(move |&pfc| (spec, pfc))).collect();
    let bar = ProgressBar::new(pairs.len() as u64 * u64::from(arguments.seeds) * PROGRESS_STEPS)
        .with_style(ProgressStyle::with_template("simulating {wide_bar} {percent}% {eta}")?);
    let run_once = |spec: &str, pfc, seed| {
        let mut shown = 0;
        let outcome = scenario.prepare(spec, pfc, seed)?.run(|share| {
            let steps = (share * PROGRESS_STEPS as f64) as u64;
            if steps > shown {
                bar.inc(steps - std::mem::replace(&mut shown, steps));
            }
        });
        anyhow::Ok((
            Summary::new(scenario.name(), spec, pfc, seed, &outcome),
            Curves::new(&outcome),
        ))
    };
    let run_case = |(spec, pfc): (&String, Pfc)| {
        let seeds = (0..arguments.seeds).into_par_iter();
        let runs =
            seeds.map(|index| run_once(spec, pfc, arguments.seed.wrapping_add(index.into())));
        let (summaries, mut curves): (Vec<_>, Vec<_>) = runs.collect::<anyhow::Result<_>>()?;
        let label = if modes == [Pfc::On] { spec.clone() } else { format!("{spec}, pfc {pfc}") };
        Ok(Case { label, summaries, curves: curves.swap_remove(0) })
    };
    let cases = pairs.into_par_iter().map(run_case).collect();
    bar.finish_and_clear();
    cases
}
