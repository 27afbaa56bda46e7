//! What a worker and everything made from it share.
//!
//! No user code runs while the core is borrowed, not even a waker or a destructor, so all of it
//! may call back in.

use super::copied::Copied;
use super::handlers::Handlers;
use super::mode::Mode;
use super::pieces::Piecework;
use super::slots::Slots;
use super::watcher::{Wakers, Watcher};
use crate::raw::{
    Completion, EndpointId, Engine, Event, ListenerId, MessageId, Offered, Outcome, Progress, Taker,
};
use crate::{ConnectionRequest, Error, ErrorKind};
use rustc_hash::FxHashMap;
use std::{collections::VecDeque, task::Waker};

/// The cookie of an operation that nobody waits for and that has no buffer.
pub(super) const DETACHED: u64 = u64::MAX;

/// What must wait until the core is no longer borrowed.
pub(super) enum Later {
    Wake(Waker),
    Drop(#[expect(dead_code, reason = "held to be dropped")] Box<dyn Send>),
    /// The operation with this cookie has pieces to pack or unpack.
    Pieces(u64),
    /// What a dropped receive had got could not be kept.
    Warn(Error),
}

/// What a task can wait for, other than an operation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    Failure(EndpointId),
    Clients(ListenerId),
    Messages(u32),
}

pub struct Core<M: Mode> {
    pub(super) engine: Engine,
    pub(super) slots: Slots,
    pub(super) copied: Copied,
    /// The operations that go in pieces, by cookie.
    pub(super) piecework: FxHashMap<u64, Piecework>,
    pub(super) handlers: Handlers<M>,
    pub(super) listeners: FxHashMap<ListenerId, VecDeque<ConnectionRequest>>,
    /// The active messages of the ids that have a queue in place of a handler.
    pub(super) inboxes: FxHashMap<u32, VecDeque<MessageId>>,
    subscribers: FxHashMap<Topic, Wakers>,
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

#[cold]
pub(super) fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the worker was closed")
}

/// Ends operations, and takes active messages, with no event.
struct Settling<'a, M: Mode> {
    slots: &'a mut Slots,
    later: &'a mut Vec<Later>,
    copied: &'a mut Copied,
    handlers: &'a mut Handlers<M>,
}

impl<M: Mode> Taker for Settling<'_, M> {
    #[inline(always)]
    fn succeeded(&mut self, cookie: u64, outcome: Outcome) -> bool {
        self.slots.succeed(cookie, outcome, self.later)
    }

    #[inline(always)]
    fn active(&mut self, message: Offered) -> bool {
        let is_taken = self.copied.has_room(&message) && self.handlers.call_first(message.id);
        if is_taken {
            self.copied.fill(message);
        }
        is_taken
    }
}

impl<M: Mode> Core<M> {
    #[inline(never)]
    pub(super) fn progress(&mut self) -> bool {
        let found = self.engine.progress_taking(&mut Settling::<M> {
            slots: &mut self.slots,
            later: &mut self.later,
            copied: &mut self.copied,
            handlers: &mut self.handlers,
        });
        if found == Progress::Events {
            self.sort_events(Engine::next_event);
        }
        if found != Progress::Idle {
            self.note_move();
        }
        found != Progress::Idle
    }

    #[inline]
    pub(super) fn take_events(&mut self) {
        if self.engine.has_events() {
            self.sort_events(Engine::next_event_between_polls);
        }
        self.note_move();
    }

    #[cold]
    #[inline(never)]
    fn sort_events(&mut self, next: impl Fn(&mut Engine) -> Option<Event>) {
        while self.piecework.is_empty()
            && let Some((cookie, outcome)) = self.engine.next_success(|_| true)
        {
            self.complete(Completion::new(cookie, outcome, None));
            if !self.engine.has_events() {
                return;
            }
        }
        while let Some(event) = next(&mut self.engine) {
            match event {
                Event::Completed(ended) if self.piecework.is_empty() => self.complete(ended),
                Event::Completed(ended) => self.complete_after_pieces(ended),
                Event::Piece(piece) => self.queue_piece(*piece),
                Event::ConnectionRequest(request) => {
                    self.publish(Topic::Clients(request.listener()));
                    if let Some(queue) = self.listeners.get_mut(&request.listener()) {
                        queue.push_back(*request);
                    }
                }
                Event::Message(message) if self.queue_message(message) => {}
                Event::EndpointFailed(endpoint, _) => {
                    self.publish(Topic::Failure(endpoint));
                    self.handlers.calls.push_back(event);
                }
                event => self.handlers.calls.push_back(event),
            }
        }
    }

    /// Says whether the message's id has a queue.
    #[inline]
    fn queue_message(&mut self, message: MessageId) -> bool {
        if !self.inboxes.is_empty()
            && let Some(id) = self.engine.held(message).map(|held| held.id)
            && let Some(inbox) = self.inboxes.get_mut(&id)
        {
            inbox.push_back(message);
            self.publish(Topic::Messages(id));
            return true;
        }
        false
    }

    #[inline(always)]
    pub(super) fn note_move(&mut self) {
        self.moves += 1;
        if !self.curious.is_empty() {
            self.wake_the_curious();
        }
    }

    #[cold]
    fn wake_the_curious(&mut self) {
        self.later.extend(self.curious.drain().map(Later::Wake));
    }

    /// Whether something has arrived whose handler has yet to run.
    #[inline(always)]
    pub(super) fn is_behind(&self) -> bool {
        self.engine.has_events() || self.handlers.are_due()
    }

    /// Has `waker` woken by the next news of `topic`.
    pub(super) fn subscribe(&mut self, topic: Topic, waker: Option<&Waker>) {
        if let Some(waker) = waker {
            self.subscribers.entry(topic).or_default().add(waker);
        }
    }

    pub(super) fn publish(&mut self, topic: Topic) {
        if let Some(mut wakers) = self.subscribers.remove(&topic) {
            self.later.extend(wakers.drain().map(Later::Wake));
        }
    }

    /// Wakes every task that waits for anything.
    pub(super) fn wake_all(&mut self) {
        self.note_move();
        for (_, mut wakers) in self.subscribers.drain() {
            self.later.extend(wakers.drain().map(Later::Wake));
        }
        self.later.extend(self.slots.wakers().map(Later::Wake));
    }

    /// Closes every interface, after which no plugin touches any buffer.
    pub(super) fn stop(&mut self) {
        self.closed = true;
        self.listeners.clear();
        self.engine.stop();
        self.take_events();
        self.wake_all();
    }

    /// Wakes the tasks that sleep on the engine, since a call on it has undone its arming.
    #[inline]
    pub(super) fn disarm(&mut self) {
        if self.armed {
            self.wake_sleepers();
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_sleepers(&mut self) {
        self.armed = false;
        if let Some(watcher) = &self.watcher {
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
            slots: Slots::default(),
            copied: Copied::default(),
            piecework: FxHashMap::default(),
            handlers: Handlers::default(),
            listeners: FxHashMap::default(),
            inboxes: FxHashMap::default(),
            subscribers: FxHashMap::default(),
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
        self.peek(
            #[inline(always)]
            |core| {
                core.disarm();
                run(core)
            },
        )
    }

    /// Borrows the core for a call that leaves the engine as it is, or arms it again.
    #[inline(always)]
    pub fn peek<R>(&self, run: impl FnOnce(&mut Core<M>) -> R) -> R {
        let (result, has_later) = self.enter(
            #[inline(always)]
            |core| (run(core), !core.later.is_empty()),
        );
        if has_later {
            self.do_later();
        }
        result
    }

    /// Only borrows the core. The caller sees to what that leaves for later.
    #[inline(always)]
    pub fn enter<R>(&self, run: impl FnOnce(&mut Core<M>) -> R) -> R {
        M::enter(&self.0, run)
    }

    /// A panic of the program's ends here, since the caller may have just lent a buffer.
    #[cold]
    #[inline(never)]
    fn do_later(&self) {
        while let Some(later) = self.enter(|core| core.later.pop()) {
            super::handlers::contain("a waker or a buffer's destructor", || match later {
                Later::Wake(waker) => waker.wake(),
                Later::Drop(_) => drop(later),
                Later::Pieces(cookie) => self.work_on_pieces(cookie),
                Later::Warn(error) => {
                    polyrail_log::warn!("what a dropped receive had got is lost: {error}");
                }
            });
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
