//! Letting other threads use the core of a worker that spins with nothing to do.
//!
//! The peer that it waits for may need this very core, so it yields. But a yield to a thread that
//! never yields back costs a whole time slice, and no message cuts that short. So yields are timed,
//! and after a dear one the worker naps on its descriptor instead for a while. A thread that finds
//! its core its own yields seldom, since the program may be doing useful work between its calls.

use super::{Presence, wait_readable};
use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A yield that takes this long has let another thread run.
const TAKEN: Duration = Duration::from_micros(10);
const DEAR: Duration = Duration::from_millis(1);
/// How long naps stand in for yields after a dear one. That may have been a passing burst of other
/// work, so the first spell is short, and each that is soon followed by another dear yield grows.
const SPELLS: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(400));
const SOON: Duration = Duration::from_millis(20);
/// The program may be waiting for something that does not wake this worker.
const NAP: Duration = Duration::from_micros(200);
/// How long it then spins if nothing came, since the program may be computing between its calls.
const AFTER_IDLE_NAP: Duration = Duration::from_micros(400);
/// After so many yields in a row that let nobody run, a thread spins for so long before each.
const ALONE: (u32, Duration) = (8, Duration::from_micros(100));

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
    /// The length and the end of the last wary spell.
    pub spell: Option<(Duration, Instant)>,
    pub spins_until: Option<Instant>,
    /// How many yields in a row were quick, and the kernel's count of switches when it was last read.
    pub quick_yields: u32,
    pub switches: i64,
}

thread_local! {
    pub(super) static CORE: Cell<Core> = const { Cell::new(Core::UNKNOWN) };
}

impl Core {
    const UNKNOWN: Self = Self {
        busy_at: None,
        is_shared: false,
        wary_until: None,
        spell: None,
        spins_until: None,
        quick_yields: 0,
        switches: -1,
    };

    /// A quick yield may have gone to a thread that yielded straight back, which only the kernel's
    /// count of `switches` shows.
    fn note_yield(&mut self, took: Duration, now: Instant, switches: impl FnOnce() -> i64) {
        self.is_shared = took > TAKEN;
        self.wary_until = (took > DEAR).then(|| {
            let last = self.spell.filter(|&(_, end)| now - took < end + SOON);
            let length = last.map_or(SPELLS.0, |(length, _)| SPELLS.1.min(5 * length));
            self.spell.insert((length, now + length)).1
        });
        self.quick_yields = if self.is_shared {
            0
        } else {
            ALONE.0.min(self.quick_yields + 1)
        };
        if self.quick_yields == ALONE.0 {
            let switches = switches();
            match std::mem::replace(&mut self.switches, switches) == switches {
                true => self.spins_until = Some(now + ALONE.1),
                false => self.quick_yields = 0,
            }
        }
    }
}

/// How often the kernel has given this thread's core to another.
fn switches() -> i64 {
    // SAFETY: all zeros are a valid `rusage`, which the call may fill.
    unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nivcsw
    }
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
        let mut core = CORE.get();
        core.note_yield(took, start + took, switches);
        CORE.set(core);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naps_stand_in_for_longer_only_while_yields_stay_dear() {
        let (mut core, mut now) = (Core::UNKNOWN, Instant::now());
        let spells = [0, 0, 1, 0, 0, 100].map(|cheap_for| {
            now += Duration::from_millis(cheap_for) + 2 * DEAR;
            core.note_yield(2 * DEAR, now, || 0);
            let start = std::mem::replace(&mut now, core.wary_until.unwrap());
            (now - start).as_millis()
        });
        assert_eq!(spells, [4, 20, 100, 400, 400, 4]);
    }

    #[test]
    fn a_thread_yields_seldom_only_while_the_kernel_counts_no_switch() {
        let (now, quick) = (Instant::now(), Duration::from_micros(1));
        for is_alone in [true, false] {
            let mut core = Core::UNKNOWN;
            for count in 0..2 * i64::from(ALONE.0) {
                core.note_yield(quick, now, || if is_alone { 0 } else { count });
            }
            assert_eq!(core.spins_until, is_alone.then(|| now + ALONE.1));
            core.note_yield(2 * TAKEN, now + ALONE.1, || 0);
            core.note_yield(quick, now + ALONE.1, || 0);
            assert!(core.spins_until.is_none_or(|until| until == now + ALONE.1));
        }
    }
}
