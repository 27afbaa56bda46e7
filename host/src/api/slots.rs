//! The operations whose results have not been taken, and what each keeps alive.
//!
//! A slot is filled and emptied field by field, since copying it whole just after would stall the CPU.

use super::buffers::{Reserved, Writable};
use super::core::{Core, Later};
use super::mode::Mode;

use crate::Error;
use crate::raw::{Completion, EndpointId, Operation, Outcome, Started};
use std::task::Waker;

/// Where a receive takes its bytes from, and so where they go if nobody takes its result.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Message,
    Stream(EndpointId),
}

/// The buffer of a request that was dropped.
pub(super) enum Left {
    Unwanted(#[expect(dead_code, reason = "held to be dropped")] Box<dyn Send>),
    Received(Box<dyn Writable + Send>),
}

/// A vacant one owns nothing, and has no error.
pub(super) struct Slot {
    /// While it is pending.
    operation: Option<Operation>,
    ended: Completion,
    /// It ended in its call, and so perhaps ahead of events that came before its result.
    is_early: bool,
    origin: Option<Origin>,
    waker: Option<Waker>,
    /// The bytes that it has reserved, if its buffer is a window.
    reserved: Option<Box<Reserved>>,
    orphan: Option<Left>,
    next_vacant: usize,
}

/// An operation's index here is its cookie.
#[derive(Default)]
pub(super) struct Slots {
    all: Vec<Slot>,
    /// The length of `all`, if none is.
    first_vacant: usize,
}

impl Slots {
    /// The index that [`fill`](Self::fill) will use.
    #[inline(always)]
    pub fn next(&mut self) -> usize {
        if self.first_vacant >= self.all.len() {
            self.grow();
        }
        self.first_vacant
    }

    #[cold]
    fn grow(&mut self) {
        self.all.push(Slot {
            operation: None,
            ended: Completion::new(self.all.len() as u64, Outcome::default(), None),
            is_early: false,
            origin: None,
            waker: None,
            reserved: None,
            orphan: None,
            next_vacant: self.all.len() + 1,
        });
    }

    #[inline(always)]
    pub fn fill(&mut self, started: Started, origin: Option<Origin>) -> &mut Slot {
        let slot = &mut self.all[self.first_vacant];
        (self.first_vacant, slot.origin) = (slot.next_vacant, origin);
        slot.is_early = matches!(started, Started::Ended(_));
        match started {
            Started::Pending(operation) => slot.operation = Some(operation),
            Started::Ended(ended) => slot.record(ended),
        }
        slot
    }

    /// Makes the slot of an operation that has ended vacant, and gives its outcome, or with that its
    /// error and whether its buffer is lost.
    #[inline(always)]
    pub fn take(&mut self, index: usize) -> (Outcome, Option<(Error, bool)>) {
        let slot = &mut self.all[index];
        slot.next_vacant = std::mem::replace(&mut self.first_vacant, index);
        let ended = &mut slot.ended;
        let failure = ended.error.take().map(|it| (it, ended.buffer_lost));
        (ended.outcome, failure)
    }

    /// Ends an operation that somebody waits for, and says whether it is one.
    #[inline(always)]
    pub fn succeed(&mut self, cookie: u64, outcome: Outcome, later: &mut Vec<Later>) -> bool {
        let slot = self.all.get_mut(cookie as usize);
        let slot = slot.filter(|slot| slot.orphan.is_none());
        slot.map(|slot| slot.end(Completion::new(cookie, outcome, None), later))
            .is_some()
    }

    /// The error of an operation that has failed.
    #[cfg(feature = "tokio")]
    pub fn failure(&self, index: usize) -> Option<Error> {
        self.all[index].ended.error.clone()
    }

    pub fn wakers(&mut self) -> impl Iterator<Item = Waker> {
        self.all.iter_mut().filter_map(|slot| slot.waker.take())
    }
}

impl Slot {
    #[inline(always)]
    fn record(&mut self, ended: Completion) {
        (self.ended.outcome, self.ended.buffer_lost) = (ended.outcome, ended.buffer_lost);
        if ended.error.is_some() {
            self.ended.error = ended.error;
        }
    }

    /// Keeps a window's reservation for as long as the operation needs it.
    pub fn reserve(&mut self, mut reserved: Box<Reserved>) {
        if self.operation.is_none() {
            reserved.on_end(self.ended.buffer_lost);
        }
        self.reserved = Some(reserved);
    }

    #[inline(always)]
    fn end(&mut self, ended: Completion, later: &mut Vec<Later>) {
        self.operation = None;
        self.record(ended);
        if self.waker.is_some() || self.reserved.is_some() {
            self.announce_end(later);
        }
    }

    /// The program now knows that it can read its window, so the message counts as delivered.
    #[cold]
    #[inline(never)]
    fn free_window(&mut self) {
        (self.reserved, self.origin) = (None, None);
    }

    #[inline(never)]
    fn announce_end(&mut self, later: &mut Vec<Later>) {
        later.extend(self.waker.take().map(Later::Wake));
        if let Some(reserved) = &mut self.reserved {
            reserved.on_end(self.ended.buffer_lost);
        }
    }
}

impl<M: Mode> Core<M> {
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: Completion) {
        let index = completion.cookie as usize;
        if let Some(slot) = self.slots.all.get_mut(index) {
            slot.end(completion, &mut self.later);
            if slot.orphan.is_some() {
                self.dispose(index);
            }
        }
    }

    /// Makes the slot of an operation vacant if that has succeeded, and nothing else is to be done.
    #[inline(always)]
    pub(super) fn take_success(&mut self, index: usize) -> Option<Outcome> {
        let slot = self.slots.all.get_mut(index)?;
        let is_plain = slot.operation.is_none() && slot.reserved.is_none();
        if !is_plain || slot.ended.error.is_some() || self.handlers.are_due() {
            return None;
        }
        if slot.is_early && self.engine.has_events() {
            return None;
        }
        slot.next_vacant = std::mem::replace(&mut self.slots.first_vacant, index);
        Some(slot.ended.outcome)
    }

    /// Says whether an operation has ended, or else leaves `waker` in its slot.
    #[inline(always)]
    pub(super) fn has_ended(&mut self, index: usize, waker: Option<&Waker>) -> bool {
        let slot = &mut self.slots.all[index];
        if slot.operation.is_none() {
            if slot.reserved.is_some() {
                slot.free_window();
            }
            return true;
        }
        if let Some(waker) = waker
            && !slot.waker.as_ref().is_some_and(|it| it.will_wake(waker))
            && let Some(earlier) = slot.waker.replace(waker.clone())
        {
            self.later.push(Later::Wake(earlier));
        }
        false
    }

    pub(super) fn cancel(&mut self, index: usize) {
        if let Some(operation) = self.slots.all[index].operation {
            self.engine.cancel(operation);
            self.take_events();
        }
    }

    /// Keeps a dropped request's buffer until its operation ends, which a receive or get does early.
    pub(super) fn orphan(&mut self, index: usize, left: Left) {
        let (slot, is_sink) = (
            &mut self.slots.all[index],
            matches!(left, Left::Received(_)),
        );
        slot.orphan = Some(left);
        if let Some(waker) = slot.waker.take() {
            self.later.push(Later::Drop(Box::new(waker)));
        }
        match slot.operation {
            Some(_) if is_sink => self.cancel(index),
            Some(_) => {}
            None => {
                self.dispose(index);
                self.take_events();
            }
        }
    }

    /// Lets go of a buffer whose result nobody took. What it had received goes to the next receive.
    #[inline(never)]
    fn dispose(&mut self, index: usize) {
        let slot = &mut self.slots.all[index];
        let (ended, origin) = (slot.ended.clone(), slot.origin);
        let mut kept = (slot.orphan.take(), slot.reserved.take());
        self.slots.take(index);
        if ended.buffer_lost {
            return std::mem::forget(kept);
        }
        if let (Some(Left::Received(sink)), Some(origin), false) =
            (&mut kept.0, origin, self.closed)
        {
            // SAFETY: the sink lives past the call, which is all that the engine needs.
            let given = unsafe { sink.lend_mut() }.and_then(|buffer| match origin {
                Origin::Message => self.engine.give_back(&ended, buffer),
                Origin::Stream(endpoint) => self.engine.give_back_stream(endpoint, &ended, buffer),
            });
            self.later.extend(given.err().map(Later::Warn));
        }
        self.later.push(Later::Drop(Box::new(kept)));
    }
}
