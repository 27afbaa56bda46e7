//! Descriptors that wake a sleeping thread.

use polyrail_plugin_api::{Context, Result};
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// Readable from [`ring`](Self::ring) until [`silence`](Self::silence).
pub struct Bell(pub OwnedFd);

impl Bell {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        eventfd(0, flags)
            .context("cannot make an eventfd")
            .map(Self)
    }

    pub fn ring(&self) {
        // It fails only when it has rung already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails only when it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// Readable once a delay has passed.
pub struct Alarm(pub OwnedFd);

impl Alarm {
    pub fn new() -> Result<Self> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        timer.context("cannot make a timerfd").map(Self)
    }

    /// Silences the alarm and sets it anew. A delay of zero leaves it off.
    pub fn set(&self, delay: Duration) -> Result<()> {
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: timespec(delay),
        };
        let set = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
        set.context("cannot set a timer").map(drop)
    }
}

/// Readable while any of the descriptors it watches is.
pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC);
        set.context("cannot make an epoll set").map(Self)
    }

    pub fn watch(&self, descriptor: impl AsFd) -> Result<()> {
        let data = epoll::EventData::new_u64(0);
        epoll::add(&self.0, descriptor, data, epoll::EventFlags::IN)
            .context("cannot watch a descriptor")
    }

    /// Closing is not enough while a forked child has a copy of the descriptor.
    pub fn forget(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(&self.0, descriptor);
    }

    /// May return early.
    pub fn wait(&self, limit: Option<Duration>) {
        let mut event = [MaybeUninit::uninit()];
        let _ = epoll::wait(&self.0, &mut event, limit.map(timespec).as_ref());
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn timespec(time: Duration) -> Timespec {
    Timespec {
        tv_sec: time.as_secs() as _,
        tv_nsec: time.subsec_nanos() as _,
    }
}
