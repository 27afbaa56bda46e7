//! Messages that a worker holds for the program.

use super::buffers::Sink;
use super::core::Handle;
use super::mode::{Local, Mode};
use super::{Endpoint, Received, Request};
use crate::Result;
use crate::memory::Span;
use crate::raw::{Engine, MessageId};
use std::fmt;

/// A message that the engine holds until this is fetched or dropped.
struct Hold<M: Mode> {
    core: Handle<M>,
    id: MessageId,
    fetched: bool,
}

impl<M: Mode> Hold<M> {
    fn new(core: &Handle<M>, id: MessageId) -> Self {
        Self {
            core: core.clone(),
            id,
            fetched: false,
        }
    }

    fn receive<B: Sink>(mut self, buffer: B) -> Request<B, M> {
        self.core.start_into(buffer, |engine, buffer, cookie| {
            self.fetched = true;
            engine.fetch(self.id, buffer, cookie)
        })
    }

    fn receive_blocking(mut self, bytes: &mut [u8]) -> Result<Received> {
        self.fetched = true;
        self.core.run_into(bytes, |engine, buffer, cookie| {
            engine.fetch(self.id, buffer, cookie)
        })
    }
}

impl<M: Mode> Drop for Hold<M> {
    fn drop(&mut self) {
        if !self.fetched {
            self.core.with(|core| core.engine.release(self.id));
        }
    }
}

/// A tagged message that [`Worker::claim`](crate::Worker::claim) took out of matching. Dropping it
/// discards the message, and fails a send that was waiting for it.
pub struct Message<M: Mode = Local> {
    hold: Hold<M>,
    info: Received,
}

impl<M: Mode> Message<M> {
    pub(super) fn new(core: &Handle<M>, id: MessageId, info: Received) -> Self {
        Self {
            hold: Hold::new(core, id),
            info,
        }
    }

    /// Its tag and length.
    pub fn info(&self) -> Received {
        self.info
    }

    /// Receives it.
    pub fn receive<B: Sink>(self, buffer: B) -> Request<B, M> {
        self.hold.receive(buffer)
    }

    /// Receives it, and waits.
    pub fn receive_blocking(self, bytes: &mut [u8]) -> Result<Received> {
        self.hold.receive_blocking(bytes)
    }
}

/// An active message. Its handler may keep it; its memory counts against `unexpected.budget` until
/// it is received or dropped.
pub struct ActiveMessage<M: Mode = Local> {
    hold: Hold<M>,
    id: u32,
    length: usize,
    header: Span,
    data: Option<Span>,
}

impl<M: Mode> ActiveMessage<M> {
    pub(super) fn new(core: &Handle<M>, engine: &mut Engine, message: MessageId) -> Option<Self> {
        let span = |bytes: &[u8]| Span {
            data: bytes.as_ptr().cast_mut(),
            length: bytes.len(),
        };
        let held = engine.held(message)?;
        let data = (!held.waits).then(|| span(held.data));
        Some(Self {
            hold: Hold::new(core, message),
            id: held.id,
            length: held.length,
            header: span(held.header),
            data,
        })
    }

    /// The id that it was sent to.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The user header.
    pub fn header(&self) -> &[u8] {
        self.view(self.header)
    }

    /// The payload's length.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The payload, aligned as the handler asked, unless it waits at the sender for
    /// [`receive`](Self::receive).
    pub fn data(&self) -> Option<&[u8]> {
        self.data.map(|data| self.view(data))
    }

    fn view(&self, span: Span) -> &[u8] {
        // SAFETY: a held message's bytes stay in place and unchanged until it is fetched or
        // released, which takes `self`, and the hold keeps the engine alive.
        unsafe { std::slice::from_raw_parts(span.data, span.length) }
    }

    /// An endpoint to the sender, if it asked for replies and is alive. Dropping that leaves it open.
    pub fn reply_endpoint(&self) -> Option<Endpoint<M>> {
        let id = self
            .hold
            .core
            .peek(|core| core.engine.reply_endpoint(self.hold.id))?;
        Some(Endpoint::borrowed(&self.hold.core, id))
    }

    /// Receives the payload, wherever it is.
    pub fn receive<B: Sink>(self, buffer: B) -> Request<B, M> {
        self.hold.receive(buffer)
    }

    /// Receives the payload, and waits.
    pub fn receive_blocking(self, bytes: &mut [u8]) -> Result<usize> {
        Ok(self.hold.receive_blocking(bytes)?.length)
    }
}

impl<M: Mode> fmt::Debug for Message<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Message").field(&self.info).finish()
    }
}

impl<M: Mode> fmt::Debug for ActiveMessage<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "ActiveMessage({} bytes to id {})",
            self.length, self.id
        )
    }
}
