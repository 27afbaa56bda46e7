//! The frames that a connection has sent and its peer has not acknowledged.

use super::Rate;
use crate::ids::OpId;
use crate::memory::{Block, Parts};
use crate::wire::Frame;
use std::collections::VecDeque;
use std::time::Instant;

/// The memory that keeping any frame takes, besides its payload.
const OVERHEAD: usize = 160;
/// An acknowledgement is asked for after this many copied bytes.
const ASK_EVERY: usize = 256 << 10;
/// With this many, the program's sends wait.
const MAX_COPIED: usize = 16 << 20;

pub(crate) enum Payload {
    Copy(Block),
    /// Bulk data stays in its operation's buffer, and the operation waits for the acknowledgement.
    Lent(OpId, Parts),
}

pub(crate) struct Entry {
    pub frame: Frame,
    pub payload: Payload,
}

impl Entry {
    fn cost(&self) -> usize {
        match &self.payload {
            Payload::Copy(bytes) => OVERHEAD + bytes.len(),
            Payload::Lent(..) => OVERHEAD,
        }
    }
}

#[derive(Default)]
pub(crate) struct RetransmitQueue {
    entries: VecDeque<Entry>,
    /// How many frames the connection sent before the first entry.
    first: u64,
    /// How many of the last entries came from a lost connection and have yet to leave.
    unsent: usize,
    copied: usize,
    unasked: usize,
    rate: Rate,
}

impl RetransmitQueue {
    /// A queue for a connection that has already sent `first` frames.
    pub fn new(first: u64) -> Self {
        Self {
            first,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.copied >= MAX_COPIED
    }

    /// Whether a frame with a copied payload of this length should ask to be acknowledged.
    pub fn is_ack_due(&self, length: usize) -> bool {
        self.unasked + OVERHEAD + length >= ASK_EVERY
    }

    pub fn rate(&self) -> &Rate {
        &self.rate
    }

    pub fn pass_over(&mut self) {
        self.rate.pass_over();
    }

    /// Keeps a frame that has just been sent. `now` is read only for bulk data.
    pub fn record(&mut self, entry: Entry, asked: bool, now: impl FnOnce() -> Instant) {
        self.unasked = if asked {
            0
        } else {
            self.unasked + entry.cost()
        };
        self.add(entry, now);
    }

    /// Keeps a lost connection's frame, to be sent before anything new.
    pub fn adopt(&mut self, entry: Entry, now: Instant) {
        self.add(entry, || now);
        self.unsent += 1;
    }

    fn add(&mut self, entry: Entry, now: impl FnOnce() -> Instant) {
        self.copied += entry.cost();
        if let Payload::Lent(_, parts) = &entry.payload {
            self.rate.on_sent(parts.len(), now());
        }
        self.entries.push_back(entry);
    }

    pub fn unsent(&self) -> usize {
        self.unsent
    }

    pub fn next_unsent(&self) -> Option<&Entry> {
        self.entries.get(self.entries.len() - self.unsent)
    }

    pub fn mark_sent(&mut self) {
        self.unsent -= 1;
    }

    /// Whether any frame that a program depends on has yet to leave.
    pub fn owes_unsent(&self) -> bool {
        let mut unsent = self.entries.iter().rev().take(self.unsent);
        unsent.any(|entry| !entry.frame.is_bookkeeping())
    }

    /// Whether all that follows the connection's first `count` frames is here.
    pub fn covers(&self, count: u64) -> bool {
        let sent = (self.entries.len() - self.unsent) as u64;
        (self.first..=self.first + sent).contains(&count)
    }

    /// Removes the oldest entry, if it is among the connection's first `count` frames.
    pub fn pop_acknowledged(&mut self, count: u64, now: Instant) -> Option<Entry> {
        if self.first >= count || self.entries.len() == self.unsent {
            return None;
        }
        let entry = self.entries.pop_front()?;
        self.first += 1;
        self.copied -= entry.cost();
        if let Payload::Lent(_, parts) = &entry.payload {
            self.rate.on_acknowledged(parts.len(), now);
        }
        Some(entry)
    }

    /// Offers each lent payload to `copy`, and keeps the copy that it gives in its place.
    pub fn stop_borrowing(
        &mut self,
        now: Instant,
        mut copy: impl FnMut(OpId, &Parts) -> Option<Block>,
    ) {
        for entry in &mut self.entries {
            if let Payload::Lent(op, parts) = &entry.payload
                && let Some(bytes) = copy(*op, parts)
            {
                self.rate.on_acknowledged(bytes.len(), now);
                self.copied += bytes.len();
                entry.payload = Payload::Copy(bytes);
            }
        }
    }

    pub fn into_entries(self) -> VecDeque<Entry> {
        self.entries
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn entry(tag: u64) -> Entry {
        Entry {
            frame: Frame::Tag { tag },
            payload: Payload::Copy(Block::default()),
        }
    }

    #[test]
    fn an_ack_frees_only_what_has_left() {
        let (mut queue, now) = (RetransmitQueue::new(10), Instant::now());
        queue.record(entry(1), false, || now);
        queue.adopt(entry(2), now);
        assert_eq!(
            [9, 10, 11, 12].map(|it| queue.covers(it)),
            [false, true, true, false]
        );
        assert!(queue.pop_acknowledged(10, now).is_none());
        assert!(queue.pop_acknowledged(99, now).is_some());
        assert!(queue.pop_acknowledged(99, now).is_none() && queue.owes_unsent());
        assert_eq!(queue.next_unsent().unwrap().frame, Frame::Tag { tag: 2 });
        queue.mark_sent();
        assert!(queue.pop_acknowledged(12, now).is_some());
    }

    #[test]
    fn it_asks_for_an_ack_long_before_it_is_full() {
        let mut queue = RetransmitQueue::default();
        while !queue.is_ack_due(0) {
            queue.record(entry(0), false, Instant::now);
        }
        assert!(!queue.is_full());
    }
}
