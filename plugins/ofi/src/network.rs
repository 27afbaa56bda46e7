//! Choosing the IP address for the sockets beside a fabric.
#![forbid(unsafe_code)]

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
use polyrail_plugin_api::{Context, Error, Result};
use std::fs;
use std::net::IpAddr;

/// The addresses of the interfaces that are up, with IPv4 first.
pub struct Network(Vec<(String, IpAddr)>);

/// Such an address means nothing without its interface, which a peer cannot know.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Network {
    pub fn read() -> Result<Self> {
        let records = getifaddrs().context("cannot list the network interfaces")?;
        let records = records.filter(|it| it.flags.contains(InterfaceFlags::IFF_RUNNING));
        let mut addresses = Vec::from_iter(records.filter_map(|record| {
            let address = record.address?;
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            let ip = v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))?;
            (!is_link_local(ip)).then_some((record.interface_name, ip))
        }));
        addresses.sort_by_key(|(_, ip)| ip.is_ipv6());
        Ok(Self(addresses))
    }

    fn address_of(&self, device: &str) -> Option<IpAddr> {
        self.0.iter().find(|it| it.0 == device).map(|it| it.1)
    }

    /// The address of the interface that the user has named.
    pub fn named(&self, device: &str) -> Result<IpAddr> {
        self.address_of(device).ok_or_else(|| {
            let mut names = Vec::from_iter(self.0.iter().map(|it| it.0.as_str()));
            names.sort_unstable();
            names.dedup();
            Error::invalid(format!(
                "ofi.socket_device is {device:?}, which is not up with an IP address; these are: {}",
                names.join(", ")
            ))
        })
    }

    /// The address of the fabric device's own interface, whose link then shares its fate; or else
    /// the one that is likeliest to reach the other machines.
    pub fn beside(&self, pci_bus_id: &str) -> Option<IpAddr> {
        let own = fs::read_dir(format!("/sys/bus/pci/devices/{pci_bus_id}/net"));
        let own = own.into_iter().flatten().flatten();
        let mut names = Vec::from_iter(own.filter_map(|it| it.file_name().into_string().ok()));
        names.sort();
        let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
        names.extend(default_device(&routes).map(String::from));
        let is_hardware =
            |name: &str| fs::exists(format!("/sys/class/net/{name}/device")).is_ok_and(|it| it);
        let others = self
            .0
            .iter()
            .min_by_key(|(name, ip)| (ip.is_loopback(), !is_hardware(name)));
        let preferred = names.iter().find_map(|name| self.address_of(name));
        preferred.or(others.map(|it| it.1))
    }
}

/// The interface of the best default route in `/proc/net/route`.
fn default_device(routes: &str) -> Option<&str> {
    let defaults =
        routes
            .lines()
            .filter_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
                [device, "00000000", _, _, _, _, metric, "00000000", ..] => {
                    Some((metric.parse::<u32>().ok()?, device))
                }
                _ => None,
            });
    Some(defaults.min()?.1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_default_route_with_the_least_metric_wins() {
        let routes = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT
            docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0
            ens6 00000000 0100000A 0003 0 0 200 00000000 0 0 0
            tun0 00000000 0100000A 0003 0 0 0 00000080 0 0 0
            ens7 00000000 0100000A 0003 0 0 100 00000000 0 0 0";
        assert_eq!(super::default_device(routes), Some("ens7"));
        assert_eq!(super::default_device(""), None);
    }
}
