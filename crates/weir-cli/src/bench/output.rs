//! Where the runs go: the terminal, a saved file, an interval log and a page.

use std::io::{Write, stdout};
use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::arguments::{Arguments, Plan};
use super::measure::Measurement;
use crate::files::OutputFile;
use crate::report::{self, HLOG_PREFIX, Run};
use crate::text::figure;

const LEGEND: &str =
    r#""StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram""#;

/// Each run is written as it ends, so that a sweep which is interrupted keeps those that it has made.
pub(super) struct Output<'a> {
    arguments: &'a Arguments,
    planned: usize,
    save: Option<OutputFile>,
    hlog: Option<OutputFile>,
    page: Option<OutputFile>,
    log_started: Option<SystemTime>,
    runs: Vec<Run>,
}

impl<'a> Output<'a> {
    pub(super) fn open(arguments: &'a Arguments, planned: usize) -> anyhow::Result<Self> {
        let Arguments { save, hlog, report, .. } = arguments;
        let [save, hlog, page] = OutputFile::open_all([save, hlog, report], &[])?;
        Ok(Self { arguments, planned, save, hlog, page, log_started: None, runs: Vec::new() })
    }

    pub(super) fn add(&mut self, plan: Plan, measurement: Measurement) -> anyhow::Result<()> {
        let (run, saved) = (&measurement.run, measurement.run.to_line()?);
        if self.arguments.json {
            stdout().write_all(run.without_histograms().to_line()?.as_bytes())?;
        } else if self.planned > 1 && !self.arguments.is_overview() {
            let (number, p99) = (self.runs.len() + 1, figure(run.p99_us));
            let tail =
                if run.has_round_trips() { format!(", p99 {p99} µs") } else { String::new() };
            eprintln!("run {number} of {}: {:.0} calls/s{tail}", self.planned, run.calls_per_s);
        }
        if let Some(file) = &mut self.save {
            file.append(saved.as_bytes())?;
        }
        if let Some(mut file) = self.hlog.take() {
            file.append(&self.log_lines(plan, &measurement, &saved)?)?;
            self.hlog = Some(file);
        }
        self.runs.push(measurement.run);
        Ok(())
    }

    fn log_lines(
        &mut self,
        plan: Plan,
        measurement: &Measurement,
        saved: &str,
    ) -> anyhow::Result<Vec<u8>> {
        let Measurement { started, intervals, .. } = measurement;
        let (mut lines, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        if self.log_started.is_none() {
            (IntervalLogWriterBuilder::new().add_comment("[Histogram log format version 1.3]"))
                .with_start_time(*started)
                .with_base_time(*started)
                .begin_log_with(&mut lines, &mut serializer)?;
            writeln!(lines, "{LEGEND}")?;
        }
        let offset = started.duration_since(*self.log_started.get_or_insert(*started));
        let (offset, mut start) = (offset.unwrap_or_default(), Duration::ZERO);
        write!(lines, "{HLOG_PREFIX}{saved}")?;
        // HdrHistogram's tools read the lines with no tag unless they are told otherwise.
        let tag = (self.planned > 1).then(|| format!("run{}", self.runs.len() + 1));
        let mut log =
            IntervalLogWriterBuilder::new().begin_log_with(&mut lines, &mut serializer)?;
        for histogram in intervals {
            let length = plan.interval.min(plan.load.duration - start);
            log.write_histogram(
                histogram,
                offset + start,
                length,
                tag.as_deref().and_then(Tag::new),
            )?;
            start += length;
        }
        Ok(lines)
    }

    pub(super) fn finish(self) -> anyhow::Result<()> {
        if let Some(mut file) = self.page.filter(|_| !self.runs.is_empty()) {
            file.append(report::page(&self.runs)?.as_bytes())?;
        }
        if !self.arguments.json {
            let text = match &self.runs[..] {
                [real, bare] if self.arguments.is_overview() => report::overview(real, bare),
                runs => report::text(runs),
            };
            stdout().write_all(text.as_bytes())?;
        }
        Ok(())
    }
}
