//! The epoll set, which is also the wake-up descriptor, and the timer in it.

use polyrail_plugin_api::{ConnectionId, Result};
use polyrail_plugin_kit::{self as kit, Alarm, Descriptor, Event, Interest, Ready};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

/// What an event is about.
#[derive(Clone, Copy)]
pub enum Source {
    Connection(ConnectionId),
    Listener(RawFd),
    Lingering(RawFd),
    Timer,
}

impl Source {
    fn key(self) -> u64 {
        let (kind, number) = match self {
            Self::Connection(id) => (0, id.0),
            Self::Listener(number) => (1, number as u32),
            Self::Lingering(number) => (2, number as u32),
            Self::Timer => (3, 0),
        };
        kind << 32 | u64::from(number)
    }

    pub fn of(event: Event) -> Self {
        let data = event.key;
        match data >> 32 {
            0 => Self::Connection(ConnectionId(data as u32)),
            1 => Self::Listener(data as RawFd),
            2 => Self::Lingering(data as RawFd),
            _ => Self::Timer,
        }
    }
}

pub struct Poller {
    epoll: kit::Poller,
    timer: Alarm,
    tick: Duration,
    /// When the next tick is due, if one is coming.
    next_tick: Option<Instant>,
}

impl Poller {
    pub fn new(tick: Duration) -> Result<Self> {
        let (epoll, timer) = (kit::Poller::new()?, Alarm::new()?);
        epoll.watch(&timer, Source::Timer.key(), Interest::IN)?;
        Ok(Self {
            epoll,
            timer,
            tick,
            next_tick: None,
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn add(&self, file: &Descriptor, source: Source, flags: Interest) -> Result<()> {
        self.epoll.watch(file, source.key(), flags)
    }

    pub fn modify(&self, file: &Descriptor, source: Source, flags: Interest) -> Result<()> {
        self.epoll.change(file, source.key(), flags)
    }

    /// Closing is not enough while a child between fork and exec has a copy of the descriptor.
    pub fn remove(&self, file: &Descriptor) {
        self.epoll.forget(file);
    }

    /// The events that are ready now.
    #[inline]
    pub fn poll(&self) -> Result<Ready> {
        self.epoll.ready()
    }

    /// Makes sure that a tick is coming. An interface with nothing to watch never wakes its worker.
    pub fn want_tick(&mut self) {
        if self.next_tick.is_none() {
            let due = Instant::now() + self.tick;
            self.next_tick = self.timer.set(self.tick).ok().map(|()| due);
        }
    }

    /// Makes the descriptor readable after a short time, unless it is put off by another such call.
    pub fn ring_in(&self, delay: Duration) {
        let tick = self.next_tick.map(|due| due - Instant::now());
        let _ = self.timer.set(tick.map_or(delay, |tick| tick.min(delay)));
    }

    /// The timer has rung. Says whether that was for a tick.
    pub fn take_tick(&mut self, now: Instant) -> bool {
        self.timer.take_ring();
        let early = self.next_tick.take().filter(|&due| now < due);
        self.next_tick = early.filter(|&due| self.timer.set(due - now).is_ok());
        self.next_tick.is_none()
    }
}
