//! Running users' handlers: one at a time and in order, whichever thread or nested call progresses.

use super::core::{Core, Handle};
use super::message::ActiveMessage;
use super::mode::{Handler, Mode};
use crate::Error;
use crate::raw::{EndpointId, Event};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

type MessageHandler<M> = Handler<ActiveMessage<M>, M>;

pub(super) struct Handlers<M: Mode> {
    /// By active-message id. A handler is out of its place while it runs.
    pub messages: FxHashMap<u32, Option<MessageHandler<M>>>,
    /// Every endpoint that the program owns, with its failure handler.
    pub endpoints: FxHashMap<EndpointId, Option<Handler<Error, M>>>,
    pub calls: VecDeque<Event>,
    running: bool,
}

impl<M: Mode> Default for Handlers<M> {
    fn default() -> Self {
        Self {
            messages: FxHashMap::default(),
            endpoints: FxHashMap::default(),
            calls: VecDeque::new(),
            running: false,
        }
    }
}

impl<M: Mode> Handlers<M> {
    #[inline]
    pub fn are_due(&self) -> bool {
        !self.calls.is_empty() && !self.running
    }
}

enum Call<M: Mode> {
    Message(MessageHandler<M>, ActiveMessage<M>),
    Failure(Handler<Error, M>, Error),
}

/// The right to run handlers. It is given back, with the handler in use, even if that panics.
struct Turn<'a, M: Mode> {
    core: &'a Handle<M>,
    in_use: Option<(u32, MessageHandler<M>)>,
}

impl<M: Mode> Drop for Turn<'_, M> {
    fn drop(&mut self) {
        self.core.peek(|core| {
            // Otherwise it was replaced or removed meanwhile, and is dropped with the turn.
            if let Some((id, _)) = &self.in_use
                && let Some(place @ None) = core.handlers.messages.get_mut(id)
            {
                *place = self.in_use.take().map(|(_, handler)| handler);
            }
            core.handlers.running = false;
            // Another thread may be waiting for what the handler did.
            core.note_move();
        });
    }
}

impl<M: Mode> Handle<M> {
    #[inline(never)]
    pub fn run_handlers(&self) {
        while let Some(call) = self.with(|core| self.next_call(core)) {
            let mut turn = Turn {
                core: self,
                in_use: None,
            };
            match call {
                Call::Message(handler, message) => {
                    turn.in_use.insert((message.id(), handler)).1.call(message)
                }
                Call::Failure(mut handler, error) => handler.call(error),
            }
        }
    }

    fn next_call(&self, core: &mut Core<M>) -> Option<Call<M>> {
        while core.handlers.are_due() {
            let call = match core.handlers.calls.pop_front()? {
                Event::Message(message) => {
                    let Some(id) = core.engine.held(message).map(|held| held.id) else {
                        continue;
                    };
                    let Some(handler) = core.handlers.messages.get_mut(&id).and_then(Option::take)
                    else {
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
