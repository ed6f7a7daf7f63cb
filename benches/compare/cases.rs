//! What is compared: each row is one figure of one `weir bench` run, beside tonic's.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Figure {
    P50,
    P99,
    Rate,
    /// Bytes a second each way, of the calls of 1 MiB.
    Bulk,
}

#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) title: &'static str,
    pub(crate) figure: Figure,
    /// The options of `weir bench`.
    pub(crate) weir: &'static str,
    /// The ways to run stock tonic, of which the best counts.
    pub(crate) tonic: &'static [&'static str],
}

const ALONE: &[&str] = &[""];
const PIPELINED: &[&str] = &["--in-flight 64"];
const BESIDE_BULK: &[&str] = &["--bulk 1m", "--bulk 1m --window 4m --frame 1m"];
/// A window this small shortens tonic's tail, and costs it little where the round trip is so short.
const BESIDE_WINDOWED_BULK: &[&str] = &["--bulk 1m --window 64k"];
const BULK_ALONE: &[&str] = &[
    "--size 1m --in-flight 4",
    "--size 1m --in-flight 4 --window 4m --frame 128k",
    "--size 1m --in-flight 4 --window 4m --frame 1m",
];

const fn row(
    title: &'static str,
    figure: Figure,
    weir: &'static str,
    tonic: &'static [&'static str],
) -> Row {
    Row { title, figure, weir, tonic }
}

use Figure::{Bulk, P50, P99, Rate};

#[rustfmt::skip]
pub(crate) const ROWS: &[Row] = &[
    row("native", P50, "--link shm", ALONE),
    row("raw", P50, "--link shm --api raw", ALONE),
    row("tonic stubs", P50, "--link shm --api tonic", ALONE),
    row("native", P50, "--link shm --wait event", ALONE),
    row("native, handler awaits", P50, "--link shm --handler-awaits", &["--handler-awaits"]),
    row("native, multi-thread runtime", P50, "--link shm --threads 2", &["--threads 2"]),
    row("tonic stubs, multi-thread runtime", P50, "--link shm --api tonic --threads 2", &["--threads 2"]),
    row("native, 64 in flight", Rate, "--link shm --in-flight 64", PIPELINED),
    row("native, 64 in flight, `--cc none`", Rate, "--link shm --in-flight 64 --cc none", PIPELINED),
    row("tonic stubs, 64 in flight", Rate, "--link shm --in-flight 64 --api tonic", PIPELINED),
    row("native, 64 in flight, multi-thread runtime", Rate, "--link shm --in-flight 64 --threads 2", &["--in-flight 64 --threads 2"]),
    row("native, small calls beside bulk", P99, "--link shm --bulk 1m", BESIDE_BULK),
    row("the same, tonic with 64 KiB windows", P99, "--link shm --bulk 1m", BESIDE_WINDOWED_BULK),
    row("native, the bulk beside them", Bulk, "--link shm --bulk 1m", BULK_ALONE),
    row("native", P50, "--link tcp", ALONE),
    row("native", P50, "--link tcp --wait event", ALONE),
    row("tonic stubs", P50, "--link tcp --api tonic", ALONE),
    row("tonic stubs", P50, "--link tcp --api tonic --wait event", ALONE),
    row("native, 64 in flight", Rate, "--link tcp --in-flight 64", PIPELINED),
    row("native, 64 in flight", Rate, "--link tcp --in-flight 64 --wait event", PIPELINED),
    row("native, small calls beside bulk", P99, "--link tcp --bulk 1m", BESIDE_BULK),
    row("the same, tonic with 64 KiB windows", P99, "--link tcp --bulk 1m", BESIDE_WINDOWED_BULK),
    row("native, the bulk beside them", Bulk, "--link tcp --bulk 1m", BULK_ALONE),
    row("native, small calls beside bulk", P99, "--link tcp --bulk 1m --wait event", BESIDE_BULK),
    row("the same, tonic with 64 KiB windows", P99, "--link tcp --bulk 1m --wait event", BESIDE_WINDOWED_BULK),
    row("native, the bulk beside them", Bulk, "--link tcp --bulk 1m --wait event", BULK_ALONE),
];
