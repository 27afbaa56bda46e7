//! Zeroed, registered memory of the plugin's own.

use super::{Domain, Pinned, Place, Queue};
use polyrail_plugin_api::{Context, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::{ptr, sync::Arc};

/// The NIC works by whole pages, so these are shared with nothing else.
pub struct Pages {
    // Dropped first.
    pinned: Pinned,
    _mapping: Mapping,
}

struct Mapping(usize, usize);

/// The pointer to an address of this process.
#[inline]
pub fn pointer<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Pages {
    pub fn new(domain: &Arc<Domain>, length: usize, arrivals: Option<&Arc<Queue>>) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping replaces nothing.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), length, access, MapFlags::PRIVATE) };
        let start = start.context(format_args!("cannot map {length} bytes"))?;
        let mapping = Mapping(start.expose_provenance(), length);
        Ok(Self {
            pinned: Pinned::new(domain, (mapping.0 as u64, length as u64), true, arrivals)?,
            _mapping: mapping,
        })
    }

    pub fn start(&self) -> Place {
        self.pinned.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's, and no longer registered.
        let _ = unsafe { munmap(pointer(self.0 as u64), self.1) };
    }
}
