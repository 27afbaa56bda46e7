//! Borrowing the application's contexts.
//!
//! The application may destroy one at any time, and even asking the driver about its handle is
//! undefined after that. So each context that is used gets a witness: one byte of host memory, which
//! the driver frees with the context, and whose address is always safe to ask about.

use crate::library::call;
use crate::pointer;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use polyrail_gpu::Owner;
use polyrail_plugin_api::device_memory::Extent;
use polyrail_plugin_api::{Error, Result};
use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The driver's handle for the GPU with this number.
pub(crate) fn handle(device: u32) -> Result<i32> {
    // SAFETY: the pointer outlives the call.
    unsafe { call!(cuDeviceGet(_, device as i32)) }
}

fn current() -> Result<usize> {
    // SAFETY: the pointer outlives the call.
    unsafe { call!(cuCtxGetCurrent(_)) }
}

/// The thread's context and the handle of its GPU, unless it has none or another thread ended it.
pub(crate) fn alive_here() -> Option<(usize, i32)> {
    let context = current().ok().filter(|&context| context != 0)?;
    // SAFETY: the pointer outlives the call.
    Some((context, unsafe { call!(cuCtxGetDevice(_)) }.ok()?))
}

fn is_alive(owner: &Owner) -> bool {
    pointer::origin(owner.witness.0) == Ok((owner.context, owner.witness.1))
}

pub(crate) fn within<R>(owner: Owner, work: impl FnOnce() -> Result<R>) -> Result<R> {
    if owner.context != 0 && !is_alive(&owner) {
        return Err(Error::failed("the application has ended its CUDA context"));
    }
    // SAFETY: the context was alive just now.
    unsafe { enter(owner.context, work) }
}

/// Runs `work` in a context, or with 0 in whichever is current.
///
/// # Safety
/// The context must not have been destroyed.
unsafe fn enter<R>(context: usize, work: impl FnOnce() -> Result<R>) -> Result<R> {
    struct Restore {
        capture_mode: u32,
        pushed: bool,
    }

    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the pointers outlive the calls, which undo this thread's own.
            unsafe {
                if self.pushed {
                    let _: Result<usize> = call!(cuCtxPopCurrent_v2(_));
                }
                let _ = call!(cuThreadExchangeStreamCaptureMode(
                    &raw mut self.capture_mode
                ));
            }
        }
    }

    // In any other mode, most calls would fail and spoil a graph that some thread is capturing.
    let mut capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED as u32;
    // SAFETY: the pointer outlives the call.
    unsafe { call!(cuThreadExchangeStreamCaptureMode(&raw mut capture_mode)) }?;
    let mut restore = Restore {
        capture_mode,
        pushed: false,
    };
    if context != 0 && current()? != context {
        // SAFETY: the caller's promise.
        unsafe { call!(cuCtxPushCurrent_v2(context)) }?;
        restore.pushed = true;
    }
    work()
}

#[derive(Default)]
pub(crate) struct Contexts(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// By handle.
    owners: HashMap<usize, Owner>,
    /// By GPU, the one for pooled and virtual memory, which belong to no context.
    homes: HashMap<u32, Owner>,
    /// The GPUs whose primary context this holds.
    retained: HashSet<u32>,
}

impl Contexts {
    fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where to work on an allocation.
    pub(crate) fn of(&self, extent: &Extent) -> Result<Owner> {
        let (known, context) = (&mut *self.lock(), extent.context as usize);
        if context == 0 {
            return known.home(extent.device);
        }
        if let Some(owner) = known.find(context) {
            return Ok(owner);
        }
        if !pointer::is_live(extent.base, extent.identity) {
            return Err(Error::failed(
                "the GPU memory was freed, or its context ended",
            ));
        }
        // SAFETY: its memory would have ended with it.
        unsafe { known.witness(extent.device, context) }
    }

    /// The thread's context if that is on this GPU, and otherwise the primary one.
    pub(crate) fn on(&self, device: u32) -> Result<Owner> {
        self.lock().on(device)
    }
}

impl Known {
    fn find(&self, context: usize) -> Option<Owner> {
        self.owners.get(&context).copied().filter(is_alive)
    }

    /// # Safety
    /// The context must not have been destroyed.
    unsafe fn witness(&mut self, device: u32, context: usize) -> Result<Owner> {
        if let Some(owner) = self.find(context) {
            return Ok(owner);
        }
        // SAFETY: the caller's promise, and the pointer outlives the call.
        let address = unsafe { enter(context, || call!(cuMemAllocHost_v2(_, 1))) }?;
        let owner = Owner {
            device,
            context,
            witness: (address, pointer::origin(address)?.1),
        };
        self.owners.retain(|_, owner| is_alive(owner));
        self.owners.insert(context, owner);
        Ok(owner)
    }

    fn on(&mut self, device: u32) -> Result<Owner> {
        match alive_here() {
            // SAFETY: the driver has just answered for it.
            Some((context, on)) if on == handle(device)? => unsafe {
                self.witness(device, context)
            },
            _ => self.primary(device),
        }
    }

    fn primary(&mut self, device: u32) -> Result<Owner> {
        // SAFETY: the pointer outlives the call. Retaining starts the context, even after a reset.
        unsafe {
            let context = call!(cuDevicePrimaryCtxRetain(_, handle(device)?))?;
            if !self.retained.insert(device) {
                release(device)?;
            }
            self.witness(device, context)
        }
    }

    /// It is the same on every thread, so that a copy runs where its source was imported.
    fn home(&mut self, device: u32) -> Result<Owner> {
        if let Some(owner) = self.homes.get(&device).copied().filter(is_alive) {
            return Ok(owner);
        }
        let (mut flags, mut active, gpu) = (0, 0, handle(device)?);
        // SAFETY: the pointers outlive the call.
        unsafe {
            call!(cuDevicePrimaryCtxGetState(
                gpu,
                &raw mut flags,
                &raw mut active
            ))
        }?;
        let owner = match active {
            0 => self.on(device)?,
            _ => self.primary(device)?,
        };
        self.homes.insert(device, owner);
        Ok(owner)
    }
}

fn release(device: u32) -> Result<()> {
    // SAFETY: each call matches one retain.
    unsafe { call!(cuDevicePrimaryCtxRelease_v2(handle(device)?)) }
}

impl Drop for Known {
    fn drop(&mut self) {
        // These fail only when the context has ended or the driver has shut down.
        for &owner in self.owners.values() {
            // SAFETY: the witness was allocated here, and this is its last use.
            let _ = within(owner, || unsafe { call!(cuMemFreeHost(owner.witness.0)) });
        }
        for &device in &self.retained {
            let _ = release(device);
        }
    }
}
