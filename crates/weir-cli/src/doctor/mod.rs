//! `weir doctor`: finds what keeps RDMA from working, and says what to do about it.

mod path;
mod pfc;

use std::fmt;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;
use weir_rpc::{Finding, LinkKind, LocalEndpoint, Severity, settings};

use crate::quantity;
use crate::text::{plural, printable};
use crate::tls::Tls;
use crate::transport::setting;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Any Weir server, to which the real data path is then tried in both directions
    #[arg(value_name = "ADDR")]
    address: Option<String>,

    /// How long each attempt to connect may take
    #[arg(long, default_value = "15s", value_name = "TIME", value_parser = quantity::duration)]
    timeout: Duration,

    /// Prints one JSON object
    #[arg(long)]
    json: bool,

    /// Checks nothing, and prints the settings of hosts and switches that make the short lane
    /// lossless and the bulk lane lossy
    #[arg(long, conflicts_with_all = ["address", "json"])]
    pfc: bool,

    #[command(flatten)]
    tls: Tls,
}

/// The names in these three are those of `--json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
struct Check {
    check: &'static str,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

#[derive(Debug, Serialize)]
struct Report {
    ok: bool,
    checks: Vec<Check>,
}

impl Check {
    fn new(check: &'static str, detail: impl ToString) -> Self {
        Self { check, status: Status::Ok, detail: detail.to_string(), remedy: None }
    }

    fn problem(self, remedy: impl ToString) -> Self {
        Self { status: Status::Problem, remedy: Some(remedy.to_string()), ..self }
    }

    fn at_most(self, status: Status) -> Self {
        Self { status: self.status.min(status), ..self }
    }
}

impl From<Finding> for Check {
    fn from(Finding { check, severity, detail, remedy, .. }: Finding) -> Self {
        let status = match severity {
            Severity::Fine => Status::Ok,
            Severity::Warning => Status::Warning,
            _ => Status::Problem,
        };
        Self { check, status, detail, remedy }
    }
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    if arguments.pfc {
        settings::in_force()?;
        std::io::stdout().write_all(pfc::recipe().as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let checks = runtime.block_on(examine(&arguments))?;
    // A name may still be resolving, long after the attempt was given up.
    runtime.shutdown_background();
    let report = Report { ok: checks.iter().all(|it| it.status != Status::Problem), checks };
    let text =
        if arguments.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn examine(arguments: &Arguments) -> anyhow::Result<Vec<Check>> {
    let target = |address: &String| path::Target::new(address, arguments);
    let target = arguments.address.as_ref().map(target).transpose()?;
    let mut checks = check_settings();
    let can_connect = checks.iter().all(|check| check.status == Status::Ok);

    let lack_of_rdma = match setting("link", "auto").parse() {
        Ok(LinkKind::Tcp | LinkKind::Shm) => Status::Warning,
        _ => Status::Problem,
    };
    let local_address = match &target {
        Some(target) => target.local_address().await,
        None => None,
    };
    let findings = LocalEndpoint::builder().examine(local_address)?;
    let has_rdma = findings.iter().all(|finding| finding.severity != Severity::Problem);
    checks.extend(findings.into_iter().map(|finding| Check::from(finding).at_most(lack_of_rdma)));
    checks.extend(can_connect.then(|| Check::new("lanes", pfc::summary())));
    if let Some(target) = target.filter(|_| can_connect) {
        checks.extend(target.examine(has_rdma, lack_of_rdma).await);
    }
    Ok(checks)
}

fn check_settings() -> Vec<Check> {
    match LocalEndpoint::builder().build().and_then(|_| settings::in_force()) {
        Ok([]) => vec![Check::new("settings", "none from a file or the environment")],
        Ok(settings) => settings.iter().map(|setting| Check::new("settings", setting)).collect(),
        Err(error) => vec![
            Check::new("settings", error)
                .problem("correct it or remove it: until then no program here can start Weir"),
        ],
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Check { check, status, detail, remedy } in &self.checks {
            let status = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Problem => "PROBLEM",
            };
            writeln!(f, "{status:<9}{check:<10}{}", printable(detail))?;
            if let Some(remedy) = remedy {
                writeln!(f, "{:<19}remedy: {}", "", printable(remedy))?;
            }
        }
        let count = |status| self.checks.iter().filter(|it| it.status == status).count() as u64;
        let problems = plural(count(Status::Problem), "problem");
        writeln!(f, "\n{problems}, {}", plural(count(Status::Warning), "warning"))
    }
}
