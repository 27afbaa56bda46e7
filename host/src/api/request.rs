//! An operation in flight, and its result.

use super::buffers::Writable;
use super::core::{Core, Handle};
use super::fairness::fairly;
use super::mode::{Local, Mode};
use super::slots::Left;
use super::waiting::{Patience, Poller};

use crate::raw::{Buffer, Outcome};
use crate::{Error, Result};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, pin::Pin, time::Duration};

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

impl Received {
    const NOTHING: Self = Self { length: 0, tag: 0 };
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

/// What a request that brings something in does with its buffer.
pub(super) struct Intake<B> {
    /// Unless the bytes are all that it needs.
    pub fill: Option<fn(&mut B, &mut Received)>,
    /// Only for a sink.
    pub leave: Option<fn(Abandoned<B>) -> Left>,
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
    /// With its slot there, unless it succeeded in its call and has nothing to say. It leaves
    /// with the buffer, so the request's destructor is one test and can be inlined.
    core: ManuallyDrop<Option<Handle<M>>>,
    slot: usize,
    /// Until the result is taken.
    buffer: Option<Kept<B>>,
    intake: Option<&'static Intake<B>>,
}

impl<B: Send + 'static, M: Mode> Request<B, M> {
    /// Whether it has ended. This does not progress the worker.
    #[inline(always)]
    pub fn is_done(&mut self) -> bool {
        let slot = self.slot;
        match &*self.core {
            Some(core) => core.enter(
                #[inline(always)]
                |core| core.has_ended(slot, None),
            ),
            None => true,
        }
    }

    /// Progresses the worker until it ends or the time passes, and says whether it ended.
    pub fn wait_at_most(&mut self, timeout: Duration) -> bool {
        let slot = self.slot;
        let ended =
            |core: &mut Core<M>, waker: Option<&Waker>| core.has_ended(slot, waker).then_some(());
        let wait = |core: &Handle<M>| core.block(Patience::limited(Some(timeout)), ended);
        self.core.as_ref().is_none_or(|core| wait(core).is_some())
    }

    /// Progresses the worker until it ends: spinning at first, then sleeping.
    #[inline(always)]
    pub fn wait(self) -> Result<Done<B>, Failed<B>> {
        ManuallyDrop::new(self).finish()
    }

    /// Asks for an early end, with [`Cancelled`](crate::ErrorKind::Cancelled). The result says
    /// whether that came in time.
    ///
    /// A receive, a get or a flush ends at once, or as soon as no device has its buffer. What a
    /// receive had begun to take goes to the next one. A send ends at once if nothing of it has left.
    /// One whose payload waits for its receive ends when the peer has answered, unless a receive or a probe had found it.
    /// Anything else goes on.
    pub fn cancel(&mut self) {
        if let Some(core) = &*self.core {
            core.with(|core| core.cancel(self.slot));
        }
    }

    #[inline(always)]
    pub(super) fn new(
        core: &Handle<M>,
        slot: Option<usize>,
        buffer: Kept<B>,
        intake: Option<&'static Intake<B>>,
    ) -> Self {
        Self {
            core: ManuallyDrop::new(slot.map(|_| core.clone())),
            slot: slot.unwrap_or_default(),
            buffer: Some(buffer),
            intake,
        }
    }

    /// Its error, if it has failed.
    #[cfg(feature = "tokio")]
    pub(super) fn known_failure(&self) -> Option<Error> {
        (self.core.as_ref()?).enter(|core| core.slots.failure(self.slot))
    }

    /// Polls it, whatever the task has done before.
    #[inline]
    pub(super) fn poll_end(&mut self, context: &Context<'_>) -> Poll<Result<Done<B>, Failed<B>>> {
        let slot = self.slot;
        let ended =
            |core: &mut Core<M>, waker: Option<&Waker>| core.has_ended(slot, waker).then_some(());
        if let Some(core) = &*self.core {
            ready!(core.poll(context.waker(), Poller::Request, ended));
        }
        Poll::Ready(self.finish())
    }

    /// Waits for its result. The calls that it makes take its parts by value, since a reference to
    /// one would keep the whole request out of registers.
    #[inline(always)]
    fn finish(&mut self) -> Result<Done<B>, Failed<B>> {
        let (core, slot) = (self.core.take(), self.slot);
        let buffer = (self.buffer.take()).expect("a request was polled after it gave its result");
        let mut received = Received::NOTHING;
        if let Some(core) = core {
            received = match core.enter(|core| core.take_success(slot)) {
                Some(outcome) => outcome.into(),
                None => match core.await_result(slot) {
                    Ok(received) => received,
                    Err(failed) => return Err(failed.with(buffer)),
                },
            };
        }
        let mut buffer = buffer.into_inner();
        if let Some(fill) = self.intake.and_then(|intake| intake.fill) {
            // A copy, so that only this branch puts them in memory.
            let mut lent = (buffer, received);
            fill(&mut lent.0, &mut lent.1);
            (buffer, received) = lent;
        }
        Ok(Done {
            buffer,
            length: received.length,
            tag: received.tag,
        })
    }

    #[cold]
    #[inline(never)]
    fn abandon(core: Option<Handle<M>>, slot: usize, buffer: Kept<B>, intake: Option<&Intake<B>>) {
        let Some(core) = core else {
            return drop(buffer.into_inner());
        };
        let left = match intake.and_then(|intake| intake.leave) {
            Some(leave) => leave(Abandoned(buffer)),
            None => Left::Unwanted(Box::new(Abandoned(buffer))),
        };
        core.with(|core| core.orphan(slot, left));
    }
}

impl Failed<()> {
    #[inline(always)]
    fn with<B>(self, buffer: Kept<B>) -> Failed<B> {
        Failed {
            error: self.error,
            buffer: self.buffer.map(|()| buffer.into_inner()),
            received: self.received,
        }
    }
}

impl<M: Mode> Handle<M> {
    /// Waits for an operation, and gives what [`Slots::take`](super::slots::Slots::take) does.
    #[inline(always)]
    pub(super) fn take_when_ended(&self, slot: usize) -> (Outcome, Option<(Error, bool)>) {
        let take = |core: &mut Core<M>, waker: Option<&Waker>| {
            core.has_ended(slot, waker).then(|| core.slots.take(slot))
        };
        (self.block(Patience::ENDLESS, take)).expect("it has no deadline")
    }

    /// A failure has a `buffer` unless that is lost.
    #[inline(never)]
    fn await_result(self, slot: usize) -> Result<Received, Failed<()>> {
        let (outcome, failure) = self.take_when_ended(slot);
        self.catch_up();
        failure.map_or(Ok(outcome.into()), |(error, is_buffer_lost)| {
            Err(Failed {
                error,
                buffer: (!is_buffer_lost).then_some(()),
                received: outcome.into(),
            })
        })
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
            Self::abandon(self.core.take(), self.slot, buffer, self.intake);
        }
    }
}

impl<B: Send + 'static, M: Mode> fmt::Debug for Request<B, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").finish_non_exhaustive()
    }
}
