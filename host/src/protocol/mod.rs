//! The protocols, as state machines with no I/O of their own.
//!
//! Frames come in through [`State::receive`] and [`State::locate`]; what must go out is queued on
//! its peer, and what needs a plugin is left as a [`Chore`]. The engine does both.

#![forbid(unsafe_code)]

mod arrival;
mod credit;
mod endpoint;
mod event;
mod failover;
mod failure;
mod flush;
mod gpu;
mod handshake;
mod inbound;
mod inlet;
mod journal;
mod link;
mod loan;
mod matching;
mod messages;
mod op;
mod peer;
mod pool;
mod publish;
mod queue;
mod rendezvous;
mod serve;
mod stream;
mod ticket;

pub use arrival::MessageId;
pub(crate) use arrival::{Arrival, Envelope};
pub(crate) use credit::{Budget, cost};
pub use endpoint::EndpointId;
pub(crate) use endpoint::EndpointState;
pub(crate) use event::Waiting;
pub use event::{Completion, Event, Operation, Outcome, Started};
pub(crate) use failover::REDIAL_PERIOD;
pub(crate) use journal::{Entry, Kept, Pace};
pub(crate) use link::{Link, LinkId, Phase};
pub(crate) use loan::{Loan, Purpose};
pub(crate) use messages::Receive;
pub(crate) use op::{Kind, Motion, Op, OpId, Outgoing, Target, wire_id};
pub(crate) use peer::{Dialing, Peer, PeerId, Plan, Route};
pub(crate) use pool::Block;
pub use stream::StreamChunk;
pub use ticket::ConnectionRequest;
pub(crate) use ticket::{Ticket, Verdict};

use crate::lanes::Local;
use crate::memory::Region;
use crate::stat::WorkerMeter;
use crate::wire::{Frame, Identity};
use crate::{Context, Error};
use matching::{Posted, Unexpected};
use pool::Pool;
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;
use slotmap::SlotMap;
use std::{collections::VecDeque, sync::Arc};

/// The longest payload of one frame, in either direction.
pub(crate) const MAX_FRAGMENT: usize = 4 << 20;
/// The longest user header of an active message.
pub const MAX_ACTIVE_HEADER: usize = 60 << 10;

/// Work that needs an interface, which a plugin's callback may not touch.
pub(crate) enum Chore {
    /// Send the link's greetings, and what it has taken over from a lost link.
    Greet(LinkId),
    /// Disconnect the link.
    Drop(LinkId),
    /// Look again at how to reach the peer.
    Route(PeerId),
    /// Disconnect the peer and fail all that waits for it.
    Bury(PeerId, Error),
    /// A client has sent its whole address.
    Announce(LinkId),
}

/// Counts of what a worker has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Active messages dropped because their id had no handler.
    pub unhandled_messages: u64,
    /// Connections dropped before they proved that they know this worker.
    pub strangers_dropped: u64,
    /// Peers lost other than by an orderly close.
    pub failed_peers: u64,
    /// Bytes held now for data that the program has not yet taken, overhead included.
    pub unexpected_bytes: u64,
}

/// All of a worker but its interfaces.
pub(crate) struct State {
    pub context: Context,
    pub identity: Identity,
    /// The interfaces, in the order of the engine's ports.
    pub locals: Vec<Local>,

    pub links: Slab<Link>,
    pub peers: SlotMap<PeerId, Peer>,
    pub peers_by_worker: FxHashMap<u64, PeerId>,
    /// Servers that this worker has asked by socket address, and that have not yet answered.
    pub peers_by_session: FxHashMap<u64, PeerId>,
    pub endpoints: SlotMap<EndpointId, EndpointState>,
    pub ready_streams: VecDeque<EndpointId>,
    pub strangers: usize,
    /// Counts on from the worker's random id, so that the peer's links have other names.
    pub last_link_name: u64,

    pub ops: SlotMap<OpId, Op>,
    pub loans: Slab<Loan>,
    /// Numbers operations, so that a flush knows which came before it.
    pub last_order: u64,

    pub posted: Posted<Receive>,
    pub unexpected: Unexpected<MessageId>,
    pub arrivals: SlotMap<MessageId, Arrival>,
    /// The alignment that each active-message id wants for its data.
    pub active_ids: FxHashMap<u32, usize>,
    pub pool: Pool,
    pub budget: Budget,
    /// The regions that peers have used lately, to keep the shared registry off the message path.
    pub regions: FxHashMap<u64, Arc<Region>>,

    pub gpus: gpu::Gpus,

    pub events: queue::Queue<Event>,
    /// Peers with something to send.
    pub busy: Vec<PeerId>,
    /// Peers that wait on a clock.
    pub timed: Vec<PeerId>,
    pub chores: VecDeque<Chore>,

    pub counters: Counters,
    pub meter: WorkerMeter,
    /// The peers whose published queues must be looked at again.
    shown_busy: Vec<PeerId>,
    warned: FxHashSet<&'static str>,
}

impl State {
    pub fn new(context: Context, identity: Identity, locals: Vec<Local>) -> Self {
        Self {
            meter: (context.meter()).worker(identity.worker, locals.iter().map(Local::name)),
            shown_busy: Vec::new(),
            budget: Budget::new(context.tuning().unexpected_budget),
            gpus: gpu::Gpus::new(&context),
            last_link_name: identity.worker,
            context,
            identity,
            locals,
            links: Slab::new(),
            peers: SlotMap::default(),
            peers_by_worker: FxHashMap::default(),
            peers_by_session: FxHashMap::default(),
            endpoints: SlotMap::default(),
            ready_streams: VecDeque::new(),
            strangers: 0,
            ops: SlotMap::default(),
            loans: Slab::new(),
            last_order: 0,
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            arrivals: SlotMap::default(),
            active_ids: FxHashMap::default(),
            pool: Pool::default(),
            regions: FxHashMap::default(),
            events: Default::default(),
            busy: Vec::new(),
            timed: Vec::new(),
            chores: VecDeque::new(),
            counters: Counters::default(),
            warned: FxHashSet::default(),
        }
    }

    /// Has the engine look at the peer's queues.
    #[inline]
    pub fn wake(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id)
            && !std::mem::replace(&mut peer.busy, true)
        {
            self.busy.push(id);
        }
    }

    /// Queues a frame with no payload. It overtakes messages, so it never waits for credit.
    pub fn tell(&mut self, id: PeerId, frame: Frame) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.control.push_back(frame);
            self.wake(id);
        }
    }

    /// Logs a warning the first time that its topic comes up.
    #[cold]
    pub fn warn_once(&mut self, topic: &'static str, text: impl std::fmt::Display) {
        if self.warned.insert(topic) {
            polyrail_log::warn!("{text}");
        }
    }
}
