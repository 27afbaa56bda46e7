//! A task that progresses a worker for all the others.

use super::core::{Core, Handle};
use super::mode::Mode;
use super::waiting::Poller;
use super::worker::Worker;
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// While one lives, requests only wait to be woken.
struct Driving<M: Mode>(Handle<M>);

impl<M: Mode> Driving<M> {
    fn new(core: Handle<M>) -> Self {
        core.peek(|core| core.drivers += 1);
        Self(core)
    }

    fn poll(&self, waker: &Waker, poller: Poller) -> Poll<()> {
        self.0
            .poll(waker, poller, |core: &mut Core<M>, _: Option<&Waker>| {
                core.closed.then_some(())
            })
    }
}

impl<M: Mode> Drop for Driving<M> {
    fn drop(&mut self) {
        self.0.with(|core| {
            core.drivers -= 1;
            core.wake_all();
        });
    }
}

impl<M: Mode> Worker<M> {
    /// Progresses the worker until it is dropped, sleeping while it is idle. Spawn it on any executor.
    ///
    /// Requests can be awaited without it, but then every waiting task wakes for each event, and
    /// handlers run only while some task waits. Either way one helper thread watches for events.
    /// If the future is dropped, the tasks that wait take its work over.
    pub fn drive(&self) -> impl Future<Output = ()> + use<M> {
        let core = self.core.clone();
        async move {
            let driving = Driving::new(core);
            poll_fn(|context| driving.poll(context.waker(), Poller::Driver)).await;
        }
    }

    /// As [`drive`](Self::drive), with tokio's reactor in place of the helper thread. While
    /// messages come in quick succession it polls between other tasks, and does not sleep.
    /// If the future is dropped, the tasks that wait take its work over.
    ///
    /// # Panics
    /// Outside a tokio runtime that has I/O enabled.
    #[cfg(feature = "tokio")]
    pub fn drive_on_tokio(&self) -> crate::Result<impl Future<Output = ()> + use<M>> {
        use tokio::io::{Interest, unix::AsyncFd};
        let descriptor = self.core.with(|core| core.engine.shared_descriptor())?;
        // SAFETY: the registration owns a share of the descriptor, which so stays open and the same.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
            .map_err(|error| {
                crate::Error::system("cannot register with tokio", std::io::Error::from(error))
            })?;
        let driving = Driving::new(self.core.clone());
        let mut pace = Pace::default();
        Ok(poll_fn(move |context| {
            if pace.stays_awake(&driving.0) {
                // Unlike a plain wake, this lets the runtime look at its timers and sockets first.
                return std::pin::pin!(tokio::task::yield_now()).poll(context);
            }
            // Cleared first, so that any event after the arming is a new edge.
            while let Poll::Ready(Ok(mut ready)) = descriptor.poll_read_ready(context) {
                ready.clear_ready();
            }
            driving.poll(context.waker(), Poller::Reactor)
        }))
    }
}

/// Decides whether a driver polls again or sleeps. A sleep and its wake-up cost system calls at both
/// ends, which is more than a short wait for the next message.
#[cfg(feature = "tokio")]
#[derive(Default)]
struct Pace {
    idle_since: Option<std::time::Instant>,
    has_slept: bool,
}

#[cfg(feature = "tokio")]
impl Pace {
    const LINGER: std::time::Duration = std::time::Duration::from_micros(50);

    /// Progresses the worker until it is idle, or other tasks are due their turn.
    fn stays_awake<M: Mode>(&mut self, core: &Handle<M>) -> bool {
        let (is_awake, has_calls) = core.peek(|core| {
            // A call that ends the sleep is likely to be answered soon.
            let was_called = self.has_slept && !core.armed;
            let calls = (0..super::waiting::CALLS_PER_POLL)
                .take_while(|_| core.progress())
                .count();
            let has_calls = core.handlers.are_due();
            let is_awake = !core.closed && self.lingers(was_called || has_calls || calls > 0);
            if is_awake {
                core.disarm();
            }
            (is_awake, has_calls)
        });
        if has_calls {
            core.run_handlers();
        }
        self.has_slept = !is_awake;
        is_awake
    }

    fn lingers(&mut self, is_busy: bool) -> bool {
        if is_busy {
            self.idle_since = None;
            return true;
        }
        let now = std::time::Instant::now();
        now - *self.idle_since.get_or_insert(now) < Self::LINGER
    }
}

#[cfg(feature = "tokio")]
impl Worker<super::Shared> {
    /// Makes a shared worker with the process's settings, and spawns the task that drives it.
    pub fn on_tokio() -> crate::Result<Self> {
        Self::on_tokio_with(&crate::Context::new()?)
    }

    /// As [`on_tokio`](Self::on_tokio), in a context of the program's.
    ///
    /// # Panics
    /// In a runtime that does not have I/O enabled.
    pub fn on_tokio_with(context: &crate::Context) -> crate::Result<Self> {
        let runtime = tokio::runtime::Handle::try_current().map_err(crate::Error::invalid)?;
        let worker = Self::shared(context)?;
        runtime.spawn(worker.drive_on_tokio()?);
        Ok(worker)
    }
}
