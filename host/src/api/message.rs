//! Messages that a worker holds for the program.

use super::buffers::{Sink, zeroed};
use super::calls::Call;
use super::copied::Copied;
use super::core::Handle;
use super::mode::{Local, Mode};
use super::slots::Origin;
use super::{Endpoint, Received, Request};
use crate::raw::{Buffer, Engine, MessageId, Started};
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
struct View(NonNull<[u8]>);

// SAFETY: the bytes are only read, and belong to no thread.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    #[inline(always)]
    fn of(bytes: &[u8]) -> Self {
        Self(NonNull::from(bytes))
    }
}

/// Where a message is.
#[derive(Clone, Copy)]
enum Place {
    Engine(MessageId),
    /// In the core's [`Copied`], with its data.
    Copied(View),
    Gone,
}

/// A message that stays in its place until this is fetched or dropped.
struct Hold<M: Mode> {
    core: Handle<M>,
    place: Place,
}

/// Receives the message in a place, and notes that the engine no longer holds it.
struct Take<'a>(&'a mut Place);

impl Call for Take<'_> {
    fn origin(&self) -> Option<Origin> {
        Some(Origin::Message)
    }

    fn start(self, engine: &mut Engine, buffer: Buffer, cookie: u64) -> Started {
        match *self.0 {
            Place::Engine(id) => {
                *self.0 = Place::Gone;
                engine.fetch(id, buffer, cookie)
            }
            // SAFETY: the bytes stay until the hold is dropped.
            Place::Copied(data) => engine.receive_bytes(unsafe { data.0.as_ref() }, buffer, cookie),
            Place::Gone => unreachable!("a hold is used once"),
        }
    }
}

impl<M: Mode> Hold<M> {
    #[inline(always)]
    fn new(core: &Handle<M>, place: Place) -> Self {
        let core = core.clone();
        Self { core, place }
    }

    fn receive<B: Sink>(mut self, buffer: B) -> Request<B, M> {
        (self.core).start_into(buffer, Take(&mut self.place))
    }

    fn refuse(&mut self, status: i32) {
        if let Place::Engine(id) = self.place {
            self.place = Place::Gone;
            self.core.with(|core| core.engine.refuse(id, status));
        }
    }

    fn receive_vec(mut self, length: usize, limit: usize) -> Request<Vec<u8>, M> {
        match vec_for(length, limit) {
            Ok(buffer) => self.receive(buffer),
            Err(error) => {
                self.refuse(TOO_LONG);
                self.core.refuse(Vec::new(), error)
            }
        }
    }

    fn receive_blocking(mut self, bytes: &mut [u8]) -> Result<Received> {
        self.core.run_into(bytes, Take(&mut self.place))
    }
}

impl<M: Mode> Drop for Hold<M> {
    #[inline]
    fn drop(&mut self) {
        match self.place {
            Place::Engine(id) => self.core.with(|core| core.engine.release(id)),
            Place::Copied(_) => self.core.enter(|core| core.copied.release()),
            Place::Gone => {}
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
            hold: Hold::new(core, Place::Engine(id)),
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
    header: View,
    data: Option<View>,
}

impl<M: Mode> ActiveMessage<M> {
    #[inline]
    pub(super) fn new(core: &Handle<M>, engine: &mut Engine, message: MessageId) -> Option<Self> {
        let held = engine.held(message)?;
        let data = (!held.waits).then(|| View::of(held.data));
        Some(Self {
            hold: Hold::new(core, Place::Engine(message)),
            id: held.id,
            length: held.length,
            header: View::of(held.header),
            data,
        })
    }

    #[inline(always)]
    pub(super) fn copied(core: &Handle<M>, copied: &Copied) -> Self {
        let (data, header) = copied.parts();
        Self {
            hold: Hold::new(core, Place::Copied(View::of(data))),
            id: copied.id,
            length: data.len(),
            header: View::of(header),
            data: Some(View::of(data)),
        }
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

    fn view(&self, bytes: View) -> &[u8] {
        // SAFETY: a held message's bytes stay in place and unchanged until it is fetched or
        // released, which takes `self`, and the hold keeps the core alive.
        unsafe { bytes.0.as_ref() }
    }

    /// An endpoint to the sender, if it asked for replies and is alive. Dropping that leaves it open.
    pub fn reply_endpoint(&self) -> Option<Endpoint<M>> {
        let id = self.hold.core.peek(|core| match self.hold.place {
            Place::Engine(id) => core.engine.reply_endpoint(id),
            _ => core.copied.reply,
        })?;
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
    pub fn refuse(mut self, status: i32) {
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
