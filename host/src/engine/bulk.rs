//! Striping large transfers. Each rail takes the next piece when it has room, so a faster rail
//! takes more, by what it really delivers.

use super::Engine;
use super::pump::Step;
use crate::Error;
use crate::memory::{Lease, Parts};
use crate::protocol::{Kind, LinkId, Motion, OpId, PeerId, Purpose, wire_id};
use crate::wire::Frame;
use polyrail_loader::abi::Access;
use polyrail_loader::driver::Posted;

/// The longest piece when rails share a transfer. Shorter ones would even them out better, at more
/// cost for each byte.
pub(super) const STRIPE: usize = 256 << 10;
/// How many pieces a rail may hold while others could take them.
const RAIL_DEPTH: usize = 4;

impl Engine {
    pub(super) fn pump_bulk(&mut self, id: PeerId) -> bool {
        let mut moved = false;
        let mut blocked_in_a_row = 0;
        while let Some(&op) = self.state.peers[id].bulk.front() {
            let peer = &mut self.state.peers[id];
            let count = 1 + peer.rails.len();
            peer.next_rail = (peer.next_rail + 1) % count;
            let Some(link) = peer.rails.get(peer.next_rail).copied().or(peer.lane) else {
                break;
            };
            match self.step_bulk(link, op, count > 1) {
                Step::Blocked if blocked_in_a_row + 1 >= count => break,
                Step::Blocked => blocked_in_a_row += 1,
                step => {
                    if step == Step::Left {
                        self.state.peers[id].bulk.pop_front();
                    }
                    (moved, blocked_in_a_row) = (true, 0);
                }
            }
        }
        moved
    }

    fn step_bulk(&mut self, link: LinkId, id: OpId, striped: bool) -> Step {
        let Some(op) = self.state.ops.get(id).filter(|op| !op.finished) else {
            return Step::Left;
        };
        if striped && self.state.links[link].loans >= RAIL_DEPTH {
            return Step::Blocked;
        }
        let limit = if striped { STRIPE } else { usize::MAX }.min(op.length - op.issued);
        let offset = op.issued as u64;
        let frame = match (op.motion, &op.kind) {
            (Motion::Data(op), _) => Frame::Data { op, offset },
            (Motion::PutFrames, Kind::Put(target)) => Frame::Put {
                region: target.key.region_id(),
                address: target.address + offset,
                op: wire_id(id),
            },
            (Motion::Device, _) => return self.step_device(link, id, limit),
            _ => return Step::Left,
        };
        if let Some(step) = self.stage_next(id) {
            return step;
        }
        let (op, mut parts) = (&self.state.ops[id], Parts::new());
        op.buffer.lend(
            op.issued,
            limit.min(self.state.links[link].max_payload),
            &mut parts,
        );
        if !self.post(link, frame, &parts, false, Purpose::Piece(id)) {
            return Step::Blocked;
        }
        match frame {
            Frame::Data { .. } => self.count_issued(id, parts.len()),
            _ => self.count_unanswered(id, parts.len()),
        }
    }

    /// Counts bytes sent for an operation that ends once they have all landed.
    fn count_unanswered(&mut self, id: OpId, length: usize) -> Step {
        let op = &mut self.state.ops[id];
        op.issued += length;
        if op.issued < op.length {
            Step::Advanced
        } else {
            Step::Left
        }
    }

    /// The longest piece of an operation that a link's device can move; 0 if it can move none.
    fn device_limit(&self, link: LinkId, id: OpId) -> usize {
        let (record, op) = (&self.state.links[link], &self.state.ops[id]);
        let limits = self.state.locals[record.port].device.one_sided;
        match op.kind {
            _ if self.remote_side(link, id).is_none() => 0,
            Kind::Put(_) => limits.max_put,
            _ if record.get_denied => 0,
            _ => limits.max_get,
        }
    }

    /// Registers an operation's buffer with each device that can move it, and says whether any can.
    pub(super) fn lease_for_devices(&mut self, id: OpId) -> bool {
        let op = &self.state.ops[id];
        let access = if matches!(op.kind, Kind::Put(_)) {
            Access(0)
        } else {
            Access::LOCAL_WRITE
        };
        let able = self
            .state
            .carriers(op.peer)
            .filter(|&link| self.device_limit(link, id) > 0);
        // One piece needs one device.
        let resources = able
            .take(op.length.div_ceil(STRIPE))
            .map(|link| self.state.locals[self.state.links[link].port].resource);
        let leases =
            resources.map(|resource| Lease::new(&self.state.context, resource, &op.buffer, access));
        let leases = Vec::from_iter(leases);
        self.state.keep_leases(id, leases);
        !self.state.ops[id].leases.is_empty()
    }

    fn step_device(&mut self, link: LinkId, id: OpId, limit: usize) -> Step {
        let op = &self.state.ops[id];
        let wanted = !matches!(op.kind, Kind::Receive { .. })
            || self.state.peers[op.peer].protocols.get_from.is_some();
        if op.leases.is_empty() && !(wanted && self.lease_for_devices(id)) {
            self.state.pull(id);
            return Step::Left;
        }
        let length = limit.min(self.device_limit(link, id));
        if length == 0 {
            return Step::Blocked;
        }
        match self.transfer(link, id, length) {
            Ok(Posted::WouldBlock) => Step::Blocked,
            Ok(Posted::Pending) => {
                self.state.lend(link, Purpose::Transfer { op: id, length });
                self.count_unanswered(id, length)
            }
            Ok(Posted::Done) => {
                let step = self.count_unanswered(id, length);
                self.state.land(id, length);
                step
            }
            Err(cause) => {
                let error = Error::from_plugin(
                    self.state.locals[self.state.links[link].port].name(),
                    &cause,
                );
                self.state.device_failed(link, id, &cause, error);
                Step::Left
            }
        }
    }
}
