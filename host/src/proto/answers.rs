//! The answers to a run of short messages.
//!
//! The run's bytes are the plugin's until its next call, so nothing can be sent while they are read.
//! Answers wait here meanwhile, encoded, and leave as soon as the run is over. Any other answer
//! goes by its peer's outbox.

use super::{Deferred, Peer, Rx, Tx};
use crate::hint::{require, usually};
use crate::ids::{ConnectionId, PeerId};
use crate::iface::{Ifaces, LONGEST_SHORT};
use crate::memory::Span;
use crate::wire::{Frame, Weight};
use polyrail_loader::abi::{MAX_RUN, SHORT_HEADER};

/// The most bytes that one run's answers carry.
const ROOM: usize = LONGEST_SHORT;

#[derive(Clone, Copy)]
struct Answer {
    header: [u8; SHORT_HEADER],
    weight: Weight,
    /// Where its payload is.
    start: u32,
    length: u32,
}

pub(crate) struct Answers {
    /// Set while a message of a run is handled.
    pub is_open: bool,
    /// The run's peer, and its lane.
    to: (PeerId, ConnectionId),
    count: usize,
    used: usize,
    list: [Answer; MAX_RUN],
    bytes: Box<[u8; ROOM]>,
}

impl Default for Answers {
    fn default() -> Self {
        let none = Answer {
            header: [0; SHORT_HEADER],
            weight: Weight::Answer,
            start: 0,
            length: 0,
        };
        Self {
            is_open: false,
            to: (PeerId::default(), ConnectionId(0)),
            count: 0,
            used: 0,
            list: [none; MAX_RUN],
            bytes: Box::new([0; ROOM]),
        }
    }
}

impl Answers {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Adds a frame with `length` bytes from `fill`, unless that fails, there is no room, or the
    /// frame would overtake what waits in the peer's outbox.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        (id, peer): (PeerId, &Peer),
        frame: Frame,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> Option<()> {
        require!(self.is_open && peer.outbox.is_open());
        let (start, slot) = (self.used, usually!(self.list.get_mut(self.count)));
        self.to = (id, usually!(peer.route.lane()));
        *slot = Answer {
            header: frame.encode(false).as_bytes().try_into().ok()?,
            weight: frame.weight(),
            start: start as u32,
            length: length as u32,
        };
        if length > 0 {
            require!(fill(usually!(self.bytes.get_mut(start..start + length))));
        }
        (self.count, self.used) = (self.count + 1, start + length);
        Some(())
    }
}

impl Rx {
    /// Answers the frame that is being handled, with one that has a short header and no payload.
    #[inline(always)]
    pub(super) fn answer(&mut self, id: PeerId, frame: Frame) {
        let is_added = match self.peers.get(id) {
            Some(peer) => self.answers.add((id, peer), frame, 0, |_| true).is_some(),
            None => false,
        };
        if !is_added {
            self.peers.tell(id, frame);
        }
    }
}

/// Sends what a run has left, which is something.
#[inline(always)]
pub(crate) fn send(rx: &mut Rx, ifaces: &mut Ifaces) {
    if send_one(rx, ifaces, 0) && rx.answers.count > 1 {
        send_others(rx, ifaces);
    }
    (rx.answers.count, rx.answers.used) = (0, 0);
}

#[inline(never)]
fn send_others(rx: &mut Rx, ifaces: &mut Ifaces) {
    let _ = (1..rx.answers.count).all(|place| send_one(rx, ifaces, place));
}

/// If it cannot leave, it and the later ones go to the outbox.
#[inline(always)]
fn send_one(rx: &mut Rx, ifaces: &mut Ifaces, place: usize) -> bool {
    let (answer, lane) = (rx.answers.list[place], rx.answers.to.1);
    let data = rx
        .answers
        .bytes
        .as_mut_ptr()
        .wrapping_add(answer.start as usize);
    let (frame, payload) = (
        (answer.header, answer.weight),
        Span::new(data, answer.length as usize),
    );
    let is_sent = Tx { rx, ifaces }
        .wire()
        .send_encoded(lane, frame, payload, payload.length);
    if !is_sent {
        queue(rx, place);
    }
    is_sent
}

/// Moves the answers from `first` on to their peer's outbox, ahead of what was queued after them.
#[cold]
fn queue(rx: &mut Rx, first: usize) {
    let (id, _) = rx.answers.to;
    for place in (first..rx.answers.count).rev() {
        let answer = rx.answers.list[place];
        let bytes = &rx.answers.bytes[answer.start as usize..][..answer.length as usize];
        let (frame, payload) = (
            Frame::decode(&answer.header, &mut &[][..]),
            rx.pool.copy(&[bytes]),
        );
        match (rx.peers.get_mut(id), frame, payload) {
            (Some(peer), Some(frame), Ok(payload)) => peer.outbox.push_first_reply(frame, payload),
            (Some(_), _, Err(error)) => {
                return rx.deferred.push_back(Deferred::End(id, error));
            }
            _ => return,
        }
        rx.peers.wake(id);
    }
}
