//! Sending: the buffers and the completion queue that all send queues share.

use super::link::{CREDITS, Frame, Link, Owner, Phase};
use super::request::{Bytes, Kind, Request};
use super::{BUFFER, FIRST_SENDS};
use crate::options::Options;
use crate::verbs::{Buffers, Channel, CompletionQueue, Operation, Remote, RemoteOp, Work, piece};
use polyrail_plugin_api::{Error, Events, Message, Result, Sent, copy};
use std::sync::Arc;

/// The most of the host's work requests on all connections. Each may end in an error completion.
const BUDGET: usize = 4096;
/// The depth of the completion queue. The rest of it is for credits, markers and goodbyes.
const COMPLETIONS: usize = 2 * BUDGET - 1;
/// Places in each send queue that are kept for those, and the goodbye's share of them.
const KEPT: usize = 5;
const GOODBYE: usize = 2;
/// A link may hold this part of the buffers that are left, so that a few peers that take nothing
/// never hold them all.
const SHARE: usize = 8;

pub struct Outbox {
    pub completions: CompletionQueue,
    buffers: Buffers,
    free: Vec<u32>,
    /// Copies of the bytes that went inline, which need no registration.
    slots: Vec<u8>,
    slot_size: usize,
    free_slots: Vec<u32>,
    /// The depth of each send queue. One request in a quarter of it asks for a completion.
    pub depth: usize,
    /// How many links have a signalled work request unfinished.
    pub awaited: usize,
    outstanding: usize,
    /// A link has requests that found no room in the completion queue.
    pub has_backlog: bool,
}

impl Outbox {
    pub fn new(channel: &Arc<Channel>, options: &Options, depth: usize) -> Result<Self> {
        let count = FIRST_SENDS..=options.receive_buffers;
        Ok(Self {
            completions: CompletionQueue::new(channel, COMPLETIONS)?,
            buffers: Buffers::new(&channel.domain, count, BUFFER)?,
            free: (0..FIRST_SENDS as u32).rev().collect(),
            slots: Vec::new(),
            slot_size: (options.inline as usize).next_multiple_of(64).max(64),
            free_slots: Vec::new(),
            depth,
            awaited: 0,
            outstanding: 0,
            has_backlog: false,
        })
    }

    pub fn pinned_bytes(&self) -> usize {
        self.buffers.pinned_bytes()
    }

    /// Whether `link` can take a work request of the host's now.
    #[inline]
    pub fn admits(&self, link: &Link) -> Result<bool> {
        match &link.phase {
            Phase::Up => Ok(link.queue.len() + KEPT < self.depth && self.outstanding < BUDGET),
            Phase::Broken(error) => Err(error.clone()),
            Phase::Joining | Phase::Mending => Ok(false),
        }
    }

    /// A registered buffer, unless `link` has its share.
    #[inline]
    pub fn take_buffer(&mut self, link: &mut Link, length: usize) -> Result<Option<Bytes>> {
        let spare = self.free.len() + self.buffers.most() - self.buffers.count();
        if link.buffers <= spare / SHARE {
            if self.free.is_empty() {
                self.free.extend(self.buffers.grow().rev());
            }
            if let Some(index) = self.free.pop() {
                link.buffers += 1;
                return Ok(Some(Bytes::Buffer(index, length as u32)));
            }
        }
        self.ask(link).map(|()| None)
    }

    /// Keeps the `length` bytes that `write` gives until their request has finished.
    #[inline(always)]
    pub fn keep(
        &mut self,
        link: &mut Link,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<Option<Bytes>> {
        let bytes = match length <= link.inline {
            true => Some(Bytes::Inline(self.take_slot(), length as u32)),
            false => self.take_buffer(link, length)?,
        };
        Ok(bytes.inspect(|&bytes| write(self.own(bytes))))
    }

    #[inline]
    fn take_slot(&mut self) -> u32 {
        self.free_slots.pop().unwrap_or_else(|| {
            let index = self.slots.len() / self.slot_size;
            self.slots.resize((index + 1) * self.slot_size, 0);
            index as u32
        })
    }

    /// Bytes that are in the outbox's own memory.
    #[inline(always)]
    fn own(&mut self, bytes: Bytes) -> &mut [u8] {
        match bytes {
            Bytes::Inline(index, length) => {
                &mut self.slots[index as usize * self.slot_size..][..length as usize]
            }
            Bytes::Buffer(index, length) => &mut self.buffers.bytes(index)[..length as usize],
            Bytes::None | Bytes::Lent(_) => &mut [],
        }
    }

    /// Takes the first bytes, which the peer has, out of a write.
    pub fn shorten(&mut self, request: &mut Request, by: u32) {
        let Kind::Access(RemoteOp::Write, remote) = &mut request.kind else {
            return;
        };
        remote.address += u64::from(by);
        request.landed += by;
        let whole = request.bytes;
        match &mut request.bytes {
            Bytes::None => {}
            Bytes::Lent(piece) => {
                (piece.addr, piece.length) = (piece.addr + u64::from(by), piece.length - by);
            }
            Bytes::Inline(_, length) | Bytes::Buffer(_, length) => {
                self.own(whole).copy_within(by as usize.., 0);
                *length -= by;
            }
        }
    }

    #[inline(always)]
    pub fn send(&mut self, link: &mut Link, message: Message<'_>) -> Result<Sent> {
        let is_held = !self.admits(link)?;
        if (is_held && !(link.may_hold && link.sent == 0)) || link.credits == 0 {
            return Ok(Sent::WouldBlock);
        }
        let split = message.header().len();
        let write = |bytes: &mut [u8]| {
            let (start, rest) = bytes.split_at_mut(split);
            start.copy_from_slice(message.header());
            message.copy_payload(rest);
        };
        let Some(bytes) = self.keep(link, split + message.payload_len(), write)? else {
            return Ok(Sent::WouldBlock);
        };
        (link.credits, link.sent) = (link.credits - 1, link.sent + 1);
        let completion = is_held.then(|| message.defer());
        self.submit(
            link,
            Request::new(Kind::Message(split as u8), bytes, completion),
        )
    }

    /// Posts a request, or leaves it queued until the link is up. `link` must have room.
    #[inline(always)]
    pub fn submit(&mut self, link: &mut Link, request: Request) -> Result<Sent> {
        link.queue.push_back(request);
        self.pump(link).map(|()| Sent::Taken)
    }

    /// Posts the requests that wait, as far as the completion queue could hold their failures.
    #[inline(always)]
    pub fn pump(&mut self, link: &mut Link) -> Result<()> {
        while link.is_up() && link.under_way() < link.queue.len() {
            if self.outstanding >= COMPLETIONS {
                self.has_backlog = true;
                break;
            }
            self.post_next(link)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn post_next(&mut self, link: &mut Link) -> Result<()> {
        let request = &link.queue[link.under_way()];
        let (kind, bytes, serial) = (request.kind, request.bytes, link.posted + 1);
        // Quiet links sit on their unsignalled requests, so what is scarce must come back soon.
        let is_scarce = self.outstanding >= BUDGET / 4 * 3
            || (matches!(bytes, Bytes::Buffer(..))
                && self.buffers.count() - self.free.len() > self.buffers.most() / SHARE);
        let signalled = request.completion.is_some()
            || matches!(kind, Kind::Marker | Kind::Goodbye)
            || kind.is_read()
            || is_scarce
            || serial - link.signalled >= self.depth as u64 / 4;
        let mut frame = |split, last| {
            let credits = std::mem::take(&mut link.owed);
            let immediate = Frame {
                split,
                last,
                credits,
            }
            .pack();
            Operation::Send { immediate }
        };
        let operation = match kind {
            Kind::Message(split) => frame(split, false),
            Kind::Credits => frame(0, false),
            Kind::Goodbye => frame(0, true),
            Kind::Marker => Operation::Access(RemoteOp::Write, Remote::default()),
            Kind::Access(op, remote) => Operation::Access(op, remote),
        };
        let piece = match bytes {
            Bytes::None => None,
            Bytes::Inline(..) => Some(piece(self.own(bytes))),
            Bytes::Buffer(index, length) => Some(self.buffers.piece(index, length as usize)),
            Bytes::Lent(piece) => Some(piece),
        };
        let work = Work {
            operation,
            pieces: piece.as_slice(),
            inline: matches!(bytes, Bytes::Inline(..)),
        };
        let pair = link.pair.as_ref().ok_or_else(Error::cancelled)?;
        // SAFETY: a request keeps its bytes until it has finished or its queue pair is halted. The
        // link's queue is no longer than the send queue.
        unsafe { pair.post(serial, work, signalled) }
            .map_err(|error| Error::failed(format!("cannot post a work request: {error}")))?;
        link.posted = serial;
        if signalled {
            self.awaited += usize::from(!link.is_awaited());
            link.signalled = serial;
        }
        self.outstanding += 1;
        Ok(())
    }

    /// Posts a request that has no bytes, if the link is in use and has room besides the goodbye's.
    fn submit_empty(&mut self, link: &mut Link, kind: Kind) -> Result<()> {
        if link.is_up() && link.owner != Owner::Gone && link.queue.len() + GOODBYE < self.depth {
            return (self.submit(link, Request::new(kind, Bytes::None, None))).map(drop);
        }
        Ok(())
    }

    /// Gives credits back by themselves, if too many have found no message to ride on.
    #[inline]
    pub fn repay(&mut self, link: &mut Link) -> Result<()> {
        if link.owed < CREDITS / 4 * 3 || link.under_way() < link.queue.len() {
            return Ok(());
        }
        self.submit_empty(link, Kind::Credits)
    }

    /// Has the peer's device confirm the requests so far, unless a completion is on its way.
    pub fn ask(&mut self, link: &mut Link) -> Result<()> {
        match link.queue.is_empty() {
            true => Ok(()),
            false => self.probe(link),
        }
    }

    /// The same with no request to confirm, which tells whether the peer's process lives.
    pub fn probe(&mut self, link: &mut Link) -> Result<()> {
        match link.is_awaited() || link.under_way() < link.queue.len() {
            true => Ok(()),
            false => self.submit_empty(link, Kind::Marker),
        }
    }

    /// Queues the last frame. Its credits tell the peer which of its messages the host took.
    pub fn say_goodbye(&mut self, link: &mut Link) -> Result<()> {
        // Unlike the frame, the marker needs no buffer of the peer's.
        let marker = (!link.is_all_delivered() || link.has_accesses()).then_some(Kind::Marker);
        for kind in marker.into_iter().chain([Kind::Goodbye]) {
            link.queue.push_back(Request::new(kind, Bytes::None, None));
        }
        self.pump(link)
    }

    /// Counts the work requests up to `serial` as no longer the device's.
    #[inline]
    pub fn recover(&mut self, link: &mut Link, serial: u64) {
        self.outstanding -= (serial - link.finished) as usize;
        self.awaited -= usize::from(link.is_awaited() && link.signalled <= serial);
        link.finished = serial;
    }

    /// The work requests up to `serial` have succeeded.
    #[inline]
    pub fn settle(&mut self, link: &mut Link, serial: u64, events: &mut Events<'_>) {
        for _ in link.finished..serial {
            if let Some(request) = link.queue.pop_front() {
                link.packet = link
                    .packet
                    .wrapping_add(request.packets(link.far.mtu_shift));
                self.succeed(link, request, events);
            }
        }
        link.failures = 0;
        self.recover(link, serial);
    }

    #[inline]
    pub fn succeed(&mut self, link: &mut Link, request: Request, events: &mut Events<'_>) {
        link.confirmed += u64::from(request.kind.is_message());
        if let Some(completion) = request.completion {
            let bytes = self.own(request.bytes);
            if let Some(target) = request.target {
                // SAFETY: the host lends that many bytes there until the completion is handed back.
                unsafe { copy::raw(bytes.as_ptr(), target as *mut u8, bytes.len()) };
            }
            let word = bytes.first_chunk().filter(|_| request.kind.is_atomic());
            events.complete_with(completion, word.map_or(0, |&it| u64::from_ne_bytes(it)));
        }
        self.release(link, request.bytes);
    }

    /// Ends every request of a link whose queue pair is halted.
    pub fn fail_all(&mut self, link: &mut Link, error: &Error, events: &mut Events<'_>) {
        self.recover(link, link.posted);
        for request in std::mem::take(&mut link.queue) {
            self.fail(link, request, error, events);
        }
    }

    pub fn fail(
        &mut self,
        link: &mut Link,
        request: Request,
        error: &Error,
        events: &mut Events<'_>,
    ) {
        if let Some(completion) = request.completion {
            events.fail(completion, error);
        }
        self.release(link, request.bytes);
    }

    #[inline]
    pub fn release(&mut self, link: &mut Link, bytes: Bytes) {
        match bytes {
            Bytes::Inline(index, _) => self.free_slots.push(index),
            Bytes::Buffer(index, _) => {
                link.buffers -= 1;
                self.free.push(index);
            }
            Bytes::None | Bytes::Lent(_) => {}
        }
    }
}
