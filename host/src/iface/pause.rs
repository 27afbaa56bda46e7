//! Letting other threads use the core of a worker that spins with nothing to do.
//!
//! The peer that it waits for may need this very core, so it yields. But a yield to a thread that
//! never yields back costs a whole time slice, and no message cuts that short. So yields are timed,
//! and a [wary](Wariness) thread naps on the worker's descriptor instead. A thread that finds
//! its core its own yields seldom, since the program may be doing useful work between its calls.
//! So does one whose program yields by itself.

use super::wariness::Wariness;
use super::{Presence, wait_readable};
use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A yield that takes this long has let another thread run.
const TAKEN: Duration = Duration::from_micros(10);
/// The program may be waiting for something that does not wake this worker.
const NAP: Duration = Duration::from_micros(200);
/// The kernel's count of switches is read after so many yields.
const CENSUS: u32 = 8;
/// A thread that is alone on its core, or whose program yields, spins for so long between yields.
const SELDOM: Duration = Duration::from_micros(100);
/// The kernel takes a core away less often than this, so more switches are the program's yields.
const PREEMPTION: Duration = Duration::from_micros(100);
/// A count that old says nothing of who wants the core now.
const STALE: Duration = Duration::from_millis(100);

/// A program that pauses in a progress call counts as present for so long.
const LONGEST: Duration = Duration::from_millis(10);

/// What the kernel's count of switches says of a thread's core. A quick yield may have gone to a
/// thread that yielded straight back, which only this shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Company {
    Unknown,
    Alone,
    /// Most yields let another thread run.
    Crowded,
    /// The same, and the program yields between its calls.
    ProgramYields,
}

/// What a thread has learnt of its core, whichever workers it polls.
#[derive(Clone, Copy)]
pub(super) struct Core {
    /// When one of its workers last moved anything.
    pub busy_at: Option<Instant>,
    /// Whether yields let another thread run.
    pub is_shared: bool,
    pub company: Company,
    pub wariness: Wariness,
    pub spins_until: Option<Instant>,
    /// The kernel's count of switches when it was last read, and the yields since.
    pub census: Option<(i64, Instant)>,
    pub yields: u32,
}

thread_local! {
    pub(super) static CORE: Cell<Core> = const { Cell::new(Core::UNKNOWN) };
}

impl Core {
    const UNKNOWN: Self = Self {
        busy_at: None,
        is_shared: false,
        company: Company::Unknown,
        wariness: Wariness::NONE,
        spins_until: None,
        census: None,
        yields: 0,
    };

    fn note_yield(&mut self, took: Duration, now: Instant, switches: impl FnOnce() -> i64) {
        self.yields += 1;
        if self.yields == CENSUS || self.company == Company::Alone {
            self.take_census(switches(), now);
        }
        self.is_shared = took > TAKEN || self.is_crowded(|| now);
        self.wariness.note_yield(took, self.is_shared, now);
        match self.company {
            Company::Alone if !self.is_shared => self.spins_until = Some(now + SELDOM),
            Company::ProgramYields => self.spins_until = Some(now + SELDOM),
            _ => {}
        }
    }

    fn take_census(&mut self, count: i64, now: Instant) {
        let yields = std::mem::take(&mut self.yields);
        let Some((before, then)) = self.census.replace((count, now)) else {
            return;
        };
        let preemptions = (now - then).div_duration_f32(PREEMPTION) as i64;
        self.company = match count - before {
            0 => Company::Alone,
            _ if yields < CENSUS || now - then > STALE => Company::Unknown,
            switches if switches > i64::from(yields + 1) + preemptions => Company::ProgramYields,
            switches if 2 * switches > yields.into() => Company::Crowded,
            _ => Company::Unknown,
        };
    }

    pub fn is_crowded(&self, now: impl FnOnce() -> Instant) -> bool {
        matches!(self.company, Company::Crowded | Company::ProgramYields)
            && self.census.is_some_and(|(_, at)| now() - at <= STALE)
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

/// Whether other threads keep wanting this one's core, so that peers too will be slow to answer.
pub(crate) fn is_crowded() -> bool {
    CORE.get().is_crowded(Instant::now)
}

/// Whether this thread should nap and not yield.
pub(crate) fn is_wary() -> bool {
    CORE.get().wariness.is_wary(Instant::now)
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
        let has_work = self.descriptor.map(|it| wait_readable(it, Some(NAP)));
        if has_work.is_none() {
            std::thread::yield_now();
        }
        let (now, mut core) = (Instant::now(), CORE.get());
        self.presence.note(now);
        match has_work {
            Some(has_work) => core.spins_until = core.wariness.note_nap(has_work, now),
            None => core.note_yield(now - start, now, switches),
        }
        CORE.set(core);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The core after two counts, with so many switches in each eight quick yields that far apart.
    fn core_after(switches: i64, gap: Duration) -> Core {
        let (mut core, start) = (Core::UNKNOWN, Instant::now());
        for done in 1..=2 * CENSUS {
            let count = || i64::from(done / CENSUS) * switches;
            core.note_yield(TAKEN / 10, start + done * gap, count);
        }
        core
    }

    #[test]
    fn the_kernels_count_tells_who_else_yields() {
        use Company::*;
        let (soon, late) = (TAKEN, 10 * PREEMPTION);
        for (switches, gap, company, is_shared) in [
            (0, soon, Alone, false),
            (1, soon, Unknown, false),
            (8, soon, Crowded, true),
            (16, late, Crowded, true),
            (16, STALE, Unknown, false),
            (16, soon, ProgramYields, true),
        ] {
            let core = core_after(switches, gap);
            assert_eq!((core.company, core.is_shared), (company, is_shared));
            let yields_seldom = matches!(company, Alone | ProgramYields);
            assert_eq!(core.spins_until.is_some(), yields_seldom);
        }
    }

    #[test]
    fn a_thread_that_has_stopped_yielding_stops_counting_as_crowded() {
        let core = core_after(8, TAKEN);
        let (_, counted_at) = core.census.unwrap();
        assert!(core.is_crowded(|| counted_at + STALE));
        assert!(!core.is_crowded(|| counted_at + 2 * STALE));
    }

    #[test]
    fn one_switch_ends_the_spinning_of_a_thread_that_was_alone() {
        let mut core = core_after(0, TAKEN);
        let until = core.spins_until.unwrap();
        core.note_yield(TAKEN / 10, until, || 1);
        assert_eq!(
            (core.company, core.spins_until),
            (Company::Unknown, Some(until))
        );
    }
}
