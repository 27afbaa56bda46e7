//! The epoll set, which is also the wake-up descriptor, and the timer in it.

use crate::descriptor::Descriptor;
use polyrail_plugin_api::ConnectionId;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::{mem::MaybeUninit, time::Duration};

/// Room for the events of one poll.
pub type Batch = [MaybeUninit<Event>; 64];
pub const EMPTY_BATCH: Batch = [MaybeUninit::uninit(); 64];

/// What an event is about.
#[derive(Clone, Copy)]
pub enum Source {
    Connection(ConnectionId),
    Listener(RawFd),
    Lingering(RawFd),
    Timer,
}

impl Source {
    fn data(self) -> EventData {
        let (kind, number) = match self {
            Self::Connection(id) => (0, id.0),
            Self::Listener(number) => (1, number as u32),
            Self::Lingering(number) => (2, number as u32),
            Self::Timer => (3, 0),
        };
        EventData::new_u64(kind << 32 | u64::from(number))
    }

    pub fn of(event: Event) -> Self {
        let data = event.data.u64();
        match data >> 32 {
            0 => Self::Connection(ConnectionId(data as u32)),
            1 => Self::Listener(data as RawFd),
            2 => Self::Lingering(data as RawFd),
            _ => Self::Timer,
        }
    }
}

pub struct Poller {
    epoll: Descriptor,
    timer: Descriptor,
    tick: Duration,
    ticking: bool,
}

impl Poller {
    pub fn new(tick: Duration) -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let poller = Self {
            epoll: Descriptor::new(|| epoll::create(CreateFlags::CLOEXEC))?,
            timer: Descriptor::new(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?,
            tick,
            ticking: false,
        };
        poller.add(&poller.timer, Source::Timer, EventFlags::IN)?;
        Ok(poller)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn add(&self, file: &Descriptor, source: Source, flags: EventFlags) -> Result<()> {
        epoll::add(&self.epoll, file, source.data(), flags)
    }

    pub fn modify(&self, file: &Descriptor, source: Source, flags: EventFlags) -> Result<()> {
        epoll::modify(&self.epoll, file, source.data(), flags)
    }

    /// Closing is not enough while a child between fork and exec has a copy of the descriptor.
    pub fn remove(&self, file: &Descriptor) {
        let _ = epoll::delete(&self.epoll, file);
    }

    /// The events that are ready now.
    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut Batch) -> Result<&'a [Event]> {
        match epoll::wait(&self.epoll, batch, Some(&Timespec::default())) {
            Ok((events, _)) => Ok(events),
            Err(Errno::INTR) => Ok(&[]),
            Err(error) => Err(error),
        }
    }

    /// Makes sure that a tick is coming. An interface with nothing to watch never wakes its worker.
    pub fn want_tick(&mut self) {
        if !self.ticking {
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: self.tick.try_into().unwrap_or_default(),
            };
            let set = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
            self.ticking = set.is_ok();
        }
    }

    pub fn take_tick(&mut self) {
        self.ticking = false;
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
    }
}
