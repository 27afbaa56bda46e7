//! The state of one RC connection.

use super::Doubts;
use super::mending::Past;
use super::request::Request;
use crate::verbs::{PairName, QueuePair, Remote};
use polyrail_plugin_api::optional::Position;
use polyrail_plugin_api::{ConnectionId, Error, MAX_HEADER};
use std::collections::VecDeque;

/// The most messages that may be sent and not yet taken by the peer's host. Without this limit a
/// busy receiver's shared queue would be drained by its first eager sender.
pub const CREDITS: u16 = 512;

/// All that a send says besides its bytes. It travels as immediate data.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    /// The length of the message's header, or 0 if there is no message.
    pub split: u8,
    /// Nothing follows.
    pub last: bool,
    /// Credits given back.
    pub credits: u16,
}

impl Frame {
    #[inline]
    pub fn pack(self) -> u32 {
        u32::from(self.split) | u32::from(self.last) << 8 | u32::from(self.credits) << 16
    }

    /// Reads the immediate data that came with `length` bytes.
    #[inline]
    pub fn unpack(immediate: u32, length: usize) -> Option<Self> {
        let word = u32::from_le(immediate);
        let (split, credits) = (word as u8, (word >> 16) as u16);
        (usize::from(split) <= length.min(MAX_HEADER) && credits <= CREDITS).then_some(Self {
            split,
            last: word & 0xff00 != 0,
            credits,
        })
    }
}

/// Whom a link works for.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Host(ConnectionId),
    /// The host hears of it once the peer is ready, so that it never waits for a greeting that the
    /// peer could not yet send.
    Unannounced,
    /// It has only the puts, gets and atomics of a connection whose messages go another way.
    Borrower,
    /// The host has let go, and the last sends are on their way.
    Gone,
}

#[derive(Clone, PartialEq)]
pub enum Phase {
    /// The peer's queue pair may not be ready.
    Joining,
    Up,
    /// The queue pair is halted and then gone, and another will take its place.
    Mending,
    /// The same, for good.
    Broken(Error),
}

/// What a link knows of the other end.
#[derive(Clone, Copy, Default)]
pub struct Far {
    /// The identity of its protection domain.
    pub domain: u64,
    pub pair: PairName,
    pub beacon: Remote,
    pub mtu_shift: u32,
}

pub struct Link {
    pub pair: Option<QueuePair>,
    /// Something that must last as long as the queue pair sends.
    pub companion: Option<Box<dyn Send>>,
    /// What the engine's user calls it. Without a name it cannot be mended.
    pub tag: Option<u64>,
    pub owner: Owner,
    pub phase: Phase,
    pub far: Far,
    /// The most bytes that go inline.
    pub inline: usize,
    /// The peer's machine has answered, so one message may wait here for its program to.
    pub may_hold: bool,
    /// The peer has shown life since the last check.
    pub heard: bool,

    /// The work requests that are not known to have finished. The last ones may not be posted yet.
    pub queue: VecDeque<Request>,
    /// The serial numbers of the newest work request that is posted, the newest that is signalled,
    /// and the newest known to have finished.
    pub posted: u64,
    pub signalled: u64,
    pub finished: u64,
    /// How many of the outbox's buffers they hold.
    pub buffers: usize,
    /// It has taken a write since its last read of the beacon.
    pub is_dirty: bool,

    pub credits: u16,
    /// Credits to give back.
    pub owed: u16,
    /// Counts of messages: those taken from the host, those whose work requests have finished, and
    /// those whose credits are back.
    pub sent: u64,
    pub confirmed: u64,
    pub repaid: u64,

    /// The sequence number of the first packet of the queue's first request.
    pub packet: u32,
    /// What this end has received, and how many requests its last queue pair had when it halted.
    pub past: Past,
    pub cut_short: usize,
    /// How many queue pairs in a row have given up without finishing anything.
    pub failures: u32,
    /// What its queue left in doubt when it broke.
    pub last_doubts: Option<Box<Doubts>>,
}

impl Link {
    pub fn new(pair: QueuePair, tag: Option<u64>, owner: Owner) -> Self {
        Self {
            inline: pair.inline,
            pair: Some(pair),
            companion: None,
            tag,
            owner,
            phase: Phase::Joining,
            far: Far::default(),
            may_hold: false,
            heard: true,
            queue: VecDeque::new(),
            posted: 0,
            signalled: 0,
            finished: 0,
            buffers: 0,
            is_dirty: false,
            credits: CREDITS,
            owed: 0,
            sent: 0,
            confirmed: 0,
            repaid: 0,
            packet: 0,
            past: Past::default(),
            cut_short: 0,
            failures: 0,
            last_doubts: None,
        }
    }

    /// How many of the queue's requests the device has.
    #[inline]
    pub fn under_way(&self) -> usize {
        (self.posted - self.finished) as usize
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.phase, Phase::Up)
    }

    /// Whether a completion is on its way.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.signalled > self.finished
    }

    /// The peer chooses `credits`, so they count only up to what was sent.
    #[inline]
    pub fn note_credits(&mut self, credits: u16) {
        self.credits = CREDITS.min(self.credits + credits);
        self.repaid = self.sent.min(self.repaid + u64::from(credits));
    }

    /// Most sends ask for no completion, so two other things vouch for them. Credits come back for
    /// the messages that the peer's host has taken. And a queue pair works in order, so any work
    /// request that succeeds confirms every message posted before it.
    pub fn position(&self) -> Position {
        Position {
            sent: self.sent,
            delivered: self.confirmed.max(self.repaid),
        }
    }

    pub fn is_all_delivered(&self) -> bool {
        self.position().delivered == self.sent
    }

    pub fn has_accesses(&self) -> bool {
        (self.queue.iter()).any(|it| it.kind.is_access() && !it.is_void)
    }
}
