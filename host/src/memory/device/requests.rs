//! A worker's answers to the puts that local peers make between GPUs.
//!
//! Whichever side owns the destination makes the copy. So nothing writes to memory after its owner
//! has cancelled or released it. The puts that one progress call finds are copied as one batch
//! before that call returns.

use crate::memory::Region;
use crate::wire::{Refusal, Share};
use std::sync::Arc;

/// A peer's GPU memory, and the bytes of a region that it is to fill.
pub(crate) struct Fill {
    pub address: u64,
    pub length: u64,
    pub source: Share,
}

/// `T` says whose operation a request is.
pub(crate) struct Requests<T> {
    fills: Vec<(Arc<Region>, T, Fill)>,
}

impl<T> Default for Requests<T> {
    fn default() -> Self {
        Self { fills: Vec::new() }
    }
}

impl<T: Copy> Requests<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fills.is_empty()
    }

    pub fn add_fill(&mut self, region: Arc<Region>, whose: T, fill: Fill) {
        self.fills.push((region, whose, fill));
    }

    /// Makes the copies, and gives each one's outcome: `false` if its bytes must come in frames.
    pub fn fill(&mut self, host: u64) -> Vec<(T, Result<bool, Refusal>)> {
        let (mut fills, mut outcomes) = (std::mem::take(&mut self.fills), Vec::new());
        fills.sort_by_key(|it| Arc::as_ptr(&it.0));
        for batch in fills.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            let filled = batch[0].0.fill(host, batch.iter().map(|it| &it.2));
            outcomes.extend(batch.iter().map(|it| it.1).zip(filled));
        }
        outcomes
    }
}
