//! Handing frames and transfers to plugins.
//!
//! Every call that can leave a token with a plugin goes through [`Wire::lend`], which records it.
//! A plugin that panicked may have kept the token, so that counts as keeping it.

use super::{Connections, Ifaces, InFlight, Purpose};
use crate::failover::{Entry, Payload};
use crate::hint::unlikely;
use crate::ids::{ConnectionId, OpId};
use crate::memory::{Atomic, Block, Lease, Parts, Pool, Span};
use crate::wire::{Frame, Header};
use polyrail_loader::abi::{self, Bytes, Message, Position, SendFlags, Status, Token, Transfer};
use polyrail_loader::driver::{self, Interface, Posted};
use std::time::Instant;

/// The shortest piece that is a sign of bulk traffic, and the shortest eager message that is: with
/// rails it would go by rendezvous.
const LEAST_BULK: (usize, usize) = (16 << 10, 97 << 10);

/// What became of a frame or a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    Done,
    /// The plugin has its memory until this token comes back.
    Pending(Token),
    /// Nothing was taken. A broken connection counts as this, until its loss is reported.
    Blocked,
}

/// Whether a frame may wait in the plugin for others to join it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Batching {
    Now,
    MayWait,
}

impl From<bool> for Batching {
    #[inline(always)]
    fn from(more_may_follow: bool) -> Self {
        if more_may_follow {
            Self::MayWait
        } else {
            Self::Now
        }
    }
}

/// A transfer whose local memory has no key.
#[inline(always)]
fn keyless(span: Span, (address, key): (u64, &[u8]), token: Token) -> Transfer {
    Transfer {
        local: span.data,
        length: span.length,
        local_key: Bytes::of(&[]),
        remote_address: address,
        remote_key: Bytes::of(key),
        token,
    }
}

/// All that sending touches below the protocols.
pub(crate) struct Wire<'a> {
    pub ifaces: &'a mut Ifaces,
    pub connections: &'a mut Connections,
    pub in_flight: &'a mut InFlight,
    pub pool: &'a mut Pool,
}

impl Wire<'_> {
    /// Completes a frame by the table for short messages, or does nothing and gives `false`.
    #[inline(always)]
    pub fn send_short(&mut self, id: ConnectionId, frame: Frame, payload: Span) -> bool {
        let header = frame.encode(false);
        let (first, Span { data, length }) = match (header.split(), payload.length) {
            (Some((first, [])), _) => (first, payload),
            (Some((first, rest)), 0) => (first, Span::new(rest.as_ptr().cast_mut(), rest.len())),
            _ => return false,
        };
        let Some(connection) = self.connections.get_mut(id) else {
            unlikely();
            return false;
        };
        if length >= connection.short_below || data.is_null() {
            unlikely();
            return false;
        }
        let tally = connection.meter.tally();
        // SAFETY: a connection has its interface's calls only while that is open, this has the only
        // borrow of the interfaces, and the payload's owner keeps it during the call.
        if !unsafe {
            connection
                .short_calls
                .send(id, first, Bytes { data, length })
        } {
            unlikely();
            return false;
        }
        connection.ledger.count_sent(frame.weight());
        tally.count_sent(payload.length);
        self.ifaces.schedule.note_movement();
        true
    }

    /// Sends a frame. Its parts must stay in place until the token for `purpose` has come back.
    #[inline(always)]
    pub fn send(
        &mut self,
        id: ConnectionId,
        frame: Frame,
        parts: &Parts,
        batching: Batching,
        purpose: impl FnOnce() -> Purpose,
    ) -> Sent {
        if parts
            .as_one()
            .is_some_and(|only| self.send_short(id, frame, only))
        {
            return Sent::Done;
        }
        if self.connections[id].is_plain() {
            return self.send_counted(id, frame, false, parts, batching, purpose);
        }
        self.send_after_backlog(id, (frame, parts), batching, None, &mut Some(purpose))
    }

    /// Sends bulk data on a connection that keeps its frames, without a copy. Unless it was
    /// blocked, the retransmit queue has the operation's bytes until they are acknowledged.
    pub fn send_lent(&mut self, id: ConnectionId, frame: Frame, parts: &Parts, op: OpId) -> Sent {
        let purpose = &mut Some(|| Purpose::Piece(op));
        self.send_after_backlog(id, (frame, parts), Batching::Now, Some(op), purpose)
    }

    #[inline(never)]
    fn send_after_backlog(
        &mut self,
        id: ConnectionId,
        (frame, parts): (Frame, &Parts),
        batching: Batching,
        lender: Option<OpId>,
        purpose: &mut Option<impl FnOnce() -> Purpose>,
    ) -> Sent {
        let purpose = || {
            purpose
                .take()
                .map_or(Purpose::Frame(Block::default()), |it| it())
        };
        if !self.send_backlog(id) {
            return Sent::Blocked;
        }
        let Some(queue) = self.connections[id].retransmit() else {
            return self.send_counted(id, frame, false, parts, batching, purpose);
        };
        // Answers never wait for room, since the room may wait for them.
        if queue.is_full() && (parts.len() > 0 || matches!(frame, Frame::Atomic { .. })) {
            return Sent::Blocked;
        }
        let wants_ack = lender.is_some() || queue.is_ack_due(parts.len());
        let payload = match lender {
            Some(op) => Payload::Lent(op, parts.clone()),
            None => match self.pool.take(parts.len()) {
                Ok(room) => Payload::Copy(room),
                Err(_) => return Sent::Blocked,
            },
        };
        let sent = self.send_counted(id, frame, wants_ack, parts, batching, purpose);
        match (payload, self.connections[id].retransmit_mut()) {
            (mut payload, Some(queue)) if sent != Sent::Blocked => {
                if let Payload::Copy(room) = &mut payload {
                    parts.copy_to(room);
                }
                queue.record(Entry { frame, payload }, wants_ack, Instant::now);
            }
            (Payload::Copy(room), _) => self.pool.give(room),
            (Payload::Lent(..), _) => {}
        }
        sent
    }

    /// Sends the frames that must leave before any new one, and says whether all have.
    pub fn send_backlog(&mut self, id: ConnectionId) -> bool {
        while let Some((frame, payload)) = self.connections[id].backlog.pop_front() {
            let (header, parts) = (frame.encode(false), Parts::of(&payload));
            let mut payload = Some(payload);
            let purpose = || Purpose::Frame(payload.take().unwrap_or_default());
            match (
                self.hand_over(id, &header, &parts, Batching::Now, purpose),
                payload,
            ) {
                (Sent::Blocked, Some(payload)) => {
                    self.connections[id].backlog.push_front((frame, payload));
                    return false;
                }
                (_, payload) => self.pool.give(payload.unwrap_or_default()),
            }
        }
        self.connections[id].refresh();
        self.send_adopted(id)
    }

    /// Sends what a connection has taken over from a lost one.
    fn send_adopted(&mut self, id: ConnectionId) -> bool {
        while let Some(queue) = self.connections[id].retransmit()
            && let Some(Entry { frame, payload }) = queue.next_unsent()
        {
            let (kept, is_lent) = match payload {
                Payload::Copy(bytes) => (Parts::of(bytes), false),
                Payload::Lent(_, parts) => (parts.clone(), true),
            };
            // An acknowledgement can free the entry while the plugin still holds the send.
            let Ok(mut copy) = self.pool.take(kept.len()) else {
                return false;
            };
            kept.copy_to(&mut copy);
            let (frame, wants_ack) = (*frame, is_lent || queue.unsent() == 1);
            let (parts, mut copy) = (Parts::of(&copy), Some(copy));
            let purpose = || Purpose::Frame(copy.take().unwrap_or_default());
            let sent = self.send_counted(id, frame, wants_ack, &parts, Batching::Now, purpose);
            self.pool.give(copy.unwrap_or_default());
            match self.connections[id].retransmit_mut() {
                Some(queue) if sent != Sent::Blocked => queue.mark_sent(),
                _ => return false,
            }
        }
        true
    }

    #[inline(always)]
    fn send_counted(
        &mut self,
        id: ConnectionId,
        frame: Frame,
        wants_ack: bool,
        parts: &Parts,
        batching: Batching,
        purpose: impl FnOnce() -> Purpose,
    ) -> Sent {
        let sent = self.hand_over(id, &frame.encode(wants_ack), parts, batching, purpose);
        if sent != Sent::Blocked {
            self.connections[id].ledger.count_sent(frame.weight());
            let least_bulk = match frame {
                Frame::Data { .. } | Frame::Put { .. } | Frame::LongPut { .. } => LEAST_BULK.0,
                Frame::Stream { .. } => usize::MAX,
                _ => LEAST_BULK.1,
            };
            if parts.len() >= least_bulk {
                self.connections.note_bulk(id);
            }
        }
        sent
    }

    #[inline(always)]
    fn hand_over(
        &mut self,
        id: ConnectionId,
        header: &Header,
        parts: &Parts,
        batching: Batching,
        purpose: impl FnOnce() -> Purpose,
    ) -> Sent {
        let send = |plugin: &mut Interface, token| {
            let message = Message {
                header: Bytes::of(header.as_bytes()),
                parts: parts.as_slice().as_ptr(),
                part_count: parts.as_slice().len(),
                payload_length: parts.len(),
                token,
                flags: match batching {
                    Batching::Now => SendFlags(0),
                    Batching::MayWait => SendFlags::MAY_BATCH,
                },
            };
            // SAFETY: the parts belong to the purpose, or to the operation that it names. Neither
            // is freed or reported complete while the plugin has the token.
            unsafe { plugin.send(id, &message) }
        };
        match self.lend(id, send, purpose) {
            Ok(Sent::Blocked) => Sent::Blocked,
            Ok(sent) => {
                self.connections[id].meter.tally().count_sent(parts.len());
                sent
            }
            Err(error) => self.send_failed(&error),
        }
    }

    #[cold]
    fn send_failed(&mut self, error: &driver::Error) -> Sent {
        polyrail_log::debug!("a send failed: {error}");
        self.ifaces.schedule.hurry();
        Sent::Blocked
    }

    /// Makes a call that offers the plugin a token, and records the token if that may have kept it.
    #[inline(always)]
    fn lend(
        &mut self,
        id: ConnectionId,
        call: impl FnOnce(&mut Interface, Token) -> driver::Result<Posted>,
        purpose: impl FnOnce() -> Purpose,
    ) -> driver::Result<Sent> {
        let connection = &self.connections[id];
        let iface = connection.iface();
        let plugin = self.ifaces.list[iface].plugin.as_mut();
        let Some(plugin) = plugin.filter(|_| !connection.is_broken()) else {
            return Ok(Sent::Blocked);
        };
        let is_kept = match call(plugin, self.in_flight.next_token()) {
            Ok(Posted::WouldBlock) => return Ok(Sent::Blocked),
            Ok(posted) => posted == Posted::Pending,
            Err(error) if error.status() == Status::PANICKED => {
                self.ifaces.schedule.hurry();
                true
            }
            Err(error) => return Err(error),
        };
        self.ifaces.schedule.stir(iface);
        Ok(match is_kept {
            true => Sent::Pending(self.in_flight.record(id, purpose())),
            false => Sent::Done,
        })
    }

    /// Has a device write or read the peer's memory at `address`, from or into a part of an
    /// operation's buffer for which that holds `lease`.
    pub fn transfer(
        &mut self,
        id: ConnectionId,
        (op, span, lease): (OpId, Span, &Lease),
        (address, key): (u64, &[u8]),
        is_put: bool,
    ) -> driver::Result<Sent> {
        let start = |plugin: &mut Interface, token| {
            let transfer = Transfer {
                local_key: Bytes::of(lease.local_key.as_bytes()),
                ..keyless(span, (address, key), token)
            };
            // SAFETY: the span lies in the operation's buffer, which stays valid while it is held.
            unsafe {
                match is_put {
                    true => plugin.put(id, &transfer),
                    false if lease.is_buffered() => plugin.get_buffered(id, &transfer),
                    false => plugin.get(id, &transfer),
                }
            }
        };
        let length = span.length;
        let sent = self.lend(id, start, || Purpose::Transfer {
            op,
            address,
            length,
        })?;
        if sent != Sent::Blocked {
            self.connections[id].meter.count_transfer(is_put, length);
        }
        Ok(sent)
    }

    /// Has a device whose work this CPU does write or read the peer's memory, and says whether it has.
    pub fn copy(
        &mut self,
        id: ConnectionId,
        span: Span,
        (address, key): (u64, &[u8]),
        is_put: bool,
    ) -> bool {
        let start = |plugin: &mut Interface, token| {
            let transfer = keyless(span, (address, key), token);
            // SAFETY: the span's owner keeps it during the call, within which such a device ends.
            unsafe {
                match is_put {
                    true => plugin.put(id, &transfer),
                    false => plugin.get(id, &transfer),
                }
            }
        };
        let sent = self.lend(id, start, || Purpose::Frame(Block::default()));
        let is_done = matches!(sent, Ok(Sent::Done));
        if is_done {
            self.connections[id]
                .meter
                .count_transfer(is_put, span.length);
        }
        is_done
    }

    /// Has a device write the peer's memory from a copy of `span`. Unless it was blocked, it gives
    /// another copy if that `is_kept`, and otherwise an empty block.
    #[inline]
    pub fn put_buffered(
        &mut self,
        id: ConnectionId,
        span: Span,
        (address, key): (u64, &[u8]),
        is_kept: bool,
    ) -> driver::Result<Option<Block>> {
        let mut copy = Block::default();
        if is_kept {
            let (Ok(room), mut parts) = (self.pool.take(span.length), Parts::new()) else {
                return Ok(None);
            };
            let (data, length) = (span.data.cast_const(), span.length);
            parts.push(Bytes { data, length });
            copy = room;
            parts.copy_to(&mut copy);
        }
        let start = |plugin: &mut Interface, token| {
            let transfer = keyless(span, (address, key), token);
            // SAFETY: the span's owner keeps it during the call.
            unsafe { plugin.put_buffered(id, &transfer) }
        };
        match self.lend(id, start, || Purpose::Frame(Block::default())) {
            Ok(Sent::Done) => {
                self.connections[id].meter.count_transfer(true, span.length);
                Ok(Some(copy))
            }
            other => {
                self.pool.give(copy);
                other.map(|_| None)
            }
        }
    }

    /// Has a device say when a connection's puts have landed.
    pub fn flush(&mut self, id: ConnectionId) -> driver::Result<Sent> {
        self.lend(
            id,
            |plugin, token| plugin.flush(id, token),
            || Purpose::Landing,
        )
    }

    /// Has a device apply an operation's atomic to the peer's word at `address`.
    pub fn atomic(
        &mut self,
        id: ConnectionId,
        op: OpId,
        atomic: Atomic,
        (address, key): (u64, &[u8]),
    ) -> driver::Result<Sent> {
        let start = |plugin: &mut Interface, token| {
            let raw = abi::Atomic {
                op: atomic.code(),
                width: atomic.width.into(),
                operand: atomic.operand,
                compare: atomic.compare(),
                remote_address: address,
                remote_key: Bytes::of(key),
                token,
            };
            // SAFETY: the key outlives the call.
            unsafe { plugin.atomic(id, &raw) }
        };
        self.lend(id, start, || Purpose::Atomic(op))
    }

    /// Brings up to date what a connection's ledger knows to be delivered.
    #[inline]
    pub fn observe(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        let plugin = self.ifaces.list[connection.iface()].plugin.as_mut();
        let Some(plugin) = plugin.filter(|_| !connection.is_unread()) else {
            return;
        };
        // A plugin with no table for it promises that a complete send arrives. Nobody can keep that
        // promise across a cut, so where a cut is survivable only the peer's word counts.
        let by_promise = || {
            let sent = connection.ledger.sent();
            let delivered = sent.saturating_sub(self.in_flight.sends(id));
            (connection.retransmit().is_none() && !connection.is_broken())
                .then_some(Position { sent, delivered })
        };
        if let Some(position) = plugin.delivery(id).or_else(by_promise) {
            connection.ledger.on_position(position);
        }
    }

    /// Whether only the peer's program can confirm what a connection has sent.
    pub fn needs_peers_word(&mut self, id: ConnectionId) -> bool {
        let connection = &self.connections[id];
        let plugin = self.ifaces.list[connection.iface()].plugin.as_mut();
        connection.retransmit().is_some() && plugin.is_some_and(|it| it.delivery(id).is_none())
    }

    /// Whether the plugin that has a token would let go of its memory if asked.
    pub fn can_recall(&self, token: Token) -> bool {
        let connection = self.in_flight.connection_of(token);
        connection.is_some_and(|id| self.ifaces.list[self.connections[id].iface()].has_recall)
    }

    /// Has a plugin let go of the memory behind a token, and says whether it has. A placement goes
    /// on into `target`, which must then stay in place until the token comes back, or nowhere.
    pub fn recall(&mut self, token: Token, target: Option<Span>) -> bool {
        let Some(id) = self.in_flight.connection_of(token) else {
            return false;
        };
        let target = target.map_or(std::ptr::null_mut(), |span| span.data);
        let plugin = self.ifaces.list[self.connections[id].iface()]
            .plugin
            .as_mut();
        // SAFETY: the token is out on this connection, and the caller keeps the target.
        plugin.is_some_and(|plugin| unsafe { plugin.recall(id, token, target) })
    }
}
