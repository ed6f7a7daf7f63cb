//! The `weir` command.

use clap::Parser;

/// RPC over RDMA, shared memory and TCP.
#[derive(Debug, Parser)]
#[command(name = "weir", version)]
struct Arguments {}

fn main() {
    Arguments::parse();
}
