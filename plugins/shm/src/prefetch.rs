//! Hints to the cache, which may name any address. Where none is known, they do nothing.

use crate::direction::LINE;

macro_rules! hint {
    ($name:ident, $x86_64:literal, $aarch64:literal) => {
        #[inline(always)]
        pub fn $name(start: *const u8, lines: usize) {
            each_line(start, lines, |_place| {
                #[cfg(target_arch = "x86_64")]
                // SAFETY: a prefetch has no effect that a program can see.
                unsafe {
                    std::arch::asm!($x86_64, in(reg) _place, options(nostack, readonly, preserves_flags));
                }
                #[cfg(target_arch = "aarch64")]
                // SAFETY: as above.
                unsafe {
                    std::arch::asm!($aarch64, in(reg) _place, options(nostack, readonly, preserves_flags));
                }
            })
        }
    };
}

hint!(for_reading, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
hint!(for_writing, "prefetchw [{}]", "prfm pstl1keep, [{}]");

/// Four at a time, since the compiler unrolls no loop around assembly.
#[inline(always)]
fn each_line(mut place: *const u8, mut lines: usize, hint: impl Fn(*const u8)) {
    while lines >= 4 {
        (0..4).for_each(|line| hint(place.wrapping_add(line * LINE)));
        (place, lines) = (place.wrapping_add(4 * LINE), lines - 4);
    }
    (0..lines).for_each(|line| hint(place.wrapping_add(line * LINE)));
}
