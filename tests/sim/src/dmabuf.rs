//! Reaching GPU memory as a NIC would. The doubles of the GPU drivers give a file for a dma-buf,
//! which lists the runs of other files that hold the memory.

use polyrail_plugin_api::optional::Region;
use polyrail_plugin_api::{Context, Error, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use std::os::fd::BorrowedFd;

const MARK: [u8; 8] = *b"gpu runs";

pub(crate) struct Mapping {
    address: usize,
    length: usize,
    offset: usize,
}

fn read<const N: usize>(file: BorrowedFd, offset: usize) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::pread(file, &mut bytes, offset as u64).context("cannot read a dma-buf")?;
    Ok(bytes)
}

impl Mapping {
    pub fn new(region: &Region) -> Result<Self> {
        // SAFETY: the host keeps the descriptor open during the call.
        let list = unsafe { BorrowedFd::borrow_raw(region.dmabuf) };
        let offset = region.dmabuf_offset as usize;
        let length = offset + region.length;
        if read(list, 0)? != MARK {
            return Err(Error::invalid("the dma-buf is not a double's"));
        }
        let (nowhere, flags) = (
            std::ptr::null_mut(),
            MapFlags::PRIVATE | MapFlags::NORESERVE,
        );
        // SAFETY: nothing is replaced.
        let address = unsafe { mmap_anonymous(nowhere, length, ProtFlags::empty(), flags) };
        let mapping = Self {
            address: address.context("cannot reserve addresses")? as usize,
            length,
            offset,
        };
        let (mut done, mut place) = (0, MARK.len());
        while done < length {
            let word = |index: usize| read(list, place + 8 * index).map(u64::from_ne_bytes);
            let (file, skip, run) = (word(0)?, word(1)?, (word(2)? as usize).min(length - done));
            let (access, flags) = (
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED | MapFlags::FIXED,
            );
            // SAFETY: the double keeps the file while its memory lives, and the addresses are reserved.
            let mapped = unsafe {
                let file = BorrowedFd::borrow_raw(file as i32);
                mmap(
                    (mapping.address + done) as _,
                    run,
                    access,
                    flags,
                    file,
                    skip,
                )
            };
            mapped.context("cannot map a dma-buf")?;
            (done, place) = (done + run, place + 24);
        }
        Ok(mapping)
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
