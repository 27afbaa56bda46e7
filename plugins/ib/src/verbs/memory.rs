//! Registered memory: regions, and the limit on them.

use super::{Domain, Raw, newer};
use ibverbs_sys::*;
use polyrail_plugin_api::optional::{Access, Region};
use polyrail_plugin_api::{Error, Result, Status};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use std::{io, sync::Arc};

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
                file => {
                    newer::register_dmabuf(protection, offset, length, address, file, flags as _)
                }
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
        let tried = unsafe { newer::register_dmabuf(domain.protection.get(), 0, page, 0, -1, 0) };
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
