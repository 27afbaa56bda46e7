//! Unmapping on a thread of its own.
//!
//! Closing a handle waits for the program's kernels, one of which may be waiting for the very
//! message that a progress call was to deliver.
#![forbid(unsafe_code)]

use crate::held::Held;
use crate::{Driver, lock, threads};
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

pub(super) struct Closer<D: Driver> {
    /// What waits to be unmapped, and whether the thread should end.
    waiting: Mutex<(Vec<Held<D>>, bool)>,
    arrived: Condvar,
    /// Held while anything is being unmapped.
    closing: Mutex<()>,
}

/// A mapping that goes to the closer when it is dropped.
pub(super) struct Mapping<D: Driver> {
    pub range: Range<usize>,
    held: Option<Held<D>>,
    closer: Arc<Closer<D>>,
}

impl<D: Driver> Drop for Mapping<D> {
    fn drop(&mut self) {
        lock(&self.closer.waiting).0.extend(self.held.take());
        self.closer.arrived.notify_one();
    }
}

impl<D: Driver> Closer<D> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            waiting: Mutex::default(),
            arrived: Condvar::new(),
            closing: Mutex::default(),
        })
    }

    pub fn adopt(self: &Arc<Self>, held: Held<D>) -> Arc<Mapping<D>> {
        Arc::new(Mapping {
            range: held.range.clone(),
            held: Some(held),
            closer: self.clone(),
        })
    }

    /// Returns when all that was dropped so far is unmapped.
    pub fn close_now(&self) {
        let _closing = lock(&self.closing);
        let doomed = std::mem::take(&mut lock(&self.waiting).0);
        drop(doomed);
    }

    pub fn run(&self) {
        loop {
            let is_idle = |(doomed, stop): &mut (Vec<_>, bool)| doomed.is_empty() && !*stop;
            let woken = self.arrived.wait_while(lock(&self.waiting), is_idle);
            let stop = woken.unwrap_or_else(PoisonError::into_inner).1;
            if stop || threads::unless_exiting(|| self.close_now()).is_none() {
                return;
            }
        }
    }

    pub fn stop(&self) {
        lock(&self.waiting).1 = true;
        self.arrived.notify_one();
    }
}
