//! Shims of the tables for flows and for encryption.

use super::interface::Opened;
use crate::ConnectionId;
use crate::abi::{Bytes, EncryptionTable, FlowState, FlowsTable, InterfaceState, PeerIdentity};
use crate::optional::{Encryption, Flows};

pub(crate) fn flows_table<I: Flows>() -> FlowsTable {
    unsafe extern "C" fn state<I: Flows>(
        state: *mut InterfaceState,
        connection: ConnectionId,
    ) -> FlowState {
        // SAFETY: the state is a live `Opened<I>` that no other call is using.
        let opened = unsafe { &mut *state.cast::<Opened<I>>() };
        let found = opened.quietly(|interface| interface.flow_state(connection).ok());
        found.flatten().unwrap_or_default()
    }

    FlowsTable { state: state::<I> }
}

pub(crate) fn encryption_table<I: Encryption>() -> EncryptionTable {
    unsafe extern "C" fn peer<I: Encryption>(
        state: *mut InterfaceState,
        connection: ConnectionId,
    ) -> PeerIdentity {
        let lend = |name: &str, certificate: &[u8]| PeerIdentity {
            name: Bytes::of(name.as_bytes()),
            certificate: Bytes::of(certificate),
        };
        // SAFETY: the state is a live `Opened<I>` that no other call is using.
        let opened = unsafe { &mut *state.cast::<Opened<I>>() };
        // The bytes borrow the interface, which nothing changes before the next call.
        let found = opened.quietly(|interface| {
            let (name, certificate) = interface.peer_identity(connection)?;
            Some(lend(name, certificate))
        });
        found.flatten().unwrap_or_else(|| lend("", &[]))
    }

    EncryptionTable { peer: peer::<I> }
}
