//! GPU memory, whatever its vendor: recognising it, and moving it where the CPU cannot.
//!
//! A [`Buffer`] found to be a GPU's gets a [`Staged`], which stands in for it wherever the
//! protocols would touch its bytes.

mod api;
mod copier;
mod direct;
mod pinned;
mod resident;
mod staged;
mod staging;

pub(crate) use copier::Copier;
pub(crate) use resident::Resident;
pub(crate) use staged::Staged;

use crate::memory::{Buffer, MemoryType, Place};
use crate::wire::Share;
use crate::{Config, Context, Error, ErrorKind, Result};
use polyrail_loader::Modules;
use polyrail_loader::abi::{Extent, MemoryKind};
use polyrail_loader::driver::{self, DeviceLease, DeviceMemory};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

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
    direct: direct::Direct,
}

impl Vendor {
    pub fn all(modules: &Modules, config: &Config) -> Vec<Arc<Self>> {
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
                direct: direct::Direct::new(size("gpu.direct_limit", usize::MAX)),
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

    /// Describes bytes to a local peer, with a handle if `readable` and the driver gives one.
    fn share(&self, host: u64, extent: &Extent, address: usize, readable: bool) -> Share {
        let exported = readable.then(|| self.module.export(extent).inspect_err(staging_instead));
        Share {
            host,
            module: self.name.to_owned(),
            handle: exported.and_then(|found| found.ok()).unwrap_or_default(),
            offset: (address - extent.base) as u64,
        }
    }

    /// Maps `length` bytes, `skip` bytes into what a peer shares, for copies with `beside`.
    fn map(&self, beside: &Extent, share: &Share, skip: u64, length: usize) -> Option<Mapped> {
        let imported = self.module.import(beside, &share.handle);
        let lease = imported.inspect_err(staging_instead).ok()?;
        let offset = usize::try_from(share.offset.checked_add(skip)?).ok()?;
        (length <= lease.length.checked_sub(offset)?).then(|| Mapped {
            address: lease.address + offset,
            length,
            lease,
        })
    }
}

fn staging_instead(error: &driver::Error) {
    polyrail_log::debug!("GPU memory will go through host memory: {error}");
}

/// Bytes in a local peer's GPU memory.
pub(crate) struct Mapped {
    address: usize,
    length: usize,
    lease: DeviceLease,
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

impl Context {
    /// The last [`Place`] that needs no question to a module.
    pub(crate) fn trusted_place(&self) -> Place {
        match self.vendors() {
            [] => Place::Unknown,
            _ => Place::Host,
        }
    }

    /// The module that a memory type names, and the kind that it states.
    fn vendor_of(&self, memory_type: MemoryType) -> Result<Option<(&Arc<Vendor>, MemoryKind)>> {
        let (name, kind) = match memory_type {
            MemoryType::Device(name) => (name, MemoryKind::DEVICE),
            MemoryType::Managed(name) => (name, MemoryKind::MANAGED),
            _ => return Ok(None),
        };
        if let Some(vendor) = self.vendors().iter().find(|vendor| vendor.name == name) {
            return Ok(Some((vendor, kind)));
        }
        let mut reports = self.modules().reports().iter();
        let why = match reports.rfind(|report| report.name == name) {
            Some(report) => format!("which is {}: {}", report.state, report.reason),
            None => "which was not found; `polyrail modules` lists what is".to_owned(),
        };
        let text = format!("{name} memory needs the module {name}, {why}");
        Err(Error::new(ErrorKind::Unsupported, text))
    }

    /// The GPU allocation that holds an address; `None` for host memory.
    fn locate(&self, address: usize, stated: MemoryType) -> Result<Option<(&Arc<Vendor>, Extent)>> {
        if let Some((vendor, kind)) = self.vendor_of(stated)? {
            let found = vendor.module.classify(address, kind);
            return Ok(Some((vendor, found.map_err(|cause| vendor.error(&cause))?)));
        }
        let mut outcome = Ok(None);
        for vendor in self.vendors().iter().filter(|_| stated != MemoryType::Host) {
            match vendor.module.classify(address, MemoryKind::HOST) {
                Ok(extent) if extent.kind == MemoryKind::HOST => {}
                Ok(extent) => return Ok(Some((vendor, extent))),
                // Where one vendor's memory was, another's may be now.
                Err(cause) => outcome = Err(vendor.error(&cause)),
            }
        }
        outcome
    }

    /// Settles where a buffer lives. If that is a GPU, `copier` gives the queue for its copies.
    pub(crate) fn classify(
        &self,
        buffer: &mut Buffer,
        copier: impl FnOnce(&Vendor) -> Arc<Copier>,
    ) -> Result<()> {
        let (mut owner, mut runs) = (None::<(&Arc<Vendor>, Extent)>, Vec::new());
        for (start, span) in buffer.spans() {
            let Some((vendor, extent)) = self.locate(span.data.addr(), buffer.stated())? else {
                continue;
            };
            if owner.get_or_insert((vendor, extent)).0.index != vendor.index {
                return Err(Error::invalid("a buffer lies on the GPUs of two modules"));
            }
            runs.push((start, extent));
        }
        let staged =
            owner.map(|(vendor, first)| Staged::new(vendor, copier(vendor), first, buffer, &runs));
        buffer.settle(staged);
        Ok(())
    }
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
