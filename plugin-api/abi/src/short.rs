//! A cheaper way for the commonest messages.

use crate::{Bytes, ConnectionId, InterfaceState, Status, Table, TableId};
use abi_stable::StableAbi;

/// The length of a short message's header.
pub const SHORT_HEADER: usize = 16;
/// The most short messages that one call takes.
pub const MAX_RUN: usize = 32;

/// The header of a short message, which is passed in registers.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShortHeader {
    /// Its bytes.
    pub bytes: [u8; SHORT_HEADER],
}

/// A short message that has arrived.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct ShortMessage {
    /// Its header.
    pub header: ShortHeader,
    /// Valid until the next call on the interface. It is never null, even when empty.
    pub payload: Bytes,
}

/// Room for the next short messages of one connection. It comes uninitialized.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct ShortRun {
    /// Where they came from.
    pub connection: ConnectionId,
    /// How many there are.
    pub count: u32,
    /// The first `count`, in order.
    pub messages: [ShortMessage; MAX_RUN],
}

/// Moves messages with no gather list, token or callback. It pays where a message costs tens of
/// nanoseconds. They are ordinary messages: they keep their order among the others, and the peer
/// may get them either way. Neither call fails: a fault waits for the next `send` or `progress`.
/// To decline, which is always allowed, `send` gives `WOULD_BLOCK` and `take` gives `PENDING`.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct ShortTable {
    /// As `send` without `MAY_BATCH`, for a payload that is never null and within `max_payload`.
    /// `OK` if it is complete, and so behind all earlier sends. Otherwise it takes nothing and
    /// gives `WOULD_BLOCK`, and the host calls `send`. No other status is allowed.
    pub send: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        header: ShortHeader,
        payload: Bytes,
    ) -> Status,
    /// Stands in for a `progress` without `HOUSEKEEPING`, and may come at any time. `OK` delivers
    /// from 1 to `most` messages, where `most` is from 1 to [`MAX_RUN`]. `WOULD_BLOCK` says that
    /// such a `progress` would do nothing. `PENDING` asks for one now, as any other message, a
    /// batched send or a completion needs. A stream of `OK` must not put that off for long.
    pub take: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        run: *mut ShortRun,
        most: u32,
    ) -> Status,
}

impl Table for ShortTable {
    const ID: TableId = TableId::SHORT;
}
