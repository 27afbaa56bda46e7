//! Numbers with units, read and written exactly.

/// Largest first; each unit's first spelling is the one shown.
pub(crate) type Units = &'static [(u64, &'static [&'static str])];

pub(crate) const PLAIN: Units = &[(1, &[""])];

pub(crate) const BYTES: Units = &[
    (1 << 40, &["TiB", "t", "tb", "ti"]),
    (1 << 30, &["GiB", "g", "gb", "gi"]),
    (1 << 20, &["MiB", "m", "mb", "mi"]),
    (1 << 10, &["KiB", "k", "kb", "ki"]),
    (1, &["B", "", "byte", "bytes"]),
];

pub(crate) const NANOSECONDS: Units = &[
    (3_600_000_000_000, &["h", "hour", "hours"]),
    (60_000_000_000, &["min", "m", "minute", "minutes"]),
    (1_000_000_000, &["s", "", "sec", "second", "seconds"]),
    (1_000_000, &["ms", "msec"]),
    (1_000, &["us", "usec", "µs", "μs"]),
    (1, &["ns", "nsec"]),
];

/// Reads a number of bytes as a setting would: `64k`, `1.5 MiB`.
pub fn parse_size(text: &str) -> Option<u64> {
    parse(text.trim(), BYTES)
}

/// Reads a time as a setting would: `10 min`, `250ms`, or plain seconds.
pub fn parse_duration(text: &str) -> Option<std::time::Duration> {
    parse(text.trim(), NANOSECONDS).map(std::time::Duration::from_nanos)
}

/// Reads `1.5 KiB` as 1536. `None` if it is no such quantity, overflows, or splits the
/// smallest unit.
pub(crate) fn parse(text: &str, units: Units) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let is_digit = |c: char| c.is_ascii_digit() || c == '.' || c == '_';
    let unit = text.trim_start_matches(is_digit);
    let number = text[..text.len() - unit.len()].replace('_', "");
    let is_unit = |name: &&str| name.eq_ignore_ascii_case(unit.trim());
    let (scale, _) = units.iter().find(|(_, names)| names.iter().any(is_unit))?;

    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    // With the smallest unit, "1.000" is as likely a thousand as one.
    if *scale == 1 && fraction.len() == 3 {
        return None;
    }
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let scaled = digits.checked_mul(u128::from(*scale))?;
    if *scale == 1 && scaled % divisor != 0 {
        return None;
    }
    (scaled / divisor).try_into().ok()
}

/// Writes `amount` in the largest unit that divides it.
pub(crate) fn show(amount: u64, units: Units) -> String {
    let divides = |scale: u64| amount >= scale && amount.is_multiple_of(scale);
    match units.iter().find(|(scale, _)| divides(*scale)) {
        Some((scale, names)) => format!("{} {}", amount / scale, names[0]),
        None => "0".to_owned(),
    }
}
