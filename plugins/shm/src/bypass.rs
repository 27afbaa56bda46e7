//! Copying by non-temporal stores, which go to memory and leave the caches out.

/// Whether [`copy`] differs from an ordinary one.
pub const CAN_BYPASS: bool = cfg!(target_arch = "x86_64");

/// Copies `bytes`, which other cores see before any later store.
///
/// # Safety
/// `target` must be writable for their length, and lie apart from them.
#[cfg(target_arch = "x86_64")]
pub unsafe fn copy(bytes: &[u8], target: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    // Only a whole line goes to memory in one write.
    let (head, rest) = bytes.split_at(bytes.len().min(target.addr().wrapping_neg() % LINE));
    let (lines, tail) = rest.as_chunks::<LINE>();
    // SAFETY: the three parts cover the caller's range, the lines are aligned there, and the fence
    // follows the last of them.
    unsafe {
        target.copy_from_nonoverlapping(head.as_ptr(), head.len());
        let mut to = target.add(head.len()).cast::<__m128i>();
        for line in lines {
            let from = line.as_ptr().cast::<__m128i>();
            for part in 0..4 {
                _mm_stream_si128(to.add(part), _mm_loadu_si128(from.add(part)));
            }
            to = to.add(4);
        }
        (to.cast::<u8>()).copy_from_nonoverlapping(tail.as_ptr(), tail.len());
        _mm_sfence();
    }
}

/// # Safety
/// As on x86-64.
#[cfg(not(target_arch = "x86_64"))]
pub unsafe fn copy(bytes: &[u8], target: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
}
