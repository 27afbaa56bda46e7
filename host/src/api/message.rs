//! Messages that a worker holds for the program.

use super::buffers::{Sink, zeroed};
use super::core::Handle;
use super::mode::{Local, Mode};
use super::slots::Origin;
use super::{Endpoint, Received, Request};
use crate::raw::{Engine, MessageId};
use crate::{Error, Result};
use std::{fmt, ptr::NonNull};

/// The status with which a message is refused if there is no room for it.
const TOO_LONG: i32 = -libc::EMSGSIZE;

/// Room for a message, if it is within the program's limit.
fn vec_for(length: usize, limit: usize) -> Result<Vec<u8>> {
    match length <= limit {
        true => zeroed(length),
        false => Err(Error::truncated(length, limit)),
    }
}

/// Bytes of a held message.
#[derive(Clone, Copy)]
struct Span(NonNull<[u8]>);

// SAFETY: the bytes are only read, and belong to no thread.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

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
        self.core
            .start_into(buffer, Some(Origin::Message), |engine, buffer, cookie| {
                self.fetched = true;
                engine.fetch(self.id, buffer, cookie)
            })
    }

    fn refuse(mut self, status: i32) {
        self.fetched = true;
        self.core.with(|core| core.engine.refuse(self.id, status));
    }

    fn receive_vec(self, length: usize, limit: usize) -> Request<Vec<u8>, M> {
        match vec_for(length, limit) {
            Ok(buffer) => self.receive(buffer),
            Err(error) => {
                self.refuse(TOO_LONG);
                Request::refused(Vec::new(), error)
            }
        }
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
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// endpoint.send(7, "hello").wait()?;
/// while worker.probe(7, u64::MAX).is_none() {
///     worker.progress();
/// }
/// let message = worker.claim(7, u64::MAX).unwrap();
/// let room = vec![0; message.info().length];
/// assert_eq!(message.receive(room).wait()?.buffer, b"hello");
/// # Ok::<(), polyrail::Error>(())
/// ```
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

    /// Receives it. If the request is dropped, the message can match again.
    pub fn receive<B: Sink>(self, buffer: B) -> Request<B, M> {
        self.hold.receive(buffer)
    }

    /// Receives it into a vector of its own length. One of over `limit` bytes is discarded, and gives
    /// [`Truncated`](crate::ErrorKind::Truncated).
    pub fn receive_vec(self, limit: usize) -> Request<Vec<u8>, M> {
        self.hold.receive_vec(self.info.length, limit)
    }

    /// Receives it, and waits.
    pub fn receive_blocking(self, bytes: &mut [u8]) -> Result<Received> {
        self.hold.receive_blocking(bytes)
    }
}

/// An active message. Its handler may keep it; its memory counts against `unexpected.budget` until
/// it is received or dropped.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// worker.on_message(1, 1, |message| match message.header() {
///     b"welcome" => println!("{} bytes", message.length()),
///     _ => message.refuse(13),
/// })?;
/// let options = polyrail::ActiveOptions::default().rendezvous();
/// let failed = endpoint.send_active(1, b"spam", "payload", options).wait().unwrap_err();
/// assert_eq!(failed.error.refusal(), Some(13));
/// # Ok::<(), polyrail::Error>(())
/// ```
pub struct ActiveMessage<M: Mode = Local> {
    hold: Hold<M>,
    id: u32,
    length: usize,
    header: Span,
    data: Option<Span>,
}

impl<M: Mode> ActiveMessage<M> {
    #[inline]
    pub(super) fn new(core: &Handle<M>, engine: &mut Engine, message: MessageId) -> Option<Self> {
        let span = |bytes: &[u8]| Span(NonNull::from(bytes));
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
        unsafe { span.0.as_ref() }
    }

    /// An endpoint to the sender, if it asked for replies and is alive. Dropping that leaves it open.
    pub fn reply_endpoint(&self) -> Option<Endpoint<M>> {
        let id = self
            .hold
            .core
            .peek(|core| core.engine.reply_endpoint(self.hold.id))?;
        Some(Endpoint::borrowed(&self.hold.core, id))
    }

    /// Receives the payload, wherever it is. If the request is dropped, so is the message.
    pub fn receive<B: Sink>(self, buffer: B) -> Request<B, M> {
        self.hold.receive(buffer)
    }

    /// Receives the payload into a vector of its own length. One of over `limit` bytes gives
    /// [`Truncated`](crate::ErrorKind::Truncated), and is [refused](Self::refuse) with `-EMSGSIZE`.
    pub fn receive_vec(self, limit: usize) -> Request<Vec<u8>, M> {
        self.hold.receive_vec(self.length, limit)
    }

    /// Turns the payload down. If that waits at the sender, the send fails with `status` as its error's
    /// [`refusal`](Error::refusal). A send whose payload has come has ended already.
    pub fn refuse(self, status: i32) {
        self.hold.refuse(status);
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
