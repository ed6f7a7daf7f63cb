//! The comparison as one page, with inline plots and no scripts.

use std::fmt::Write;

use html_escape::encode_text;
use plotters::prelude::*;
use weir_rpc::sim::{Outcome, Scenario};

use super::summary::{SAMPLES_PER_WINDOW, fairness, micros, percentile};
use super::{Case, table};

const STYLE: &str = include_str!("report.css");
const PLOTTED_FLOWS: usize = 8;
/// Okabe and Ito's palette, which stays distinct with colour blindness, with grey for yellow.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(150, 150, 150),
];

type Curve = Vec<(f64, f64)>;

/// What is plotted of one run. Sizes and slowdowns are held as powers of ten.
pub(super) struct Curves {
    median_slowdown: Curve,
    tail_slowdown: Curve,
    queue: Curve,
    goodput: Curve,
    fairness: Curve,
    pauses: Curve,
    drops: Curve,
    flows: Vec<(String, Curve)>,
}

impl Curves {
    pub(super) fn new(outcome: &Outcome) -> Self {
        let samples = &outcome.samples;
        let level = |value: &dyn Fn(usize) -> f64| {
            (0..samples.len()).map(|at| (micros(samples[at].time), value(at))).collect()
        };
        let rate = |bytes: &dyn Fn(usize) -> u64| {
            let gbps = |end: usize| {
                let start = end - SAMPLES_PER_WINDOW;
                let nanos = (samples[end].time - samples[start].time).as_nanos() as f64;
                (micros(samples[end].time), 8.0 * (bytes(end) - bytes(start)) as f64 / nanos)
            };
            (SAMPLES_PER_WINDOW..samples.len()).map(gbps).collect::<Curve>()
        };
        let mut watched: Vec<_> =
            outcome.flows.iter().filter(|flow| !flow.progress.is_empty()).collect();
        watched.sort_by_key(|flow| std::cmp::Reverse(flow.bytes));
        let largest = watched.iter().take(PLOTTED_FLOWS);
        Self {
            median_slowdown: slowdown(outcome, 50),
            tail_slowdown: slowdown(outcome, 99),
            queue: level(&|at| samples[at].queue_bytes as f64 / 1e3),
            goodput: rate(&|at| samples[at].delivered_bytes),
            fairness: fairness(outcome),
            pauses: level(&|at| samples[at].pauses as f64),
            drops: level(&|at| samples[at].drops as f64),
            flows: largest
                .map(|flow| (format!("{} → {}", flow.from, flow.to), rate(&|at| flow.progress[at])))
                .collect(),
        }
    }
}

/// A percentile of completion time over ideal time, in bins of a factor of two in size.
fn slowdown(outcome: &Outcome, percent: usize) -> Curve {
    let mut flows: Vec<_> = (outcome.flows.iter())
        .filter_map(|flow| Some((flow.bytes, flow.completion?.div_duration_f64(flow.ideal))))
        .filter(|(_, slowdown)| slowdown.is_finite())
        .collect();
    flows.sort_by_key(|flow| flow.0);
    let point = |bin: &[(u64, f64)]| {
        let mut slowdowns: Vec<_> = bin.iter().map(|flow| flow.1).collect();
        slowdowns.sort_by(f64::total_cmp);
        Some((
            (bin[bin.len() / 2].0 as f64).log10(),
            percentile(&slowdowns, percent)?.max(1.0).log10(),
        ))
    };
    flows.chunk_by(|a, b| a.0.ilog2() == b.0.ilog2()).filter_map(point).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Axes {
    OverTime(&'static str),
    SlowdownBySize,
}

fn draw(curves: &[(&str, &Curve)], axes: Axes) -> anyhow::Result<String> {
    let points = || curves.iter().flat_map(|(_, curve)| curve.iter());
    let right = points().map(|point| point.0).fold(1.0, f64::max);
    let top = points().map(|point| point.1 * 1.05).fold(0.0, f64::max);
    let top = if top > 0.0 { top } else { 1.0 };
    let (x_range, y_range, x_name, y_name) = match axes {
        Axes::OverTime(unit) => (0.0..right, 0.0..top, "time (µs)", unit),
        Axes::SlowdownBySize => {
            let left = points().map(|point| point.0).fold(right - 1.0, f64::min);
            (left.floor()..right.ceil(), 0.0..top.ceil(), "flow size (bytes)", "slowdown")
        }
    };
    let logarithmic = axes == Axes::SlowdownBySize;
    let ticks = |range: &std::ops::Range<f64>| {
        if logarithmic { (range.end - range.start) as usize + 1 } else { 7 }
    };
    let label = |value: &f64| {
        ((if logarithmic { 10_f64.powf(*value) } else { *value } * 1e4).round() / 1e4).to_string()
    };

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (560, 300)).into_drawing_area();
        let (x_ticks, y_ticks) = (ticks(&x_range), ticks(&y_range));
        let mut chart = ChartBuilder::on(&area)
            .margin(10)
            .margin_right(32)
            .x_label_area_size(42)
            .y_label_area_size(64)
            .build_cartesian_2d(x_range, y_range)?;
        (chart.configure_mesh().x_desc(x_name).y_desc(y_name).x_labels(x_ticks).y_labels(y_ticks))
            .x_label_formatter(&label)
            .y_label_formatter(&label)
            .label_style(("sans-serif", 15))
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .draw()?;
        for ((_, curve), colour) in curves.iter().zip(COLOURS.iter().cycle()) {
            let line = LineSeries::new(curve.iter().copied(), colour.filled().stroke_width(2));
            chart.draw_series(line.point_size(if logarithmic { 3 } else { 0 }))?;
        }
    }
    Ok(svg)
}

fn figure(
    page: &mut String,
    title: &str,
    curves: &[(&str, &Curve)],
    axes: Axes,
) -> anyhow::Result<()> {
    write!(
        page,
        "<figure><figcaption>{}</figcaption>{}<ul>",
        encode_text(title),
        draw(curves, axes)?
    )?;
    for ((name, _), RGBColor(r, g, b)) in curves.iter().zip(COLOURS.iter().cycle()) {
        write!(page, "<li><i style=\"background:rgb({r},{g},{b})\"></i>{}", encode_text(name))?;
    }
    Ok(writeln!(page, "</ul></figure>")?)
}

pub(super) fn page(scenario: &Scenario, cases: &[Case]) -> anyhow::Result<String> {
    let caption = table::caption(scenario, cases);
    let (caption, description) = (encode_text(&caption), encode_text(scenario.description()));
    let mut page = format!(
        "<!doctype html><html lang=\"en\"><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width\"><title>{caption}</title>\
         <style>{STYLE}</style><h1>{caption}</h1><p>{description}</p>\n"
    );
    for failure in table::failures(cases) {
        writeln!(page, "<p class=\"failure\">{}</p>", encode_text(&failure))?;
    }
    page.push_str("<table>");
    for (index, row) in table::rows(cases).iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        page.push_str("\n<tr>");
        row.iter().try_for_each(|cell| write!(page, "<{tag}>{}", encode_text(cell)))?;
    }
    writeln!(page, "</table><h2>Seed {}</h2><main>", cases[0].summaries[0].details.seed)?;

    let mut compare = |title, axes, pick: fn(&Curves) -> &Curve| {
        let curves: Vec<_> = cases.iter().map(|case| (&*case.label, pick(&case.curves))).collect();
        figure(&mut page, title, &curves, axes)
    };
    compare("Median slowdown against a flow alone", Axes::SlowdownBySize, |run| {
        &run.median_slowdown
    })?;
    compare("99th percentile slowdown", Axes::SlowdownBySize, |run| &run.tail_slowdown)?;
    compare("Deepest switch queue", Axes::OverTime("KB"), |run| &run.queue)?;
    compare("Total goodput", Axes::OverTime("Gbit/s"), |run| &run.goodput)?;
    compare("Fairness among the largest flows", Axes::OverTime("Jain's index"), |run| {
        &run.fairness
    })?;
    compare("Pauses so far", Axes::OverTime("frames"), |run| &run.pauses)?;
    compare("Drops so far", Axes::OverTime("packets"), |run| &run.drops)?;
    for Case { label, curves, .. } in cases.iter().filter(|case| !case.curves.flows.is_empty()) {
        let flows: Vec<_> = curves.flows.iter().map(|(name, curve)| (&**name, curve)).collect();
        figure(
            &mut page,
            &format!("Rates of the largest flows: {label}"),
            &flows,
            Axes::OverTime("Gbit/s"),
        )?;
    }
    Ok(page + "</main></html>\n")
}
