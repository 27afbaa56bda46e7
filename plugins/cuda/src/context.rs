//! Borrowing the application's contexts.

use crate::call::call;
use cudarc::driver::sys::{CUcontext, CUdevice};
use polyrail_gpu::Owner;
use polyrail_plugin_api::{Error, Result};
use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

/// The driver's handle for the GPU with this number.
pub(crate) fn handle(device: u32) -> Result<CUdevice> {
    let mut handle = 0;
    // SAFETY: the pointer outlives the call.
    unsafe { call!(cuDeviceGet(&raw mut handle, device as i32)) }?;
    Ok(handle)
}

fn current() -> Result<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the pointer outlives the call.
    unsafe { call!(cuCtxGetCurrent(&raw mut context)) }?;
    Ok(context)
}

/// A handle outlives a reset of its context, but the id does not.
pub(crate) fn owner(device: u32, context: usize) -> Result<Owner> {
    let mut generation = 0;
    // SAFETY: the driver gave this handle, and reports one whose context was destroyed.
    unsafe { call!(cuCtxGetId(context as CUcontext, &raw mut generation)) }?;
    Ok(Owner {
        device,
        context,
        generation,
    })
}

/// The thread's context, if it has one on this GPU.
pub(crate) fn current_on(device: u32) -> Result<Option<Owner>> {
    let (context, mut on) = (current()?, 0);
    if context.is_null() {
        return Ok(None);
    }
    // SAFETY: the pointer outlives the call.
    unsafe { call!(cuCtxGetDevice(&raw mut on)) }?;
    (on == handle(device)?)
        .then(|| owner(device, context as usize))
        .transpose()
}

pub(crate) fn within<R>(wanted: Owner, work: impl FnOnce() -> Result<R>) -> Result<R> {
    struct Pushed;

    impl Drop for Pushed {
        fn drop(&mut self) {
            let mut popped = null_mut();
            // SAFETY: the pointer outlives the call, which undoes this thread's last push.
            let _ = unsafe { call!(cuCtxPopCurrent_v2(&raw mut popped)) };
        }
    }

    if owner(wanted.device, wanted.context)? != wanted {
        return Err(Error::failed("the application has reset its CUDA context"));
    }
    if current()? as usize == wanted.context {
        return work();
    }
    // SAFETY: the context was alive just now.
    unsafe { call!(cuCtxPushCurrent_v2(wanted.context as CUcontext)) }?;
    let _pushed = Pushed;
    work()
}

/// The primary contexts that this holds, by GPU. Pooled and virtual memory belong to no context.
#[derive(Default)]
pub(crate) struct Primaries(Mutex<HashMap<u32, usize>>);

impl Primaries {
    pub(crate) fn on(&self, device: u32) -> Result<Owner> {
        let mut held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&context) = held.get(&device)
            && let Ok(owner) = owner(device, context)
        {
            return Ok(owner);
        }
        // After a reset, retaining starts the context again.
        let mut context = null_mut();
        // SAFETY: the pointer outlives the call.
        unsafe { call!(cuDevicePrimaryCtxRetain(&raw mut context, handle(device)?)) }?;
        if held.insert(device, context as usize).is_some() {
            release(device)?;
        }
        owner(device, context as usize)
    }
}

fn release(device: u32) -> Result<()> {
    // SAFETY: each call matches one retain.
    unsafe { call!(cuDevicePrimaryCtxRelease_v2(handle(device)?)) }
}

impl Drop for Primaries {
    fn drop(&mut self) {
        for &device in self
            .0
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .keys()
        {
            // It fails only when the driver has already shut down.
            let _ = release(device);
        }
    }
}
