//! The layer of raw pointers and plain ids, for C libraries and runtimes that manage their own
//! requests. [`Worker`](crate::Worker) is built on it.
//!
//! The only `unsafe` step is making a [`Buffer`]: the caller then promises that its memory stays
//! valid until the operation ends, which is in the call ([`Started::Ended`]), with its
//! [`Event::Completed`], or when the engine stops.
//!
//! A call whose name starts with `try_` is the first step of the call without that prefix. It either
//! does all that the full call would or nothing at all, and it may decline at any time. A caller
//! that must prepare for the full call can try it first.

mod endpoints;
mod messages;
mod one_sided;
mod process;
mod progress;
mod vigil;

pub use crate::event::{
    Completion, Event, Offered, Operation, Outcome, Piece, Progress, Started, Taker,
};
pub use crate::ids::{EndpointId, ListenerId, MessageId};
pub use crate::iface::Pause;
pub use crate::memory::{Buffer, Reservation};
pub use crate::proto::am::Held;
pub use crate::proto::tag::Probed;
pub use crate::sync::{BiasGuard, Lock, LockGuard};
pub use polyrail_plugin_api::copy;
pub use process::{devices, gpu_modules, report_faults};

use crate::background::{Background, Call, Seat};
use crate::proto::{Tx, report};
use crate::worker::Worker;
use crate::{Address, Context, Counters, Error, Result, Signal};
use std::{cell::Cell, marker::PhantomData, os::fd::OwnedFd, sync::Arc};

/// A worker with no callbacks or ownership of buffers, for one thread at a time.
///
/// Each operation takes a cookie, and either ends in the call or later yields an [`Event`] with
/// that cookie. Call [`progress`](Self::progress), then [`next_event`](Self::next_event) until it
/// gives `None`. No other call is needed between events, so they may start new operations. While
/// nobody calls `progress`, a thread of the library's does the same and leaves the events waiting.
///
/// A panic inside it does not reach the caller. It fails every endpoint and operation instead.
pub struct Engine {
    seat: Arc<Seat>,
    /// Set if the caller takes the pauses, with the one that is due.
    pauses: Option<Option<Pause>>,
    vigil: vigil::Vigil,
    context: Context,
    address: Address,
    signal: Signal,
    descriptor: Option<Arc<OwnedFd>>,
    /// Even calls that change nothing must not overlap.
    _one_thread_at_a_time: PhantomData<Cell<()>>,
}

impl Engine {
    /// Opens an interface on each of the context's best devices.
    pub fn new(context: &Context) -> Result<Self> {
        let worker = Worker::new(context)?;
        Ok(Self {
            pauses: None,
            vigil: vigil::Vigil::default(),
            context: context.clone(),
            address: worker.address().clone(),
            signal: worker.ifaces.signal().clone(),
            descriptor: None,
            seat: Seat::new(worker, context.background().and_then(Background::station)),
            _one_thread_at_a_time: PhantomData,
        })
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What a peer needs to reach this worker.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// A handle that wakes this worker from any thread.
    pub fn signal(&self) -> Signal {
        self.signal.clone()
    }

    /// Counts of what it has seen.
    pub fn counters(&self) -> Counters {
        self.look(
            |worker| report::counters(&worker.rx),
            |_| Counters::default(),
        )
    }

    /// The way to the worker for all but the `try_` calls. After a panic, `failed` gives the result.
    #[inline(always)]
    fn visit<R>(
        &self,
        run: impl FnOnce(&mut Worker) -> R,
        failed: impl FnOnce(Error) -> R,
        kind: impl FnOnce(&R) -> Call,
    ) -> R {
        // SAFETY: this is the seat's one owner, one thread at a time has it, and no closure can reach it.
        unsafe {
            self.seat.call(
                #[inline(always)]
                |worker| worker.guard(run, failed),
                kind,
            )
        }
    }

    /// Runs a call that gives the worker no work.
    #[inline(always)]
    fn look<R>(&self, run: impl FnOnce(&mut Worker) -> R, failed: impl FnOnce(Error) -> R) -> R {
        self.visit(run, failed, |_| Call::Inert)
    }

    /// Runs a call that leaves nothing to be sent.
    #[inline(always)]
    fn enter<R>(
        &mut self,
        run: impl FnOnce(&mut Worker) -> R,
        failed: impl FnOnce(Error) -> R,
    ) -> R {
        self.visit(run, failed, |_| Call::Other)
    }

    /// Runs the first step of an operation, which either starts it or does nothing.
    ///
    /// Each caller writes its own closure. The compiler inlines a `catch_unwind` only where it has
    /// one use, and one that is left as a call doubles the time of a short send.
    #[inline(always)]
    fn first_step<R>(&mut self, run: impl FnOnce(&mut Worker) -> Option<R>) -> Option<R> {
        self.enter(run, |_| None)
    }

    /// The same for a `try_` call, which declines where the way in would need a call.
    #[inline(always)]
    fn at_once<R>(&mut self, run: impl FnOnce(&mut Worker) -> Option<R>) -> Option<R> {
        // SAFETY: as in `visit`.
        unsafe {
            self.seat.try_call(
                #[inline(always)]
                |worker| worker.guard(run, |_| None),
            )
        }
    }

    /// Runs a call that has a plain answer for a worker that has failed, and sends what it queued.
    #[inline(always)]
    fn call<R: Default>(&mut self, run: impl FnOnce(&mut Worker) -> R) -> R {
        self.enter(
            #[inline(always)]
            |worker| (run(worker), worker.finish_call()).0,
            |_| R::default(),
        )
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
        let mut panic = None;
        let started = self.enter(
            #[inline(always)]
            |worker| {
                let started = run(&mut worker.tx());
                worker.finish_call();
                worker.rx.conclude(started)
            },
            |error| Started::ended(cookie, Err(panic.insert(error).clone())),
        );
        panic.map_or(started, |error| self.fail_start(cookie, error))
    }

    /// The operation may have got as far as a record, whose end must not be reported twice.
    #[cold]
    fn fail_start(&mut self, cookie: u64, error: Error) -> Started {
        self.take_completion(cookie);
        Started::Ended(Completion {
            buffer_lost: true,
            ..Completion::failed(cookie, error)
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
        // SAFETY: as in `visit`, and this is the last call.
        unsafe { self.seat.close() }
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
