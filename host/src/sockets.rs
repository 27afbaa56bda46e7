//! The devices of listeners and connections by socket address, and the site's policy on them.
//!
//! A connection manager is given an IP address and not a device, so the host works out which
//! network interface that address would use.

use crate::Config;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use polyrail_loader::Filter;
use polyrail_loader::abi::{ConnectionId, ListenerId, Status};
use polyrail_loader::driver::{Error, Interface, Result};
use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};

/// How often a listener on any port looks for one that is free on every allowed address.
const PORT_TRIES: usize = 8;

/// An address of this machine, and why the policy forbids it if it does.
struct Own {
    ip: IpAddr,
    objection: Option<String>,
}

fn name_and_ip(record: &InterfaceAddress) -> Option<(&str, IpAddr)> {
    let address = record.address?;
    let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
    let ip = v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))?;
    // `eth0:1` labels a further address of `eth0`.
    Some((record.interface_name.split(':').next()?, ip))
}

/// The network interface that has this address.
pub(crate) fn owner_of(ip: IpAddr) -> Option<String> {
    getifaddrs().ok()?.find_map(|record| {
        let (name, own) = name_and_ip(&record)?;
        (own == ip.to_canonical()).then(|| name.to_owned())
    })
}

/// The machine's addresses, or none if the site has no policy on devices.
fn survey(config: &Config) -> Result<Vec<Own>> {
    if config.policy().devices().is_empty() {
        return Ok(Vec::new());
    }
    let judge = |record: InterfaceAddress| {
        let (name, ip) = name_and_ip(&record)?;
        let mut filter = Filter::devices(config).ceilings();
        if record.flags.contains(InterfaceFlags::IFF_LOOPBACK) {
            filter = filter.exclusions();
        }
        let names = names_of(name);
        let objection = filter.objection(&Vec::from_iter(names.iter().map(String::as_str)));
        let objection = objection.map(|why| format!("{name}, which is {why}"));
        Some(Own { ip, objection })
    };
    let records = getifaddrs().map_err(std::io::Error::from)?;
    Ok(records.filter_map(judge).collect())
}

/// A network interface also goes by the names of its RDMA device and port.
fn names_of(interface: &str) -> Vec<String> {
    let folder = format!("/sys/class/net/{interface}");
    let port = fs::read_to_string(format!("{folder}/dev_port")).unwrap_or_default();
    let port = port.trim().parse::<u32>().unwrap_or(0) + 1;
    let mut names = vec![interface.to_owned()];
    for device in fs::read_dir(format!("{folder}/device/infiniband"))
        .into_iter()
        .flatten()
        .flatten()
    {
        let device = device.file_name().to_string_lossy().into_owned();
        names.extend([format!("{device}:{port}"), device]);
    }
    names
}

fn check(own: &[Own], ip: IpAddr, how: &str) -> Result<()> {
    let ip = ip.to_canonical();
    let is_it = |it: &&Own| it.ip == ip || (it.ip.is_loopback() && ip.is_loopback());
    match own
        .iter()
        .filter(is_it)
        .find_map(|it| it.objection.as_ref())
    {
        Some(objection) => Err(Error::invalid(format!(
            "{how} {objection}; use an address on an allowed network"
        ))),
        None => Ok(()),
    }
}

/// Listens on `address`. Where a wildcard would take in a forbidden interface, it listens on each
/// allowed address instead.
pub(crate) fn listen(
    config: &Config,
    interface: &mut Interface,
    id: ListenerId,
    address: SocketAddr,
) -> Result<SocketAddr> {
    let own = survey(config)?;
    let wildcard = address.ip().to_canonical();
    // The IPv6 wildcard covers IPv4 too.
    let covered = || {
        own.iter()
            .filter(|it| wildcard.is_ipv6() || it.ip.is_ipv4())
    };
    if !wildcard.is_unspecified() || covered().all(|it| it.objection.is_none()) {
        check(&own, address.ip(), "the address is on")?;
        return interface.listen(id, address);
    }
    let allowed = covered()
        .map(|it| it.ip)
        .filter(|&ip| check(&own, ip, "").is_ok());
    let mut allowed = Vec::from_iter(allowed);
    allowed.sort();
    allowed.dedup();
    let mut tries = if address.port() == 0 { PORT_TRIES } else { 1 };
    loop {
        tries -= 1;
        match listen_on_each(interface, id, &allowed, address.port()) {
            Err(error) if error.status() == Status::ADDRESS_IN_USE && tries > 0 => {}
            port => return Ok(SocketAddr::new(address.ip(), port?)),
        }
    }
}

/// Passes over addresses that this transport cannot use, as an RDMA manager does those of Ethernet.
fn listen_on_each(
    interface: &mut Interface,
    id: ListenerId,
    ips: &[IpAddr],
    port: u16,
) -> Result<u16> {
    let mut outcome = Err(Error::invalid(
        "policy.devices allows no interface that has an address",
    ));
    for &ip in ips {
        match interface.listen(id, SocketAddr::new(ip, *outcome.as_ref().unwrap_or(&port))) {
            Ok(bound) => outcome = Ok(bound.port()),
            Err(error) if [Status::ADDRESS_IN_USE, Status::EXHAUSTED].contains(&error.status()) => {
                if outcome.is_ok() {
                    interface.stop_listening(id);
                }
                return Err(error);
            }
            Err(error) => outcome = outcome.or(Err(error)),
        }
    }
    outcome
}

/// Connects to `server`, unless that would use a forbidden interface.
pub(crate) fn dial(
    config: &Config,
    interface: &mut Interface,
    id: ConnectionId,
    server: SocketAddr,
    local: Option<SocketAddr>,
) -> Result<()> {
    let own = survey(config)?;
    if own.iter().any(|it| it.objection.is_some()) {
        if let Some(local) = local {
            check(&own, local.ip(), "the local address is on")?;
        }
        // With no route, the manager has its own way to fail.
        if let Ok(source) = source_towards(server) {
            check(&own, source, "the route to it leaves by")?;
        }
    }
    interface.dial(id, server, local)
}

/// The address that the kernel would send from. Connecting a UDP socket sends nothing.
fn source_towards(server: SocketAddr) -> std::io::Result<IpAddr> {
    let socket = UdpSocket::bind(if server.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    })?;
    socket.connect(server)?;
    Ok(socket.local_addr()?.ip())
}
