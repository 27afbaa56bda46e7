//! Handing frames and transfers to plugins. This is the engine's only use of their raw calls.

use super::Engine;
use crate::memory::{Atomic, Parts};
use crate::protocol::{Kind, LinkId, OpId, Purpose};
use crate::wire::{DeviceKey, Frame};
use polyrail_loader::abi::{self, Bytes, ConnectionId, Message, SendFlags, Status, Transfer};
use polyrail_loader::driver::{self, Posted};

impl Engine {
    /// Sends a frame. After `Pending` the caller must lend at once, since the plugin has the next token.
    /// A broken link counts as blocked: its loss is reported once it has been drained.
    #[inline(always)]
    pub(super) fn transmit(
        &mut self,
        link: LinkId,
        frame: Frame,
        parts: &Parts,
        may_batch: bool,
    ) -> Posted {
        if self.state.links[link].protected {
            return self.transmit_kept(link, frame, parts, may_batch, None);
        }
        self.hand_over(link, frame, false, parts, may_batch)
    }

    #[inline(always)]
    pub(super) fn hand_over(
        &mut self,
        link: LinkId,
        frame: Frame,
        confirm: bool,
        parts: &Parts,
        may_batch: bool,
    ) -> Posted {
        let port = self.state.links[link].port;
        let Some(interface) = &mut self.ports[port].interface else {
            return Posted::WouldBlock;
        };
        let header = frame.encode(confirm);
        let message = Message {
            header: Bytes::of(header.as_bytes()),
            parts: parts.as_slice().as_ptr(),
            part_count: parts.as_slice().len(),
            payload_length: parts.len(),
            token: self.state.next_token(),
            flags: if may_batch {
                SendFlags::MAY_BATCH
            } else {
                SendFlags(0)
            },
        };
        // SAFETY: the parts belong to an operation, or to the loan that the caller makes; neither is
        // freed or reported complete while the plugin has the token.
        match unsafe { interface.send(ConnectionId(link as u32), &message) } {
            Ok(Posted::WouldBlock) => Posted::WouldBlock,
            Ok(posted) => {
                let link = &mut self.state.links[link];
                link.sent += u64::from(!frame.is_handshake());
                link.meter.count_sent(parts.len());
                self.schedule.stir(&mut self.ports[port], port);
                posted
            }
            Err(error) => self.send_failed(port, &error),
        }
    }

    #[cold]
    fn send_failed(&mut self, port: usize, error: &driver::Error) -> Posted {
        polyrail_log::debug!(
            "a send on {} failed: {error}",
            self.state.locals[port].name()
        );
        self.schedule.hurry();
        Posted::WouldBlock
    }

    /// Sends a frame and records its loan; `false` if there was no room.
    #[inline]
    pub(super) fn post(
        &mut self,
        link: LinkId,
        frame: Frame,
        parts: &Parts,
        may_batch: bool,
        purpose: Purpose,
    ) -> bool {
        let posted = self.transmit(link, frame, parts, may_batch);
        if posted == Posted::Pending {
            self.state.lend(link, purpose);
        }
        posted != Posted::WouldBlock
    }

    /// The peer's address and key for an operation's memory, if this link's devices can reach it.
    pub(super) fn remote_side(&self, link: LinkId, id: OpId) -> Option<(u64, &[u8])> {
        remote_side(
            &self.state.ops[id].kind,
            self.state.links[link].remote_resource?,
        )
    }

    /// Has a device move the next `length` bytes of an operation, which holds a lease for it.
    pub(super) fn transfer(
        &mut self,
        link: LinkId,
        id: OpId,
        length: usize,
    ) -> driver::Result<Posted> {
        let state = &self.state;
        let (op, port) = (&state.ops[id], state.links[link].port);
        let lease = op
            .leases
            .iter()
            .find(|lease| lease.resource == state.locals[port].resource);
        let remote = state.links[link]
            .remote_resource
            .and_then(|resource| remote_side(&op.kind, resource));
        let (Some(interface), Some(lease), Some((address, key)), Some(span)) = (
            &mut self.ports[port].interface,
            lease,
            remote,
            op.buffer.own_span(op.issued, length),
        ) else {
            return Ok(Posted::WouldBlock);
        };
        let transfer = Transfer {
            local: span.data,
            length: span.length,
            local_key: Bytes::of(lease.local_key.as_bytes()),
            remote_address: address.wrapping_add(op.issued as u64),
            remote_key: Bytes::of(key),
            token: state.next_token(),
        };
        let connection = ConnectionId(link as u32);
        // SAFETY: the span lies in the operation's buffer, which stays valid while it has loans.
        let posted = unsafe {
            if matches!(op.kind, Kind::Put(_)) {
                interface.put(connection, &transfer)
            } else {
                interface.get(connection, &transfer)
            }
        };
        if matches!(posted, Ok(Posted::Done | Posted::Pending)) {
            (state.links[link].meter).count_transfer(matches!(op.kind, Kind::Put(_)), span.length);
        }
        self.schedule.stir(&mut self.ports[port], port);
        posted
    }

    /// Has a device do an operation's atomic.
    pub(super) fn device_atomic(
        &mut self,
        link: LinkId,
        id: OpId,
        atomic: Atomic,
    ) -> driver::Result<Posted> {
        let port = self.state.links[link].port;
        let remote = self.state.links[link]
            .remote_resource
            .and_then(|resource| remote_side(&self.state.ops[id].kind, resource));
        let (Some(interface), Some((remote_address, key))) =
            (&mut self.ports[port].interface, remote)
        else {
            return Err(driver::Error::new(
                Status::INVALID,
                "the key lacks the device that does its atomics",
            ));
        };
        let raw = abi::Atomic {
            op: atomic.code(),
            width: atomic.width.into(),
            operand: atomic.operand,
            compare: atomic.compare(),
            remote_address,
            remote_key: Bytes::of(key),
            token: self.state.next_token(),
        };
        // SAFETY: the key outlives the call.
        let posted = unsafe { interface.atomic(ConnectionId(link as u32), &raw) };
        self.schedule.stir(&mut self.ports[port], port);
        posted
    }
}

fn remote_side(kind: &Kind, resource: u16) -> Option<(u64, &[u8])> {
    let (address, keys) = match kind {
        Kind::Receive {
            offer: Some(offer), ..
        } => (offer.address, &offer.devices),
        Kind::Put(target) | Kind::Get(target) | Kind::Atomic { target, .. } => {
            (target.address, &target.key.contents().devices)
        }
        _ => return None,
    };
    Some((address, DeviceKey::find(keys, resource)?))
}
