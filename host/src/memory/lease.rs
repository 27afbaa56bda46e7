//! A buffer's registration with one device, for the length of one transfer.

use super::{Buffer, Memory, Use};
use crate::device::Staged;
use crate::{Context, Error, ErrorKind, Result};
use polyrail_loader::abi::{self, Access, Key, MemoryKind};
use polyrail_loader::driver::Registration;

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
    Memory(Memory),
    Fresh(Box<Registration>),
    Gpu(std::sync::Arc<Registration>),
}

impl Lease {
    fn on_gpu(context: &Context, resource: u16, staged: &Staged, access: Access) -> Result<Self> {
        let registration = staged.registration(context, resource, access)?;
        Ok(Self {
            resource,
            local_key: registration.local_key,
            remote_key: registration.remote_key,
            _holder: Holder::Gpu(registration),
        })
    }

    /// Makes a contiguous buffer usable by a device. Drop the lease before the buffer's operation ends.
    pub fn new(context: &Context, resource: u16, buffer: &Buffer, access: Access) -> Result<Self> {
        if let Some(staged) = buffer.staged() {
            return Self::on_gpu(context, resource, staged, access);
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
        if let Some(memory) = buffer.memory()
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
        let (address, length) = (span.data as usize, span.length);
        let region = abi::Region {
            address,
            length,
            access,
            kind: MemoryKind::HOST,
            dmabuf: -1,
            dmabuf_offset: 0,
        };
        // SAFETY: the buffer is valid until its operation ends, and the lease is dropped before that.
        let fresh = unsafe { Registration::new(&target.transport, &target.device, &region) }
            .map_err(|error| {
                Error::from_plugin(
                    format!("cannot register {length} bytes with {}", target.device.name),
                    &error,
                )
            })?;
        Ok(lease(
            (fresh.local_key, fresh.remote_key),
            Holder::Fresh(Box::new(fresh)),
        ))
    }
}
