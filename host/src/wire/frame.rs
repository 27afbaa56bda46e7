//! The headers of the messages that workers exchange.
//!
//! A header starts with a word whose low byte is its kind. Its next bit asks for a `Confirmed`.
//! The others are zero, and are kept for uses that both ends agree on by feature bit. A reader
//! ignores bytes after the fields it knows.

use super::codec::{Field, Sink};
use polyrail_loader::abi::MAX_HEADER;

/// Changes only if old and new workers cannot talk at all; anything less is a feature bit.
pub(crate) const PROTOCOL_VERSION: u16 = 1;
/// The `channel` of an envelope whose sender wants no reply.
pub(crate) const NO_REPLY: u64 = u64::MAX;

const CONFIRM: u64 = 1 << 8;
/// The code of the commonest frame.
const TAG: u64 = 7;

/// An encoded frame.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    bytes: [u8; MAX_HEADER],
    length: usize,
}

impl Header {
    #[inline(always)]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl Sink for Header {
    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }
}

macro_rules! byte_enum {
    ($(#[$doc:meta])* $name:ident { $($code:literal => $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name { $($variant = $code,)* }

        impl Field for $name {
            fn write(&self, output: &mut impl Sink) {
                (*self as u8).write(output);
            }

            fn read(input: &mut &[u8]) -> Option<Self> {
                match u8::read(input)? {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

byte_enum! {
    /// Who takes a message.
    Class {
        0 => Tagged,
        1 => Active,
    }
}

byte_enum! {
    /// Why a peer did not do what it was asked.
    Refusal {
        0 => Released,
        1 => OutOfBounds,
        2 => Forbidden,
        3 => Misaligned,
        4 => Abandoned,
        5 => GpuFailed,
    }
}

macro_rules! frames {
    ($($(#[$doc:meta])* $code:literal => $variant:ident { $($field:ident: $type:ty),* },)*) => {
        /// A header. Operations are named by their owner's ids, where 0 is none.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Frame {
            $($(#[$doc])* $variant { $($field: $type),* },)*
        }

        impl Frame {
            #[inline(always)]
            pub fn encode(&self, confirm: bool) -> Header {
                let mut header = Header { bytes: [0; MAX_HEADER], length: 0 };
                match self {
                    $(Self::$variant { $($field),* } => {
                        ($code | if confirm { CONFIRM } else { 0 }).write(&mut header);
                        $($field.write(&mut header);)*
                    })*
                }
                header
            }

            #[inline(always)]
            pub fn decode(mut bytes: &[u8]) -> Option<Self> {
                let input = &mut bytes;
                match u64::read(input)? & !CONFIRM {
                    $($code => Some(Self::$variant { $($field: Field::read(input)?),* }),)*
                    _ => None,
                }
            }
        }
    };
}

frames! {
    /// Opens a connection made by worker address. With `chosen`, it stands for `Select` too.
    1 => Hello { version: u16, features: u32, secret: u128, sender: u64, session: u64, link: u64, resource: u16, chosen: bool },
    /// Answers `Hello`. With `wait`, the sender is dialling too and its choice should serve both.
    2 => Welcome { version: u16, features: u32, resource: u16, wait: bool },
    /// The sender will use this connection, for messages or as an extra rail.
    3 => Select { rail: bool },
    /// The sender is closing in order.
    4 => Goodbye {},
    /// Opens a connection made by socket address. The payload is a piece of the client's address.
    5 => Request { version: u16, client_id: u64, session: u64, total: u16 },
    /// The server turned a `Request` down.
    6 => Reject {},
    /// A whole tagged message.
    7 => Tag { tag: u64 },
    /// Starts any message. Its user header and offer follow, then its payload unless `sender_op`
    /// names a send that waits for the receiver.
    8 => Envelope { key: u64, channel: u64, length: u64, sender_op: u64, header_length: u32, offer_length: u16, class: Class },
    /// The next bytes after an `Envelope`.
    9 => More {},
    /// Asks for the first `length` bytes of a waiting send.
    10 => Pull { sender_op: u64, receiver_op: u64, length: u64 },
    /// A piece of what `Pull` or `Get` asked for, on any rail.
    11 => Data { op: u64, offset: u64 },
    /// Answers an operation: `value` is an atomic's result or the bytes of a put.
    12 => Done { op: u64, value: u64 },
    /// Fails an operation, or with no operation the next flush.
    13 => Refused { op: u64, reason: Refusal },
    /// Bytes of a stream.
    14 => Stream { channel: u64 },
    /// The sender's next message needs this much credit.
    15 => WantCredit { need: u64 },
    /// More credit; none means that the budget is spent.
    16 => Credit { amount: u64 },
    /// Bytes to write.
    17 => Put { region: u64, address: u64, op: u64 },
    /// Asks for bytes.
    18 => Get { region: u64, address: u64, length: u64, op: u64 },
    /// An atomic, whose `code` is one of the ABI's operations.
    19 => Atomic { region: u64, address: u64, operand: u64, compare: u64, op: u64, code: u8, width: u8 },
    /// Asks to hear when the puts and atomics before it are applied.
    20 => Sync { count: u64 },
    /// Answers `Sync`.
    21 => Synced { count: u64 },
    /// The sender has got `count` frames, handshakes aside, on the link that `Hello` named so.
    22 => Confirmed { link: u64, count: u64 },
    /// The same for a link that it has lost. With `opened`, it got the next frame's header too.
    23 => Severed { link: u64, count: u64, opened: bool },
    /// Starts a tagged message that needs no receive, but whose payload is to be pulled over the rails.
    24 => Striped { tag: u64, length: u64, sender_op: u64 },
    /// Asks to have the GPU memory that the payload shares copied to a region or, with no payload,
    /// for leave to copy from the region. `Done` answers 1 for a copy made, and 0 to ask for frames.
    25 => GpuCopy { region: u64, address: u64, length: u64, op: u64 },
    /// Gives that leave. The payload shares the bytes that were asked for.
    26 => GpuGrant { op: u64 },
    /// Asks a peer that has this worker's address to open a rail between these two resources.
    27 => GpuRail { senders: u16, receivers: u16 },
}

impl Frame {
    /// Whether it concerns only its own connection, and so is neither counted nor sent again.
    #[inline(always)]
    pub fn is_handshake(&self) -> bool {
        use Frame::*;
        matches!(
            self,
            Hello { .. } | Welcome { .. } | Select { .. } | Request { .. } | Reject {}
        )
    }

    #[inline(always)]
    pub fn asks_for_confirmation(mut header: &[u8]) -> bool {
        u64::read(&mut header).is_some_and(|word| word & CONFIRM != 0)
    }

    /// What [`encode`](Self::encode) gives for a `Tag` frame that asks for no confirmation.
    #[inline(always)]
    pub fn encode_tag(tag: u64) -> [u8; 16] {
        (u128::from(tag) << 64 | u128::from(TAG)).to_le_bytes()
    }

    /// The tag, if this is a `Tag` frame: a shortcut past the other kinds.
    #[inline(always)]
    pub fn decode_tag(mut bytes: &[u8]) -> Option<u64> {
        if bytes.len() < 2 * size_of::<u64>() || u64::read(&mut bytes)? != TAG {
            return None;
        }
        u64::read(&mut bytes)
    }
}

#[test]
fn the_shortcuts_agree_with_the_table() {
    let header = Frame::Tag { tag: 0x0102 }.encode(false);
    assert_eq!(header.as_bytes(), Frame::encode_tag(0x0102));
    assert_eq!(Frame::decode_tag(header.as_bytes()), Some(0x0102));
}
