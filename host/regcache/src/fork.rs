//! Noticing `fork`.

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};

static CHILDREN: AtomicU32 = AtomicU32::new(0);
static ANCESTORS: AtomicU32 = AtomicU32::new(0);
static UNSHARED: AtomicI32 = AtomicI32::new(-1);

/// Starts counting forks.
pub fn observe() {
    extern "C" fn before() {
        CHILDREN.fetch_add(1, SeqCst);
    }
    extern "C" fn in_child() {
        ANCESTORS.fetch_add(1, SeqCst);
        if let file @ 0.. = UNSHARED.swap(-1, SeqCst) {
            // SAFETY: the descriptor's owner is a thread that the child does not have.
            unsafe { libc::close(file) };
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handlers do only what a signal handler may.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), None, Some(in_child)) });
}

/// Changes whenever this process forks.
pub fn children() -> u32 {
    CHILDREN.load(SeqCst)
}

/// Differs between a process and its children.
pub fn ancestors() -> u32 {
    ANCESTORS.load(SeqCst)
}

/// Has children close `file`. A copy would keep the watch alive after its thread has ended, and
/// this process's next `munmap` would wait for ever.
pub fn withhold(file: RawFd) {
    UNSHARED.store(file, SeqCst);
}

/// To be called before a withheld descriptor is closed.
pub fn release(file: RawFd) {
    let _ = UNSHARED.compare_exchange(file, -1, SeqCst, SeqCst);
}
