//! Starting operations, and keeping each buffer alive for as long as the engine uses it.

use super::buffers::{Claim, Sink, Source, host};
use super::calls::Call;
use super::core::{Core, Handle};
use super::mode::Mode;
use super::pieces::Piecework;
use super::request::{Intake, Kept, Received, Request};
use super::slots::{Left, Origin, Slots};
use crate::raw::{Buffer, Completion, Engine, Outcome, Started};
use crate::{Error, Result};
use std::mem::ManuallyDrop;

/// The place and the length of bytes in host memory.
type Bytes = (*const u8, usize);
const NO_BYTES: Bytes = (std::ptr::dangling(), 0);

/// Stops the worker if a panic unwinds through a call that has lent borrowed bytes.
struct Lending<'a, M: Mode>(&'a Handle<M>);

impl<M: Mode> Drop for Lending<'_, M> {
    fn drop(&mut self) {
        self.0.with(Core::stop);
    }
}

/// Starts an operation on plain bytes. Gives it a slot, unless it has succeeded and nobody wants its
/// outcome. All modes share one copy, since the engine's call is inlined only where it has one use.
///
/// # Safety
/// The bytes must stay valid until the operation ends.
#[inline(never)]
unsafe fn begin<const WANTS_OUTCOME: bool>(
    (engine, slots): (&mut Engine, &mut Slots),
    call: impl Call,
    (data, length): Bytes,
) -> Option<usize> {
    #[cold]
    #[inline(never)]
    fn start(call: impl Call, engine: &mut Engine, buffer: Buffer, slot: usize) -> Started {
        call.start(engine, buffer, slot as u64)
    }
    // SAFETY: the caller's promise.
    let buffer = || unsafe { host(data, length) };
    let (slot, lent, origin) = (slots.next(), ManuallyDrop::new(buffer()), call.origin());
    let is_kept = match call.attempt(engine, &lent, slot as u64) {
        Some(started) => keep::<WANTS_OUTCOME>(slots, started, origin),
        None => keep::<WANTS_OUTCOME>(slots, start(call, engine, buffer(), slot), origin),
    };
    is_kept.then_some(slot)
}

#[inline(always)]
fn keep<const WANTS_OUTCOME: bool>(
    slots: &mut Slots,
    started: Started,
    origin: Option<Origin>,
) -> bool {
    let is_kept =
        WANTS_OUTCOME || !matches!(&started, Started::Ended(ended) if ended.error.is_none());
    match is_kept {
        true => _ = slots.fill(started, origin),
        // It owns nothing.
        false => std::mem::forget(started),
    }
    is_kept
}

impl<M: Mode> Handle<M> {
    /// # Safety
    /// As for [`begin`].
    #[inline(always)]
    unsafe fn begin<const WANTS_OUTCOME: bool>(
        &self,
        call: impl Call,
        bytes: Bytes,
    ) -> Option<usize> {
        self.with(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |core| unsafe {
                begin::<WANTS_OUTCOME>((&mut core.engine, &mut core.slots), call, bytes)
            },
        )
    }

    /// The same for a buffer of any kind.
    #[inline(never)]
    fn begin_claimed(
        &self,
        call: impl Call,
        lent: Result<(Claim, Buffer)>,
        origin: Option<Origin>,
    ) -> usize {
        let (claim, buffer) = match lent {
            Ok(lent) => lent,
            Err(error) => return self.fail(error),
        };
        // What is left of the claim may own the program's value, so it is dropped outside.
        let (slot, _left) = self.with(|core| {
            let index = core.slots.next();
            let started = call.start(&mut core.engine, buffer, index as u64);
            let is_pending = matches!(started, Started::Pending(_));
            let slot = core.slots.fill(started, origin);
            match claim {
                Claim::Bytes(reserved) => slot.reserve(reserved),
                Claim::Pieces(work) if is_pending => {
                    core.piecework.insert(index as u64, Piecework::new(work));
                }
                claim => return (index, claim),
            }
            (index, Claim::Nothing)
        });
        slot
    }

    #[cold]
    fn fail(&self, error: Error) -> usize {
        self.peek(|core| {
            let slot = core.slots.next();
            let ended = Completion::new(slot as u64, Outcome::default(), Some(error));
            core.slots.fill(Started::Ended(ended), None);
            slot
        })
    }

    /// A request that could not start.
    pub fn refuse<B: Send>(&self, buffer: B, error: Error) -> Request<B, M> {
        Request::new(self, Some(self.fail(error)), Kept::new(buffer), None)
    }

    /// Starts an operation that has no buffer.
    #[inline(always)]
    pub fn start(&self, call: impl Call) -> Request<(), M> {
        // SAFETY: there are no bytes.
        let slot = unsafe { self.begin::<false>(call, NO_BYTES) };
        Request::new(self, slot, Kept::new(()), None)
    }

    /// The same for one that has no `try_` call.
    pub fn start_with(&self, start: impl FnOnce(&mut Engine, u64) -> Started) -> Request<(), M> {
        self.start(|engine: &mut Engine, _: Buffer, cookie: u64| start(engine, cookie))
    }

    /// Starts an operation whose result is a word.
    #[inline(always)]
    pub fn start_fetch(&self, call: impl Call) -> Request<u64, M> {
        let intake = &Intake {
            fill: Some(|word, received| *word = std::mem::take(&mut received.tag)),
            leave: None,
        };
        // SAFETY: there are no bytes.
        let slot = unsafe { self.begin::<true>(call, NO_BYTES) };
        Request::new(self, slot, Kept::new(0), Some(intake))
    }

    /// Starts an operation that reads `source`.
    #[inline(always)]
    pub fn start_from<B: Source>(&self, mut source: B, call: impl Call) -> Request<B, M> {
        let claim = source.plain().is_none().then(|| source.prepare());
        let mut source = Kept::new(source);
        // SAFETY: the request keeps the source until the operation ends, or leaves it to the core.
        let slot = unsafe {
            if let Some(claim) = claim {
                let lent = claim.and_then(|claim| Ok((claim, source.get().lend()?)));
                Some(self.begin_claimed(call, lent, None))
            } else {
                let bytes = source.get().plain().unwrap_or_default();
                self.begin::<false>(call, (bytes.as_ptr(), bytes.len()))
            }
        };
        Request::new(self, slot, source, None)
    }

    /// Starts an operation that writes `sink`: a receive or a get.
    #[inline(always)]
    pub fn start_into<B: Sink>(&self, mut sink: B, call: impl Call) -> Request<B, M> {
        let is_plain = sink.plain_mut().is_some();
        let claim = (!is_plain).then(|| sink.prepare_mut());
        let mut sink = Kept::new(sink);
        // SAFETY: as in `start_from`.
        let slot = unsafe {
            if let Some(mut claim) = claim {
                let origin = call.origin().filter(|_| sink.get().keeps_bytes());
                if let (Ok(Claim::Bytes(reserved)), None) = (&mut claim, origin) {
                    reserved.free_at_end();
                }
                let lent = claim.and_then(|claim| Ok((claim, sink.get().lend_mut()?)));
                Some(self.begin_claimed(call, lent, origin))
            } else {
                let bytes = sink.get().plain_mut().unwrap_or_default();
                self.begin::<true>(call, (bytes.as_mut_ptr(), bytes.len()))
            }
        };
        let plain = &const {
            Intake {
                fill: None,
                leave: Some(|sink| Left::Received(Box::new(sink))),
            }
        };
        let prepared = &const {
            Intake {
                fill: Some(|sink: &mut B, received| sink.filled(received.length)),
                leave: Some(|sink| Left::Received(Box::new(sink))),
            }
        };
        Request::new(
            self,
            slot,
            sink,
            Some(if is_plain { plain } else { prepared }),
        )
    }

    /// Runs an operation that reads `bytes` to its end.
    #[inline(always)]
    pub fn run_from(&self, bytes: &[u8], call: impl Call) -> Result<()> {
        // SAFETY: the bytes are borrowed until `run` has seen the operation end.
        unsafe { self.run::<false>(call, (bytes.as_ptr(), bytes.len())) }.map(drop)
    }

    /// Runs an operation that writes `bytes` to its end.
    #[inline(always)]
    pub fn run_into(&self, bytes: &mut [u8], call: impl Call) -> Result<Received> {
        // SAFETY: as in `run_from`.
        let received = unsafe { self.run::<true>(call, (bytes.as_mut_ptr(), bytes.len())) };
        self.catch_up();
        received
    }

    /// Borrowed bytes cannot be leaked. So if a broken plugin keeps them, the worker is stopped,
    /// which closes that plugin's interface.
    ///
    /// # Safety
    /// The bytes must stay valid during the call.
    #[inline(always)]
    unsafe fn run<const WANTS_OUTCOME: bool>(
        &self,
        call: impl Call,
        bytes: Bytes,
    ) -> Result<Received> {
        let lending = Lending(self);
        // SAFETY: the operation ends in this call, or the worker stops.
        let slot = unsafe { self.begin::<WANTS_OUTCOME>(call, bytes) };
        let (outcome, failure) = slot.map_or((Outcome::default(), None), |slot| {
            self.take_when_ended(slot)
        });
        if !matches!(failure, Some((_, true))) {
            std::mem::forget(lending);
        }
        failure.map_or(Ok(outcome.into()), |(error, _)| Err(error))
    }
}
