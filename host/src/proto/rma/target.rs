//! The side of a put or get that owns the memory.

use super::State;
use crate::hint::{unlikely, usually};
use crate::ids::{ConnectionId, PeerId};
use crate::memory::{Backing, Buffer, Region};
use crate::proto::answers::Answer;
use crate::proto::bulk::{self, Method};
use crate::proto::op::{Owner, State as Any};
use crate::proto::tx::wire;
use crate::proto::{Rx, Tx, gpu};
use crate::wire::{Frame, Refusal};
use polyrail_loader::abi::MIN_PAYLOAD;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

/// The regions that peers have used, which spares a look into the context's shared map.
#[derive(Default)]
pub(in crate::proto) struct Regions {
    last: Option<(u64, Arc<Region>)>,
    known: FxHashMap<u64, Arc<Region>>,
}

#[inline(always)]
pub(in crate::proto) fn region<'a>(
    regions: &'a mut Regions,
    context: &crate::Context,
    id: u64,
) -> Result<&'a Arc<Region>, Refusal> {
    if !matches!(regions.last, Some((last, _)) if last == id) {
        unlikely();
        regions.last = Some((id, find_region(&mut regions.known, context, id)?.clone()));
    }
    regions
        .last
        .as_ref()
        .map(|last| &last.1)
        .ok_or(Refusal::Released)
}

#[cold]
#[inline(never)]
fn find_region<'a>(
    known: &'a mut FxHashMap<u64, Arc<Region>>,
    context: &crate::Context,
    id: u64,
) -> Result<&'a Arc<Region>, Refusal> {
    if known.len() == known.capacity() && !known.contains_key(&id) {
        known.retain(|_, region| !region.is_released());
    }
    Ok(match known.entry(id) {
        Entry::Occupied(region) => region.into_mut(),
        Entry::Vacant(slot) => {
            slot.insert(context.regions().get(&id).ok_or(Refusal::Released)?.clone())
        }
    })
}

/// Tells an initiator how its operation went. One that waits for nothing hears only of failure.
#[inline(always)]
pub(in crate::proto) fn answer(rx: &mut Rx, peer: PeerId, op: u64, result: Result<u64, Refusal>) {
    match result {
        Ok(_) if op == 0 => {}
        Ok(value) => rx.answer(peer, Answer::Fin { op, value }),
        Err(reason) => refuse(rx, peer, op, reason),
    }
}

#[cold]
fn refuse(rx: &mut Rx, peer: PeerId, op: u64, reason: Refusal) {
    rx.peers.tell(peer, Frame::Refused { op, reason });
}

#[inline(always)]
pub(in crate::proto) fn on_put(
    rx: &mut Rx,
    peer: PeerId,
    (id, address): (u64, u64),
    op: u64,
    payload: &[u8],
) {
    let written = region(&mut rx.regions, &rx.context, id).and_then(
        #[inline(always)]
        |it| it.write(address, payload),
    );
    answer(rx, peer, op, written.map(|()| payload.len() as u64));
}

/// A peer's get.
#[derive(Clone, Copy)]
pub(in crate::proto) struct Read {
    pub op: u64,
    pub region: u64,
    pub address: u64,
    pub length: u64,
}

/// Answers a get of host memory that is allowed, if that can go as a short message.
#[inline(always)]
pub(in crate::proto) fn send_read(tx: &mut Tx, lane: ConnectionId, read: Read) -> Option<()> {
    let Read {
        op,
        address,
        length,
        ..
    } = read;
    let mut wire = wire!(tx);
    let region = usually!(region(&mut tx.rx.regions, &tx.rx.context, read.region).ok());
    region.lend(
        address,
        length,
        #[inline(always)]
        |bytes| {
            wire.send_short(lane, Frame::Data { op, offset: 0 }, bytes)
                .then_some(())
        },
    )
}

/// Answers any get by the peer's outbox.
#[inline(never)]
pub(in crate::proto) fn queue_read(
    rx: &mut Rx,
    (peer, op): (PeerId, u64),
    (id, address): (u64, u64),
    length: u64,
) {
    let served = region(&mut rx.regions, &rx.context, id).and_then(|region| {
        if length > MIN_PAYLOAD as u64 || region.resident.is_some() {
            return region.source(address, length).map(Some);
        }
        // One frame holds it, so it needs no record.
        let mut bytes = rx
            .pool
            .take(length as usize)
            .map_err(|_| Refusal::OutOfMemory)?;
        let read = region.read(address, &mut bytes);
        match read {
            Ok(()) => rx
                .peers
                .tell_with(peer, Frame::Data { op, offset: 0 }, bytes),
            Err(_) => rx.pool.give(bytes),
        }
        read.map(|()| None)
    });
    if let Err(reason) =
        served.and_then(|it| it.map_or(Ok(()), |source| serve(rx, peer, op, source)))
    {
        refuse(rx, peer, op, reason);
    }
}

#[inline(never)]
fn serve(
    rx: &mut Rx,
    peer: PeerId,
    op: u64,
    (mut buffer, backing): (Buffer, Arc<Backing>),
) -> Result<(), Refusal> {
    rx.ops.admit().map_err(|_| Refusal::OutOfMemory)?;
    gpu::admit_source(rx, &mut buffer)?;
    if buffer.is_empty() {
        return Err(Refusal::OutOfBounds);
    }
    let (id, _) = (rx.ops).insert(
        Owner::peer(peer, None),
        Any::Rma(State::Serving(backing)),
        buffer,
    );
    bulk::start(rx, id, Method::Data(op));
    Ok(())
}
