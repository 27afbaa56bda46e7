//! Listening and connecting by socket address.

use crate::{ConnectionId, ErrorText, InterfaceState, ListenerId, Status, Table, TableId};
use abi_stable::StableAbi;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

/// An IP address and port.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default)]
pub struct SocketAddress {
    /// 4 or 6; 0 for no address.
    pub ip_version: u16,
    /// In the machine's byte order.
    pub port: u16,
    /// The IPv6 scope.
    pub scope: u32,
    /// In network order. IPv4 uses the first four bytes.
    pub ip: [u8; 16],
}

impl From<SocketAddr> for SocketAddress {
    fn from(address: SocketAddr) -> Self {
        let mut ip = [0; 16];
        let (ip_version, scope) = match address {
            SocketAddr::V4(v4) => {
                ip[..4].copy_from_slice(&v4.ip().octets());
                (4, 0)
            }
            SocketAddr::V6(v6) => {
                ip = v6.ip().octets();
                (6, v6.scope_id())
            }
        };
        Self {
            ip_version,
            port: address.port(),
            scope,
            ip,
        }
    }
}

impl SocketAddress {
    /// The address, if there is one.
    pub fn to_std(self) -> Option<SocketAddr> {
        let [a, b, c, d, ..] = self.ip;
        match self.ip_version {
            4 => Some(SocketAddr::new(IpAddr::from([a, b, c, d]), self.port)),
            6 => Some(SocketAddrV6::new(self.ip.into(), self.port, 0, self.scope).into()),
            _ => None,
        }
    }
}

/// Makes ordinary connections from socket addresses, whichever device the interface is on.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct ManagerTable {
    /// Listens on `address`, and writes back the port that it bound.
    pub listen: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        listener: ListenerId,
        address: *mut SocketAddress,
        error: *mut ErrorText,
    ) -> Status,
    /// Stops listening. Connections already reported stay open.
    pub stop_listening: unsafe extern "C" fn(interface: *mut InterfaceState, listener: ListenerId),
    /// As the transport's `connect`. `local` may be no address.
    pub dial: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        remote: *const SocketAddress,
        local: *const SocketAddress,
        error: *mut ErrorText,
    ) -> Status,
    /// Both ends of a connection made through this table, once it has carried a message.
    pub ends: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        local: *mut SocketAddress,
        remote: *mut SocketAddress,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for ManagerTable {
    const ID: TableId = TableId::MANAGER;
}
