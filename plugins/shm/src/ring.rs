//! One direction of a connection: a ring of records, and a window for long payloads.
//!
//! A record starts on a line with the word that the consumer polls, followed by the header and any
//! short payload, so a small message is one line. The word is stamped with the ring's lap, so
//! nobody has to clear it. A record never wraps: it runs on into spare lines after the last.
//!
//! The peer can write anything here. Every value read is checked, and none is read twice.
#![forbid(unsafe_code)]

use crate::lane::{
    INLINE_MAX, LINE, LINES, Lane, MAX_HEADER, MAX_PAYLOAD, NARROW_WINDOW, WINDOW, WINDOW_START,
};
use crate::watch::{Call, Departure, Notifier, Watcher};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const WORD: usize = 8;
/// A header up to this length is copied in one move, which the host's loads then need not wait for.
pub const SHORT_HEADER: usize = MAX_HEADER / 4;
/// The payload that shares a line with such a header.
pub const LINE_PAYLOAD: usize = LINE - payload_start(SHORT_HEADER);
/// How far ahead the lines of a burst are fetched, so that their transfers between cores overlap.
const AHEAD: u64 = 2;
/// The consumer reports its position after this many lines.
const REPORT_EVERY: u64 = LINES as u64 / 4;
/// It also reports after this much of the window, and whenever it has read all of that.
const REPORT_BYTES: u64 = NARROW_WINDOW as u64 / 2;
/// In a record's word: its payload is at the start of the window, not after the one before.
const RESTART: u64 = 1 << 31;
/// What a report that frees room counts for, where a message counts 1.
const REPORT_ACTIVITY: u32 = 16;

// A producer with no room must always have a report still to come, though the last may be owed.
const _: () = assert!(
    REPORT_EVERY as usize + 2 * (payload_start(MAX_HEADER) + INLINE_MAX).div_ceil(LINE) <= LINES
);
const _: () = assert!(MAX_PAYLOAD <= NARROW_WINDOW && NARROW_WINDOW <= WINDOW);

/// The shared memory holds something that no correct peer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// What became of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    /// It is published, and the consumer may need a call.
    Done(Option<Call>),
    RingFull,
    WindowFull,
}

/// A record with a short header and its payload in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    line: usize,
    length: usize,
}

/// The front of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Front {
    Empty,
    /// It has been taken.
    Short(Record),
    /// [`Consumer::report`] comes first.
    ReportDue,
    /// Something for [`Consumer::pop`].
    Other,
}

#[inline(always)]
const fn payload_start(header_len: usize) -> usize {
    WORD + header_len.next_multiple_of(WORD)
}

#[inline(always)]
fn line_of(position: u64) -> usize {
    (position % LINES as u64) as usize
}

/// The stamp of the lap that `position` is in. Fresh memory looks like the lap before the first.
#[inline(always)]
fn stamp_of(position: u64) -> u32 {
    (position / LINES as u64 + 1) as u32
}

/// The word of a record at `position` with a short header and no payload.
fn short_word(position: u64) -> u64 {
    u64::from(stamp_of(position)) << 32 | (SHORT_HEADER as u64) << 24
}

#[inline(always)]
fn payload_len_of(word: u64) -> usize {
    (word & 0xff_ffff) as usize
}

/// How far a record of `length` bytes at `line` moves the position.
#[inline(always)]
fn span(line: usize, length: usize) -> usize {
    length.div_ceil(LINE).min(LINES - line)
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
        Ok(Pushed::Done(self.notify()))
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

/// A header and a payload.
type View<'a> = ([u8; SHORT_HEADER], &'a [u8]);

impl Record {
    #[inline(always)]
    fn view(self, lane: &Lane) -> View<'_> {
        let (start, mut header) = (self.line % LINES * LINE, [0; SHORT_HEADER]);
        lane.read(start + WORD, &mut header);
        (
            header,
            lane.bytes(start + payload_start(SHORT_HEADER), self.length),
        )
    }
}

/// How far the consumer has read.
struct Cursor {
    position: u64,
    /// The position at which the next report is due.
    report_at: u64,
    /// Good until then, as each lap starts with a report.
    short_word: u64,
}

impl Cursor {
    fn at(position: u64) -> Self {
        Self {
            position,
            report_at: (position + 1).next_multiple_of(REPORT_EVERY),
            short_word: short_word(position),
        }
    }

    /// The lines of a `lone` record are fetched together, where a run's would crowd each other out.
    #[inline(always)]
    fn take(&mut self, lane: &Lane, lone: bool) -> Front {
        let (position, line) = (self.position, line_of(self.position));
        if position >= self.report_at {
            return Front::ReportDue;
        }
        let word = lane.word(line).load(Acquire);
        let length = word.wrapping_sub(self.short_word);
        // By a branch, so that the next record's place need not wait for this one's line.
        if length <= LINE_PAYLOAD as u64 {
            self.position = position + 1;
        } else if (word >> 32) as u32 == stamp_of(position).wrapping_sub(1) {
            return Front::Empty;
        } else if length <= INLINE_MAX as u64 {
            let lines = span(line, payload_start(SHORT_HEADER) + length as usize);
            if lone {
                (1..lines).for_each(|later| lane.prepare_to_read((line + later) % LINES));
            }
            self.position = position + lines as u64;
        } else {
            return Front::Other;
        }
        let length = length as usize;
        Front::Short(Record { line, length })
    }
}

/// The end that reads.
pub struct Consumer {
    lane: Lane,
    cursor: Cursor,
    freed: u64,
    reported_freed: u64,
    notifier: Notifier,
    data: Watcher,
}

impl Consumer {
    pub fn new(lane: Lane, membarrier: bool) -> Self {
        Self {
            lane,
            cursor: Cursor::at(0),
            freed: 0,
            reported_freed: 0,
            notifier: Notifier::new(membarrier),
            data: Watcher::new(membarrier),
        }
    }

    /// The next record's word, unless it is still the last lap's.
    #[inline(always)]
    fn peek(&self) -> Option<u64> {
        let word = self.lane.word(line_of(self.cursor.position)).load(Acquire);
        ((word >> 32) as u32 != stamp_of(self.cursor.position).wrapping_sub(1)).then_some(word)
    }

    /// Whether [`pop`](Self::pop) would find nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// Takes the next record if it is short. It stays in place until the next report.
    #[inline(always)]
    pub fn take_short(&mut self) -> Front {
        let front = self.cursor.take(&self.lane, true);
        if let Front::Short(_) = front {
            self.data.note(self.lane.data_watch(), 1);
        }
        front
    }

    /// The header and payload of the record just taken, and of the short ones after it.
    #[inline(always)]
    pub fn run_from(&mut self, first: Record) -> (View<'_>, impl Iterator<Item = View<'_>>) {
        let (lane, cursor) = (&self.lane, &mut self.cursor);
        let rest = std::iter::from_fn(move || match cursor.take(lane, false) {
            Front::Short(record) => Some(record.view(lane)),
            _ => None,
        });
        (first.view(lane), rest)
    }

    /// Starts to fetch a line that a burst will soon reach.
    #[inline(always)]
    pub fn look_ahead(&self) {
        self.lane
            .prepare_to_read(line_of(self.cursor.position + AHEAD));
    }

    /// Shows the next header and payload to `deliver`. Gives its result, and the call that the
    /// producer needs if it waits for room.
    #[inline(always)]
    pub fn pop<R>(
        &mut self,
        deliver: impl FnOnce(&[u8], &[u8]) -> R,
    ) -> Result<Option<(R, Option<Call>)>, Corrupt> {
        let Some(word) = self.peek() else {
            return Ok(None);
        };
        let header_len = (word >> 24 & 0x7f) as usize;
        let payload_len = payload_len_of(word);
        if (word >> 32) as u32 != stamp_of(self.cursor.position)
            || !(1..=MAX_HEADER).contains(&header_len)
        {
            return Err(Corrupt);
        }
        let line = line_of(self.cursor.position);
        let start = payload_start(header_len);
        let inline = payload_len <= INLINE_MAX;
        let (offset, length) = if inline {
            (line * LINE + start, start + payload_len)
        } else {
            (self.locate(word, payload_len)?, start)
        };
        // The host decides by the header, so it gets a copy that the peer cannot change.
        let mut header = [0; MAX_HEADER];
        if header_len <= SHORT_HEADER {
            self.lane
                .read(line * LINE + WORD, &mut header[..SHORT_HEADER]);
        } else {
            self.lane
                .read(line * LINE + WORD, &mut header[..header_len]);
        }
        let result = deliver(&header[..header_len], self.lane.bytes(offset, payload_len));

        self.cursor.position += span(line, length) as u64;
        self.data.note(self.lane.data_watch(), 1);
        let unreported = self.freed - self.reported_freed;
        let due = self.cursor.position >= self.cursor.report_at
            || (unreported != 0 && (unreported >= REPORT_BYTES || !self.has_long()));
        Ok(Some((result, if due { self.report() } else { None })))
    }

    /// Whether the next record's payload is in the window.
    fn has_long(&self) -> bool {
        self.peek()
            .is_some_and(|word| payload_len_of(word) > INLINE_MAX)
    }

    /// The offset in the lane of the window's next payload.
    fn locate(&mut self, word: u64, length: usize) -> Result<usize, Corrupt> {
        if word & RESTART != 0 {
            self.freed = self.freed.next_multiple_of(WINDOW as u64);
        }
        let offset = (self.freed % WINDOW as u64) as usize;
        if length > MAX_PAYLOAD || offset + length > WINDOW {
            return Err(Corrupt);
        }
        self.freed += length.next_multiple_of(LINE) as u64;
        Ok(WINDOW_START + offset)
    }

    /// Returns the room of all that was read. Gives the call that the producer needs if it waits.
    #[inline(never)]
    pub fn report(&mut self) -> Option<Call> {
        (self.cursor, self.reported_freed) = (Cursor::at(self.cursor.position), self.freed);
        self.lane.consumed().store(self.cursor.position, Release);
        self.lane.freed().store(self.freed, Release);
        self.notifier.published(self.lane.room_watch())
    }

    /// Has [`take_short`](Self::take_short) take nothing more.
    pub fn halt(&mut self) {
        self.cursor.report_at = 0;
    }

    /// Grows with each message.
    pub fn position(&self) -> u64 {
        self.cursor.position
    }

    /// Whether [`await_data`](Self::await_data) would interrupt other CPUs.
    pub fn is_costly_to_leave(&self) -> bool {
        self.data.has_promised()
    }

    /// Asks for a call with the next message. Check [`is_empty`](Self::is_empty) after the departure.
    pub fn await_data(&mut self, call: Call, departure: &mut Departure) {
        self.data.leave(self.lane.data_watch(), call, departure);
    }

    /// Stops asking for a call.
    pub fn resume(&mut self) {
        self.data.resume(self.lane.data_watch());
    }
}
