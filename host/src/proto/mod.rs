//! The protocols. Each module has both directions of one, and the states of its operations.
//!
//! A frame that arrives is handled with an [`Rx`], which cannot send, since a plugin's callback may
//! not call the plugin. Answers wait until that is over. A step that sends gets a [`Tx`].

#![forbid(unsafe_code)]

pub(crate) mod abort;
pub(crate) mod am;
pub(crate) mod answers;
pub(crate) mod atomic;
mod bulk;
mod credit;
pub(crate) mod doubt;
pub(crate) mod eager;
pub(crate) mod failure;
pub(crate) mod flush;
pub(crate) mod gpu;
mod held;
pub(crate) mod inbound;
pub(crate) mod landing;
pub(crate) mod message;
mod op;
mod order;
mod outbox;
mod peer;
pub(crate) mod pending;
pub(crate) mod pieces;
pub(crate) mod report;
pub(crate) mod returned;
pub(crate) mod rma;
pub(crate) mod rndv;
pub(crate) mod stream;
pub(crate) mod tag;
mod tx;

pub(crate) use peer::{Peer, Peers};
pub use report::Counters;
pub(crate) use tx::Tx;

use crate::event::Event;
use crate::hint::require;
use crate::ids::{ConnectionId, EndpointId, PeerId};
use crate::iface::{Connections, InFlight, LONGEST_SHORT};
use crate::memory::{Buffer, Headroom, Pool};
use crate::queue::Queue;
use crate::select::Local;
use crate::wire::Identity;
use crate::wireup::{Action, Breach, Endpoints, Life, Node, Route, RouteEvent};
use crate::{Context, Error, Result};
use polyrail_loader::abi::MIN_PAYLOAD;
use std::collections::VecDeque;
use std::time::Instant;

/// Work that needs a plugin or the worker's view of a peer, and so waits until a callback is over.
pub(crate) enum Deferred {
    /// Something needs a lane to the peer.
    Connect(PeerId),
    /// The peer's route may have something to do.
    Route(PeerId),
    /// The program has closed an endpoint in order.
    Closed(PeerId),
    /// The peer's connections may be unused.
    Review(PeerId),
    /// The peer proposes to release them.
    Release(PeerId),
    /// The peer must go at once.
    End(PeerId, Error),
    /// The same, once what has arrived from it is read.
    Cut(PeerId, Error),
    /// The peer has opened a flow.
    Flow(PeerId),
    /// The peer asks for so many.
    DialFlows(PeerId, u16),
    /// The peer has made an `Inquiry`: the connection's name and device, and the question.
    Inquiry(PeerId, (u64, u16), [u64; 2]),
    /// The connection is broken.
    Disconnect(ConnectionId),
    /// The program may make no progress call for a while, so this interface is polled now.
    Poll(usize),
    /// A client has sent its whole address.
    Announce(ConnectionId),
}

/// Why a frame could not be handled. It costs the peer that sent it, and nothing else.
pub(crate) enum Fault {
    Breach(Breach),
    Local(Error),
}

impl From<Breach> for Fault {
    #[cold]
    fn from(breach: Breach) -> Self {
        Self::Breach(breach)
    }
}

impl From<Error> for Fault {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

/// What became of the operation at the head of a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// It has left the queue.
    Left,
    /// Part of it was sent.
    Advanced,
    Blocked,
}

/// The parts of a worker that a frame's arrival may touch. Each keeps its own state to itself.
pub(crate) struct Rx {
    pub connections: Connections,
    pub peers: Peers,
    pub endpoints: Endpoints,
    pub events: Queue<Event>,
    pub answers: answers::Answers,
    pub deferred: VecDeque<Deferred>,
    pub in_flight: InFlight,
    pub pool: Pool,
    pub report: report::Report,
    pub context: Context,
    pub identity: Identity,
    /// By interface.
    pub locals: Vec<Local>,
    /// The clock that timeouts go by, which stands still while the program is elsewhere.
    pub now: Instant,
    tags: tag::Tags,
    ops: op::Ops,
    messages: held::Messages,
    lender: credit::Lender,
    handlers: am::Handlers,
    streams: stream::Streams,
    regions: rma::Regions,
    adaptive: rndv::adaptive::Adaptive,
    gpus: gpu::Gpus,
    /// Counts the atomics that changed nothing, here or at a peer, since that was last read.
    futile_atomics: u32,
    /// Counts the program's fences.
    fences: u64,
    /// Where the parts of a short message are joined.
    scratch: Box<[u8]>,
    headroom: Headroom,
}

impl Rx {
    pub fn new(context: Context, identity: Identity, locals: Vec<Local>) -> Self {
        // This is the last moment at which there is sure to be memory for it.
        drop(Error::out_of_memory());
        Self {
            now: Instant::now(),
            headroom: Headroom::default(),
            connections: Connections::new(identity.worker),
            peers: Peers::default(),
            endpoints: Endpoints::default(),
            events: Queue::default(),
            answers: answers::Answers::default(),
            deferred: VecDeque::new(),
            in_flight: InFlight::default(),
            pool: Pool::default(),
            report: report::Report::new(&context, identity.worker, &locals),
            tags: tag::Tags::default(),
            ops: op::Ops::default(),
            messages: held::Messages::default(),
            lender: credit::Lender::new(context.tuning().unexpected_budget),
            handlers: am::Handlers::default(),
            streams: stream::Streams::default(),
            regions: rma::Regions::default(),
            adaptive: rndv::adaptive::Adaptive::default(),
            gpus: gpu::Gpus::new(&context),
            futile_atomics: 0,
            fences: 0,
            scratch: vec![0; LONGEST_SHORT].into(),
            context,
            identity,
            locals,
        }
    }

    /// Whether anything waits for a [`Tx`] or for the worker.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.peers.has_busy()
            | !self.deferred.is_empty()
            | self.connections.has_backlog()
            | self.gpus.is_copying()
    }

    /// Whether a GPU's copies are under way, whose end wakes no sleeper.
    pub fn is_copying(&self) -> bool {
        self.gpus.is_copying()
    }

    /// Grows with each operation that may have to wait for a peer. `None` while there is none.
    pub fn waits(&self) -> Option<u64> {
        (self.ops.len() > 0).then(|| self.ops.serial())
    }

    /// The peers that operations are waiting for, with repeats. Of very many it gives only some.
    pub fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        const MOST: usize = 256;
        let busy = self.peers.busy().iter().copied().take(MOST);
        busy.chain(self.ops.awaited(MOST))
    }

    pub fn add_connection(&mut self, iface: usize) -> Result<ConnectionId> {
        self.headroom
            .admit(self.connections.len() + self.peers.len())?;
        let (max_payload, meter) = (
            self.locals[iface].device.max_payload,
            self.report.meter.lane(iface),
        );
        Ok(self.connections.add(iface, max_payload, meter))
    }

    pub fn add_peer(&mut self, worker: u64, session: u64, epoch: u32) -> Result<PeerId> {
        self.headroom
            .admit(self.connections.len() + self.peers.len())?;
        let meter = self.report.meter.peer(worker);
        Ok(self.peers.insert(Peer::new(
            worker,
            session,
            Route::new(None),
            Life::new(epoch),
            meter,
        )))
    }

    pub fn tell_route(&mut self, id: PeerId, event: RouteEvent) -> Result<bool, Breach> {
        let node = Node {
            locals: &self.locals,
            tuning: self.context.tuning(),
        };
        self.peers[id].route.handle(event, node, self.now)
    }

    pub fn next_route_action(&mut self, id: PeerId) -> Option<Action> {
        let (peer, node) = (
            &mut self.peers[id],
            Node {
                locals: &self.locals,
                tuning: self.context.tuning(),
            },
        );
        let is_alive = peer.life.ending().is_none() && !peer.life.is_parting();
        is_alive.then(|| peer.route.next_action(node, self.now))?
    }

    /// Has a peer's connections keep their frames, if it now has several rails.
    pub fn protect(&mut self, id: PeerId) {
        let node = Node {
            locals: &self.locals,
            tuning: self.context.tuning(),
        };
        for connection in self.peers[id].route.newly_protected(node) {
            self.connections[connection].protect();
            // No copies were kept of the puts so far.
            landing::confirm_all(self, id);
        }
    }

    /// Forgets an endpoint, and any bytes of its stream that nobody read.
    pub fn remove_endpoint(&mut self, id: EndpointId) {
        stream::discard(self, id);
        self.ops.forget_endpoint(id);
        let place = self.endpoints.place(id);
        self.endpoints.remove(id);
        place
            .into_iter()
            .for_each(|(peer, _)| report::publish_peer(self, peer));
    }

    /// The peer and channel of an open endpoint, for a buffer that is known to be in host memory.
    #[inline(always)]
    fn if_usual(&self, endpoint: EndpointId, buffer: &Buffer) -> Option<(PeerId, u64)> {
        require!(gpu::is_host(self, buffer));
        self.endpoints.if_open(endpoint)
    }

    /// Whether a payload is worth a copy that lets it go as a short message.
    #[inline(always)]
    fn may_be_short(&self, peer: PeerId, length: usize) -> bool {
        let lane = || self.peers.get(peer)?.route.lane();
        length <= MIN_PAYLOAD || lane().is_some_and(|it| self.connections[it].takes_short(length))
    }

    /// What is known of the device that a connection is on.
    pub fn local_of(&self, id: ConnectionId) -> &Local {
        &self.locals[self.connections[id].device]
    }

    /// Has a lane to the peer found, unless one was asked for before.
    #[inline]
    pub fn connect(&mut self, id: PeerId) {
        if self.peers.get(id).is_some_and(|peer| peer.route.is_idle()) {
            self.peers.mark_unflushed(id);
            self.deferred.push_back(Deferred::Connect(id));
        }
    }
}
