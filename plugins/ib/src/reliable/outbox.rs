//! Sending: the buffers and the completion queue that all send queues share.

use super::BUFFER;
use super::link::{CREDITS, Frame, Link, Loan, Phase};
use crate::verbs::{Buffers, Channel, CompletionQueue, Operation, Remote, Work, piece};
use ibverbs_sys::ibv_sge;
use polyrail_plugin_api::{Completion, Error, Events, MAX_PARTS, Message, Result, Sent};
use std::sync::Arc;

/// One send in this many asks for a completion.
const SIGNAL_EVERY: u64 = 16;
/// The most of the host's work requests on all connections. Each may end in an error completion.
const BUDGET: u64 = 4096;
/// Places in each send queue that are kept for credits, a probe and the goodbye.
const KEPT: u64 = 5;
/// The goodbye's share of them: a request for confirmation, and the last frame.
const GOODBYE: u64 = 2;

pub struct Outbox {
    pub completions: CompletionQueue,
    pub buffers: Buffers,
    pub free: Vec<u32>,
    /// The most pieces of a work request.
    pub pieces: usize,
    /// How many links have a signalled work request unfinished.
    pub awaited: usize,
    outstanding: u64,
}

impl Outbox {
    pub fn new(channel: &Arc<Channel>, buffers: usize) -> Result<Self> {
        Ok(Self {
            completions: CompletionQueue::new(channel, 2 * BUDGET as usize - 1)?,
            buffers: Buffers::new(&channel.domain, buffers, BUFFER)?,
            free: (0..buffers as u32).rev().collect(),
            pieces: (1 + MAX_PARTS).min(channel.domain.limits.max_sge as usize),
            awaited: 0,
            outstanding: 0,
        })
    }

    /// Whether `link` can take a work request of the host's now.
    #[inline]
    pub fn admits(&self, link: &Link) -> Result<bool> {
        match &link.phase {
            Phase::Up => Ok(link.room() > KEPT && self.outstanding < BUDGET),
            Phase::Broken(error) => Err(error.clone()),
            Phase::Joining | Phase::Leaving => Ok(false),
        }
    }

    /// # Safety
    /// As for [`QueuePair::post`](crate::verbs::QueuePair::post), and `link` must have room.
    #[inline(always)]
    pub unsafe fn post(&mut self, link: &mut Link, work: Work<'_>, urgent: bool) -> Result<()> {
        let serial = link.posted + 1;
        // Quiet links sit on their unsignalled requests, so the last quarter must come back soon.
        let scarce = self.outstanding >= BUDGET / 4 * 3;
        let signalled = urgent || scarce || serial - link.signalled >= SIGNAL_EVERY;
        let pair = link.pair.as_ref().ok_or_else(Error::cancelled)?;
        // SAFETY: the caller's promise.
        unsafe { pair.post(serial, work, signalled) }
            .map_err(|error| Error::failed(format!("cannot post a work request: {error}")))?;
        link.posted = serial;
        if signalled {
            self.awaited += usize::from(link.signalled <= link.finished);
            link.signalled = serial;
        }
        self.outstanding += 1;
        Ok(())
    }

    /// Ties things to the newest work request of `link`.
    #[inline]
    pub fn lend(link: &mut Link, buffer: Option<u32>, completion: Option<Completion>) {
        link.loans.push_back(Loan {
            serial: link.posted,
            buffer,
            completion,
        });
    }

    #[inline(always)]
    pub fn send(&mut self, link: &mut Link, message: &Message<'_>) -> Result<Sent> {
        if !self.admits(link)? || link.credits == 0 {
            return Ok(Sent::WouldBlock);
        }
        let header = message.header();
        let length = header.len() + message.payload_len();
        let mut pieces = [ibv_sge::default(); 1 + MAX_PARTS];
        pieces[0] = piece(header);
        let mut count = 1;
        for part in message.parts().filter(|part| !part.is_empty()) {
            pieces[count] = piece(part);
            count += 1;
        }
        let inline =
            count <= self.pieces && link.pair.as_ref().is_some_and(|it| length <= it.inline);
        let mut buffer = None;
        if !inline {
            let Some(&index) = self.free.last() else {
                return Ok(Sent::WouldBlock);
            };
            let (start, rest) = self.buffers.bytes(index).split_at_mut(header.len());
            start.copy_from_slice(header);
            message.copy_payload(rest);
            (pieces[0], count, buffer) = (self.buffers.piece(index, length), 1, Some(index));
        }
        let frame = Frame {
            split: header.len() as u8,
            credits: link.owed,
            last: false,
        };
        let work = Work {
            operation: Operation::Send {
                immediate: frame.pack(),
            },
            pieces: &pieces[..count],
            inline,
        };
        let scarce = !inline && self.free.len() <= self.buffers.count / 4;
        // SAFETY: inline pieces are the message's, and a buffer is lent until the send finishes.
        unsafe { self.post(link, work, scarce) }?;
        (link.credits, link.owed) = (link.credits - 1, 0);
        link.receipts.note_send();
        if !inline {
            self.free.pop();
            Self::lend(link, buffer, None);
        }
        Ok(Sent::Taken)
    }

    fn post_empty(
        &mut self,
        link: &mut Link,
        operation: Operation<'_>,
        urgent: bool,
    ) -> Result<()> {
        let work = Work {
            operation,
            pieces: &[],
            inline: false,
        };
        // SAFETY: it names no memory, and each caller has checked for room.
        unsafe { self.post(link, work, urgent) }
    }

    /// Gives credits back by themselves, if too many have found no message to ride on.
    #[inline]
    pub fn repay(&mut self, link: &mut Link) -> Result<()> {
        if link.owed < CREDITS / 2 || link.phase != Phase::Up || link.room() <= GOODBYE {
            return Ok(());
        }
        let frame = Frame {
            credits: std::mem::take(&mut link.owed),
            ..Frame::default()
        };
        let immediate = frame.pack();
        self.post_empty(link, Operation::Send { immediate }, false)
    }

    /// Checks a quiet peer with an empty write, which its device answers while its process lives.
    /// That also brings back what unsignalled sends hold.
    pub fn probe(&mut self, link: &mut Link) -> Result<()> {
        let quiet = !std::mem::take(&mut link.heard) || link.posted > link.finished;
        let awaiting = link.signalled > link.finished;
        if link.phase != Phase::Up || !quiet || awaiting || self.outstanding >= BUDGET {
            return Ok(());
        }
        self.post_empty(link, Operation::Write(Remote::default()), true)
    }

    /// Asks the peer's device to confirm the messages so far, unless it has or is being asked.
    pub fn seek_confirmation(&mut self, link: &mut Link) -> Result<()> {
        if link.phase != Phase::Up || link.receipts.is_asking() || !self.admits(link)? {
            return Ok(());
        }
        self.ask(link)
    }

    /// Unlike a send, an empty write needs no buffer of the peer's. `link` must have room.
    fn ask(&mut self, link: &mut Link) -> Result<()> {
        if !link.receipts.is_all_delivered() {
            self.post_empty(link, Operation::Write(Remote::default()), true)?;
            link.receipts.note_question(link.posted);
        }
        Ok(())
    }

    /// Posts the last frame. Its credits tell the peer which of its messages the host took.
    pub fn say_goodbye(&mut self, link: &mut Link) -> Result<()> {
        self.ask(link)?;
        let frame = Frame {
            credits: std::mem::take(&mut link.owed),
            last: true,
            ..Frame::default()
        };
        let immediate = frame.pack();
        self.post_empty(link, Operation::Send { immediate }, true)
    }

    /// Ends the work requests up to `serial`: well, or with `error`.
    #[inline]
    pub fn settle(
        &mut self,
        link: &mut Link,
        serial: u64,
        error: Option<&Error>,
        events: &mut Events<'_>,
    ) {
        self.outstanding -= serial - link.finished;
        self.awaited -= usize::from(link.finished < link.signalled && link.signalled <= serial);
        link.finished = serial;
        while link.loans.front().is_some_and(|loan| loan.serial <= serial) {
            let Some(loan) = link.loans.pop_front() else {
                break;
            };
            match (loan.completion, error) {
                (Some(completion), Some(error)) => events.fail(completion, error),
                (Some(completion), None) => {
                    let word = loan
                        .buffer
                        .and_then(|index| self.buffers.bytes(index).first_chunk());
                    events.complete_with(
                        completion,
                        word.map_or(0, |&word| u64::from_ne_bytes(word)),
                    );
                }
                (None, _) => {}
            }
            self.free.extend(loan.buffer);
        }
    }
}
