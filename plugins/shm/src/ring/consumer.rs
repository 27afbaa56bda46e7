//! Reading records.

use super::*;
use crate::barrier::AtomicU64;
use crate::direction::{Direction, WINDOW_START};
use crate::watch::{Call, Departure, Notifier, Watcher};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A report is also due after this much of the window, and when the next record does not use it.
const REPORT_BYTES: usize = CHUNK / 2;

/// A record with a short header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    line: usize,
    length: usize,
    /// Where its payload starts in the window, if it is there.
    in_window: Option<usize>,
}

/// The front of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Front {
    Empty,
    /// For [`Consumer::run_from`].
    Short(Record),
    /// [`Consumer::report`] comes first.
    ReportDue,
    /// Something for [`Consumer::pop`].
    Other,
}

/// A header and a payload.
type View<'a> = ([u8; SHORT_HEADER], &'a [u8]);

/// How far the consumer has read.
struct Cursor {
    position: u64,
    /// The position at which the next report is due, and at which it is unless the window is used.
    report_at: u64,
    latest_report_at: u64,
    /// It may have just ended, and a report is then due.
    lap: Lap,
    /// Where the last payload in the window ended within its chunk.
    in_chunk: usize,
    /// The bytes of the window that have been read since the last report.
    unreported: usize,
}

impl Cursor {
    fn at(position: u64, lap: Lap, in_chunk: usize) -> Self {
        let report_at = (position + 1).next_multiple_of(REPORT_EVERY);
        Self {
            position,
            report_at,
            latest_report_at: report_at,
            in_chunk,
            unreported: 0,
            lap,
        }
    }

    /// The lap and the line of its position, even if a report is due.
    #[inline(always)]
    fn place(&self) -> (Lap, usize) {
        match self.lap.line(self.position) {
            line @ ..LINES => (self.lap, line),
            _ => (self.lap.next(), 0),
        }
    }

    #[inline(always)]
    fn front(&self, direction: &Direction) -> Front {
        let line = self.lap.line(self.position);
        // The test of the line is implied by the other, and spares several below.
        if self.position >= self.report_at || line >= LINES {
            unlikely();
            return Front::ReportDue;
        }
        let word = direction.word(line).load(Acquire);
        let length = word.wrapping_sub(self.lap.short_word);
        if length <= INLINE_MAX as u64 {
            Front::Short(Record {
                line,
                length: length as usize,
                in_window: None,
            })
        } else if self.lap.is_stale(word) {
            Front::Empty
        } else {
            unlikely();
            Front::Other
        }
    }

    /// The next record, if its payload is in the window and no report must come first.
    #[inline(never)]
    fn front_in_window(&self, direction: &Direction) -> Option<Record> {
        (self.position < self.latest_report_at && self.unreported < REPORT_BYTES).then_some(())?;
        let (lap, line) = self.place();
        let word = direction.word(line).load(Acquire);
        (word & !(RESTART | (IN_WINDOW - 1)) == lap.short_word | IN_WINDOW).then_some(())?;
        let (start, length) = self.locate(word).ok()?;
        Some(Record {
            line,
            length,
            in_window: Some(start),
        })
    }

    /// The start and the length of a record's payload in the window.
    #[inline(always)]
    fn locate(&self, word: u64) -> Result<(usize, usize), Corrupt> {
        let field = payload_len_of(word);
        let (chunk, length) = (field >> CHUNK_SHIFT, field % (1 << CHUNK_SHIFT));
        let offset = if word & RESTART == 0 {
            self.in_chunk
        } else {
            0
        };
        let fits = length > 0 && chunk < CHUNKS && offset + length <= CHUNK;
        fits.then_some((chunk * CHUNK + offset, length))
            .ok_or(Corrupt)
    }

    /// Counts a payload in the window as read, and gives its offset in the direction.
    #[inline(always)]
    fn free(&mut self, start: usize, length: usize) -> usize {
        self.in_chunk = start % CHUNK + length.next_multiple_of(LINE);
        self.unreported += length;
        WINDOW_START + start
    }

    /// The lines of a `lone` record are fetched together, where a run's would crowd each other out.
    #[inline(always)]
    fn take<'a>(&mut self, direction: &'a Direction, record: Record, lone: bool) -> View<'a> {
        let (line, start) = (record.line.min(LINES - 1), payload_start(SHORT_HEADER));
        let header = direction.read_pair(line * LINE + WORD);
        if let Some(in_window) = record.in_window {
            self.position += span(line, start) as u64;
            self.report_at = self.position;
            return (
                header,
                direction.bytes(self.free(in_window, record.length), record.length),
            );
        }
        let payload = direction.bytes(line * LINE + start, record.length);
        // By a branch, so that the next record's place need not wait for this one's line.
        if record.length <= LINE_PAYLOAD {
            self.position += 1;
        } else {
            unlikely();
            let lines = lines_for(record.length);
            self.position += lines.min(LINES - line) as u64;
            if lone {
                direction.prepare_to_read(line + 1, lines - 1);
            }
        }
        (header, payload)
    }
}

/// The end that reads.
pub struct Consumer {
    direction: Direction,
    cursor: Cursor,
    notifier: Notifier,
    data: Watcher,
}

impl Consumer {
    pub fn new(direction: Direction, membarrier: bool) -> Self {
        Self {
            direction,
            cursor: Cursor::at(0, Lap::FIRST, 0),
            notifier: Notifier::new(membarrier),
            data: Watcher::new(membarrier),
        }
    }

    /// The next record's word, unless it is still the last lap's.
    #[inline(always)]
    fn peek(&self) -> Option<u64> {
        let (lap, line) = self.cursor.place();
        let word = self.direction.word(line).load(Acquire);
        (!lap.is_stale(word)).then_some(word)
    }

    /// Whether [`pop`](Self::pop) would find nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// If the ring is empty, the word that the next record will change, and its value now.
    #[inline(always)]
    pub fn awaited(&self) -> Option<(&AtomicU64, u64)> {
        let (lap, line) = self.cursor.place();
        let word = self.direction.word(line);
        let value = word.load(Relaxed);
        lap.is_stale(value).then_some((word, value))
    }

    pub fn direction(&self) -> &Direction {
        &self.direction
    }

    /// What comes next.
    #[inline(always)]
    pub fn front(&self) -> Front {
        self.cursor.front(&self.direction)
    }

    /// Whether nothing has been published after the record at the front, or a report comes first.
    #[inline(always)]
    pub fn is_last(&self, record: Record) -> bool {
        let next = record.line + lines_for(record.length);
        next >= LINES
            || (self.direction.word(next).load(Relaxed) ^ self.cursor.lap.short_word) >> 32 != 0
    }

    /// The same as [`front`](Self::front), where a record whose payload is in the window counts as short too.
    #[inline(always)]
    pub fn front_of_any_length(&self) -> Front {
        match self.front() {
            Front::Other => {
                (self.cursor.front_in_window(&self.direction)).map_or(Front::Other, Front::Short)
            }
            front => front,
        }
    }

    /// Whether the producer has yet to hear of room in the window. A run leaves that to the next call.
    #[inline(always)]
    pub fn owes_room(&self) -> bool {
        self.cursor.unreported != 0
    }

    /// Takes the record at the [`front`](Self::front), and gives a way to take the short ones after
    /// it. They stay in place until the next report.
    #[inline(always)]
    pub fn run_from(&mut self, first: Record) -> (View<'_>, impl Iterator<Item = View<'_>>) {
        let (direction, cursor) = (&self.direction, &mut self.cursor);
        let first = cursor.take(direction, first, true);
        self.data.note(direction.data_watch(), 1);
        let rest = std::iter::from_fn(
            #[inline(always)]
            move || {
                // One `take` for both. A header that a call returned would pass through memory, in
                // pieces that the CPU cannot forward to the wider load that follows.
                let record = match cursor.front(direction) {
                    Front::Short(record) => record,
                    Front::Empty => return None,
                    _ => cursor.front_in_window(direction)?,
                };
                Some(cursor.take(direction, record, false))
            },
        );
        (first, rest)
    }

    /// Starts to fetch a line that a burst will soon reach.
    #[inline(always)]
    pub fn look_ahead(&self) {
        (self.direction).prepare_to_read((self.cursor.place().1 + AHEAD as usize) % LINES, 1);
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
        let (header_len, (lap, line)) = ((word >> 24 & 0x7f) as usize, self.cursor.place());
        self.cursor.lap = lap;
        if (word >> 32) as u32 != lap.stamp() || !(1..=MAX_HEADER).contains(&header_len) {
            return Err(Corrupt);
        }
        let start = payload_start(header_len);
        let (offset, payload_len, length) = match payload_len_of(word) {
            _ if word & IN_WINDOW != 0 => {
                let (in_window, length) = self.cursor.locate(word)?;
                (self.cursor.free(in_window, length), length, start)
            }
            length @ ..=INLINE_MAX => (line * LINE + start, length, start + length),
            _ => return Err(Corrupt),
        };
        self.direction
            .prepare_to_read(line + 1, span(line, length) - 1);
        // The host decides by the header, so it gets a copy that the peer cannot change.
        let mut header = [0; MAX_HEADER];
        if header_len <= SHORT_HEADER {
            self.direction
                .read(line * LINE + WORD, &mut header[..SHORT_HEADER]);
        } else {
            self.direction
                .read(line * LINE + WORD, &mut header[..header_len]);
        }
        let result = deliver(
            &header[..header_len],
            self.direction.bytes(offset, payload_len),
        );

        self.cursor.position += span(line, length) as u64;
        self.data.note(self.direction.data_watch(), 1);
        let unreported = self.cursor.unreported;
        let due = self.cursor.position >= self.cursor.report_at
            || (unreported != 0 && (unreported >= REPORT_BYTES || !self.has_long()));
        Ok(Some((result, if due { self.report() } else { None })))
    }

    /// Whether the next record's payload is in the window.
    fn has_long(&self) -> bool {
        self.peek().is_some_and(|word| word & IN_WINDOW != 0)
    }

    /// Returns the room of all that was read. Gives the call that the producer needs if it waits.
    #[inline(never)]
    pub fn report(&mut self) -> Option<Call> {
        self.cursor = Cursor::at(
            self.cursor.position,
            self.cursor.place().0,
            self.cursor.in_chunk,
        );
        self.direction
            .consumed()
            .store(self.cursor.position, Release);
        self.notifier.published(self.direction.room_watch())
    }

    /// Whether a report is due for the lines that were read, and not just for the window.
    #[inline(always)]
    pub fn has_had_turn(&self) -> bool {
        self.cursor.position >= self.cursor.latest_report_at
    }

    /// Has [`front`](Self::front) find nothing more.
    pub fn halt(&mut self) {
        (self.cursor.report_at, self.cursor.latest_report_at) = (0, 0);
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
        self.data
            .leave(self.direction.data_watch(), call, departure);
    }

    /// Stops asking for a call.
    pub fn resume(&mut self) {
        self.data.resume(self.direction.data_watch());
    }
}
