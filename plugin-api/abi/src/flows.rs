//! Several connections over one device, where a network limits each of them.

use crate::{ConnectionId, InterfaceState, Table, TableId};
use abi_stable::StableAbi;

/// What a connection's sending side is doing at one moment. Unknown values count as `BUSY`.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pressure(pub u32);

impl Pressure {
    /// Another connection to this peer can never add bandwidth, as within one machine.
    pub const SOLITARY: Pressure = Pressure(0);
    /// The peer's side has all that was sent.
    pub const IDLE: Pressure = Pressure(1);
    /// Bytes are on their way, or wait for the peer to read.
    pub const BUSY: Pressure = Pressure(2);
    /// Bytes wait for the network, though the peer has room for them.
    pub const HELD_BACK: Pressure = Pressure(3);
}

/// A connection's sending side.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowState {
    /// About how many bytes the peer's side has taken. It only grows.
    pub delivered: u64,
    /// The round trip of the path with no queue, in nanoseconds, or 0 if that is unknown.
    pub round_trip_ns: u64,
    /// What holds it up.
    pub pressure: Pressure,
}

/// Lets the host stripe bulk data over several connections between the same two interfaces, for as
/// long as they add bandwidth.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct FlowsTable {
    /// Answers until `disconnect`, and does not wait. The host asks about once a millisecond while
    /// it measures bulk traffic. An open connection is `SOLITARY` always or never.
    pub state:
        unsafe extern "C" fn(interface: *mut InterfaceState, connection: ConnectionId) -> FlowState,
}

impl Table for FlowsTable {
    const ID: TableId = TableId::FLOWS;
}
