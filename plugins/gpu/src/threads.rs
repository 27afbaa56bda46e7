//! Threads that call a driver behind the application's back.
//!
//! A vendor's library tears itself down while the process exits, and may crash if another thread is
//! inside it then. So those threads go through a gate, which closes first.

use polyrail_plugin_api::{Context, Result};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long an exit waits for a thread that is in the driver, which may be waiting for a kernel.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

static EXITING: AtomicBool = AtomicBool::new(false);
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// To be called once the driver has started, since exit handlers run in reverse order.
pub(crate) fn watch_for_exit() {
    extern "C" fn close_gate() {
        EXITING.store(true, SeqCst);
        let start = Instant::now();
        while INSIDE.load(SeqCst) > 0 && start.elapsed() < EXIT_PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: plugins are never unloaded, and the handler only waits.
    ONCE.call_once(|| _ = unsafe { libc::atexit(close_gate) });
}

/// Runs `call`, unless the process is exiting.
pub(crate) fn unless_exiting<R>(call: impl FnOnce() -> R) -> Option<R> {
    INSIDE.fetch_add(1, SeqCst);
    let result = (!EXITING.load(SeqCst)).then(call);
    INSIDE.fetch_sub(1, SeqCst);
    result
}

/// Starts a thread that runs none of the program's signal handlers.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // SAFETY: all zeros is a valid set, and the sets outlive the calls.
    unsafe {
        let [mut blocked, mut earlier]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&raw mut blocked);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut earlier);
        let thread = thread::Builder::new().name(name.to_owned()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const earlier, &raw mut blocked);
        thread.context("cannot start a thread")
    }
}
