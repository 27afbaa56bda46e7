//! Atomics: by a plain instruction on shared memory, by a device, or by the owner's worker.
//!
//! ```text
//! Atomic ──►   ◄── Fin, with the earlier value, if that is wanted
//! ```

use super::bulk::{self, Remote};
use super::op::{Owner, State as Any};
use super::tx::Shot;
use super::{Fault, Peer, Rx, Step, Tx, rma};
use crate::event::{Outcome, Started};
use crate::hint::require;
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
    Asked(Atomic),
    OnDevice(Atomic),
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

/// Does a whole [`start`] if that takes a plain instruction or a short message.
#[inline(always)]
pub(crate) fn try_start(
    tx: &mut Tx,
    endpoint: EndpointId,
    (atomic, fetch): (Atomic, bool),
    (key, address): (&RemoteKey, u64),
    cookie: u64,
) -> Option<Started> {
    let ((peer, _), fence) = (tx.rx.endpoints.if_open(endpoint)?, tx.rx.fences);
    if key.is_direct(Use::Atomic) {
        require!(rma::is_immediate(tx.rx, peer, key, Use::Atomic));
        let earlier = key.atomic_direct(address, atomic).ok()?;
        return Some(Started::with(cookie, Outcome::of(0, earlier)));
    }
    require!(key.check(address, atomic.width.into(), Use::Atomic).is_ok());
    require!(key.contents().atomics == AtomicDomain::Cpu);
    if !fetch {
        let shot = shot((peer, fence), 0, (key, address), atomic);
        tx.inject(shot, Span::EMPTY)?.order.count_write();
        return Some(Started::done(cookie));
    }
    let owner = Owner::program(peer, endpoint, cookie);
    tx.ask(
        #[inline(always)]
        |op| shot((peer, fence), op, (key, address), atomic),
        Span::EMPTY,
        owner,
        Some((Use::Atomic, address)),
        #[inline(always)]
        || (Any::Atomic(State::Asked(atomic)), Buffer::empty()),
    )
}

#[inline(always)]
fn shot(
    (peer, fence): (PeerId, u64),
    op: u64,
    (key, address): (&RemoteKey, u64),
    atomic: Atomic,
) -> Shot<impl FnOnce(&mut Peer) -> bool> {
    Shot::new(
        peer,
        frame(op, key, address, atomic),
        0,
        #[inline(always)]
        move |peer| {
            peer.order.pass(fence) && !peer.order.would_spoil_a_get(address, atomic.width.into())
        },
    )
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
    if key.is_direct(Use::Atomic) && rma::begin_direct(tx.rx, peer) {
        return match key.atomic_direct(address, atomic) {
            Ok(earlier) => Started::with(cookie, Outcome::of(0, earlier)),
            Err(refusal) => Started::failed(cookie, refusal),
        };
    }
    let state = Any::Atomic(State::Queued {
        atomic,
        fetch,
        fence: tx.rx.fences,
    });
    let id = tx.record(
        Owner::program(peer, endpoint, cookie),
        state,
        Buffer::empty(),
    );
    tx.rx.ops[id].transfer.remote = Some(Remote::Key(key.clone(), address));
    tx.submit(peer, id)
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
                tx.rx.ops[id].state = Any::Atomic(State::OnDevice(atomic));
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
            tx.rx.ops[id].state = Any::Atomic(State::Asked(atomic));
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

#[inline(always)]
pub(super) fn on_atomic(
    rx: &mut Rx,
    peer: PeerId,
    (region, address): (u64, u64),
    op: u64,
    atomic: Option<Atomic>,
) -> Result<(), Fault> {
    let atomic = atomic.ok_or("it asked for an unknown atomic")?;
    let earlier = rma::region(&mut rx.regions, &rx.context, region).and_then(
        #[inline(always)]
        |it| it.atomic(address, atomic),
    );
    count_futile(rx, earlier.is_ok_and(|it| atomic.was_futile(it)));
    rma::answer(rx, peer, op, earlier);
    Ok(())
}

#[inline]
pub(super) fn on_result(rx: &mut Rx, id: OpId, value: u64) {
    if let Any::Atomic(State::Asked(atomic) | State::OnDevice(atomic)) = rx.ops[id].state {
        count_futile(rx, atomic.was_futile(value));
    }
    rx.ops[id].outcome.value = value;
    rx.finish(id, Ok(()));
}

#[inline(always)]
pub(super) fn count_futile(rx: &mut Rx, was_futile: bool) {
    rx.futile_atomics = rx.futile_atomics.wrapping_add(was_futile.into());
}

/// Whether a peer has been spinning on a word here since this was last asked, or the program on a
/// peer's. Whoever could end that may be waiting for this very core.
pub(crate) fn take_futility(rx: &mut Rx) -> bool {
    std::mem::take(&mut rx.futile_atomics) > 1
}
