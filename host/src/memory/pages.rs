//! Private pages, for when no module can allocate memory to share.

use crate::{Error, Result};
use polyrail_plugin_api::ensure_room;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use std::ptr::{NonNull, null_mut};

#[derive(Debug)]
pub(crate) struct Pages {
    pub address: usize,
    length: usize,
}

impl Pages {
    /// # Safety
    /// The pages replace whatever is mapped at `address`, which nothing may be using.
    pub unsafe fn new(address: Option<NonNull<u8>>, length: usize) -> Result<Self> {
        let flags = if address.is_some() {
            MapFlags::PRIVATE | MapFlags::FIXED
        } else {
            MapFlags::PRIVATE
        };
        let action = || format!("cannot allocate {length} bytes");
        let wanted = address.map_or(null_mut(), |address| address.as_ptr().cast());
        // SAFETY: the caller's promise; without an address the kernel picks unused space.
        let start =
            unsafe { mmap_anonymous(wanted, length, ProtFlags::READ | ProtFlags::WRITE, flags) }
                .map_err(|error| Error::system(&action(), error))?;
        // SAFETY: the range was just mapped. A kernel without huge pages refuses, which is fine.
        let _ = unsafe { madvise(start, length, Advice::LinuxHugepage) };
        let pages = Self {
            address: start as usize,
            length,
        };
        // They may have taken the last of `ulimit -v`, which the next small allocation would die of.
        ensure_room(0)
            .map(|()| pages)
            .map_err(|error| Error::from_plugin(action(), &error))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own mapping.
        let _ = unsafe { munmap(self.address as *mut _, self.length) };
    }
}
