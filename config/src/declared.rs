//! The host's own settings. `docs/configuration.md` is generated from this table.

use crate::setting::{Kind, Setting};

/// The modules that ship with Polyrail and their transports. They are valid names in any list,
/// installed or not, so that one site file serves machines with different hardware.
pub const KNOWN_MODULES: &[(&str, &[&str])] = &[
    ("shm", &["shm"]),
    ("tcp", &["tcp"]),
    ("tls", &["tls"]),
    ("ib", &["rc", "ud", "rdmacm"]),
    ("cuda", &["cuda"]),
    ("rocm", &["rocm"]),
    ("gni", &["gni"]),
    ("ofi", &["ofi"]),
];

/// A module, and the one whose values its settings of the same names take unless they are set.
pub(crate) const HEIR: (&str, &str) = ("tls", "tcp");

/// The values of `encryption` and of `policy.encryption`.
pub(crate) const ENCRYPTION: Kind = Kind::choice("optional|required");

/// The module that is expected to join the processes of one machine.
pub const LOCAL_MODULE: &str = "shm";

/// The modules that reach a GPU's memory, and carry no messages.
pub const GPU_MODULES: &[&str] = &["cuda", "rocm"];

pub(crate) const HOST_SETTINGS: &[Setting] = &[
    Setting::new(
        "modules",
        Kind::AllowList,
        "all",
        "Modules that may be opened. Inside a `[modules]` table, write it as `allow`.",
    ),
    Setting::new(
        "modules.required",
        Kind::Names,
        "",
        "Modules that must load and open a device; without one of them the program fails at start.",
    ),
    Setting::new(
        "plugin_path",
        Kind::Paths,
        "",
        "Directories searched for plugins before the installation's own.",
    ),
    Setting::new(
        "transports",
        Kind::AllowList,
        "all",
        "Transports that may be used. A worker can always reach itself.",
    ),
    Setting::new(
        "devices",
        Kind::AllowList,
        "all",
        "Network devices that may be used, such as `eth0` or `mlx5_0:1`.",
    ),
    Setting::new(
        "local_devices",
        Kind::AllowList,
        "all",
        "Devices that may be used by transports that stay within the machine, such as shm's `memory`.",
    ),
    Setting::new(
        "encryption",
        ENCRYPTION,
        "optional",
        "With `required`, nothing leaves the machine but by an encrypted transport, such as tls.",
    ),
    Setting::new(
        "gpu.modules",
        Kind::AllowList,
        "all",
        "Modules whose GPU memory may be used.",
    ),
    Setting::new(
        "warn.unknown",
        Kind::Bool,
        "true",
        "Warn of each key or variable that is no setting.",
    ),
    Setting::new(
        "warn.unavailable",
        Kind::Bool,
        "true",
        "Warn of each transport or device that a list names and this machine lacks.",
    ),
    Setting::new(
        "log_file",
        Kind::Text,
        "",
        "A file to log to, in place of standard error. `%p` stands for the process id and `%h` for the host's name.",
    ),
    Setting::new(
        "log",
        Kind::choice("error|warn|info|debug|trace"),
        "warn",
        "How much is logged.",
    ),
    Setting::new(
        "rendezvous.threshold",
        Kind::Size,
        "auto",
        "Message size from which the payload waits for the receiver; `auto` goes by cost.",
    ),
    Setting::new(
        "rendezvous.scheme",
        Kind::choice("auto|get|put|stream"),
        "auto",
        "How a large payload moves: read by the receiver (`get`), written by the sender (`put`) or sent in pieces (`stream`).",
    ),
    Setting::new(
        "costs.copy",
        Kind::Size,
        "9 GiB",
        "Bytes each second of a copy out of a cold buffer, which `polyrail tune` measures.",
    ),
    Setting::new(
        "rails.max",
        Kind::Count,
        "2",
        "Most lanes that one large message is striped over.",
    ),
    Setting::new(
        "rails.flows",
        Kind::Count,
        "32",
        "Most connections that a worker's bulk data is striped over where the network limits each one; 1 opens no more.",
    ),
    Setting::new(
        "rails.gpu_max",
        Kind::Count,
        "4",
        "Most of a GPU's own NICs that its memory is striped over, unless `rails.max` is 1.",
    ),
    Setting::new(
        "interfaces.max",
        Kind::Count,
        "8",
        "Most network devices opened per transport. Unless it is set, up to 64 more are opened that each lead to a network of their own.",
    ),
    Setting::new(
        "unexpected.budget",
        Kind::Size,
        "128 MiB",
        "Memory a worker may hold for messages that arrive before their receive.",
    ),
    Setting::new(
        "registration.cache_bytes",
        Kind::Size,
        "16 GiB",
        "Most bytes that stay registered with network devices between transfers.",
    ),
    Setting::new(
        "registration.cache_regions",
        Kind::Integer,
        "4096",
        "Most buffers that stay registered between transfers; 0 turns the cache off.",
    ),
    Setting::new(
        "registration.watch",
        Kind::choice("auto|always|never"),
        "auto",
        "Whether the program's memory is watched, so that it can stay registered. `auto` does not where a GPU may use it through HMM.",
    ),
    Setting::new(
        "atomics.domain",
        Kind::choice("cpu|device"),
        "cpu",
        "What performs atomics on registered memory: its owner's CPU or the network device.",
    ),
    Setting::new(
        "peers.idle",
        Kind::Integer,
        "8",
        "How many peers keep their connections once no endpoint on either side uses them.",
    ),
    Setting::new(
        "peers.expected",
        Kind::Integer,
        "1",
        "How many peers a worker is likely to talk to; a large job favours transports that scale.",
    ),
    Setting::new(
        "connect.timeout",
        Kind::Duration,
        "15 s",
        "How long a connection may take to open. An open connection has no deadline.",
    ),
    Setting::new(
        "progress.background",
        Kind::Bool,
        "true",
        "Whether a thread keeps communication moving while the program computes or sleeps.",
    ),
    Setting::new(
        "progress.yield_after",
        Kind::Duration,
        "20 us",
        "How long a worker spins idle before it lets other threads use its core between polls.",
    ),
    Setting::new(
        "gpu.piece",
        Kind::Size,
        "512 KiB",
        "Bytes of each copy when GPU memory is sent or received through host memory.",
    ),
    Setting::new(
        "gpu.pinned",
        Kind::Size,
        "64 MiB",
        "Most host memory pinned for those copies, for each GPU module. Beyond it they are slower.",
    ),
    Setting::new(
        "gpu.direct_within",
        Kind::choice("pix|pxb|phb|node|sys|any"),
        "pxb",
        "Farthest that a NIC may be from a GPU to read and write its memory directly; `any` includes unknown paths.",
    ),
    Setting::new(
        "gpu.direct_limit",
        Kind::Size,
        "auto",
        "Longest GPU buffer that a NIC moves directly; `auto` is no limit, and 0 turns that off.",
    ),
    Setting::new(
        "topology.file",
        Kind::Text,
        "",
        "NCCL or hwloc XML that says where this machine's devices really are.",
    ),
    Setting::new(
        "topology.local_rank",
        Kind::Text,
        "auto",
        "This process's number on its machine, which spreads ranks over NICs; `auto` asks the launcher.",
    ),
];
