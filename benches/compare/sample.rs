//! What one run yields, and how it is read from each program's output.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::row::{Figure, Group, Run};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) p50_us: Option<f64>,
    pub(crate) p99_us: Option<f64>,
    pub(crate) calls_per_s: f64,
    pub(crate) gb_per_s: Option<f64>,
    /// Of the client and the server together.
    pub(crate) cpu_us_per_call: Option<f64>,
    /// A cache line's round trip between the two CPUs: the lesser of those before and after the run.
    pub(crate) cache_line_ns: Option<f64>,
    /// By how much the RDMA device's receiver-not-ready counters rose.
    pub(crate) rnr_events: Option<u64>,
}

impl Sample {
    pub(crate) fn get(&self, figure: Figure) -> Option<f64> {
        match figure {
            Figure::P50 => self.p50_us,
            Figure::P99 => self.p99_us,
            Figure::Mean => Some(1e6 / self.calls_per_s),
            Figure::Rate => Some(self.calls_per_s / 1e3),
            Figure::Bandwidth => self.gb_per_s,
            Figure::Cpu => self.cpu_us_per_call,
        }
    }

    /// From the JSON of `weir bench` and of the peers in Rust.
    pub(crate) fn of_echoes(output: &str) -> anyhow::Result<Self> {
        let report: Value = serde_json::from_str(output).context("it printed no JSON")?;
        let number = |key| report[key].as_f64();
        ensure!(report["errors"] == 0, "calls failed, the first with {}", report["first_error"]);
        let calls_per_s =
            number("calls_per_s").filter(|&rate| rate > 0.0).context("no call ended in time")?;
        let payloads = number("size").map(|bytes| bytes * calls_per_s / 1e9);
        Ok(Self {
            p50_us: number("p50_us"),
            p99_us: number("p99_us"),
            calls_per_s,
            gb_per_s: number("bulk_gb_per_s").or(payloads),
            // The time that bulk takes is not the small calls'.
            cpu_us_per_call: number("cpu_us_per_call")
                .filter(|_| report["bulk_gb_per_s"].is_null()),
            ..Self::default()
        })
    }

    /// From the last line of `kv ycsb --json`, and the processor time that the server took meanwhile.
    pub(crate) fn of_ycsb(output: &str, server_cpu_us: f64) -> anyhow::Result<Self> {
        let report: Value = serde_json::from_str(output).context("it printed no JSON")?;
        let number = |key| report[key].as_f64().with_context(|| format!("it printed no {key}"));
        let served = number("operations")? + number("warm_up_operations")?;
        Ok(Self {
            p50_us: report["p50_us"].as_f64(),
            p99_us: report["p99_us"].as_f64(),
            calls_per_s: number("operations_per_s")?,
            cpu_us_per_call: Some(number("client_cpu_us_per_operation")? + server_cpu_us / served),
            ..Self::default()
        })
    }

    /// From a latency test of `ucx_perftest`, which prints half a round trip.
    pub(crate) fn of_ucx(output: &str) -> anyhow::Result<Self> {
        let line = output.lines().find_map(|line| line.strip_prefix("Final:"));
        let &[_iterations, p50, _latest_mean, mean, ..] = &numbers(line.unwrap_or_default())[..]
        else {
            anyhow::bail!("it printed no final figures");
        };
        Ok(Self { p50_us: Some(2.0 * p50), ..Self::polling(1e6 / (2.0 * mean))? })
    }

    /// From `ibv_rc_pingpong`, whose iteration is a whole round trip.
    pub(crate) fn of_pingpong(output: &str) -> anyhow::Result<Self> {
        let line = output.lines().find(|line| line.ends_with("usec/iter"));
        let mean = numbers(line.unwrap_or_default()).pop().context("it printed no time")?;
        Self::polling(1e6 / mean)
    }

    /// From `ib_send_bw` or `ib_read_bw`, whose last columns are mebibytes and millions of messages a second.
    pub(crate) fn of_send_bw(output: &str) -> anyhow::Result<Self> {
        let mut lines = output.lines().skip_while(|line| !line.contains("MsgRate[Mpps]"));
        let &[.., mebibytes, millions] = &numbers(lines.nth(1).unwrap_or_default())[..] else {
            anyhow::bail!("it printed no rate");
        };
        Ok(Self { gb_per_s: Some(mebibytes * 1_048_576.0 / 1e9), ..Self::polling(1e6 * millions)? })
    }

    /// A program that polls keeps a CPU busy at each end.
    fn polling(calls_per_s: f64) -> anyhow::Result<Self> {
        ensure!(calls_per_s.is_normal(), "it printed a figure of zero");
        Ok(Self { calls_per_s, cpu_us_per_call: Some(2e6 / calls_per_s), ..Self::default() })
    }
}

fn numbers(line: &str) -> Vec<f64> {
    line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// Each run's sample in each round, or why it gave none.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Results(BTreeMap<String, Vec<Result<Sample, String>>>);

impl Results {
    fn key(group: Group, run: Run) -> String {
        format!("{}: {run}", group.name())
    }

    pub(crate) fn push(&mut self, group: Group, run: Run, outcome: Result<Sample, String>) {
        self.0.entry(Self::key(group, run)).or_default().push(outcome);
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// By round.
    pub(crate) fn of(&self, group: Group, run: Run) -> Vec<Option<&Sample>> {
        let outcomes = self.0.get(&Self::key(group, run)).into_iter().flatten();
        outcomes.map(|outcome| outcome.as_ref().ok()).collect()
    }

    pub(crate) fn samples(&self) -> impl Iterator<Item = &Sample> {
        self.0.values().flatten().flatten()
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|(key, outcomes)| {
            let causes = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
            causes.map(move |cause| format!("{key}: {cause}"))
        })
    }
}
