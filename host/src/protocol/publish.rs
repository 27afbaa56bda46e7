//! Copying a worker's state to where `polyrail stat` reads it.

use super::{PeerId, Phase, Route, State};
use crate::stat::{LaneRole, PeerLoad, PeerState, WorkerLoad};

impl State {
    /// Publishes the depths of the queues, which change too often to be kept up to date.
    pub fn publish(&mut self, asleep: bool) {
        let load = WorkerLoad {
            direct_bytes: 0,
            posted_receives: self.posted.len() as u64,
            unexpected_messages: self.unexpected.len() as u64,
            unexpected_bytes: self.budget.held,
            pending_operations: self.ops.len() as u64,
            pool_bytes: self.pool.bytes() as u64,
            strangers: self.strangers as u64,
            strangers_dropped: self.counters.strangers_dropped,
            unhandled_messages: self.counters.unhandled_messages,
            failed_peers: self.counters.failed_peers,
        };
        self.meter.update(asleep, load);
        // Only busy peers have queues, so the cost does not grow with the number of idle ones.
        while let Some(peer) = self.shown_busy.pop() {
            if let Some(peer) = self.peers.get_mut(peer) {
                peer.shown_busy = false;
            }
            self.show_peer(peer);
        }
        for index in 0..self.busy.len() {
            self.publish_peer(self.busy[index]);
        }
    }

    /// Call it when a peer's endpoints, route or lanes have changed.
    pub fn publish_peer(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id)
            && peer.busy
            && !std::mem::replace(&mut peer.shown_busy, true)
        {
            self.shown_busy.push(id);
        }
        self.show_peer(id);
    }

    fn show_peer(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get(id) else {
            return;
        };
        let state = match peer.route {
            Route::Ready => PeerState::Connected,
            Route::Dying { .. } => PeerState::Failing,
            Route::Idle if peer.links.is_empty() => PeerState::Unused,
            Route::Idle => PeerState::Connected,
            _ => PeerState::Connecting,
        };
        let load = PeerLoad {
            endpoints: peer.channels.len() as u64,
            queued_operations: (peer.ordered.len() + peer.streams.len() + peer.bulk.len()) as u64,
        };
        peer.meter.update(peer.worker, state, load);
        for &id in &peer.links {
            let link = &mut self.links[id];
            let role = match link.phase {
                _ if peer.lane == Some(id) => LaneRole::Messages,
                _ if peer.rails.contains(&id) => LaneRole::Bulk,
                Phase::Open { .. } => LaneRole::Inbound,
                _ => LaneRole::Handshake,
            };
            let mut entries = peer.plan.iter().flat_map(|plan| plan.address.entries());
            let remote = entries.find(|entry| Some(entry.resource) == link.remote_resource);
            link.meter
                .update(&peer.meter, role, remote.map(|entry| &entry.device[..]));
        }
    }
}
