//! Numbers as UCX reads them: by `sscanf`, which takes a sign and exponents, wraps negative
//! numbers, and stops without complaint where the number does. The text comes in lower case.

/// The longest start of `text` that is a `T`, and the rest.
pub fn leading<T: std::str::FromStr>(text: &str) -> Option<(T, &str)> {
    let is_numeric = |c: char| c.is_ascii_digit() || "+-.e".contains(c);
    let longest = text.len() - text.trim_start_matches(is_numeric).len();
    (1..=longest.min(64))
        .rev()
        .find_map(|end| Some((text[..end].parse().ok()?, &text[end..])))
}

fn whole(text: &str) -> Option<(u64, &str)> {
    let (number, rest) = leading::<i128>(text)?;
    Some((number.try_into().unwrap_or(u64::MAX), rest))
}

/// A whole number; `inf` and negative ones are `u64::MAX`.
pub fn number(text: &str) -> Option<u64> {
    match text {
        "inf" => Some(u64::MAX),
        _ => Some(whole(text)?.0),
    }
}

fn binary_prefix(unit: char) -> Option<u64> {
    Some(1 << (10 * "bkmgt".find(unit)?))
}

/// A number of bytes; `inf` is `u64::MAX`.
pub fn bytes(text: &str) -> Option<u64> {
    if text == "inf" {
        return Some(u64::MAX);
    }
    let (number, unit) = whole(text)?;
    let mut unit = unit.chars();
    let scale = unit.next().map_or(Some(1), binary_prefix)?;
    matches!(unit.next(), None | Some('b')).then(|| number.saturating_mul(scale))
}

/// A time in seconds, which may be infinite.
pub fn seconds(text: &str) -> Option<f64> {
    if text.starts_with("inf") {
        return Some(f64::INFINITY);
    }
    let (number, unit) = leading::<f64>(text)?;
    let scale = match unit.get(..2).unwrap_or(unit) {
        "m" => 60.0,
        "" | "s" => 1.0,
        "ms" => 1e-3,
        "us" => 1e-6,
        "ns" => 1e-9,
        _ => return None,
    };
    Some(number * scale)
}

/// Bytes each second, from `12000MBs` or `100Gbps`. Here letter case matters.
pub fn bandwidth(text: &str) -> Option<u64> {
    let (number, unit) = leading::<f64>(text)?;
    let (prefix, rest) = unit.split_at(unit.find(['b', 'B'])?);
    let scale = prefix.to_lowercase().chars().next();
    let scale = scale.map_or(Some(1), binary_prefix)? as f64;
    Some((number * scale / if rest.starts_with('b') { 8.0 } else { 1.0 }) as u64)
}

/// Yes or no; `try` and `auto` are neither.
pub fn switch(text: &str) -> Option<bool> {
    match text {
        "y" | "yes" | "on" | "1" => Some(true),
        "n" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// The value for `key` in `intra:8k,inter:64k`, or else the last one that has no key.
pub fn keyed<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let parts = || text.rsplit(',').map(str::trim);
    let own = parts().find_map(|part| part.strip_prefix(key)?.strip_prefix(':'));
    own.or_else(|| parts().find(|part| !part.is_empty() && !part.contains(':')))
}
