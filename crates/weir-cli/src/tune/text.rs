//! The advice in words.

use weir_rpc::congestion::Conditions;

use super::Advice;
use super::sweep::{Point, Sweep};

pub(super) fn explain(conditions: &Conditions, advice: &Advice) -> String {
    let Conditions { fan_in, packet_bytes, round_trip, short_load, .. } = *conditions;
    let Advice {
        allowance, reserve, allowance_that_fits: fits, allowance_that_flows: flows, ..
    } = *advice;
    let room = conditions.burst_buffer_bytes() / 1024;
    let each = short_load * conditions.line_rate.bits_per_second() / 1e6 / f64::from(fan_in);
    let burst_bytes = u64::from(fan_in) * u64::from(allowance) * packet_bytes;
    let drain = conditions.line_rate.time_for(burst_bytes).div_f64(reserve);
    let choice = match flows > fits {
        true => "The two conflict, and steady traffic wins: a full burst may overflow the buffer.",
        false => "N is all that fits.",
    };
    let mut lines = vec![
        format!("N = {allowance} short packets outstanding for each sender"),
        format!(
            "  At most {fits}, so that {fan_in} senders' packets of {packet_bytes} B fit in the {room} KiB that grants leave."
        ),
        format!(
            "  At least {flows}, to cover two round trips of {round_trip:?} at {each:.0} Mbit/s each."
        ),
        format!("  {choice}"),
        format!("R = {reserve} of the link reserved for short traffic"),
        format!(
            "  Its load of {short_load:.2} and half of the rest. Bulk borrows what goes unused."
        ),
        format!(
            "  A full burst of {:.0} KB drains in about {drain:.1?}.",
            burst_bytes as f64 / 1e3
        ),
        String::new(),
    ];
    lines.extend(advice.simulated.iter().flat_map(report));
    lines.push(format!("To follow the traffic, use  {}", advice.spec));
    lines.push(format!("To fix N and R, use         {}", advice.fixed_spec));
    lines.join("\n")
}

fn report(sweep: &Sweep) -> Vec<String> {
    let verdict = |point: &Point| match point.p99_us.zip(sweep.best.p99_us) {
        Some((tail, best)) => {
            format!("{tail:.1} µs, {:+.1}% on the best", 100.0 * (tail / best - 1.0))
        }
        None => "some calls failed".into(),
    };
    vec![
        format!(
            "Short calls' p99 in µs, simulated, mean of {} seeds (* dropped packets)",
            sweep.seeds
        ),
        table(&sweep.points),
        String::new(),
        format!(
            "Best, {} and {}: {}",
            allowance(&sweep.best),
            reserve(&sweep.best),
            cell(&sweep.best)
        ),
        format!("Fixed as derived: {}", verdict(&sweep.derived)),
        format!("Following the traffic: {}", verdict(&sweep.automatic)),
        String::new(),
    ]
}

fn allowance(point: &Point) -> String {
    format!("N = {}", point.allowance.unwrap_or_default())
}

fn reserve(point: &Point) -> String {
    format!("R = {}", point.reserve.unwrap_or_default())
}

fn cell(point: &Point) -> String {
    let mark = if point.drops > 0.0 { "*" } else { "" };
    point.p99_us.map_or("failed".into(), |tail| format!("{mark}{tail:.1}"))
}

fn table(points: &[Point]) -> String {
    let rows = || points.chunk_by(|a, b| a.allowance == b.allowance);
    let line = |first, rest: &[Point], text: fn(&Point) -> String| {
        [first].into_iter().chain(rest.iter().map(text)).collect()
    };
    let header = rows().take(1).map(|row| line(String::new(), row, reserve));
    crate::text::table(header.chain(rows().map(|row| line(allowance(&row[0]), row, cell))))
}
