//! Operations on one peer.

use super::Request;
use super::buffers::{Sink, Source};
use super::calls::{
    Apply, Flush, Get, Put, ReceiveStream, SendActive, SendStream, SendSync, SendTag, Target,
};
use super::core::{DETACHED, Handle, Topic};
use super::mode::{Handler, Holds, Local, Mode};
use crate::raw::{EndpointId, Engine, Event};
use crate::{ActiveOptions, Atomic, Error, Lanes, RemoteKey, Result, StreamChunk};
use std::{fmt, net::SocketAddr};

/// The way to one peer. Dropping it closes it in order, as the worker progresses.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// let memory = context.allocate(8, polyrail::Permissions::READ_WRITE)?;
/// let key = worker.remote_key(&memory.packed_key())?;
/// endpoint.put(&key, 0, 42_u64.to_ne_bytes().to_vec()).wait()?;
/// endpoint.close().wait()?;
/// assert_eq!(memory.load(0)?, 42);
/// # Ok::<(), polyrail::Error>(())
/// ```
///
/// A send that has ended arrives, unless a process dies or every path is lost, and then a
/// [`flush`](Self::flush) or [`close`](Self::close) says so. [`Request`] says what dropping each kind
/// of operation does.
pub struct Endpoint<M: Mode = Local> {
    pub(super) core: Handle<M>,
    pub(super) id: EndpointId,
    /// A reply endpoint, or one that a poll of streams names, is somebody else's to close.
    owned: bool,
}

impl<M: Mode> Endpoint<M> {
    pub(super) fn open(
        core: &Handle<M>,
        open: impl FnOnce(&mut Engine) -> Result<EndpointId>,
    ) -> Result<Self> {
        let id = core.with(|core| {
            open(&mut core.engine).inspect(|&id| _ = core.handlers.endpoints.entry(id).or_default())
        })?;
        Ok(Self {
            core: core.clone(),
            id,
            owned: true,
        })
    }

    pub(super) fn borrowed(core: &Handle<M>, id: EndpointId) -> Self {
        Self {
            core: core.clone(),
            id,
            owned: false,
        }
    }

    #[inline(always)]
    fn target<'a>(&self, key: &'a RemoteKey, offset: usize) -> Target<'a> {
        Target {
            endpoint: self.id,
            key,
            address: key.address().wrapping_add(offset as u64),
        }
    }

    #[inline(always)]
    fn tagged(&self, tag: u64) -> SendTag {
        let endpoint = self.id;
        SendTag { endpoint, tag }
    }

    #[inline(always)]
    fn read_stream<B: Sink>(&self, buffer: B, wait_all: bool) -> Request<B, M> {
        let endpoint = self.id;
        self.core
            .start_into(buffer, ReceiveStream { endpoint, wait_all })
    }

    /// A number that no other open endpoint of the worker has.
    pub fn id(&self) -> u64 {
        self.id.to_bits()
    }

    /// Sends a tagged message. It ends when the buffer may be used again.
    #[inline]
    pub fn send<B: Source>(&self, tag: u64, buffer: B) -> Request<B, M> {
        self.core.start_from(buffer, self.tagged(tag))
    }

    /// Sends a tagged message, and waits.
    #[inline]
    pub fn send_blocking(&self, tag: u64, bytes: &[u8]) -> Result<()> {
        self.core.run_from(bytes, self.tagged(tag))
    }

    /// Sends a tagged message, and ends only once a receive has matched it.
    #[inline]
    pub fn send_sync<B: Source>(&self, tag: u64, buffer: B) -> Request<B, M> {
        self.core.start_from(buffer, SendSync(self.tagged(tag)))
    }

    /// Sends an active message to the peer's handler for `id`. The header, of at most
    /// [`MAX_ACTIVE_HEADER`](crate::MAX_ACTIVE_HEADER) bytes, is copied.
    #[inline]
    pub fn send_active<B: Source>(
        &self,
        id: u32,
        header: &[u8],
        buffer: B,
        options: ActiveOptions,
    ) -> Request<B, M> {
        let endpoint = self.id;
        self.core.start_from(
            buffer,
            SendActive {
                endpoint,
                id,
                header,
                options,
            },
        )
    }

    /// Appends to the stream. Streams pair the nth endpoint that each side made to the other.
    #[inline]
    pub fn send_stream<B: Source>(&self, buffer: B) -> Request<B, M> {
        self.core.start_from(buffer, SendStream(self.id))
    }

    /// Reads what the stream has, once that is at least a byte. After the last byte of a peer that
    /// has closed or shut its stream down, it fails with [`Closed`](crate::ErrorKind::Closed).
    #[inline]
    pub fn receive_stream<B: Sink>(&self, buffer: B) -> Request<B, M> {
        self.read_stream(buffer, false)
    }

    /// Reads the stream until the buffer is full.
    #[inline]
    pub fn receive_stream_exact<B: Sink>(&self, buffer: B) -> Request<B, M> {
        self.read_stream(buffer, true)
    }

    /// Takes the stream's next bytes without a copy, if any are here.
    pub fn take_stream_chunk(&self) -> Result<Option<StreamChunk>> {
        self.core
            .with(|core| core.engine.take_stream_chunk(self.id))
    }

    /// Writes the peer's memory from `offset`. It ends when the buffer may be used again; a
    /// [`flush`](Self::flush) says that the bytes are in place, or that the memory was released.
    #[inline]
    pub fn put<B: Source>(&self, key: &RemoteKey, offset: usize, buffer: B) -> Request<B, M> {
        if let Some(Err(error)) = buffer.as_window().map(|it| it.check_apart(key, offset)) {
            return self.core.refuse(buffer, error);
        }
        self.core.start_from(buffer, Put(self.target(key, offset)))
    }

    /// As [`put`](Self::put), and waits.
    #[inline]
    pub fn put_blocking(&self, key: &RemoteKey, offset: usize, bytes: &[u8]) -> Result<()> {
        self.core.run_from(bytes, Put(self.target(key, offset)))
    }

    /// Fills the buffer from the peer's memory at `offset`.
    #[inline]
    pub fn get<B: Sink>(&self, key: &RemoteKey, offset: usize, buffer: B) -> Request<B, M> {
        if let Some(Err(error)) = buffer.as_window().map(|it| it.check_apart(key, offset)) {
            return self.core.refuse(buffer, error);
        }
        self.core.start_into(buffer, Get(self.target(key, offset)))
    }

    /// As [`get`](Self::get), and waits.
    #[inline]
    pub fn get_blocking(&self, key: &RemoteKey, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.core
            .run_into(bytes, Get(self.target(key, offset)))
            .map(drop)
    }

    /// Applies an atomic to the peer's word at `offset`. Like a put, it may end before it is applied.
    #[inline]
    pub fn atomic(&self, key: &RemoteKey, offset: usize, atomic: Atomic) -> Request<(), M> {
        self.core
            .start(Apply::<false>(self.target(key, offset), atomic))
    }

    /// Applies an atomic, and gives the word's earlier value as the request's buffer.
    #[inline]
    pub fn fetch_atomic(&self, key: &RemoteKey, offset: usize, atomic: Atomic) -> Request<u64, M> {
        self.core
            .start_fetch(Apply::<true>(self.target(key, offset), atomic))
    }

    /// Ends when the endpoint is connected, all that was started here has ended, the peer's side has
    /// its messages, and its puts and atomics are in place. It does not wait for sends whose payloads
    /// wait for their receives.
    #[inline]
    pub fn flush(&self) -> Request<(), M> {
        self.core.start(Flush(self.id))
    }

    /// Whether it can still be used, and if not, why.
    pub fn status(&self) -> Result<()> {
        self.core.peek(|core| core.engine.status(self.id))
    }

    /// Has progress call `handler` once if the peer fails or closes, or has already.
    pub fn on_failure<F: FnOnce(Error) + 'static>(&self, handler: F)
    where
        M: Holds<F>,
    {
        let handler = Handler::once(handler);
        let _earlier = self.core.with(|core| {
            core.engine.watch(self.id);
            if let Err(error) = core.engine.status(self.id) {
                core.handlers
                    .calls
                    .push_back(Event::EndpointFailed(self.id, error));
            }
            core.handlers.endpoints.insert(self.id, Some(handler))
        });
    }

    /// Its lanes and protocols, and why each other candidate lost.
    pub fn lanes(&self) -> Result<Lanes> {
        self.core.peek(|core| core.engine.lanes(self.id))
    }

    /// As [`lanes`](Self::lanes), for the memory of a GPU. GPUs count from 0 in their driver's order,
    /// one module after another.
    pub fn gpu_lanes(&self, gpu: usize) -> Result<Lanes> {
        self.core.peek(|core| core.engine.gpu_lanes(self.id, gpu))
    }

    /// The local and remote socket addresses, if it was made by them and is connected.
    pub fn socket_addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.core.peek(|core| core.engine.socket_addresses(self.id))
    }

    /// Waits for all that was started here, sends that await their receives too, then flushes and
    /// closes it. Receives from its stream are cancelled. Once the peer's ring or kernel has everything
    /// and its puts are applied, that needs no call by the peer. It goes on if the request is dropped.
    ///
    /// On an endpoint that has failed, it fails only if completed sends may have been lost and no
    /// flush has said so.
    pub fn close(mut self) -> Request<(), M> {
        self.disown();
        self.core
            .start_with(|engine, cookie| engine.close(self.id, cookie))
    }

    /// Closes it and cancels its operations at once. One whose buffer a device has, while other
    /// endpoints need the connection, ends as soon as the device lets go.
    pub fn close_by_force(mut self) {
        self.disown();
        self.core.with(|core| {
            core.engine.close_by_force(self.id);
            core.take_events();
        });
    }

    fn disown(&mut self) {
        self.owned = false;
        let _handler = self.core.peek(|core| {
            core.publish(Topic::Failure(self.id));
            core.handlers.endpoints.remove(&self.id)
        });
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    fn drop(&mut self) {
        if self.owned {
            self.disown();
            self.core
                .with(|core| drop(core.engine.close(self.id, DETACHED)));
        }
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Endpoint({:#x})", self.id())
    }
}
