//! A remote worker, and all that is queued for it.

use super::credit::Credit;
use super::failover::Severed;
use super::link::Assembly;
use super::{EndpointId, LinkId, OpId, State, Ticket};
use crate::lanes::{Protocols, Selection};
use crate::stat::PeerMeter;
use crate::wire::Frame;
use crate::{Address, Error};
use rustc_hash::FxHashMap;
use std::{collections::VecDeque, time::Instant};

slotmap::new_key_type! {
    pub(crate) struct PeerId;
}

/// The ways to a peer whose address is known.
pub(crate) struct Plan {
    pub address: Address,
    pub selection: Selection,
    /// Candidates that were tried in vain, with the cause.
    pub failures: Vec<(usize, String)>,
}

impl Plan {
    pub fn note_failure(&mut self, candidate: usize, cause: String) {
        self.failures.retain(|failure| failure.0 != candidate);
        self.failures.push((candidate, cause));
    }
}

/// The search for a lane.
#[derive(Clone, Copy)]
pub(crate) struct Dialing {
    /// The first candidate not yet tried.
    pub next: usize,
    pub last_dial: Instant,
    /// Each peer gets one second try, for a connection that it dropped as a silent stranger.
    pub retried: bool,
}

pub(crate) enum Route {
    /// Nothing has needed a lane yet.
    Idle,
    Dialing(Dialing),
    Ready,
    /// A link has ended. The others are read until they end or fall silent.
    Dying {
        error: Error,
        quiet_since: Instant,
    },
}

/// Counts puts and atomics that are sent as messages and get no answer of their own.
#[derive(Clone, Copy, Default)]
pub(crate) struct Writes {
    pub sent: u64,
    /// The count in the last `Sync`.
    pub asked: u64,
    pub applied: u64,
    /// The count at the last fence.
    pub fenced: u64,
}

pub(crate) struct Peer {
    pub worker: u64,
    /// Names a connection made by socket address, which shares nothing with any other; else 0.
    pub session: u64,
    pub plan: Option<Box<Plan>>,
    pub route: Route,
    pub links: Vec<LinkId>,
    /// The link that carries messages, once it is chosen.
    pub lane: Option<LinkId>,
    /// More links for bulk data.
    pub rails: Vec<LinkId>,
    /// Whose turn it is to take a piece.
    pub next_rail: usize,
    pub pairing: crate::device::Pairing,
    pub protocols: Protocols,
    pub said_goodbye: bool,
    /// Tells the listening worker if this one fails to reach the client.
    pub ticket: Option<Ticket>,

    /// Whether its links keep journals.
    pub protected: bool,
    pub severed: Vec<Severed>,
    /// A message that a lost link was in the middle of.
    pub interrupted: Option<Assembly>,
    /// When to dial lost rails again, and how many lanes there were before.
    pub redial: Option<Instant>,
    pub most_carriers: usize,

    /// Whether it is in the worker's list of peers with something to send.
    pub busy: bool,
    pub control: VecDeque<Frame>,
    /// Messages and one-sided operations, which start in this order.
    pub ordered: VecDeque<OpId>,
    /// Stream sends, kept apart since they alone must wait when credit runs out.
    pub streams: VecDeque<OpId>,
    /// Operations whose pieces any rail may take.
    pub bulk: VecDeque<OpId>,
    pub credit: Credit,

    /// Operations that a flush would wait for.
    pub unfinished: usize,
    /// One-sided operations that have started and that later ones could overtake.
    pub overtakable: usize,
    /// The gets among them, oldest first.
    pub gets: VecDeque<OpId>,
    pub writes: Writes,
    pub flushes: Vec<OpId>,
    /// Why the peer refused a write that had already been reported complete.
    pub refusal: Option<Error>,

    /// The nth endpoint from here to the peer pairs with its nth endpoint back.
    pub channels: FxHashMap<u64, EndpointId>,
    pub next_channel: u64,

    pub meter: PeerMeter,
    /// Whether it is in the worker's `shown_busy`.
    pub shown_busy: bool,
}

impl Peer {
    /// Whether a payload is shared out over the rails.
    #[inline]
    pub fn stripes(&self, length: usize) -> bool {
        !self.rails.is_empty() && length >= self.protocols.striped_from()
    }

    /// Whether a one-sided operation may bypass the queues.
    #[inline]
    pub fn is_unfenced(&self) -> bool {
        self.ordered.is_empty() && self.gets.is_empty() && self.writes.applied >= self.writes.fenced
    }
}

impl State {
    pub fn add_peer(&mut self, worker: u64, session: u64) -> PeerId {
        self.peers.insert(Peer {
            worker,
            session,
            plan: None,
            route: Route::Idle,
            links: Vec::new(),
            lane: None,
            rails: Vec::new(),
            next_rail: 0,
            protocols: Protocols::default(),
            said_goodbye: false,
            ticket: None,
            pairing: Default::default(),
            protected: false,
            severed: Vec::new(),
            interrupted: None,
            redial: None,
            most_carriers: 0,
            busy: false,
            control: VecDeque::new(),
            ordered: VecDeque::new(),
            streams: VecDeque::new(),
            bulk: VecDeque::new(),
            credit: Credit::default(),
            unfinished: 0,
            overtakable: 0,
            gets: VecDeque::new(),
            writes: Writes::default(),
            flushes: Vec::new(),
            refusal: None,
            channels: FxHashMap::default(),
            next_channel: 0,
            meter: self.meter.peer(worker),
            shown_busy: false,
        })
    }

    /// The one record that all endpoints made from a worker's address share.
    pub fn peer_for_worker(&mut self, worker: u64) -> PeerId {
        if let Some(&peer) = self.peers_by_worker.get(&worker) {
            return peer;
        }
        let peer = self.add_peer(worker, 0);
        self.peers_by_worker.insert(worker, peer);
        peer
    }

    /// Has the engine look at the peer as time passes.
    pub fn watch(&mut self, peer: PeerId) {
        if !self.timed.contains(&peer) {
            self.timed.push(peer);
        }
    }
}
