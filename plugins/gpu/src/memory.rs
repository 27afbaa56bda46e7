//! The device-memory table, over any [`Driver`].

use crate::freed::{History, faults};
use crate::ipc::Ipc;
use crate::queue::Queue;
use crate::{Driver, Owner};
use polyrail_plugin_api::device_memory::{
    Accelerator, CURRENT_ACCELERATOR, DeviceMemory, Extent, Lease, MemoryKind, PeerLink,
};
use polyrail_plugin_api::{Error, LogLevel, Result, Settings, log};
use std::{ops::Range, os::fd::OwnedFd, sync::Arc};

pub(crate) struct Memory<D: Driver> {
    driver: Arc<D>,
    devices: Vec<Accelerator>,
    history: History,
    ipc: Ipc<D>,
}

/// Something that the driver gave, and the call that gives it back.
pub(crate) struct Held<D: Driver> {
    driver: Arc<D>,
    owner: Owner,
    pub(crate) range: Range<usize>,
    undo: unsafe fn(&D, usize) -> Result<()>,
}

impl<D: Driver> Held<D> {
    /// Runs `take`, which gives the address of `length` bytes that `undo` gives back.
    pub(crate) fn take(
        driver: &Arc<D>,
        owner: Owner,
        length: usize,
        take: impl FnOnce() -> Result<usize>,
        undo: unsafe fn(&D, usize) -> Result<()>,
    ) -> Result<Self> {
        let start = driver.within(owner, take)?;
        Ok(Self {
            driver: driver.clone(),
            owner,
            range: start..start.saturating_add(length),
            undo,
        })
    }
}

// SAFETY: the range is the driver's answer, and only dropping this undoes it.
unsafe impl<D: Driver> Lease for Held<D> {
    fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

impl<D: Driver> Drop for Held<D> {
    fn drop(&mut self) {
        // SAFETY: `undo` matches how the memory was taken, and the host releases it after its copies.
        let undo = || unsafe { (self.undo)(&self.driver, self.range.start) };
        // An application may end its context first, and that releases everything in it.
        if let Err(error) = self.driver.within(self.owner, undo) {
            log(
                LogLevel::DEBUG,
                format!("cannot release GPU memory: {error}"),
            );
        }
    }
}

// SAFETY: the driver classifies and allocates, and a queue gives a token when the driver ends its copy.
unsafe impl<D: Driver> DeviceMemory for Memory<D> {
    type Queue = Queue<D>;

    fn start(settings: &Settings) -> Result<Self> {
        let unavailable = |error: Error| Error::unavailable(error.message());
        let driver = Arc::new(D::start().map_err(unavailable)?);
        let mut devices = driver.devices().map_err(unavailable)?;
        if devices.is_empty() {
            return Err(Error::unavailable("the driver found no GPU"));
        }
        for device in &mut devices {
            device.pci_bus_id.make_ascii_lowercase();
        }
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
        match self.driver.locate(address) {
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
        let allocate = || driver.allocate(kind, length);
        Ok(Box::new(Held::take(
            driver,
            owner,
            length,
            allocate,
            D::free,
        )?))
    }

    unsafe fn pin(&self, beside: &Extent, pages: Range<usize>) -> Result<Box<dyn Lease>> {
        let (driver, owner) = (&self.driver, self.driver.owner_of(beside)?);
        // SAFETY: the caller keeps the pages until the lease is dropped.
        let pin = || unsafe { driver.pin(pages.clone()) }.map(|()| pages.start);
        Ok(Box::new(Held::take(
            driver,
            owner,
            pages.len(),
            pin,
            D::unpin,
        )?))
    }

    fn export(&self, extent: &Extent) -> Result<Vec<u8>> {
        self.ipc.export(extent)
    }

    fn import(&self, beside: &Extent, handle: &[u8]) -> Result<Box<dyn Lease>> {
        self.ipc.import(beside, handle)
    }

    fn open_dmabuf(&self, extent: &Extent) -> Result<(OwnedFd, u64)> {
        let page = rustix::param::page_size();
        let offset = extent.base % page;
        let pages = extent.base - offset..(extent.base + extent.length).next_multiple_of(page);
        let owner = self.driver.owner_of(extent)?;
        let file = self.driver.within(owner, || self.driver.dmabuf(pages))?;
        rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC)
            .map_err(std::io::Error::from)?;
        Ok((file, offset as u64))
    }

    fn open_queue(&self) -> Result<Queue<D>> {
        Ok(Queue::new(self.driver.clone()))
    }
}
