//! Keeping `fork` from copying a worker that the thread is in the middle of.

use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

static IS_HELD: AtomicBool = AtomicBool::new(false);
/// The threads that wait to fork, or to start the thread.
static WAITING: AtomicU32 = AtomicU32::new(0);

/// No fork happens while this lives.
pub(super) struct NoFork(());

extern "C" fn take() {
    WAITING.fetch_add(1, Relaxed);
    while IS_HELD.swap(true, Acquire) {
        std::thread::sleep(Duration::from_micros(20));
    }
    WAITING.fetch_sub(1, Relaxed);
}

extern "C" fn release() {
    IS_HELD.store(false, Release);
}

extern "C" fn release_in_child() {
    WAITING.store(0, Relaxed);
    release();
}

pub(super) fn hold_off() -> NoFork {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers only use atomics and sleep.
        _ = unsafe { libc::pthread_atfork(Some(take), Some(release), Some(release_in_child)) }
    });
    take();
    NoFork(())
}

/// The same for the thread, which gives way.
pub(super) fn try_hold_off() -> Option<NoFork> {
    (!is_awaited() && !IS_HELD.swap(true, Acquire)).then(|| NoFork(()))
}

pub(super) fn is_awaited() -> bool {
    WAITING.load(Relaxed) > 0
}

impl Drop for NoFork {
    fn drop(&mut self) {
        release();
    }
}
