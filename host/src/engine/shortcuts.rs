//! The commonest case of each operation, with nothing in it that a caller cannot inline.
//!
//! Each either does all that the full call would, or nothing at all.

use super::Engine;
use crate::memory::{Atomic, Buffer, RemoteKey, Span, Use};
use crate::protocol::{EndpointId, Event, Operation, Outcome, Receive, Waiting, cost};
use crate::wire::Frame;
use polyrail_loader::abi::{Bytes, ConnectionId, MIN_PAYLOAD, Message, SendFlags, Token};
use polyrail_loader::driver::{self, Posted};

/// The longest payload that [`Engine::try_send`] takes. Every plugin can send it as one frame.
const SHORT: usize = MIN_PAYLOAD;

/// What [`Engine::try_send`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Tried {
    /// The send has ended.
    Done,
    /// It will end with one [`Event::Completed`], and cannot be cancelled.
    Pending,
    /// Nothing; make the full call.
    Refused,
}

impl Engine {
    /// As [`send`](Self::send), if the message is short and can leave now.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        buffer: &Buffer,
        cookie: u64,
    ) -> Tried {
        let Some(span) = buffer.contiguous().filter(|_| self.state.is_plain(buffer)) else {
            return Tried::Refused;
        };
        match self.send_short(endpoint, tag, span) {
            Some(Ok(Posted::Done)) => Tried::Done,
            Some(posted) => self.settle_short(endpoint, span.length, cookie, posted.ok()),
            None => Tried::Refused,
        }
    }

    /// It counts the frame as sent beforehand, so that nothing has to be kept across the call.
    #[inline(always)]
    fn send_short(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        span: Span,
    ) -> Option<driver::Result<Posted>> {
        let (state, length) = (&mut self.state, span.length);
        let peer = state.live_peer_of(endpoint).filter(|_| length <= SHORT)?;
        let peer = state.peers.get_mut(peer)?;
        let is_ready = !peer.busy && length < peer.protocols.rendezvous_from;
        let lane = peer.lane.filter(|_| is_ready)?;
        let credit = peer.credit.available.checked_sub(cost(length))?;
        let link = state.links.get_mut(lane).filter(|link| !link.protected)?;
        let port = self.ports.get_mut(link.port).filter(|port| port.hot)?;
        let interface = port.interface.as_mut()?;

        (peer.credit.available, port.stirred) = (credit, true);
        self.schedule.note_movement();
        link.sent += 1;
        link.meter.count_sent(length);
        let (header, data) = (Frame::encode_tag(tag), span.data);
        let message = Message {
            header: Bytes::of(&header),
            parts: &Bytes { data, length },
            part_count: usize::from(length > 0),
            payload_length: length,
            token: Token(state.loans.vacant_key() as u64),
            flags: match link.note_send(self.schedule.epoch) {
                true => SendFlags::MAY_BATCH,
                false => SendFlags(0),
            },
        };
        // SAFETY: the buffer's maker keeps it until the operation ends, which is not before the
        // token comes back.
        Some(unsafe { interface.send(ConnectionId(lane as u32), &message) })
    }

    /// Records a short send that the plugin kept, or undoes the counts of one that it did not take.
    #[inline(never)]
    fn settle_short(
        &mut self,
        endpoint: EndpointId,
        length: usize,
        cookie: u64,
        posted: Option<Posted>,
    ) -> Tried {
        let peer = self.state.endpoints[endpoint].peer;
        let lane = self.state.peers[peer].lane.expect("a send changes no lane");
        if posted == Some(Posted::Pending) {
            self.await_quick(peer, lane, cookie);
            return Tried::Pending;
        }
        self.state.peers[peer].credit.available += cost(length);
        self.state.links[lane].sent -= 1;
        self.state.links[lane].meter.uncount_sent(length);
        Tried::Refused
    }

    /// As [`receive`](Self::receive), if no message is waiting. Otherwise it gives the buffer back.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        tag: u64,
        mask: u64,
        buffer: Buffer,
        cookie: u64,
    ) -> Result<Operation, Buffer> {
        let state = &mut self.state;
        let has_to_wait = state.unexpected.is_empty() && !self.stopped;
        if !(has_to_wait && state.is_plain(&buffer) && state.posted.has_room()) {
            return Err(buffer);
        }
        let order = state.posted.push(tag, mask, Receive { buffer, cookie });
        Ok(Operation(Waiting::Receive { order, tag, mask }))
    }

    /// Does a [`put`](Self::put) if it needs only plain instructions, and says whether it did.
    #[inline(always)]
    pub fn try_put(
        &self,
        endpoint: EndpointId,
        buffer: &Buffer,
        address: u64,
        key: &RemoteKey,
    ) -> bool {
        let done = self.state.is_plain(buffer)
            && self.is_immediate(endpoint, key, Use::Write)
            && key.put_direct(address, buffer).is_ok();
        self.count_direct_if(done, buffer)
    }

    /// Does a [`get`](Self::get) if it needs only plain instructions, and says whether it did.
    #[inline(always)]
    pub fn try_get(
        &self,
        endpoint: EndpointId,
        buffer: &Buffer,
        address: u64,
        key: &RemoteKey,
    ) -> bool {
        let done = self.state.is_plain(buffer)
            && self.is_immediate(endpoint, key, Use::Read)
            && key.get_direct(address, buffer).is_ok();
        self.count_direct_if(done, buffer)
    }

    /// Does an [`atomic`](Self::atomic) if it is a plain instruction, and gives the earlier value.
    #[inline(always)]
    pub fn try_atomic(
        &self,
        endpoint: EndpointId,
        atomic: Atomic,
        address: u64,
        key: &RemoteKey,
    ) -> Option<u64> {
        if !self.is_immediate(endpoint, key, Use::Atomic) {
            return None;
        }
        key.atomic_direct(address, atomic).ok()
    }

    /// Takes the oldest event if it is a success with a `wanted` cookie, and gives that and the outcome.
    #[inline(always)]
    pub fn next_success(&mut self, wanted: impl FnOnce(u64) -> bool) -> Option<(u64, Outcome)> {
        let Event::Completed(ended) = self.state.events.front()? else {
            return None;
        };
        let success = (ended.error.is_none() && wanted(ended.cookie))
            .then_some((ended.cookie, ended.outcome))?;
        // It owns nothing.
        std::mem::forget(self.state.events.pop_front());
        Some(success)
    }

    /// Whether [`next_event`](Self::next_event) has anything to give.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.state.events.is_empty()
    }

    /// Whether an access may be done here and now by plain instructions.
    #[inline(always)]
    pub(super) fn is_immediate(&self, endpoint: EndpointId, key: &RemoteKey, access: Use) -> bool {
        let peer = self.state.live_peer_of(endpoint);
        let peer = peer.and_then(|peer| self.state.peers.get(peer));
        key.is_direct(access) && peer.is_some_and(|peer| peer.is_unfenced())
    }

    #[inline(always)]
    fn count_direct_if(&self, done: bool, buffer: &Buffer) -> bool {
        if done {
            self.state.meter.count_direct(buffer.len());
        }
        done
    }
}
