//! Writing records.

use super::*;
use crate::lane::{INLINE_LINES, Lane, MIDDLE_WINDOW, PATIENCE, WINDOW_START};
use crate::watch::{Call, Departure, Notifier, Watcher};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The most of the window that is fetched for the next payload.
const WINDOW_AHEAD: usize = 4 << 10;
/// A window is widened after so many laps even if it never fills. Writing a line costs several
/// times as much while the consumer's own cache still has it, which a long lap prevents.
const BUSY_LAPS: u64 = 16;
/// What a report that frees room counts for, where a message counts 1.
const REPORT_ACTIVITY: u32 = 16;

/// What became of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    /// It is published, and the consumer may need a call.
    Done(Option<Call>),
    /// The ring or the window has no room.
    Full,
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
    width: usize,
    /// How often the window's end was reached since it last gave its pages back.
    laps: u64,
    /// The consumer was waited for in vain, and has not caught up since.
    is_spilling: bool,
    notifier: Notifier,
    room: Watcher,
    awaiting_room: bool,
    /// For each line, the position one lap after the last record that started there.
    next_starts: [u32; LINES],
    /// Up to this position there is room in the lap, and the fields below hold.
    clear_until: u64,
    /// The same for a record of several lines.
    inline_until: u64,
    lap_start: u64,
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
            width: NARROW_WINDOW,
            laps: 0,
            is_spilling: false,
            notifier: Notifier::new(membarrier),
            room: Watcher::new(membarrier),
            awaiting_room: false,
            next_starts: std::array::from_fn(|line| line as u32),
            clear_until: 0,
            inline_until: 0,
            lap_start: 0,
            short_word: 0,
        }
    }

    /// Publishes a message whose payload travels in the ring, unless it needs [`push`](Self::push).
    /// Then [`notify`](Self::notify), unless it [`is_watched`](Self::is_watched).
    #[inline(always)]
    pub fn push_short(&mut self, header: [u8; SHORT_HEADER], payload: &[u8]) -> bool {
        let (position, line) = (self.position, (self.position - self.lap_start) as usize);
        let start = payload_start(SHORT_HEADER);
        let (lines, until) = match payload.len() {
            length if length <= LINE_PAYLOAD => (1, self.clear_until),
            length => ((start + length).div_ceil(LINE), self.inline_until),
        };
        let end = position + lines as u64;
        // The test of the line is implied by the others, and spares several below.
        if payload.len() > INLINE_MAX || end > until || line >= LINES - 1 {
            unlikely();
            return false;
        }
        self.lane.write(line * LINE + WORD, &header);
        self.lane.write(line * LINE + start, payload);
        let word = self.short_word | payload.len() as u64;
        self.publish(position..end, [line, line + lines], word);
        // As many lines as it took, for a like message a little later.
        let next = line + lines + AHEAD as usize;
        self.lane.prepare_to_write(next);
        (next + 1..(next + lines).min(LINES)).for_each(|later| self.lane.prepare_to_write(later));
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

    /// Stores the word of the record that takes these positions, which are on these lines.
    #[inline(always)]
    fn publish(&mut self, Range { start, end }: Range<u64>, [first, next]: [usize; 2], word: u64) {
        self.next_starts[first] = (start + LINES as u64) as u32;
        if self.next_starts[next] != end as u32 {
            // Old payload there could pass for a record's word.
            let empty = u64::from(stamp_of(end).wrapping_sub(1)) << 32;
            self.lane.word(next).store(empty, Relaxed);
        }
        self.lane.word(first).store(word, Release);
        self.position = end;
    }

    /// Publishes a message whose `parts` add up to `payload_len`, within the lane's limits. It asks
    /// `widen` for leave to use so many more bytes of the window.
    #[inline(always)]
    pub fn push<'a>(
        &mut self,
        header: &[u8],
        payload_len: usize,
        parts: impl Iterator<Item = &'a [u8]>,
        widen: impl FnMut(usize) -> bool,
    ) -> Result<Pushed, Corrupt> {
        let line = line_of(self.position);
        let start = payload_start(header.len());
        let inline = payload_len <= LINE_PAYLOAD
            || (payload_len <= INLINE_MAX
                && self.is_keeping_up(span(line, start + payload_len))?);
        let span = span(line, start + if inline { payload_len } else { 0 });
        // The line after the record must be free too, as its word may need resetting.
        let needed = self.position + span as u64 + 1;
        if needed - self.consumed > LINES as u64 {
            self.refresh()?;
            if needed - self.consumed > LINES as u64 {
                return Ok(Pushed::Full);
            }
        }
        let (mut offset, flags) = if inline {
            (line * LINE + start, 0)
        } else {
            match self.reserve(payload_len, widen)? {
                Some(reserved) => reserved,
                None => return Ok(Pushed::Full),
            }
        };
        for part in parts {
            self.lane.write(offset, part);
            offset += part.len();
        }
        self.lane.write(line * LINE + WORD, header);

        let lengths = (header.len() << 24 | payload_len) as u64;
        let word = u64::from(stamp_of(self.position)) << 32 | flags | lengths;
        let end = self.position + span as u64;
        self.publish(self.position..end, [line, line_of(end)], word);
        self.note_room();
        let call = self.notify();
        if !inline && payload_len < MAX_PAYLOAD {
            self.prepare_window(payload_len);
        }
        Ok(Pushed::Done(call))
    }

    /// Lets [`push_short`](Self::push_short) use the room that the consumer has returned, for a
    /// payload of this length.
    pub fn catch_up(&mut self, length: usize) -> Result<(), Corrupt> {
        match length > LINE_PAYLOAD {
            true => {
                _ = self.is_keeping_up((payload_start(SHORT_HEADER) + length).div_ceil(LINE))?
            }
            false => self.refresh()?,
        }
        self.note_room();
        Ok(())
    }

    fn note_room(&mut self) {
        self.lap_start = self.position - line_of(self.position) as u64;
        self.clear_until = self.lap_start.min(self.consumed) + LINES as u64 - 1;
        self.inline_until = self.clear_until.min(self.consumed + INLINE_LINES);
        self.short_word = short_word(self.position);
    }

    /// Whether the consumer is close enough behind for a record of so many lines. One that is only
    /// slower is waited for a moment, since a payload in the window would slow it further.
    fn is_keeping_up(&mut self, lines: usize) -> Result<bool, Corrupt> {
        let fits = |this: &Self| this.position + lines as u64 - this.consumed <= INLINE_LINES;
        for _ in 0..if self.is_spilling { 1 } else { PATIENCE } {
            if fits(self) {
                break;
            }
            std::hint::spin_loop();
            self.refresh()?;
        }
        self.is_spilling = !fits(self);
        Ok(!self.is_spilling)
    }

    /// Where the next payload starts in the window, and whether it fits there.
    fn place(&self, length: usize) -> (u64, bool) {
        let start = match (self.filled % WINDOW as u64) as usize + length > self.width {
            true => self.filled.next_multiple_of(WINDOW as u64),
            false => self.filled,
        };
        let end = start + length.next_multiple_of(LINE) as u64;
        (
            start,
            end - self.freed <= WINDOW as u64 || self.freed == self.filled,
        )
    }

    /// Takes the lines for another payload of this length from the other cores, if they are free.
    fn prepare_window(&self, length: usize) {
        let length = length.min(WINDOW_AHEAD);
        if let (start, true) = self.place(length) {
            self.lane
                .prepare_window((start % WINDOW as u64) as usize, length);
        }
    }

    /// Takes room in the window. Gives its offset in the lane and the flags for the record.
    fn reserve(
        &mut self,
        length: usize,
        mut widen: impl FnMut(usize) -> bool,
    ) -> Result<Option<(usize, u64)>, Corrupt> {
        if self.place(length) != (self.filled, true) {
            self.refresh()?;
            self.laps += 1;
            let is_behind = self.filled - self.freed > 2 * length as u64 || !self.place(length).1;
            if is_behind || self.laps > BUSY_LAPS {
                let mut widths = [WINDOW, MIDDLE_WINDOW].into_iter();
                let width = widths.find(|&width| width > self.width && widen(width - self.width));
                self.width = width.unwrap_or(self.width);
            }
        }
        let (start, true) = self.place(length) else {
            return Ok(None);
        };
        let flags = if start == self.filled { 0 } else { RESTART };
        self.filled = start + length.next_multiple_of(LINE) as u64;
        Ok(Some((
            WINDOW_START + (start % WINDOW as u64) as usize,
            IN_WINDOW | flags,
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

    /// The bytes that it was given leave to use.
    pub fn widening(&self) -> usize {
        self.width - NARROW_WINDOW
    }

    /// If the consumer has read the whole window, narrows it and gives its pages back.
    pub fn trim(&mut self) -> Result<bool, Corrupt> {
        self.refresh()?;
        let drained = self.freed == self.filled;
        if drained {
            self.lane.discard_window();
            (self.width, self.laps) = (NARROW_WINDOW, 0);
        }
        Ok(drained)
    }
}
