//! Sharing allocations between processes, and keeping the mappings, which are slow to make.

use crate::memory::Held;
use crate::{Driver, IPC_HANDLE, Owner, lock};
use polyrail_plugin_api::device_memory::{Extent, Lease, MemoryKind};
use polyrail_plugin_api::{Context, Error, Result, Settings};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

/// The most handles, and the most mappings, that are kept.
const MOST_KEPT: usize = 1024;

/// Names one allocation of one process, for good.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Handle {
    process: u64,
    base: u64,
    length: u64,
    identity: u64,
    vendor: [u8; IPC_HANDLE],
}

impl Handle {
    fn encode(&self) -> Vec<u8> {
        let words = [self.process, self.base, self.length, self.identity];
        [words.map(u64::to_le_bytes).as_flattened(), &self.vendor].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, vendor) = bytes.split_last_chunk()?;
        let (&[process, base, length, identity], []) = words.as_chunks() else {
            return None;
        };
        let [process, base, length, identity] =
            [process, base, length, identity].map(u64::from_le_bytes);
        base.checked_add(length)?;
        Some(Self {
            process,
            base,
            length,
            identity,
            vendor: *vendor,
        })
    }

    /// Whether `self` is gone, since its process has made `newer` at some of the same addresses.
    fn is_replaced_by(&self, newer: &Self) -> bool {
        self.process == newer.process
            && self != newer
            && self.base < newer.base + newer.length
            && newer.base < self.base + self.length
    }
}

struct Mapped<D: Driver> {
    handle: Handle,
    owner: Owner,
    mapping: Arc<Held<D>>,
}

/// One transfer's use of an allocation. This process's own need no mapping.
struct Use<D: Driver> {
    range: Range<usize>,
    _mapping: Option<Arc<Held<D>>>,
}

// SAFETY: it keeps its mapping. An allocation of this process is kept by the transfer that named it.
unsafe impl<D: Driver> Lease for Use<D> {
    fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

pub(crate) struct Ipc<D: Driver> {
    driver: Arc<D>,
    enabled: bool,
    cache_size: usize,
    /// Process ids repeat across containers, so a random number names this one.
    process: u64,
    /// By base address.
    exported: Mutex<HashMap<usize, Handle>>,
    /// The least recently used comes first.
    mapped: Mutex<Vec<Mapped<D>>>,
}

impl<D: Driver> Ipc<D> {
    pub(crate) fn new(driver: Arc<D>, settings: &Settings) -> Result<Self> {
        static SALT: OnceLock<u64> = OnceLock::new();
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .context("cannot draw a random number")?;
        Ok(Self {
            driver,
            enabled: settings.bool("ipc"),
            cache_size: settings.size("ipc_cache"),
            process: SALT.get_or_init(|| u64::from_le_bytes(random))
                ^ u64::from(std::process::id()),
            exported: Mutex::default(),
            mapped: Mutex::default(),
        })
    }

    fn check_enabled(&self) -> Result<()> {
        match self.enabled {
            true => Ok(()),
            false => Err(Error::unavailable("the module's setting `ipc` is off")),
        }
    }

    pub(crate) fn export(&self, extent: &Extent) -> Result<Vec<u8>> {
        self.check_enabled()?;
        if extent.kind != MemoryKind::DEVICE {
            return Err(Error::unavailable(
                "managed memory cannot be shared between processes",
            ));
        }
        let mut exported = lock(&self.exported);
        if let Some(known) = exported.get(&extent.base)
            && (known.identity, known.length) == (extent.identity, extent.length as u64)
        {
            return Ok(known.encode());
        }
        let owner = self.driver.owner_of(extent)?;
        let handle = Handle {
            process: self.process,
            base: extent.base as u64,
            length: extent.length as u64,
            identity: extent.identity,
            vendor: self
                .driver
                .within(owner, || self.driver.export(extent.base))?,
        };
        if exported.len() == MOST_KEPT {
            exported.clear();
        }
        exported.insert(extent.base, handle);
        Ok(handle.encode())
    }

    pub(crate) fn import(&self, beside: &Extent, handle: &[u8]) -> Result<Box<dyn Lease>> {
        self.check_enabled()?;
        let handle = Handle::decode(handle)
            .ok_or_else(|| Error::invalid("the handle of the GPU memory is malformed"))?;
        let (range, _mapping) = if handle.process == self.process {
            (self.own(&handle)?, None)
        } else {
            let mapping = self.cached(self.driver.owner_of(beside)?, handle)?;
            (mapping.range.clone(), Some(mapping))
        };
        Ok(Box::new(Use { range, _mapping }))
    }

    /// Drivers refuse to import into the process that exported.
    fn own(&self, handle: &Handle) -> Result<Range<usize>> {
        let named = (handle.base, handle.length, handle.identity);
        match self.driver.locate(handle.base as usize)? {
            Some(now) if (now.base as u64, now.length as u64, now.identity) == named => {
                Ok(now.base..now.base + now.length)
            }
            _ => Err(Error::invalid("the GPU memory was freed")),
        }
    }

    fn cached(&self, owner: Owner, handle: Handle) -> Result<Arc<Held<D>>> {
        let mut mapped = lock(&self.mapped);
        let is_it = |entry: &Mapped<D>| entry.owner == owner && entry.handle == handle;
        if let Some(index) = mapped.iter().rposition(is_it) {
            mapped[index..].rotate_left(1);
            return Ok(mapped[mapped.len() - 1].mapping.clone());
        }
        mapped.retain(|entry| !entry.handle.is_replaced_by(&handle));
        let mapping = Arc::new(self.map(owner, &handle).or_else(|error| {
            // A mapping of something that the same process has freed can be in the way.
            let before = mapped.len();
            mapped.retain(|entry| entry.handle.process != handle.process);
            match mapped.len() < before {
                true => self.map(owner, &handle),
                false => Err(error),
            }
        })?);
        mapped.push(Mapped {
            handle,
            owner,
            mapping: mapping.clone(),
        });
        let mut size: usize = mapped.iter().map(|entry| entry.mapping.range.len()).sum();
        // One allocation above the limit stays, or each transfer from it would map it again.
        let least = usize::from(self.cache_size > 0);
        while mapped.len() > MOST_KEPT || (size > self.cache_size && mapped.len() > least) {
            size -= mapped.remove(0).mapping.range.len();
        }
        Ok(mapping)
    }

    fn map(&self, owner: Owner, handle: &Handle) -> Result<Held<D>> {
        let (driver, length) = (&self.driver, handle.length as usize);
        let mapping = Held::take(
            driver,
            owner,
            length,
            || driver.import(handle.vendor),
            D::unmap,
        )?;
        match driver.locate(mapping.range.start)? {
            Some(real) if mapping.range.end <= real.base + real.length => Ok(mapping),
            _ => Err(Error::invalid(
                "the GPU memory is shorter than its handle says",
            )),
        }
    }
}
