//! Mutual exclusion between an owner, who comes often, and a visitor, who gives way to it.

use super::barrier::{AtomicBool, AtomicU8, Mutex, MutexGuard, fence, heavy, light};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// A visitor is inside, or is about to look whether the owner is.
const VISITED: u8 = 1;
/// Whoever was last inside wants the owner's calls to take their slow path.
const NOTICE: u8 = 2;

#[derive(Default)]
pub(crate) struct Gate {
    is_owner_inside: AtomicBool,
    flags: AtomicU8,
    /// Held by a visitor, so that the owner can sleep while it waits.
    visit: Mutex<()>,
}

/// The visitor is inside while this lives.
pub(crate) struct Visit<'a> {
    gate: &'a Gate,
    _held: MutexGuard<'a, ()>,
}

impl Gate {
    /// The owner is inside after `true`. After `false` it must call [`finish_entering`](Self::finish_entering).
    #[inline(always)]
    pub fn enter(&self) -> bool {
        self.is_owner_inside.store(true, Relaxed);
        light();
        self.flags.load(Acquire) == 0
    }

    pub fn finish_entering(&self) {
        fence(SeqCst);
        if self.is_visited() {
            drop(self.visit.lock());
        }
    }

    #[inline(always)]
    pub fn leave(&self) {
        self.is_owner_inside.store(false, Release);
    }

    pub fn is_visited(&self) -> bool {
        self.flags.load(Acquire) & VISITED != 0
    }

    #[inline(always)]
    pub fn has_notice(&self) -> bool {
        self.flags.load(Relaxed) & NOTICE != 0
    }

    /// For whoever is inside.
    pub fn set_notice(&self, notice: bool) {
        match notice {
            _ if notice == self.has_notice() => {}
            true => _ = self.flags.fetch_or(NOTICE, Release),
            false => _ = self.flags.fetch_and(!NOTICE, Relaxed),
        }
    }

    /// Lets the one visitor in, unless the owner is there.
    pub fn try_visit(&self) -> Option<Visit<'_>> {
        if self.is_owner_inside.load(Relaxed) {
            return None;
        }
        let _held = self.visit.lock().unwrap_or_else(PoisonError::into_inner);
        let visit = Visit { gate: self, _held };
        // After a notice the owner fences for itself, so its core need not be interrupted.
        let has_notice = self.flags.fetch_or(VISITED, Acquire) & NOTICE != 0;
        fence(SeqCst);
        ((has_notice || heavy()) && !self.is_owner_inside.load(Acquire)).then_some(visit)
    }
}

impl Visit<'_> {
    pub fn is_owner_waiting(&self) -> bool {
        self.gate.is_owner_inside.load(Relaxed)
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.gate.flags.fetch_and(!VISITED, Release);
    }
}
