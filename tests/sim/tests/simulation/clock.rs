//! A clock that moves only when the simulation says so, which makes the host's timers repeat.
//!
//! The standard library's `Instant` links to the `clock_gettime` here. Other threads get real time.

use std::cell::Cell;
use std::time::Duration;

thread_local! {
    static NOW: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// Stops this thread's clock.
pub fn stop() {
    NOW.set(NOW.get().or(Some(Duration::from_secs(1))));
}

pub fn advance(time: Duration) {
    NOW.set(NOW.get().map(|now| now + time));
}

/// # Safety
/// As for the C function.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    // SAFETY: the caller passes a writable `timespec`.
    unsafe {
        let Some(now) = NOW.get().filter(|_| clock == libc::CLOCK_MONOTONIC) else {
            return libc::syscall(libc::SYS_clock_gettime, clock, time) as i32;
        };
        (*time).tv_sec = now.as_secs() as _;
        (*time).tv_nsec = now.subsec_nanos() as _;
    }
    0
}
