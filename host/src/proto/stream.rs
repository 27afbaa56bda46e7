//! Streams of bytes, one each way between the nth endpoints that two workers made to each other.
//!
//! ```text
//! Stream ──► Stream ──► … StreamEnd ──►      each paid for with credit
//! ```

mod gaps;
mod writing;

pub(crate) use writing::{end, send, try_send};
pub(super) use writing::{note_cut, step};

use super::op::{Op, Ops, Owner, State as Any};
use super::{Fault, Rx, credit, gpu};
use crate::event::{Completion, Outcome, Started, Taker};
use crate::flow::cost;
use crate::hint::{require, unlikely, usually};
use crate::ids::{EndpointId, OpId, PeerId};
use crate::memory::{Block, Buffer};
use crate::queue::Queue;
use crate::wireup::Holder;
use crate::{Error, ErrorKind, Result};
use gaps::Gaps;
use slotmap::SecondaryMap;
use std::collections::VecDeque;
use std::ops::Deref;

#[derive(Clone, Copy)]
pub(super) enum State {
    /// A send that waits behind the operations started before it. One of no bytes ends the stream.
    Queued {
        channel: u64,
    },
    Sending {
        channel: u64,
    },
    /// A receive that ends with `at_least` bytes, and takes only whole units.
    Receiving {
        endpoint: EndpointId,
        at_least: usize,
        unit: usize,
    },
}

/// Bytes of a stream, as they arrived.
#[derive(Debug)]
pub struct StreamChunk {
    bytes: Vec<u8>,
    start: usize,
}

impl Deref for StreamChunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

/// Bytes that wait for a receive.
struct Chunk {
    bytes: Block,
    /// How many of them have been read.
    start: usize,
    /// Where they are in the stream.
    offset: u64,
    /// Whose credit they hold.
    peer: PeerId,
}

#[derive(Default)]
struct Stream {
    chunks: VecDeque<Chunk>,
    buffered: usize,
    /// The bytes that have ever come.
    arrived: u64,
    receives: Queue<OpId>,
    gaps: Gaps,
    is_listed: bool,
    /// Whether this side, and whether the peer, has said that it sends no more.
    is_shut: bool,
    has_ended: bool,
}

#[derive(Default)]
pub(super) struct Streams {
    all: SecondaryMap<EndpointId, Stream>,
    /// The endpoints that have got bytes since they were last reported.
    ready: VecDeque<EndpointId>,
}

impl Streams {
    #[inline(always)]
    fn of(&mut self, id: EndpointId) -> &mut Stream {
        if !self.all.contains_key(id) {
            self.add(id);
        }
        &mut self.all[id]
    }

    #[cold]
    fn add(&mut self, id: EndpointId) {
        self.all.insert(id, Stream::default());
    }

    #[inline(always)]
    fn is_shut(&self, id: EndpointId) -> bool {
        self.all.get(id).is_some_and(|stream| stream.is_shut)
    }

    pub fn has_bytes(&self, id: EndpointId) -> bool {
        self.all.get(id).is_some_and(|stream| stream.buffered > 0)
    }
}

#[cold]
fn ended_by(who: &str) -> Error {
    Error::new(ErrorKind::Closed, format!("{who} has shut the stream down"))
}

/// Charges a frame, and finds its endpoint unless that was closed here.
#[inline(always)]
fn admit(
    rx: &mut Rx,
    (peer, channel): (PeerId, u64),
    length: usize,
) -> Result<Option<EndpointId>, Fault> {
    credit::charge(rx, peer, cost(length))?;
    Ok(match rx.endpoints.find(peer, channel) {
        Some((id, _)) => Some(id),
        None if channel < rx.endpoints.next_channel(peer) => {
            credit::replenish(rx, peer);
            None
        }
        None => {
            rx.endpoints.admit()?;
            Some(rx.endpoints.on_channel(peer, channel, Holder::Nobody))
        }
    })
}

pub(super) fn on_end(rx: &mut Rx, peer: PeerId, channel: u64) -> Result<(), Fault> {
    if let Some(id) = admit(rx, (peer, channel), 0)? {
        rx.streams.of(id).has_ended = true;
        end_receives(rx, id, &ended_by("the peer"));
        credit::replenish(rx, peer);
    }
    Ok(())
}

#[inline(always)]
pub(super) fn on_stream(
    rx: &mut Rx,
    (peer, channel): (PeerId, u64),
    payload: &[u8],
    taker: &mut impl Taker,
) -> Result<(), Fault> {
    match end_oldest(rx, (peer, channel), payload) {
        Some((cookie, outcome)) => rx.succeed(cookie, outcome, taker),
        None => {
            unlikely();
            return take_in(rx, peer, channel, payload);
        }
    }
    Ok(())
}

/// Ends the oldest receive if it is pristine, and these bytes both fit and satisfy it.
#[inline(always)]
fn end_oldest(
    rx: &mut Rx,
    (peer, channel): (PeerId, u64),
    payload: &[u8],
) -> Option<(u64, Outcome)> {
    let (id, _) = usually!(rx.endpoints.find(peer, channel));
    let (stream, length) = (usually!(rx.streams.all.get_mut(id)), payload.len());
    require!(stream.buffered == 0);
    let (account, sequence) = (&mut rx.peers[peer].receive_credit, stream.arrived);
    let (_, cookie, op) = stream.receives.take_front(
        #[inline(always)]
        |oldest| {
            rx.ops.take_pristine(
                peer,
                oldest.to_wire(),
                #[inline(always)]
                |op| is_ended_by(op, length) && account.charge_if_ample(cost(length)),
            )
        },
    )?;
    stream.gaps.note_read(sequence, length);
    stream.arrived += length as u64;
    op.buffer.fill(payload);
    let outcome = Outcome {
        sequence,
        ..Outcome::of(length, 0)
    };
    Some((cookie, outcome))
}

#[inline(always)]
fn is_ended_by(op: &Op, length: usize) -> bool {
    let Any::Stream(State::Receiving { at_least, unit, .. }) = op.state else {
        return false;
    };
    unit == 1 && at_least <= length && length <= op.buffer.len()
}

#[inline(never)]
fn take_in(rx: &mut Rx, peer: PeerId, channel: u64, mut payload: &[u8]) -> Result<(), Fault> {
    let Some(id) = admit(rx, (peer, channel), payload.len())? else {
        return Ok(());
    };
    // Straight into waiting receives, where no earlier bytes are ahead and none can be left over.
    while !payload.is_empty()
        && let stream = rx.streams.of(id)
        && let (Some(&op), 0) = (stream.receives.front(), stream.buffered)
        && let Any::Stream(State::Receiving { unit: 1, .. }) = rx.ops[op].state
    {
        let taken = append(&mut rx.ops[op], stream.arrived, payload);
        stream.gaps.note_read(stream.arrived, taken);
        stream.arrived += taken as u64;
        payload = &payload[taken..];
        end_if_satisfied(rx, id, op);
    }
    if !payload.is_empty() {
        let (bytes, stream) = (rx.pool.copy(&[payload])?, rx.streams.of(id));
        let offset = stream.arrived;
        stream.arrived += payload.len() as u64;
        keep(
            rx,
            id,
            Chunk {
                bytes,
                start: 0,
                offset,
                peer,
            },
        );
        feed(rx, id);
    }
    credit::replenish(rx, peer);
    Ok(())
}

/// Adds bytes to those that wait, in their place.
#[inline]
fn keep(rx: &mut Rx, id: EndpointId, chunk: Chunk) {
    credit::hold(rx, chunk.peer, cost(chunk.bytes.len()));
    let stream = rx.streams.of(id);
    stream.buffered += chunk.bytes.len();
    match stream.chunks.back() {
        Some(last) if last.offset + last.start as u64 > chunk.offset => {
            let place = stream
                .chunks
                .partition_point(|it| it.offset + (it.start as u64) < chunk.offset);
            stream.chunks.insert(place, chunk);
        }
        _ => stream.chunks.push_back(chunk),
    }
}

/// Appends to a receive what fits of the bytes at `offset`, and gives how much that was.
#[inline(always)]
fn append(op: &mut Op, offset: u64, bytes: &[u8]) -> usize {
    let filled = op.outcome.length;
    let taken = bytes.len().min(op.buffer.len() - filled);
    if filled == 0 {
        op.buffer.fill(&bytes[..taken]);
        op.outcome.sequence = offset;
    } else {
        op.buffer.write(filled, &bytes[..taken]);
    }
    op.outcome.length += taken;
    taken
}

/// Ends the oldest receive if it has enough.
#[inline(always)]
fn end_if_satisfied(rx: &mut Rx, endpoint: EndpointId, id: OpId) -> bool {
    let op = &rx.ops[id];
    let is_satisfied = matches!(op.state, Any::Stream(State::Receiving { at_least, .. }) if op.outcome.length >= at_least);
    if is_satisfied {
        rx.streams.of(endpoint).receives.pop_front();
        rx.finish(id, Ok(()));
    }
    is_satisfied
}

/// Hands the next `length` waiting bytes to `take`, each run after its offset in the stream.
#[inline(always)]
fn read(
    rx: &mut Rx,
    id: EndpointId,
    mut length: usize,
    mut take: impl FnMut(&mut Ops, u64, &[u8]),
) {
    while length > 0
        && let stream = rx.streams.of(id)
        && let Some(chunk) = stream.chunks.front_mut()
    {
        let run = length.min(chunk.bytes.len() - chunk.start);
        stream
            .gaps
            .note_read(chunk.offset + chunk.start as u64, run);
        take(
            &mut rx.ops,
            chunk.offset + chunk.start as u64,
            &chunk.bytes[chunk.start..][..run],
        );
        (chunk.start, stream.buffered, length) =
            (chunk.start + run, stream.buffered - run, length - run);
        if chunk.start == chunk.bytes.len()
            && let Some(chunk) = stream.chunks.pop_front()
        {
            credit::release(rx, chunk.peer, cost(chunk.bytes.len()));
            rx.pool.give(chunk.bytes);
        }
    }
}

/// Moves waiting bytes into waiting receives, and reports the endpoint if any bytes are left.
pub(crate) fn feed(rx: &mut Rx, id: EndpointId) {
    while let Some(stream) = rx.streams.all.get(id)
        && let Some(&op) = stream.receives.front()
        && let Any::Stream(State::Receiving { unit, .. }) = rx.ops[op].state
    {
        let room = rx.ops[op].buffer.len() - rx.ops[op].outcome.length;
        let length = room.min(stream.buffered) / unit * unit;
        read(rx, id, length, |ops, offset, bytes| {
            _ = append(&mut ops[op], offset, bytes)
        });
        if !end_if_satisfied(rx, id, op) {
            break;
        }
    }
    if let Some(stream) = rx
        .streams
        .all
        .get_mut(id)
        .filter(|it| it.buffered > 0 && !it.is_listed)
    {
        stream.is_listed = true;
        rx.streams.ready.push_back(id);
    }
}

/// Posts a [`receive`] of single bytes if none are here.
#[inline(always)]
pub(crate) fn try_post(
    rx: &mut Rx,
    endpoint: EndpointId,
    buffer: &Buffer,
    wait_all: bool,
    cookie: u64,
) -> Option<Started> {
    let ((peer, _), buffer) = (rx.if_usual(endpoint, buffer)?, buffer.copy_if_bare()?);
    let stream = usually!(rx.streams.all.get_mut(endpoint));
    (stream.buffered == 0).then_some(())?;
    require!(!buffer.is_empty() && !stream.has_ended);
    let (back, vacancy) = (stream.receives.back()?, rx.ops.vacancy()?);
    let state = State::Receiving {
        endpoint,
        at_least: if wait_all { buffer.len() } else { 1 },
        unit: 1,
    };
    let owner = Owner::program(peer, endpoint, cookie);
    back.push(vacancy.id);
    let (id, _) = vacancy.fill(owner, Any::Stream(state), buffer);
    Some(Started::pending(id))
}

/// Posts a receive. Bytes that came before the peer's end can still be read.
#[inline]
pub(crate) fn receive(
    rx: &mut Rx,
    endpoint: EndpointId,
    mut buffer: Buffer,
    (wait_all, unit): (bool, usize),
    cookie: u64,
) -> Started {
    let room = buffer.len();
    let admitted =
        gpu::admit(rx, &mut buffer).and_then(|()| match rx.endpoints.require_open(endpoint) {
            _ if unit != 1 && (unit == 0 || !room.is_multiple_of(unit)) => Err(Error::invalid(
                format!("a buffer of {room} bytes holds no whole number of units of {unit}"),
            )),
            Err(_) if rx.endpoints.failure(endpoint).is_some() => Ok(PeerId::default()),
            place => place.map(|place| place.0),
        });
    let peer = match admitted.and_then(|peer| rx.ops.admit().map(|()| peer)) {
        Ok(peer) => peer,
        Err(error) => return Started::failed(cookie, error),
    };
    let (at_least, unit) = if wait_all {
        (room, 1)
    } else {
        (unit.min(room), unit)
    };
    let stream = rx.streams.of(endpoint);
    if stream.buffered >= at_least && stream.receives.is_empty() && buffer.staged().is_none() {
        let (length, mut outcome) = (room.min(stream.buffered), Outcome::default());
        read(
            rx,
            endpoint,
            if unit == 1 {
                length
            } else {
                length / unit * unit
            },
            |_, offset, bytes| {
                buffer.write(outcome.length, bytes);
                outcome.sequence = if outcome.length == 0 {
                    offset
                } else {
                    outcome.sequence
                };
                outcome.length += bytes.len();
            },
        );
        return Started::with(cookie, outcome);
    }
    let state = Any::Stream(State::Receiving {
        endpoint,
        at_least,
        unit,
    });
    let (id, _) = rx
        .ops
        .insert(Owner::program(peer, endpoint, cookie), state, buffer);
    stream.receives.push_back(id);
    let has_ended = stream.has_ended;
    if stream.buffered == 0 && at_least > 0 && peer != PeerId::default() && !has_ended {
        return Started::pending(id);
    }
    let started = rx.ops.starting(id);
    feed(rx, endpoint);
    let end = has_ended.then(|| ended_by("the peer"));
    if let Some(error) = end.or_else(|| rx.endpoints.failure(endpoint).cloned()) {
        end_receives(rx, endpoint, &error);
    }
    started
}

/// Hands at most `limit` waiting bytes to `take`, unless a receive is ahead.
#[inline]
pub(crate) fn read_now(rx: &mut Rx, id: EndpointId, limit: usize, mut take: impl FnMut(&[u8])) {
    if (rx.streams.all.get(id)).is_some_and(|it| it.buffered > 0 && it.receives.is_empty()) {
        read(rx, id, limit, |_, _, bytes| take(bytes));
    }
}

/// Returns the bytes that a receive which has ended put into `buffer`, for the next to find.
pub(crate) fn give_back(
    rx: &mut Rx,
    endpoint: EndpointId,
    ended: &Completion,
    mut buffer: Buffer,
) -> Result<()> {
    gpu::admit(rx, &mut buffer)?;
    if ended.outcome.length > 0 && !ended.buffer_lost && rx.endpoints.place(endpoint).is_some() {
        // A receive that is partly filled has later bytes, and must begin again.
        if let Some(&op) = rx.streams.of(endpoint).receives.front() {
            empty_receive(rx, endpoint, op)?;
        }
        let bytes = copy_out(&mut rx.pool, &buffer, ended.outcome)?;
        put_back(rx, endpoint, bytes, ended.outcome.sequence)?;
        feed(rx, endpoint);
    }
    Ok(())
}

fn copy_out(pool: &mut crate::memory::Pool, buffer: &Buffer, outcome: Outcome) -> Result<Block> {
    let mut bytes = pool.take(outcome.length.min(buffer.len()))?;
    buffer.read(&mut bytes);
    Ok(bytes)
}

/// Lets bytes that were read from `offset` wait again: all of them or, with no memory, none.
fn put_back(rx: &mut Rx, id: EndpointId, bytes: Block, mut offset: u64) -> Result<()> {
    let (gaps, mut rest, mut chunks) = (&rx.streams.of(id).gaps, &bytes[..], Vec::new());
    while !rest.is_empty() {
        let (length, next) = gaps.run(offset, rest.len());
        chunks.push(Chunk {
            bytes: rx.pool.copy(&[&rest[..length]])?,
            start: 0,
            offset,
            peer: PeerId::default(),
        });
        (rest, offset) = (&rest[length..], next);
    }
    rx.pool.give(bytes);
    for chunk in chunks {
        let end = chunk.offset + chunk.bytes.len() as u64;
        rx.streams.of(id).gaps.unread(end);
        keep(rx, id, chunk);
    }
    Ok(())
}

/// Takes back what a pending receive has got.
fn empty_receive(rx: &mut Rx, endpoint: EndpointId, id: OpId) -> Result<()> {
    let op = &rx.ops[id];
    if op.outcome.length > 0 {
        let (bytes, offset) = (
            copy_out(&mut rx.pool, &op.buffer, op.outcome)?,
            op.outcome.sequence,
        );
        put_back(rx, endpoint, bytes, offset)?;
        rx.ops[id].outcome = Outcome::default();
    }
    Ok(())
}

/// Cancels a receive. What it had got goes to the next.
pub(super) fn cancel_receive(rx: &mut Rx, endpoint: EndpointId, id: OpId) {
    // With no memory to keep the bytes in, the receive goes on.
    if empty_receive(rx, endpoint, id).is_err() {
        return;
    }
    let receives = &mut rx.streams.of(endpoint).receives;
    (receives.find_sorted(id, |&it| it)).and_then(|place| receives.remove(place));
    rx.finish(id, Err(Error::cancelled()));
    feed(rx, endpoint);
}

/// Takes the next bytes as they arrived; an error once there are none and the peer is gone.
pub(crate) fn take_chunk(rx: &mut Rx, id: EndpointId) -> Result<Option<StreamChunk>> {
    let stream = rx.streams.all.get_mut(id);
    let Some((chunk, stream)) = stream.and_then(|it| Some((it.chunks.pop_front()?, it))) else {
        if rx.streams.all.get(id).is_some_and(|it| it.has_ended) {
            return Err(ended_by("the peer"));
        }
        return rx.endpoints.require_open(id).map(|_| None);
    };
    let length = chunk.bytes.len() - chunk.start;
    stream.buffered -= length;
    stream
        .gaps
        .note_read(chunk.offset + chunk.start as u64, length);
    credit::release(rx, chunk.peer, cost(chunk.bytes.len()));
    let (start, bytes) = (chunk.start, rx.pool.give_away(chunk.bytes));
    Ok(Some(StreamChunk { bytes, start }))
}

/// An endpoint that has got bytes since it was last reported, and still has some.
pub(crate) fn next_ready(rx: &mut Rx) -> Option<EndpointId> {
    loop {
        let id = rx.streams.ready.pop_front()?;
        if let Some(stream) = rx.streams.all.get_mut(id) {
            stream.is_listed = false;
            if stream.buffered > 0 && rx.endpoints.holder(id) > Some(Holder::Nobody) {
                return Some(id);
            }
        }
    }
}

/// Fails an endpoint's waiting receives. Each keeps the bytes that it had got.
pub(super) fn end_receives(rx: &mut Rx, id: EndpointId, error: &Error) {
    while let Some(op) = rx
        .streams
        .all
        .get_mut(id)
        .and_then(|it| it.receives.pop_front())
    {
        rx.finish(op, Err(error.clone()));
    }
}

/// Forgets an endpoint's stream, with any bytes that nobody read.
pub(super) fn discard(rx: &mut Rx, id: EndpointId) {
    end_receives(rx, id, &Error::cancelled());
    for chunk in rx.streams.all.remove(id).unwrap_or_default().chunks {
        credit::release(rx, chunk.peer, cost(chunk.bytes.len()));
        rx.pool.give(chunk.bytes);
    }
    if rx.streams.ready.len() > 2 * rx.streams.all.len() {
        rx.streams
            .ready
            .retain(|&id| rx.streams.all.contains_key(id));
    }
}
