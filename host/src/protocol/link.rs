//! One connection of one interface.

use super::journal::Journal;
use super::{Chore, MessageId, OpId, PeerId, State, Ticket};
use crate::stat::LaneMeter;
use crate::wire::Frame;
use polyrail_loader::abi::ListenerId;
use std::{collections::VecDeque, time::Instant};

/// An index into the worker's links, and also the plugin's connection id.
pub(crate) type LinkId = usize;

/// How far a link's handshake has come.
#[repr(u8)]
pub(crate) enum Phase {
    /// Accepted, and not yet proven to know this worker.
    Stranger {
        since: Instant,
        listener: ListenerId,
        address: Vec<u8>,
    },
    /// Accepted and proven, but its dialler may still prefer another.
    Greeted { told_to_wait: bool },
    /// Dialled by worker address, for one of the plan's candidates.
    Dialed {
        since: Instant,
        candidate: usize,
        rail: bool,
        welcomed: Option<Instant>,
        told_to_wait: bool,
    },
    /// A client's request, whole and waiting for the program's answer.
    Requested {
        client_id: u64,
        session: u64,
        listener: ListenerId,
        address: Vec<u8>,
        ticket: Option<Ticket>,
    },
    /// Made by socket address. It carries traffic only if the server finds nothing better.
    Spare { since: Instant },
    /// It may carry traffic.
    Open { rail: bool },
    /// It is about to be disconnected, and what it still delivers is ignored.
    Broken,
}

/// Where the bytes after an envelope go.
#[derive(Clone, Copy)]
pub(crate) enum Filling {
    Receive(OpId),
    Arrival(MessageId),
}

/// A message that has begun to arrive.
#[derive(Clone, Copy)]
pub(crate) struct Assembly {
    pub target: Filling,
    pub filled: usize,
    pub total: usize,
}

/// A frame whose payload a plugin is writing in place.
#[derive(Clone, Copy)]
pub(crate) struct Placing {
    pub counts: bool,
    pub confirm: bool,
    /// Its header began a message.
    pub opened: bool,
}

pub(crate) struct Link {
    /// What both ends call it.
    pub name: u64,
    pub port: usize,
    pub peer: Option<PeerId>,
    pub phase: Phase,
    /// The index of the peer's device in its context.
    pub remote_resource: Option<u16>,
    pub max_payload: usize,
    /// Handshake frames, which leave before anything else.
    pub greetings: VecDeque<(Frame, Vec<u8>)>,
    pub assembly: Option<Assembly>,
    /// The progress call after which the program last sent here.
    pub last_send: u64,
    /// The tokens that the plugin holds.
    pub loans: usize,
    /// Whether a frame has come since this was last cleared.
    pub heard: bool,
    /// The system has forbidden its get.
    pub get_denied: bool,
    /// The frames each way, handshakes aside.
    pub sent: u64,
    pub received: u64,
    pub placing: Option<Placing>,
    /// Whether it has a journal, or had one until it was lost.
    pub protected: bool,
    pub journal: Option<Box<Journal>>,
    pub meter: LaneMeter,
}

impl Link {
    /// Says whether the program has already sent here since the last progress. Its first send
    /// leaves at once, so that it travels while the program computes; later ones may wait.
    #[inline(always)]
    pub fn note_send(&mut self, epoch: u64) -> bool {
        std::mem::replace(&mut self.last_send, epoch) == epoch
    }

    /// The frames that must leave before any new one.
    pub fn backlog(&self) -> usize {
        self.greetings.len() + self.journal.as_ref().map_or(0, |journal| journal.unsent())
    }
}

impl State {
    pub fn add_link(&mut self, port: usize, peer: Option<PeerId>, phase: Phase) -> LinkId {
        self.last_link_name = self.last_link_name.wrapping_add(1);
        let id = self.links.insert(Link {
            name: self.last_link_name,
            sent: 0,
            received: 0,
            placing: None,
            protected: false,
            journal: None,
            port,
            peer: None,
            phase,
            remote_resource: None,
            max_payload: self.locals[port]
                .device
                .max_payload
                .min(super::MAX_FRAGMENT),
            greetings: VecDeque::new(),
            assembly: None,
            last_send: 0,
            loans: 0,
            heard: false,
            get_denied: false,
            meter: self.meter.lane(port),
        });
        match peer {
            Some(peer) => self.attach_link(id, peer),
            None => self.strangers += 1,
        }
        id
    }

    /// Gives a stranger to a peer.
    pub fn adopt_link(&mut self, link: LinkId, peer: PeerId) {
        self.strangers -= 1;
        self.attach_link(link, peer);
    }

    fn attach_link(&mut self, link: LinkId, peer: PeerId) {
        self.links[link].peer = Some(peer);
        self.peers[peer].links.push(link);
        self.publish_peer(peer);
    }

    /// Forgets a link that no plugin knows any more.
    pub fn remove_link(&mut self, id: LinkId) -> Link {
        if let Some(peer) = self.links[id].peer {
            self.sever(id, peer, "");
        }
        let link = self.links.remove(id);
        self.meter.retire(link.port, &link.meter);
        match link.peer {
            Some(peer) => {
                let peer = &mut self.peers[peer];
                peer.links.retain(|&other| other != id);
                peer.rails.retain(|&other| other != id);
                peer.lane = peer.lane.filter(|&lane| lane != id);
            }
            None => self.strangers -= 1,
        }
        // The id may be used again before these come up.
        self.chores.retain(|chore| !matches!(chore, Chore::Greet(link) | Chore::Drop(link) | Chore::Announce(link) if *link == id));
        link
    }

    /// The candidate that joins the same two devices as a link.
    pub fn candidate_of(&self, peer: PeerId, link: LinkId) -> Option<usize> {
        let (plan, link) = (self.peers[peer].plan.as_ref()?, &self.links[link]);
        plan.selection.candidates.iter().position(|candidate| {
            candidate.local == link.port
                && Some(plan.address.entries()[candidate.remote].resource) == link.remote_resource
        })
    }

    pub fn greet(&mut self, link: LinkId, frame: Frame, payload: Vec<u8>) {
        let greetings = &mut self.links[link].greetings;
        if greetings.is_empty() {
            self.chores.push_back(Chore::Greet(link));
        }
        greetings.push_back((frame, payload));
    }
}
