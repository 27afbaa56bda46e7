//! Reading a pointer's attributes, whose meaning depends on the runtime's version.
//!
//! The bindings are for HIP 5.4. By AMD's headers, the struct keeps its layout through HIP 7, but
//! HIP 6 renumbered the memory types, so that 5's "device" is 6's "host":
//!
//! | | unknown | host | device | managed |
//! |---|---|---|---|---|
//! | HIP 5 | the call fails | 0 | 1 | 4, or any with `isManaged` |
//! | HIP 6 and 7 | 0 | 1 | 2 | 3 |

use crate::call::{call, check, code, forget_last_error};
use hip_runtime_sys::hipPointer_attribute::HIP_POINTER_ATTRIBUTE_BUFFER_ID;
use hip_runtime_sys::{hipError_t, hipPointerAttribute_t};
use polyrail_plugin_api::device_memory::{Extent, MemoryKind};
use polyrail_plugin_api::{Error, Result};
use std::mem::offset_of;
use std::ptr::null_mut;

/// `hipPointerAttribute_t`, with an integer where the bindings have HIP 5's enum.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    memory_type: u32,
    device: i32,
    pointers: [usize; 2],
    is_managed: i32,
    allocation_flags: u32,
}

const _: () = {
    assert!(size_of::<Attributes>() == size_of::<hipPointerAttribute_t>());
    assert!(offset_of!(Attributes, device) == offset_of!(hipPointerAttribute_t, device));
    assert!(offset_of!(Attributes, is_managed) == offset_of!(hipPointerAttribute_t, isManaged));
};

/// One runtime's numbers for the memory types.
#[derive(Clone, Copy)]
pub(crate) struct Numbering {
    last_host: u32,
    device: u32,
    managed: u32,
}

impl Numbering {
    /// Refuses a runtime whose headers have not been checked.
    pub(crate) fn of_runtime() -> Result<Self> {
        let mut version = 0;
        // SAFETY: the pointer outlives the call.
        unsafe { call!(hipRuntimeGetVersion(&raw mut version)) }?;
        let (major, minor) = (version / 10_000_000, version / 100_000 % 100);
        let (last_host, device, managed) = match major {
            5 => (0, 1, 4),
            6 | 7 => (1, 2, 3),
            _ => {
                return Err(Error::unavailable(format!(
                    "HIP {major}.{minor} may describe pointers in a way that this plugin would \
                     misread; it knows HIP 5, 6 and 7"
                )));
            }
        };
        Ok(Self {
            last_host,
            device,
            managed,
        })
    }

    /// `None` if HIP did not allocate it on a GPU.
    pub(crate) fn locate(self, address: usize) -> Result<Option<Extent>> {
        let mut found = Attributes::default();
        // SAFETY: the struct has the runtime's layout, and the address is only looked up.
        match unsafe {
            code!(hipPointerGetAttributes(
                (&raw mut found).cast(),
                address as _
            ))
        } {
            code if code == hipError_t::hipErrorInvalidValue as u32 => {
                forget_last_error();
                return Ok(None);
            }
            code => check("hipPointerGetAttributes", code)?,
        }
        let kind = match found.memory_type {
            number if number == self.managed || found.is_managed != 0 => MemoryKind::MANAGED,
            number if number == self.device => MemoryKind::DEVICE,
            number if number <= self.last_host => return Ok(None),
            number => {
                return Err(Error::invalid(format!(
                    "{address:#x} has HIP's memory type {number}, which is not plain memory"
                )));
            }
        };
        // Runtimes write 32 or 64 bits of the identity.
        let (mut base, mut length, mut identity) = (null_mut(), 0, 0u64);
        // SAFETY: the pointers outlive the calls, and the address is only looked up.
        unsafe {
            call!(hipMemGetAddressRange(
                &raw mut base,
                &raw mut length,
                address as _
            ))?;
            // HIP passes all that only HSA knows for one endless allocation on its first GPU.
            if (base as usize).checked_add(length).is_none() {
                return Ok(None);
            }
            let value = (&raw mut identity).cast();
            call!(hipPointerGetAttribute(
                value,
                HIP_POINTER_ATTRIBUTE_BUFFER_ID,
                address as _
            ))?;
        }
        Ok(Some(Extent {
            kind,
            device: found.device as u32,
            base: base as usize,
            length,
            identity,
            context: 0,
        }))
    }
}
