//! Sending from GPU memory.

use super::Engine;
use super::pump::Step;
use crate::memory::Parts;
use crate::protocol::{Kind, LinkId, Motion, OpId, Outgoing, Purpose, wire_id};
use crate::wire::Frame;
use polyrail_loader::abi::Bytes;
use std::ops::Range;

/// How many of the operations next in line have their first piece copied early.
const LOOKAHEAD: usize = 16;

impl Engine {
    /// `None` if the bytes that an operation's next frame starts with are in host memory.
    #[inline]
    pub(super) fn stage_next(&mut self, id: OpId) -> Option<Step> {
        let op = &self.state.ops[id];
        op.buffer.staged()?;
        self.stage(id, op.issued..op.length.min(op.issued + 1))
    }

    /// The same for the whole buffer, since a message that has begun to leave cannot fail.
    #[inline]
    pub(super) fn stage_whole(&mut self, id: OpId) -> Option<Step> {
        let op = &self.state.ops[id];
        op.buffer.staged()?;
        self.stage(id, 0..op.length)
    }

    #[cold]
    fn stage(&mut self, id: OpId, needed: Range<usize>) -> Option<Step> {
        let op = &self.state.ops[id];
        let staged = op.buffer.staged()?;
        let ready = staged.load(needed, op.length);
        if let Err(error) = staged.status() {
            self.state.fail_staging(id, error);
            return Some(Step::Left);
        }
        if !ready || op.length - op.issued <= staged.piece() {
            self.stage_ahead(id);
        }
        if !ready || staged.is_copying() {
            self.state.await_staging(id);
        }
        (!ready).then_some(Step::Blocked)
    }

    /// Starts on the operations behind `head`, so that each does not wait out a copy of its own.
    fn stage_ahead(&self, head: OpId) {
        let head = &self.state.ops[head];
        let peer = &self.state.peers[head.peer];
        let queue = match head.kind {
            _ if head.motion != Motion::Still => &peer.bulk,
            Kind::StreamSend { .. } => &peer.streams,
            _ => &peer.ordered,
        };
        for &id in queue.iter().skip(1).take(LOOKAHEAD) {
            let Some(op) = self.state.ops.get(id).filter(|op| !op.finished) else {
                continue;
            };
            let is_staged = match (&op.kind, op.motion) {
                (_, Motion::Data(_) | Motion::PutFrames) | (Kind::StreamSend { .. }, _) => true,
                (Kind::Send(Outgoing { waits: None, .. }) | Kind::Put(_), Motion::Still) => {
                    op.length < self.state.rendezvous_from(id)
                }
                _ => false,
            };
            if let Some(staged) = op.buffer.staged().filter(|_| is_staged && op.issued == 0) {
                staged.load(0..0, op.length.min(staged.piece()));
            }
        }
    }

    /// Starts a put or get between two GPUs of one machine; `None` if it is not one.
    #[inline]
    pub(super) fn step_gpu_copy(&mut self, lane: LinkId, id: OpId) -> Option<Step> {
        let op = &self.state.ops[id];
        let staged = op.buffer.staged().filter(|_| op.issued == 0)?;
        let (Kind::Put(target) | Kind::Get(target)) = &op.kind else {
            return None;
        };
        let theirs = target.key.contents().gpu.as_ref();
        theirs.filter(|share| staged.is_beside(self.state.identity.host, share))?;
        let least = self.state.peers[op.peer].protocols.gpu_copy_from;
        let payload = match op.kind {
            // A short put ends without its target's help.
            Kind::Put(_) if op.length < least => return None,
            Kind::Put(_) => {
                let room = self.state.links[lane].max_payload;
                staged.share(self.state.identity.host, room)?.pack()
            }
            _ => Vec::new(),
        };
        let frame = Frame::GpuCopy {
            region: target.key.region_id(),
            address: target.address,
            length: op.length as u64,
            op: wire_id(id),
        };
        let mut parts = Parts::new();
        parts.push(Bytes::of(&payload));
        if !self.post(lane, frame, &parts, false, Purpose::Control(payload)) {
            return Some(Step::Blocked);
        }
        self.mark_overtakable(id);
        Some(Step::Left)
    }

    /// Sends the answers to local peers' gets; says whether any left.
    pub(super) fn send_grants(&mut self) -> bool {
        let mut moved = false;
        for _ in 0..self.state.gpus.requests.grants.len() {
            let Some(((peer, op), share)) = self.state.gpus.requests.grants.pop_front() else {
                break;
            };
            let Some(record) = self.state.peers.get(peer) else {
                continue;
            };
            // A lane's greetings are its first control frames.
            let lane = record.lane.filter(|_| record.control.is_empty());
            let (kept, mut parts) = (share.clone(), Parts::new());
            parts.push(Bytes::of(&kept));
            let (frame, purpose) = (Frame::GpuGrant { op }, Purpose::Control(kept));
            match lane.is_some_and(|lane| self.post(lane, frame, &parts, false, purpose)) {
                true => moved = true,
                false => self
                    .state
                    .gpus
                    .requests
                    .grants
                    .push_back(((peer, op), share)),
            }
        }
        moved
    }
}
