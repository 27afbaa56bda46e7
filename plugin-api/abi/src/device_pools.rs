//! Accelerator memory that is very large, or that is mapped piece by piece.

use crate::{AcceleratorState, ErrorText, Extent, Status, Table, TableId};
use abi_stable::StableAbi;

/// Extends [`DeviceMemoryTable`](crate::DeviceMemoryTable), and works on its state.
///
/// Where a range of addresses is mapped piece by piece, each piece is an allocation of its own.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct DevicePoolsTable {
    /// 1 if an allocation that `classify` gave is still in place, and otherwise 0. The host asks
    /// from a thread of its own, several times a second, so this must neither wait for the
    /// accelerator nor make a context.
    pub is_live: unsafe extern "C" fn(state: *mut AcceleratorState, extent: *const Extent) -> u32,
    /// Opens a dma-buf of `length` bytes at `address`. They start in `first`, and may go on through
    /// the allocations that follow it. The host closes the descriptor. `offset` is where `address`
    /// is in it.
    pub open_dmabuf_range: unsafe extern "C" fn(
        state: *mut AcceleratorState,
        first: *const Extent,
        address: usize,
        length: usize,
        descriptor: *mut i32,
        offset: *mut u64,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for DevicePoolsTable {
    const ID: TableId = TableId::DEVICE_POOLS;
}
