//! The `weir` command.

mod cc;
mod sim;

use std::process::ExitCode;

use clap::Parser;

/// RPC over RDMA, shared memory and TCP.
#[derive(Debug, Parser)]
#[command(name = "weir", version)]
enum Command {
    Cc(cc::Arguments),
    Sim(sim::Arguments),
}

fn main() -> anyhow::Result<ExitCode> {
    match Command::parse() {
        Command::Cc(arguments) => cc::run(arguments),
        Command::Sim(arguments) => sim::run(arguments),
    }
}
