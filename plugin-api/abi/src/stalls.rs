//! Connections whose path seems to be down, and which are not given up yet.

use crate::{ConnectionId, InterfaceState, Table, TableId};
use abi_stable::StableAbi;

/// Lets a plugin wait out a long outage without holding up a peer that has another rail. The host
/// disconnects a stalled connection once another to the same peer has proved to work.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct StallsTable {
    /// Writes up to `room` of the connections that are stalled now, and returns how many there are.
    /// It comes after each `progress` with `HOUSEKEEPING`, so it must be cheap while there are none.
    /// A new stall wakes a sleeping worker.
    pub list: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connections: *mut ConnectionId,
        room: usize,
    ) -> usize,
    /// Comes just before the `disconnect` of a connection whose messages the host sends again by
    /// another rail. Those that have not arrived may be dropped, and `close` must not wait for them.
    /// The host tells the peer of the loss itself.
    pub give_up: unsafe extern "C" fn(interface: *mut InterfaceState, connection: ConnectionId),
}

impl Table for StallsTable {
    const ID: TableId = TableId::STALLS;
}
