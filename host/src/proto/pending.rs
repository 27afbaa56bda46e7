//! Emptying each peer's outbox into its connections.

use super::op::State;
use super::outbox::Queue;
use super::{Step, Tx, atomic, bulk, eager, flush, gpu, message, rma, rndv, stream};
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::Batching;

/// Sends what is queued for every busy peer, and says whether anything moved.
pub(crate) fn progress_all(tx: &mut Tx) -> bool {
    let mut moved = tx.rx.gpus.is_copying() && gpu::poll_copies(tx.rx);
    let mut place = 0;
    while let Some(&peer) = tx.rx.peers.busy().get(place) {
        moved |= progress(tx, peer);
        place += usize::from(!tx.rx.peers.rest(place));
    }
    tx.rx.peers.take_woken();
    moved
}

/// The same for the peer that the running call has given work, however many others are busy.
#[inline]
pub(crate) fn progress_woken(tx: &mut Tx) {
    if let Some(peer) = tx.rx.peers.take_woken() {
        progress(tx, peer);
        tx.rx.peers.take_woken();
        if tx.rx.peers.busy().last() == Some(&peer) {
            tx.rx.peers.rest(tx.rx.peers.busy().len() - 1);
        }
    }
}

fn progress(tx: &mut Tx, id: PeerId) -> bool {
    let Some(peer) = tx.rx.peers.get(id) else {
        return false;
    };
    let mut moved = false;
    let Some(lane) = peer.route.lane() else {
        if !peer.outbox.is_empty() {
            tx.rx.connect(id);
        }
        return flush::progress(tx, id);
    };
    if !peer.outbox.is_empty() {
        moved = send_replies(tx, id, lane);
        let outbox = &tx.rx.peers[id].outbox;
        if outbox.replies() == 0 && !outbox.is_paused() && outbox.operations() > 0 {
            moved |= drain(tx, id, lane, Queue::Ordered);
            moved |= drain(tx, id, lane, Queue::Streams);
        }
        if !tx.rx.peers[id].outbox.queue(Queue::Bulk).is_empty() {
            moved |= bulk::progress(tx, id);
        }
    }
    moved |= flush::progress(tx, id);
    moved |= send_replies(tx, id, lane);
    tx.rx.peers[id].outbox.settle();
    moved
}

/// Sends the engine's own frames to a peer, as far as a connection takes them.
#[inline]
pub(crate) fn send_replies(tx: &mut Tx, id: PeerId, connection: ConnectionId) -> bool {
    let mut moved = false;
    while let outbox = &mut tx.rx.peers[id].outbox
        && let Some((frame, payload)) = outbox.pop_reply()
    {
        let batching = Batching::from(outbox.replies() > 0);
        if !frame.is_bookkeeping() {
            tx.rx.peers.mark_unflushed(id);
        }
        if let Err(payload) = tx.post_own(connection, frame, payload, batching) {
            tx.rx.peers[id].outbox.unpop_reply(frame, payload);
            break;
        }
        moved = true;
    }
    moved
}

fn drain(tx: &mut Tx, id: PeerId, lane: ConnectionId, queue: Queue) -> bool {
    let mut moved = false;
    while let ops = tx.rx.peers[id].outbox.queue(queue)
        && let Some(&op) = ops.front()
    {
        let batching = Batching::from(ops.len() > 1);
        match step(tx, lane, op, batching) {
            Step::Blocked => break,
            Step::Advanced => {}
            Step::Left => tx.rx.peers[id].outbox.pop(queue),
        }
        moved = true;
    }
    moved
}

/// Sends the next frame of an operation that goes by the lane.
#[inline]
pub(super) fn step(tx: &mut Tx, lane: ConnectionId, id: OpId, batching: Batching) -> Step {
    let Some(op) = tx.rx.ops.live(id) else {
        return Step::Left;
    };
    match op.state {
        State::Queued(outgoing) => message::start(tx, lane, id, outgoing, batching),
        State::Eager(_) => eager::step(tx, lane, id, batching),
        State::Rndv(_) => rndv::step(tx, lane, id, batching),
        State::Stream(_) => stream::step(tx, lane, id, batching),
        State::Rma(_) => rma::step(tx, lane, id, batching),
        State::Atomic(_) => atomic::step(tx, lane, id, batching),
        State::Claiming(_) | State::Flush(_) => Step::Left,
    }
}
