//! An interface's address, and the choice of a route to a peer's.
//!
//! The address is a format byte, a count, and for each listening socket its IP version (4 or 6),
//! IP address and little-endian port.

use ipnet::IpNet;
use polyrail_plugin_api::{Error, Reach, Result};
use std::net::{IpAddr, SocketAddr};

const FORMAT: u8 = 1;

pub fn encode(sockets: &[SocketAddr]) -> Vec<u8> {
    let mut bytes = vec![FORMAT, sockets.len() as u8];
    for socket in sockets {
        match socket.ip() {
            IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
            IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
        }
        bytes.extend(socket.port().to_le_bytes());
    }
    bytes
}

fn decode(bytes: &[u8]) -> Option<Vec<SocketAddr>> {
    fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
        bytes.split_off(..N)?.try_into().ok()
    }
    let mut rest = bytes;
    let [FORMAT, count @ 1..=u8::MAX] = take(&mut rest)? else {
        return None;
    };
    let sockets = (0..count).map(|_| {
        let ip = match take(&mut rest)? {
            [4] => IpAddr::from(take::<4>(&mut rest)?),
            [6] => IpAddr::from(take::<16>(&mut rest)?),
            _ => return None,
        };
        let port = u16::from_le_bytes(take(&mut rest)?);
        (port != 0 && !ip.is_unspecified() && !ip.is_multicast()).then_some((ip, port).into())
    });
    sockets.collect::<Option<_>>().filter(|_| rest.is_empty())
}

#[derive(Debug, PartialEq)]
pub struct Route {
    pub from: IpAddr,
    pub to: SocketAddr,
    pub reach: Reach,
}

/// Picks the first pair of addresses in one subnet, or else the first that could be routed.
pub fn route(own: &[IpNet], peer: &[u8]) -> Result<Route> {
    let peer = decode(peer)
        .ok_or_else(|| Error::invalid("the peer's TCP address is damaged or of another version"))?;
    let pairs = own
        .iter()
        .flat_map(|&own| peer.iter().map(move |&to| (own, to)));
    let mut alike = pairs
        .filter(|(own, to)| own.addr().is_loopback() == to.ip().is_loopback())
        .peekable();
    let cause = match alike.peek() {
        None => "loopback connects only to loopback",
        Some(_) => "they have no IP version in common",
    };
    let (own, to) = alike
        .filter(|(own, to)| own.addr().is_ipv4() == to.is_ipv4())
        .min_by_key(|(own, to)| !own.contains(&to.ip()))
        .ok_or_else(|| {
            let (from, to) = (own[0].addr(), peer[0].ip());
            Error::unreachable(format!("{from} cannot reach {to}: {cause}"))
        })?;
    let reach = if own.contains(&to.ip()) {
        Reach::DIRECT
    } else {
        Reach::ROUTED
    };
    let from = own.addr();
    Ok(Route { from, to, reach })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn between(own: &[&str], peer: &[&str]) -> Result<(String, Reach)> {
        let own = own.iter().map(|ip| {
            let ip: IpAddr = ip.parse().unwrap();
            IpNet::new(ip, if ip.is_ipv4() { 24 } else { 32 }).unwrap()
        });
        let peer = peer
            .iter()
            .map(|ip| SocketAddr::new(ip.parse().unwrap(), 9));
        let found = route(&Vec::from_iter(own), &encode(&Vec::from_iter(peer)))?;
        Ok((found.to.ip().to_string(), found.reach))
    }

    #[test]
    fn a_shared_subnet_wins_in_either_ip_version() {
        let own = ["10.0.0.1", "fd00:1::1"];
        for (peer, to, reach) in [
            (["10.0.0.2", "fd00:1::2"], "10.0.0.2", Reach::DIRECT),
            (["10.0.1.2", "fd00:1::2"], "fd00:1::2", Reach::DIRECT),
            (["10.0.1.2", "fd00:2::2"], "10.0.1.2", Reach::ROUTED),
        ] {
            assert_eq!(between(&own, &peer).unwrap(), (to.to_owned(), reach));
        }
    }

    #[test]
    fn what_cannot_work_is_refused_with_the_cause() {
        for (own, peer, cause) in [
            ("127.0.0.1", "10.0.0.2", "only to loopback"),
            ("fd00::1", "::1", "only to loopback"),
            ("10.0.0.1", "fd00::2", "no IP version"),
        ] {
            let error = between(&[own], &[peer]).unwrap_err();
            assert!(error.message().contains(cause), "{error}");
        }
    }

    #[test]
    fn a_cut_or_padded_address_is_refused() {
        let sockets = ["10.0.0.1:7", "[fd00::1]:8"].map(|text| text.parse().unwrap());
        let whole = encode(&sockets);
        assert_eq!(decode(&whole).unwrap(), sockets);
        assert!((0..whole.len()).all(|length| decode(&whole[..length]).is_none()));
        assert!(decode(&[&whole[..], &[0]].concat()).is_none());
    }
}
