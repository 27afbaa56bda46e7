//! Registering GPU memory with a NIC, which then moves it with no copy through host memory.

use super::{Staged, Vendor, lock};
use crate::{Context, Error, ErrorKind, Result};
use polyrail_loader::abi::{Access, Capabilities, Extent, MemoryKind, Region};
use polyrail_loader::driver::{self, Registration};
use polyrail_topology::PathClass;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

/// The most allocations that stay registered, and the most bytes. A freed one returns to its GPU
/// only when its registration ends.
const MOST_KEPT: (usize, usize) = (256, 16 << 30);

#[derive(Debug)]
pub(super) struct Direct {
    /// The longest transfer that a NIC makes.
    limit: usize,
    /// Whole allocations as transfers registered them, the least recently used first.
    entries: Mutex<Vec<Entry>>,
}

#[derive(Debug)]
struct Entry {
    key: (Extent, u16, Access),
    /// A refusal is kept too, since asking is slow.
    registration: Result<Arc<Registration>>,
}

impl Direct {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            entries: Mutex::default(),
        }
    }
}

impl Vendor {
    /// Whether a device should be asked to register an allocation.
    pub(super) fn is_within_reach(
        &self,
        context: &Context,
        resource: u16,
        extent: &Extent,
    ) -> bool {
        let target = &context.resources()[usize::from(resource)];
        extent.kind == MemoryKind::DEVICE
            && self.direct.limit > 0
            && target.transport.has_registration()
            && !(target.device.capabilities).contains(Capabilities::HOST_MEMORY_ONLY)
            && self.distance(context, extent.device, resource) <= context.tuning().gpu_distance
    }

    fn distance(&self, context: &Context, gpu: u32, resource: u16) -> PathClass {
        let (site, nic) = (
            context.site(),
            &context.resources()[usize::from(resource)].device,
        );
        let gpu = site.gpu(self.index, gpu);
        gpu.map_or(PathClass::Unknown, |gpu| site.distance_to(gpu, nic))
    }

    /// Registers part of an allocation: by dma-buf, or else by address, for peer-memory drivers.
    ///
    /// # Safety
    /// Until the result is dropped, the device and peers may touch the range as `access` allows.
    pub(super) unsafe fn register(
        &self,
        context: &Context,
        (extent, resource, access): (Extent, u16, Access),
        range: Range<usize>,
    ) -> Result<Registration> {
        let target = &context.resources()[usize::from(resource)];
        let register = |dmabuf, dmabuf_offset| {
            let region = Region {
                address: range.start,
                length: range.len(),
                access,
                kind: extent.kind,
                dmabuf,
                dmabuf_offset,
            };
            // SAFETY: the caller's promise.
            unsafe { Registration::new(&target.transport, &target.device, &region) }
        };
        let skip = (range.start - extent.base) as u64;
        let refused = |cause: driver::Error| {
            let action = format!("cannot register GPU memory with {}", target.device.name);
            Error::from_plugin(action, &cause)
        };
        self.module
            .open_dmabuf(&extent)
            .and_then(|(file, offset)| register(file.as_raw_fd(), offset + skip))
            .or_else(|_| register(-1, 0))
            .map_err(refused)
    }
}

impl Staged {
    pub fn gpu(&self, context: &Context) -> Option<crate::lanes::Gpu> {
        context.site().gpu(self.vendor.index, self.extent.device)
    }

    /// The registration of the buffer's whole allocation with a device, if that should move it.
    #[cold]
    pub fn registration(
        &self,
        context: &Context,
        resource: u16,
        access: Access,
    ) -> Result<Arc<Registration>> {
        let (vendor, extent) = (&self.vendor, self.extent);
        let unfit = |why| Err(Error::new(ErrorKind::Unsupported, why));
        if !self.is_shareable() || !vendor.is_within_reach(context, resource, &extent) {
            return unfit("the device cannot reach this GPU memory, or is too far from it");
        }
        if self.length > vendor.direct.limit {
            return unfit("the GPU buffer is longer than `gpu.direct_limit`");
        }
        let key = (extent, resource, access);
        let mut entries = lock(&vendor.direct.entries);
        if let Some(index) = entries.iter().rposition(|entry| entry.key == key) {
            entries[index..].rotate_left(1);
            return entries[entries.len() - 1].registration.clone();
        }
        let whole = extent.base..extent.base + extent.length;
        entries.retain(|Entry { key: (old, ..), .. }| {
            *old == extent || old.base >= whole.end || whole.start >= old.base + old.length
        });
        // SAFETY: a registration holds its pages, and its key is given only for transfers within it.
        let registration = unsafe { vendor.register(context, key, whole) }.map(Arc::new);
        entries.push(Entry {
            key,
            registration: registration.clone(),
        });
        let mut bytes: usize = entries.iter().map(|entry| entry.key.0.length).sum();
        while entries.len() > MOST_KEPT.0 || (bytes > MOST_KEPT.1 && entries.len() > 1) {
            bytes -= entries.remove(0).key.0.length;
        }
        registration
    }
}
