//! The answers to a run of short messages.
//!
//! The run's bytes are the plugin's until its next call, so nothing can be sent while they are read.
//! Answers wait here meanwhile, and leave as soon as the run is over. Any other answer goes by its
//! peer's outbox.

use super::rma::{self, Read};
use super::{Rx, Tx};
use crate::hint::{require, unlikely, usually};
use crate::ids::{ConnectionId, PeerId};
use crate::iface::Ifaces;
use crate::memory::Span;
use crate::wire::Frame;
use polyrail_loader::abi::MAX_RUN;

#[derive(Clone, Copy)]
pub(super) enum Answer {
    Fin {
        op: u64,
        value: u64,
    },
    Flushed {
        writes: u64,
    },
    /// Its bytes go straight from their region to the plugin.
    Read(Read),
}

pub(crate) struct Answers {
    /// Set while a message of a run is handled.
    pub is_open: bool,
    /// The run's peer, and its lane.
    to: (PeerId, ConnectionId),
    count: usize,
    list: [Answer; MAX_RUN],
}

impl Default for Answers {
    fn default() -> Self {
        Self {
            is_open: false,
            to: (PeerId::default(), ConnectionId(0)),
            count: 0,
            list: [Answer::Flushed { writes: 0 }; MAX_RUN],
        }
    }
}

impl Rx {
    /// Answers the frame that is being handled.
    #[inline(always)]
    pub(super) fn answer(&mut self, id: PeerId, answer: Answer) {
        if self.add_answer(id, answer).is_none() {
            unlikely();
            queue(self, id, answer);
        }
    }

    /// Keeps it for the end of the run, unless there is no room or it would overtake the peer's outbox.
    #[inline(always)]
    fn add_answer(&mut self, id: PeerId, answer: Answer) -> Option<()> {
        let answers = &mut self.answers;
        answers.is_open.then_some(())?;
        let peer = self.peers.get(id)?;
        require!(peer.outbox.is_open());
        let lane = usually!(peer.route.lane());
        *usually!(answers.list.get_mut(answers.count)) = answer;
        (answers.to, answers.count) = ((id, lane), answers.count + 1);
        Some(())
    }
}

/// Sends what a run has left.
#[inline(always)]
pub(crate) fn send(rx: &mut Rx, ifaces: &mut Ifaces) {
    if rx.answers.count > 0 {
        if send_one(rx, ifaces, 0) && rx.answers.count > 1 {
            send_others(rx, ifaces);
        }
        rx.answers.count = 0;
    }
}

#[cold]
#[inline(never)]
fn send_others(rx: &mut Rx, ifaces: &mut Ifaces) {
    let _ = (1..rx.answers.count).all(|place| send_one(rx, ifaces, place));
}

/// If it cannot leave, it and the later ones go to the outbox.
#[inline(always)]
fn send_one(rx: &mut Rx, ifaces: &mut Ifaces, place: usize) -> bool {
    let (answer, lane) = (rx.answers.list[place], rx.answers.to.1);
    let tx = &mut Tx { rx, ifaces };
    let is_sent = match answer {
        Answer::Fin { op, value } => {
            (tx.wire()).send_short(lane, Frame::Fin { op, value }, Span::EMPTY)
        }
        Answer::Flushed { writes } => {
            (tx.wire()).send_short(lane, Frame::Flushed { writes }, Span::EMPTY)
        }
        Answer::Read(read) => rma::send_read(tx, lane, read).is_some(),
    };
    if !is_sent {
        queue_rest(rx, place);
    }
    is_sent
}

/// Moves the answers from `first` on to their peer's outbox, ahead of what was queued after them.
#[cold]
fn queue_rest(rx: &mut Rx, first: usize) {
    let (id, _) = rx.answers.to;
    let Some(later) = rx.peers.get(id).map(|it| it.outbox.replies()) else {
        return;
    };
    (first..rx.answers.count).for_each(|place| queue(rx, id, rx.answers.list[place]));
    rx.peers[id].outbox.postpone_replies(later);
}

/// Each kind has a call of its own, so that an answer need not pass through memory.
#[inline(always)]
fn queue(rx: &mut Rx, id: PeerId, answer: Answer) {
    match answer {
        Answer::Fin { op, value } => rx.peers.tell(id, Frame::Fin { op, value }),
        Answer::Flushed { writes } => rx.peers.tell(id, Frame::Flushed { writes }),
        Answer::Read(Read {
            op,
            region,
            address,
            length,
        }) => rma::queue_read(rx, (id, op), (region, address), length),
    }
}
