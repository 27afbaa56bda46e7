//! Letting other threads use the core of a worker that spins with nothing to do.
//!
//! The peer that it waits for may need this very core, so it yields. But a yield to a thread that
//! never yields back costs a whole time slice, and no message cuts that short. So yields are timed,
//! and after a dear one the worker naps on its descriptor instead for a while.

use super::{Presence, wait_readable};
use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A yield that takes this long has let another thread run.
const TAKEN: Duration = Duration::from_micros(10);
const DEAR: Duration = Duration::from_millis(1);
/// How long naps stand in for yields after a dear one.
const WARY: Duration = Duration::from_millis(200);
/// The program may be waiting for something that does not wake this worker.
const NAP: Duration = Duration::from_micros(200);
/// How long it then spins if nothing came, since the program may be computing between its calls.
const AFTER_IDLE_NAP: Duration = Duration::from_micros(400);

/// A program that pauses in a progress call counts as present for so long.
const LONGEST: Duration = Duration::from_millis(10);

/// What a thread has learnt of its core, whichever workers it polls.
#[derive(Clone, Copy)]
pub(super) struct Core {
    /// When one of its workers last moved anything.
    pub busy_at: Option<Instant>,
    /// Whether the last yield let another thread run.
    pub is_shared: bool,
    pub wary_until: Option<Instant>,
    pub spins_until: Option<Instant>,
}

thread_local! {
    pub(super) static CORE: Cell<Core> = const {
        Cell::new(Core { busy_at: None, is_shared: false, wary_until: None, spins_until: None })
    };
}

/// Whether this thread should nap and not yield.
pub(crate) fn is_wary() -> bool {
    CORE.get()
        .wary_until
        .is_some_and(|until| Instant::now() < until)
}

/// A short wait that an idle worker asks for, to be taken with no lock held.
#[derive(Debug)]
#[must_use]
pub struct Pause {
    presence: Arc<Presence>,
    /// What to nap on, in place of a yield.
    descriptor: Option<Arc<OwnedFd>>,
}

impl Pause {
    pub(crate) fn new(presence: Arc<Presence>, descriptor: Option<Arc<OwnedFd>>) -> Self {
        Self {
            presence,
            descriptor,
        }
    }

    /// Yields, or sleeps for a fraction of a millisecond unless the worker gets work.
    pub fn take(self) {
        let start = Instant::now();
        self.presence.note(start + LONGEST);
        if let Some(descriptor) = self.descriptor {
            wait_readable(descriptor, Some(NAP));
            let now = Instant::now();
            CORE.set(Core {
                spins_until: (now - start >= NAP).then(|| now + AFTER_IDLE_NAP),
                ..CORE.get()
            });
            return self.presence.note(now);
        }
        std::thread::yield_now();
        let took = start.elapsed();
        self.presence.note(start + took);
        CORE.set(Core {
            is_shared: took > TAKEN,
            wary_until: (took > DEAR).then(|| start + took + WARY),
            ..CORE.get()
        });
    }
}
