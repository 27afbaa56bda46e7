//! Put, get and atomics: by plain instructions, by a device, or by messages.

use super::Engine;
use super::pump::Step;
use crate::memory::{Atomic, Buffer, Parts, RemoteKey, Use};
use crate::protocol::{
    Completion, EndpointId, Kind, LinkId, Motion, Op, OpId, Outcome, Peer, PeerId, Purpose,
    Started, Target, wire_id,
};
use crate::wire::{AtomicDomain, Frame, Refusal};
use crate::{Error, ErrorKind, Result};
use polyrail_loader::driver::Posted;
use slotmap::Key;
use std::sync::atomic::{Ordering, fence};

/// A write is compared with this many gets under way. With more, it waits for some to end.
const MOST_COMPARED: usize = 64;

#[inline]
fn ended(cookie: u64, result: Result<u64, Refusal>) -> Started {
    match result {
        Ok(value) => Started::Ended(Completion::new(cookie, Outcome { length: 0, value }, None)),
        Err(refusal) => Started::failed(refusal).with_cookie(cookie),
    }
}

fn atomic_frame(key: &RemoteKey, address: u64, atomic: Atomic, op: u64) -> Frame {
    let (operand, compare, code) = (atomic.operand, atomic.compare(), atomic.code().0 as u8);
    Frame::Atomic {
        region: key.region_id(),
        address,
        operand,
        compare,
        op,
        code,
        width: atomic.width,
    }
}

impl Engine {
    /// Reads a key that a peer packed. It serves any endpoint to that peer's context.
    pub fn remote_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        RemoteKey::unpack(&self.state.context, packed)
    }

    /// Sends a write that gets no answer as one frame, if it can go now.
    #[inline]
    fn write_quickly(
        &mut self,
        endpoint: EndpointId,
        frame: Frame,
        buffer: &Buffer,
        cookie: u64,
    ) -> Option<Started> {
        let peer = self.state.peer_of(endpoint).ok();
        let peer = peer.filter(|&peer| self.state.peers[peer].gets.is_empty())?;
        let started = self.send_quickly(peer, frame, buffer, 0, cookie)?;
        self.state.peers[peer].writes.sent += 1;
        Some(started)
    }

    /// Writes to `address` in the peer's process. It ends when the buffer may be used again; a
    /// flush says that the bytes are in place, or that the owner had released the memory.
    #[inline]
    pub fn put(
        &mut self,
        endpoint: EndpointId,
        mut buffer: Buffer,
        address: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        if buffer.is_empty() {
            return ended(cookie, Ok(0));
        }
        if self.is_immediate(endpoint, key, Use::Write) && buffer.staged().is_none() {
            self.state.meter.count_direct(buffer.len());
            return ended(cookie, key.put_direct(address, &buffer).map(|()| 0));
        }
        if let Err(refusal) = key.check(address, buffer.len(), Use::Write) {
            return ended(cookie, Err(refusal));
        }
        let frame = Frame::Put {
            region: key.region_id(),
            address,
            op: 0,
        };
        let is_plain = |id| {
            let peer: &Peer = &self.state.peers[id];
            let by_device = peer.protocols.device_put && !key.contents().devices.is_empty();
            !by_device && !peer.stripes(buffer.len())
        };
        if self.state.peer_of(endpoint).is_ok_and(is_plain)
            && !key.is_direct(Use::Write)
            && let Some(started) = self.write_quickly(endpoint, frame, &buffer, cookie)
        {
            return started;
        }
        self.submit(
            endpoint,
            Kind::Put(Target {
                key: key.clone(),
                address,
            }),
            buffer,
            cookie,
        )
    }

    /// Fills the buffer from `address` in the peer's process.
    #[inline]
    pub fn get(
        &mut self,
        endpoint: EndpointId,
        mut buffer: Buffer,
        address: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Started {
        if let Some(failed) = self.state.admit(&mut buffer, cookie) {
            return failed;
        }
        if buffer.is_empty() {
            return ended(cookie, Ok(0));
        }
        if self.is_immediate(endpoint, key, Use::Read) && buffer.staged().is_none() {
            self.state.meter.count_direct(buffer.len());
            let (length, value) = (buffer.len(), 0);
            return match key.get_direct(address, &buffer) {
                Ok(()) => Started::Ended(Completion::new(cookie, Outcome { length, value }, None)),
                Err(refusal) => ended(cookie, Err(refusal)),
            };
        }
        if let Err(refusal) = key.check(address, buffer.len(), Use::Read) {
            return ended(cookie, Err(refusal));
        }
        self.submit(
            endpoint,
            Kind::Get(Target {
                key: key.clone(),
                address,
            }),
            buffer,
            cookie,
        )
    }

    /// Applies an atomic to the word at `address`. With `fetch`, it ends with the word's earlier
    /// value; without, it may end before it is applied, as a put does.
    #[inline]
    pub fn atomic(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        fetch: bool,
        address: u64,
        key: &RemoteKey,
        cookie: u64,
    ) -> Started {
        if self.is_immediate(endpoint, key, Use::Atomic) {
            return ended(cookie, key.atomic_direct(address, atomic));
        }
        if let Err(refusal) = key.check(address, atomic.width.into(), Use::Atomic) {
            return ended(cookie, Err(refusal));
        }
        if !fetch
            && key.contents().atomics == AtomicDomain::Cpu
            && !key.is_direct(Use::Atomic)
            && let Some(started) = self.write_quickly(
                endpoint,
                atomic_frame(key, address, atomic, 0),
                &Buffer::empty(),
                cookie,
            )
        {
            return started;
        }
        self.submit(
            endpoint,
            Kind::Atomic {
                target: Target {
                    key: key.clone(),
                    address,
                },
                atomic,
                fetch,
            },
            Buffer::empty(),
            cookie,
        )
    }

    /// Orders the worker's one-sided operations: on each endpoint, those started so far take effect
    /// before any started later.
    pub fn fence(&mut self) {
        fence(Ordering::SeqCst);
        for (id, peer) in &mut self.state.peers {
            if peer.ordered.is_empty() && peer.overtakable == 0 {
                peer.writes.fenced = peer.writes.sent;
                continue;
            }
            peer.ordered.push_back(self.state.ops.insert(Op::new(
                Kind::Fence,
                None,
                id,
                Buffer::empty(),
            )));
            if !std::mem::replace(&mut peer.busy, true) {
                self.state.busy.push(id);
            }
        }
    }

    /// Ends when all that was started on the endpoint has ended, and its puts and atomics are in
    /// place. It does not wait for sends whose payloads wait for their receives.
    #[inline]
    pub fn flush(&mut self, endpoint: EndpointId, cookie: u64) -> Started {
        fence(Ordering::Release);
        match self.state.peer_of(endpoint) {
            Ok(peer) if self.state.needs_flush(peer) => {
                self.start_flush(endpoint, peer, false, cookie)
            }
            Ok(_) => Started::done().with_cookie(cookie),
            Err(error) => Started::failed(error).with_cookie(cookie),
        }
    }

    pub(super) fn start_flush(
        &mut self,
        endpoint: EndpointId,
        peer: PeerId,
        closes: bool,
        cookie: u64,
    ) -> Started {
        let id = self.state.add_flush(peer, Some(cookie), None, closes);
        let op = &mut self.state.ops[id];
        (op.endpoint, op.starting) = (endpoint, true);
        self.state.advance_flushes(peer);
        self.push(peer, false);
        self.conclude(id)
    }

    /// Flushes every endpoint.
    pub fn flush_all(&mut self, cookie: u64) -> Started {
        fence(Ordering::Release);
        let peers = Vec::from_iter(
            self.state
                .peers
                .keys()
                .filter(|&peer| self.state.needs_flush(peer)),
        );
        if peers.is_empty() {
            return Started::done().with_cookie(cookie);
        }
        let op = Op::new(
            Kind::FlushAll {
                remaining: peers.len(),
            },
            Some(cookie),
            PeerId::null(),
            Buffer::empty(),
        );
        let id = self.state.ops.insert(Op {
            starting: true,
            ..op
        });
        for peer in peers {
            self.state.add_flush(peer, None, Some(id), false);
            self.state.advance_flushes(peer);
        }
        self.work();
        self.conclude(id)
    }

    /// Starts the one-sided operation at the head of a peer's queue, by the best route it has.
    pub(super) fn step_one_sided(&mut self, lane: LinkId, id: OpId, may_batch: bool) -> Step {
        if self.would_spoil_a_get(id) {
            return Step::Blocked;
        }
        let op = &self.state.ops[id];
        let peer = &mut self.state.peers[op.peer];
        let (target, access) = match &op.kind {
            Kind::Put(target) => (target, Use::Write),
            Kind::Get(target) => (target, Use::Read),
            Kind::Atomic { target, .. } => (target, Use::Atomic),
            _ if peer.overtakable > 0 => return Step::Blocked,
            _ => {
                peer.writes.fenced = peer.writes.sent;
                self.state.finish(id, Ok(()));
                return Step::Left;
            }
        };
        let (region, address, unstarted) = (target.key.region_id(), target.address, op.issued == 0);
        let registered = !target.key.contents().devices.is_empty()
            && (access == Use::Write || op.length >= peer.protocols.device_get_from);
        let striped = peer.stripes(op.length);
        if target.key.is_direct(access) {
            return self.past_fence(id, Self::step_direct);
        }
        if let Kind::Atomic { atomic, fetch, .. } = op.kind {
            return self.step_atomic(lane, id, atomic, fetch, may_batch);
        }
        if let Some(step) = self.step_gpu_copy(lane, id) {
            return step;
        }
        let op = &self.state.ops[id];
        if unstarted && (!op.leases.is_empty() || (registered && self.lease_for_devices(id))) {
            return self.past_fence(id, |engine, id| engine.hand_to_rails(id, Motion::Device));
        }
        let op = &self.state.ops[id];
        if access == Use::Read {
            let frame = Frame::Get {
                region,
                address,
                length: op.length as u64,
                op: wire_id(id),
            };
            return self.ask(lane, id, frame, may_batch);
        }
        if unstarted && striped {
            return self.past_fence(id, |engine, id| engine.hand_to_rails(id, Motion::PutFrames));
        }
        if let Some(step) = self.stage_next(id) {
            return step;
        }
        let op = &self.state.ops[id];
        let (peer, mut parts) = (op.peer, Parts::new());
        op.buffer
            .lend(op.issued, self.state.links[lane].max_payload, &mut parts);
        if !self.post(
            lane,
            Frame::Put {
                region,
                address: address + op.issued as u64,
                op: 0,
            },
            &parts,
            may_batch,
            Purpose::Piece(id),
        ) {
            return Step::Blocked;
        }
        self.state.peers[peer].writes.sent += 1;
        self.count_issued(id, parts.len())
    }

    /// Whether it writes bytes that an earlier get may not have read yet. Open MPI 4 counts on that
    /// order, with no fence.
    fn would_spoil_a_get(&self, id: OpId) -> bool {
        let op = &self.state.ops[id];
        let (start, length) = match &op.kind {
            Kind::Put(target) => (target.address, op.length as u64),
            Kind::Atomic { target, atomic, .. } => (target.address, atomic.width.into()),
            _ => return false,
        };
        let overlaps = |&get: &OpId| {
            let get = &self.state.ops[get];
            matches!(&get.kind, Kind::Get(Target { address, .. })
                if address.wrapping_sub(start) < length || start.wrapping_sub(*address) < get.length as u64)
        };
        let gets = &self.state.peers[op.peer].gets;
        gets.len() > MOST_COMPARED || gets.iter().any(overlaps)
    }

    /// Takes a route that could overtake the lane, once the writes before the last fence are in place.
    fn past_fence(&mut self, id: OpId, start: impl FnOnce(&mut Self, OpId) -> Step) -> Step {
        let peer = self.state.ops[id].peer;
        let writes = self.state.peers[peer].writes;
        if writes.applied >= writes.fenced {
            return start(self, id);
        }
        self.state.ask_for_sync(peer, writes.fenced);
        Step::Blocked
    }

    pub(super) fn mark_overtakable(&mut self, id: OpId) {
        let op = &mut self.state.ops[id];
        op.overtakable = true;
        let peer = &mut self.state.peers[op.peer];
        peer.overtakable += 1;
        if let Kind::Get(_) = op.kind {
            peer.gets.push_back(id);
        }
    }

    fn hand_to_rails(&mut self, id: OpId, motion: Motion) -> Step {
        self.mark_overtakable(id);
        self.state.start_bulk(id, motion);
        Step::Left
    }

    /// Sends a frame whose answer ends the operation.
    fn ask(&mut self, lane: LinkId, id: OpId, frame: Frame, may_batch: bool) -> Step {
        if !self.post(lane, frame, &Parts::new(), may_batch, Purpose::Nothing) {
            return Step::Blocked;
        }
        self.mark_overtakable(id);
        Step::Left
    }

    fn step_direct(&mut self, id: OpId) -> Step {
        let op = &mut self.state.ops[id];
        self.state.meter.count_direct(op.length);
        let result = match &op.kind {
            Kind::Put(target) => target.key.put_direct(target.address, &op.buffer),
            Kind::Get(target) => target.key.get_direct(target.address, &op.buffer),
            Kind::Atomic { target, atomic, .. } => target
                .key
                .atomic_direct(target.address, *atomic)
                .map(|value| op.outcome.value = value),
            _ => Ok(()),
        };
        self.state.finish(id, result.map_err(Error::from));
        Step::Left
    }

    fn step_atomic(
        &mut self,
        lane: LinkId,
        id: OpId,
        atomic: Atomic,
        fetch: bool,
        may_batch: bool,
    ) -> Step {
        let op = &self.state.ops[id];
        let Kind::Atomic { target, .. } = &op.kind else {
            return Step::Left;
        };
        let (peer, domain) = (op.peer, target.key.contents().atomics);
        let able = self.state.carriers(peer).find(|&link| {
            let link = &self.state.links[link];
            let abilities = self.state.locals[link.port].device.atomics;
            let theirs = match domain {
                AtomicDomain::Cpu => false,
                // One that a device had when its rail was lost could not be sent again.
                AtomicDomain::Coherent(_) if link.protected => false,
                AtomicDomain::Coherent(resource) | AtomicDomain::Device(resource) => {
                    link.remote_resource == Some(resource)
                }
            };
            theirs
                && if atomic.width == 4 {
                    abilities.ops32
                } else {
                    abilities.ops64
                }
                .contains(atomic.code())
        });
        match (able, domain) {
            (Some(link), _) => {
                return self
                    .past_fence(id, |engine, id| engine.step_device_atomic(link, id, atomic));
            }
            (None, AtomicDomain::Device(_)) => {
                let text = "the memory's owner set `atomics.domain = device`, and no lane can do this atomic on that device";
                self.state
                    .finish(id, Err(Error::new(ErrorKind::Unsupported, text)));
                return Step::Left;
            }
            _ => {}
        }
        let frame = atomic_frame(
            &target.key,
            target.address,
            atomic,
            if fetch { wire_id(id) } else { 0 },
        );
        if fetch {
            return self.ask(lane, id, frame, may_batch);
        }
        if !self.post(lane, frame, &Parts::new(), may_batch, Purpose::Piece(id)) {
            return Step::Blocked;
        }
        self.state.peers[peer].writes.sent += 1;
        self.count_issued(id, 0)
    }

    fn step_device_atomic(&mut self, link: LinkId, id: OpId, atomic: Atomic) -> Step {
        let failure = match self.device_atomic(link, id, atomic) {
            Ok(Posted::WouldBlock) => return Step::Blocked,
            Ok(Posted::Pending) => {
                self.state.lend(link, Purpose::Atomic(id));
                self.mark_overtakable(id);
                return Step::Left;
            }
            Ok(Posted::Done) => {
                Error::new(ErrorKind::System, "the plugin gave no result for an atomic")
            }
            Err(cause) => Error::from_plugin(
                self.state.locals[self.state.links[link].port].name(),
                &cause,
            ),
        };
        self.state.finish(id, Err(failure));
        Step::Left
    }
}
