//! What the protocols do differently for a buffer in GPU memory.

use super::bulk::{self, Method, Remote};
use super::op::State;
use super::outbox::Queue;
use super::{Deferred, Fault, Rx, Step, Tx, abort, rma};
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::Batching;
use crate::memory::device::{Copiers, Fill, Requests, near};
use crate::memory::{Buffer, Place, Use, gpu_failed};
use crate::select::{Gpu, MemoryClass, Protocol};
use crate::wire::{Frame, Refusal, Share};
use crate::{Context, Error, Result};
use std::collections::BTreeMap;
use std::ops::Range;

/// How many of the operations next in line have their first piece copied early.
const LOOKAHEAD: usize = 16;
const UNREADABLE: &str = "it named GPU memory unreadably";

pub(super) struct Gpus {
    /// Buffers whose place is known this well are host memory, with no need to ask a module.
    trusted: Place,
    copiers: Copiers,
    /// The operations that wait for copies, oldest first.
    waiting: BTreeMap<OpId, Awaited>,
    /// Peers' puts, each by its peer and that peer's name for it.
    requests: Requests<(PeerId, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    /// Copies to or from host memory.
    Staging,
    /// The whole payload, from a peer's GPU.
    Payload,
}

impl Gpus {
    pub fn new(context: &Context) -> Self {
        context.look_for_gpu_runtimes();
        Self {
            requests: Requests::default(),
            trusted: context.trusted_place(),
            copiers: Copiers::default(),
            waiting: BTreeMap::new(),
        }
    }

    /// Whether copies are under way, whose end wakes no sleeper.
    #[inline(always)]
    pub fn is_copying(&self) -> bool {
        !self.waiting.is_empty() | !self.requests.is_empty()
    }

    /// Waits for no copy any more.
    pub fn abandon(&mut self) {
        (self.waiting, self.requests) = Default::default();
    }
}

#[inline(always)]
pub(super) fn is_host(rx: &Rx, buffer: &Buffer) -> bool {
    buffer.place() == Place::Host
        || buffer.place() <= rx.gpus.trusted
        || rx.context.is_known_on_host(buffer)
}

/// Settles where a call's buffer lives.
#[inline(always)]
pub(super) fn admit(rx: &mut Rx, buffer: &mut Buffer) -> Result<()> {
    if is_host(rx, buffer) {
        Ok(())
    } else {
        classify(rx, buffer)
    }
}

/// The same for a message, which alone may be packed in pieces.
#[inline(always)]
pub(super) fn admit_message(rx: &mut Rx, buffer: &mut Buffer) -> Result<()> {
    if is_host(rx, buffer) || buffer.place() == Place::Streamed {
        Ok(())
    } else {
        classify(rx, buffer)
    }
}

/// The same for the bytes that a peer's get asks for.
pub(super) fn admit_source(rx: &mut Rx, buffer: &mut Buffer) -> Result<(), Refusal> {
    match buffer.place() {
        Place::Host => Ok(()),
        _ => classify(rx, buffer).map_err(gpu_failed),
    }
}

#[cold]
#[inline(never)]
fn classify(rx: &mut Rx, buffer: &mut Buffer) -> Result<()> {
    if buffer.place() == Place::Streamed {
        return Err(Error::invalid(
            "only tagged and active messages can be packed in pieces; pack this one whole",
        ));
    }
    rx.context
        .classify(buffer, |vendor| rx.gpus.copiers.of(vendor))
}

fn may_be_local(rx: &Rx, peer: PeerId) -> bool {
    (rx.peers[peer].route.plan())
        .is_none_or(|plan| plan.address.identity().host == rx.identity.host)
}

/// The row of the protocol table that a send's buffer belongs in.
#[inline]
pub(super) fn memory_of(rx: &Rx, id: OpId) -> MemoryClass {
    let op = &rx.ops[id];
    match op.buffer.staged() {
        None => MemoryClass::Host,
        Some(staged) if staged.is_shareable() && may_be_local(rx, op.peer) => MemoryClass::Shared,
        Some(_) => MemoryClass::Staged,
    }
}

/// If either end of a transfer is a GPU's: this end's GPU, and the peer's resources that hold
/// registrations of the other end.
fn ends(rx: &Rx, id: OpId) -> Option<(Option<Gpu>, Vec<u16>)> {
    let op = &rx.ops[id];
    let (keys, theirs) = match op.transfer.remote.as_ref()? {
        Remote::Offer(offer) => (&offer.devices, &offer.gpu),
        Remote::Key(key, _) => (&key.contents().devices, &key.contents().gpu),
    };
    let gpu = match op.buffer.staged() {
        Some(staged) => Some(staged.direct_range().and(staged.gpu(&rx.context))?),
        None => theirs.as_ref().map(|_| None)?,
    };
    Some((gpu, keys.iter().map(|key| key.resource).collect()))
}

/// The interfaces of the lane's transport that should move an operation's GPU memory.
pub(super) fn near_ifaces(rx: &Rx, id: OpId) -> Vec<usize> {
    let op = &rx.ops[id];
    let gpu = op
        .buffer
        .staged()
        .and_then(|staged| staged.gpu(&rx.context));
    let found = gpu.zip(rx.peers[op.peer].route.lane());
    found.map_or_else(Vec::new, |(gpu, lane)| {
        near(
            &rx.locals,
            &rx.local_of(lane).transport,
            gpu,
            rx.context.tuning(),
        )
    })
}

/// Has the rails opened that join the NICs near a transfer's two ends.
pub(super) fn note_use(rx: &mut Rx, id: OpId) {
    let (Some((gpu, far)), peer) = (ends(rx, id), rx.ops[id].peer) else {
        return;
    };
    if !rx.peers[peer].route.pairing.note(gpu, &far) {
        return;
    }
    rx.deferred.push_back(Deferred::Route(peer));
    // Without the peer's address this worker cannot dial, so it asks the peer to.
    if rx.peers[peer].route.plan().is_none() {
        let ifaces = match gpu {
            Some(_) => near_ifaces(rx, id),
            None => (rx.peers[peer].route.carriers())
                .map(|it| rx.connections[it].iface())
                .collect(),
        };
        for (iface, receivers) in ifaces.into_iter().zip(far) {
            rx.peers[peer].route.pairing.agree((iface, receivers));
            let senders = rx.locals[iface].resource;
            rx.peers.tell(peer, Frame::GpuRail { senders, receivers });
        }
    }
}

pub(super) fn on_rail(rx: &mut Rx, peer: PeerId, theirs: u16, ours: u16) {
    if let Some(iface) = rx.locals.iter().position(|it| it.resource == ours) {
        rx.peers[peer].route.pairing.agree((iface, theirs));
        rx.deferred.push_back(Deferred::Route(peer));
    }
}

/// Warns if an operation on GPU memory got no lease where one was to be expected.
pub(super) fn explain_staging(rx: &Rx, id: OpId) {
    let (op, route) = (&rx.ops[id], &rx.peers[rx.ops[id].peer].route);
    if let (Some(staged), Some(lane), []) = (op.buffer.staged(), route.lane(), &op.leases[..]) {
        let is_overdue = ends(rx, id).is_some_and(|(gpu, far)| route.pairing.is_overdue(gpu, &far));
        staged.explain_staging(&rx.context, &rx.locals, rx.local_of(lane), is_overdue);
    }
}

/// What an offer says of a buffer in GPU memory: to a local peer, how to copy straight from it.
pub(super) fn share(rx: &Rx, id: OpId) -> Option<Share> {
    let (op, host) = (&rx.ops[id], rx.identity.host);
    let staged = op.buffer.staged()?;
    let share = may_be_local(rx, op.peer).then(|| staged.share(host, usize::MAX));
    Some(share.flatten().unwrap_or_else(|| staged.mention(host)))
}

/// Whether peers' puts wait to be copied as one batch, at the end of this progress call.
#[inline(always)]
pub(crate) fn has_open_batch(rx: &Rx) -> bool {
    !rx.gpus.requests.is_empty()
}

/// Acts on the copies that have ended, and says whether any has.
#[inline(never)]
pub(super) fn poll_copies(rx: &mut Rx) -> bool {
    let mut moved = rx.gpus.copiers.poll();
    for ((peer, op), filled) in rx.gpus.requests.fill(rx.identity.host) {
        rma::answer(rx, peer, op, filled.map(u64::from));
        moved = true;
    }
    let mut ended = Vec::new();
    rx.gpus.waiting.retain(|&id, &mut awaited| {
        let staged = rx.ops.get(id).and_then(|op| op.buffer.staged());
        let is_copying = staged.is_some_and(|staged| staged.is_copying());
        ended.extend((!is_copying).then_some((id, awaited)));
        is_copying
    });
    for (id, awaited) in ended {
        moved = true;
        if let Some(op) = rx.ops.live(id).filter(|_| awaited == Awaited::Payload) {
            match op.buffer.staged().map(|staged| staged.status()) {
                Some(Err(error)) => drop(abort::fail(rx, id, Refusal::GpuFailed, error)),
                _ => bulk::land(rx, id, op.transfer.length),
            }
        }
        rx.report_if_free(id);
    }
    moved
}

/// Whether an operation's last bytes are in place. If so, it takes on their outcome.
pub(super) fn copies_have_ended(rx: &mut Rx, id: OpId) -> bool {
    let op = &mut rx.ops[id];
    let Some(staged) = op.buffer.staged() else {
        return true;
    };
    staged.flush();
    if staged.is_copying() {
        rx.gpus.waiting.entry(id).or_insert(Awaited::Staging);
        return false;
    }
    let (is_lost, status) = (staged.is_lost(), staged.status());
    if is_lost {
        op.lose_buffer();
    }
    op.doom(status.err());
    true
}

/// Starts to fill a buffer from a peer's GPU memory; `false` if it cannot.
pub(super) fn copy_payload(rx: &mut Rx, id: OpId, share: &Share) -> bool {
    let op = &mut rx.ops[id];
    let (staged, length) = (op.buffer.staged(), op.transfer.length);
    let Some((staged, source)) =
        staged.and_then(|it| Some((it, it.map(rx.identity.host, share, length)?)))
    else {
        return false;
    };
    staged.fill_from(source);
    op.transfer.reach(length);
    rx.gpus.waiting.insert(id, Awaited::Payload);
    true
}

/// `None` if the bytes that an operation's next frame starts with are in host memory.
#[inline]
pub(super) fn stage_next(rx: &mut Rx, id: OpId) -> Option<Step> {
    let op = &rx.ops[id];
    op.buffer.staged()?;
    stage(
        rx,
        id,
        op.transfer.issued..op.transfer.length.min(op.transfer.issued + 1),
    )
}

/// The same for the whole buffer, since a message that has begun to leave cannot fail.
#[inline]
pub(super) fn stage_whole(rx: &mut Rx, id: OpId) -> Option<Step> {
    let op = &rx.ops[id];
    op.buffer.staged()?;
    stage(rx, id, 0..op.transfer.length)
}

#[cold]
pub(super) fn stage(rx: &mut Rx, id: OpId, needed: Range<usize>) -> Option<Step> {
    let op = &rx.ops[id];
    let staged = op.buffer.staged()?;
    let is_ready = staged.load(needed, op.transfer.length);
    if let Err(error) = staged.status() {
        let reason = op
            .cookie()
            .map_or_else(|| gpu_failed(error.clone()), |_| Refusal::GpuFailed);
        return Some(abort::fail(rx, id, reason, error));
    }
    if !is_ready || op.transfer.length - op.transfer.issued <= staged.piece() {
        stage_ahead(rx, id);
    }
    if !is_ready || staged.is_copying() {
        rx.gpus.waiting.entry(id).or_insert(Awaited::Staging);
    }
    (!is_ready).then_some(Step::Blocked)
}

/// Starts on the operations behind `head`, so that each does not wait out a copy of its own.
fn stage_ahead(rx: &Rx, head: OpId) {
    let head = &rx.ops[head];
    let peer = &rx.peers[head.peer];
    let queue = match head.state {
        _ if head.transfer.method() != Method::Still => Queue::Bulk,
        State::Stream(_) => Queue::Streams,
        _ => Queue::Ordered,
    };
    for &id in peer.outbox.queue(queue).iter().skip(1).take(LOOKAHEAD) {
        let Some(op) = rx.ops.live(id).filter(|op| op.transfer.issued == 0) else {
            continue;
        };
        let is_eager = matches!(
            peer.protocols.choose(op.transfer.length, memory_of(rx, id)),
            Protocol::Eager | Protocol::Pipelined
        );
        let is_staged = match (&op.state, op.transfer.method()) {
            (_, Method::Data(_) | Method::Puts) | (State::Stream(_), _) => true,
            (State::Queued(outgoing), _) => is_eager && outgoing.waits.is_none(),
            (
                State::Rma(rma::State::Queued {
                    access: Use::Write, ..
                }),
                _,
            ) => is_eager,
            _ => false,
        };
        if let Some(staged) = op.buffer.staged().filter(|_| is_staged) {
            staged.load(0..0, op.transfer.length.min(staged.piece()));
        }
    }
}

/// Starts a put or get between two GPUs of one machine; `None` if it is not one.
#[inline]
pub(super) fn ask_for_copy(tx: &mut Tx, lane: ConnectionId, id: OpId, access: Use) -> Option<Step> {
    let op = &tx.rx.ops[id];
    let (staged, Some(Remote::Key(key, address))) = (op.buffer.staged()?, &op.transfer.remote)
    else {
        return None;
    };
    key.contents()
        .gpu
        .as_ref()
        .filter(|it| staged.is_beside(tx.rx.identity.host, it))?;
    let payload = match access {
        Use::Read => Vec::new(),
        // A short put ends without its target's help.
        _ if op.transfer.length < tx.rx.peers[op.peer].protocols.gpu_copy_from => return None,
        _ => staged
            .share(tx.rx.identity.host, tx.rx.connections[lane].max_payload())?
            .pack(),
    };
    let (region, address, length) = (key.region_id(), *address, op.transfer.length as u64);
    let (frame, payload) = (
        Frame::GpuCopy {
            op: id.to_wire(),
            region,
            address,
            length,
        },
        tx.rx.pool.copy(&[&payload]).ok()?,
    );
    if let Err(payload) = tx.post_own(lane, frame, payload, Batching::Now) {
        tx.rx.pool.give(payload);
        return Some(Step::Blocked);
    }
    tx.rx.ops[id].state = State::Rma(rma::State::Copying(access));
    rma::expose_to_overtaking(tx.rx, id, access, address);
    Some(Step::Left)
}

/// A peer asks to have its GPU memory copied to a region or, with none, for leave to read one.
pub(super) fn on_copy(
    rx: &mut Rx,
    peer: PeerId,
    (region, address, length): (u64, u64, u64),
    op: u64,
    payload: &[u8],
) -> Result<(), Fault> {
    let source = (!payload.is_empty())
        .then(|| Share::unpack(payload).ok_or(UNREADABLE))
        .transpose()?;
    let is_taken = (rma::region(&mut rx.regions, &rx.context, region).cloned()).and_then(
        |region| match source {
            Some(source) => {
                rx.gpus.requests.add_fill(
                    region,
                    (peer, op),
                    Fill {
                        address,
                        length,
                        source,
                    },
                );
                Ok(true)
            }
            None => grant(rx, peer, op, region.source(address, length)?.0),
        },
    );
    if is_taken != Ok(true) {
        rma::answer(rx, peer, op, is_taken.map(|_| 0));
    }
    Ok(())
}

/// Lets a peer's get copy from a buffer, and says whether that could be done.
fn grant(rx: &mut Rx, peer: PeerId, op: u64, mut buffer: Buffer) -> Result<bool, Refusal> {
    admit_source(rx, &mut buffer)?;
    let room = (rx.peers[peer].route.connections())
        .map(|it| rx.connections[it].max_payload())
        .min();
    let share = buffer
        .staged()
        .and_then(|it| it.share(rx.identity.host, room?));
    let packed = share.and_then(|share| rx.pool.copy(&[&share.pack()]).ok());
    Ok(packed
        .map(|it| rx.peers.tell_with(peer, Frame::GpuGrant { op }, it))
        .is_some())
}

/// The owner of a region lets a get copy from it.
pub(super) fn on_grant(rx: &mut Rx, peer: PeerId, op: u64, payload: &[u8]) -> Result<(), Fault> {
    let share = Share::unpack(payload).ok_or(UNREADABLE)?;
    let Some(id) = rx.ops.named_by(peer, op) else {
        return Ok(());
    };
    if !matches!(rx.ops[id].state, State::Rma(rma::State::Copying(Use::Read))) {
        return Err("it gave leave for a copy that was not asked for".into());
    }
    match copy_payload(rx, id, &share) {
        true => rx.ops[id].state = State::Rma(rma::State::Moving(Use::Read)),
        false => on_copy_answered(rx, id, Use::Read, false),
    }
    Ok(())
}

/// Any other answer to a `GpuCopy`. Where the memory cannot be mapped, the bytes move as they would
/// between machines.
pub(super) fn on_copy_answered(rx: &mut Rx, id: OpId, access: Use, copied: bool) {
    let op = &mut rx.ops[id];
    if op.is_doomed() || (copied && access == Use::Write) {
        return rx.finish(id, Ok(()));
    }
    op.state = State::Rma(rma::State::Moving(access));
    bulk::start(
        rx,
        id,
        if access == Use::Read {
            Method::Read
        } else {
            Method::Write
        },
    );
}
