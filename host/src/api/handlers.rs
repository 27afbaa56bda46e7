//! Running users' handlers: one at a time and in order, whichever thread or nested call progresses.

use super::by_id::ById;
use super::core::{Core, Handle};
use super::message::ActiveMessage;
use super::mode::{Handler, Mode};
use crate::Error;
use crate::raw::{EndpointId, Event};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

type MessageHandler<M> = Handler<ActiveMessage<M>, M>;

pub(super) struct Handlers<M: Mode> {
    pub messages: ById<MessageHandler<M>>,
    /// Every endpoint that the program owns, with its failure handler.
    pub endpoints: FxHashMap<EndpointId, Option<Handler<Error, M>>>,
    pub calls: VecDeque<Event>,
    /// The handler of the [copied](super::copied) message, which comes before those.
    first: Option<MessageHandler<M>>,
    running: bool,
}

impl<M: Mode> Default for Handlers<M> {
    fn default() -> Self {
        Self {
            messages: ById::default(),
            endpoints: FxHashMap::default(),
            calls: VecDeque::new(),
            first: None,
            running: false,
        }
    }
}

impl<M: Mode> Handlers<M> {
    #[inline]
    pub fn are_due(&self) -> bool {
        (self.first.is_some() || !self.calls.is_empty()) && !self.running
    }

    /// Makes the handler of an id due for the copied message, unless another comes before it.
    #[inline(always)]
    pub fn call_first(&mut self, id: u32) -> bool {
        let is_first = !self.running && self.calls.is_empty() && self.first.is_none();
        let handler = is_first.then(|| self.messages.lend(id)).flatten();
        handler.is_some_and(|handler| {
            // It was empty, and so needs no drop.
            std::mem::forget(self.first.replace(handler));
            true
        })
    }
}

enum Call<M: Mode> {
    Message(MessageHandler<M>, ActiveMessage<M>),
    Failure(Handler<Error, M>, Error),
}

/// Runs the program's code. A panic in it is logged, and gives `None`.
#[inline(always)]
pub(super) fn contain<T>(what: &str, run: impl FnOnce() -> T) -> Option<T> {
    let report = |panic: Box<dyn std::any::Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref().copied());
        let text = text.unwrap_or("no message");
        polyrail_log::error!("{what} panicked, and the worker goes on: {text}");
    };
    catch_unwind(AssertUnwindSafe(run)).map_err(report).ok()
}

impl<M: Mode> Handle<M> {
    /// Runs the handlers of what has already arrived. A receive can find its bytes with no progress
    /// call, and its result must not overtake an active message that was sent before them.
    #[inline(always)]
    pub fn catch_up(&self) {
        if self.enter(|core| core.is_behind()) {
            self.with(Core::take_events);
            self.run_handlers();
        }
    }

    #[inline(never)]
    pub fn run_handlers(&self) {
        let first = self.enter(|core| {
            let handler = core.handlers.first.take()?;
            core.handlers.running = true;
            Some((handler, core.copied.id))
        });
        if let Some((mut handler, id)) = first {
            contain(
                "a handler of active messages",
                #[inline(always)]
                || handler.call(self.enter(|core| ActiveMessage::copied(self, &core.copied))),
            );
            if !self.end_call(Some((id, handler))) {
                return;
            }
        }
        self.run_queued_handlers();
    }

    #[inline(never)]
    fn run_queued_handlers(&self) {
        while let Some(call) = self.with(|core| self.next_call(core)) {
            let used = match call {
                Call::Message(mut handler, message) => {
                    let id = message.id();
                    contain("a handler of active messages", || handler.call(message));
                    Some((id, handler))
                }
                Call::Failure(mut handler, error) => {
                    contain("a failure handler", move || handler.call(error));
                    None
                }
            };
            if !self.end_call(used) {
                return;
            }
        }
    }

    /// Puts a handler back, and says whether more are due.
    #[inline(always)]
    fn end_call(&self, used: Option<(u32, MessageHandler<M>)>) -> bool {
        let (removed, are_due) = self.with(
            #[inline(always)]
            |core| {
                let removed = used.and_then(|(id, it)| core.handlers.messages.give_back(id, it));
                core.handlers.running = false;
                // Another thread may be waiting for what the handler did.
                core.note_move();
                (removed, core.handlers.are_due())
            },
        );
        if let Some(removed) = removed {
            contain("a handler's destructor", || drop(removed));
        }
        are_due
    }

    #[inline(always)]
    fn next_call(&self, core: &mut Core<M>) -> Option<Call<M>> {
        while core.handlers.are_due() {
            if let Some(handler) = core.handlers.first.take() {
                core.handlers.running = true;
                let message = ActiveMessage::copied(self, &core.copied);
                return Some(Call::Message(handler, message));
            }
            let call = match core.handlers.calls.pop_front()? {
                Event::Message(message) => {
                    let Some(id) = core.engine.held(message).map(|held| held.id) else {
                        continue;
                    };
                    let Some(handler) = core.handlers.messages.lend(id) else {
                        core.engine.drop_unhandled(message);
                        continue;
                    };
                    Call::Message(
                        handler,
                        ActiveMessage::new(self, &mut core.engine, message)?,
                    )
                }
                Event::EndpointFailed(endpoint, error) => {
                    match core.handlers.endpoints.get_mut(&endpoint).map(Option::take) {
                        Some(Some(handler)) => Call::Failure(handler, error),
                        Some(None) => continue,
                        // A reply endpoint has no owner to close it.
                        None => {
                            core.engine.close_by_force(endpoint);
                            continue;
                        }
                    }
                }
                _ => continue,
            };
            core.handlers.running = true;
            return Some(call);
        }
        None
    }
}
