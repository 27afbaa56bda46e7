//! The commonest case of each operation, with nothing in it that a caller cannot inline.
//!
//! Each either does all that the full call would, or nothing at all.

use super::Engine;
use crate::memory::{Atomic, Buffer, RemoteKey, Use};
use crate::protocol::{EndpointId, Event, Operation, Outcome, Receive, Waiting};

#[doc(hidden)]
impl Engine {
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
        // A stopped engine has no room.
        if !(state.unexpected.is_empty() && state.is_plain(&buffer) && state.posted.has_room()) {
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
