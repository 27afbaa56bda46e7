//! Getting the attention of a peer whose program is not polling.

use crate::{ConnectionId, InterfaceState, Table, TableId};
use abi_stable::StableAbi;

/// For a transport whose messages do not make the peer's descriptor readable unless it is armed.
/// Without it, a peer that has just stopped polling answers when its own timer next goes off.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct KnockTable {
    /// Makes the wake-up descriptor of the connection's other end readable, armed or not. It sends
    /// no message, reports no events, and does nothing on a connection that is not up.
    pub knock: unsafe extern "C" fn(interface: *mut InterfaceState, connection: ConnectionId),
    /// Says that nobody relies on the last `arm` any longer, so that peers may stop paying for
    /// wake-ups. It reports no events, and may do nothing.
    pub disarm: unsafe extern "C" fn(interface: *mut InterfaceState),
}

impl Table for KnockTable {
    const ID: TableId = TableId::KNOCK;
}
