//! The plugin's own registered memory.

use super::{Domain, MemoryRegion, Raw, Remote};
use ibverbs_sys::ibv_sge;
use polyrail_plugin_api::optional::{Access, MemoryKind, Region};
use polyrail_plugin_api::{Context, LogLevel, Result, log};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ops::{Range, RangeInclusive};
use std::{ptr::null_mut, sync::Arc};

const CACHE_LINE_PAIR: usize = 128;

struct Mapping {
    start: Raw<u8>,
    length: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no slice of it outlives its owner.
        let _ = unsafe { mm::munmap(self.start.get().cast(), self.length) };
    }
}

/// Zeroed pages with their registration.
struct Chunk {
    // Declared first, so that it is deregistered before it is unmapped.
    region: MemoryRegion,
    mapping: Mapping,
}

impl Chunk {
    fn new(domain: &Arc<Domain>, length: usize, access: Access) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, which nothing else refers to.
        let start =
            unsafe { mm::mmap_anonymous(null_mut(), length, protection, MapFlags::PRIVATE) };
        let start = Raw::new(start.context("cannot allocate buffers")?.cast::<u8>())?;
        let mapping = Mapping { start, length };
        // SAFETY: the mapping is ours. Without this, a fork copies the pinned pages.
        unsafe { mm::madvise(mapping.start.get().cast(), length, Advice::LinuxDontFork) }
            .context("cannot keep buffers from child processes")?;
        let region = Region {
            address: mapping.start.get() as usize,
            length,
            access,
            kind: MemoryKind::HOST,
            dmabuf: -1,
            dmabuf_offset: 0,
        };
        let region = MemoryRegion::new(domain, &region, false)?;
        Ok(Self { region, mapping })
    }
}

/// Registered buffers of one size, whose number can grow. Whoever posts one leaves it alone until
/// the device is done.
pub struct Buffers {
    /// Each buffer's first byte, and its key.
    slots: Vec<(Raw<u8>, u32)>,
    chunks: Vec<Chunk>,
    size: usize,
    most: usize,
    domain: Arc<Domain>,
}

impl Buffers {
    pub fn new(domain: &Arc<Domain>, count: RangeInclusive<usize>, size: usize) -> Result<Self> {
        let mut buffers = Self {
            slots: Vec::new(),
            chunks: Vec::new(),
            size: size.next_multiple_of(CACHE_LINE_PAIR),
            most: *count.end(),
            domain: domain.clone(),
        };
        buffers.add(*count.start())?;
        Ok(buffers)
    }

    fn add(&mut self, count: usize) -> Result<()> {
        let chunk = Chunk::new(&self.domain, count * self.size, Access::LOCAL_WRITE)?;
        for index in 0..count {
            let start = chunk.mapping.start.get().wrapping_add(index * self.size);
            self.slots.push((Raw::new(start)?, chunk.region.local_key));
        }
        self.chunks.push(chunk);
        Ok(())
    }

    /// Doubles their number as far as that is allowed, and gives the new ones. Once memory has been
    /// refused, the interface makes do with what it has.
    #[cold]
    pub fn grow(&mut self) -> Range<u32> {
        let before = self.count();
        if before < self.most
            && let Err(error) = self.add(before.min(self.most - before))
        {
            let text = format!("an ib interface stays at {before} buffers: {error}");
            log(LogLevel::INFO, text);
            self.most = before;
        }
        before as u32..self.count() as u32
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// How many there may come to be.
    #[inline]
    pub fn most(&self) -> usize {
        self.most
    }

    pub fn pinned_bytes(&self) -> usize {
        self.count() * self.size
    }

    #[inline]
    pub fn bytes(&mut self, index: u32) -> &mut [u8] {
        // SAFETY: each slot is that long within its chunk, and `self` stays borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.slots[index as usize].0.get(), self.size) }
    }

    /// The first `length` bytes of a buffer, or all of it, for a work request.
    #[inline]
    pub fn piece(&self, index: u32, length: usize) -> ibv_sge {
        let (start, lkey) = &self.slots[index as usize];
        ibv_sge {
            addr: start.get() as u64,
            length: length.min(self.size) as u32,
            lkey: *lkey,
        }
    }
}

/// Zeros that any peer may read. A device acknowledges a write when it has the bytes, but answers a
/// read only when the earlier writes are in memory. So reading this tells that they have landed.
pub struct Beacon(Chunk);

impl Beacon {
    const LENGTH: usize = 8;

    pub fn new(domain: &Arc<Domain>) -> Result<Self> {
        Chunk::new(
            domain,
            Self::LENGTH,
            Access::LOCAL_WRITE | Access::REMOTE_READ,
        )
        .map(Self)
    }

    /// For peers to read.
    pub fn place(&self) -> Remote {
        Remote {
            address: self.0.mapping.start.get() as u64,
            key: self.0.region.remote_key,
        }
    }

    /// For this side to read a peer's into.
    pub fn piece(&self) -> ibv_sge {
        ibv_sge {
            addr: self.place().address,
            length: Self::LENGTH as u32,
            lkey: self.0.region.local_key,
        }
    }
}
