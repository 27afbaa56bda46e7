//! Sleeping until an interface has work.

use crate::{ErrorText, InterfaceState, Status, Table, TableId};
use abi_stable::StableAbi;

/// Lets a worker sleep. Without it the host wakes on a timer to poll.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct WakeupTable {
    /// A descriptor for `epoll`, owned by the interface and the same until `close`.
    pub descriptor: unsafe extern "C" fn(interface: *mut InterfaceState) -> i32,
    /// `WOULD_BLOCK` if `progress` has work now. After `OK`, the descriptor is readable as soon as it
    /// has: a message, connection, loss or completion, or room for a send that would have blocked.
    pub arm: unsafe extern "C" fn(interface: *mut InterfaceState, error: *mut ErrorText) -> Status,
}

impl Table for WakeupTable {
    const ID: TableId = TableId::WAKEUP;
}
