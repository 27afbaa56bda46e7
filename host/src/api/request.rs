//! An operation in flight, and its result.

use super::buffers::{Reserved, Writable};
use super::core::{Core, Handle};
use super::fairness::fairly;
use super::mode::{Local, Mode};
use super::slots::{Left, Origin, Orphan};
use super::waiting::{Patience, Poller};

use crate::raw::{Buffer, Completion, Operation, Outcome};
use crate::{Error, Result};
use std::task::{Context, Poll, Waker};
use std::{fmt, mem::MaybeUninit, pin::Pin, time::Duration};

/// What a receive got.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// endpoint.send_blocking(7, b"hello")?;
/// let received = worker.receive_blocking(0, 0, &mut [0; 64])?;
/// assert_eq!((received.tag, received.length), (7, 5));
/// # Ok::<(), polyrail::Error>(())
/// ```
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
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// endpoint.send(7, "hello").wait()?;
/// let done = worker.receive(0, 0, vec![0; 64]).wait()?;
/// assert_eq!((done.tag, &done.buffer[..done.length]), (7, &b"hello"[..]));
/// # Ok::<(), polyrail::Error>(())
/// ```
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

/// A request that failed or was cancelled. `?` turns it into its [`Error`], or an `io::Error`.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// endpoint.send(7, "too long").wait()?;
/// let failed = worker.receive(0, 0, vec![0; 3]).wait().unwrap_err();
/// assert_eq!(failed.error.kind(), polyrail::ErrorKind::Truncated);
/// assert_eq!((failed.received.length, failed.buffer), (8, Some(b"too".to_vec())));
/// # Ok::<(), polyrail::Error>(())
/// ```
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

impl<B> From<Failed<B>> for std::io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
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

/// A buffer whose bytes the engine may have. A panic leaks it and so cannot free them, and moving
/// it does not assert that it is their only user, as moving a `Box` would.
pub(super) struct Kept<B>(MaybeUninit<B>);

impl<B> Kept<B> {
    #[inline(always)]
    pub fn new(buffer: B) -> Self {
        Self(MaybeUninit::new(buffer))
    }

    #[inline(always)]
    pub fn get(&mut self) -> &mut B {
        // SAFETY: `new` filled it.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline(always)]
    pub fn into_inner(self) -> B {
        // SAFETY: `new` filled it.
        unsafe { self.0.assume_init() }
    }
}

/// The buffer of a dropped request. The core drops it once the engine has let go.
pub(super) struct Abandoned<B>(pub Kept<B>);

impl<B> Drop for Abandoned<B> {
    fn drop(&mut self) {
        // SAFETY: `Kept::new` filled it, and nothing uses it after this.
        unsafe { self.0.0.assume_init_drop() }
    }
}

impl<B: Writable> Writable for Abandoned<B> {
    unsafe fn lend_mut(&mut self) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { self.0.get().lend_mut() }
    }
}

pub(super) enum Stage {
    /// With its slot.
    Pending(usize, Operation),
    Ended(Completion),
}

/// What a request that brings something in does with its buffer.
pub(super) struct Intake<B> {
    pub fill: fn(&mut B, &mut Outcome),
    /// Only for a sink.
    pub leave: Option<fn(Abandoned<B>, Origin) -> Left>,
}

/// An operation in flight, which owns its buffer `B`. [`wait`](Self::wait) for it or await it.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// let lost_race = worker.receive(7, u64::MAX, vec![0; 5]);
/// endpoint.send(7, "hello").wait()?;
/// drop(lost_race);
/// assert_eq!(worker.receive(7, u64::MAX, vec![0; 5]).wait()?.buffer, b"hello");
/// # Ok::<(), polyrail::Error>(())
/// ```
///
/// Dropping a receive loses nothing, even if it has ended: its tagged message, or its bytes of a
/// stream, go to the next receive in their old order. So it is safe in `select!` and under `timeout`.
/// The exceptions are the payload of an active message, a [`Streamed`](crate::Streamed) that has
/// matched, and a [`Window`](crate::Window) whose request has said that it [is done](Self::is_done).
///
/// Dropping a get cancels it. Anything else goes on unobserved, so a dropped send still arrives.
#[must_use = "the buffer and the result are lost unless the request is waited for"]
pub struct Request<B: Send + 'static = (), M: Mode = Local> {
    /// Kept while it is pending, or has something to give back.
    core: Option<Handle<M>>,
    stage: Stage,
    /// Until the result is taken.
    buffer: Option<Kept<B>>,
    pub(super) intake: Option<&'static Intake<B>>,
    pub(super) origin: Option<Origin>,
    pub(super) is_window: bool,
    /// For a window whose receive ended in its call, until the program knows of that.
    pub(super) reserved: Option<Box<Reserved>>,
}

impl<B: Send + 'static, M: Mode> Request<B, M> {
    /// Whether it has ended. This does not progress the worker.
    #[inline]
    pub fn is_done(&mut self) -> bool {
        self.advance(|core, slot| core.peek(|core| core.take_completion(slot, None)))
    }

    /// Progresses the worker until it ends or the time passes, and says whether it ended.
    pub fn wait_at_most(&mut self, timeout: Duration) -> bool {
        self.block(Patience::limited(Some(timeout)))
    }

    /// Progresses the worker until it ends: spinning at first, then sleeping.
    #[inline(always)]
    pub fn wait(mut self) -> Result<Done<B>, Failed<B>> {
        self.block(Patience::ENDLESS);
        self.take()
    }

    /// Asks for an early end, with [`Cancelled`](crate::ErrorKind::Cancelled). The result says
    /// whether that came in time.
    ///
    /// A receive, a get or a flush ends at once, or as soon as no device has its buffer. What a
    /// receive had begun to take goes to the next one. A send ends at once if nothing of it has left.
    /// One whose payload waits for its receive ends when the peer has answered, unless a receive or a probe had found it.
    /// Anything else goes on.
    pub fn cancel(&mut self) {
        if let (Some(core), &Stage::Pending(_, operation)) = (&self.core, &self.stage) {
            core.with(|core| core.cancel(operation));
        }
    }

    #[inline(always)]
    pub(super) fn new(core: Option<Handle<M>>, stage: Stage, buffer: Kept<B>) -> Self {
        Self {
            core,
            stage,
            buffer: Some(buffer),
            intake: None,
            origin: None,
            is_window: false,
            reserved: None,
        }
    }

    /// One that could not start.
    #[cold]
    pub(super) fn refused(buffer: B, error: Error) -> Self {
        let ended = Completion::failed(0, error);
        Self::new(None, Stage::Ended(ended), Kept::new(buffer))
    }

    /// Its error, if it has been seen to fail.
    #[cfg(feature = "tokio")]
    pub(super) fn known_failure(&self) -> Option<&Error> {
        match &self.stage {
            Stage::Ended(ended) => ended.error.as_ref(),
            Stage::Pending(..) => None,
        }
    }

    #[inline(always)]
    fn block(&mut self, patience: Patience) -> bool {
        self.advance(|core, slot| {
            core.block(patience, |core: &mut Core<M>, waker: Option<&Waker>| {
                core.take_completion(slot, waker)
            })
        })
    }

    /// Polls it, whatever the task has done before.
    #[inline]
    pub(super) fn poll_end(&mut self, context: &Context<'_>) -> Poll<Result<Done<B>, Failed<B>>> {
        let has_ended = self.advance(|core, slot| {
            let ended =
                |core: &mut Core<M>, waker: Option<&Waker>| core.take_completion(slot, waker);
            match core.poll(context.waker(), Poller::Request, ended) {
                Poll::Ready(completion) => Some(completion),
                Poll::Pending => None,
            }
        });
        match has_ended {
            true => Poll::Ready(self.take()),
            false => Poll::Pending,
        }
    }

    #[inline(always)]
    fn advance(&mut self, check: impl FnOnce(&Handle<M>, usize) -> Option<Completion>) -> bool {
        if let (&Stage::Pending(slot, _), Some(core)) = (&self.stage, &self.core) {
            let Some(completion) = check(core, slot) else {
                return false;
            };
            self.stage = Stage::Ended(completion);
        }
        if self.is_window {
            // The program knows that it can read the window, so its message counts as delivered.
            (self.origin, self.reserved) = (None, None);
        }
        true
    }

    #[inline(always)]
    fn take(&mut self) -> Result<Done<B>, Failed<B>> {
        if let Some(core) = &self.core {
            core.catch_up();
        }
        let (Stage::Ended(ended), Some(buffer)) = (&mut self.stage, self.buffer.take()) else {
            panic!("a request was polled after it gave its result");
        };
        let mut outcome = ended.outcome;
        if let Some(error) = ended.error.take() {
            return Err(Failed {
                error,
                buffer: (!ended.buffer_lost).then(|| buffer.into_inner()),
                received: outcome.into(),
            });
        }
        let mut buffer = buffer.into_inner();
        if let Some(intake) = self.intake {
            (intake.fill)(&mut buffer, &mut outcome);
        }
        Ok(Done {
            buffer,
            length: outcome.length,
            tag: outcome.value,
        })
    }

    #[inline(never)]
    fn abandon(&mut self, buffer: Kept<B>) {
        let Some(core) = &self.core else {
            if matches!(&self.stage, Stage::Ended(ended) if !ended.buffer_lost) {
                drop(buffer.into_inner());
            }
            return;
        };
        let leave = self.intake.and_then(|intake| intake.leave);
        let left = match leave.zip(self.origin) {
            Some((leave, origin)) => leave(Abandoned(buffer), origin),
            None => Left::Unwanted(Box::new(Abandoned(buffer))),
        };
        let orphan = Orphan::new(left, self.reserved.take());
        core.with(|core| {
            match &self.stage {
                &Stage::Pending(slot, operation) => {
                    core.orphan(slot, orphan);
                    if leave.is_none() {
                        return;
                    }
                    core.engine.cancel(operation);
                }
                Stage::Ended(ended) => core.dispose(orphan, ended),
            }
            core.take_events();
        });
    }
}

impl<B: Send + 'static, M: Mode> Unpin for Request<B, M> {}

impl<B: Send + 'static, M: Mode> Future for Request<B, M> {
    type Output = Result<Done<B>, Failed<B>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        fairly(context, |context| self.poll_end(context))
    }
}

impl<B: Send + 'static, M: Mode> Drop for Request<B, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.abandon(buffer);
        }
    }
}

impl<B: Send + 'static, M: Mode> fmt::Debug for Request<B, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").finish_non_exhaustive()
    }
}
