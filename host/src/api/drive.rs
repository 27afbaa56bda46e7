//! A task that progresses a worker for all the others.

use super::core::{Core, Handle, Later, Slot};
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
            core.note_move();
            for (_, slot) in &mut core.slots {
                if let Slot::Waiting(waker, _) = slot {
                    core.later.extend(waker.take().map(Later::Wake));
                }
            }
        });
    }
}

impl<M: Mode> Worker<M> {
    /// Progresses the worker until it is dropped, sleeping while it is idle. Spawn it on any executor.
    ///
    /// Requests can be awaited without it, but then every waiting task wakes for each event, and
    /// handlers run only while some task waits. Either way one helper thread watches for events.
    pub fn drive(&self) -> impl Future<Output = ()> + use<M> {
        let core = self.core.clone();
        async move {
            let driving = Driving::new(core);
            poll_fn(|context| driving.poll(context.waker(), Poller::Driver)).await;
        }
    }

    /// As [`drive`](Self::drive), with tokio's reactor in place of the helper thread.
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
        Ok(poll_fn(move |context| {
            // Cleared first, so that any event after the arming is a new edge.
            while let Poll::Ready(Ok(mut ready)) = descriptor.poll_read_ready(context) {
                ready.clear_ready();
            }
            driving.poll(context.waker(), Poller::Reactor)
        }))
    }
}
