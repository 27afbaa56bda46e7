//! Sleeping until there is work.

use super::Ifaces;
use crate::{Error, Result, Signal};
use polyrail_loader::driver::{self, Interface};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

/// How often a sleeper wakes to poll an interface that cannot wake it.
const POLL_PERIOD: Duration = Duration::from_millis(1);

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
        Ok(Self {
            signal: Signal::new()?,
            set: None,
        })
    }

    pub fn forget(&self, plugin: &Interface) {
        if let (Some(set), Some(descriptor)) = (&self.set, plugin.descriptor()) {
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

/// Sleeps until `descriptor` is readable, a signal handler runs or the time passes. Says whether it is.
pub(crate) fn wait_readable(descriptor: impl AsFd, timeout: Option<Duration>) -> bool {
    poll(
        &mut [PollFd::new(&descriptor, PollFlags::IN)],
        timeout.map(timespec).as_ref(),
    ) == Ok(1)
}

impl Ifaces {
    pub fn signal(&self) -> &Signal {
        &self.sleep.signal
    }

    /// The one descriptor that stands for all the interfaces, the signal and the timer.
    pub fn descriptor(&mut self) -> Result<&Arc<OwnedFd>> {
        Ok(&self.set()?.epoll)
    }

    fn set(&mut self) -> Result<&mut Set> {
        let set = match self.sleep.set.take() {
            Some(set) => set,
            None => (self.make_set())
                .map_err(|error| Error::system("cannot make the worker's descriptor", error))?,
        };
        Ok(self.sleep.set.insert(set))
    }

    fn make_set(&self) -> rustix::io::Result<Set> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let plugins = (self.list.iter()).filter_map(|iface| iface.plugin.as_ref()?.descriptor());
        for descriptor in plugins.chain([timer.as_fd(), self.sleep.signal.descriptor()]) {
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

    /// Asks an interface to wake the sleeper; `false` if it has work now.
    pub fn arm(&mut self, index: usize) -> driver::Result<bool> {
        match &mut self.list[index].plugin {
            Some(plugin) if plugin.descriptor().is_some() => plugin.arm(),
            _ => Ok(true),
        }
    }

    /// Spares peers the wake-ups that the interfaces were armed for.
    pub fn disarm(&mut self) {
        let plugins = self
            .list
            .iter_mut()
            .filter_map(|iface| iface.plugin.as_mut());
        plugins.for_each(Interface::disarm);
    }

    /// Whether the descriptor will become readable, or is, by the timer alone.
    pub fn has_alarm(&self) -> bool {
        self.sleep.set.as_ref().is_some_and(|set| set.timer_runs)
    }

    /// Makes the descriptor readable until the next alarm is set, if there is a descriptor.
    pub fn fire(&mut self) {
        if self.sleep.set.is_some() {
            let _ = self.set_alarm(Some(Duration::from_nanos(1)));
        }
    }

    /// Has the descriptor become readable after `period` at the latest, or sooner if an interface
    /// cannot wake it.
    pub fn set_alarm(&mut self, period: Option<Duration>) -> Result<()> {
        let mut plugins = self.list.iter().filter_map(|iface| iface.plugin.as_ref());
        let is_mute = plugins.any(|plugin| plugin.descriptor().is_none());
        let period = period
            .into_iter()
            .chain(is_mute.then_some(POLL_PERIOD))
            .min();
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
        Ok(())
    }
}
