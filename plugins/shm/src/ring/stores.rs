//! Choosing how payloads are written to the window.
//!
//! Where two cores share a cache, ordinary stores are twice as fast as non-temporal ones, which go
//! straight to memory. Where they share none, each line must be taken from the other core and then
//! fetched back by it, and the way through memory is twice as fast. A virtual machine does not say
//! which is so, and threads move. So now and then a payload's halves are written one way each, and timed.

use crate::direction::{CAN_BYPASS, Direction};
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

/// Below this, the wait for memory outweighs its bandwidth.
const LEAST_BYPASSED: usize = 2 << 10;
const LEAST_TIMED: usize = 4 << 10;
/// The payloads from one trial to the next, while the trials agree and while they do not.
const GAPS: (u32, u32) = (128, 4);
/// So many trials in a row must contradict a settled choice to change it.
const SETTLED: i8 = 3;

#[derive(Default)]
pub struct Stores {
    /// Above 0 while the trials favour the way through memory.
    score: i8,
    until_trial: u32,
}

impl Stores {
    /// Whether a payload of this length will be written by ordinary stores, and not timed.
    #[inline(always)]
    pub fn are_ordinary(&self, length: usize) -> bool {
        length < LEAST_BYPASSED || (self.score <= 0 && !self.is_trial_due(length))
    }

    #[inline(always)]
    fn is_trial_due(&self, length: usize) -> bool {
        CAN_BYPASS && length >= LEAST_TIMED && self.until_trial == 0
    }

    /// Writes to pages that are `warm`, or else may fault and so cannot be timed.
    #[inline(always)]
    pub fn write(&mut self, direction: &mut Direction, offset: usize, bytes: &[u8], warm: bool) {
        if warm && self.is_trial_due(bytes.len()) {
            return self.try_both(direction, offset, bytes);
        }
        self.until_trial = self.until_trial.saturating_sub(1);
        match self.score > 0 && bytes.len() >= LEAST_BYPASSED {
            true => direction.write_past_cache(offset, bytes),
            false => direction.write(offset, bytes),
        }
    }

    #[cold]
    fn try_both(&mut self, direction: &mut Direction, offset: usize, bytes: &[u8]) {
        let (front, back) = bytes.split_at(bytes.len() / 2);
        // In this order, since the lines of the front may have been fetched with the last payload's.
        let bypassing = time(|| direction.write_past_cache(offset, front));
        let ordinary = time(|| direction.write(offset + front.len(), back));
        let vote = if bypassing < ordinary { 1 } else { -1 };
        self.score = (self.score + vote).clamp(1 - SETTLED, SETTLED);
        self.until_trial = match self.score {
            SETTLED => GAPS.0,
            score if score == 1 - SETTLED => GAPS.0,
            _ => GAPS.1,
        };
    }
}

/// How long some stores take to reach the other cores.
fn time(stores: impl FnOnce()) -> Duration {
    fence(SeqCst);
    let start = Instant::now();
    stores();
    fence(SeqCst);
    start.elapsed()
}
