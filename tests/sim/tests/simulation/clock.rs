//! A clock that moves only when the simulation says so, and a made-up count of context switches,
//! which make the host's timers repeat.
//!
//! The standard library and the host link to the C functions here. Other threads get real time.

use std::cell::Cell;
use std::time::Duration;

thread_local! {
    static NOW: Cell<Option<Duration>> = const { Cell::new(None) };
    /// The count, and how much it grows each time that it is read.
    static SWITCHES: Cell<(libc::c_long, libc::c_long)> = const { Cell::new((0, 0)) };
}

/// Stops this thread's clock.
pub fn stop(is_crowded: bool) {
    SWITCHES.set((0, if is_crowded { 8 } else { 0 }));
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

/// # Safety
/// As for the C function.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrusage(_: i32, usage: *mut libc::rusage) -> i32 {
    let (count, growth) = SWITCHES.get();
    SWITCHES.set((count + growth, growth));
    // SAFETY: the caller passes a writable `rusage`, for which all zeros are valid.
    unsafe {
        *usage = std::mem::zeroed();
        (*usage).ru_nivcsw = count;
    }
    0
}
