//! Messages that are held until the program takes them.

use super::{Block, OpId, PeerId, State, cost};
use crate::Error;
use crate::wire::{Class, Frame, NO_REPLY, Refusal};
use slotmap::{Key, KeyData};
use std::ops::Range;

slotmap::new_key_type! {
    /// Names a message that an engine holds: an active message, or a tagged one taken by a probe.
    pub struct MessageId;
}

impl MessageId {
    /// The id as a number, which is never 0.
    pub fn to_bits(self) -> u64 {
        self.data().as_ffi()
    }

    /// The id that [`to_bits`](Self::to_bits) came from.
    pub fn from_bits(bits: u64) -> Self {
        KeyData::from_ffi(bits).into()
    }
}

/// What a message says about itself.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub class: Class,
    /// The tag or the active-message id.
    pub key: u64,
    pub channel: u64,
    /// The payload's length.
    pub length: usize,
    /// The send that waits to be asked for its payload, or 0 if the payload follows.
    pub sender_op: u64,
    pub header_length: usize,
    pub offer_length: usize,
}

impl Envelope {
    #[inline]
    pub fn tagged(tag: u64, length: usize) -> Self {
        Self {
            class: Class::Tagged,
            key: tag,
            channel: NO_REPLY,
            length,
            sender_op: 0,
            header_length: 0,
            offer_length: 0,
        }
    }

    #[inline]
    pub fn is_eager(&self) -> bool {
        self.sender_op == 0
    }

    /// The bytes that follow the envelope.
    #[inline]
    pub fn inline_length(&self) -> usize {
        (self.header_length + self.offer_length).saturating_add(if self.is_eager() {
            self.length
        } else {
            0
        })
    }
}

pub(crate) struct Arrival {
    pub peer: PeerId,
    pub envelope: Envelope,
    pub bytes: Block,
    /// Padding before the header, which aligns the payload.
    pub start: usize,
    /// Whether all its inline bytes are here, or never will be.
    pub whole: bool,
    /// Whether it is the program's to fetch or release, and so in no queue.
    pub given: bool,
    /// The receive that matched it before it was whole.
    pub claim: Option<OpId>,
    /// Nobody wants it, but its bytes are still arriving.
    pub unwanted: bool,
    /// Why the rest will never come.
    pub error: Option<Error>,
}

impl Arrival {
    pub fn offer(&self) -> &[u8] {
        &self.bytes[self.start + self.envelope.header_length..][..self.envelope.offer_length]
    }

    /// Where the payload is in `bytes`; empty if it waits at the sender.
    pub fn payload(&self) -> Range<usize> {
        self.start + self.envelope.header_length + self.envelope.offer_length
            ..self.start + self.envelope.inline_length()
    }
}

impl State {
    /// Makes room for a message whose credit has been charged.
    pub(super) fn add_arrival(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        alignment: usize,
    ) -> MessageId {
        // An active message always gets a byte, so that its data's address can name it.
        let padding = if envelope.class == Class::Active {
            alignment
        } else {
            0
        };
        let bytes = self.pool.take(envelope.inline_length() + padding);
        let payload = bytes.as_ptr().addr() + envelope.header_length + envelope.offer_length;
        let start = payload.next_multiple_of(alignment) - payload;
        if envelope.is_eager() {
            self.hold(peer, cost(envelope.inline_length()));
        }
        self.arrivals.insert(Arrival {
            peer,
            envelope,
            bytes,
            start,
            whole: false,
            given: envelope.class == Class::Active,
            claim: None,
            unwanted: false,
            error: None,
        })
    }

    /// Frees a whole message, and returns its credit.
    pub(super) fn remove_arrival(&mut self, id: MessageId) {
        let Some(arrival) = self.arrivals.remove(id) else {
            return;
        };
        if arrival.envelope.is_eager() {
            self.unhold(arrival.peer, cost(arrival.envelope.inline_length()));
        }
        self.pool.give(arrival.bytes);
    }

    /// Drops a message that the program does not want, or has read in place.
    pub fn release_arrival(&mut self, id: MessageId) {
        let Some(arrival) = self
            .arrivals
            .get_mut(id)
            .filter(|arrival| arrival.claim.is_none())
        else {
            return;
        };
        if !arrival.whole {
            arrival.unwanted = true;
            return;
        }
        let (
            peer,
            Envelope {
                class,
                sender_op: op,
                ..
            },
        ) = (arrival.peer, arrival.envelope);
        if op != 0 {
            // An active message was delivered even if its payload was not wanted.
            let delivered = class == Class::Active;
            self.tell(
                peer,
                if delivered {
                    Frame::Done { op, value: 0 }
                } else {
                    Frame::Refused {
                        op,
                        reason: Refusal::Abandoned,
                    }
                },
            );
        }
        self.remove_arrival(id);
    }
}
