//! The puts that were under way on a lost rail.
//!
//! A target may change a put's bytes as soon as it has seen them, so none may be written twice. The
//! plugin at this end lists the puts in doubt, and the one at the peer's says how far they got. The
//! rest goes as frames. A put of which that cannot be known fails.
//!
//! ```text
//! Inquiry ──►   ◄── Receipt   LongPut ──► …        all on the lane
//! ```

use super::bulk::{self, Remote};
use super::{Rx, Step, Tx, abort, gpu, landing};
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::Batching;
use crate::memory::{Block, Parts};
use crate::wire::{Frame, Refusal};
use crate::{Error, ErrorKind};
use polyrail_loader::abi::{Doubt, NOT_SENT, Question};
use std::collections::VecDeque;

/// Some bytes of a put that are still in its operation's buffer.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub op: OpId,
    /// In the peer's process.
    pub address: u64,
    pub length: usize,
}

/// A buffered put, which has been reported complete.
pub(super) struct Copied {
    pub region: u64,
    pub address: u64,
    pub bytes: Block,
}

enum Put {
    Lent(Piece),
    Copied(Copied),
}

/// Puts, each with what its plugin said of it, if anything.
type Cases = Vec<(Put, Option<Doubt>)>;

/// What a plugin said of a connection's puts before it was disconnected.
pub(crate) struct Testimony {
    /// The peer's device.
    resource: u16,
    question: Question,
    doubts: Vec<Doubt>,
}

/// One peer's.
#[derive(Default)]
pub(super) struct Doubts {
    /// The pieces that have failed on connections that are not disconnected yet.
    stranded: Vec<(ConnectionId, Piece)>,
    /// By the lost connection's name, the puts that wait for its `Receipt`.
    asked: Vec<(u64, Cases)>,
    /// The pieces that are known not to have landed.
    missing: VecDeque<Piece>,
}

impl Doubts {
    pub fn awaits_receipt(&self) -> bool {
        !self.asked.is_empty()
    }

    pub fn has_missing(&self) -> bool {
        !self.missing.is_empty()
    }
}

fn doubts_of(rx: &mut Rx, peer: PeerId) -> &mut Doubts {
    &mut rx.peers[peer].order.landing_mut().doubts
}

/// A device has failed a piece together with its connection.
pub(super) fn strand(rx: &mut Rx, connection: ConnectionId, piece: Piece) {
    let peer = rx.ops[piece.op].peer;
    doubts_of(rx, peer).stranded.push((connection, piece));
}

/// Call it just before a connection is disconnected.
pub(crate) fn take_testimony(tx: &mut Tx, id: ConnectionId) -> Option<Testimony> {
    let connection = &tx.rx.connections[id];
    let peer = connection.retransmit().and(connection.peer())?;
    let resource = tx.rx.peers[peer].route.remote_resource(id)?;
    let (question, doubts) = tx.ifaces.doubts(connection.iface(), id)?;
    Some(Testimony {
        resource,
        question,
        doubts,
    })
}

/// Finds out what became of a disconnected connection's stranded pieces and of its last buffered puts.
pub(super) fn inquire(
    rx: &mut Rx,
    peer: PeerId,
    (connection, name): (ConnectionId, u64),
    copies: Vec<Copied>,
    testimony: Option<Testimony>,
) {
    let stranded = &mut doubts_of(rx, peer).stranded;
    let stranded = Vec::from_iter(stranded.extract_if(.., |it| it.0 == connection));
    let listed = testimony.iter().flat_map(|it| &it.doubts);
    let (mut buffered, mut lent): (Vec<&Doubt>, Vec<_>) = listed.partition(|it| it.local == 0);
    let mut puts = Vec::new();
    // The plugin's list and the copies end with the same put, and those before its first have landed.
    for copy in copies.into_iter().rev() {
        match buffered.pop() {
            None if testimony.is_some() => rx.pool.give(copy.bytes),
            doubt => {
                let doubt = doubt.filter(|it| it.remote_address == copy.address);
                puts.push((Put::Copied(copy), doubt.copied()));
            }
        }
    }
    puts.reverse();
    for (_, piece) in stranded {
        let Some((_, offset)) = locate(rx, piece) else {
            continue;
        };
        let local = rx.ops[piece.op].buffer.own_span(offset, piece.length);
        let wanted = local.map(|it| (it.data.addr(), piece.address));
        let place = (lent.iter()).position(|it| Some((it.local, it.remote_address)) == wanted);
        puts.push((Put::Lent(piece), place.map(|place| *lent.remove(place))));
    }
    let has_left = |put: &(Put, Option<Doubt>)| put.1.is_some_and(|it| it.start != NOT_SENT);
    let Some(testimony) = testimony.filter(|_| puts.iter().any(has_left)) else {
        return settle(rx, peer, puts, None);
    };
    doubts_of(rx, peer).asked.push((name, puts));
    let [first, second] = testimony.question.words;
    let inquiry = Frame::Inquiry {
        name,
        first,
        second,
        resource: testimony.resource,
    };
    rx.peers.tell(peer, inquiry);
}

/// Answers a peer's `Inquiry` about one of this context's devices.
pub(crate) fn answer(rx: &mut Rx, peer: PeerId, (name, resource): (u64, u16), words: [u64; 2]) {
    let receipt = (rx.context.resources().get(usize::from(resource))).and_then(|it| {
        it.transport
            .receipt(it.device.index, Question { words })
            .ok()
    });
    let frame = Frame::Receipt {
        name,
        position: receipt.unwrap_or_default(),
        known: receipt.is_some(),
    };
    rx.peers.tell(peer, frame);
}

#[cold]
pub(super) fn on_receipt(rx: &mut Rx, peer: PeerId, name: u64, receipt: Option<u64>) {
    let asked = &mut doubts_of(rx, peer).asked;
    if let Some(place) = asked.iter().position(|it| it.0 == name) {
        let (_, puts) = asked.remove(place);
        settle(rx, peer, puts, receipt);
    }
}

fn settle(rx: &mut Rx, peer: PeerId, puts: Cases, receipt: Option<u64>) {
    for (put, doubt) in puts {
        let landed = |length| doubt?.bytes_landed(length, receipt);
        match put {
            Put::Lent(piece) => settle_piece(rx, piece, landed(piece.length)),
            Put::Copied(copy) => match landed(copy.bytes.len()) {
                Some(landed) => landing::finish_copy(rx, peer, copy, landed),
                None => {
                    rx.pool.give(copy.bytes);
                    landing::give_up(rx, peer);
                }
            },
        }
    }
    rx.peers[peer].flushes.restart_round();
    rx.peers.wake(peer);
}

fn settle_piece(rx: &mut Rx, piece: Piece, landed: Option<usize>) {
    let Some(peer) = rx.ops.live(piece.op).map(|op| op.peer) else {
        return;
    };
    let Some(landed) = landed else {
        let text =
            "a rail was lost during the put, and its transport cannot tell how much had landed";
        let error = Error::new(ErrorKind::PeerFailed, text);
        abort::fail(rx, piece.op, Refusal::Abandoned, error);
        return;
    };
    if landed < piece.length {
        doubts_of(rx, peer).missing.push_back(piece.after(landed));
    }
    bulk::land(rx, piece.op, landed);
}

impl Piece {
    fn after(self, bytes: usize) -> Self {
        Self {
            address: self.address + bytes as u64,
            length: self.length - bytes,
            ..self
        }
    }
}

/// A piece's region and its offset in its buffer, unless its operation has ended.
fn locate(rx: &Rx, piece: Piece) -> Option<(u64, usize)> {
    match &rx.ops.live(piece.op)?.transfer.remote {
        Some(Remote::Key(key, start)) => Some((key.region_id(), (piece.address - start) as usize)),
        _ => None,
    }
}

/// Sends the missing pieces as far as the lane takes them, and says whether any moved.
#[cold]
pub(super) fn send_missing(tx: &mut Tx, peer: PeerId) -> bool {
    let mut moved = false;
    while let Some(lane) = tx.rx.peers[peer].route.lane()
        && let Some(mut piece) = doubts_of(tx.rx, peer).missing.pop_front()
    {
        let step = send(tx, lane, &mut piece);
        if step != Step::Left {
            doubts_of(tx.rx, peer).missing.push_front(piece);
        }
        if step == Step::Blocked {
            break;
        }
        moved = true;
    }
    moved
}

fn send(tx: &mut Tx, lane: ConnectionId, piece: &mut Piece) -> Step {
    let Some((region, offset)) = locate(tx.rx, *piece).filter(|_| piece.length > 0) else {
        return Step::Left;
    };
    // GPU memory is staged at one place at a time, so the rest of the put goes first.
    let transfer = &tx.rx.ops[piece.op].transfer;
    if transfer.issued < transfer.length {
        return Step::Blocked;
    }
    if let Some(step) = gpu::stage(tx.rx, piece.op, offset..offset + 1) {
        return step;
    }
    let (most, mut parts) = (tx.rx.connections[lane].max_payload(), Parts::new());
    (tx.rx.ops[piece.op].buffer).lend(offset, piece.length.min(most), &mut parts);
    let frame = Frame::LongPut {
        op: piece.op.to_wire(),
        region,
        address: piece.address,
    };
    if !tx.post(lane, piece.op, (frame, &parts), Batching::Now, 0) {
        return Step::Blocked;
    }
    *piece = piece.after(parts.len());
    Step::Advanced
}
