//! libfabric behind owning types. The plugin's raw calls to it are all here.
//!
//! A [`Domain`] is opened with `FI_THREAD_DOMAIN`, so the provider takes no locks. Every call on
//! one of its objects therefore asks for `&mut Domain`, whose owner does the locking.

mod buffers;
mod domain;
mod endpoint;
mod gpu;
mod guest;
#[cfg(test)]
mod header;
mod info;
mod library;
mod neighbours;
mod sys;

pub use buffers::{Buffer, Pool};
pub use domain::{Domain, Local, MemoryRegion, Place};
pub use endpoint::{Address, Direction, Endpoint, Posted, Remote};
pub use gpu::{Gpu, has_gpu_driver};
pub use guest::unless_exiting;
pub use info::{Info, Wants};
pub use library::Library;

use neighbours::Neighbours;
use polyrail_plugin_api::{Error, LogLevel, Result, Status, log};
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

/// An open object, which begins with a `struct fid`. Dropping it closes it, at once or with its
/// neighbours.
struct Fid<T>(NonNull<T>, Option<Arc<Neighbours>>);

// SAFETY: libfabric's objects are not tied to a thread.
unsafe impl<T> Send for Fid<T> {}

impl<T> Fid<T> {
    /// Takes the object that `open` writes to its argument.
    ///
    /// # Safety
    /// If `open` returns 0, it must have written an object that nothing else will close.
    unsafe fn open(open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self, Code> {
        let mut made = std::ptr::null_mut();
        Code::check(open(&mut made))?;
        Ok(Self(NonNull::new(made).ok_or(Code(libc::EINVAL))?, None))
    }

    /// Puts off its close, which must be done for all that it was made from too.
    fn among(mut self, neighbours: &Option<Arc<Neighbours>>) -> Self {
        self.1.clone_from(neighbours);
        self
    }

    #[inline]
    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    fn fid(&self) -> *mut sys::fid {
        self.raw().cast()
    }

    /// # Safety
    /// `argument` must be what the command expects, and no other call on the domain may be running.
    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result<(), Code> {
        // SAFETY: the object is open, and the caller's promise.
        Code::check(unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) })
    }

    /// # Safety
    /// No other call on the domain may be running.
    unsafe fn bind(&self, other: *mut sys::fid, flags: u64) -> Result<(), Code> {
        // SAFETY: the object is open, and the caller's promise.
        Code::check(unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other, flags) })
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        if let Some(neighbours) = self.1.take() {
            return neighbours.close_later(Fid(self.0.cast(), None));
        }
        // SAFETY: the object is open, and its owner drops it while it holds the domain, or after
        // the domain's last user.
        if let Err(code) = Code::check(unsafe { ((*(*self.fid()).ops).close)(self.fid()) }) {
            let kind = std::any::type_name::<T>().rsplit("::").next();
            let action = format!("libfabric did not close a {}", kind.unwrap_or_default());
            log(LogLevel::WARN, code.while_doing(&action));
        }
    }
}

/// One of libfabric's error numbers, which is positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(c_int);

impl Code {
    fn check(result: c_int) -> Result<(), Self> {
        match result {
            0.. => Ok(()),
            _ => Err(Self(result.saturating_neg())),
        }
    }

    #[cold]
    pub fn while_doing(self, action: &str) -> Error {
        let (status, fix) = match self.0 {
            libc::ENOMEM => (Status::EXHAUSTED, "; see `ulimit -l` and `ulimit -v`"),
            libc::EMFILE => (Status::EXHAUSTED, "; raise `ulimit -n`"),
            _ => (Status::FAILED, ""),
        };
        Error::new(status, format!("{action}: {self}{fix}"))
    }
}

impl std::fmt::Display for Code {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&library::describe(self.0))
    }
}
