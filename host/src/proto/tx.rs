//! The context of a step that sends. Every frame that costs credit leaves through here, which
//! debits the credit, and has the operation wait for a token that the plugin kept.

use super::op::{Owner, State};
use super::outbox::Queue;
use super::{Peer, Peers, Rx, Step, pending};
use crate::event::{Operation, Started, Waiting};
use crate::hint::{require, usually};
use crate::ids::{ConnectionId, EndpointId, OpId, PeerId};
use crate::iface::{Batching, Ifaces, Purpose, Sent, Unrecorded, Wire};
use crate::memory::{Block, Buffer, Parts, Span, Use};
use crate::wire::Frame;
use polyrail_plugin_api::copy;

pub(crate) struct Tx<'a> {
    pub rx: &'a mut Rx,
    pub ifaces: &'a mut Ifaces,
}

/// An operation that may end with one frame, in its call.
pub(super) struct Shot<F: FnOnce(&mut Peer) -> bool> {
    peer: PeerId,
    frame: Frame,
    cost: u64,
    allowed: F,
}

impl<F: FnOnce(&mut Peer) -> bool> Shot<F> {
    /// It takes `cost` in credit, and goes only if its protocol says that it is `allowed`.
    #[inline(always)]
    pub fn new(peer: PeerId, frame: Frame, cost: u64, allowed: F) -> Self {
        Self {
            peer,
            frame,
            cost,
            allowed,
        }
    }
}

/// As [`Tx::wire`], for a step that borrows other parts meanwhile.
macro_rules! wire {
    ($tx:ident) => {
        $crate::iface::Wire {
            ifaces: &mut *$tx.ifaces,
            connections: &mut $tx.rx.connections,
            in_flight: &mut $tx.rx.in_flight,
            pool: &mut $tx.rx.pool,
        }
    };
}
pub(super) use wire;

#[inline(always)]
fn inject<'a>(
    peers: &'a mut Peers,
    mut wire: Wire,
    shot: Shot<impl FnOnce(&mut Peer) -> bool>,
    payload: Span,
) -> Option<&'a mut Peer> {
    let (peer, lane) = peers.open_lane(shot.peer)?;
    require!(peer.send_credit.covers(shot.cost));
    require!((shot.allowed)(peer));
    require!(wire.send_short(lane, shot.frame, payload));
    peer.send_credit.spend(shot.cost);
    Some(peer)
}

impl Tx<'_> {
    #[inline(always)]
    pub fn wire(&mut self) -> Wire<'_> {
        wire!(self)
    }

    /// Completes a shot as a short message, or does nothing and gives `None`.
    #[inline(always)]
    pub(super) fn inject(
        &mut self,
        shot: Shot<impl FnOnce(&mut Peer) -> bool>,
        payload: Span,
    ) -> Option<&mut Peer> {
        inject(&mut self.rx.peers, wire!(self), shot, payload)
    }

    /// Sends a request as a short message, and makes the pristine record that waits for its answer,
    /// which the shot names. With `access`, it is a one-sided operation at an address.
    #[inline(always)]
    pub(super) fn ask<F: FnOnce(&mut Peer) -> bool>(
        &mut self,
        shot: impl FnOnce(u64) -> Shot<F>,
        payload: Span,
        owner: Owner,
        access: Option<(Use, u64)>,
        record: impl FnOnce() -> (State, Buffer),
    ) -> Option<Started> {
        let vacancy = self.rx.ops.vacancy()?;
        let shot = shot(vacancy.id.to_wire());
        let peer = inject(&mut self.rx.peers, wire!(self), shot, payload)?;
        let (state, buffer) = record();
        let (id, op) = vacancy.fill(owner, state, buffer);
        if let Some((access, address)) = access {
            let length = op.transfer.length;
            (op.segment, op.overtakable) = (Some(peer.flushes.track()), Some(access));
            op.outcome.length = length;
            (peer.order).on_start(id, access, address..address.saturating_add(length as u64));
        }
        Some(Started::pending(id))
    }

    /// A header and the bytes of a host buffer as one run, if they are short enough to be copied.
    #[inline(always)]
    pub(super) fn join(&mut self, peer: PeerId, header: &[u8], buffer: &Buffer) -> Option<Span> {
        if header.is_empty() && buffer.is_bare() {
            return buffer.contiguous();
        }
        let length = header.len().saturating_add(buffer.len());
        require!(self.rx.may_be_short(peer, length));
        let joined = usually!(self.rx.scratch.get_mut(..length));
        let (front, back) = joined.split_at_mut(header.len());
        copy::slice(front, header);
        buffer.read(back);
        Some(Span::new(joined.as_mut_ptr(), joined.len()))
    }

    /// Sends a shot of any size that fits a frame, with no record. `None` if it must be queued.
    #[inline(always)]
    pub(super) fn attempt(
        &mut self,
        shot: Shot<impl FnOnce(&mut Peer) -> bool>,
        (header, buffer): (&[u8], &Buffer),
        (endpoint, cookie): (EndpointId, u64),
    ) -> Option<Started> {
        let (peer, lane) = self.rx.peers.open_lane(shot.peer)?;
        let (connection, calls) = (&mut self.rx.connections[lane], self.ifaces.schedule.calls());
        // A lone payload goes in pieces where both ends then copy at once.
        let is_lone = buffer.len() > peer.protocols.overlap_piece && !connection.has_sent(calls);
        let may_go = peer.send_credit.covers(shot.cost) && (shot.allowed)(peer);
        if !may_go || is_lone || header.len() + buffer.len() > connection.max_payload() {
            return None;
        }
        // A header is the caller's only during the call, and the plugin may keep it for longer.
        let mut header = match header {
            [] => Block::default(),
            _ => self.rx.pool.copy(&[header]).ok()?,
        };
        let Some(parts) = buffer.as_parts_after(&header) else {
            self.rx.pool.give(header);
            return None;
        };
        // The first send after a progress call leaves at once, so that it travels while the program
        // computes. Later ones may wait for company.
        let batching = Batching::from(connection.note_send(calls));
        let unrecorded = || {
            let segment = peer.flushes.track();
            self.rx.ops.add_unrecorded(endpoint);
            let send = Unrecorded {
                cookie,
                endpoint,
                segment,
            };
            Purpose::Unrecorded(send, std::mem::take(&mut header))
        };
        let sent = wire!(self).send(lane, shot.frame, &parts, batching, unrecorded);
        self.rx.pool.give(header);
        let started = match sent {
            Sent::Done => Started::done(cookie),
            Sent::Pending(_) => Started::Pending(Operation(Waiting::Unrecorded)),
            Sent::Blocked => return None,
        };
        peer.send_credit.spend(shot.cost);
        Some(started)
    }

    /// Makes the record of one of the program's operations, which flushes then wait for.
    #[inline(always)]
    pub(super) fn record(&mut self, owner: Owner, state: State, buffer: Buffer) -> OpId {
        let segment = self.rx.peers[owner.peer].flushes.track();
        let (id, op) = self.rx.ops.insert(owner, state, buffer);
        op.segment = Some(segment);
        id
    }

    /// Takes a new operation as far as it goes, and queues what is left of it.
    pub(super) fn submit(&mut self, peer: PeerId, id: OpId) -> Started {
        let started = self.rx.ops.starting(id);
        if let Some((_, lane)) = self.rx.peers.open_lane(peer) {
            let calls = self.ifaces.schedule.calls();
            let batching = Batching::from(self.rx.connections[lane].note_send(calls));
            loop {
                match pending::step(self, lane, id, batching) {
                    Step::Left => return started,
                    Step::Advanced => {}
                    Step::Blocked => break,
                }
            }
        }
        self.rx.peers.enqueue(peer, Queue::Ordered, id);
        started
    }

    /// Sends a frame with bytes of an operation, for which `cost` is covered; `false` if there was
    /// no room.
    #[inline]
    pub(super) fn post(
        &mut self,
        connection: ConnectionId,
        id: OpId,
        (frame, parts): (Frame, &Parts),
        batching: Batching,
        cost: u64,
    ) -> bool {
        let sent = wire!(self).send(connection, frame, parts, batching, || Purpose::Piece(id));
        if sent != Sent::Blocked && cost > 0 {
            self.rx.peers[self.rx.ops[id].peer].send_credit.spend(cost);
        }
        self.hold_if_pending(id, sent)
    }

    /// The same for bulk data, which stays in the operation's buffer until it is acknowledged.
    pub(super) fn post_lent(
        &mut self,
        connection: ConnectionId,
        id: OpId,
        frame: Frame,
        parts: &Parts,
    ) -> bool {
        let sent = wire!(self).send_lent(connection, frame, parts, id);
        if sent != Sent::Blocked {
            self.rx.ops[id].hold();
        }
        self.hold_if_pending(id, sent)
    }

    /// Sends a frame that no operation waits for, or gives its payload back.
    #[inline]
    pub(super) fn post_own(
        &mut self,
        connection: ConnectionId,
        frame: Frame,
        payload: Block,
        batching: Batching,
    ) -> Result<(), Block> {
        self.post_block(connection, (frame, payload), batching, Purpose::Frame)
            .map(drop)
    }

    /// The same with bytes that were packed for an operation, which waits until they have left.
    pub(super) fn post_packed(
        &mut self,
        connection: ConnectionId,
        id: OpId,
        frame: Frame,
        payload: Block,
    ) -> Result<(), Block> {
        let sent = self.post_block(connection, (frame, payload), Batching::Now, |it| {
            Purpose::Packed(id, it)
        });
        sent.map(|sent| _ = self.hold_if_pending(id, sent))
    }

    #[inline(always)]
    fn post_block(
        &mut self,
        connection: ConnectionId,
        (frame, mut payload): (Frame, Block),
        batching: Batching,
        purpose: impl FnOnce(Block) -> Purpose,
    ) -> Result<Sent, Block> {
        let parts = Parts::of(&payload);
        match wire!(self).send(connection, frame, &parts, batching, || {
            purpose(std::mem::take(&mut payload))
        }) {
            Sent::Blocked => Err(payload),
            sent => {
                self.rx.pool.give(payload);
                Ok(sent)
            }
        }
    }

    /// Has a device move `length` bytes of an operation, from `offset`. `None` if the operation has
    /// no lease or no key for that device.
    pub(super) fn transfer(
        &mut self,
        connection: ConnectionId,
        id: OpId,
        (offset, length): (usize, usize),
        is_put: bool,
    ) -> Option<polyrail_loader::driver::Result<Sent>> {
        let (op, here) = (&self.rx.ops[id], self.rx.local_of(connection).resource);
        let there = self.rx.peers[op.peer].route.remote_resource(connection)?;
        let lease = op.leases.iter().find(|lease| lease.resource == here)?;
        let (address, key) = op.transfer.remote_side(there)?;
        let (span, address) = (
            op.buffer.own_span(offset, length)?,
            address.wrapping_add(offset as u64),
        );
        let sent = wire!(self).transfer(connection, (id, span, lease), (address, key), is_put);
        Some(sent.inspect(|&sent| _ = self.hold_if_pending(id, sent)))
    }

    /// Says whether anything was sent.
    #[inline(always)]
    pub(super) fn hold_if_pending(&mut self, id: OpId, sent: Sent) -> bool {
        if let Sent::Pending(token) = sent {
            self.rx.lend(id, token);
        }
        sent != Sent::Blocked
    }
}
