//! The records of operations that did not end in the call that started them.
//!
//! An operation is *finished* when its result is decided. It is *reported*, and its record goes,
//! once nothing *holds* its buffer any more: neither a plugin nor a retransmit queue.
//!
//! A record is *pristine* until it is first borrowed for a change. Nothing then holds it, lists it or
//! has failed it, so the answer that it waits for can end it in a few steps.

mod ending;
mod groups;

use super::bulk::Transfer;
use super::pieces::Pieces;
use super::{atomic, eager, flush, message, rma, rndv, stream, tag};
use crate::event::{Operation, Outcome, Started, Waiting};
use crate::hint::{require, usually};
use crate::ids::{EndpointId, MessageId, OpId, PeerId};
use crate::memory::{Block, Buffer, Headroom, Lease, Use};
use crate::{Error, Result};
use groups::Groups;
use slotmap::Key;
use std::ops::{Index, IndexMut};

/// The protocol that an operation is in, and how far that has come.
#[repr(u8)]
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
    /// Its id as frames carry it while it is pristine, or else 0.
    pristine_as: u64,
    /// Its place in the list of its endpoint or peer.
    place: Option<u32>,
    /// Whether the record's index is in `Roll::unlisted`.
    is_noted: bool,
    next_vacant: u32,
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
            pristine_as: 0,
            place: None,
            is_noted: false,
            next_vacant: NONE,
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

/// An index that no record has.
const NONE: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Ops {
    /// A record stays in place when its operation ends, and owns nothing until it is used again.
    all: Vec<Op>,
    roll: Roll,
    groups: Groups,
    headroom: Headroom,
}

/// Which records are in use.
struct Roll {
    first_vacant: u32,
    in_use: u32,
    /// The records that were filled since the groups were last read. Most operations end before that.
    unlisted: Vec<u32>,
    serial: u64,
    newest: usize,
}

impl Default for Roll {
    fn default() -> Self {
        Self {
            first_vacant: NONE,
            in_use: 0,
            unlisted: Vec::new(),
            serial: 0,
            newest: 0,
        }
    }
}

impl Roll {
    #[inline(always)]
    fn vacate(&mut self, op: &mut Op, index: usize) {
        (op.id, op.pristine_as, op.next_vacant) = (None, 0, self.first_vacant);
        (self.first_vacant, self.in_use) = (index as u32, self.in_use - 1);
    }
}

/// A vacant record, with the id that it gets when it is filled.
pub(super) struct Vacancy<'a> {
    pub id: OpId,
    op: &'a mut Op,
    index: usize,
    roll: &'a mut Roll,
}

impl<'a> Vacancy<'a> {
    /// Makes it a pristine record. The caller may set its segment, its outcome and how it can be
    /// overtaken.
    #[inline(always)]
    pub fn fill(self, owner: Owner, state: State, buffer: Buffer) -> (OpId, &'a mut Op) {
        let Self {
            id,
            op,
            index,
            roll,
        } = self;
        (roll.first_vacant, roll.newest) = (op.next_vacant, index);
        (roll.serial, roll.in_use) = (roll.serial + 1, roll.in_use + 1);
        op.pristine_as = if buffer.is_bare() { id.to_wire() } else { 0 };
        (op.transfer.length, op.outcome) = (buffer.len(), Outcome::default());
        // A vacant record has nothing to drop.
        std::mem::forget(std::mem::replace(&mut op.state, state));
        std::mem::forget(std::mem::replace(&mut op.buffer, buffer));
        (op.id, op.peer, op.cookie, op.endpoint) =
            (Some(id), owner.peer, owner.cookie, owner.endpoint);
        if !op.is_noted {
            note(&mut roll.unlisted, op, index);
        }
        (id, op)
    }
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
        self.roll.in_use as usize
    }

    /// Makes room for one more of the program's or a peer's.
    #[inline(always)]
    pub fn admit(&mut self) -> Result<()> {
        match self.all.len() {
            _ if self.roll.first_vacant != NONE => Ok(()),
            count if count >= OpId::MOST / 2 => Err(too_many()),
            count => self.headroom.admit(count).map(|()| self.grow()),
        }
    }

    /// Checks that there is room for an answer to a peer that has so many waiting to be sent.
    #[inline(always)]
    pub fn admit_reply(&mut self, queued: usize) -> Result<()> {
        self.headroom.admit(queued)
    }

    /// The record that the next operation will have, unless the table must grow first.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_>> {
        let index = self.roll.first_vacant as usize;
        Some(Vacancy {
            op: usually!(self.all.get_mut(index)),
            id: OpId::new(self.roll.serial + 1, index),
            index,
            roll: &mut self.roll,
        })
    }

    #[inline(always)]
    pub fn insert(&mut self, owner: Owner, state: State, buffer: Buffer) -> (OpId, &mut Op) {
        if self.roll.first_vacant == NONE {
            self.grow();
        }
        let vacancy = self.vacancy().expect("the table has a vacant record");
        let (id, op) = vacancy.fill(owner, state, buffer);
        op.pristine_as = 0;
        (id, op)
    }

    #[inline(never)]
    fn grow(&mut self) {
        self.roll.first_vacant = self.all.len() as u32;
        self.all.push(Op::vacant());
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
        let op = (self.all.get_mut(id.index())).filter(|op| op.id == Some(id))?;
        op.pristine_as = 0;
        Some(op)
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

    /// Makes the record that a peer names vacant, if it is pristine and `wanted`. Gives its id,
    /// its cookie and what it holds, for the caller to end it.
    #[inline(always)]
    pub fn take_pristine(
        &mut self,
        peer: PeerId,
        wire: u64,
        wanted: impl FnOnce(&Op) -> bool,
    ) -> Option<(OpId, u64, &mut Op)> {
        let index = OpId::index_in(wire);
        let op = usually!(self.all.get_mut(index));
        require!(op.pristine_as == wire && op.peer == peer && wanted(op));
        let (cookie, id) = (usually!(op.cookie), usually!(op.id));
        self.roll.vacate(op, index);
        Some((id, cookie, op))
    }

    /// Counts the operations that have ever had a record.
    pub fn serial(&self) -> u64 {
        self.roll.serial
    }

    /// The peers that operations are waiting for, among so many records around the newest.
    pub fn awaited(&self, records: usize) -> impl Iterator<Item = PeerId> {
        let (older, newer) = self
            .all
            .split_at(self.roll.newest.saturating_sub(records / 2));
        let waits = |op: &&Op| {
            op.id.is_some() && !matches!(op.state, State::Stream(stream::State::Receiving { .. }))
        };
        (newer.iter().chain(older).take(records).filter(waits)).map(|op| op.peer)
    }

    /// The operations by endpoint and by peer.
    pub fn groups(&mut self) -> &mut Groups {
        for index in self.roll.unlisted.drain(..) {
            let op = &mut self.all[index as usize];
            (op.is_noted, op.pristine_as) = (false, 0);
            op.place = (op.id).and_then(|id| self.groups.add(op.endpoint, op.peer, id));
        }
        &mut self.groups
    }

    #[inline(always)]
    pub fn add_unrecorded(&mut self, endpoint: EndpointId) {
        self.groups.add_unrecorded(endpoint);
    }

    /// Gives the close that waited for no more than this. Nothing starts on a closing endpoint, so
    /// all that it has is listed.
    #[inline(always)]
    pub fn remove_unrecorded(&mut self, endpoint: EndpointId) -> Option<OpId> {
        self.groups.remove_unrecorded(endpoint)
    }

    /// Forgets an endpoint. What is still under way becomes its peer's.
    pub fn forget_endpoint(&mut self, endpoint: EndpointId) {
        for id in self.groups().forget_endpoint(endpoint) {
            let place = self
                .groups
                .add(EndpointId::null(), self.all[id.index()].peer, id);
            (self[id].endpoint, self[id].place) = (EndpointId::null(), place);
        }
    }

    /// The cookies of all that the program waits for, which stop being reported.
    pub fn take_cookies(&mut self) -> Vec<u64> {
        let ops = self.all.iter_mut();
        Vec::from_iter(ops.filter_map(|op| op.id.and(op.cookie.take()).filter(|_| !op.is_starting)))
    }

    /// Makes an operation's record vacant, and gives the close that waited for no more than that.
    #[inline(always)]
    fn vacate(&mut self, id: OpId) -> Option<OpId> {
        let op = &mut self.all[id.index()];
        self.roll.vacate(op, id.index());
        let (owner, place) = ((op.endpoint, op.peer), op.place.take()?);
        (self.groups).remove(owner, (id, place), |moved| {
            self.all[moved.index()].place = Some(place)
        })
    }
}

#[cold]
#[inline(never)]
fn note(unlisted: &mut Vec<u32>, op: &mut Op, index: usize) {
    op.is_noted = true;
    unlisted.push(index as u32);
}

#[cold]
fn too_many() -> Error {
    let text = format!(
        "the worker has {} operations under way; wait for some to end",
        OpId::MOST / 2
    );
    Error::new(crate::ErrorKind::Exhausted, text)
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
    fn a_record_is_pristine_until_it_is_changed_or_listed() {
        let (mut ops, peer) = (Ops::default(), SlotMap::with_key().insert(()));
        let touches: [fn(&mut Ops, OpId); 2] =
            [|ops, id| ops[id].hold(), |ops, _| _ = ops.groups()];
        for touch in touches {
            ops.admit().unwrap();
            let (vacancy, state) = (ops.vacancy().unwrap(), State::Claiming(MessageId::null()));
            let (id, op) = vacancy.fill(Owner::peer(peer, None), state, Buffer::empty());
            assert_eq!(op.pristine_as, id.to_wire());
            touch(&mut ops, id);
            assert_eq!(ops.live(id).unwrap().pristine_as, 0);
        }
        assert_eq!(ops.groups().of_peer(peer).len(), 2);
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
        ops.groups().set_closer(endpoint, closer);
        assert_eq!(ops.vacate(first), None);
        assert_eq!(ops.groups().of_endpoint(endpoint), [second]);
        assert_eq!(ops.remove_unrecorded(endpoint), None);
        assert_eq!(ops.vacate(second), Some(closer));
        assert_eq!(ops.groups().of_peer(peer), [closer]);
    }
}
