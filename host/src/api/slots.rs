//! The operations that are pending, and what each keeps alive.

use super::buffers::{Reserved, Writable};
use super::core::{Core, Later};
use super::mode::Mode;

use crate::raw::{Completion, EndpointId, Operation};
use std::task::Waker;

/// A pending operation. Its index is the cookie.
pub(super) enum Slot {
    /// With the bytes that it has reserved, if its buffer is a window.
    Waiting(Option<Waker>, Option<Box<Reserved>>),
    Ended(Completion, Option<Box<Reserved>>),
    /// Its request was dropped, and left the buffer here.
    Orphan(Box<Orphan>),
}

/// Where a receive takes its bytes from, and so where they go if nobody takes its result.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Message,
    Stream(EndpointId),
}

/// The buffer of a request that was dropped.
pub(super) enum Left {
    Unwanted(#[expect(dead_code, reason = "held to be dropped")] Box<dyn Send>),
    Received(Box<dyn Writable + Send>, Origin),
}

pub(super) struct Orphan {
    left: Left,
    reservation: Option<Box<Reserved>>,
}

impl Slot {
    /// Records the end of an operation that somebody waits for, or else gives it back.
    #[inline(always)]
    pub fn end(&mut self, completion: Completion, later: &mut Vec<Later>) -> Option<Completion> {
        let Self::Waiting(waker, reservation) = self else {
            return Some(completion);
        };
        if let Some(waker) = waker.take() {
            later.push(Later::Wake(waker));
        }
        if let Some(reserved) = reservation {
            reserved.on_end(completion.buffer_lost);
        }
        // Both fields are empty now, so there is nothing to drop.
        let ended = Self::Ended(completion, reservation.take());
        std::mem::forget(std::mem::replace(self, ended));
        None
    }
}

impl<M: Mode> Core<M> {
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: Completion) {
        let index = completion.cookie as usize;
        if let Some(slot) = self.slots.get_mut(index)
            && let Some(completion) = slot.end(completion, &mut self.later)
            && matches!(slot, Slot::Orphan(_))
            && let Slot::Orphan(orphan) = self.slots.remove(index)
        {
            self.dispose(orphan, &completion);
        }
    }

    /// Frees an operation's slot if it has ended, or else leaves `waker` there.
    #[inline(always)]
    pub(super) fn take_completion(
        &mut self,
        index: usize,
        waker: Option<&Waker>,
    ) -> Option<Completion> {
        if let Slot::Waiting(known, _) = &mut self.slots[index] {
            if let Some(waker) = waker
                && !known.as_ref().is_some_and(|it| it.will_wake(waker))
                && let Some(earlier) = known.replace(waker.clone())
            {
                self.later.push(Later::Wake(earlier));
            }
            return None;
        }
        match self.slots.remove(index) {
            Slot::Ended(completion, _) => Some(completion),
            _ => None,
        }
    }

    pub(super) fn cancel(&mut self, operation: Operation) {
        self.engine.cancel(operation);
        self.take_events();
    }

    /// Keeps a dropped request's buffer until its operation ends.
    pub(super) fn orphan(&mut self, index: usize, mut orphan: Box<Orphan>) {
        if let Slot::Waiting(_, reservation) | Slot::Ended(_, reservation) = &mut self.slots[index]
        {
            orphan.reservation = reservation.take();
        }
        match std::mem::replace(&mut self.slots[index], Slot::Orphan(orphan)) {
            Slot::Ended(completion, _) => self.complete(completion),
            Slot::Waiting(Some(waker), _) => self.later.push(Later::Drop(Box::new(waker))),
            _ => {}
        }
    }

    /// Lets go of a buffer whose result nobody took. What it had received goes to the next receive.
    pub(super) fn dispose(&mut self, mut orphan: Box<Orphan>, ended: &Completion) {
        if ended.buffer_lost {
            return std::mem::forget(orphan);
        }
        if let (Left::Received(sink, origin), false) = (&mut orphan.left, self.closed) {
            // SAFETY: the orphan lives past the call, which is all that the engine needs.
            let given = unsafe { sink.lend_mut() }.and_then(|buffer| match *origin {
                Origin::Message => self.engine.give_back(ended, buffer),
                Origin::Stream(endpoint) => self.engine.give_back_stream(endpoint, ended, buffer),
            });
            if let Err(error) = given {
                self.later.push(Later::Warn(error));
            }
        }
        self.later.push(Later::Drop(orphan));
    }
}

impl Orphan {
    pub fn new(left: Left, reservation: Option<Box<Reserved>>) -> Box<Self> {
        Box::new(Self { left, reservation })
    }
}
