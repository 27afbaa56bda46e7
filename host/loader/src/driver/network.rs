//! The calls for flows and for encryption.

use super::{Interface, Plugin, Transport};
use crate::abi::{ConnectionId, EncryptionTable, FlowState};

/// What a peer has proved about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Text that names it.
    pub name: String,
    /// Its certificate, in DER.
    pub certificate: Vec<u8>,
}

impl Plugin {
    /// Whether the transport at `index` encrypts.
    pub fn is_encrypted(&self, index: usize) -> bool {
        matches!(self.table::<EncryptionTable>(index), Ok(Some(_)))
    }
}

impl Transport {
    /// Whether several connections between two of its interfaces may add bandwidth.
    pub fn has_flows(&self) -> bool {
        self.flows.is_some()
    }

    /// Whether all its connections are encrypted and authenticated.
    pub fn is_encrypted(&self) -> bool {
        self.encryption.is_some()
    }
}

impl Interface {
    /// What a connection's sending side is doing. Without the table it is `SOLITARY`.
    pub fn flow_state(&mut self, connection: ConnectionId) -> FlowState {
        // SAFETY: the state is live.
        let ask = |table: &crate::abi::FlowsTable| unsafe { (table.state)(self.state, connection) };
        self.transport().flows.map(ask).unwrap_or_default()
    }

    /// Who is at the other end of a connection that was made by socket address, if that was proved.
    pub fn peer_identity(&mut self, connection: ConnectionId) -> Option<Identity> {
        // SAFETY: the state is live, and the bytes are copied before the next call.
        let identity = unsafe {
            let peer = (self.transport().encryption?.peer)(self.state, connection);
            Identity {
                name: peer.name.to_text(),
                certificate: peer.certificate.as_slice().to_vec(),
            }
        };
        (!identity.name.is_empty() || !identity.certificate.is_empty()).then_some(identity)
    }
}
