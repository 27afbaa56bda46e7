//! Registering GPU memory with a NIC, which then moves it with no copy through host memory.

use super::registered::Found;
use super::{Staged, Vendor};
use crate::{Context, Error, ErrorKind, Result};
use polyrail_loader::abi::{Access, Capabilities, Extent, MemoryKind, OneSidedFlags, Region};
use polyrail_loader::driver::{self, Registration};
use polyrail_topology::PathClass;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// Where a NIC cannot take a whole allocation, it is given the blocks of this size that hold a buffer.
const BLOCK: usize = 2 << 20;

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
            && self.direct_limit > 0
            && target.transport.has_registration()
            && !(target.device.capabilities).contains(Capabilities::HOST_MEMORY_ONLY)
            && self.distance(context, extent.device, resource) <= context.tuning().gpu_distance
    }

    /// Warns if peers' puts and gets of an allocation are staged only because every NIC is too far.
    pub(super) fn warn_if_far(&self, context: &Context, extent: &Extent) {
        let takes_it = |resource: &u16| {
            let flags = context.resources()[usize::from(*resource)]
                .device
                .one_sided
                .flags;
            flags.contains(OneSidedFlags::DEVICE_MEMORY) || flags.contains(OneSidedFlags::DMABUF)
        };
        let nics = (0..context.resources().len() as u16).filter(takes_it);
        let nearest = nics
            .map(|it| self.distance(context, extent.device, it))
            .min();
        if let Some(class) = nearest.filter(|&class| class > context.tuning().gpu_distance)
            && extent.kind == MemoryKind::DEVICE
            && self.direct_limit > 0
        {
            let gpu = extent.device;
            let cause =
                format!("the shortest path to GPU {gpu} is {class}, beyond `gpu.direct_within`");
            self.warn_of_staging("no NIC can move it", cause);
        }
    }

    fn distance(&self, context: &Context, gpu: u32, resource: u16) -> PathClass {
        let (site, nic) = (
            context.site(),
            &context.resources()[usize::from(resource)].device,
        );
        let gpu = site.gpu(self.index, gpu);
        gpu.map_or(PathClass::Unknown, |gpu| site.distance_to(gpu, nic))
    }

    /// Registers bytes that start in an allocation: by dma-buf, or else by address, for
    /// peer-memory drivers.
    ///
    /// # Safety
    /// Until the result is dropped, the device and peers may touch the range as `access` allows.
    pub(super) unsafe fn register(
        &self,
        context: &Context,
        (first, resource, access): (&Extent, u16, Access),
        range: Range<usize>,
    ) -> Result<Registration> {
        let target = &context.resources()[usize::from(resource)];
        let register = |dmabuf, dmabuf_offset| {
            let region = Region {
                address: range.start,
                length: range.len(),
                access,
                kind: first.kind,
                dmabuf,
                dmabuf_offset,
            };
            // SAFETY: the caller's promise.
            unsafe { Registration::new(&target.transport, &target.device, &region) }
        };
        let by_dmabuf = self.module.open_dmabuf_range(first, range.clone());
        let by_dmabuf = by_dmabuf.and_then(|(file, offset)| register(file.as_raw_fd(), offset));
        by_dmabuf.or_else(|without: driver::Error| {
            register(-1, 0).map_err(|cause| {
                let name = &target.device.name;
                let action =
                    format!("{name} takes it neither by dma-buf ({without}) nor by address");
                Error::from_plugin(action, &cause)
            })
        })
    }
}

impl Staged {
    pub fn gpu(&self, context: &Context) -> Option<crate::select::Gpu> {
        context.site().gpu(self.vendor.index, self.extent.device)
    }

    /// Its addresses, if it is what a NIC should move: one range of one GPU's own memory.
    pub fn direct_range(&self) -> Option<Range<usize>> {
        let start = self.runs.first()?.span.data.addr();
        let mut runs = self.runs.iter();
        let is_whole = runs.all(|run| {
            run.span.data.addr() == start + run.start && run.extent.device == self.extent.device
        });
        (is_whole && self.is_shareable() && self.length <= self.vendor.direct_limit)
            .then_some(start..start + self.length)
    }

    /// A registration of the buffer with a device, if that should move it. It serves every access
    /// that a transfer needs and, as a rule, all of the buffer's allocations.
    #[cold]
    pub fn registration(&self, context: &Context, resource: u16) -> Result<Arc<Registration>> {
        let (vendor, unfit) = (&self.vendor, |why| Error::new(ErrorKind::Unsupported, why));
        let bytes = (self.direct_range())
            .filter(|_| vendor.is_within_reach(context, resource, &self.extent))
            .ok_or_else(|| unfit("the device should not move this GPU memory".to_owned()))?;
        let mut extents = Vec::from_iter(self.runs.iter().map(|run| run.extent));
        extents.dedup();
        let last = extents[extents.len() - 1];
        let whole = self.extent.base..last.base + last.length;
        let part = (bytes.start / BLOCK * BLOCK).max(whole.start)
            ..bytes.end.next_multiple_of(BLOCK).min(whole.end);

        let register = |range: &Range<usize>| {
            let access = Access::LOCAL_WRITE | Access::REMOTE_READ;
            // SAFETY: a registration holds its pages, and its key is given only for transfers within it.
            unsafe { vendor.register(context, (&self.extent, resource, access), range.clone()) }
                .map(Arc::new)
        };
        let table = &mut *vendor.registered.lock();
        let is_new = match table.find(resource, &extents, &bytes) {
            Some(Found::Registration(registration)) => return Ok(registration),
            Some(Found::Refusal(error)) => return Err(error),
            Some(Found::OnlyInParts) => false,
            None => true,
        };
        table.displace(&extents);
        if is_new
            && part != whole
            && let Ok(registration) = register(&whole)
        {
            table.insert(
                resource,
                &extents,
                &whole,
                Found::Registration(registration.clone()),
            );
            return Ok(registration);
        }
        // A GPU shows NICs only so much of its memory at once, and idle registrations use that up.
        let outcome = register(&part).or_else(|error| match table.clear_idle() {
            true => register(&part),
            false => Err(error),
        });
        let mut keep = |range: &Range<usize>, found| table.insert(resource, &extents, range, found);
        if is_new && part != whole {
            keep(&whole, Found::OnlyInParts);
        }
        let outcome = outcome.map_err(|cause| {
            vendor.warn_of_staging("it cannot be registered", &cause);
            unfit(cause.to_string())
        });
        keep(
            &part,
            outcome
                .clone()
                .map_or_else(Found::Refusal, Found::Registration),
        );
        outcome
    }
}
