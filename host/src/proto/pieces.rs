//! Payloads that the caller packs or unpacks piece by piece, so that they are never whole in memory.
//!
//! The engine runs none of the caller's code. It hands out a [`Piece`] in an event, and goes on when
//! that comes back. Such a message always waits for its receiver, which asks for one window of it at
//! a time.

use super::op::Op;
use super::{Rx, Step, Tx, rndv};
use crate::Result;
use crate::event::{Event, Piece};
use crate::ids::OpId;
use crate::memory::{Block, Buffer, Span};
use crate::wire::Frame;
use std::collections::VecDeque;

/// What a receiver asks for at once. Shorter windows stay in the cache, but cost more round trips.
const WINDOW: usize = 512 << 10;
/// The longest piece to pack. Windows are multiples of it.
const LONGEST_PIECE: usize = 128 << 10;
/// The most bytes that are packed ahead, or that wait to be unpacked.
const AHEAD: usize = 2 * WINDOW;

pub(super) struct Pieces {
    is_packed: bool,
    total: usize,
    /// The bytes handed to the caller so far, and how many of them it has given back.
    handed: usize,
    returned: usize,
    /// A sender's packed pieces, in order.
    ready: VecDeque<Block>,
    /// The memory behind a receiver's buffer.
    window: Block,
    /// A receiver's next `Cts` to this operation waits for the caller to catch up.
    paused: Option<u64>,
}

impl Pieces {
    pub fn recycle(self, pool: &mut crate::memory::Pool) {
        self.ready
            .into_iter()
            .chain([self.window])
            .for_each(|block| pool.give(block));
    }
}

/// Has the caller pack so many bytes of an operation or, if they are not `is_packed`, unpack them.
pub(super) fn attach(op: &mut Op, total: usize, is_packed: bool) {
    op.transfer.length = total;
    op.pieces = Some(Box::new(Pieces {
        is_packed,
        total,
        handed: 0,
        returned: 0,
        ready: VecDeque::new(),
        window: Block::default(),
        paused: None,
    }));
}

/// The whole length of a send's payload.
pub(super) fn total(op: &Op) -> usize {
    op.pieces.as_ref().map_or(op.buffer.len(), |it| it.total)
}

/// Where in the payload a receive's buffer starts, and whether it reaches the end.
#[inline]
pub(super) fn window(op: &Op) -> (usize, bool) {
    (op.pieces.as_ref()).map_or((0, true), |it| {
        (it.handed, it.handed + it.window.len() == it.total)
    })
}

/// Gives a receive that is unpacked in pieces the memory for its next window.
pub(super) fn open_window(rx: &mut Rx, id: OpId) -> Result<()> {
    let op = &mut rx.ops[id];
    if let Some(pieces) = &mut op.pieces {
        pieces.window = rx.pool.take(WINDOW.min(pieces.total - pieces.handed))?;
        op.buffer = Buffer::of_span(Span::new(pieces.window.as_mut_ptr(), pieces.window.len()));
        op.transfer.length = pieces.window.len();
    }
    Ok(())
}

/// A receive's buffer is full. Says whether that was the end of the payload.
pub(super) fn close_window(rx: &mut Rx, id: OpId, sender_op: u64) -> bool {
    let op = &mut rx.ops[id];
    let is_held = op.is_held();
    let Some(pieces) = &mut op.pieces else {
        return true;
    };
    // Only a peer that sends some bytes twice fills a window that a plugin is still writing.
    if is_held {
        return true;
    }
    let window = std::mem::take(&mut pieces.window);
    (op.buffer, op.transfer.length) = (Buffer::empty(), 0);
    let is_last = pieces.handed + window.len() == pieces.total;
    pieces.paused = (!is_last).then_some(sender_op);
    hand_over(rx, id, window);
    resume(rx, id);
    is_last
}

fn resume(rx: &mut Rx, id: OpId) {
    let pieces = rx.ops[id]
        .pieces
        .as_mut()
        .filter(|it| it.handed - it.returned < AHEAD);
    if let Some(sender_op) = pieces.and_then(|it| it.paused.take()) {
        rndv::ask(rx, id, sender_op, false);
    }
}

/// Has the caller unpack the next bytes of a receive, or pack those of a send.
pub(super) fn hand_over(rx: &mut Rx, id: OpId, bytes: Block) {
    let op = &mut rx.ops[id];
    if let (Some(cookie), Some(pieces)) = (op.cookie(), &mut op.pieces) {
        let offset = pieces.handed;
        pieces.handed += bytes.len();
        rx.events.push_back(Event::Piece(Box::new(Piece {
            cookie,
            offset,
            op: id,
            bytes,
        })));
    }
}

/// The caller has packed or unpacked a piece.
pub(crate) fn on_returned(rx: &mut Rx, piece: Piece) {
    let op = rx.ops.get_mut(piece.op).filter(|op| !op.is_finished());
    let found = op.and_then(|op| Some((op.peer, op.pieces.as_mut()?)));
    let Some((peer, pieces)) = found.filter(|it| it.1.returned == piece.offset) else {
        return rx.pool.give(piece.bytes);
    };
    pieces.returned += piece.bytes.len();
    if pieces.is_packed {
        pieces.ready.push_back(piece.bytes);
        rx.peers.wake(peer);
    } else {
        rx.pool.give(piece.bytes);
        resume(rx, piece.op);
    }
}

pub(crate) fn on_rejected(tx: &mut Tx, piece: Piece) {
    super::abort::abandon(tx, &[piece.op], &crate::Error::cancelled());
    tx.rx.pool.give(piece.bytes);
}

/// Sends the next piece that is packed, and has more packed.
pub(super) fn step(tx: &mut Tx, id: OpId, receiver_op: u64) -> Step {
    let Some(lane) = tx.rx.peers[tx.rx.ops[id].peer].route.lane() else {
        return Step::Blocked;
    };
    let longest = 1
        << tx.rx.connections[lane]
            .max_payload()
            .min(LONGEST_PIECE)
            .ilog2();
    while let op = &tx.rx.ops[id]
        && let Some(pieces) = op
            .pieces
            .as_ref()
            .filter(|it| it.handed < it.total.min(op.transfer.issued + AHEAD / 4))
    {
        match tx.rx.pool.take(longest.min(pieces.total - pieces.handed)) {
            Ok(room) => hand_over(tx.rx, id, room),
            Err(error) => {
                return super::abort::fail(tx.rx, id, crate::wire::Refusal::OutOfMemory, error);
            }
        }
    }
    let op = &mut tx.rx.ops[id];
    let (offset, left) = (op.transfer.issued, op.transfer.length - op.transfer.issued);
    let Some(mut piece) = op.pieces.as_mut().and_then(|it| it.ready.pop_front()) else {
        return Step::Blocked;
    };
    piece.truncate(left);
    let (frame, length) = (
        Frame::Data {
            op: receiver_op,
            offset: offset as u64,
        },
        piece.len(),
    );
    if let Err(piece) = tx.post_packed(lane, id, frame, piece) {
        if let Some(pieces) = &mut tx.rx.ops[id].pieces {
            pieces.ready.push_front(piece);
        }
        return Step::Blocked;
    }
    super::bulk::count_sent(tx.rx, id, length)
}
