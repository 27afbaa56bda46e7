//! What a CUDA application does for itself.

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUstream};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::{ffi::CStr, ptr::null_mut};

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

/// Runs `work` while a kernel in `stream` waits for its end. It needs a real GPU.
pub fn beside_kernel(stream: CUstream, work: impl FnOnce()) {
    const SOURCE: &CStr = c"
        .version 6.3
        .target sm_50
        .address_size 64
        .visible .entry wait(.param .u64 flag) {
            .reg .u64 address; .reg .u32 value; .reg .pred is_zero;
            ld.param.u64 address, [flag];
        again:
            ld.volatile.u32 value, [address];
            setp.eq.u32 is_zero, value, 0;
            @is_zero bra again;
            ret;
        }";
    let module = cu!(cuModuleLoadData(_ = null_mut(), SOURCE.as_ptr().cast()));
    let kernel = cu!(cuModuleGetFunction(
        _ = null_mut(),
        module,
        c"wait".as_ptr()
    ));
    let mut address = cu!(cuMemAllocHost_v2(_ = null_mut(), 4));
    // SAFETY: the word is aligned, and never freed.
    let flag = unsafe { AtomicU32::from_ptr(address.cast()) };
    flag.store(0, SeqCst);
    let mut arguments = [(&raw mut address).cast()];
    let arguments = arguments.as_mut_ptr();
    cu!(cuLaunchKernel(
        kernel,
        1,
        1,
        1,
        1,
        1,
        1,
        0,
        stream,
        arguments,
        null_mut()
    ));
    work();
    flag.store(1, SeqCst);
    cu!(cuStreamSynchronize(stream));
}

pub fn allocate(length: usize) -> usize {
    cu!(cuMemAlloc_v2(_ = 0, length)) as usize
}

/// Which handle memory can be shared by, as `CUmemAllocationHandleType` has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handle {
    None = 0,
    File = 1,
    Fabric = 8,
}

/// The size of which virtual memory is mapped in multiples.
pub const GRANULE: usize = 2 << 20;

const FIRST_GPU: sys::CUmemLocation = sys::CUmemLocation {
    type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
    id: 0,
};

pub fn free(address: usize) {
    cu!(cuMemFree_v2(address as u64));
}

pub fn create_pool(handle: Handle) -> sys::CUmemoryPool {
    let properties = sys::CUmemPoolProps {
        allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        handleTypes: sys::CUmemAllocationHandleType_enum(handle as u32),
        location: FIRST_GPU,
        win32SecurityAttributes: null_mut(),
        reserved: std::array::from_fn(|_| 0),
    };
    cu!(cuMemPoolCreate(_ = null_mut(), &raw const properties))
}

/// Stream-ordered memory, from the default pool if none is given.
pub fn allocate_pooled(pool: Option<sys::CUmemoryPool>, length: usize) -> usize {
    let stream = stream();
    let address = match pool {
        Some(pool) => cu!(cuMemAllocFromPoolAsync(_ = 0, length, pool, stream)),
        None => cu!(cuMemAllocAsync(_ = 0, length, stream)),
    };
    cu!(cuStreamSynchronize(stream));
    cu!(cuStreamDestroy_v2(stream));
    address as usize
}

pub fn reserve(length: usize) -> usize {
    cu!(cuMemAddressReserve(_ = 0, length, 0, 0, 0)) as usize
}

/// Maps new physical memory, which lives until it is unmapped.
pub fn map(address: usize, length: usize, handle: Handle) {
    let properties = sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: sys::CUmemAllocationHandleType_enum(handle as u32),
        location: FIRST_GPU,
        win32HandleMetaData: null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    };
    let physical = cu!(cuMemCreate(_ = 0, length, &raw const properties, 0));
    cu!(cuMemMap(address as u64, length, 0, physical, 0));
    cu!(cuMemRelease(physical));
    let access = sys::CUmemAccessDesc {
        location: FIRST_GPU,
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    cu!(cuMemSetAccess(address as u64, length, &access, 1));
}

pub fn unmap(address: usize, length: usize) {
    cu!(cuMemUnmap(address as u64, length));
}

/// As PyTorch's expandable segments: `count` mappings at the start of a longer reservation.
pub fn allocate_virtual(count: usize, each: usize, handle: Handle) -> usize {
    let address = reserve((count + 1) * each);
    (0..count).for_each(|index| map(address + index * each, each, handle));
    address
}
