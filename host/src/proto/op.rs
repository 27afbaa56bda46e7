//! The records of operations that did not end in the call that started them.
//!
//! An operation is *finished* when its result is decided. It is *reported*, and its record goes,
//! once nothing *holds* its buffer any more: neither a plugin nor a retransmit queue.

use super::bulk::{Remote, Transfer};
use super::pieces::Pieces;
use super::{Rx, atomic, eager, flush, gpu, message, rma, rndv, stream, tag};
use crate::event::{Completion, Event, Operation, Outcome, Started, Waiting};
use crate::ids::{EndpointId, MessageId, OpId, PeerId};
use crate::memory::{Block, Buffer, Headroom, Lease, Use};
use crate::{Error, Result};
use slotmap::{Key, SecondaryMap};
use std::ops::{Index, IndexMut};

/// The protocol that an operation is in, and how far that has come.
pub(super) enum State {
    /// A message of which nothing has left, so that its protocol is still open.
    Queued(message::Outgoing),
    /// A receive of a held message whose bytes are still arriving.
    Claiming(MessageId),
    Eager(eager::State),
    Rndv(rndv::State),
    Stream(stream::State),
    Rma(rma::State),
    Atomic(atomic::State),
    Flush(flush::State),
}

pub(super) struct Op {
    pub state: State,
    pub peer: PeerId,
    /// Before `buffer`, as devices must let go first.
    pub leases: Vec<Lease>,
    pub buffer: Buffer,
    /// Bytes of the engine's own that leave with it: a user header, then an offer.
    pub prefix: Block,
    pub transfer: Transfer,
    pub outcome: Outcome,
    /// Which flushes wait for it.
    pub segment: Option<u64>,
    /// Set while it is a one-sided access that later operations could overtake.
    pub overtakable: Option<Use>,
    /// The number under which it waited as a posted receive, or 0.
    pub posted: u64,
    /// The held message whose bytes it fetches.
    pub fills: Option<tag::Refill>,
    /// Set if the caller packs or unpacks the bytes piece by piece.
    pub pieces: Option<Box<Pieces>>,
    /// `None` while the record is vacant.
    id: Option<OpId>,
    /// `None` for the engine's own operations, which end in silence.
    cookie: Option<u64>,
    /// Null if it is the peer's alone.
    endpoint: EndpointId,
    /// Its place in the list of its endpoint or peer.
    place: u32,
    holds: u32,
    error: Option<Error>,
    is_finished: bool,
    /// The call that started it is still running, and will report its end.
    is_starting: bool,
    is_buffer_lost: bool,
}

impl Op {
    fn vacant() -> Self {
        Self {
            state: State::Claiming(MessageId::null()),
            peer: PeerId::null(),
            leases: Vec::new(),
            buffer: Buffer::empty(),
            prefix: Block::default(),
            transfer: Transfer::of(0),
            outcome: Outcome::default(),
            segment: None,
            overtakable: None,
            posted: 0,
            fills: None,
            pieces: None,
            id: None,
            cookie: None,
            endpoint: EndpointId::null(),
            place: 0,
            holds: 0,
            error: None,
            is_finished: false,
            is_starting: false,
            is_buffer_lost: false,
        }
    }

    /// Whether it has anything to drop or to undo that most operations have not.
    #[inline(always)]
    fn has_belongings(&self) -> bool {
        let has_memory =
            !self.buffer.is_bare() || self.leases.capacity() > 0 || !self.prefix.is_empty();
        let has_parts =
            self.transfer.remote.is_some() || self.fills.is_some() || self.pieces.is_some();
        has_memory
            || has_parts
            || self.posted != 0
            || self.is_buffer_lost
            || matches!(self.state, State::Rma(rma::State::Serving(_)))
    }

    #[inline(always)]
    pub fn is_held(&self) -> bool {
        self.holds > 0
    }

    #[inline(always)]
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Whether it will end with an error, whatever happens.
    pub fn is_doomed(&self) -> bool {
        self.error.is_some()
    }

    pub fn is_buffer_lost(&self) -> bool {
        self.is_buffer_lost
    }

    pub fn cookie(&self) -> Option<u64> {
        self.cookie
    }

    /// Makes it the engine's own, and gives the cookie by which to tell the program.
    pub fn take_cookie(&mut self) -> Option<u64> {
        self.cookie.take()
    }

    /// Decides that it will end with an error, although it goes on for now.
    pub fn doom(&mut self, error: Option<Error>) {
        self.error = error.or(self.error.take());
    }

    #[inline(always)]
    pub fn hold(&mut self) {
        self.holds += 1;
    }

    #[inline(always)]
    pub fn unhold(&mut self) {
        self.holds -= 1;
    }

    pub fn lose_buffer(&mut self) {
        self.is_buffer_lost = true;
    }
}

/// What is under way on one endpoint.
#[derive(Default)]
struct Group {
    ops: Vec<OpId>,
    /// Sends that a plugin holds, and that have no record.
    unrecorded: usize,
    /// The close that waits for them all.
    closer: Option<OpId>,
}

#[derive(Default)]
pub(super) struct Ops {
    /// A record stays in place when its operation ends, and owns nothing until it is used again.
    all: Vec<Op>,
    vacant: Vec<u32>,
    /// Each operation is listed once, so that a close or a failure looks only at its own.
    by_endpoint: SecondaryMap<EndpointId, Group>,
    by_peer: SecondaryMap<PeerId, Vec<OpId>>,
    serial: u64,
    newest: usize,
    headroom: Headroom,
}

/// Whose an operation is.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub peer: PeerId,
    pub endpoint: EndpointId,
    pub cookie: Option<u64>,
}

impl Owner {
    #[inline(always)]
    pub fn program(peer: PeerId, endpoint: EndpointId, cookie: u64) -> Self {
        let cookie = Some(cookie);
        Self {
            peer,
            endpoint,
            cookie,
        }
    }

    #[inline(always)]
    pub fn peer(peer: PeerId, cookie: Option<u64>) -> Self {
        Self {
            peer,
            endpoint: EndpointId::null(),
            cookie,
        }
    }
}

impl Ops {
    pub fn len(&self) -> usize {
        self.all.len() - self.vacant.len()
    }

    /// Checks that there is room for one more of the program's or a peer's.
    #[inline(always)]
    pub fn admit(&mut self) -> Result<()> {
        match self.all.len() {
            _ if !self.vacant.is_empty() => Ok(()),
            count if count >= OpId::MOST / 2 => Err(too_many()),
            count => self.headroom.admit(count),
        }
    }

    /// Checks that there is room for an answer to a peer that has so many waiting to be sent.
    #[inline(always)]
    pub fn admit_reply(&mut self, queued: usize) -> Result<()> {
        self.headroom.admit(queued)
    }

    /// The id of the next record.
    #[inline(always)]
    pub fn next_id(&self) -> OpId {
        OpId::new(
            self.serial + 1,
            self.vacant
                .last()
                .map_or(self.all.len(), |&index| index as usize),
        )
    }

    #[inline(always)]
    pub fn insert(&mut self, owner: Owner, state: State, buffer: Buffer) -> (OpId, &mut Op) {
        self.serial += 1;
        let index = self
            .vacant
            .pop()
            .map_or_else(|| self.grow(), |index| index as usize);
        let id = OpId::new(self.serial, index);
        self.newest = index;
        let place = self.list(owner.endpoint, owner.peer, id);
        let op = &mut self.all[index];
        // A vacant record has nothing to drop.
        std::mem::forget(std::mem::replace(
            &mut op.transfer,
            Transfer::of(buffer.len()),
        ));
        std::mem::forget(std::mem::replace(&mut op.state, state));
        std::mem::forget(std::mem::replace(&mut op.buffer, buffer));
        (op.id, op.peer, op.cookie, op.endpoint, op.place) =
            (Some(id), owner.peer, owner.cookie, owner.endpoint, place);
        (op.outcome, op.is_finished, op.is_starting) = (Outcome::default(), false, false);
        (id, op)
    }

    #[inline(never)]
    fn grow(&mut self) -> usize {
        self.all.push(Op::vacant());
        self.all.len() - 1
    }

    /// Leaves the report of an operation's end to the call that is starting it.
    #[inline(always)]
    pub fn starting(&mut self, id: OpId) -> Started {
        self[id].is_starting = true;
        Started::Pending(Operation(Waiting::Op(id)))
    }

    #[inline(always)]
    pub fn get(&self, id: OpId) -> Option<&Op> {
        self.all.get(id.index()).filter(|op| op.id == Some(id))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: OpId) -> Option<&mut Op> {
        self.all.get_mut(id.index()).filter(|op| op.id == Some(id))
    }

    /// An operation that has not finished.
    #[inline(always)]
    pub fn live(&self, id: OpId) -> Option<&Op> {
        self.get(id).filter(|op| !op.is_finished)
    }

    /// The unfinished operation that a peer names, if it is one that the peer has a part in.
    #[inline(always)]
    pub fn named_by(&self, peer: PeerId, wire: u64) -> Option<OpId> {
        let op = self.all.get(OpId::index_in(wire))?;
        op.id
            .filter(|id| id.to_wire() == wire && op.peer == peer && !op.is_finished)
    }

    /// Counts the operations that have ever had a record.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// The peers that operations are waiting for, among so many records around the newest.
    pub fn awaited(&self, records: usize) -> impl Iterator<Item = PeerId> {
        let (older, newer) = self.all.split_at(self.newest.saturating_sub(records / 2));
        let waits = |op: &&Op| {
            op.id.is_some() && !matches!(op.state, State::Stream(stream::State::Receiving { .. }))
        };
        (newer.iter().chain(older).take(records).filter(waits)).map(|op| op.peer)
    }

    pub fn of_endpoint(&self, endpoint: EndpointId) -> &[OpId] {
        self.by_endpoint.get(endpoint).map_or(&[], |it| &it.ops)
    }

    /// Those that belong to no endpoint, such as matched receives.
    pub fn of_peer(&self, peer: PeerId) -> &[OpId] {
        self.by_peer.get(peer).map_or(&[], Vec::as_slice)
    }

    #[inline(always)]
    pub fn add_unrecorded(&mut self, endpoint: EndpointId) {
        if let Some(group) = self.by_endpoint.entry(endpoint) {
            group.or_default().unrecorded += 1;
        }
    }

    /// Gives the close that waited for no more than this.
    #[inline(always)]
    pub fn remove_unrecorded(&mut self, endpoint: EndpointId) -> Option<OpId> {
        let group = self.by_endpoint.get_mut(endpoint)?;
        group.unrecorded -= 1;
        group.take_closer()
    }

    pub fn is_idle(&self, endpoint: EndpointId) -> bool {
        self.by_endpoint.get(endpoint).is_none_or(Group::is_idle)
    }

    pub fn closer(&self, endpoint: EndpointId) -> Option<OpId> {
        self.by_endpoint.get(endpoint)?.closer
    }

    /// Has a close wait for an endpoint that is not idle.
    pub fn set_closer(&mut self, endpoint: EndpointId, closer: OpId) {
        self.by_endpoint[endpoint].closer = Some(closer);
    }

    /// Forgets an endpoint. What is still under way becomes its peer's.
    pub fn forget_endpoint(&mut self, endpoint: EndpointId) {
        for id in self.by_endpoint.remove(endpoint).unwrap_or_default().ops {
            let place = self.list(EndpointId::null(), self[id].peer, id);
            (self[id].endpoint, self[id].place) = (EndpointId::null(), place);
        }
    }

    pub fn forget_peer(&mut self, peer: PeerId) {
        self.by_peer.remove(peer);
    }

    /// The cookies of all that the program waits for, which stop being reported.
    pub fn take_cookies(&mut self) -> Vec<u64> {
        let ops = self.all.iter_mut();
        Vec::from_iter(ops.filter_map(|op| op.id.and(op.cookie.take()).filter(|_| !op.is_starting)))
    }

    #[inline(always)]
    fn list(&mut self, endpoint: EndpointId, peer: PeerId, id: OpId) -> u32 {
        let list = match self.by_endpoint.get_mut(endpoint) {
            Some(group) => &mut group.ops,
            None => match self.new_list(endpoint, peer) {
                Some(list) => list,
                None => return u32::MAX,
            },
        };
        list.push(id);
        list.len() as u32 - 1
    }

    #[inline(never)]
    fn new_list(&mut self, endpoint: EndpointId, peer: PeerId) -> Option<&mut Vec<OpId>> {
        match self.by_endpoint.entry(endpoint) {
            Some(group) => Some(&mut group.or_default().ops),
            None => Some(self.by_peer.entry(peer)?.or_default()),
        }
    }

    /// Makes an operation's record vacant, and gives the close that waited for no more than that.
    #[inline(always)]
    fn vacate(&mut self, id: OpId) -> Option<OpId> {
        let op = &mut self.all[id.index()];
        let (endpoint, peer, place) = (op.endpoint, op.peer, op.place);
        op.id = None;
        self.vacant.push(id.index() as u32);
        let mut group = self.by_endpoint.get_mut(endpoint);
        let list = match &mut group {
            Some(group) => &mut group.ops,
            None => self.by_peer.get_mut(peer)?,
        };
        if list.get(place as usize) == Some(&id) {
            list.swap_remove(place as usize);
            if let Some(moved) = list.get(place as usize) {
                self.all[moved.index()].place = place;
            }
        }
        group?.take_closer()
    }
}

#[cold]
fn too_many() -> Error {
    let text = format!(
        "the worker has {} operations under way; wait for some to end",
        OpId::MOST / 2
    );
    Error::new(crate::ErrorKind::Exhausted, text)
}

impl Group {
    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.ops.is_empty() && self.unrecorded == 0
    }

    #[inline(always)]
    fn take_closer(&mut self) -> Option<OpId> {
        self.closer.filter(|_| self.is_idle())?;
        self.closer.take()
    }
}

impl Index<OpId> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Op {
        self.get(id)
            .expect("an operation that is in use has a record")
    }
}

impl IndexMut<OpId> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Op {
        self.get_mut(id)
            .expect("an operation that is in use has a record")
    }
}

impl Rx {
    /// Decides how an operation ends. The first failure stands.
    #[inline(always)]
    pub(super) fn finish(&mut self, id: OpId, result: Result<()>) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        if let Err(error) = result
            && (!op.is_finished || op.error.is_none())
        {
            op.error = Some(error);
        }
        op.is_finished = true;
        self.report_if_free(id);
    }

    /// Reports an operation if it has finished and nothing holds it.
    #[inline(never)]
    pub(super) fn report_if_free(&mut self, id: OpId) {
        if self.ops.get(id).is_some_and(|op| !op.is_starting)
            && let Some(completion) = self.remove_if_free(id)
        {
            self.events.push_with(|| Event::Completed(completion));
        }
    }

    /// What a call says of an operation that it started, once it has sent what it could.
    #[inline(always)]
    pub fn conclude(&mut self, started: Started) -> Started {
        let Started::Pending(Operation(Waiting::Op(id))) = started else {
            return started;
        };
        let Some(op) = self.ops.get_mut(id).filter(|op| op.is_starting) else {
            return started;
        };
        op.is_starting = false;
        if op.is_finished {
            self.end_in_call(id)
        } else {
            started
        }
    }

    #[inline(never)]
    fn end_in_call(&mut self, id: OpId) -> Started {
        // Its end must come after the events of its pieces.
        if self.ops[id].pieces.is_some() {
            self.report_if_free(id);
            return Started::pending(id);
        }
        self.remove_if_free(id)
            .map_or(Started::pending(id), Started::Ended)
    }

    #[inline(always)]
    fn remove_if_free(&mut self, id: OpId) -> Option<Completion> {
        let op = self.ops.get(id).filter(|op| !op.is_held())?;
        let has_belongings = op.has_belongings();
        if !(if has_belongings {
            self.may_let_go(id)
        } else {
            op.is_finished
        }) {
            return None;
        }
        let closer = self.ops.vacate(id);
        let op = &mut self.ops.all[id.index()];
        let (peer, cookie, segment) = (op.peer, op.cookie, op.segment.take());
        let (outcome, error, buffer_lost) = (op.outcome, op.error.take(), op.is_buffer_lost);
        let flush = if let State::Flush(state) = op.state {
            Some(state)
        } else {
            None
        };
        if let Some(access) = op.overtakable.take()
            && let Some(peer) = self.peers.get_mut(peer)
        {
            peer.order.on_end(id, access);
            peer.outbox.set_writing(peer.order.is_writing());
        }
        if has_belongings {
            self.let_go(id, &error);
        }
        if let Some(segment) = segment {
            flush::untrack(self, peer, segment);
        }
        if let Some(closer) = closer {
            flush::confirm_close(self, closer);
        }
        if let Some(state) = flush {
            flush::on_end(self, state, peer, &error);
        }
        Some(Completion {
            cookie: cookie?,
            outcome,
            error,
            buffer_lost,
        })
    }

    #[inline(never)]
    fn may_let_go(&mut self, id: OpId) -> bool {
        if self.ops[id].fills.is_some() {
            tag::free_buffer_if_due(self, id);
        }
        self.ops[id].is_finished && gpu::copies_have_ended(self, id)
    }

    /// Empties a record that has just become vacant.
    #[inline(never)]
    fn let_go(&mut self, id: OpId, error: &Option<Error>) {
        let mut op = std::mem::replace(&mut self.ops.all[id.index()], Op::vacant());
        let (refill, is_buffer_lost) = (op.fills.take(), op.is_buffer_lost);
        if op.posted != 0 {
            self.tags.forget_matched(op.posted);
        }
        if let Some(Remote::Offer(_)) = op.transfer.remote {
            rndv::adaptive::on_end(self, op.peer, id, error.is_none());
        }
        if is_buffer_lost {
            std::mem::forget(op);
        } else {
            self.pool.give(std::mem::take(&mut op.prefix));
            op.pieces
                .take()
                .into_iter()
                .for_each(|it| it.recycle(&mut self.pool));
            drop(op);
        }
        if let Some(refill) = refill {
            tag::on_refilled(self, refill, error.clone(), is_buffer_lost);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use slotmap::SlotMap;

    fn add(ops: &mut Ops, owner: Owner) -> OpId {
        let state = State::Claiming(MessageId::null());
        ops.insert(owner, state, Buffer::empty()).0
    }

    #[test]
    fn neither_an_old_id_nor_another_peer_finds_a_record() {
        let (mut ops, mut peers) = (Ops::default(), SlotMap::with_key());
        let [peer, other] = [(); 2].map(|()| peers.insert(()));
        let old = add(&mut ops, Owner::peer(peer, None));
        ops.vacate(old);
        let new = add(&mut ops, Owner::peer(peer, None));
        assert!(old < new && old.index() == new.index() && ops.get(old).is_none());
        let asks = [
            (peer, new.to_wire()),
            (other, new.to_wire()),
            (peer, old.to_wire()),
            (peer, 0),
        ];
        assert_eq!(
            asks.map(|it| ops.named_by(it.0, it.1)),
            [Some(new), None, None, None]
        );
    }

    #[test]
    fn a_close_is_due_when_the_last_of_its_endpoints_work_ends() {
        let (mut ops, endpoint) = (Ops::default(), SlotMap::with_key().insert(()));
        let peer = SlotMap::with_key().insert(());
        let owner = Owner {
            endpoint,
            ..Owner::peer(peer, None)
        };
        let [first, second] = [(); 2].map(|()| add(&mut ops, owner));
        let closer = add(&mut ops, Owner::peer(peer, None));
        ops.add_unrecorded(endpoint);
        ops.set_closer(endpoint, closer);
        assert_eq!(ops.vacate(first), None);
        assert_eq!(ops.of_endpoint(endpoint), [second]);
        assert_eq!(ops.remove_unrecorded(endpoint), None);
        assert_eq!(ops.vacate(second), Some(closer));
        assert_eq!(ops.of_peer(peer), [closer]);
    }
}
