//! Moving a payload that waited for its receiver, and counting the pieces of any large transfer.

use super::inbound::Fault;
use super::{Kind, LinkId, Motion, OpId, Outgoing, PeerId, State, wire_id};
use crate::memory::Lease;
use crate::wire::{Class, DeviceKey, Frame, Offer, Refusal, Share};
use crate::{Error, ErrorKind};
use polyrail_loader::abi::{Access, Status};
use polyrail_loader::driver;

/// The longest payload that travels with its envelope, and the most operations under way for that.
/// It takes no credit, so the product is what a receiver may have to hold for one sender.
const ENCLOSED: (usize, usize) = (8 << 10, 128);

impl State {
    /// The links that may carry a peer's bulk data.
    pub fn carriers(&self, peer: PeerId) -> impl Iterator<Item = LinkId> + '_ {
        let peer = &self.peers[peer];
        peer.lane.into_iter().chain(peer.rails.iter().copied())
    }

    /// Puts a short payload in the offer, so that its receive ends as soon as it matches. That saves
    /// a synchronous send a round trip, and programs written for UCX count on it.
    fn enclose(&self, id: OpId) -> Option<Offer> {
        let op = &self.ops[id];
        let is_tagged = matches!(&op.kind, Kind::Send(it) if it.class == Class::Tagged);
        let fits = (1..=ENCLOSED.0).contains(&op.length) && self.ops.len() <= ENCLOSED.1;
        if !(is_tagged && fits) || op.buffer.staged().is_some() {
            return None;
        }
        Some(Offer {
            enclosed: op.buffer.to_vec(),
            ..Offer::default()
        })
    }

    /// Registers a send's buffer wherever the receiver might read it from.
    pub fn make_offer(&mut self, id: OpId) -> Vec<u8> {
        if let Some(offer) = self.enclose(id) {
            return offer.pack();
        }
        let op = &self.ops[id];
        let peer = &self.peers[op.peer];
        let worthwhile = peer
            .protocols
            .get_from
            .is_some_and(|from| op.length >= from);
        let (gpu, whole) = (self.offer_gpu(id), op.buffer.own_span(0, op.length));
        let Some(span) = whole.filter(|_| worthwhile) else {
            let only_gpu = |gpu| {
                Offer {
                    gpu: Some(gpu),
                    ..Offer::default()
                }
                .pack()
            };
            return gpu.map(only_gpu).unwrap_or_default();
        };
        // All the links, since the receiver chooses its own and rails may still be opening.
        let locals = (peer.links.iter()).map(|&link| &self.locals[self.links[link].port]);
        let locals = locals.chain(self.near_gpu(id).into_iter().map(|it| &self.locals[it]));
        let readable = locals.filter(|local| local.device.one_sided.max_get > 0);
        let mut resources = Vec::from_iter(readable.map(|local| local.resource));
        resources.sort_unstable();
        resources.dedup();
        let lease = |resource| Lease::new(&self.context, resource, &op.buffer, Access::REMOTE_READ);
        let leases = Vec::from_iter(resources.into_iter().map(lease));
        self.keep_leases(id, leases);
        let key = |lease: &Lease| DeviceKey {
            resource: lease.resource,
            key: lease.remote_key.as_bytes().to_vec(),
        };
        let offer = Offer {
            address: span.data.addr() as u64,
            devices: self.ops[id].leases.iter().map(key).collect(),
            gpu,
            enclosed: Vec::new(),
        };
        offer.pack()
    }

    /// Gives an operation the leases that were granted.
    pub fn keep_leases(&mut self, id: OpId, leases: Vec<Result<Lease, Error>>) {
        for lease in leases {
            match lease {
                Ok(lease) => self.ops[id].leases.push(lease),
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                Err(error) => self.warn_once(
                    "registration",
                    format_args!("transfers that cannot be registered go in pieces: {error}"),
                ),
            }
        }
        self.explain_staging(id);
    }

    /// Starts to move the payload of a matched receive.
    pub(super) fn fetch_payload(&mut self, id: OpId, offered: Option<Offer>) {
        let op = &mut self.ops[id];
        let Kind::Receive { sender_op, offer } = &mut op.kind else {
            return;
        };
        let enclosed = offered.as_ref().map_or(&[][..], |offer| &offer.enclosed);
        if let Some(payload) = enclosed.get(..op.length) {
            op.buffer.write(0, payload);
            let (peer, done) = (
                op.peer,
                Frame::Done {
                    op: *sender_op,
                    value: 0,
                },
            );
            self.tell(peer, done);
            return self.finish(id, Ok(()));
        }
        *offer = offered;
        let share = offer
            .as_mut()
            .and_then(|offer| offer.gpu.as_mut())
            .map(Share::take);
        let readable = offer
            .as_ref()
            .is_some_and(|offer| !offer.devices.is_empty());
        if share.is_some_and(|share| self.copy_payload(id, &share)) {
            return;
        }
        if readable {
            self.start_bulk(id, Motion::Device)
        } else {
            self.pull(id)
        }
    }

    /// Asks for the whole payload of a receive or a get in pieces.
    pub fn pull(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        (op.motion, op.issued, op.landed) = (Motion::Still, 0, 0);
        let (peer, length) = (op.peer, op.length as u64);
        let frame = match op.kind {
            Kind::Receive { sender_op, .. } => Frame::Pull {
                sender_op,
                receiver_op: wire_id(id),
                length,
            },
            Kind::Get(ref target) => Frame::Get {
                region: target.key.region_id(),
                address: target.address,
                length,
                op: wire_id(id),
            },
            _ => return,
        };
        self.tell(peer, frame);
    }

    pub(super) fn on_pull(
        &mut self,
        peer: PeerId,
        sender_op: u64,
        receiver_op: u64,
        length: u64,
    ) -> Result<(), Fault> {
        let Some(id) = self.op_named_by(peer, sender_op) else {
            self.tell(
                peer,
                Frame::Refused {
                    op: receiver_op,
                    reason: Refusal::Abandoned,
                },
            );
            return Ok(());
        };
        let op = &mut self.ops[id];
        if !is_waiting_send(&op.kind)
            || op.motion != Motion::Still
            || length == 0
            || length > op.length as u64
        {
            return Err("it asked for a payload that was not offered");
        }
        op.length = length as usize;
        self.start_bulk(id, Motion::Data(receiver_op));
        Ok(())
    }

    /// The operation that a `Data` frame belongs to, or `None` if it has ended.
    pub(super) fn data_target(
        &self,
        peer: PeerId,
        op: u64,
        offset: u64,
        length: usize,
    ) -> Result<Option<OpId>, Fault> {
        let Some(id) = self.op_named_by(peer, op) else {
            return Ok(None);
        };
        let op = &self.ops[id];
        let asked = matches!(op.kind, Kind::Receive { sender_op: 1.., .. } | Kind::Get(_))
            && op.motion == Motion::Still;
        if !asked || offset.saturating_add(length as u64) > op.length as u64 {
            return Err("it sent data that was not asked for");
        }
        Ok(Some(id))
    }

    /// Counts bytes that have reached their place.
    pub fn land(&mut self, id: OpId, length: usize) {
        let op = &mut self.ops[id];
        op.landed = op.landed.saturating_add(length);
        if op.landed < op.length || op.finished {
            return;
        }
        if let (Kind::Receive { sender_op, .. }, Motion::Device) = (&op.kind, op.motion) {
            let (peer, done) = (
                op.peer,
                Frame::Done {
                    op: *sender_op,
                    value: 0,
                },
            );
            self.tell(peer, done);
        }
        self.finish(id, Ok(()));
    }

    /// A device's put, get or atomic failed, which need not have broken its link.
    pub fn device_failed(&mut self, link: LinkId, id: OpId, cause: &driver::Error, error: Error) {
        let op = &self.ops[id];
        if op.finished {
            return;
        }
        let may_ask = cause.status() == Status::DENIED && op.loans == 0;
        let sender_op = match op.kind {
            Kind::Receive { sender_op, .. } => sender_op,
            // Only the owner knows whether it is the memory or this way to it that is forbidden.
            Kind::Get(_) if may_ask => return self.pull(id),
            _ => return self.finish(id, Err(error)),
        };
        if may_ask {
            polyrail_log::info!("large messages will come in pieces: {error}");
            self.links[link].get_denied = true;
            return self.pull(id);
        }
        self.tell(
            op.peer,
            Frame::Refused {
                op: sender_op,
                reason: Refusal::Abandoned,
            },
        );
        self.finish(id, Err(error));
    }

    pub(super) fn on_done(&mut self, peer: PeerId, op: u64, value: u64) -> Result<(), Fault> {
        let Some(id) = self.op_named_by(peer, op) else {
            return Ok(());
        };
        let op = &mut self.ops[id];
        match &op.kind {
            Kind::Put(_) if op.motion == Motion::PutFrames => {
                self.land(id, usize::try_from(value).unwrap_or(usize::MAX))
            }
            Kind::Put(_) | Kind::Get(_)
                if op.overtakable && op.motion == Motion::Still && op.buffer.staged().is_some() =>
            {
                self.on_gpu_copy_done(id, value != 0)
            }
            Kind::Atomic { .. } if op.overtakable => {
                op.outcome.value = value;
                self.finish(id, Ok(()));
            }
            kind if is_waiting_send(kind) => self.finish(id, Ok(())),
            _ => return Err("it answered an operation that asked nothing"),
        }
        Ok(())
    }

    pub(super) fn on_refused(&mut self, peer: PeerId, op: u64, reason: Refusal) {
        if op == 0 {
            self.peers[peer].refusal = Some(reason.into());
        } else if let Some(id) = self.op_named_by(peer, op) {
            self.finish(id, Err(reason.into()));
        }
    }
}

fn is_waiting_send(kind: &Kind) -> bool {
    matches!(
        kind,
        Kind::Send(Outgoing {
            waits: Some(true),
            sent: Some(_),
            ..
        })
    )
}
