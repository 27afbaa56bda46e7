//! Shims of the device-pools table.

use super::device_memory::attempt;
use crate::Status;
use crate::abi::{AcceleratorState, DevicePoolsTable, ErrorText};
use crate::device_memory::{DevicePools, Extent};
use std::os::fd::IntoRawFd;

pub(crate) fn table<D: DevicePools>() -> DevicePoolsTable {
    DevicePoolsTable {
        is_live: is_live::<D>,
        open_dmabuf_range: open_dmabuf_range::<D>,
    }
}

unsafe extern "C" fn is_live<D: DevicePools>(
    state: *mut AcceleratorState,
    extent: *const Extent,
) -> u32 {
    let (mut live, mut ignored) = (false, ErrorText::default());
    // SAFETY: the state is live and the host's pointer is valid during the call.
    unsafe {
        attempt(state, &raw mut ignored, |memory: &D| {
            live = memory.is_live(&*extent);
            Ok(())
        })
    };
    live.into()
}

unsafe extern "C" fn open_dmabuf_range<D: DevicePools>(
    state: *mut AcceleratorState,
    first: *const Extent,
    address: usize,
    length: usize,
    descriptor: *mut i32,
    offset: *mut u64,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |memory: &D| {
            let (file, start) = memory.open_dmabuf_range(&*first, address..address + length)?;
            (*descriptor, *offset) = (file.into_raw_fd(), start);
            Ok(())
        })
    }
}
