//! GPU memory, whatever its vendor: recognising it, and moving it where the CPU cannot.
//!
//! A [`Buffer`] found to be a GPU's gets a [`Staged`], which stands in for it wherever the
//! protocols would touch its bytes.

mod absent;
mod api;
mod copier;
mod direct;
mod locate;
mod pairing;
mod pinned;
mod registered;
mod requests;
mod resident;
mod sharing;
mod staged;
mod staging;

pub(crate) use absent::Runtimes;
pub(crate) use copier::Copier;
pub(crate) use pairing::{Pairing, near};
pub(crate) use requests::{Fill, Requests};
pub(crate) use resident::Resident;
pub(crate) use staged::Staged;

use crate::memory::MemoryType;
use crate::{Config, Error};
use polyrail_loader::Modules;
use polyrail_loader::abi::{Extent, MemoryKind};
use polyrail_loader::driver::{self, DeviceMemory};
use polyrail_regcache::KnownPages;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// What a context keeps for GPU memory.
pub(crate) struct Devices {
    vendors: Vec<Arc<Vendor>>,
    /// With any vendor, the host memory that none need be asked about.
    on_host: Option<KnownPages>,
    lookout: absent::Lookout,
}

impl Devices {
    /// `before` is what the process had loaded before the modules were.
    pub fn new(before: Runtimes, modules: &Modules, config: &Config, may_watch: bool) -> Self {
        let vendors = Vendor::all(modules, config);
        Self {
            on_host: vendors.first().map(|_| KnownPages::new(may_watch)),
            lookout: absent::Lookout::new(before, modules),
            vendors,
        }
    }
}

impl crate::Context {
    fn vendors(&self) -> &[Arc<Vendor>] {
        &self.devices().vendors
    }

    /// Warns if the process has loaded a GPU's runtime since the last call, and has no module for it.
    pub(crate) fn look_for_gpu_runtimes(&self) {
        self.devices().lookout.look(self.modules());
    }
}

/// A loaded module that reaches GPU memory.
#[derive(Debug)]
pub(crate) struct Vendor {
    name: &'static str,
    /// Its place among the context's.
    index: usize,
    module: Arc<DeviceMemory>,
    /// The bytes of one copy in a pipeline.
    piece: usize,
    pinned: Arc<pinned::Pool>,
    /// For copies that block their caller.
    copier: Arc<Copier>,
    /// Held from the read of an atomic's word until its write.
    atomics: Mutex<()>,
    /// The longest transfer that a NIC makes.
    direct_limit: usize,
    registered: registered::Table,
    /// The reasons for staging that have been reported.
    warned: Mutex<Vec<&'static str>>,
}

impl Vendor {
    fn all(modules: &Modules, config: &Config) -> Vec<Arc<Self>> {
        let size = |key, automatic| {
            config.size(key).map_or(automatic, |size| {
                usize::try_from(size).unwrap_or(usize::MAX)
            })
        };
        let vendor = |(index, module): (usize, &Arc<DeviceMemory>)| {
            Arc::new(Self {
                name: intern(module.name()),
                index,
                module: module.clone(),
                piece: size("gpu.piece", 512 << 10).clamp(4 << 10, 64 << 20),
                pinned: pinned::Pool::new(module, size("gpu.pinned", 64 << 20)),
                copier: Copier::new(module),
                atomics: Mutex::default(),
                direct_limit: size("gpu.direct_limit", usize::MAX),
                registered: registered::Table::new(module),
                warned: Mutex::default(),
            })
        };
        Vec::from_iter(modules.device_memory().iter().enumerate().map(vendor))
    }

    fn error(&self, cause: &driver::Error) -> Error {
        Error::from_plugin(self.name, cause)
    }

    fn memory_type(&self, extent: &Extent) -> MemoryType {
        match extent.kind {
            MemoryKind::MANAGED => MemoryType::Managed(self.name),
            _ => MemoryType::Device(self.name),
        }
    }

    /// Reports, once for each `reason`, that a direct route was expected and is not taken.
    fn warn_of_staging(&self, reason: &'static str, cause: impl Display) {
        let mut warned = lock(&self.warned);
        if !warned.contains(&reason) {
            warned.push(reason);
            drop(warned);
            let name = self.name;
            let topic =
                format!("{name} memory goes through host memory, which is slower, since {reason}");
            crate::notice::warn_once(&topic, &format!("{topic}: {cause}"));
        }
    }
}

/// Keeps each module's name for good, so that a [`MemoryType`] can hold it.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    let mut names = lock(&NAMES);
    let known = names.iter().copied().find(|known| *known == name);
    known.unwrap_or_else(|| {
        let name = name.to_owned().leak();
        names.push(name);
        name
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A worker's queues of copies, one for each module, opened on first use.
#[derive(Default)]
pub(crate) struct Copiers(Vec<(usize, Arc<Copier>)>);

impl Copiers {
    pub fn of(&mut self, vendor: &Vendor) -> Arc<Copier> {
        if let Some((_, copier)) = self.0.iter().find(|entry| entry.0 == vendor.index) {
            return copier.clone();
        }
        let copier = Copier::new(&vendor.module);
        self.0.push((vendor.index, copier.clone()));
        copier
    }

    /// Asks the modules which copies have ended, and says whether any has.
    pub fn poll(&self) -> bool {
        self.0.iter().filter(|entry| entry.1.poll()).count() > 0
    }
}
