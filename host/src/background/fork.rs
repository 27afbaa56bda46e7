//! Keeping the thread out of every worker during a `fork`, and once the process begins to exit.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

static IS_HELD: AtomicBool = AtomicBool::new(false);
/// The threads that wait to fork or to start the thread, and any that is ending the process.
static WAITING: AtomicU32 = AtomicU32::new(0);

/// No fork happens while this lives.
pub(super) struct NoFork(());

thread_local! {
    /// The handlers are registered several times, and only the outermost counts.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

fn take() {
    WAITING.fetch_add(1, Relaxed);
    while IS_HELD.swap(true, Acquire) {
        std::thread::sleep(Duration::from_micros(20));
    }
    WAITING.fetch_sub(1, Relaxed);
}

fn release() {
    IS_HELD.store(false, Release);
}

extern "C" fn before_fork() {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        take();
    }
}

extern "C" fn in_parent() {
    if DEPTH.replace(DEPTH.get() - 1) == 1 {
        release();
    }
}

extern "C" fn in_child() {
    WAITING.store(0, Relaxed);
    in_parent();
}

/// Buffers may go with `main`, and vendors' libraries are about to be torn down. A visit that is
/// stuck must not keep the process alive.
extern "C" fn at_exit() {
    WAITING.fetch_add(1, Relaxed);
    for _ in (0..1000).take_while(|_| IS_HELD.load(Acquire)) {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Has a `fork` wait for the thread before it runs any handler that is registered so far.
///
/// A plugin's handler takes a lock that the thread may need to end its visit, and a plugin registers
/// it when its first interface opens. So call this with the names of each new worker's transports.
pub(super) fn go_first<'a>(transports: impl Iterator<Item = &'a str>) {
    static KNOWN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = {
        let _no_fork = hold_off();
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        transports.fold(false, |is_new, name| known.insert(name.to_owned()) | is_new)
    };
    if is_new {
        register();
    }
}

fn register() {
    // SAFETY: the handlers only use atomics and a counter, and sleep.
    unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        libc::atexit(at_exit);
    }
}

pub(super) fn hold_off() -> NoFork {
    static ONCE: Once = Once::new();
    ONCE.call_once(register);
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
