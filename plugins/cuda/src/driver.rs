//! The driver API's form of each call.

use crate::call::{call, check};
use crate::context::{self, Primaries, handle};
use cudarc::driver::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{self, CUevent, CUipcMemHandle, CUresult, CUstream};
use polyrail_gpu::{Driver, IPC_HANDLE, Owner, text};
use polyrail_plugin_api::device_memory::{
    Accelerator, DeviceCopy, Direction, Extent, MemoryKind, PeerLink,
};
use polyrail_plugin_api::{Error, Result};
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

/// The first driver with every function that this calls. cudarc panics on a missing one.
const OLDEST_DRIVER: i32 = 12000;

pub(crate) struct Cuda {
    primaries: Primaries,
}

fn device_count() -> Result<u32> {
    let mut count = 0;
    // SAFETY: the pointer outlives the call.
    unsafe { call!(cuDeviceGetCount(&raw mut count)) }?;
    Ok(count as u32)
}

impl Driver for Cuda {
    type Stream = usize;
    type Event = usize;

    fn start() -> Result<Self> {
        // SAFETY: NVIDIA's library is safe to load, and the pointer outlives its call.
        unsafe {
            if !sys::is_culib_present() {
                return Err(Error::unavailable(
                    "libcuda.so.1 was not found; install NVIDIA's driver or add its folder to \
                     LD_LIBRARY_PATH",
                ));
            }
            let mut version = 0;
            call!(cuDriverGetVersion(&raw mut version))?;
            if version < OLDEST_DRIVER {
                return Err(Error::unavailable(format!(
                    "NVIDIA's driver is for CUDA {}.{}; install one for 12.0 or later",
                    version / 1000,
                    version % 1000 / 10
                )));
            }
            call!(cuInit(0))?;
        }
        Ok(Self {
            primaries: Primaries::default(),
        })
    }

    fn devices(&self) -> Result<Vec<Accelerator>> {
        let describe = |device| {
            let device = handle(device)?;
            // SAFETY: each buffer has the length that comes with it.
            unsafe {
                Ok(Accelerator::new(
                    text(|name, length| call!(cuDeviceGetName(name, length, device)))?,
                    text(|bus, length| call!(cuDeviceGetPCIBusId(bus, length, device)))?,
                ))
            }
        };
        (0..device_count()?).map(describe).collect()
    }

    fn link(&self, device: u32, peer: u32) -> Result<PeerLink> {
        let (device, peer) = (handle(device)?, handle(peer)?);
        let (mut access, mut atomics) = (0, 0);
        // SAFETY: the pointers outlive the calls.
        unsafe {
            call!(cuDeviceCanAccessPeer(&raw mut access, device, peer))?;
            if access == 0 {
                return Ok(PeerLink::NONE);
            }
            // The driver API does not name NVLink, but only NVLink carries native atomics.
            let native = CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
            call!(cuDeviceGetP2PAttribute(
                &raw mut atomics,
                native,
                device,
                peer
            ))?;
        }
        Ok(match atomics {
            0 => PeerLink::PCI,
            _ => PeerLink::DEDICATED,
        })
    }

    fn locate(&self, address: usize) -> Result<Option<Extent>> {
        let mut extent = Extent::HOST;
        let (mut memory_type, mut managed, mut synchronous, mut context) =
            (0u32, 0u32, 0u32, 0usize);
        let mut base = 0u64;
        let asked: [(_, *mut c_void); 8] = [
            (
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                (&raw mut memory_type).cast(),
            ),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (
                CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                (&raw mut synchronous).cast(),
            ),
            (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut context).cast()),
            (
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                (&raw mut extent.device).cast(),
            ),
            (
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                (&raw mut base).cast(),
            ),
            (
                CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                (&raw mut extent.length).cast(),
            ),
            (
                CU_POINTER_ATTRIBUTE_BUFFER_ID,
                (&raw mut extent.identity).cast(),
            ),
        ];
        let (mut names, mut values) = (asked.map(|pair| pair.0), asked.map(|pair| pair.1));
        let (count, address) = (asked.len() as u32, address as u64);
        // SAFETY: each value has its attribute's type, and the address is only looked up.
        unsafe {
            call!(cuPointerGetAttributes(
                count,
                names.as_mut_ptr(),
                values.as_mut_ptr(),
                address
            ))
        }?;
        extent.kind = if managed != 0 {
            MemoryKind::MANAGED
        } else if memory_type == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 {
            MemoryKind::DEVICE
        } else {
            return Ok(None);
        };
        (extent.base, extent.context) = (base as usize, context as u64);
        if synchronous == 0 && context != 0 {
            // Otherwise the application's `cudaMemcpy` may return before its bytes have arrived.
            // Memory that refuses this is still usable.
            let (on, name) = (1u32, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
            // SAFETY: the value has its attribute's type.
            let set =
                || unsafe { call!(cuPointerSetAttribute((&raw const on).cast(), name, address)) };
            let _ = self
                .owner_of(&extent)
                .and_then(|owner| self.within(owner, set));
        }
        Ok(Some(extent))
    }

    fn complaint(&self, address: usize) -> Option<Error> {
        let (mut value, name) = (0u32, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        // SAFETY: the value has its attribute's type, and the address is only looked up.
        unsafe {
            call!(cuPointerGetAttribute(
                (&raw mut value).cast(),
                name,
                address as u64
            ))
        }
        .err()
    }

    fn owner_of(&self, extent: &Extent) -> Result<Owner> {
        match extent.context {
            0 => self.owner_on(extent.device),
            context => context::owner(extent.device, context as usize),
        }
    }

    fn current_device(&self) -> Result<u32> {
        for device in 0..device_count()? {
            if context::current_on(device)?.is_some() {
                return Ok(device);
            }
        }
        Ok(0)
    }

    fn owner_on(&self, device: u32) -> Result<Owner> {
        context::current_on(device)?.map_or_else(|| self.primaries.on(device), Ok)
    }

    fn within<R>(&self, owner: Owner, call: impl FnOnce() -> Result<R>) -> Result<R> {
        context::within(owner, call)
    }

    fn allocate(&self, kind: MemoryKind, length: usize) -> Result<usize> {
        let (mut address, global) = (0, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32);
        // SAFETY: the pointer outlives the call.
        unsafe {
            match kind {
                MemoryKind::MANAGED => call!(cuMemAllocManaged(&raw mut address, length, global)),
                _ => call!(cuMemAlloc_v2(&raw mut address, length)),
            }
        }?;
        Ok(address as usize)
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemFree_v2(address as u64)) }
    }

    unsafe fn pin(&self, pages: Range<usize>) -> Result<()> {
        let portable = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller's promise.
        unsafe {
            call!(cuMemHostRegister_v2(
                pages.start as _,
                pages.len(),
                portable
            ))
        }
    }

    unsafe fn unpin(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemHostUnregister(address as _)) }
    }

    fn export(&self, base: usize) -> Result<[u8; IPC_HANDLE]> {
        let mut handle = CUipcMemHandle {
            reserved: [0; IPC_HANDLE],
        };
        // SAFETY: the pointer outlives the call, and the driver checks the address.
        unsafe { call!(cuIpcGetMemHandle(&raw mut handle, base as u64)) }?;
        Ok(handle.reserved.map(|byte| byte as u8))
    }

    fn import(&self, handle: [u8; IPC_HANDLE]) -> Result<usize> {
        let reserved = handle.map(|byte| byte as _);
        let (mut address, handle) = (0, CUipcMemHandle { reserved });
        let lazy = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the pointer outlives the call, and the driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&raw mut address, handle, lazy)) }?;
        Ok(address as usize)
    }

    unsafe fn unmap(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuIpcCloseMemHandle(address as u64)) }
    }

    fn dmabuf(&self, pages: Range<usize>) -> Result<OwnedFd> {
        let (mut file, start) = (-1, pages.start as u64);
        let form = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: this form of handle is a new descriptor, which the caller owns.
        unsafe {
            let out = (&raw mut file).cast();
            call!(cuMemGetHandleForAddressRange(
                out,
                start,
                pages.len(),
                form,
                0
            ))?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    fn create_stream(&self) -> Result<usize> {
        let (mut stream, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the pointer outlives the call.
        unsafe { call!(cuStreamCreate(&raw mut stream, flags as u32)) }?;
        Ok(stream as usize)
    }

    fn create_event(&self) -> Result<usize> {
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        // SAFETY: the pointer outlives the call.
        unsafe { call!(cuEventCreate(&raw mut event, flags as u32)) }?;
        Ok(event as usize)
    }

    unsafe fn copy(&self, stream: usize, copy: &DeviceCopy) -> Result<()> {
        let (to, from, length) = (copy.destination, copy.source, copy.length);
        let stream = stream as CUstream;
        // SAFETY: the caller's promise.
        unsafe {
            match copy.direction {
                Direction::TO_HOST => {
                    call!(cuMemcpyDtoHAsync_v2(to as _, from as _, length, stream))
                }
                Direction::FROM_HOST => {
                    call!(cuMemcpyHtoDAsync_v2(to as _, from as _, length, stream))
                }
                _ => call!(cuMemcpyDtoDAsync_v2(to as _, from as _, length, stream)),
            }
        }
    }

    fn record(&self, stream: usize, event: usize) -> Result<()> {
        // SAFETY: both handles are of the current context.
        unsafe { call!(cuEventRecord(event as CUevent, stream as CUstream)) }
    }

    fn has_passed(&self, event: usize) -> Result<bool> {
        // SAFETY: the handle is of the current context.
        match unsafe { sys::cuEventQuery(event as CUevent) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("a copy failed", result).map(|()| true),
        }
    }

    fn synchronize(&self, stream: usize) -> Result<()> {
        // SAFETY: the handle is of the current context.
        unsafe { call!(cuStreamSynchronize(stream as CUstream)) }
    }

    unsafe fn destroy(&self, stream: usize, events: &[usize]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            for &event in events {
                call!(cuEventDestroy_v2(event as CUevent))?;
            }
            call!(cuStreamDestroy_v2(stream as CUstream))
        }
    }
}
