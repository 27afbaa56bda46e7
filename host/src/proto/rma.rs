//! Puts and gets: by plain instructions on shared memory, by a device, or as frames.
//!
//! ```text
//! Put ──► Put ──► …        no answer; a flush asks      LongPut ──►   ◄── Fin      on any rail
//! Get ──►   ◄── Data …
//! ```

mod target;
pub(crate) mod unaided;

pub(super) use target::{Read, Regions, answer, on_put, queue_read, region, send_read};

use super::bulk::{self, Method, Remote};
use super::op::{Owner, State as Any};
use super::tx::Shot;
use super::{Peer, Rx, Step, Tx, flush, gpu, landing};
use crate::event::{Outcome, Started};
use crate::hint::{require, unlikely};
use crate::ids::{ConnectionId, EndpointId, OpId, PeerId};
use crate::iface::{Batching, Ifaces};
use crate::memory::{Backing, Buffer, Parts, RemoteKey, Span, Use};
use crate::wire::{Frame, PACKED_LIMIT, Refusal};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence as barrier};

pub(super) enum State {
    /// It follows so many of the worker's fences, and its route is still open.
    Queued { access: Use, fence: u64 },
    /// A put whose frames are leaving by the lane.
    Writing,
    /// A put whose pieces the lane's device takes through its own buffers.
    Buffering,
    /// A put on the rails, or a put or get that a device or a GPU does.
    Moving(Use),
    /// A get that waits for `Data`.
    Asked,
    /// It waits for the answer to a `GpuCopy`.
    Copying(Use),
    /// A peer's get, whose memory must stay.
    Serving(#[expect(dead_code, reason = "held to be dropped")] Arc<Backing>),
}

/// Orders the one-sided operations started so far before later ones. Each peer catches up when it
/// is next used, so a fence costs the same however many there are.
#[inline]
pub(crate) fn fence(rx: &mut Rx) {
    barrier(Ordering::SeqCst);
    rx.fences += 1;
}

/// Whether an access may be done here and now by plain instructions.
#[inline(always)]
pub(super) fn is_immediate(rx: &mut Rx, peer: PeerId, key: &RemoteKey, access: Use) -> bool {
    key.is_direct(access)
        && (rx
            .peers
            .get(peer)
            .is_some_and(|it| it.order.is_clear(rx.fences))
            || catch_up(rx, peer))
}

#[inline(never)]
fn catch_up(rx: &mut Rx, id: PeerId) -> bool {
    !rx.peers[id].route.is_idle() && begin_direct(rx, id)
}

#[inline(always)]
fn put_frame(key: &RemoteKey, address: u64) -> Frame {
    let region = key.region_id();
    match address < PACKED_LIMIT {
        true => Frame::Put { address, region },
        false => Frame::LongPut {
            op: 0,
            region,
            address,
        },
    }
}

/// Whether a device is the way to move so many bytes.
#[inline(always)]
fn is_for_device(peer: &Peer, key: &RemoteKey, access: Use, length: usize) -> bool {
    let is_able = match access {
        Use::Read => length >= peer.protocols.device_get_from,
        _ => peer.protocols.device_put,
    };
    is_able && {
        unlikely();
        !key.contents().devices.is_empty()
    }
}

#[inline(always)]
fn put_shot(
    peer: PeerId,
    fence: u64,
    (key, address): (&RemoteKey, u64),
    length: usize,
) -> Shot<impl FnOnce(&mut Peer) -> bool> {
    Shot::new(
        peer,
        put_frame(key, address),
        0,
        #[inline(always)]
        move |peer| {
            !(key.is_direct(Use::Write)
                || is_for_device(peer, key, Use::Write, length)
                || peer.stripes(length))
                && peer.order.pass(fence)
                && !peer.order.would_spoil_a_get(address, length)
        },
    )
}

/// Does a whole [`put`] if that takes plain instructions or a short message.
#[inline(always)]
pub(crate) fn try_put(
    tx: &mut Tx,
    endpoint: EndpointId,
    buffer: &Buffer,
    address: u64,
    key: &RemoteKey,
) -> Option<()> {
    let (peer, _) = tx.rx.if_usual(endpoint, buffer)?;
    if is_immediate(tx.rx, peer, key, Use::Write) {
        key.put_direct(address, buffer).ok()?;
        tx.rx.report.meter.count_direct(buffer.len());
        return Some(());
    }
    inject_put(tx, peer, buffer, address, key)
}

#[inline(always)]
fn inject_put(
    tx: &mut Tx,
    peer: PeerId,
    buffer: &Buffer,
    address: u64,
    key: &RemoteKey,
) -> Option<()> {
    require!(address < PACKED_LIMIT && key.check(address, buffer.len(), Use::Write).is_ok());
    let payload = tx.join(peer, &[], buffer)?;
    require!(tx.rx.peers.get(peer)?.pace.is_prompt());
    let shot = put_shot(peer, tx.rx.fences, (key, address), payload.length);
    match tx.inject(shot, payload) {
        Some(peer) => peer.order.count_write(),
        None => put_buffered(tx.rx, tx.ifaces, peer, payload, (key, address))?,
    }
    Some(())
}

/// Does a whole [`put`] if it is short, and the lane's device takes it now.
#[inline(never)]
fn put_buffered(
    rx: &mut Rx,
    ifaces: &mut Ifaces,
    id: PeerId,
    bytes: Span,
    (key, address): (&RemoteKey, u64),
) -> Option<()> {
    let tx = &mut Tx { rx, ifaces };
    let peer = tx.rx.peers.get_mut(id)?;
    let may_go = (1..=peer.protocols.buffered_to).contains(&bytes.length)
        && is_for_device(peer, key, Use::Write, bytes.length)
        && !key.is_direct(Use::Write)
        && peer.outbox.is_open_to_puts()
        && peer.order.pass(tx.rx.fences)
        && peer.order.has_applied(peer.order.fenced())
        && !peer.order.would_spoil_a_get(address, bytes.length);
    let lane = peer.route.lane().filter(|_| may_go)?;
    // One that is kept has a flush follow it, which only the full call sends.
    let is_plain = tx.rx.connections[lane].retransmit().is_none();
    let step = is_plain.then(|| landing::put(tx, (id, lane), bytes, (key, address)))??;
    (step == Step::Advanced).then_some(())
}

/// Does a whole [`get`] if that takes plain instructions, or starts it with a short message.
#[inline(always)]
pub(crate) fn try_get(
    tx: &mut Tx,
    endpoint: EndpointId,
    buffer: &Buffer,
    (key, address): (&RemoteKey, u64),
    cookie: u64,
) -> Option<Started> {
    let (peer, _) = tx.rx.if_usual(endpoint, buffer)?;
    let length = buffer.len();
    if !key.is_direct(Use::Read) {
        let buffer = buffer.copy_if_bare()?;
        require!(length > 0 && key.check(address, length, Use::Read).is_ok());
        require!(tx.rx.peers.get(peer)?.pace.is_prompt());
        let owner = Owner::program(peer, endpoint, cookie);
        return ask(
            tx,
            owner,
            (
                length,
                #[inline(always)]
                || buffer,
            ),
            (key, address),
        );
    }
    require!(is_immediate(tx.rx, peer, key, Use::Read) && key.get_direct(address, buffer).is_ok());
    tx.rx.report.meter.count_direct(length);
    Some(Started::with(cookie, Outcome::of(length, 0)))
}

/// Starts a get of host memory with a short message, if frames are its route and its turn has come.
#[inline(always)]
fn ask(
    tx: &mut Tx,
    owner: Owner,
    (length, buffer): (usize, impl FnOnce() -> Buffer),
    (key, address): (&RemoteKey, u64),
) -> Option<Started> {
    let fence = tx.rx.fences;
    tx.ask(
        #[inline(always)]
        |op| {
            Shot::new(
                owner.peer,
                get_frame(op, key, address, length),
                0,
                #[inline(always)]
                |peer| !is_for_device(peer, key, Use::Read, length) && peer.order.pass(fence),
            )
        },
        Span::EMPTY,
        owner,
        Some((Use::Read, address)),
        #[inline(always)]
        || (Any::Rma(State::Asked), buffer()),
    )
}

/// Checks a put or get. Gives its peer, or how it ends.
#[inline(always)]
fn admit(
    rx: &mut Rx,
    endpoint: EndpointId,
    buffer: &mut Buffer,
    (key, address, access): (&RemoteKey, u64, Use),
) -> Result<PeerId, crate::Result<()>> {
    gpu::admit(rx, buffer).map_err(Err)?;
    if buffer.is_empty() {
        return Err(Ok(()));
    }
    key.check(address, buffer.len(), access)
        .map_err(|refusal| Err(refusal.into()))?;
    let (peer, _) = rx.endpoints.require_open(endpoint).map_err(Err)?;
    rx.ops.admit().map_err(Err)?;
    Ok(peer)
}

#[inline(always)]
fn is_done_unaided(
    tx: &mut Tx,
    peer: PeerId,
    buffer: &Buffer,
    access: (&RemoteKey, u64, Use),
) -> bool {
    !tx.rx.peers[peer].pace.is_prompt() && unaided::try_access(tx, peer, buffer, access).is_some()
}

pub(crate) fn put(
    tx: &mut Tx,
    endpoint: EndpointId,
    mut buffer: Buffer,
    (key, address): (&RemoteKey, u64),
    cookie: u64,
) -> Started {
    let peer = match admit(tx.rx, endpoint, &mut buffer, (key, address, Use::Write)) {
        Ok(peer) => peer,
        Err(result) => return Started::ended(cookie, result),
    };
    if is_done_unaided(tx, peer, &buffer, (key, address, Use::Write)) {
        return Started::done(cookie);
    }
    let shot = put_shot(peer, tx.rx.fences, (key, address), buffer.len());
    if let Some(started) = tx.attempt(shot, (&[], &buffer), (endpoint, cookie)) {
        tx.rx.peers[peer].order.count_write();
        return started;
    }
    if (buffer.contiguous())
        .is_some_and(|it| put_buffered(tx.rx, tx.ifaces, peer, it, (key, address)).is_some())
    {
        return Started::done(cookie);
    }
    queue(
        tx,
        Owner::program(peer, endpoint, cookie),
        buffer,
        (key, address, Use::Write),
    )
}

#[inline]
pub(crate) fn get(
    tx: &mut Tx,
    endpoint: EndpointId,
    mut buffer: Buffer,
    (key, address): (&RemoteKey, u64),
    cookie: u64,
) -> Started {
    let peer = match admit(tx.rx, endpoint, &mut buffer, (key, address, Use::Read)) {
        Ok(peer) => peer,
        Err(result) => return Started::ended(cookie, result),
    };
    let (owner, length) = (Owner::program(peer, endpoint, cookie), buffer.len());
    if is_done_unaided(tx, peer, &buffer, (key, address, Use::Read)) {
        return Started::with(cookie, Outcome::of(length, 0));
    }
    let is_by_frames = buffer.staged().is_none() && !key.is_direct(Use::Read);
    let take = || std::mem::replace(&mut buffer, Buffer::empty());
    match is_by_frames.then(|| ask(tx, owner, (length, take), (key, address))) {
        Some(Some(started)) => started,
        _ => queue(tx, owner, buffer, (key, address, Use::Read)),
    }
}

#[inline(always)]
fn get_frame(op: u64, key: &RemoteKey, address: u64, length: usize) -> Frame {
    Frame::Get {
        op,
        region: key.region_id(),
        address,
        length: length as u64,
    }
}

#[inline(never)]
fn queue(
    tx: &mut Tx,
    owner: Owner,
    buffer: Buffer,
    (key, address, access): (&RemoteKey, u64, Use),
) -> Started {
    let fence = tx.rx.fences;
    let id = tx.record(owner, Any::Rma(State::Queued { access, fence }), buffer);
    let op = &mut tx.rx.ops[id];
    op.transfer.remote = Some(Remote::Key(key.clone(), address));
    op.outcome.length = if access == Use::Read {
        op.transfer.length
    } else {
        0
    };
    if key.is_direct(access) && begin_direct(tx.rx, owner.peer) {
        let started = tx.rx.ops.starting(id);
        step_direct(tx.rx, id, access);
        return started;
    }
    tx.submit(owner.peer, id)
}

/// Connects to a peer whose memory is mapped here, so that its death is noticed. Says whether an
/// access need not wait for its turn.
pub(super) fn begin_direct(rx: &mut Rx, id: PeerId) -> bool {
    rx.connect(id);
    let peer = &mut rx.peers[id];
    if peer.outbox.operations() == 0 {
        peer.order.pass(rx.fences);
    }
    peer.order.is_clear(rx.fences)
}

/// Notes that an operation has left by a route on which later ones could overtake it.
#[inline(always)]
pub(super) fn expose_to_overtaking(rx: &mut Rx, id: OpId, access: Use, address: u64) {
    let op = &mut rx.ops[id];
    op.overtakable = Some(access);
    let peer = &mut rx.peers[op.peer];
    (peer.order).on_start(
        id,
        access,
        address..address.saturating_add(op.transfer.length as u64),
    );
    peer.outbox.set_writing(peer.order.is_writing());
}

/// Whether an operation may leave the lane, which the writes before the last fence must have left.
pub(super) fn may_leave_lane(rx: &mut Rx, peer: PeerId) -> bool {
    may_use_device(rx, peer) & landing::confirm(rx, peer, landing::Puts::Fenced)
}

/// The same for the lane's own device, which keeps its puts and gets in order.
fn may_use_device(rx: &mut Rx, peer: PeerId) -> bool {
    flush::confirm_writes(rx, peer, rx.peers[peer].order.fenced())
}

/// Starts the put or get whose turn it is by the best route that it has, or sends its next frame.
pub(super) fn step(tx: &mut Tx, lane: ConnectionId, id: OpId, batching: Batching) -> Step {
    let op = &tx.rx.ops[id];
    let Some(Remote::Key(key, address)) = &op.transfer.remote else {
        return Step::Left;
    };
    let (peer_id, address, length) = (op.peer, *address, op.transfer.length);
    let (access, fence) = match op.state {
        Any::Rma(State::Queued { access, fence }) => (access, fence),
        Any::Rma(State::Writing) => return step_put(tx, lane, id, batching),
        Any::Rma(State::Buffering) => return step_buffered(tx, lane, id),
        _ => return Step::Left,
    };
    let can_buffer = access == Use::Write
        && op.buffer.contiguous().is_some()
        && landing::longest(tx.rx, peer_id, lane, key) > 0;
    let peer = &mut tx.rx.peers[peer_id];
    if !peer.order.pass(fence)
        || (access == Use::Write && peer.order.would_spoil_a_get(address, length))
    {
        return Step::Blocked;
    }
    let (get, is_striped) = (
        get_frame(id.to_wire(), key, address, length),
        peer.stripes(length),
    );
    let is_for_device = is_for_device(peer, key, access, length);
    let is_short = can_buffer && length <= peer.protocols.buffered_to;
    if key.is_direct(access) {
        return if may_leave_lane(tx.rx, peer_id) {
            step_direct(tx.rx, id, access)
        } else {
            Step::Blocked
        };
    }
    if let Some(step) = gpu::ask_for_copy(tx, lane, id, access) {
        return step;
    }
    let by_device = if access == Use::Read {
        Method::Read
    } else {
        Method::Write
    };
    let method = match access {
        _ if !tx.rx.ops[id].leases.is_empty() => by_device,
        _ if is_for_device && !is_short && bulk::lease_for(tx.rx, id, by_device) => by_device,
        _ if is_for_device && can_buffer => {
            return match may_use_device(tx.rx, peer_id) {
                true => step_buffered(tx, lane, id),
                false => Step::Blocked,
            };
        }
        Use::Read => {
            if tx
                .post_own(lane, get, Default::default(), batching)
                .is_err()
            {
                return Step::Blocked;
            }
            tx.rx.ops[id].state = Any::Rma(State::Asked);
            expose_to_overtaking(tx.rx, id, access, address);
            return Step::Left;
        }
        _ if is_striped => Method::Puts,
        _ => return step_put(tx, lane, id, batching),
    };
    let may_go = match tx.rx.peers[peer_id].route.rails() {
        [] => may_use_device(tx.rx, peer_id),
        _ => may_leave_lane(tx.rx, peer_id),
    };
    if !may_go {
        return Step::Blocked;
    }
    tx.rx.ops[id].state = Any::Rma(State::Moving(access));
    expose_to_overtaking(tx.rx, id, access, address);
    bulk::start(tx.rx, id, method);
    Step::Left
}

fn step_direct(rx: &mut Rx, id: OpId, access: Use) -> Step {
    let op = &rx.ops[id];
    rx.report.meter.count_direct(op.transfer.length);
    let result = match (&op.transfer.remote, access) {
        (Some(Remote::Key(key, address)), Use::Read) => key.get_direct(*address, &op.buffer),
        (Some(Remote::Key(key, address)), _) => key.put_direct(*address, &op.buffer),
        _ => Err(Refusal::Released),
    };
    rx.finish(id, result.map_err(Into::into));
    Step::Left
}

fn step_buffered(tx: &mut Tx, lane: ConnectionId, id: OpId) -> Step {
    let op = &tx.rx.ops[id];
    let Some(Remote::Key(key, address)) = &op.transfer.remote else {
        return Step::Left;
    };
    let (peer, key, offset) = (op.peer, key.clone(), op.transfer.issued);
    let there = (&key, address + offset as u64);
    let piece = (op.buffer).own_span(offset, landing::longest(tx.rx, peer, lane, &key));
    let piece = piece.filter(|piece| piece.length > 0);
    let step = piece.and_then(|piece| landing::put(tx, (peer, lane), piece, there));
    let op = &mut tx.rx.ops[id];
    match piece.zip(step) {
        Some((_, Step::Blocked)) => return Step::Blocked,
        Some((piece, _)) => {
            op.transfer.issued += piece.length;
            op.state = Any::Rma(State::Buffering);
        }
        None => op.state = Any::Rma(State::Writing),
    }
    if op.transfer.issued < op.transfer.length {
        return Step::Advanced;
    }
    tx.rx.finish(id, Ok(()));
    Step::Left
}

fn step_put(tx: &mut Tx, lane: ConnectionId, id: OpId, batching: Batching) -> Step {
    if let Some(step) = gpu::stage_next(tx.rx, id) {
        return step;
    }
    let (op, mut parts) = (&tx.rx.ops[id], Parts::new());
    let Some(Remote::Key(key, address)) = &op.transfer.remote else {
        return Step::Left;
    };
    let frame = put_frame(key, address + op.transfer.issued as u64);
    (op.buffer).lend(
        op.transfer.issued,
        tx.rx.connections[lane].max_payload(),
        &mut parts,
    );
    if !tx.post(lane, id, (frame, &parts), batching, 0) {
        return Step::Blocked;
    }
    let op = &mut tx.rx.ops[id];
    tx.rx.peers[op.peer].order.count_write();
    op.state = Any::Rma(State::Writing);
    op.transfer.issued += parts.len();
    if op.transfer.issued < op.transfer.length {
        return Step::Advanced;
    }
    tx.rx.finish(id, Ok(()));
    Step::Left
}

/// Neither a device nor a GPU can move the bytes, so frames do.
pub(super) fn fall_back(rx: &mut Rx, id: OpId) {
    let op = &mut rx.ops[id];
    match (&op.state, &op.transfer.remote) {
        (Any::Rma(State::Moving(Use::Read)), Some(Remote::Key(key, address))) => {
            rx.peers.tell(
                op.peer,
                get_frame(id.to_wire(), key, *address, op.transfer.length),
            );
            op.state = Any::Rma(State::Asked);
            op.transfer.restart();
        }
        _ => {
            // What a device has written must not be written again.
            op.state = Any::Rma(State::Moving(Use::Write));
            bulk::start(rx, id, Method::Puts);
        }
    }
}

/// Whether the peer's GPU may still read a put's buffer.
pub(super) fn is_exposed(op: &super::op::Op) -> bool {
    matches!(op.state, Any::Rma(State::Copying(Use::Write)))
}

#[inline(always)]
pub(super) fn awaits_data(state: &State) -> bool {
    matches!(state, State::Asked)
}
