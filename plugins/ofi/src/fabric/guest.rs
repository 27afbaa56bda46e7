//! Keeping libfabric from changing the process that it is loaded into.

use super::buffers::is_pooled;
use super::{Code, Library, sys};
use polyrail_plugin_api::{LogLevel, log};
use polyrail_plugin_kit::without_signals;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

/// Runs `call`, and then puts back every signal handler that it replaced.
///
/// The PSM libraries install handlers when they are loaded, and the shm and opx providers do when
/// an endpoint opens. Signals wait meanwhile, and any thread that a provider starts blocks them.
pub(super) fn keeping_handlers<R>(call: impl FnOnce() -> R) -> R {
    // Or one thread could save the handlers that another is about to remove.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let action = |signal| {
        // SAFETY: zeros are a valid action, and this call changes nothing.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, null(), &mut action);
            action
        }
    };
    without_signals(|| {
        let before = Vec::from_iter((1..32).map(|signal| (signal, action(signal))));
        let result = call();
        for (signal, before) in before {
            if action(signal).sa_sigaction != before.sa_sigaction {
                // SAFETY: it is the action that the program had.
                unsafe { libc::sigaction(signal, &before, null_mut()) };
            }
        }
        result
    })
}

/// Keeps libfabric from caching registrations of the program's memory. It must have been initialised.
///
/// Its cache learns of unmapped memory by patching the C library, and keeps a key valid after its
/// region is closed. The variables that turn it off cannot be set safely in a program with threads.
/// So it is given a monitor that declines to watch any memory but the plugin's own buffers, which
/// stay until their domain closes. Without those in its cache, cxi would map one for each packet.
pub(super) fn decline_caching(library: &Library) {
    type Monitor = *mut sys::fid_mem_monitor;
    extern "C" fn start(_: Monitor) -> c_int {
        0
    }
    extern "C" fn stop(_: Monitor) {}
    extern "C" fn subscribe(_: Monitor, start: *const c_void, length: usize) -> c_int {
        if is_pooled(start.addr(), length) {
            0
        } else {
            -libc::ENOSYS
        }
    }
    extern "C" fn unsubscribe(_: Monitor, _: *const c_void, _: usize) {}
    extern "C" fn valid(_: Monitor, _: *const c_void, _: usize) -> bool {
        true
    }
    static CALLS: sys::fi_ops_mem_monitor = sys::fi_ops_mem_monitor {
        size: size_of::<sys::fi_ops_mem_monitor>(),
        start,
        stop,
        subscribe,
        unsubscribe,
        valid,
    };
    static ONCE: Once = Once::new();

    ONCE.call_once(|| {
        let monitor = Box::leak(Box::new(sys::fid_mem_monitor {
            fid: sys::fid {
                fclass: sys::FI_CLASS_MEM_MONITOR,
                context: null_mut(),
                ops: null(),
            },
            export_ops: &CALLS,
            import_ops: null(),
        }));
        let (name, mut cache) = (c"mr_cache".as_ptr(), null_mut());
        // SAFETY: this is `fi_import_fid`, and neither object is ever closed.
        let imported = unsafe {
            let opened = (library.open)(
                library.api(),
                name,
                null_mut(),
                0,
                0,
                &mut cache,
                null_mut(),
            );
            Code::check(opened)
                .and_then(|()| Code::check(((*(*cache).ops).bind)(cache, &mut monitor.fid, 0)))
        };
        if let Err(code) = imported {
            // Another user of libfabric in this process came first, and its choice stands.
            let line = format!("libfabric keeps the registration cache that it has: {code}");
            log(LogLevel::INFO, line);
        }
    });
}

static EXITING: AtomicBool = AtomicBool::new(false);
static CALLERS: AtomicUsize = AtomicUsize::new(0);

/// Runs `call`, unless the process is exiting: libfabric's destructor then frees what a background
/// thread would use, even if the program has left its workers open.
pub fn unless_exiting<R>(call: impl FnOnce() -> R) -> Option<R> {
    CALLERS.fetch_add(1, SeqCst);
    let result = (!EXITING.load(SeqCst)).then(call);
    CALLERS.fetch_sub(1, SeqCst);
    result
}

/// Exit handlers run before the destructors of libraries that were loaded earlier.
pub(super) fn watch_for_exit() {
    extern "C" fn on_exit() {
        EXITING.store(true, SeqCst);
        // A forked child may have inherited the count of a thread that it does not have.
        let is_loader = Library::loaded().is_some_and(|library| !library.is_inherited());
        for _ in 0..if is_loader { 1000 } else { 10 } {
            if CALLERS.load(SeqCst) > 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
    // SAFETY: the handler stays loaded, as a plugin is never unloaded.
    unsafe { libc::atexit(on_exit) };
}
