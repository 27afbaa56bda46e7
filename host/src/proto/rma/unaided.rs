//! Doing without a local peer that is slow to answer.
//!
//! A put or a short get is cheapest as a frame, but only while its target polls. One that sleeps,
//! computes or waits for a core takes far longer than the system call by which this side can reach
//! its memory unaided. So a wait for an answer is timed. If it took longer than those calls would
//! have, the next accesses are unaided, and then frames get another try.

use crate::ids::PeerId;
use crate::memory::{Buffer, RemoteKey, Use};
use crate::proto::{Deferred, Rx, Tx};
use crate::wire::DeviceKey;
use std::time::{Duration, Instant};

/// About what an unaided access takes in place of one frame, whether that is short or full.
const COST: Duration = Duration::from_micros(4);
/// How many accesses are unaided after a long wait. It grows while each try of frames ends in one.
const ALLOWANCES: (u32, u32) = (16, 1024);
/// A wait counts as the end of such a try if it comes within so many of the worker's operations.
const TRY: u64 = 64;

/// What is known of how soon one peer answers.
#[derive(Default)]
pub(in crate::proto) struct Pace {
    state: State,
    /// The last allowance, and the number of the worker's newest operation when it ran out.
    last: (u32, u64),
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Prompt,
    /// A wait has begun, which counts as long if the next access comes after this time.
    Awaited(Instant),
    /// So many more accesses are unaided.
    Slow(u32),
}

impl Pace {
    #[inline(always)]
    pub fn is_prompt(&self) -> bool {
        matches!(self.state, State::Prompt)
    }

    fn note_wait(&mut self, since: Instant, frames: u64) {
        if self.is_prompt() && frames > 0 {
            self.state = State::Awaited(since + COST * frames.min(u32::MAX.into()) as u32);
        }
    }

    /// Counts an access, and says whether it should be unaided.
    fn take(&mut self, now: impl FnOnce() -> Instant, serial: u64) -> bool {
        let left = match self.state {
            State::Slow(left) => left,
            State::Awaited(limit) if now() > limit => {
                let (last, ran_out) = self.last;
                let grown = if serial - ran_out <= TRY { 4 * last } else { 0 };
                self.last.0 = grown.clamp(ALLOWANCES.0, ALLOWANCES.1);
                self.last.0
            }
            State::Awaited(_) | State::Prompt => {
                self.state = State::Prompt;
                return false;
            }
        };
        (self.state, self.last.1) = match left {
            0 | 1 => (State::Prompt, serial),
            _ => (State::Slow(left - 1), serial),
        };
        true
    }
}

/// The worker has had nothing to do but wait for this peer, since that time.
pub(crate) fn note_wait(rx: &mut Rx, id: PeerId, since: Instant) {
    if let Some(peer) = rx
        .peers
        .get_mut(id)
        .filter(|it| it.protocols.unaided_to > 0)
    {
        peer.pace.note_wait(since, peer.order.awaited());
    }
}

/// Does a whole put or get that was admitted, if its peer is slow and it would overtake nothing.
#[inline(never)]
pub(super) fn try_access(
    tx: &mut Tx,
    id: PeerId,
    buffer: &Buffer,
    (key, address, access): (&RemoteKey, u64, Use),
) -> Option<()> {
    let (fence, serial) = (tx.rx.fences, tx.rx.ops.serial());
    tx.rx.peers[id]
        .pace
        .take(Instant::now, serial)
        .then_some(())?;
    let (peer, lane) = tx.rx.peers.open_lane(id)?;
    let bytes = buffer.contiguous()?;
    let may_go = bytes.length <= peer.protocols.unaided_to
        && !key.is_direct(access)
        && peer.order.is_idle()
        && peer.order.pass(fence);
    let there = peer.route.remote_resource(lane).filter(|_| may_go)?;
    let there = (address, DeviceKey::find(&key.contents().devices, there)?);
    let is_done = tx.wire().copy(lane, bytes, there, access == Use::Write);
    match is_done {
        // A program whose accesses end at once stops polling, which would make it slow in turn.
        true => (tx.rx.deferred).push_back(Deferred::Poll(tx.rx.connections[lane].iface())),
        // Only the owner knows whether it is the memory or this way to it that is forbidden.
        false => tx.rx.peers[id].pace = Pace::default(),
    }
    is_done.then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many accesses are unaided after a wait of so long for so many frames.
    fn allowance(pace: &mut Pace, waited: Duration, frames: u64, serial: u64) -> usize {
        let start = Instant::now();
        pace.note_wait(start, frames);
        (0..)
            .take_while(|_| pace.take(|| start + waited, serial))
            .count()
    }

    #[test]
    fn a_wait_is_long_only_if_unaided_accesses_would_have_been_faster() {
        let pace = &mut Pace::default();
        assert_eq!(allowance(pace, 100 * COST, 10_000, 0), 0);
        assert_eq!(allowance(pace, 100 * COST, 0, 0), 0);
        assert_eq!(allowance(pace, 100 * COST, 2, 0), 16);
        assert!(pace.is_prompt());
    }

    #[test]
    fn frames_are_tried_ever_less_often_until_they_do_well() {
        let pace = &mut Pace::default();
        let serials = [1, 2, 3, 4, 5, 5 + 2 * TRY];
        let allowances = serials.map(|serial| allowance(pace, 2 * COST, 1, serial));
        assert_eq!(allowances, [16, 64, 256, 1024, 1024, 16]);
    }
}
