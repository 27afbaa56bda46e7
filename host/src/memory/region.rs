//! The owner's side of remote access: every message from a peer is checked here.

use super::pages::Pages;
use super::{Atomic, Buffer, MemoryType, Permissions, Span, shared};
use crate::hint::{require, unlikely, usually};
use crate::memory::device::{Fill, Resident};
use crate::wire::Refusal;
use crate::{Error, ErrorKind};
use polyrail_loader::driver::{Allocation, DeviceLease};
use std::sync::{Arc, PoisonError, RwLock};

/// A context's regions by id.
pub(crate) type Regions = dashmap::DashMap<u64, Arc<Region>>;

/// What keeps a region's bytes in place.
#[derive(Debug)]
pub(crate) enum Backing {
    Shared(Allocation),
    Private(#[expect(dead_code, reason = "held to be unmapped")] Pages),
    /// A buffer that the user gave away.
    Owned(#[expect(dead_code, reason = "held to be freed")] Vec<u8>),
    Gpu(#[expect(dead_code, reason = "held to be freed")] DeviceLease),
    /// The user's promise, which ends at release.
    Borrowed,
}

/// What an access does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Write,
    Atomic,
}

/// What a region's owner has granted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub address: u64,
    pub length: u64,
    pub permissions: Permissions,
}

impl Grant {
    /// The offset of an allowed access.
    #[inline(always)]
    pub fn check(&self, address: u64, length: u64, access: Use) -> Result<usize, Refusal> {
        let offset = address.wrapping_sub(self.address);
        if offset > self.length || length > self.length - offset {
            unlikely();
            return Err(Refusal::OutOfBounds);
        }
        let Permissions { read, write } = self.permissions;
        match access {
            Use::Read if read => Ok(offset as usize),
            Use::Write if write => Ok(offset as usize),
            Use::Atomic if address & (length - 1) != 0 => Err(Refusal::Misaligned),
            Use::Atomic if read && write => Ok(offset as usize),
            _ => {
                unlikely();
                Err(Refusal::Forbidden)
            }
        }
    }
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        let (kind, text) = match refusal {
            Refusal::Released => (
                ErrorKind::AccessDenied,
                "the memory was released, or its key is another peer's",
            ),
            Refusal::OutOfBounds => (
                ErrorKind::AccessDenied,
                "the access lies outside its region",
            ),
            Refusal::Forbidden => (
                ErrorKind::AccessDenied,
                "the memory's owner did not permit this kind of access",
            ),
            Refusal::Misaligned => (
                ErrorKind::AccessDenied,
                "an atomic's address must be a multiple of its size",
            ),
            Refusal::ByHandler(status) => return Error::refused(status),
            Refusal::OutOfMemory => (ErrorKind::Exhausted, "the peer is out of memory"),
            Refusal::Abandoned => (ErrorKind::Cancelled, "the peer gave the transfer up"),
            Refusal::GpuFailed => (
                ErrorKind::System,
                "a copy failed on the peer's GPU, whose driver told the peer why",
            ),
        };
        Error::new(kind, text)
    }
}

/// No request of the owner's can carry the driver's message, so the log does.
pub(crate) fn gpu_failed(error: Error) -> Refusal {
    polyrail_log::warn!("a peer's access to GPU memory failed: {error}");
    Refusal::GpuFailed
}

/// Memory that peers may access.
#[derive(Debug)]
pub(crate) struct Region {
    pub grant: Grant,
    /// Its allocation, if that is a GPU's.
    pub resident: Option<Resident>,
    /// Held for reading during each access, so that release waits for other threads' workers.
    backing: RwLock<Option<Arc<Backing>>>,
}

impl Region {
    /// # Safety
    /// The granted bytes must be valid for what is permitted: while `backing` lives or, if it is
    /// borrowed, until `release` and the end of any get then under way.
    pub(super) unsafe fn new(
        grant: Grant,
        backing: Arc<Backing>,
        resident: Option<Resident>,
    ) -> Self {
        Self {
            grant,
            resident,
            backing: RwLock::new(Some(backing)),
        }
    }

    pub(super) fn release(&self) {
        self.backing
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
    }

    pub fn is_released(&self) -> bool {
        self.backing
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .is_none()
    }

    #[inline(always)]
    fn access<R>(
        &self,
        address: u64,
        length: u64,
        kind: Use,
        run: impl FnOnce(Span, &Arc<Backing>) -> R,
    ) -> Result<R, Refusal> {
        let backing = self.backing.read().unwrap_or_else(PoisonError::into_inner);
        let backing = backing.as_ref().ok_or(Refusal::Released)?;
        self.grant.check(address, length, kind)?;
        Ok(run(
            Span {
                data: address as *mut u8,
                length: length as usize,
            },
            backing,
        ))
    }

    #[inline(always)]
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Refusal> {
        self.access(
            address,
            bytes.len() as u64,
            Use::Write,
            #[inline(always)]
            |span, _| {
                // SAFETY: the span was checked against the grant, and release waits for this call.
                unsafe {
                    match &self.resident {
                        Some(resident) => resident.write(span.data, bytes).map_err(gpu_failed),
                        None => {
                            shared::copy(bytes.as_ptr(), span.data, span.length);
                            Ok(())
                        }
                    }
                }
            },
        )?
    }

    /// Copies bytes of a region in host memory.
    #[inline(always)]
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Refusal> {
        assert!(self.resident.is_none());
        self.access(
            address,
            bytes.len() as u64,
            Use::Read,
            #[inline(always)]
            |span, _| {
                // SAFETY: the span was checked against the grant, and release waits for this call.
                unsafe { shared::copy(span.data, bytes.as_mut_ptr(), span.length) }
            },
        )
    }

    /// Lets `send` read bytes of a region in host memory, if that is allowed.
    #[inline(always)]
    pub fn lend(
        &self,
        address: u64,
        length: u64,
        send: impl FnOnce(Span) -> Option<()>,
    ) -> Option<()> {
        require!(self.resident.is_none());
        usually!(
            self.access(
                address,
                length,
                Use::Read,
                #[inline(always)]
                |span, _| send(span)
            )
            .ok()
        )
    }

    /// Fills bytes on a GPU from local peers' GPU memory. Each gives `false` if that cannot be done.
    pub fn fill<'a>(
        &self,
        host: u64,
        fills: impl Iterator<Item = &'a Fill> + Clone,
    ) -> Vec<Result<bool, Refusal>> {
        let backing = self.backing.read().unwrap_or_else(PoisonError::into_inner);
        let check = |fill: &Fill| {
            backing.as_ref().ok_or(Refusal::Released)?;
            self.grant.check(fill.address, fill.length, Use::Write)
        };
        let allowed = fills.clone().filter(|fill| check(fill).is_ok());
        let spans = allowed.map(|it| (Span::new(it.address as _, it.length as usize), &it.source));
        // SAFETY: the spans were checked against the grant, and release waits for this call.
        let filled = (self.resident.as_ref()).map(|it| unsafe { it.fill(host, spans) });
        let mut filled = filled.into_iter().flatten();
        let mut next = || filled.next().unwrap_or(Ok(false)).map_err(gpu_failed);
        fills.map(|fill| check(fill).and_then(|_| next())).collect()
    }

    pub fn memory_type(&self) -> MemoryType {
        (self.resident.as_ref()).map_or(MemoryType::Host, Resident::memory_type)
    }

    #[inline(always)]
    pub fn atomic(&self, address: u64, atomic: Atomic) -> Result<u64, Refusal> {
        self.access(
            address,
            atomic.width.into(),
            Use::Atomic,
            // SAFETY: the word was checked against the grant and for alignment, and release waits.
            #[inline(always)]
            |span, _| unsafe {
                match &self.resident {
                    Some(resident) => resident.atomic(span.data, atomic).map_err(gpu_failed),
                    None => Ok(atomic.apply(span.data)),
                }
            },
        )?
    }

    /// Where a plugin may write over several calls, unless a release could free it meanwhile.
    pub fn place(&self, address: u64, length: usize) -> Option<(Span, Arc<Backing>)> {
        let found = self.access(address, length as u64, Use::Write, |span, backing| {
            (span, backing.clone())
        });
        found.ok().filter(|(_, backing)| {
            !matches!(**backing, Backing::Borrowed) && self.resident.is_none()
        })
    }

    /// The bytes that a get asks for, valid while the backing is kept.
    pub fn source(&self, address: u64, length: u64) -> Result<(Buffer, Arc<Backing>), Refusal> {
        self.access(address, length, Use::Read, |span, backing| {
            // SAFETY: the span was checked against the grant, and the promise made to `new`.
            (
                unsafe { Buffer::new(span.data, span.length) }.of_type(self.memory_type()),
                backing.clone(),
            )
        })
    }
}
