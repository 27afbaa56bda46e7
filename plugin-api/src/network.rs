//! The optional traits for networks that limit each flow, or that others can read.

use crate::{ConnectionId, Interface, Result};

pub use crate::abi::{FlowState, Pressure};

/// Lets the host stripe bulk data over several connections between the same two interfaces, for as
/// long as they add bandwidth.
pub trait Flows: Interface {
    /// What a connection's sending side is doing now. It does not wait. An open connection is
    /// [`Pressure::SOLITARY`] always or never, and an error counts as that.
    fn flow_state(&mut self, connection: ConnectionId) -> Result<FlowState>;
}

/// Promises that every connection is encrypted and authenticated. The host starts such a transport
/// only if it is asked for by name, or encryption is required.
pub trait Encryption: Interface {
    /// The name and the DER certificate that the peer proved to be its own, on a connection that
    /// was made by socket address and has delivered a message.
    fn peer_identity(&mut self, connection: ConnectionId) -> Option<(&str, &[u8])>;
}
