//! Copying to or from memory that a peer may be writing.
//!
//! Nothing orders a peer's put with the owner's read, or with another put. The values are then the
//! program's concern, but an ordinary copy would also be a data race, on which the compiler may act.
//! So these copies are made where it cannot see them, which gives them the meaning of a relaxed
//! atomic access to each byte, at the speed of `memmove`.

use crate::hint::unlikely;
use polyrail_plugin_api::copy::in_pieces;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// # Safety
/// As for [`std::ptr::copy`], except that others may access either range meanwhile.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
    // A word, as flags and counters are, needs no call.
    if length == 8 && (from.addr() | to.addr()).is_multiple_of(8) {
        // SAFETY: the caller's promise, and both are aligned. A relaxed load writes nothing.
        let (from, to) = unsafe { (&*from.cast::<AtomicU64>(), AtomicU64::from_ptr(to.cast())) };
        return to.store(from.load(Relaxed), Relaxed);
    }
    type Copy = unsafe extern "C" fn(*mut u8, *const u8, usize) -> *mut u8;
    unsafe extern "C" {
        fn memmove(to: *mut u8, from: *const u8, length: usize) -> *mut u8;
    }
    static OPAQUE: Copy = memmove;
    unlikely();
    // SAFETY: the caller's promise. The read is volatile, so the compiler cannot know the function.
    let piece = move |start, length| unsafe {
        (&raw const OPAQUE).read_volatile()(to.add(start), from.add(start), length);
    };
    match from.addr().abs_diff(to.addr()) < length {
        true => piece(0, length),
        false => in_pieces(from, to, length, piece),
    }
}
