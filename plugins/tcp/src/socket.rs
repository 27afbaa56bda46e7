//! Making and tuning sockets.

use crate::options::Options;
use crate::{Network, sys};
use polyrail_plugin_api::{Context, Error, Result, Status};
use polyrail_plugin_kit::Descriptor;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType, sockopt};
use std::{net::SocketAddr, os::fd::AsFd};

pub const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

pub fn new(is_ipv4: bool) -> rustix::io::Result<Descriptor> {
    let family = if is_ipv4 {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    Descriptor::new(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

/// Buffers are sized before the handshake, which fixes the window's scale.
fn new_for(address: SocketAddr, options: &Options) -> rustix::io::Result<Descriptor> {
    let socket = new(address.is_ipv4())?;
    if options.socket_buffer > 0 {
        sockopt::set_socket_send_buffer_size(&socket, options.socket_buffer)?;
        sockopt::set_socket_recv_buffer_size(&socket, options.socket_buffer)?;
    }
    Ok(socket)
}

pub fn check_congestion(module: &str, name: &str) -> Result<()> {
    let socket = new(true).context("cannot make a socket")?;
    sockopt::set_tcp_congestion(&socket, name).map_err(|_| {
        Error::invalid(format!(
            "{module}.congestion is {name:?}; expected `auto` or a name in the sysctl net.ipv4.tcp_allowed_congestion_control"
        ))
    })
}

/// Readies a socket for messages.
pub fn tune(socket: &Descriptor, peer: SocketAddr, network: &Network) -> rustix::io::Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;
    match &network.options.congestion {
        Some(name) => sockopt::set_tcp_congestion(socket, name)?,
        // Pacing only slows a path with no queue. A sandbox may refuse, which costs only speed.
        None if network.is_local(peer.ip()) => _ = sockopt::set_tcp_congestion(socket, "reno"),
        None => {}
    }
    network.options.patience.apply(socket.as_fd())
}

/// Before Linux 5.7 this needs a privilege; without it the source address and the routes decide.
fn tie(socket: &Descriptor, device: &str) -> std::io::Result<()> {
    let (level, name) = (libc::SOL_SOCKET, libc::SO_BINDTODEVICE);
    sys::set_option(socket.as_fd(), level, name, device.as_bytes())
}

/// Starts a connection, from a given address and by a given device if there is one.
pub fn connect(
    to: SocketAddr,
    from: Option<SocketAddr>,
    device: Option<&str>,
    network: &Network,
) -> Result<Descriptor> {
    let action = format!("cannot connect to {to}");
    let socket = new_for(to, &network.options).context(&action)?;
    tune(&socket, to, network).context(&action)?;
    if let Some(device) = device {
        let _ = tie(&socket, device);
    }
    if let Some(from) = from {
        // A port chosen at `connect` need only be free towards this peer, so ports do not run out.
        let (name, on) = (libc::IP_BIND_ADDRESS_NO_PORT, 1i32.to_ne_bytes());
        let _ = sys::set_option(socket.as_fd(), libc::SOL_IP, name, &on);
        sockopt::set_socket_reuseaddr(&socket, from.port() != 0)
            .and_then(|()| net::bind(&socket, &from))
            .context(format_args!("{action} from {from}"))?;
    }
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error).context(action),
    }
}

/// Listens on `address`, or for port 0 on a free port of the configured range.
pub fn listen(address: SocketAddr, options: &Options) -> Result<(Descriptor, SocketAddr)> {
    let ports = match address.port() {
        0 => options.ports.clone(),
        port => port..=port,
    };
    let (first, last) = (*ports.start(), *ports.end());
    // Processes that start together begin at different ports.
    let start = first + (std::process::id() as usize % ports.len()) as u16;
    let mut candidate = address;
    for port in (start..=last).chain(first..start) {
        candidate.set_port(port);
        match listen_at(candidate, options) {
            Err(Errno::ADDRINUSE) if address.port() != port => {}
            result => return result.context(format_args!("cannot listen on {candidate}")),
        }
    }
    let (ip, module) = (address.ip(), options.module);
    Err(Error::new(
        Status::ADDRESS_IN_USE,
        format!("every port from {first} to {last} is in use on {ip}; widen {module}.port_range"),
    ))
}

fn listen_at(
    address: SocketAddr,
    options: &Options,
) -> rustix::io::Result<(Descriptor, SocketAddr)> {
    let socket = new_for(address, options)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    bind_and_listen(&socket, address, options)?;
    let bound = plain(net::getsockname(&socket)?)?;
    Ok((socket, bound))
}

fn bind_and_listen(
    socket: &Descriptor,
    address: SocketAddr,
    options: &Options,
) -> rustix::io::Result<()> {
    // Connections inherit this, so one that waits to be accepted already shows signs of life.
    options.patience.apply(socket.as_fd())?;
    sockopt::set_socket_reuseaddr(socket, true)?;
    net::bind(socket, &address)?;
    net::listen(socket, i32::MAX)
}

/// A second listener on the port of `first`, which takes the connections that arrive by `device`
/// and answers them by it, whatever the routing table prefers.
pub fn listen_by_device(
    first: &Descriptor,
    address: SocketAddr,
    device: &str,
    options: &Options,
) -> std::io::Result<Descriptor> {
    let socket = new_for(address, options)?;
    tie(&socket, device)?;
    // No other worker can join in, as each binds its first listener without this option.
    sockopt::set_socket_reuseport(first, true)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    bind_and_listen(&socket, address, options)?;
    Ok(socket)
}

/// An address as users know it: an IPv4 peer of an IPv6 listener is shown as IPv4.
pub fn plain(address: SocketAddrAny) -> rustix::io::Result<SocketAddr> {
    let mut address = SocketAddr::try_from(address)?;
    address.set_ip(address.ip().to_canonical());
    Ok(address)
}
