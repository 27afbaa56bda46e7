//! Flushing, and closing in order.
//!
//! A flush waits for the operations before it to end here. Then it is *confirmed*: the peer is
//! connected, has applied the writes that got no answer, and its side has every frame.
//!
//! ```text
//! Flush ──►   ◄── Flushed      for the writes
//! Probe ──►   ◄── Ack          for the frames, unless the transport says so first
//! ```

use super::op::{Owner, State as Any};
use super::tx::wire;
use super::{Deferred, Rx, Tx, landing, stream};
use crate::event::{Outcome, Started, Taker};
use crate::hint::{require, unlikely};
use crate::ids::{ConnectionId, EndpointId, OpId, PeerId};
use crate::memory::{Buffer, Span};
use crate::queue::Queue;
use crate::wire::{Control, Frame};
use crate::{Error, Result};
use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

#[derive(Clone, Copy)]
pub(super) enum State {
    Flush(EndpointId),
    /// One peer's part of this flush of the worker.
    Part(OpId),
    /// A flush of the worker, with so many parts left.
    All(usize),
    /// It waits for all that its endpoint began, sends that await their receives too.
    Close(EndpointId),
}

/// The flushes that one confirmation serves, and the writes that it is about.
#[derive(Clone, Copy)]
struct Round {
    flushes: usize,
    writes: u64,
    puts: landing::Puts,
    /// Set if its `Flush` followed all its frames on this connection, so that the answer proves them.
    lane: Option<ConnectionId>,
}

/// One peer's operations, in segments that its flushes cut them into, so that each operation's end
/// changes one count.
#[derive(Default)]
pub(super) struct Flushes {
    /// The unfinished operations since the last flush.
    open: usize,
    /// Those before each flush, and the number of the first of these segments.
    waiting: VecDeque<(usize, OpId)>,
    first: u64,
    /// Flushes and closes whose operations have ended. Cancelled ones stay until their turn.
    confirming: Queue<OpId>,
    round: Option<Round>,
    is_polling: bool,
}

impl Flushes {
    /// Counts an operation that flushes wait for, and gives its segment.
    #[inline(always)]
    pub fn track(&mut self) -> u64 {
        self.open += 1;
        self.first + self.waiting.len() as u64
    }

    /// Says whether a flush can now go on.
    #[inline(always)]
    pub fn untrack(&mut self, segment: u64) -> bool {
        if self.waiting.is_empty() {
            self.open -= 1;
            return false;
        }
        unlikely();
        let place = (segment - self.first) as usize;
        let count = self
            .waiting
            .get_mut(place)
            .map_or(&mut self.open, |it| &mut it.0);
        *count -= 1;
        *count == 0 && place == 0
    }

    #[inline]
    fn add(&mut self, id: OpId) {
        match self.open == 0 && self.waiting.is_empty() {
            true => self.confirming.push_back(id),
            false => self.waiting.push_back((std::mem::take(&mut self.open), id)),
        }
    }

    #[inline]
    fn promote(&mut self) {
        while let Some(&(0, id)) = self.waiting.front() {
            self.waiting.pop_front();
            self.first += 1;
            self.confirming.push_back(id);
        }
    }

    #[inline(always)]
    pub fn has_flushes(&self) -> bool {
        !self.waiting.is_empty() || !self.confirming.is_empty()
    }

    /// Whether only a transport's count of delivered bytes is awaited, which wakes nobody.
    #[inline(always)]
    pub fn is_polling(&self) -> bool {
        self.is_polling
    }

    /// Frames have moved to another connection, which the round under way knows nothing of.
    pub fn restart_round(&mut self) {
        self.round = None;
    }

    /// The flushes and closes that wait only to be confirmed.
    pub fn confirming(&mut self) -> &Queue<OpId> {
        self.promote();
        &self.confirming
    }
}

#[inline(always)]
pub(super) fn untrack(rx: &mut Rx, peer: PeerId, segment: u64) {
    if rx
        .peers
        .get_mut(peer)
        .is_some_and(|it| it.flushes.untrack(segment))
    {
        rx.peers.wake(peer);
    }
}

/// Lets flushes pass an operation that now waits for the peer's program.
pub(super) fn excuse(rx: &mut Rx, id: OpId) {
    let op = &mut rx.ops[id];
    if let (peer, Some(segment)) = (op.peer, op.segment.take()) {
        untrack(rx, peer, segment);
    }
}

/// Whether the peer has applied so many writes. If not, it is asked to say when it has.
#[inline]
pub(super) fn confirm_writes(rx: &mut Rx, id: PeerId, writes: u64) -> bool {
    let order = &mut rx.peers[id].order;
    let has_applied = order.has_applied(writes);
    if !has_applied && let Some(writes) = order.ask(writes) {
        rx.peers.tell(id, Frame::Flush { writes });
    }
    has_applied
}

/// Has the writes confirmed that a forced close left behind, and drops any refusal of them.
pub(crate) fn settle_unwatched(rx: &mut Rx, id: PeerId) {
    landing::confirm_all(rx, id);
    if rx.ops.groups().of_peer(id).is_empty() && confirm_writes(rx, id, rx.peers[id].order.writes())
    {
        rx.peers[id].order.take_refusal();
    }
}

/// Whether frames that matter have yet to be handed to a connection.
#[inline]
fn owes_frames(rx: &Rx, id: PeerId) -> bool {
    let peer = &rx.peers[id];
    peer.outbox.owes_replies()
        || peer.has_lost_frames
        || !peer.recovery.is_settled()
        || peer
            .route
            .connections()
            .any(|it| rx.connections[it].owes_unsent())
}

/// Whether the peer's side has all that has been sent to it, as far as the transports can say now.
#[inline]
pub(crate) fn is_delivered(tx: &mut Tx, id: PeerId) -> bool {
    let mut place = 0;
    while let Some(connection) = tx.rx.peers[id].route.connection(place) {
        if !tx.rx.connections[connection].ledger.is_settled() {
            tx.wire().observe(connection);
            if !tx.rx.connections[connection].ledger.is_settled() {
                return false;
            }
        }
        place += 1;
    }
    !owes_frames(tx.rx, id)
}

/// A connection whose completed sends a flush would confirm at once, with no word from the peer.
#[inline]
pub(crate) fn unconfirmed(rx: &Rx, id: PeerId) -> Option<ConnectionId> {
    let peer = rx.peers.get(id)?;
    let mut connections = peer.route.connections();
    (peer.flushes.open == 0 && peer.order.is_settled())
        .then(|| connections.find(|&it| !rx.connections[it].ledger.has_kept_promises()))?
}

/// Whether a flush would have nothing to wait for.
#[inline]
fn is_clean(tx: &mut Tx, id: PeerId) -> bool {
    let peer = &tx.rx.peers[id];
    peer.flushes.open == 0
        && !peer.flushes.has_flushes()
        && peer.order.is_settled()
        && is_delivered(tx, id)
}

#[inline]
fn add(rx: &mut Rx, owner: Owner, state: State) -> OpId {
    let (id, _) = rx.ops.insert(owner, Any::Flush(state), Buffer::empty());
    rx.peers[owner.peer].flushes.add(id);
    rx.peers.wake(owner.peer);
    id
}

/// Starts a [`flush`] that has only the peer's word on the writes to wait for, with a short message.
#[inline(always)]
pub(crate) fn try_flush(tx: &mut Tx, endpoint: EndpointId, cookie: u64) -> Option<Started> {
    fence(Ordering::Release);
    let (id, _) = tx.rx.endpoints.if_open(endpoint)?;
    let ((peer, lane), vacancy) = (tx.rx.peers.open_lane(id)?, tx.rx.ops.vacancy()?);
    let mut wire = wire!(tx);
    peer.order.awaits_only_a_flush().then_some(())?;
    require!(peer.flushes.open == 0 && !peer.flushes.has_flushes());
    require!(peer.route.is_ready() && !peer.has_lost_frames && peer.recovery.is_idle());
    for other in peer.route.connections() {
        require!(other == lane || wire.connections[other].ledger.is_settled());
    }
    let writes = peer.order.writes();
    require!(wire.send_short(lane, Frame::Flush { writes }, Span::EMPTY));
    wire.connections[lane].ledger.set_goal();
    peer.order.ask(writes);
    peer.flushes.round = Some(Round {
        flushes: 1,
        writes,
        puts: landing::Puts::UpTo(0),
        lane: Some(lane),
    });
    let (owner, state) = (Owner::program(id, endpoint, cookie), State::Flush(endpoint));
    let (op, _) = vacancy.fill(owner, Any::Flush(state), Buffer::empty());
    peer.flushes.confirming.push_back(op);
    Some(Started::pending(op))
}

/// The peer has applied so many writes.
#[inline(always)]
pub(super) fn on_flushed(rx: &mut Rx, id: PeerId, writes: u64, taker: &mut impl Taker) {
    match end_lone_flush(rx, id, writes) {
        Some(cookie) => rx.succeed(cookie, Outcome::default(), taker),
        None => rx.peers.wake(id),
    }
}

/// Counts the applied writes. If only a flush by [`try_flush`] waits for them, ends it and gives its cookie.
#[inline(always)]
fn end_lone_flush(rx: &mut Rx, id: PeerId, writes: u64) -> Option<u64> {
    let peer = &mut rx.peers[id];
    peer.order.on_applied(writes);
    let (round, flushes) = (peer.flushes.round?, &mut peer.flushes);
    let lane = round.lane?;
    require!(peer.outbox.is_open() && peer.route.lane() == Some(lane));
    require!(flushes.confirming.len() == 1 && flushes.waiting.is_empty());
    require!(peer.order.has_applied(round.writes) && !peer.order.has_refusal());
    let cookie = flushes.confirming.take_front(
        #[inline(always)]
        |op| Some(rx.ops.take_pristine(id, op.to_wire(), |_| true)?.1),
    )?;
    flushes.round = None;
    rx.connections[lane].ledger.reach_goal();
    Some(cookie)
}

#[inline]
pub(crate) fn flush(tx: &mut Tx, endpoint: EndpointId, cookie: u64) -> Started {
    fence(Ordering::Release);
    let peer = match tx
        .rx
        .endpoints
        .require_open(endpoint)
        .and_then(|it| tx.rx.ops.admit().map(|()| it.0))
    {
        Ok(peer) => peer,
        Err(error) => {
            tx.rx.endpoints.take_loss(endpoint);
            return Started::failed(cookie, error);
        }
    };
    if tx.rx.peers[peer].route.is_ready() && is_clean(tx, peer) {
        return Started::done(cookie);
    }
    tx.rx.connect(peer);
    let id = add(
        tx.rx,
        Owner::program(peer, endpoint, cookie),
        State::Flush(endpoint),
    );
    tx.rx.ops.starting(id)
}

/// Flushes every peer that was used since this last found it clean.
pub(crate) fn flush_all(tx: &mut Tx, cookie: u64) -> Started {
    fence(Ordering::Release);
    let mut peers = tx.rx.peers.take_unflushed();
    peers.retain(|&id| {
        let Some(peer) = tx.rx.peers.get(id) else {
            return false;
        };
        let is_clean = !peer.route.is_searching() && is_clean(tx, id);
        tx.rx.peers[id].outbox.set_flushed(is_clean);
        !is_clean
    });
    let result = tx
        .rx
        .endpoints
        .take_losses()
        .map_or_else(|| tx.rx.ops.admit(), Err);
    let started = match peers.len() {
        0 => Started::ended(cookie, result),
        parts => {
            let owner = Owner::peer(PeerId::default(), Some(cookie));
            let (id, op) = tx
                .rx
                .ops
                .insert(owner, Any::Flush(State::All(parts)), Buffer::empty());
            op.doom(result.err());
            let started = tx.rx.ops.starting(id);
            for &peer in &peers {
                add(tx.rx, Owner::peer(peer, None), State::Part(id));
                super::pending::progress_woken(tx);
            }
            started
        }
    };
    tx.rx.peers.restore_unflushed(peers);
    started
}

pub(crate) fn close(tx: &mut Tx, endpoint: EndpointId, cookie: u64) -> Started {
    let rx = &mut *tx.rx;
    let Some((peer, _)) = rx.endpoints.if_open(endpoint) else {
        let loss = rx.endpoints.take_loss(endpoint);
        if rx.endpoints.failure(endpoint).is_some() {
            rx.remove_endpoint(endpoint);
        }
        return Started::ended(cookie, loss.map_or(Ok(()), Err));
    };
    rx.endpoints.begin_closing(endpoint);
    stream::discard(rx, endpoint);
    let state = Any::Flush(State::Close(endpoint));
    let (id, _) = rx
        .ops
        .insert(Owner::peer(peer, Some(cookie)), state, Buffer::empty());
    let started = rx.ops.starting(id);
    let record = &rx.peers[peer];
    // A client must see its connection accepted before it sees it closed.
    let is_accepting =
        record.session != 0 && record.route.plan().is_some() && record.route.is_searching();
    if !rx.ops.groups().is_idle(endpoint) {
        rx.ops.groups().set_closer(endpoint, id);
    } else if !is_accepting && record.order.is_settled() && is_delivered(tx, peer) {
        tx.rx.finish(id, Ok(()));
    } else {
        confirm_close(tx.rx, id);
    }
    started
}

/// All that a closing endpoint began has ended.
pub(super) fn confirm_close(rx: &mut Rx, id: OpId) {
    if let Some(peer) = rx.ops.live(id).map(|op| op.peer)
        && let Some(record) = rx.peers.get_mut(peer)
    {
        record.flushes.confirming.push_back(id);
        rx.peers.wake(peer);
    }
}

/// Ends the flushes that can end, and says whether any did.
#[inline]
pub(super) fn progress(tx: &mut Tx, id: PeerId) -> bool {
    tx.rx.peers[id].flushes.has_flushes() && confirm(tx, id)
}

fn confirm(tx: &mut Tx, id: PeerId) -> bool {
    let mut moved = false;
    loop {
        let peer = &mut tx.rx.peers[id];
        peer.flushes.promote();
        peer.flushes.is_polling = false;
        // If the peer is going, its end decides.
        if peer.flushes.confirming.is_empty() || !peer.route.is_ready() || peer.life.is_releasing()
        {
            return moved;
        }
        let under_way = peer.flushes.round;
        let round = match under_way {
            Some(round) => round,
            None if owes_frames(tx.rx, id) => {
                tx.rx.peers[id].flushes.is_polling = true;
                return moved;
            }
            None => start_round(tx.rx, id),
        };
        let have_landed = landing::confirm(tx.rx, id, round.puts);
        if !confirm_writes(tx.rx, id, round.writes) || !have_landed {
            return moved;
        }
        let has_reached = reach_goals(tx, id);
        let peer = &mut tx.rx.peers[id];
        peer.flushes.is_polling = !has_reached;
        if !has_reached {
            return moved;
        }
        peer.flushes.round = None;
        for _ in 0..round.flushes {
            let peer = &mut tx.rx.peers[id];
            if let Some(op) = peer
                .flushes
                .confirming
                .pop_front()
                .filter(|&op| tx.rx.ops.live(op).is_some())
            {
                let result = peer.order.take_refusal().map_or(Ok(()), Err);
                tx.rx.finish(op, result);
            }
        }
        moved = true;
    }
}

#[inline]
fn start_round(rx: &mut Rx, id: PeerId) -> Round {
    let puts = landing::started(rx, id);
    let peer = &mut rx.peers[id];
    for connection in peer.route.connections() {
        rx.connections[connection].ledger.set_goal();
    }
    let (flushes, writes) = (peer.flushes.confirming.len(), peer.order.writes());
    *peer.flushes.round.insert(Round {
        flushes,
        writes,
        puts,
        lane: None,
    })
}

/// Whether every connection has delivered what its goal asks. The peer is asked too, since its
/// kernel may hold an acknowledgement back for many milliseconds.
#[inline]
fn reach_goals(tx: &mut Tx, id: PeerId) -> bool {
    let (mut place, mut has_reached) = (0, true);
    while let Some(connection) = tx.rx.peers[id].route.connection(place) {
        place += 1;
        if !tx.rx.connections[connection].ledger.has_reached_goal() {
            tx.wire().observe(connection);
        }
        let ledger = &mut tx.rx.connections[connection].ledger;
        if !ledger.has_reached_goal() {
            has_reached = false;
            if ledger.should_probe() {
                tx.rx.connections.tell(connection, Control::Probe {});
            }
        }
    }
    has_reached
}

/// Asks for the confirmations that [`is_delivered`] lacks, for a worker that is stopping.
pub(crate) fn probe(tx: &mut Tx, id: PeerId) {
    let peer = &tx.rx.peers[id];
    for connection in peer.route.connections() {
        let ledger = &mut tx.rx.connections[connection].ledger;
        if ledger.has_reached_goal() {
            ledger.set_goal();
        }
    }
    reach_goals(tx, id);
}

/// How a flush or a close ends whose peer has gone with `error`.
pub(super) fn verdict(
    state: State,
    (is_confirmed, is_in_order): (bool, bool),
    error: &Error,
) -> Result<()> {
    match state {
        State::Flush(_) if is_confirmed && is_in_order => Ok(()),
        State::Part(_) | State::Close(_) if is_confirmed => Ok(()),
        _ => Err(error.clone()),
    }
}

/// The record of a flush or a close has gone.
pub(super) fn on_end(rx: &mut Rx, state: State, peer: PeerId, error: &Option<Error>) {
    match state {
        State::Flush(endpoint) if error.is_some() => drop(rx.endpoints.take_loss(endpoint)),
        State::Part(all) => {
            let Some(op) = rx.ops.get_mut(all).filter(|op| !op.is_finished()) else {
                return;
            };
            if error.is_some() {
                op.doom(error.clone());
                rx.endpoints.take_losses();
            }
            match &mut op.state {
                Any::Flush(State::All(parts @ 2..)) => *parts -= 1,
                _ => rx.finish(all, Ok(())),
            }
        }
        State::Close(endpoint) => {
            rx.remove_endpoint(endpoint);
            rx.deferred.push_back(Deferred::Closed(peer));
        }
        State::Flush(_) | State::All(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_waits_for_earlier_operations_and_for_no_later_one() {
        let (mut flushes, ids) = (
            Flushes::default(),
            [1, 2].map(|serial| OpId::new(serial, 0)),
        );
        let early = flushes.track();
        flushes.add(ids[0]);
        let middle = flushes.track();
        flushes.add(ids[1]);
        let late = flushes.track();
        assert!(!flushes.untrack(middle) && flushes.confirming().is_empty());
        assert!(flushes.untrack(early) && flushes.confirming().iter().eq(&ids));
        assert!(!flushes.untrack(late) && flushes.open == 0);
    }
}
