//! Connections and messages.

mod accounts;
mod short;

use crate::memory::Request;
use crate::network::{Packet, Port, Shared, State, Wire, lock, unique};
use crate::transport::Behaviour;
use polyrail_plugin_api::optional::Doubt;
use polyrail_plugin_api::{
    Completion, ConnectionId, Connections, Error, Events, Flow, Held, Interface, MAX_HEADER,
    Message, Placement, Reach, Result, Sent,
};
use std::collections::VecDeque;

/// The most messages that one progress call delivers on a connection.
const BURST: usize = 16;

/// An operation that waits for progress.
pub(crate) enum Deferred {
    Send(Vec<u8>, Held),
    OneSided(Request, Completion),
    Flush(Completion),
}

impl From<Deferred> for Completion {
    fn from(deferred: Deferred) -> Self {
        match deferred {
            Deferred::Send(_, held) => held.into(),
            Deferred::OneSided(_, completion) | Deferred::Flush(completion) => completion,
        }
    }
}

#[derive(Default)]
pub(crate) struct Connection {
    pub wire: u64,
    pub side: usize,
    sends: VecDeque<Deferred>,
    /// Finished in a random order, as nothing orders them.
    pub accesses: Vec<Deferred>,
    /// Buffered puts that have yet to land, in order.
    pub landing: VecDeque<Request>,
    /// The puts that were unfinished when it ended.
    pub doubts: Option<Vec<Doubt>>,
    placing: Option<Placement>,
    /// Progress calls to sit out.
    pause: u64,
    lost: bool,
}

pub(crate) struct Dice(fastrand::Rng);

impl Dice {
    pub fn hit(&mut self, percent: u64) -> bool {
        self.0.u64(..100) < percent
    }

    pub fn up_to(&mut self, most: usize) -> usize {
        self.0.usize(..=most)
    }
}

pub(crate) struct SimInterface {
    pub network: Shared,
    pub device: usize,
    pub behaviour: Behaviour,
    pub dice: Dice,
    pub connections: Connections<Connection>,
    id: u64,
    /// Copies of the short messages last offered to the host.
    run: Vec<Packet>,
}

impl SimInterface {
    pub fn open(network: &Shared, device: usize, behaviour: Behaviour) -> Self {
        let (id, mut state) = (unique(), lock(network));
        let port = Port {
            device,
            backlog: Vec::new(),
            killed: false,
        };
        state.ports.insert(id, port);
        state.opened.push(id);
        Self {
            network: network.clone(),
            device,
            behaviour,
            dice: Dice(fastrand::Rng::with_seed(behaviour.seed)),
            connections: Connections::default(),
            id,
            run: Vec::new(),
        }
    }

    /// The id of the interface that an address names.
    fn resolve(&self, address: &[u8]) -> Result<u64> {
        let Some((id, &[device])) = address.split_first_chunk() else {
            return Err(Error::invalid("a simulated address has 9 bytes"));
        };
        if usize::from(device) != self.device && !self.behaviour.switched {
            return Err(Error::unreachable("it is on another simulated fabric"));
        }
        Ok(u64::from_le_bytes(*id))
    }
}

impl Interface for SimInterface {
    fn address(&self) -> Vec<u8> {
        [&self.id.to_le_bytes()[..], &[self.device as u8]].concat()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        self.resolve(address).map(|_| Reach::DIRECT)
    }

    fn connect(&mut self, id: ConnectionId, address: &[u8]) -> Result<()> {
        let (peer, device) = (self.resolve(address)?, self.device);
        let state = &mut *lock(&self.network);
        let mut wire = Wire {
            interfaces: [self.id, peer],
            device,
            ..Wire::default()
        };
        let connection = self.connections.insert(id, Connection::default());
        connection.wire = unique();
        match state.ports.get_mut(&peer) {
            Some(port)
                if (port.device == device || self.behaviour.switched)
                    && !port.killed
                    && !state.down.contains(&device) =>
            {
                wire.far_device = port.device;
                port.backlog.push(connection.wire);
            }
            _ => (wire.ended, wire.released[1]) = (Some("nothing answers there"), true),
        }
        state.wires.insert(connection.wire, wire);
        state.count(device).connections += 1;
        Ok(())
    }

    fn disconnect(&mut self, id: ConnectionId, events: &mut Events<'_>) {
        if let Some(mut connection) = self.connections.remove(id) {
            connection.abandon(events, &Error::cancelled());
            lock(&self.network).release(connection.wire, connection.side);
        }
    }

    fn send(&mut self, id: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let (behaviour, length) = (&self.behaviour, message.payload_len());
        // A host that breaks the ABI's rules must not go unnoticed.
        assert!((1..=MAX_HEADER).contains(&message.header().len()));
        assert!(length <= behaviour.max_payload, "the payload is too long");
        assert_eq!(message.parts().map(<[u8]>::len).sum::<usize>(), length);
        let connection = self.connections.get(id)?;
        let state = &mut *lock(&self.network);
        let wire = state.wires.get_mut(&connection.wire).expect("it is held");
        if let Some(reason) = wire.ended {
            return Err(Error::unreachable(reason));
        }
        let queue = &mut wire.queues[1 - connection.side];
        if queue.len() + connection.sends.len() >= behaviour.window
            || self.dice.hit(behaviour.would_block)
        {
            return Ok(Sent::WouldBlock);
        }
        let header = message.header().to_vec();
        let waits = behaviour.buffered.orders_messages != 0 && !connection.landing.is_empty();
        if !connection.sends.is_empty() || waits || self.dice.hit(behaviour.defer) {
            let held = Deferred::Send(header, message.hold());
            connection.sends.push_back(held);
        } else {
            let payload = Vec::from_iter(message.parts()).concat();
            queue.push_back(Packet { header, payload });
        }
        wire.sent[connection.side] += 1;
        let counters = state.count(self.device);
        counters.messages += 1;
        counters.message_bytes += length as u64;
        Ok(Sent::Taken)
    }

    fn progress(&mut self, events: &mut Events<'_>, _: bool) -> Result<bool> {
        let state = &mut *lock(&self.network);
        let port = state.ports.get_mut(&self.id).expect("it is open");
        if port.killed {
            return Err(Error::failed("the simulated interface was killed"));
        }
        if state.stalled.contains(&self.device) {
            let mut moved = false;
            for (id, connection) in self.connections.iter_mut() {
                let waiting = state.wires[&connection.wire].waiting_locally(connection.side);
                moved |= waiting > 0 || connection.placing.is_some();
                connection.receive(id, state, waiting, || false, events);
            }
            return Ok(moved);
        }
        let backlog = std::mem::take(&mut port.backlog);
        let mut moved = !backlog.is_empty();
        for wire in backlog {
            match events.accepted() {
                Some(id) => {
                    let connection = self.connections.insert(id, Connection::default());
                    (connection.wire, connection.side) = (wire, 1);
                }
                None => state.release(wire, 1),
            }
        }
        for (id, connection) in self.connections.iter_mut() {
            if connection.lost || !connection.has_work(state) {
                continue;
            }
            // A delay counts as movement, so that a worker does not sleep through it.
            moved = true;
            // The target has a turn to see those bytes before the loss is reported.
            if state.wires[&connection.wire].ended.is_some()
                && connection.land_unheard(state, &mut self.dice)
            {
                continue;
            }
            if connection.pause > 0 {
                connection.pause -= 1;
                continue;
            }
            connection.pause = self.dice.0.u64(..=self.behaviour.delay);
            let is_ordered = self.behaviour.buffered.orders_messages != 0;
            connection.finish(state, &mut self.dice, is_ordered, events);
            connection.receive(
                id,
                state,
                BURST,
                || self.dice.hit(self.behaviour.place),
                events,
            );
        }
        Ok(moved)
    }

    fn close(mut self, events: &mut Events<'_>) {
        for id in self.connections.ids() {
            self.disconnect(id, events);
        }
        let mut state = lock(&self.network);
        for wire in state.ports.remove(&self.id).expect("it is open").backlog {
            state.release(wire, 1);
        }
    }
}

impl Connection {
    fn has_work(&self, state: &State) -> bool {
        let wire = &state.wires[&self.wire];
        let deferred = self.sends.len() + self.accesses.len() + self.landing.len();
        deferred + wire.queues[self.side].len() > 0
            || self.placing.is_some()
            || wire.ended.is_some()
    }

    /// Lands some of the buffered puts. One that is refused breaks the connection, as on a device.
    pub fn land(&mut self, state: &mut State, most: usize) {
        for _ in 0..most.min(self.landing.len()) {
            if state.wires[&self.wire].ended.is_some() {
                break;
            }
            if self.landing[0].perform(state).is_ok() {
                self.landing.pop_front();
            } else {
                let wire = state.wires.get_mut(&self.wire).expect("it is held");
                wire.ended = Some("a put was refused");
            }
        }
    }

    /// Carries out some of the deferred operations.
    fn finish(
        &mut self,
        state: &mut State,
        dice: &mut Dice,
        is_ordered: bool,
        events: &mut Events<'_>,
    ) {
        if state.wires[&self.wire].ended.is_some() {
            return;
        }
        let count = dice.0.usize(1..=BURST);
        let mut due = Vec::from_iter(self.sends.drain(..count.min(self.sends.len())));
        for _ in 0..count.min(self.accesses.len()) {
            let chosen = dice.0.usize(..self.accesses.len());
            due.push(self.accesses.swap_remove(chosen));
        }
        if !self.landing.is_empty() && dice.hit(20) {
            self.land(state, count);
        }
        for deferred in due {
            if is_ordered || !matches!(deferred, Deferred::Send(..)) {
                self.land(state, usize::MAX);
            }
            if let Some(reason) = state.wires[&self.wire].ended {
                match deferred {
                    Deferred::OneSided(..) => self.accesses.push(deferred),
                    _ => events.fail(deferred, &Error::unreachable(reason)),
                }
                continue;
            }
            match deferred {
                Deferred::Flush(completion) => events.complete(completion),
                Deferred::Send(header, held) => {
                    let payload = Vec::from_iter(held.parts(events.call())).concat();
                    let wire = state.wires.get_mut(&self.wire).expect("it is held");
                    wire.queues[1 - self.side].push_back(Packet { header, payload });
                    events.complete(held);
                }
                Deferred::OneSided(request, completion) => match request.perform(state) {
                    Ok(value) => events.complete_with(completion, value),
                    Err(error) => events.fail(completion, &error),
                },
            }
        }
    }

    fn receive(
        &mut self,
        id: ConnectionId,
        state: &mut State,
        most: usize,
        mut places: impl FnMut() -> bool,
        events: &mut Events<'_>,
    ) {
        let wire = state.wires.get_mut(&self.wire).expect("it is held");
        if let Some(mut placement) = self.placing.take() {
            if let Some(Packet { payload, .. }) = wire.take(self.side) {
                let buffer = placement.buffer(events.call());
                let rest = buffer.len().min(payload.len() / 2)..buffer.len();
                buffer[rest.clone()].copy_from_slice(&payload[rest]);
                events.complete(placement);
            } else {
                events.fail(placement, &Error::unreachable("a packet was cut short"));
            }
        }
        for _ in 0..most {
            if let Some(Packet { header, payload }) = wire.queues[self.side].front()
                && places()
            {
                // As on a socket, the front is in place a while before the rest comes, if it does.
                let mut placement = events.place(id, header, payload.len());
                let buffer = placement.buffer(events.call());
                let front = buffer.len().min(payload.len() / 2);
                buffer[..front].copy_from_slice(&payload[..front]);
                self.placing = Some(placement);
                return;
            }
            let Some(Packet { header, payload }) = wire.take(self.side) else {
                if let Some(reason) = wire.ended {
                    self.lost = true;
                    events.lost(id, reason);
                }
                return;
            };
            if events.message(id, &header, &payload) == Flow::ENOUGH {
                return;
            }
        }
    }

    fn abandon(&mut self, events: &mut Events<'_>, error: &Error) {
        for deferred in self.sends.drain(..).chain(self.accesses.drain(..)) {
            events.fail(deferred, error);
        }
        if let Some(placement) = self.placing.take() {
            events.fail(placement, error);
        }
    }
}
