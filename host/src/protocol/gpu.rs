//! What the protocols do differently for a buffer in GPU memory.
//!
//! Between two GPUs of one machine, whichever side owns the destination makes the copy. So nothing
//! writes to memory after its owner has cancelled or released it.

use super::inbound::Fault;
use super::messages::Receive;
use super::{Envelope, Kind, Motion, OpId, PeerId, Started, State};
use crate::device::Copiers;
use crate::memory::{Buffer, Place, gpu_failed};
use crate::wire::{Frame, Refusal, Share};
use crate::{Context, Error, Result};
use slotmap::SecondaryMap;

/// A worker's state for GPU memory.
pub(crate) struct Gpus {
    trusted: Place,
    copiers: Copiers,
    /// Operations that wait for copies.
    waiting: SecondaryMap<OpId, Awaited>,
    /// The keys of `waiting`, oldest first.
    order: Vec<OpId>,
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
        Self {
            trusted: context.trusted_place(),
            copiers: Copiers::default(),
            waiting: SecondaryMap::new(),
            order: Vec::new(),
        }
    }

    /// Whether copies are under way, whose end wakes no sleeper.
    #[inline]
    pub fn is_copying(&self) -> bool {
        !self.order.is_empty()
    }
}

impl State {
    /// Whether a buffer is known to be host memory, with no need to ask a module.
    #[inline(always)]
    pub fn is_plain(&self, buffer: &Buffer) -> bool {
        buffer.place() <= self.gpus.trusted
    }

    /// Settles where a call's buffer lives, or gives the call's failure.
    #[inline(always)]
    pub fn admit(&mut self, buffer: &mut Buffer, cookie: u64) -> Option<Started> {
        if self.is_plain(buffer) {
            return None;
        }
        let error = self.classify(buffer).err()?;
        Some(Started::failed(error).with_cookie(cookie))
    }

    /// The same for the bytes that a peer's get asks for.
    pub(super) fn admit_source(&mut self, buffer: &mut Buffer) -> Result<(), Refusal> {
        match buffer.place() {
            Place::Host => Ok(()),
            _ => self.classify(buffer).map_err(gpu_failed),
        }
    }

    #[cold]
    #[inline(never)]
    fn classify(&mut self, buffer: &mut Buffer) -> Result<()> {
        let copiers = &mut self.gpus.copiers;
        self.context.classify(buffer, |vendor| copiers.of(vendor))
    }

    fn may_be_local(&self, peer: PeerId) -> bool {
        let plan = self.peers[peer].plan.as_ref();
        plan.is_none_or(|plan| plan.address.identity().host == self.identity.host)
    }

    /// The size from which a send's payload waits for its receiver.
    #[inline]
    pub fn rendezvous_from(&self, id: OpId) -> usize {
        let op = &self.ops[id];
        let protocols = self.peers[op.peer].protocols;
        match op.buffer.staged() {
            Some(staged) if staged.is_shareable() && self.may_be_local(op.peer) => {
                protocols.gpu_copy_from
            }
            _ => protocols.rendezvous_from,
        }
    }

    /// Has the engine open the rails near the GPU that an operation's buffer is on.
    pub fn note_gpu(&mut self, id: OpId) {
        let op = &self.ops[id];
        let gpu = (op.buffer.staged()).and_then(|staged| staged.gpu(&self.context));
        if gpu.is_some() && std::mem::replace(&mut self.peers[op.peer].gpu, gpu) != gpu {
            self.chores.push_back(super::Chore::Route(op.peer));
        }
    }

    /// What lets a local peer copy straight from an operation's buffer.
    pub fn share(&self, id: OpId) -> Option<Share> {
        let op = &self.ops[id];
        let staged = op.buffer.staged().filter(|_| self.may_be_local(op.peer))?;
        staged.share(self.identity.host)
    }

    /// Has progress poll for an operation's copies.
    pub fn await_staging(&mut self, id: OpId) {
        if !self.gpus.waiting.contains_key(id) {
            self.await_copies(id, Awaited::Staging);
        }
    }

    fn await_copies(&mut self, id: OpId, awaited: Awaited) {
        if self.gpus.waiting.insert(id, awaited).is_none() {
            self.gpus.order.push(id);
        }
    }

    /// Acts on the copies that have ended, and says whether any has.
    #[inline(never)]
    pub fn poll_copies(&mut self) -> bool {
        let mut moved = self.gpus.copiers.poll();
        let ended = |id: &mut OpId| {
            let staged = self.ops.get(*id).and_then(|op| op.buffer.staged());
            !staged.is_some_and(|staged| staged.is_copying())
        };
        for id in Vec::from_iter(self.gpus.order.extract_if(.., ended)) {
            moved = true;
            if self.gpus.waiting.remove(id) == Some(Awaited::Payload) {
                self.end_payload(id);
            }
            self.settle(id);
        }
        moved
    }

    /// Waits for every copy that an operation waits for.
    pub fn drain_copies(&mut self) {
        while self.gpus.is_copying() {
            self.poll_copies();
        }
    }

    /// Whether a finished operation's last bytes are in place. If so, it takes on their outcome.
    #[cold]
    pub(super) fn copies_have_ended(&mut self, id: OpId) -> bool {
        let op = &mut self.ops[id];
        let Some(staged) = op.buffer.staged() else {
            return true;
        };
        staged.flush();
        if staged.is_copying() {
            self.await_staging(id);
            return false;
        }
        op.buffer_lost |= staged.is_lost();
        op.error = staged.status().err().or(op.error.take());
        true
    }

    /// Fails an operation whose bytes could not be read, and the peer's that waits for them.
    pub fn fail_staging(&mut self, id: OpId, error: Error) {
        let op = &self.ops[id];
        let peer = op.peer;
        if let Motion::Data(theirs) = op.motion {
            let reason = match op.cookie {
                Some(_) => Refusal::GpuFailed,
                None => gpu_failed(error.clone()),
            };
            self.tell(peer, Frame::Refused { op: theirs, reason });
        }
        self.finish(id, Err(error));
    }

    /// A whole tagged message has matched a receive in GPU memory.
    #[cold]
    pub(super) fn stage_tag(&mut self, peer: PeerId, tag: u64, payload: &[u8], receive: Receive) {
        let id = self.add_receive(peer, &Envelope::tagged(tag, payload.len()), receive);
        self.ops[id].buffer.write(0, payload);
        self.finish(id, Ok(()));
    }

    /// Starts to fill a buffer from `skip` bytes into a peer's GPU memory; `false` if it cannot.
    pub(super) fn copy_payload(&mut self, id: OpId, share: &Share, skip: u64) -> bool {
        let op = &mut self.ops[id];
        let Some(staged) = op.buffer.staged() else {
            return false;
        };
        let Some(source) = staged.map(self.identity.host, share, skip, op.length) else {
            return false;
        };
        staged.fill_from(source);
        op.motion = Motion::Device;
        self.await_copies(id, Awaited::Payload);
        true
    }

    fn end_payload(&mut self, id: OpId) {
        let Some(op) = self.ops.get(id).filter(|op| !op.finished) else {
            return;
        };
        let Some(Err(error)) = op.buffer.staged().map(|staged| staged.status()) else {
            return self.land(id, op.length);
        };
        if let Kind::Receive { sender_op, .. } = op.kind {
            let (peer, op, reason) = (op.peer, sender_op, Refusal::GpuFailed);
            self.tell(peer, Frame::Refused { op, reason });
        }
        self.finish(id, Err(error));
    }

    /// A peer asks to have its GPU memory copied to a region or, with none, for leave to read one.
    pub(super) fn on_gpu_copy(
        &mut self,
        peer: PeerId,
        (region, address, length): (u64, u64, u64),
        op: u64,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let host = self.identity.host;
        let region = self.region(region);
        let copied = if payload.is_empty() {
            region.and_then(|region| region.allows_reading(address, length).map(|()| true))
        } else {
            let source = Share::unpack(payload).ok_or("it named GPU memory unreadably")?;
            region.and_then(|region| region.fill(address, length, host, &source))
        };
        self.answer(peer, op, copied.map(u64::from));
        Ok(())
    }

    /// The answer to a `GpuCopy`. Where the memory cannot be mapped, the bytes move as frames.
    pub(super) fn on_gpu_copy_done(&mut self, id: OpId, copied: bool) {
        let op = &self.ops[id];
        match &op.kind {
            Kind::Get(target) => {
                let key = target.key.clone();
                let (skip, share) = (target.address - key.address(), key.contents().gpu.as_ref());
                if !share.is_some_and(|share| self.copy_payload(id, share, skip)) {
                    self.pull(id);
                }
            }
            _ if copied => self.finish(id, Ok(())),
            _ => self.start_bulk(id, Motion::PutFrames),
        }
    }
}
