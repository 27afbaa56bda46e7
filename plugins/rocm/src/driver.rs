//! The HIP runtime's form of each call.

use crate::call::{call, check, code, forget_last_error};
use crate::hsa;
use crate::pointer::Numbering;
use hip_runtime_sys::{self as sys, hipError_t, hipIpcMemHandle_t, hipMemcpyKind};
use polyrail_gpu::{Driver, Export, Form, Owner, Source, Undo, pages, text};
use polyrail_plugin_api::device_memory::{
    Accelerator, DeviceCopy, Direction, Extent, MemoryKind, PeerLink,
};
use polyrail_plugin_api::{Error, Result, Setting, Settings};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

/// `HSA_AMD_LINK_INFO_TYPE_XGMI`.
const XGMI: u32 = 4;
/// `hipMemRangeHandleTypeDmaBufFd`.
const DMA_BUF: u32 = 1;

pub(crate) struct Hip {
    numbering: Numbering,
    /// The PCI bus id of each GPU.
    buses: Vec<String>,
    awaits_null_stream: bool,
}

impl Driver for Hip {
    type Stream = usize;
    type Event = usize;

    const SETTINGS: &[Setting] = &[Setting::bool(
        "await_null_stream",
        "true",
        "Start each operation on GPU memory by waiting for the null stream, where a `hipMemcpy` \
         that has returned may still be. A program that waits for its own copies can turn this off.",
    )];

    fn start(settings: &Settings) -> Result<Self> {
        // With no GPU every call fails, and only this one says why.
        device_count()
            .map_err(|error| Error::unavailable(format!("no AMD GPU is usable: {error}")))?;
        let mut hip = Self {
            numbering: Numbering::of_runtime()?,
            buses: Vec::new(),
            awaits_null_stream: settings.bool("await_null_stream"),
        };
        let devices = hip.devices()?.into_iter();
        hip.buses = devices
            .map(|it| it.pci_bus_id.to_ascii_lowercase())
            .collect();
        Ok(hip)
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
        match self.numbering.locate(address)? {
            None => hsa::locate(address, &self.buses),
            found => Ok(found),
        }
    }

    /// A `hipMemcpy` within a GPU returns early unless both of its ends are marked as synchronous,
    /// and only one of them is ever seen here. So marking would not help, and this waits instead.
    fn admit(&self, address: usize) -> Result<Option<Extent>> {
        let found = self.locate(address)?;
        if let Some(extent) = found.filter(|_| self.awaits_null_stream) {
            // SAFETY: the pointer outlives the call, and null names the current GPU's null stream.
            self.within(Owner::of_device(extent.device), || unsafe {
                // While a blocking stream is being captured, any use of the null one would spoil that.
                let mut status = 0u32;
                match call!(hipStreamIsCapturing(null_mut(), (&raw mut status).cast())) {
                    Ok(()) => call!(hipStreamSynchronize(null_mut())),
                    Err(_) => Ok(()),
                }
            })?;
        }
        Ok(found)
    }

    fn is_live(&self, extent: &Extent) -> bool {
        self.locate(extent.base) == Ok(Some(*extent))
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
        Ok(Owner::of_device(device))
    }

    fn within<R>(&self, owner: Owner, work: impl FnOnce() -> Result<R>) -> Result<R> {
        struct Restore {
            capture_mode: u32,
            device: Option<u32>,
        }

        impl Drop for Restore {
            fn drop(&mut self) {
                let _ = self.device.map(set_device);
                let _ = exchange_capture_mode(self.capture_mode);
            }
        }

        // In any other mode, some calls would fail and spoil a graph that a thread is capturing.
        let relaxed = sys::hipStreamCaptureMode::hipStreamCaptureModeRelaxed as u32;
        let mut restore = Restore {
            capture_mode: exchange_capture_mode(relaxed)?,
            device: None,
        };
        let current = self.current_device()?;
        if current != owner.device {
            set_device(owner.device)?;
            restore.device = Some(current);
        }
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

    unsafe fn free(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(hipFree(range.start as _)) }
    }

    unsafe fn pin(&self, pages: Range<usize>) -> Result<()> {
        let portable = sys::hipHostRegisterPortable;
        // SAFETY: the caller's promise.
        unsafe { call!(hipHostRegister(pages.start as _, pages.len(), portable)) }
    }

    unsafe fn unpin(&self, pages: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(hipHostUnregister(pages.start as _)) }
    }

    fn export(&self, extent: &Extent) -> Result<Export> {
        let (form, bytes) = if extent.context == hsa::FOREIGN {
            (Form::Foreign, hsa::export(extent)?)
        } else {
            let mut handle = hipIpcMemHandle_t::default();
            // SAFETY: the pointer outlives the call, and the runtime checks the address.
            unsafe { call!(hipIpcGetMemHandle(&raw mut handle, extent.base as _)) }?;
            (Form::Plain, handle.reserved.map(|byte| byte as u8))
        };
        let pool = (0, 0);
        Ok(Export { form, bytes, pool })
    }

    fn import(&self, _: u32, source: Source, length: usize) -> Result<(usize, Undo<Self>)> {
        let reserved = match source {
            Source::Plain(bytes) => bytes.map(|byte| byte as _),
            Source::Foreign(bytes) => {
                // SAFETY: the promise of whoever undoes the import.
                let undo: Undo<Self> = |_, range| unsafe { hsa::unmap(range.start) };
                return Ok((hsa::import(bytes, length)?, undo));
            }
            _ => return Err(Error::invalid("the handle is not HIP's")),
        };
        let (mut address, handle) = (null_mut(), hipIpcMemHandle_t { reserved });
        // The bindings have 0 for `hipIpcMemLazyEnablePeerAccess`, as HIP 5 does. Later
        // runtimes have 1, and each refuses the other value.
        // SAFETY: the pointer outlives the call, and the runtime checks the handle.
        let mut open =
            |flags| unsafe { call!(hipIpcOpenMemHandle(&raw mut address, handle, flags)) };
        open(1).or_else(|error| open(0).map_err(|_| error))?;
        // SAFETY: the promise of whoever undoes the import.
        let undo: Undo<Self> = |_, range| unsafe { call!(hipIpcCloseMemHandle(range.start as _)) };
        Ok((address as usize, undo))
    }

    /// HSA has made dma-bufs since ROCm 5.6. Only HIP 7's call takes several virtual mappings.
    fn dmabuf(&self, range: Range<usize>) -> Result<(OwnedFd, u64)> {
        type Export = unsafe extern "C" fn(*mut i32, usize, usize, u32, u64) -> u32;
        let (name, pages, mut file) = (c"hipMemGetHandleForAddressRange", pages(&range), -1);
        // SAFETY: the function, which is newer than the bindings, has this type in AMD's header.
        // It gives a new descriptor, which the caller owns.
        hsa::dmabuf(&range).or_else(|error| unsafe {
            let export =
                std::mem::transmute::<usize, Option<Export>>(hsa::find(name)).ok_or(error)?;
            let code = export(&raw mut file, pages.start, pages.len(), DMA_BUF, 0);
            check(&name.to_string_lossy(), code)?;
            Ok((
                OwnedFd::from_raw_fd(file),
                (range.start - pages.start) as u64,
            ))
        })
    }

    /// Streams of one priority share four hardware queues, where a copy could wait behind a kernel.
    /// Few programs use the highest priority.
    fn create_stream(&self) -> Result<usize> {
        let (mut stream, mut lowest, mut highest) = (null_mut(), 0, 0);
        let flags = sys::hipStreamNonBlocking;
        // SAFETY: the pointers outlive the calls.
        unsafe {
            call!(hipDeviceGetStreamPriorityRange(
                &raw mut lowest,
                &raw mut highest
            ))?;
            call!(hipStreamCreateWithPriority(&raw mut stream, flags, highest))?;
        }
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

fn set_device(device: u32) -> Result<()> {
    // SAFETY: it only chooses the thread's device.
    unsafe { call!(hipSetDevice(device as i32)) }
}

/// Sets the thread's capture mode, and gives the earlier one.
fn exchange_capture_mode(mut mode: u32) -> Result<u32> {
    // SAFETY: the pointer outlives the call.
    unsafe { call!(hipThreadExchangeStreamCaptureMode((&raw mut mode).cast())) }.map(|()| mode)
}
