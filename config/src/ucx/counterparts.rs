//! Which of UCX's settings set which of Polyrail's, and how.
//!
//! A value that UCX takes is brought into the range of its counterpart, so that it never stops a
//! job. One that UCX refuses is passed on as it is, and judged like any other.

use super::{Given, lists, scan};

/// Gives the counterpart's value, or `None` where this value has no counterpart.
type Translation = fn(&Given) -> Option<String>;

pub(super) struct Counterpart {
    /// The name takes each of these. The more specific ones come later, and win.
    pub prefixes: &'static [&'static str],
    pub name: &'static str,
    pub key: &'static str,
    pub translate: Translation,
}

const fn plain(name: &'static str, key: &'static str, translate: Translation) -> Counterpart {
    under(&[""], name, key, translate)
}

const fn under(
    prefixes: &'static [&'static str],
    name: &'static str,
    key: &'static str,
    translate: Translation,
) -> Counterpart {
    Counterpart {
        prefixes,
        name,
        key,
        translate,
    }
}

#[rustfmt::skip]
const IB: &[&str] = &["IB_", "UD_", "UD_MLX5_", "UD_VERBS_", "RC_", "DC_MLX5_", "RC_MLX5_", "RC_VERBS_"];
const RC: &[&str] = &["RC_", "DC_MLX5_", "RC_MLX5_", "RC_VERBS_"];
const UD: &[&str] = &["UD_", "UD_MLX5_", "UD_VERBS_"];
const TCP: &[&str] = &["TCP_CM_", "TCP_"];

const DAY: f64 = 86_400.0;

/// Of two rows for one key, the later wins.
#[rustfmt::skip]
pub(super) const COUNTERPARTS: &[Counterpart] = &[
    plain("TLS", "transports", lists::transports),
    plain("TLS", "shm.cma", |given| lists::off_without(given, "cma", &["sm", "shm"])),
    plain("TLS", "cuda.ipc", |given| lists::off_without(given, "cuda_ipc", &["cuda"])),
    plain("TLS", "rocm.ipc", |given| lists::off_without(given, "rocm_ipc", &["rocm"])),
    plain("NET_DEVICES", "devices", lists::devices),
    plain("SHM_DEVICES", "local_devices", lists::devices),
    plain("ACC_DEVICES", "gpu.modules", lists::accelerators),
    plain("MODULES", "modules", lists::modules),
    plain("MODULES", "shm.cma", |given| lists::off_without(given, "cma", &[])),
    plain("LOG_LEVEL", "log", log_level),
    plain("LOG_FILE", "log_file", log_file),
    plain("WARN_UNUSED_ENV_VARS", "warn.unknown", as_written),
    plain("WARN_INVALID_CONFIG", "warn.unavailable", as_written),

    plain("RNDV_THRESH", "rendezvous.threshold", |given| size(scan::keyed(&given.word, "inter")?)),
    plain("RNDV_SCHEME", "rendezvous.scheme", scheme),
    plain("MAX_RNDV_LANES", "rails.max", |given| number(given, 1, 64)),
    plain("MAX_RNDV_RAILS", "rails.max", |given| number(given, 1, 64)),
    plain("SINGLE_NET_DEVICE", "rails.max", |given| when(given, true, "1")),
    plain("MAX_HCA_PER_GPU", "rails.gpu_max", |given| finite(given, 1, 64)),
    plain("NUM_EPS", "peers.expected", |given| finite(given, 0, u32::MAX.into())),
    plain("NODE_LOCAL_ID", "topology.local_rank", |given| finite(given, 0, u32::MAX.into())),
    plain("ATOMIC_MODE", "atomics.domain", |given| (given.word != "guess").then(|| given.word.clone())),
    plain("BCOPY_BW", "costs.copy", |given| Some(scan::bandwidth(given.text)?.max(1).to_string())),
    plain("RCACHE_MAX_SIZE", "registration.cache_bytes", |given| size(&given.word)),
    plain("RCACHE_MAX_REGIONS", "registration.cache_regions", |given| finite(given, 0, u32::MAX.into())),
    plain("RCACHE_ENABLE", "registration.cache_regions", |given| when(given, false, "0")),

    plain("RNDV_FRAG_SIZE", "gpu.piece", |given| size(scan::keyed(&given.word, "host")?)),
    plain("RNDV_MEMTYPE_DIRECT_SIZE", "gpu.direct_limit", |given| size(&given.word)),
    plain("IB_GPU_DIRECT_RDMA", "gpu.direct_limit", |given| when(given, false, "0")),
    plain("CUDA_IPC_CACHE_MAX_SIZE", "cuda.ipc_cache", |given| size(&given.word)),
    plain("CUDA_IPC_CACHE", "cuda.ipc_cache", |given| when(given, false, "0")),
    plain("ROCM_IPC_CACHE_IPC_HANDLES", "rocm.ipc_cache", |given| when(given, false, "0")),

    plain("TCP_PORT_RANGE", "tcp.port_range", port_range),
    plain("TCP_AF_PRIO", "tcp.ip_versions", ip_versions),
    plain("TCP_SNDBUF", "tcp.socket_buffer", socket_buffer),
    plain("TCP_RCVBUF", "tcp.socket_buffer", socket_buffer),
    plain("TCP_EP_BIND_SRC_ADDR", "tcp.bind_device", |given| when(given, false, "false")),
    plain("TCP_KEEPIDLE", "tcp.timeout", tcp_keepalive),
    plain("TCP_KEEPINTVL", "tcp.timeout", tcp_keepalive),
    plain("TCP_KEEPCNT", "tcp.timeout", tcp_keepalive),
    under(TCP, "USER_TIMEOUT", "tcp.timeout", user_timeout),
    plain("RDMA_CM_TIMEOUT", "connect.timeout", |given| time(given, 1.0, DAY)),
    under(TCP, "SYN_CNT", "connect.timeout", syn_count),

    plain("IB_GID_INDEX", "ib.gid_index", |given| finite(given, 0, 255).or_else(|| Some("auto".into()))),
    plain("IB_PCI_RELAXED_ORDERING", "ib.relaxed_ordering", |given| Some(scan::switch(&given.word)?.to_string())),
    under(IB, "PKEY", "ib.pkey", as_written),
    under(IB, "SL", "ib.service_level", |given| finite(given, 0, u32::MAX.into())),
    under(IB, "TRAFFIC_CLASS", "ib.traffic_class", |given| finite(given, 0, u32::MAX.into())),
    under(IB, "IS_GLOBAL", "ib.global", |given| when(given, true, "true")),
    under(IB, "ADDR_TYPE", "ib.global", |given| (given.word == "ib_global").then(|| "true".into())),
    under(IB, "TX_MIN_INLINE", "ib.inline", |given| Some(scan::bytes(&given.word)?.min(1024).to_string())),
    under(IB, "RX_QUEUE_LEN", "ib.receive_buffers", |given| number(given, 128, 16384)),
    under(RC, "TIMEOUT", "ib.retry", rc_timeout),
    under(UD, "TIMEOUT", "ib.timeout", ib_timeout),
    under(UD, "TIMEOUT", "ib.keepalive", ib_keepalive),
    plain("KEEPALIVE_INTERVAL", "ib.keepalive", ib_keepalive),
    plain("KEEPALIVE_INTERVAL", "ib.timeout", ib_timeout),
    plain("KEEPALIVE_INTERVAL", "gni.keepalive", |given| time(given, 0.01, DAY)),
];

fn as_written(given: &Given) -> Option<String> {
    Some(given.word.clone())
}

fn when(given: &Given, switch: bool, value: &str) -> Option<String> {
    (scan::switch(&given.word)? == switch).then(|| value.to_owned())
}

fn number(given: &Given, least: u64, most: u64) -> Option<String> {
    match scan::number(&given.word) {
        Some(number) => Some(number.clamp(least, most).to_string()),
        None => (given.word != "auto").then(|| given.word.clone()),
    }
}

/// For a setting whose `inf` means what `auto` does.
fn finite(given: &Given, least: u64, most: u64) -> Option<String> {
    number(given, least, most).filter(|_| scan::number(&given.word) != Some(u64::MAX))
}

fn size(word: &str) -> Option<String> {
    Some(match scan::bytes(word) {
        Some(u64::MAX) => "inf".to_owned(),
        Some(bytes) => bytes.to_string(),
        None => word.to_owned(),
    })
}

fn duration(seconds: f64) -> String {
    match (seconds * 1e6).round() {
        micros if micros < 1e15 => format!("{micros} us"),
        _ => "inf".to_owned(),
    }
}

fn time(given: &Given, least: f64, most: f64) -> Option<String> {
    Some(duration(scan::seconds(&given.word)?.clamp(least, most)))
}

fn scheme(given: &Given) -> Option<String> {
    let ours = match &*given.word {
        "auto" => "auto",
        "get_zcopy" | "get_ppln" => "get",
        "put_zcopy" | "put_ppln" => "put",
        "am" => "stream",
        _ => return None,
    };
    Some(ours.to_owned())
}

fn log_level(given: &Given) -> Option<String> {
    let ours = match &*given.word {
        "fatal" => "error",
        "diag" => "info",
        "req" | "data" | "async" | "func" | "poll" => "trace",
        other => other,
    };
    Some(ours.to_owned())
}

/// Standard output is the program's, so what UCX would log there goes to standard error.
fn log_file(given: &Given) -> Option<String> {
    let path = given.text.strip_prefix("file:").unwrap_or(given.text);
    (!matches!(path, "stdout" | "stderr")).then(|| path.to_owned())
}

fn port_range(given: &Given) -> Option<String> {
    let word = &*given.word;
    let (first, last) = word.split_once(['-', ':']).unwrap_or((word, word));
    let port = |text: &str| Some(scan::number(text.trim())?.min(65535));
    Some(match port(first).zip(port(last)) {
        // Port 0 asks the kernel for any, so UCX never gets past it.
        Some((0, _)) => "any".to_owned(),
        Some((first, last)) => format!("{}-{}", first.min(last), first.max(last)),
        None => word.to_owned(),
    })
}

fn ip_versions(given: &Given) -> Option<String> {
    let version = |family: &str| match family.trim() {
        "inet" => Some("4"),
        "inet6" => Some("6"),
        _ => None,
    };
    let versions = Vec::from_iter(given.word.split(',').filter_map(version));
    (!versions.is_empty()).then(|| versions.join(","))
}

/// One setting sizes both buffers, so it takes the larger.
fn socket_buffer(given: &Given) -> Option<String> {
    scan::bytes(&given.word)?;
    let sizes = ["TCP_SNDBUF", "TCP_RCVBUF"].map(|name| scan::bytes(&given.other(name)?));
    Some(sizes.into_iter().max()??.min(i32::MAX as u64).to_string())
}

/// The kernel gives up after the idle time and then all its probes. The defaults are UCX's.
fn tcp_keepalive(given: &Given) -> Option<String> {
    let time = |name, default| {
        given
            .other(name)
            .and_then(|word| scan::seconds(&word))
            .unwrap_or(default)
    };
    let count = given
        .other("TCP_KEEPCNT")
        .and_then(|word| scan::number(&word));
    let probes = time("TCP_KEEPINTVL", 2.0) * count.unwrap_or(9).max(1) as f64;
    (given.word != "auto").then(|| duration((time("TCP_KEEPIDLE", 10.0) + probes).max(3.0)))
}

/// To the kernel, 0 is its default.
fn user_timeout(given: &Given) -> Option<String> {
    let seconds = scan::seconds(&given.word).filter(|&seconds| seconds > 0.0)?;
    Some(duration(seconds.max(3.0)))
}

/// The kernel waits a second for the first answer, and twice as long after each new try.
fn syn_count(given: &Given) -> Option<String> {
    let tries = scan::number(&given.word)?.clamp(1, 15);
    Some(format!("{} s", (2 << tries) - 1))
}

/// To verbs, 0 is no limit.
fn rc_timeout(given: &Given) -> Option<String> {
    let seconds = scan::seconds(&given.word)?;
    Some(duration(if seconds > 0.0 {
        seconds.clamp(8e-6, DAY)
    } else {
        DAY
    }))
}

/// The period of checks and the timeout, such that three checks fit into the timeout.
fn ib_periods(given: &Given) -> Option<(f64, f64)> {
    scan::seconds(&given.word)?;
    let time = |name: &str| scan::seconds(&given.other(name)?);
    let mut timeouts = UD.iter().rev().map(|prefix| format!("{prefix}TIMEOUT"));
    let timeout = timeouts.find_map(|name| time(&name)).unwrap_or(30.0);
    let period = time("KEEPALIVE_INTERVAL").unwrap_or((timeout / 3.0).min(2.0));
    let period = period.clamp(0.01, DAY / 3.0);
    Some((period, timeout.max(3.0 * period).min(DAY)))
}

fn ib_keepalive(given: &Given) -> Option<String> {
    Some(duration(ib_periods(given)?.0))
}

fn ib_timeout(given: &Given) -> Option<String> {
    Some(duration(ib_periods(given)?.1))
}
