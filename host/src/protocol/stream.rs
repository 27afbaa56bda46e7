//! Receiving an endpoint's stream of bytes.

use super::inbound::Fault;
use super::{Block, EndpointId, Kind, Op, OpId, PeerId, State, cost};
use crate::memory::Buffer;
use crate::{Error, Result};
use std::{collections::VecDeque, ops::Deref};

/// Bytes of a stream, as they arrived.
#[derive(Debug)]
pub struct StreamChunk {
    bytes: Vec<u8>,
    start: usize,
}

impl Deref for StreamChunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

#[derive(Default)]
pub(crate) struct Stream {
    chunks: VecDeque<Block>,
    /// How much of the first chunk has been read.
    consumed: usize,
    buffered: usize,
    receives: VecDeque<OpId>,
    /// Whether the endpoint is in the worker's list of ready ones.
    listed: bool,
}

impl State {
    pub(super) fn on_stream(
        &mut self,
        peer: PeerId,
        channel: u64,
        mut payload: &[u8],
    ) -> Result<(), Fault> {
        if !self.charge(peer, cost(payload.len())) {
            return Err("it sent more than its credit");
        }
        let closed = channel < self.peers[peer].next_channel
            && !self.peers[peer].channels.contains_key(&channel);
        if !closed {
            let id = self.endpoint_on(peer, channel);
            // Straight into waiting receives, where no earlier bytes are ahead and none can be left over.
            while let Some(op) = self
                .first_receive(id)
                .filter(|_| !payload.is_empty() && self.stream(id).buffered == 0)
                && let Kind::StreamReceive { unit: 1, .. } = self.ops[op].kind
            {
                let taken = write(&mut self.ops[op], payload);
                payload = &payload[taken..];
                self.end_if_satisfied(op);
            }
            if !payload.is_empty() {
                let chunk = self.pool.copy(&[payload]);
                self.hold(peer, cost(payload.len()));
                self.stream(id).buffered += payload.len();
                self.stream(id).chunks.push_back(chunk);
                self.feed_stream(id);
            }
        }
        self.replenish(peer);
        Ok(())
    }

    fn stream(&mut self, id: EndpointId) -> &mut Stream {
        self.endpoints[id].stream.get_or_insert_default()
    }

    /// The oldest receive that has not been cancelled.
    fn first_receive(&mut self, id: EndpointId) -> Option<OpId> {
        let receives = &mut self.endpoints.get_mut(id)?.stream.as_mut()?.receives;
        while self
            .ops
            .get(*receives.front()?)
            .is_none_or(|op| op.finished)
        {
            receives.pop_front();
        }
        receives.front().copied()
    }

    fn end_if_satisfied(&mut self, id: OpId) -> bool {
        let op = &self.ops[id];
        let satisfied =
            matches!(op.kind, Kind::StreamReceive { at_least, .. } if op.landed >= at_least);
        if satisfied {
            self.finish(id, Ok(()));
        }
        satisfied
    }

    /// Moves buffered bytes into waiting receives.
    fn feed_stream(&mut self, id: EndpointId) {
        while let Some(op) = self.first_receive(id)
            && let Kind::StreamReceive { unit, .. } = self.ops[op].kind
        {
            let mut wanted =
                (self.ops[op].length - self.ops[op].landed).min(self.stream(id).buffered) / unit
                    * unit;
            while wanted > 0
                && let Some(stream) = &mut self.endpoints[id].stream
            {
                let rest = &stream.chunks[0][stream.consumed..];
                let taken = write(&mut self.ops[op], &rest[..wanted.min(rest.len())]);
                wanted -= taken;
                self.consume(id, taken);
            }
            if !self.end_if_satisfied(op) {
                break;
            }
        }
        let stream = self.stream(id);
        if stream.buffered > 0 && !std::mem::replace(&mut stream.listed, true) {
            self.ready_streams.push_back(id);
        }
    }

    /// Marks `length` bytes of the first chunk as read.
    fn consume(&mut self, id: EndpointId, length: usize) {
        let stream = self.stream(id);
        stream.buffered -= length;
        stream.consumed += length;
        if stream.consumed == stream.chunks[0].len()
            && let Some(chunk) = stream.chunks.pop_front()
        {
            stream.consumed = 0;
            self.unhold(self.endpoints[id].peer, cost(chunk.len()));
            self.pool.give(chunk);
        }
    }

    /// Posts a receive. Bytes that came before the peer's end can still be read.
    pub fn add_stream_receive(
        &mut self,
        id: EndpointId,
        buffer: Buffer,
        wait_all: bool,
        unit: usize,
        cookie: u64,
    ) -> Result<OpId> {
        let endpoint = self.endpoints.get(id).ok_or_else(super::endpoint::closed)?;
        if unit == 0 || !buffer.len().is_multiple_of(unit) {
            return Err(Error::invalid(format!(
                "a buffer of {} bytes holds no whole number of units of {unit}",
                buffer.len()
            )));
        }
        let (at_least, unit) = if wait_all {
            (buffer.len(), 1)
        } else {
            (unit.min(buffer.len()), unit)
        };
        let error = endpoint.error.clone();
        let op = Op::new(
            Kind::StreamReceive { at_least, unit },
            Some(cookie),
            endpoint.peer,
            buffer,
        );
        let op = self.ops.insert(Op {
            endpoint: id,
            starting: true,
            ..op
        });
        self.stream(id).receives.push_back(op);
        self.feed_stream(id);
        if let Some(error) = error {
            self.end_stream(id, &error);
        }
        Ok(op)
    }

    /// Takes the next bytes as they arrived; an error once there are none and the peer is gone.
    pub fn take_chunk(&mut self, id: EndpointId) -> Result<Option<StreamChunk>> {
        let stream = self
            .endpoints
            .get_mut(id)
            .and_then(|endpoint| endpoint.stream.as_mut());
        let Some((stream, block)) =
            stream.and_then(|stream| stream.chunks.pop_front().map(|block| (stream, block)))
        else {
            return self.peer_of(id).map(|_| None);
        };
        let start = std::mem::take(&mut stream.consumed);
        stream.buffered -= block.len() - start;
        self.unhold(self.endpoints[id].peer, cost(block.len()));
        Ok(Some(StreamChunk {
            bytes: self.pool.give_away(block),
            start,
        }))
    }

    /// An endpoint that has got bytes since it was last reported, and still has some.
    pub fn next_ready_stream(&mut self) -> Option<EndpointId> {
        loop {
            let id = self.ready_streams.pop_front()?;
            if let Some(endpoint) = self.endpoints.get_mut(id)
                && let Some(stream) = &mut endpoint.stream
            {
                stream.listed = false;
                if stream.buffered > 0 && endpoint.known {
                    return Some(id);
                }
            }
        }
    }

    /// Reports bytes that came before the program made their endpoint.
    pub(super) fn recheck_stream(&mut self, id: EndpointId) {
        if self.endpoints[id].stream.is_some() {
            self.feed_stream(id);
        }
    }

    /// Fails the waiting receives.
    pub(super) fn end_stream(&mut self, id: EndpointId, error: &Error) {
        while let Some(op) = self.first_receive(id) {
            self.finish(op, Err(error.clone()));
        }
    }

    pub(super) fn discard_stream(&mut self, id: EndpointId) {
        while let Ok(Some(_)) = self.take_chunk(id) {}
    }
}

/// Appends what fits to a receive, and gives how much that was.
fn write(op: &mut Op, bytes: &[u8]) -> usize {
    let taken = bytes.len().min(op.length - op.landed);
    op.buffer.write(op.landed, &bytes[..taken]);
    op.landed += taken;
    op.outcome.length = op.landed;
    taken
}
