//! What a worker tells people: its counters, its warnings, and the rows that `polyrail stat` reads.

use super::Rx;
use crate::ids::PeerId;
use crate::select::Local;
use crate::stat::{LaneRole, PeerLoad, PeerState, WorkerLoad, WorkerMeter};
use crate::{Context, Error};
use std::fmt::Display;

/// Counts of what a worker has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Active messages dropped because their id had no handler.
    pub unhandled_messages: u64,
    /// Connections dropped before they proved that they know this worker.
    pub strangers_dropped: u64,
    /// Peers lost other than by an orderly close.
    pub failed_peers: u64,
    /// Bytes held now for data that the program has not yet taken, overhead included.
    pub unexpected_bytes: u64,
}

pub(crate) struct Report {
    pub meter: WorkerMeter,
    counters: Counters,
    warned: Vec<&'static str>,
    /// The peers whose rows show queues, which must be shown empty once they are.
    shown_busy: Vec<PeerId>,
}

impl Report {
    pub(super) fn new(context: &Context, worker: u64, locals: &[Local]) -> Self {
        Self {
            meter: context.meter().worker(
                worker,
                locals.iter().map(|it| (it.name(), it.device.is_encrypted)),
            ),
            counters: Counters::default(),
            warned: Vec::new(),
            shown_busy: Vec::new(),
        }
    }

    #[cold]
    pub fn warn_once(&mut self, topic: &'static str, text: impl Display) {
        if !self.warned.contains(&topic) {
            self.warned.push(topic);
            polyrail_log::warn!("{text}");
        }
    }

    #[cold]
    pub(super) fn count_unhandled(&mut self, id: u32) {
        self.counters.unhandled_messages += 1;
        self.warn_once("handler", format_args!("dropped an active message with id {id}, which has no handler; later ones are only counted"));
    }

    pub fn count_unauthenticated(&mut self) {
        self.counters.strangers_dropped += 1;
    }

    pub fn count_failure(&mut self, worker: u64, endpoints: usize, error: &Error) {
        self.counters.failed_peers += 1;
        self.meter.note_failure(worker, endpoints, error);
        polyrail_log::info!("{error}");
    }
}

pub(crate) fn counters(rx: &Rx) -> Counters {
    Counters {
        unexpected_bytes: rx.lender.held(),
        ..rx.report.counters
    }
}

/// Publishes the depths of the queues, which change too often to be kept up to date.
pub(crate) fn publish(rx: &mut Rx, asleep: bool, unauthenticated: usize) {
    let ((posted, unexpected), counters) = (rx.tags.waiting(), counters(rx));
    let load = WorkerLoad {
        direct_bytes: 0,
        posted_receives: posted as u64,
        unexpected_messages: unexpected as u64,
        unexpected_bytes: counters.unexpected_bytes,
        pending_operations: rx.ops.len() as u64,
        pool_bytes: rx.pool.bytes() as u64,
        strangers: unauthenticated as u64,
        strangers_dropped: counters.strangers_dropped,
        unhandled_messages: counters.unhandled_messages,
        failed_peers: counters.failed_peers,
    };
    rx.report.meter.update(asleep, load);
    // Only busy peers have queues, so the cost does not grow with the number of idle ones.
    let mut peers = std::mem::take(&mut rx.report.shown_busy);
    peers.extend(rx.peers.busy());
    peers.drain(..).for_each(|peer| publish_peer(rx, peer));
    peers.extend(rx.peers.busy());
    rx.report.shown_busy = peers;
}

/// Call it when a peer's endpoints, route or lanes have changed.
pub(crate) fn publish_peer(rx: &mut Rx, id: PeerId) {
    let Some(peer) = rx.peers.get(id) else {
        return;
    };
    let route = &peer.route;
    let state = match peer.life.ending() {
        Some(_) => PeerState::Failing,
        None if route.is_searching() => PeerState::Connecting,
        None if route.connections().next().is_none() => PeerState::Unused,
        None => PeerState::Connected,
    };
    let load = PeerLoad {
        endpoints: rx.endpoints.count(id).0 as u64,
        queued_operations: peer.outbox.operations() as u64,
    };
    if load.queued_operations > 0 && rx.report.shown_busy.last() != Some(&id) {
        rx.report.shown_busy.push(id);
    }
    peer.meter.update(peer.worker, state, load);
    for connection in route.connections() {
        let role = match route.carriers().position(|it| it == connection) {
            _ if route.lane() == Some(connection) => LaneRole::Messages,
            Some(_) => LaneRole::Bulk,
            None if rx.connections[connection].is_open() => LaneRole::Inbound,
            None => LaneRole::Handshake,
        };
        let mut entries = route
            .plan()
            .into_iter()
            .flat_map(|plan| plan.address.entries());
        let remote =
            entries.find(|entry| Some(entry.resource) == route.remote_resource(connection));
        (rx.connections[connection].meter).update(
            &peer.meter,
            role,
            remote.map(|it| &it.device[..]),
        );
    }
}
