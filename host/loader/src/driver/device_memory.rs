//! A module's accelerators, their memory, and queues of copies.

use super::{Error, Plugin, Result, checked, failure};
use crate::abi::{
    AcceleratorState, Bytes, DeviceCopy, DeviceHandle, DeviceMapping, DeviceMemoryTable,
    DevicePoolsTable, ErrorText, Extent, MAX_HANDLE, MemoryKind, MemoryState, PeerLink, QueueState,
    Status, Token,
};
use polyrail_plugin_api::device_memory::Accelerator;
use std::os::fd::{FromRawFd, OwnedFd};
use std::{ops::Range, ptr::null_mut, sync::Arc};

impl Plugin {
    /// Checks the device-memory table and starts it; `None` if the module has no such table.
    /// `values` and the failures are as for [`start`](Self::start).
    pub fn start_device_memory(&self, values: &[String]) -> Result<Option<Arc<DeviceMemory>>> {
        let Some(table) = self.table::<DeviceMemoryTable>(0)? else {
            return Ok(None);
        };
        let (pools, mut state) = (self.table::<DevicePoolsTable>(0)?, null_mut());
        self.with_startup(values, |startup| {
            // SAFETY: the table was checked, and the pointers outlive the call.
            checked(|error| unsafe { (table.start)(startup, &raw mut state, error) })
        })?;
        let name = self.name.clone();
        Ok(Some(Arc::new(DeviceMemory {
            name,
            table,
            pools,
            state,
        })))
    }

    /// Whether the module offers device memory, in a sound table or not.
    pub fn has_device_memory(&self) -> bool {
        !matches!(self.table::<DeviceMemoryTable>(0), Ok(None))
    }
}

/// One vendor's started accelerators. It stops when the last thing made from it is dropped.
#[derive(Debug)]
pub struct DeviceMemory {
    name: String,
    table: &'static DeviceMemoryTable,
    pools: Option<&'static DevicePoolsTable>,
    state: *mut AcceleratorState,
}

// SAFETY: the ABI allows calls on this state from any threads at once.
unsafe impl Send for DeviceMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for DeviceMemory {}

impl DeviceMemory {
    /// The module's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The accelerators, in the order of their indexes.
    pub fn devices(&self) -> Vec<Accelerator> {
        // SAFETY: the state is live, each index is in range, and the text lives until `stop`.
        unsafe {
            (0..(self.table.device_count)(self.state))
                .map(|device| (self.table.describe)(self.state, device))
                .map(|info| Accelerator::new(info.name.to_text(), info.pci_bus_id.to_text()))
                .collect()
        }
    }

    /// How one accelerator reaches another.
    pub fn link(&self, device: u32, peer: u32) -> PeerLink {
        // SAFETY: the state is live.
        unsafe { (self.table.link)(self.state, device, peer) }
    }

    /// The allocation that holds `address`. Unless `expected` is host memory, there must be one.
    pub fn classify(&self, address: usize, expected: MemoryKind) -> Result<Extent> {
        let mut extent = Extent::HOST;
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe {
            (self.table.classify)(self.state, address, expected, &raw mut extent, error)
        })?;
        Ok(extent)
    }

    /// Allocates `length` bytes, which is not 0, of device or managed memory.
    pub fn allocate(
        self: &Arc<Self>,
        kind: MemoryKind,
        device: u32,
        length: usize,
    ) -> Result<DeviceLease> {
        let (mut address, mut state) = (0, null_mut());
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe {
            let (address, out) = (&raw mut address, &raw mut state);
            (self.table.allocate)(self.state, kind, device, length, address, out, error)
        })?;
        Ok(self.lease(state, address, length))
    }

    /// Pins whole pages of host memory for copies with the accelerator of `beside`.
    ///
    /// # Safety
    /// The pages must stay mapped until the lease is dropped.
    pub unsafe fn pin(
        self: &Arc<Self>,
        beside: &Extent,
        pages: Range<usize>,
    ) -> Result<DeviceLease> {
        let (address, length, mut state) = (pages.start, pages.len(), null_mut());
        // SAFETY: the state is live, the pointers outlive the call, and the caller's promise.
        checked(|error| unsafe {
            (self.table.pin)(self.state, beside, address, length, &raw mut state, error)
        })?;
        Ok(self.lease(state, address, length))
    }

    /// Names an allocation to the other processes of this machine.
    pub fn export(&self, extent: &Extent) -> Result<Vec<u8>> {
        let mut handle = DeviceHandle {
            length: 0,
            bytes: [0; MAX_HANDLE],
        };
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe {
            (self.table.export_memory)(self.state, extent, &raw mut handle, error)
        })?;
        Ok(handle.bytes[..MAX_HANDLE.min(handle.length as usize)].to_vec())
    }

    /// Maps the whole allocation that `handle` names, for copies with `beside`.
    pub fn import(self: &Arc<Self>, beside: &Extent, handle: &[u8]) -> Result<DeviceLease> {
        let mut raw = DeviceMapping {
            state: null_mut(),
            address: 0,
            length: 0,
        };
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe {
            (self.table.import_memory)(self.state, beside, Bytes::of(handle), &raw mut raw, error)
        })?;
        Ok(self.lease(raw.state, raw.address, raw.length))
    }

    /// Whether the module has the device-pools table.
    pub fn has_pools(&self) -> bool {
        self.pools.is_some()
    }

    /// Whether an allocation is still in place.
    pub fn is_live(&self, extent: &Extent) -> bool {
        match self.pools {
            // SAFETY: the state is live and the pointer outlives the call.
            Some(pools) => unsafe { (pools.is_live)(self.state, extent) != 0 },
            None => self.classify(extent.base, extent.kind).as_ref() == Ok(extent),
        }
    }

    /// A dma-buf of an allocation, and where the allocation starts in it.
    pub fn open_dmabuf(&self, extent: &Extent) -> Result<(OwnedFd, u64)> {
        // SAFETY: the state is live and the pointers outlive the call.
        dmabuf(|file, offset, error| unsafe {
            (self.table.open_dmabuf)(self.state, extent, file, offset, error)
        })
    }

    /// A dma-buf of bytes that start in `first`, and where they start in it.
    pub fn open_dmabuf_range(&self, first: &Extent, range: Range<usize>) -> Result<(OwnedFd, u64)> {
        let (address, length) = (range.start, range.len());
        match self.pools {
            // SAFETY: the state is live and the pointers outlive the call.
            Some(pools) => dmabuf(|file, offset, error| unsafe {
                (pools.open_dmabuf_range)(self.state, first, address, length, file, offset, error)
            }),
            None if range.end > first.base + first.length => Err(Error::unavailable(
                "the module makes no dma-buf of several allocations",
            )),
            None => (self.open_dmabuf(first))
                .map(|(file, offset)| (file, offset + (address - first.base) as u64)),
        }
    }

    /// Opens a queue of copies.
    pub fn open_queue(self: &Arc<Self>) -> Result<CopyQueue> {
        let mut state = null_mut();
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe { (self.table.open_queue)(self.state, &raw mut state, error) })?;
        Ok(CopyQueue {
            owner: self.clone(),
            state,
            error: Box::default(),
        })
    }

    fn lease(
        self: &Arc<Self>,
        state: *mut MemoryState,
        address: usize,
        length: usize,
    ) -> DeviceLease {
        DeviceLease {
            owner: self.clone(),
            state,
            address,
            length,
        }
    }
}

fn dmabuf(
    open: impl FnOnce(*mut i32, *mut u64, *mut ErrorText) -> Status,
) -> Result<(OwnedFd, u64)> {
    let (mut file, mut offset) = (-1, 0);
    checked(|error| open(&raw mut file, &raw mut offset, error))?;
    if file < 0 {
        return Err(Error::invalid("the plugin gave no dma-buf descriptor"));
    }
    // SAFETY: the plugin handed this open descriptor over.
    Ok((unsafe { OwnedFd::from_raw_fd(file) }, offset))
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: everything made from the state holds it, so all of that is gone.
        unsafe { (self.table.stop)(self.state) }
    }
}

/// Memory that was allocated, pinned or imported, until this is dropped.
#[derive(Debug)]
pub struct DeviceLease {
    owner: Arc<DeviceMemory>,
    state: *mut MemoryState,
    /// Its first byte.
    pub address: usize,
    /// Its length.
    pub length: usize,
}

// SAFETY: releasing is a call on the accelerators' state, which any thread may make.
unsafe impl Send for DeviceLease {}
// SAFETY: a shared lease offers only numbers.
unsafe impl Sync for DeviceLease {}

impl Drop for DeviceLease {
    fn drop(&mut self) {
        // SAFETY: the owner is live, and this is the only end of the state.
        unsafe { (self.owner.table.release)(self.owner.state, self.state) }
    }
}

/// One worker's copies. Dropping it waits for them.
#[derive(Debug)]
pub struct CopyQueue {
    owner: Arc<DeviceMemory>,
    state: *mut QueueState,
    error: Box<ErrorText>,
}

// SAFETY: the ABI allows calls on a queue from any thread, one at a time.
unsafe impl Send for CopyQueue {}

impl CopyQueue {
    /// Starts a copy.
    ///
    /// # Safety
    /// Both ranges must stay valid until [`poll`](Self::poll) gives the token, or this is dropped.
    pub unsafe fn copy(&mut self, copy: &DeviceCopy) -> Result<()> {
        // SAFETY: the queue is live, and the caller's promise.
        match unsafe { (self.owner.table.copy)(self.state, copy, &raw mut *self.error) } {
            status if status.0 < 0 => Err(failure(status, &mut self.error)),
            _ => Ok(()),
        }
    }

    /// One copy that has ended, with its outcome. An outer error ends the queue, whose copies may
    /// still be running.
    pub fn poll(&mut self) -> Result<Option<(Token, Result<()>)>> {
        let mut token = Token(0);
        // SAFETY: the queue is live and the pointers outlive the call.
        match unsafe { (self.owner.table.poll)(self.state, &raw mut token, &raw mut *self.error) } {
            Status::OK => Ok(Some((token, Ok(())))),
            Status::PANICKED => Err(failure(Status::PANICKED, &mut self.error)),
            status if status.0 < 0 => Ok(Some((token, Err(failure(status, &mut self.error))))),
            _ => Ok(None),
        }
    }
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        // SAFETY: the queue is live, and this is its only end.
        unsafe { (self.owner.table.close_queue)(self.state) }
    }
}
