//! Keeping a buffer alive for as long as the engine uses it.

use super::buffers::{Sink, Source, host};
use super::core::{Core, Handle, Later, Slot};
use super::mode::{Local, Mode};
use super::waiting::{Patience, Poller};
use crate::memory::Reservation;
use crate::raw::{Buffer, Completion, Engine, Operation, Outcome, Started};
use crate::{Error, Result};
use std::task::{Context, Poll, Waker};
use std::{fmt, pin::Pin, time::Duration};

/// What a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The message's length.
    pub length: usize,
    /// The message's tag, if it has one.
    pub tag: u64,
}

impl From<Outcome> for Received {
    #[inline]
    fn from(outcome: Outcome) -> Self {
        Self {
            length: outcome.length,
            tag: outcome.value,
        }
    }
}

/// A request that succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Done<B> {
    /// Its buffer, or the earlier value of a fetched word.
    pub buffer: B,
    /// The bytes that a receive or get wrote.
    pub length: usize,
    /// A received message's tag.
    pub tag: u64,
}

/// A request that failed or was cancelled. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// The cause.
    pub error: Error,
    /// Its buffer, unless a broken plugin may still touch that.
    pub buffer: Option<B>,
    /// The whole length and the tag of a truncated message.
    pub received: Received,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Failed")
            .field("error", &self.error)
            .finish_non_exhaustive()
    }
}

impl<B> std::error::Error for Failed<B> {}

struct Pending<M: Mode> {
    core: Handle<M>,
    slot: usize,
    operation: Operation,
}

impl<M: Mode> Pending<M> {
    #[inline]
    fn block(&self, patience: Patience) -> Option<Completion> {
        self.core
            .block(patience, |core: &mut Core<M>, waker: Option<&Waker>| {
                core.take_completion(self.slot, waker)
            })
    }
}

enum Stage<M: Mode> {
    Pending(Pending<M>),
    Ended(Completion),
    Taken,
}

/// An operation in flight, which owns its buffer `B`. [`wait`](Self::wait) for it or await it.
///
/// Dropping it cancels a receive that has not matched, and lets anything else finish unobserved.
#[must_use = "the buffer and the result are lost unless the request is waited for"]
pub struct Request<B: Send + 'static = (), M: Mode = Local> {
    stage: Stage<M>,
    buffer: Option<B>,
    /// Set for a request that brings something in.
    fill: Option<fn(&mut B, &mut Outcome)>,
    cancel_on_drop: bool,
}

impl<B: Send + 'static, M: Mode> Request<B, M> {
    /// Whether it has ended. This does not progress the worker.
    #[inline]
    pub fn is_done(&mut self) -> bool {
        self.advance(|pending| {
            pending
                .core
                .peek(|core| core.take_completion(pending.slot, None))
        })
    }

    /// Progresses the worker until it ends or the time passes, and says whether it ended.
    pub fn wait_at_most(&mut self, timeout: Duration) -> bool {
        self.advance(|pending| pending.block(Patience::limited(Some(timeout))))
    }

    /// Progresses the worker until it ends: spinning at first, then sleeping.
    #[inline]
    pub fn wait(mut self) -> Result<Done<B>, Failed<B>> {
        self.advance(|pending| pending.block(Patience::ENDLESS));
        self.take()
    }

    /// Cancels a receive that has not matched, or a send of which nothing has left. Anything else
    /// goes on. The result says which.
    pub fn cancel(&mut self) {
        if let Stage::Pending(pending) = &self.stage {
            pending.core.with(|core| core.cancel(pending.operation));
        }
    }

    #[inline]
    fn advance(&mut self, check: impl FnOnce(&Pending<M>) -> Option<Completion>) -> bool {
        if let Stage::Pending(pending) = &self.stage {
            let Some(completion) = check(pending) else {
                return false;
            };
            self.stage = Stage::Ended(completion);
        }
        true
    }

    #[inline]
    fn take(&mut self) -> Result<Done<B>, Failed<B>> {
        let (Stage::Ended(completion), Some(mut buffer)) = (
            std::mem::replace(&mut self.stage, Stage::Taken),
            self.buffer.take(),
        ) else {
            panic!("a request was polled after it gave its result");
        };
        let mut outcome = completion.outcome;
        if let Some(error) = completion.error {
            let buffer = keep_unless(completion.buffer_lost, buffer);
            return Err(Failed {
                error,
                buffer,
                received: outcome.into(),
            });
        }
        if let Some(fill) = self.fill {
            fill(&mut buffer, &mut outcome);
        }
        Ok(Done {
            buffer,
            length: outcome.length,
            tag: outcome.value,
        })
    }
}

impl<B: Send + 'static, M: Mode> Request<B, M> {
    /// One that could not start.
    #[cold]
    pub(super) fn refused(buffer: B, error: Error) -> Self {
        Self {
            stage: Stage::Ended(Completion::new(0, Outcome::default(), Some(error))),
            buffer: Some(buffer),
            fill: None,
            cancel_on_drop: false,
        }
    }

    /// Keeps a window's bytes reserved until the operation ends, observed or not.
    #[inline(always)]
    fn reserving(self, reservation: Option<Reservation>) -> Self {
        match (&self.stage, reservation) {
            (Stage::Pending(pending), Some(reservation)) => {
                pending
                    .core
                    .peek(|core| match &mut core.slots[pending.slot] {
                        Slot::Waiting(_, kept) => *kept = Some(Box::new(reservation)),
                        Slot::Ended(ended) => drop(keep_unless(ended.buffer_lost, reservation)),
                        Slot::Orphan(_) => {}
                    });
            }
            (Stage::Ended(ended), Some(it)) => drop(keep_unless(ended.buffer_lost, it)),
            _ => {}
        }
        self
    }
}

fn keep_unless<B>(lost: bool, buffer: B) -> Option<B> {
    if lost {
        std::mem::forget(buffer);
        return None;
    }
    Some(buffer)
}

impl<B: Send + 'static, M: Mode> Unpin for Request<B, M> {}

impl<B: Send + 'static, M: Mode> Future for Request<B, M> {
    type Output = Result<Done<B>, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let ended = self.advance(|pending| {
            let ended = |core: &mut Core<M>, waker: Option<&Waker>| {
                core.take_completion(pending.slot, waker)
            };
            match pending.core.poll(context.waker(), Poller::Request, ended) {
                Poll::Ready(completion) => Some(completion),
                Poll::Pending => None,
            }
        });
        if ended {
            Poll::Ready(self.take())
        } else {
            Poll::Pending
        }
    }
}

impl<B: Send + 'static, M: Mode> Drop for Request<B, M> {
    #[inline]
    fn drop(&mut self) {
        let Some(buffer) = self.buffer.take() else {
            return;
        };
        match &self.stage {
            Stage::Pending(pending) => pending.core.with(|core| {
                core.orphan(pending.slot, Box::new(buffer));
                if self.cancel_on_drop {
                    core.cancel(pending.operation);
                }
            }),
            Stage::Ended(completion) => drop(keep_unless(completion.buffer_lost, buffer)),
            Stage::Taken => {}
        }
    }
}

impl<B: Send + 'static, M: Mode> fmt::Debug for Request<B, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").finish_non_exhaustive()
    }
}

impl<M: Mode> Core<M> {
    fn cancel(&mut self, operation: Operation) {
        self.engine.cancel(operation);
        self.take_events();
    }

    fn orphan(&mut self, slot: usize, mut buffer: Box<dyn Send>) {
        if let Slot::Waiting(_, reservation @ Some(_)) = &mut self.slots[slot] {
            buffer = Box::new((buffer, reservation.take()));
        }
        match std::mem::replace(&mut self.slots[slot], Slot::Orphan(buffer)) {
            Slot::Ended(completion) => self.complete(completion),
            Slot::Waiting(Some(waker), _) => self.later.push(Later::Drop(Box::new(waker))),
            _ => {}
        }
    }
}

/// Ends an operation on borrowed memory if a handler's panic unwinds through its wait.
struct Borrowing<M: Mode>(Option<Pending<M>>);

impl<M: Mode> Drop for Borrowing<M> {
    #[inline]
    fn drop(&mut self) {
        let Some(pending) = &self.0 else { return };
        pending.core.with(|core| {
            core.cancel(pending.operation);
            if core.take_completion(pending.slot, None).is_none() {
                core.orphan(pending.slot, Box::new(()));
                core.engine.stop();
                core.take_events();
            }
        });
    }
}

impl<M: Mode> Handle<M> {
    #[inline(always)]
    fn begin(
        &self,
        start: impl FnOnce(&mut Engine, u64) -> Started,
    ) -> Result<Completion, Pending<M>> {
        self.with(|core| {
            let slot = core.slots.vacant_key();
            match start(&mut core.engine, slot as u64) {
                Started::Ended(completion) => Ok(completion),
                Started::Pending(operation) => {
                    core.slots.insert(Slot::Waiting(None, None));
                    Err(Pending {
                        core: self.clone(),
                        slot,
                        operation,
                    })
                }
            }
        })
    }

    #[inline(always)]
    fn request<B: Send>(
        &self,
        buffer: B,
        fill: Option<fn(&mut B, &mut Outcome)>,
        start: impl FnOnce(&mut Engine, u64) -> Started,
    ) -> Request<B, M> {
        let stage = self.begin(start).map_or_else(Stage::Pending, Stage::Ended);
        Request {
            stage,
            buffer: Some(buffer),
            fill,
            cancel_on_drop: false,
        }
    }

    /// Starts an operation that has no buffer.
    #[inline]
    pub fn start(&self, start: impl FnOnce(&mut Engine, u64) -> Started) -> Request<(), M> {
        self.request((), None, start)
    }

    /// Starts an operation whose result is a word.
    #[inline]
    pub fn start_fetch(&self, start: impl FnOnce(&mut Engine, u64) -> Started) -> Request<u64, M> {
        self.request(
            0,
            Some(|word, outcome| *word = std::mem::take(&mut outcome.value)),
            start,
        )
    }

    /// Starts an operation that reads `source`.
    #[inline]
    pub fn start_from<B: Source>(
        &self,
        mut source: B,
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Request<B, M> {
        // SAFETY: the request keeps the source until the operation ends, or leaves it to the core.
        let (buffer, reservation) = match unsafe { source.lend() } {
            Ok(lent) => lent,
            Err(error) => return Request::refused(source, error),
        };
        self.request(source, None, |engine, cookie| start(engine, buffer, cookie))
            .reserving(reservation)
    }

    /// Starts an operation that writes `sink`.
    #[inline]
    pub fn start_into<B: Sink>(
        &self,
        mut sink: B,
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Request<B, M> {
        // SAFETY: as in `start_from`.
        let (buffer, reservation) = match unsafe { sink.lend_mut() } {
            Ok(lent) => lent,
            Err(error) => return Request::refused(sink, error),
        };
        let fill: fn(&mut B, &mut Outcome) = |sink, outcome| sink.filled(outcome.length);
        let mut request = self.request(sink, Some(fill), |engine, cookie| {
            start(engine, buffer, cookie)
        });
        request.cancel_on_drop = true;
        request.reserving(reservation)
    }

    /// Runs an operation that reads `bytes` to its end.
    #[inline]
    pub fn run_from(
        &self,
        bytes: &[u8],
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<()> {
        // SAFETY: the bytes are borrowed until `run` has seen the operation end.
        self.run(unsafe { host(bytes.as_ptr(), bytes.len()) }, start)
            .map(drop)
    }

    /// Runs an operation that writes `bytes` to its end.
    #[inline]
    pub fn run_into(
        &self,
        bytes: &mut [u8],
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<Received> {
        // SAFETY: as in `run_from`.
        self.run(unsafe { host(bytes.as_mut_ptr(), bytes.len()) }, start)
    }

    #[inline]
    fn run(
        &self,
        buffer: Buffer,
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<Received> {
        let completion = self
            .begin(|engine, cookie| start(engine, buffer, cookie))
            .unwrap_or_else(|pending| {
                let mut borrowing = Borrowing(Some(pending));
                loop {
                    if let Some(completion) = borrowing
                        .0
                        .as_ref()
                        .and_then(|pending| pending.block(Patience::ENDLESS))
                    {
                        borrowing.0 = None;
                        break completion;
                    }
                }
            });
        completion.error.map_or(Ok(completion.outcome.into()), Err)
    }
}
