//! Memory that peers may access, as its owner holds it.

use super::census::Counted;
use super::pages::Pages;
use super::ranges::{Ranges, Reservation, Turn};
use super::region::Grant;
use super::{Atomic, Backing, MemoryType, Region, Use, shared};
use crate::context::random_id;
use crate::memory::device::Resident;
use crate::wire::{AtomicDomain, DeviceKey, KeyContents};
use crate::{Context, Error, Result};
use polyrail_loader::abi::{self, Access, MemoryKind};
use polyrail_loader::driver::{Allocation, Registration};
use polyrail_regcache::Keeper;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{fmt, sync::Arc};

/// What peers may do with memory. Atomics need both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions {
    pub(crate) read: bool,
    pub(crate) write: bool,
}

impl Permissions {
    /// Nothing: the memory serves only as a registered buffer.
    pub const NONE: Self = Self {
        read: false,
        write: false,
    };
    /// Get.
    pub const READ: Self = Self {
        read: true,
        write: false,
    };
    /// Put.
    pub const WRITE: Self = Self {
        read: false,
        write: true,
    };
    /// Get, put and atomics.
    pub const READ_WRITE: Self = Self {
        read: true,
        write: true,
    };
}

/// Memory that peers may access with its key, through any worker of its context.
///
/// Peers can write it at any time, so it offers copies and atomics, never slices. Dropping the last
/// clone revokes the key.
///
/// Its copies and atomics may come from any threads, and those that overlap take turns. They fail
/// on bytes that a request is writing through a [`Window`](crate::Window), and writes fail on bytes
/// that one is reading too.
#[derive(Clone)]
pub struct Memory(Arc<Inner>);

struct Inner {
    context: Context,
    key: KeyContents,
    region: Arc<Region>,
    ranges: Arc<Ranges>,
    /// Before `_backing`, so that devices let go of the pages before they are freed.
    registrations: Vec<(u16, Arc<Registration>)>,
    /// Who keeps the pages in place, if the cache has been told that they need no watching.
    keeper: Option<Keeper>,
    _backing: Arc<Backing>,
    _counted: Counted,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.context.regions().remove(&self.key.region);
        self.region.release();
        if let Some(keeper) = self.keeper {
            let start = self.key.address as usize;
            let bytes = start..start + self.key.length as usize;
            self.context.registrations().withdraw(bytes, keeper);
        }
        self.context.meter().count_region(self.key.length, false);
    }
}

impl Context {
    /// Allocates zeroed memory, in huge pages where the system has them.
    ///
    /// With [`Permissions::READ_WRITE`], peers on this machine access it directly.
    pub fn allocate(&self, length: usize, permissions: Permissions) -> Result<Memory> {
        // SAFETY: with no address, nothing is replaced.
        unsafe { self.allocate_anywhere_or_at(None, length, permissions) }
    }

    /// As [`allocate`](Self::allocate), at a page-aligned address.
    ///
    /// # Safety
    /// The memory replaces whatever is mapped there, which nothing may be using.
    pub unsafe fn allocate_at(
        &self,
        address: NonNull<u8>,
        length: usize,
        permissions: Permissions,
    ) -> Result<Memory> {
        if !address
            .addr()
            .get()
            .is_multiple_of(rustix::param::page_size())
        {
            return Err(Error::invalid(format!(
                "the fixed address {address:p} is not page-aligned"
            )));
        }
        // SAFETY: the caller's promise.
        unsafe { self.allocate_anywhere_or_at(Some(address), length, permissions) }
    }

    /// Opens a buffer to peers. It is freed with the last clone of the result.
    pub fn register(&self, mut buffer: Vec<u8>, permissions: Permissions) -> Result<Memory> {
        let (address, length) = (buffer.as_mut_ptr() as usize, buffer.len());
        // SAFETY: the backing owns the bytes.
        unsafe {
            Memory::new(
                self,
                address,
                length,
                permissions,
                Backing::Owned(buffer),
                "",
            )
        }
    }

    /// Opens memory that the caller keeps, on the host or a GPU, to peers.
    ///
    /// # Safety
    /// The bytes must stay readable, and writable if peers or local calls write them, until the
    /// last clone of the result is dropped and every get that a peer began before then has ended.
    pub unsafe fn register_raw(
        &self,
        data: *mut u8,
        length: usize,
        permissions: Permissions,
    ) -> Result<Memory> {
        // SAFETY: the caller's promise.
        unsafe {
            Memory::new(
                self,
                data as usize,
                length,
                permissions,
                Backing::Borrowed,
                "",
            )
        }
    }

    /// # Safety
    /// As for [`allocate_at`](Self::allocate_at).
    unsafe fn allocate_anywhere_or_at(
        &self,
        at: Option<NonNull<u8>>,
        length: usize,
        permissions: Permissions,
    ) -> Result<Memory> {
        let mapped = length.max(1);
        // A mapping cannot enforce narrower permissions.
        let sharers = self
            .resources()
            .iter()
            .filter(|resource| resource.transport.has_sharing());
        for resource in sharers.filter(|_| permissions == Permissions::READ_WRITE) {
            let name = resource.transport.name();
            // SAFETY: the caller's promise, and the backing keeps the bytes.
            unsafe {
                match Allocation::new(&resource.transport, at, mapped) {
                    Ok(shared) => {
                        return Memory::new(
                            self,
                            shared.address,
                            length,
                            permissions,
                            Backing::Shared(shared),
                            name,
                        );
                    }
                    Err(error) => polyrail_log::warn!(
                        "local peers will reach {length} bytes by messages: {name}: {error}"
                    ),
                }
            }
        }
        // SAFETY: as above.
        unsafe {
            let pages = Pages::new(at, mapped)?;
            Memory::new(
                self,
                pages.address,
                length,
                permissions,
                Backing::Private(pages),
                "",
            )
        }
    }
}

impl Memory {
    /// # Safety
    /// As for [`Region::new`].
    pub(crate) unsafe fn new(
        context: &Context,
        address: usize,
        length: usize,
        permissions: Permissions,
        backing: Backing,
        sharing_transport: &str,
    ) -> Result<Self> {
        let _counted = Counted::admit("cannot open more memory to peers")?;
        let resident = match backing {
            Backing::Borrowed if length > 0 => Resident::find(context, address, length)?,
            Backing::Gpu(_) => Resident::find(context, address, length)?,
            _ => None,
        };
        // SAFETY: the caller's promise; `Inner` drops the registrations first.
        let (registrations, atomics) = unsafe {
            match &resident {
                Some(resident) => (
                    resident.register(context, (address, length), device_access(permissions)),
                    AtomicDomain::Cpu,
                ),
                None => register_everywhere(context, address, length, permissions),
            }
        };
        let share = |resident: &Resident| resident.mention(context.host());
        let remote_key = |(resource, registration): &(u16, Arc<Registration>)| DeviceKey {
            resource: *resource,
            key: registration.remote_key.as_bytes().to_vec(),
        };
        let key = KeyContents {
            region: random_id()?,
            host: context.host(),
            address: address as u64,
            length: length as u64,
            readable: permissions.read,
            writable: permissions.write,
            atomics,
            sharing_transport: sharing_transport.to_owned(),
            sharing_key: if let Backing::Shared(shared) = &backing {
                shared.key.as_bytes().to_vec()
            } else {
                Vec::new()
            },
            devices: registrations.iter().map(remote_key).collect(),
            gpu: resident.as_ref().map(share),
        };
        let keeper = match backing {
            _ if resident.is_some() || registrations.is_empty() => None,
            // The cache keeps only registrations that can be written through.
            Backing::Borrowed if permissions == Permissions::READ => None,
            Backing::Borrowed => Some(Keeper::Program),
            _ => Some(Keeper::Library),
        };
        if let Some(keeper) = keeper {
            (context.registrations()).vouch(address..address + length, keeper);
        }
        let backing = Arc::new(backing);
        let grant = Grant {
            address: key.address,
            length: key.length,
            permissions,
        };
        // SAFETY: the caller's promise.
        let region = Arc::new(unsafe { Region::new(grant, backing.clone(), resident) });
        context.regions().insert(key.region, region.clone());
        context.meter().count_region(key.length, true);
        Ok(Self(Arc::new(Inner {
            context: context.clone(),
            key,
            region,
            ranges: Arc::default(),
            registrations,
            keeper,
            _backing: backing,
            _counted,
        })))
    }

    /// The bytes to give to a peer, for [`Worker::remote_key`](crate::Worker::remote_key).
    pub fn packed_key(&self) -> Vec<u8> {
        self.0.key.pack()
    }

    /// Where it lives.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.0.region.memory_type()
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.key.address as *mut u8
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.0.key.length as usize
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies out the bytes at `offset`.
    pub fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let source = self.locate(offset, target.len(), Use::Read)?;
        let _turn = self.turn(offset, target.len(), Use::Read)?;
        if let Some(resident) = &self.0.region.resident {
            // SAFETY: `locate` checked the range.
            return unsafe { resident.read(source, target) };
        }
        fence(Ordering::Acquire);
        // SAFETY: `locate` checked the range, and `target` is borrowed for the copy.
        unsafe { shared::copy(source, target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = self.locate(offset, bytes.len(), Use::Write)?;
        let _turn = self.turn(offset, bytes.len(), Use::Write)?;
        if let Some(resident) = &self.0.region.resident {
            // SAFETY: `locate` checked the range.
            return unsafe { resident.write(target, bytes) };
        }
        // SAFETY: `locate` checked the range, and `bytes` is borrowed for the copy.
        unsafe { shared::copy(bytes.as_ptr(), target, bytes.len()) };
        fence(Ordering::Release);
        Ok(())
    }

    /// Reads the aligned 64-bit word at `offset` in one piece.
    pub fn load(&self, offset: usize) -> Result<u64> {
        let word = self.locate(offset, 8, Use::Atomic)?;
        let _turn = self.turn(offset, 8, Use::Read)?;
        if let Some(resident) = &self.0.region.resident {
            // SAFETY: `locate` checked the range and its alignment.
            return unsafe { resident.atomic(word, Atomic::u64(super::AtomicOp::Or, 0)) };
        }
        // SAFETY: `locate` checked the range and its alignment.
        Ok(unsafe { AtomicU64::from_ptr(word.cast()) }.load(Ordering::Acquire))
    }

    /// Applies an atomic with this CPU, and gives the word's earlier value.
    pub fn atomic(&self, offset: usize, atomic: Atomic) -> Result<u64> {
        let word = self.locate(offset, atomic.width.into(), Use::Atomic)?;
        let _turn = self.turn(offset, atomic.width.into(), Use::Atomic)?;
        // SAFETY: `locate` checked the range and its alignment.
        unsafe {
            match &self.0.region.resident {
                Some(resident) => resident.atomic(word, atomic),
                None => Ok(atomic.apply(word)),
            }
        }
    }

    /// For a range that [`locate`](Self::locate) has checked.
    fn turn(&self, offset: usize, length: usize, access: Use) -> Result<Turn<'_>> {
        self.0.ranges.turn(offset..offset + length, access)
    }

    /// Fails unless so many bytes from `offset` lie within it.
    pub fn check_bounds(&self, offset: usize, length: usize) -> Result<()> {
        self.locate(offset, length, Use::Read).map(drop)
    }

    /// Sets bytes aside for an operation that reads them, or that `writes` them. While the result
    /// lives, this memory's own methods and other reservations refuse what would race with that.
    pub fn reserve(&self, offset: usize, length: usize, writes: bool) -> Result<Reservation> {
        let access = if writes { Use::Write } else { Use::Read };
        self.locate(offset, length, access)?;
        self.0.ranges.reserve(offset..offset + length, access)
    }

    /// The [`RemoteKey::region_id`](crate::RemoteKey::region_id) of its keys.
    pub fn region_id(&self) -> u64 {
        self.0.key.region
    }

    /// The owner may do anything within bounds.
    pub(super) fn locate(&self, offset: usize, length: usize, access: Use) -> Result<*mut u8> {
        let grant = Grant {
            permissions: Permissions::READ_WRITE,
            ..self.0.region.grant
        };
        let offset = grant.check(
            grant.address.wrapping_add(offset as u64),
            length as u64,
            access,
        )?;
        Ok(self.as_ptr().wrapping_add(offset))
    }

    pub(super) fn is_registered(&self) -> bool {
        !self.0.registrations.is_empty()
    }

    /// The registration with one of `context`'s devices, if it allows `access`.
    pub(super) fn registration(
        &self,
        context: &Context,
        resource: u16,
        access: Access,
    ) -> Option<&Registration> {
        let same_context = std::ptr::eq(context.regions(), self.0.context.regions());
        let found = self
            .0
            .registrations
            .iter()
            .find(|entry| entry.0 == resource)?;
        (same_context && device_access(self.0.region.grant.permissions).contains(access))
            .then_some(&*found.1)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "Memory({} bytes at {:p})",
            self.len(),
            self.as_ptr()
        )
    }
}

/// Memory that peers may only read can be mapped read-only, so no device may write it.
fn device_access(permissions: Permissions) -> Access {
    match (permissions.read, permissions.write) {
        (false, false) => Access::LOCAL_WRITE,
        (true, false) => Access::REMOTE_READ,
        (false, true) => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        (true, true) => Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ,
    }
}

/// Registers with every device that needs it. Peers reach the memory by messages where that fails.
///
/// # Safety
/// The bytes must stay valid until the registrations are dropped.
unsafe fn register_everywhere(
    context: &Context,
    address: usize,
    length: usize,
    permissions: Permissions,
) -> (Vec<(u16, Arc<Registration>)>, AtomicDomain) {
    let (mut registrations, mut atomics) = (Vec::new(), AtomicDomain::Cpu);
    let resources = (0..).zip(context.resources());
    for (index, resource) in
        resources.filter(|(_, resource)| length > 0 && resource.transport.has_registration())
    {
        if let Some(common) = context.common_registration(index, &registrations) {
            registrations.push((index, common));
            continue;
        }
        let abilities = resource.device.atomics;
        let able = atomics == AtomicDomain::Cpu
            && abilities.ops64.0 != 0
            && permissions == Permissions::READ_WRITE;
        let domain = match (
            able,
            abilities.coherent != 0,
            context.tuning().device_atomics,
        ) {
            (true, true, _) => AtomicDomain::Coherent(index),
            (true, false, true) => AtomicDomain::Device(index),
            _ => atomics,
        };
        let mut access = device_access(permissions);
        if domain != atomics {
            access = access | Access::REMOTE_ATOMIC;
        }
        let region = abi::Region {
            address,
            length,
            access,
            kind: MemoryKind::HOST,
            dmabuf: -1,
            dmabuf_offset: 0,
        };
        // SAFETY: the caller's promise.
        let pin = || unsafe { Registration::new(&resource.transport, &resource.device, &region) };
        match context.registrations().with_room(pin) {
            Ok(registration) => {
                registrations.push((index, Arc::new(registration)));
                atomics = domain;
            }
            Err(error) => polyrail_log::warn!(
                "{} will reach {length} bytes by messages: {error}",
                resource.device.name
            ),
        }
    }
    (registrations, atomics)
}
