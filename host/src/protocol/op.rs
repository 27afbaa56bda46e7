//! An operation that did not end in the call that started it.

use super::{Block, Completion, EndpointId, Event, MessageId, Outcome, PeerId, State};
use crate::memory::{Atomic, Backing, Buffer, Lease, RemoteKey};
use crate::wire::{Class, Offer};
use crate::{Error, Result};
use slotmap::{Key, KeyData};
use std::sync::Arc;

slotmap::new_key_type! {
    pub(crate) struct OpId;
}

/// An id as frames carry it, which is never 0.
pub(crate) fn wire_id(op: OpId) -> u64 {
    op.data().as_ffi()
}

/// A message to send.
pub(crate) struct Outgoing {
    pub class: Class,
    /// The tag or the active-message id.
    pub key: u64,
    pub channel: u64,
    /// The user header, then the offer.
    pub prefix: Block,
    pub header_length: usize,
    /// Whether the payload waits for the receiver; `None` until it is decided.
    pub waits: Option<bool>,
    /// Whether the envelope has left, and how many of the bytes after it.
    pub sent: Option<usize>,
}

/// A place in a peer's memory.
pub(crate) struct Target {
    pub key: RemoteKey,
    pub address: u64,
}

pub(crate) enum Kind {
    Send(Outgoing),
    StreamSend {
        channel: u64,
    },
    /// A matched receive. `sender_op` is 0 if the payload comes unasked.
    Receive {
        sender_op: u64,
        offer: Option<Offer>,
    },
    StreamReceive {
        at_least: usize,
        unit: usize,
    },
    Put(Target),
    Get(Target),
    Atomic {
        target: Target,
        atomic: Atomic,
        fetch: bool,
    },
    /// The answer to a peer's get, which keeps the region's bytes alive.
    Serve(#[expect(dead_code, reason = "held to be dropped")] Arc<Backing>),
    Fence,
    Flush {
        before: u64,
        remaining: usize,
        writes: Option<u64>,
        parent: Option<OpId>,
        closes: bool,
    },
    FlushAll {
        remaining: usize,
    },
}

/// How the pieces of an operation in the bulk queue move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Motion {
    /// It is not in that queue.
    Still,
    /// As `Data` frames for this operation of the peer's.
    Data(u64),
    /// As `Put` frames that each get an answer.
    PutFrames,
    /// By a device's put or get.
    Device,
}

pub(crate) struct Op {
    pub kind: Kind,
    /// `None` for the engine's own operations, which end in silence.
    pub cookie: Option<u64>,
    pub peer: PeerId,
    pub endpoint: EndpointId,
    /// Before `buffer`, as devices must let go first.
    pub leases: Vec<Lease>,
    pub buffer: Buffer,
    /// The bytes to move.
    pub length: usize,
    /// The bytes handed to plugins.
    pub issued: usize,
    /// The bytes known to be in place.
    pub landed: usize,
    pub motion: Motion,
    pub outcome: Outcome,
    pub error: Option<Error>,
    /// Nothing is left to do but wait for the loans.
    pub finished: bool,
    /// The tokens that plugins hold for it.
    pub loans: usize,
    pub buffer_lost: bool,
    /// Its place among the operations that a flush waits for.
    pub order: Option<u64>,
    /// Whether it counts in its peer's `overtakable`.
    pub overtakable: bool,
    /// A device lost a piece of it with a rail.
    pub redo: bool,
    /// The unexpected message whose bytes it fetches.
    pub fills: Option<MessageId>,
    /// The call that started it is still running, and will report its end.
    pub starting: bool,
}

impl Op {
    pub fn new(kind: Kind, cookie: Option<u64>, peer: PeerId, buffer: Buffer) -> Self {
        let length = buffer.len();
        let outcome = Outcome {
            length: if matches!(kind, Kind::Get(_)) {
                length
            } else {
                0
            },
            value: 0,
        };
        Self {
            kind,
            cookie,
            peer,
            endpoint: EndpointId::null(),
            leases: Vec::new(),
            length,
            buffer,
            issued: 0,
            landed: 0,
            motion: Motion::Still,
            outcome,
            error: None,
            finished: false,
            loans: 0,
            buffer_lost: false,
            order: None,
            overtakable: false,
            redo: false,
            fills: None,
            starting: false,
        }
    }
}

impl State {
    /// The unfinished operation that a peer names, if it is one that the peer has a part in.
    pub fn op_named_by(&self, peer: PeerId, wire: u64) -> Option<OpId> {
        let id = KeyData::from_ffi(wire).into();
        self.ops
            .get(id)
            .filter(|op| op.peer == peer && !op.finished)
            .map(|_| id)
    }

    /// Decides how an operation ends. It is reported once plugins have handed back its buffer.
    pub fn finish(&mut self, id: OpId, result: Result<()>) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        if let Err(error) = result
            && (!op.finished || op.error.is_none())
        {
            op.error = Some(error);
        }
        op.finished = true;
        self.settle(id);
    }

    /// Reports an operation if it has ended.
    pub fn settle(&mut self, id: OpId) {
        if self.ops.get(id).is_some_and(|op| !op.starting)
            && let Some(completion) = self.retire(id)
        {
            self.events.push_back(Event::Completed(completion));
        }
    }

    /// Removes an operation that has ended, and gives what to tell the program.
    pub fn retire(&mut self, id: OpId) -> Option<Completion> {
        let op = self.ops.get(id).filter(|op| op.finished && op.loans == 0)?;
        if op.buffer.staged().is_some() && !self.copies_have_ended(id) {
            return None;
        }
        let mut op = self.ops.remove(id)?;
        if op.overtakable
            && let Some(peer) = self.peers.get_mut(op.peer)
        {
            peer.overtakable -= 1;
            if let Kind::Get(_) = op.kind
                && let Some(place) = peer.gets.iter().position(|&get| get == id)
            {
                peer.gets.remove(place);
            }
        }
        if let Some(order) = op.order {
            self.untrack(op.peer, order);
        }
        let completion = op.cookie.map(|cookie| Completion {
            cookie,
            outcome: op.outcome,
            error: op.error.clone(),
            buffer_lost: op.buffer_lost,
        });
        if let Some(message) = op.fills {
            if op.buffer_lost {
                self.leak_arrival(message);
            }
            self.arrivals[message].error = op.error.take();
            self.arrival_is_whole(message);
        }
        match op.kind {
            _ if op.buffer_lost => std::mem::forget(op),
            Kind::Send(outgoing) => self.pool.give(outgoing.prefix),
            Kind::Flush {
                parent: Some(parent),
                ..
            } => self.part_of_flush_ended(parent, op.error.take()),
            Kind::Flush { closes: true, .. } => self.close_now(op.endpoint),
            _ => {}
        }
        completion
    }

    /// Puts an operation in the queue that every rail takes from.
    pub fn start_bulk(&mut self, id: OpId, motion: Motion) {
        let op = &mut self.ops[id];
        op.motion = motion;
        let peer = op.peer;
        self.peers[peer].bulk.push_back(id);
        self.consider_redial(peer);
        self.wake(peer);
    }
}
