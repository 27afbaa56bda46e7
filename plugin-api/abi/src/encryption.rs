//! Transports that encrypt.

use crate::{Bytes, ConnectionId, InterfaceState, Table, TableId};
use abi_stable::StableAbi;

/// What a peer has proved about itself. Both parts are empty if it proved nothing.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct PeerIdentity {
    /// Text that names it, such as a certificate's subject.
    pub name: Bytes,
    /// Its X.509 certificate, in DER.
    pub certificate: Bytes,
}

/// Promises that every connection of the transport is encrypted and authenticated: `connect` reaches
/// only the owner of the address, and `dial` only a server that the settings trust. Where those lack
/// what that takes, `listen` and `dial` fail with `UNAVAILABLE`.
///
/// The host starts such a transport only if it is asked for by name, or encryption is required.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct EncryptionTable {
    /// The peer of a connection that was made by socket address and has delivered a message. The
    /// bytes last until the next call on the interface.
    pub peer: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
    ) -> PeerIdentity,
}

impl Table for EncryptionTable {
    const ID: TableId = TableId::ENCRYPTION;
}
