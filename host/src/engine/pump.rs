//! Emptying each peer's queues into its lane.

use super::Engine;
use crate::memory::{Buffer, Parts};
use crate::protocol::{
    Completion, EndpointId, Kind, LinkId, Op, OpId, Operation, Outcome, Outgoing, PeerId, Purpose,
    Route, Started, Waiting, cost, wire_id,
};
use crate::wire::{Class, Frame};
use polyrail_loader::abi::Bytes;
use polyrail_loader::driver::Posted;

/// The longest piece of a stream, which a peer's reserve of credit always covers.
const STREAM_PIECE: usize = 64 << 10;

/// What became of the operation at the head of a queue.
#[derive(PartialEq, Eq)]
pub(super) enum Step {
    /// It has left the queue.
    Left,
    /// Part of it was sent.
    Advanced,
    Blocked,
}

impl Engine {
    /// Does the chores and sends what is queued; says whether anything moved.
    #[inline(never)]
    pub(super) fn work(&mut self) -> bool {
        let mut moved =
            self.state.gpus.is_copying() && self.state.poll_copies() | self.send_grants();
        moved |= self.do_chores();
        let mut place = 0;
        while let Some(&id) = self.state.busy.get(place) {
            moved |= self.pump(id, false);
            if self.is_drained(id) {
                self.state.busy.swap_remove(place);
            } else {
                place += 1;
            }
        }
        // Sending can finish a close or start a search, whose chores must not wait for another call.
        moved | (!self.state.chores.is_empty() && self.do_chores())
    }

    fn is_drained(&mut self, id: PeerId) -> bool {
        self.state.peers.get_mut(id).is_none_or(|peer| {
            peer.busy = !(peer.control.is_empty()
                && peer.ordered.is_empty()
                && peer.streams.is_empty()
                && peer.bulk.is_empty());
            !peer.busy
        })
    }

    /// Sends one frame ahead of any operation, if the lane is open and nothing is queued.
    /// `credit` is what the frame costs.
    #[inline(always)]
    pub(super) fn send_quickly(
        &mut self,
        id: PeerId,
        frame: Frame,
        buffer: &Buffer,
        credit: u64,
        cookie: u64,
    ) -> Option<Started> {
        let peer = &self.state.peers[id];
        let lane = (peer.lane).filter(|_| !peer.busy && peer.credit.available >= credit)?;
        let link = &mut self.state.links[lane];
        let span = (buffer.contiguous()).filter(|span| span.length <= link.max_payload)?;
        if span.length > peer.protocols.overlap_piece && link.last_send != self.schedule.epoch {
            return None;
        }
        let may_batch = link.note_send(self.schedule.epoch);
        let mut parts = Parts::new();
        parts.push(Bytes {
            data: span.data,
            length: span.length,
        });
        let started = match self.transmit(lane, frame, &parts, may_batch) {
            Posted::Done => Started::Ended(Completion::new(cookie, Outcome::default(), None)),
            Posted::Pending => Started::Pending(self.await_quick(id, lane, cookie)),
            Posted::WouldBlock => return None,
        };
        self.state.peers[id].credit.available -= credit;
        Some(started)
    }

    /// Records a frame that has no operation, and whose token the plugin kept.
    fn await_quick(&mut self, id: PeerId, lane: LinkId, cookie: u64) -> Operation {
        let order = self.state.track(id);
        self.state.lend(lane, Purpose::Quick { cookie, order });
        Operation::SENT
    }

    /// Queues one of the program's operations, and sends what can be sent.
    pub(super) fn submit(
        &mut self,
        endpoint: EndpointId,
        kind: Kind,
        buffer: Buffer,
        cookie: u64,
    ) -> Started {
        let peer = match self.state.peer_of(endpoint) {
            Ok(peer) => peer,
            Err(error) => return Started::failed(error).with_cookie(cookie),
        };
        let is_stream = matches!(kind, Kind::StreamSend { .. });
        let order = Some(self.state.track(peer));
        let id = self.state.ops.insert(Op {
            endpoint,
            order,
            starting: true,
            ..Op::new(kind, Some(cookie), peer, buffer)
        });
        let record = &mut self.state.peers[peer];
        if is_stream {
            &mut record.streams
        } else {
            &mut record.ordered
        }
        .push_back(id);
        let (lane, epoch) = (record.lane, self.schedule.epoch);
        let may_batch = lane.is_some_and(|lane| self.state.links[lane].note_send(epoch));
        self.state.wake(peer);
        self.push(peer, may_batch);
        self.conclude(id)
    }

    /// Sends what a call has just queued for one peer.
    pub(super) fn push(&mut self, peer: PeerId, may_batch: bool) {
        self.pump(peer, may_batch);
        if !self.state.chores.is_empty() {
            self.do_chores();
            self.pump(peer, may_batch);
        }
        if self.state.busy.last() == Some(&peer) && self.is_drained(peer) {
            self.state.busy.pop();
        }
    }

    /// Reports on an operation at the end of the call that started it.
    pub(super) fn conclude(&mut self, id: OpId) -> Started {
        self.state.ops[id].starting = false;
        self.state
            .retire(id)
            .map_or(Started::Pending(Operation(Waiting::Op(id))), Started::Ended)
    }

    fn pump(&mut self, id: PeerId, may_batch: bool) -> bool {
        let Some(peer) = self.state.peers.get(id).filter(|peer| peer.busy) else {
            return false;
        };
        if matches!(peer.route, Route::Idle) {
            self.route(id);
        }
        let Some(lane) = self.state.peers.get(id).and_then(|peer| peer.lane) else {
            return false;
        };
        let mut moved = self.pump_control(id, lane);
        if self.state.peers[id].control.is_empty() {
            moved |= self.pump_queue(id, lane, may_batch, false);
            moved |= self.pump_queue(id, lane, may_batch, true);
        }
        if !self.state.peers[id].bulk.is_empty() {
            moved |= self.pump_bulk(id);
        }
        moved | self.pump_control(id, lane)
    }

    pub(super) fn pump_control(&mut self, id: PeerId, lane: LinkId) -> bool {
        let mut moved = false;
        while let Some(&frame) = self.state.peers[id].control.front() {
            let more = self.state.peers[id].control.len() > 1;
            if !self.post(lane, frame, &Parts::new(), more, Purpose::Nothing) {
                break;
            }
            self.state.peers[id].control.pop_front();
            moved = true;
        }
        moved
    }

    fn pump_queue(&mut self, id: PeerId, lane: LinkId, may_batch: bool, streams: bool) -> bool {
        let mut moved = false;
        loop {
            let peer = &self.state.peers[id];
            let queue = if streams {
                &peer.streams
            } else {
                &peer.ordered
            };
            let Some(&op) = queue.front() else {
                return moved;
            };
            let may_batch = may_batch || queue.len() > 1;
            let step = match self
                .state
                .ops
                .get(op)
                .filter(|op| !op.finished)
                .map(|op| &op.kind)
            {
                Some(Kind::Send(_)) => self.step_message(lane, op, may_batch),
                Some(&Kind::StreamSend { channel }) => {
                    self.step_stream(lane, op, channel, may_batch)
                }
                Some(_) => self.step_one_sided(lane, op, may_batch),
                None => Step::Left,
            };
            match step {
                Step::Blocked => return moved,
                Step::Advanced => {}
                Step::Left => {
                    let peer = &mut self.state.peers[id];
                    if streams {
                        &mut peer.streams
                    } else {
                        &mut peer.ordered
                    }
                    .pop_front();
                }
            }
            moved = true;
        }
    }

    /// Decides whether a message's payload waits for its receiver; `None` while that depends on credit.
    fn decide(&mut self, id: OpId) -> Option<bool> {
        let op = &self.state.ops[id];
        let Kind::Send(outgoing) = &op.kind else {
            return None;
        };
        let (peer, length, inline) = (op.peer, op.length, outgoing.header_length + op.length);
        let waits = match outgoing.waits {
            Some(true) => true,
            None if length >= self.state.rendezvous_from(id) => true,
            _ => !self.state.has_credit(peer, cost(inline))?,
        };
        let offer = if waits && self.state.ops[id].leases.is_empty() {
            self.state.make_offer(id)
        } else {
            Vec::new()
        };
        if let Kind::Send(outgoing) = &mut self.state.ops[id].kind {
            outgoing.waits = Some(waits);
            if !offer.is_empty() {
                let prefix = self
                    .state
                    .pool
                    .copy(&[&outgoing.prefix[..outgoing.header_length], &offer]);
                self.state
                    .pool
                    .give(std::mem::replace(&mut outgoing.prefix, prefix));
            }
        }
        Some(waits)
    }

    /// Sends the next frame of a message: its envelope, then its prefix and eager payload.
    fn step_message(&mut self, lane: LinkId, id: OpId, may_batch: bool) -> Step {
        let unsent =
            matches!(&self.state.ops[id].kind, Kind::Send(outgoing) if outgoing.sent.is_none());
        if unsent {
            let Some(waits) = self.decide(id) else {
                return Step::Blocked;
            };
            if !waits
                && let Some(step) = self.step_striped(lane, id).or_else(|| self.stage_whole(id))
            {
                return step;
            }
        }
        let op = &self.state.ops[id];
        let Kind::Send(outgoing) = &op.kind else {
            return Step::Left;
        };
        let (peer, waits, sent) = (
            op.peer,
            outgoing.waits == Some(true),
            outgoing.sent.unwrap_or(0),
        );
        let (prefix, mut room) = (&outgoing.prefix[..], self.state.links[lane].max_payload);
        if !may_batch {
            room = room.min(self.state.peers[peer].protocols.lone_piece(op.length));
        }
        let total = prefix.len() + if waits { 0 } else { op.length };

        let mut parts = Parts::new();
        let rest = prefix.get(sent..).unwrap_or_default();
        parts.push(Bytes::of(&rest[..rest.len().min(room)]));
        if !waits {
            op.buffer.lend(
                sent.saturating_sub(prefix.len()),
                room - parts.len(),
                &mut parts,
            );
        }
        let frame = match outgoing.class {
            _ if !unsent => Frame::More {},
            Class::Tagged if !waits && parts.len() == total => Frame::Tag { tag: outgoing.key },
            class => Frame::Envelope {
                key: outgoing.key,
                channel: outgoing.channel,
                length: op.length as u64,
                sender_op: if waits { wire_id(id) } else { 0 },
                header_length: outgoing.header_length as u32,
                offer_length: (prefix.len() - outgoing.header_length) as u16,
                class,
            },
        };
        if !self.post(lane, frame, &parts, may_batch, Purpose::Piece(id)) {
            return Step::Blocked;
        }

        if unsent && !waits {
            self.state.peers[peer].credit.available -= cost(total);
        }
        let op = &mut self.state.ops[id];
        if let Kind::Send(outgoing) = &mut op.kind {
            outgoing.sent = Some(sent + parts.len());
        }
        if sent + parts.len() < total {
            return Step::Advanced;
        }
        if !waits {
            self.state.finish(id, Ok(()));
        } else if let Some(order) = op.order.take() {
            // A flush must not wait for the peer's program to post a receive.
            self.state.untrack(peer, order);
        }
        Step::Left
    }

    /// Announces an eager message that is long enough to gain from the rails; `None` if it is not.
    #[inline]
    fn step_striped(&mut self, lane: LinkId, id: OpId) -> Option<Step> {
        let op = &self.state.ops[id];
        let (peer, length, record) = (op.peer, op.length, &self.state.peers[op.peer]);
        let Kind::Send(Outgoing {
            class: Class::Tagged,
            key: tag,
            ..
        }) = op.kind
        else {
            return None;
        };
        if record.rails.is_empty() || length < record.protocols.striped_eager_from() {
            return None;
        }
        let frame = Frame::Striped {
            tag,
            length: length as u64,
            sender_op: wire_id(id),
        };
        if !self.post(lane, frame, &Parts::new(), false, Purpose::Nothing) {
            return Some(Step::Blocked);
        }
        self.state.peers[peer].credit.available -= cost(length);
        if let Kind::Send(outgoing) = &mut self.state.ops[id].kind {
            (outgoing.waits, outgoing.sent) = (Some(true), Some(0));
        }
        Some(Step::Left)
    }

    fn step_stream(&mut self, lane: LinkId, id: OpId, channel: u64, may_batch: bool) -> Step {
        if let Some(step) = self.stage_next(id) {
            return step;
        }
        let op = &self.state.ops[id];
        let (peer, mut parts) = (op.peer, Parts::new());
        op.buffer.lend(
            op.issued,
            self.state.links[lane].max_payload.min(STREAM_PIECE),
            &mut parts,
        );
        if self.state.has_credit(peer, cost(parts.len())) != Some(true)
            || !self.post(
                lane,
                Frame::Stream { channel },
                &parts,
                may_batch,
                Purpose::Piece(id),
            )
        {
            return Step::Blocked;
        }
        self.state.peers[peer].credit.available -= cost(parts.len());
        self.count_issued(id, parts.len())
    }

    /// Counts bytes sent for an operation that ends once they have all left.
    pub(super) fn count_issued(&mut self, id: OpId, length: usize) -> Step {
        let op = &mut self.state.ops[id];
        op.issued += length;
        if op.issued < op.length {
            return Step::Advanced;
        }
        self.state.finish(id, Ok(()));
        Step::Left
    }
}
