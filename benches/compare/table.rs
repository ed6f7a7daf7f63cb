//! The Markdown of `docs/performance.md`.

use std::fmt;

use crate::grid::{PATHS, SHAPES, size_in_words};
use crate::row::{Figure, Group, Row, Side};
use crate::sample::{Results, Sample};

pub(crate) struct Tables<'a> {
    pub(crate) rows: &'a [Row],
    pub(crate) results: &'a Results,
    /// A cache line that comes back sooner than this has not left its core.
    pub(crate) one_core_below_ns: f64,
}

#[derive(Clone, Copy, Debug)]
struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (&least, &most) = values.first().zip(values.last())?;
        let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
        Some(Self { least, median, most })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, most] = [self.least, self.median, self.most].map(three_figures);
        write!(f, "{median} ({least} to {most})")
    }
}

fn three_figures(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("–".into(), |value| value.to_string())
}

fn line(f: &mut fmt::Formatter<'_>, cells: &[impl AsRef<str>]) -> fmt::Result {
    cells.iter().try_for_each(|cell| write!(f, "| {} ", cell.as_ref()))?;
    writeln!(f, "|")
}

fn heading(f: &mut fmt::Formatter<'_>, cells: &[impl AsRef<str>]) -> fmt::Result {
    line(f, cells)?;
    writeln!(f, "{}|", "|---".repeat(cells.len()))
}

/// A run's samples, by round.
type Rounds<'a> = Vec<Option<&'a Sample>>;

struct Contest<'a> {
    weir: Rounds<'a>,
    peer: Rounds<'a>,
    /// The median over the rounds in which both have a figure.
    lead: Option<f64>,
}

fn spread(rounds: &Rounds<'_>, figure: Figure) -> Option<Spread> {
    Spread::of(rounds.iter().flatten().filter_map(|sample| sample.get(figure)))
}

impl Tables<'_> {
    fn is_on_separate_cores(&self, sample: &Sample) -> bool {
        sample.cache_line_ns >= Some(self.one_core_below_ns)
    }

    /// Those samples that count, of the run with the best median.
    fn best(&self, row: &Row, side: Side, counts: &dyn Fn(&Sample) -> bool) -> Rounds<'_> {
        let merit = |rounds: &Rounds<'_>| {
            spread(rounds, row.figure).map_or(0.0, |it| row.figure.lead(it.median, 1.0))
        };
        let runs = side.runs().map(|run| {
            let rounds = self.results.of(row.group, run).into_iter();
            rounds.map(|sample| sample.filter(|sample| counts(sample))).collect()
        });
        runs.max_by(|a, b| merit(a).total_cmp(&merit(b))).unwrap_or_default()
    }

    fn contest(&self, row: &Row, counts: &dyn Fn(&Sample) -> bool) -> Contest<'_> {
        let (weir, peer) = (self.best(row, row.weir, counts), self.best(row, row.peer, counts));
        // Round by round, since the machine's speed drifts.
        let leads = weir.iter().zip(&peer).filter_map(|(&ours, &theirs)| {
            Some(row.figure.lead(ours?.get(row.figure)?, theirs?.get(row.figure)?))
        });
        Contest { lead: Spread::of(leads).map(|leads| leads.median), weir, peer }
    }

    /// Beside UCX most of the time is that of cache lines, so sharing a core changes the ratio.
    /// Its rows must hold wherever the CPUs lie, and so show the placement that is worse for Weir.
    fn deciding_contest(&self, row: &Row) -> (Contest<'_>, &'static str) {
        let placements = [(true, ""), (false, ", on one core")].map(|(is_separate, remark)| {
            (self.contest(row, &|sample| self.is_on_separate_cores(sample) == is_separate), remark)
        });
        let seen = placements.into_iter().filter_map(|it| Some((it.0.lead?, it)));
        match seen.min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, worse)) if row.group == Group::Ucx => worse,
            _ => (self.contest(row, &|_| true), ""),
        }
    }

    fn write_row(&self, f: &mut fmt::Formatter<'_>, row: &Row) -> fmt::Result {
        let (Contest { weir, peer, lead }, remark) = self.deciding_contest(row);
        let has_failed = row.runs().any(|run| self.results.of(row.group, run).contains(&None));
        let decisive = lead.filter(|_| !has_failed);
        let ratio = match decisive {
            None => "a run failed".into(),
            Some(lead @ 1.0..) => format!("{}× ahead{remark}", three_figures(lead)),
            Some(lead) => format!("{}× behind{remark}", three_figures(1.0 / lead)),
        };
        let cpu = |rounds| cell(spread(rounds, Figure::Cpu).map(|it| three_figures(it.median)));
        let mut cells = vec![
            row.title.into(),
            row.figure.label().into(),
            cell(spread(&weir, row.figure)),
            row.peer.0.to_string(),
            cell(spread(&peer, row.figure)),
            format!("{} / {}", cpu(&weir), cpu(&peer)),
            ratio,
        ];
        if let Some(target) = row.target {
            let verdict = match decisive {
                Some(lead) if target.is_met_by(lead) => "yes",
                Some(_) => "**no**",
                None => "unknown",
            };
            cells.extend([target.to_string(), verdict.into()]);
        }
        line(f, &cells)
    }

    fn write_rows(&self, f: &mut fmt::Formatter<'_>, have_targets: bool) -> fmt::Result {
        let mut rows = self
            .rows
            .iter()
            .filter(|row| row.group != Group::Grid && row.target.is_some() == have_targets)
            .peekable();
        if rows.peek().is_none() {
            return Ok(());
        }
        let cpu = "CPU µs a call, Weir / peer";
        let columns =
            ["Case", "Figure", "Weir", "Peer", "Peer's figure", cpu, "Weir is", "Target", "Met"];
        writeln!(f, "### {}\n", if have_targets { "Targets" } else { "Other cases" })?;
        heading(f, &columns[..if have_targets { 9 } else { 7 }])?;
        rows.try_for_each(|row| self.write_row(f, row))?;
        writeln!(f)
    }

    /// The lead in the grid's cell with this title, whether it meets its target, and Weir's figure.
    pub(crate) fn grid_lead(&self, title: &str) -> Option<(f64, bool, f64)> {
        let row = self.rows.iter().find(|row| row.group == Group::Grid && row.title == title)?;
        let Contest { weir, lead, .. } = self.contest(row, &|_| true);
        Some((lead?, row.target?.is_met_by(lead?), spread(&weir, row.figure)?.median))
    }

    fn write_grid(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for shape in &SHAPES {
            let cells = |size| PATHS.map(|(path, _)| self.grid_lead(&shape.title(size, path)));
            let mut lines: Vec<_> =
                shape.sizes().into_iter().map(|size| (size, cells(size))).collect();
            lines.retain(|(_, cells)| cells.iter().any(Option::is_some));
            if lines.is_empty() {
                continue;
            }
            writeln!(f, "### Grid: {}\n", shape.name)?;
            writeln!(
                f,
                "Weir's lead over tonic, in bold if it misses, and its {}.\n",
                shape.figure.label()
            )?;
            heading(f, &[&["Size"][..], &PATHS.map(|(path, _)| path)].concat())?;
            for (size, cells) in lines {
                let cells = cells.map(|lead| {
                    cell(lead.map(|(lead, is_met, figure)| {
                        let bold = if is_met { "" } else { "**" };
                        format!("{bold}{}×{bold} ({})", three_figures(lead), three_figures(figure))
                    }))
                });
                line(f, &[&[size_in_words(size)][..], &cells].concat())?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    fn write_probes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let probes = || self.results.samples().filter_map(|sample| sample.cache_line_ns);
        let Some(spread) = Spread::of(probes()) else { return Ok(()) };
        let separate = self.results.samples().filter(|it| self.is_on_separate_cores(it)).count();
        writeln!(f, "A cache line's round trip between the two CPUs took {spread} ns.")?;
        writeln!(f, "They were separate cores in {separate} of {} runs.", probes().count())
    }
}

impl fmt::Display for Tables<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_rows(f, true)?;
        self.write_rows(f, false)?;
        self.write_grid(f)?;
        self.write_probes(f)?;
        let counts = self.results.samples().filter_map(|sample| sample.rnr_events);
        match counts.reduce(|sum, count| sum + count) {
            Some(count) => {
                writeln!(f, "Weir caused {count} receiver-not-ready events on Soft-RoCE.")
            }
            None => Ok(()),
        }
    }
}
