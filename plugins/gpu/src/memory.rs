//! The device-memory table, over any [`Driver`].

use crate::freed::{History, faults};
use crate::held::Held;
use crate::ipc::Ipc;
use crate::queue::Queue;
use crate::{Driver, threads};
use polyrail_plugin_api::device_memory::{
    Accelerator, CURRENT_ACCELERATOR, DeviceMemory, DevicePools, Extent, Lease, MemoryKind,
    PeerLink,
};
use polyrail_plugin_api::{Error, Result, Settings};
use std::{ops::Range, os::fd::OwnedFd, sync::Arc};

pub(crate) struct Memory<D: Driver> {
    driver: Arc<D>,
    devices: Vec<Accelerator>,
    history: History,
    ipc: Ipc<D>,
}

// SAFETY: the driver classifies and allocates, and a queue gives a token when the driver ends its copy.
unsafe impl<D: Driver> DeviceMemory for Memory<D> {
    type Queue = Queue<D>;

    fn start(settings: &Settings) -> Result<Self> {
        let unavailable = |error: Error| Error::unavailable(error.message());
        let driver = Arc::new(D::start(settings).map_err(unavailable)?);
        let mut devices = driver.devices().map_err(unavailable)?;
        if devices.is_empty() {
            return Err(Error::unavailable("the driver found no GPU"));
        }
        for device in &mut devices {
            device.pci_bus_id.make_ascii_lowercase();
        }
        threads::watch_for_exit();
        Ok(Self {
            ipc: Ipc::new(driver.clone(), settings)?,
            history: History::new(),
            driver,
            devices,
        })
    }

    fn devices(&self) -> Vec<Accelerator> {
        self.devices.clone()
    }

    fn link(&self, device: u32, peer: u32) -> PeerLink {
        self.driver.link(device, peer).unwrap_or(PeerLink::NONE)
    }

    fn classify(&self, address: usize, expected: MemoryKind) -> Result<Extent> {
        let may_be_host = expected == MemoryKind::HOST;
        match self.driver.admit(address) {
            Ok(Some(extent)) => {
                if extent.kind == MemoryKind::DEVICE {
                    self.history.note(extent.base..extent.base + extent.length);
                }
                Ok(extent)
            }
            Ok(None) if may_be_host && !self.history.was_freed(address) => Ok(Extent::HOST),
            Ok(None) => {
                let complaint = self.driver.complaint(address);
                Err(Error::invalid(format!(
                    "{address:#x} is not GPU memory, or was freed{}",
                    complaint.map_or(String::new(), |error| format!(": {error}"))
                )))
            }
            // A driver that has failed, shut down or been forked must not stop host messages.
            Err(_) if may_be_host && !faults(address) => Ok(Extent::HOST),
            Err(error) => Err(error),
        }
    }

    fn allocate(&self, kind: MemoryKind, device: u32, length: usize) -> Result<Box<dyn Lease>> {
        let device = match device {
            CURRENT_ACCELERATOR => self.driver.current_device()?,
            _ => device,
        };
        let count = self.devices.len();
        if device as usize >= count {
            return Err(Error::invalid(format!(
                "there is no GPU {device}; this process sees {count}"
            )));
        }
        if ![MemoryKind::DEVICE, MemoryKind::MANAGED].contains(&kind) {
            return Err(Error::invalid(
                "a GPU allocates only device or managed memory",
            ));
        }
        let (driver, owner) = (&self.driver, self.driver.owner_on(device)?);
        let allocate = || Ok((driver.allocate(kind, length)?, D::free as _));
        Ok(Box::new(Held::take(driver, owner, length, allocate)?))
    }

    unsafe fn pin(&self, beside: &Extent, pages: Range<usize>) -> Result<Box<dyn Lease>> {
        let (driver, owner) = (&self.driver, self.driver.owner_of(beside)?);
        // SAFETY: the caller keeps the pages until the lease is dropped.
        let pin = || unsafe { driver.pin(pages.clone()) }.map(|()| (pages.start, D::unpin as _));
        Ok(Box::new(Held::take(driver, owner, pages.len(), pin)?))
    }

    fn export(&self, extent: &Extent) -> Result<Vec<u8>> {
        self.ipc.export(extent)
    }

    fn import(&self, beside: &Extent, handle: &[u8]) -> Result<Box<dyn Lease>> {
        self.ipc.import(beside, handle)
    }

    fn open_dmabuf(&self, extent: &Extent) -> Result<(OwnedFd, u64)> {
        self.open_dmabuf_range(extent, extent.base..extent.base + extent.length)
    }

    fn open_queue(&self) -> Result<Queue<D>> {
        Ok(Queue::new(self.driver.clone()))
    }
}

impl<D: Driver> DevicePools for Memory<D> {
    fn is_live(&self, extent: &Extent) -> bool {
        threads::unless_exiting(|| self.driver.is_live(extent)).unwrap_or(true)
    }

    fn open_dmabuf_range(&self, first: &Extent, range: Range<usize>) -> Result<(OwnedFd, u64)> {
        let owner = self.driver.owner_of(first)?;
        let (file, offset) = self.driver.within(owner, || self.driver.dmabuf(range))?;
        rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC)
            .map_err(std::io::Error::from)?;
        Ok((file, offset))
    }
}
