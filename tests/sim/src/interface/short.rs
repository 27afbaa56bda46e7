//! The table for short messages, which declines whatever the dice would make slow.

use super::SimInterface;
use crate::network::{Packet, lock};
use polyrail_plugin_api::ConnectionId;
use polyrail_plugin_api::optional::{Arrived, Next, SHORT_HEADER, Short};

impl Short for SimInterface {
    fn send_short(&mut self, id: ConnectionId, header: [u8; SHORT_HEADER], payload: &[u8]) -> bool {
        let behaviour = &self.behaviour;
        assert!(
            payload.len() <= behaviour.max_payload,
            "the payload is too long"
        );
        let connection = self.connections.get(id).expect("the connection is open");
        let state = &mut *lock(&self.network);
        let wire = state.wires.get_mut(&connection.wire).expect("it is held");
        let queue = &mut wire.queues[1 - connection.side];
        if wire.ended.is_some()
            || !connection.sends.is_empty()
            || (behaviour.buffered.orders_messages != 0 && !connection.landing.is_empty())
            || queue.len() >= behaviour.window
            || self.dice.hit(behaviour.would_block.max(behaviour.defer))
        {
            return false;
        }
        queue.push_back(Packet {
            header: header.to_vec(),
            payload: payload.to_vec(),
        });
        wire.sent[connection.side] += 1;
        let counters = state.count(self.device);
        counters.messages += 1;
        counters.message_bytes += payload.len() as u64;
        true
    }

    fn take_short(&mut self) -> Next<impl Iterator<Item = Arrived<'_>>> {
        let state = lock(&self.network);
        let port = &state.ports[&self.id];
        if port.killed || !port.backlog.is_empty() || state.stalled.contains(&self.device) {
            return Next::Other;
        }
        let connections = self.connections.iter_mut();
        let mut busy = connections.filter(|(_, it)| !it.lost && it.has_work(&state));
        let Some((id, connection)) = busy.next() else {
            return Next::Nothing;
        };
        let is_plain = connection.pause == 0
            && connection.placing.is_none()
            && connection.sends.len() + connection.accesses.len() == 0;
        if busy.next().is_some() || !is_plain || self.dice.hit(self.behaviour.place) {
            return Next::Other;
        }
        let (wire, side) = (connection.wire, connection.side);
        let queue = state.wires[&wire].queues[side].iter();
        let short = queue.take_while(|packet| packet.header.len() == SHORT_HEADER);
        self.run = short.cloned().collect();
        drop(state);

        let network = &self.network;
        let mut run = self.run.iter().map(move |Packet { header, payload }| {
            let mut state = lock(network);
            state.wires.get_mut(&wire).expect("it is held").take(side);
            (header[..].try_into().expect("it is short"), &payload[..])
        });
        match run.next() {
            Some(first) => Next::Messages(id, first, run),
            None => Next::Other,
        }
    }
}
