//! The driver API's form of each call.

use crate::context::{self, Contexts, handle};
use crate::library::{self, CopyAttributes, NOT_READY, call, check, functions};
use crate::ordering::{await_copies, flag_allocation};
use crate::pointer::{self, Attributes};
use crate::sharing;
use cudarc::driver::sys;
use cudarc::driver::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
use polyrail_gpu::{Driver, Export, Owner, Shareable, Source, Undo, pages, text};
use polyrail_plugin_api::device_memory::{
    Accelerator, DeviceCopy, Direction, Extent, MemoryKind, PeerLink,
};
use polyrail_plugin_api::{Error, Result, Setting, Settings};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

/// `CU_MEMCPY_SRC_ACCESS_ORDER_STREAM`.
const IN_STREAM_ORDER: u32 = 1;

pub(crate) struct Cuda {
    contexts: Contexts,
    awaits_null_stream: bool,
}

fn device_count() -> Result<u32> {
    // SAFETY: the pointer outlives the call.
    unsafe { call!(cuDeviceGetCount(_)) }.map(|count: i32| count as u32)
}

/// The number of the GPU of the thread's context, if it has one.
fn device_here() -> Result<Option<u32>> {
    let Some((_, gpu)) = context::alive_here() else {
        return Ok(None);
    };
    Ok((0..device_count()?).find(|&device| handle(device) == Ok(gpu)))
}

impl Cuda {
    fn extent(&self, address: usize, found: &Attributes) -> Result<Option<Extent>> {
        let mut extent = Extent {
            kind: found.kind(),
            device: found.device,
            base: found.base,
            length: found.length,
            identity: found.identity(address),
            context: found.context as u64,
        };
        if found.is_only_reserved() {
            return Err(Error::invalid(format!(
                "{address:#x} is reserved for GPU memory, but none is mapped there"
            )));
        }
        if found.may_be_virtual() {
            // Any context will do. Making one on the memory's GPU is the last resort.
            let owner = match context::alive_here() {
                Some(_) => Owner::of_device(extent.device),
                None => self.owner_of(&Extent {
                    base: address,
                    ..extent
                })?,
            };
            let (base, length) = (&raw mut extent.base, &raw mut extent.length);
            // SAFETY: the pointers outlive the call, and the address is only looked up.
            self.within(owner, || unsafe {
                call!(cuMemGetAddressRange_v2(base, length, address))
            })?;
        }
        Ok((extent.kind != MemoryKind::HOST).then_some(extent))
    }
}

impl Driver for Cuda {
    type Stream = usize;
    type Event = usize;

    const SETTINGS: &[Setting] = &[Setting::bool(
        "await_null_stream",
        "true",
        "Start each operation on virtual or pooled memory by waiting for the null stream, where a \
         `cudaMemcpy` that has returned may still be. A program that waits for its own copies can turn this off.",
    )];

    fn start(settings: &Settings) -> Result<Self> {
        library::load()?;
        // SAFETY: it may be called any number of times.
        unsafe { call!(cuInit(0)) }?;
        Ok(Self {
            contexts: Contexts::default(),
            awaits_null_stream: settings.bool("await_null_stream"),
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
        // The driver API does not name NVLink, but only NVLink carries native atomics.
        let native = CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        // SAFETY: the pointers outlive the calls.
        unsafe {
            if call!(cuDeviceCanAccessPeer(_, device, peer))? == 0 {
                return Ok(PeerLink::NONE);
            }
            Ok(
                match call!(cuDeviceGetP2PAttribute(_, native, device, peer))? {
                    0 => PeerLink::PCI,
                    _ => PeerLink::DEDICATED,
                },
            )
        }
    }

    fn locate(&self, address: usize) -> Result<Option<Extent>> {
        self.extent(address, &Attributes::of(address)?)
    }

    fn admit(&self, address: usize) -> Result<Option<Extent>> {
        let found = Attributes::of(address)?;
        let extent = self.extent(address, &found)?;
        if let Some(extent) = extent.filter(|_| found.synchronous == 0) {
            let owner = self.owner_of(&extent)?;
            let is_flagged = found.context != 0 && flag_allocation(owner, address).is_ok();
            if !is_flagged && self.awaits_null_stream {
                await_copies(owner)?;
                // The copy may have been made in this thread's context, whichever GPU that is on.
                if context::alive_here().is_some_and(|here| here.0 != owner.context)
                    && let Some(device) = device_here()?
                {
                    await_copies(self.owner_on(device)?)?;
                }
            }
        }
        Ok(extent)
    }

    fn is_live(&self, extent: &Extent) -> bool {
        pointer::is_live(extent.base, extent.identity)
    }

    fn shareable(&self, extent: &Extent) -> Result<Shareable> {
        sharing::shareable(extent)
    }

    fn complaint(&self, address: usize) -> Option<Error> {
        let (mut value, name) = (0u32, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        // SAFETY: the value has its attribute's type, and the address is only looked up.
        unsafe {
            call!(cuPointerGetAttribute(
                (&raw mut value).cast(),
                name,
                address
            ))
        }
        .err()
    }

    fn owner_of(&self, extent: &Extent) -> Result<Owner> {
        self.contexts.of(extent)
    }

    fn current_device(&self) -> Result<u32> {
        Ok(device_here()?.unwrap_or(0))
    }

    fn owner_on(&self, device: u32) -> Result<Owner> {
        self.contexts.on(device)
    }

    fn within<R>(&self, owner: Owner, call: impl FnOnce() -> Result<R>) -> Result<R> {
        context::within(owner, call)
    }

    fn allocate(&self, kind: MemoryKind, length: usize) -> Result<usize> {
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: the pointer outlives the call.
        unsafe {
            match kind {
                MemoryKind::MANAGED => call!(cuMemAllocManaged(_, length, global)),
                _ => call!(cuMemAlloc_v2(_, length)),
            }
        }
    }

    unsafe fn free(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemFree_v2(range.start)) }
    }

    unsafe fn pin(&self, pages: Range<usize>) -> Result<()> {
        let portable = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemHostRegister_v2(pages.start, pages.len(), portable)) }
    }

    unsafe fn unpin(&self, pages: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemHostUnregister(pages.start)) }
    }

    fn export(&self, extent: &Extent) -> Result<Export> {
        sharing::export(extent)
    }

    fn import(&self, device: u32, source: Source, length: usize) -> Result<(usize, Undo<Self>)> {
        sharing::import(device, source, length)
    }

    fn dmabuf(&self, range: Range<usize>) -> Result<(OwnedFd, u64)> {
        let Range { start, end } = pages(&range);
        let form = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: this form of handle is a new descriptor, which the caller owns.
        unsafe {
            let file = call!(cuMemGetHandleForAddressRange(
                _,
                start,
                end - start,
                form,
                0
            ))?;
            Ok((OwnedFd::from_raw_fd(file), (range.start - start) as u64))
        }
    }

    fn create_stream(&self) -> Result<usize> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
        // SAFETY: the pointer outlives the call.
        unsafe { call!(cuStreamCreate(_, flags as u32)) }
    }

    fn create_event(&self) -> Result<usize> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
        // SAFETY: the pointer outlives the call.
        unsafe { call!(cuEventCreate(_, flags as u32)) }
    }

    unsafe fn copy(&self, stream: usize, copy: &DeviceCopy) -> Result<()> {
        let (to, from, length) = (copy.destination, copy.source, copy.length);
        // SAFETY: the caller's promise.
        unsafe {
            match copy.direction {
                Direction::TO_HOST => call!(cuMemcpyDtoHAsync_v2(to, from, length, stream)),
                Direction::FROM_HOST => call!(cuMemcpyHtoDAsync_v2(to, from, length, stream)),
                _ => call!(cuMemcpyDtoDAsync_v2(to, from, length, stream)),
            }
        }
    }

    unsafe fn copy_batch(&self, stream: usize, copies: &[DeviceCopy]) -> bool {
        let Some(copy_batch) = functions().cuMemcpyBatchAsync else {
            return false;
        };
        let column = |field: fn(&DeviceCopy) -> usize| Vec::from_iter(copies.iter().map(field));
        let mut to = column(|copy| copy.destination);
        let (mut from, mut lengths) = (column(|copy| copy.source), column(|copy| copy.length));
        let mut attributes = CopyAttributes {
            source_access_order: IN_STREAM_ORDER,
            ..CopyAttributes::default()
        };
        // SAFETY: the caller's promise. The lists are equally long, and one set of attributes
        // applies from the first copy on.
        let code = unsafe {
            let [to, from, lengths] = [&mut to, &mut from, &mut lengths].map(|it| it.as_mut_ptr());
            let (count, attributes) = (copies.len(), &raw mut attributes);
            copy_batch(
                to, from, lengths, count, attributes, &mut 0, 1, &mut 0, stream,
            )
        };
        code == 0
    }

    fn record(&self, stream: usize, event: usize) -> Result<()> {
        // SAFETY: both handles are of the current context.
        unsafe { call!(cuEventRecord(event, stream)) }
    }

    fn has_passed(&self, event: usize) -> Result<bool> {
        // SAFETY: the handle is of the current context.
        match unsafe { (functions().cuEventQuery)(event) } {
            NOT_READY => Ok(false),
            code => check("a copy failed", code).map(|()| true),
        }
    }

    fn synchronize(&self, stream: usize) -> Result<()> {
        // SAFETY: the handle is of the current context.
        unsafe { call!(cuStreamSynchronize(stream)) }
    }

    unsafe fn destroy(&self, stream: usize, events: &[usize]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            for &event in events {
                call!(cuEventDestroy_v2(event))?;
            }
            call!(cuStreamDestroy_v2(stream))
        }
    }
}
