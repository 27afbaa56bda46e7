//! The remote workers, each with its parts.

use super::flush::Flushes;
use super::message::Inbox;
use super::order::Order;
use super::outbox::{Outbox, Queue};
use super::rma::unaided::Pace;
use crate::failover::Recovery;
use crate::flow::{ReceiveCredit, SendCredit};
use crate::hint::{require, unlikely, usually};
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::memory::Block;
use crate::select::Protocols;
use crate::stat::PeerMeter;
use crate::wire::Frame;
use crate::wireup::{Farewell, Life, Route, Ticket};
use slotmap::SlotMap;
use std::ops::{Index, IndexMut};

/// From this size a payload outlasts the opening of flows, so it is cut up before there are any.
const OUTLASTS_FLOWS: usize = 4 << 20;

pub(crate) struct Peer {
    pub(super) outbox: Outbox,
    pub(super) send_credit: SendCredit,
    pub(super) receive_credit: ReceiveCredit,
    /// The table of protocols for its lane.
    pub protocols: Protocols,
    pub route: Route,
    pub life: Life,
    pub recovery: Recovery,
    pub(super) inbox: Inbox,
    pub(super) order: Order,
    pub(super) pace: Pace,
    pub(super) flushes: Flushes,
    pub worker: u64,
    /// Names a meeting by socket address, which shares nothing with any other; else 0.
    pub session: u64,
    /// Tells the listening worker if this one fails to reach the client.
    pub ticket: Option<Ticket>,
    /// A connection has gone with frames that were not known to be delivered.
    pub has_lost_frames: bool,
    /// Whether this side has abandoned bytes that it was writing to a stream.
    pub has_cut_stream: bool,
    pub farewell: Farewell,
    /// Whether more connections by its lane's devices could add bandwidth.
    pub may_have_flows: bool,
    pub meter: PeerMeter,
    is_busy: bool,
}

impl Peer {
    pub fn new(worker: u64, session: u64, route: Route, life: Life, meter: PeerMeter) -> Self {
        Self {
            outbox: Outbox::default(),
            send_credit: SendCredit::default(),
            receive_credit: ReceiveCredit::default(),
            protocols: Protocols::default(),
            route,
            life,
            recovery: Recovery::default(),
            inbox: Inbox::default(),
            order: Order::default(),
            pace: Pace::default(),
            flushes: Flushes::default(),
            worker,
            session,
            ticket: None,
            has_lost_frames: false,
            has_cut_stream: false,
            farewell: Farewell::default(),
            may_have_flows: false,
            meter,
            is_busy: false,
        }
    }

    /// Whether a payload is shared out over the rails.
    #[inline]
    pub(super) fn stripes(&self, length: usize) -> bool {
        if length < self.protocols.striped_from() {
            return false;
        }
        unlikely();
        !self.route.rails().is_empty() || (self.may_have_flows && length >= OUTLASTS_FLOWS)
    }

    /// Holds the program's operations back while the connections are being released.
    pub fn follow_life(&mut self) {
        self.outbox.set_paused(self.life.is_releasing());
    }

    /// Whether a flush or a close waits for a transport to say that it has delivered.
    pub fn polls_delivery(&self) -> bool {
        self.flushes.is_polling()
    }
}

#[derive(Default)]
pub(crate) struct Peers {
    all: SlotMap<PeerId, Peer>,
    /// Those with something to send or to poll for.
    busy: Vec<PeerId>,
    /// The last one that was given work, until the call that did it has seen to that.
    woken: Option<PeerId>,
    /// Those that were used since a flush of the worker last found them idle, and some that are gone.
    unflushed: Vec<PeerId>,
}

impl Peers {
    pub fn insert(&mut self, peer: Peer) -> PeerId {
        self.all.insert(peer)
    }

    pub fn remove(&mut self, id: PeerId) -> Option<Peer> {
        let peer = self.all.remove(id);
        if self.unflushed.len() > 2 * self.all.len() {
            self.unflushed.retain(|&id| self.all.contains_key(id));
        }
        peer
    }

    #[inline(always)]
    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        require!(self.all.contains_key(id));
        Some(&self.all[id])
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        require!(self.all.contains_key(id));
        Some(&mut self.all[id])
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn ids(&self) -> Vec<PeerId> {
        self.all.keys().collect()
    }

    /// A peer and its lane, if a frame may go there now without overtaking anything.
    #[inline(always)]
    pub(super) fn open_lane(&mut self, id: PeerId) -> Option<(&mut Peer, ConnectionId)> {
        require!(self.all.contains_key(id));
        let peer = &mut self.all[id];
        if !peer.outbox.is_open() {
            unlikely();
            list(&mut self.unflushed, id, peer);
            require!(peer.outbox.is_open());
        }
        let lane = usually!(peer.route.lane());
        Some((peer, lane))
    }

    #[inline]
    pub(super) fn mark_unflushed(&mut self, id: PeerId) {
        list(&mut self.unflushed, id, &mut self.all[id]);
    }

    /// The peers that a flush of the worker must look at. It hands back those that it still needs.
    pub(super) fn take_unflushed(&mut self) -> Vec<PeerId> {
        std::mem::take(&mut self.unflushed)
    }

    /// The peers that were used since a flush of the worker found them clean, and some that have gone.
    pub fn unflushed(&self) -> &[PeerId] {
        &self.unflushed
    }

    pub(super) fn restore_unflushed(&mut self, mut kept: Vec<PeerId>) {
        kept.append(&mut self.unflushed);
        self.unflushed = kept;
    }

    /// Has the peer's outbox and flushes looked at.
    #[inline(always)]
    pub fn wake(&mut self, id: PeerId) {
        if let Some(peer) = self.all.get_mut(id) {
            self.woken = Some(id);
            if !std::mem::replace(&mut peer.is_busy, true) {
                self.busy.push(id);
            }
        }
    }

    /// Queues a frame of the engine's own.
    #[inline(always)]
    pub fn tell(&mut self, id: PeerId, frame: Frame) {
        self.tell_with(id, frame, Block::default());
    }

    #[inline(always)]
    pub(super) fn tell_with(&mut self, id: PeerId, frame: Frame, payload: Block) {
        if let Some(peer) = self.all.get_mut(id) {
            peer.outbox.push_reply(frame, payload);
            self.woken = Some(id);
            if !std::mem::replace(&mut peer.is_busy, true) {
                self.busy.push(id);
            }
        }
    }

    #[inline]
    pub(super) fn enqueue(&mut self, id: PeerId, queue: Queue, op: OpId) {
        self.all[id].outbox.push(queue, op);
        self.wake(id);
    }

    #[inline(always)]
    pub(super) fn has_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    #[inline(always)]
    pub fn busy(&self) -> &[PeerId] {
        &self.busy
    }

    #[inline(always)]
    pub(super) fn take_woken(&mut self) -> Option<PeerId> {
        self.woken.take()
    }

    /// Takes the busy peer at that place off the list if it has nothing left to do, and says
    /// whether it did. Another then takes the place.
    #[inline]
    pub(super) fn rest(&mut self, place: usize) -> bool {
        let rests = self.all.get_mut(self.busy[place]).is_none_or(|peer| {
            peer.is_busy = !peer.outbox.settle()
                || peer.flushes.is_polling()
                || peer.order.landing().is_some_and(|it| it.has_work());
            !peer.is_busy
        });
        if rests {
            self.busy.swap_remove(place);
        }
        rests
    }
}

#[inline(always)]
fn list(unflushed: &mut Vec<PeerId>, id: PeerId, peer: &mut Peer) {
    #[cold]
    #[inline(never)]
    fn add(unflushed: &mut Vec<PeerId>, id: PeerId, peer: &mut Peer) {
        peer.outbox.set_flushed(false);
        unflushed.push(id);
    }
    if peer.outbox.is_flushed() {
        add(unflushed, id, peer);
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, id: PeerId) -> &Peer {
        &self.all[id]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.all[id]
    }
}
