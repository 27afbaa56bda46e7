//! Writing records.

use super::*;
use crate::lane::{Lane, WINDOW_START};
use crate::watch::{Call, Departure, Notifier, Watcher};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The most of the window that is fetched for the next payload.
const WINDOW_AHEAD: usize = 4 << 10;
/// What a report that frees room counts for, where a message counts 1.
const REPORT_ACTIVITY: u32 = 16;

/// What became of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    /// It is published, and the consumer may need a call.
    Done(Option<Call>),
    RingFull,
    WindowFull,
}

/// The end that writes.
pub struct Producer {
    lane: Lane,
    /// Lines written, and the consumer's last report of those read.
    position: u64,
    consumed: u64,
    /// The same for the window, in bytes.
    filled: u64,
    freed: u64,
    /// How much of the window may be used.
    window: usize,
    notifier: Notifier,
    room: Watcher,
    awaiting_room: bool,
    /// For each line, the position one lap after the last record that started there.
    next_starts: [u64; LINES],
    /// Up to this position there is room, and `short_word` holds.
    clear_until: u64,
    short_word: u64,
}

impl Producer {
    pub fn new(lane: Lane, membarrier: bool) -> Self {
        Self {
            lane,
            position: 0,
            consumed: 0,
            filled: 0,
            freed: 0,
            window: NARROW_WINDOW,
            notifier: Notifier::new(membarrier),
            room: Watcher::new(membarrier),
            awaiting_room: false,
            next_starts: std::array::from_fn(|line| line as u64),
            clear_until: 0,
            short_word: 0,
        }
    }

    /// Publishes a message whose payload travels in the ring, unless it needs [`push`](Self::push).
    /// Then [`notify`](Self::notify), unless it [`is_watched`](Self::is_watched).
    #[inline(always)]
    pub fn push_short(&mut self, header: [u8; SHORT_HEADER], payload: &[u8]) -> bool {
        let (position, line) = (self.position, line_of(self.position));
        let start = payload_start(SHORT_HEADER);
        let lines = if payload.len() <= LINE_PAYLOAD {
            1
        } else {
            (start + payload.len()).div_ceil(LINE)
        };
        let end = position + lines as u64;
        if payload.len() > INLINE_MAX || end > self.clear_until {
            return false;
        }
        self.lane.write(line * LINE + start, payload);
        self.lane.write(line * LINE + WORD, &header);
        self.publish(position..end, self.short_word | payload.len() as u64);
        // As many lines as it took, for a like message a little later.
        self.lane.prepare_to_write(line_of(end + AHEAD));
        if payload.len() > LINE_PAYLOAD {
            (1..end - position)
                .for_each(|later| self.lane.prepare_to_write(line_of(end + AHEAD + later)));
        }
        true
    }

    /// Whether the consumer is sure to see what has been published.
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.notifier.is_watched(self.lane.data_watch())
    }

    /// Gives the call that the consumer needs for what has been published.
    #[inline(always)]
    pub fn notify(&mut self) -> Option<Call> {
        self.notifier.published(self.lane.data_watch())
    }

    /// Stores the word of the record that takes these lines.
    #[inline(always)]
    fn publish(&mut self, Range { start, end }: Range<u64>, word: u64) {
        self.next_starts[line_of(start)] = start + LINES as u64;
        if self.next_starts[line_of(end)] != end {
            // Old payload there could pass for a record's word.
            let empty = u64::from(stamp_of(end).wrapping_sub(1)) << 32;
            self.lane.word(line_of(end)).store(empty, Relaxed);
        }
        self.lane.word(line_of(start)).store(word, Release);
        self.position = end;
    }

    /// Publishes a message whose `parts` add up to `payload_len`, within the lane's limits.
    #[inline(always)]
    pub fn push<'a>(
        &mut self,
        header: &[u8],
        payload_len: usize,
        parts: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Pushed, Corrupt> {
        let inline = payload_len <= INLINE_MAX;
        let line = line_of(self.position);
        let start = payload_start(header.len());
        let span = span(line, start + if inline { payload_len } else { 0 });
        // The line after the record must be free too, as its word may need resetting.
        let needed = self.position + span as u64 + 1;
        if needed - self.consumed > LINES as u64 {
            self.refresh()?;
            if needed - self.consumed > LINES as u64 {
                return Ok(Pushed::RingFull);
            }
        }
        let (mut offset, flags) = if inline {
            (line * LINE + start, 0)
        } else {
            match self.reserve(payload_len)? {
                Some(reserved) => reserved,
                None => return Ok(Pushed::WindowFull),
            }
        };
        for part in parts {
            self.lane.write(offset, part);
            offset += part.len();
        }
        self.lane.write(line * LINE + WORD, header);

        let lengths = (header.len() << 24 | payload_len) as u64;
        let word = u64::from(stamp_of(self.position)) << 32 | flags | lengths;
        self.publish(self.position..self.position + span as u64, word);
        let lap_end = (self.position + 1).next_multiple_of(LINES as u64);
        self.clear_until = lap_end.min(self.consumed + LINES as u64 - 1);
        self.short_word = short_word(self.position);
        let call = self.notify();
        if !inline && payload_len < MAX_PAYLOAD {
            self.prepare_window(payload_len);
        }
        Ok(Pushed::Done(call))
    }

    /// Takes the lines for another payload of this length from the other cores, if they are free.
    fn prepare_window(&self, length: usize) {
        let length = length.min(WINDOW_AHEAD);
        let mut start = self.filled;
        if (start % WINDOW as u64) as usize + length > self.window {
            start = start.next_multiple_of(WINDOW as u64);
        }
        if start + length as u64 - self.freed <= WINDOW as u64 {
            self.lane
                .prepare_window((start % WINDOW as u64) as usize, length);
        }
    }

    /// Takes room in the window. Gives its offset in the lane and the flags for the record.
    fn reserve(&mut self, length: usize) -> Result<Option<(usize, u64)>, Corrupt> {
        let (mut start, mut flags) = (self.filled, 0);
        if (start % WINDOW as u64) as usize + length > self.window {
            (start, flags) = (start.next_multiple_of(WINDOW as u64), RESTART);
        }
        let end = start + length.next_multiple_of(LINE) as u64;
        let fits = |this: &Self| end - this.freed <= WINDOW as u64 || this.freed == this.filled;
        if !fits(self) {
            self.refresh()?;
            if !fits(self) {
                return Ok(None);
            }
        }
        self.filled = end;
        Ok(Some((
            WINDOW_START + (start % WINDOW as u64) as usize,
            flags,
        )))
    }

    /// Reads the consumer's latest report.
    #[inline(never)]
    pub fn refresh(&mut self) -> Result<(), Corrupt> {
        let consumed = self.lane.consumed().load(Acquire);
        let freed = self.lane.freed().load(Acquire);
        if !(self.consumed..=self.position).contains(&consumed)
            || !(self.freed..=self.filled).contains(&freed)
        {
            return Err(Corrupt);
        }
        if consumed != self.consumed && !self.awaiting_room {
            self.room.note(self.lane.room_watch(), REPORT_ACTIVITY);
        }
        (self.consumed, self.freed) = (consumed, freed);
        Ok(())
    }

    /// Grows whenever [`refresh`](Self::refresh) finds more room.
    pub fn returned(&self) -> u64 {
        self.consumed + self.freed
    }

    /// Asks for a call when room is returned. [`refresh`](Self::refresh) after the departure.
    pub fn await_room(&mut self, call: Call, departure: &mut Departure) {
        self.awaiting_room = true;
        self.room.leave(self.lane.room_watch(), call, departure);
    }

    /// Stops asking for a call.
    pub fn resume(&mut self) {
        if std::mem::take(&mut self.awaiting_room) {
            self.room.resume(self.lane.room_watch());
        }
    }

    /// Grows with each message that uses the window.
    pub fn filled(&self) -> u64 {
        self.filled
    }

    pub fn is_wide(&self) -> bool {
        self.window == WINDOW
    }

    /// Allows the whole window to be used.
    pub fn widen(&mut self) {
        self.window = WINDOW;
    }

    /// If the consumer has read the whole window, narrows it and gives its pages back.
    pub fn trim(&mut self) -> Result<bool, Corrupt> {
        self.refresh()?;
        let drained = self.freed == self.filled;
        if drained {
            self.lane.discard_window();
            self.window = NARROW_WINDOW;
        }
        Ok(drained)
    }
}
