//! A region in GPU memory. Each access is a copy that ends in the call, so that accesses keep their
//! order and none outlives the region's release.

use super::staged::Run;
use super::{Staged, Vendor, lock};
use crate::memory::{Atomic, Buffer, MemoryType, Span};
use crate::wire::Share;
use crate::{Context, Result};
use polyrail_loader::abi::{Access, Extent};
use polyrail_loader::driver::Registration;
use std::sync::Arc;

/// The allocations that a region lies in.
#[derive(Clone, Debug)]
pub(crate) struct Resident {
    vendor: Arc<Vendor>,
    /// By address. There is at least one.
    extents: Vec<Extent>,
}

impl Resident {
    /// `None` for host memory.
    pub fn find(context: &Context, address: usize, length: usize) -> Result<Option<Self>> {
        // SAFETY: its bytes are never touched.
        let buffer = unsafe { Buffer::new(address as _, length.max(1)) };
        Ok(context.runs_of(&buffer)?.map(|(vendor, runs)| Self {
            vendor: vendor.clone(),
            extents: runs.iter().map(|run| run.extent).collect(),
        }))
    }

    pub fn memory_type(&self) -> MemoryType {
        self.vendor.memory_type(&self.extents[0])
    }

    /// What a key says of a region. Handles are given with the leave for each get.
    pub fn mention(&self, host: u64) -> Share {
        self.vendor.mention(host)
    }

    /// Registers a region with each NIC that is near enough and takes it.
    ///
    /// # Safety
    /// The bytes must stay valid until the registrations are dropped.
    pub unsafe fn register(
        &self,
        context: &Context,
        (address, length): (usize, usize),
        access: Access,
    ) -> Vec<(u16, Arc<Registration>)> {
        if access != Access::LOCAL_WRITE {
            self.vendor.warn_if_far(context, &self.extents[0]);
        }
        let near = (0..context.resources().len() as u16).filter(|&resource| {
            length > 0
                && self
                    .vendor
                    .is_within_reach(context, resource, &self.extents[0])
        });
        let register = |resource| {
            let key = (&self.extents[0], resource, access);
            // SAFETY: the caller's promise.
            unsafe {
                self.vendor
                    .register(context, key, address..address + length)
            }
            .inspect_err(|error| {
                self.vendor
                    .warn_of_staging("it cannot be registered", error)
            })
            .ok()
            .map(Arc::new)
        };
        let mut made = Vec::new();
        for resource in near {
            let found = context.common_registration(resource, &made);
            made.extend(
                found
                    .or_else(|| register(resource))
                    .map(|it| (resource, it)),
            );
        }
        made
    }

    /// Some of the region's bytes.
    fn part(&self, span: Span) -> Staged {
        let (start, end) = (span.data.addr(), span.data.addr() + span.length);
        let first = self.extents.partition_point(|it| it.base <= start).max(1) - 1;
        let count = self.extents[first + 1..].partition_point(|it| it.base < end) + 1;
        let run = |(index, &extent): (usize, &Extent)| {
            let from = start.max(extent.base);
            let to = if index + 1 == count {
                end
            } else {
                extent.base + extent.length
            };
            let span = Span::new(span.data.with_addr(from), to - from);
            Run {
                start: from - start,
                span,
                extent,
            }
        };
        let runs = self.extents[first..][..count].iter().enumerate().map(run);
        Staged::new(&self.vendor, self.vendor.copier.clone(), runs.collect())
    }

    /// Runs copies on some of the region's bytes, and waits for them.
    ///
    /// # Safety
    /// The span must lie in the region, and be valid during the call.
    unsafe fn with<R>(&self, span: Span, copy: impl FnOnce(&Staged) -> R) -> Result<R> {
        let staged = self.part(span);
        let value = copy(&staged);
        staged.wait_until_at_most(0);
        staged.status().map(|()| value)
    }

    /// # Safety
    /// `source` must lie in the region for the length of `target`, and be valid during the call.
    pub unsafe fn read(&self, source: *mut u8, target: &mut [u8]) -> Result<()> {
        let span = Span::new(source, target.len());
        // SAFETY: the caller's promise, and the slice has the span's length.
        unsafe { self.with(span, |staged| staged.copy_to(target.as_mut_ptr())) }
    }

    /// # Safety
    /// `target` must lie in the region for the length of `bytes`, and be valid during the call.
    pub unsafe fn write(&self, target: *mut u8, bytes: &[u8]) -> Result<()> {
        let span = Span::new(target, bytes.len());
        // SAFETY: the caller's promise, and the slice has the span's length.
        unsafe { self.with(span, |staged| staged.copy_from(bytes.as_ptr())) }
    }

    /// Fills spans from local peers' GPU memory, all at once. Each gives `false` if its source
    /// cannot be mapped.
    ///
    /// # Safety
    /// The spans must lie in the region, and be valid during the call.
    pub unsafe fn fill<'a>(
        &self,
        host: u64,
        fills: impl Iterator<Item = (Span, &'a Share)>,
    ) -> Vec<Result<bool>> {
        let start = |(span, source): (Span, &Share)| {
            let staged = self.part(span);
            staged.fill_from(staged.map(host, source, span.length)?);
            Some(staged)
        };
        let end = |staged: Staged| {
            staged.wait_until_at_most(0);
            staged.status().map(|()| true)
        };
        let started = Vec::from_iter(fills.map(start));
        Vec::from_iter(started.into_iter().map(|it| it.map_or(Ok(false), end)))
    }

    /// Applies an atomic, and gives the word's earlier value. It is atomic with the others of this
    /// context, and not with the GPU's own.
    ///
    /// # Safety
    /// `word` must lie in the region for the atomic's width, and be valid during the call.
    pub unsafe fn atomic(&self, word: *mut u8, atomic: Atomic) -> Result<u64> {
        #[derive(Clone, Copy, PartialEq)]
        #[repr(align(8))]
        struct Aligned([u8; 8]);

        let (mut copy, width) = (Aligned([0; 8]), usize::from(atomic.width));
        let _alone = lock(&self.vendor.atomics);
        // SAFETY: the caller's promise, and the copy is aligned and wide enough.
        unsafe {
            self.read(word, &mut copy.0[..width])?;
            let before = copy;
            let earlier = atomic.apply(copy.0.as_mut_ptr());
            if copy != before {
                self.write(word, &copy.0[..width])?;
            }
            Ok(earlier)
        }
    }
}
