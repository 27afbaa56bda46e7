//! The epoll set behind housekeeping and the wake-up descriptor.
#![forbid(unsafe_code)]

use polyrail_plugin_api::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

/// The most events taken in one call.
const BATCH: usize = 64;

pub fn is_readable(file: impl AsFd) -> bool {
    let mut files = [PollFd::new(&file, PollFlags::IN)];
    poll(&mut files, Some(&Timespec::default())) == Ok(1)
}

/// What a descriptor is for.
#[derive(Clone, Copy)]
pub enum Source {
    /// A connection's socket, by connection id.
    Socket(u32),
    /// The end of a connection's peer.
    Exit(u32),
    /// A socket that has not said hello, by serial number.
    Stranger(u32),
    Listener,
    Timer,
}

impl Source {
    fn encode(self) -> u64 {
        let (kind, number) = match self {
            Self::Socket(id) => (0, id),
            Self::Exit(id) => (1, id),
            Self::Stranger(serial) => (2, serial),
            Self::Listener => (3, 0),
            Self::Timer => (4, 0),
        };
        kind << 32 | u64::from(number)
    }

    fn decode(data: u64) -> Self {
        match data >> 32 {
            0 => Self::Socket(data as u32),
            1 => Self::Exit(data as u32),
            2 => Self::Stranger(data as u32),
            3 => Self::Listener,
            _ => Self::Timer,
        }
    }
}

#[derive(Clone)]
pub struct Poller {
    set: Arc<OwnedFd>,
    process: u32,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let set =
            epoll::create(epoll::CreateFlags::CLOEXEC).context("cannot create an epoll set")?;
        Ok(Self {
            set: Arc::new(set),
            process: std::process::id(),
        })
    }

    /// Whether this is a forked child, which must leave what it shares with its parent alone.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn add(&self, file: OwnedFd, source: Source) -> Result<Polled> {
        let data = epoll::EventData::new_u64(source.encode());
        epoll::add(self, &file, data, epoll::EventFlags::IN)
            .context("cannot watch a descriptor (see fs.epoll.max_user_watches)")?;
        Ok(Polled {
            file,
            poller: self.clone(),
        })
    }

    /// Some of the sources that are readable now.
    pub fn ready(&self, mut visit: impl FnMut(Source)) -> Result<()> {
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); BATCH];
        match epoll::wait(self, &mut events, Some(&Timespec::default())) {
            Ok((events, _)) => {
                for event in events {
                    visit(Source::decode({ event.data }.u64()));
                }
                Ok(())
            }
            Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error).context("cannot poll the sockets"),
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

/// A descriptor in the set. Dropping it takes effect even if a forked child holds a copy.
pub struct Polled {
    file: OwnedFd,
    poller: Poller,
}

impl Polled {
    /// Changes what it is reported as; with `None`, its being readable is not reported.
    pub fn report_as(&self, source: Option<Source>) {
        let flags = source.map_or(epoll::EventFlags::ONESHOT, |_| epoll::EventFlags::IN);
        let data = epoll::EventData::new_u64(source.unwrap_or(Source::Timer).encode());
        // Changing an entry that exists cannot fail.
        let _ = epoll::modify(&self.poller, &self.file, data, flags);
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
            let _ = epoll::delete(&self.poller, &self.file);
            // Does nothing to a descriptor that is no socket.
            let _ = shutdown(&self.file, Shutdown::Both);
        }
    }
}
