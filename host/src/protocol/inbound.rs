//! The way in for every frame. Nothing in one is trusted: a wrong frame costs only its connection.

use super::link::{Filling, Placing};
use super::{Envelope, LinkId, MAX_FRAGMENT, PeerId, Phase, Purpose, State};
use crate::memory::{Atomic, Span};
use crate::wire::Frame;
use polyrail_loader::abi::{Flow, MIN_PAYLOAD};

/// What a peer did wrong, to follow "the peer broke the protocol: ".
pub(super) type Fault = &'static str;

const UNREADABLE: Fault = "it sent a header that cannot be read";

impl State {
    /// The peer behind a link that may carry traffic.
    #[inline]
    fn open_peer(&mut self, link: LinkId) -> Option<PeerId> {
        let link = &mut self.links[link];
        link.heard = true;
        link.peer
            .filter(|_| matches!(link.phase, Phase::Open { .. }))
    }

    /// Handles a whole message.
    #[inline]
    pub fn receive(&mut self, link: LinkId, header: &[u8], payload: &[u8]) -> Flow {
        if let Some(tag) = Frame::decode_tag(header)
            && let Some(peer) = self.open_peer(link)
        {
            self.links[link].received += 1;
            return self.on_tag(peer, tag, payload).unwrap_or_else(|fault| {
                self.fault(link, fault);
                Flow::MORE
            });
        }
        self.receive_any(link, header, payload);
        Flow::MORE
    }

    #[inline(never)]
    fn receive_any(&mut self, link: LinkId, header: &[u8], payload: &[u8]) {
        let Some(frame) = Frame::decode(header) else {
            return self.fault(link, UNREADABLE);
        };
        if !frame.is_handshake() {
            self.count_frame(link, Frame::asks_for_confirmation(header));
        }
        self.dispatch(link, frame, payload);
    }

    #[inline]
    pub(super) fn count_frame(&mut self, link: LinkId, confirm: bool) {
        if self.open_peer(link).is_some() {
            self.links[link].received += 1;
            if confirm {
                self.confirm(link);
            }
        }
    }

    pub(super) fn dispatch(&mut self, link: LinkId, frame: Frame, payload: &[u8]) {
        let handled = match self.open_peer(link) {
            Some(peer) => self.on_traffic(link, peer, frame, payload),
            None => self.on_handshake(link, frame, payload),
        };
        if let Err(fault) = handled {
            self.fault(link, fault);
        }
    }

    fn on_traffic(
        &mut self,
        link: LinkId,
        peer: PeerId,
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Fault> {
        match frame {
            Frame::Tag { tag } => drop(self.on_tag(peer, tag, payload)?),
            Frame::Envelope { .. } | Frame::More {} => {
                self.open_if_envelope(link, peer, frame, payload.len())?;
                self.fill_assembly(link, payload)?;
            }
            Frame::Pull {
                sender_op,
                receiver_op,
                length,
            } => self.on_pull(peer, sender_op, receiver_op, length)?,
            Frame::Data { op, offset } => {
                if let Some(id) = self.data_target(peer, op, offset, payload.len())? {
                    self.ops[id].buffer.write(offset as usize, payload);
                    self.land(id, payload.len());
                }
            }
            Frame::Done { op, value } => self.on_done(peer, op, value)?,
            Frame::Refused { op, reason } => self.on_refused(peer, op, reason),
            Frame::Stream { channel } => self.on_stream(peer, channel, payload)?,
            Frame::WantCredit { need } => self.on_want_credit(peer, need),
            Frame::Credit { amount } => self.on_credit(peer, amount),
            Frame::Put {
                region,
                address,
                op,
            } => self.on_put(peer, region, address, op, payload),
            Frame::Get {
                region,
                address,
                length,
                op,
            } => self.on_get(peer, region, address, length, op),
            Frame::Atomic {
                region,
                address,
                operand,
                compare,
                op,
                code,
                width,
            } => {
                let atomic = Atomic::from_wire(code, width, operand, compare)
                    .ok_or("it asked for an unknown atomic")?;
                self.on_atomic(peer, region, address, op, atomic);
            }
            Frame::GpuCopy {
                region,
                address,
                length,
                op,
            } => self.on_gpu_copy(peer, (region, address, length), op, payload)?,
            Frame::GpuGrant { op } => self.on_gpu_grant(peer, op, payload)?,
            Frame::GpuRail { senders, receivers } => self.on_gpu_rail(peer, senders, receivers),
            Frame::Sync { count } => self.tell(peer, Frame::Synced { count }),
            Frame::Synced { count } => self.on_synced(peer, count),
            Frame::Confirmed { link, count } => self.on_confirmed(peer, link, count),
            Frame::Severed {
                link: name,
                count,
                opened,
            } => self.on_severed(link, peer, (name, count, opened))?,
            Frame::Striped {
                tag,
                length,
                sender_op,
            } => self.on_striped(peer, tag, length, sender_op)?,
            Frame::Goodbye {} => self.peers[peer].said_goodbye = true,
            // Both ends may choose a link at once, and a choice can cross the last `Welcome`.
            Frame::Select { .. } | Frame::Welcome { .. } => {}
            Frame::Hello { .. } | Frame::Request { .. } | Frame::Reject {} => {
                return Err("it greeted twice");
            }
        }
        Ok(())
    }

    fn open_if_envelope(
        &mut self,
        link: LinkId,
        peer: PeerId,
        frame: Frame,
        payload_length: usize,
    ) -> Result<(), Fault> {
        let envelope = match frame {
            Frame::Tag { tag } => Envelope::tagged(tag, payload_length),
            Frame::Envelope {
                key,
                channel,
                length,
                sender_op,
                header_length,
                offer_length,
                class,
            } => Envelope {
                class,
                key,
                channel,
                length: usize::try_from(length).map_err(|_| "it announced an oversized message")?,
                sender_op,
                header_length: header_length as usize,
                offer_length: offer_length.into(),
            },
            _ => {
                let assembly = &mut self.links[link].assembly;
                *assembly = assembly.or_else(|| self.peers[peer].interrupted.take());
                return Ok(());
            }
        };
        self.open_envelope(link, peer, envelope)
    }

    /// Says where the payload after a header goes, and what its arrival will mean.
    pub fn locate(&mut self, link: LinkId, header: &[u8], length: usize) -> (Span, Purpose) {
        self.try_locate(link, header, length)
            .unwrap_or_else(|fault| {
                self.fault(link, fault);
                (Span::EMPTY, Purpose::Discard)
            })
    }

    fn try_locate(
        &mut self,
        link: LinkId,
        header: &[u8],
        length: usize,
    ) -> Result<(Span, Purpose), Fault> {
        let mut frame = Frame::decode(header).ok_or(UNREADABLE)?;
        let peer = self.open_peer(link);
        if length
            > if peer.is_some() {
                MAX_FRAGMENT
            } else {
                MIN_PAYLOAD
            }
        {
            return Err("it sent an oversized frame");
        }
        if peer.is_some() {
            self.links[link].placing = Some(Placing {
                counts: !frame.is_handshake(),
                confirm: Frame::asks_for_confirmation(header),
                opened: matches!(frame, Frame::Tag { .. } | Frame::Envelope { .. }),
            });
        }
        let direct = match (peer, frame) {
            (Some(peer), Frame::Tag { .. } | Frame::Envelope { .. } | Frame::More {}) => {
                self.open_if_envelope(link, peer, frame, length)?;
                frame = Frame::More {};
                self.locate_in_assembly(link, length)?
            }
            (Some(peer), Frame::Data { op, offset }) => {
                match self.data_target(peer, op, offset, length)? {
                    Some(op) => self.ops[op]
                        .buffer
                        .span(offset as usize, length)
                        .map(|span| (span, Purpose::Data { op, length })),
                    None => Some((Span::EMPTY, Purpose::Discard)),
                }
            }
            (
                Some(_),
                Frame::Put {
                    region,
                    address,
                    op,
                },
            ) => {
                let found = self
                    .region(region)
                    .ok()
                    .and_then(|region| region.place(address, length));
                found.map(|(span, backing)| {
                    (
                        span,
                        Purpose::Put {
                            backing,
                            op,
                            length,
                        },
                    )
                })
            }
            _ => None,
        };
        Ok(direct.unwrap_or_else(|| {
            let mut bytes = self.pool.take(length);
            (
                Span {
                    data: bytes.as_mut_ptr(),
                    length,
                },
                Purpose::Bounce { frame, bytes },
            )
        }))
    }

    fn locate_in_assembly(
        &mut self,
        link: LinkId,
        length: usize,
    ) -> Result<Option<(Span, Purpose)>, Fault> {
        let assembly = self.assembly(link, length)?;
        Ok(match assembly.target {
            Filling::Receive(op) => {
                let span = self
                    .ops
                    .get(op)
                    .and_then(|op| op.buffer.span(assembly.filled, length));
                span.map(|span| {
                    (
                        span,
                        Purpose::Filling {
                            op: Some(op),
                            length,
                        },
                    )
                })
            }
            Filling::Arrival(id) => {
                let arrival = &mut self.arrivals[id];
                let data = arrival.bytes[arrival.start + assembly.filled..].as_mut_ptr();
                Some((Span { data, length }, Purpose::Filling { op: None, length }))
            }
        })
    }

    #[cold]
    fn fault(&mut self, link: LinkId, fault: Fault) {
        let reason = format!("the peer broke the protocol: {fault}");
        // Another rail would only carry the same fault.
        if let Some(peer) = self.open_peer(link) {
            let name = self.locals[self.links[link].port].name();
            self.start_dying(peer, &format!("{name}: {reason}"));
        }
        self.lose_link(link, reason);
    }
}
