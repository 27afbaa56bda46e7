//! Hints to the cache. Where none is known, they do nothing.

macro_rules! hint {
    ($name:ident, $x86_64:literal, $aarch64:literal) => {
        #[inline(always)]
        pub fn $name<T>(_place: &T) {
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
        }
    };
}

hint!(for_reading, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
hint!(for_writing, "prefetchw [{}]", "prfm pstl1keep, [{}]");
