//! Reading records.

use super::*;
use crate::lane::{Lane, WINDOW_START};
use crate::watch::{Call, Departure, Notifier, Watcher};
use std::sync::atomic::Ordering::{Acquire, Release};

/// A report is also due after this much of the window, and when the next record does not use it.
const REPORT_BYTES: u64 = NARROW_WINDOW as u64 / 2;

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

/// A header and a payload.
type View<'a> = ([u8; SHORT_HEADER], &'a [u8]);

impl Record {
    #[inline(always)]
    fn view(self, lane: &Lane) -> View<'_> {
        let (start, mut header) = (self.line.min(LINES - 1) * LINE, [0; SHORT_HEADER]);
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
    /// These are good until then, as each lap starts with a report.
    short_word: u64,
    lap_start: u64,
}

impl Cursor {
    fn at(position: u64) -> Self {
        Self {
            position,
            report_at: (position + 1).next_multiple_of(REPORT_EVERY),
            short_word: short_word(position),
            lap_start: position - line_of(position) as u64,
        }
    }

    /// The lines of a `lone` record are fetched together, where a run's would crowd each other out.
    #[inline(always)]
    fn take(&mut self, lane: &Lane, lone: bool) -> Front {
        let (position, line) = (self.position, (self.position - self.lap_start) as usize);
        // The test of the line is implied by the other, and spares several below.
        if position >= self.report_at || line >= LINES {
            return Front::ReportDue;
        }
        let word = lane.word(line).load(Acquire);
        let length = word.wrapping_sub(self.short_word);
        // By a branch, so that the next record's place need not wait for this one's line.
        if length <= LINE_PAYLOAD as u64 {
            self.position = position + 1;
        } else if (word >> 32) as u32 == ((self.short_word >> 32) as u32).wrapping_sub(1) {
            return Front::Empty;
        } else if length <= INLINE_MAX as u64 {
            let lines = span(line, payload_start(SHORT_HEADER) + length as usize);
            if lone {
                (1..lines).for_each(|later| lane.prepare_to_read(line + later));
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
        let (offset, length) = match payload_len {
            _ if word & IN_WINDOW != 0 => (self.locate(word, payload_len)?, start),
            ..=INLINE_MAX => (line * LINE + start, start + payload_len),
            _ => return Err(Corrupt),
        };
        (1..span(line, length)).for_each(|later| self.lane.prepare_to_read(line + later));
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
        self.peek().is_some_and(|word| word & IN_WINDOW != 0)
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
