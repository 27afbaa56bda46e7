//! Moving a large payload, as frames or by a device, over all of a peer's rails.
//!
//! A faster rail takes more, by what it really delivers: a device's pieces end when they have
//! landed, and pieces in frames when the peer acknowledges them.

use super::op::State;
use super::outbox::Queue;
use super::{Rx, Step, Tx, abort, doubt, failure, gpu, landing, pieces, rma, rndv};
use crate::failover::Rate;
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::{Batching, Sent};
use crate::memory::{Lease, Parts, RemoteKey, Use};
use crate::wire::{DeviceKey, Frame, Offer, Refusal};
use crate::{Error, ErrorKind};
use polyrail_loader::abi::{Access, Capabilities, Status};
use polyrail_loader::driver;

/// The longest piece when rails share a transfer. Shorter ones would even them out better, at more
/// cost for each byte.
const STRIPE: usize = 256 << 10;
/// A transfer is cut into at least this many pieces for each rail, if they are not too short.
const PIECES_PER_RAIL: usize = 4;
/// How many pieces a rail of unknown speed may hold while others could take them.
const RAIL_DEPTH: usize = 4;
/// A put or get that the CPU does ends in its call. After so many bytes of them, other work has its turn.
const LONGEST_TURN: usize = 4 << 20;
/// How many queued transfers count when a rail's share is judged.
const LOOKAHEAD: usize = 32;

/// How the bytes of an operation move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    /// This side has nothing to send or start.
    Still,
    /// As `Data` frames for this operation of the peer's.
    Data(u64),
    /// The same, from pieces that the caller packs.
    Packed(u64),
    /// As `LongPut` frames, each of which is answered.
    Puts,
    /// A device reads them from the peer.
    Read,
    /// A device writes them there.
    Write,
    /// The peer's device is to write them here, once the buffer is registered for that.
    Expose,
}

/// The peer's end of a transfer.
pub(super) enum Remote {
    Offer(Box<Offer>),
    /// With the address in the peer's process.
    Key(RemoteKey, u64),
}

/// What to do once no device has the buffer of a transfer that went wrong.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Retry {
    /// A rail was lost with a piece of a get or a rendezvous, whose buffer nobody looks at yet.
    Again,
    /// The device was denied access.
    ByFrames,
}

pub(super) struct Transfer {
    pub length: usize,
    /// The bytes that have been sent, or given to a device.
    pub issued: usize,
    pub remote: Option<Remote>,
    landed: usize,
    /// No byte of the buffer beyond this has been written.
    touched: usize,
    method: Method,
    retry: Option<Retry>,
}

impl Transfer {
    #[inline(always)]
    pub fn of(length: usize) -> Self {
        Self {
            length,
            issued: 0,
            remote: None,
            landed: 0,
            touched: 0,
            method: Method::Still,
            retry: None,
        }
    }

    pub fn method(&self) -> Method {
        self.method
    }

    /// The bytes that are in place. By one lane alone, they are the first ones.
    pub fn landed(&self) -> usize {
        self.landed
    }

    /// Notes that the buffer may have been written up to `end`.
    #[inline(always)]
    pub fn reach(&mut self, end: usize) {
        self.touched = self.touched.max(end);
    }

    pub fn touched(&self) -> usize {
        self.touched.min(self.length)
    }

    pub fn restart(&mut self) {
        (self.issued, self.landed, self.method, self.retry) = (0, 0, Method::Still, None);
    }

    /// The peer's address and keys.
    pub fn remote_keys(&self) -> Option<(u64, &[DeviceKey])> {
        Some(match self.remote.as_ref()? {
            Remote::Offer(offer) => (offer.address, &offer.devices),
            Remote::Key(key, address) => (*address, &key.contents().devices),
        })
    }

    /// The peer's address, and its key for one of its devices.
    pub fn remote_side(&self, resource: u16) -> Option<(u64, &[u8])> {
        let (address, keys) = self.remote_keys()?;
        Some((address, DeviceKey::find(keys, resource)?))
    }
}

/// Has the rails move the rest of an operation.
pub(super) fn start(rx: &mut Rx, id: OpId, method: Method) {
    let op = &mut rx.ops[id];
    op.transfer.method = method;
    rx.peers.enqueue(op.peer, Queue::Bulk, id);
}

pub(super) fn restart(rx: &mut Rx, id: OpId, method: Method) {
    rx.ops[id].transfer.restart();
    start(rx, id, method);
}

/// Offers pieces to each of a peer's rails in turn, until none takes any.
pub(super) fn progress(tx: &mut Tx, id: PeerId) -> bool {
    let (mut moved, mut refusals, mut copied) = (false, 0, 0);
    while copied < LONGEST_TURN
        && let peer = &mut tx.rx.peers[id]
        && let Some(&op) = peer.outbox.queue(Queue::Bulk).front()
        && let count = 1 + peer.route.rails().len()
        && let Some(rail) = (peer
            .route
            .rails()
            .get(peer.outbox.next_turn(count))
            .copied())
        .or(peer.route.lane())
    {
        let local = tx.rx.local_of(rail);
        let transfer = tx.rx.ops.live(op).map(|op| &op.transfer);
        copied += transfer.map_or(0, |it| match it.method {
            Method::Read if local.can(Capabilities::CPU_GET) => it.length,
            Method::Write if local.can(Capabilities::CPU_PUT) => it.length,
            _ => 0,
        });
        let issued = |rx: &Rx| rx.ops.live(op).map(|op| op.transfer.issued);
        let before = issued(tx.rx);
        match step(tx, rail, op) {
            // It began again. Until its lost rail is reported, the others would only repeat their pieces.
            Step::Blocked if issued(tx.rx) < before => break,
            Step::Blocked if refusals + 1 >= count => break,
            Step::Blocked => refusals += 1,
            Step::Advanced => (moved, refusals) = (true, 0),
            Step::Left => {
                (moved, refusals) = (true, 0);
                tx.rx.peers[id].outbox.pop(Queue::Bulk);
                for rail in tx.rx.peers[id].route.carriers() {
                    if let Some(queue) = tx.rx.connections[rail].retransmit_mut() {
                        queue.pass_over();
                    }
                }
            }
        }
    }
    moved
}

fn step(tx: &mut Tx, rail: ConnectionId, id: OpId) -> Step {
    let transfer = tx.rx.ops.live(id).map(|op| &op.transfer);
    let Some(transfer) = transfer.filter(|it| it.issued < it.length && it.retry.is_none()) else {
        return Step::Left;
    };
    let (offset, limit) = (transfer.issued as u64, next_piece(tx.rx, rail, id));
    let (frame, limit) = match (transfer.method, limit, &transfer.remote) {
        (Method::Still, ..) => return Step::Left,
        (Method::Packed(op), ..) => return pieces::step(tx, id, op),
        (Method::Expose, ..) => return rndv::expose(tx.rx, id),
        (_, None, _) => return Step::Blocked,
        (Method::Read | Method::Write, Some(limit), _) => return step_device(tx, rail, id, limit),
        (Method::Data(op), Some(limit), _) => (Frame::Data { op, offset }, limit),
        (Method::Puts, Some(limit), Some(Remote::Key(key, address))) => {
            let (op, region, address) = (id.to_wire(), key.region_id(), address + offset);
            (
                Frame::LongPut {
                    op,
                    region,
                    address,
                },
                limit,
            )
        }
        (Method::Puts, ..) => return Step::Left,
    };
    if let Some(step) = gpu::stage_next(tx.rx, id) {
        return step;
    }
    let (op, connection, mut parts) = (&tx.rx.ops[id], &tx.rx.connections[rail], Parts::new());
    (op.buffer).lend(
        op.transfer.issued,
        limit.min(connection.max_payload()),
        &mut parts,
    );
    // A long transfer waits for its acknowledgements, which spares the retransmit queue a copy.
    let is_lent = connection.retransmit().is_some()
        && op.buffer.staged().is_none()
        && op.transfer.length >= tx.rx.peers[op.peer].protocols.striped_from();
    let is_sent = match is_lent {
        true => tx.post_lent(rail, id, frame, &parts),
        false => tx.post(rail, id, (frame, &parts), Batching::Now, 0),
    };
    if is_sent {
        count_sent(tx.rx, id, parts.len())
    } else {
        Step::Blocked
    }
}

/// Counts bytes that have been sent, or given to a device.
pub(super) fn count_sent(rx: &mut Rx, id: OpId, length: usize) -> Step {
    let op = &mut rx.ops[id];
    op.transfer.issued += length;
    if op.transfer.issued < op.transfer.length {
        return Step::Advanced;
    }
    match (op.transfer.method, &op.state) {
        (Method::Data(_) | Method::Packed(_), State::Rndv(_)) => rndv::on_sent(rx, id),
        (Method::Data(_), _) => rx.finish(id, Ok(())),
        _ => {}
    }
    Step::Left
}

/// Counts bytes that have reached their place.
#[inline]
pub(super) fn land(rx: &mut Rx, id: OpId, length: usize) {
    let Some(op) = rx.ops.get_mut(id).filter(|op| !op.is_finished()) else {
        return;
    };
    op.transfer.landed = op.transfer.landed.saturating_add(length);
    match op.state {
        _ if op.transfer.landed < op.transfer.length => {}
        State::Rndv(_) => {
            if op.transfer.method != Method::Write || !landing::holds_back(rx, id) {
                rndv::on_landed(rx, id);
            }
        }
        _ => rx.finish(id, Ok(())),
    }
}

/// A rail's device has completed a put or get.
#[inline]
pub(super) fn on_transferred(rx: &mut Rx, rail: ConnectionId, id: OpId, length: usize) {
    if let Some(op) = rx
        .ops
        .get(id)
        .filter(|op| op.transfer.method == Method::Write)
    {
        landing::note_complete(rx, rail, op.peer);
    }
    land(rx, id, length);
}

/// The length of the piece that a rail should take now, if any.
fn next_piece(rx: &Rx, rail: ConnectionId, id: OpId) -> Option<usize> {
    let op = &rx.ops[id];
    let (peer, length) = (&rx.peers[op.peer], op.transfer.length);
    let left = length - op.transfer.issued;
    let by_device = matches!(op.transfer.method, Method::Read | Method::Write);
    if !peer.stripes(length) {
        let most = match by_device || peer.outbox.queue(Queue::Bulk).len() > 1 {
            true => left,
            false => left.min(peer.protocols.lone_piece(length)),
        };
        return (by_device || peer.route.lane() == Some(rail)).then_some(most);
    }
    let even = length / (PIECES_PER_RAIL * (1 + peer.route.rails().len()));
    let piece = even.clamp(peer.protocols.least_piece, STRIPE).min(left);
    let takes = match by_device || op.buffer.staged().is_some() {
        true => rx.in_flight.count(rail) < RAIL_DEPTH,
        false => gains_from(rx, rail, op.peer, piece),
    };
    takes.then_some(piece)
}

/// Whether a rail would deliver a piece before all of them together could deliver all that there is,
/// or else sooner than any other would. So they end together, however much their sockets would take.
fn gains_from(rx: &Rx, rail: ConnectionId, peer: PeerId, piece: usize) -> bool {
    let rate_of =
        |id: ConnectionId| -> Option<&Rate> { Some(rx.connections[id].retransmit()?.rate()) };
    let Some(own) = rate_of(rail) else {
        return true;
    };
    if !own.has_earned(own.in_flight().saturating_sub(piece * RAIL_DEPTH / 2 - 1)) {
        return false;
    }
    let time = |it: &Rate| Some((it.in_flight() + piece) as f64 / it.estimate()?);
    let Some(own_time) = time(own) else {
        return true;
    };
    let queued = rx.peers[peer]
        .outbox
        .queue(Queue::Bulk)
        .iter()
        .take(LOOKAHEAD);
    let queued = queued.filter_map(|&op| Some(&rx.ops.get(op)?.transfer));
    let (mut bytes, mut speed) = (queued.map(|it| it.length - it.issued).sum::<usize>(), 0.0);
    let mut is_soonest = true;
    for other in rx.peers[peer].route.carriers().filter_map(rate_of) {
        if let Some(rate) = other.estimate() {
            (bytes, speed) = (bytes + other.in_flight(), speed + rate);
            is_soonest &= time(other) >= Some(own_time);
        }
    }
    is_soonest || own_time * speed <= bytes as f64
}

/// The longest piece of an operation that a rail's device can move; 0 if it can move none.
fn device_limit(rx: &Rx, rail: ConnectionId, id: OpId, method: Method) -> usize {
    let (op, limits) = (&rx.ops[id], rx.local_of(rail).device.one_sided);
    let there = rx.peers[op.peer].route.remote_resource(rail);
    match there.and_then(|there| op.transfer.remote_side(there)) {
        None => 0,
        Some(_) if method == Method::Write => limits.max_put,
        Some(_) if rx.peers[op.peer].order.is_get_denied() => 0,
        Some(_) => limits.max_get,
    }
}

/// The same once the buffer is leased, which may be to go through the plugin's buffers.
pub(super) fn leased_limit(rx: &Rx, rail: ConnectionId, id: OpId, method: Method) -> usize {
    let (local, limit) = (rx.local_of(rail), device_limit(rx, rail, id, method));
    match (rx.ops[id].leases.iter()).any(|it| it.resource == local.resource && it.is_buffered()) {
        true => limit.min(local.device.buffered.max_length),
        false => limit,
    }
}

/// Registers an operation's buffer with these devices, as far as they allow and it pays. A get for
/// which it does not goes through the plugin's buffers.
pub(super) fn lease(rx: &mut Rx, id: OpId, resources: Vec<u16>, access: Access) {
    let op = &mut rx.ops[id];
    op.leases.reserve_exact(resources.len());
    let protocols = &rx.peers[op.peer].protocols;
    let may_copy = access == Access::LOCAL_WRITE && op.buffer.contiguous().is_some();
    for resource in resources {
        let device = &rx.context.resources()[usize::from(resource)].device;
        let is_copyable = may_copy && device.buffered.max_length > 0;
        let lease = match is_copyable && op.transfer.length <= protocols.buffered_to {
            true => Ok(Lease::buffered(resource)),
            false => Lease::new(
                &rx.context,
                resource,
                &op.buffer,
                (access, protocols.register_from),
            ),
        };
        match lease {
            Ok(lease) => op.leases.push(lease),
            Err(error) if error.kind() == ErrorKind::Unsupported && is_copyable => {
                op.leases.push(Lease::buffered(resource));
            }
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            Err(error) => rx.report.warn_once(
                "registration",
                format_args!("transfers that cannot be registered go in pieces: {error}"),
            ),
        }
    }
    gpu::explain_staging(rx, id);
}

/// Registers a buffer with each device that can move it, and says whether any can.
pub(super) fn lease_for(rx: &mut Rx, id: OpId, method: Method) -> bool {
    gpu::note_use(rx, id);
    let op = &rx.ops[id];
    let peer = &rx.peers[op.peer];
    let able = (peer.route.carriers()).filter(|&rail| device_limit(rx, rail, id, method) > 0);
    // One piece needs one device, but only some can reach a GPU.
    let several = peer.stripes(op.transfer.length) || op.buffer.staged().is_some();
    let able = able.take(if several { usize::MAX } else { 1 });
    let access = if method == Method::Read {
        Access::LOCAL_WRITE
    } else {
        Access(0)
    };
    lease(
        rx,
        id,
        able.map(|rail| rx.local_of(rail).resource).collect(),
        access,
    );
    !rx.ops[id].leases.is_empty()
}

fn step_device(tx: &mut Tx, rail: ConnectionId, id: OpId, limit: usize) -> Step {
    let (rx, op) = (&*tx.rx, &tx.rx.ops[id]);
    let method = op.transfer.method;
    let serves = |rail| {
        let resource = rx.local_of(rail).resource;
        op.leases.iter().any(|it| it.resource == resource) && device_limit(rx, rail, id, method) > 0
    };
    // It is new, or its devices' rails are lost.
    if !rx.peers[op.peer].route.carriers().any(serves) {
        if op.is_held() {
            return Step::Blocked;
        }
        tx.rx.ops[id].leases.clear();
        if !lease_for(tx.rx, id, method) {
            fall_back(tx.rx, id, false);
            return Step::Left;
        }
    }
    let length = limit.min(leased_limit(tx.rx, rail, id, method));
    let piece = (tx.rx.ops[id].transfer.issued, length);
    match (length > 0)
        .then(|| tx.transfer(rail, id, piece, method == Method::Write))
        .flatten()
    {
        None | Some(Ok(Sent::Blocked)) => Step::Blocked,
        Some(Ok(sent)) => {
            tx.rx.ops[id].transfer.reach(piece.0 + length);
            let step = count_sent(tx.rx, id, length);
            if sent == Sent::Done {
                on_transferred(tx.rx, rail, id, length);
            }
            step
        }
        // The plugin declines.
        Some(Err(cause)) if cause.status() == Status::UNAVAILABLE => {
            if tx.rx.ops[id].is_held() {
                return Step::Blocked;
            }
            fall_back(tx.rx, id, false);
            Step::Left
        }
        Some(Err(cause)) => {
            on_device_failed(tx.rx, rail, id, None, &cause);
            retry_if_due(tx.rx, id);
            // If its rail is lost and that is not known yet, the next try must wait until it is.
            let is_retried = tx
                .rx
                .ops
                .live(id)
                .is_some_and(|it| it.transfer.method == method);
            if is_retried {
                Step::Blocked
            } else {
                Step::Left
            }
        }
    }
}

fn fall_back(rx: &mut Rx, id: OpId, denied: bool) {
    rx.ops[id].leases.clear();
    match rx.ops[id].state {
        State::Rndv(state) => rndv::fall_back(rx, id, state, denied),
        _ => rma::fall_back(rx, id),
    }
}

/// A device's put or get failed, which need not have broken its connection. `taken` has the peer's
/// address and the length of a piece that the device had begun.
#[cold]
pub(super) fn on_device_failed(
    rx: &mut Rx,
    rail: ConnectionId,
    id: OpId,
    taken: Option<(u64, usize)>,
    cause: &driver::Error,
) {
    let is_denied = cause.status() == Status::DENIED;
    let may_fail_over = !is_denied && failure::may_fail_over(rx, rail);
    if may_fail_over {
        failure::lose_unless_reported(rx, rail, cause);
    }
    let Some(op) = rx.ops.get_mut(id).filter(|op| !op.is_finished()) else {
        return;
    };
    if may_fail_over && matches!(op.state, State::Rma(rma::State::Moving(Use::Write))) {
        if let Some((address, length)) = taken {
            doubt::strand(
                rx,
                rail,
                doubt::Piece {
                    op: id,
                    address,
                    length,
                },
            );
        }
    } else if may_fail_over {
        op.transfer.retry.get_or_insert(Retry::Again);
    } else if is_denied
        && (op.transfer.method == Method::Read || matches!(op.state, State::Rndv(_)))
    {
        // Only the owner knows whether it is the memory or this way to it that is forbidden.
        op.transfer.retry = Some(Retry::ByFrames);
    } else {
        let error = failure::error_of(rx, rail, cause);
        abort::fail(rx, id, Refusal::Abandoned, error);
    }
}

/// Starts a transfer afresh that went wrong, once no device has its buffer.
#[inline]
pub(super) fn retry_if_due(rx: &mut Rx, id: OpId) {
    let Some(op) = rx.ops.live(id).filter(|op| !op.is_held()) else {
        return;
    };
    match op.transfer.retry {
        Some(Retry::Again) => restart(rx, id, op.transfer.method),
        Some(Retry::ByFrames) => fall_back(rx, id, true),
        None => {}
    }
}

/// The operation that a `Data` frame belongs to and the place in its buffer, unless it has ended.
#[inline]
pub(super) fn target(
    rx: &mut Rx,
    peer: PeerId,
    op: u64,
    (offset, length): (u64, usize),
) -> Result<Option<(OpId, usize)>, super::Fault> {
    let Some(id) = rx.ops.named_by(peer, op) else {
        return Ok(None);
    };
    let op = &mut rx.ops[id];
    let is_asked = match &op.state {
        State::Rndv(state) => rndv::awaits_data(state),
        State::Rma(state) => rma::awaits_data(state),
        _ => false,
    };
    let offset = offset.checked_sub(pieces::window(op).0 as u64);
    let fits = |offset: &u64| offset.saturating_add(length as u64) <= op.transfer.length as u64;
    let offset = offset.filter(|it| is_asked && fits(it));
    let offset = offset.ok_or("it sent data that was not asked for")? as usize;
    op.transfer.reach(offset + length);
    Ok(Some((id, offset)))
}

/// The error for a device that cannot do what it was asked.
pub(super) fn device_error(rx: &Rx, rail: ConnectionId, cause: &driver::Error) -> Error {
    Error::from_plugin(rx.local_of(rail).name(), cause)
}
