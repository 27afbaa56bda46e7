//! Puts and gets through the plugin's own buffers, and knowing that puts have landed.

use crate::{
    ConnectionId, ErrorText, InterfaceState, Status, Table, TableId, Token, Transfer,
    TransportState,
};
use abi_stable::StableAbi;

/// The limits of a device's buffered put and get.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BufferedInfo {
    /// The longest of either, or 0 if the device has none.
    pub max_length: usize,
    /// Not 0 if a message is delivered only after the earlier puts of its connection have landed.
    pub orders_messages: u32,
}

/// Extends the one-sided table for local memory that is not registered. That is always the host's,
/// and its key is empty. Failures are as for that table. A put or get may also decline with
/// `UNAVAILABLE`, which does no harm: the host then uses messages.
///
/// A put has *landed* when every reader of the peer's memory would see it. The puts and gets of one
/// connection, by either table, take effect after its earlier buffered puts and its complete ones.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct BufferedTable {
    /// Gives a device's limits.
    pub describe: unsafe extern "C" fn(transport: *mut TransportState, device: u32) -> BufferedInfo,
    /// Copies the bytes and gives `OK`, or else `WOULD_BLOCK` or a failure; it keeps no token. The
    /// put then lands with no further call, unless the connection is lost or disconnected first.
    pub put: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        transfer: *const Transfer,
        error: *mut ErrorText,
    ) -> Status,
    /// Reads, and copies the bytes to the local memory before it completes.
    pub get: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        transfer: *const Transfer,
        error: *mut ErrorText,
    ) -> Status,
    /// Completes, by `OK` or by its token, once the connection's earlier buffered puts and its
    /// complete ones have landed. It needs no call by the peer.
    pub flush: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        token: Token,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for BufferedTable {
    const ID: TableId = TableId::BUFFERED;
}
