//! Receiving tagged and active messages.

use super::inbound::Fault;
use super::link::{Assembly, Filling};
use super::{
    Completion, Envelope, Event, Kind, LinkId, MAX_ACTIVE_HEADER, MessageId, Op, OpId, Outcome,
    PeerId, State, cost,
};
use crate::memory::{Buffer, Span};
use crate::wire::{Class, Offer};
use crate::{Error, lanes};
use polyrail_loader::abi::Flow;

/// A receive that waits for a message.
pub(crate) struct Receive {
    pub buffer: Buffer,
    pub cookie: u64,
}

impl Receive {
    /// Ends with a payload that is all here.
    #[inline]
    fn complete(self, tag: u64, payload: &[u8]) -> Completion {
        self.buffer.write(0, payload);
        let error = (payload.len() > self.buffer.len())
            .then(|| Error::truncated(payload.len(), self.buffer.len()));
        Completion::new(
            self.cookie,
            Outcome {
                length: payload.len(),
                value: tag,
            },
            error,
        )
    }
}

const OVERSPENT: Fault = "it sent more than its credit";

impl State {
    #[inline(always)]
    pub fn appetite(&self) -> Flow {
        if self.posted.is_empty() {
            Flow::ENOUGH
        } else {
            Flow::MORE
        }
    }

    /// Any other whole tagged message.
    #[inline]
    pub(super) fn on_tag(&mut self, peer: PeerId, tag: u64, payload: &[u8]) -> Result<Flow, Fault> {
        if !self.charge(peer, cost(payload.len())) {
            return Err(OVERSPENT);
        }
        let Some(receive) = self.posted.take(tag) else {
            self.keep_tag(peer, tag, payload);
            return Ok(Flow::MORE);
        };
        if receive.buffer.staged().is_some() {
            self.stage_tag(peer, tag, payload, receive);
        } else {
            self.events
                .push_back(Event::Completed(receive.complete(tag, payload)));
        }
        self.replenish(peer);
        Ok(self.appetite())
    }

    fn keep_tag(&mut self, peer: PeerId, tag: u64, payload: &[u8]) {
        let id = self.add_arrival(peer, Envelope::tagged(tag, payload.len()), 1);
        let arrival = &mut self.arrivals[id];
        arrival.bytes.copy_from_slice(payload);
        arrival.whole = true;
        self.unexpected.push(tag, id);
        self.replenish(peer);
    }

    /// Starts any other message. Its inline bytes then go to the link's assembly.
    pub(super) fn open_envelope(
        &mut self,
        link: LinkId,
        peer: PeerId,
        envelope: Envelope,
    ) -> Result<(), Fault> {
        let total = envelope.inline_length();
        if self.links[link].assembly.is_some() {
            return Err("it began a message inside another");
        }
        if envelope.header_length > MAX_ACTIVE_HEADER
            || total > lanes::MAX_EAGER + 2 * MAX_ACTIVE_HEADER
        {
            return Err("it announced an oversized message");
        }
        if envelope.is_eager() && !self.charge(peer, cost(total)) {
            return Err(OVERSPENT);
        }
        let target = match envelope.class {
            Class::Tagged => match self.posted.take(envelope.key) {
                Some(receive) if envelope.is_eager() && total == envelope.length => {
                    Filling::Receive(self.add_receive(peer, &envelope, receive))
                }
                matched => {
                    let id = self.add_arrival(peer, envelope, 1);
                    match matched {
                        Some(receive) => {
                            self.arrivals[id].claim =
                                Some(self.add_receive(peer, &envelope, receive))
                        }
                        None => self.unexpected.push(envelope.key, id),
                    }
                    Filling::Arrival(id)
                }
            },
            Class::Active => {
                let alignment = self
                    .active_ids
                    .get(&(envelope.key as u32))
                    .copied()
                    .unwrap_or(1);
                Filling::Arrival(self.add_arrival(peer, envelope, alignment))
            }
        };
        self.links[link].assembly = Some(Assembly {
            target,
            filled: 0,
            total,
        });
        self.replenish(peer);
        Ok(())
    }

    /// Pulls a long eager message over the rails, into its receive or else into a buffer of its own.
    pub(super) fn on_striped(
        &mut self,
        peer: PeerId,
        tag: u64,
        length: u64,
        sender_op: u64,
    ) -> Result<(), Fault> {
        if length > lanes::MAX_EAGER as u64 || sender_op == 0 {
            return Err("it announced an oversized message");
        }
        let envelope = Envelope::tagged(tag, length as usize);
        if !self.charge(peer, cost(envelope.length)) {
            return Err(OVERSPENT);
        }
        let waiting = Envelope {
            sender_op,
            ..envelope
        };
        let op = match self.posted.take(tag) {
            Some(receive) => self.add_receive(peer, &waiting, receive),
            None => {
                let message = self.add_arrival(peer, envelope, 1);
                self.unexpected.push(tag, message);
                // An arrival keeps its bytes until it is whole, which the operation's end makes it.
                let bytes = self.arrivals[message].bytes.as_mut_ptr();
                let buffer = Buffer::of_span(Span::new(bytes, envelope.length));
                let op = self.add_receive(peer, &waiting, Receive { buffer, cookie: 0 });
                (self.ops[op].cookie, self.ops[op].fills) = (None, Some(message));
                op
            }
        };
        self.fetch_payload(op, None);
        self.replenish(peer);
        Ok(())
    }

    /// Ends a receive with bytes that the program already has.
    pub fn receive_bytes(&mut self, bytes: &[u8], receive: Receive) -> OpId {
        let id = self.add_receive(
            PeerId::default(),
            &Envelope::tagged(0, bytes.len()),
            receive,
        );
        self.ops[id].starting = true;
        self.ops[id].buffer.write(0, bytes);
        self.finish(id, Ok(()));
        id
    }

    pub(super) fn add_receive(
        &mut self,
        peer: PeerId,
        envelope: &Envelope,
        receive: Receive,
    ) -> OpId {
        let room = receive.buffer.len();
        let kind = Kind::Receive {
            sender_op: envelope.sender_op,
            offer: None,
        };
        let mut op = Op::new(kind, Some(receive.cookie), peer, receive.buffer);
        op.length = room.min(envelope.length);
        op.outcome = Outcome {
            length: envelope.length,
            value: envelope.key,
        };
        op.error = (envelope.length > room).then(|| Error::truncated(envelope.length, room));
        self.ops.insert(op)
    }

    /// The link's assembly, if `length` more bytes belong to it.
    pub(super) fn assembly(&self, link: LinkId, length: usize) -> Result<Assembly, Fault> {
        let assembly = self.links[link]
            .assembly
            .filter(|assembly| length <= assembly.total - assembly.filled);
        assembly.ok_or("it sent bytes that belong to no message")
    }

    pub(super) fn fill_assembly(&mut self, link: LinkId, payload: &[u8]) -> Result<(), Fault> {
        let Assembly { target, filled, .. } = self.assembly(link, payload.len())?;
        match target {
            Filling::Receive(op) => self
                .ops
                .get(op)
                .iter()
                .for_each(|op| op.buffer.write(filled, payload)),
            Filling::Arrival(id) => {
                let arrival = &mut self.arrivals[id];
                arrival.bytes[arrival.start + filled..][..payload.len()].copy_from_slice(payload);
            }
        }
        self.advance_assembly(link, payload.len());
        Ok(())
    }

    pub(super) fn advance_assembly(&mut self, link: LinkId, length: usize) {
        let slot = &mut self.links[link].assembly;
        if let Some(assembly) = slot {
            assembly.filled += length;
        }
        match slot
            .take_if(|assembly| assembly.filled >= assembly.total)
            .map(|assembly| assembly.target)
        {
            Some(Filling::Receive(op)) => self.finish(op, Ok(())),
            Some(Filling::Arrival(id)) => self.arrival_is_whole(id),
            None => {}
        }
    }

    /// Keeps a broken plugin's target alive for good.
    pub(super) fn leak_assembly(&mut self, link: LinkId) {
        if let Some(Assembly {
            target: Filling::Arrival(id),
            ..
        }) = self.links[link].assembly
        {
            self.leak_arrival(id);
        }
    }

    pub(super) fn leak_arrival(&mut self, id: MessageId) {
        let fresh = self.pool.take(self.arrivals[id].bytes.len());
        std::mem::forget(std::mem::replace(&mut self.arrivals[id].bytes, fresh));
    }

    pub(super) fn arrival_is_whole(&mut self, id: MessageId) {
        let arrival = &mut self.arrivals[id];
        arrival.whole = true;
        let (active, key) = (
            arrival.envelope.class == Class::Active,
            arrival.envelope.key as u32,
        );
        if let Some(op) = arrival.claim {
            self.deliver(id, op);
        } else if arrival.unwanted || (active && arrival.error.is_some()) {
            self.release_arrival(id);
        } else if active && self.active_ids.contains_key(&key) {
            self.events.push_back(Event::Message(id));
        } else if active {
            self.drop_unhandled(id, key);
        }
    }

    pub fn drop_unhandled(&mut self, message: MessageId, id: u32) {
        self.counters.unhandled_messages += 1;
        self.warn_once("handler", format_args!("dropped an active message with id {id}, which has no handler; later ones are only counted"));
        self.release_arrival(message);
    }

    /// Receives a held message: at once if its payload is here, or else by an operation.
    #[inline]
    pub fn claim(&mut self, id: MessageId, receive: Receive) -> Result<Completion, OpId> {
        let arrival = &self.arrivals[id];
        let (peer, envelope, whole) = (arrival.peer, arrival.envelope, arrival.whole);
        if whole
            && envelope.is_eager()
            && arrival.error.is_none()
            && receive.buffer.staged().is_none()
        {
            let completion = receive.complete(envelope.key, &arrival.bytes[arrival.payload()]);
            self.remove_arrival(id);
            return Ok(completion);
        }
        let op = self.add_receive(peer, &envelope, receive);
        self.ops[op].starting = true;
        self.arrivals[id].claim = Some(op);
        if whole {
            self.deliver(id, op);
        }
        Err(op)
    }

    fn deliver(&mut self, id: MessageId, op: OpId) {
        let arrival = &self.arrivals[id];
        if let Some(error) = arrival.error.clone() {
            self.finish(op, Err(error));
        } else if arrival.envelope.is_eager() {
            self.ops[op]
                .buffer
                .write(0, &arrival.bytes[arrival.payload()]);
            self.finish(op, Ok(()));
        } else {
            self.fetch_payload(op, Offer::unpack(arrival.offer()));
        }
        self.remove_arrival(id);
    }
}
