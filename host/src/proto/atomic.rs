//! Atomics: by a plain instruction on shared memory, by a device, or by the owner's worker.
//!
//! ```text
//! Atomic ──►   ◄── Fin, with the earlier value, if that is wanted
//! ```

use super::bulk::{self, Remote};
use super::op::{Owner, State as Any};
use super::tx::Shot;
use super::{Fault, Peer, Rx, Step, Tx, rma};
use crate::event::Started;
use crate::ids::{ConnectionId, EndpointId, OpId, PeerId};
use crate::iface::{Batching, Sent};
use crate::memory::{Atomic, Buffer, RemoteKey, Span, Use};
use crate::wire::{AtomicDomain, DeviceKey, Frame};
use crate::{Error, ErrorKind};
use polyrail_loader::abi::Capabilities;

#[derive(Clone, Copy)]
pub(super) enum State {
    /// It follows so many of the worker's fences, and its route is still open.
    Queued {
        atomic: Atomic,
        fetch: bool,
        fence: u64,
    },
    /// It waits for its `Fin`.
    Asked,
    OnDevice,
}

#[inline(always)]
fn frame(op: u64, key: &RemoteKey, address: u64, atomic: Atomic) -> Frame {
    Frame::Atomic {
        op,
        region: key.region_id(),
        address,
        operand: atomic.operand,
        compare: atomic.compare(),
        code: atomic.code().0 as u8,
        width: atomic.width,
    }
}

/// Does a whole [`start`] if that takes a plain instruction, and gives the earlier value.
#[inline(always)]
pub(crate) fn try_apply(
    rx: &mut Rx,
    endpoint: EndpointId,
    atomic: Atomic,
    address: u64,
    key: &RemoteKey,
) -> Option<u64> {
    let (peer, _) = rx.endpoints.if_open(endpoint)?;
    rma::is_immediate(rx, peer, key, Use::Atomic)
        .then(|| key.atomic_direct(address, atomic).ok())?
}

#[inline]
pub(crate) fn start(
    tx: &mut Tx,
    endpoint: EndpointId,
    (atomic, fetch): (Atomic, bool),
    (key, address): (&RemoteKey, u64),
    cookie: u64,
) -> Started {
    let checked = key
        .check(address, atomic.width.into(), Use::Atomic)
        .map_err(Error::from);
    let peer = match checked
        .and_then(|()| tx.rx.ops.admit())
        .and_then(|()| tx.rx.endpoints.require_open(endpoint))
    {
        Ok((peer, _)) => peer,
        Err(error) => return Started::failed(cookie, error),
    };
    let (owner, fence) = (Owner::program(peer, endpoint, cookie), tx.rx.fences);
    let is_direct = key.is_direct(Use::Atomic);
    if is_direct && rma::begin_direct(tx.rx, peer) {
        let applied = key.atomic_direct(address, atomic);
        return applied.map_or_else(
            |it| Started::failed(cookie, it),
            |value| Started::with(cookie, crate::event::Outcome::of(0, value)),
        );
    }
    let op = if fetch {
        tx.rx.ops.next_id().to_wire()
    } else {
        0
    };
    let shot = Shot {
        peer,
        frame: frame(op, key, address, atomic),
        cost: 0,
        allowed: |peer: &mut Peer| {
            key.contents().atomics == AtomicDomain::Cpu
                && !is_direct
                && peer.order.pass(fence)
                && !peer.order.would_spoil_a_get(address, atomic.width.into())
        },
    };
    match tx.inject(shot, Span::EMPTY) {
        Some(peer) if !fetch => {
            peer.order.count_write();
            Started::done(cookie)
        }
        Some(_) => {
            let id = tx.record(owner, Any::Atomic(State::Asked), Buffer::empty());
            rma::expose_to_overtaking(tx.rx, id, Use::Atomic, address);
            Started::pending(id)
        }
        None => {
            let id = tx.record(
                owner,
                Any::Atomic(State::Queued {
                    atomic,
                    fetch,
                    fence,
                }),
                Buffer::empty(),
            );
            tx.rx.ops[id].transfer.remote = Some(Remote::Key(key.clone(), address));
            tx.submit(peer, id)
        }
    }
}

/// Starts the atomic whose turn it is.
pub(super) fn step(tx: &mut Tx, lane: ConnectionId, id: OpId, batching: Batching) -> Step {
    let op = &tx.rx.ops[id];
    let (
        &Any::Atomic(State::Queued {
            atomic,
            fetch,
            fence,
        }),
        Some(Remote::Key(key, address)),
    ) = (&op.state, &op.transfer.remote)
    else {
        return Step::Left;
    };
    let (peer, key, address) = (op.peer, key.clone(), *address);
    let order = &mut tx.rx.peers[peer].order;
    if !order.pass(fence) || order.would_spoil_a_get(address, atomic.width.into()) {
        return Step::Blocked;
    }
    let device = able_device(tx.rx, peer, &key, atomic);
    if (key.is_direct(Use::Atomic) || device.is_some()) && !rma::may_leave_lane(tx.rx, peer) {
        return Step::Blocked;
    }
    let result = if key.is_direct(Use::Atomic) {
        (key.atomic_direct(address, atomic).map_err(Error::from))
            .map(|value| tx.rx.ops[id].outcome.value = value)
    } else if let Some((rail, device_key)) = device {
        match tx.wire().atomic(rail, id, atomic, (address, device_key)) {
            Ok(Sent::Blocked) => return Step::Blocked,
            Ok(sent @ Sent::Pending(_)) => {
                tx.hold_if_pending(id, sent);
                tx.rx.ops[id].state = Any::Atomic(State::OnDevice);
                rma::expose_to_overtaking(tx.rx, id, Use::Write, address);
                return Step::Left;
            }
            Ok(Sent::Done) => Err(Error::new(
                ErrorKind::System,
                "the plugin gave no result for an atomic",
            )),
            Err(cause) => Err(bulk::device_error(tx.rx, rail, &cause)),
        }
    } else if let AtomicDomain::Device(_) = key.contents().atomics {
        let text = "the memory's owner set `atomics.domain = device`, and no lane can do this atomic on that device";
        Err(Error::new(ErrorKind::Unsupported, text))
    } else {
        let frame = frame(if fetch { id.to_wire() } else { 0 }, &key, address, atomic);
        if !tx.post(lane, id, (frame, &crate::memory::Parts::new()), batching, 0) {
            return Step::Blocked;
        }
        if fetch {
            tx.rx.ops[id].state = Any::Atomic(State::Asked);
            rma::expose_to_overtaking(tx.rx, id, Use::Atomic, address);
            return Step::Left;
        }
        tx.rx.peers[peer].order.count_write();
        Ok(())
    };
    tx.rx.finish(id, result);
    Step::Left
}

/// A rail whose device may do an atomic on this memory, with its key.
fn able_device<'a>(
    rx: &Rx,
    peer: PeerId,
    key: &'a RemoteKey,
    atomic: Atomic,
) -> Option<(ConnectionId, &'a [u8])> {
    let (resource, is_optional) = match key.contents().atomics {
        AtomicDomain::Cpu => return None,
        AtomicDomain::Coherent(resource) => (resource, true),
        AtomicDomain::Device(resource) => (resource, false),
    };
    let route = &rx.peers[peer].route;
    let rail = route.carriers().find(|&rail| {
        let abilities = rx.local_of(rail).device.atomics;
        let codes = if atomic.width == 4 {
            abilities.ops32
        } else {
            abilities.ops64
        };
        // One that a device had when its rail was lost could not be sent again.
        let is_unwise = is_optional && rx.connections[rail].retransmit().is_some();
        // Another transport's device may have the same registration. It serves if nothing else may.
        let key_of = |resource| DeviceKey::find(&key.contents().devices, resource);
        let has_common_keys = !is_optional && rx.local_of(rail).can(Capabilities::COMMON_KEYS);
        let leads_there =
            |far| far == resource || (has_common_keys && key_of(far) == key_of(resource));
        route.remote_resource(rail).is_some_and(leads_there)
            && codes.contains(atomic.code())
            && !is_unwise
    })?;
    Some((rail, DeviceKey::find(&key.contents().devices, resource)?))
}

#[inline]
pub(super) fn on_atomic(
    rx: &mut Rx,
    peer: PeerId,
    (region, address): (u64, u64),
    op: u64,
    atomic: Option<Atomic>,
) -> Result<(), Fault> {
    let atomic = atomic.ok_or("it asked for an unknown atomic")?;

    let earlier =
        rma::region(&mut rx.regions, &rx.context, region).and_then(|it| it.atomic(address, atomic));
    rma::answer(rx, peer, op, earlier);
    Ok(())
}

#[inline]
pub(super) fn on_result(rx: &mut Rx, id: OpId, value: u64) {
    rx.ops[id].outcome.value = value;
    rx.finish(id, Ok(()));
}
