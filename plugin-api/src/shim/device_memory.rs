//! Shims of the device-memory table.

use super::{catch, free, greet, report};
use crate::abi::{
    AcceleratorInfo, AcceleratorState, Bytes, DeviceHandle, DeviceMapping, DeviceMemoryTable,
    ErrorText, MemoryState, QueueState, Startup,
};
use crate::device_memory::{
    Accelerator, CopyQueue, DeviceCopy, DeviceMemory, Extent, Lease, MAX_HANDLE, MemoryKind,
    PeerLink, Token,
};
use crate::{Error, Result, Status};
use std::os::fd::IntoRawFd;

pub(crate) fn table<D: DeviceMemory>() -> DeviceMemoryTable {
    DeviceMemoryTable {
        start: start::<D>,
        stop: stop::<D>,
        device_count: device_count::<D>,
        describe: describe::<D>,
        link: link::<D>,
        classify: classify::<D>,
        allocate: allocate::<D>,
        pin: pin::<D>,
        export_memory: export::<D>,
        import_memory: import::<D>,
        release,
        open_dmabuf: open_dmabuf::<D>,
        open_queue: open_queue::<D>,
        close_queue: close_queue::<D::Queue>,
        copy: copy::<D::Queue>,
        poll: poll::<D::Queue>,
    }
}

/// What an `AcceleratorState` pointer leads to.
struct Started<D> {
    memory: D,
    devices: Vec<Accelerator>,
}

/// Runs plugin code that either works or fails.
///
/// # Safety
/// `state` must be a live `Started<D>`, and `error` writable.
pub(super) unsafe fn attempt<D>(
    state: *mut AcceleratorState,
    error: *mut ErrorText,
    call: impl FnOnce(&D) -> Result<()>,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        let memory = &(*state.cast::<Started<D>>()).memory;
        report(catch(|| call(memory).map(|()| Status::OK)), error)
    }
}

fn hand_over(lease: Box<dyn Lease>) -> *mut MemoryState {
    Box::into_raw(Box::new(lease)).cast()
}

unsafe extern "C" fn start<D: DeviceMemory>(
    startup: *const Startup,
    state: *mut *mut AcceleratorState,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the host's pointers are valid during the call.
    unsafe {
        let result = catch(|| {
            let memory = D::start(&greet(startup))?;
            let devices = memory.devices();
            *state = Box::into_raw(Box::new(Started { memory, devices })).cast();
            Ok(Status::OK)
        });
        report(result, error)
    }
}

unsafe extern "C" fn stop<D>(state: *mut AcceleratorState) {
    // SAFETY: `start` boxed this state, and the host stops it once.
    unsafe { free(state.cast::<Started<D>>()) }
}

unsafe extern "C" fn device_count<D>(state: *mut AcceleratorState) -> u32 {
    // SAFETY: the state is live.
    unsafe { &*state.cast::<Started<D>>() }.devices.len() as u32
}

unsafe extern "C" fn describe<D>(state: *mut AcceleratorState, device: u32) -> AcceleratorInfo {
    // SAFETY: the state is live.
    let devices = &unsafe { &*state.cast::<Started<D>>() }.devices;
    let (name, bus) = devices
        .get(device as usize)
        .map_or(("", ""), |device| (&device.name, &device.pci_bus_id));
    AcceleratorInfo {
        name: Bytes::of(name.as_bytes()),
        pci_bus_id: Bytes::of(bus.as_bytes()),
    }
}

unsafe extern "C" fn link<D: DeviceMemory>(
    state: *mut AcceleratorState,
    device: u32,
    peer: u32,
) -> PeerLink {
    // SAFETY: the state is live.
    let memory = &unsafe { &*state.cast::<Started<D>>() }.memory;
    catch(|| Ok(memory.link(device, peer))).unwrap_or(PeerLink::NONE)
}

unsafe extern "C" fn classify<D: DeviceMemory>(
    state: *mut AcceleratorState,
    address: usize,
    expected: MemoryKind,
    extent: *mut Extent,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |memory: &D| {
            *extent = memory.classify(address, expected)?;
            Ok(())
        })
    }
}

unsafe extern "C" fn allocate<D: DeviceMemory>(
    state: *mut AcceleratorState,
    kind: MemoryKind,
    device: u32,
    length: usize,
    address: *mut usize,
    out: *mut *mut MemoryState,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |memory: &D| {
            let lease = memory.allocate(kind, device, length)?;
            *address = lease.range().start;
            *out = hand_over(lease);
            Ok(())
        })
    }
}

unsafe extern "C" fn pin<D: DeviceMemory>(
    state: *mut AcceleratorState,
    beside: *const Extent,
    address: usize,
    length: usize,
    out: *mut *mut MemoryState,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live, the host's pointers are valid during the call, and it keeps the
    // pages until `release`.
    unsafe {
        attempt(state, error, |memory: &D| {
            *out = hand_over(memory.pin(&*beside, address..address + length)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn export<D: DeviceMemory>(
    state: *mut AcceleratorState,
    extent: *const Extent,
    handle: *mut DeviceHandle,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |memory: &D| {
            let (bytes, handle) = (memory.export(&*extent)?, &mut *handle);
            let room = handle.bytes.get_mut(..bytes.len()).ok_or_else(|| {
                Error::invalid(format!(
                    "the plugin made a handle of over {MAX_HANDLE} bytes"
                ))
            })?;
            room.copy_from_slice(&bytes);
            handle.length = bytes.len() as u32;
            Ok(())
        })
    }
}

unsafe extern "C" fn import<D: DeviceMemory>(
    state: *mut AcceleratorState,
    beside: *const Extent,
    handle: Bytes,
    mapping: *mut DeviceMapping,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |memory: &D| {
            let lease = memory.import(&*beside, handle.as_slice())?;
            let range = lease.range();
            *mapping = DeviceMapping {
                state: hand_over(lease),
                address: range.start,
                length: range.len(),
            };
            Ok(())
        })
    }
}

unsafe extern "C" fn release(_: *mut AcceleratorState, memory: *mut MemoryState) {
    // SAFETY: `hand_over` boxed this state, and the host ends it once.
    unsafe { free(memory.cast::<Box<dyn Lease>>()) }
}

unsafe extern "C" fn open_dmabuf<D: DeviceMemory>(
    state: *mut AcceleratorState,
    extent: *const Extent,
    descriptor: *mut i32,
    offset: *mut u64,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |memory: &D| {
            let (file, start) = memory.open_dmabuf(&*extent)?;
            (*descriptor, *offset) = (file.into_raw_fd(), start);
            Ok(())
        })
    }
}

/// What a `QueueState` pointer leads to. After a panic the queue is leaked and the error stays.
type Opened<Q> = Result<Q>;

unsafe extern "C" fn open_queue<D: DeviceMemory>(
    state: *mut AcceleratorState,
    queue: *mut *mut QueueState,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |memory: &D| {
            let opened: Opened<D::Queue> = Ok(memory.open_queue()?);
            *queue = Box::into_raw(Box::new(opened)).cast();
            Ok(())
        })
    }
}

unsafe extern "C" fn close_queue<Q>(queue: *mut QueueState) {
    // SAFETY: `open_queue` boxed this state, and the host closes it once.
    unsafe { free(queue.cast::<Opened<Q>>()) }
}

/// Runs plugin code on a queue, unless it has panicked before.
///
/// # Safety
/// `queue` must be a live `Opened<Q>` that no other call is using, and `error` writable.
unsafe fn guard<Q>(
    queue: *mut QueueState,
    error: *mut ErrorText,
    call: impl FnOnce(&mut Q) -> Result<Status>,
) -> Status {
    // SAFETY: the caller's promise.
    let opened = unsafe { &mut *queue.cast::<Opened<Q>>() };
    let result = catch(|| call(opened.as_mut().map_err(|panic| panic.clone())?));
    if let Err(panic) = &result
        && panic.status() == Status::PANICKED
        && opened.is_ok()
    {
        std::mem::forget(std::mem::replace(opened, Err(panic.clone())));
    }
    // SAFETY: the caller's promise.
    unsafe { report(result, error) }
}

unsafe extern "C" fn copy<Q: CopyQueue>(
    queue: *mut QueueState,
    copy: *const DeviceCopy,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the queue is live, and the host keeps both ranges until the token is handed back.
    unsafe {
        guard(queue, error, |queue: &mut Q| {
            queue.copy(&*copy).map(|()| Status::PENDING)
        })
    }
}

unsafe extern "C" fn poll<Q: CopyQueue>(
    queue: *mut QueueState,
    token: *mut Token,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the queue is live and the host's pointers are valid during the call.
    unsafe {
        guard(queue, error, |queue: &mut Q| {
            let Some((ended, outcome)) = queue.poll() else {
                return Ok(Status::WOULD_BLOCK);
            };
            *token = ended;
            outcome.map(|()| Status::OK)
        })
    }
}
