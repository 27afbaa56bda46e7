//! The producer's account of the window, which it fills a chunk at a time.
//!
//! A chunk's first use costs as much as copying it thirty times, for its page faults. But writing a
//! line costs about twice as much while the consumer's own cache still has it, which a long round of
//! chunks prevents. So the chunks are used in turn, and one is added when the consumer has stopped,
//! or when the traffic since the last has paid for it.

use crate::direction::{CHUNK, CHUNKS, FREE_CHUNKS, LINE};
use std::collections::VecDeque;

/// The traffic, in chunks, that pays for another.
const PRICE: u32 = 48;

struct Chunk {
    index: usize,
    /// The ring's position after the last record whose payload is here.
    needed_until: u64,
}

/// Where a payload goes.
#[derive(Clone, Copy)]
pub struct Place {
    pub chunk: usize,
    pub offset: usize,
}

#[derive(Default)]
pub struct Window {
    /// The chunks that have pages, with the one that is being filled last.
    round: VecDeque<Chunk>,
    /// The bytes that are left in that one.
    left: usize,
    /// The chunks that were used again since one was last asked for.
    reuses: u32,
}

impl Window {
    #[inline(always)]
    pub fn has_room(&self, length: usize) -> bool {
        length <= self.left
    }

    /// Takes room that it [has](Self::has_room), until the consumer has reached `position`.
    #[inline(always)]
    pub fn take(&mut self, length: usize, position: u64) -> Option<Place> {
        let (chunk, offset) = (self.round.back_mut()?, CHUNK - self.left);
        self.left -= length.next_multiple_of(LINE);
        chunk.needed_until = position;
        let chunk = chunk.index;
        Some(Place { chunk, offset })
    }

    /// Where the next payload of this length will probably go, if that is free.
    #[inline(always)]
    pub fn next_place(&self, length: usize, consumed: u64) -> Option<Place> {
        let (chunk, offset) = match self.has_room(length) {
            true => (self.round.back()?.index, CHUNK - self.left),
            false => (self.oldest_if_free(consumed)?, 0),
        };
        Some(Place { chunk, offset })
    }

    #[inline(always)]
    pub fn oldest_if_free(&self, consumed: u64) -> Option<usize> {
        let oldest = self.round.front()?;
        (oldest.needed_until <= consumed).then_some(oldest.index)
    }

    /// Goes on in the oldest chunk, if that is free.
    pub fn reuse(&mut self, consumed: u64) -> bool {
        let is_free = self.oldest_if_free(consumed).is_some();
        if is_free {
            self.round.rotate_left(1);
            (self.left, self.reuses) = (CHUNK, self.reuses + 1);
        }
        is_free
    }

    /// Whether it should grow even if the consumer keeps up.
    pub fn has_earned_more(&self) -> bool {
        self.round.len() < FREE_CHUNKS || self.reuses >= PRICE
    }

    /// Goes on in a new chunk, if there is one and it is free of charge or `pay` gives its bytes.
    pub fn grow(&mut self, pay: impl FnOnce(usize) -> bool) -> bool {
        let index = self.round.len();
        let may_grow = index < FREE_CHUNKS || (index < CHUNKS && pay(CHUNK));
        if may_grow {
            let needed_until = 0;
            self.round.push_back(Chunk {
                index,
                needed_until,
            });
            self.left = CHUNK;
        }
        self.reuses = 0;
        may_grow
    }

    /// Whether the chunk that is being filled has had its pages since before that began.
    pub fn is_warm(&self) -> bool {
        self.reuses > 0
    }

    /// The bytes that were paid for.
    pub fn paid(&self) -> usize {
        self.round.len().saturating_sub(FREE_CHUNKS) * CHUNK
    }

    /// The ring's position after the last record that used it, or 0.
    #[inline(always)]
    pub fn needed_until(&self) -> u64 {
        self.round.back().map_or(0, |chunk| chunk.needed_until)
    }
}
