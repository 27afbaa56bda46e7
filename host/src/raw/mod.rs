//! The layer of raw pointers and plain ids, for C libraries and runtimes that manage their own
//! requests. [`Worker`](crate::Worker) is built on it.
//!
//! The only `unsafe` step is making a [`Buffer`]: the caller then promises that its memory stays
//! valid until the operation ends, which is in the call ([`Started::Ended`]), with its
//! [`Event::Completed`], or when the engine stops.
//!
//! A call whose name starts with `try_` is the first step of the call without that prefix. It either
//! does all that the full call would or nothing at all, and it needs no cookie. A caller that must
//! prepare a request for the full call can try it first.

mod endpoints;
mod messages;
mod one_sided;
mod progress;

pub use crate::event::{Completion, Event, Operation, Outcome, Piece, Started};
pub use crate::ids::{EndpointId, ListenerId, MessageId};
pub use crate::memory::Buffer;
pub use crate::proto::am::Held;
pub use crate::proto::tag::Probed;

use crate::proto::{Tx, report};
use crate::worker::Worker;
use crate::{Address, Context, Counters, Error, Result, Signal};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A worker with no locks, callbacks or ownership of buffers.
///
/// Each operation takes a cookie, and either ends in the call or later yields an [`Event`] with
/// that cookie. Call [`progress`](Self::progress), then [`next_event`](Self::next_event) until it
/// gives `None`. No other call is needed between events, so they may start new operations.
///
/// A panic inside it does not reach the caller. It fails every endpoint and operation instead.
pub struct Engine {
    worker: Worker,
}

impl Engine {
    /// Opens an interface on each of the context's best devices.
    pub fn new(context: &Context) -> Result<Self> {
        Worker::new(context).map(|worker| Self { worker })
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.worker.rx.context
    }

    /// What a peer needs to reach this worker.
    pub fn address(&self) -> &Address {
        self.worker.address()
    }

    /// A handle that wakes this worker from any thread.
    pub fn signal(&self) -> Signal {
        self.worker.ifaces.signal().clone()
    }

    /// Counts of what it has seen.
    pub fn counters(&self) -> Counters {
        self.look(|worker| report::counters(&worker.rx))
    }

    #[inline(always)]
    fn look<R>(&self, run: impl FnOnce(&Worker) -> R) -> R {
        run(&self.worker)
    }

    /// Runs a call that leaves nothing to be sent.
    #[inline(always)]
    fn enter<R>(
        &mut self,
        run: impl FnOnce(&mut Worker) -> R,
        failed: impl FnOnce(Error) -> R,
    ) -> R {
        let worker = &mut self.worker;
        catch_unwind(AssertUnwindSafe(|| run(worker)))
            .unwrap_or_else(|panic| failed(worker.collapse(&*panic)))
    }

    /// Runs a call that has a plain answer for a worker that has failed, and sends what it queued.
    #[inline(always)]
    fn call<R: Default>(&mut self, run: impl FnOnce(&mut Worker) -> R) -> R {
        self.attempt(|worker| Ok(run(worker))).unwrap_or_default()
    }

    /// Runs a call that can fail, and sends what it queued.
    #[inline(always)]
    fn attempt<R>(&mut self, run: impl FnOnce(&mut Worker) -> Result<R>) -> Result<R> {
        let whole = |worker: &mut Worker| {
            let result = run(worker);
            worker.finish_call();
            result
        };
        self.enter(whole, Err)
    }

    /// Runs a call that starts an operation.
    #[inline(always)]
    fn start(&mut self, cookie: u64, run: impl FnOnce(&mut Tx) -> Started) -> Started {
        let whole = |worker: &mut Worker| {
            let started = run(&mut worker.tx());
            worker.finish_call();
            worker.rx.conclude(started)
        };
        self.enter(whole, |error| {
            Started::Ended(Completion {
                buffer_lost: true,
                ..Completion::failed(cookie, error)
            })
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_tuple("Engine")
            .field(self.address())
            .finish()
    }
}
