//! Writing records.

use super::stores::Stores;
use super::window::{Place, Window};
use super::*;
use crate::direction::{Direction, INLINE_LINES, PATIENCE, WINDOW_START};
use crate::watch::{Call, Departure, Notifier, Watcher};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The most of the window that is fetched for the next payload.
const WINDOW_AHEAD: usize = 4 << 10;
/// A new chunk costs more than a payload in the window does, so it is worth a longer wait.
const CHUNK_PATIENCE: usize = 4 * PATIENCE;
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
    direction: Direction,
    /// Lines written, and the consumer's last report of those read.
    position: u64,
    consumed: u64,
    window: Window,
    stores: Stores,
    /// The consumer was waited for in vain, and has not caught up since: in the ring, and in the window.
    is_spilling: bool,
    is_overflowing: bool,
    /// The last wait saw no report, nor has one shown the consumer at work since. So it is elsewhere.
    is_unattended: bool,
    notifier: Notifier,
    room: Watcher,
    awaiting_room: bool,
    /// For each line, whether it starts with payload, which could pass for a record's word.
    has_payload: [bool; LINES],
    /// Up to this position there is room in the lap.
    clear_until: u64,
    /// The same for a record of several lines.
    inline_until: u64,
    lap: Lap,
}

impl Producer {
    pub fn new(direction: Direction, membarrier: bool) -> Self {
        Self {
            direction,
            position: 0,
            consumed: 0,
            window: Window::default(),
            stores: Stores::default(),
            is_spilling: false,
            is_overflowing: false,
            is_unattended: false,
            notifier: Notifier::new(membarrier),
            room: Watcher::new(membarrier),
            awaiting_room: false,
            has_payload: [false; LINES],
            clear_until: 0,
            inline_until: 0,
            lap: Lap::FIRST,
        }
    }

    /// Publishes a message whose payload travels in the ring, unless it needs [`push`](Self::push).
    /// Then [`notify`](Self::notify), unless it [`is_watched`](Self::is_watched).
    #[inline(always)]
    pub fn push_short(&mut self, header: [u8; SHORT_HEADER], payload: &[u8]) -> bool {
        // The first two see a constant, which spares them loops and calls.
        match payload.len() {
            ..=LINE_PAYLOAD => self.push_lines(1, header, payload),
            length if length <= PAIR_PAYLOAD => self.push_lines(2, header, payload),
            length if length <= INLINE_MAX => self.push_lines(lines_for(length), header, payload),
            _ => false,
        }
    }

    #[inline(always)]
    fn push_lines(&mut self, lines: usize, header: [u8; SHORT_HEADER], payload: &[u8]) -> bool {
        let (position, line) = (self.position, self.lap.line(self.position));
        let until = match lines {
            1 => self.clear_until,
            _ => self.inline_until,
        };
        // The test of the line is implied by the other, and spares several below.
        if position + lines as u64 > until || line >= LINES - lines {
            unlikely();
            return false;
        }
        // As many lines as it takes, for a like message a little later.
        let next = line + lines + AHEAD as usize;
        let ahead = match lines {
            1 | 2 => lines,
            _ => lines.min(LINES.saturating_sub(next)),
        };
        self.direction.prepare_to_write(next, ahead);
        let word = self.lap.short_word | payload.len() as u64;
        // The first line comes last, or the consumer that polls it would take it back in between.
        let (first, rest) = payload.split_at(if lines > 1 {
            LINE_PAYLOAD
        } else {
            payload.len()
        });
        if lines > 1 {
            self.direction.write((line + 1) * LINE, rest);
        }
        self.publish(line, lines, word, [&header, first]);
        true
    }

    /// Whether the consumer is sure to see what has been published.
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.notifier.is_watched(self.direction.data_watch())
    }

    /// Gives the call that the consumer needs for what has been published.
    #[inline(always)]
    pub fn notify(&mut self) -> Option<Call> {
        self.notifier.published(self.direction.data_watch())
    }

    /// Completes the record that takes so many lines from `first`, with its header and any payload
    /// that is not yet in place.
    #[inline(always)]
    fn publish(&mut self, first: usize, lines: usize, word: u64, [header, payload]: [&[u8]; 2]) {
        self.position += lines as u64;
        let mut next = first + lines;
        if next == LINES {
            (next, self.lap) = (0, self.lap.next());
        }
        if self.has_payload[next] {
            unlikely();
            self.has_payload[next] = false;
            let empty = u64::from(self.lap.stamp().wrapping_sub(1)) << 32;
            self.direction.word(next).store(empty, Relaxed);
        }
        let parts = [(WORD, header), (payload_start(header.len()), payload)];
        self.direction.write_line(first, parts).store(word, Release);
        self.has_payload[first + 1..first + lines].fill(true);
    }

    /// Publishes a message whose `parts` add up to `payload_len`, within the direction's limits. It asks
    /// `widen` for leave to use so many more bytes of the window.
    #[inline(always)]
    pub fn push<'a>(
        &mut self,
        header: &[u8],
        payload_len: usize,
        parts: impl Iterator<Item = &'a [u8]>,
        widen: impl FnOnce(usize) -> bool,
    ) -> Result<Pushed, Corrupt> {
        let line = self.lap.line(self.position);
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
        let end = self.position + span as u64;
        let flags = if inline {
            let mut offset = line * LINE + start;
            for part in parts {
                self.direction.write(offset, part);
                offset += part.len();
            }
            0
        } else {
            if !self.window.has_room(payload_len) && !self.change_chunk(widen)? {
                return Ok(Pushed::Full);
            }
            let place = self.window.take(payload_len, end).ok_or(Corrupt)?;
            let (mut offset, warm) = (WINDOW_START + offset_of(place), self.window.is_warm());
            for part in parts {
                self.stores.write(&mut self.direction, offset, part, warm);
                offset += part.len();
            }
            let restart = if place.offset == 0 { RESTART } else { 0 };
            IN_WINDOW | restart | (place.chunk as u64) << CHUNK_SHIFT
        };
        let lengths = (header.len() << 24 | payload_len) as u64;
        let word = u64::from(self.lap.stamp()) << 32 | flags | lengths;
        self.publish(line, span, word, [header, &[]]);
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
            true => _ = self.is_keeping_up(lines_for(length))?,
            false => self.refresh()?,
        }
        self.note_room();
        Ok(())
    }

    /// Has [`push_short`](Self::push_short) take nothing, until any other way to send is used.
    pub fn halt(&mut self) {
        (self.clear_until, self.inline_until) = (0, 0);
    }

    fn note_room(&mut self) {
        self.clear_until = self.lap.start.min(self.consumed) + LINES as u64 - 1;
        self.inline_until = self.clear_until.min(self.consumed + INLINE_LINES);
    }

    /// Whether the consumer is close enough behind for a record of so many lines. One that is only
    /// slower is waited for a moment, since a payload in the window would slow it further.
    fn is_keeping_up(&mut self, lines: usize) -> Result<bool, Corrupt> {
        let fits = |this: &Self| this.position + lines as u64 - this.consumed <= INLINE_LINES;
        self.is_spilling = !self.wait_for(fits, if self.is_spilling { 1 } else { PATIENCE })?;
        Ok(!self.is_spilling)
    }

    /// Reads up to so many reports until something `holds`, and says whether it does.
    #[inline(always)]
    fn wait_for(&mut self, holds: impl Fn(&Self) -> bool, looks: usize) -> Result<bool, Corrupt> {
        let (looks, before) = (if self.is_unattended { 1 } else { looks }, self.consumed);
        for look in 0..looks {
            if holds(self) {
                return Ok(true);
            }
            if look > 0 {
                std::hint::spin_loop();
            }
            self.refresh()?;
        }
        self.is_unattended |= looks > 1 && self.consumed == before;
        Ok(holds(self))
    }

    /// Takes the lines for another payload of this length from the other cores, if they are free.
    fn prepare_window(&self, length: usize) {
        if self.stores.are_ordinary(length)
            && let Some(place) = self.window.next_place(length, self.consumed)
        {
            (self.direction).prepare_window(offset_of(place), length.min(WINDOW_AHEAD));
        }
    }

    /// Goes on to an empty chunk of the window, and says whether there was one.
    #[inline(never)]
    fn change_chunk(&mut self, widen: impl FnOnce(usize) -> bool) -> Result<bool, Corrupt> {
        let has_earned = self.window.has_earned_more();
        let looks = match has_earned || self.is_overflowing {
            true => 1,
            false => CHUNK_PATIENCE,
        };
        let is_free = |this: &Self| this.window.oldest_if_free(this.consumed).is_some();
        let is_free = self.wait_for(is_free, looks)?;
        self.is_overflowing = !is_free && (self.is_overflowing || !has_earned);
        let has_grown = (has_earned || !is_free) && self.window.grow(widen);
        Ok(has_grown || self.window.reuse(self.consumed))
    }

    /// Reads the consumer's latest report.
    #[inline(never)]
    pub fn refresh(&mut self) -> Result<(), Corrupt> {
        let consumed = self.direction.consumed().load(Acquire);
        if !(self.consumed..=self.position).contains(&consumed) {
            return Err(Corrupt);
        }
        if consumed != self.consumed && !self.awaiting_room {
            self.room.note(self.direction.room_watch(), REPORT_ACTIVITY);
        }
        // One that has read everything may have done so at any time, and gone again.
        self.is_unattended &= consumed == self.consumed || self.position - consumed <= REPORT_EVERY;
        self.consumed = consumed;
        Ok(())
    }

    /// Grows whenever [`refresh`](Self::refresh) finds more room.
    pub fn returned(&self) -> u64 {
        self.consumed
    }

    /// Asks for a call when room is returned. [`refresh`](Self::refresh) after the departure.
    pub fn await_room(&mut self, call: Call, departure: &mut Departure) {
        self.awaiting_room = true;
        self.room
            .leave(self.direction.room_watch(), call, departure);
    }

    /// Stops asking for a call.
    pub fn resume(&mut self) {
        if std::mem::take(&mut self.awaiting_room) {
            self.room.resume(self.direction.room_watch());
        }
    }

    /// Grows with each message that uses the window, and is 0 while that has no pages.
    #[inline(always)]
    pub fn filled(&self) -> u64 {
        self.window.needed_until()
    }

    /// The bytes that it was given leave to use.
    pub fn widening(&self) -> usize {
        self.window.paid()
    }

    /// If the consumer has read the whole window, narrows it and gives its pages back.
    pub fn trim(&mut self) -> Result<bool, Corrupt> {
        self.refresh()?;
        let drained = self.window.needed_until() <= self.consumed;
        if drained {
            self.direction.discard_window();
            self.window = Window::default();
        }
        Ok(drained)
    }
}

#[inline(always)]
fn offset_of(place: Place) -> usize {
    place.chunk * CHUNK + place.offset
}
