//! The bytes that peers exchange, all little-endian and none trusted.

use crate::ugni::{Place, sys::gni_mem_handle_t};
use polyrail_plugin_api::optional::Access;
use polyrail_plugin_api::{Error, MAX_HEADER, Result, Status};

const VERSION: u8 = 1;

/// Before each message: the lengths of its header (1 byte, then a zero) and its payload (2 bytes).
pub const PREFIX: usize = 4;

#[inline]
pub fn prefix(header: usize, payload: usize) -> [u8; PREFIX] {
    let [low, high] = (payload as u16).to_le_bytes();
    [header as u8, 0, low, high]
}

/// The lengths of a message's header and payload, unless they are impossible.
#[inline]
pub fn lengths(prefix: &[u8], max_payload: u16) -> Option<(usize, usize)> {
    let &[header, 0, low, high] = prefix else {
        return None;
    };
    let (header, payload) = (usize::from(header), u16::from_le_bytes([low, high]));
    ((1..=MAX_HEADER).contains(&header) && payload <= max_payload)
        .then_some((header, payload.into()))
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*first)
    }

    #[inline]
    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    #[inline]
    fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }

    #[inline]
    fn place(&mut self) -> Option<Place> {
        let (address, qword1, qword2) = (self.u64()?, self.u64()?, self.u64()?);
        let handle = gni_mem_handle_t { qword1, qword2 };
        Some(Place { address, handle })
    }
}

fn write_place(bytes: &mut Vec<u8>, Place { address, handle }: Place) {
    bytes.extend(
        [address, handle.qword1, handle.qword2]
            .map(u64::to_le_bytes)
            .as_flattened(),
    );
}

/// An interface's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The NIC's address, and the domain's number there.
    pub name: (u32, u32),
    pub cookie: u32,
    pub max_payload: u16,
    pub credits: u16,
    /// A word that holds `identity` for as long as the interface lives.
    pub beacon: Place,
    pub identity: u64,
}

impl Address {
    pub fn to_bytes(self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        bytes.extend(
            [self.name.0, self.name.1, self.cookie]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        bytes.extend(
            [self.max_payload, self.credits]
                .map(u16::to_le_bytes)
                .as_flattened(),
        );
        write_place(&mut bytes, self.beacon);
        bytes.extend(self.identity.to_le_bytes());
        bytes
    }

    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        (reader.take()? == [VERSION]).then_some(())?;
        Some(Self {
            name: (reader.u32()?, reader.u32()?),
            cookie: reader.u32()?,
            max_payload: u16::from_le_bytes(reader.take()?),
            credits: u16::from_le_bytes(reader.take()?),
            beacon: reader.place()?,
            identity: reader.u64()?,
        })
    }

    /// Reads the address of a peer that this interface can talk to.
    pub fn peer(&self, bytes: &[u8]) -> Result<Self> {
        self.read_peer(&mut Reader(bytes))
    }

    fn read_peer(&self, reader: &mut Reader<'_>) -> Result<Self> {
        let peer = Self::read(reader)
            .ok_or_else(|| Error::invalid("the gni address is damaged, or of another version"))?;
        if peer.cookie != self.cookie {
            return Err(Error::unreachable(
                "the peer is in another job: its cookie differs",
            ));
        }
        for (setting, here, there) in [
            ("max_payload", self.max_payload, peer.max_payload),
            ("credits", self.credits, peer.credits),
        ] {
            if here != there {
                return Err(Error::unreachable(format!(
                    "gni.{setting} is {here} here and {there} at the peer; make them the same"
                )));
            }
        }
        Ok(peer)
    }
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mailbox {
    /// Its index at its owner, which each write to it shows in the owner's queue.
    pub number: u32,
    /// What the peer writes to the first word as a goodbye. It differs with each use.
    pub goodbye: u64,
    pub start: Place,
}

/// What each side's datagram holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub from: Address,
    /// Whether the sender is connecting, not listening.
    pub dialling: bool,
    pub mailbox: Mailbox,
}

impl Greeting {
    pub fn to_bytes(self) -> Vec<u8> {
        let mut bytes = self.from.to_bytes();
        bytes.push(self.dialling.into());
        bytes.extend(self.mailbox.number.to_le_bytes());
        bytes.extend(self.mailbox.goodbye.to_le_bytes());
        write_place(&mut bytes, self.mailbox.start);
        bytes
    }

    pub fn read(bytes: &[u8], own: &Address) -> Result<Self> {
        let mut reader = Reader(bytes);
        let from = own.read_peer(&mut reader)?;
        let mut rest = || {
            Some(Self {
                from,
                dialling: reader.take()? != [0],
                mailbox: Mailbox {
                    number: reader.u32()?,
                    goodbye: reader.u64()?,
                    start: reader.place()?,
                },
            })
        };
        rest().ok_or_else(|| Error::invalid("the peer's datagram is cut short"))
    }
}

/// A registration. The NIC knows only whole pages, and no right but "read-only", so the exact bounds
/// and rights travel with the handle and are checked before each access.
pub struct Key {
    pub start: Place,
    pub length: u64,
    pub access: Access,
}

impl Key {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        write_place(&mut bytes, self.start);
        bytes.extend(self.length.to_le_bytes());
        bytes.extend(self.access.0.to_le_bytes());
        bytes
    }

    /// The place of `length` bytes at `address`, if the key allows `access` to them.
    #[inline]
    pub fn locate(key: &[u8], address: u64, length: usize, access: Access) -> Result<Place> {
        let mut reader = Reader(key);
        let (Some(start), Some(room), Some(rights), []) =
            (reader.place(), reader.u64(), reader.u32(), reader.0)
        else {
            return Err(Error::invalid("the gni memory key is damaged"));
        };
        if !Access(rights).contains(access) {
            return Err(Error::new(
                Status::DENIED,
                "the memory is not registered for this access",
            ));
        }
        let offset = address.checked_sub(start.address);
        match offset.and_then(|offset| room.checked_sub(offset)) {
            Some(left) if left >= length as u64 => Ok(Place { address, ..start }),
            _ => Err(Error::invalid(
                "the access lies outside the registered memory",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_lengths_are_refused() {
        assert_eq!(lengths(&prefix(64, 512), 512), Some((64, 512)));
        for bad in [prefix(0, 0), prefix(65, 0), prefix(1, 513), [1, 1, 0, 0]] {
            assert_eq!(lengths(&bad, 512), None);
        }
    }

    #[test]
    fn a_key_holds_to_its_bounds_at_the_ends_of_the_address_space() {
        let (start, access) = (Place::default().plus(100), Access::REMOTE_READ);
        let key = Key {
            start,
            length: 10,
            access,
        }
        .to_bytes();
        let allows = |address, length| Key::locate(&key, address, length, access).is_ok();
        assert!(allows(100, 10) && allows(109, 1));
        assert!(
            !allows(99, 2) && !allows(109, 2) && !allows(u64::MAX, 102) && !allows(101, usize::MAX)
        );
    }
}
