//! Flushing and closing.
//!
//! A flush waits for the operations before it to end here, then for the peer to confirm the writes
//! that were reported complete without an answer. Only then does it need the peer's help.

use super::{Chore, EndpointId, Kind, Op, OpId, Outgoing, PeerId, State};
use crate::memory::Buffer;
use crate::wire::Frame;
use crate::{Error, ErrorKind};

impl State {
    /// Counts an operation among those that a flush waits for, and gives its place.
    #[inline]
    pub fn track(&mut self, peer: PeerId) -> u64 {
        self.peers[peer].unfinished += 1;
        self.last_order += 1;
        self.last_order
    }

    #[inline]
    pub fn untrack(&mut self, id: PeerId, order: u64) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        peer.unfinished -= 1;
        if peer.flushes.is_empty() {
            return;
        }
        for &flush in &peer.flushes {
            if let Kind::Flush {
                before, remaining, ..
            } = &mut self.ops[flush].kind
                && order <= *before
            {
                *remaining -= 1;
            }
        }
        self.advance_flushes(id);
    }

    #[inline]
    pub fn needs_flush(&self, peer: PeerId) -> bool {
        let peer = &self.peers[peer];
        peer.unfinished > 0 || peer.writes.applied < peer.writes.sent || peer.refusal.is_some()
    }

    /// Adds a flush, which `advance_flushes` then starts.
    pub fn add_flush(
        &mut self,
        peer: PeerId,
        cookie: Option<u64>,
        parent: Option<OpId>,
        closes: bool,
    ) -> OpId {
        let kind = Kind::Flush {
            before: self.last_order,
            remaining: self.peers[peer].unfinished,
            writes: None,
            parent,
            closes,
        };
        let id = self
            .ops
            .insert(Op::new(kind, cookie, peer, Buffer::empty()));
        self.peers[peer].flushes.push(id);
        id
    }

    /// Flushes end in the order they were added.
    pub fn advance_flushes(&mut self, id: PeerId) {
        while let Some(peer) = self.peers.get_mut(id)
            && let Some(&flush) = peer.flushes.first()
            && let Kind::Flush {
                remaining: 0,
                writes,
                ..
            } = &mut self.ops[flush].kind
        {
            let awaited = *writes.get_or_insert(peer.writes.sent);
            if peer.writes.applied < awaited {
                return self.ask_for_sync(id, awaited);
            }
            peer.flushes.remove(0);
            let result = peer.refusal.take().map_or(Ok(()), Err);
            self.finish(flush, result);
        }
    }

    /// Makes sure that the peer will confirm the first `count` writes.
    pub fn ask_for_sync(&mut self, id: PeerId, count: u64) {
        let writes = &mut self.peers[id].writes;
        if writes.asked < count {
            writes.asked = writes.sent;
            let count = writes.sent;
            self.tell(id, Frame::Sync { count });
        }
    }

    pub(super) fn on_synced(&mut self, id: PeerId, count: u64) {
        let writes = &mut self.peers[id].writes;
        writes.applied = count.clamp(writes.applied, writes.sent);
        self.advance_flushes(id);
    }

    pub fn part_of_flush_ended(&mut self, parent: OpId, error: Option<Error>) {
        let Some(op) = self.ops.get_mut(parent) else {
            return;
        };
        op.error = op.error.take().or(error);
        if let Kind::FlushAll { remaining } = &mut op.kind {
            *remaining -= 1;
            if *remaining == 0 {
                self.finish(parent, Ok(()));
            }
        }
    }

    /// Forgets a flushed endpoint. A connection made by socket address ends with it.
    pub fn close_now(&mut self, id: EndpointId) {
        if let Ok(peer) = self.peer_of(id)
            && self.peers[peer].session != 0
        {
            self.chores.push_back(Chore::Bury(
                peer,
                Error::new(ErrorKind::Closed, "the endpoint was closed"),
            ));
        }
        self.remove_endpoint(id);
    }

    /// Forgets an endpoint and cancels what it can. What has left can be called back only by
    /// cutting the connections, which is done unless other endpoints share them.
    pub fn close_by_force(&mut self, id: EndpointId) {
        let Ok(peer) = self.peer_of(id) else {
            return self.remove_endpoint(id);
        };
        let mine = Vec::from_iter(
            self.ops
                .iter()
                .filter(|(_, op)| op.endpoint == id)
                .map(|(op, _)| op),
        );
        let stuck = mine.into_iter().filter(|&op| !self.cancel_op(op)).count();
        self.remove_endpoint(id);
        let shared = self.peers[peer]
            .channels
            .values()
            .any(|&other| self.endpoints[other].known);
        if self.peers[peer].session != 0 || (stuck > 0 && !shared) {
            self.chores.push_back(Chore::Bury(
                peer,
                Error::new(ErrorKind::Cancelled, "the endpoint was closed by force"),
            ));
        }
    }

    /// Cancels an operation of which nothing has left, or a stream receive; `false` if it goes on.
    pub fn cancel_op(&mut self, id: OpId) -> bool {
        let Some(op) = self.ops.get(id) else {
            return true;
        };
        let untouched = match &op.kind {
            _ if op.finished => return op.loans == 0,
            Kind::Send(Outgoing { sent, .. }) => sent.is_none(),
            Kind::StreamSend { .. } | Kind::Put(_) | Kind::Get(_) | Kind::Atomic { .. } => {
                op.issued == 0 && !op.overtakable
            }
            Kind::StreamReceive { .. } => op.landed == 0,
            _ => false,
        };
        if untouched {
            // The queues skip ids that have ended.
            self.finish(id, Err(Error::cancelled()));
        }
        untouched
    }
}
