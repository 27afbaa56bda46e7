//! Polyrail's transport between the processes of one machine.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.
//!
//! A connection is a sealed `memfd` with a ring for each direction, and a Unix socket that passes
//! it, wakes a sleeping peer and tells of its death. Only the socket stays open, and no forked child
//! keeps it, so it closes when the peer's process ends.

mod address;
mod barrier;
mod bypass;
mod cma;
mod connection;
mod dial;
mod direction;
mod doorbell;
mod interface;
mod listener;
mod lookout;
mod mapping;
mod packet;
mod peer;
mod poller;
mod prefetch;
mod ring;
mod sharing;
mod watch;

use interface::ShmInterface;
use polyrail_plugin_api::{
    Capabilities, Context, Costs, Device, DeviceFlags, Module, Offer, Result, Setting, Settings,
    Transport,
};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, atomic::AtomicU64};

const SETTINGS: &[Setting] = &[
    Setting::text(
        "directory",
        "",
        "A folder shared with peers in other network namespaces, where workers also listen",
    ),
    Setting::size(
        "pool",
        "32 MiB",
        "Memory that each worker may use to deepen its pipelines to busy peers",
    ),
    Setting::bool(
        "cma",
        "true",
        "Read and write a peer's registered memory by cross-memory attach, where the kernel allows it",
    ),
    Setting::bool(
        "membarrier",
        "true",
        "Spare busy senders a fence for each message; off, this process never interrupts other CPUs",
    ),
    Setting::duration(
        "latency",
        "80 ns",
        "The time of a small message. `polyrail tune` measures this and the next three",
    ),
    Setting::size("bandwidth", "28 GiB", "Bytes each second through a window"),
    Setting::duration("cma_latency", "1 us", "The time of a short read by CMA"),
    Setting::size("cma_bandwidth", "9 GiB", "Bytes each second by CMA"),
];

fn nanoseconds(settings: &Settings, name: &str) -> u64 {
    settings.duration(name).as_nanos() as u64
}

/// Describes the plugin.
pub fn module() -> Module {
    let offer = Offer::<Shm>::new("shm")
        .capabilities()
        .wakeup()
        .knock()
        .short();
    Module::new("shm", env!("CARGO_PKG_VERSION"))
        .settings(SETTINGS)
        .transport(offer.sharing().registration().one_sided())
}

struct Shm {
    directory: Option<PathBuf>,
    pool: usize,
    /// Present if CMA is allowed.
    gates: Option<Arc<cma::Gates>>,
    /// This process can both issue and receive [`barrier::heavy`].
    membarrier: bool,
    /// Nanoseconds, and bytes each second.
    window_cost: (u64, u64),
    cma_cost: (u64, u64),
    regions: Mutex<sharing::Regions>,
    /// Counts on from a random start, so that no other process's registrations look like ours.
    next_record: AtomicU64,
}

impl Transport for Shm {
    type Interface = ShmInterface;

    fn start(settings: &Settings) -> Result<Self> {
        let directory = settings.text("directory");
        let random = address::random()?;
        let gates = (settings
            .bool("cma")
            .then(|| cma::Gates::new((random >> 64) as usize)))
        .transpose();
        Ok(Self {
            directory: (!directory.is_empty()).then(|| directory.into()),
            pool: settings.size("pool"),
            gates: gates.context("cannot map a page")?.map(Arc::new),
            membarrier: settings.bool("membarrier") && barrier::register(),
            window_cost: (
                nanoseconds(settings, "latency"),
                settings.size("bandwidth") as u64,
            ),
            cma_cost: (
                nanoseconds(settings, "cma_latency"),
                settings.size("cma_bandwidth") as u64,
            ),
            regions: Mutex::default(),
            next_record: AtomicU64::new(random as u64),
        })
    }

    fn devices(&self) -> Vec<Device> {
        let costs = Costs {
            latency_ns: self.window_cost.0,
            overhead_ns: 15,
            bandwidth: self.window_cost.1,
            poll_ns: 5,
            peer_latency_ps: 0,
        };
        let mut device = Device::new("memory", direction::MAX_PAYLOAD, costs);
        device.flags = DeviceFlags::INTRA_NODE | DeviceFlags::CONNECT_PROVES;
        device.capabilities = Capabilities::FREE_REGISTRATION
            | Capabilities::NEVER_CUT
            | Capabilities::NO_BOUNCE
            | Capabilities::CPU_GET
            | Capabilities::CPU_PUT
            | Capabilities::CPU_COPY
            | Capabilities::HOST_MEMORY_ONLY
            | Capabilities::NO_BUS;
        vec![device]
    }

    fn open(&self, _: usize) -> Result<ShmInterface> {
        ShmInterface::open(self)
    }
}
