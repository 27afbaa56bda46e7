//! Runs the host's own `gate.rs` under loom.
#![cfg(test)]

#[path = "../../src/sync/gate.rs"]
mod gate;

/// `membarrier`'s contract, that a light and a heavy barrier order as two full fences do.
mod barrier {
    pub use loom::sync::atomic::{AtomicBool, AtomicU8, fence};
    pub use loom::sync::{Mutex, MutexGuard};
    use std::{cell::Cell, sync::atomic::Ordering::SeqCst};

    std::thread_local! {
        /// With no heavy barrier a light one orders nothing. loom runs all its threads on this one.
        pub static HAS_HEAVY: Cell<bool> = const { Cell::new(true) };
    }

    pub fn light() {
        heavy();
    }

    pub fn heavy() -> bool {
        HAS_HEAVY.get().then(|| fence(SeqCst)).is_some()
    }
}

use gate::Gate;
use loom::{cell::UnsafeCell, sync::Arc, thread};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The count stands for the worker. loom fails the model if two threads reach it with no order.
#[derive(Default)]
struct Seat {
    gate: Gate,
    turns: UnsafeCell<u32>,
}

impl Seat {
    fn take_turn(&self) -> u32 {
        // SAFETY: this is what the model checks.
        self.turns.with_mut(|turns| unsafe {
            *turns += 1;
            *turns
        })
    }

    fn visit(&self) -> Option<u32> {
        let visit = self.gate.try_visit()?;
        self.gate.set_notice(true);
        visit.is_owner_waiting();
        Some(self.take_turn())
    }

    /// Leaves that notice. Gives the turn's number, and whether it found one.
    fn call(&self, notice: bool) -> (u32, bool) {
        let is_plain = self.gate.enter();
        if !is_plain {
            self.gate.finish_entering();
        }
        let turn = (self.take_turn(), !is_plain && self.gate.has_notice());
        self.gate.set_notice(notice);
        self.gate.leave();
        turn
    }
}

/// Runs two visits beside the owner's calls, and checks that each call sees the notices that are due.
/// `wishes` are the notices that the owner leaves: at the start, and after each of its first two calls.
fn race(wishes: [bool; 3]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    let entries = std::sync::Arc::new(AtomicUsize::new(0));
    let most = entries.clone();
    model.check(move || {
        let seat = Arc::new(Seat::default());
        seat.gate.set_notice(wishes[0]);
        let theirs = seat.clone();
        let visitor = thread::spawn(move || [theirs.visit(), theirs.visit()]);
        let early = [seat.call(wishes[1]), seat.call(wishes[2])];
        let visits = visitor.join().unwrap();
        let calls = early.into_iter().chain([seat.call(false)]);
        for ((turn, has_notice), wish) in calls.zip(wishes) {
            assert_eq!(has_notice, wish || visits.contains(&Some(turn - 1)));
        }
        most.fetch_max(visits.iter().flatten().count(), Relaxed);
    });
    assert_eq!(entries.load(Relaxed), 2, "the visitor never got in twice");
}

#[test]
fn the_owner_and_the_visitor_are_never_inside_at_once_and_no_notice_is_missed() {
    race([false, false, false]);
    race([true, false, true]);
}

#[test]
fn a_visitor_that_finds_a_notice_needs_no_heavy_barrier() {
    barrier::HAS_HEAVY.set(false);
    race([true, true, false]);
    race([false, true, false]);
}
