//! Making, describing, flushing and closing endpoints.

use super::{EndpointId, Engine, ListenerId, Started};
use crate::proto::{abort, flush};
use crate::{Address, ConnectionRequest, Lanes, Result};
use std::net::SocketAddr;

impl Engine {
    /// Makes an endpoint to a worker. Endpoints to one worker share connections, which open on
    /// first use. It fails at once, naming each candidate, if nothing could lead there.
    pub fn connect(&mut self, address: &Address) -> Result<EndpointId> {
        self.attempt(|worker| worker.connect(address))
    }

    /// Opens an endpoint's connections now, so that its peer's failure is reported even if it is
    /// never used.
    pub fn watch(&mut self, endpoint: EndpointId) {
        self.call(|worker| {
            let place = worker.rx.endpoints.if_open(endpoint);
            place.map(|(peer, _)| worker.rx.connect(peer))
        });
    }

    /// Listens on a socket address, and gives it back with the port that was bound.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.attempt(|worker| worker.listen(address))
    }

    /// Stops listening. Endpoints that were accepted stay open.
    pub fn stop_listening(&mut self, listener: ListenerId) {
        self.call(|worker| worker.stop_listening(listener));
    }

    /// Accepts a client, whichever worker's listener it came to.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        self.attempt(|worker| worker.accept(request))
    }

    /// Connects to a listener. Operations may start at once, and fail if the server rejects.
    pub fn connect_to(
        &mut self,
        server: SocketAddr,
        local: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        self.attempt(|worker| worker.connect_to(server, local, client_id))
    }

    /// The local and remote socket addresses of an endpoint made by them, once it is connected.
    pub fn socket_addresses(&self, endpoint: EndpointId) -> Option<(SocketAddr, SocketAddr)> {
        self.look(|worker| worker.rx.endpoints.ends(endpoint), |_| None)
    }

    /// Whether the endpoint can still be used, and if not, why.
    pub fn status(&self, endpoint: EndpointId) -> Result<()> {
        self.look(
            |worker| worker.rx.endpoints.require_open(endpoint).map(drop),
            Err,
        )
    }

    /// The lanes that lead to an address, for host memory or a GPU's. It connects to nothing, so the
    /// address may be of a release that speaks another version of the protocol.
    pub fn lanes_to(&mut self, address: &Address, gpu: Option<usize>) -> Result<Lanes> {
        self.look(|worker| worker.lanes_to(address, gpu), Err)
    }

    /// The endpoint's lanes and protocols for host memory, and why each other candidate lost.
    pub fn lanes(&self, endpoint: EndpointId) -> Result<Lanes> {
        self.look(|worker| worker.lanes(endpoint, None), Err)
    }

    /// As [`lanes`](Self::lanes), for the memory of a GPU. GPUs count from 0 in their driver's order,
    /// one module after another.
    pub fn gpu_lanes(&self, endpoint: EndpointId, gpu: usize) -> Result<Lanes> {
        self.look(|worker| worker.lanes(endpoint, Some(gpu)), Err)
    }

    /// Ends when the endpoint is connected, all that was started on it has ended, the peer's side
    /// has the messages of its ended sends, and its puts and atomics are in place. It does not
    /// cover sends that wait for their receives, which end or fail by themselves.
    #[inline]
    pub fn flush(&mut self, endpoint: EndpointId, cookie: u64) -> Started {
        self.first_step(
            #[inline(always)]
            |worker| flush::try_flush(&mut worker.tx(), endpoint, cookie),
        )
        .unwrap_or_else(|| {
            self.call(|worker| worker.hear_farewells(Some(endpoint)));
            self.start(cookie, |tx| flush::flush(tx, endpoint, cookie))
        })
    }

    /// Starts a flush that has only puts and atomics to wait for, which went as short messages.
    #[inline(always)]
    pub fn try_flush(&mut self, endpoint: EndpointId, cookie: u64) -> Option<Started> {
        self.at_once(
            #[inline(always)]
            |worker| flush::try_flush(&mut worker.tx(), endpoint, cookie),
        )
    }

    /// Flushes every endpoint that has been used. It fails if one has failed with completed sends
    /// that may not have arrived, and no flush or close has said so.
    pub fn flush_all(&mut self, cookie: u64) -> Started {
        self.call(|worker| worker.hear_farewells(None));
        self.start(cookie, |tx| flush::flush_all(tx, cookie))
    }

    /// Waits for all that was started on an endpoint, flushes it, and forgets it. Once the peer's
    /// ring or kernel has everything and its puts are applied, that needs no call by the peer. On an
    /// endpoint that has failed, it fails only as [`flush_all`](Self::flush_all) would.
    pub fn close(&mut self, endpoint: EndpointId, cookie: u64) -> Started {
        self.call(|worker| worker.hear_farewells(Some(endpoint)));
        let started = self.start(cookie, |tx| flush::close(tx, endpoint, cookie));
        self.call(|_| ());
        started
    }

    /// Forgets an endpoint and ends its operations at once. One whose buffer a device has, while
    /// other endpoints need the connection, ends as soon as the device lets go.
    pub fn close_by_force(&mut self, endpoint: EndpointId) {
        self.call(|worker| abort::close_by_force(&mut worker.tx(), endpoint));
    }
}
