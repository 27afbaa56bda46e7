//! The receiver's side of a rendezvous that can go by a read or by a stream.
//!
//! It starts a peer's transfers a few at a time and all by one way, so that each can be timed. If a
//! stream stops because its sender is elsewhere, it reads the rest itself.
//!
//! Where two workers send to each other at once, a stream waits while its sender reads, so neither
//! could time it alone. The one with the lower id then chooses, and the other does the same.

use super::{State, ask};
use crate::ids::{OpId, PeerId};
use crate::iface::Sent;
use crate::proto::bulk::{self, Method};
use crate::proto::op::State as Any;
use crate::proto::{Rx, Tx};
use crate::select::{Judge, Timing, Way};
use crate::{Error, ErrorKind};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::time::Instant;

/// Two transfers may be under way, and up to this many while they have fewer than so many bytes.
const MOST_STARTED: usize = 32;
const PIPELINE_BYTES: usize = 512 << 10;
/// For so many transfers, the peer's last choice stands in for this side's own.
const FOLLOWED: u8 = 2;

struct Running {
    id: OpId,
    way: Way,
    length: usize,
    at: Instant,
    /// Whether a read may still overtake its stream.
    may_overtake: bool,
    /// Whether one did before the stream had brought anything.
    was_silent: bool,
}

#[derive(Default)]
struct Transfers {
    waiting: VecDeque<OpId>,
    started: VecDeque<Running>,
    last_end: Option<Instant>,
    /// By the logarithm of the size.
    judges: FxHashMap<u32, Judge>,
    /// The way by which a peer that leads last took a payload, and for how many more that counts.
    lead: Option<(Way, u8)>,
}

#[derive(Default)]
pub(in crate::proto) struct Adaptive {
    peers: FxHashMap<PeerId, Transfers>,
    /// The peers that have been asked for a stream since they were last found to have none.
    streaming: Vec<PeerId>,
}

impl Adaptive {
    pub fn forget(&mut self, peer: PeerId) {
        self.peers.remove(&peer);
    }
}

/// Takes a receive that has the sender's offer.
pub(super) fn admit(rx: &mut Rx, peer: PeerId, id: OpId) {
    let transfers = rx.adaptive.peers.entry(peer).or_default();
    transfers.waiting.push_back(id);
    start_next(rx, peer);
}

/// The peer has taken one of this side's payloads by that way.
pub(super) fn on_peers_choice(rx: &mut Rx, peer: PeerId, way: Way) {
    if rx.peers[peer].worker < rx.identity.worker
        && let Some(transfers) = rx.adaptive.peers.get_mut(&peer)
    {
        transfers.lead = Some((way, FOLLOWED));
    }
}

fn start_next(rx: &mut Rx, peer: PeerId) {
    while let Some(transfers) = rx.adaptive.peers.get_mut(&peer)
        && let Some(record) = rx.peers.get(peer).filter(|it| it.life.ending().is_none())
        && let Some(&id) = transfers.waiting.front()
    {
        let op = rx.ops.live(id).map(|op| (&op.state, op.transfer.length));
        let Some((&Any::Rndv(State::Reading { sender_op }), length)) = op else {
            transfers.waiting.pop_front();
            continue;
        };
        let guess = match record.protocols.get_from {
            Some(from) if length >= from => Way::Read,
            _ => Way::Stream,
        };
        let judge = transfers.judges.entry(length.ilog2());
        let may_read = !record.order.is_get_denied();
        let way = match transfers.lead {
            _ if !may_read => Way::Stream,
            Some((way, 1..)) => way,
            _ => judge.or_insert(Judge::new(guess)).way(),
        };
        let started = &mut transfers.started;
        let bytes = started.iter().map(|it| it.length).sum::<usize>();
        let is_full = started.len()
            >= if bytes < PIPELINE_BYTES {
                MOST_STARTED
            } else {
                2
            };
        if may_read && (is_full || started.front().is_some_and(|it| it.way != way)) {
            return;
        }
        transfers.waiting.pop_front();
        if let Some((_, left)) = &mut transfers.lead {
            *left = left.saturating_sub(1);
        }
        started.extend(may_read.then(|| Running {
            id,
            way,
            length,
            at: Instant::now(),
            may_overtake: way == Way::Stream,
            was_silent: false,
        }));
        if way == Way::Read {
            bulk::start(rx, id, Method::Read);
            continue;
        }
        if may_read && !rx.adaptive.streaming.contains(&peer) {
            rx.adaptive.streaming.push(peer);
        }
        ask(rx, id, sender_op, false);
    }
}

/// An operation that had an offer has ended.
pub(in crate::proto) fn on_end(rx: &mut Rx, peer: PeerId, id: OpId, is_whole: bool) {
    let Some(transfers) = rx.adaptive.peers.get_mut(&peer) else {
        return;
    };
    let place = transfers.started.iter().position(|it| it.id == id);
    let Some(ended) = place.and_then(|place| transfers.started.remove(place)) else {
        return;
    };
    let now = Instant::now();
    let last = transfers.last_end.replace(now).unwrap_or(ended.at);
    if is_whole && let Some(judge) = transfers.judges.get_mut(&ended.length.ilog2()) {
        let per_byte = |start: Instant| (now - start).as_secs_f32() * 1e9 / ended.length as f32;
        // Until the one before it ended, it was only waiting.
        let (own, cycle) = (per_byte(last.max(ended.at)), per_byte(last));
        let was_overtaken = ended.way == Way::Stream && !ended.may_overtake;
        judge.record(
            ended.way,
            Timing {
                own,
                cycle,
                was_overtaken,
            },
        );
        if ended.way == Way::Stream {
            judge.note_stream(ended.was_silent);
        }
    }
    start_next(rx, peer);
}

/// Reads the rest of the streams that have stopped, and says whether any has ended by that.
pub(crate) fn overtake(tx: &mut Tx) -> bool {
    let mut moved = false;
    for peer in std::mem::take(&mut tx.rx.adaptive.streaming) {
        let Rx { adaptive, ops, .. } = &mut *tx.rx;
        let started = adaptive.peers.get_mut(&peer).map(|it| &mut it.started);
        let streams = started.into_iter().flatten().filter(|it| it.may_overtake);
        // Those behind the first have only been waiting for it.
        let stopped = streams.enumerate().map(|(place, it)| {
            let is_empty = ops.live(it.id).is_some_and(|op| op.transfer.landed() == 0);
            (it.may_overtake, it.was_silent) = (false, place == 0 && is_empty);
            it.id
        });
        for id in Vec::from_iter(stopped) {
            moved |= read_rest(tx, id).is_some();
        }
    }
    moved
}

/// A read that fails leaves the stream to go on. It fails, for one, if the sender has sent it all.
fn read_rest(tx: &mut Tx, id: OpId) -> Option<()> {
    let op = tx.rx.ops.live(id).filter(|op| !op.is_held())?;
    let Any::Rndv(State::Awaiting { sender_op, .. }) = op.state else {
        return None;
    };
    let lane = tx.rx.peers[op.peer].route.lane()?;
    let (mut offset, end) = (op.transfer.landed(), op.transfer.length);
    bulk::lease_for(tx.rx, id, Method::Read).then_some(())?;
    let longest = bulk::leased_limit(tx.rx, lane, id, Method::Read);
    while offset < end {
        let length = longest.min(end - offset);
        match tx.transfer(lane, id, (offset, length), false) {
            Some(Ok(Sent::Done)) => offset += length,
            Some(Ok(Sent::Pending(_))) => {
                let text = "a plugin whose CPU does its gets has left one pending";
                tx.rx.ops[id].doom(Some(Error::new(ErrorKind::System, text)));
                break;
            }
            _ => {
                tx.rx.ops[id].leases.clear();
                return None;
            }
        }
    }
    let op = &mut tx.rx.ops[id];
    op.transfer.reach(end);
    op.state = Any::Rndv(State::Reading { sender_op });
    super::on_landed(tx.rx, id);
    Some(())
}
