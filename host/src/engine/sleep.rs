//! Sleeping until there is work.

use super::Engine;
use crate::{Error, Result};
use polyrail_loader::driver::Interface;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// How often a sleeper wakes to poll an interface that cannot wake it.
const POLL_PERIOD: Duration = Duration::from_millis(1);
/// How often it wakes while a handshake or a dying peer waits on the clock.
const TIMER_PERIOD: Duration = Duration::from_millis(20);

/// Wakes a worker from any thread.
#[derive(Clone, Debug)]
pub struct Signal(Arc<OwnedFd>);

impl Signal {
    /// Ends the worker's current wait, or else its next one.
    pub fn raise(&self) {
        // It fails only if the counter is full, and then the worker is woken anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

pub(super) struct Sleep {
    signal: Signal,
    /// Made on first use, since most workers only spin.
    set: Option<Set>,
}

struct Set {
    epoll: Arc<OwnedFd>,
    timer: OwnedFd,
    timer_runs: bool,
}

impl Sleep {
    pub fn new() -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::system("cannot make a worker", error))?;
        Ok(Self {
            signal: Signal(Arc::new(event)),
            set: None,
        })
    }

    pub fn forget(&self, interface: &Interface) {
        if let (Some(set), Some(descriptor)) = (&self.set, interface.descriptor()) {
            let _ = epoll::delete(&set.epoll, descriptor);
        }
    }
}

fn timespec(duration: Duration) -> Timespec {
    Timespec {
        tv_sec: duration.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}

/// Sleeps until `descriptor` is readable, a signal handler runs or the time passes.
pub(crate) fn wait_readable(descriptor: impl AsFd, timeout: Option<Duration>) {
    let _ = poll(
        &mut [PollFd::new(&descriptor, PollFlags::IN)],
        timeout.map(timespec).as_ref(),
    );
}

impl Engine {
    /// A handle that wakes this worker from other threads.
    pub fn signal(&self) -> Signal {
        self.sleep.signal.clone()
    }

    /// The one descriptor to wait on, level- or edge-triggered, after [`arm`](Self::arm).
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.set()?.epoll.as_fd())
    }

    /// The descriptor, for waiting on without holding the engine.
    pub(crate) fn shared_descriptor(&mut self) -> Result<Arc<OwnedFd>> {
        Ok(self.set()?.epoll.clone())
    }

    fn set(&mut self) -> Result<&mut Set> {
        let set = match self.sleep.set.take() {
            Some(set) => set,
            None => self
                .make_set()
                .map_err(|error| Error::system("cannot make the worker's descriptor", error))?,
        };
        Ok(self.sleep.set.insert(set))
    }

    fn make_set(&self) -> rustix::io::Result<Set> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        let interfaces = self
            .ports
            .iter()
            .filter_map(|port| port.interface.as_ref()?.descriptor());
        for descriptor in interfaces.chain([timer.as_fd(), self.sleep.signal.0.as_fd()]) {
            epoll::add(
                &epoll,
                descriptor,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )?;
        }
        Ok(Set {
            epoll: Arc::new(epoll),
            timer,
            timer_runs: false,
        })
    }

    /// Prepares to sleep. After `true`, the descriptor becomes readable when there is work, until
    /// the next call on this engine. After `false`, there is work or a signal now: progress first.
    pub fn arm(&mut self) -> Result<bool> {
        Ok(!self.take_signal() && self.arm_interfaces()?)
    }

    pub(crate) fn take_signal(&mut self) -> bool {
        // What follows a sleep, or a refusal to, must poll every port.
        self.schedule.hurry();
        self.sleep.signal.take()
    }

    /// The part of [`arm`](Self::arm) that follows [`take_signal`](Self::take_signal).
    pub(crate) fn arm_interfaces(&mut self) -> Result<bool> {
        self.set()?;
        if self.work() || !self.state.events.is_empty() || self.state.gpus.is_copying() {
            return Ok(false);
        }
        let mut period = self.has_timers().then_some(TIMER_PERIOD);
        for port in 0..self.ports.len() {
            let Some(interface) = &mut self.ports[port].interface else {
                continue;
            };
            if interface.descriptor().is_none() {
                period = Some(POLL_PERIOD);
                continue;
            }
            match interface.arm() {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(error) => {
                    self.fail_port(port, &error);
                    return Ok(false);
                }
            }
        }
        let set = self.set()?;
        if std::mem::replace(&mut set.timer_runs, period.is_some()) || period.is_some() {
            // Setting the timer also clears an expiry that nobody read.
            let once = Itimerspec {
                it_interval: timespec(Duration::ZERO),
                it_value: timespec(period.unwrap_or_default()),
            };
            timerfd_settime(&set.timer, TimerfdTimerFlags::empty(), &once)
                .map_err(|error| Error::system("cannot set a timer", error))?;
        }
        self.state.publish(true);
        (self.state.meter).read_counters(self.ports.iter_mut().map(|it| it.interface.as_mut()));
        Ok(true)
    }

    /// Sleeps until there may be work, a [`Signal`] is raised or the time passes.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<()> {
        if self.arm()? {
            self.sleep(timeout);
        }
        Ok(())
    }

    /// Sleeps on an engine that is armed.
    pub(crate) fn sleep(&self, timeout: Option<Duration>) {
        if let Some(set) = &self.sleep.set {
            wait_readable(&set.epoll, timeout);
        }
    }
}
