//! The buffers that packets are sent from and received into.

use super::{Domain, Endpoint, Local, MemoryRegion, Place, sys};
use polyrail_plugin_api::{Context, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The pool grows by about this many bytes at a time.
const GROWTH: usize = 256 << 10;
const CACHE_LINE: usize = 64;

/// The start and end of every pool's mappings.
static POOLED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

fn pooled() -> MutexGuard<'static, BTreeMap<usize, usize>> {
    POOLED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn is_pooled(start: usize, length: usize) -> bool {
    let end = pooled().range(..=start).next_back().map(|(_, &end)| end);
    end.is_some_and(|end| start.saturating_add(length) <= end)
}

/// Whole pages, so that registering them pins nothing else.
struct Pages(NonNull<u8>, usize);

// SAFETY: it gives no access to the memory, and only unmaps it.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        pooled().remove(&self.0.addr().get());
        // SAFETY: every buffer in the mapping is gone.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), self.1) };
    }
}

/// Room for one packet, which no other value refers to.
pub struct Buffer {
    data: NonNull<u8>,
    capacity: u32,
    length: u32,
    local: Local,
    _pages: Arc<Pages>,
}

// SAFETY: it owns its bytes.
unsafe impl Send for Buffer {}

impl Buffer {
    /// The bytes in use.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: they are mapped, and a device has them only while an endpoint owns the buffer.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.length as usize) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.data.as_ptr(), self.length as usize) }
    }

    #[inline]
    pub fn room(&self) -> usize {
        (self.capacity - self.length) as usize
    }

    /// Takes `more` bytes into use and gives them. There must be room.
    #[inline]
    pub fn extend(&mut self, more: usize) -> &mut [u8] {
        assert!(more <= self.room(), "the packet is too long");
        let before = self.length as usize;
        self.length += more as u32;
        &mut self.bytes_mut()[before..]
    }

    /// Sets how many bytes are in use, up to the capacity.
    #[inline]
    pub fn resize(&mut self, length: usize) {
        self.length = length.min(self.capacity as usize) as u32;
    }

    #[inline]
    pub(super) fn parts(&self) -> (*mut u8, usize, Local) {
        (self.data.as_ptr(), self.length as usize, self.local)
    }
}

/// Buffers of one size for one endpoint. It grows with the traffic, and never shrinks.
pub struct Pool {
    regions: Vec<MemoryRegion>,
    free: Vec<Buffer>,
    size: usize,
    made: usize,
    registers: bool,
    is_bound: bool,
}

impl Pool {
    /// They are registered if `registers`, or if the provider demands it.
    pub fn new(domain: &Domain, size: usize, registers: bool) -> Self {
        Self {
            regions: Vec::new(),
            free: Vec::new(),
            size,
            made: 0,
            registers: registers || domain.info.needs_local_regions(),
            is_bound: domain.info.has_mode(sys::FI_MR_ENDPOINT),
        }
    }

    /// An empty buffer.
    #[inline]
    pub fn take<T>(&mut self, domain: &mut Domain, endpoint: &Endpoint<T>) -> Result<Buffer> {
        loop {
            match self.free.pop() {
                Some(buffer) => return Ok(buffer),
                None => self.grow(domain, endpoint)?,
            }
        }
    }

    #[inline]
    pub fn give(&mut self, mut buffer: Buffer) {
        buffer.length = 0;
        self.free.push(buffer);
    }

    /// The size of all the buffers that are taken.
    #[inline]
    pub fn bytes_out(&self) -> usize {
        (self.made - self.free.len()) * self.size
    }

    /// To be called before the endpoint closes, which it cannot while regions are bound to it.
    pub fn unbind(&mut self) {
        if self.is_bound {
            self.regions.clear();
        }
    }

    #[cold]
    fn grow<T>(&mut self, domain: &mut Domain, endpoint: &Endpoint<T>) -> Result<()> {
        // With a pitch of a power of two, all packets' headers would compete for one cache set.
        let pitch = self.size.next_multiple_of(CACHE_LINE) | CACHE_LINE;
        let count = GROWTH.div_ceil(pitch);
        let length = (count * pitch).next_multiple_of(rustix::param::page_size());
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: it is a new mapping.
        let start =
            unsafe { mmap_anonymous(std::ptr::null_mut(), length, rights, MapFlags::PRIVATE) };
        let start = start.context("cannot allocate buffers")?.cast::<u8>();
        let pages = Arc::new(Pages(NonNull::new(start).expect("a mapping"), length));
        pooled().insert(start.addr(), start.addr() + length);
        let mut local = Local::default();
        if self.registers {
            let place = Place::on_host(start.expose_provenance(), length);
            let region = domain.register_with(endpoint, place, sys::FI_SEND | sys::FI_RECV)?;
            local = region.local();
            self.regions.push(region);
        }
        self.free.extend((0..count).rev().map(|index| Buffer {
            // SAFETY: it is within the mapping.
            data: unsafe { pages.0.add(index * pitch) },
            capacity: self.size as u32,
            length: 0,
            local,
            _pages: pages.clone(),
        }));
        self.made += count;
        Ok(())
    }
}
