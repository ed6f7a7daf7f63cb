//! Runs of `weir bench` as they are saved and shown, and `weir report`, which compares saved ones.

mod distribution;
mod merge;
mod names;
mod overview;
mod page;
mod run;
mod saved;
mod tables;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

pub(crate) use self::distribution::Distribution;
use self::merge::Timing;
pub(crate) use self::overview::overview;
pub(crate) use self::page::page;
pub(crate) use self::run::{FORMAT, Histograms, LATE, Point, Run, Setup};
pub(crate) use self::saved::HLOG_PREFIX;
pub(crate) use self::tables::text;
use crate::files::OutputFile;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  weir report before.json after.json --report change.html
  weir report --merge round-*.json
  weir report --merge --concurrent client-*.json --save all.json")]
pub(crate) struct Arguments {
    /// What `weir bench` wrote with --save, --hlog or --json
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// Adds up the runs that have the same label, settings and load, as if they were one longer run
    #[arg(long)]
    merge: bool,

    /// Those runs were made at the same time, so their rates add up
    #[arg(long, requires = "merge")]
    concurrent: bool,

    /// Prints one JSON object for each run
    #[arg(long)]
    json: bool,

    /// Saves the runs with their histograms
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,

    /// Writes one page with percentiles, latency against load, and the stages of the calls
    #[arg(long, short = 'o', value_name = "FILE.html")]
    report: Option<PathBuf>,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { files, merge, concurrent, json, save, report } = arguments;
    let mut runs = saved::read_all(&files, !merge)?;
    if merge {
        runs = merge::merge(runs, if concurrent { Timing::AtOnce } else { Timing::InTurn })?;
    }
    let [save, report] = OutputFile::open_all([&save, &report], &files)?;
    if let Some(mut file) = save {
        file.append(runs.iter().map(Run::to_line).collect::<Result<String, _>>()?.as_bytes())?;
    }
    if let Some(mut file) = report {
        file.append(page(&runs)?.as_bytes())?;
    }
    let lines = runs.iter().map(|run| run.without_histograms().to_line());
    let printed = if json { lines.collect::<Result<_, _>>()? } else { text(&runs) };
    std::io::stdout().write_all(printed.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
