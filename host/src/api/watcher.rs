//! Waking tasks when a worker's descriptor becomes readable, on any executor.

use crate::raw::Engine;
use crate::{Error, Result, Signal};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, poll};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

/// Wakers, each once however often its task polls.
#[derive(Default)]
pub(super) struct Wakers(FxHashMap<(usize, usize), Waker>);

impl Wakers {
    pub fn add(&mut self, waker: &Waker) {
        let identity = (
            waker.data().addr(),
            std::ptr::from_ref(waker.vtable()).addr(),
        );
        self.0.entry(identity).or_insert_with(|| waker.clone());
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Waker> {
        self.0.drain().map(|(_, waker)| waker)
    }
}

#[derive(Default)]
struct Watch {
    sleepers: Wakers,
    closed: bool,
}

#[derive(Default)]
struct Post {
    watch: Mutex<Watch>,
    changed: Condvar,
}

impl Post {
    fn lock(&self) -> MutexGuard<'_, Watch> {
        self.watch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_watch(&self, descriptor: &OwnedFd) {
        let unneeded = |watch: &mut Watch| watch.sleepers.is_empty() && !watch.closed;
        while self
            .changed
            .wait_while(self.lock(), unneeded)
            .is_ok_and(|watch| !watch.closed)
        {
            let _ = poll(&mut [PollFd::new(descriptor, PollFlags::IN)], None);
            let mut sleepers = std::mem::take(&mut self.lock().sleepers);
            sleepers.drain().for_each(Waker::wake);
        }
    }
}

/// The tasks that sleep on a worker, and the thread that watches for them once one needs it.
pub(super) struct Watcher {
    post: Arc<Post>,
    signal: Signal,
    has_thread: bool,
}

impl Watcher {
    pub fn new(engine: &Engine) -> Self {
        Self {
            post: Arc::default(),
            signal: engine.signal(),
            has_thread: false,
        }
    }

    pub fn start_thread(&mut self, engine: &mut Engine) -> Result<()> {
        if !self.has_thread {
            let (post, descriptor) = (self.post.clone(), engine.shared_descriptor()?);
            let builder = std::thread::Builder::new().name("polyrail-wake".to_owned());
            let spawn = || builder.spawn(move || post.keep_watch(&descriptor));
            polyrail_regcache::without_signals(spawn)
                .map_err(|error| Error::system("cannot start a thread", error))?;
            self.has_thread = true;
        }
        Ok(())
    }

    pub fn add_sleeper(&self, waker: &Waker) {
        self.post.lock().sleepers.add(waker);
        if self.has_thread {
            self.post.changed.notify_one();
        }
    }

    pub fn take_sleepers(&self) -> Wakers {
        std::mem::take(&mut self.post.lock().sleepers)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.post.lock().closed = true;
        self.post.changed.notify_one();
        self.signal.raise();
    }
}
