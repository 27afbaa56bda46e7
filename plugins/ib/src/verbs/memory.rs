//! Registered memory: the user's, and the plugin's own buffers.

use super::{Domain, Raw};
use ibverbs_sys::*;
use polyrail_plugin_api::optional::{Access, Region};
use polyrail_plugin_api::{Context, Error, Result, Status};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::{io, ptr::null_mut, sync::Arc};

const CACHE_LINE_PAIR: usize = 128;
const MEMLOCK_FIX: &str = "raise it with `ulimit -l unlimited`, memlock in \
    /etc/security/limits.conf, or LimitMEMLOCK=infinity for a service";

pub struct MemoryRegion {
    raw: Raw<ibv_mr>,
    _domain: Arc<Domain>,
    pub local_key: u32,
    pub remote_key: u32,
}

impl MemoryRegion {
    /// Registers memory that the host has lent for this use.
    pub fn new(domain: &Arc<Domain>, region: &Region, relaxed: bool) -> Result<Self> {
        use ibv_access_flags as Flags;
        // Verbs allow remote changes only together with local ones.
        let local = Flags::IBV_ACCESS_LOCAL_WRITE;
        let meanings = [
            (Access::LOCAL_WRITE, local),
            (Access::REMOTE_READ, Flags::IBV_ACCESS_REMOTE_READ),
            (Access::REMOTE_WRITE, Flags::IBV_ACCESS_REMOTE_WRITE | local),
            (
                Access::REMOTE_ATOMIC,
                Flags::IBV_ACCESS_REMOTE_ATOMIC | local,
            ),
        ];
        let mut flags = 0;
        for (access, meaning) in meanings {
            if region.access.contains(access) {
                flags |= meaning.0;
            }
        }
        if domain.limits.atomic_cap == IBV_ATOMIC_NONE {
            flags &= !Flags::IBV_ACCESS_REMOTE_ATOMIC.0;
        }
        if relaxed {
            // A kernel or device without it ignores this flag.
            flags |= Flags::IBV_ACCESS_RELAXED_ORDERING.0;
        }
        let (protection, length) = (domain.protection.get(), region.length);
        let (address, offset) = (region.address as u64, region.dmabuf_offset);
        // SAFETY: the domain is live, and the kernel checks the range and the descriptor.
        let raw = Raw::new(unsafe {
            match region.dmabuf {
                ..0 => ibv_reg_mr_iova2(protection, address as _, length, address, flags),
                file => ibv_reg_dmabuf_mr(protection, offset, length, address, file, flags as _),
            }
        })
        .map_err(|error| refusal(domain, length, error))?;
        // SAFETY: the region was just made.
        let ibv_mr { lkey, rkey, .. } = unsafe { *raw.get() };
        Ok(Self {
            raw,
            _domain: domain.clone(),
            local_key: lkey,
            remote_key: rkey,
        })
    }

    /// Whether the device registers dma-bufs: only then does it get as far as the bad descriptor.
    pub fn takes_dmabuf(domain: &Domain) -> bool {
        let page = rustix::param::page_size();
        // SAFETY: the domain is live, and the call fails as there is no such descriptor.
        let tried = unsafe { ibv_reg_dmabuf_mr(domain.protection.get(), 0, page, 0, -1, 0) };
        Raw::new(tried).is_err_and(|error| error.raw_os_error() == Some(libc::EBADF))
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is live. A work request that still names it fails harmlessly.
        unsafe { ibv_dereg_mr(self.raw.get()) };
    }
}

/// The most bytes that this process may pin, if there is a limit.
fn memlock_limit() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

/// Fails if the limit on locked memory has no room for one interface's buffers.
pub fn check_memlock(needed: usize) -> Result<()> {
    match memlock_limit() {
        Some(limit) if limit < needed as u64 => Err(Error::unavailable(format!(
            "the limit on locked memory is {} KiB and an interface needs {} KiB; {MEMLOCK_FIX}",
            limit / 1024,
            needed.div_ceil(1024)
        ))),
        _ => Ok(()),
    }
}

fn refusal(domain: &Domain, length: usize, error: io::Error) -> Error {
    let action = format!("cannot register {length} bytes with {}", domain.name);
    let (status, cause) = match (error.raw_os_error(), memlock_limit()) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
            let limit = format!("the limit on locked memory is {} KiB", limit / 1024);
            (Status::EXHAUSTED, format!("{limit}; {MEMLOCK_FIX}"))
        }
        (Some(libc::EFAULT), _) => (
            Status::INVALID,
            "the memory is not mapped for that access, or cannot be pinned".into(),
        ),
        _ => (Status::FAILED, error.to_string()),
    };
    Error::new(status, format!("{action}: {cause}"))
}

/// Registered buffers of one size. Whoever posts one leaves it alone until the device is done.
pub struct Buffers {
    // Declared first, so that it is deregistered before it is unmapped.
    region: MemoryRegion,
    mapping: Mapping,
    size: usize,
    pub count: usize,
}

struct Mapping {
    start: Raw<u8>,
    length: usize,
}

impl Buffers {
    pub fn new(domain: &Arc<Domain>, count: usize, size: usize) -> Result<Self> {
        let size = size.next_multiple_of(CACHE_LINE_PAIR);
        let (length, access) = (count * size, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping, which nothing else refers to.
        let start = unsafe { mm::mmap_anonymous(null_mut(), length, access, MapFlags::PRIVATE) };
        let start = Raw::new(start.context("cannot allocate buffers")?.cast::<u8>())?;
        let mapping = Mapping { start, length };
        // SAFETY: the mapping is ours. Without this, a fork copies the pinned pages.
        unsafe { mm::madvise(mapping.start.get().cast(), length, Advice::LinuxDontFork) }
            .context("cannot keep buffers from child processes")?;
        let region = Region {
            address: mapping.start.get() as usize,
            length,
            access: Access::LOCAL_WRITE,
            kind: polyrail_plugin_api::optional::MemoryKind::HOST,
            dmabuf: -1,
            dmabuf_offset: 0,
        };
        Ok(Self {
            region: MemoryRegion::new(domain, &region, false)?,
            mapping,
            size,
            count,
        })
    }

    #[inline]
    pub fn bytes(&mut self, index: u32) -> &mut [u8] {
        // SAFETY: `start` checks the index, and `self` stays borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.start(index), self.size) }
    }

    /// The first `length` bytes of a buffer, or all of it, for a work request.
    #[inline]
    pub fn piece(&self, index: u32, length: usize) -> ibv_sge {
        ibv_sge {
            addr: self.start(index) as u64,
            length: length.min(self.size) as u32,
            lkey: self.region.local_key,
        }
    }

    #[inline]
    fn start(&self, index: u32) -> *mut u8 {
        assert!((index as usize) < self.count);
        (self.mapping.start.get()).wrapping_add(index as usize * self.size)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no slice of it outlives its `Buffers`.
        let _ = unsafe { mm::munmap(self.start.get().cast(), self.length) };
    }
}
