//! Where a port is on its fabric, and what that lets it reach.
#![forbid(unsafe_code)]

use super::FULL_MEMBER;
use polyrail_plugin_api::{Error, Reach, Result};
use std::net::Ipv6Addr;

const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layer {
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub layer: Layer,
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub pkey: u16,
    /// As verbs give it: 1 for 256 bytes, up to 5 for 4096.
    pub mtu: u8,
    /// It is addressed by GID even within its subnet.
    pub global: bool,
}

impl Place {
    pub fn mtu_bytes(&self) -> usize {
        128 << self.mtu
    }

    /// Whether its packets travel in IPv4.
    fn is_ipv4(&self) -> bool {
        self.layer == Layer::RoceV2 && self.gid.to_ipv4_mapped().is_some()
    }

    fn protocol(&self) -> &'static str {
        match self.layer {
            Layer::InfiniBand => "InfiniBand",
            Layer::RoceV1 => "RoCE v1",
            Layer::RoceV2 if self.is_ipv4() => "RoCE v2 over IPv4",
            Layer::RoceV2 => "RoCE v2 over IPv6",
        }
    }

    fn shared_bits(&self, peer: &Place) -> u32 {
        (self.gid.to_bits() ^ peer.gid.to_bits()).leading_zeros()
    }

    pub(super) fn needs_global_header(&self, peer: &Place) -> bool {
        self.global || peer.global || self.shared_bits(peer) < 64
    }

    pub(super) fn reach(&self, peer: &Place, subnet_bits: u32) -> Result<Reach> {
        let (ours, theirs) = (self.protocol(), peer.protocol());
        let problem = if ours != theirs {
            format!("this port uses {ours} and the peer's {theirs}; see ib.gid_index")
        } else if (self.pkey ^ peer.pkey) & !FULL_MEMBER != 0 {
            let (ours, theirs) = (self.pkey, peer.pkey);
            format!(
                "this port is in partition {ours:#06x} and the peer's {theirs:#06x}; see ib.pkey"
            )
        } else if (self.pkey | peer.pkey) & FULL_MEMBER == 0 {
            "both ports are only limited members of their partition; see ib.pkey".into()
        } else if self.shared_bits(peer) >= subnet_bits {
            return Ok(Reach::DIRECT);
        } else {
            return Ok(Reach::ROUTED);
        };
        Err(Error::unreachable(problem))
    }

    /// Whether a datagram with this global routing header was sent to this GID. A queue pair gets
    /// those for every GID of its port.
    #[inline]
    pub fn is_destination(&self, header: &[u8; 40]) -> bool {
        // An IPv4 header fills the last 20 bytes. In both forms the destination comes last.
        let length = if self.is_ipv4() { 4 } else { 16 };
        header.ends_with(&self.gid.octets()[16 - length..])
    }
}

/// Names an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub place: Place,
    /// The number of its UD queue pair.
    pub pair: u32,
    /// Tells it from an earlier interface with that number.
    pub nonce: u64,
}

impl Address {
    pub fn to_bytes(self) -> Vec<u8> {
        let place = self.place;
        [
            &[VERSION, place.layer as u8, place.mtu, place.global.into()][..],
            &place.lid.to_le_bytes(),
            &place.pkey.to_le_bytes(),
            &place.gid.octets(),
            &self.pair.to_le_bytes(),
            &self.nonce.to_le_bytes(),
        ]
        .concat()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::read(bytes).ok_or_else(|| {
            Error::invalid("the peer's RDMA address is damaged, or from another version")
        })
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let (&[VERSION, layer, mtu @ 1..=5, global @ 0..=1], rest) = bytes.split_first_chunk()?
        else {
            return None;
        };
        let (&lid, rest) = rest.split_first_chunk()?;
        let (&pkey, rest) = rest.split_first_chunk()?;
        let (&gid, rest) = rest.split_first_chunk::<16>()?;
        let (&pair, nonce) = rest.split_first_chunk()?;
        Some(Self {
            place: Place {
                layer: *[Layer::InfiniBand, Layer::RoceV1, Layer::RoceV2].get(layer as usize)?,
                gid: gid.into(),
                lid: u16::from_le_bytes(lid),
                pkey: u16::from_le_bytes(pkey),
                mtu,
                global: global == 1,
            },
            pair: Some(u32::from_le_bytes(pair)).filter(|number| number >> 24 == 0)?,
            nonce: u64::from_le_bytes(nonce.try_into().ok()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(layer: Layer, gid: &str) -> Place {
        Place {
            layer,
            gid: gid.parse().unwrap(),
            lid: 7,
            pkey: 0xffff,
            mtu: 5,
            global: layer != Layer::InfiniBand,
        }
    }

    #[test]
    fn only_a_whole_address_parses() {
        let address = Address {
            place: place(Layer::RoceV1, "fe80::1"),
            pair: 17,
            nonce: u64::MAX - 1,
        };
        let mut bytes = address.to_bytes();
        assert_eq!(Address::parse(&bytes), Ok(address));
        assert!((0..bytes.len()).all(|length| Address::parse(&bytes[..length]).is_err()));
        bytes.push(0);
        assert!(Address::parse(&bytes).is_err());
    }

    #[test]
    fn infiniband_uses_lids_only_within_a_subnet() {
        let at = |gid| place(Layer::InfiniBand, gid);
        let (own, near, far) = (at("fe80::1"), at("fe80::2"), at("fec0:0:0:1::2"));
        assert!(!own.needs_global_header(&near));
        assert!(own.needs_global_header(&far));
        assert!(own.needs_global_header(&Place {
            global: true,
            ..near
        }));
        assert_eq!(own.reach(&near, 64), Ok(Reach::DIRECT));
        assert_eq!(own.reach(&far, 64), Ok(Reach::ROUTED));
    }

    #[test]
    fn another_protocol_or_partition_is_out_of_reach() {
        let own = place(Layer::RoceV2, "::ffff:192.0.2.1");
        let why = |own: Place, peer| own.reach(&peer, 120).unwrap_err().to_string();
        assert!(why(own, place(Layer::RoceV2, "2001:db8::1")).contains("over IPv6"));
        assert!(why(own, place(Layer::InfiniBand, "fe80::1")).contains("InfiniBand"));
        assert!(
            why(
                own,
                Place {
                    pkey: 0x8001,
                    ..own
                }
            )
            .contains("0x8001")
        );
        let limited = Place {
            pkey: 0x7fff,
            ..own
        };
        assert!(why(limited, limited).contains("limited"));
        assert_eq!(own.reach(&limited, 120), Ok(Reach::DIRECT));
    }

    #[test]
    fn a_datagram_is_for_the_gid_that_ends_its_header() {
        let mut header = [0xaa; 40];
        header[36..].copy_from_slice(&[192, 0, 2, 1]);
        assert!(place(Layer::RoceV2, "::ffff:192.0.2.1").is_destination(&header));
        assert!(!place(Layer::RoceV2, "::ffff:192.0.2.2").is_destination(&header));
        let v1 = place(Layer::RoceV1, "::ffff:192.0.2.1");
        assert!(!v1.is_destination(&header));
        header[24..].copy_from_slice(&v1.gid.octets());
        assert!(v1.is_destination(&header));
    }
}
