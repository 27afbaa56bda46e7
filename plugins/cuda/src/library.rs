//! Loading the driver and calling it, with its own words for a failure.
//!
//! cudarc gives the types. Its loader is not used, since it prefers `libcuda.so`, which is often the
//! toolkit's stub, and since it takes results for an enum that lacks the codes of later drivers.

use cudarc::driver::sys::{self, CUipcMemHandle, CUmemAccessDesc, CUpointer_attribute};
use libloading::Library;
use polyrail_plugin_api::{Error, Result, Status};
use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

const FILE: &str = "libcuda.so.1";
/// The first driver with every function that is not optional here.
const OLDEST_DRIVER: i32 = 12000;

pub(crate) const NOT_READY: u32 = sys::CUresult::CUDA_ERROR_NOT_READY as u32;
const OUT_OF_MEMORY: u32 = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
const ALREADY_MAPPED: u32 = sys::CUresult::CUDA_ERROR_ALREADY_MAPPED as u32;
const STUB_LIBRARY: u32 = sys::CUresult::CUDA_ERROR_STUB_LIBRARY as u32;

/// A context, stream, event or pool.
type Object = usize;

/// `CUmemcpyAttributes` of CUDA 12.8.
#[repr(C)]
#[derive(Default)]
pub(crate) struct CopyAttributes {
    pub source_access_order: u32,
    pub location_hints: [u32; 4],
    pub flags: u32,
}

macro_rules! functions {
    (
        $($name:ident($($parameter:ty),*);)*
        $(#since $version:literal $later:ident($($later_parameter:ty),*);)*
    ) => {
        #[expect(non_snake_case, reason = "the driver's own names")]
        pub(crate) struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> u32,)*
            $(pub $later: Option<unsafe extern "C" fn($($later_parameter),*) -> u32>,)*
        }

        impl Functions {
            /// # Safety
            /// The library must be NVIDIA's, of this version, and stay loaded for good.
            unsafe fn of(library: &Library, version: i32) -> Result<Self> {
                // SAFETY: each function has the type that `cuda.h` gives it.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, stringify!($name))?,)*
                        $($later: (symbol(library, stringify!($later)).ok())
                            .filter(|_| version >= $version),)*
                    })
                }
            }
        }
    };
}

functions! {
    cuInit(u32);
    cuGetErrorName(u32, *mut *const c_char);
    cuGetErrorString(u32, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut i32, i32);
    cuDeviceGetName(*mut c_char, i32, i32);
    cuDeviceGetPCIBusId(*mut c_char, i32, i32);
    cuDeviceCanAccessPeer(*mut i32, i32, i32);
    cuDeviceGetP2PAttribute(*mut i32, sys::CUdevice_P2PAttribute, i32, i32);
    cuDevicePrimaryCtxGetState(i32, *mut u32, *mut i32);
    cuDevicePrimaryCtxRetain(*mut Object, i32);
    cuDevicePrimaryCtxRelease_v2(i32);
    cuCtxGetCurrent(*mut Object);
    cuCtxGetDevice(*mut i32);
    cuCtxGetFlags(*mut u32);
    cuCtxPushCurrent_v2(Object);
    cuCtxPopCurrent_v2(*mut Object);
    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuPointerGetAttribute(*mut c_void, CUpointer_attribute, usize);
    cuPointerGetAttributes(u32, *mut CUpointer_attribute, *mut *mut c_void, usize);
    cuPointerSetAttribute(*const u32, CUpointer_attribute, usize);
    cuMemGetAddressRange_v2(*mut usize, *mut usize, usize);
    cuMemGetHandleForAddressRange(*mut i32, usize, usize, sys::CUmemRangeHandleType, u64);
    cuMemAlloc_v2(*mut usize, usize);
    cuMemAllocManaged(*mut usize, usize, u32);
    cuMemFree_v2(usize);
    cuMemAllocHost_v2(*mut usize, usize);
    cuMemFreeHost(usize);
    cuMemHostRegister_v2(usize, usize, u32);
    cuMemHostUnregister(usize);
    cuIpcGetMemHandle(*mut CUipcMemHandle, usize);
    cuIpcOpenMemHandle_v2(*mut usize, CUipcMemHandle, u32);
    cuIpcCloseMemHandle(usize);
    cuMemRetainAllocationHandle(*mut u64, usize);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_void, u64, u32, u64);
    cuMemImportFromShareableHandle(*mut u64, *const c_void, u32);
    cuMemAddressReserve(*mut usize, usize, usize, usize, u64);
    cuMemAddressFree(usize, usize);
    cuMemMap(usize, usize, usize, u64, u64);
    cuMemUnmap(usize, usize);
    cuMemSetAccess(usize, usize, *const CUmemAccessDesc, usize);
    cuMemPoolExportToShareableHandle(*mut c_void, Object, u32, u64);
    cuMemPoolImportFromShareableHandle(*mut Object, *const c_void, u32, u64);
    cuMemPoolSetAccess(Object, *const CUmemAccessDesc, usize);
    cuMemPoolDestroy(Object);
    cuMemPoolExportPointer(*mut c_void, usize);
    cuMemPoolImportPointer(*mut usize, Object, *mut c_void);
    cuStreamCreate(*mut Object, u32);
    cuStreamIsCapturing(Object, *mut u32);
    cuStreamSynchronize(Object);
    cuStreamDestroy_v2(Object);
    cuEventCreate(*mut Object, u32);
    cuEventRecord(Object, Object);
    cuEventQuery(Object);
    cuEventDestroy_v2(Object);
    cuMemcpyDtoHAsync_v2(usize, usize, usize, Object);
    cuMemcpyHtoDAsync_v2(usize, usize, usize, Object);
    cuMemcpyDtoDAsync_v2(usize, usize, usize, Object);
    #since 12080 cuMemcpyBatchAsync(
        *mut usize, *mut usize, *mut usize, usize,
        *mut CopyAttributes, *mut usize, usize, *mut usize, Object
    );
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// The driver's functions, once `load` has succeeded.
#[inline]
pub(crate) fn functions() -> &'static Functions {
    FUNCTIONS.get().expect("the driver is loaded first")
}

/// # Safety
/// The function must have the type `F`.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|symbol| *symbol).map_err(Error::unavailable)
}

pub(crate) fn load() -> Result<()> {
    // SAFETY: NVIDIA's library is safe to load, and is kept for good once its functions are.
    unsafe {
        let library = Library::new(FILE).map_err(|_| {
            Error::unavailable(format!(
                "{FILE} was not found; install NVIDIA's driver or add its folder to LD_LIBRARY_PATH"
            ))
        })?;
        let get: unsafe extern "C" fn(*mut i32) -> u32 = symbol(&library, "cuDriverGetVersion")?;
        let mut version = 0;
        if get(&raw mut version) == STUB_LIBRARY {
            return Err(Error::unavailable(format!(
                "{FILE} is the toolkit's stub; take the folder `stubs` out of LD_LIBRARY_PATH"
            )));
        }
        if version < OLDEST_DRIVER {
            return Err(Error::unavailable(format!(
                "NVIDIA's driver is for CUDA {}.{}; install one for 12.0 or later",
                version / 1000,
                version % 1000 / 10
            )));
        }
        if FUNCTIONS.set(Functions::of(&library, version)?).is_ok() {
            std::mem::forget(library);
        }
    }
    Ok(())
}

/// Calls a driver function, with `_` for a value that it gives. It must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident(_ $(, $argument:expr)*)) => {{
        let mut value = Default::default();
        $crate::library::call!($function(&raw mut value $(, $argument)*)).map(|()| value)
    }};
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::library::check(
            stringify!($function),
            ($crate::library::functions().$function)($($argument),*),
        )
    };
}
pub(crate) use call;

#[inline]
pub(crate) fn check(function: &str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(failure(function, code)),
    }
}

#[cold]
fn failure(function: &str, code: u32) -> Error {
    let ask = |describe: unsafe extern "C" fn(u32, *mut *const c_char) -> u32| {
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves the pointer null or points it at a static C string.
        unsafe {
            describe(code, &raw mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let message = ask(functions().cuGetErrorString).unwrap_or("failed".into());
    let name = ask(functions().cuGetErrorName).unwrap_or(format!("error {code}").into());
    let status = match code {
        OUT_OF_MEMORY => Status::EXHAUSTED,
        ALREADY_MAPPED => Status::ADDRESS_IN_USE,
        _ => Status::FAILED,
    };
    let function = function.trim_end_matches("_v2");
    Error::new(status, format!("{function}: {message} ({name})"))
}
