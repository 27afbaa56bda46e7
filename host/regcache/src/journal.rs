//! The latest losses of pages, written by one thread and read by every cache.
//!
//! The writer neither allocates nor waits for a reader: the thread that it is about to release may
//! be inside `free`, holding the allocator's lock or a cache's.
#![forbid(unsafe_code)]

use crate::Span;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

/// A reader that falls further behind takes every address to be lost.
const CAPACITY: u64 = 4096;
const EVERYTHING: Span = 0..usize::MAX;

pub struct Journal {
    /// Twice the number of losses, plus one while the next is being fetched.
    clock: AtomicU64,
    losses: Box<[[AtomicUsize; 2]]>,
}

impl Journal {
    pub fn new() -> Self {
        Self {
            clock: AtomicU64::new(0),
            losses: (0..CAPACITY).map(|_| Default::default()).collect(),
        }
    }

    /// Adds the loss that `fetch` gives. Readers wait meanwhile, since fetching a report lets the
    /// thread that caused it go on.
    pub fn record(&self, fetch: impl FnOnce() -> Option<Span>) {
        let mut count = self.clock.fetch_add(1, SeqCst) / 2;
        if let Some(loss) = fetch() {
            let [start, end] = &self.losses[(count % CAPACITY) as usize];
            start.store(loss.start, SeqCst);
            end.store(loss.end, SeqCst);
            count += 1;
        }
        self.clock.store(count * 2, SeqCst);
    }

    /// How many losses there have been.
    pub fn count(&self) -> u64 {
        self.clock.load(SeqCst) / 2
    }

    /// Gives `each` the losses after the first `seen`, and returns how many have now been seen.
    pub fn read(&self, seen: u64, mut each: impl FnMut(Span)) -> u64 {
        let clock = self.clock.load(SeqCst);
        while clock % 2 == 1 && self.clock.load(SeqCst) == clock {
            std::thread::yield_now();
        }
        let count = self.count();
        for number in (seen..count).take(CAPACITY as usize) {
            let [start, end] = &self.losses[(number % CAPACITY) as usize];
            each(start.load(SeqCst)..end.load(SeqCst));
        }
        if self.count() - seen >= CAPACITY {
            each(EVERYTHING);
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_was_lapped_loses_everything() {
        let journal = Journal::new();
        for number in 0..CAPACITY as usize + 2 {
            journal.record(|| Some(number..number + 1));
            journal.record(|| None);
        }
        let after = |seen| {
            let mut losses = Vec::new();
            assert_eq!(journal.read(seen, |loss| losses.push(loss)), CAPACITY + 2);
            losses
        };
        assert_eq!(after(CAPACITY), [4096..4097, 4097..4098]);
        assert_eq!(after(1).last(), Some(&EVERYTHING));
    }
}
