//! `weir cc`: the congestion controllers and their parameters.

use std::io::{Write, stdout};
use std::process::ExitCode;

use comfy_table::{Table, presets};
use weir_rpc::congestion::{self, Signals};

/// List the congestion controllers, or the parameters of one.
#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// A controller to describe. Parameters are checked, as in dcqcn:g=0.004,min-rate=100Mbps.
    spec: Option<String>,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let mut out = stdout().lock();
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    if let Some(spec) = arguments.spec {
        let controller = congestion::lookup(&spec)?;
        writeln!(out, "{spec}: {}. Needs {}.\n", controller.summary(), controller.needs())?;
        table.set_header(["parameter", "default", "meaning"]);
        for parameter in controller.parameters() {
            table.add_row([parameter.name, parameter.default, parameter.about]);
        }
    } else {
        table.set_header(["controller", "needs", "live links", "how it works"]);
        for name in congestion::names() {
            let controller = congestion::lookup(&name)?;
            let live = if Signals::LIVE.contains(controller.needs()) { "yes" } else { "no" };
            let name = if name == congestion::DEFAULT { name + " (default)" } else { name };
            table.add_row([&name, &controller.needs().to_string(), live, controller.summary()]);
        }
    }
    let text = if table.is_empty() { "It has no parameters.".into() } else { table.trim_fmt() };
    writeln!(out, "{text}")?;
    Ok(ExitCode::SUCCESS)
}
