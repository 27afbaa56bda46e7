//! Learning that sends have left this machine's care.

use crate::{ConnectionId, InterfaceState, Table, TableId};
use abi_stable::StableAbi;

/// How far a connection's messages have come. Both counters are in a unit of the plugin's choice,
/// such as bytes or packets, and only grow.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The end of the last message that was taken, complete or not. Each message raises it.
    pub sent: u64,
    /// How far the peer's kernel, device or ring is known to have them, so that they arrive even if
    /// this process exits or the link is cut now. At most `sent`.
    pub delivered: u64,
}

/// Lets a flush or a close wait for the peer's side. Without it, complete counts as delivered.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct DeliveryTable {
    /// Answers from `connect`, `dial` or `accepted` until `disconnect`, for a lost connection too,
    /// and never overstates. It does not wait, but may ask the peer's side for confirmation.
    /// `delivered` must reach `sent` with calls to this and `progress` alone, and none by the peer's
    /// program, as long as the peer's side has room. No descriptor need signal that it has.
    pub position:
        unsafe extern "C" fn(interface: *mut InterfaceState, connection: ConnectionId) -> Position,
}

impl Table for DeliveryTable {
    const ID: TableId = TableId::DELIVERY;
}
