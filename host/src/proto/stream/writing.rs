//! Writing to a stream, and ending it.

use super::{State, ended_by};
use crate::event::Started;
use crate::flow::cost;
use crate::hint::require;
use crate::ids::{ConnectionId, EndpointId, OpId, PeerId};
use crate::iface::Batching;
use crate::memory::{Buffer, Parts};
use crate::proto::op::{Owner, State as Any};
use crate::proto::outbox::Queue;
use crate::proto::tx::Shot;
use crate::proto::{Peer, Rx, Step, Tx, credit, gpu};
use crate::wire::Frame;

/// The longest frame, which a receiver's smallest grant covers.
const LONGEST_FRAME: usize = 128 << 10;

#[inline(always)]
fn shot((peer, channel): (PeerId, u64), length: usize) -> Shot<impl FnOnce(&mut Peer) -> bool> {
    Shot::new(peer, Frame::Stream { channel }, cost(length), move |_| {
        length <= LONGEST_FRAME
    })
}

/// Does a whole [`send`] if the bytes can go as a short message.
#[inline(always)]
pub(crate) fn try_send(tx: &mut Tx, endpoint: EndpointId, buffer: &Buffer) -> Option<()> {
    let place = tx.rx.if_usual(endpoint, buffer)?;
    require!(!tx.rx.streams.is_shut(endpoint));
    let payload = tx.join(place.0, &[], buffer)?;
    tx.inject(shot(place, payload.length), payload).map(drop)
}

pub(crate) fn send(tx: &mut Tx, endpoint: EndpointId, mut buffer: Buffer, cookie: u64) -> Started {
    let admitted = gpu::admit(tx.rx, &mut buffer).and_then(|()| tx.rx.ops.admit());
    let (peer, channel) = match admitted.and_then(|()| tx.rx.endpoints.require_open(endpoint)) {
        Ok(_) if tx.rx.streams.is_shut(endpoint) => {
            return Started::failed(cookie, ended_by("this side"));
        }
        Ok(_) if buffer.is_empty() => return Started::done(cookie),
        Ok(place) => place,
        Err(error) => return Started::failed(cookie, error),
    };
    if let Some(started) = tx.attempt(
        shot((peer, channel), buffer.len()),
        (&[], &buffer),
        (endpoint, cookie),
    ) {
        return started;
    }
    let id = tx.record(
        Owner::program(peer, endpoint, cookie),
        Any::Stream(State::Queued { channel }),
        buffer,
    );
    tx.submit(peer, id)
}

/// Notes whether any of these operations, which are being abandoned, still has bytes to write.
pub(in crate::proto) fn note_cut(rx: &mut Rx, peer: PeerId, ids: &[OpId]) {
    let mut ops = ids.iter().filter_map(|&id| rx.ops.live(id));
    rx.peers[peer].has_cut_stream |= ops.any(|op| {
        matches!(
            op.state,
            Any::Stream(State::Queued { .. } | State::Sending { .. })
        ) && op.transfer.issued < op.transfer.length
    });
}

/// Tells the peer, after all that was sent before, that no more will come.
pub(crate) fn end(tx: &mut Tx, endpoint: EndpointId, cookie: u64) -> Started {
    let place = (tx.rx.ops.admit()).and_then(|()| tx.rx.endpoints.require_open(endpoint));
    let (peer, channel) = match place {
        Ok(place) => place,
        Err(error) => return Started::failed(cookie, error),
    };
    if std::mem::replace(&mut tx.rx.streams.of(endpoint).is_shut, true) {
        return Started::done(cookie);
    }
    let id = tx.record(
        Owner::program(peer, endpoint, cookie),
        Any::Stream(State::Queued { channel }),
        Buffer::empty(),
    );
    tx.submit(peer, id)
}

pub(in crate::proto) fn step(
    tx: &mut Tx,
    lane: ConnectionId,
    id: OpId,
    batching: Batching,
) -> Step {
    let op = &mut tx.rx.ops[id];
    let peer = op.peer;
    let channel = match op.state {
        Any::Stream(State::Queued { .. }) if tx.rx.peers[peer].order.is_writing() => {
            return Step::Blocked;
        }
        Any::Stream(State::Queued { channel }) => {
            op.state = Any::Stream(State::Sending { channel });
            tx.rx.peers.enqueue(peer, Queue::Streams, id);
            return Step::Left;
        }
        Any::Stream(State::Sending { channel }) => channel,
        _ => return Step::Left,
    };
    let mut room = tx.rx.connections[lane].max_payload().min(LONGEST_FRAME);
    if batching == Batching::Now {
        room = room.min(tx.rx.peers[peer].protocols.lone_piece(op.transfer.length));
    }
    let (issued, length) = (
        op.transfer.issued,
        room.min(op.transfer.length - op.transfer.issued),
    );
    if credit::request(tx.rx, peer, cost(length)) != Some(true) {
        return Step::Blocked;
    }
    if let Some(step) = gpu::stage_next(tx.rx, id) {
        return step;
    }
    let mut parts = Parts::new();
    tx.rx.ops[id].buffer.lend(issued, length, &mut parts);
    let frame = match tx.rx.ops[id].transfer.length {
        0 => Frame::StreamEnd { channel },
        _ => Frame::Stream { channel },
    };
    if !tx.post(lane, id, (frame, &parts), batching, cost(parts.len())) {
        return Step::Blocked;
    }
    let transfer = &mut tx.rx.ops[id].transfer;
    transfer.issued += parts.len();
    if transfer.issued < transfer.length {
        return Step::Advanced;
    }
    tx.rx.finish(id, Ok(()));
    Step::Left
}
