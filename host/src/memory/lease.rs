//! A buffer's registration with one device, for the length of one transfer.

use super::{Buffer, Memory, Use};
use crate::memory::device::Staged;
use crate::{Context, Error, ErrorKind, Result};
use polyrail_loader::abi::{self, Access, Capabilities, Key, MemoryKind};
use polyrail_loader::driver::Registration;
use polyrail_regcache::Wanted;
use std::sync::Arc;

/// Keeps a buffer usable by one device.
#[derive(Debug)]
pub(crate) struct Lease {
    pub resource: u16,
    pub local_key: Key,
    pub remote_key: Key,
    _holder: Holder,
}

#[derive(Debug)]
#[expect(dead_code, reason = "held to be dropped")]
enum Holder {
    /// The device needs no registration.
    Nothing,
    /// The plugin copies the bytes from buffers of its own.
    Buffered,
    Memory(Memory),
    Registration(Arc<Registration>),
    /// One that ends with the lease.
    Own(Registration),
}

impl Lease {
    /// Whether a peer that has its key can do nothing with it once it is dropped.
    pub fn is_revocable(&self) -> bool {
        matches!(self._holder, Holder::Own(_))
    }

    /// For gets through the plugin's own buffers.
    pub fn buffered(resource: u16) -> Self {
        Self {
            resource,
            local_key: Key::EMPTY,
            remote_key: Key::EMPTY,
            _holder: Holder::Buffered,
        }
    }

    pub fn is_buffered(&self) -> bool {
        matches!(self._holder, Holder::Buffered)
    }

    fn on_gpu(
        context: &Context,
        resource: u16,
        buffer: &Buffer,
        staged: &Staged,
        access: Access,
    ) -> Result<Self> {
        let lease = |found: &Registration, _holder| Self {
            resource,
            local_key: found.local_key,
            remote_key: found.remote_key,
            _holder,
        };
        if let (Some(memory), Some(bytes)) = (buffer.memory(), staged.direct_range())
            && let Some(found) = memory.registration(context, resource, access)
            && let offset = bytes.start.wrapping_sub(memory.as_ptr().addr())
            && memory.locate(offset, bytes.len(), Use::Read).is_ok()
        {
            return Ok(lease(found, Holder::Memory(memory.clone())));
        }
        let found = staged.registration(context, resource)?;
        Ok(lease(&found, Holder::Registration(found.clone())))
    }

    /// Lets a device read a contiguous buffer, and write it or serve a peer as `access` says.
    /// Drop the lease before the buffer's operation ends.
    /// A buffer that cannot stay registered is `Unsupported` if it is shorter than `once_from`.
    pub fn new(
        context: &Context,
        resource: u16,
        buffer: &Buffer,
        (access, once_from): (Access, usize),
    ) -> Result<Self> {
        if let Some(staged) = buffer
            .staged()
            .filter(|_| !access.contains(Access::REMOTE_WRITE))
        {
            return Self::on_gpu(context, resource, buffer, staged, access);
        }
        let span = buffer
            .contiguous()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the buffer is in pieces"))?;
        let target = &context.resources()[usize::from(resource)];
        let lease = |keys: (Key, Key), _holder| Self {
            resource,
            local_key: keys.0,
            remote_key: keys.1,
            _holder,
        };
        if !target.transport.has_registration() {
            return Ok(lease((Key::EMPTY, Key::EMPTY), Holder::Nothing));
        }
        let is_free = (target.device.capabilities).contains(Capabilities::FREE_REGISTRATION);
        if let Some(memory) = buffer.memory().filter(|_| !is_free)
            && let Some(found) = memory.registration(context, resource, access)
            && memory
                .locate(
                    span.data.addr().wrapping_sub(memory.as_ptr().addr()),
                    span.length,
                    Use::Read,
                )
                .is_ok()
        {
            return Ok(lease(
                (found.local_key, found.remote_key),
                Holder::Memory(memory.clone()),
            ));
        }
        let bytes = span.data.addr()..span.data.addr() + span.length;
        let mut register = |wanted| {
            let (range, access) = match wanted {
                // So that one registration serves both sending and receiving.
                Wanted::Lasting(pages) => (pages, Access::LOCAL_WRITE | Access::REMOTE_READ),
                Wanted::Once => (bytes.clone(), access),
            };
            let region = abi::Region {
                address: range.start,
                length: range.len(),
                access,
                kind: MemoryKind::HOST,
                dmabuf: -1,
                dmabuf_offset: 0,
            };
            // SAFETY: a device writes only for an operation, whose buffer is valid until the lease
            // is dropped, and a peer only by a registration that ends then.
            unsafe { Registration::new(&target.transport, &target.device, &region) }
        };
        let failed = |error| Error::from_plugin(&target.device.name, &error);
        // One that pins nothing is not worth caching, and no peer may keep a key that writes.
        if is_free || access.contains(Access::REMOTE_WRITE) {
            let own = context
                .registrations()
                .with_room(|| register(Wanted::Once))
                .map_err(failed)?;
            return Ok(lease((own.local_key, own.remote_key), Holder::Own(own)));
        }
        let (cache, device) = (context.registrations(), resource.into());
        let found = match span.length < once_from {
            true => (cache.get_lasting(device, &bytes, &mut register))
                .ok_or_else(|| Error::new(ErrorKind::Unsupported, "a copy costs less"))?,
            false => (cache.get(device, bytes.clone(), register)).map_err(failed)?,
        };
        Ok(lease(
            (found.local_key, found.remote_key),
            Holder::Registration(found),
        ))
    }
}
