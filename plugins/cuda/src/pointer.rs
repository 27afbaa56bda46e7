//! What the driver knows of an address.

use crate::library::call;
use cudarc::driver::sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
use cudarc::driver::sys::CUpointer_attribute::*;
use polyrail_plugin_api::Result;
use polyrail_plugin_api::device_memory::MemoryKind;
use std::ffi::c_void;

/// All are 0 for an address that the driver does not know. Drivers write one byte or four of a flag.
#[derive(Default)]
pub(crate) struct Attributes {
    memory_type: u32,
    managed: u32,
    mapped: u32,
    pub synchronous: u32,
    /// Whether `cuIpcGetMemHandle` takes it.
    pub plain: u32,
    pub device: u32,
    pub context: usize,
    /// Of virtual memory, the whole reservation.
    pub base: usize,
    pub length: usize,
    pub buffer: u64,
    pub pool: usize,
    /// The kinds of shareable handle that it was allocated to allow.
    pub handle_types: u64,
}

impl Attributes {
    pub(crate) fn of(address: usize) -> Result<Self> {
        let mut it = Self::default();
        #[rustfmt::skip]
        let asked: [(_, *mut c_void); 12] = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut it.memory_type).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut it.managed).cast()),
            (CU_POINTER_ATTRIBUTE_MAPPED, (&raw mut it.mapped).cast()),
            (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, (&raw mut it.synchronous).cast()),
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, (&raw mut it.plain).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut it.device).cast()),
            (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut it.context).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut it.base).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut it.length).cast()),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut it.buffer).cast()),
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, (&raw mut it.pool).cast()),
            (CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, (&raw mut it.handle_types).cast()),
        ];
        let (mut names, mut values) = (asked.map(|pair| pair.0), asked.map(|pair| pair.1));
        let (count, names, values) = (asked.len() as u32, names.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: each value has its attribute's type, and the address is only looked up.
        unsafe { call!(cuPointerGetAttributes(count, names, values, address)) }?;
        Ok(it)
    }

    pub(crate) fn kind(&self) -> MemoryKind {
        match self.memory_type == CU_MEMORYTYPE_DEVICE as u32 {
            _ if self.managed != 0 => MemoryKind::MANAGED,
            true => MemoryKind::DEVICE,
            false => MemoryKind::HOST,
        }
    }

    pub(crate) fn is_only_reserved(&self) -> bool {
        self.length > 0 && self.mapped == 0 && (self.context, self.pool) == (0, 0)
    }

    /// Whether it may be one mapping in a longer reservation.
    pub(crate) fn may_be_virtual(&self) -> bool {
        self.kind() == MemoryKind::DEVICE && self.plain == 0 && self.pool == 0
    }

    /// Differs from that of all that was at this address before. For a new mapping in an old
    /// reservation, the driver promises that only of the physical memory's id.
    pub(crate) fn identity(&self, address: usize) -> u64 {
        match self.may_be_virtual() {
            true => self.buffer ^ physical_id(address).rotate_left(32),
            false => self.buffer,
        }
    }
}

/// Names the physical allocation at an address; 0 if the driver does not say.
pub(crate) fn physical_id(address: usize) -> u64 {
    let (mut id, name) = (0u64, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID);
    // SAFETY: the value has its attribute's type, and the address is only looked up.
    let _ = unsafe { call!(cuPointerGetAttribute((&raw mut id).cast(), name, address)) };
    id
}

/// The context and the id of the allocation at an address.
pub(crate) fn origin(address: usize) -> Result<(usize, u64)> {
    let (mut context, mut id) = (0usize, 0u64);
    let mut names = [CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_BUFFER_ID];
    let mut values: [*mut c_void; 2] = [(&raw mut context).cast(), (&raw mut id).cast()];
    let (names, values) = (names.as_mut_ptr(), values.as_mut_ptr());
    // SAFETY: each value has its attribute's type, and the address is only looked up.
    unsafe { call!(cuPointerGetAttributes(2, names, values, address)) }?;
    Ok((context, id))
}

/// Whether an allocation is still at its address.
pub(crate) fn is_live(base: usize, identity: u64) -> bool {
    Attributes::of(base)
        .is_ok_and(|it| it.kind() != MemoryKind::HOST && it.identity(base) == identity)
}
