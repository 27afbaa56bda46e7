//! Sends that are taken but not complete.

use crate::{frame, tunnel::Pipe};
use polyrail_plugin_api::optional::Search;
use polyrail_plugin_api::{Call, Completion, Error, Events, Held, MAX_PARTS, Message, ensure_room};
use rustix::io::Result;
use std::{collections::TryReserveError, io::IoSlice};

/// Up to this size, copying a payload costs less than a slice of its own in the write.
const COPIED: usize = 1024;
/// A batch leaves once it has this many bytes, or copies, or slices.
pub const BATCH_BYTES: usize = 256 << 10;
const BATCH_COPIES: usize = 32 << 10;
const BATCH_SLICES: usize = 192;
/// A head, a payload's parts, and the copies that may follow.
const SLICES_PER_MESSAGE: usize = MAX_PARTS + 2;

/// Writes one message without keeping it. Gives the bytes written.
#[inline]
pub fn write_one(pipe: Pipe<'_>, message: &Message<'_>, scratch: &mut Vec<u8>) -> Result<usize> {
    scratch.clear();
    frame::write_head(message, scratch);
    if message.payload_len() <= COPIED {
        copy_payload(message, scratch);
        pipe.write(scratch)
    } else {
        let mut slices = [IoSlice::new(&[]); MAX_PARTS + 1];
        let parts = [&scratch[..]].into_iter().chain(message.parts());
        write_parts(pipe, &mut slices, parts, 0)
    }
}

#[inline]
fn copy_payload(message: &Message<'_>, target: &mut Vec<u8>) {
    for part in message.parts() {
        target.extend_from_slice(part);
    }
}

/// Writes `parts`, but for their first `skip` bytes, in one call.
fn write_parts<'a>(
    pipe: Pipe<'_>,
    slices: &mut [IoSlice<'a>],
    parts: impl Iterator<Item = &'a [u8]>,
    skip: usize,
) -> Result<usize> {
    let pairs = slices.iter_mut().zip(parts);
    let count = pairs.fold(0, |count, (slice, part)| {
        *slice = IoSlice::new(part);
        count + 1
    });
    let mut slices = &mut slices[..count];
    IoSlice::advance_slices(&mut slices, skip);
    pipe.write_all_of(slices)
}

/// One batch of messages. It takes no more once a write of it has fallen short.
#[derive(Default)]
pub struct Outbox {
    /// The heads and the small payloads.
    copies: Vec<u8>,
    /// Each large payload, after the offset in `copies` where it belongs.
    held: Vec<(usize, Held)>,
    /// Where each message ends in the batch, and its completion unless that is in `held`.
    messages: Vec<(usize, Option<Completion>)>,
    slices: usize,
    length: usize,
    written: usize,
    /// Sends that the kernel has, until there is a chance to say so.
    finished: Vec<Completion>,
}

impl Outbox {
    /// Allocates all that one more message will need, until it has been reported.
    #[inline]
    pub fn make_room(&mut self) -> std::result::Result<(), TryReserveError> {
        self.copies.try_reserve(frame::MAX_HEAD + COPIED)?;
        self.held.try_reserve(1)?;
        self.messages.try_reserve(1)?;
        self.finished.try_reserve(self.messages.len() + 1)
    }

    /// Whether the next progress call has nothing here to write or report.
    pub fn is_idle(&self) -> bool {
        self.is_empty() && self.finished.is_empty()
    }

    /// Adds a message, of which `written` bytes have left if it is the first.
    #[inline]
    pub fn push(&mut self, message: Message<'_>, written: usize) {
        let start = self.copies.len();
        frame::write_head(&message, &mut self.copies);
        self.length += self.copies.len() - start + message.payload_len();
        self.written += written;
        let completion = if message.payload_len() <= COPIED {
            copy_payload(&message, &mut self.copies);
            Some(message.defer())
        } else {
            self.slices += 1 + message.parts().count();
            self.held.push((self.copies.len(), message.hold()));
            None
        };
        self.messages.push((self.length, completion));
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.length >= BATCH_BYTES
            || self.copies.len() >= BATCH_COPIES
            || self.slices >= BATCH_SLICES
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Whether the batch is one message, of at most so many bytes.
    pub fn is_lone(&self, longest: usize) -> bool {
        self.messages.len() == 1 && self.length <= frame::MAX_HEAD + longest
    }

    pub fn unwritten(&self) -> usize {
        self.length - self.written
    }

    pub fn recall(&mut self, search: &mut Search<'_>) {
        for (_, held) in &mut self.held {
            search.held(held);
        }
        let copied = self.messages.iter().filter_map(|(_, it)| it.as_ref());
        for completion in copied.chain(&self.finished) {
            search.deferred(completion);
        }
    }

    /// Writes once, and says whether the whole batch has left.
    pub fn write(&mut self, pipe: Pipe<'_>, call: Call<'_>) -> Result<bool> {
        self.written += if self.held.is_empty() {
            pipe.write(&self.copies[self.written..])?
        } else {
            let mut start = 0;
            let parts = self.held.iter().flat_map(|(end, held)| {
                let copies = &self.copies[std::mem::replace(&mut start, *end)..*end];
                [copies].into_iter().chain(held.parts(call))
            });
            let last = &self.copies[self.held.last().map_or(0, |(end, _)| *end)..];
            let mut slices = [IoSlice::new(&[]); BATCH_SLICES + SLICES_PER_MESSAGE];
            write_parts(pipe, &mut slices, parts.chain([last]), self.written)?
        };
        if self.written < self.length {
            return Ok(false);
        }
        self.clear();
        Ok(true)
    }

    /// Empties the batch into `finished`.
    fn clear(&mut self) {
        let mut held = self.held.drain(..).map(|(_, held)| held.into());
        for (_, completion) in self.messages.drain(..) {
            self.finished.extend(completion.or_else(|| held.next()));
        }
        self.copies.clear();
        (self.slices, self.length, self.written) = (0, 0, 0);
    }

    /// Completes the sends that the kernel has.
    pub fn report(&mut self, events: &mut Events<'_>) {
        for completion in self.finished.drain(..) {
            events.complete(completion);
        }
    }

    /// Hands back everything.
    pub fn abandon(&mut self, error: &Error, events: &mut Events<'_>) {
        let unsent = (self.messages.iter())
            .filter(|(end, _)| *end > self.written)
            .count();
        self.clear();
        let sent = self.finished.len() - unsent;
        for (index, completion) in self.finished.drain(..).enumerate() {
            match index < sent {
                true => events.complete(completion),
                false => events.fail(completion, error),
            }
        }
    }
}

/// The buffers that connections borrow while they send, so that an idle one holds none.
#[derive(Default)]
pub struct Spares {
    pub scratch: Vec<u8>,
    #[allow(clippy::vec_box, reason = "a connection holds one by pointer")]
    outboxes: Vec<Box<Outbox>>,
    /// How many have lain unused since the last trim.
    unused: usize,
}

impl Spares {
    pub fn take(&mut self) -> std::result::Result<Box<Outbox>, Error> {
        let outbox = self.outboxes.pop();
        self.unused = self.unused.min(self.outboxes.len());
        outbox.map_or_else(|| ensure_room(0).map(|()| Box::default()), Ok)
    }

    pub fn give(&mut self, outbox: Box<Outbox>) {
        if self.outboxes.try_reserve(1).is_ok() {
            self.outboxes.push(outbox);
        }
    }

    /// Frees what a past burst left, but for a few.
    pub fn trim(&mut self) {
        const KEPT: usize = 4;
        self.outboxes.drain(..self.unused.saturating_sub(KEPT));
        self.unused = self.outboxes.len();
    }
}
