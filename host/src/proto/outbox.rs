//! What waits to be sent to one peer.

use crate::ids::OpId;
use crate::memory::{Block, Pool};
use crate::wire::Frame;
use std::collections::VecDeque;

/// A queue of operations. Ids of operations that have ended are skipped.
#[derive(Clone, Copy)]
pub(super) enum Queue {
    /// Everything that the program starts, which begins in this order.
    Ordered,
    /// Stream sends whose turn has come. They alone must wait when credit runs out.
    Streams,
    /// Transfers whose pieces any rail may take.
    Bulk,
}

/// Why a frame may not go straight to the lane, as bits, so that a send tests them all at once.
mod gate {
    pub const QUEUED: u8 = 1;
    /// A put is on its way by another route, and no message may overtake it.
    pub const WRITING: u8 = 2;
    /// The connections are being released.
    pub const PAUSED: u8 = 4;
    /// The peer is not among those that a flush of the worker looks at.
    pub const FLUSHED: u8 = 8;
}

pub(super) struct Outbox {
    gate: u8,
    /// Answers and requests of the engine's own. They overtake operations, and need no credit.
    replies: VecDeque<(Frame, Block)>,
    queues: [VecDeque<OpId>; 3],
    /// The rail that was last offered a piece.
    turn: usize,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            gate: gate::FLUSHED,
            replies: VecDeque::new(),
            queues: Default::default(),
            turn: 0,
        }
    }
}

impl Outbox {
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.gate == 0
    }

    /// Whether nothing waits that a put would overtake.
    #[inline]
    pub fn is_open_to_puts(&self) -> bool {
        self.gate & (gate::QUEUED | gate::PAUSED) == 0
    }

    #[inline(always)]
    pub fn is_flushed(&self) -> bool {
        self.gate & gate::FLUSHED != 0
    }

    #[inline(always)]
    pub fn is_paused(&self) -> bool {
        self.gate & gate::PAUSED != 0
    }

    #[inline(always)]
    pub fn set_flushed(&mut self, flushed: bool) {
        self.set(gate::FLUSHED, flushed);
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.set(gate::PAUSED, paused);
    }

    #[inline]
    pub fn set_writing(&mut self, writing: bool) {
        self.set(gate::WRITING, writing);
    }

    #[inline(always)]
    fn set(&mut self, bit: u8, on: bool) {
        self.gate = if on {
            self.gate | bit
        } else {
            self.gate & !bit
        };
    }

    /// Opens the gate if nothing is queued any more, and says whether that is so.
    #[inline]
    pub fn settle(&mut self) -> bool {
        let is_empty = self.is_empty();
        self.set(gate::QUEUED, !is_empty);
        is_empty
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_replies() && !self.has_operations()
    }

    #[inline(always)]
    pub fn push_reply(&mut self, frame: Frame, payload: Block) {
        self.gate |= gate::QUEUED;
        self.replies.push_back((frame, payload));
    }

    #[inline(always)]
    pub fn has_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    #[inline(always)]
    pub fn has_operations(&self) -> bool {
        self.queues.iter().fold(0, |all, queue| all | queue.len()) != 0
    }

    #[inline(always)]
    pub fn pop_reply(&mut self) -> Option<(Frame, Block)> {
        self.replies.pop_front()
    }

    /// Moves so many of the first replies behind the others.
    pub fn postpone_replies(&mut self, count: usize) {
        self.replies.rotate_left(count);
    }

    pub fn push_first_reply(&mut self, frame: Frame, payload: Block) {
        self.gate |= gate::QUEUED;
        self.replies.push_front((frame, payload));
    }

    #[inline(always)]
    pub fn replies(&self) -> usize {
        self.replies.len()
    }

    /// Whether a frame waits that one of the peer's operations depends on.
    #[inline]
    pub fn owes_replies(&self) -> bool {
        self.replies.iter().any(|reply| !reply.0.is_bookkeeping())
    }

    pub fn clear_replies(&mut self, pool: &mut Pool) {
        self.replies
            .drain(..)
            .for_each(|(_, payload)| pool.give(payload));
    }

    #[inline(always)]
    pub fn queue(&self, queue: Queue) -> &VecDeque<OpId> {
        &self.queues[queue as usize]
    }

    #[inline]
    pub fn push(&mut self, queue: Queue, id: OpId) {
        self.gate |= gate::QUEUED;
        self.queues[queue as usize].push_back(id);
    }

    #[inline]
    pub fn pop(&mut self, queue: Queue) {
        self.queues[queue as usize].pop_front();
    }

    /// Which of so many rails is offered the next piece.
    pub fn next_turn(&mut self, rails: usize) -> usize {
        self.turn = if self.turn + 1 < rails {
            self.turn + 1
        } else {
            0
        };
        self.turn
    }

    #[inline]
    pub fn operations(&self) -> usize {
        self.queues.iter().map(VecDeque::len).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gate_stays_shut_until_every_reason_is_gone() {
        let mut outbox = Outbox::default();
        assert!(!outbox.is_open());
        outbox.set_flushed(false);
        outbox.push(Queue::Bulk, OpId::new(1, 0));
        outbox.set_writing(true);
        outbox.pop(Queue::Bulk);
        assert!(outbox.settle() && !outbox.is_open());
        outbox.set_writing(false);
        assert!(outbox.is_open());
        outbox.push_reply(Frame::Credit { amount: 1 }, Block::default());
        assert!(!outbox.settle() && !outbox.is_open() && !outbox.owes_replies());
    }
}
