//! Descriptors that wake a sleeping thread.

use crate::Descriptor;
use polyrail_plugin_api::{Context, Result};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// Readable from [`ring`](Self::ring) until [`silence`](Self::silence).
#[derive(Debug)]
pub struct Bell(Descriptor);

impl Bell {
    /// A silent bell.
    pub fn new() -> Result<Self> {
        let bell = Descriptor::new(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        bell.context("cannot make an eventfd").map(Self)
    }

    /// Makes it readable.
    pub fn ring(&self) {
        // It fails only when it has rung already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Undoes every ring so far.
    pub fn silence(&self) {
        // It fails only when it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Readable once a delay has passed, until it is silenced.
#[derive(Debug)]
pub struct Alarm(Descriptor);

impl Alarm {
    /// An alarm that is not set.
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Descriptor::new(|| time::timerfd_create(TimerfdClockId::Monotonic, flags));
        timer.context("cannot make a timerfd").map(Self)
    }

    /// Silences the alarm, and has it ring once after `delay`, which may be zero.
    pub fn set(&self, delay: Duration) -> Result<()> {
        // To the kernel, a delay of zero means never.
        self.replace(delay.max(Duration::from_nanos(1)))
    }

    /// Silences the alarm, and leaves it off.
    pub fn cancel(&self) -> Result<()> {
        self.replace(Duration::ZERO)
    }

    /// Silences the alarm if it has rung, and says whether it had.
    pub fn take_ring(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }

    fn replace(&self, delay: Duration) -> Result<()> {
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: timespec(delay),
        };
        let set = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
        set.context("cannot set a timer").map(drop)
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) fn timespec(time: Duration) -> Timespec {
    Timespec {
        tv_sec: time.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: time.subsec_nanos() as _,
    }
}
