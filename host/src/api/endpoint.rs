//! Operations on one peer.

use super::Request;
use super::buffers::{Sink, Source};
use super::core::{DETACHED, Handle};
use super::mode::{Handler, Holds, Local, Mode};
use crate::raw::{EndpointId, Engine, Event};
use crate::{ActiveOptions, Atomic, Error, Lanes, RemoteKey, Result, StreamChunk};
use std::{fmt, net::SocketAddr};

/// The way to one peer. Dropping it closes it in order, as the worker progresses.
pub struct Endpoint<M: Mode = Local> {
    core: Handle<M>,
    id: EndpointId,
    /// A reply endpoint, or one that a poll of streams names, is somebody else's to close.
    owned: bool,
}

fn remote_address(key: &RemoteKey, offset: usize) -> u64 {
    key.address().wrapping_add(offset as u64)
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

    /// A number that no other open endpoint of the worker has.
    pub fn id(&self) -> u64 {
        self.id.to_bits()
    }

    /// Sends a tagged message. It ends when the buffer may be used again.
    #[inline]
    pub fn send<B: Source>(&self, tag: u64, buffer: B) -> Request<B, M> {
        self.core.start_from(buffer, |engine, buffer, cookie| {
            engine.send(self.id, tag, buffer, cookie)
        })
    }

    /// Sends a tagged message, and waits.
    #[inline]
    pub fn send_blocking(&self, tag: u64, bytes: &[u8]) -> Result<()> {
        self.core.run_from(bytes, |engine, buffer, cookie| {
            engine.send(self.id, tag, buffer, cookie)
        })
    }

    /// Sends a tagged message, and ends only once a receive has matched it.
    pub fn send_sync<B: Source>(&self, tag: u64, buffer: B) -> Request<B, M> {
        self.core.start_from(buffer, |engine, buffer, cookie| {
            engine.send_sync(self.id, tag, buffer, cookie)
        })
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
        self.core.start_from(buffer, |engine, buffer, cookie| {
            engine.send_active(self.id, id, header, buffer, options, cookie)
        })
    }

    /// Appends to the stream. Streams pair the nth endpoint that each side made to the other.
    pub fn send_stream<B: Source>(&self, buffer: B) -> Request<B, M> {
        self.core.start_from(buffer, |engine, buffer, cookie| {
            engine.send_stream(self.id, buffer, cookie)
        })
    }

    /// Reads what the stream has, once that is at least a byte.
    pub fn receive_stream<B: Sink>(&self, buffer: B) -> Request<B, M> {
        self.core.start_into(buffer, |engine, buffer, cookie| {
            engine.receive_stream(self.id, buffer, false, 1, cookie)
        })
    }

    /// Reads the stream until the buffer is full.
    pub fn receive_stream_exact<B: Sink>(&self, buffer: B) -> Request<B, M> {
        self.core.start_into(buffer, |engine, buffer, cookie| {
            engine.receive_stream(self.id, buffer, true, 1, cookie)
        })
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
            return Request::refused(buffer, error);
        }
        self.core.start_from(buffer, |engine, buffer, cookie| {
            engine.put(self.id, buffer, remote_address(key, offset), key, cookie)
        })
    }

    /// As [`put`](Self::put), and waits.
    #[inline]
    pub fn put_blocking(&self, key: &RemoteKey, offset: usize, bytes: &[u8]) -> Result<()> {
        self.core.run_from(bytes, |engine, buffer, cookie| {
            engine.put(self.id, buffer, remote_address(key, offset), key, cookie)
        })
    }

    /// Fills the buffer from the peer's memory at `offset`.
    #[inline]
    pub fn get<B: Sink>(&self, key: &RemoteKey, offset: usize, buffer: B) -> Request<B, M> {
        if let Some(Err(error)) = buffer.as_window().map(|it| it.check_apart(key, offset)) {
            return Request::refused(buffer, error);
        }
        self.core.start_into(buffer, |engine, buffer, cookie| {
            engine.get(self.id, buffer, remote_address(key, offset), key, cookie)
        })
    }

    /// As [`get`](Self::get), and waits.
    #[inline]
    pub fn get_blocking(&self, key: &RemoteKey, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.core
            .run_into(bytes, |engine, buffer, cookie| {
                engine.get(self.id, buffer, remote_address(key, offset), key, cookie)
            })
            .map(drop)
    }

    /// Applies an atomic to the peer's word at `offset`. Like a put, it may end before it is applied.
    #[inline]
    pub fn atomic(&self, key: &RemoteKey, offset: usize, atomic: Atomic) -> Request<(), M> {
        self.core.start(|engine, cookie| {
            engine.atomic(
                self.id,
                atomic,
                false,
                remote_address(key, offset),
                key,
                cookie,
            )
        })
    }

    /// Applies an atomic, and gives the word's earlier value as the request's buffer.
    #[inline]
    pub fn fetch_atomic(&self, key: &RemoteKey, offset: usize, atomic: Atomic) -> Request<u64, M> {
        self.core.start_fetch(|engine, cookie| {
            engine.atomic(
                self.id,
                atomic,
                true,
                remote_address(key, offset),
                key,
                cookie,
            )
        })
    }

    /// Ends when all that was started here has ended, and its puts and atomics are in place. It
    /// does not wait for sends whose payloads wait for their receives.
    #[inline]
    pub fn flush(&self) -> Request<(), M> {
        self.core
            .start(|engine, cookie| engine.flush(self.id, cookie))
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

    /// Flushes it, then closes it. Unless puts or atomics are unconfirmed, that needs no call by
    /// the peer. Closing an endpoint that has failed succeeds.
    pub fn close(mut self) -> Request<(), M> {
        self.disown();
        self.core
            .start(|engine, cookie| engine.close(self.id, cookie))
    }

    /// Closes it at once and cancels its operations. Those under way go on only if other endpoints
    /// to the same worker need the connections.
    pub fn close_by_force(mut self) {
        self.disown();
        self.core.with(|core| core.engine.close_by_force(self.id));
    }

    fn disown(&mut self) {
        self.owned = false;
        let _handler = self
            .core
            .peek(|core| core.handlers.endpoints.remove(&self.id));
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
