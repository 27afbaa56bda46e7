//! What is known about each provider, beyond what it says of itself.
#![forbid(unsafe_code)]

use std::{env, fs, path::Path};

/// Who moves the bytes of a put or get, and checks its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rma {
    /// The device, at each packet.
    Device,
    /// The device or the provider, depending on the generation of EFA.
    AskEfa,
    /// The owner's provider, once at the start.
    Software,
    /// The kernel copies for a get, and no key is checked. A put with a stale key may seem to succeed.
    Unchecked,
}

#[derive(Clone, Copy, Debug)]
pub struct Provider {
    pub name: &'static str,
    /// The longest packet that it sends without a rendezvous of its own.
    pub packet: usize,
    /// The receives to keep posted. They are used in turn, so fewer stay warmer in the CPU's cache.
    pub receives: usize,
    pub latency_ns: u64,
    pub overhead_ns: u64,
    pub poll_ns: u64,
    /// Bytes each second, if the device does not say.
    pub bandwidth: u64,
    pub rma: Rma,
    /// Whether it uses registered buffers in place, though it does not demand them.
    pub likes_registered_buffers: bool,
    /// Whether a forked child can open it again. One that keeps its devices open hands it the parent's.
    pub survives_fork: bool,
    /// The variable that keeps jobs apart. Peers whose values differ cannot talk.
    pub realm_variable: Option<&'static str>,
    /// What to check when a device does not open.
    pub advice: &'static str,
}

const GIGABIT: u64 = 125_000_000;

/// For a provider that is not known, whatever is safe.
const OTHER: Provider = Provider {
    name: "",
    packet: 8192,
    receives: 128,
    latency_ns: 3000,
    overhead_ns: 200,
    poll_ns: 60,
    bandwidth: 10 * GIGABIT,
    rma: Rma::Software,
    likes_registered_buffers: false,
    survives_fork: true,
    realm_variable: None,
    advice: "FI_LOG_LEVEL=warn shows the provider's reason",
};

const TCP: Provider = Provider {
    name: "tcp",
    packet: (64 << 10) + 256,
    receives: 8,
    latency_ns: 12_000,
    overhead_ns: 2000,
    poll_ns: 400,
    ..OTHER
};

#[rustfmt::skip]
const KNOWN: &[Provider] = &[
    // On the scale where TCP over the same network takes 10 µs.
    Provider { name: "efa", latency_ns: 7000, bandwidth: 100 * GIGABIT, rma: Rma::AskEfa, likes_registered_buffers: true,
        advice: "check that /dev/infiniband is open to this process, and that `ulimit -l` is unlimited", ..OTHER },
    Provider { name: "cxi", latency_ns: 1800, overhead_ns: 150, bandwidth: 200 * GIGABIT, rma: Rma::Device,
        realm_variable: Some("SLINGSHOT_VNIS"),
        advice: "the job needs a VNI, which its launcher gives in SLINGSHOT_VNIS, SLINGSHOT_DEVICES and SLINGSHOT_SVC_IDS \
                 (on one node, `srun --network=single_node_vni`)", ..OTHER },
    // Omni-Path also has verbs, which its kernel driver emulates, so this must rank above `rc`.
    Provider { name: "opx", latency_ns: 700, overhead_ns: 100, bandwidth: 100 * GIGABIT, realm_variable: Some("FI_OPX_UUID"),
        advice: "give all the job's processes one job key, of up to 32 hexadecimal digits, in FI_OPX_UUID, and check that the \
                 device has two free contexts for each worker, or one with ofi.one_sided = false", ..OTHER },
    Provider { name: "verbs", latency_ns: 1500, rma: Rma::Device, survives_fork: false,
        advice: "a device with short queues, such as Soft-RoCE, needs FI_UNIVERSE_SIZE=64 or less", ..OTHER },
    Provider { name: "shm", packet: 4096, receives: 32, latency_ns: 500, overhead_ns: 100, poll_ns: 20, bandwidth: 100 * GIGABIT,
        rma: Rma::Unchecked, advice: "check that /dev/shm has room", ..OTHER },
    TCP,
    Provider { name: "net", ..TCP },
    Provider { name: "sockets", latency_ns: 30_000, ..TCP },
];

impl Provider {
    /// `name` may include a layered provider, as in `verbs;ofi_rxm`.
    pub fn named(name: &str) -> Self {
        let core = name.split(';').next();
        let known = KNOWN.iter().find(|it| Some(it.name) == core);
        *known.unwrap_or(&OTHER)
    }

    /// This process's value of the variable that keeps jobs apart, or nothing.
    pub fn realm(&self) -> String {
        let value = self.realm_variable.and_then(|name| env::var(name).ok());
        // Of several VNIs, cxi uses the first.
        let first = value.iter().flat_map(|value| value.split(',')).next();
        let characters = first.unwrap_or_default().chars();
        let characters = characters.filter(char::is_ascii_alphanumeric).take(32);
        characters.map(|it| it.to_ascii_lowercase()).collect()
    }
}

/// The providers whose hardware this machine has, each with the hardware's name.
///
/// It reads only sysfs, so that a machine without any never loads libfabric.
pub fn with_hardware() -> Vec<(&'static str, &'static str)> {
    let devices = |class: &str| {
        fs::read_dir(Path::new("/sys/class").join(class))
            .into_iter()
            .flatten()
            .flatten()
    };
    let driver = |device: fs::DirEntry| fs::read_link(device.path().join("device/driver")).ok();
    let drivers = Vec::from_iter(devices("infiniband").filter_map(driver));
    let drives = |name| drivers.iter().any(|driver| driver.ends_with(name));
    let all = [
        (drives("efa"), ("efa", "an EFA device")),
        (
            devices("cxi").next().is_some(),
            ("cxi", "a Slingshot device"),
        ),
        (drives("hfi1"), ("opx", "an Omni-Path device")),
    ];
    Vec::from_iter(all.into_iter().filter(|it| it.0).map(|it| it.1))
}

/// The PCI bus id of a device whose provider does not give it.
pub fn pci_bus_id(device: &str) -> Option<String> {
    ["infiniband", "cxi", "net"].iter().find_map(|class| {
        let path = fs::canonicalize(format!("/sys/class/{class}/{device}/device")).ok()?;
        let is_pci = |path: &&Path| {
            fs::read_link(path.join("subsystem")).is_ok_and(|it| it.ends_with("pci"))
        };
        Some(
            path.ancestors()
                .find(is_pci)?
                .file_name()?
                .to_str()?
                .to_owned(),
        )
    })
}
