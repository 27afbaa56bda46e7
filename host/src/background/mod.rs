//! The one thread of a process that moves the work of workers whose programs are elsewhere.
//!
//! It looks at each worker now and then. If the program has not polled it lately, the thread takes
//! it over, does all that can be done, arms its interfaces and sleeps on them until the program is
//! back. It only queues events, so it never runs the program's code.

mod fork;
mod seat;
mod slice;

pub(crate) use seat::{Call, Seat};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// What the timer's events carry. Seats are numbered from 1.
const TIMER: u64 = 0;

/// The thread must notice its end even if the program has closed its timer, as daemons do.
const LONGEST_SLEEP: Timespec = Timespec {
    tv_sec: 2,
    tv_nsec: 0,
};

/// The running thread, which ends when the last context that has needed it lets go of this.
pub(crate) struct Background {
    station: Arc<Station>,
    thread: Option<JoinHandle<()>>,
}

/// What the thread sleeps on.
pub(crate) struct Station {
    epoll: OwnedFd,
    timer: OwnedFd,
    agenda: Mutex<Agenda>,
    /// A forked child has the memory and the descriptors, but not the thread.
    process: u32,
}

#[derive(Default)]
struct Agenda {
    /// Each with the time of its next look, if it has one.
    seats: BTreeMap<u64, (Arc<Seat>, Option<Instant>)>,
    due: BTreeSet<(Instant, u64)>,
    last_number: u64,
    /// When the timer goes off.
    alarm: Option<Instant>,
    is_over: bool,
}

impl Background {
    /// The process's thread, started if need be. Without one, workers move only when they are polled.
    pub fn get() -> Option<Arc<Self>> {
        static RUNNING: Mutex<Weak<Background>> = Mutex::new(Weak::new());
        let _no_fork = fork::hold_off();
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = running.upgrade().filter(|it| it.station.is_here()) {
            return Some(found);
        }
        let started = Self::start().inspect_err(|error| {
            polyrail_log::info!("workers will move only when they are polled: {error}")
        });
        let started = Arc::new(started.ok()?);
        *running = Arc::downgrade(&started);
        Some(started)
    }

    fn start() -> std::io::Result<Self> {
        if !crate::sync::is_available() {
            return Err(std::io::Error::other("membarrier is denied"));
        }
        let station = Arc::new(Station {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            timer: timerfd_create(
                TimerfdClockId::Monotonic,
                TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
            )?,
            agenda: Mutex::default(),
            process: std::process::id(),
        });
        epoll::add(
            &station.epoll,
            &station.timer,
            EventData::new_u64(TIMER),
            EventFlags::IN | EventFlags::ET,
        )?;
        let (own, builder) = (
            station.clone(),
            std::thread::Builder::new().name("polyrail-move".to_owned()),
        );
        let thread = polyrail_regcache::without_signals(|| builder.spawn(move || own.run()))?;
        Ok(Self {
            station,
            thread: Some(thread),
        })
    }

    pub fn station(&self) -> Option<&Arc<Station>> {
        Some(&self.station).filter(|station| station.is_here())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        if !self.station.is_here() {
            return std::mem::forget(thread);
        }
        let mut agenda = self.station.agenda();
        agenda.is_over = true;
        self.station.set_alarm(&mut agenda, Instant::now());
        drop(agenda);
        let _ = thread.join();
    }
}

impl Station {
    fn is_here(&self) -> bool {
        self.process == std::process::id()
    }

    fn agenda(&self) -> MutexGuard<'_, Agenda> {
        self.agenda.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Numbers a seat that `make` gives.
    fn add(&self, make: impl FnOnce(u64) -> Arc<Seat>) -> Arc<Seat> {
        let agenda = &mut *self.agenda();
        agenda.last_number += 1;
        let seat = make(agenda.last_number);
        agenda
            .seats
            .insert(agenda.last_number, (seat.clone(), None));
        seat
    }

    fn remove(&self, number: u64) {
        let agenda = &mut *self.agenda();
        if let Some((_, Some(due))) = agenda.seats.remove(&number) {
            agenda.due.remove(&(due, number));
        }
    }

    /// Has the thread look at a seat at that time, and at no other.
    fn schedule(&self, number: u64, when: Option<Instant>) {
        let agenda = &mut *self.agenda();
        let Some((_, due)) = agenda.seats.get_mut(&number) else {
            return;
        };
        if let Some(earlier) = std::mem::replace(due, when) {
            agenda.due.remove(&(earlier, number));
        }
        if let Some(when) = when {
            agenda.due.insert((when, number));
            self.set_alarm(agenda, when);
        }
    }

    /// Has the timer go off by then.
    fn set_alarm(&self, agenda: &mut Agenda, when: Instant) {
        if agenda.alarm.is_none_or(|alarm| when < alarm) {
            agenda.alarm = Some(when);
            // No time at all would stop the timer.
            let left = (when - Instant::now()).max(Duration::from_nanos(1));
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: left.try_into().unwrap_or_default(),
            };
            let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
    }

    /// Has the thread look at a seat once, when this descriptor is readable.
    fn watch(&self, number: u64, descriptor: BorrowedFd) -> bool {
        let (data, flags) = (
            EventData::new_u64(number),
            EventFlags::IN | EventFlags::ONESHOT,
        );
        (epoll::modify(&self.epoll, descriptor, data, flags))
            .or_else(|_| epoll::add(&self.epoll, descriptor, data, flags))
            .is_ok()
    }

    fn run(&self) {
        slice::shorten();
        let (mut ready, mut seats) = (Vec::with_capacity(64), Vec::new());
        loop {
            ready.clear();
            let waited = epoll::wait(
                &self.epoll,
                rustix::buffer::spare_capacity(&mut ready),
                Some(&LONGEST_SLEEP),
            );
            let (mut agenda, now) = (self.agenda(), Instant::now());
            // The program may have closed every descriptor, as daemons do.
            if agenda.is_over || waited.is_err_and(|error| error != rustix::io::Errno::INTR) {
                return;
            }
            let mut numbers = Vec::from_iter(ready.iter().map(|event| (event.data.u64(), true)));
            if numbers.contains(&(TIMER, true)) {
                agenda.alarm = None;
            }
            while let Some(&(_, number)) = agenda.due.first().filter(|it| it.0 <= now) {
                agenda.due.pop_first();
                agenda.seats.entry(number).and_modify(|seat| seat.1 = None);
                numbers.push((number, false));
            }
            numbers.sort_unstable();
            numbers.dedup_by_key(|it| it.0);
            seats.extend(numbers.iter().filter_map(|(number, was_called)| {
                Some((agenda.seats.get(number)?.0.clone(), *was_called))
            }));
            if let Some(&(next, _)) = agenda.due.first() {
                self.set_alarm(&mut agenda, next);
            }
            drop(agenda);
            seats
                .drain(..)
                .for_each(|(seat, was_called)| seat.look_in(was_called));
        }
    }
}
