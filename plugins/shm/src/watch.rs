//! The handshake by which a side stops polling without missing anything.
//!
//! The watcher announces that it is leaving, fences, and looks once more. The notifier publishes,
//! fences, and reads the announcement. So at least one of them sees what the other wrote.
//!
//! A busy watcher promises to use [`barrier::heavy`] when it leaves, which spares the notifier its
//! fence. That call interrupts other CPUs, so a watcher that leaves often makes no such promise.

use crate::barrier::{self, AtomicU64, fence};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

// The shared word holds a mode, then a doorbell bit, then the number of the absence.
const POLLING: u64 = 0;
const PROMISED: u64 = 1;
const DOZING: u64 = 2;
const ASLEEP: u64 = 3;

/// The unbroken activity after which a watcher counts as busy.
const BUSY: u32 = 128;

/// How an absent watcher wants to be called back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// Its bit in the worker's doorbell.
    pub bit: u8,
    /// The worker may be blocked in the kernel, where the doorbell does not reach.
    pub asleep: bool,
}

/// The side that waits.
pub struct Watcher {
    may_promise: bool,
    promised: bool,
    activity: u32,
    absences: u64,
}

impl Watcher {
    pub fn new(membarrier: bool) -> Self {
        Self {
            may_promise: membarrier,
            promised: false,
            activity: 0,
            absences: 0,
        }
    }

    /// Counts activity seen while polling.
    #[inline(always)]
    pub fn note(&mut self, word: &AtomicU64, activity: u32) {
        if self.activity < BUSY {
            crate::ring::unlikely();
            self.activity += activity;
            if self.activity >= BUSY && self.may_promise {
                self.promised = true;
                word.store(PROMISED, Relaxed);
            }
        }
    }

    /// Whether leaving would interrupt other CPUs.
    pub fn has_promised(&self) -> bool {
        self.promised
    }

    /// Asks for one call. Look once more after [`Departure::settle`], and after any call either
    /// [`resume`](Self::resume) or leave again.
    pub fn leave(&mut self, word: &AtomicU64, call: Call, departure: &mut Departure) {
        departure.heavy |= std::mem::take(&mut self.promised);
        self.activity = 0;
        self.absences += 1;
        let mode = if call.asleep { ASLEEP } else { DOZING };
        word.store(
            self.absences << 16 | u64::from(call.bit) << 8 | mode,
            Relaxed,
        );
    }

    /// Withdraws the request for a call.
    pub fn resume(&mut self, word: &AtomicU64) {
        if !self.promised {
            word.store(POLLING, Relaxed);
        }
    }
}

/// One fence for any number of watchers that leave together.
#[derive(Default)]
pub struct Departure {
    heavy: bool,
}

impl Departure {
    /// From now on, whatever a notifier has published is either visible or followed by a call.
    pub fn settle(self) -> std::io::Result<()> {
        fence(SeqCst);
        if self.heavy { barrier::heavy() } else { Ok(()) }
    }
}

/// The side that publishes.
pub struct Notifier {
    membarrier: bool,
    answered: u64,
}

impl Notifier {
    pub fn new(membarrier: bool) -> Self {
        Self {
            membarrier,
            answered: POLLING,
        }
    }

    /// To follow each publication. Gives the call to make, once for each absence.
    #[inline(always)]
    pub fn published(&mut self, word: &AtomicU64) -> Option<Call> {
        match self.is_watched(word) {
            true => None,
            false => self.fence_and_look(word),
        }
    }

    /// Whether [`published`](Self::published) has nothing to do.
    #[inline(always)]
    pub fn is_watched(&self, word: &AtomicU64) -> bool {
        barrier::light();
        self.membarrier && word.load(Relaxed) == PROMISED
    }

    #[inline(never)]
    fn fence_and_look(&mut self, word: &AtomicU64) -> Option<Call> {
        fence(SeqCst);
        let seen = word.load(Relaxed);
        if seen == POLLING || seen == PROMISED || seen == self.answered {
            return None;
        }
        self.answered = seen;
        Some(Call {
            bit: (seen >> 8) as u8,
            asleep: seen & 0xff != DOZING,
        })
    }
}
