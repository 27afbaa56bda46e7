//! What the engine tells its caller.

use super::{ConnectionRequest, EndpointId, MessageId, OpId};
use crate::Error;

/// What a finished operation has to say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The bytes received. For a truncated message it is the whole length, which did not fit.
    pub length: usize,
    /// A received message's tag, or the earlier value of an atomic's word.
    pub value: u64,
}

/// The end of an operation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The number given with the operation.
    pub cookie: u64,
    /// What it has to say, which is valid for a truncated receive too.
    pub outcome: Outcome,
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// A broken plugin still holds the buffer, so it should be leaked, not freed.
    pub buffer_lost: bool,
}

impl Completion {
    #[inline]
    pub(crate) fn new(cookie: u64, outcome: Outcome, error: Option<Error>) -> Self {
        Self {
            cookie,
            outcome,
            error,
            buffer_lost: false,
        }
    }
}

/// What became of an operation in the call that started it.
#[derive(Clone, Debug)]
#[must_use]
pub enum Started {
    /// It has ended, well or badly, and there will be no event.
    Ended(Completion),
    /// It will end with one [`Event::Completed`].
    Pending(Operation),
}

impl Started {
    #[inline]
    pub(crate) fn done() -> Self {
        Self::Ended(Completion::new(0, Outcome::default(), None))
    }

    #[cold]
    pub(crate) fn failed(error: impl Into<Error>) -> Self {
        Self::Ended(Completion::new(0, Outcome::default(), Some(error.into())))
    }

    #[inline]
    pub(crate) fn with_cookie(mut self, cookie: u64) -> Self {
        if let Self::Ended(completion) = &mut self {
            completion.cookie = cookie;
        }
        self
    }
}

/// Names a pending operation, to cancel it. It is harmless once the operation has ended.
#[derive(Clone, Copy, Debug)]
pub struct Operation(pub(crate) Waiting);

impl Operation {
    /// A send that a plugin has taken.
    pub(crate) const SENT: Self = Self(Waiting::Sent);
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Waiting {
    Receive {
        order: u64,
        tag: u64,
        mask: u64,
    },
    Op(OpId),
    /// A plugin has it, and it cannot be called back.
    Sent,
}

/// Something that happened during progress.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A pending operation ended.
    Completed(Completion),
    /// An active message arrived. It is held until it is fetched or released.
    Message(MessageId),
    /// An endpoint's peer failed or closed. Reported once for each open endpoint.
    EndpointFailed(EndpointId, Error),
    /// A client asks a listener for a connection.
    ConnectionRequest(Box<ConnectionRequest>),
}
