//! UCX's lists of transports, modules and devices.

use super::Given;
use crate::allow::AllowList;

/// The transport that comes with those which `UCX_TLS` names.
pub const IMPLIED: &str = "rdmacm";

/// The most names that one range, such as `mlx5_[0-11]`, stands for. UCX has the same limit.
const MOST_IN_RANGE: usize = 128;

/// Some of Polyrail's names, and the UCX names for them.
struct Alias {
    ours: &'static str,
    whole: &'static [&'static str],
    /// Allowing a part allows `ours`, but excluding one (`^cma`) must not exclude all of it.
    parts: &'static [&'static str],
}

const fn alias(
    ours: &'static str,
    whole: &'static [&'static str],
    parts: &'static [&'static str],
) -> Alias {
    Alias { ours, whole, parts }
}

#[rustfmt::skip]
const TRANSPORTS: &[Alias] = &[
    alias("shm", &["sm", "shm", "mm"], &["posix", "sysv", "cma", "knem", "xpmem"]),
    alias("rc", &["ib", "rc"], &["rc_v", "rc_verbs", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5", "gga", "gga_mlx5", "rc_gda"]),
    alias("ud", &["ib", "ud"], &["ud_v", "ud_verbs", "ud_x", "ud_mlx5", "srd"]),
    alias("cuda", &["cuda", "cuda_copy"], &["cuda_ipc", "gdr_copy"]),
    alias("rocm", &["rocm", "rocm_copy"], &["rocm_ipc", "rocm_gdr"]),
    alias("gni", &["ugni"], &["ugni_smsg", "ugni_udt", "ugni_rdma"]),
];

/// Parts that, excluded together, leave UCX nothing of a transport.
const PAIRS: &[(&str, [&[&str]; 2])] = &[
    ("shm", [&["posix"], &["sysv"]]),
    ("rc", [&["rc_v", "rc_verbs"], &["rc_x", "rc_mlx5"]]),
    ("ud", [&["ud_v", "ud_verbs"], &["ud_x", "ud_mlx5"]]),
];

const MODULES: &[Alias] = &[
    alias("shm", &["shm"], &["cma", "knem", "xpmem"]),
    alias("ib", &["ib"], &["rdmacm", "mlx5", "efa", "gda"]),
    alias("cuda", &["cuda"], &["gdrcopy"]),
    alias("gni", &["ugni"], &[]),
];

/// UCX's names for what Polyrail lacks altogether. Excluding them is no mistake.
#[rustfmt::skip]
const FOREIGN: &[&str] = &["ze", "ze_copy", "ze_ipc", "ze_gdr", "gaudi", "gaudi_gdr", "cm", "fuse", "mad"];

/// Names that no alias knows pass through: they may be a vendor's, or are reported as misspelt.
fn rename<'a>(words: &[&'a str], excludes: bool, aliases: &[Alias]) -> Vec<&'a str> {
    let mut names = Vec::new();
    for word in words {
        let known = |alias: &&Alias| alias.whole.contains(word) || alias.parts.contains(word);
        let is_moot = *word == "sockcm" || (excludes && FOREIGN.contains(word));
        if !is_moot && !aliases.iter().any(|alias| known(&alias)) {
            names.push(*word);
        }
        let meant = aliases.iter().filter(known);
        let meant = meant.filter(|alias| !excludes || alias.whole.contains(word));
        names.extend(meant.map(|alias| alias.ours));
    }
    names
}

/// Whether a list starts with `^`, and its items.
fn split(word: &str) -> (bool, Vec<&str>) {
    let items = word.strip_prefix('^').unwrap_or(word);
    let items = items.split(|c: char| c == ',' || c.is_whitespace());
    // `\rc` asks UCX for exactly that name, and `ud:aux` for use in wire-up only.
    let items = items.map(|item| item.trim_start_matches('\\').trim_end_matches(":aux"));
    let items = Vec::from_iter(items.filter(|item| !item.is_empty()));
    match items[..] {
        ["all"] => (true, Vec::new()),
        _ => (word.starts_with('^'), items),
    }
}

/// Writes a list in Polyrail's syntax. To UCX a malformed item is only a name that nothing has.
fn join(given: &Given, excludes: bool, items: &[impl AsRef<str>]) -> Option<String> {
    let (mut names, mut faults) = (Vec::new(), Vec::new());
    for name in items.iter().map(AsRef::as_ref) {
        if name.contains('^') || name.parse::<AllowList>().is_err() {
            faults.push(format!(
                "{name:?} names nothing; write a,b for only these, or ^a,b for all but these"
            ));
        } else if !names.contains(&name) {
            names.push(name);
        }
    }
    given.faults.borrow_mut().extend(faults);
    Some(match (excludes, names.is_empty()) {
        (true, _) => format!("^{}", names.join(",")),
        (false, true) => "none".to_owned(),
        (false, false) => names.join(","),
    })
}

pub fn transports(given: &Given) -> Option<String> {
    let (excludes, words) = split(&given.word);
    let mut names = rename(&words, excludes, TRANSPORTS);
    if excludes {
        let listed = |part: &&[&str]| part.iter().any(|name| words.contains(name));
        let gone = PAIRS.iter().filter(|(_, parts)| parts.iter().all(listed));
        names.extend(gone.map(|(ours, _)| *ours));
    }
    // UCX_TLS does not govern UCX's connection managers, but this one is of no use alone.
    let listed = ["rc", "ud"].iter().filter(|it| names.contains(it)).count();
    if listed > usize::from(excludes) {
        names.push(IMPLIED);
    }
    match join(given, excludes, &names)? {
        // Nothing is left of it, which is an error in UCX too.
        list if list == "none" => Some(given.word.clone()),
        list => Some(list),
    }
}

/// Turns a feature off if the list leaves it out. `aliases` are the names that include it.
pub fn off_without(given: &Given, feature: &str, aliases: &[&str]) -> Option<String> {
    let (excludes, words) = split(&given.word);
    let names = |word: &&str| *word == feature || aliases.contains(word) || *word == "all";
    (words.iter().any(names) == excludes).then(|| "false".to_owned())
}

pub fn modules(given: &Given) -> Option<String> {
    let (excludes, words) = split(&given.word);
    // In UCX these two are part of the core, so no site's list names them.
    let core = if excludes { vec![] } else { vec!["shm", "tcp"] };
    join(
        given,
        excludes,
        &[core, rename(&words, excludes, MODULES)].concat(),
    )
}

pub fn accelerators(given: &Given) -> Option<String> {
    const DEVICES: &[Alias] = &[alias("rocm", &["rocm", "rocm_cpy"], &["rocm_ipc"])];
    let (excludes, words) = split(&given.word);
    join(given, excludes, &rename(&words, excludes, DEVICES))
}

pub fn devices(given: &Given) -> Option<String> {
    let (excludes, words) = split(&given.word);
    let expand = |word: &str| range(word).unwrap_or_else(|| vec![word.to_owned()]);
    join(
        given,
        excludes,
        &Vec::from_iter(words.into_iter().flat_map(expand)),
    )
}

/// The names that `mlx5_[0-11]:1` stands for.
fn range(word: &str) -> Option<Vec<String>> {
    let (start, rest) = word.split_once('[')?;
    let (numbers, end) = rest.split_once(']')?;
    let (first, last) = numbers.split_once('-')?;
    let numbers = first.parse::<u64>().ok()?..=last.parse().ok()?;
    let names = numbers
        .take(MOST_IN_RANGE)
        .map(|n| format!("{start}{n}{end}"));
    Some(Vec::from_iter(names)).filter(|names| !names.is_empty())
}
