//! A worker's connections, as its plugins know them.

use crate::failover::{Ledger, RetransmitQueue};
use crate::hint::{require, usually};
use crate::ids::{ConnectionId, PeerId};
use crate::memory::Block;
use crate::stat::LaneMeter;
use crate::wire::{Control, MAX_FRAGMENT};
use polyrail_loader::driver::ShortCalls;
use slab::Slab;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

/// The longest payload that is offered to a table for short messages. A longer one may be cut up, so
/// that both ends copy at once.
pub(crate) const LONGEST_SHORT: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It takes only [`Control`] frames.
    Handshake,
    Open,
    /// It is about to be disconnected, and what it still delivers is ignored.
    Broken,
}

/// A frame whose payload the plugin is writing in place.
#[derive(Clone, Copy)]
pub(crate) struct Placing {
    /// A [`Control`] frame is not.
    pub is_counted: bool,
    pub wants_ack: bool,
    /// Its header began a message.
    pub opened: bool,
}

pub(crate) struct Connection {
    /// Payloads below this may go by `short_calls`. It is 0 while anything must go first or be kept.
    pub(super) short_below: usize,
    pub(super) short_calls: ShortCalls,
    /// Its interface's index while it may deliver any frame, for one comparison on the way in.
    receives_on: usize,
    pub ledger: Ledger,
    pub meter: LaneMeter,
    /// The progress call after which the program last sent here.
    last_send: u64,
    peer: Option<PeerId>,
    iface: usize,
    /// The interface of the device that it crosses. By socket address, another may hold it.
    pub device: usize,
    stage: Stage,
    max_payload: usize,
    has_short: bool,
    /// What both ends call it.
    pub name: u64,
    placing: Option<Placing>,
    /// Whether the peer has said `Goodbye` here, and if so whether it still reads.
    goodbye: Option<bool>,
    /// Frames about the connection itself, which leave before any other.
    pub(super) backlog: VecDeque<(Control, Block)>,
    pub(super) retransmit: Option<Box<RetransmitQueue>>,
    is_listed: bool,
    /// Whether the worker wants to hear of the next bulk data here.
    pub reports_bulk: bool,
}

impl Connection {
    /// Brings the two fields up to date that stand in for several others.
    pub(super) fn refresh(&mut self) {
        let is_open = self.stage == Stage::Open;
        self.receives_on = match is_open && self.placing.is_none() {
            true => self.iface,
            false => usize::MAX,
        };
        self.short_below = match is_open && self.has_short && self.is_plain() {
            true => self.max_payload.min(LONGEST_SHORT) + 1,
            false => 0,
        };
    }

    /// Whether a frame may simply be handed to the plugin.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.backlog.is_empty() && self.retransmit.is_none()
    }

    #[inline(always)]
    pub fn iface(&self) -> usize {
        self.iface
    }

    #[inline(always)]
    pub fn peer(&self) -> Option<PeerId> {
        self.peer
    }

    #[inline(always)]
    pub fn max_payload(&self) -> usize {
        self.max_payload
    }

    /// Whether a payload of this length may go as a short message now.
    #[inline(always)]
    pub fn takes_short(&self, length: usize) -> bool {
        length < self.short_below
    }

    pub fn set_peer(&mut self, peer: Option<PeerId>) {
        self.peer = peer;
    }

    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    #[inline(always)]
    pub fn is_broken(&self) -> bool {
        self.stage == Stage::Broken
    }

    pub fn open(&mut self) {
        if !self.is_broken() {
            self.stage = Stage::Open;
            self.refresh();
        }
    }

    /// Stops listening to it, and says whether that is news.
    pub fn abandon(&mut self) -> bool {
        let was_broken = std::mem::replace(&mut self.stage, Stage::Broken) == Stage::Broken;
        self.refresh();
        !was_broken
    }

    pub fn placing(&self) -> Option<Placing> {
        self.placing
    }

    pub fn set_placing(&mut self, placing: Option<Placing>) {
        self.placing = placing;
        self.refresh();
    }

    pub fn on_goodbye(&mut self, listening: bool) {
        self.goodbye = Some(listening);
    }

    /// Whether the peer may still send traffic here.
    pub fn may_deliver(&self) -> bool {
        self.is_open() && self.goodbye.is_none()
    }

    /// Whether the peer has stopped reading, so that only its `Goodbye` says what it got.
    pub fn is_unread(&self) -> bool {
        self.goodbye == Some(false)
    }

    /// Whether the peer has said `Goodbye` and still reads.
    pub fn is_half_closed(&self) -> bool {
        self.is_open() && self.goodbye == Some(true)
    }

    /// Whether the program has already sent here since the last of `calls` progress calls.
    #[inline(always)]
    pub fn has_sent(&self, calls: u64) -> bool {
        self.last_send == calls
    }

    /// The same, noting another send.
    #[inline(always)]
    pub fn note_send(&mut self, calls: u64) -> bool {
        std::mem::replace(&mut self.last_send, calls) == calls
    }

    /// Keeps every frame from now on until it is acknowledged.
    pub fn protect(&mut self) {
        self.retransmit = Some(Box::new(RetransmitQueue::new(self.ledger.sent())));
        self.refresh();
    }

    /// Stops that, and gives what it had kept.
    pub fn unprotect(&mut self) -> RetransmitQueue {
        let queue = self.retransmit.take();
        self.refresh();
        *queue.unwrap_or_default()
    }

    #[inline(always)]
    pub fn retransmit(&self) -> Option<&RetransmitQueue> {
        self.retransmit.as_deref()
    }

    pub fn retransmit_mut(&mut self) -> Option<&mut RetransmitQueue> {
        self.retransmit.as_deref_mut()
    }

    /// Whether frames that a program depends on came from a lost connection and have yet to leave.
    #[inline]
    pub fn owes_unsent(&self) -> bool {
        self.retransmit().is_some_and(RetransmitQueue::owes_unsent)
    }

    /// The frames that must leave before any new one.
    pub fn backlog_len(&self) -> usize {
        self.backlog.len() + self.retransmit().map_or(0, RetransmitQueue::unsent)
    }

    pub fn into_retransmit(self) -> Option<RetransmitQueue> {
        self.retransmit.map(|queue| *queue)
    }
}

pub(crate) struct Connections {
    all: Slab<Connection>,
    /// Those that may have a backlog.
    backlogged: Vec<ConnectionId>,
    /// The peers of those that have reported bulk data.
    bulk_receivers: Vec<PeerId>,
    /// Counts on from the worker's random id, so that the peer's connections have other names.
    last_name: u64,
}

impl Connections {
    pub fn new(worker: u64) -> Self {
        Self {
            all: Slab::new(),
            backlogged: Vec::new(),
            bulk_receivers: Vec::new(),
            last_name: worker,
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn add(&mut self, iface: usize, max_payload: usize, meter: LaneMeter) -> ConnectionId {
        self.last_name = self.last_name.wrapping_add(1);
        ConnectionId(self.all.insert(Connection {
            short_below: 0,
            short_calls: ShortCalls::default(),
            receives_on: usize::MAX,
            ledger: Ledger::default(),
            meter,
            last_send: 0,
            peer: None,
            iface,
            device: iface,
            stage: Stage::Handshake,
            max_payload: max_payload.min(MAX_FRAGMENT),
            has_short: false,
            name: self.last_name,
            placing: None,
            goodbye: None,
            backlog: VecDeque::new(),
            retransmit: None,
            is_listed: false,
            reports_bulk: false,
        }) as u32)
    }

    pub fn remove(&mut self, id: ConnectionId) -> Connection {
        let connection = self.all.remove(id.0 as usize);
        if connection.is_listed {
            self.backlogged.retain(|&other| other != id);
        }
        connection
    }

    #[inline(always)]
    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.all.get(id.0 as usize)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.all.get_mut(id.0 as usize)
    }

    /// Counts a frame that an interface delivers, if its connection is open, and gives the peer.
    #[inline(always)]
    pub fn count_traffic(
        &mut self,
        iface: usize,
        id: ConnectionId,
        length: usize,
    ) -> Option<PeerId> {
        let connection = usually!(self.get_mut(id));
        require!(connection.receives_on == iface);
        let peer = usually!(connection.peer);
        connection.meter.count_received(length);
        connection.ledger.count_received();
        Some(peer)
    }

    pub fn on(&self, iface: usize) -> impl Iterator<Item = ConnectionId> {
        let found = self.all.iter().filter(move |(_, it)| it.iface == iface);
        found.map(|(id, _)| ConnectionId(id as u32))
    }

    /// Lets a connection use its interface's table for short messages.
    pub fn set_short_calls(&mut self, id: ConnectionId, calls: Option<ShortCalls>) {
        let connection = &mut self[id];
        connection.has_short = calls.is_some();
        connection.short_calls = calls.unwrap_or_default();
        connection.refresh();
    }

    pub(super) fn forget_short_calls(&mut self, iface: usize) {
        for id in Vec::from_iter(self.on(iface)) {
            self.set_short_calls(id, None);
        }
    }

    #[inline]
    pub(super) fn note_bulk(&mut self, id: ConnectionId) {
        if std::mem::take(&mut self[id].reports_bulk) {
            self.bulk_receivers.extend(self[id].peer);
        }
    }

    pub fn has_sent_bulk(&self) -> bool {
        !self.bulk_receivers.is_empty()
    }

    pub fn take_bulk_receiver(&mut self) -> Option<PeerId> {
        self.bulk_receivers.pop()
    }

    /// Queues a frame about the connection itself.
    pub fn tell(&mut self, id: ConnectionId, frame: Control) {
        self.tell_with(id, frame, Block::default());
    }

    pub fn tell_with(&mut self, id: ConnectionId, frame: Control, payload: Block) {
        let backlog = &mut self[id].backlog;
        // A later count says all that an earlier one did.
        if let Control::Ack { .. } = frame {
            backlog.retain(|queued| !matches!(queued.0, Control::Ack { .. }));
        }
        backlog.push_back((frame, payload));
        self.list(id);
    }

    /// Tells the peer how many frames have come, unless it knows.
    pub fn acknowledge(&mut self, id: ConnectionId) {
        if let Some(received) = self[id].ledger.next_ack() {
            self.tell(id, Control::Ack { received });
        }
    }

    /// Has a connection's backlog sent, to which something was added.
    pub fn list(&mut self, id: ConnectionId) {
        self[id].refresh();
        if !std::mem::replace(&mut self[id].is_listed, true) {
            self.backlogged.push(id);
        }
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.backlogged.is_empty()
    }

    pub fn backlogs(&self) -> usize {
        self.backlogged.len()
    }

    pub fn backlogged(&self, place: usize) -> Option<ConnectionId> {
        self.backlogged.get(place).copied()
    }

    /// Takes the connection at that place off the list. Another takes the place.
    pub fn unlist(&mut self, place: usize) {
        let id = self.backlogged.swap_remove(place);
        self[id].is_listed = false;
    }
}

impl Index<ConnectionId> for Connections {
    type Output = Connection;

    #[inline(always)]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<ConnectionId> for Connections {
    #[inline(always)]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.all[id.0 as usize]
    }
}
