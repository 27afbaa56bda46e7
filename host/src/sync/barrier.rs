//! A pair of fences of which one side pays for both.

use rustix::thread::{MembarrierCommand, membarrier};
use std::sync::atomic::{Ordering, compiler_fence};

pub(super) use std::sync::Mutex;
pub(super) use std::sync::MutexGuard;
pub(super) use std::sync::atomic::{AtomicBool, AtomicU8, fence};

/// Whether [`heavy`] works, which an old kernel or a sandbox may deny.
pub(crate) fn is_available() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

/// Costs nothing, and acts as a full fence against another thread's [`heavy`].
#[inline(always)]
pub(super) fn light() {
    compiler_fence(Ordering::SeqCst);
}

/// Runs a full fence on every core that runs this process, and says whether it could.
pub(super) fn heavy() -> bool {
    membarrier(MembarrierCommand::PrivateExpedited).is_ok()
}
