//! Every setting that UCX has, with its type, whether or not Polyrail has a counterpart.
//!
//! | Type | Values |
//! |---|---|
//! | `int`, `uint`, `ulong`, `float` | A number; `uint` also takes `inf` |
//! | `bool`, `try` | `y` or `n`; the second also takes `try` |
//! | `size`, `time`, `bandwidth` | A number and a unit; `size` also takes `inf` and `auto` |
//! | `hex`, `range`, `signal` | `0x7fff` or `auto`; `3-9`; `SIGHUP` |
//! | any of those with `-auto` | Also `auto`, and for numbers `inf` |
//! | `list`, `allow-list`, `keyed` | `a,b`; the same with a leading `^` or `all`; `key:value,…` |
//! | `text` | Anything |
//! | words with `\|` between them | One of those |

use super::scan;

/// One of UCX's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UcxSetting {
    prefix: &'static str,
    rest: &'static str,
    /// Its type, as the table of this module names it.
    pub kind: &'static str,
}

impl UcxSetting {
    /// Its name, without `UCX_`.
    pub fn name(&self) -> String {
        [self.prefix, self.rest].concat()
    }

    /// Whether UCX would take this value, and if not, what it expects.
    pub(crate) fn check(&self, value: &str) -> Result<(), String> {
        let word = &*value.trim().to_lowercase();
        let (kind, automatic) = match self.kind.strip_suffix("-auto") {
            Some(kind) => (kind, word == "auto"),
            None => (self.kind, false),
        };
        let number = |word| scan::number(word).is_some();
        let (fits, expected) = match kind {
            "int" | "uint" | "ulong" => (number(word), "a whole number"),
            "float" => (
                scan::leading::<f64>(word).is_some() || word == "inf",
                "a number",
            ),
            "bool" => (scan::switch(word).is_some(), "y or n"),
            "try" => (
                scan::switch(word).is_some() || matches!(word, "try" | "maybe"),
                "y, n or try",
            ),
            "size" => (
                scan::bytes(word).is_some() || word == "auto",
                "a size such as 64k",
            ),
            "time" => (scan::seconds(word).is_some(), "a time such as 20ms"),
            "bandwidth" => (
                scan::bandwidth(value.trim()).is_some() || word == "auto",
                "a bandwidth such as 100Gbps",
            ),
            "hex" => {
                let digits = word.strip_prefix("0x").unwrap_or_default();
                let fits = u32::from_str_radix(digits, 16).is_ok() || word == "auto";
                (fits, "a number such as 0x7fff")
            }
            "range" => (word.splitn(2, '-').all(number), "a range such as 3-9"),
            "signal" => (
                !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric()),
                "a signal such as SIGHUP",
            ),
            "text" | "list" | "allow-list" | "keyed" => (true, ""),
            words => (words.split('|').any(|it| it == word), words),
        };
        (fits || automatic).then_some(()).ok_or_else(|| {
            let name = self.name();
            format!("UCX_{name} cannot be {value:?}; write {expected}")
        })
    }
}

/// Each line of the table, as its prefixes, the rest of its name, and its type.
fn rows() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    let mut prefixes = "";
    include_str!("names.txt").lines().filter_map(move |line| {
        if let Some(heading) = line.strip_prefix('[') {
            prefixes = heading.trim_end_matches(']');
            return None;
        }
        let (rest, kind) = line.split_once(' ').filter(|_| !line.starts_with('#'))?;
        Some((prefixes, rest, kind))
    })
}

/// Every setting of UCX.
pub fn ucx_settings() -> impl Iterator<Item = UcxSetting> {
    rows().flat_map(|(prefixes, rest, kind)| {
        (prefixes.split(' ')).map(move |prefix| UcxSetting { prefix, rest, kind })
    })
}

/// The setting of this name, which comes in capitals and without `UCX_`.
pub fn ucx_setting(name: &str) -> Option<UcxSetting> {
    rows().find_map(|(prefixes, rest, kind)| {
        let start = name.strip_suffix(rest)?;
        let prefix = prefixes.split(' ').find(|prefix| *prefix == start)?;
        Some(UcxSetting { prefix, rest, kind })
    })
}

/// Says that UCX lacks `name`, and what was probably meant.
pub(crate) fn correction(name: &str) -> String {
    let slack = if name.len() < 8 { 1 } else { 3 };
    let names = ucx_settings().map(|setting| setting.name());
    let near = names
        .filter(|valid| valid.len().abs_diff(name.len()) <= slack)
        .map(|valid| (strsim::osa_distance(name, &valid), valid))
        .min();
    match near.filter(|(edits, _)| *edits <= slack) {
        Some((_, valid)) => format!("UCX has no setting {name}; did you mean UCX_{valid}?"),
        None => format!("UCX has no setting {name}, so it does nothing; remove it"),
    }
}
