//! What the engine tells its caller.

use crate::ids::{EndpointId, MessageId, OpId};
use crate::memory::Block;
use crate::{ConnectionRequest, Error};

/// What a finished operation has to say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The bytes received. For a truncated message it is the whole length, which did not fit.
    pub length: usize,
    /// A received message's tag, or the earlier value of an atomic's word.
    pub value: u64,
    /// A message's place in the order of arrival, or the offset of a stream's bytes. It lets them
    /// be given back in order.
    pub(crate) sequence: u64,
}

impl Outcome {
    #[inline(always)]
    pub(crate) fn of(length: usize, value: u64) -> Self {
        Self {
            length,
            value,
            sequence: 0,
        }
    }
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
    /// The end of an operation whose buffer is not lost.
    #[inline(always)]
    pub fn new(cookie: u64, outcome: Outcome, error: Option<Error>) -> Self {
        Self {
            cookie,
            outcome,
            error,
            buffer_lost: false,
        }
    }

    #[cold]
    pub(crate) fn failed(cookie: u64, error: Error) -> Self {
        Self::new(cookie, Outcome::default(), Some(error))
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
    /// An operation that has succeeded in its call, with nothing to say.
    #[inline(always)]
    pub fn done(cookie: u64) -> Self {
        Self::with(cookie, Outcome::default())
    }

    #[inline(always)]
    pub(crate) fn with(cookie: u64, outcome: Outcome) -> Self {
        Self::Ended(Completion::new(cookie, outcome, None))
    }

    #[inline(always)]
    pub(crate) fn pending(id: OpId) -> Self {
        Self::Pending(Operation(Waiting::Op(id)))
    }

    #[inline(always)]
    pub(crate) fn ended(cookie: u64, result: crate::Result<()>) -> Self {
        Self::Ended(Completion::new(cookie, Outcome::default(), result.err()))
    }

    #[cold]
    pub(crate) fn failed(cookie: u64, error: impl Into<Error>) -> Self {
        Self::Ended(Completion::failed(cookie, error.into()))
    }
}

/// Names a pending operation, to cancel it. It is harmless once the operation has ended.
#[derive(Clone, Copy, Debug)]
pub struct Operation(pub(crate) Waiting);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Waiting {
    /// A receive as it was posted. It may have matched since.
    Receive {
        order: u64,
        tag: u64,
        mask: u64,
    },
    Op(OpId),
    /// It has no record, and nothing can call it back.
    Unrecorded,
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
    /// A piece of a [streamed](crate::raw::Buffer::streamed) message is to be packed or unpacked.
    /// All of an operation's pieces come before its end.
    Piece(Box<Piece>),
}

/// Room for the next bytes of a streamed send, or the next bytes of a streamed receive. Fill or read
/// it, then give it to [`Engine::return_piece`](crate::raw::Engine::return_piece).
#[derive(Debug)]
#[non_exhaustive]
pub struct Piece {
    /// Its operation's cookie.
    pub cookie: u64,
    /// Where it starts in the message.
    pub offset: usize,
    pub(crate) op: OpId,
    pub(crate) bytes: Block,
}

impl Piece {
    /// The bytes to fill or read.
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

/// A whole, short active message, as [`Engine::progress_taking`](crate::raw::Engine::progress_taking)
/// offers it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Offered<'a> {
    /// The id it was sent to, which may have no handler.
    pub id: u32,
    /// The user header.
    pub header: &'a [u8],
    /// The payload.
    pub data: &'a [u8],
    /// The endpoint to answer on, if its sender asked for replies.
    pub reply: Option<EndpointId>,
}

/// Takes what short messages bring straight from a progress call, which spares it an event.
///
/// It is asked only while no older event waits. Whatever it declines becomes an event as usual.
pub trait Taker {
    /// An operation has succeeded. Says whether that is taken.
    #[inline(always)]
    fn succeeded(&mut self, _cookie: u64, _outcome: Outcome) -> bool {
        false
    }

    /// Says whether it has made a copy of an active message, and will have it handled.
    #[inline(always)]
    fn active(&mut self, _message: Offered) -> bool {
        false
    }
}

/// Takes nothing.
impl Taker for () {}

/// What a progress call found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing.
    Idle,
    /// Something moved, and no event waits.
    Moved,
    /// An event waits.
    Events,
}

impl Progress {
    #[inline(always)]
    pub(crate) fn of(moved: bool) -> Self {
        if moved { Self::Moved } else { Self::Idle }
    }
}
