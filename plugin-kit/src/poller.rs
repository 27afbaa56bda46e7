//! An epoll set.

use crate::Descriptor;
use crate::wake::timespec;
use polyrail_plugin_api::{Context, Result};
use rustix::event::epoll::{self, CreateFlags, EventData};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// What to watch a descriptor for, and what it is ready for: epoll's flags.
pub use rustix::event::epoll::EventFlags as Interest;

/// The most events of one call.
const BATCH: usize = 64;

/// Readable while any of the descriptors that it watches is ready.
#[derive(Debug)]
pub struct Poller(Descriptor);

/// A descriptor that is ready.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// The key that it is watched under.
    pub key: u64,
    /// What it is ready for. An error or a hang-up is reported even if it was not asked for.
    pub flags: Interest,
}

/// Some of the descriptors that were ready. It does not borrow the poller.
pub struct Ready {
    events: [MaybeUninit<epoll::Event>; BATCH],
    filled: std::ops::Range<usize>,
}

impl Iterator for Ready {
    type Item = Event;

    #[inline]
    fn next(&mut self) -> Option<Event> {
        // SAFETY: the kernel wrote the events in that range.
        let event = unsafe { self.events[self.filled.next()?].assume_init() };
        Some(Event {
            key: { event.data }.u64(),
            flags: event.flags,
        })
    }
}

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        let set = Descriptor::new(|| epoll::create(CreateFlags::CLOEXEC));
        set.context("cannot make an epoll set").map(Self)
    }

    /// Adds a descriptor, whose events will carry `key`.
    pub fn watch(&self, descriptor: impl AsFd, key: u64, interest: Interest) -> Result<()> {
        epoll::add(self, descriptor, EventData::new_u64(key), interest)
            .context("cannot watch a descriptor (see fs.epoll.max_user_watches)")
    }

    /// Replaces the key and the interest of a descriptor that is watched.
    pub fn change(&self, descriptor: impl AsFd, key: u64, interest: Interest) -> Result<()> {
        epoll::modify(self, descriptor, EventData::new_u64(key), interest)
            .context("cannot change how a descriptor is watched")
    }

    /// Removes a descriptor. Closing it is not enough while a new child process has a copy.
    pub fn forget(&self, descriptor: impl AsFd) {
        let _ = epoll::delete(self, descriptor);
    }

    /// What is ready now. It never waits.
    #[inline]
    pub fn ready(&self) -> Result<Ready> {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let count = match epoll::wait(self, &mut events, Some(&Timespec::default())) {
            Ok((filled, _)) => filled.len(),
            Err(Errno::INTR) => 0,
            Err(error) => {
                return Err(error)
                    .context("cannot poll the descriptors, which a forked child does not inherit");
            }
        };
        let filled = 0..count;
        Ok(Ready { events, filled })
    }

    /// Sleeps until something is ready, or for at most `limit`. It may return early.
    pub fn wait(&self, limit: Option<Duration>) {
        let mut set = [PollFd::new(self, PollFlags::IN)];
        let _ = poll(&mut set, limit.map(timespec).as_ref());
    }
}

impl AsFd for Poller {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use crate::{Alarm, Bell, Interest, Poller};
    use std::time::Duration;

    fn keys(poller: &Poller) -> Vec<u64> {
        Vec::from_iter(poller.ready().unwrap().map(|event| event.key))
    }

    #[test]
    fn a_bell_is_ready_under_its_newest_key_until_it_is_silenced_or_forgotten() {
        let (poller, bell) = (Poller::new().unwrap(), Bell::new().unwrap());
        poller.watch(&bell, 1, Interest::IN).unwrap();
        assert_eq!(keys(&poller), []);
        bell.ring();
        bell.ring();
        assert_eq!([keys(&poller), keys(&poller)], [[1], [1]]);
        poller.change(&bell, u64::MAX, Interest::IN).unwrap();
        assert_eq!(keys(&poller), [u64::MAX]);
        bell.silence();
        assert_eq!(keys(&poller), []);
        bell.ring();
        poller.forget(&bell);
        assert_eq!(keys(&poller), []);
    }

    #[test]
    fn an_alarm_rings_even_with_no_delay_and_setting_it_anew_silences_it() {
        let (poller, alarm) = (Poller::new().unwrap(), Alarm::new().unwrap());
        poller.watch(&alarm, 2, Interest::IN).unwrap();
        for silence in [Alarm::cancel, |alarm: &Alarm| alarm.set(Duration::MAX)] {
            alarm.set(Duration::ZERO).unwrap();
            poller.wait(Some(Duration::from_secs(60)));
            assert_eq!(keys(&poller), [2]);
            silence(&alarm).unwrap();
            assert_eq!(keys(&poller), []);
        }
    }
}
