//! UCX's variables, translated so that a site keeps its settings.

use crate::allow;
use crate::assignment::{Assignment, Origin};

/// How the keys of UCX settings without a counterpart begin.
pub(crate) const NO_COUNTERPART: &str = "UCX_";

/// Gives the counterpart's value, or `None` where this value has no counterpart.
type Translation = fn(&str) -> Option<String>;

const COUNTERPARTS: &[(&str, &str, Translation)] = &[
    ("TLS", "transports", transports),
    ("NET_DEVICES", "devices", unchanged),
    ("MODULES", "modules", modules),
    ("RNDV_THRESH", "rendezvous.threshold", threshold),
    ("RNDV_SCHEME", "rendezvous.scheme", scheme),
    ("MAX_RNDV_RAILS", "rails.max", unless_auto),
    ("MAX_RNDV_LANES", "rails.max", unless_auto),
    ("NUM_EPS", "peers.expected", unless_auto),
    ("IB_GID_INDEX", "ib.gid_index", unchanged),
    ("IB_PKEY", "ib.pkey", unchanged),
    ("IB_SL", "ib.service_level", unless_auto),
    ("IB_TRAFFIC_CLASS", "ib.traffic_class", unless_auto),
    ("RCACHE_ENABLE", "registration.cache_regions", none_if_off),
    ("RCACHE_MAX_SIZE", "registration.cache_bytes", unchanged),
    ("LOG_LEVEL", "log", log_level),
];

/// Each UCX setting that has an effect, without `UCX_`, and the key that it sets.
pub fn ucx_counterparts() -> impl Iterator<Item = (&'static str, &'static str)> {
    COUNTERPARTS.iter().map(|&(name, key, _)| (name, key))
}

/// `name` comes without `UCX_`.
pub(crate) fn translate(name: &str, value: &str, origin: Origin) -> Assignment {
    let name = name.to_uppercase();
    let counterpart = COUNTERPARTS.iter().find(|(known, ..)| *known == name);
    let word = value.trim().to_lowercase();
    match counterpart.and_then(|(_, key, translate)| Some((key, translate(&word)?))) {
        Some((key, value)) => Assignment::new(key, &value, origin),
        None => Assignment::new(&format!("{NO_COUNTERPART}{name}"), value, origin),
    }
}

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

/// Names that no alias knows pass through: they may be a vendor's, or are reported as misspelt.
fn rename<'a>(words: &[&'a str], excludes: bool, aliases: &[Alias]) -> Vec<&'a str> {
    let mut names = Vec::new();
    for word in words {
        let known = |alias: &&Alias| alias.whole.contains(word) || alias.parts.contains(word);
        if !aliases.iter().any(|alias| known(&alias)) {
            names.push(*word);
        }
        let meant = aliases.iter().filter(known);
        let meant = meant.filter(|alias| !excludes || alias.whole.contains(word));
        names.extend(meant.map(|alias| alias.ours));
    }
    names
}

/// Applies `change` to a list's items. A malformed list is kept, to be reported like any other.
fn rewrite_list(value: &str, change: for<'a> fn(&[&'a str], bool) -> Vec<&'a str>) -> String {
    let Ok((excludes, words)) = allow::split(value) else {
        return value.to_owned();
    };
    // `\rc` asks UCX for exactly that name, and `ud:aux` for use in wire-up only.
    let words = words
        .iter()
        .map(|word| word.trim_start_matches('\\').trim_end_matches(":aux"));
    let mut names = Vec::new();
    for name in change(&words.collect::<Vec<_>>(), excludes) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    format!("{}{}", if excludes { "^" } else { "" }, names.join(","))
}

fn transports(value: &str) -> Option<String> {
    Some(rewrite_list(value, |words, excludes| {
        let mut names = rename(words, excludes, TRANSPORTS);
        if excludes {
            let listed = |part: &&[&str]| part.iter().any(|name| words.contains(name));
            let gone = PAIRS.iter().filter(|(_, parts)| parts.iter().all(listed));
            names.extend(gone.map(|(ours, _)| *ours));
        } else if names.contains(&"rc") || names.contains(&"ud") {
            // UCX_TLS does not govern UCX's connection managers.
            names.push("rdmacm");
        }
        names
    }))
}

fn modules(value: &str) -> Option<String> {
    Some(rewrite_list(value, |words, excludes| {
        // In UCX these two are part of the core, so no site's list names them.
        let core = if excludes { vec![] } else { vec!["shm", "tcp"] };
        [core, rename(words, excludes, MODULES)].concat()
    }))
}

fn unchanged(value: &str) -> Option<String> {
    Some(value.to_owned())
}

fn unless_auto(value: &str) -> Option<String> {
    (value != "auto").then(|| value.to_owned())
}

fn none_if_off(value: &str) -> Option<String> {
    matches!(value, "n" | "no" | "off" | "0").then(|| "0".to_owned())
}

/// Of `intra:8k,inter:64k` Polyrail, with one threshold, takes the one between hosts.
fn threshold(value: &str) -> Option<String> {
    if !value.contains(':') {
        return unchanged(value);
    }
    let parts = || value.split(',').map(str::trim);
    let between_hosts = parts().find_map(|part| part.strip_prefix("inter:"));
    unchanged(between_hosts.or_else(|| parts().find(|part| !part.starts_with("intra:")))?)
}

fn scheme(value: &str) -> Option<String> {
    match value {
        "auto" => unchanged("auto"),
        "get_zcopy" | "get_ppln" => unchanged("get"),
        "am" => unchanged("stream"),
        _ => None,
    }
}

fn log_level(value: &str) -> Option<String> {
    unchanged(match value {
        "fatal" => "error",
        "diag" => "info",
        "req" | "data" | "async" | "func" | "poll" => "trace",
        other => other,
    })
}
