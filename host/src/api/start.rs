//! Starting operations, and keeping each buffer alive for as long as the engine uses it.

use super::buffers::{Claim, Reserved, Sink, Source, host};
use super::core::{Core, Handle};
use super::mode::Mode;
use super::pieces::Piecework;
use super::request::{Intake, Kept, Received, Request, Stage};
use super::slots::{Left, Origin, Slot};
use super::waiting::Patience;
use crate::Result;
use crate::raw::{Buffer, Engine, Started};
use std::task::Waker;

/// Stops the worker if a panic unwinds through a call that has lent borrowed bytes.
struct Lending<'a, M: Mode>(&'a Handle<M>);

impl<M: Mode> Drop for Lending<'_, M> {
    fn drop(&mut self) {
        self.0.with(Core::stop);
    }
}

impl<M: Mode> Handle<M> {
    /// An operation on a window that ends in the call gives that too.
    #[inline(always)]
    fn begin(
        &self,
        claim: Claim,
        start: impl FnOnce(&mut Engine, u64) -> Started,
    ) -> (Stage, Option<Box<Reserved>>) {
        // What is left of the claim may own the program's value, so it is dropped outside.
        let (stage, left) = self.with(
            #[inline(always)]
            |core| {
                let slot = core.slots.vacant_key();
                let operation = match start(&mut core.engine, slot as u64) {
                    Started::Ended(ended) => return (Stage::Ended(ended), claim),
                    Started::Pending(operation) => operation,
                };
                let reserved = match claim {
                    Claim::Nothing => None,
                    Claim::Bytes(reserved) => Some(reserved),
                    Claim::Pieces(work) => {
                        core.piecework.insert(slot as u64, Piecework::new(work));
                        None
                    }
                };
                core.slots.insert(Slot::Waiting(None, reserved));
                (Stage::Pending(slot, operation), Claim::Nothing)
            },
        );
        match (&stage, left) {
            (Stage::Ended(ended), Claim::Bytes(mut reserved)) => {
                reserved.on_end(ended.buffer_lost);
                (stage, Some(reserved))
            }
            _ => (stage, None),
        }
    }

    #[inline(always)]
    fn request<B: Send>(&self, stage: Stage, buffer: Kept<B>) -> Request<B, M> {
        let core = matches!(stage, Stage::Pending(..)).then(|| self.clone());
        Request::new(core, stage, buffer)
    }

    /// Starts an operation that has no buffer.
    #[inline(always)]
    pub fn start(&self, start: impl FnOnce(&mut Engine, u64) -> Started) -> Request<(), M> {
        self.request(self.begin(Claim::Nothing, start).0, Kept::new(()))
    }

    /// Starts an operation whose result is a word.
    #[inline(always)]
    pub fn start_fetch(&self, start: impl FnOnce(&mut Engine, u64) -> Started) -> Request<u64, M> {
        let mut request = self.request(self.begin(Claim::Nothing, start).0, Kept::new(0));
        request.intake = Some(&Intake {
            fill: |word, outcome| *word = std::mem::take(&mut outcome.value),
            leave: None,
        });
        request
    }

    /// Starts an operation that reads `source`.
    #[inline(always)]
    pub fn start_from<B: Source>(
        &self,
        mut source: B,
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Request<B, M> {
        let claim = source.prepare();
        let mut source = Kept::new(source);
        // SAFETY: the request keeps the source until the operation ends, or leaves it to the core.
        match claim.and_then(|claim| Ok((claim, unsafe { source.get().lend() }?))) {
            Ok((claim, buffer)) => {
                let (stage, _) = self.begin(claim, |engine, cookie| start(engine, buffer, cookie));
                self.request(stage, source)
            }
            Err(error) => Request::refused(source.into_inner(), error),
        }
    }

    /// Starts an operation that writes `sink`: a receive from `origin`, or with none a get.
    #[inline(always)]
    pub fn start_into<B: Sink>(
        &self,
        mut sink: B,
        origin: Option<Origin>,
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Request<B, M> {
        let (claim, origin) = (sink.prepare_mut(), origin.filter(|_| sink.keeps_bytes()));
        let mut sink = Kept::new(sink);
        // SAFETY: as in `start_from`.
        let lent = claim.and_then(|claim| Ok((claim, unsafe { sink.get().lend_mut() }?)));
        let (mut claim, buffer) = match lent {
            Ok(lent) => lent,
            Err(error) => return Request::refused(sink.into_inner(), error),
        };
        if let (Claim::Bytes(reserved), None) = (&mut claim, origin) {
            reserved.free_at_end();
        }
        let is_window = matches!(claim, Claim::Bytes(_));
        let (stage, reserved) = self.begin(claim, |engine, cookie| start(engine, buffer, cookie));
        let mut request = match origin {
            Some(_) => Request::new(Some(self.clone()), stage, sink),
            None => self.request(stage, sink),
        };
        request.intake = Some(
            &const {
                Intake {
                    fill: |sink: &mut B, outcome| sink.filled(outcome.length),
                    leave: Some(|sink, origin| Left::Received(Box::new(sink), origin)),
                }
            },
        );
        (request.origin, request.is_window, request.reserved) = (origin, is_window, reserved);
        request
    }

    /// Runs an operation that reads `bytes` to its end.
    #[inline(always)]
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
    #[inline(always)]
    pub fn run_into(
        &self,
        bytes: &mut [u8],
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<Received> {
        // SAFETY: as in `run_from`.
        let received = self.run(unsafe { host(bytes.as_mut_ptr(), bytes.len()) }, start);
        self.catch_up();
        received
    }

    /// Borrowed bytes cannot be leaked. So if a broken plugin keeps them, the worker is stopped,
    /// which closes that plugin's interface.
    #[inline(always)]
    fn run(
        &self,
        buffer: Buffer,
        start: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<Received> {
        let lending = Lending(self);
        let ended = match self
            .begin(Claim::Nothing, |engine, id| start(engine, buffer, id))
            .0
        {
            Stage::Ended(ended) => ended,
            Stage::Pending(slot, _) => (self.block(
                Patience::ENDLESS,
                |core: &mut Core<M>, waker: Option<&Waker>| core.take_completion(slot, waker),
            ))
            .expect("it has no deadline"),
        };
        if !ended.buffer_lost {
            std::mem::forget(lending);
        }
        ended.error.map_or(Ok(ended.outcome.into()), Err)
    }
}
