//! Ending operations before their time: a cancel, a forced close, and a worker's end.

use super::op::{Op, State};
use super::{Deferred, Rx, Step, Tx, atomic, bulk, eager, flush, rma, rndv, stream, tag};
use crate::event::{Completion, Event, Operation, Waiting};
use crate::failover::RetransmitQueue;
use crate::ids::{EndpointId, OpId, PeerId};
use crate::iface::Purpose;
use crate::memory::Block;
use crate::wire::{Frame, Refusal};
use crate::{Error, ErrorKind};
use rustc_hash::FxHashSet;

/// Whether the peer knows nothing of an operation.
fn is_untouched(op: &Op) -> bool {
    match &op.state {
        State::Queued(_)
        | State::Rma(rma::State::Queued { .. })
        | State::Atomic(atomic::State::Queued { .. }) => true,
        State::Stream(stream::State::Queued { .. } | stream::State::Sending { .. }) => {
            op.transfer.issued == 0
        }
        _ => rndv::is_unannounced(op),
    }
}

fn is_receive(op: &Op) -> bool {
    use rndv::State::{Awaiting, Reading};
    matches!(
        op.state,
        State::Claiming(_)
            | State::Eager(eager::State::Receiving { .. })
            | State::Rndv(Reading { .. } | Awaiting { .. })
    )
}

/// Cancels a posted receive that has not matched, or an operation of which nothing has left.
pub(crate) fn cancel_unstarted(rx: &mut Rx, Operation(waiting): Operation) -> bool {
    match waiting {
        Waiting::Receive { order, tag, mask } => tag::cancel_posted(rx, order, [tag, mask]),
        Waiting::Op(id) => {
            let op = rx.ops.live(id);
            let is_unfilled = |op: &Op| {
                matches!(op.state, State::Stream(stream::State::Receiving { .. }))
                    && op.outcome.length == 0
            };
            match op
                .filter(|op| is_untouched(op) || is_unfilled(op))
                .map(|op| &op.state)
            {
                Some(&State::Stream(stream::State::Receiving { endpoint, .. })) => {
                    stream::cancel_receive(rx, endpoint, id)
                }
                Some(_) => rx.finish(id, Err(Error::cancelled())),
                None => return false,
            }
            true
        }
        Waiting::Unrecorded => false,
    }
}

pub(crate) fn cancel(tx: &mut Tx, operation: Operation) {
    let id = match operation.0 {
        _ if cancel_unstarted(tx.rx, operation) => None,
        Waiting::Receive { order, .. } => tx.rx.tags.matched(order),
        Waiting::Op(id) => Some(id),
        Waiting::Unrecorded => None,
    };
    let Some((id, op)) = id.and_then(|id| Some((id, tx.rx.ops.live(id)?))) else {
        return;
    };
    match op.state {
        _ if is_receive(op) => tag::cancel_matched(tx, id),
        State::Stream(stream::State::Receiving { endpoint, .. }) => {
            stream::cancel_receive(tx.rx, endpoint, id)
        }
        // Only the peer knows whether a receive has matched it, and then it must go on. So must a
        // synchronous send whose payload has left: MPI programs cancel one and then receive it.
        State::Rndv(rndv::State::Offered { .. }) if op.transfer.method() == bulk::Method::Still => {
            let (peer, op, forced) = (op.peer, id.to_wire(), false);
            tx.rx.peers.tell(peer, Frame::Withdraw { op, forced });
        }
        State::Rma(rma::State::Asked)
        | State::Flush(flush::State::Flush(_) | flush::State::All(_)) => {
            abandon(tx, &[id], &Error::cancelled());
        }
        _ => {}
    }
}

/// What the peer must be told if an operation ends here for `reason`.
fn farewell(op: &Op, id: OpId, reason: Refusal) -> Option<Frame> {
    match (&op.state, op.transfer.method()) {
        (State::Eager(state), _) => eager::farewell(*state, id),
        (State::Rndv(_), _) => rndv::farewell(op, id, reason),
        (State::Rma(_), bulk::Method::Data(op)) => Some(Frame::Refused { op, reason }),
        _ => None,
    }
}

/// Fails an operation, and the peer's that waits for it.
pub(super) fn fail(rx: &mut Rx, id: OpId, reason: Refusal, error: Error) -> Step {
    if let Some(op) = rx.ops.live(id) {
        farewell(op, id, reason)
            .into_iter()
            .for_each(|frame| rx.peers.tell(op.peer, frame));
    }
    rx.finish(id, Err(error));
    Step::Left
}

/// Ends operations at once, as far as devices and peers let go of their buffers. The others end
/// with the same error when they have.
pub(super) fn abandon(tx: &mut Tx, ids: &[OpId], error: &Error) {
    end_early(tx, ids, error, true);
}

/// The peer is not told of each if its connections are about to end, which says it better.
fn end_early(tx: &mut Tx, ids: &[OpId], error: &Error, is_peer_told: bool) {
    let mut held = FxHashSet::default();
    for &id in ids {
        let Some(op) = tx.rx.ops.get_mut(id) else {
            continue;
        };
        held.extend(op.is_held().then_some(id));
        if let State::Claiming(message) = op.state {
            super::message::discard(tx.rx, message, Some(Refusal::Abandoned));
            tx.rx.finish(id, Err(error.clone()));
        } else if op.is_finished() || !(rndv::is_exposed(op) || rma::is_exposed(op)) {
            match is_peer_told {
                true => _ = fail(tx.rx, id, Refusal::Abandoned, error.clone()),
                false => tx.rx.finish(id, Err(error.clone())),
            }
        } else if !op.is_doomed() {
            op.doom(Some(error.clone()));
            (farewell(op, id, Refusal::Abandoned).into_iter())
                .for_each(|frame| tx.rx.peers.tell(op.peer, frame));
        }
    }
    if !held.is_empty() {
        take_buffers_back(tx, &held);
        ids.iter().for_each(|&id| tx.rx.report_if_free(id));
    }
}

/// Has plugins and retransmit queues copy or drop what they still need of these operations' bytes.
fn take_buffers_back(tx: &mut Tx, ids: &FxHashSet<OpId>) {
    // A GPU's bytes are lent from staging buffers, which go back only with their tokens.
    let is_wanted = |rx: &Rx, id: OpId| ids.contains(&id) && rx.ops[id].buffer.staged().is_none();
    for token in (tx.rx.in_flight).find(|it| it.op().is_some_and(|id| is_wanted(tx.rx, id))) {
        let next = match tx.rx.in_flight.purpose(token) {
            Some(Purpose::Piece(_) | Purpose::Packed(..)) => Purpose::Frame(Block::default()),
            Some(&Purpose::Fragment { offset, length, .. }) => Purpose::Fragment {
                op: None,
                offset,
                length,
            },
            Some(Purpose::Data { .. }) => Purpose::Discard,
            _ => continue,
        };
        if tx.wire().recall(token, None)
            && let Some(id) = tx
                .rx
                .in_flight
                .repurpose(token, next)
                .and_then(|it| it.op())
        {
            tx.rx.ops[id].unhold();
        }
    }
    let rx = &mut *tx.rx;
    for peer in FxHashSet::from_iter(ids.iter().map(|&id| rx.ops[id].peer)) {
        let Some(peer) = rx.peers.get_mut(peer) else {
            continue;
        };
        let mut copy = |queue: &mut RetransmitQueue| {
            queue.stop_borrowing(rx.now, |id, parts| {
                let mut bytes = ids
                    .contains(&id)
                    .then(|| rx.pool.take(parts.len()).ok())??;
                parts.copy_to(&mut bytes);
                rx.ops[id].unhold();
                Some(bytes)
            });
        };
        peer.recovery.queues().for_each(&mut copy);
        for connection in peer.route.connections() {
            rx.connections[connection]
                .retransmit_mut()
                .into_iter()
                .for_each(&mut copy);
        }
    }
}

/// Ends an endpoint's sends that have no record, and says whether a plugin keeps any.
fn abandon_unrecorded(tx: &mut Tx, (endpoint, peer): (EndpointId, PeerId), error: &Error) -> bool {
    let mut is_stuck = false;
    for token in (tx.rx.in_flight)
        .find(|it| matches!(it, Purpose::Unrecorded(it, _) if it.endpoint == endpoint))
    {
        if !tx.wire().recall(token, None) {
            is_stuck = true;
        } else if let Some(Purpose::Unrecorded(send, header)) = tx
            .rx
            .in_flight
            .repurpose(token, Purpose::Frame(Block::default()))
        {
            tx.rx.pool.give(header);
            super::returned::end_unrecorded(
                tx.rx,
                peer,
                send,
                Completion::failed(send.cookie, error.clone()),
            );
        }
    }
    is_stuck
}

/// Forgets an endpoint and ends its operations. If a device or the peer keeps one's buffer, the
/// connections are cut, unless other endpoints need them.
pub(crate) fn close_by_force(tx: &mut Tx, endpoint: EndpointId) {
    let Some((peer, _)) = tx
        .rx
        .endpoints
        .place(endpoint)
        .filter(|_| tx.rx.endpoints.failure(endpoint).is_none())
    else {
        return tx.rx.remove_endpoint(endpoint);
    };
    let error = Error::new(ErrorKind::Cancelled, "the endpoint was closed by force");
    let is_last = tx.rx.endpoints.known(peer) <= 1;
    stream::discard(tx.rx, endpoint);
    let mut ids = tx.rx.ops.groups().of_endpoint(endpoint).to_vec();
    ids.sort_unstable();
    stream::note_cut(tx.rx, peer, &ids);
    let closer = tx.rx.ops.groups().closer(endpoint);
    let mut is_stuck =
        !tx.rx.ops.groups().is_idle(endpoint) && abandon_unrecorded(tx, (endpoint, peer), &error);
    end_early(tx, &ids, &error, tx.rx.peers[peer].session == 0);
    // Cutting the connections would not keep a peer's GPU from a buffer that it has mapped.
    let is_freed_by_a_cut =
        |op: &Op| op.is_held() || (op.buffer.staged().is_none() || !op.leases.is_empty());
    is_stuck |= ids
        .iter()
        .any(|&id| tx.rx.ops.get(id).is_some_and(is_freed_by_a_cut));
    closer
        .into_iter()
        .for_each(|id| tx.rx.finish(id, Err(error.clone())));
    tx.rx.remove_endpoint(endpoint);
    if tx.rx.peers[peer].session != 0 || (is_stuck && is_last) {
        return tx.rx.deferred.push_back(Deferred::Cut(peer, error));
    }
    if is_last {
        let mut receives = tx.rx.ops.groups().of_peer(peer).to_vec();
        receives.sort_unstable();
        for id in receives {
            if tx
                .rx
                .ops
                .live(id)
                .is_some_and(|op| is_receive(op) && op.cookie().is_some())
            {
                tag::cancel_matched(tx, id);
            }
        }
    }
    tx.rx.deferred.push_back(Deferred::Review(peer));
}

/// Ends all that the program has under way with a peer, for a worker that is stopping.
pub(crate) fn abandon_all(tx: &mut Tx, peer: PeerId, error: &Error) {
    let mut ids = tx.rx.ops.groups().of_peer(peer).to_vec();
    for endpoint in tx.rx.endpoints.of(peer) {
        stream::end_receives(tx.rx, endpoint, error);
        ids.extend(tx.rx.ops.groups().of_endpoint(endpoint));
    }
    // A send that has wholly left needs only its tokens back, and a close its confirmation.
    ids.retain(|&id| {
        tx.rx
            .ops
            .live(id)
            .is_some_and(|op| !matches!(op.state, State::Flush(_)))
    });
    ids.sort_unstable();
    stream::note_cut(tx.rx, peer, &ids);
    end_early(tx, &ids, error, false);
}

/// Ends everything after a panic, trusting no record. What is under way is leaked, not freed.
pub(crate) fn collapse(rx: &mut Rx, error: &Error) {
    let mut cookies = rx.ops.take_cookies();
    for token in rx
        .in_flight
        .find(|it| matches!(it, Purpose::Unrecorded(..)))
    {
        if let Some(Purpose::Unrecorded(send, _)) = rx.in_flight.purpose(token) {
            cookies.push(send.cookie);
        }
    }
    std::mem::forget((
        std::mem::take(&mut rx.ops),
        std::mem::take(&mut rx.in_flight),
        std::mem::take(&mut rx.peers),
    ));
    (rx.answers, rx.deferred, rx.streams) = Default::default();
    rx.connections = crate::iface::Connections::new(rx.identity.worker);
    rx.gpus.abandon();
    rx.lender.forget_peers();
    let lost = |cookie| Completion {
        buffer_lost: true,
        ..Completion::failed(cookie, error.clone())
    };
    rx.events
        .extend(cookies.into_iter().map(lost).map(Event::Completed));
    tag::close(rx, error);
    rx.messages.cut_off_all(error);
    for endpoint in rx.endpoints.living() {
        if rx.endpoints.fail(endpoint, error.clone(), true) {
            rx.events
                .push_back(Event::EndpointFailed(endpoint, error.clone()));
        }
    }
}
