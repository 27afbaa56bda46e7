//! One direction of a connection: a ring of records, and a window for long payloads.
//!
//! A record starts on a line with the word that the consumer polls, followed by the header and any
//! short payload, so a small message is one line. The word is stamped with the ring's lap, so
//! nobody has to clear it. A record never wraps: it runs on into spare lines after the last.
//!
//! The peer can write anything here. Every value read is checked, and none is read twice.
#![forbid(unsafe_code)]

pub mod consumer;
mod producer;
mod stores;
mod window;

pub use consumer::{Consumer, Front};
pub use producer::{Producer, Pushed};

use crate::direction::{
    CHUNK, CHUNKS, FREE_CHUNKS, INLINE_MAX, LINE, LINES, MAX_HEADER, MAX_PAYLOAD, REPORT_EVERY,
};

const WORD: usize = 8;
/// A header up to this length is copied in one move, which the host's loads then need not wait for.
pub const SHORT_HEADER: usize = MAX_HEADER / 4;
/// The payload that shares a line with such a header.
pub const LINE_PAYLOAD: usize = LINE - payload_start(SHORT_HEADER);
/// The longest payload that takes one more line.
pub const PAIR_PAYLOAD: usize = match LINE_PAYLOAD + LINE {
    length @ ..=INLINE_MAX => length,
    _ => INLINE_MAX,
};
/// How far ahead the lines of a burst are fetched, so that their transfers between cores overlap.
const AHEAD: u64 = 2;
/// In a record's word: its payload is in the window.
const IN_WINDOW: u64 = 1 << 23;
/// In such a word: the payload is at the start of its chunk, not after the one before.
const RESTART: u64 = 1 << 31;
/// Such a word has the payload's length below this bit, and the index of its chunk from there on.
const CHUNK_SHIFT: u32 = 16;

// A producer with no room must always have a report still to come, though the last may be owed.
const _: () = assert!(
    REPORT_EVERY as usize + 2 * (payload_start(MAX_HEADER) + INLINE_MAX).div_ceil(LINE) <= LINES
);
const _: () = assert!(MAX_PAYLOAD <= CHUNK && CHUNK < 1 << CHUNK_SHIFT);
const _: () = assert!(FREE_CHUNKS <= CHUNKS && (CHUNKS as u64) << CHUNK_SHIFT <= IN_WINDOW);
const _: () = assert!((LINES as u64).is_multiple_of(REPORT_EVERY));

/// The shared memory holds something that no correct peer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// Tells the compiler that a path is the rare one.
#[cold]
#[inline(always)]
pub fn unlikely() {}

#[inline(always)]
const fn payload_start(header_len: usize) -> usize {
    WORD + header_len.next_multiple_of(WORD)
}

/// The lines of a record with a short header and a payload of this length.
#[inline(always)]
#[expect(clippy::manual_div_ceil, reason = "that takes more instructions")]
fn lines_for(length: usize) -> usize {
    (payload_start(SHORT_HEADER) + length + LINE - 1) / LINE
}

/// One round of the ring. Keeping it spares a division for each record.
#[derive(Clone, Copy)]
struct Lap {
    /// The position of its first line.
    start: u64,
    /// The word of a record with a short header and no payload.
    short_word: u64,
}

impl Lap {
    /// Fresh memory looks like the lap before this.
    const FIRST: Self = Self {
        start: 0,
        short_word: 1 << 32 | (SHORT_HEADER as u64) << 24,
    };

    #[inline(always)]
    fn next(self) -> Self {
        Self {
            start: self.start + LINES as u64,
            short_word: self.short_word.wrapping_add(1 << 32),
        }
    }

    #[inline(always)]
    fn line(self, position: u64) -> usize {
        (position - self.start) as usize
    }

    #[inline(always)]
    fn stamp(self) -> u32 {
        (self.short_word >> 32) as u32
    }

    /// Whether a line with this word has not been written in this lap.
    #[inline(always)]
    fn is_stale(self, word: u64) -> bool {
        (word >> 32) as u32 == self.stamp().wrapping_sub(1)
    }
}

#[inline(always)]
fn payload_len_of(word: u64) -> usize {
    (word & (IN_WINDOW - 1)) as usize
}

/// How far a record of `length` bytes at `line` moves the position.
#[inline(always)]
fn span(line: usize, length: usize) -> usize {
    length.div_ceil(LINE).min(LINES - line)
}
