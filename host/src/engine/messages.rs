//! The calls for tagged messages, active messages and streams.

use super::Engine;
use crate::memory::Buffer;
use crate::protocol::{
    Block, EndpointId, Kind, MAX_ACTIVE_HEADER, MessageId, Operation, Outgoing, Receive, Started,
    StreamChunk, Waiting, cost,
};
use crate::wire::{Class, Frame, NO_REPLY};
use crate::{Error, Result, lanes};

/// A tagged message that has arrived and is not yet received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// For [`Engine::fetch`], if the probe removed it.
    pub message: MessageId,
    /// Its tag.
    pub tag: u64,
    /// Its length.
    pub length: usize,
}

/// An active message that the engine holds. Its bytes stay in place until it is fetched or released.
#[derive(Debug)]
#[non_exhaustive]
pub struct Held<'a> {
    /// The id it was sent to.
    pub id: u32,
    /// The user header.
    pub header: &'a [u8],
    /// The payload's length.
    pub length: usize,
    /// Whether the payload waits at the sender, for [`Engine::fetch`].
    pub waits: bool,
    /// The payload, unless it waits. Even when empty, its address is no other held message's.
    pub data: &'a mut [u8],
}

/// How to send an active message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ActiveOptions {
    reply: bool,
    waits: Option<bool>,
}

impl ActiveOptions {
    /// Gives the receiver an endpoint to reply on.
    pub fn with_reply(self) -> Self {
        Self {
            reply: true,
            ..self
        }
    }

    /// Sends the payload at once, as long as the receiver has room for it.
    pub fn eager(self) -> Self {
        Self {
            waits: Some(false),
            ..self
        }
    }

    /// Keeps the payload here until the receiver fetches it.
    pub fn rendezvous(self) -> Self {
        Self {
            waits: Some(true),
            ..self
        }
    }
}

fn tagged(tag: u64, waits: Option<bool>) -> Kind {
    Kind::Send(Outgoing {
        class: Class::Tagged,
        key: tag,
        channel: NO_REPLY,
        prefix: Block::default(),
        header_length: 0,
        waits,
        sent: None,
    })
}

impl Engine {
    /// Sends a tagged message. It ends when the buffer may be used again.
    #[inline(always)]
    pub fn send(&mut self, endpoint: EndpointId, tag: u64, buffer: Buffer, cookie: u64) -> Started {
        match self.try_send(self.addressee(endpoint), tag, &buffer) {
            true => Started::done().with_cookie(cookie),
            false => self.send_any(endpoint, tag, buffer, cookie),
        }
    }

    #[inline(never)]
    fn send_any(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        mut buffer: Buffer,
        cookie: u64,
    ) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        if let Ok(peer) = self.state.peer_of(endpoint)
            && buffer.len() < self.state.peers[peer].protocols.rendezvous_from
            && let Some(started) = self.send_quickly(
                peer,
                Frame::Tag { tag },
                &buffer,
                cost(buffer.len()),
                cookie,
            )
        {
            return started;
        }
        self.submit(endpoint, tagged(tag, None), buffer, cookie)
    }

    /// Sends a tagged message, and ends only once a receive has matched it.
    pub fn send_sync(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        mut buffer: Buffer,
        cookie: u64,
    ) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        self.submit(endpoint, tagged(tag, Some(true)), buffer, cookie)
    }

    /// Receives the oldest message, from any peer, whose tag equals `tag` in the bits of `mask`.
    #[inline(always)]
    pub fn receive(&mut self, tag: u64, mask: u64, buffer: Buffer, cookie: u64) -> Started {
        match self.try_receive(tag, mask, buffer, cookie) {
            Ok(operation) => Started::Pending(operation),
            Err(buffer) => self.receive_any(tag, mask, buffer, cookie),
        }
    }

    #[inline(never)]
    fn receive_any(&mut self, tag: u64, mask: u64, mut buffer: Buffer, cookie: u64) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        if !self.state.unexpected.is_empty()
            && let Some(message) = self.state.unexpected.take(tag, mask)
        {
            return self.take_payload(message, buffer, cookie);
        }
        if self.stopped {
            return Started::failed(super::stopped()).with_cookie(cookie);
        }
        let order = self
            .state
            .posted
            .push(tag, mask, Receive { buffer, cookie });
        Started::Pending(Operation(Waiting::Receive { order, tag, mask }))
    }

    /// Finds the message that [`receive`](Self::receive) would. With `remove`, no receive or probe
    /// matches it again, and it must be fetched or released.
    pub fn probe(&mut self, tag: u64, mask: u64, remove: bool) -> Option<Probed> {
        let unexpected = &mut self.state.unexpected;
        let message = if remove {
            unexpected.take(tag, mask)
        } else {
            unexpected.peek(tag, mask)
        }?;
        let arrival = self.state.arrivals.get_mut(message)?;
        arrival.given |= remove;
        Some(Probed {
            message,
            tag: arrival.envelope.key,
            length: arrival.envelope.length,
        })
    }

    /// Receives the payload of an active message, or of a tagged one that a probe removed.
    pub fn fetch(&mut self, message: MessageId, mut buffer: Buffer, cookie: u64) -> Started {
        if !self
            .state
            .arrivals
            .get(message)
            .is_some_and(|arrival| arrival.given && arrival.claim.is_none())
        {
            return Started::failed(Error::invalid("the message is not held for the program"))
                .with_cookie(cookie);
        }
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            self.release(message);
            return failed;
        }
        self.take_payload(message, buffer, cookie)
    }

    /// Fills a buffer of any kind with `bytes`, and ends as a receive of them would.
    #[doc(hidden)]
    pub fn receive_bytes(&mut self, bytes: &[u8], mut buffer: Buffer, cookie: u64) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        let op = self.state.receive_bytes(bytes, Receive { buffer, cookie });
        self.conclude(op)
    }

    #[inline]
    fn take_payload(&mut self, message: MessageId, buffer: Buffer, cookie: u64) -> Started {
        let peer = self.state.arrivals[message].peer;
        let claimed = self.state.claim(message, Receive { buffer, cookie });
        // The sender may be waiting for the request or the credit, and this worker may not call again soon.
        if !self.state.busy.is_empty() {
            self.push(peer, false);
        }
        claimed.map_or_else(|op| self.conclude(op), Started::Ended)
    }

    /// Lets go of an active message, or of a tagged one that a probe removed.
    pub fn release(&mut self, message: MessageId) {
        if let Some(peer) = self
            .state
            .arrivals
            .get(message)
            .filter(|arrival| arrival.given)
            .map(|arrival| arrival.peer)
        {
            self.state.release_arrival(message);
            self.push(peer, false);
        }
    }

    /// Reports active messages with this id as events, their data aligned to a power of two.
    /// Messages with any other id are counted and dropped.
    pub fn accept_active(&mut self, id: u32, alignment: usize) -> Result<()> {
        if !alignment.is_power_of_two() || alignment > 1 << 16 {
            return Err(Error::invalid(format!(
                "the alignment {alignment} is not a power of two up to 65536"
            )));
        }
        self.state.active_ids.insert(id, alignment);
        Ok(())
    }

    pub(crate) fn drop_unhandled(&mut self, message: MessageId, id: u32) {
        self.state.drop_unhandled(message, id);
    }

    /// Undoes [`accept_active`](Self::accept_active).
    pub fn ignore_active(&mut self, id: u32) {
        self.state.active_ids.remove(&id);
    }

    /// Sends an active message. The header, of at most [`MAX_ACTIVE_HEADER`] bytes, is copied.
    pub fn send_active(
        &mut self,
        endpoint: EndpointId,
        id: u32,
        header: &[u8],
        mut buffer: Buffer,
        options: ActiveOptions,
        cookie: u64,
    ) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        if header.len() > MAX_ACTIVE_HEADER {
            let error = Error::invalid(format!(
                "the header has {} bytes; the most is {MAX_ACTIVE_HEADER}",
                header.len()
            ));
            return Started::failed(error).with_cookie(cookie);
        }
        let channel = self
            .state
            .endpoints
            .get(endpoint)
            .filter(|_| options.reply)
            .map_or(NO_REPLY, |endpoint| endpoint.channel);
        let waits = if buffer.len() > lanes::MAX_EAGER {
            Some(true)
        } else {
            options.waits
        };
        let prefix = self.state.pool.copy(&[header]);
        let outgoing = Outgoing {
            class: Class::Active,
            key: id.into(),
            channel,
            prefix,
            header_length: header.len(),
            waits,
            sent: None,
        };
        self.submit(endpoint, Kind::Send(outgoing), buffer, cookie)
    }

    /// Looks at a held active message.
    pub fn held(&mut self, message: MessageId) -> Option<Held<'_>> {
        let arrival = self
            .state
            .arrivals
            .get_mut(message)
            .filter(|arrival| arrival.whole)?;
        let (envelope, payload) = (arrival.envelope, arrival.payload());
        let (before, data) = arrival.bytes[..payload.end].split_at_mut(payload.start);
        let header = &before[arrival.start..][..envelope.header_length];
        Some(Held {
            id: envelope.key as u32,
            header,
            length: envelope.length,
            waits: !envelope.is_eager(),
            data,
        })
    }

    /// The endpoint to answer an active message on, if its sender asked for replies and is alive.
    /// It pairs with the sender's, so it may be one that [`connect`](Self::connect) gave or will give.
    pub fn reply_endpoint(&mut self, message: MessageId) -> Option<EndpointId> {
        let arrival = self.state.arrivals.get(message)?;
        let (peer, channel) = (arrival.peer, arrival.envelope.channel);
        if channel == NO_REPLY || !self.state.peers.contains_key(peer) {
            return None;
        }
        let endpoint = self.state.endpoint_on(peer, channel);
        self.state.endpoints[endpoint].known = true;
        self.state.publish_peer(peer);
        Some(endpoint)
    }

    /// Appends to the endpoint's stream. Streams pair the nth endpoint that each side made to the other.
    pub fn send_stream(
        &mut self,
        endpoint: EndpointId,
        mut buffer: Buffer,
        cookie: u64,
    ) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        let channel = self
            .state
            .endpoints
            .get(endpoint)
            .map_or(0, |endpoint| endpoint.channel);
        self.submit(endpoint, Kind::StreamSend { channel }, buffer, cookie)
    }

    /// Reads the endpoint's stream: until the buffer is full with `wait_all`, or else whatever whole
    /// units of `unit` bytes there are, once there is one.
    pub fn receive_stream(
        &mut self,
        endpoint: EndpointId,
        mut buffer: Buffer,
        wait_all: bool,
        unit: usize,
        cookie: u64,
    ) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        match self
            .state
            .add_stream_receive(endpoint, buffer, wait_all, unit, cookie)
        {
            Ok(op) => {
                self.push(self.state.ops[op].peer, false);
                self.conclude(op)
            }
            Err(error) => Started::failed(error).with_cookie(cookie),
        }
    }

    /// Takes the next bytes of the endpoint's stream without a copy, if any are here.
    pub fn take_stream_chunk(&mut self, endpoint: EndpointId) -> Result<Option<StreamChunk>> {
        let chunk = self.state.take_chunk(endpoint)?;
        self.push(self.state.endpoints[endpoint].peer, false);
        Ok(chunk)
    }

    /// An endpoint whose stream has bytes to read. It is reported again when more arrive.
    pub fn next_ready_stream(&mut self) -> Option<EndpointId> {
        self.state.next_ready_stream()
    }
}
