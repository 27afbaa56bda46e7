//! Deciding which interfaces each progress call polls.
//!
//! Hot interfaces are polled every time. The others wait for a sweep, which polls them all, so that
//! an open TCP listener does not tax shared memory. Even the clock is read only now and then.

use super::pause::{CORE, Company, Core};
use super::{LOOPBACK, Presence};
use std::sync::Arc;
use std::time::{Duration, Instant};

const SWEEP_PERIOD: Duration = Duration::from_micros(250);
/// The same on a shared core, where the worker runs for only a part of that time.
const SHARED_SWEEP_PERIOD: Duration = Duration::from_millis(1);
/// How long a costly interface stays hot after its last traffic, while a cheap one is in use.
const COOLING: Duration = Duration::from_millis(10);
/// The most calls between two looks at the clock.
const MAX_STRIDE: u32 = 128;
/// A program that does not poll for this long has taken a break.
const BREAK: Duration = Duration::from_millis(1);
/// So has one whose gaps of this length add up to as much, since they are long enough for help.
const GAP: Duration = Duration::from_micros(250);
/// A program whose calls take this long on average is doing work of its own between them.
const SPINNING_CALL: Duration = Duration::from_micros(20);
/// On a shared core, one whose calls take this long probably yields between them itself. Where it
/// does, yields of ours would only double the switches, so they wait until it has been idle for so long.
const YIELDING_CALL: Duration = Duration::from_micros(3);
const YIELDING_PATIENCE: Duration = Duration::from_micros(200);
/// A nap waits for so many idle calls, since slow ones are likely to have the program's work between them.
const WARY_CALLS: u32 = 1024;
/// The most calls between two yields while other threads want this core. They take far less time
/// than a switch, and a peer that is running may answer within them.
const SHARED_STRIDE: u32 = 32;
/// The same where several take turns and only the library yields, even just after some work.
const CROWDED_STRIDE: u32 = 8;

/// What a look at the clock tells a progress call.
#[derive(Default)]
pub(crate) struct Look {
    /// The time, if it should sweep.
    pub sweep: Option<Instant>,
    /// Whether it should end with a pause if it finds nothing to do.
    pub is_weary: bool,
    /// For how long nothing has moved.
    pub idle: Duration,
    /// Whether the program is likely to give up its core if this call finds nothing.
    pub may_lose_core: bool,
}

struct Warmth {
    is_cheap: bool,
    is_hot: bool,
    /// Whether anything has moved since the last sweep.
    stirred: bool,
    last_stirred: Option<Instant>,
}

/// Tells whoever stands in for an absent program that this one polls.
struct Heartbeat {
    due: Instant,
    /// The length of the program's gaps since the last beat.
    away: Duration,
    beat: Box<dyn FnMut(bool) -> Instant + Send>,
}

impl Heartbeat {
    fn note_look(&mut self, elapsed: Duration, now: Instant) {
        if elapsed >= GAP {
            self.away += elapsed;
        }
        if now >= self.due {
            self.due = (self.beat)(std::mem::take(&mut self.away) < BREAK);
        }
    }
}

pub(crate) struct Schedule {
    /// Counts progress calls.
    calls: u64,
    /// Calls left until the next look at the clock, and how many that was at first.
    countdown: u32,
    stride: u32,
    is_called_often: bool,
    /// Whether anything has moved since the last look.
    moved: bool,
    /// The hot interfaces, but for the primary one, with which every call starts anyway.
    hot: Vec<usize>,
    primary: usize,
    warmth: Vec<Warmth>,
    last_sweep: Option<Instant>,
    moved_at: Instant,
    /// The same for work that was not futile.
    idle_since: Instant,
    yield_after: Duration,
    presence: Arc<Presence>,
    heartbeat: Option<Heartbeat>,
}

impl Schedule {
    pub(super) fn new(
        cheap: impl Iterator<Item = bool>,
        primary: usize,
        yield_after: Duration,
    ) -> Self {
        let (now, warmth) = (Instant::now(), |is_cheap| Warmth {
            is_cheap,
            is_hot: false,
            stirred: false,
            last_stirred: None,
        });
        Self {
            calls: 1,
            countdown: 1,
            stride: 1,
            is_called_often: false,
            moved: false,
            hot: Vec::new(),
            primary,
            warmth: cheap.map(warmth).collect(),
            last_sweep: None,
            moved_at: now,
            idle_since: now,
            yield_after,
            presence: Arc::default(),
            heartbeat: None,
        }
    }

    #[inline(always)]
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Counts a progress call, and says whether it has more to poll than the primary interface.
    #[inline(always)]
    pub fn count_call(&mut self) -> bool {
        self.calls += 1;
        self.countdown -= 1;
        self.countdown == 0 || !self.hot.is_empty()
    }

    #[inline(always)]
    pub fn look_is_due(&self) -> bool {
        self.countdown == 0
    }

    /// Whether the program's progress calls come less than about a microsecond apart.
    #[inline(always)]
    pub fn is_called_often(&self) -> bool {
        self.is_called_often
    }

    pub fn presence(&self) -> &Arc<Presence> {
        &self.presence
    }

    /// Has progress calls run `beat`, each time at the time that it last gave. It is told whether
    /// the program has polled without a break since.
    pub fn set_heartbeat(&mut self, beat: impl FnMut(bool) -> Instant + Send + 'static) {
        self.heartbeat = Some(Heartbeat {
            due: Instant::now(),
            away: BREAK,
            beat: Box::new(beat),
        });
    }

    /// Whether anything has been sent or polled since [`take_movement`](Self::take_movement), or
    /// since the last look at the clock.
    pub fn has_moved(&self) -> bool {
        self.moved
    }

    pub fn take_movement(&mut self) {
        if std::mem::take(&mut self.moved) {
            self.moved_at = Instant::now();
            self.idle_since = self.moved_at;
        }
    }

    #[inline(always)]
    pub fn hot(&self, place: usize) -> Option<usize> {
        self.hot.get(place).copied()
    }

    /// Has the next call sweep.
    pub fn hurry(&mut self) {
        (self.countdown, self.stride) = (1, 1);
        self.last_sweep = None;
    }

    #[inline(always)]
    pub fn note_movement(&mut self) {
        self.moved = true;
    }

    /// Notes traffic on an interface.
    #[inline(always)]
    pub(super) fn stir(&mut self, index: usize) {
        let warmth = &mut self.warmth[index];
        (warmth.stirred, self.moved) = (true, true);
        if !std::mem::replace(&mut warmth.is_hot, true) && index != self.primary {
            self.hot.push(index);
        }
    }

    pub(super) fn cool(&mut self, index: usize) {
        self.warmth[index].is_hot = false;
        self.hot.retain(|&other| other != index);
    }

    /// Work since the last look that `was_futile` is no reason to keep the core.
    #[cold]
    pub fn look_at_clock(&mut self, was_futile: bool) -> Look {
        let (now, core) = (Instant::now(), CORE.get());
        // Since the last look or pause, as a pause says nothing of how often the program calls.
        let elapsed = self.presence.absence(now);
        let per_call = elapsed / self.stride;
        // Aim for a look every few microseconds, however often that is.
        self.stride = match elapsed.as_micros() {
            0..4 => (self.stride * 2).min(MAX_STRIDE),
            4..16 => self.stride,
            _ if elapsed < BREAK => self.stride.div_ceil(2),
            _ => 1,
        };
        self.is_called_often = self.stride >= 16;
        if let Some(heartbeat) = &mut self.heartbeat {
            heartbeat.note_look(elapsed, now);
        }
        if self.moved {
            self.moved_at = now;
        }
        self.moved &= !was_futile;
        // A busy worker will not yield, so it has no need to look often.
        if core.is_shared && !self.moved {
            self.stride = self.stride.min(SHARED_STRIDE);
        }
        let program_yields = per_call >= YIELDING_CALL || core.company == Company::ProgramYields;
        if core.is_crowded(|| now) && !program_yields {
            self.stride = self.stride.min(CROWDED_STRIDE);
        }
        self.countdown = self.stride;
        let is_wary = core.wariness.is_wary(|| now);
        let patience = match core.is_shared && !is_wary {
            // A program that spins on a lock never waits long enough to yield.
            true if program_yields && !was_futile => self.yield_after.max(YIELDING_PATIENCE),
            true if self.yield_after != Duration::MAX => Duration::ZERO,
            _ if is_wary => self.yield_after.max(WARY_CALLS * per_call),
            _ => self.yield_after,
        };
        let has_moved = std::mem::take(&mut self.moved);
        if has_moved {
            self.idle_since = now;
            CORE.set(Core {
                busy_at: Some(now),
                ..core
            });
        }
        // A thread that naps on this worker would leave its other ones waiting.
        let idle_since = core
            .busy_at
            .filter(|_| is_wary)
            .map_or(self.idle_since, |at| at.max(self.idle_since));
        let may_pause =
            per_call < SPINNING_CALL && core.spins_until.is_none_or(|until| now >= until);
        let is_weary = !has_moved && may_pause && now - idle_since >= patience;
        self.presence.note(now);
        let period = match core.is_shared {
            true => SHARED_SWEEP_PERIOD,
            false => SWEEP_PERIOD,
        };
        let is_due = self.last_sweep.is_none_or(|last| now - last >= period);
        Look {
            sweep: is_due.then(|| *self.last_sweep.insert(now)),
            is_weary,
            idle: now - self.moved_at,
            may_lose_core: core.is_shared && program_yields,
        }
    }

    /// After a sweep. A plugin's cheap interfaces stay hot for good, and so do the others while
    /// they have connections and no cheap one could suffer.
    pub fn cool_the_quiet(&mut self, now: Instant, has_connections: impl Fn(usize) -> bool) {
        let crowded = (self.warmth.iter().skip(LOOPBACK + 1)).any(|it| it.is_hot && it.is_cheap);
        for index in 0..self.warmth.len() {
            let warmth = &mut self.warmth[index];
            if std::mem::take(&mut warmth.stirred) {
                warmth.last_stirred = Some(now);
            } else if warmth.is_hot
                && (!warmth.is_cheap || index == LOOPBACK)
                && warmth.last_stirred.is_some_and(|last| now - last > COOLING)
            {
                warmth.last_stirred = Some(now);
                if crowded || !has_connections(index) {
                    self.cool(index);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::{Receiver, channel};

    /// One whose next look seems to follow the last at once, however slow this thread is.
    fn just_polled(yield_after: Duration) -> Schedule {
        let schedule = Schedule::new([true].into_iter(), 0, yield_after);
        (schedule.presence).note(Instant::now() + Duration::from_secs(3600));
        schedule
    }

    /// One that beats so often, and whether each beat was steady.
    fn with_heartbeat(period: Duration) -> (Schedule, Receiver<bool>) {
        let mut schedule = Schedule::new([true].into_iter(), 0, Duration::MAX);
        let (beats, heard) = channel();
        schedule.set_heartbeat(move |is_steady| {
            beats.send(is_steady).unwrap();
            Instant::now() + period
        });
        (schedule, heard)
    }

    #[test]
    fn only_an_idle_worker_looks_at_the_clock_often_on_a_shared_core() {
        CORE.set(Core {
            is_shared: true,
            ..CORE.get()
        });
        for is_busy in [false, true] {
            let mut schedule = just_polled(Duration::MAX);
            (schedule.stride, schedule.moved) = (MAX_STRIDE, is_busy);
            schedule.look_at_clock(false);
            assert_eq!(
                schedule.stride,
                if is_busy { MAX_STRIDE } else { SHARED_STRIDE }
            );
        }
    }

    #[test]
    fn a_crowded_worker_looks_soon_after_work_unless_its_program_yields() {
        use Company::*;
        for (company, stride) in [(Crowded, CROWDED_STRIDE), (ProgramYields, MAX_STRIDE)] {
            let later = Instant::now() + Duration::from_secs(3600);
            CORE.set(Core {
                company,
                census: Some((0, later)),
                ..CORE.get()
            });
            let mut schedule = just_polled(Duration::MAX);
            (schedule.stride, schedule.moved) = (MAX_STRIDE, true);
            schedule.look_at_clock(false);
            assert_eq!(schedule.stride, stride);
            assert!(schedule.is_called_often());
        }
    }

    #[test]
    fn slow_calls_put_off_a_nap_but_not_a_yield() {
        for is_wary in [false, true] {
            let (mut core, hour) = (CORE.get(), Duration::from_secs(3600));
            if is_wary {
                core.wariness.note_yield(hour, true, Instant::now() + hour);
            }
            CORE.set(core);
            let mut schedule = Schedule::new([true].into_iter(), 0, Duration::ZERO);
            // On a slow machine some looks come too late for any pause.
            let mut looks = (0..200).map(|_| {
                schedule.presence.note(Instant::now());
                (schedule.stride, schedule.idle_since) = (MAX_STRIDE, Instant::now());
                std::thread::sleep(GAP);
                schedule.look_at_clock(false)
            });
            assert_eq!(looks.any(|look| look.is_weary), !is_wary);
        }
    }

    #[test]
    fn futile_work_gives_up_at_once_only_a_core_that_others_want() {
        for (is_shared, was_futile) in [(false, true), (true, false), (true, true)] {
            CORE.set(Core {
                is_shared,
                ..CORE.get()
            });
            let mut schedule = just_polled(Duration::from_secs(3600));
            schedule.moved = true;
            let look = schedule.look_at_clock(was_futile);
            assert_eq!(look.is_weary, is_shared && was_futile);
            assert_eq!(look.idle, Duration::ZERO);
        }
    }

    #[test]
    fn only_a_program_that_yields_on_a_shared_core_is_expected_to_lose_it() {
        use Company::*;
        for (is_shared, company) in [(false, Alone), (true, Crowded), (true, ProgramYields)] {
            CORE.set(Core {
                is_shared,
                company,
                ..CORE.get()
            });
            let mut schedule = just_polled(Duration::MAX);
            let look = schedule.look_at_clock(false);
            assert_eq!(look.may_lose_core, company == ProgramYields);
        }
    }

    #[test]
    fn a_heartbeat_is_steady_only_after_polling_without_a_break() {
        let (mut schedule, heard) = with_heartbeat(Duration::ZERO);
        for has_paused in [false, false, true, false] {
            (schedule.presence).note(Instant::now() + Duration::from_secs(3600));
            if has_paused {
                schedule.presence.note(Instant::now());
                std::thread::sleep(BREAK);
            }
            schedule.look_at_clock(false);
        }
        assert_eq!(Vec::from_iter(heard.try_iter()), [false, true, false, true]);
    }

    #[test]
    fn short_gaps_add_up_to_a_break() {
        let (mut schedule, heard) = with_heartbeat(4 * BREAK);
        let polls = std::iter::repeat_with(|| {
            std::thread::sleep(GAP);
            schedule.look_at_clock(false);
            heard.try_recv()
        });
        assert_eq!(Vec::from_iter(polls.flatten().take(3)), [false; 3]);
    }

    #[test]
    fn a_quiet_costly_interface_cools_only_beside_a_cheap_one() {
        for beside_a_cheap_one in [false, true] {
            let mut schedule = Schedule::new([true, true, false].into_iter(), 1, Duration::MAX);
            schedule.stir(2);
            if beside_a_cheap_one {
                schedule.stir(1);
            }
            let start = Instant::now();
            schedule.cool_the_quiet(start, |_| true);
            assert_eq!((schedule.hot(0), schedule.hot(1)), (Some(2), None));
            schedule.cool_the_quiet(start + 2 * COOLING, |_| true);
            assert_eq!(schedule.hot(0).is_none(), beside_a_cheap_one);
        }
    }
}
