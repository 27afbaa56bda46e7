//! Meeting by socket address.

use super::core::{Core, Handle};
use super::mode::{Local, Mode};
use super::waiting::{Patience, Poller};
use super::{Endpoint, Worker};
use crate::raw::ListenerId;
use crate::{ConnectionRequest, Result};
use std::{fmt, future::poll_fn, net::SocketAddr, task::Waker};

/// How a client presents itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClientOptions {
    local: Option<SocketAddr>,
    client_id: u64,
}

impl ClientOptions {
    /// Connects from this address.
    pub fn local_address(self, address: SocketAddr) -> Self {
        Self {
            local: Some(address),
            ..self
        }
    }

    /// Sets the number that the server sees in the request.
    pub fn client_id(self, client_id: u64) -> Self {
        Self { client_id, ..self }
    }
}

/// Takes clients' requests. Dropping it rejects those not yet taken.
pub struct Listener<M: Mode = Local> {
    core: Handle<M>,
    id: ListenerId,
    address: SocketAddr,
}

impl<M: Mode> Worker<M> {
    /// Listens on a socket address. Port 0 picks a free one.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener<M>> {
        self.core.with(|core| {
            let (id, address) = core.engine.listen(address)?;
            core.listeners.insert(id, Default::default());
            Ok(Listener {
                core: self.core.clone(),
                id,
                address,
            })
        })
    }

    /// Accepts a client, whichever worker's listener it came to.
    pub fn accept(&self, request: ConnectionRequest) -> Result<Endpoint<M>> {
        Endpoint::open(&self.core, |engine| engine.accept(request))
    }

    /// Connects to a listener. Operations may start at once, and fail if the server rejects.
    pub fn connect_to(&self, server: SocketAddr, options: ClientOptions) -> Result<Endpoint<M>> {
        Endpoint::open(&self.core, |engine| {
            engine.connect_to(server, options.local, options.client_id)
        })
    }
}

impl<M: Mode> Listener<M> {
    /// The address that it listens on, with the port that was bound.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next request, if one has come. This does not progress the worker.
    pub fn try_next(&self) -> Option<ConnectionRequest> {
        self.core.peek(|core| self.check(core, None))?.ok()
    }

    /// Progresses the worker until a request comes.
    pub fn next_blocking(&self) -> Result<ConnectionRequest> {
        let next = self.core.block(
            Patience::ENDLESS,
            |core: &mut Core<M>, waker: Option<&Waker>| self.check(core, waker),
        );
        next.unwrap_or_else(|| Err(crate::worker::stopped()))
    }

    /// The next request.
    pub async fn next(&self) -> Result<ConnectionRequest> {
        let check = |core: &mut Core<M>, waker: Option<&Waker>| self.check(core, waker);
        poll_fn(|context| self.core.poll(context.waker(), Poller::Request, check)).await
    }

    fn check(
        &self,
        core: &mut Core<M>,
        waker: Option<&Waker>,
    ) -> Option<Result<ConnectionRequest>> {
        let Some(queue) = core.listeners.get_mut(&self.id) else {
            return Some(Err(crate::worker::stopped()));
        };
        let next = queue.pop_front();
        if next.is_none() {
            core.wake_on_any_move(waker);
        }
        next.map(Ok)
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        self.core.with(|core| {
            core.listeners.remove(&self.id);
            core.engine.stop_listening(self.id);
        });
    }
}

impl<M: Mode> fmt::Debug for Listener<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_tuple("Listener")
            .field(&self.address)
            .finish()
    }
}
