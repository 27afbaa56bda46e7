//! Doing the puts, gets and atomics that peers ask for by message.

use super::{Kind, Motion, Op, PeerId, State};
use crate::memory::{Atomic, Region};
use crate::wire::{Frame, Refusal};
use std::collections::hash_map::Entry;

impl State {
    pub(super) fn region(&mut self, id: u64) -> Result<&std::sync::Arc<Region>, Refusal> {
        if self.regions.len() == self.regions.capacity() && !self.regions.contains_key(&id) {
            self.regions.retain(|_, region| !region.is_released());
        }
        Ok(match self.regions.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(
                self.context
                    .regions()
                    .get(&id)
                    .ok_or(Refusal::Released)?
                    .clone(),
            ),
        })
    }

    /// Tells the initiator how its operation went. One that waits for nothing hears only of failure.
    pub(super) fn answer(&mut self, peer: PeerId, op: u64, result: Result<u64, Refusal>) {
        match result {
            Ok(_) if op == 0 => {}
            Ok(value) => self.tell(peer, Frame::Done { op, value }),
            Err(reason) => self.tell(peer, Frame::Refused { op, reason }),
        }
    }

    pub(super) fn on_put(
        &mut self,
        peer: PeerId,
        region: u64,
        address: u64,
        op: u64,
        payload: &[u8],
    ) {
        let written = self
            .region(region)
            .and_then(|region| region.write(address, payload));
        self.answer(peer, op, written.map(|()| payload.len() as u64));
    }

    pub(super) fn on_atomic(
        &mut self,
        peer: PeerId,
        region: u64,
        address: u64,
        op: u64,
        atomic: Atomic,
    ) {
        let earlier = self
            .region(region)
            .and_then(|region| region.atomic(address, atomic));
        self.answer(peer, op, earlier);
    }

    pub(super) fn on_get(&mut self, peer: PeerId, region: u64, address: u64, length: u64, op: u64) {
        match self
            .region(region)
            .and_then(|region| region.source(address, length))
            .and_then(|(mut buffer, backing)| {
                self.admit_source(&mut buffer).map(|()| (buffer, backing))
            }) {
            Ok((buffer, backing)) => {
                let id = self
                    .ops
                    .insert(Op::new(Kind::Serve(backing), None, peer, buffer));
                self.start_bulk(id, Motion::Data(op));
            }
            Err(reason) => self.tell(peer, Frame::Refused { op, reason }),
        }
    }
}
