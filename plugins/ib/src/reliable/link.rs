//! The state of one RC connection.

use super::delivery::Receipts;
use crate::verbs::QueuePair;
use polyrail_plugin_api::{Completion, ConnectionId, Error, MAX_HEADER};
use std::collections::VecDeque;

/// The depth of each send queue.
pub const DEPTH: u64 = 128;
/// The most messages that may be sent and not yet taken by the peer's host. Without this limit a
/// busy receiver's shared queue would be drained by its first eager sender.
pub const CREDITS: u8 = 64;

/// All that a send says besides its bytes. It travels as immediate data.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    /// The length of the message's header, or 0 if there is no message.
    pub split: u8,
    /// Credits given back.
    pub credits: u8,
    /// Nothing follows.
    pub last: bool,
}

impl Frame {
    #[inline]
    pub fn pack(self) -> u32 {
        u32::from_le_bytes([self.split, self.credits, self.last.into(), 0])
    }

    /// Reads the immediate data that came with `length` bytes.
    #[inline]
    pub fn unpack(immediate: u32, length: usize) -> Option<Self> {
        let [split, credits, last, _] = u32::from_le(immediate).to_le_bytes();
        (usize::from(split) <= length.min(MAX_HEADER) && credits <= CREDITS).then_some(Self {
            split,
            credits,
            last: last != 0,
        })
    }
}

#[derive(Clone, PartialEq)]
pub enum Phase {
    /// The peer's queue pair may not be ready.
    Joining,
    Up,
    /// The host has let go, and the last sends are on their way.
    Leaving,
    /// The queue pair is halted, or already destroyed.
    Broken(Error),
}

/// What a work request holds until it has finished.
pub struct Loan {
    pub serial: u64,
    pub buffer: Option<u32>,
    /// With a buffer too, it is an atomic whose result lands there.
    pub completion: Option<Completion>,
}

pub struct Link {
    pub pair: Option<QueuePair>,
    /// Something that must last as long as the queue pair.
    pub companion: Option<Box<dyn Send>>,
    pub owner: Option<ConnectionId>,
    pub phase: Phase,
    /// The identity of the peer's protection domain.
    pub peer_domain: u64,
    /// The peer has shown life since the last check.
    pub heard: bool,
    pub credits: u8,
    /// Credits to give back.
    pub owed: u8,
    /// The serial numbers of the newest work request, the newest that is signalled, and the newest
    /// known to have finished.
    pub posted: u64,
    pub signalled: u64,
    pub finished: u64,
    pub loans: VecDeque<Loan>,
    pub receipts: Receipts,
}

impl Link {
    pub fn new(pair: QueuePair, owner: ConnectionId, companion: Option<Box<dyn Send>>) -> Self {
        Self {
            pair: Some(pair),
            companion,
            owner: Some(owner),
            phase: Phase::Joining,
            peer_domain: 0,
            heard: true,
            credits: CREDITS,
            owed: 0,
            posted: 0,
            signalled: 0,
            finished: 0,
            loans: VecDeque::new(),
            receipts: Receipts::default(),
        }
    }

    /// Free places in the send queue.
    #[inline]
    pub fn room(&self) -> u64 {
        DEPTH - (self.posted - self.finished)
    }

    /// Whether the host waits for any of its work requests.
    pub fn holds_tokens(&self) -> bool {
        self.loans.iter().any(|loan| loan.completion.is_some())
    }
}
