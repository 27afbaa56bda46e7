//! Everything that peers exchange: addresses, keys, notes on a socket, and packets on the fabric.
//!
//! Numbers are little-endian, and a string has its length in one byte before it.
#![forbid(unsafe_code)]

use polyrail_plugin_api::MAX_HEADER;
use polyrail_plugin_api::optional::{Access, MAX_KEY};
use std::net::{IpAddr, SocketAddr};

/// Changes with any layout in this file.
const FORMAT: u8 = 1;

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn byte(mut self, byte: u8) -> Self {
        self.0.push(byte);
        self
    }

    fn number(mut self, number: impl Into<u64>) -> Self {
        self.0.extend(number.into().to_le_bytes());
        self
    }

    fn string(mut self, bytes: &[u8]) -> Self {
        self.0.push(bytes.len().try_into().expect("a short string"));
        self.0.extend(bytes);
        self
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        let bytes = self.0.split_off(..8)?.try_into().ok()?;
        u64::from_le_bytes(bytes).try_into().ok()
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let length = self.byte()?.into();
        self.0.split_off(..length)
    }

    fn word(&mut self) -> Option<String> {
        let word = self
            .string()
            .filter(|it| it.iter().all(u8::is_ascii_graphic))?;
        String::from_utf8(word.into()).ok()
    }

    fn end<T>(self, value: T) -> Option<T> {
        self.0.is_empty().then_some(value)
    }
}

/// What two interfaces must have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dialect {
    pub provider: String,
    /// The VNI or job key, or nothing.
    pub realm: String,
    /// The longest packet.
    pub packet: usize,
}

/// An interface's address. The fabric's own addresses are exchanged on the socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub dialect: Dialect,
    pub socket: SocketAddr,
    /// A dialler must repeat it.
    pub secret: u64,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let ip = match self.socket.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let Dialect {
            provider,
            realm,
            packet,
        } = &self.dialect;
        let writer = Writer::default().byte(FORMAT).string(provider.as_bytes());
        let writer = writer.string(realm.as_bytes()).number(*packet as u64);
        (writer
            .string(&ip)
            .number(self.socket.port())
            .number(self.secret))
        .0
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes.strip_prefix(&[FORMAT])?);
        let (provider, realm, packet) = (reader.word()?, reader.word()?, reader.number()?);
        let ip = reader.string()?;
        let ip = (<[u8; 4]>::try_from(ip).map(IpAddr::from))
            .or(<[u8; 16]>::try_from(ip).map(IpAddr::from));
        let ip = ip
            .ok()
            .filter(|ip| !ip.is_unspecified() && !ip.is_multicast())?;
        let (socket, secret) = (SocketAddr::new(ip, reader.number()?), reader.number()?);
        let dialect = Dialect {
            provider,
            realm,
            packet,
        };
        reader.end(Self {
            dialect,
            socket,
            secret,
        })
    }
}

/// What a peer needs to reach registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key<'a> {
    /// Names the registration to its owner.
    pub region: u64,
    pub start: u64,
    pub length: u64,
    pub access: Access,
    /// The number by which the provider names the first byte.
    pub base: u64,
    pub provider_key: &'a [u8],
}

impl<'a> Key<'a> {
    pub const LONGEST_PROVIDER_KEY: usize = MAX_KEY - 34;

    pub fn encode(&self) -> Vec<u8> {
        let writer = Writer::default().number(self.region).number(self.start);
        let writer = writer.number(self.length).byte(self.access.0 as u8);
        writer.number(self.base).string(self.provider_key).0
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let key = Self {
            region: reader.number()?,
            start: reader.number()?,
            length: reader.number()?,
            access: Access(reader.byte()?.into()),
            base: reader.number()?,
            provider_key: reader.string()?,
        };
        reader.end(key)
    }

    /// The provider's number for `address`, if the region has `length` bytes from there.
    pub fn offset(&self, address: u64, length: usize) -> Option<u64> {
        let skip = address.checked_sub(self.start)?;
        (skip.checked_add(length as u64)? <= self.length).then(|| self.base.wrapping_add(skip))
    }
}

/// An endpoint of libfabric.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EndpointName {
    pub name: Vec<u8>,
    /// Tells it from an earlier endpoint that had the same name.
    pub nonce: u64,
}

/// One end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// That of the interface which was dialled.
    pub secret: u64,
    /// To put in every packet for this end.
    pub link: u64,
    pub messages: EndpointName,
    /// The endpoint through which its memory is reached.
    pub memory: EndpointName,
}

/// What the two ends say on their socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    /// The first from each end, and the dialler's comes first.
    Greeting(Greeting),
    /// The sender has let go. The receiver hangs up once it has all that were `sent`.
    Farewell { sent: u32, arrived: u32 },
    /// Asks for a report.
    Query,
    /// How many packets of frames have arrived, and how many of [`Signal::Ask`].
    Report { arrived: u32, asks: u32 },
}

impl Note {
    pub const LONGEST: usize = 512;

    /// With its length in two bytes before it.
    pub fn encode(&self) -> Vec<u8> {
        let writer = Writer::default();
        let Writer(body) = match self {
            Self::Greeting(greeting) => {
                let writer = writer.byte(0).number(greeting.secret).number(greeting.link);
                let endpoints = [&greeting.messages, &greeting.memory].into_iter();
                endpoints.fold(writer, |writer, it| {
                    writer.string(&it.name).number(it.nonce)
                })
            }
            Self::Farewell { sent, arrived } => writer.byte(1).number(*sent).number(*arrived),
            Self::Query => writer.byte(2),
            Self::Report { arrived, asks } => writer.byte(3).number(*arrived).number(*asks),
        };
        [&(body.len() as u16).to_le_bytes(), &body[..]].concat()
    }

    /// Takes a note off the front of `bytes`, if a whole one is there.
    pub fn take(bytes: &mut Vec<u8>) -> Result<Option<Self>, Malformed> {
        let Some((&length, rest)) = bytes.split_first_chunk() else {
            return Ok(None);
        };
        let length = usize::from(u16::from_le_bytes(length));
        if length > Self::LONGEST {
            return Err(Malformed);
        }
        let Some(body) = rest.get(..length) else {
            return Ok(None);
        };
        let note = Self::decode(Reader(body)).ok_or(Malformed)?;
        bytes.drain(..2 + length);
        Ok(Some(note))
    }

    fn decode(mut reader: Reader<'_>) -> Option<Self> {
        let endpoint = |reader: &mut Reader<'_>| {
            let (name, nonce) = (reader.string()?.to_vec(), reader.number()?);
            Some(EndpointName { name, nonce })
        };
        let note = match reader.byte()? {
            0 => Self::Greeting(Greeting {
                secret: reader.number()?,
                link: reader.number()?,
                messages: endpoint(&mut reader)?,
                memory: endpoint(&mut reader)?,
            }),
            1 => Self::Farewell {
                sent: reader.number()?,
                arrived: reader.number()?,
            },
            2 => Self::Query,
            3 => Self::Report {
                arrived: reader.number()?,
                asks: reader.number()?,
            },
            _ => return None,
        };
        reader.end(note)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// The start of every packet. Frames follow, or a [`Signal`], or nothing.
///
/// Only the low bits of each field travel, so that the shortest messages fit a cache line of shm's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The receiver's name for the connection: 56 bits.
    pub link: u64,
    /// The place of a packet of frames in its connection: 16 bits.
    pub number: u32,
    /// How many of the receiver's packets the sender's host has taken: 24 bits.
    pub consumed: u32,
}

impl Header {
    pub const LENGTH: usize = 12;
    pub const NUMBER_MASK: u32 = 0xffff;
    pub const CONSUMED_MASK: u32 = 0xff_ffff;

    #[inline]
    pub fn encode(self) -> [u8; Self::LENGTH] {
        let mut bytes = [0; Self::LENGTH];
        let first = self.link << 8 | u64::from(self.consumed & 0xff);
        bytes[..8].copy_from_slice(&first.to_le_bytes());
        let second = self.number << 16 | (self.consumed & Self::CONSUMED_MASK) >> 8;
        bytes[8..].copy_from_slice(&second.to_le_bytes());
        bytes
    }

    #[inline]
    pub fn split(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (&first, rest) = packet.split_first_chunk()?;
        let (&second, body) = rest.split_first_chunk()?;
        let (first, second) = (u64::from_le_bytes(first), u32::from_le_bytes(second));
        let header = Self {
            link: first >> 8,
            number: second >> 16,
            consumed: (second & 0xffff) << 8 | u32::from(first as u8),
        };
        Some((header, body))
    }
}

/// One message: the length of its header in one byte and of its payload in three, then both.
pub struct Frame<'a> {
    pub header: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    pub const PREFIX: usize = 4;
    /// What a packet needs besides its one message's payload.
    pub const MOST_OVERHEAD: usize = Header::LENGTH + Self::PREFIX + MAX_HEADER;

    /// Fills in all but the payload, whose place it gives. `frame` has the exact length.
    #[inline]
    pub fn start<'b>(frame: &'b mut [u8], header: &[u8]) -> &'b mut [u8] {
        let (prefix, rest) = frame.split_at_mut(Self::PREFIX);
        let (start, payload) = rest.split_at_mut(header.len());
        prefix.copy_from_slice(&((payload.len() << 8 | header.len()) as u32).to_le_bytes());
        start.copy_from_slice(header);
        payload
    }

    /// The first frame of `bytes`, and what follows it.
    #[inline]
    pub fn split(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (&prefix, rest) = bytes.split_first_chunk()?;
        let lengths = u32::from_le_bytes(prefix) as usize;
        let (header, rest) = rest.split_at_checked(lengths & 0xff)?;
        let (payload, rest) = rest.split_at_checked(lengths >> 8)?;
        let is_valid = (1..=MAX_HEADER).contains(&header.len());
        is_valid.then_some((Self { header, payload }, rest))
    }
}

/// A packet's body that is no part of the order, and needs no room at the receiver. It starts with
/// a zero, which no frame does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Is this region still registered? The ticket is the asker's.
    Ask {
        ticket: u64,
        region: u64,
    },
    Answer {
        ticket: u64,
        is_registered: bool,
    },
    /// Say when this many packets have arrived.
    Confirm(u32),
    Arrived(u32),
}

impl Signal {
    pub const LENGTH: usize = 18;

    pub fn encode(self) -> [u8; Self::LENGTH] {
        let (kind, ticket, value) = match self {
            Self::Ask { ticket, region } => (0, ticket, region),
            Self::Answer {
                ticket,
                is_registered,
            } => (1, ticket, is_registered.into()),
            Self::Confirm(count) => (2, 0, count.into()),
            Self::Arrived(count) => (3, 0, count.into()),
        };
        let mut bytes = [0; Self::LENGTH];
        bytes[1] = kind;
        bytes[2..10].copy_from_slice(&ticket.to_le_bytes());
        bytes[10..].copy_from_slice(&value.to_le_bytes());
        bytes
    }

    pub fn decode(body: &[u8]) -> Option<Self> {
        let mut reader = Reader(body.strip_prefix(&[0])?);
        let signal = match (reader.byte()?, reader.number()?, reader.number()?) {
            (0, ticket, region) => Self::Ask { ticket, region },
            (1, ticket, value) => Self::Answer {
                ticket,
                is_registered: value != 0,
            },
            (2, 0, count) => Self::Confirm(count as u32),
            (3, 0, count) => Self::Arrived(count as u32),
            _ => return None,
        };
        reader.end(signal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whole bytes give the value back, and cut or padded ones give nothing.
    fn check(whole: &[u8], is_it: impl Fn(&[u8]) -> Option<bool>) {
        assert_eq!(is_it(whole), Some(true));
        assert!((0..whole.len()).all(|length| is_it(&whole[..length]).is_none()));
        assert_eq!(is_it(&[whole, &[0]].concat()), None);
    }

    #[test]
    fn addresses_keys_and_signals_come_back_only_if_whole() {
        for socket in ["10.0.0.1:7", "[fd00::1]:65535"] {
            let (provider, realm) = ("verbs;ofi_rxm".into(), "12".into());
            let dialect = Dialect {
                provider,
                realm,
                packet: 8192,
            };
            let address = Address {
                dialect,
                socket: socket.parse().unwrap(),
                secret: u64::MAX,
            };
            check(&address.encode(), |it| {
                Some(Address::decode(it)? == address)
            });
        }
        let provider_key = &[7; Key::LONGEST_PROVIDER_KEY];
        let access = Access::REMOTE_READ;
        let key = Key {
            region: 1,
            start: 2,
            length: 3,
            access,
            base: 4,
            provider_key,
        };
        assert_eq!(key.encode().len(), MAX_KEY);
        check(&key.encode(), |it| Some(Key::decode(it)? == key));
        let offsets =
            [(1, 1), (2, 3), (4, 1), (4, 2), (u64::MAX, 9)].map(|it| key.offset(it.0, it.1));
        assert_eq!(offsets, [None, Some(4), Some(6), None, None]);
        let signal = Signal::Answer {
            ticket: 9,
            is_registered: true,
        };
        check(&signal.encode(), |it| Some(Signal::decode(it)? == signal));
    }

    #[test]
    fn a_header_keeps_the_low_bits_of_its_counts() {
        let header = |number, consumed| Header {
            link: 0xfe_dcba_9876_5432,
            number,
            consumed,
        };
        let bytes = header(0x1122_3344, 0x5566_7788).encode();
        assert_eq!(
            Header::split(&bytes),
            Some((header(0x3344, 0x66_7788), &[][..]))
        );
    }

    #[test]
    fn notes_are_found_however_the_stream_is_cut() {
        let endpoint = EndpointName {
            name: vec![3; 200],
            nonce: 4,
        };
        let (messages, memory) = (endpoint.clone(), endpoint);
        let greeting = Note::Greeting(Greeting {
            secret: 1,
            link: 2,
            messages,
            memory,
        });
        let notes = [
            greeting,
            Note::Query,
            Note::Report {
                arrived: 5,
                asks: 1,
            },
            Note::Farewell {
                sent: u32::MAX,
                arrived: 6,
            },
        ];
        let (mut stream, mut found) = (Vec::new(), Vec::new());
        for byte in notes.iter().flat_map(Note::encode) {
            stream.push(byte);
            found.extend(Note::take(&mut stream).unwrap());
        }
        assert_eq!(found, notes);
        assert_eq!(Note::take(&mut b"GET / HTTP/1.1".to_vec()), Err(Malformed));
    }

    #[test]
    fn random_bytes_cause_no_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let length = random.usize(..80);
            let mut bytes = Vec::from_iter((0..length).map(|_| random.u8(..) >> random.u32(..8)));
            let _ = (
                Address::decode(&bytes),
                Key::decode(&bytes),
                Signal::decode(&bytes),
            );
            let _ = (Frame::split(&bytes).is_some(), Note::take(&mut bytes));
        }
    }
}
