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

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Cc(arguments) => cc::run(arguments),
        Command::Sim(arguments) => sim::run(arguments),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
