//! The frames that a link has sent and its peer has not confirmed, kept so that another link can
//! send them again. Only a peer with several rails has journals.

use super::{Block, OpId};
use crate::wire::Frame;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The memory that keeping any frame takes, besides its payload.
const OVERHEAD: usize = 128;
/// A confirmation is asked for after this many copied bytes.
const ASK_EVERY: usize = 256 << 10;
/// With this many, the program's sends wait.
const MAX_COPIED: usize = 16 << 20;
/// The rate follows about this many of the latest bytes.
const RATE_SPAN: usize = 8 << 20;
/// A rail that is passed over this often forgets its rate, which one stall may have spoilt.
const MAX_PASSES: u32 = 64;

pub(crate) enum Kept {
    Copy(Block),
    /// A piece of an operation, which does not end until the piece is confirmed.
    Piece {
        op: OpId,
        offset: usize,
        length: usize,
    },
}

pub(crate) struct Entry {
    pub frame: Frame,
    pub payload: Kept,
}

#[derive(Default)]
pub(crate) struct Journal {
    entries: VecDeque<Entry>,
    /// How many frames the link sent before the first entry.
    first: u64,
    /// How many of the last entries came from a lost link and have yet to leave.
    unsent: usize,
    copied: usize,
    unasked: usize,
    pub pace: Pace,
}

impl Journal {
    pub fn new(first: u64) -> Self {
        Self {
            first,
            ..Self::default()
        }
    }

    pub fn is_full(&self) -> bool {
        self.copied >= MAX_COPIED
    }

    /// Whether a frame with a copied payload of this length should ask to be confirmed.
    pub fn is_due(&self, length: usize) -> bool {
        self.unasked + OVERHEAD + length >= ASK_EVERY
    }

    /// Keeps a frame that has just been sent.
    pub fn record(&mut self, entry: Entry, asked: bool) {
        let cost = self.add(entry);
        self.unasked = if asked { 0 } else { self.unasked + cost };
    }

    /// Keeps a lost link's frame, to be sent before anything new.
    pub fn adopt(&mut self, entry: Entry) {
        self.add(entry);
        self.unsent += 1;
    }

    fn add(&mut self, entry: Entry) -> usize {
        let cost = cost(&entry);
        self.copied += cost;
        if let Kept::Piece { length, .. } = entry.payload {
            self.pace.start(length);
        }
        self.entries.push_back(entry);
        cost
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

    /// Whether all that follows the link's first `count` frames is here.
    pub fn covers(&self, count: u64) -> bool {
        let sent = (self.entries.len() - self.unsent) as u64;
        (self.first..=self.first + sent).contains(&count)
    }

    /// Removes the oldest entry, if it is among the link's first `count` frames.
    pub fn pop_confirmed(&mut self, count: u64) -> Option<Entry> {
        if self.first >= count || self.entries.len() == self.unsent {
            return None;
        }
        let entry = self.entries.pop_front()?;
        self.first += 1;
        self.copied -= cost(&entry);
        if let Kept::Piece { length, .. } = entry.payload {
            self.pace.end(length);
        }
        Some(entry)
    }

    pub fn into_entries(self) -> VecDeque<Entry> {
        self.entries
    }
}

fn cost(entry: &Entry) -> usize {
    match &entry.payload {
        Kept::Copy(bytes) => OVERHEAD + bytes.len(),
        Kept::Piece { .. } => OVERHEAD,
    }
}

/// How fast a rail really delivers pieces. Sends cannot tell, since a socket buffers megabytes.
#[derive(Default)]
pub(crate) struct Pace {
    /// The bytes of the pieces that are not yet confirmed.
    pub in_flight: usize,
    busy_since: Option<Instant>,
    delivered: usize,
    busy_for: Duration,
    passes: u32,
}

impl Pace {
    fn start(&mut self, length: usize) {
        if self.in_flight == 0 {
            self.busy_since = Some(Instant::now());
        }
        self.in_flight += length;
        self.passes = 0;
    }

    fn end(&mut self, length: usize) {
        let now = Instant::now();
        self.in_flight -= length;
        self.delivered += length;
        self.busy_for += now - self.busy_since.replace(now).unwrap_or(now);
        if self.delivered > RATE_SPAN {
            (self.delivered, self.busy_for) = (self.delivered / 2, self.busy_for / 2);
        }
    }

    /// Bytes each second, once any have been confirmed.
    pub fn rate(&self) -> Option<f64> {
        let seconds = self.busy_for.max(Duration::from_micros(1)).as_secs_f64();
        (self.delivered > 0).then(|| self.delivered as f64 / seconds)
    }

    /// Notes that a transfer ends without this rail.
    pub fn pass_over(&mut self) {
        self.passes += 1;
        if self.passes >= MAX_PASSES && self.in_flight == 0 {
            *self = Self::default();
        }
    }
}
