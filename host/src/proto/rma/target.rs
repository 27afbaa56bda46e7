//! The side of a put or get that owns the memory.

use super::State;
use crate::hint::{require, usually};
use crate::ids::PeerId;
use crate::memory::{Backing, Buffer, Region};
use crate::proto::bulk::{self, Method};
use crate::proto::op::{Owner, State as Any};
use crate::proto::{Rx, gpu};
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
    if regions.last.as_ref().is_none_or(|last| last.0 != id) {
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
        Ok(value) => rx.answer(peer, Frame::Fin { op, value }),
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

#[inline(always)]
pub(in crate::proto) fn on_get(
    rx: &mut Rx,
    peer: PeerId,
    (id, address): (u64, u64),
    length: u64,
    op: u64,
) {
    if answer_get(rx, (peer, op), (id, address), length).is_none() {
        queue_answer(rx, peer, (id, address), length, op);
    }
}

/// Answers a short get of host memory that is allowed, if that can leave with this run's answers.
#[inline(always)]
fn answer_get(
    rx: &mut Rx,
    (peer, op): (PeerId, u64),
    (id, address): (u64, u64),
    length: u64,
) -> Option<()> {
    require!(rx.may_be_short(peer, usually!(length.try_into().ok())));
    let region = usually!(region(&mut rx.regions, &rx.context, id).ok());
    require!(region.resident.is_none());
    let (to, frame) = ((peer, &rx.peers[peer]), Frame::Data { op, offset: 0 });
    rx.answers.add(
        to,
        frame,
        length as usize,
        #[inline(always)]
        |room| region.read(address, room).is_ok(),
    )
}

#[inline(never)]
fn queue_answer(rx: &mut Rx, peer: PeerId, (id, address): (u64, u64), length: u64, op: u64) {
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
