//! Emptying each peer's outbox into its connections.

use super::op::State;
use super::outbox::Queue;
use super::{Step, Tx, atomic, bulk, eager, flush, gpu, landing, message, rma, rndv, stream};
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::Batching;

/// Which of the program's calls is running.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    Progress,
    /// It leaves a rendezvous that the CPU reads, and the transfers behind it, to a progress call. A
    /// program that posts a receive is often about to send, and its peer would idle during the read.
    Other,
}

/// Sends what is queued for every busy peer, and says whether anything moved.
#[inline(always)]
pub(crate) fn progress_all(tx: &mut Tx) -> bool {
    let mut moved = tx.rx.gpus.is_copying() && gpu::poll_copies(tx.rx);
    let mut place = 0;
    while let Some(&peer) = tx.rx.peers.busy().get(place) {
        moved |= progress(tx, peer, Call::Progress);
        place += usize::from(!tx.rx.peers.rest(place));
    }
    tx.rx.peers.take_woken();
    moved
}

/// The same for the peer that the running call has given work, however many others are busy.
#[inline]
pub(crate) fn progress_woken(tx: &mut Tx) {
    if let Some(peer) = tx.rx.peers.take_woken() {
        progress(tx, peer, Call::Other);
        tx.rx.peers.take_woken();
        if tx.rx.peers.busy().last() == Some(&peer) {
            tx.rx.peers.rest(tx.rx.peers.busy().len() - 1);
        }
    }
}

#[inline(always)]
fn progress(tx: &mut Tx, id: PeerId, call: Call) -> bool {
    let Some(peer) = tx.rx.peers.get(id) else {
        return false;
    };
    let (has_operations, has_flushes) = (peer.outbox.has_operations(), peer.flushes.has_flushes());
    let Some(lane) = peer.route.lane() else {
        return await_lane(tx, id);
    };
    if peer.order.landing().is_some() {
        return progress_with_puts(tx, id, lane, call);
    }
    let mut moved = peer.outbox.has_replies() && send_replies(tx, id, lane);
    if has_operations {
        moved |= send_operations(tx, id, lane, call);
    }
    if has_operations || has_flushes {
        moved |= flush::progress(tx, id);
        moved |= tx.rx.peers[id].outbox.has_replies() && send_replies(tx, id, lane);
        tx.rx.peers[id].outbox.settle();
    }
    moved
}

/// The same for a peer whose puts may have to land first.
#[inline(never)]
fn progress_with_puts(tx: &mut Tx, id: PeerId, lane: ConnectionId, call: Call) -> bool {
    let mut moved = landing::progress(tx, id);
    loop {
        moved |= tx.rx.peers[id].outbox.has_replies() && send_replies(tx, id, lane);
        moved |= tx.rx.peers[id].outbox.has_operations() && send_operations(tx, id, lane, call);
        if !tx.rx.peers[id].outbox.queue(Queue::Ordered).is_empty() {
            landing::confirm(tx.rx, id, landing::Puts::Stray);
        }
        moved |= flush::progress(tx, id);
        moved |= tx.rx.peers[id].outbox.has_replies() && send_replies(tx, id, lane);
        if !landing::progress(tx, id) {
            tx.rx.peers[id].outbox.settle();
            return moved;
        }
        moved = true;
    }
}

#[cold]
fn await_lane(tx: &mut Tx, id: PeerId) -> bool {
    if !tx.rx.peers[id].outbox.is_empty() {
        tx.rx.connect(id);
    }
    flush::progress(tx, id)
}

#[inline(never)]
fn send_operations(tx: &mut Tx, id: PeerId, lane: ConnectionId, call: Call) -> bool {
    let (outbox, mut moved) = (&tx.rx.peers[id].outbox, false);
    if !outbox.has_replies() && !outbox.is_paused() {
        moved |= drain(tx, id, lane, Queue::Ordered);
        moved |= drain(tx, id, lane, Queue::Streams);
    }
    let Some(&first) = tx.rx.peers[id].outbox.queue(Queue::Bulk).front() else {
        return moved;
    };
    let is_put_off = call == Call::Other && rndv::is_read_by_cpu(tx.rx, lane, first);
    moved | (!is_put_off && bulk::progress(tx, id))
}

/// Sends the engine's own frames to a peer, as far as a connection takes them.
#[inline(never)]
pub(crate) fn send_replies(tx: &mut Tx, id: PeerId, connection: ConnectionId) -> bool {
    let mut moved = false;
    while post_reply(tx, id, connection) == Some(true) {
        moved = true;
    }
    tx.rx.peers[id].outbox.settle();
    moved
}

/// Says whether the oldest reply has left.
#[inline(always)]
fn post_reply(tx: &mut Tx, id: PeerId, connection: ConnectionId) -> Option<bool> {
    let outbox = &mut tx.rx.peers[id].outbox;
    let (frame, payload) = outbox.pop_reply()?;
    let (queued, batching) = (outbox.replies(), Batching::from(outbox.has_replies()));
    if !frame.is_bookkeeping() {
        tx.rx.peers.mark_unflushed(id);
    }
    let Err(payload) = tx.post_own(connection, frame, payload, batching) else {
        return Some(true);
    };
    tx.rx.peers[id].outbox.push_first_reply(frame, payload);
    // A peer that asks and never reads must not use memory up.
    if let Err(error) = tx.rx.ops.admit_reply(queued) {
        super::failure::on_fault(tx.rx, connection, error.into());
    }
    Some(false)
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
