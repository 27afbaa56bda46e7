//! What the protocols do differently for a buffer in GPU memory.

use super::inbound::Fault;
use super::messages::Receive;
use super::{Chore, Envelope, Kind, Motion, OpId, PeerId, Started, State};
use crate::device::{Copiers, Fill, Requests, near};
use crate::lanes::Gpu;
use crate::memory::{Buffer, Place, gpu_failed};
use crate::wire::{Frame, Refusal, Share};
use crate::{Context, Error, Result};
use slotmap::SecondaryMap;

const UNREADABLE: Fault = "it named GPU memory unreadably";

/// A worker's state for GPU memory.
pub(crate) struct Gpus {
    trusted: Place,
    copiers: Copiers,
    /// Operations that wait for copies.
    waiting: SecondaryMap<OpId, Awaited>,
    /// The keys of `waiting`, oldest first.
    order: Vec<OpId>,
    /// Peers' puts and gets, each by its peer and that peer's name for it.
    pub requests: Requests<(PeerId, u64)>,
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
        context.look_for_gpu_runtimes();
        Self {
            requests: Requests::default(),
            trusted: context.trusted_place(),
            copiers: Copiers::default(),
            waiting: SecondaryMap::new(),
            order: Vec::new(),
        }
    }

    /// Whether copies are under way, whose end wakes no sleeper.
    #[inline]
    pub fn is_copying(&self) -> bool {
        !self.order.is_empty() || !self.requests.is_empty()
    }
}

impl State {
    /// Whether a buffer is known to be host memory, with no need to ask a module.
    #[inline(always)]
    pub fn is_plain(&self, buffer: &Buffer) -> bool {
        buffer.place() <= self.gpus.trusted || self.context.is_known_on_host(buffer)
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

    /// If either end of an operation is a GPU's: this end's GPU, and the peer's resources that
    /// hold registrations of the other end.
    fn gpu_ends(&self, id: OpId) -> Option<(Option<Gpu>, Vec<u16>)> {
        let op = &self.ops[id];
        let (keys, theirs) = match &op.kind {
            Kind::Receive {
                offer: Some(offer), ..
            } => (&offer.devices, &offer.gpu),
            Kind::Put(it) | Kind::Get(it) => (&it.key.contents().devices, &it.key.contents().gpu),
            _ => return None,
        };
        let gpu = match op.buffer.staged() {
            Some(staged) => Some(staged.direct_range().and(staged.gpu(&self.context))?),
            None => theirs.as_ref().map(|_| None)?,
        };
        Some((gpu, keys.iter().map(|key| key.resource).collect()))
    }

    /// The interfaces of the lane's transport that should move an operation's GPU memory.
    pub(super) fn near_gpu(&self, id: OpId) -> Vec<usize> {
        let op = &self.ops[id];
        let gpu = (op.buffer.staged()).and_then(|staged| staged.gpu(&self.context));
        let Some((gpu, lane)) = gpu.zip(self.peers[op.peer].lane) else {
            return Vec::new();
        };
        let transport = &self.locals[self.links[lane].port].transport;
        near(&self.locals, transport, gpu, self.context.tuning())
    }

    /// Has the engine open the rails that join the NICs near an operation's two ends.
    pub fn note_gpu(&mut self, id: OpId) {
        let (Some((gpu, far)), peer) = (self.gpu_ends(id), self.ops[id].peer) else {
            return;
        };
        if !self.peers[peer].pairing.note(gpu, &far) {
            return;
        }
        self.chores.push_back(Chore::Route(peer));
        // Without the peer's address this worker cannot dial, so it asks the peer to.
        if self.peers[peer].plan.is_none() {
            let ports = match gpu {
                Some(_) => self.near_gpu(id),
                None => self.carriers(peer).map(|it| self.links[it].port).collect(),
            };
            for (port, receivers) in ports.into_iter().zip(far) {
                self.peers[peer].pairing.agree((port, receivers));
                let senders = self.locals[port].resource;
                self.tell(peer, Frame::GpuRail { senders, receivers });
            }
        }
    }

    pub(super) fn on_gpu_rail(&mut self, peer: PeerId, theirs: u16, ours: u16) {
        if let Some(port) = self.locals.iter().position(|it| it.resource == ours) {
            self.peers[peer].pairing.agree((port, theirs));
            self.chores.push_back(Chore::Route(peer));
        }
    }

    /// The candidates that GPU transfers with a peer need as rails. `lane` is the lane's.
    pub fn gpu_candidates(&mut self, peer: PeerId, lane: usize) -> Vec<usize> {
        let peer = &mut self.peers[peer];
        let Some(plan) = &peer.plan else {
            return Vec::new();
        };
        let usable = |index| plan.failures.iter().all(|failure| failure.0 != index);
        let choice = (&plan.selection, &plan.address, lane);
        (peer.pairing).candidates(choice, &self.locals, self.context.tuning(), usable)
    }

    /// A candidate's interface here, and its resource at the peer.
    pub fn pair_of(&self, peer: PeerId, candidate: usize) -> Option<(usize, u16)> {
        let plan = self.peers[peer].plan.as_ref()?;
        let candidate = &plan.selection.candidates[candidate];
        Some((
            candidate.local,
            plan.address.entries()[candidate.remote].resource,
        ))
    }

    /// Warns if an operation on GPU memory got no lease where one was to be expected.
    pub(super) fn explain_staging(&self, id: OpId) {
        let (op, peer) = (&self.ops[id], &self.peers[self.ops[id].peer]);
        if let (Some(staged), Some(lane), []) = (op.buffer.staged(), peer.lane, &op.leases[..]) {
            let ends = self.gpu_ends(id);
            let is_overdue = ends.is_some_and(|(gpu, far)| peer.pairing.is_overdue(gpu, &far));
            let lane = &self.locals[self.links[lane].port];
            staged.explain_staging(&self.context, &self.locals, lane, is_overdue);
        }
    }

    /// What an offer says of a buffer in GPU memory: to a local peer, how to copy straight from it.
    pub(super) fn offer_gpu(&self, id: OpId) -> Option<Share> {
        let (op, host) = (&self.ops[id], self.identity.host);
        let staged = op.buffer.staged()?;
        let share = self
            .may_be_local(op.peer)
            .then(|| staged.share(host, usize::MAX));
        Some(share.flatten().unwrap_or_else(|| staged.mention(host)))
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
        for ((peer, op), filled) in self.gpus.requests.fill(self.identity.host) {
            if self.peers.contains_key(peer) {
                self.answer(peer, op, filled.map(u64::from));
            }
            moved = true;
        }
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
        self.gpus.requests = Requests::default();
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

    /// Starts to fill a buffer from a peer's GPU memory; `false` if it cannot.
    pub(super) fn copy_payload(&mut self, id: OpId, share: &Share) -> bool {
        let op = &mut self.ops[id];
        let Some(staged) = op.buffer.staged() else {
            return false;
        };
        let Some(source) = staged.map(self.identity.host, share, op.length) else {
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
        let (host, region) = (self.identity.host, self.region(region).cloned());
        let is_kept = if payload.is_empty() {
            let share = region.and_then(|region| {
                let mut buffer = region.source(address, length)?.0;
                self.admit_source(&mut buffer)?;
                let links = self.peers[peer].links.iter();
                let room = links
                    .map(|&it| self.links[it].max_payload)
                    .min()
                    .unwrap_or(0);
                Ok(buffer.staged().and_then(|staged| staged.share(host, room)))
            });
            let grants = &mut self.gpus.requests.grants;
            share.map(|share| {
                share
                    .map(|it| grants.push_back(((peer, op), it.pack())))
                    .is_some()
            })
        } else {
            let source = Share::unpack(payload).ok_or(UNREADABLE)?;
            let fill = Fill {
                address,
                length,
                source,
            };
            region
                .map(|region| self.gpus.requests.add_fill(region, (peer, op), fill))
                .map(|()| true)
        };
        match is_kept {
            // A peer that has had nothing from this worker yet has no lane until it is woken.
            Ok(true) => self.wake(peer),
            refused => self.answer(peer, op, refused.map(|_| 0)),
        }
        Ok(())
    }

    /// The owner of a region lets a get copy from it.
    pub(super) fn on_gpu_grant(
        &mut self,
        peer: PeerId,
        op: u64,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let share = Share::unpack(payload).ok_or(UNREADABLE)?;
        let Some(id) = self.op_named_by(peer, op) else {
            return Ok(());
        };
        let op = &self.ops[id];
        if !(matches!(op.kind, Kind::Get(_)) && op.overtakable && op.motion == Motion::Still) {
            return Err("it gave leave for a copy that was not asked for");
        }
        if !self.copy_payload(id, &share) {
            self.on_gpu_copy_done(id, false);
        }
        Ok(())
    }

    /// Any other answer to a `GpuCopy`. Where the memory cannot be mapped, the bytes move as they
    /// would between machines.
    pub(super) fn on_gpu_copy_done(&mut self, id: OpId, copied: bool) {
        match &self.ops[id].kind {
            Kind::Put(_) if copied => self.finish(id, Ok(())),
            Kind::Put(it) | Kind::Get(it) if !it.key.contents().devices.is_empty() => {
                self.start_bulk(id, Motion::Device)
            }
            Kind::Get(_) => self.pull(id),
            _ => self.start_bulk(id, Motion::PutFrames),
        }
    }
}
