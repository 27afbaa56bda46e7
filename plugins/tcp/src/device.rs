//! The machine's network interfaces, as devices.

use crate::frame::MAX_PAYLOAD;
use crate::options::Options;
use crate::routes::{self, Leads};
use crate::{Network, ethtool, sysfs};
use ipnet::IpNet;
use nix::{ifaddrs::getifaddrs, sys::socket::SockaddrStorage};
use polyrail_plugin_api::{Device, DeviceFlags};
use std::{collections::BTreeMap, io, net::IpAddr, os::fd::BorrowedFd, path::Path};

/// The most addresses of each IP version that a device listens on.
const ADDRESSES_PER_VERSION: usize = 2;
/// Assumed where the driver gives no link speed.
const DEFAULT_MEGABITS: u64 = 1000;

/// How container and VM managers name their bridges, for when sysfs cannot tell.
const GUEST_BRIDGES: &[&str] = &[
    "docker", "virbr", "lxcbr", "lxdbr", "incusbr", "podman", "cni", "vmnet", "vboxnet",
];

/// A network interface.
#[derive(Default)]
pub struct Link {
    pub name: String,
    flags: i32,
    hardware_address: Vec<u8>,
    /// Each of its addresses, with the length of that network's prefix.
    subnets: Vec<IpNet>,
    /// For each IP version that may be used, the preferred first, whether it is IPv4.
    versions: Vec<bool>,
    leads: Leads,
}

pub fn links(options: &Options) -> io::Result<Vec<Link>> {
    let mut links = BTreeMap::<String, Link>::new();
    // An interface has one record for itself, and one for each address.
    for record in getifaddrs()? {
        // `eth0:1` labels a further address of `eth0`.
        let name = record.interface_name.split(':').next().unwrap_or_default();
        let link = links.entry(name.to_owned()).or_default();
        link.flags |= record.flags.bits();
        if let (Some(ip), Some(mask)) = (ip_of(record.address), ip_of(record.netmask)) {
            link.subnets.extend(IpNet::with_netmask(ip, mask));
        } else if let Some(hardware) = record.address.as_ref().and_then(|it| it.as_link_addr()) {
            // The structure has room for only the first 8 bytes of a longer one.
            let bytes = hardware.as_ref().sll_addr.into_iter();
            link.hardware_address = bytes.take(hardware.halen()).collect();
        }
    }
    // Routes only help to choose, so a sandbox may hide them.
    let is_choice = links
        .values()
        .filter(|link| !link.is_loopback() && !link.subnets.is_empty());
    let routes = (is_choice.count() > 1).then(routes::survey);
    let routes = routes.and_then(Result::ok).unwrap_or_default();
    let named = links.into_iter().map(|(name, link)| Link {
        leads: routes.get(&name).copied().unwrap_or_default(),
        versions: options.versions.clone(),
        name,
        ..link
    });
    Ok(named.collect())
}

fn ip_of(address: Option<SockaddrStorage>) -> Option<IpAddr> {
    let v4 = address?.as_sockaddr_in().map(|it| it.ip().into());
    v4.or(address?.as_sockaddr_in6().map(|it| it.ip().into()))
}

impl Link {
    fn is_loopback(&self) -> bool {
        self.flags & libc::IFF_LOOPBACK != 0
    }

    /// The addresses to offer to peers, the preferred IP version first.
    pub fn offered(&self) -> impl Iterator<Item = IpNet> {
        // Every link has the same link-local subnet, so such an address says nothing of who is near.
        let serves = |ip: IpAddr| match ip {
            IpAddr::V6(v6) if v6.is_unicast_link_local() => false,
            _ => ip.is_loopback() == self.is_loopback(),
        };
        self.versions.iter().flat_map(move |&v4| {
            let all = self.subnets.iter().copied();
            all.filter(move |subnet| subnet.addr().is_ipv4() == v4 && serves(subnet.addr()))
                .take(ADDRESSES_PER_VERSION)
        })
    }

    fn unusable(&self, module: &str) -> Option<String> {
        Some(if self.flags & libc::IFF_UP == 0 {
            format!("it is down; run `ip link set {} up`", self.name)
        } else if self.flags & (libc::IFF_RUNNING | libc::IFF_LOWER_UP) == 0 {
            "it has no carrier; check its cable or its other end".to_owned()
        } else if self.subnets.is_empty() {
            "it has no IP address".to_owned()
        } else if self.offered().next().is_none() && self.versions.len() == 1 {
            format!("it has no address of the version that {module}.ip_versions allows")
        } else if self.offered().next().is_none() {
            "it has only a link-local address; give it an IPv4 or a routable IPv6 one".to_owned()
        } else {
            return None;
        })
    }

    /// Any socket serves for asking the driver.
    pub fn describe(&self, socket: Option<BorrowedFd>, options: &Options) -> Device {
        if let Some(reason) = self.unusable(options.module) {
            return Device::unusable(&self.name, reason);
        }
        let mut device = Device::new(&self.name, MAX_PAYLOAD, options.loopback);
        if self.is_loopback() {
            device.flags = DeviceFlags::INTRA_NODE;
            return device;
        }
        let facts = match socket {
            Some(socket) if ethtool::is_plain_software(socket, &self.name) => None,
            _ => sysfs::read(
                Path::new("/sys/class/net"),
                &self.name,
                &self.hardware_address,
            ),
        };
        let facts = facts.unwrap_or_default();
        let megabits = socket.and_then(|socket| ethtool::megabits(socket, &self.name));
        let megabits = megabits.unwrap_or(DEFAULT_MEGABITS);
        // Headers take about 6% of an Ethernet link, and a small packet is 1,000 bits on it.
        device.costs.bandwidth = megabits * 125_000 * 94 / 100;
        device.costs.latency_ns = 10_000 + 1_000_000 / megabits;
        device.pci_bus_id = facts.pci_bus_id.unwrap_or_default();
        device.flags = match self.leads {
            Leads::Nowhere => DeviceFlags::default(),
            Leads::Subnet => DeviceFlags::OWN_NETWORK,
            Leads::Router => DeviceFlags::OWN_NETWORK | DeviceFlags::GATEWAY,
        };
        if facts.is_inner_bridge || is_named_as_guest_bridge(&self.name) {
            device.flags = device.flags | DeviceFlags::LAST_RESORT;
        }
        device
    }
}

fn is_named_as_guest_bridge(name: &str) -> bool {
    let is_docker_id = |id: &str| id.len() == 12 && id.bytes().all(|b| b.is_ascii_hexdigit());
    GUEST_BRIDGES.iter().any(|prefix| name.starts_with(prefix))
        || name.strip_prefix("br-").is_some_and(is_docker_id)
}

impl Network {
    fn subnets(&self) -> impl Iterator<Item = (&Link, IpNet)> {
        let links = self.links.iter();
        links.flat_map(|link| link.subnets.iter().map(move |&subnet| (link, subnet)))
    }

    /// Whether packets to `ip` stay on this machine.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.subnets().any(|(_, subnet)| subnet.addr() == ip)
    }

    /// Whether the routing table may prefer another interface for the neighbours of `ip` on `link`.
    pub fn has_rival(&self, link: &Link, ip: IpAddr) -> bool {
        self.subnets()
            .any(|(other, subnet)| other.name != link.name && subnet.contains(&ip))
    }
}
