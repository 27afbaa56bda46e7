//! The epoll set behind housekeeping and the wake-up descriptor.
#![forbid(unsafe_code)]

use polyrail_plugin_api::Result;
use polyrail_plugin_kit::{self as kit, Descriptor, Interest, Process};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, shutdown};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

pub fn is_readable(file: impl AsFd) -> bool {
    let mut files = [PollFd::new(&file, PollFlags::IN)];
    poll(&mut files, Some(&Timespec::default())) == Ok(1)
}

/// What a descriptor is for.
#[derive(Clone, Copy)]
pub enum Source {
    /// A connection's socket, by connection id.
    Socket(u32),
    /// A socket that has not said hello, by serial number.
    Newcomer(u32),
    Listener,
    Timer,
}

impl Source {
    fn encode(self) -> u64 {
        let (kind, number) = match self {
            Self::Socket(id) => (0, id),
            Self::Newcomer(serial) => (1, serial),
            Self::Listener => (2, 0),
            Self::Timer => (3, 0),
        };
        kind << 32 | u64::from(number)
    }

    fn decode(data: u64) -> Self {
        match data >> 32 {
            0 => Self::Socket(data as u32),
            1 => Self::Newcomer(data as u32),
            2 => Self::Listener,
            _ => Self::Timer,
        }
    }
}

#[derive(Clone)]
pub struct Poller {
    set: Arc<kit::Poller>,
    process: Process,
}

impl Poller {
    pub fn new() -> Result<Self> {
        Ok(Self {
            set: Arc::new(kit::Poller::new()?),
            process: Process::current(),
        })
    }

    /// Whether this is a forked child, which must leave what it shares with its parent alone.
    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    pub fn add(&self, file: Descriptor, source: Source) -> Result<Polled> {
        let polled = self.adopt(file);
        polled.watch(source).map(|()| polled)
    }

    /// As [`add`](Self::add), leaving it to the caller to [`watch`](Polled::watch) it.
    pub fn adopt(&self, file: Descriptor) -> Polled {
        Polled {
            file,
            poller: self.clone(),
        }
    }

    /// Has the set report `alarm` as [`Source::Timer`].
    pub fn add_timer(&self, alarm: &kit::Alarm) -> Result<()> {
        self.set.watch(alarm, Source::Timer.encode(), Interest::IN)
    }

    /// Some of the sources that are readable now.
    pub fn ready(&self, mut visit: impl FnMut(Source)) -> Result<()> {
        for event in self.set.ready()? {
            visit(Source::decode(event.key));
        }
        Ok(())
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

/// A descriptor of the set. Dropping it takes effect even while a child that is about to exec has a copy.
pub struct Polled {
    file: Descriptor,
    poller: Poller,
}

impl Polled {
    /// Enters it in the set.
    pub fn watch(&self, source: Source) -> Result<()> {
        (self.poller.set).watch(&self.file, source.encode(), Interest::IN)
    }

    /// Changes what it is reported as; with `None`, its being readable is not reported.
    pub fn report_as(&self, source: Option<Source>) {
        let interest = source.map_or(Interest::ONESHOT, |_| Interest::IN);
        let key = source.unwrap_or(Source::Timer).encode();
        // It fails only if there is no entry to change.
        let _ = self.poller.set.change(&self.file, key, interest);
    }
}

impl AsFd for Polled {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Polled {
    fn drop(&mut self) {
        if !self.poller.is_inherited() {
            self.poller.set.forget(&self.file);
            // Does nothing to a descriptor that is no socket.
            let _ = shutdown(&self.file, Shutdown::Both);
        }
    }
}
