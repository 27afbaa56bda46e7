//! What the loss of a connection, and the end of a peer, mean for all that depends on them.

use super::doubt::Testimony;
use super::op::State;
use super::order::Order;
use super::{Deferred, Fault, Rx, credit, flush, landing, message, stream};
use crate::event::Event;
use crate::failover::{Entry, Payload, Report, Resumption, Severed};
use crate::ids::{ConnectionId, EndpointId, PeerId};
use crate::iface::Connection;
use crate::wire::Control;
use crate::wireup::{Ending, Holder, Life, Loss};
use crate::{Error, ErrorKind};
use polyrail_loader::abi::Status;
use polyrail_loader::driver;

/// Stops listening to a connection, and has the worker disconnect it.
#[cold]
pub(crate) fn lose(rx: &mut Rx, id: ConnectionId, reason: &str) {
    if !rx.connections[id].abandon() {
        return;
    }
    rx.deferred.push_back(Deferred::Disconnect(id));
    let name = rx.local_of(id).name();
    let Some(peer_id) = rx.connections[id].peer() else {
        return polyrail_log::debug!(
            "dropped a connection on {name} that had not proved itself: {reason}"
        );
    };
    let peer = &mut rx.peers[peer_id];
    // The client hears its answer there, unless the server has begun to dial back.
    let is_clients_only = peer.route.meeting() == Some(id)
        && peer.route.plan().is_none()
        && peer.route.connections().count() == 1;
    if peer.life.expects_disconnection() {
        peer.route.halt();
    }
    let loss = peer.route.on_lost(id, reason, rx.now);
    polyrail_log::debug!(
        "{:016x} to {:016x}: lost {id:?} on {name}, {loss:?}: {reason}",
        rx.identity.worker,
        peer.worker
    );
    match loss {
        Loss::Harmless if is_clients_only => {
            let error = Error::new(
                ErrorKind::Unreachable,
                format!("cannot connect to the server by {name}: {reason}"),
            );
            peer.life.end(Ending::Unreachable(error), rx.now);
        }
        Loss::Harmless | Loss::Survivable => {}
        Loss::Fatal => fail_peer(rx, peer_id, &format!("{name}: {reason}")),
    }
}

/// Sends nothing more to a peer, and has it given up once its connections are drained.
#[cold]
pub(crate) fn fail_peer(rx: &mut Rx, id: PeerId, cause: &str) {
    let text = format!("lost the peer {:016x}: {cause}", rx.peers[id].worker);
    begin_end(
        rx,
        id,
        Ending::Failed(Error::new(ErrorKind::PeerFailed, text)),
    );
}

pub(crate) fn begin_end(rx: &mut Rx, id: PeerId, ending: Ending) {
    let peer = &mut rx.peers[id];
    peer.life.end(ending, rx.now);
    peer.route.halt();
    peer.follow_life();
    rx.deferred.push_back(Deferred::Route(id));
}

/// A frame could not be handled. Another rail would only carry the same frame.
#[cold]
pub(crate) fn on_fault(rx: &mut Rx, id: ConnectionId, fault: Fault) {
    let reason = match fault {
        Fault::Breach(breach) => format!("the peer broke the protocol: {breach}"),
        Fault::Local(error) => error.to_string(),
    };
    if let Some(peer) = rx.connections[id]
        .peer()
        .filter(|_| rx.connections[id].is_open())
    {
        fail_peer(rx, peer, &format!("{}: {reason}", rx.local_of(id).name()));
    }
    lose(rx, id, &reason);
}

/// Whether the loss of a connection would be made good, as far as is known now.
pub(super) fn may_fail_over(rx: &Rx, id: ConnectionId) -> bool {
    let connection = &rx.connections[id];
    connection.retransmit().is_some()
        && connection
            .peer()
            .is_some_and(|it| rx.peers[it].life.ending().is_none())
}

/// Gives up a connection on which a device's operation failed. If the peer is out of reach, the
/// plugin reports that itself, and first delivers messages that a closed peer cannot send again.
pub(super) fn lose_unless_reported(rx: &mut Rx, id: ConnectionId, cause: &driver::Error) {
    if cause.status() != Status::UNREACHABLE {
        lose(rx, id, &cause.to_string());
    }
}

/// The error of an operation that a plugin failed.
pub(super) fn error_of(rx: &Rx, id: ConnectionId, cause: &driver::Error) -> Error {
    let peer = rx.connections[id].peer().map(|it| &rx.peers[it]);
    let kind = if cause.status() == Status::DENIED {
        ErrorKind::AccessDenied
    } else {
        ErrorKind::PeerFailed
    };
    (peer.and_then(|peer| Some(peer.life.ending()?.error(peer.worker))))
        .unwrap_or_else(|| Error::new(kind, format!("{}: {cause}", rx.local_of(id).name())))
}

/// The peer has so many of a connection's frames.
pub(crate) fn on_ack(rx: &mut Rx, id: ConnectionId, received: u64) {
    rx.connections[id].ledger.on_ack(received);
    let now = rx.connections[id]
        .retransmit()
        .map(|_| std::time::Instant::now());
    while let Some(entry) = now.and_then(|now| {
        rx.connections[id]
            .retransmit_mut()?
            .pop_acknowledged(received, now)
    }) {
        discard(rx, entry, None);
    }
    rx.connections[id]
        .peer()
        .into_iter()
        .for_each(|peer| rx.peers.wake(peer));
}

/// Lets go of a frame that has arrived, or with `error` never will.
fn discard(rx: &mut Rx, entry: Entry, error: Option<&Error>) {
    match entry.payload {
        Payload::Copy(bytes) => rx.pool.give(bytes),
        Payload::Lent(id, _) => {
            rx.ops[id].unhold();
            match error {
                Some(error) => rx.finish(id, Err(error.clone())),
                None => rx.report_if_free(id),
            }
        }
    }
}

/// Has a peer's only connection stop keeping its frames. All that it has adopted must have left.
pub(crate) fn unprotect(rx: &mut Rx, peer: PeerId, id: ConnectionId) {
    rx.peers[peer].route.unprotect(id);
    for entry in rx.connections[id].unprotect().into_entries() {
        discard(rx, entry, None);
    }
    rx.peers.wake(peer);
}

/// Whether either end has left a connection for another rail, so that nothing more is read from it.
pub(crate) fn is_severed(rx: &Rx, id: ConnectionId) -> bool {
    let connection = &rx.connections[id];
    connection.peer().is_some_and(|peer| {
        let peer = &rx.peers[peer];
        let reports = peer.recovery.unanswered();
        peer.route.is_replaced(id) || reports.iter().any(|it| it.0 == connection.name)
    })
}

/// Settles the accounts of a connection that has been disconnected.
pub(crate) fn on_disconnected(
    rx: &mut Rx,
    id: ConnectionId,
    connection: Connection,
    testimony: Option<Testimony>,
) {
    let (name, settled) = (
        connection.name,
        connection.ledger.is_settled() && !connection.owes_unsent(),
    );
    let has_kept_promises = connection.ledger.has_kept_promises() && !connection.owes_unsent();
    let (received, opened) = (
        connection.ledger.received(),
        connection.placing().is_some_and(|it| it.opened),
    );
    let (peer_id, queue) = (
        connection.peer(),
        connection.into_retransmit().unwrap_or_default(),
    );
    let Some(peer_id) = peer_id else {
        return queue
            .into_entries()
            .into_iter()
            .for_each(|entry| discard(rx, entry, None));
    };
    let peer = &mut rx.peers[peer_id];
    peer.flushes.restart_round();
    let survivable = peer
        .route
        .remove(id)
        .filter(|_| peer.life.ending().is_none());
    let is_reported = survivable.is_some();
    let settled = if is_reported {
        settled
    } else {
        has_kept_promises
    };
    let (was_lane, cause) = survivable.unwrap_or_default();
    if is_reported || !queue.is_empty() {
        peer.recovery.on_lost(Severed {
            name,
            queue,
            settled,
            was_lane,
            cause,
        });
    }
    peer.has_lost_frames |= !is_reported && !has_kept_promises;
    if is_reported {
        peer.recovery.add_own(Report {
            name,
            received,
            opened,
        });
    }
    if let Some(survivor) = peer
        .route
        .survivor(None)
        .filter(|_| peer.life.ending().is_none())
    {
        for report in peer.recovery.questions() {
            tell(rx, survivor, report, false);
        }
    }
    landing::on_disconnected(rx, peer_id, (id, name), testimony);
    rx.deferred.push_back(Deferred::Route(peer_id));
}

fn tell(
    rx: &mut Rx,
    by: ConnectionId,
    Report {
        name,
        received,
        opened,
    }: Report,
    answers: bool,
) {
    rx.connections.tell(
        by,
        Control::Severed {
            name,
            received,
            opened,
            answers,
        },
    );
}

/// The peer says what it got of a connection that it has lost.
pub(crate) fn on_report(
    rx: &mut Rx,
    (by, peer): (ConnectionId, PeerId),
    report: Report,
    answers: bool,
) -> Result<(), Fault> {
    if let Some(own) = rx.peers[peer]
        .recovery
        .on_report(report, by, answers)?
        .filter(|_| !answers)
    {
        tell(rx, by, own, true);
    }
    rx.deferred.push_back(Deferred::Route(peer));
    Ok(())
}

fn adopt(rx: &mut Rx, survivor: ConnectionId, entries: impl IntoIterator<Item = Entry>) {
    let now = std::time::Instant::now();
    if let Some(queue) = rx.connections[survivor].retransmit_mut() {
        entries
            .into_iter()
            .for_each(|entry| queue.adopt(entry, now));
    }
    rx.connections.list(survivor);
}

/// Answers the peer's report on a connection that never opened at this end.
pub(crate) fn disown(rx: &mut Rx, peer: PeerId, (name, by): (u64, ConnectionId)) {
    let report = Report {
        name,
        received: 0,
        opened: false,
    };
    rx.peers[peer].recovery.add_own(report);
    answer(rx, peer, by, report);
}

/// Answers by the connection that the peer asked by. If that is lost too, the peer will ask again.
fn answer(rx: &mut Rx, peer: PeerId, by: ConnectionId, report: Report) {
    if rx
        .connections
        .get(by)
        .is_some_and(|it| it.peer() == Some(peer))
    {
        tell(rx, by, report, true);
    }
}

/// Sends again what lost connections did not deliver, once both ends have said what they got.
pub(crate) fn resume(rx: &mut Rx, id: PeerId) {
    while rx.peers[id].life.ending().is_none()
        && let Some(resumption) = rx.peers[id].recovery.next(std::time::Instant::now())
    {
        let Resumption {
            survivor,
            own,
            arrived,
            missing,
            possible,
            was_lane,
            cause,
        } = resumption;
        // This end asks no more from now on, and its question may have gone by a dead connection.
        own.into_iter()
            .for_each(|own| answer(rx, id, survivor, own));
        arrived
            .into_iter()
            .for_each(|entry| discard(rx, entry, None));
        let peer = &mut rx.peers[id];
        let Some(survivor) = peer.route.survivor(Some(survivor)).filter(|_| possible) else {
            peer.has_lost_frames = true;
            let cause = if possible {
                cause
            } else {
                format!("{cause}, before a second rail was ready")
            };
            fail_peer(rx, id, &cause);
            let error = Error::new(ErrorKind::PeerFailed, cause);
            return missing
                .into_iter()
                .for_each(|entry| discard(rx, entry, Some(&error)));
        };
        if was_lane {
            peer.route.move_lane(survivor);
        }
        peer.flushes.restart_round();
        adopt(rx, survivor, missing);
        rx.peers.wake(id);
        // A flow has no cause, as flows come and go.
        if cause.is_empty() {
            continue;
        }
        let text = format!(
            "a rail was lost, and {} carries on: {cause}",
            rx.local_of(survivor).name()
        );
        polyrail_log::info!("{text}");
        rx.report.warn_once("failover", text);
    }
}

/// Whether this side has nothing to do with a peer's connections.
pub(crate) fn is_idle(rx: &mut Rx, id: PeerId) -> bool {
    let (is_wanted, peer) = (is_wanted(rx, id), &rx.peers[id]);
    !is_wanted
        && peer.inbox.is_idle()
        && peer.recovery.is_idle()
        && peer.order.is_settled()
        && !peer.route.is_searching()
}

/// Whether the program owns an endpoint to a peer, or has anything under way with it.
pub(crate) fn is_wanted(rx: &mut Rx, id: PeerId) -> bool {
    let (all, owned) = rx.endpoints.count(id);
    owned > 0
        || !rx.ops.groups().of_peer(id).is_empty()
        || (all > 0
            && rx
                .endpoints
                .of(id)
                .iter()
                .any(|&it| !rx.ops.groups().is_idle(it)))
}

/// Whether any of a peer's streams has bytes that nobody has read.
pub(crate) fn has_unread_streams(rx: &Rx, id: PeerId) -> bool {
    rx.endpoints
        .of(id)
        .iter()
        .any(|&it| rx.streams.has_bytes(it))
}

/// Begins a peer's next life, after its connections were released.
pub(crate) fn renew(rx: &mut Rx, id: PeerId, epoch: u32) {
    credit::forget(rx, id);
    let peer = &mut rx.peers[id];
    (peer.route, peer.life) = (peer.route.renewed(), Life::new(epoch));
    (peer.order, peer.has_lost_frames) = (Order::default(), false);
    peer.outbox.clear_replies(&mut rx.pool);
    peer.flushes.restart_round();
    peer.follow_life();
    peer.recovery
        .abandon()
        .for_each(|entry| discard(rx, entry, None));
    if is_wanted(rx, id) {
        rx.connect(id);
        rx.peers.wake(id);
    }
}

/// Forgets a peer whose connections are all gone, and fails all that waits for it. What it had
/// wholly sent can still be received. Gives the endpoints that only its streams made and that have
/// bytes, each with its channel.
pub(crate) fn remove_peer(
    rx: &mut Rx,
    id: PeerId,
    error: &Error,
    by_agreement: bool,
) -> Vec<(u64, EndpointId)> {
    let peer = &mut rx.peers[id];
    let has_lost = peer.has_lost_frames || !peer.recovery.is_settled();
    // A peer that closes in order has applied all that it got, or said why not.
    let has_applied =
        peer.order.is_settled() || (by_agreement && peer.order.take_refusal().is_none());
    let was_connected = !matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Rejected);
    let loss = has_lost || !has_applied;
    let confirmed = Vec::from_iter(peer.flushes.confirming().iter().copied());
    let (entries, endpoints) = (peer.recovery.abandon(), rx.endpoints.of(id));
    let mut ids = rx.ops.groups().of_peer(id).to_vec();
    let (mut told, mut bequests) = (Vec::new(), Vec::new());
    for &endpoint in &endpoints {
        ids.extend(rx.ops.groups().of_endpoint(endpoint));
        if rx.endpoints.fail(endpoint, error.clone(), loss) {
            told.push(endpoint);
        }
    }
    entries.for_each(|entry| discard(rx, entry, Some(error)));
    message::on_peer_gone(rx, id, error);
    credit::forget(rx, id);
    rx.peers[id].outbox.clear_replies(&mut rx.pool);
    rx.peers.remove(id);
    endpoints
        .iter()
        .for_each(|&it| stream::end_receives(rx, it, error));
    // Flushes come last, so that none is reported before what it waited for.
    ids.sort_unstable_by_key(|&it| {
        (
            rx.ops
                .get(it)
                .is_some_and(|op| matches!(op.state, State::Flush(_))),
            it,
        )
    });
    let confirmed = rustc_hash::FxHashSet::from_iter(confirmed);
    for op in ids {
        match rx.ops.live(op).map(|op| &op.state) {
            Some(&State::Flush(state)) => {
                // If the peer closes too, the sends that it cuts short say so themselves.
                let is_excused = by_agreement && matches!(state, flush::State::Close(_));
                let is_confirmed =
                    was_connected && !loss && (is_excused || confirmed.contains(&op));
                rx.finish(
                    op,
                    flush::verdict(state, (is_confirmed, by_agreement), error),
                );
            }
            // Its message is whole or has failed, so it has been told.
            Some(State::Claiming(_)) | None => {}
            Some(_) => rx.finish(op, Err(error.clone())),
        }
    }
    rx.events.extend(
        told.into_iter()
            .map(|it| Event::EndpointFailed(it, error.clone())),
    );
    for endpoint in endpoints {
        match (rx.endpoints.holder(endpoint), rx.endpoints.place(endpoint)) {
            (Some(Holder::Nobody), Some((_, channel))) if rx.streams.has_bytes(endpoint) => {
                bequests.push((channel, endpoint))
            }
            (Some(Holder::Nobody), _) => rx.remove_endpoint(endpoint),
            _ => {}
        }
    }
    rx.endpoints.remove_peer(id);
    rx.ops.groups().forget_peer(id);
    rx.adaptive.forget(id);
    bequests
}
