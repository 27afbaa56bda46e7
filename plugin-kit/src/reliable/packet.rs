//! The header of every datagram.
#![forbid(unsafe_code)]

use super::Name;

/// The length of each datagram's header.
pub const HEADER: usize = 27;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A message: its header, then its payload.
    Data = 1,
    /// Only the fields of the header.
    Ack = 2,
    /// As `Ack`, and asks for a `Pong`. The body is a serial number.
    Ping = 3,
    /// Starts a link. `number` is the receiver's nonce, and the body is the sender's address.
    Open = 4,
    /// Ends a link, once all that the sender sent was acknowledged.
    Close = 5,
    /// Answers `Close`.
    Closed = 6,
    /// As `Ack`, with a `Ping`'s body. What was sent before that `Ping` and has not arrived is lost.
    Pong = 7,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    /// Where a message's header ends and its payload starts.
    pub split: u8,
    /// How many messages the sender can take, counted from `ack`.
    pub room: u8,
    /// The receiver's name for the link.
    pub name: Name,
    /// A message's place in its link. In `Ack`, `Ping` and `Pong`, bit n says that `ack + n` has arrived.
    pub number: u64,
    /// The sender has every message before this one.
    pub ack: u64,
}

impl Header {
    /// Fills the start of `packet`, and gives the rest.
    #[inline]
    pub fn write(self, packet: &mut [u8]) -> &mut [u8] {
        let (header, body) = packet.split_at_mut(HEADER);
        header[..3].copy_from_slice(&[self.kind as u8, self.split, self.room]);
        header[3..11].copy_from_slice(&self.name.to_le_bytes());
        header[11..19].copy_from_slice(&self.number.to_le_bytes());
        header[19..].copy_from_slice(&self.ack.to_le_bytes());
        body
    }

    /// The header and body of a well-formed packet.
    #[inline]
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        use Kind::*;
        let (&[kind, split, room], rest) = packet.split_first_chunk()?;
        let (&name, rest) = rest.split_first_chunk()?;
        let (&number, rest) = rest.split_first_chunk()?;
        let (&ack, body) = rest.split_first_chunk()?;
        let kind =
            *[Data, Ack, Ping, Open, Close, Closed, Pong].get(usize::from(kind).checked_sub(1)?)?;
        let header = Self {
            kind,
            split,
            room,
            name: u64::from_le_bytes(name),
            number: u64::from_le_bytes(number),
            ack: u64::from_le_bytes(ack),
        };
        let splits = 1..=body.len().min(polyrail_plugin_api::MAX_HEADER);
        (kind != Data || splits.contains(&split.into())).then_some((header, body))
    }
}
