//! Reaching GPU memory as a NIC would. The doubles of the GPU drivers give a file for a dma-buf.

use polyrail_plugin_api::optional::Region;
use polyrail_plugin_api::{Context, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::os::fd::BorrowedFd;

pub(crate) struct Mapping {
    address: usize,
    length: usize,
    offset: usize,
}

impl Mapping {
    pub fn new(region: &Region) -> Result<Self> {
        let offset = region.dmabuf_offset as usize;
        let (length, access) = (offset + region.length, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the host keeps the descriptor open during the call, and nothing is replaced.
        let address = unsafe {
            let file = BorrowedFd::borrow_raw(region.dmabuf);
            mmap(
                std::ptr::null_mut(),
                length,
                access,
                MapFlags::SHARED,
                file,
                0,
            )
        };
        Ok(Self {
            address: address.context("cannot map a dma-buf")? as usize,
            length,
            offset,
        })
    }

    /// The region's first byte.
    pub fn start(&self) -> usize {
        self.address + self.offset
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own mapping.
        let _ = unsafe { munmap(self.address as *mut _, self.length) };
    }
}
