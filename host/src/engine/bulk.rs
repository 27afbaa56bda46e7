//! Striping large transfers. A faster rail takes more, by what it really delivers: a device's
//! pieces end when they have landed, and pieces in frames when the peer confirms them.

use super::Engine;
use super::pump::Step;
use crate::Error;
use crate::memory::{Lease, Parts};
use crate::protocol::{Kind, LinkId, Motion, OpId, Pace, PeerId, Purpose, wire_id};
use crate::wire::Frame;
use polyrail_loader::abi::{Access, Status};
use polyrail_loader::driver::Posted;

/// The longest piece when rails share a transfer. Shorter ones would even them out better, at more
/// cost for each byte.
const STRIPE: usize = 256 << 10;
/// A transfer is cut into at least this many pieces for each rail, if they are not too short.
const PIECES_PER_RAIL: usize = 4;
/// How many pieces a rail of unknown speed may hold while others could take them.
const RAIL_DEPTH: usize = 4;
/// How many queued transfers count when a rail's share is judged.
const LOOKAHEAD: usize = 32;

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
            match self.step_bulk(link, op) {
                Step::Blocked if blocked_in_a_row + 1 >= count => break,
                Step::Blocked => blocked_in_a_row += 1,
                step => {
                    if step == Step::Left {
                        self.state.peers[id].bulk.pop_front();
                        self.note_idle_rails(id);
                    }
                    (moved, blocked_in_a_row) = (true, 0);
                }
            }
        }
        moved
    }

    fn note_idle_rails(&mut self, id: PeerId) {
        for &link in &self.state.peers[id].links {
            if let Some(journal) = &mut self.state.links[link].journal {
                journal.pace.pass_over();
            }
        }
    }

    fn pace(&self, link: LinkId) -> Option<&Pace> {
        Some(&self.state.links[link].journal.as_ref()?.pace)
    }

    /// Whether a rail would deliver a piece before the faster ones could deliver all that is queued.
    fn gains_from(&self, link: LinkId, peer: PeerId, piece: usize) -> bool {
        let Some(pace) = self.pace(link) else {
            return true;
        };
        let Some(rate) = pace.rate() else {
            return pace.in_flight < piece * RAIL_DEPTH / 2;
        };
        let queued = self.state.peers[peer].bulk.iter().take(LOOKAHEAD);
        let queued = queued.filter_map(|&op| self.state.ops.get(op));
        let (mut bytes, mut speed) = (queued.map(|op| op.length - op.issued).sum::<usize>(), 0.0);
        for other in self.state.carriers(peer).filter_map(|link| self.pace(link)) {
            if let Some(faster) = other.rate().filter(|&other| other > rate) {
                (bytes, speed) = (bytes + other.in_flight, speed + faster);
            }
        }
        (pace.in_flight + piece) as f64 * speed <= bytes as f64 * rate
    }

    /// The length of the piece that a link should take now, if any.
    fn next_piece(&self, link: LinkId, id: OpId) -> Option<usize> {
        let op = &self.state.ops[id];
        let (peer, left) = (&self.state.peers[op.peer], op.length - op.issued);
        let by_device = op.motion == Motion::Device;
        if !peer.stripes(op.length) {
            let most = match by_device || peer.bulk.len() > 1 {
                true => left,
                false => left.min(peer.protocols.lone_piece(op.length)),
            };
            return (by_device || peer.lane == Some(link)).then_some(most);
        }
        let even = op.length / (PIECES_PER_RAIL * (1 + peer.rails.len()));
        let piece = even.clamp(peer.protocols.least_piece, STRIPE).min(left);
        let takes = match by_device || op.buffer.staged().is_some() {
            true => self.state.links[link].loans < RAIL_DEPTH,
            false => self.gains_from(link, op.peer, piece),
        };
        takes.then_some(piece)
    }

    fn step_bulk(&mut self, link: LinkId, id: OpId) -> Step {
        let Some(op) = self.state.ops.get(id).filter(|op| !op.finished) else {
            return Step::Left;
        };
        let Some(limit) = self.next_piece(link, id) else {
            return Step::Blocked;
        };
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
        // A long transfer waits for its confirmations, which spares the journal a copy.
        let waits = self.state.links[link].protected
            && op.buffer.staged().is_none()
            && op.length >= self.state.peers[op.peer].protocols.striped_from();
        let posted = match waits {
            true => self.transmit_kept(link, frame, &parts, false, Some(id)),
            false => self.transmit(link, frame, &parts, false),
        };
        match posted {
            Posted::WouldBlock => return Step::Blocked,
            Posted::Pending => drop(self.state.lend(link, Purpose::Piece(id))),
            Posted::Done => {}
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
        self.state.note_gpu(id);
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
        // One piece needs one device, but only some can reach a GPU.
        let several = self.state.peers[op.peer].stripes(op.length) || op.buffer.staged().is_some();
        let resources = able
            .take(if several { usize::MAX } else { 1 })
            .map(|link| self.state.locals[self.state.links[link].port].resource);
        let leases =
            resources.map(|resource| Lease::new(&self.state.context, resource, &op.buffer, access));
        let leases = Vec::from_iter(leases);
        self.state.keep_leases(id, leases);
        !self.state.ops[id].leases.is_empty()
    }

    fn move_by_frames(&mut self, id: OpId) -> Step {
        let op = &mut self.state.ops[id];
        if matches!(op.kind, Kind::Put(_)) {
            (op.motion, op.issued, op.landed) = (Motion::PutFrames, 0, 0);
            return Step::Advanced;
        }
        self.state.pull(id);
        Step::Left
    }

    fn step_device(&mut self, link: LinkId, id: OpId, limit: usize) -> Step {
        let op = &self.state.ops[id];
        let wanted = !matches!(op.kind, Kind::Receive { .. })
            || self.state.peers[op.peer].protocols.get_from.is_some();
        let serves = |link: LinkId| {
            let resource = self.state.locals[self.state.links[link].port].resource;
            op.leases.iter().any(|lease| lease.resource == resource)
                && self.device_limit(link, id) > 0
        };
        // It is new, or its devices' rails are lost.
        if !self.state.carriers(op.peer).any(serves) {
            if op.loans > 0 {
                return Step::Blocked;
            }
            self.state.ops[id].leases.clear();
            if !(wanted && self.lease_for_devices(id)) {
                return self.move_by_frames(id);
            }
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
            Err(cause) if cause.status() != Status::DENIED && self.state.may_fail_over(link) => {
                self.state.lose_unless_reported(link, &cause);
                Step::Blocked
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
