//! What the thread sleeps on, and its loop.

use super::agenda::{Agenda, Due};
use super::{Seat, slice};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// What the timer's events carry. Seats are numbered from 1.
const TIMER: u64 = 0;

/// The thread must notice its end even if the program has closed its timer, as daemons do.
const LONGEST_SLEEP: Timespec = Timespec {
    tv_sec: 2,
    tv_nsec: 0,
};

pub(crate) struct Station {
    epoll: OwnedFd,
    timer: OwnedFd,
    state: Mutex<State>,
    /// A forked child has the memory and the descriptors, but not the thread.
    process: u32,
}

#[derive(Default)]
struct State {
    seats: BTreeMap<u64, Arc<Seat>>,
    last_number: u64,
    agenda: Agenda,
    /// When the timer goes off.
    alarm: Option<Instant>,
    is_over: bool,
}

impl Station {
    pub(super) fn new() -> std::io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), flags)?;
        Ok(Self {
            epoll,
            timer,
            state: Mutex::default(),
            process: std::process::id(),
        })
    }

    pub(super) fn is_here(&self) -> bool {
        self.process == std::process::id()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Numbers a seat that `make` gives.
    pub(super) fn add(&self, make: impl FnOnce(u64) -> Arc<Seat>) -> Arc<Seat> {
        let state = &mut *self.state();
        state.last_number += 1;
        let seat = make(state.last_number);
        state.seats.insert(state.last_number, seat.clone());
        seat
    }

    pub(super) fn remove(&self, number: u64) {
        let state = &mut *self.state();
        state.seats.remove(&number);
        state.agenda.set(number, None);
    }

    /// Has the thread look at a seat at that time, and at no other.
    pub(super) fn schedule(&self, number: u64, due: Option<Due>) {
        let state = &mut *self.state();
        if state.seats.contains_key(&number) {
            state.agenda.set(number, due);
            self.wake_by(state, due.map(|due| due.at));
        }
    }

    /// Lets the thread sleep on until then, as far as this seat's look may be put off.
    pub(super) fn put_off(&self, number: u64, at: Instant) {
        let state = &mut *self.state();
        state.agenda.put_off(number, at);
        if let Some(next) = state.agenda.next()
            && state.alarm.is_some_and(|alarm| alarm < next)
        {
            self.set_alarm(state, next);
        }
    }

    /// Has the thread end.
    pub(super) fn close(&self) {
        let state = &mut *self.state();
        (state.is_over, state.agenda) = (true, Agenda::default());
        self.set_alarm(state, Instant::now());
    }

    fn wake_by(&self, state: &mut State, time: Option<Instant>) {
        if let Some(time) = time.filter(|&time| state.alarm.is_none_or(|alarm| time < alarm)) {
            self.set_alarm(state, time);
        }
    }

    fn set_alarm(&self, state: &mut State, time: Instant) {
        state.alarm = Some(time);
        // No time at all would stop the timer.
        let left = (time - Instant::now()).max(Duration::from_nanos(1));
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: left.try_into().unwrap_or_default(),
        };
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }

    /// Has the thread look at a seat once, when this descriptor is readable.
    pub(super) fn watch(&self, number: u64, descriptor: BorrowedFd) -> bool {
        let (data, flags) = (
            EventData::new_u64(number),
            EventFlags::IN | EventFlags::ONESHOT,
        );
        (epoll::modify(&self.epoll, descriptor, data, flags))
            .or_else(|_| epoll::add(&self.epoll, descriptor, data, flags))
            .is_ok()
    }

    pub(super) fn run(&self) {
        slice::shorten();
        let (mut ready, mut seats) = (Vec::with_capacity(64), Vec::new());
        loop {
            ready.clear();
            let waited = epoll::wait(
                &self.epoll,
                rustix::buffer::spare_capacity(&mut ready),
                Some(&LONGEST_SLEEP),
            );
            let (mut state, now) = (self.state(), Instant::now());
            // The program may have closed every descriptor, as daemons do.
            if state.is_over || waited.is_err_and(|error| error != rustix::io::Errno::INTR) {
                return;
            }
            let mut numbers = Vec::from_iter(ready.iter().map(|event| (event.data.u64(), true)));
            if numbers.contains(&(TIMER, true)) {
                state.alarm = None;
            }
            numbers.extend(std::iter::from_fn(|| {
                Some((state.agenda.take_due(now)?, false))
            }));
            numbers.sort_unstable();
            numbers.dedup_by_key(|it| it.0);
            seats.extend(numbers.iter().filter_map(|(number, was_called)| {
                Some((state.seats.get(number)?.clone(), *was_called))
            }));
            let next = state.agenda.next();
            self.wake_by(&mut state, next);
            drop(state);
            seats
                .drain(..)
                .for_each(|(seat, was_called)| seat.look_in(was_called));
        }
    }
}
