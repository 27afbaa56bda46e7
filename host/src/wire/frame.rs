//! The headers of the frames that workers exchange. `docs/protocol.md` shows how they are used.
//!
//! A header starts with a word: 8 bits of kind, 8 of flags, and 48 for the field in brackets, if
//! the frame has one. The other fields follow. Common frames so take 16 bytes, which is what a
//! plugin's table for short messages carries. A longer header with no payload can go that way too:
//! its first 16 bytes travel as the header, and the rest as the payload.

use super::codec::{Field, Sink};
use polyrail_loader::abi::{MAX_HEADER, SHORT_HEADER};

/// Workers of different versions refuse each other.
pub(crate) const PROTOCOL_VERSION: u16 = 2;
/// The `channel` of an active message whose sender wants no reply.
pub(crate) const NO_REPLY: u64 = u64::MAX;
/// The values that a field in brackets can take are below this.
pub(crate) const PACKED_LIMIT: u64 = 1 << 48;
/// The longest payload of one frame, in either direction.
pub(crate) const MAX_FRAGMENT: usize = 4 << 20;

/// The flag that asks for an `Ack`.
const WANTS_ACK: u64 = 1 << 8;

/// An encoded frame.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    bytes: [u8; MAX_HEADER],
    length: usize,
}

impl Header {
    const EMPTY: Self = Self {
        bytes: [0; MAX_HEADER],
        length: 0,
    };

    /// Keeps a header that has arrived. Bytes past the ABI's limit are no part of any frame.
    pub fn copy(bytes: &[u8]) -> Self {
        let mut header = Self::EMPTY;
        header.append(&bytes[..bytes.len().min(MAX_HEADER)]);
        header
    }

    #[inline(always)]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    /// The two parts in which it goes by the table for short messages.
    #[inline(always)]
    pub fn split(&self) -> Option<([u8; SHORT_HEADER], &[u8])> {
        let (first, rest) = self.as_bytes().split_first_chunk()?;
        Some((*first, rest))
    }

    /// Whether the sender of this header waits to hear that it came.
    #[inline(always)]
    pub fn wants_ack(mut bytes: &[u8]) -> bool {
        u64::read(&mut bytes).is_some_and(|word| word & WANTS_ACK != 0)
    }
}

impl Sink for Header {
    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }
}

/// Who takes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Tagged,
    Active,
}

impl Field for Class {
    fn write(&self, output: &mut impl Sink) {
        (*self == Self::Active).write(output);
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        Some(match bool::read(input)? {
            true => Self::Active,
            false => Self::Tagged,
        })
    }
}

/// Why a peer did not do what it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Released,
    OutOfBounds,
    Forbidden,
    Misaligned,
    Abandoned,
    GpuFailed,
    OutOfMemory,
    /// The handler of an active message turned its payload down, with a status of its own.
    ByHandler(i32),
}

impl Field for Refusal {
    fn write(&self, output: &mut impl Sink) {
        let (code, status): (u64, i32) = match *self {
            Self::Released => (0, 0),
            Self::OutOfBounds => (1, 0),
            Self::Forbidden => (2, 0),
            Self::Misaligned => (3, 0),
            Self::Abandoned => (4, 0),
            Self::GpuFailed => (5, 0),
            Self::OutOfMemory => (6, 0),
            Self::ByHandler(status) => (7, status),
        };
        (code | u64::from(status as u32) << 32).write(output);
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        let word = u64::read(input)?;
        Some(match word as u32 {
            0 => Self::Released,
            1 => Self::OutOfBounds,
            2 => Self::Forbidden,
            3 => Self::Misaligned,
            4 => Self::Abandoned,
            5 => Self::GpuFailed,
            6 => Self::OutOfMemory,
            7 => Self::ByHandler((word >> 32) as i32),
            _ => return None,
        })
    }
}

/// Reads the next field from the header or, once that is used up, from the payload.
#[inline(always)]
fn next<T: Field>(header: &mut &[u8], payload: &mut &[u8]) -> Option<T> {
    if header.is_empty() {
        T::read(payload)
    } else {
        T::read(header)
    }
}

macro_rules! frames {
    ($(#[$about:meta])* $name:ident, $kind:ident {
        $($(#[$doc:meta])* $code:literal => $variant:ident $([$packed:ident])? { $($field:ident: $type:ty),* },)*
    }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name {
            $($(#[$doc])* $variant { $($packed: u64,)? $($field: $type),* },)*
        }

        /// A frame's variant, as its code.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $kind {
            $($variant = $code,)*
        }

        impl $kind {
            #[inline(always)]
            pub fn of(code: u16) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl $name {
            #[inline(always)]
            pub fn encode(&self, wants_ack: bool) -> Header {
                let mut header = Header::EMPTY;
                match self {
                    $(Self::$variant { $($packed,)? $($field),* } => {
                        ($code $(| $packed << 16)? | if wants_ack { WANTS_ACK } else { 0 }).write(&mut header);
                        $($field.write(&mut header);)*
                    })*
                }
                header
            }

            /// Leaves in `payload` what is no part of the header.
            #[inline(always)]
            pub fn decode(header: &[u8], payload: &mut &[u8]) -> Option<Self> {
                let code = u16::read(&mut &*header)? & !(WANTS_ACK as u16);
                Self::decode_as($kind::of(code)?, header, payload)
            }

            /// The same for a header whose kind has been read.
            #[cfg_attr(not(debug_assertions), inline(always))]
            pub fn decode_as(kind: $kind, mut header: &[u8], payload: &mut &[u8]) -> Option<Self> {
                let _word = u64::read(&mut header)?;
                Some(match kind {
                    $($kind::$variant => Self::$variant {
                        $($packed: _word >> 16,)?
                        $($field: next(&mut header, payload)?),*
                    },)*
                })
            }
        }
    };
}

frames! {
    /// A frame about a connection, nearly always the one that carries it. These are neither counted nor sent again.
    Control, ControlKind {
        /// Opens a connection made by worker address. With `chosen`, it stands for `Select` too.
        /// `peer_epoch` is the receiver's epoch as the sender knows it, or 0.
        1 => Hello { version: u16, secret: u128, sender: u64, session: u64, name: u64, epoch: u32, peer_epoch: u32, resource: u16, chosen: bool },
        /// Answers `Hello`. With `wait`, the sender is dialling too and its choice should serve both.
        2 => Welcome { version: u16, epoch: u32, resource: u16, wait: bool },
        /// The sender will use this connection, for messages or as an extra rail.
        3 => Select { rail: bool },
        /// Nothing follows on this connection, of whose frames the sender has `received` so many.
        /// If it is `listening`, it goes on reading until the receiver disconnects. With `cut`, it
        /// has abandoned bytes of a stream. With `aside`, its lane is another connection.
        4 => Goodbye { received: u64, listening: bool, cut: bool, aside: bool },
        /// Opens a connection made by socket address. The payload is a piece of the client's address.
        5 => Request { version: u16, client_id: u64, session: u64, total: u16 },
        /// The server turned a `Request` down.
        6 => Reject {},
        /// The sender has `received` so many frames on this connection.
        7 => Ack { received: u64 },
        /// Asks for an `Ack`.
        8 => Probe {},
        /// The sender lost the connection that `Hello` named so, after `received` frames. With
        /// `opened`, it got the next frame's header too. Unless it `answers` one, it asks for the same.
        9 => Severed { name: u64, received: u64, opened: bool, answers: bool },
        /// In place of `Select`: this is one more flow, for the sender's bulk data or, with `yours`,
        /// for the receiver's.
        14 => Flow { yours: bool },
        /// Asks the receiver to dial so many flows for the sender's bulk data.
        15 => WantFlows { count: u16 },
    }
}

frames! {
    /// A frame of an open connection. Operations are named by their owner's ids, where 0 is none.
    Frame, Kind {
        /// A whole tagged message.
        16 => Tag { tag: u64 },
        /// The same, whose send ends with the `Fin` that its matching brings.
        17 => SyncTag [op] { tag: u64 },
        /// A whole active message: its user header, then its data. The low 32 bits of `label` are
        /// its id, and the others the length of that header.
        18 => Active [label] { channel: u64 },
        /// Starts an eager message that takes several frames. `op` is as in `SyncTag`, if not 0.
        19 => Eager [op] { key: u64, channel: u64, length: u64, header_length: u16, class: Class },
        /// Ready to send: starts a message whose payload waits at the sender. The user header and
        /// an offer follow. If it is `unasked`, it has paid credit and is fetched without a receive.
        20 => Rts [op] { key: u64, channel: u64, length: u64, header_length: u16, offer_length: u16, class: Class, unasked: bool },
        /// The next bytes after an `Eager` or an `Rts`.
        21 => Fragment {},
        /// Clear to send: asks for `length` bytes of a waiting payload from `offset`, and with `last`
        /// for no more. With an offer as its payload, it asks to have them written by a device.
        22 => Cts [op] { sender_op: u64, offset: u64, length: u64, last: bool },
        /// A piece of what a `Cts` or a `Get` asked for, on any rail.
        23 => Data [op] { offset: u64 },
        /// Finishes an operation, or a piece of it: `value` is an atomic's result or a put's bytes.
        24 => Fin [op] { value: u64 },
        /// Fails an operation, or with no operation the next flush.
        25 => Refused [op] { reason: Refusal },
        /// The sender takes back its send `op`, or with 0 the message that it was in the middle of.
        /// Unless it is `forced`, a message that the program has been given stays.
        26 => Withdraw { op: u64, forced: bool },
        /// Bytes of a stream.
        27 => Stream { channel: u64 },
        /// Bytes to write, which get no answer.
        28 => Put [address] { region: u64 },
        /// The same at any address, and answered by a `Fin` unless `op` is 0.
        29 => LongPut [op] { region: u64, address: u64 },
        /// Asks for bytes.
        30 => Get [op] { region: u64, address: u64, length: u64 },
        /// An atomic, whose `code` is one of the ABI's operations.
        31 => Atomic [op] { region: u64, address: u64, operand: u64, compare: u64, code: u8, width: u8 },
        /// Asks to have the GPU memory that the payload shares copied to a region or, with no
        /// payload, for leave to copy from the region. `Fin` answers 1 for a copy made, or 0 to ask for frames.
        32 => GpuCopy [op] { region: u64, address: u64, length: u64 },
        /// Asks to hear when the sender's first `writes` puts and atomics are applied.
        33 => Flush { writes: u64 },
        /// Answers `Flush`.
        34 => Flushed { writes: u64 },
        /// The sender's next message needs this much credit.
        35 => WantCredit { need: u64 },
        /// More credit; none means that the budget is spent.
        36 => Credit { amount: u64 },
        /// Asks for the credit that the receiver holds beyond its reserve.
        37 => RecallCredit {},
        /// Answers `RecallCredit`.
        38 => ReturnCredit { amount: u64 },
        /// No endpoint of the sender uses the connections any more.
        39 => Unused {},
        /// Proposes to disconnect. The sender starts nothing until it has an answer.
        40 => Release {},
        /// Answers `Release`. If it is `agreed`, the sender starts nothing more either.
        41 => Released { agreed: bool },
        /// Gives the leave that a `GpuCopy` asked for. The payload shares the bytes.
        42 => GpuGrant { op: u64 },
        /// Asks a peer that has this worker's address to open a rail between these two resources.
        43 => GpuRail { senders: u16, receivers: u16 },
        /// No more bytes follow on a stream in this direction.
        44 => StreamEnd { channel: u64 },
        /// Asks how far the puts of the lost connection `name` got. The two words are a question for
        /// the plugin of the receiver's `resource`.
        45 => Inquiry { name: u64, first: u64, second: u64, resource: u16 },
        /// Answers `Inquiry` with that plugin's receipt, if it is `known`.
        46 => Receipt { name: u64, position: u64, known: bool },
    }
}

impl Control {
    /// Whether a header, read or not, is of this kind.
    pub fn is_control(header: &[u8]) -> bool {
        header.first().is_none_or(|&kind| kind < Kind::Tag as u8)
    }

    /// The version in a frame that opens a connection, which every version puts in one place.
    pub fn version_in(mut header: &[u8]) -> Option<u16> {
        matches!(u64::read(&mut header)?, 1 | 2 | 5).then(|| u16::read(&mut header))?
    }
}

/// What depends on a frame's arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Weight {
    /// Only the accounts, so that no flush or close need see it delivered.
    Bookkeeping,
    /// An operation that is still under way at one end, and fails if the frame is lost.
    Answer,
    /// An operation that may have been reported complete.
    Data,
}

impl Frame {
    #[inline(always)]
    pub fn weight(&self) -> Weight {
        use Frame::*;
        match self {
            Tag { .. }
            | Active { .. }
            | Eager { op: 0, .. }
            | Fragment {}
            | Data { .. }
            | Stream { .. }
            | StreamEnd { .. } => Weight::Data,
            Put { .. } | LongPut { op: 0, .. } | Atomic { op: 0, .. } => Weight::Data,
            WantCredit { .. } | Credit { .. } | RecallCredit {} | ReturnCredit { .. } => {
                Weight::Bookkeeping
            }
            Flush { .. } | Withdraw { .. } | GpuRail { .. } => Weight::Bookkeeping,
            Unused {} | Release {} | Released { .. } => Weight::Bookkeeping,
            _ => Weight::Answer,
        }
    }

    #[inline(always)]
    pub fn is_bookkeeping(&self) -> bool {
        self.weight() == Weight::Bookkeeping
    }

    /// Whether a header has come in two parts, so that its frame has no payload.
    #[inline(always)]
    pub fn goes_on_in_payload(header: &[u8]) -> bool {
        use Kind::*;
        header.len() == SHORT_HEADER
            && matches!(
                Kind::of(header[0].into()),
                Some(
                    Eager
                        | Rts
                        | Cts
                        | Withdraw
                        | LongPut
                        | Get
                        | Atomic
                        | GpuCopy
                        | Inquiry
                        | Receipt
                )
            )
    }
}

impl Kind {
    /// Whether a header is that of a `Tag` with no flag, by one comparison.
    #[inline(always)]
    pub fn is_plain_tag(header: &[u8; SHORT_HEADER]) -> bool {
        header[..8] == (Self::Tag as u64).to_le_bytes()
    }

    /// The kind of a header that has no flag.
    #[inline(always)]
    pub fn if_plain(header: &[u8; SHORT_HEADER]) -> Option<Self> {
        Self::of(u16::from_le_bytes([header[0], header[1]]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_that_wants_an_ack_is_not_plain() {
        let kinds = [false, true].map(|wants_ack| {
            let header = Frame::Tag { tag: 0x0102 }.encode(wants_ack);
            Kind::if_plain(&header.split().unwrap().0)
        });
        assert_eq!(kinds, [Some(Kind::Tag), None]);
    }

    #[test]
    fn a_header_reads_the_same_whole_or_split() {
        let frame = Frame::Get {
            op: PACKED_LIMIT - 1,
            region: 1,
            address: 2,
            length: 3,
        };
        let header = frame.encode(true);
        assert!(Header::wants_ack(header.as_bytes()));
        assert_eq!(Frame::decode(header.as_bytes(), &mut &[][..]), Some(frame));
        let (first, mut rest) = header.split().unwrap();
        assert_eq!(Frame::decode(&first, &mut rest), Some(frame));
        assert!(rest.is_empty());
        assert_eq!(Frame::decode(&first, &mut &[0; 15][..]), None);
    }

    #[test]
    fn a_handlers_status_keeps_its_sign() {
        let reason = Refusal::ByHandler(-4);
        let frame = Frame::Refused { op: 9, reason };
        let header = frame.encode(false);
        assert_eq!(Frame::decode(header.as_bytes(), &mut &[][..]), Some(frame));
    }
}
