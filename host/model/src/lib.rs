//! Runs the host's own `gate.rs` under loom.
#![cfg(test)]

#[path = "../../src/sync/gate.rs"]
mod gate;

/// `membarrier`'s contract, that a light and a heavy barrier order as two full fences do.
mod barrier {
    pub use loom::sync::atomic::{AtomicBool, AtomicU8};
    pub use loom::sync::{Mutex, MutexGuard};
    use std::sync::atomic::Ordering::SeqCst;

    pub fn light() {
        loom::sync::atomic::fence(SeqCst);
    }

    pub fn heavy() -> bool {
        light();
        true
    }
}

use gate::Gate;
use loom::{cell::UnsafeCell, sync::Arc, thread};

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

    /// Gives the turn's number, and whether the visitor had left a notice.
    fn call(&self) -> (u32, bool) {
        let is_plain = self.gate.enter();
        if !is_plain {
            self.gate.finish_entering();
        }
        let turn = (self.take_turn(), !is_plain && self.gate.has_notice());
        self.gate.set_notice(false);
        self.gate.leave();
        turn
    }
}

#[test]
fn the_owner_and_the_visitor_are_never_inside_at_once_and_no_notice_is_missed() {
    loom::model(|| {
        let seat = Arc::new(Seat::default());
        let theirs = seat.clone();
        let visitor = thread::spawn(move || {
            let visit = theirs.gate.try_visit()?;
            theirs.gate.set_notice(true);
            visit.is_owner_waiting();
            Some(theirs.take_turn())
        });
        let early = [seat.call(), seat.call()];
        let visited = visitor.join().unwrap();
        for (turn, has_notice) in early.into_iter().chain([seat.call()]) {
            assert_eq!(has_notice, visited == Some(turn - 1));
        }
    });
}
