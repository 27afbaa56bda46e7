//! The thread that reads the kernel's reports. A mapping can have only one watcher, so all the
//! caches of a process share it.

use crate::journal::Journal;
use crate::{Span, fork, mappings, userfault};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Barrier, Mutex, PoisonError, Weak};
use std::thread::{self, JoinHandle};

pub struct Watcher {
    shared: Arc<Shared>,
    /// The thread owns this, and keeps it open until it is told to stop.
    reports: RawFd,
    thread: Option<JoinHandle<()>>,
    ancestors: u32,
}

struct Shared {
    journal: Journal,
    started: Barrier,
    stop: OwnedFd,
}

impl Watcher {
    /// The process's watcher, which runs while anything holds it.
    pub fn get() -> Result<Arc<Self>, String> {
        static CURRENT: Mutex<Weak<Watcher>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let watcher = match current.upgrade() {
            Some(running) if running.ancestors == fork::ancestors() => running,
            _ => Arc::new(Self::start()?),
        };
        *current = Arc::downgrade(&watcher);
        Ok(watcher)
    }

    fn start() -> Result<Self, String> {
        let failed = |error| format!("cannot start the thread that watches memory: {error}");
        let shared = Arc::new(Shared {
            journal: Journal::new(),
            started: Barrier::new(2),
            stop: eventfd(0, EventfdFlags::CLOEXEC).map_err(|error| failed(error.into()))?,
        });
        let (file, own) = (userfault::open()?, shared.clone());
        let reports = file.as_raw_fd();
        let builder = thread::Builder::new().name("polyrail-unmap".into());
        let thread = without_signals(|| builder.spawn(move || own.run(file))).map_err(failed)?;
        // Starting a thread allocates, which this one must not do once anything is watched.
        shared.started.wait();
        Ok(Self {
            shared,
            reports,
            thread: Some(thread),
            ancestors: fork::ancestors(),
        })
    }

    fn reports(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until `drop`, and a child never uses its parent's watcher.
        unsafe { BorrowedFd::borrow_raw(self.reports) }
    }

    pub fn journal(&self) -> &Journal {
        &self.shared.journal
    }

    /// Has every loss of these pages reach the journal, and gives the whole mappings that are watched
    /// for it. Otherwise it fails with a span that cannot be watched.
    pub fn watch_around(&self, pages: &Span) -> Result<Span, Span> {
        let all = mappings::around(pages)?;
        (userfault::watch(self.reports(), &all).map(|()| all)).map_err(|_| pages.clone())
    }

    /// Whether a read of the journal would now give every loss so far.
    pub fn is_current(&self) -> bool {
        !userfault::is_changing(self.reports())
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.ancestors != fork::ancestors() {
            return std::mem::forget(thread);
        }
        if rustix::io::write(&self.shared.stop, &1u64.to_ne_bytes()).is_ok() {
            let _ = thread.map(JoinHandle::join);
        }
    }
}

impl Shared {
    fn run(&self, reports: OwnedFd) {
        fork::withhold(reports.as_raw_fd());
        self.started.wait();
        loop {
            let mut files = [&reports, &self.stop].map(|file| PollFd::new(file, PollFlags::IN));
            if poll(&mut files, None).is_ok() && !files[1].revents().is_empty() {
                break;
            }
            (self.journal).record(|| userfault::read_loss(reports.as_fd()));
        }
        // Closing ends every watch, and must come before this thread frees anything.
        fork::release(reports.as_raw_fd());
        drop(reports);
    }
}

/// A thread that `spawn` starts runs none of the program's signal handlers, which might unmap.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid set, and the sets outlive the calls.
    unsafe {
        let [mut blocked, mut earlier]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&raw mut blocked);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut earlier);
        let thread = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const earlier, &raw mut blocked);
        thread
    }
}
