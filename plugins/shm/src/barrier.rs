//! A pair of fences of which one side pays for both.

use rustix::thread::{MembarrierCommand, membarrier};
use std::sync::atomic::{Ordering, compiler_fence};

pub use std::sync::atomic::{AtomicU64, fence};

/// Lets other processes' [`heavy`] reach this one. False if the kernel or a sandbox forbids it.
pub fn register() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

/// Costs nothing, and acts as a full fence against a peer's [`heavy`].
#[inline(always)]
pub fn light() {
    compiler_fence(Ordering::SeqCst);
}

/// Runs a full fence on every CPU that is running a registered process.
pub fn heavy() -> std::io::Result<()> {
    Ok(membarrier(MembarrierCommand::GlobalExpedited)?)
}
