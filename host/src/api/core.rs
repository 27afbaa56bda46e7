//! What a worker and everything made from it share.
//!
//! No user code runs while the core is borrowed, not even a waker or a destructor, so all of it
//! may call back in.

use super::handlers::Handlers;
use super::mode::Mode;
use super::watcher::{Wakers, Watcher};
use crate::ConnectionRequest;
use crate::memory::Reservation;
use crate::raw::{Completion, Engine, Event, ListenerId};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::{collections::VecDeque, task::Waker};

/// The cookie of an operation that nobody waits for and that has no buffer.
pub(super) const DETACHED: u64 = u64::MAX;

/// A pending operation. Its index is the cookie.
pub(super) enum Slot {
    /// With the bytes that it has reserved, if its buffer is a window.
    Waiting(Option<Waker>, Option<Box<Reservation>>),
    Ended(Completion),
    /// Its request was dropped, and left the buffer here.
    Orphan(Box<dyn Send>),
}

/// What must wait until the core is no longer borrowed.
pub(super) enum Later {
    Wake(Waker),
    Drop(#[expect(dead_code, reason = "held to be dropped")] Box<dyn Send>),
}

pub struct Core<M: Mode> {
    pub(super) engine: Engine,
    pub(super) slots: Slab<Slot>,
    pub(super) handlers: Handlers<M>,
    pub(super) listeners: FxHashMap<ListenerId, VecDeque<ConnectionRequest>>,
    pub(super) later: Vec<Later>,
    /// Counts the times that anything happened, and who wants to hear of the next.
    pub(super) moves: u64,
    pub(super) curious: Wakers,
    /// Whether tasks sleep in the belief that the engine is armed.
    pub(super) armed: bool,
    pub(super) watcher: Option<Watcher>,
    /// The running `drive` futures.
    pub(super) drivers: usize,
    /// A signal that `Worker::wait` or `arm` has not yet reported.
    pub(super) signalled: bool,
    pub(super) closed: bool,
}

/// Records the end of an operation.
#[inline]
fn end(slots: &mut Slab<Slot>, later: &mut Vec<Later>, completion: Completion) {
    let (index, buffer_lost) = (completion.cookie as usize, completion.buffer_lost);
    let Some(slot) = slots.get_mut(index) else {
        return;
    };
    match std::mem::replace(slot, Slot::Ended(completion)) {
        Slot::Waiting(waker, reservation) => {
            if let Some(waker) = waker {
                later.push(Later::Wake(waker));
            }
            if buffer_lost {
                std::mem::forget(reservation);
            }
        }
        Slot::Orphan(buffer) => {
            slots.remove(index);
            if buffer_lost {
                std::mem::forget(buffer)
            } else {
                later.push(Later::Drop(buffer))
            }
        }
        Slot::Ended(_) => {}
    }
}

impl<M: Mode> Core<M> {
    #[inline]
    pub(super) fn progress(&mut self) -> bool {
        let (slots, later) = (&mut self.slots, &mut self.later);
        let settle = |cookie, outcome| {
            end(slots, later, Completion::new(cookie, outcome, None));
            true
        };
        let moved = self.engine.progress_with(settle);
        if moved {
            self.take_events();
        }
        moved
    }

    pub(super) fn take_events(&mut self) {
        while let Some(event) = self.engine.next_event() {
            match event {
                Event::Completed(completion) => self.complete(completion),
                Event::ConnectionRequest(request) => {
                    if let Some(queue) = self.listeners.get_mut(&request.listener()) {
                        queue.push_back(*request);
                    }
                }
                event => self.handlers.calls.push_back(event),
            }
        }
        self.note_move();
    }

    #[inline]
    pub(super) fn note_move(&mut self) {
        self.moves += 1;
        if !self.curious.is_empty() {
            self.later.extend(self.curious.drain().map(Later::Wake));
        }
    }

    #[inline]
    pub(super) fn complete(&mut self, completion: Completion) {
        end(&mut self.slots, &mut self.later, completion);
    }

    /// Frees an operation's slot if it has ended, or else leaves `waker` there.
    #[inline]
    pub(super) fn take_completion(
        &mut self,
        index: usize,
        waker: Option<&Waker>,
    ) -> Option<Completion> {
        if let Slot::Waiting(known, _) = &mut self.slots[index] {
            if let Some(waker) = waker
                && let Some(earlier) = known.replace(waker.clone())
                && !earlier.will_wake(waker)
            {
                self.later.push(Later::Wake(earlier));
            }
            return None;
        }
        match self.slots.remove(index) {
            Slot::Ended(completion) => Some(completion),
            _ => None,
        }
    }

    /// Wakes the tasks that sleep on the engine, since a call on it has undone its arming.
    #[inline]
    pub(super) fn disarm(&mut self) {
        if std::mem::take(&mut self.armed)
            && let Some(watcher) = &self.watcher
        {
            self.later
                .extend(watcher.take_sleepers().drain().map(Later::Wake));
        }
    }
}

/// A counted reference to a core.
pub(super) struct Handle<M: Mode>(M::Cell);

impl<M: Mode> Clone for Handle<M> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Mode> Handle<M> {
    pub fn new(engine: Engine) -> Self {
        Self(M::wrap(Core {
            engine,
            slots: Slab::new(),
            handlers: Handlers::default(),
            listeners: FxHashMap::default(),
            later: Vec::new(),
            moves: 0,
            curious: Wakers::default(),
            armed: false,
            watcher: None,
            drivers: 0,
            signalled: false,
            closed: false,
        }))
    }

    /// Borrows the core for a call that may give the engine work.
    #[inline(always)]
    pub fn with<R>(&self, run: impl FnOnce(&mut Core<M>) -> R) -> R {
        self.peek(|core| {
            core.disarm();
            run(core)
        })
    }

    /// Borrows the core for a call that leaves the engine as it is, or arms it again.
    #[inline(always)]
    pub fn peek<R>(&self, run: impl FnOnce(&mut Core<M>) -> R) -> R {
        let (result, has_later) = M::enter(&self.0, |core| (run(core), !core.later.is_empty()));
        if has_later {
            self.do_later();
        }
        result
    }

    #[inline(never)]
    fn do_later(&self) {
        while let Some(later) = M::enter(&self.0, |core| core.later.pop()) {
            if let Later::Wake(waker) = later {
                waker.wake();
            }
        }
    }

    #[inline]
    pub fn progress(&self) -> bool {
        let (moved, has_calls) = self.with(|core| (core.progress(), core.handlers.are_due()));
        if has_calls {
            self.run_handlers();
        }
        moved || has_calls
    }
}
