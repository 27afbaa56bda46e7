//! The HIP runtime's form of each call.

use crate::call::{call, check, code, forget_last_error};
use crate::pointer::Numbering;
use hip_runtime_sys::{self as sys, hipError_t, hipIpcMemHandle_t, hipMemcpyKind};
use polyrail_gpu::{Driver, IPC_HANDLE, Owner, text};
use polyrail_plugin_api::device_memory::{
    Accelerator, DeviceCopy, Direction, Extent, MemoryKind, PeerLink,
};
use polyrail_plugin_api::{Error, Result};
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

/// `HSA_AMD_LINK_INFO_TYPE_XGMI`.
const XGMI: u32 = 4;
/// `hipMemRangeHandleTypeDmaBufFd`.
const DMA_BUF: u32 = 1;

pub(crate) struct Hip {
    numbering: Numbering,
}

impl Driver for Hip {
    type Stream = usize;
    type Event = usize;

    fn start() -> Result<Self> {
        // With no GPU every call fails, and only this one says why.
        device_count()
            .map_err(|error| Error::unavailable(format!("no AMD GPU is usable: {error}")))?;
        Numbering::of_runtime().map(|numbering| Self { numbering })
    }

    fn devices(&self) -> Result<Vec<Accelerator>> {
        // SAFETY: each buffer has the length that comes with it.
        let describe = |device| unsafe {
            Ok(Accelerator::new(
                text(|name, length| call!(hipDeviceGetName(name, length, device)))?,
                text(|bus, length| call!(hipDeviceGetPCIBusId(bus, length, device)))?,
            ))
        };
        (0..device_count()?).map(describe).collect()
    }

    fn link(&self, device: u32, peer: u32) -> Result<PeerLink> {
        let (device, peer) = (device as i32, peer as i32);
        let (mut access, mut link, mut hops) = (0, 0, 0);
        // SAFETY: the pointers outlive the calls.
        unsafe {
            call!(hipDeviceCanAccessPeer(&raw mut access, device, peer))?;
            if access == 0 {
                return Ok(PeerLink::NONE);
            }
            call!(hipExtGetLinkTypeAndHopCount(
                device,
                peer,
                &raw mut link,
                &raw mut hops
            ))?;
        }
        Ok(match link {
            XGMI => PeerLink::DEDICATED,
            _ => PeerLink::PCI,
        })
    }

    fn locate(&self, address: usize) -> Result<Option<Extent>> {
        self.numbering.locate(address)
    }

    fn complaint(&self, address: usize) -> Option<Error> {
        let (mut base, mut length) = (null_mut(), 0);
        // SAFETY: the pointers outlive the call, and the address is only looked up.
        unsafe {
            call!(hipMemGetAddressRange(
                &raw mut base,
                &raw mut length,
                address as _
            ))
        }
        .err()
    }

    fn owner_of(&self, extent: &Extent) -> Result<Owner> {
        self.owner_on(extent.device)
    }

    fn current_device(&self) -> Result<u32> {
        let mut current = 0;
        // SAFETY: the pointer outlives the call.
        unsafe { call!(hipGetDevice(&raw mut current)) }?;
        Ok(current as u32)
    }

    fn owner_on(&self, device: u32) -> Result<Owner> {
        Ok(Owner {
            device,
            ..Owner::default()
        })
    }

    fn within<R>(&self, owner: Owner, work: impl FnOnce() -> Result<R>) -> Result<R> {
        struct Restore(i32);

        impl Drop for Restore {
            fn drop(&mut self) {
                // SAFETY: it only chooses the thread's device.
                let _ = unsafe { call!(hipSetDevice(self.0)) };
            }
        }

        let current = self.current_device()?;
        if current == owner.device {
            return work();
        }
        // SAFETY: it only chooses the thread's device.
        unsafe { call!(hipSetDevice(owner.device as i32)) }?;
        let _restore = Restore(current as i32);
        work()
    }

    fn allocate(&self, kind: MemoryKind, length: usize) -> Result<usize> {
        let (mut address, global) = (null_mut(), sys::hipMemAttachGlobal);
        // SAFETY: the pointer outlives the call.
        unsafe {
            match kind {
                MemoryKind::MANAGED => call!(hipMallocManaged(&raw mut address, length, global)),
                _ => call!(hipMalloc(&raw mut address, length)),
            }
        }?;
        Ok(address as usize)
    }

    unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(hipFree(address as _)) }
    }

    unsafe fn pin(&self, pages: Range<usize>) -> Result<()> {
        let portable = sys::hipHostRegisterPortable;
        // SAFETY: the caller's promise.
        unsafe { call!(hipHostRegister(pages.start as _, pages.len(), portable)) }
    }

    unsafe fn unpin(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(hipHostUnregister(address as _)) }
    }

    fn export(&self, base: usize) -> Result<[u8; IPC_HANDLE]> {
        let mut handle = hipIpcMemHandle_t::default();
        // SAFETY: the pointer outlives the call, and the runtime checks the address.
        unsafe { call!(hipIpcGetMemHandle(&raw mut handle, base as _)) }?;
        Ok(handle.reserved.map(|byte| byte as u8))
    }

    fn import(&self, handle: [u8; IPC_HANDLE]) -> Result<usize> {
        let reserved = handle.map(|byte| byte as _);
        let (mut address, handle) = (null_mut(), hipIpcMemHandle_t { reserved });
        // The bindings have 0 for `hipIpcMemLazyEnablePeerAccess`, as HIP 5 does. Later
        // runtimes have 1, and each refuses the other value.
        // SAFETY: the pointer outlives the call, and the runtime checks the handle.
        let mut open =
            |flags| unsafe { call!(hipIpcOpenMemHandle(&raw mut address, handle, flags)) };
        open(1).or_else(|error| open(0).map_err(|_| error))?;
        Ok(address as usize)
    }

    unsafe fn unmap(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(hipIpcCloseMemHandle(address as _)) }
    }

    fn dmabuf(&self, pages: Range<usize>) -> Result<OwnedFd> {
        type Export = unsafe extern "C" fn(*mut i32, usize, usize, u32, u64) -> u32;
        let (name, mut file) = (c"hipMemGetHandleForAddressRange", -1);
        // SAFETY: the function, which is newer than the bindings, has this type in AMD's header.
        // It gives a new descriptor, which the caller owns.
        unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            let export = std::mem::transmute::<*mut c_void, Option<Export>>(symbol)
                .ok_or_else(|| Error::unavailable("this HIP runtime cannot make a dma-buf"))?;
            let code = export(&raw mut file, pages.start, pages.len(), DMA_BUF, 0);
            check(&name.to_string_lossy(), code)?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    fn create_stream(&self) -> Result<usize> {
        let mut stream = null_mut();
        // SAFETY: the pointer outlives the call.
        unsafe {
            call!(hipStreamCreateWithFlags(
                &raw mut stream,
                sys::hipStreamNonBlocking
            ))
        }?;
        Ok(stream as usize)
    }

    fn create_event(&self) -> Result<usize> {
        let mut event = null_mut();
        // SAFETY: the pointer outlives the call.
        unsafe {
            call!(hipEventCreateWithFlags(
                &raw mut event,
                sys::hipEventDisableTiming
            ))
        }?;
        Ok(event as usize)
    }

    unsafe fn copy(&self, stream: usize, copy: &DeviceCopy) -> Result<()> {
        let kind = match copy.direction {
            Direction::TO_HOST => hipMemcpyKind::hipMemcpyDeviceToHost,
            Direction::FROM_HOST => hipMemcpyKind::hipMemcpyHostToDevice,
            _ => hipMemcpyKind::hipMemcpyDeviceToDevice,
        };
        let (to, from) = (copy.destination as _, copy.source as _);
        // SAFETY: the caller's promise.
        unsafe { call!(hipMemcpyAsync(to, from, copy.length, kind, stream as _)) }
    }

    fn record(&self, stream: usize, event: usize) -> Result<()> {
        // SAFETY: both handles are of the current device.
        unsafe { call!(hipEventRecord(event as _, stream as _)) }
    }

    fn has_passed(&self, event: usize) -> Result<bool> {
        // SAFETY: the handle is of the current device.
        let code = unsafe { code!(hipEventQuery(event as _)) };
        if code == hipError_t::hipErrorNotReady as u32 {
            forget_last_error();
            return Ok(false);
        }
        check("a copy failed", code).map(|()| true)
    }

    fn synchronize(&self, stream: usize) -> Result<()> {
        // SAFETY: the handle is of the current device.
        unsafe { call!(hipStreamSynchronize(stream as _)) }
    }

    unsafe fn destroy(&self, stream: usize, events: &[usize]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            for &event in events {
                call!(hipEventDestroy(event as _))?;
            }
            call!(hipStreamDestroy(stream as _))
        }
    }
}

fn device_count() -> Result<i32> {
    let mut count = 0;
    // SAFETY: the pointer outlives the call.
    unsafe { call!(hipGetDeviceCount(&raw mut count)) }.map(|()| count)
}
