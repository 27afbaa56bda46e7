//! One worker, and its hand-over between its owner and the thread.
//!
//! The thread looks in seldom, so that a program which polls does not feel it. After a visit that
//! moved something long before the program came back, it looks in again very soon, and then ever
//! more seldom. So a program that alternates computing and communicating is served at once.
//! Between the seldom looks, a peer's traffic or its knock can call the thread once. A program that
//! polls without a break puts those looks off, since a wake-up costs far more than setting a timer.

use super::agenda::Due;
use super::{Station, fork};
use crate::iface::Presence;
use crate::sync::Gate;
use crate::worker::{Rest, Worker};
use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A program that has not polled for this long is elsewhere.
const ABSENCE: Duration = Duration::from_micros(40);
/// The least and the most time between two looks, in microseconds.
const PERIODS: (u64, u64) = (50, 20_000);
/// A look is put off this long before it is due.
const LEAD: Duration = Duration::from_millis(5);
/// The longest that it is put off.
const TRUST: Duration = Duration::from_millis(500);
/// The thread answers so many calls in a row that find the program present, and then one for each
/// [`TRUST`]. In between it does not listen, and so its looks are not put off.
const VAIN_CALLS_AT_ONCE: u32 = 4;
/// From this period on, the thread listens for a call between two looks.
const LISTENING_PERIOD: u64 = 800;
/// A visit was worth its cost if it moved something this long before the program came back.
const WORTH: Duration = Duration::from_micros(250);
/// The longest visit while other workers may be waiting.
const TURN: Duration = Duration::from_micros(500);

/// What one of the owner's calls was.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    /// A progress call, with whether it moved anything.
    Progress(bool),
    Other,
    /// It left no work, or is itself about sleeping.
    Inert,
}

pub(crate) struct Seat {
    gate: Gate,
    inside: UnsafeCell<Inside>,
    presence: Arc<Presence>,
    period: AtomicU64,
    /// The thread was called while the program seemed present, and is about to look once more.
    is_in_doubt: AtomicBool,
    vain_calls: Mutex<VainCalls>,
    /// With this seat's number there.
    station: Option<(Arc<Station>, u64)>,
}

struct Inside {
    worker: ManuallyDrop<Worker>,
    is_closed: bool,
    /// Whether the thread has been here since the owner was, and when it first helped.
    is_visited: bool,
    served_at: Option<Instant>,
}

// SAFETY: the gate lets one thread at a time inside, and a worker may move between threads.
unsafe impl Sync for Seat where Worker: Send {}

impl Seat {
    pub fn new(mut worker: Worker, station: Option<&Arc<Station>>) -> Arc<Self> {
        if station.is_some() {
            fork::go_first(worker.rx.locals.iter().map(|it| &it.transport[..]));
        }
        let make = |station: Option<(Arc<Station>, u64)>| {
            if let Some((station, number)) = station.clone() {
                (worker.ifaces.schedule).set_heartbeat(move |is_steady| {
                    let at = next_seldom_look();
                    if is_steady && station.is_here() {
                        station.put_off(number, at);
                    }
                    at - LEAD
                });
            }
            Arc::new(Self {
                gate: Gate::default(),
                presence: worker.ifaces.schedule.presence().clone(),
                inside: UnsafeCell::new(Inside {
                    worker: ManuallyDrop::new(worker),
                    is_closed: false,
                    is_visited: false,
                    served_at: None,
                }),
                period: AtomicU64::new(PERIODS.1),
                is_in_doubt: AtomicBool::new(false),
                vain_calls: Mutex::default(),
                station,
            })
        };
        let seat = match station {
            Some(station) => station.add(|number| make(Some((station.clone(), number)))),
            None => make(None),
        };
        seat.look_again(1, Duration::ZERO);
        seat
    }

    /// Runs one of the owner's calls, which must not unwind. `kind` says what it was.
    ///
    /// # Safety
    /// Only the one owner may call this, not from within `run`, and not after [`close`](Self::close).
    #[inline(always)]
    pub unsafe fn call<R>(
        &self,
        run: impl FnOnce(&mut Worker) -> R,
        kind: impl FnOnce(&R) -> Call,
    ) -> R {
        if !self.gate.enter() {
            // SAFETY: the caller's promise.
            unsafe { self.arrive() };
        }
        // SAFETY: the owner is inside.
        let worker = unsafe { &mut (*self.inside.get()).worker };
        let result = run(worker);
        let kind = kind(&result);
        if !matches!(kind, Call::Inert) && self.gate.has_notice() {
            self.depart(worker, kind);
        }
        self.gate.leave();
        result
    }

    /// The same for a call that may do nothing. It does nothing after a visit of the thread's, or
    /// while the program relies on the descriptor, since both need more steps around it.
    ///
    /// # Safety
    /// As for [`call`](Self::call).
    #[inline(always)]
    pub unsafe fn try_call<R>(&self, run: impl FnOnce(&mut Worker) -> Option<R>) -> Option<R> {
        if self.gate.enter()
            // SAFETY: the owner is inside.
            && let Some(result) = run(unsafe { &mut (*self.inside.get()).worker })
        {
            self.gate.leave();
            return Some(result);
        }
        self.decline();
        None
    }

    /// A call, so that the compiler does not join the two ways out and then test which it was.
    #[cold]
    #[inline(never)]
    extern "C" fn decline(&self) {
        self.gate.leave();
    }

    /// Has the owner's calls keep the descriptor's promise from now on. For a call that is inside.
    pub fn note_armed(&self, worker: &mut Worker) {
        worker.note_armed();
        self.gate.set_notice(true);
    }

    /// # Safety
    /// The owner must have begun to enter.
    #[cold]
    #[inline(never)]
    unsafe fn arrive(&self) {
        self.gate.finish_entering();
        // SAFETY: the owner is inside now.
        let inside = unsafe { &mut *self.inside.get() };
        if std::mem::take(&mut inside.is_visited) {
            inside.worker.take_back();
            let was_worth_it = inside
                .served_at
                .take()
                .is_some_and(|at| at.elapsed() >= WORTH);
            self.look_again(if was_worth_it { 0 } else { 4 }, Duration::ZERO);
        }
        inside.worker.before_armed_call();
        self.gate.set_notice(inside.worker.is_relied_on());
    }

    #[cold]
    #[inline(never)]
    fn depart(&self, worker: &mut Worker, call: Call) {
        let moved = if let Call::Progress(moved) = call {
            Some(moved)
        } else {
            None
        };
        worker.guard(|worker| worker.after_armed_call(moved), drop);
        self.gate.set_notice(worker.is_relied_on());
    }

    /// Drops the worker, on its owner's thread.
    ///
    /// # Safety
    /// As for [`call`](Self::call).
    pub unsafe fn close(&self) {
        self.gate.enter();
        self.gate.finish_entering();
        // SAFETY: the owner is inside, and nobody touches the worker once it is closed.
        unsafe {
            let inside = &mut *self.inside.get();
            inside.is_closed = true;
            self.station()
                .into_iter()
                .for_each(|(station, number)| station.remove(number));
            ManuallyDrop::drop(&mut inside.worker);
        }
        self.gate.leave();
    }

    fn station(&self) -> Option<(&Station, u64)> {
        let (station, number) = self.station.as_ref().filter(|it| it.0.is_here())?;
        Some((station, *number))
    }

    /// Has the thread look in after the last period times `growth`. The longest period may grow to
    /// `trust` while the program polls.
    fn look_again(&self, growth: u64, trust: Duration) {
        let period = (self.period.load(Relaxed) * growth).clamp(PERIODS.0, PERIODS.1);
        self.period.store(period, Relaxed);
        let due = match period == PERIODS.1 {
            true => Due {
                at: next_seldom_look(),
                latest: Instant::now() + trust,
            },
            false => Due::exactly(Instant::now() + Duration::from_micros(period)),
        };
        self.station()
            .into_iter()
            .for_each(|(station, number)| station.schedule(number, Some(due)));
    }

    /// The thread has found the program present. `may_listen` if no `fork` can copy a held lock.
    fn come_back(&self, was_called: bool, was_in_doubt: bool, may_listen: bool) {
        let Some((station, number)) = self.station() else {
            return;
        };
        if was_called && !was_in_doubt {
            // It may have left only just now.
            self.is_in_doubt.store(true, Relaxed);
            let now = Instant::now();
            // One that has been absent for long enough is in a call, which needs time to end.
            let rest = ABSENCE.checked_sub(self.presence.absence(now));
            return station.schedule(number, Some(Due::exactly(now + rest.unwrap_or(ABSENCE))));
        }
        let trust = if was_in_doubt {
            let vain_calls = self.vain_calls.lock();
            (vain_calls.unwrap_or_else(PoisonError::into_inner)).count(Instant::now())
        } else if may_listen && self.period.load(Relaxed) >= LISTENING_PERIOD {
            (self.presence).for_each_descriptor(|it| _ = station.watch(number, it));
            TRUST
        } else {
            Duration::ZERO
        };
        self.look_again(2, trust);
    }

    /// The thread's part: takes the worker over if its program is elsewhere. It `was_called` by one
    /// of the worker's descriptors, or else by its timer.
    pub(super) fn look_in(&self, was_called: bool) {
        let was_in_doubt = self.is_in_doubt.swap(false, Relaxed);
        let (start, no_fork) = (Instant::now(), fork::try_hold_off());
        let is_free = no_fork.is_some() && self.presence.absence(start) >= ABSENCE;
        let is_wanted = was_called || was_in_doubt || self.period.load(Relaxed) < LISTENING_PERIOD;
        let may_stay = || !fork::is_awaited() && start.elapsed() < TURN;
        if !(is_free && self.visit(is_wanted, may_stay)) {
            self.come_back(was_called, was_in_doubt, no_fork.is_some());
        }
    }

    /// Serves the worker while it `may_stay`, unless the owner is inside. Says whether it got in.
    pub fn visit(&self, is_wanted: bool, may_stay: impl Fn() -> bool) -> bool {
        let (start, Some(visit)) = (Instant::now(), self.gate.try_visit()) else {
            return false;
        };
        // SAFETY: the visitor is inside.
        let inside = unsafe { &mut *self.inside.get() };
        if inside.is_closed {
            return true;
        }
        let is_wanted = std::mem::replace(&mut inside.is_visited, true) || is_wanted;
        self.gate.set_notice(true);
        let (has_helped, rest) = inside.worker.guard(
            |worker| worker.serve(is_wanted, || !visit.is_owner_waiting() && may_stay()),
            |_| (false, Rest::ForGood),
        );
        inside.served_at = inside.served_at.or(has_helped.then_some(start));
        // While still inside, since the owner's return sets the next look too.
        self.rest(&mut inside.worker, rest, start);
        true
    }

    /// Has the thread woken for a worker that it has served since `start`.
    fn rest(&self, worker: &mut Worker, rest: Rest, start: Instant) {
        let Some((station, number)) = self.station() else {
            return;
        };
        let when = match rest {
            Rest::None => Some(start),
            Rest::ForGood => None,
            Rest::Until(alarm) => {
                let mut plugins = worker.ifaces.plugins().flatten();
                let is_heard =
                    plugins.all(|it| it.descriptor().is_some_and(|it| station.watch(number, it)));
                let poll = (!is_heard).then_some(Duration::from_micros(PERIODS.1));
                let pause = alarm.into_iter().chain(poll).min();
                pause.map(|pause| Instant::now() + pause)
            }
        };
        station.schedule(number, when.map(Due::exactly));
    }
}

/// The workers that are polled share one wake-up.
fn next_seldom_look() -> Instant {
    Presence::next_multiple(Instant::now() + LEAD, Duration::from_micros(PERIODS.1))
}

/// When the gaps of all calls that found the program present end.
#[derive(Default)]
struct VainCalls(Option<Instant>);

impl VainCalls {
    /// Counts one, and says for how long the thread need not listen for another.
    fn count(&mut self, now: Instant) -> Duration {
        let owed = self.0.map_or(Duration::ZERO, |end| end - now);
        let owed = (owed + TRUST).min(TRUST * VAIN_CALLS_AT_ONCE);
        self.0 = Some(now + owed);
        owed.saturating_sub(TRUST * (VAIN_CALLS_AT_ONCE - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thread_stops_listening_only_after_several_calls_in_vain() {
        let (mut calls, start) = (VainCalls::default(), Instant::now());
        let deafness = [0, 0, 0, 0, 0, 1, 10].map(|time| calls.count(start + time * TRUST));
        assert_eq!(deafness, [0, 0, 0, 1, 1, 1, 0].map(|it| it * TRUST));
    }
}
