//! The tables for delivery and recall.

use super::{Deferred, SimInterface};
use crate::network::lock;
use polyrail_plugin_api::optional::{Delivery, Position, Recall, Search};
use polyrail_plugin_api::{ConnectionId, Result};

impl Delivery for SimInterface {
    /// Packets reach the peer's machine only when their sender asks, which is as late as they could.
    fn delivery(&mut self, id: ConnectionId) -> Result<Position> {
        let (connection, state) = (self.connections.get(id)?, &mut *lock(&self.network));
        let wire = state.wires.get_mut(&connection.wire).expect("it is held");
        let far = 1 - connection.side;
        if !state.stalled.contains(&self.device) && !wire.released[far] {
            let under_way = (wire.queues[far].len() - wire.waiting_locally(far)) as u64;
            let is_late = self.dice.hit(self.behaviour.defer.min(50));
            wire.arrived[far] += if is_late { under_way / 2 } else { under_way };
        }
        Ok(Position {
            sent: wire.sent[connection.side],
            delivered: wire.arrived[far],
        })
    }
}

impl Recall for SimInterface {
    fn recall(&mut self, id: ConnectionId, search: &mut Search<'_>) {
        let Ok(connection) = self.connections.get(id) else {
            return;
        };
        for deferred in &mut connection.sends {
            if let Deferred::Send(_, held) = deferred {
                search.held(held);
            }
        }
        if let Some(placement) = &mut connection.placing {
            search.placement(placement);
        }
    }
}
