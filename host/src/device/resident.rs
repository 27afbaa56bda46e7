//! A region in GPU memory. Each access is a copy that ends in the call, so that accesses keep their
//! order and none outlives the region's release.

use super::{Staged, Vendor, lock};
use crate::memory::{Atomic, Buffer, MemoryType, Span};
use crate::wire::Share;
use crate::{Context, Result};
use polyrail_loader::abi::{Access, Extent};
use polyrail_loader::driver::Registration;
use std::sync::Arc;

/// The allocation that a region lies in.
#[derive(Clone, Debug)]
pub(crate) struct Resident {
    vendor: Arc<Vendor>,
    extent: Extent,
}

impl Resident {
    /// `None` for host memory.
    pub fn find(context: &Context, address: usize) -> Result<Option<Self>> {
        let found = context.locate(address, MemoryType::Unknown)?;
        Ok(found.map(|(vendor, extent)| Self {
            vendor: vendor.clone(),
            extent,
        }))
    }

    pub fn memory_type(&self) -> MemoryType {
        self.vendor.memory_type(&self.extent)
    }

    /// What a key says of a region. Only a `readable` one's lets peers map the allocation.
    pub fn share(&self, host: u64, address: usize, readable: bool) -> Share {
        self.vendor.share(host, &self.extent, address, readable)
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
    ) -> Vec<(u16, Registration)> {
        let near = (0..context.resources().len() as u16).filter(|&resource| {
            length > 0 && self.vendor.is_within_reach(context, resource, &self.extent)
        });
        let register = |resource| {
            let key = (self.extent, resource, access);
            // SAFETY: the caller's promise.
            unsafe {
                self.vendor
                    .register(context, key, address..address + length)
            }
            .inspect_err(|error| polyrail_log::info!("peers will use messages: {error}"))
            .ok()
            .map(|registration| (resource, registration))
        };
        near.filter_map(register).collect()
    }

    /// Runs copies on some of the region's bytes, and waits for them.
    ///
    /// # Safety
    /// The span must lie in the region, and be valid during the call.
    unsafe fn with<R>(&self, span: Span, copy: impl FnOnce(&Staged) -> R) -> Result<R> {
        // SAFETY: the caller's promise.
        let buffer = unsafe { Buffer::new(span.data, span.length) };
        let (copier, found) = (self.vendor.copier.clone(), [(0, self.extent)]);
        let staged = Staged::new(&self.vendor, copier, self.extent, &buffer, &found);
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

    /// Fills a span from a local peer's GPU memory; `false` if that cannot be mapped.
    ///
    /// # Safety
    /// The span must lie in the region, and be valid during the call.
    pub unsafe fn fill(&self, span: Span, host: u64, source: &Share) -> Result<bool> {
        let fill = |staged: &Staged| {
            let mapped = staged.map(host, source, 0, span.length);
            mapped.map(|mapped| staged.fill_from(mapped)).is_some()
        };
        // SAFETY: the caller's promise.
        unsafe { self.with(span, fill) }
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
