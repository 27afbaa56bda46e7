//! What a CUDA application does for itself.

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUstream};
use std::ptr::null_mut;

/// Calls a driver function that must succeed, with `_` for the value that it gives.
macro_rules! cu {
    ($function:ident(_ = $initial:expr $(, $argument:expr)*)) => {{
        let mut value = $initial;
        $crate::cuda::cu!($function(&raw mut value $(, $argument)*));
        value
    }};
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the checks pass live handles and pointers, as NVIDIA's reference asks.
        let result = unsafe { cudarc::driver::sys::$function($($argument),*) };
        assert_eq!(result as u32, 0, "{} failed", stringify!($function));
    }};
}
pub(crate) use cu;

pub fn device() -> CUdevice {
    cu!(cuDeviceGet(_ = 0, 0))
}

pub fn current() -> CUcontext {
    cu!(cuCtxGetCurrent(_ = null_mut()))
}

pub fn primary_is_active() -> bool {
    let (mut flags, mut active) = (0, 0);
    cu!(cuDevicePrimaryCtxGetState(
        device(),
        &raw mut flags,
        &raw mut active
    ));
    active != 0
}

pub fn enter_primary() {
    let context = cu!(cuDevicePrimaryCtxRetain(_ = null_mut(), device()));
    cu!(cuCtxPushCurrent_v2(context));
}

pub fn stream() -> CUstream {
    cu!(cuStreamCreate(_ = null_mut(), 1))
}

pub fn allocate(length: usize) -> usize {
    cu!(cuMemAlloc_v2(_ = 0, length)) as usize
}

/// Memory from the stream-ordered pool.
pub fn allocate_pooled(length: usize) -> usize {
    let stream = stream();
    let address = cu!(cuMemAllocAsync(_ = 0, length, stream));
    cu!(cuStreamSynchronize(stream));
    address as usize
}

/// One range of virtual memory, mapped from two physical halves. The doubles lack this.
pub fn allocate_virtual(length: usize) -> usize {
    let location = sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: 0,
    };
    let properties = sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location,
        win32HandleMetaData: null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    };
    let half = length.div_ceil(2).next_multiple_of(2 << 20);
    let address = cu!(cuMemAddressReserve(_ = 0, 2 * half, 0, 0, 0));
    for start in [address, address + half as u64] {
        let handle = cu!(cuMemCreate(_ = 0, half, &raw const properties, 0));
        cu!(cuMemMap(start, half, 0, handle, 0));
    }
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    cu!(cuMemSetAccess(
        address,
        2 * half,
        &sys::CUmemAccessDesc { location, flags },
        1
    ));
    address as usize
}
