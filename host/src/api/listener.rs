//! Meeting by socket address.

use super::core::{Core, Handle, Topic, stopped};
use super::mode::{Local, Mode};
use super::waiting::Patience;
use super::{Endpoint, Worker};
use crate::raw::ListenerId;
use crate::{ConnectionRequest, Result};
use std::task::{Context, Poll, Waker};
use std::{fmt, future::poll_fn, net::SocketAddr};

/// How a client presents itself.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// let listener = worker.bind("127.0.0.1:0")?;
/// let options = polyrail::ClientOptions::default().client_id(42);
/// let _client = worker.connect_to(listener.address(), options)?;
/// assert_eq!(listener.next_blocking()?.client_id(), 42);
/// # Ok::<(), polyrail::Error>(())
/// ```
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

/// Takes clients' requests. With the feature `futures` it is a `Stream` of them.
///
/// ```
/// # #[tokio::main] async fn main() -> polyrail::Result<()> {
/// let worker = polyrail::Worker::on_tokio()?;
/// let listener = worker.bind("127.0.0.1:0")?;
/// let (client, server) = tokio::try_join!(worker.dial(listener.address()), listener.accept())?;
/// client.close().await?;
/// assert_eq!(server.closed().await.kind(), polyrail::ErrorKind::Closed);
/// # Ok(()) }
/// ```
///
/// A client waits until its request is accepted. Dropping the listener rejects those not yet taken.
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
    /// [`dial`](Self::dial) waits for its answer.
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
        next.unwrap_or_else(|| Err(stopped()))
    }

    /// The next request. Dropping the future loses none.
    pub async fn next(&self) -> Result<ConnectionRequest> {
        poll_fn(|context| self.poll(context)).await
    }

    /// Accepts the next client on the listener's own worker. Dropping the future loses none.
    pub async fn accept(&self) -> Result<Endpoint<M>> {
        let request = self.next().await?;
        Endpoint::open(&self.core, |engine| engine.accept(request))
    }

    fn poll(&self, context: &mut Context<'_>) -> Poll<Result<ConnectionRequest>> {
        let check = |core: &mut Core<M>, waker: Option<&Waker>| self.check(core, waker);
        self.core.poll_fairly(context, check)
    }

    fn check(
        &self,
        core: &mut Core<M>,
        waker: Option<&Waker>,
    ) -> Option<Result<ConnectionRequest>> {
        let Some(queue) = core.listeners.get_mut(&self.id) else {
            return Some(Err(stopped()));
        };
        let next = queue.pop_front();
        if next.is_none() {
            core.subscribe(Topic::Clients(self.id), waker);
        }
        next.map(Ok)
    }
}

/// It ends when the worker has gone.
#[cfg(feature = "futures")]
impl<M: Mode> futures_core::Stream for Listener<M> {
    type Item = ConnectionRequest;

    fn poll_next(
        self: std::pin::Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Self::Item>> {
        self.poll(context).map(Result::ok)
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        self.core.with(|core| {
            core.listeners.remove(&self.id);
            core.publish(Topic::Clients(self.id));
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
