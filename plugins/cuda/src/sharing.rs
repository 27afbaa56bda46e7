//! The three ways in which CUDA's memory reaches another process.

use crate::driver::Cuda;
use crate::library::call;
use crate::pointer::{Attributes, physical_id};
use cudarc::driver::sys::{self, CUipcMemHandle, CUmemAccessDesc};
use polyrail_gpu::{Driver, Export, Form, IPC_HANDLE, Shareable, Source, Undo};
use polyrail_plugin_api::device_memory::Extent;
use polyrail_plugin_api::{Error, Result};
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const BY_FILE: u32 = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0;
/// `CU_MEM_HANDLE_TYPE_FABRIC` of CUDA 12.3.
const BY_FABRIC: u32 = 8;

/// The kind of shareable handle to use for virtual or pooled memory.
fn handle_type(found: &Attributes) -> Result<u32> {
    let mut types = [BY_FILE, BY_FABRIC].into_iter();
    let allowed = types.find(|&it| found.handle_types & u64::from(it) != 0);
    allowed.ok_or_else(|| {
        let (what, call) = match found.pool {
            0 => ("it was", "cuMemCreate"),
            _ => ("its pool was", "cuMemPoolCreate"),
        };
        Error::failed(format!(
            "{what} made without a shareable handle; give {call} CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"
        ))
    })
}

pub(crate) fn export(extent: &Extent) -> Result<Export> {
    let (found, base) = (Attributes::of(extent.base)?, extent.base);
    let (mut bytes, mut pool) = ([0; IPC_HANDLE], (0, 0));
    // SAFETY: both kinds of handle are 64 plain bytes, and the driver checks the address.
    let form = unsafe {
        if found.plain != 0 {
            call!(cuIpcGetMemHandle(bytes.as_mut_ptr().cast(), base))?;
            Form::Plain
        } else if found.pool == 0 {
            handle_type(&found)?;
            Form::Virtual
        } else {
            handle_type(&found)?;
            let mut export = || call!(cuMemPoolExportPointer(bytes.as_mut_ptr().cast(), base));
            // The driver refuses until the pool itself has been exported once.
            export().or_else(|_| shareable(extent).and_then(|_| export()))?;
            pool = (found.pool, physical_id(base));
            Form::Pooled
        }
    };
    Ok(Export { form, bytes, pool })
}

pub(crate) fn shareable(extent: &Extent) -> Result<Shareable> {
    let found = Attributes::of(extent.base)?;
    let (kind, mut file, mut bytes) = (handle_type(&found)?, -1i32, [0; IPC_HANDLE]);
    let out: *mut c_void = match kind {
        BY_FILE => (&raw mut file).cast(),
        _ => bytes.as_mut_ptr().cast(),
    };
    // SAFETY: `out` has the type of this kind of handle. A descriptor is new, and the caller's.
    unsafe {
        if found.pool == 0 {
            let physical = call!(cuMemRetainAllocationHandle(_, extent.base))?;
            let exported = call!(cuMemExportToShareableHandle(out, physical, kind, 0));
            let _ = call!(cuMemRelease(physical));
            exported?;
        } else {
            call!(cuMemPoolExportToShareableHandle(out, found.pool, kind, 0))?;
        }
        Ok(match kind {
            BY_FILE => Shareable::File(OwnedFd::from_raw_fd(file)),
            _ => Shareable::Fabric(bytes),
        })
    }
}

/// A handle as the driver takes it, and its kind.
fn argument(shareable: &Shareable) -> (*const c_void, u32) {
    match shareable {
        Shareable::File(file) => (file.as_raw_fd() as usize as _, BY_FILE),
        Shareable::Fabric(bytes) => (bytes.as_ptr().cast(), BY_FABRIC),
    }
}

/// A pool's access cannot be read-only.
fn access_for(device: u32) -> CUmemAccessDesc {
    CUmemAccessDesc {
        location: sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: device as i32,
        },
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}

pub(crate) fn import(device: u32, source: Source, length: usize) -> Result<(usize, Undo<Cuda>)> {
    // SAFETY: the pointers outlive the calls, and the driver checks each handle.
    unsafe {
        match source {
            Source::Plain(bytes) => {
                let reserved = bytes.map(|byte| byte as _);
                let lazy = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
                let address = call!(cuIpcOpenMemHandle_v2(_, CUipcMemHandle { reserved }, lazy))?;
                Ok((address, |_, range| call!(cuIpcCloseMemHandle(range.start))))
            }
            Source::Virtual(shareable) => {
                let (handle, kind) = argument(&shareable);
                let physical = call!(cuMemImportFromShareableHandle(_, handle, kind))?;
                let address = map(device, physical, length);
                // The mapping holds the memory from here on.
                let _ = call!(cuMemRelease(physical));
                Ok((address?, |_, range| unmap(range)))
            }
            Source::Pool(shareable) => {
                let (handle, kind) = argument(&shareable);
                let pool = call!(cuMemPoolImportFromShareableHandle(_, handle, kind, 0))?;
                call!(cuMemPoolSetAccess(pool, &access_for(device), 1))
                    .inspect_err(|_| _ = call!(cuMemPoolDestroy(pool)))?;
                Ok((pool, |_, pool| call!(cuMemPoolDestroy(pool.start))))
            }
            Source::Pooled(pool, mut bytes) => {
                let address = call!(cuMemPoolImportPointer(_, pool, bytes.as_mut_ptr().cast()))?;
                Ok((address, Cuda::free))
            }
            Source::Foreign(_) => Err(Error::invalid("the handle is not CUDA's")),
        }
    }
}

/// # Safety
/// `physical` must be a handle that has not been released.
unsafe fn map(device: u32, physical: u64, length: usize) -> Result<usize> {
    // SAFETY: the caller's promise, and the addresses are newly reserved.
    unsafe {
        let address = call!(cuMemAddressReserve(_, length, 0, 0, 0))?;
        call!(cuMemMap(address, length, 0, physical, 0))
            .inspect_err(|_| _ = call!(cuMemAddressFree(address, length)))?;
        call!(cuMemSetAccess(address, length, &access_for(device), 1))
            .inspect_err(|_| _ = unmap(address..address + length))?;
        Ok(address)
    }
}

/// # Safety
/// `map` must have given the range, which nothing uses any more.
unsafe fn unmap(range: Range<usize>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        call!(cuMemUnmap(range.start, range.len()))?;
        call!(cuMemAddressFree(range.start, range.len()))
    }
}
