//! Sizes and durations, as people type them.

use std::time::Duration;

/// A number, and the factor of the unit after it.
fn parse(text: &str, factor_of: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let text = text.trim().to_lowercase().replace('_', "");
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some(number.parse::<f64>().ok()? * factor_of(unit.trim_start())?)
}

/// `4096`, `4k`, `4 KiB` or `1.5MB`. Every multiple is a power of 1024, as in storage tools.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let bytes = parse(text, |unit| match unit {
        "" | "b" | "byte" | "bytes" => Some(1.0),
        "k" | "kb" | "ki" | "kib" => Some(1024.0),
        "m" | "mb" | "mi" | "mib" => Some(1024f64.powi(2)),
        "g" | "gb" | "gi" | "gib" => Some(1024f64.powi(3)),
        _ => None,
    });
    match bytes {
        Some(bytes) if bytes.fract() == 0.0 => Ok(bytes as usize),
        Some(bytes) => Err(format!("that is {bytes} bytes, which is not a whole number")),
        None => Err("write a size such as 4096, 4k or 1 MiB".into()),
    }
}

/// `2s`, `500 ms` or `1.5m`. A bare number is seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let seconds = parse(text, |unit| match unit {
        "us" | "µs" => Some(1e-6),
        "ms" => Some(1e-3),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60.0),
        "h" | "hour" | "hours" => Some(3600.0),
        _ => None,
    });
    const YEAR: f64 = 365.0 * 86_400.0;
    match seconds.ok_or("write a duration such as 2s, 500ms or 1m")? {
        seconds @ 1e-6..=YEAR => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("it must be between 1us and a year".into()),
    }
}

pub(crate) fn display_size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift);
    let (shift, unit) = unit.unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for text in ["4096", "4k", "4K", "4 KiB", "4KB", " 4_096 B ", "0.00390625m"] {
            assert_eq!(size(text), Ok(4096), "{text}");
        }
        assert_eq!(size("1.5MiB"), Ok(3 << 19));
        assert_eq!(size("0"), Ok(0));
        for text in ["", "k", "-1", "1.5", "4,096", "4 kbit", "1e3", "nan"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_read_as_people_type_them() {
        for text in ["1.5", "1.5s", "1500 ms", "0.025min"] {
            assert_eq!(duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        for text in ["", "0s", "-1s", "2 fortnights", "99999999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_display_exactly() {
        assert_eq!(
            [0, 32, 4096, 4097, 1 << 20].map(display_size),
            ["0 B", "32 B", "4 KiB", "4097 B", "1 MiB"]
        );
    }
}
