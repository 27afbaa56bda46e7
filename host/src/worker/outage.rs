//! Leaving a stalled connection for another rail.
//!
//! A plugin waits out a long outage, since its connection may be the only one. A peer with several
//! need not wait. But every rail may be down at once, and then all are worth keeping. So a stalled
//! connection is given up only when another has delivered a frame that was sent since.

use super::Worker;
use crate::ids::ConnectionId;
use crate::proto::failure;
use crate::wire::Control;
use rustc_hash::{FxHashMap, FxHashSet};

/// For each stalled connection, the other one that is being tried, and the position to reach.
#[derive(Default)]
pub(super) struct Trials(FxHashMap<ConnectionId, (ConnectionId, u64)>);

impl Trials {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Worker {
    /// Call it just after polling every interface.
    pub(super) fn leave_stalled_rails(&mut self) {
        let stalled = self.ifaces.stalled(&self.rx.connections);
        let last = std::mem::take(&mut self.upkeep.trials);
        for &id in &stalled {
            let Some(other) = self.stand_in(id, &stalled) else {
                continue;
            };
            let earlier = last.0.get(&id).filter(|it| it.0 == other).map(|it| it.1);
            if earlier.is_none() {
                self.rx.connections.tell(other, Control::Probe {});
                self.tx().wire().send_backlog(other);
            }
            let is_queued = self.rx.connections[other].backlog_len() > 0;
            let iface = self.rx.connections[other].iface();
            let position = self.ifaces.delivery(iface, other).unwrap_or_default();
            let goal = earlier.unwrap_or(position.sent + u64::from(is_queued));
            if position.delivered >= goal {
                failure::lose(&mut self.rx, id, "its path is down");
            } else {
                self.upkeep.trials.0.insert(id, (other, goal));
            }
        }
    }

    /// A connection that could carry a stalled one's frames.
    fn stand_in(
        &self,
        id: ConnectionId,
        stalled: &FxHashSet<ConnectionId>,
    ) -> Option<ConnectionId> {
        let is_able = |id: &ConnectionId| {
            let connection = &self.rx.connections[*id];
            connection.is_open() && connection.retransmit().is_some()
        };
        let peer = &self.rx.peers[self.rx.connections[id].peer().filter(|_| is_able(&id))?];
        let mut others = peer.route.connections().filter(|it| !stalled.contains(it));
        others.find(is_able).filter(|_| peer.life.is_open())
    }
}
