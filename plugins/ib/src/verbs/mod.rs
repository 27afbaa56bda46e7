//! Owners of verbs objects. Each holds what it was made from, so they are destroyed in order.

mod buffers;
mod completions;
mod domain;
mod inbox;
mod memory;
mod newer;
mod pair;
mod receipts;
mod work;

pub use buffers::{Beacon, Buffers};
pub use completions::{BATCH, Channel, CompletionQueue, failure, may_be_outage};
pub use domain::{Domain, Fault, Scope};
pub use inbox::{Growth, Inbox, ReceiveQueue, SharedQueue};
pub use memory::{MemoryRegion, check_memlock};
pub use pair::{AddressHandle, QueuePair, Shape};
pub use polyrail_plugin_kit::nonce;
pub use receipts::PairName;
pub use work::{Operation, Remote, RemoteOp, Work, piece};

use std::ffi::{CStr, c_char, c_int};
use std::{io, ptr::NonNull};

/// A pointer to an object of libibverbs or librdmacm.
pub struct Raw<T>(NonNull<T>);

// SAFETY: both libraries lock their objects, so any thread may use them.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// Takes the result of a call that sets `errno` when it returns null.
    pub fn new(pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer)
            .map(Self)
            .ok_or_else(io::Error::last_os_error)
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Takes the result of a call that returns 0, an error number, or -1 with `errno` set.
#[inline]
pub fn checked(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// # Safety
/// `text` must end with a zero byte.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}
