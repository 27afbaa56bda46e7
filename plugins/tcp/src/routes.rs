//! Where each network interface leads, as the kernel's tables of routes and links say.

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use std::collections::HashMap;
use std::io;

/// The lengths of `nlmsghdr`, `ifinfomsg`, `rtmsg` and `rtnexthop`.
const HEADER: usize = 16;
const LINK: usize = 16;
const ROUTE: usize = 12;
const NEXT_HOP: usize = 8;
/// A next hop of another address family, which `libc` lacks for some targets.
const RTA_VIA: u16 = 18;

/// How far an interface's routes go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leads {
    /// It has no route, or is a virtual cable whose other end is loose on this machine.
    #[default]
    Nowhere,
    Subnet,
    Router,
}

/// Each interface that leads somewhere, by name.
pub fn survey() -> io::Result<HashMap<String, Leads>> {
    let mut leads = HashMap::<u32, Leads>::new();
    dump(libc::RTM_GETROUTE, ROUTE, |route| {
        for (index, reach) in exits(route).unwrap_or_default() {
            let known = leads.entry(index).or_default();
            *known = reach.max(*known);
        }
    })?;
    let mut links = HashMap::new();
    dump(libc::RTM_GETLINK, LINK, |link| {
        links.extend(Link::parse(link))
    })?;
    let is_loose = |link: &Link| {
        let other_end = link.other_end.and_then(|index| links.get(&index));
        other_end.is_some_and(|other| other.other_end.is_some() && !other.is_port)
    };
    let named = leads.into_iter().filter_map(|(index, leads)| {
        let link = links
            .get(&index)
            .filter(|link| leads == Leads::Router || !is_loose(link))?;
        Some((link.name.clone(), leads))
    });
    Ok(named.collect())
}

struct Link {
    name: String,
    /// For a veth, its other end if that is in this namespace.
    other_end: Option<u32>,
    /// It belongs to a bridge or the like.
    is_port: bool,
}

impl Link {
    fn parse(message: &[u8]) -> Option<(u32, Self)> {
        let find = |kind| attribute(message.get(LINK..)?, kind);
        let kind = find(libc::IFLA_LINKINFO).and_then(|info| attribute(info, libc::IFLA_INFO_KIND));
        let is_inside = kind == Some(b"veth\0") && find(libc::IFLA_LINK_NETNSID).is_none();
        let name = find(libc::IFLA_IFNAME)?.split(|&byte| byte == 0).next()?;
        let link = Self {
            name: String::from_utf8_lossy(name).into_owned(),
            other_end: find(libc::IFLA_LINK).filter(|_| is_inside).and_then(word),
            is_port: find(libc::IFLA_MASTER).is_some(),
        };
        Some((word(message.get(4..)?)?, link))
    }
}

/// The interfaces by which a route leaves.
fn exits(route: &[u8]) -> Option<Vec<(u32, Leads)>> {
    let (fixed, attributes) = route.split_at_checked(ROUTE)?;
    let (family, prefix_length, kind) = (i32::from(fixed[0]), fixed[1], fixed[7]);
    // Every link has a route to the link-local subnet.
    let destination = attribute(attributes, libc::RTA_DST).unwrap_or_default();
    let is_link_local = family == libc::AF_INET6 && destination.starts_with(&[0xfe, 0x80]);
    if kind != libc::RTN_UNICAST || is_link_local {
        return None;
    }
    let leads = |attributes| {
        let has = |kind| attribute(attributes, kind).is_some();
        match prefix_length == 0 || has(libc::RTA_GATEWAY) || has(RTA_VIA) {
            true => Leads::Router,
            false => Leads::Subnet,
        }
    };
    let single = attribute(attributes, libc::RTA_OIF).and_then(word);
    let mut exits = Vec::from_iter(single.map(|index| (index, leads(attributes))));
    let hops = attribute(attributes, libc::RTA_MULTIPATH).unwrap_or_default();
    for hop in records(hops, NEXT_HOP, short) {
        exits.push((word(&hop[4..])?, leads(&hop[NEXT_HOP..])));
    }
    Some(exits)
}

/// Gives `each` the body of every message in one of the kernel's tables.
fn dump(kind: u16, body: usize, mut each: impl FnMut(&[u8])) -> io::Result<()> {
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let mut request = vec![0; HEADER + body];
    request[..4].copy_from_slice(&((HEADER + body) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&kind.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    net::send(&socket, &request, SendFlags::empty())?;
    // The kernel never puts more in one answer.
    let mut buffer = vec![0; 32 << 10];
    loop {
        let receive = || net::recv(&socket, &mut buffer[..], RecvFlags::empty());
        let (length, _) = rustix::io::retry_on_intr(receive)?;
        for message in records(&buffer[..length], HEADER, |it| Some(word(it)? as usize)) {
            match short(&message[4..]).map(|kind| kind as i32) {
                Some(libc::NLMSG_DONE) => return Ok(()),
                Some(libc::NLMSG_ERROR) => return Err(io::ErrorKind::Unsupported.into()),
                _ => each(&message[HEADER..]),
            }
        }
    }
}

/// Records that start with their length, which is at least `least`, and are padded to 4 bytes.
fn records(
    mut bytes: &[u8],
    least: usize,
    length: fn(&[u8]) -> Option<usize>,
) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = bytes.get(..length(bytes).filter(|&it| it >= least)?)?;
        bytes = bytes
            .get(record.len().next_multiple_of(4)..)
            .unwrap_or_default();
        Some(record)
    })
}

fn attribute(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    let is_it = |it: &&[u8]| {
        short(&it[2..]).map(|it| it & libc::NLA_TYPE_MASK as usize) == Some(kind.into())
    };
    Some(&records(bytes, 4, short).find(is_it)?[4..])
}

fn short(bytes: &[u8]) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.first_chunk()?).into())
}

fn word(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.first_chunk()?))
}
