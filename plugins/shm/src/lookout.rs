//! Seeing by one load that a ring is still empty, since a worker may poll many.

use crate::mapping::Mapping;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Watched in place of a ring's word, with a value that it never has.
static NOTHING: AtomicU64 = AtomicU64::new(0);

/// A word of a segment, and the value with which it was last seen.
pub struct Lookout {
    word: *const AtomicU64,
    seen: u64,
    segment: Arc<Mapping>,
}

// SAFETY: the pointer leads to an atomic that the lookout keeps alive.
unsafe impl Send for Lookout {}

impl Lookout {
    pub fn new(segment: Arc<Mapping>) -> Self {
        Self {
            word: &NOTHING,
            seen: 1,
            segment,
        }
    }

    /// Watches a word of its segment.
    #[inline(always)]
    pub fn watch(&mut self, word: &AtomicU64, seen: u64) {
        let offset = (&raw const *word)
            .addr()
            .wrapping_sub(self.segment.start().addr().get());
        assert!(offset < self.segment.len());
        (self.word, self.seen) = (word, seen);
    }

    /// Has it count as changed until the next [`watch`](Self::watch).
    #[inline(always)]
    pub fn forget(&mut self) {
        (self.word, self.seen) = (&NOTHING, 1);
    }

    #[inline(always)]
    pub fn is_unchanged(&self) -> bool {
        // SAFETY: the word is static, or in the segment that this keeps mapped.
        unsafe { &*self.word }.load(Relaxed) == self.seen
    }
}
